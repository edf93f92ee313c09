"""Members that are somebody else's regressor, and so work on raw ids."""

from __future__ import annotations

import re
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter
from threadpoolctl import threadpool_limits

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset, Pairs
from svdstack.errors import InputError
from svdstack.jobs.problem import Problem
from svdstack.metrics.metric import from_scale, to_scale
from svdstack.models.estimator import Estimator

_SECRET_NAME = re.compile(r"(?i)secret|passw|credential|(key|token|auth|pass|pwd?|pin|login)(_|$)")
_OPTION = re.compile(r"[a-z_:]{1,24}|l[12]")


def is_ours(estimator: Any) -> bool:
    """A subclass from elsewhere is not: a model file could not be loaded without its code."""
    return isinstance(estimator, Estimator) and type(estimator).__module__.startswith("svdstack.")


def reads_history(regressor: Any) -> bool:
    if isinstance(regressor, Estimator):
        return regressor.reads_history
    return bool(has_fit_parameter(regressor, "history"))


def params_of(regressor: Any, deep: bool = False) -> dict[str, Any]:
    """With `deep`, as they are. Otherwise they are for the run's record, and hold no secrets."""
    params = dict(regressor.get_params(deep=deep)) if hasattr(regressor, "get_params") else {}
    if deep or is_ours(regressor):
        return params
    return {name: _harmless(name, value) for name, value in params.items()}


def _harmless(name: str, value: Any) -> Any:
    """Numbers and the words of options. Any other text or object may be, or hold, a credential."""
    if value is None or isinstance(value, bool):
        return value
    if not _SECRET_NAME.search(name):
        if isinstance(value, Real) or (isinstance(value, str) and _OPTION.fullmatch(value)):
            return value
        if isinstance(value, list | tuple) and all(isinstance(part, Real) for part in value):
            return value
    return f"<{type(value).__name__}>"


class ForeignFit:
    """A fitted foreign regressor that predicts encoded pairs, as our own fitted models do."""

    nbytes = None

    def __init__(
        self, label: str, regressor: Any, data: Dataset, problem: Problem, with_context: bool
    ) -> None:
        self._label, self._competition = label, problem.competition
        self._with_context, self._trained_on = with_context, problem.metric.scale
        self._regressor = clone(regressor, safe=False)
        extras = {}
        if len(data.history) and reads_history(regressor):
            extras["history"] = self._frame(data.history)
        with threadpool_limits(1, user_api="openmp"):  # OpenMP's limit is for each thread
            ratings = to_scale(data.ratings.values.astype(np.float64), self._trained_on)
            self._regressor.fit(self._frame(data.ratings.pairs), ratings, **extras)
        self._scale = data.ratings.values.min(), data.ratings.values.max()

    def predict(self, pairs: Pairs) -> Floats:
        if not len(pairs):
            return np.empty(0, np.float32)
        with threadpool_limits(1, user_api="openmp"):
            predictions = np.asarray(
                self._regressor.predict(self._frame(pairs)), np.float32
            ).ravel()
        if len(predictions) != len(pairs) or not np.isfinite(predictions).all():
            raise InputError(f"{self._label}: predict must give one finite number for each row.")
        return np.asarray(from_scale(predictions, self._trained_on)).clip(*self._scale)

    def importances(self) -> dict[str, float]:
        return {}

    def _frame(self, pairs: Pairs) -> pd.DataFrame:
        columns: dict[str, Any] = {
            "user": self._competition.users.decode(pairs.users),
            "item": self._competition.items.decode(pairs.items),
        }
        if pairs.times is not None:
            columns["time"] = pairs.times
        for name, column in pairs.context.items() if self._with_context else ():
            values = pd.Series(column.values)
            is_text = values.dtype.kind != "f"
            columns[name] = values.astype("str").where(values.notna()) if is_text else values
        return pd.DataFrame(columns)
