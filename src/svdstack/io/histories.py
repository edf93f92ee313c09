"""Histories: those of --history, and those that come with queries, as --test-history's do."""

from dataclasses import replace

import numpy as np
import pandas as pd

from svdstack.arrays import Codes, Floats, Mask, Offsets, Seconds
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Pairs, Ratings, TargetUsers
from svdstack.data.repeats import are_new
from svdstack.data.times import END, places_within, with_ties_in_order
from svdstack.errors import InputError, counted
from svdstack.io.competition import Competition
from svdstack.io.duplicates import are_among
from svdstack.io.formats import shown
from svdstack.io.id_columns import match_spelling
from svdstack.io.notes import Note
from svdstack.io.rows import ParsedRows, check_some_are_known, read_with_notes
from svdstack.io.schema.events import target_event
from svdstack.io.schema.roles import TrainingInfo
from svdstack.io.table import RawTable
from svdstack.io.test_set import with_target_users
from svdstack.io.training_set import TrainingSet, without_copies


def read_history(
    table: RawTable, training: TrainingSet, known: TrainingInfo
) -> tuple[ParsedRows, list[Note]]:
    """Parse a history. If a log's events or ratings became labels, only the positives are kept."""
    given = training.log and training.log.options
    if not given or (given.target_event is None and given.liked_from is None):
        return read_with_notes(table, "history", training.options, known)
    known = replace(known, events=target_event(given))
    rows, notes = read_with_notes(table, "history", given, known)
    if not len(positives := rows.positives()):
        raise InputError(
            f"No row of {rows.name} is of the --target-event, or reaches --liked-from."
        )
    return replace(rows.take(positives), ratings=None, events=()), notes


def with_test_history(
    data: Competition,
    training: TrainingSet,
    test: RawTable | None,
    sample: RawTable | None,
    table: RawTable,
    known: TrainingInfo,
) -> tuple[Competition, list[Note]]:
    """Add the users who get a list, and the histories that they ask with."""
    options = training.options
    if data.numbered_lines:  # A test session's id must not be taken for a training line's number.
        data = replace(data, users=IdMap("training line " + data.users.labels))
        known = replace(known, users=data.users)
    rows, table_notes = read_history(table, training, known)
    check_some_are_known(rows, known)
    if data.ratings.pairs.times is None:
        raise InputError(
            "--test-history needs to know what came first. Give --in-order if each user's rows "
            "are in time order, or name the time column with --columns time=NAME."
        )
    if rows.numbered_lines:
        names = None
        if test or sample:
            listed, _ = with_target_users(data, test, sample, known, options)
            assert listed.target_users
            names = listed.users.decode(listed.target_users.users)
        elif not data.numbered_lines:
            raise InputError(
                f"{rows.name} names no users. Give a --test file or a sample that does."
            )
        rows = _with_names(rows, names, len(table), first=1 + len(known.users))
    data, notes = with_target_users(data, test, sample, known, options, rows)
    targets = data.target_users
    assert targets
    users = data.users.encode(match_spelling(rows.users, data.users, "user", rows.name))
    if not np.isin(users, targets.users).any():
        raise InputError(
            f"{rows.name} has none of the users who get a list. It starts with "
            f"{shown(rows.users[0])}, and they with {shown(data.users.labels[targets.users[0]])}."
        )
    pairs, n_own = data.ratings.pairs, len(data.ratings) - data.n_history
    if data.timing == "order" and are_new(targets.users, pairs) and pairs.times is not None:
        # The test's sessions follow the file's, so its later sessions are the more like them.
        times = np.append(END * np.arange(1, n_own + 1) / n_own, pairs.times[n_own:])
        data = replace(data, ratings=replace(data.ratings, pairs=replace(pairs, times=times)))
    histories = _complete(rows, users, targets.users, data, training)
    n_cold = len(np.setdiff1d(targets.users, histories.pairs.users))
    n_warm = counted(len(targets.users) - n_cold, "user")
    said = f"The histories of {n_warm} are input to their own lists, and are not trained on"
    notes = [*table_notes, *notes, said]
    if n_trained := np.count_nonzero(np.isin(targets.users, pairs.users)):
        notes.append(f"For {n_trained:,} of them, training rows of the same id are part of it")
    notes += [f"{n_cold:,} have no known item in theirs, and get popular items"] if n_cold else []
    assert data.implicit
    had = histories.pairs.take(data.implicit.seen(histories.values))
    if targets.answers and are_among(targets.answers, had).all():
        notes.append("The test's items are not scored, since all are in its histories")
        targets = TargetUsers(targets.users)
    targets = replace(targets, histories=histories)
    return replace(data, target_users=targets, cold_rows=n_cold), notes


def histories_for_groups(
    table: RawTable, users: Codes, data: Competition, training: TrainingSet
) -> tuple[Ratings, list[Note]]:
    """The histories of the users who have candidates, from --test-history."""
    known = replace(training.known, users=data.users, items=data.items)
    rows, notes = read_history(table, training, known)
    owners = data.users.encode(rows.users)
    if not (n_found := len(np.intersect1d(owners, users))):
        raise InputError(
            f"{rows.name} has none of the users who have candidates. It starts with "
            f"{shown(rows.users[0])}, and they with {shown(data.users.labels[users[0]])}."
        )
    said = f"The histories of {counted(n_found, 'user')} are input to their own groups alone"
    return _complete(rows, owners, users, data, training), [*notes, said]


