"""The training files as one set of rows, checked and with their ids encoded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np

from svdstack.arrays import Codes, Floats
from svdstack.data.ids import IdMap
from svdstack.data.interactions import Layout, Pairs, Ratings
from svdstack.data.repeats import among, pair_keys
from svdstack.data.times import END, times_from_order
from svdstack.errors import InputError, counted
from svdstack.io.context import RawColumn, understand
from svdstack.io.names import is_count_name, plain
from svdstack.io.options import ReadOptions
from svdstack.io.rows import Explanation, ParsedRows, read_rows
from svdstack.io.schema import IMPLICIT_ADVICE, TRAINING_ONLY, resolve, sides_by_names_in
from svdstack.io.schema.roles import UNUSED, TrainingInfo, check_names_exist
from svdstack.io.submission import YES_OR_NO, RatingScale
from svdstack.io.table import RawTable, TableSource, read_table, release_memory

MIN_RATINGS = 10
_ROWS_THAT_SHOW_A_SCALE = 20


@dataclass(frozen=True, eq=False)
class TrainingSet:
    name: str
    users: IdMap
    items: IdMap
    """Ids with a rating come first, then those that only have the history marker."""
    ratings: Ratings
    """Repeated pairs included."""
    marked: Pairs
    """The rows that had the history marker for a rating."""
    scale: RatingScale
    known: TrainingInfo
    """What its columns and its times say about the other files. It has no ids."""
    left_out: dict[str, str]
    """Why each column that could have been context is not."""
    notes: tuple[str, ...]
    implicit: bool = False


def read_training_files(
    sources: Sequence[TableSource],
    options: ReadOptions,
    lists: int | None,
    others: Sequence[RawTable | None],
    explanation: Explanation,
) -> TrainingSet:
    """`others` are the test file, the sample, and then any further tables."""
    test, sample, *_ = others
    known, parts, beside = (
        TrainingInfo(list_length=lists),
        list[ParsedRows](),
        [table for table in others if table],
    )
    for source in sources:
        table = read_table(source, "train", options)
        if not parts:
            check_names_exist([table, *beside], options.columns, "--columns")
        schema = resolve(table, "train", options, known, test=test, sample=sample)
        if not parts and not schema.certain and test:
            sides_by_names_in(test, schema)
        parts.append(rows := read_rows(schema, known, beside))
        explanation.add(schema, rows.description)
        if rows.ratings is not None:
            check_all_are_ratings(rows.ratings, rows.schema.table, options)
        known = _learnt(known, rows, more=len(parts) < len(sources))
        del table, schema, rows
    return _joined(parts, options, known, explanation)


def _learnt(known: TrainingInfo, rows: ParsedRows, *, more: bool) -> TrainingInfo:
    """The first file's order of columns, every file's names, and if `more` follow, the ids."""
    known = replace(known, names={**rows.schema.names, **known.names})
    if not known.order:
        schema = rows.schema
        places = [at for at in range(schema.table.width) if not schema.table.columns[at].is_blank]
        order = [(schema.roles.get(at, (UNUSED,))[0], schema.name_of(at)) for at in places]
        if any(role.why == "the line's number" for role in schema.roles.values()):
            order = [("item", "")]
        moment = None if rows.times is None else float(rows.times[0])
        layout = Layout(moment=moment, time_format=rows.time_format)
        known = replace(known, order=order, layout=layout)
    if not more:
        return known
    return replace(
        known, users=known.users.extend(rows.users)[0], items=known.items.extend(rows.items)[0]
    )


def _joined(
    parts: list[ParsedRows], options: ReadOptions, known: TrainingInfo, explanation: Explanation
) -> TrainingSet:
    """It empties `parts`, whose tables are as large as what is made of them."""
    name, notes = " and ".join(rows.name for rows in parts), [rows.description for rows in parts]
    if len({rows.times is None for rows in parts}) > 1:
        lacking = next(rows.name for rows in parts if rows.times is None)
        raise InputError(
            f"{lacking} has no times, but another training file has. Give --ignore-times."
        )
    masks = [rated_rows(rows, options.history_marker) for rows in parts]
    id_names, spellings = parts[0].id_names, dict[float, str]()
    roles = parts[0].schema.roles.items()
    unshared = {parts[0].schema.name_of(at): r.why for at, r in roles if r.why == TRAINING_ONLY}
    _check_one_scale(parts, masks, options)
    names = {plain(name): name for rows in parts[::-1] for name in rows.context}
    in_order = (names[plain(name)] for rows in parts for name in rows.context)
    further = {name: list[RawColumn]() for name in in_order}
    for rows, rated in zip(parts, masks, strict=True):
        spellings = {} if options.implicit else dict(rows.spellings(rated)) | spellings
        own = {plain(name): raw for name, raw in rows.context.items()}
        for column, texts in further.items():
            texts.append((own.get(plain(column)) or RawColumn.absent(len(rows))).take(rated))
    columns = [(r.users, r.items, r.times, r.ratings) for r in parts]
    n_rows = sum(map(len, parts))
    del parts[:], rows
    release_memory(n_rows)
    users, items, found, marked = IdMap(), IdMap(), [], [Pairs.empty()]
    for (own_users, own_items, times, values), rated in zip(columns, masks, strict=True):
        users, user_codes = users.extend(own_users[rated])
        items, item_codes = items.extend(own_items[rated])
        values = np.ones(len(user_codes), np.float32) if values is None else values[rated]
        found.append(
            Ratings(Pairs(user_codes, item_codes, None if times is None else times[rated]), values)
        )
    for (own_users, own_items, times, _), rated in zip(columns, masks, strict=True):
        if not isinstance(rated, slice):
            users, user_codes = users.extend(own_users[~rated])
            items, item_codes = items.extend(own_items[~rated])
            when = times[~rated] if options.implicit and times is not None else None
            marked.append(Pairs(user_codes, item_codes, when))
    ratings = found[0]
    for later in found[1:]:
        new = (
            without_copies(later, ratings.pairs.take(ratings.values > 0))
            if not options.needs_ratings
            else later
        )
        if len(new) < len(later):
            notes.append(f"{counted(len(later) - len(new), 'row')} of an earlier file came again")
        ratings = Ratings.joined(ratings, new)
    history = Pairs.joined(*marked[1:] or marked)
    if options.history_marker is not None and not options.grid:
        notes.append(
            f"{len(history):,} rows with the rating {options.history_marker:g} are history"
        )

    pairs, time_format = ratings.pairs, known.layout.time_format
    if options.in_order:
        if pairs.times is not None:
            raise InputError(
                f"{name} has times, which already say what came when. Drop --in-order, or "
                "give --ignore-times as well."
            )
        pairs, time_format = replace(pairs, times=times_from_order(pairs.users)), "order"
    context = understand(further, ratings.values, pairs.times, options)
    explanation.leave_out(context.left_out)
    ratings = Ratings(pairs.with_columns(context.columns), ratings.values)
    check_ratings(name, ratings, implicit=options.implicit)
    spelt = YES_OR_NO.spellings if options.implicit else tuple(sorted(spellings.items()))
    scale = YES_OR_NO
    if not options.implicit:
        scale = RatingScale.of(ratings.values, rounded=options.round_to_scale, spellings=spelt)
    layout = Layout.of(ratings.pairs, id_names, spelt, time_format)
    known = replace(known, users=IdMap(), items=IdMap(), layout=layout, context=context.columns)
    return TrainingSet(
        name,
        users,
        items,
        ratings,
        history,
        scale,
        known,
        context.left_out | unshared,
        tuple(notes),
        options.implicit,
    )


def _check_one_scale(
    parts: Sequence[ParsedRows], masks: Sequence[Any], options: ReadOptions
) -> None:
    if len(parts) < 2 or not options.needs_ratings or options.rating_scale:
        return
    rated = zip(parts, masks, strict=True)
    values = [(rows.name, rows.ratings[mask]) for rows, mask in rated if rows.ratings is not None]
    for (name, ours), (other, theirs) in permutations(values, 2):
        is_telling = min(len(ours), len(theirs)) >= _ROWS_THAT_SHOW_A_SCALE
        is_outside = (theirs < ours.min()) | (theirs > ours.max())
        if is_telling and is_outside.mean() > 1 / 3 and np.ptp(theirs) > 1.5 * np.ptp(ours) > 0:
            raise InputError(
                f"The ratings run from {ours.min():g} to {ours.max():g} in {name}, but from "
                f"{theirs.min():g} to {theirs.max():g} in {other}. Put them on one scale, or if "
                "they are, give it: --rating-scale LOW,HIGH."
            )


def rated_rows(rows: ParsedRows, history_marker: float | None) -> Any:
    """Those whose rating is not the marker: a mask, or if all, a slice that copies nothing."""
    if history_marker is None or rows.ratings is None:
        return slice(None)
    if not (rated := rows.ratings != np.float32(history_marker)).any():
        raise InputError(f"Every rating in {rows.name} is the --history-marker.")
    return rated


def without_copies(more: Ratings, own: Pairs) -> Ratings:
    """A copy of a training row would give that row away when it is held out."""
    if not len(more):
        return more
    both = Pairs.joined(own, more.pairs)
    keys = pair_keys(both.users, both.items)
    if both.times is not None:
        pair, moment = (np.unique(part, return_inverse=True)[1] for part in (keys, both.times))
        keys = pair_keys(pair.astype(np.int32), moment.astype(np.int32))
    return more.take(~among(keys[len(own) :], np.sort(keys[: len(own)])))


def check_ratings(name: str, ratings: Ratings, *, implicit: bool) -> None:
    values = ratings.values
    if not implicit and len(values) > 1 and values.min() == values.max():
        raise InputError(
            f"Every rating in {name} is {values[0]:g}, so this is implicit data: it tells what "
            f"was seen, not how it was liked. {IMPLICIT_ADVICE}"
        )
    if len(values) < MIN_RATINGS:
        rows = counted(len(values), "interaction" if implicit else "rating")
        raise InputError(f"{name} has only {rows}. {MIN_RATINGS} are needed.")


def keep_positives(rated: TrainingSet, options: ReadOptions) -> TrainingSet:
    """Without the rows whose label or count is 0 or less. With --liked-from, all are ratings."""
    rows, values = rated.ratings, rated.ratings.values
    if options.liked_from is not None:
        return replace(rated, notes=(*rated.notes, _liked(rated, options.liked_from)))
    if values.max() <= 0:
        raise InputError(
            f"No value in {rated.name} is above 0, so no row is a positive. If that column is no "
            "label or count, leave it out with --columns, such as user,item,-."
        )
    if _is_a_scale_from_zero(rated):
        note = (
            f"The values are ratings from 0 to {values.max():g}, so every row is a positive. If "
            "only the higher ones are, give --liked-from"
        )
        rows = replace(rows, values=np.ones_like(values))
        return replace(rated, ratings=rows, notes=(*rated.notes, note))
    if n_dropped := np.count_nonzero(values <= 0):
        rows = rows.take(values > 0)
        check_ratings(rated.name, rows, implicit=True)
        users, user_codes = _first_seen_first(rated.users, rows.pairs.users)
        items, item_codes = _first_seen_first(rated.items, rows.pairs.items)

        def recoded(pairs: Pairs) -> Pairs:
            return replace(pairs, users=user_codes[pairs.users], items=item_codes[pairs.items])

        rows = replace(rows, pairs=recoded(rows.pairs))
        note = f"Left out {counted(n_dropped, 'row')} with a value of 0 or less: no positives"
        rated = replace(
            rated,
            users=users,
            items=items,
            marked=recoded(rated.marked),
            notes=(*rated.notes, note),
        )
    low, high = rows.values.min(), rows.values.max()
    if low == high:
        return replace(rated, ratings=replace(rows, values=np.ones_like(rows.values)))
    note = f"A row's value ({low:g} to {high:g}) is its confidence. For ratings, give --liked-from"
    return replace(rated, ratings=rows, notes=(*rated.notes, note))


def _is_a_scale_from_zero(rated: TrainingSet) -> bool:
    """There a 0 is a rating, or stands for none, of an item that the user did choose.

    Most ratings lie in the upper half of their scale, and most counts far below their highest.
    """
    values = rated.ratings.values
    names = [name for name, meaning in rated.known.names.items() if meaning == "rating"]
    if values.min() != 0 or any(map(is_count_name, names)):
        return False
    above = values[values > 0]
    return bool(len(np.unique(above)) >= _FEWEST_STARS and np.median(above) > above.max() / 2)


def history_rows(
    pairs: Pairs, values: Floats | None, rated: TrainingSet, options: ReadOptions
) -> Ratings:
    """History in the form of the training rows. With no times, it comes before them."""
    known, liked_from = rated.ratings, options.liked_from
    if known.pairs.times is None:
        times = None
    elif options.in_order and len(pairs):
        times = times_from_order(pairs.users) - END
    else:
        times = np.full(len(pairs), known.pairs.times.min()) if pairs.times is None else pairs.times
    plain = 1.0
    if liked_from is not None:  # Seen, and not known to be liked.
        lower = known.values[known.values < np.float32(liked_from)]
        plain = float(lower.max()) if len(lower) else liked_from - 1
    filled = np.full(len(pairs), plain, np.float32)
    if values is not None and len(np.unique(values)) > 1:
        filled = np.where(np.isnan(values) | (values == options.history_marker), filled, values)
    rows = Ratings(Pairs(pairs.users, pairs.items, times), filled)
    return rows.take(filled > 0) if liked_from is None else rows


def _first_seen_first(ids: IdMap, used: Codes) -> tuple[IdMap, Codes]:
    """The ids in the order of `used` and then the rest, and each old code's new one."""
    firsts = np.full(len(ids), len(used))
    np.minimum.at(firsts, used, np.arange(len(used)))
    order = np.argsort(firsts, kind="stable")
    return IdMap(ids.labels[order]), np.argsort(order).astype(np.int32)


