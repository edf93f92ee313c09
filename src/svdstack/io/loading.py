"""From a competition's files to a `Competition`: each is read, and checked against the others."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from svdstack.arrays import Floats, Mask
from svdstack.data.interactions import TARGET_EVENT, Pairs, Ratings, VisibleRows
from svdstack.data.resemblance import timing_of
from svdstack.data.times import END, TEST_TIME, times_from_order, with_ties_in_order
from svdstack.errors import InputError, counted
from svdstack.io.allowed_items import column_of_items, with_allowed_items
from svdstack.io.competition import Competition
from svdstack.io.context import describe_context
from svdstack.io.context_checks import context_like
from svdstack.io.duplicates import are_among, count_trained_on, settle_interactions, settle_ratings
from svdstack.io.groups import with_test_groups
from svdstack.io.histories import (
    histories_for_groups,
    history_with_values,
    read_history,
    with_test_history,
)
from svdstack.io.notes import Note, TableRoles
from svdstack.io.options import DEFAULT_OPTIONS, Purpose, ReadOptions, listed, options_for
from svdstack.io.rows import check_some_are_known
from svdstack.io.schema.roles import TrainingInfo
from svdstack.io.side_tables import read_side_tables
from svdstack.io.table import RawTable, TableSource, TableSources, read_table, read_tables
from svdstack.io.test_set import read_test, with_target_users, without_useless_context
from svdstack.io.training_set import TrainingSet, keep_positives, read_training_set
from svdstack.memory import refusing_what_does_not_fit

_NEARLY_ALL = 0.9


@refusing_what_does_not_fit("the competition's files")
def load_competition(
    train: TableSources,
    test: TableSource | None = None,
    sample_submission: TableSource | None = None,
    history: TableSources = None,
    user_features: TableSources = None,
    item_features: TableSources = None,
    test_history: TableSource | None = None,
    candidates: TableSource | None = None,
    *,
    options: ReadOptions = DEFAULT_OPTIONS,
    test_pairs: bool = True,
    later_rows: bool = True,
    lists: int | None = None,
    on_table: Callable[[TableRoles], object] | None = None,
) -> Competition:
    """Read a competition's files, and check them against each other.

    `lists` is the length of the list that each user is to get, if that is the task. `on_table` is
    called with the roles of each table's columns.
    """
    if test_history is not None and not lists:
        raise InputError("--test-history is for lists. Give a --metric such as mrr@20.")
    if candidates is not None and not lists:
        raise InputError(
            "--candidates is for lists: give a --metric such as ndcg@10 or gauc. For any other "
            "metric, give the file as --test."
        )
    candidate_table = _table_if_given(candidates, "test", replace(options, implicit=True))
    allowed_column = column_of_items(candidate_table, options) if candidate_table else None
    to_order = candidate_table if allowed_column is None else None
    options = options_for(options, lists, has_candidates=to_order is not None)
    if not (later_rows or to_order):
        raise InputError(
            "--no-later-rows is for --candidates that are to be put in order. Drop it."
        )
    test_history = _table_if_given(test_history, "history", options)
    test = _table_if_given(test, "test", options)
    sample = _table_if_given(sample_submission, "sample", options)
    histories = read_tables(history, "history", options)
    of_users = read_tables(user_features, "user features", options)
    of_items = read_tables(item_features, "item features", options)
    others = [*histories, *listed(test_history), *of_users, *of_items]
    if to_order:
        training = read_training_set(
            listed(train), options, None, to_order, None, others, has_candidates=True
        )
    else:
        training = read_training_set(listed(train), options, lists, test, sample, others)
    training = keep_positives(training) if options.implicit else training

    data, training, side_notes = _without_test(training, histories, of_users, of_items)
    if candidate_table and allowed_column is not None:
        data, more_notes = with_allowed_items(data, candidate_table, allowed_column, training)
        side_notes += more_notes
    known, test_notes = replace(training.known, users=data.users, items=data.items), list[Note]()
    data = replace(data, test_pairs=test_pairs and not options.implicit)
    if to_order and lists:
        visible: VisibleRows = ("all" if later_rows else "earlier") if test_pairs else "none"
        data, training, test_notes = with_test_groups(
            data, training, to_order, test, sample, options, lists, visible
        )
    elif not lists and (test or sample):
        data, training, test_notes = _with_test_pairs(data, training, test, sample, known)
    settle = settle_interactions if options.implicit else settle_ratings
    data, repeat_notes = settle(data, training)
    if data.groups and data.test:
        if test_history:
            had, history_notes = histories_for_groups(test_history, data.test.users, data, training)
            data = replace(data, groups=replace(data.groups, histories=had))
            test_notes += history_notes
    elif test_history:
        data, test_notes = with_test_history(data, training, test, sample, test_history, known)
    elif lists:
        data, test_notes = with_target_users(data, test, sample, known, options)
    elif data.test is not None and not options.implicit:
        data, time_notes = _with_shared_times(data, data.test)
        test_notes += time_notes

    notes, context, left_out = [*training.notes], training.ratings.pairs.context, training.left_out
    notes += [describe_context(context, left_out)] if context or left_out else []
    notes += [*repeat_notes, *side_notes, *test_notes]
    for note in notes:
        if on_table and isinstance(note, TableRoles):
            on_table(note.without_context(left_out))
    return replace(data, notes=tuple(note for note in notes if isinstance(note, str)))


def _table_if_given(source: TableSource, purpose: Purpose, options: ReadOptions) -> RawTable | None:
    return None if source is None else read_table(source, purpose, options)


def _without_test(
    training: TrainingSet,
    histories: Sequence[RawTable],
    of_users: Sequence[RawTable],
    of_items: Sequence[RawTable],
) -> tuple[Competition, TrainingSet, list[Note]]:
    """The training rows with their history and side features. Repeats are not settled yet.

    The training set gains any kinds of event that only the history has.
    """
    known, options, notes = training.known, training.options, list[Note]()
    seen: list[tuple[Pairs, Floats | None]] = [(training.history, None)]
    for table in histories:
        rows, own_notes = read_history(table, training, known)
        check_some_are_known(rows, known)
        notes += own_notes
        known, pairs = known.extended(rows.users, rows.items)
        seen.append((replace(pairs, times=rows.times), rows.values(known)))
        known = replace(known, events=rows.events)
    training = replace(training, known=replace(training.known, events=known.events))
    more = [_as_interactions(*part, training) for part in seen] if options.implicit else []
    users, about_users, _, user_notes = read_side_tables(of_users, "user", known, options)
    items, about_items, titles, item_notes = read_side_tables(of_items, "item", known, options)
    data = Competition(
        users=users,
        items=items,
        ratings=Ratings.joined(training.ratings, *more) if any(more) else training.ratings,
        history=Pairs.empty() if options.implicit else Pairs.joined(*(pairs for pairs, _ in seen)),
        user_features=about_users,
        item_features=about_items,
        test=None,
        test_ratings=None,
        template=None,
        test_pairs=False,
        notes=(),
        cold_rows=0,
        n_users=len(users),
        n_items=len(items),
        column_names=known.layout.names,
        spellings=known.layout.spellings,
        time_format=known.layout.time_format,
        ties_in_order=known.layout.ties_in_order,
        numbered_lines=known.layout.numbered_lines,
        timing="order" if options.in_order else "unknown",
        event_column=known.layout.event,
        item_titles=titles,
    )
    return data, training, [*notes, *user_notes, *item_notes]


def _as_interactions(pairs: Pairs, values: Floats | None, training: TrainingSet) -> Ratings:
    """History in the form of the training rows. If it has no times, it comes before them."""
    own = training.ratings
    if own.pairs.times is not None and pairs.times is None and len(pairs):
        kept = ~_restates(history_with_values(pairs, values, training), pairs, training)
        pairs, values = pairs.take(kept), None if values is None else values[kept]
    if own.pairs.times is None:
        times = None
    elif training.options.in_order and len(pairs):
        times = times_from_order(pairs.users) - END
    else:
        times = np.full(len(pairs), own.pairs.times.min()) if pairs.times is None else pairs.times
        if training.known.layout.ties_in_order:
            times = with_ties_in_order(pairs.users, times)
    return history_with_values(Pairs(pairs.users, pairs.items, times), values, training)


def _restates(history: Ratings, pairs: Pairs, training: TrainingSet) -> Mask:
    """Mark the `pairs` that the training rows have, if the history has nearly all of its users'.

    It is then a summary of them with no times, and would give held-out rows away.
    """
    own = training.ratings.take(training.ratings.values > 0)
    if training.known.events:
        own, history = (rows.take(rows.values == TARGET_EVENT) for rows in (own, history))
    theirs = own.pairs.take(np.isin(own.pairs.users, history.pairs.users))
    is_a_summary = len(theirs) > 0 and are_among(theirs, history.pairs).mean() > _NEARLY_ALL
    return are_among(pairs, own.pairs) & is_a_summary


def _with_test_pairs(
    data: Competition,
    training: TrainingSet,
    test_table: RawTable | None,
    sample: RawTable | None,
    known: TrainingInfo,
) -> tuple[Competition, TrainingSet, list[Note]]:
    """Add the pairs to predict. The training set loses any context that is useless for them."""
    options = training.options
    rows, order, template, notes = read_test(test_table, sample, known, training.scale, options)
    users = data.users.extend_sorted(rows.users.categories)
    items = data.items.extend_sorted(rows.items.categories)
    codes = users.encode(rows.users), items.encode(rows.items)
    test = Pairs(*codes, rows.times, context_like(rows.context, known, len(rows))).take(order)

    training, test = without_useless_context(training, test, rows, order)
    rated, answers = training.ratings.pairs, None
    if test_table and rows.ratings is not None:
        answers, answer_notes = _test_answers(test, rows.ratings[order], rows.name, training)
        notes += answer_notes
    new_user, new_item = test.users > rated.users.max(), test.items > rated.items.max()
    if cold_rows := int(np.count_nonzero(new_user | new_item)):
        notes.append(
            f"{cold_rows:,} of {len(test):,} test rows are cold: {new_user.sum():,} have a new "
            f"user, {new_item.sum():,} a new item, {(new_user & new_item).sum():,} both"
        )
    if options.implicit:
        data = data if options.in_order else replace(data, timing=timing_of(test, rated))
        test = Pairs(test.users, test.items)  # A sampled negative has no time.
    if data.test_pairs:
        data = replace(data, n_users=len(users), n_items=len(items))
        for features, ids in ((data.user_features, users), (data.item_features, items)):
            if features is not None:
                features.matrix.resize((len(ids), features.matrix.shape[1]))
    data = replace(data, users=users, items=items, test=test, test_ratings=answers)
    return replace(data, template=template, cold_rows=cold_rows), training, notes


def _test_answers(
    test: Pairs, values: Floats, name: str, training: TrainingSet
) -> tuple[Floats | None, list[str]]:
    """The test file's ratings if they are held-out answers, or else a note on why they are not."""
    options, scale = training.options, training.scale
    n_missing = np.count_nonzero(np.isnan(values) | (values == options.history_marker))
    if n_missing == len(values) or values.min() == values.max():
        return None, [f"The ratings in {name} are filler, and are not scored"]
    if n_missing:
        return None, [f"{name} has {counted(n_missing, 'row')} with no rating, so it is not scored"]
    if training.known.events:
        return (values == TARGET_EVENT).astype(np.float32), []
    if options.implicit:
        if options.liked_from is None and values.min() <= 0 < values.max():
            return (values > 0).astype(np.float32), []
        if np.isin(values, (0, 1)).all():
            return values, []
        if options.liked_from is not None:
            return (values >= np.float32(options.liked_from)).astype(np.float32), []
        return None, [f"The values in {name} are not just 0 and 1, and are not scored"]
    if np.mean((values < scale.low) | (values > scale.high)) > 0.5:
        return None, [f"The ratings in {name} are off the training scale, and are not scored"]
    if n_known := count_trained_on(test, values, training.ratings):
        return None, [
            f"{n_known:,} of the {len(test):,} rows of {name} are in the training file with the "
            "same rating, and so are not held out. The test is not scored"
        ]
    if len(values) > len(training.ratings):
        return values, [f"{name} has more ratings than the training file. Are they swapped?"]
    return values, []


def _with_shared_times(data: Competition, test: Pairs) -> tuple[Competition, list[str]]:
    """Drop times that only one file has. They would help in validation, but not on the test."""
    if data.timing == "order":
        test = replace(test, times=np.full(len(test), TEST_TIME))
    if (data.ratings.pairs.times is None) == (test.times is None):
        return replace(data, test=test), []
    lacking = "test" if test.times is None else "training"
    note = f"Times are not used, since the {lacking} file has none"
    ratings = replace(data.ratings, pairs=replace(data.ratings.pairs, times=None))
    return replace(data, ratings=ratings, test=replace(test, times=None)), [note]
