"""The training files as one set of rows: joined, checked, and with their ids encoded."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, permutations

import numpy as np
import pandas as pd

from svdstack.arrays import Codes, Floats, Mask, Seconds
from svdstack.data.candidates import run_starts
from svdstack.data.ids import IdMap
from svdstack.data.interactions import TARGET_EVENT, Layout, Pairs, Ratings, Spellings
from svdstack.data.repeats import among, pair_keys
from svdstack.data.times import times_from_order, with_ties_in_order
from svdstack.errors import InputError, counted
from svdstack.io.context import RawColumn, choose_context, find_column
from svdstack.io.formats import shown
from svdstack.io.logged import Log, are_logged, as_logged
from svdstack.io.names import is_count_name, plain
from svdstack.io.notes import Note, notes_on
from svdstack.io.options import ReadOptions
from svdstack.io.rating_checks import FEWEST_STARS, check_all_are_ratings
from svdstack.io.rows import ParsedRows, read_rows
from svdstack.io.schema import IMPLICIT_ADVICE, TRAINING_ONLY, resolve, sides_by_names_in
from svdstack.io.schema.events import check_has_no_events, target_event
from svdstack.io.schema.groups import ADDED_COLUMNS, check_no_column_is_guessed
from svdstack.io.schema.roles import UNUSED, TrainingInfo, check_names_exist
from svdstack.io.submission import YES_OR_NO, RatingScale
from svdstack.io.table import RawTable, TableSource, read_table, release_memory

MIN_RATINGS = 10
_ROWS_THAT_SHOW_A_SCALE = 20


@dataclass(frozen=True, eq=False)
class TrainingSet:
    name: str
    options: ReadOptions
    known: TrainingInfo
    """Ids that have a rating come first, then those that only have the history marker."""
    ratings: Ratings
    """Repeated pairs included."""
    history: Pairs
    """The rows that had the history marker in place of a rating."""
    scale: RatingScale
    left_out: dict[str, str]
    """Why each column that could have been context is not."""
    notes: tuple[Note, ...]
    log: Log | None = None
    """If the rows are candidates that were shown, with 0 for those not chosen."""


def read_training_set(
    sources: Sequence[TableSource],
    options: ReadOptions,
    list_length: int | None,
    test: RawTable | None,
    sample: RawTable | None,
    others: Sequence[RawTable],
    has_candidates: bool = False,
) -> TrainingSet:
    """Read and join the training files. The competition's other tables help to interpret them."""
    beside = [*filter(None, (test, sample)), *others]
    known = TrainingInfo(list_length=list_length, has_candidates=has_candidates)
    known = replace(known, events=target_event(options))
    parts, notes = list[ParsedRows](), list[Note]()
    for source in sources:
        table = read_table(source, "train", options)
        if not parts:
            check_names_exist([table, *beside], options.columns, "--columns")
        schema = resolve(table, "train", options, known, test=test, sample=sample)
        if not parts and not schema.certain and test:
            sides_by_names_in(test, schema)
        if options.implicit and not known.events:
            check_has_no_events(schema)
        if has_candidates:
            check_no_column_is_guessed(schema)
        parts.append(rows := read_rows(schema, known, beside))
        if known.events:
            rows.kinds_of_event(known)
            known = replace(known, events=rows.events)
        notes += notes_on(schema, rows.description)
        if rows.ratings is not None:
            check_all_are_ratings(rows.ratings, rows.schema.table, options)
        known = _with_columns_of(rows, known)
        if len(parts) < len(sources):
            known = known.extended(rows.users, rows.items)[0]
        del table, schema, rows

    name, id_names = " and ".join(rows.name for rows in parts), parts[0].id_names
    roles = parts[0].schema.roles.items()
    unshared = {parts[0].schema.name_of(at): r.why for at, r in roles if r.why == TRAINING_ONLY}
    if is_logged := has_candidates and are_logged(parts, options):
        parts = [as_logged(rows, options) for rows in parts]
        options = replace(options, liked_from=None, target_event=None, history_marker=None)
        # Rows of one time were shown together, and their order may give the labels away.
        options = replace(options, in_order=options.in_order and parts[0].times is None)
        known = replace(known, events=())
    elif has_candidates:
        unshared |= dict.fromkeys(parts[0].context, "the training rows are all positives")
    log = Log.of(parts) if is_logged else None
    masks = _rated_rows_of_all(parts, options)
    spellings = YES_OR_NO.spellings if options.implicit else _spellings(parts, masks)
    raw_context = _raw_context(parts, masks) if is_logged or not has_candidates else {}
    # The tables are as large as what is made of them, so they are freed first.
    columns = [(rows.users, rows.items, rows.times, rows.ratings) for rows in parts]
    del parts
    release_memory(sum(len(users) for users, *_ in columns))

    known, ratings, history, more_notes = _encode(columns, masks, known, options, is_logged)
    pairs, time_format = ratings.pairs, known.layout.time_format
    settles_ties = options.in_order and options.implicit and pairs.times is not None
    if settles_ties and pairs.times is not None:
        pairs = replace(pairs, times=with_ties_in_order(pairs.users, pairs.times))
        options = replace(options, in_order=False)  # From here on the times say it all.
    elif options.in_order:
        if pairs.times is not None:
            raise InputError(
                f"{name} has times, which already say what came when. Drop --in-order, or "
                "give --ignore-times as well."
            )
        times = times_from_order(pairs.users)
        if log and log.groups is not None:  # What was shown together was shown at once.
            starts = run_starts(pairs.users, log.groups)
            times = times[starts[1:] - 1].repeat(np.diff(starts))
        pairs, time_format = replace(pairs, times=times), "order"
    context, left_out = choose_context(raw_context, ratings.values, pairs.times, options)
    ratings = Ratings(pairs.with_columns(context), ratings.values)
    if log and len(sources) > 1:
        log, ratings = log.joined_by_group(ratings)
    check_ratings(name, ratings, implicit=options.implicit)
    scale = YES_OR_NO
    if not options.implicit:
        scale = RatingScale.of(ratings.values, rounded=options.round_to_scale, spellings=spellings)
    layout = Layout.of(ratings.pairs, id_names, spellings, time_format)
    layout = replace(layout, ties_in_order=settles_ties, numbered_lines=known.layout.numbered_lines)
    layout = replace(layout, event=known.layout.event)
    known, left_out = replace(known, layout=layout, context=context), left_out | unshared
    notes += more_notes
    return TrainingSet(name, options, known, ratings, history, scale, left_out, tuple(notes), log)


