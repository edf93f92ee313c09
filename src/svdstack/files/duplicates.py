"""Settling the pairs that a file rates more than once."""

import numpy as np
from numpy.typing import NDArray

from svdstack.features.ratings import Ratings
from svdstack.files.options import Duplicates


def merge_repeats(
    ratings: Ratings, rows: NDArray[np.intp], starts: NDArray[np.intp], rule: Duplicates
) -> Ratings:
    """One rating for each pair, given what `find_repeats` found."""
    if not len(rows) or rule == "keep":
        return ratings
    ends = np.append(starts[1:], len(rows))
    winners = rows[starts if rule == "first" else ends - 1]
    if rule == "mean":
        values = ratings.values.copy()
        values[winners] = np.add.reduceat(values[rows], starts, dtype=float) / (ends - starts)
        ratings = Ratings(ratings.pairs, values)
    kept = np.ones(len(ratings), bool)
    kept[rows] = False
    kept[winners] = True
    return ratings.take(kept)