def _liked(rated: TrainingSet, liked_from: float) -> str:
    values = rated.ratings.values
    n_liked = np.count_nonzero(values >= np.float32(liked_from))
    if not n_liked:
        raise InputError(
            f"No rating in {rated.name} reaches --liked-from {liked_from:g}. "
            f"They go from {values.min():g} to {values.max():g}."
        )
    return f"{n_liked:,} of {len(values):,} ratings are {liked_from:g} or more, and are positives"


_FEWEST_STARS = 4


_JUDGED_ROWS = 200_000
_FAR = 4
"""How many times the others' range a rating must lie beyond them, unless they are a few steps."""
_RARE = 0.01
_MOST_STEPS = 21
_CODES, _FEW_ROWS = (9, 99), 10
_UNEVEN = 8
"""The longest step of a rating scale, as a multiple of the shortest."""


def check_all_are_ratings(
    ratings: Floats, table: RawTable, options: ReadOptions, *, in_fit: bool = False
) -> None:
    """Refuse either kind, unless --rating-scale has settled it. `table` has the same rows.

    `in_fit` words the advice for an estimator's `fit`.
    """
    marker = options.history_marker
    rated = ratings if marker is None else ratings[ratings != np.float32(marker)]
    if options.rating_range or not options.needs_ratings or not len(rated):
        return
    scale = f"{rated.min():g},{rated.max():g}"
    scale = f"rating_scale=({scale})" if in_fit else f"--rating-scale {scale}"
    some = rated[:: len(rated) // _JUDGED_ROWS + 1]
    found = _find_marker(some) if marker is None else None
    if found is not None and (options.liked_from is None or found >= options.liked_from):
        remedy = "leave those rows out" if in_fit else f"give --history-marker {found:g}"
        raise table.error(
            int((ratings == found).argmax()),
            f"the rating {found:g}, in {counted(int((ratings == found).sum()), 'row')}, "
            f'stands apart from the others. If it means "not rated", {remedy}. '
            f"If it is a rating, give {scale}.",
        )
    for sign in (1, -1):
        if (edge := _edge_before_strays(rated, some, sign)) is not None:
            value = rated.max() if sign > 0 else rated.min()
            ends = sorted((edge, rated.min() if sign > 0 else rated.max()))
            remedy = f"give --rating-scale {ends[0]:g},{ends[1]:g} --drop-bad-ratings"
            remedy = "leave its row out" if in_fit else remedy
            raise table.error(
                int((ratings == value).argmax()),
                f"the rating {value:g} is far from the rest, which end at {edge:g}. If it is a "
                f"slip, mend it, or {remedy}. If it is a rating, give {scale}.",
            )


def _edge_before_strays(ratings: Floats, some: Floats, sign: int) -> float | None:
    """The last rating before a gap with only a few beyond it. A long tail is not that."""
    some = np.sort(sign * some.astype(float))
    n_rare = max(1, int(_RARE * len(some)))
    if len(some) < 3 or (start := some[n_rare - 1]) == (edge := some[-1 - n_rare]):
        return None
    beyond = ratings[ratings > edge] if sign > 0 else -ratings[ratings < -edge]
    steps = np.unique(np.append(beyond, edge))
    apart = np.diff(np.unique(some[n_rare - 1 : -n_rare]))
    is_even = len(apart) < _MOST_STEPS and apart.max() <= _UNEVEN * apart.min()
    is_scale = is_even and np.mean(some == edge) >= 2 * _RARE
    has_long_tail = steps[:-1] - np.median(some) > 3 * (np.quantile(some, 0.95) - np.median(some))
    factors = np.where((steps[:-1] == edge) & is_scale, 1, np.where(has_long_tail, np.inf, _FAR))
    gaps = np.flatnonzero(np.diff(steps) > factors * (steps[:-1] - start))
    return sign * float(steps[gaps[0]]) if len(gaps) else None


def _find_marker(ratings: Floats) -> float | None:
    """A 0, a -1 or a 99 that stands apart from the scale, and is common."""
    levels, counts = np.unique(ratings, return_counts=True)
    if len(levels) < 4:
        return None
    shares, span = counts / counts.sum(), levels[-2] - levels[1]
    # Counts and skewed ratings fall away from their zero. A scale has a hump of its own.
    is_spike = counts[0] > 1.5 * counts[1] and counts[2:].max() > counts[1] and shares[0] >= 0.02
    is_scale = len(levels) <= _MOST_STEPS + 1
    is_stars = is_scale or (levels[1] == 1 and levels[-1] in (5, 10))  # Means have finer steps.
    if levels[0] == 0 and is_spike and is_stars:
        return 0.0
    # -1, 0, 1, 2 may be a scale. One that goes on, or has finer steps, starts at 0.
    if levels[0] == -1 and levels[1] >= 0 and (levels[1] > 0 or len(levels) > 5):
        return -1.0
    for at, gap in ((-1, levels[-1] - levels[-2]), (0, levels[1] - levels[0])):
        is_far = gap > 3 * (span + levels[2] - levels[1])
        # As surveys write it: a 9 after a scale that is in use up to its end.
        is_code = abs(levels[at]) in _CODES and is_scale and gap >= 3 * np.sort(np.diff(levels))[-2]
        is_code = is_code and min(counts[at], counts[1 if at == 0 else -2]) >= _FEW_ROWS
        if shares[at] > _RARE and counts[at] > 1 and (is_far or is_code):
            return float(levels[at])
    return None