def _with_columns_of(rows: ParsedRows, known: TrainingInfo) -> TrainingInfo:
    """Add this file's column names. The first file also sets the column order and time format."""
    schema = rows.schema
    known = replace(known, names={**schema.names, **known.names})
    if known.order:
        return known
    filled = [at for at, cells in enumerate(schema.columns) if not cells.is_blank]
    filled = [at for at in filled if schema.roles.get(at, (UNUSED, ""))[1] not in ADDED_COLUMNS]
    order = [(schema.roles.get(at, (UNUSED,))[0], schema.name_of(at)) for at in filled]
    if rows.numbered_lines:
        order = [("item", "")]
    moment = None if rows.times is None else float(rows.times[0])
    layout = Layout(moment=moment, time_format=rows.time_format, numbered_lines=rows.numbered_lines)
    event = "".join(map(schema.name_of, schema.all_of("event")))
    return replace(known, order=order, layout=replace(layout, event=event))


def _spellings(parts: Sequence[ParsedRows], masks: Sequence[Mask | slice]) -> Spellings:
    """How each rating level is written in the first file that has it."""
    found = [dict(rows.spellings(rated)) for rows, rated in zip(parts, masks, strict=True)]
    return tuple(sorted(ChainMap(*found).items()))


def _raw_context(
    parts: Sequence[ParsedRows], masks: Sequence[Mask | slice]
) -> dict[str, list[RawColumn]]:
    """Each file's part of each context column, under the name that its first file gives it."""
    names: dict[str, str] = {}
    for name in chain(*(rows.context for rows in parts)):
        names.setdefault(plain(name), name)
    files = list(zip(parts, masks, strict=True))
    return {
        name: [find_column(rows.context, name, len(rows)).take(rated) for rows, rated in files]
        for name in names.values()
    }


