"""Where the members err: together or apart, and on which users and items."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats

MAX_ROWS = 200_000
"""Correlations are taken on about so many rows, which fixes them to the digits shown."""
_LOWER_ENDS = (0, 1, 3, 10, 30, 100, 300, 1000)
_LABELS = ("0", "1–2", "3–9", "10–29", "30–99", "100–299", "300–999", "1000+")


@dataclass(frozen=True)
class Breakdown:
    """Held-out ratings in groups, by how many ratings their user or item had in training."""

    labels: list[str]
    rows: list[int]
    rmse: list[list[float]]
    """For each set of predictions, that of each group."""


def correlations(predictions: Sequence[Floats], truth: Floats) -> NDArray[np.float64]:
    """Of the errors. Errors that never vary correlate with nothing."""
    rows = slice(None, None, -(-len(truth) // MAX_ROWS))
    with np.errstate(invalid="ignore", divide="ignore"):
        matrix = np.corrcoef([theirs[rows] - truth[rows] for theirs in predictions])
    return np.nan_to_num(np.asarray(matrix, np.float64))


def by_support(
    predictions: Sequence[Floats], truth: Floats, codes: Codes, assignment: NDArray[np.int8]
) -> Breakdown:
    """`codes` and `assignment` give the user (or item) and the fold of every rating."""
    held_out = assignment >= 0
    theirs = codes[held_out]
    in_fold = theirs.astype(np.int64) * (int(assignment.max()) + 1) + assignment[held_out]
    support = np.bincount(codes)[theirs] - np.bincount(in_fold)[in_fold]
    group_of = np.digitize(np.arange(_LOWER_ENDS[-1] + 1), _LOWER_ENDS) - 1
    groups = group_of.take(support, mode="clip")
    rows = np.bincount(groups)
    used = np.flatnonzero(rows)
    squares = [np.bincount(groups, np.square(one - truth))[used] for one in predictions]
    rmse = np.sqrt(np.array(squares) / rows[used])
    return Breakdown([_LABELS[group] for group in used], rows[used].tolist(), rmse.tolist())
