"""From a competition's files to a `Competition`: each is read, and checked against the others."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from svdstack.data.ids import IdMap
from svdstack.data.interactions import Pairs, Ratings, SideFeatures
from svdstack.data.resemblance import timing_of
from svdstack.data.times import TEST_TIME
from svdstack.io.competition import Competition
from svdstack.io.context import ChosenContext
from svdstack.io.context_checks import context_like
from svdstack.io.duplicates import count_trained_on, settle_interactions, settle_repeats
from svdstack.io.options import DEFAULT_OPTIONS, Purpose, ReadOptions, listed, options_for
from svdstack.io.rows import Explanation, check_some_are_known, read_rows
from svdstack.io.schema import resolve
from svdstack.io.schema.roles import TrainingInfo
from svdstack.io.side_tables import read_side_tables
from svdstack.io.table import RawTable, TableSource, read_table
from svdstack.io.test_set import (
    count_cold,
    find_answers,
    find_target_users,
    read_test,
    share_context,
    share_times,
)
from svdstack.io.training_set import TrainingSet, history_rows, keep_positives, read_training_files
from svdstack.memory import refusing_what_does_not_fit

TableSources = TableSource | Sequence[TableSource] | None
"""One, or several that are joined."""


@refusing_what_does_not_fit("the competition's files")
def load_competition(
    train: TableSources,
    test: TableSource | None = None,
    sample_submission: TableSource | None = None,
    history: TableSources = None,
    user_features: TableSources = None,
    item_features: TableSources = None,
    *,
    options: ReadOptions = DEFAULT_OPTIONS,
    test_pairs: bool = True,
    lists: int | None = None,
    explanation: Explanation | None = None,
) -> Competition:
    """Read a competition's files, and check them against each other.

    `lists` is the length of the list that each user is to get, if that is the task. An
    `explanation` is told the role of every column.
    """
    options, explanation = options_for(options, lists), explanation or Explanation()

    def read(sources: TableSources, purpose: Purpose) -> list[RawTable]:
        return [read_table(source, purpose, options) for source in listed(sources)]

    asked = (
        next(iter(read(test, "test")), None),
        next(iter(read(sample_submission, "sample")), None),
    )
    histories = read(history, "history")
    sides = read(user_features, "user features"), read(item_features, "item features")
    others = [*asked, *histories, *sides[0], *sides[1]]
    rated = read_training_files(listed(train), options, lists, others, explanation)
    rated = keep_positives(rated, options) if options.implicit else rated
    data = _without_the_test(rated, histories, sides, options, explanation)
    known = replace(rated.known, users=data.users, items=data.items)
    if lists:
        return _with_lists(data, rated, asked, known, options, explanation)
    if test_pairs and not options.implicit:
        data = replace(data, test_pairs=True)
    return _with_pairs(data, rated, asked, known, options, explanation)


def _without_the_test(
    rated: TrainingSet,
    histories: Sequence[RawTable],
    sides: tuple[Sequence[RawTable], Sequence[RawTable]],
    options: ReadOptions,
    explanation: Explanation,
) -> Competition:
    """Repeated pairs are not settled yet."""
    users, items, notes = rated.users, rated.items, list[str]()
    seen = [(rated.marked, None)]
    for table in histories:
        known = replace(rated.known, users=users, items=items)
        rows = read_rows(schema := resolve(table, "history", options, known), known)
        check_some_are_known(rows, known)
        explanation.add(schema, rows.description)
        notes.append(rows.description)
        users, user_codes = users.extend(rows.users)
        items, item_codes = items.extend(rows.items)
        seen.append((Pairs(user_codes, item_codes, rows.times), rows.ratings))  # type: ignore[arg-type]
    more = [history_rows(*part, rated, options) for part in seen] if options.implicit else []

    def features(
        side: str, tables: Sequence[RawTable], ids: IdMap
    ) -> tuple[IdMap, SideFeatures | None]:
        purpose: Purpose = "user features" if side == "user" else "item features"
        known = replace(rated.known, users=users, items=items)
        schemas = [resolve(table, purpose, options, known) for table in tables]
        found = read_side_tables(schemas, side, ids, notes)
        for schema in schemas:
            explanation.add(schema, next(note for note in notes[::-1] if schema.table.name in note))
        return found

    users, about_users = features("user", sides[0], users)
    items, about_items = features("item", sides[1], items)
    layout = rated.known.layout
    return Competition(
        users=users,
        items=items,
        ratings=Ratings.joined(rated.ratings, *more) if any(more) else rated.ratings,
        history=Pairs.empty() if options.implicit else Pairs.joined(*(pairs for pairs, _ in seen)),
        user_features=about_users,
        item_features=about_items,
        test=None,
        test_ratings=None,
        template=None,
        test_pairs=False,
        notes=tuple(notes),
        cold_rows=0,
        n_users=len(users),
        n_items=len(items),
        column_names=layout.names,
        spellings=layout.spellings,
        time_format=layout.time_format,
        timing="order" if options.in_order else "unknown",
    )


def _with_lists(
    data: Competition,
    rated: TrainingSet,
    asked: tuple[RawTable | None, RawTable | None],
    known: TrainingInfo,
    options: ReadOptions,
    explanation: Explanation,
) -> Competition:
    data = settle_interactions(data, rated, options, list(rated.notes))
    assert data.implicit
    options, notes = replace(options, allow_seen=data.implicit.allow_seen), list(data.notes)
    found = find_target_users(*asked, known, data.ratings.pairs, options, explanation, notes)
    return replace(
        data,
        users=found.users,
        target_users=found.target_users,
        template=found.template,
        cold_rows=found.n_cold,
        timing=data.timing if options.in_order else found.timing,
        notes=tuple(notes),
    )


def _with_pairs(
    data: Competition,
    rated: TrainingSet,
    tables: tuple[RawTable | None, RawTable | None],
    known: TrainingInfo,
    options: ReadOptions,
    explanation: Explanation,
) -> Competition:
    if any(tables):
        data, rated = _with_test_rows(data, rated, tables, known, options, explanation)
    if options.implicit:
        return settle_interactions(data, rated, options, list(rated.notes))
    context = ChosenContext(rated.ratings.pairs.context, rated.left_out)
    line = context.line() if context.columns or context.left_out else None
    settled = settle_repeats(rated, data.test, options.duplicates)
    ratings, test, notes = settled.ratings, data.test, list(data.notes)
    if test is not None:
        test = replace(test, times=np.full(len(test), TEST_TIME)) if options.in_order else test
        ratings, test = share_times(ratings, test, notes)
    return replace(
        data,
        ratings=ratings,
        test=test,
        has_repeats=settled.has_repeats,
        test_repeats=settled.test_repeats,
        held_out_with=settled.held_out_with,
        notes=tuple(filter(None, [*rated.notes, line, settled.note, *notes])),
    )


def _with_test_rows(
    data: Competition,
    rated: TrainingSet,
    tables: tuple[RawTable | None, RawTable | None],
    known: TrainingInfo,
    options: ReadOptions,
    explanation: Explanation,
) -> tuple[Competition, TrainingSet]:
    """And the training rows, less any context that is of no use for these."""
    n_tables = len(explanation.tables)
    rows, order, template = read_test(*tables, known, rated.scale, options, explanation)
    notes = [*data.notes, *(table.description for table in explanation.tables[n_tables:])]
    users = data.users.extend_sorted(rows.users.categories)
    items = data.items.extend_sorted(rows.items.categories)
    codes = users.encode(rows.users), items.encode(rows.items)
    test = Pairs(*codes, rows.times, context_like(rows.context, known, len(rows))).take(order)
    ratings, test, left_out = share_context(rated.ratings, test, rows, order, options)
    explanation.leave_out(left_out)
    rated = replace(rated, ratings=ratings, left_out=rated.left_out | left_out)

    answers = find_answers(rows, order, rated.scale, options, notes) if tables[0] else None
    if answers is not None and not options.implicit:
        if n_known := count_trained_on(test, answers, ratings):
            answers = None
            notes.append(
                f"{n_known:,} of the {len(test):,} rows of {rows.name} are in the training file "
                "with the same rating, and so are not held out. The test is not scored"
            )
        elif len(answers) > len(ratings):
            notes.append(f"{rows.name} has more ratings than the training file. Are they swapped?")
    timing, cold_rows = data.timing, count_cold(ratings.pairs, test, notes)
    if options.implicit:
        timing = timing if options.in_order else timing_of(test, ratings.pairs)
        test = Pairs(test.users, test.items)  # A drawn negative has no time.
    n_users, n_items = (len(users), len(items)) if data.test_pairs else (data.n_users, data.n_items)
    for features, n_ids in ((data.user_features, n_users), (data.item_features, n_items)):
        if features is not None:
            features.matrix.resize((n_ids, features.matrix.shape[1]))
    return replace(
        data,
        users=users,
        items=items,
        test=test,
        test_ratings=answers,
        template=template,
        notes=tuple(notes),
        cold_rows=cold_rows,
        n_users=n_users,
        n_items=n_items,
        timing=timing,
    ), rated
