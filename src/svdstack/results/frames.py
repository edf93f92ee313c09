"""A run's stored predictions as DataFrames, by id."""

from typing import Any

import numpy as np
import pandas as pd

from svdstack.errors import InputError
from svdstack.jobs.posing import pose
from svdstack.metrics.metric import RMSE
from svdstack.storage.records import Run


def predictions_of(run: Run, side: int) -> pd.DataFrame:
    """Of the held-out rows (0), or of the test rows (1)."""
    data = run.competition()
    if side and not (data.test or data.target_users):
        raise InputError(f"Run {run.name} had no test file.")
    problem = pose(data, run.folds(), run.known_metric() or RMSE)
    rows, members = problem.as_rows({one.name: run.predictions(one) for one in run.models})
    pairs = rows.queries(None) if side else rows.validation.pairs
    columns: list[tuple[str, Any]] = [
        ("user", data.users.decode(pairs.users)),
        ("item", data.items.decode(pairs.items)),
        *([] if side else [("fold", rows.parts), ("rating", rows.validation.values)]),
        *((name, made[side]) for name, made in members.items()),
        ("blend", rows.by_row(run.predictions()[side], side)),
    ]
    # Side by side, so that a member whose name is `rating` replaces nothing.
    return pd.concat([pd.Series(np.array(values), name=name) for name, values in columns], axis=1)
