"""Predictions that come as files: a submission to score, or another tool's member to blend."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Layout, Pairs
from svdstack.data.repeats import pair_keys
from svdstack.data.times import places_within
from svdstack.errors import InputError, counted
from svdstack.io.cells import Cells, Positions
from svdstack.io.competition import Competition
from svdstack.io.formats import shown
from svdstack.io.id_columns import reconciled
from svdstack.io.matching import (
    are_filler,
    find_keys,
    grades_in,
    items_of,
    key_of,
    match_rows,
    places_in_keys,
    positives_in,
    rows_by_usage,
    rows_with_items,
)
from svdstack.io.options import DEFAULT_OPTIONS, Purpose, ReadOptions
from svdstack.io.rows import ParsedRows, describe, one_item_a_row, read_keys, read_rows, with_column
from svdstack.io.schema import resolve
from svdstack.io.schema.roles import Schema, TrainingInfo
from svdstack.io.table import RawTable, TableSource, read_table
from svdstack.metrics.evaluator import Evaluator, graded_ndcg, score_graded, score_lists
from svdstack.metrics.metric import RMSE, Metric, rmse
from svdstack.metrics.registry import Scores, auc, ndcg


@dataclass(frozen=True)
class Score:
    score: float
    """Under the metric that was asked for."""
    rmse: float | None
    mae: float | None
    rows: int
    """Under a list metric, the users."""
    notes: tuple[str, ...] = ()
    """How the two files were understood."""
    parts: dict[str, float] = field(default_factory=dict)
    """The same on the solution's `public` and `private` rows, and NDCG with its other gain."""


def score_submission(
    submission: TableSource,
    solution: TableSource,
    options: ReadOptions = DEFAULT_OPTIONS,
    metric: Metric = RMSE,
) -> Score:
    """Compare two files that hold the same rows, in any layout and order."""
    if metric.submits == "list":
        return _score_lists(submission, solution, options, metric)
    if options.liked_from is not None:
        raise InputError("--liked-from is for a list metric, such as --metric ndcg@10.")
    schema = one_item_a_row(resolve(read_table(solution, "solution", options), "solution", options))
    scored, parts = rows_by_usage(schema)
    answers = read_rows(schema if scored.all() else _with_stand_ins(schema, scored))
    table = read_table(submission, "submission", options)
    given = read_rows(resolve(table, "submission", options, TrainingInfo(names=schema.names)))
    assert answers.ratings is not None
    assert given.ratings is not None
    truth = answers.ratings[scored]
    if len(truth) > 1 and truth.min() == truth.max():
        raise InputError(
            f"Every rating in {answers.name} is {truth[0]:g}: that is filler, not "
            "answers. The submission comes first, then the solution."
        )
    predictions = given.ratings[match_rows(answers, given, ~scored)]
    evaluator = Evaluator(metric, truth)
    evaluator.check()
    _check_kind(given.name, predictions[scored], evaluator)
    return Score(
        evaluator.score(truth, predictions[scored]),
        rmse(truth, predictions[scored]),
        float(np.mean(np.abs(predictions[scored] - truth))),
        len(truth),
        (given.description, answers.description),
        {
            name: evaluator.score(answers.ratings[rows], predictions[rows])
            for name, rows in parts.items()
        },
    )


def _with_stand_ins(solution: Schema, scored: NDArray[np.bool_]) -> Schema:
    """Ignored rows may have no rating, so they are given another row's."""
    at, columns = solution.all_of("rating")[0], [*solution.table.columns]
    columns[at] = columns[at].take(np.where(scored, np.arange(len(scored)), scored.argmax()))
    return replace(solution, table=replace(solution.table, columns=columns))


def _score_lists(
    submission: TableSource, solution: TableSource, options: ReadOptions, metric: Metric
) -> Score:
    notes: list[str] = []
    options = replace(options, implicit=True)
    tables = (
        read_table(submission, "submission", options),
        read_table(solution, "solution", options),
    )
    scores, parts = score_list_tables(*tables, options, metric, notes)
    means = {name: float(part.mean()) for name, part in parts.items() if len(part)}
    return Score(float(scores.mean()), None, None, len(scores), tuple(notes), means)


