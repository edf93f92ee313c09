"""A run's stored predictions as DataFrames, by id."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from svdstack.data.columns import Column
from svdstack.errors import InputError
from svdstack.features.foreign import FeatureFunction
from svdstack.metrics.metric import RMSE
from svdstack.metrics.registry import list_metric
from svdstack.storage.records import Run
from svdstack.tasks.candidate_rows import held_out_rows, rows_of_the_test
from svdstack.tasks.reranking import InteractionHoldout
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


def candidate_frames(
    run: Run, functions: Sequence[FeatureFunction]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    task = _task_of(run, functions)
    stored = {one.name: run.member_predictions(one) for one in run.models if not one.inputs}
    members = {name: one.out_of_fold for name, one in stored.items()}
    holdout, data = task.hold_out(run.folds()).with_candidates(members), task.competition
    if not isinstance(holdout, InteractionHoldout):
        raise InputError(f"Run {run.name} predicts ratings. out_of_fold() gives its rows.")
    rows = held_out_rows(holdout, members)
    pairs, asked = rows.truth.pairs, rows_of_the_test(task, {n: p.test for n, p in stored.items()})
    held: dict[str, Any] = {
        **data.decoder.pairs(pairs)[["user", "item"]],
        "group": holdout.groups,
        "fold": rows.parts,
        "label": rows.truth.values,
    }
    test: dict[str, Any] = {**data.decoder.pairs(asked)[["user", "item"]]}
    test["group"] = pd.factorize(asked.users)[0]
    if data.groups and asked.groups is not None:
        test["group"] = data.groups.ids.decode(asked.groups)
    for name, column in pairs.context.items():
        if column.kind != "group":
            # LightGBM refuses a name with a colon or a comma.
            plain = re.sub(r"\W+", "_", name.replace("'", "")).strip("_")
            while plain in held or plain == "score":
                plain += "_"
            theirs = asked.context.get(name) or column.blank(len(asked))
            held[plain], test[plain] = _values(column), _values(theirs)
    return pd.DataFrame(held), pd.DataFrame(test)


def _values(column: Column) -> ArrayLike | pd.Categorical:
    values = column.written
    return values.astype(np.float32) if values.dtype == np.float16 else values


def _task_of(run: Run, functions: Sequence[FeatureFunction] = ()) -> Task:
    """A user's own metric is unknown in another process. Only its lists' length matters here."""
    data = run.competition()
    lengths = (1,) if data.groups else run.predictions().test.shape[1:]
    stand_in = list_metric("recall", lengths[0]) if lengths else RMSE
    return make_task(data, run.known_metric() or stand_in, functions=functions)


def _frame(task: Task, table: PredictionTable, *more: tuple[str, ArrayLike]) -> pd.DataFrame:
    data = task.competition
    ids = (
        ("user", data.users.decode(table.pairs.users)),
        ("item", data.items.decode(table.pairs.items)),
    )
    columns = [*ids, *more, *table.members.items(), ("blend", table.submitted)]
    # Side by side, so that a member whose name is `rating` replaces nothing.
    return pd.concat([pd.Series(np.array(values), name=name) for name, values in columns], axis=1)
