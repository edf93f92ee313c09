"""Ratings far from the rest: a mistyped 999, or the long tail of play counts."""

import math
from dataclasses import replace

import numpy as np

from svdstack.data.interactions import Dataset, Summary, summarise

ORDINARY = 7.0
"""Ratings that all lie within this many standard deviations of their mean have no far tail."""
_FENCE, _SHARE_INSIDE = 3, 0.99


def reach(summary: Summary) -> float:
    """How far from the mean the farthest rating is."""
    return max(abs(bound - summary.mean) for bound in summary.scale)


def has_far_tail(data: Dataset) -> bool:
    summary = data.derived(summarise)
    return not reach(summary) <= ORDINARY * summary.spread < math.inf


def winsorised(data: Dataset) -> Dataset:
    """The data with any far ratings drawn in to the farthest of the others."""
    return data.derived(_drawn_in) or data


def _drawn_in(data: Dataset) -> Dataset | None:
    if not has_far_tail(data):
        return None
    values = data.ratings.values
    distances = np.abs(values - np.quantile(values, 0.5, method="lower"))
    # Ratings at the median are not counted, or else a rare class would be taken for a tail.
    fence = _FENCE * np.quantile(distances[distances > 0], _SHARE_INSIDE, method="lower")
    inside = values[distances <= fence]
    if len(inside) == len(values):
        return None
    values = values.clip(inside.min(), inside.max())
    return replace(data, ratings=replace(data.ratings, values=values))
