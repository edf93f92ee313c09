"""A run's stored predictions as DataFrames, by id."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from svdstack.errors import InputError
from svdstack.metrics.metric import RMSE
from svdstack.metrics.registry import list_metric
from svdstack.storage.records import Run
from svdstack.tasks.task import Task, make_task
from svdstack.tasks.test_set import PredictionTable


def out_of_fold_frame(run: Run) -> pd.DataFrame:
    task, submitted = _task_of(run), run.predictions().out_of_fold
    members = {one.name: run.member_predictions(one).out_of_fold for one in run.models}
    holdout = task.hold_out(run.folds()).with_candidates(members)
    columns = {name: holdout.column(prediction) for name, prediction in members.items()}
    rows = holdout.rows
    table = PredictionTable(rows.truth.pairs, columns, holdout.by_row(submitted))
    groups = [] if table.pairs.groups is None else [("group", table.pairs.groups)]
    return _frame(task, table, *groups, ("fold", rows.parts), ("rating", rows.truth.values))


def test_frame(run: Run) -> pd.DataFrame:
    task = _task_of(run)
    if task.test.template is None:
        raise InputError(f"Run {run.name} had no test file.")
    members = {one.name: run.member_predictions(one).test for one in run.models}
    table, groups = task.test.table(members, run.predictions().test), task.competition.groups
    if groups and table.pairs.groups is not None:
        return _frame(task, table, ("group", groups.ids.decode(table.pairs.groups)))
    return _frame(task, table)


def _task_of(run: Run) -> Task:
    """A user's own metric is unknown in another process. Only its lists' length matters here."""
    data = run.competition()
    lengths = (1,) if data.groups else run.predictions().test.shape[1:]
    stand_in = list_metric("recall", lengths[0]) if lengths else RMSE
    return make_task(data, run.known_metric() or stand_in)


def _frame(task: Task, table: PredictionTable, *more: tuple[str, ArrayLike]) -> pd.DataFrame:
    data = task.competition
    ids = (
        ("user", data.users.decode(table.pairs.users)),
        ("item", data.items.decode(table.pairs.items)),
    )
    columns = [*ids, *more, *table.members.items(), ("blend", table.submitted)]
    # Side by side, so that a member whose name is `rating` replaces nothing.
    return pd.concat([pd.Series(np.array(values), name=name) for name, values in columns], axis=1)