def _check_kind(name: str, submitted: Floats, evaluator: Evaluator) -> None:
    """A fraction is no level, though a level may be one that no answer has."""
    metric, wrong, wanted = evaluator.metric, np.zeros(len(submitted), bool), ""
    if metric.submits == "probability" and metric.function is not auc:
        wrong, wanted = (submitted < 0) | (submitted > 1), "a probability"
    elif metric.submits == "level" and evaluator.levels is not None:
        wrong, wanted = ~np.isin(submitted, evaluator.levels), "one of the levels"
        if not metric.is_binary:
            wrong &= ~np.isin(submitted % 1, evaluator.levels % 1)
    elif metric.scale == "log1p":
        wrong, wanted = submitted < 0, "0 or more"
    if wrong.any():
        raise InputError(
            f"{name} has {submitted[wrong.argmax()]:g}, and --metric {metric.name} needs {wanted}. "
            f"Give `run` or `blend` that --metric too."
        )


def read_predictions(
    source: TableSource,
    competition: Competition,
    pairs: Pairs,
    options: ReadOptions = DEFAULT_OPTIONS,
    *,
    folds: NDArray[np.integer] | None = None,
) -> Floats:
    """The file's prediction for each of `pairs`. Other rows in the file are ignored.

    `folds` is the fold of each pair. If the file has a fold column, it must group them alike.
    """
    table = read_about(source, "submission", competition, options)
    assert table.ratings is not None
    rows = rows_of_pairs(table, competition, pairs)
    if folds is not None and (given := table.whole_numbers("fold")) is not None:
        ours, theirs = (np.unique(f, return_inverse=True)[1] for f in (folds, given[rows]))
        n_groups = len(np.unique(pair_keys(ours.astype(np.int32), theirs.astype(np.int32))))
        if not n_groups == ours.max() + 1 == theirs.max() + 1:
            raise InputError(
                f"{table.name} was made on other folds than this run's, so a blend would leak. "
                "Make it again on the run's folds.csv."
            )
    return table.ratings[rows].astype(np.float32)


def read_about(
    source: TableSource,
    purpose: Purpose,
    competition: Competition,
    options: ReadOptions = DEFAULT_OPTIONS,
) -> ParsedRows:
    """Another tool's table about the competition's pairs."""
    known = TrainingInfo.of_model(
        competition.users, competition.items, Layout(competition.column_names)
    )
    options = replace(options, ignore_times=True)
    return read_rows(resolve(read_table(source, purpose, options), purpose, options, known), known)


def rows_of_pairs(table: ParsedRows, competition: Competition, pairs: Pairs) -> Positions:
    """The table's row for each of `pairs`, which it must all hold."""
    if not {"user", "item"} <= table.ids.keys():
        raise InputError(f"{table.name} must name the user and the item of each row.")
    users, items = competition.users, competition.items
    given = pair_keys(users.encode(table.users), items.encode(table.items))
    rows = find_keys(pair_keys(pairs.users, pairs.items), given)
    if len(missing := np.flatnonzero(rows == UNKNOWN)):
        user, item = users.labels[pairs.users[missing[0]]], items.labels[pairs.items[missing[0]]]
        raise InputError(
            f"{table.name} lacks {len(missing):,} of the {len(pairs):,} rows needed. "
            f"The first is user {shown(user)}, item {shown(item)}."
        )
    return rows


_ITEMS = ("item", "user_item", "item_user")
_KEYS = ("user", "id", "user_item", "item_user")


def score_list_tables(
    submission: RawTable, solution: RawTable, options: ReadOptions, metric: Metric, notes: list[str]
) -> tuple[Scores, dict[str, Scores]]:
    """The score of each user who has a positive, and by name those that are shown beside it."""
    given, answers = _resolve_both(submission, solution, options, metric.length)
    truth = read_rows(_rows_with_answers(answers))
    notes += [describe(given), truth.description]
    if given.has("rating") and not given.has(*_ITEMS) and not answers.has_lists:
        given = _with_pairs_of(answers, given)
    if not given.has(*_ITEMS):
        raise InputError(f"{submission.name} names users, but no items.")
    rows = positives_in(truth, options.liked_from)
    by_row_id = given.has("id") and not given.has("user") and answers.has("id")
    users, user_codes = IdMap().extend((truth.ids["id"] if by_row_id else key_of(truth.ids))[rows])
    items, item_codes = IdMap().extend(truth.items[rows])
    firsts = ~pd.Index(pair_keys(user_codes, item_codes)).duplicated()
    positives, rows = Pairs(user_codes, item_codes).take(firsts), rows[firsts]
    if not len(positives) or are_filler(positives):
        raise InputError(
            f"{solution.name} has no answers, or the same ones for everybody. "
            "The submission comes first, then the solution."
        )
    lists = _lists_in(given, answers, users, items, metric.length)
    if short := np.count_nonzero(lists[:, -1] < 0):
        notes.append(f"{counted(short, 'list')} with fewer than {metric.length} different items")
    everyone = np.arange(len(users), dtype=np.int32)
    scores, parts = score_lists(metric, everyone, lists, positives), {}
    if metric.function is ndcg and (grades := grades_in(truth, rows)) is not None:
        scores = score_graded(metric, everyone, lists, positives, grades)
        parts["with the grade as the gain"] = graded_ndcg(lists, positives, grades)
        notes.append(
            "An item's gain is 2^grade - 1, as on Kaggle. For hits that all count alike, give "
            "--liked-from"
        )
    first_rows = rows[np.unique(positives.users, return_index=True)[1]]
    boards = rows_by_usage(truth.schema)[1]
    return scores, {name: scores[marked[first_rows]] for name, marked in boards.items()} | parts


