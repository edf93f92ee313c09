"""Predictions that come as files: a submission to score, or another tool's member to blend."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features.ids import UNKNOWN
from svdstack.features.ratings import Floats, Pairs
from svdstack.features.repeats import pair_keys
from svdstack.io.competition import Competition
from svdstack.io.formats.sheet import shown
from svdstack.io.formats.sources import Source
from svdstack.io.list_scoring import score_list_file
from svdstack.io.matching import Positions, find_keys, match_rows
from svdstack.io.options import DEFAULT_OPTIONS, ReadOptions
from svdstack.io.table import Table, read_table
from svdstack.metrics.judge import Judge
from svdstack.metrics.metric import RMSE, Metric, rmse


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


def score_submission(
    submission: Source,
    solution: Source,
    options: ReadOptions = DEFAULT_OPTIONS,
    metric: Metric = RMSE,
) -> Score:
    """Compare two files that hold the same rows, in any layout and order."""
    if metric.submits == "list":
        score, n_users, said = score_list_file(submission, solution, options, metric)
        return Score(score, None, None, n_users, tuple(said))
    if options.liked_from is not None:
        raise InputError("--liked-from is for a list metric, such as --metric ndcg@10.")
    answers = read_table(solution, "solution", options)
    given = read_table(submission, "submission", options)
    assert answers.ratings is not None
    assert given.ratings is not None
    if len(answers) > 1 and answers.ratings.min() == answers.ratings.max():
        raise InputError(
            f"Every rating in {answers.name} is {answers.ratings[0]:g}: that is filler, not "
            "answers. The submission comes first, then the solution."
        )
    predictions = given.ratings[match_rows(answers, given)]
    mae = float(np.mean(np.abs(predictions - answers.ratings), dtype=np.float64))
    notes = (given.description, answers.description)
    judge = Judge(metric, answers.ratings)
    judge.check()
    _check_kind(given.name, predictions, judge)
    return Score(
        judge.score(answers.ratings, predictions),
        rmse(answers.ratings, predictions),
        mae,
        len(answers),
        notes,
    )


def _check_kind(name: str, submitted: Floats, judge: Judge) -> None:
    """A fraction is no level, though a level may be one that no answer has."""
    metric, wrong, wanted = judge.metric, np.zeros(len(submitted), bool), ""
    if metric.submits == "probability":
        wrong, wanted = (submitted < 0) | (submitted > 1), "a probability"
    elif metric.submits == "level" and judge.levels is not None:
        wrong, wanted = ~np.isin(submitted, judge.levels), "one of the levels"
        if not metric.is_binary:
            wrong &= ~np.isin(submitted % 1, judge.levels % 1)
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
    table = read_table(source, "submission", options)
    assert table.ratings is not None
    rows = rows_of_pairs(table, competition, pairs)
    if folds is not None and table.folds is not None:
        ours, theirs = (np.unique(f, return_inverse=True)[1] for f in (folds, table.folds[rows]))
        n_groups = len(np.unique(pair_keys(ours.astype(np.int32), theirs.astype(np.int32))))
        if not n_groups == ours.max() + 1 == theirs.max() + 1:
            raise InputError(
                f"{table.name} was made on other folds than this run's, so a blend would leak. "
                "Make it again on the run's folds.csv."
            )
    return table.ratings[rows]


def rows_of_pairs(table: Table, competition: Competition, pairs: Pairs) -> Positions:
    """The table's row for each of `pairs`, which it must all hold."""
    if not {"user", "item"} <= table.ids.keys():
        raise InputError(f"{table.name} must name the user and the item of each row.")
    users, items = competition.users, competition.items
    table = table.with_zeros(users, items)
    given = pair_keys(users.encode(table.users), items.encode(table.items))
    rows = find_keys(pair_keys(pairs.users, pairs.items), given)
    if len(missing := np.flatnonzero(rows == UNKNOWN)):
        user, item = users.labels[pairs.users[missing[0]]], items.labels[pairs.items[missing[0]]]
        raise InputError(
            f"{table.name} lacks {len(missing):,} of the {len(pairs):,} rows needed. "
            f"The first is user {shown(user)}, item {shown(item)}."
        )
    return rows
