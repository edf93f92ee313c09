"""Members that are somebody else's regressor, and so work on raw ids."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter
from threadpoolctl import threadpool_limits

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.ensemble.members import Role, Scorer
from svdstack.errors import InputError
from svdstack.metrics.metric import TrainingScale, from_scale, to_scale
from svdstack.models.estimator import Estimator
from svdstack.tasks.stage import Stage

_SECRET_NAME = re.compile(r"(?i)secret|passw|credential|(key|token|auth|pass|pwd?|pin|login)(_|$)")
_OPTION = re.compile(r"[a-z_:]{1,24}|l[12]")


def is_ours(estimator: Any) -> bool:
    """Whether svdstack defines this class. A model file could not load an outside subclass."""
    return isinstance(estimator, Estimator) and type(estimator).__module__.startswith("svdstack.")


def role_of(estimator: Any) -> Role:
    if is_ours(estimator):
        return Role(estimator.role)
    return Role.RETRIEVER if hasattr(estimator, "retrieve") else Role.SCORER


def reads_history(regressor: Any) -> bool:
    if isinstance(regressor, Estimator):
        return regressor.reads_history
    return bool(has_fit_parameter(regressor, "history"))


def params_of(regressor: Any, deep: bool = False) -> dict[str, Any]:
    """The regressor's parameters: raw with `deep`, or else without secrets, for the record."""
    params = dict(regressor.get_params(deep=deep)) if hasattr(regressor, "get_params") else {}
    if deep or is_ours(regressor):
        return params
    return {name: _harmless(name, value) for name, value in params.items()}


def _harmless(name: str, value: Any) -> Any:
    """The value as a record may show it. Only numbers and option words cannot be credentials."""
    if value is None or isinstance(value, bool):
        return value
    if not _SECRET_NAME.search(name):
        if isinstance(value, Real) or (isinstance(value, str) and _OPTION.fullmatch(value)):
            return value
        if isinstance(value, list | tuple) and all(isinstance(part, Real) for part in value):
            return value
    return f"<{type(value).__name__}>"


@dataclass(frozen=True, eq=False)
class ForeignScorer(Scorer):
    """A fitted foreign regressor that predicts encoded pairs. No file can hold it."""

    label: str
    regressor: Any
    trained_on: TrainingScale
    frame: Callable[[Pairs], pd.DataFrame]

    def estimate(self, pairs: Pairs) -> Floats:
        if not len(pairs):
            return np.empty(0, np.float32)
        with threadpool_limits(1, user_api="openmp"):
            predictions = np.asarray(self.regressor.predict(self.frame(pairs)), np.float32).ravel()
        if len(predictions) != len(pairs) or not np.isfinite(predictions).all():
            raise InputError(f"{self.label}: predict must give one finite number for each row.")
        return np.asarray(from_scale(predictions, self.trained_on))

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        raise InputError(f"{self.label} is not one of svdstack's models, and cannot fold users in.")

    @property
    def nbytes(self) -> int:
        return 0


def fit_foreign(
    label: str, regressor: Any, data: Dataset, stage: Stage, with_context: bool
) -> ForeignScorer:
    known, trained_on = stage.training.split.competition, stage.fit_metric.scale
    frame, values = partial(known.decoder.pairs, with_context=with_context), data.ratings.values
    regressor, extras = clone(regressor, safe=False), {}
    if len(data.history) and reads_history(regressor):
        extras["history"] = frame(data.history)
    with threadpool_limits(1, user_api="openmp"):  # OpenMP's limit is for each thread
        ratings = to_scale(values.astype(np.float64), trained_on)
        regressor.fit(frame(data.ratings.pairs), ratings, **extras)
    scale = float(values.min()), float(values.max())
    return ForeignScorer(scale, label, regressor, trained_on, frame)
