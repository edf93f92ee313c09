"""Winsorising ratings that lie far from the rest: a mistyped 999, or the tail of play counts."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from svdstack.arrays import Bounds
from svdstack.data.interactions import Dataset, Summary, summarise

ORDINARY = 7.0
"""Ratings that all lie within this many standard deviations of their mean have no outliers."""
_FENCE, _SHARE_INSIDE = 3, 0.99


def largest_deviation(summary: Summary) -> float:
    """How far from the mean the farthest rating is."""
    return max(abs(bound - summary.mean) for bound in summary.scale)


def winsorised(data: Dataset) -> Dataset:
    """The data with any outliers clipped to the range of the other ratings."""
    return data.derived(_clipped) or data


def _clipped(data: Dataset) -> Dataset | None:
    if (bounds := _inner_range(data)) is None:
        return None
    ratings = replace(data.ratings, values=data.ratings.values.clip(*bounds))
    return replace(data, ratings=ratings, clipped_to=bounds)


def _inner_range(data: Dataset) -> Bounds | None:
    summary, values = data.derived(summarise), data.ratings.values
    if largest_deviation(summary) <= ORDINARY * summary.spread < math.inf:
        return None
    distances = np.abs(values - np.quantile(values, 0.5, method="lower"))
    # Ratings at the median are not counted, or else a rare class would be taken for outliers.
    fence = _FENCE * np.quantile(distances[distances > 0], _SHARE_INSIDE, method="lower")
    inside = values[distances <= fence]
    return None if len(inside) == len(values) else (float(inside.min()), float(inside.max()))
