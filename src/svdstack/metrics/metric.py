"""A metric as a value. Whatever scores, compares, sorts or labels asks one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[[Any, Any], float]
    """Of the truth and the predictions, in that order, as scikit-learn's are."""
    higher_is_better: bool = False


def _root_mean_squared_error(truth: Any, predictions: Any) -> float:
    return float(np.sqrt(np.mean(np.square(predictions - truth, dtype=np.float64))))


RMSE = Metric("rmse", _root_mean_squared_error)
