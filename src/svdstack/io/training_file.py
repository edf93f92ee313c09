"""The training files as one, with ids encoded, history set apart and context understood."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np

from svdstack.data.ids import IdMap
from svdstack.data.interactions import Layout, Pairs, Ratings
from svdstack.data.repeats import among, pair_keys
from svdstack.data.times import times_from_order
from svdstack.errors import InputError, counted
from svdstack.io.context import Further, understand
from svdstack.io.explanation import Explanation
from svdstack.io.formats.sources import Source
from svdstack.io.names import plain
from svdstack.io.oddities import check_all_are_ratings
from svdstack.io.options import ReadOptions
from svdstack.io.rows import Rows, read_rows
from svdstack.io.schema.from_flags import check_names_exist
from svdstack.io.schema.resolver import IMPLICIT_ADVICE, TRAINING_ONLY, resolve, sides_by_names_in
from svdstack.io.schema.roles import UNUSED, Known
from svdstack.io.submission.ratings import YES_OR_NO, Scale
from svdstack.io.table import Table, read_table, release_memory

MIN_RATINGS = 10
_ROWS_THAT_SHOW_A_SCALE = 20


@dataclass(frozen=True, eq=False)
class TrainingFile:
    name: str
    users: IdMap
    items: IdMap
    """Ids with a rating come first, then those that only have the history marker."""
    ratings: Ratings
    """Repeated pairs included."""
    marked: Pairs
    """The rows that had the history marker for a rating."""
    scale: Scale
    known: Known
    """What its columns and its times say about the other files. It has no ids."""
    left_out: dict[str, str]
    """Why each column that could have been context is not."""
    notes: tuple[str, ...]
    implicit: bool = False


def read_training_files(
    sources: Sequence[Source],
    options: ReadOptions,
    lists: int | None,
    others: Sequence[Table | None],
    explanation: Explanation,
) -> TrainingFile:
    """`others` are the test file, the sample, and then any further tables."""
    test, sample, *_ = others
    known, parts, beside = (
        Known(list_length=lists),
        list[Rows](),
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


def _learnt(known: Known, rows: Rows, *, more: bool) -> Known:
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
    parts: list[Rows], options: ReadOptions, known: Known, explanation: Explanation
) -> TrainingFile:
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
    further = {name: list[Further]() for name in in_order}
    for rows, rated in zip(parts, masks, strict=True):
        spellings = {} if options.implicit else dict(rows.spellings(rated)) | spellings
        own = {plain(name): raw for name, raw in rows.context.items()}
        for column, texts in further.items():
            texts.append((own.get(plain(column)) or Further.absent(len(rows))).take(rated))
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
        scale = Scale.of(ratings.values, rounded=options.round_to_scale, spellings=spelt)
    layout = Layout.of(ratings.pairs, id_names, spelt, time_format)
    known = replace(known, users=IdMap(), items=IdMap(), layout=layout, context=context.columns)
    return TrainingFile(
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


def _check_one_scale(parts: Sequence[Rows], masks: Sequence[Any], options: ReadOptions) -> None:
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


def rated_rows(rows: Rows, history_marker: float | None) -> Any:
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