def _encode(
    files: Sequence[tuple[pd.Categorical, pd.Categorical, Seconds | None, Floats | None]],
    masks: Sequence[Mask | slice],
    known: TrainingInfo,
    options: ReadOptions,
    is_logged: bool,
) -> tuple[TrainingInfo, Ratings, Pairs, list[str]]:
    """Join the files' users, items, times and ratings. Rows outside the masks become history."""
    known, joined, marked, notes = replace(known, users=IdMap(), items=IdMap()), None, [], []
    for (users, items, times, values), rated in zip(files, masks, strict=True):
        known, pairs = known.extended(users[rated], items[rated])
        values = np.ones(len(pairs), np.float32) if values is None else values[rated]
        own = Ratings(replace(pairs, times=None if times is None else times[rated]), values)
        if joined is not None and not (options.needs_ratings or is_logged):
            own = without_copies(own, joined.take(joined.values > 0), bool(known.events))
        if len(own) < len(pairs):
            notes.append(f"{counted(len(pairs) - len(own), 'row')} of an earlier file came again")
        joined = own if joined is None else Ratings.joined(joined, own)
    assert joined is not None
    for (users, items, times, _), rated in zip(files, masks, strict=True):
        if not isinstance(rated, slice):
            known, pairs = known.extended(users[~rated], items[~rated])
            when = times[~rated] if options.implicit and times is not None else None
            marked.append(replace(pairs, times=when))
    history = Pairs.joined(*marked) if marked else Pairs.empty()
    if (marker := options.history_marker) is not None and not options.grid:
        notes.append(f"{len(history):,} rows with the rating {marker:g} are history")
    return known, joined, history, notes


def _rated_rows_of_all(parts: Sequence[ParsedRows], options: ReadOptions) -> list[Mask | slice]:
    """`rated_rows` of each file. The files must agree in their scale, and in having times."""
    if len({rows.times is None for rows in parts}) > 1:
        lacking = next(rows.name for rows in parts if rows.times is None)
        raise InputError(
            f"{lacking} has no times, but another training file has. Give --ignore-times."
        )
    masks = [rated_rows(rows, options.history_marker) for rows in parts]
    if len(parts) < 2 or not options.needs_ratings or options.rating_scale:
        return masks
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
    return masks


def rated_rows(rows: ParsedRows, history_marker: float | None) -> Mask | slice:
    """A mask of the rows whose rating is not the marker, or a slice of all that copies nothing."""
    if history_marker is None or rows.ratings is None:
        return slice(None)
    if not (rated := rows.ratings != np.float32(history_marker)).any():
        raise InputError(f"Every rating in {rows.name} is the --history-marker.")
    return np.asarray(rated)


def without_copies(more: Ratings, own: Ratings, are_events: bool) -> Ratings:
    """`more` without the rows that `own` has too. A copy of a held-out row would leak it.

    If the values are kinds of event, a row of another kind is no copy.
    """
    if not len(more):
        return more
    both = Ratings.joined(own, more)
    keys = pair_keys(both.pairs.users, both.pairs.items)
    for column in (both.pairs.times, both.values if are_events else None):
        if column is not None:
            one, other = (np.unique(part, return_inverse=True)[1] for part in (keys, column))
            keys = pair_keys(one.astype(np.int32), other.astype(np.int32))
    return more.take(~among(keys[len(own) :], np.sort(keys[: len(own)])))


def check_ratings(name: str, ratings: Ratings, *, implicit: bool) -> None:
    """Refuse training rows that are too few, or ratings that are all the same."""
    values = ratings.values
    if not implicit and len(values) > 1 and values.min() == values.max():
        raise InputError(
            f"Every rating in {name} is {values[0]:g}, so this is implicit data: it tells what "
            f"was seen, not how it was liked. {IMPLICIT_ADVICE}"
        )
    if len(values) < MIN_RATINGS:
        rows = counted(len(values), "interaction" if implicit else "rating")
        raise InputError(f"{name} has only {rows}. {MIN_RATINGS} are needed.")


