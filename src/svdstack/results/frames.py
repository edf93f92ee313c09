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
from svdstack.io.competition import Competition
from svdstack.results.stored_runs import stored_holdout, stored_task
from svdstack.storage.records import Run
from svdstack.tasks.candidate_rows import held_out_rows, rows_of_the_test
from svdstack.tasks.test_set import PredictionTable


def out_of_fold_frame(run: Run) -> pd.DataFrame:
    (holdout, members), submitted = stored_holdout(run), run.predictions().out_of_fold
    columns = {name: holdout.column(prediction) for name, prediction in members.items()}
    rows = holdout.rows
    table = PredictionTable(rows.truth.pairs, columns, holdout.by_row(submitted))
    groups = [] if table.pairs.groups is None else [("group", table.pairs.groups)]
    data = holdout.split.competition
    return _frame(data, table, *groups, ("fold", rows.parts), ("rating", rows.truth.values))


def test_frame(run: Run) -> pd.DataFrame:
    task = stored_task(run)
    if task.test.template is None:
        raise InputError(f"Run {run.name} had no test file.")
    members = {one.name: run.member_predictions(one).test for one in run.models}
    table = task.test.table(members, run.predictions().test)
    groups = task.group_ids(table.pairs)
    return _frame(task.competition, table, *([] if groups is None else [("group", groups)]))


def candidate_frames(
    run: Run, functions: Sequence[FeatureFunction]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    task = stored_task(run, functions)
    if not task.has_retrievers:
        raise InputError(f"Run {run.name} predicts ratings. out_of_fold() gives its rows.")
    stored = {one.name: run.member_predictions(one) for one in run.models if not one.inputs}
    members = {name: one.out_of_fold for name, one in stored.items()}
    holdout, data = task.hold_out(run.folds()).with_candidates(members), task.competition
    rows, groups = held_out_rows(holdout, members)
    pairs, asked = rows.truth.pairs, rows_of_the_test(task, {n: p.test for n, p in stored.items()})
    held: dict[str, Any] = {
        **data.decoder.pairs(pairs)[["user", "item"]],
        "group": groups,
        "fold": rows.parts,
        "label": rows.truth.values,
    }
    test: dict[str, Any] = {**data.decoder.pairs(asked)[["user", "item"]]}
    ids = task.group_ids(asked)
    test["group"] = pd.factorize(asked.users)[0] if ids is None else ids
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


def _frame(data: Competition, table: PredictionTable, *more: tuple[str, ArrayLike]) -> pd.DataFrame:
    ids = (
        ("user", data.users.decode(table.pairs.users)),
        ("item", data.items.decode(table.pairs.items)),
    )
    columns = [*ids, *more, *table.members.items(), ("blend", table.submitted)]
    # Side by side, so that a member whose name is `rating` replaces nothing.
    return pd.concat([pd.Series(np.array(values), name=name) for name, values in columns], axis=1)