def _rows_with_answers(solution: Schema) -> Schema:
    """Without those that are marked as Ignored, or that only name a user."""
    if not solution.has(*_ITEMS):
        raise InputError(f"{solution.table.name} names users, but no items.")
    kept = rows_by_usage(solution)[0] & rows_with_items(solution)
    return replace(solution, table=solution.table.take(np.flatnonzero(kept)))


def _with_pairs_of(solution: Schema, submission: Schema) -> Schema:
    """Scores for row ids, beside the users and items that the solution has for those rows."""
    rows = match_rows(read_rows(solution), read_rows(submission))
    roles = {at: role for at, role in solution.roles.items() if role.what not in ("rating", "rank")}
    scores = submission.table.columns[submission.all_of("rating")[0]].take(rows)
    return with_column(replace(solution, roles=roles), scores, "rating", "the submission")


def _resolve_both(
    submission: RawTable, solution: RawTable, options: ReadOptions, length: int
) -> tuple[Schema, Schema]:
    """Each file's ids show how the other's lists are to be split."""
    answers = resolve(solution, "solution", options, TrainingInfo(list_length=length))
    given = resolve(submission, "submission", options, _known_from(answers, length))
    answers = resolve(solution, "solution", options, _known_from(given, length))
    if answers.has(*_KEYS):
        return given, answers
    if given.has(*_KEYS):
        raise InputError(f"{solution.name} does not say whose each answer is. Add the users' ids.")
    return given, with_column(answers, Cells(pa.array(np.arange(len(solution)))), "user", "its row")


def _known_from(schema: Schema, length: int) -> TrainingInfo:
    keys = read_keys(schema, with_items=False)
    users = IdMap(key_of(keys).categories) if keys else IdMap()
    return TrainingInfo(users, IdMap(items_of(schema)), list_length=length)


def _lists_in(given: Schema, answers: Schema, users: IdMap, items: IdMap, length: int) -> Codes:
    """A row for each user. In a list a repeat wastes its place; among scored pairs it is one."""
    table, keys = given.table, read_keys(given, with_items=False)
    if keys.keys() & {"user", "id"}:
        named = users.encode(reconciled(key_of(keys), users, "user", table.name))
    elif len(everyone := key_of(read_keys(answers, with_items=False)).unique()) == len(table):
        named = users.encode(everyone)
    else:
        raise InputError(
            f"{table.name} has no ids, so it needs a row for each of the {len(everyone):,} users "
            f"of {answers.table.name}, in order. It has {len(table):,}."
        )
    if len(missing := np.setdiff1d(np.arange(len(users)), named)):
        raise InputError(
            f"{table.name} lacks {len(missing):,} of the {counted(len(users), 'user')} of "
            f"{answers.table.name}. The first is {shown(users.labels[missing[0]])}."
        )
    listed = read_rows(given, TrainingInfo(items=items))
    source_rows = listed.schema.table.source_rows
    owners = named if source_rows is None else named[source_rows]
    every_item, codes = items.extend(listed.items)
    if (ranks := listed.whole_numbers("rank")) is not None:
        rows = np.argsort(ranks, kind="stable")
    elif listed.ratings is not None:
        # Ties go by id, since a file's order may follow its answers.
        rows = np.lexsort((every_item.labels.argsort().argsort()[codes], -listed.ratings))
        rows = rows[~pd.Index(pair_keys(owners, codes)[rows]).duplicated()]
    else:
        rows = np.argsort(places_in_keys(listed.schema), kind="stable")
    rows = rows[owners[rows] != UNKNOWN]
    rows = rows[np.argsort(owners[rows], kind="stable")]
    places = places_within(owners[rows])
    rows, places = rows[places < length], places[places < length]
    lists = np.full((len(users), length), -1, np.int32)
    lists[owners[rows], places] = codes[rows]
    return lists
