"""Predictions that come as files: a submission to score, or another tool's member to blend."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats
from svdstack.data.ids import UNKNOWN
from svdstack.data.interactions import Layout, Pairs
from svdstack.data.repeats import pair_keys
from svdstack.errors import InputError
from svdstack.io.cells import Positions
from svdstack.io.competition import Competition
from svdstack.io.formats.sources import Source
from svdstack.io.formats.stream import shown
from svdstack.io.list_scoring import score_list_tables
from svdstack.io.matching import find_keys, match_rows, rows_by_usage
from svdstack.io.options import DEFAULT_OPTIONS, Purpose, ReadOptions
from svdstack.io.rows import Rows, one_item_a_row, read_rows
from svdstack.io.schema.resolver import resolve
from svdstack.io.schema.roles import Known, Schema
from svdstack.io.table import read_table
from svdstack.metrics.evaluator import Evaluator
from svdstack.metrics.metric import RMSE, Metric, rmse
from svdstack.metrics.registry import auc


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
    submission: Source,
    solution: Source,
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
    given = read_rows(resolve(table, "submission", options, Known(names=schema.names)))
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
    submission: Source, solution: Source, options: ReadOptions, metric: Metric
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
    source: Source,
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
    source: Source,
    purpose: Purpose,
    competition: Competition,
    options: ReadOptions = DEFAULT_OPTIONS,
) -> Rows:
    """Another tool's table about the competition's pairs."""
    known = Known.of_model(competition.users, competition.items, Layout(competition.column_names))
    options = replace(options, ignore_times=True)
    return read_rows(resolve(read_table(source, purpose, options), purpose, options, known), known)


def rows_of_pairs(table: Rows, competition: Competition, pairs: Pairs) -> Positions:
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