def keep_positives(training: TrainingSet) -> TrainingSet:
    """Drop interactions whose label or count is 0 or less. Of ratings and events, all stay."""
    rows, values, notes = training.ratings, training.ratings.values, list(training.notes)
    if training.log:
        if not (n_chosen := np.count_nonzero(values)) or np.ptp(values) == 0:
            raise InputError(
                f"All the candidates in {training.name} have one label, {values[0]:g}."
            )
        notes.append(f"{n_chosen:,} of the {len(values):,} shown items were chosen")
        return replace(training, notes=tuple(notes))
    if kinds := training.known.events:
        counts = np.bincount(values.astype(np.intp), minlength=TARGET_EVENT + 1)[TARGET_EVENT:]
        found = ", ".join(f"{shown(k)} ({n:,})" for k, n in zip(kinds, counts, strict=True) if n)
        if not counts[0]:
            raise InputError(
                f"--target-event {shown(kinds[0])} never occurs in {training.name}. Its events "
                f"are {found}."
            )
        notes.append(f"Events: {found}. All are learnt from, and {shown(kinds[0])} is predicted")
        return replace(training, notes=tuple(notes))
    if (liked_from := training.options.liked_from) is not None:
        if not (n_liked := np.count_nonzero(values >= np.float32(liked_from))):
            raise InputError(
                f"No rating in {training.name} reaches --liked-from {liked_from:g}. "
                f"They go from {values.min():g} to {values.max():g}."
            )
        share = f"{n_liked:,} of {len(values):,}"
        notes.append(f"{share} ratings are {liked_from:g} or more, and are positives")
        return replace(training, notes=tuple(notes))
    if values.max() <= 0:
        raise InputError(
            f"No value in {training.name} is above 0, so no row is a positive. If that column is "
            "no label or count, leave it out with --columns, such as user,item,-."
        )
    if _are_ratings_from_zero(values, training.known):
        notes.append(
            f"The values are ratings from 0 to {values.max():g}, so every row is a positive. If "
            "only the higher ones are, give --liked-from"
        )
        rows = replace(rows, values=np.ones_like(values))
    elif n_dropped := np.count_nonzero(values <= 0):
        training = _with_only(training, values > 0)
        rows = training.ratings
        dropped = counted(n_dropped, "row")
        notes.append(f"Left out {dropped} with a value of 0 or less: no positives")
    low, high = rows.values.min(), rows.values.max()
    if low == high:
        rows = replace(rows, values=np.ones_like(rows.values))
    else:
        notes.append(
            f"A row's value ({low:g} to {high:g}) is its confidence. For ratings, give --liked-from"
        )
    return replace(training, ratings=rows, notes=tuple(notes))


def _are_ratings_from_zero(values: Floats, known: TrainingInfo) -> bool:
    """Most ratings lie in the upper half of their scale, and most counts far below the highest."""
    names = [name for name, role in known.names.items() if role == "rating"]
    if values.min() != 0 or any(map(is_count_name, names)):
        return False
    above = values[values > 0]
    return bool(len(np.unique(above)) >= FEWEST_STARS and np.median(above) > above.max() / 2)


def _with_only(training: TrainingSet, kept: Mask) -> TrainingSet:
    """Keep some rows, and renumber the ids so that those which still have rows come first."""
    rows = training.ratings.take(kept)
    check_ratings(training.name, rows, implicit=True)
    users, user_codes = _first_seen_first(training.known.users, rows.pairs.users)
    items, item_codes = _first_seen_first(training.known.items, rows.pairs.items)
    pairs, history = (
        replace(old, users=user_codes[old.users], items=item_codes[old.items])
        for old in (rows.pairs, training.history)
    )
    known = replace(training.known, users=users, items=items)
    return replace(training, known=known, ratings=Ratings(pairs, rows.values), history=history)


def _first_seen_first(ids: IdMap, used: Codes) -> tuple[IdMap, Codes]:
    """Renumber ids in order of first use, unused ones last. Also maps old codes to new ones."""
    order = pd.unique(np.append(pd.unique(used), np.arange(len(ids)))).astype(np.intp)
    return IdMap(ids.labels[order]), np.argsort(order).astype(np.int32)
