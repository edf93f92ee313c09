"""A metric as a value. Whatever scores, compares, sorts or labels asks one."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Ranking:
    """All that a record keeps of a metric: enough to label its scores and put them in order."""

    name: str
    higher_is_better: bool = False
    label: str = ""
    """For people, if not the name."""

    @property
    def title(self) -> str:
        return self.label or self.name

    @property
    def slug(self) -> str:
        """The name as a part of a key, such as `cv_rmse`."""
        return re.sub(r"\W+", "_", self.name)

    def loss(self, score: float | None) -> float:
        """The score turned so that lower is better, and a missing one worst. Never shown."""
        if score is None or math.isnan(score):
            return math.inf
        return -score if self.higher_is_better else score

    def gain(self, before: float, after: float) -> float:
        """By how much the second score is the better one."""
        return self.loss(before) - self.loss(after)


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[[Any, Any], float]
    """Of the truth and the predictions, in that order, as scikit-learn's are."""
    higher_is_better: bool = False
    label: str = ""

    @property
    def ranking(self) -> Ranking:
        return Ranking(self.name, self.higher_is_better, self.label)

    @property
    def key(self) -> tuple[str, ...]:
        """Its part in the key of whatever it changes. RMSE has none, so old keys still hold."""
        return () if self == RMSE else (self.name,)

    def score(self, truth: Any, predictions: Any) -> float:
        return float(self.function(truth, predictions))


def rmse(truth: Any, predictions: Any) -> float:
    return float(np.sqrt(np.mean(np.square(predictions - truth, dtype=np.float64))))


RMSE = Metric("rmse", rmse, label="RMSE")
