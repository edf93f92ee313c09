"""From a competition's files to a `Competition`: each is read, and checked against the others."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from svdstack.errors import InputError
from svdstack.features.arrays import Layout
from svdstack.features.ids import IdMap
from svdstack.features.ratings import Pairs, Ratings, SideFeatures
from svdstack.features.resemblance import timing_of
from svdstack.features.row_order import TEST_TIME
from svdstack.io.asked_pairs import count_cold, find_answers, read_test, share_times
from svdstack.io.audience import find_audience
from svdstack.io.competition import Competition
from svdstack.io.context import context_like
from svdstack.io.duplicates import Settled, settle_repeats
from svdstack.io.explaining import explain, unused_in_training
from svdstack.io.feature_table import read_feature_table
from svdstack.io.formats.sheet import Sheet
from svdstack.io.formats.sources import Source, open_sheet
from svdstack.io.id_checks import check_ids
from svdstack.io.implicit_rows import (
    history_rows,
    keep_positives,
    options_for,
    read_history,
    settle_interactions,
)
from svdstack.io.list_file import read_list_file
from svdstack.io.options import DEFAULT_OPTIONS, ReadOptions
from svdstack.io.table import Table, read_table
from svdstack.io.training_file import TrainingFile, read_training_file
from svdstack.memory import refusing_what_does_not_fit


@refusing_what_does_not_fit("the competition's files")
def load_competition(
    train: Source,
    test: Source | None = None,
    sample_submission: Source | None = None,
    history: Source | None = None,
    user_features: Source | None = None,
    item_features: Source | None = None,
    *,
    options: ReadOptions = DEFAULT_OPTIONS,
    test_pairs: bool = True,
    lists: int | None = None,
) -> Competition:
    """Read a competition's files, and check them against each other.

    `lists` is the length of the list that each user is to get, if that is the task.
    """
    options = options_for(options, lists)
    sheet = open_sheet(train, "train", options)
    test_sheet = None if lists or test is None else open_sheet(test, "test", options)
    sample = None
    if not lists and sample_submission is not None:
        sample = open_sheet(sample_submission, "sample", options)
    rated = read_training_file(sheet, options, explain(sheet, test_sheet, sample, options))
    rated = keep_positives(rated, options) if options.implicit else rated
    known = _read_known(rated, history, user_features, item_features, options)
    unused = unused_in_training(sheet, test_sheet or sample, rated.column_names)
    notes = [*rated.notes, *([] if options.implicit else unused)]
    if lists:
        return _with_lists(known, rated, test, sample_submission, lists, options, notes)
    return _with_pairs(known, rated, test_sheet, sample, options, test_pairs, notes)


def _read_known(
    rated: TrainingFile,
    history: Source | None,
    user_features: Source | None,
    item_features: Source | None,
    options: ReadOptions,
) -> Competition:
    """All that does not depend on the test. Repeated pairs are not settled yet."""
    users, items, looked_at = rated.users, rated.items, rated.marked
    notes: list[str] = []
    more = [history_rows(looked_at, None, rated, options)] if options.implicit else []
    if history is not None:
        if options.implicit:
            table = read_history(history, rated, options)
        else:
            table = read_table(history, "history", options, rated.column_names)
        table = table.with_zeros(users, items)
        trusted = _order_is_trusted(table, rated, options.history_columns)
        check_ids(table, users, items, "--history-columns", trust_order=trusted)
        users, items, pairs = _encode(table, users, items, Layout())
        looked_at = Pairs.joined(looked_at, pairs)
        more += [history_rows(pairs, table.ratings, rated, options)] if options.implicit else []
        notes.append(table.description)
    users, about_users = _read_features(user_features, "user", users, rated, options, notes)
    items, about_items = _read_features(item_features, "item", items, rated, options, notes)
    return Competition(
        users=users,
        items=items,
        ratings=Ratings.joined(rated.ratings, *more) if any(more) else rated.ratings,
        history=Pairs.empty() if options.implicit else looked_at,
        user_features=_with_rows(about_users, len(users)),
        item_features=_with_rows(about_items, len(items)),
        test=None,
        test_ratings=None,
        template=None,
        test_pairs=False,
        notes=tuple(notes),
        cold_rows=0,
        n_users=len(users),
        n_items=len(items),
        column_names=rated.layout.names,
        spellings=rated.layout.spellings,
        timing="order" if options.in_order else "unknown",
    )


def _with_lists(
    known: Competition,
    rated: TrainingFile,
    test: Source | None,
    sample: Source | None,
    length: int,
    options: ReadOptions,
    notes: list[str],
) -> Competition:
    known = settle_interactions(known, rated, options, notes)
    assert known.implicit
    options = replace(options, allow_seen=known.implicit.allow_seen)
    notes, names = list(known.notes), rated.column_names
    test_file = None if test is None else read_list_file(test, "test", options, names)
    shape = None if sample is None else read_list_file(sample, "sample", options, names)
    found = find_audience(
        test_file, shape, known.users, known.items, known.ratings.pairs, length, options, notes
    )
    return replace(
        known,
        users=found.users,
        audience=found.audience,
        template=found.template,
        cold_rows=found.n_cold,
        notes=tuple(notes),
    )


def _with_pairs(
    known: Competition,
    rated: TrainingFile,
    test: Sheet | None,
    sample: Sheet | None,
    options: ReadOptions,
    test_pairs: bool,
    training_notes: list[str],
) -> Competition:
    users, items, notes = known.users, known.items, list(known.notes)
    asked, answers, template = None, None, None
    if test or sample:
        table, rows, template = read_test(test, sample, rated, options, notes)
        said = options.submission_columns if test is None else options.test_columns
        flag = "--submission-columns" if test is None else "--test-columns"
        check_ids(table, users, items, flag, trust_order=_order_is_trusted(table, rated, said))
        # By id, so that no code depends on the order of the test's rows.
        users = users.extend(table.users.categories.sort_values())[0]
        items = items.extend(table.items.categories.sort_values())[0]
        users, items, asked = _encode(table, users, items, rated.layout, rows)
        answers = None if test is None else find_answers(table, rows, rated.scale, options, notes)
        if answers is not None and len(answers) > len(rated.ratings) and not options.implicit:
            notes.append(f"{table.name} has more ratings than the training file. Are they swapped?")
    timing = known.timing
    if options.implicit:
        settled, test_pairs = Settled(known.ratings), False
        if asked is not None:
            timing = timing if options.in_order else timing_of(asked, rated.ratings.pairs)
            asked = Pairs(asked.users, asked.items)  # A drawn negative has no time.
    else:
        settled = settle_repeats(rated, asked, options.duplicates)
        if asked is not None:
            asked = (
                replace(asked, times=np.full(len(asked), TEST_TIME)) if options.in_order else asked
            )
            ratings, asked = share_times(settled.ratings, asked, notes)
            settled = replace(settled, ratings=ratings)
    cold_rows = 0 if asked is None else count_cold(settled.ratings.pairs, asked, notes)
    n_users, n_items = (len(users), len(items)) if test_pairs else (known.n_users, known.n_items)
    posed = replace(
        known,
        users=users,
        items=items,
        user_features=_with_rows(known.user_features, n_users),
        item_features=_with_rows(known.item_features, n_items),
        test=asked,
        test_ratings=answers,
        template=template,
        test_pairs=test_pairs,
        notes=tuple(notes),
        cold_rows=cold_rows,
        n_users=n_users,
        n_items=n_items,
        timing=timing,
    )
    if options.implicit:
        return settle_interactions(posed, rated, options, training_notes)
    return _settled(posed, settled, training_notes)


def _settled(data: Competition, settled: Settled, training_notes: list[str]) -> Competition:
    return replace(
        data,
        ratings=settled.ratings,
        has_repeats=settled.has_repeats,
        test_repeats=settled.test_repeats,
        notes=tuple(filter(None, [*training_notes, settled.note, *data.notes])),
    )


def _order_is_trusted(table: Table, rated: TrainingFile, own_flag: str | None) -> bool:
    return bool(own_flag) or (table.columns.certain and rated.columns_certain)


def _encode(
    table: Table, users: IdMap, items: IdMap, layout: Layout, rows: Any = slice(None)
) -> tuple[IdMap, IdMap, Pairs]:
    users, user_codes = users.extend(table.users[rows])
    items, item_codes = items.extend(table.items[rows])
    times = None if table.times is None else table.times[rows]
    further = {name: column.take(rows) for name, column in table.further.items()}
    context = context_like(further, layout, len(user_codes))
    return users, items, Pairs(user_codes, item_codes, times, context)


def _read_features(
    source: Source | None,
    side: str,
    ids: IdMap,
    rated: TrainingFile,
    options: ReadOptions,
    notes: list[str],
) -> tuple[IdMap, SideFeatures | None]:
    if source is None:
        return ids, None
    table = read_feature_table(source, side, ids, options, rated.column_names)
    if table.mismatch:
        raise InputError(table.mismatch)
    notes += [table.description, *([f"Warning: {table.doubt}"] if table.doubt else [])]
    return table.ids, table.features if len(table.features.groups) else None


def _with_rows(features: SideFeatures | None, n_ids: int) -> SideFeatures | None:
    if features is not None:
        features.matrix.resize((n_ids, features.matrix.shape[1]))
    return features