def _complete(
    rows: ParsedRows, owners: Codes, users: Codes, data: Competition, training: TrainingSet
) -> Ratings:
    """The whole histories of `users`. `owners` has the user's code for each of the `rows`."""
    pairs = Pairs(owners, data.items.encode(rows.items), rows.times)
    given = history_with_values(pairs, rows.values(training.known), training)
    return complete_histories(given, users, data.ratings, training.known)


def _with_names(rows: ParsedRows, names: pd.Index | None, n_lines: int, first: int) -> ParsedRows:
    """Give lines that were numbered from `first` the test's `names`, or else numbers from 1."""
    names = pd.RangeIndex(1, n_lines + 1).astype("str") if names is None else names
    if len(names) != n_lines:
        raise InputError(
            f"{rows.name} has {counted(n_lines, 'line')} with no ids, and {len(names):,} users get "
            "a list. Give a line for each, or start each line with its user's id."
        )
    numbers = pd.to_numeric(pd.Series(names), errors="coerce")
    if numbers.notna().all() and numbers.min() in (0, 1) and np.ptp(numbers) == n_lines - 1:
        names = names[np.argsort(numbers)]  # They are the lines' numbers, in whatever order.
    lines = rows.users.categories.astype(int).to_numpy()[rows.users.codes] - first
    return replace(rows, ids={**rows.ids, "user": pd.Categorical.from_codes(lines, names)})


def history_with_values(pairs: Pairs, values: Floats | None, training: TrainingSet) -> Ratings:
    """A history's rows with their counts or ratings, and without those that are no positives."""
    if training.known.events and values is not None:
        return Ratings(pairs, values)
    own, options, liked_from = training.ratings, training.options, training.options.liked_from
    default = 1.0
    if liked_from is not None:  # Seen, and not known to be liked.
        lower = own.values[own.values < np.float32(liked_from)]
        default = float(lower.max()) if len(lower) else liked_from - 1
    filled = np.full(len(pairs), default, np.float32)
    if values is not None and len(np.unique(values)) > 1:
        filled = np.where(np.isnan(values) | (values == options.history_marker), filled, values)
    rows = Ratings(pairs, filled)
    return rows.take(filled > 0) if liked_from is None else rows


def complete_histories(
    given: Ratings, users: Codes, trained: Ratings, known: TrainingInfo
) -> Ratings:
    """All that these users have done when they ask: their training rows, and then the given ones.

    Unknown items are left out, and so are training rows that are given again, or that come after
    the user's last given row.
    """
    given = given.take(np.isin(given.pairs.users, users) & (given.pairs.items != UNKNOWN))
    own, layout = trained.take(np.isin(trained.pairs.users, users)).interactions(), known.layout
    asked, are_real = given.pairs, given.pairs.times is not None and layout.time_format != "order"
    if trained.pairs.times is None:
        asked = replace(asked, times=None)
    elif asked.times is None or not are_real:
        asked = replace(asked, times=_after(float(np.nanmax(trained.pairs.times)), asked))
    elif layout.ties_in_order:
        asked = replace(asked, times=with_ties_in_order(asked.users, asked.times))
    if are_real or own.pairs.times is None:
        own = without_copies(own, Ratings(asked, given.values), bool(known.events))
    else:
        own = own.take(~_given_again(own.pairs, asked))
    if own.pairs.times is not None and asked.times is not None:
        lasts = pd.Series(asked.times).groupby(asked.users).max().reindex(own.pairs.users)
        own = own.take(~(own.pairs.times > lasts.to_numpy()))
    return Ratings.joined(own, Ratings(Pairs(asked.users, asked.items, asked.times), given.values))


def _given_again(own: Pairs, given: Pairs) -> Mask:
    """Mark the training rows that a history with no real times stands for.

    One that starts as its user's training rows do replaces them all, and one that is their last
    rows replaces those. Any other comes after them.
    """
    size = 1 + max(own.users.max(initial=0), given.users.max(initial=0))
    n_own, n_given = (np.bincount(rows.users, minlength=size) for rows in (own, given))
    assert own.times is not None
    assert given.times is not None
    order, places = np.lexsort((own.times, own.users)), np.empty(len(own), np.intp)
    places[order] = places_within(own.users[order])
    items, firsts = given.items[np.lexsort((given.times, given.users))], n_given.cumsum() - n_given

    def matches(at: Offsets) -> Offsets:
        """For each user, how many training rows have the item at this place of the history."""
        rows = np.flatnonzero((at >= 0) & (at < n_given[own.users]))
        same = own.items[rows] == items[firsts[own.users[rows]] + at[rows]]
        return np.bincount(own.users[rows[same]], minlength=size)

    from_end, shared = places - (n_own - n_given)[own.users], np.minimum(n_own, n_given)
    # A single item that the user once started with is more likely a return to it.
    starts_alike = (matches(places) == shared) & (shared >= n_own.clip(max=2))
    is_the_end = matches(from_end) == n_given
    return np.asarray(starts_alike[own.users] | (is_the_end[own.users] & (from_end >= 0)))


def _after(moment: float, rows: Pairs) -> Seconds:
    """Times after this one, a second apart, in the order of each user's times or else rows."""
    order = np.lexsort((np.zeros(len(rows)) if rows.times is None else rows.times, rows.users))
    times = np.empty(len(rows))
    times[order] = moment + 1 + places_within(rows.users[order])
    return times
