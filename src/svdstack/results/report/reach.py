"""What lists show besides their score: how much of the catalogue, and how popular a part of it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

HEAD = 0.01


class Reach(NamedTuple):
    coverage: float
    """The share of the items that are in some list."""
    head: float
    """The share of the lists' places that go to the most popular hundredth of the items."""
    popularity: float
    """The median number of interactions that a listed item has."""


def reach(lists: NDArray[Any], popularity: NDArray[np.intp]) -> Reach:
    listed = lists[lists >= 0]
    if not len(listed):
        return Reach(0.0, 0.0, 0.0)
    head = np.argsort(-popularity, kind="stable")[: max(1, round(HEAD * len(popularity)))]
    return Reach(
        len(np.unique(listed)) / len(popularity),
        float(np.isin(listed, head).mean()),
        float(np.median(popularity[listed])),
    )
