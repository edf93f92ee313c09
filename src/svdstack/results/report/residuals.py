"""Where the members err: together or apart, and on which users and items."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats

MAX_ROWS = 200_000
"""Correlations are taken on about so many rows, which fixes them to the digits shown."""
_LOWER_ENDS = (1, 3, 10, 30, 100, 300, 1000)
MIN_GROUP = 50
"""A group with fewer rows joins its neighbour, since its score would be mostly noise."""


@dataclass(frozen=True)
class Breakdown:
    """Held-out ratings in groups, by how many ratings their user or item had in training."""

    labels: list[str]
    rows: list[int]
    scores: list[list[float]]
    """For each set of predictions, that of each group."""


def correlations(predictions: Sequence[Floats], truth: Floats) -> NDArray[np.float64]:
    """Of the errors. Errors that never vary correlate with nothing."""
    rows = slice(None, None, -(-len(truth) // MAX_ROWS))
    with np.errstate(invalid="ignore", divide="ignore"):
        matrix = np.corrcoef([theirs[rows] - truth[rows] for theirs in predictions])
    return np.nan_to_num(np.asarray(matrix, np.float64))


def support(
    codes: Codes, assignment: NDArray[np.int8], asked: Codes, parts: NDArray[np.int8]
) -> NDArray[np.intp]:
    """For each of the users (or items) `asked`, how many ratings they have outside their fold.

    `codes` and `assignment` give the user and the fold of every rating.
    """
    size = int(max(codes.max(), asked.max())) + 1
    counts = np.bincount(codes, minlength=size)[asked]
    for fold in np.unique(parts):
        rows = parts == fold
        counts[rows] -= np.bincount(codes[assignment == fold], minlength=size)[asked[rows]]
    return counts


def by_support(counts: NDArray[np.intp], score: Callable[[Any], list[float]]) -> Breakdown:
    """`score` takes the rows of a group, and scores each set of predictions on them."""
    histogram = np.bincount(counts)
    starts = [int(counts.min())]
    for start in _LOWER_ENDS:
        if min(histogram[starts[-1] : start].sum(), histogram[start:].sum()) >= MIN_GROUP:
            starts.append(start)
    groups = (np.digitize(np.arange(len(histogram)), starts) - 1)[counts]
    members = [np.flatnonzero(groups == group) for group in range(len(starts))]
    scores = np.transpose([score(rows) for rows in members]).tolist()
    labels = [f"{a}–{b - 1}" if b > a + 1 else str(a) for a, b in itertools.pairwise(starts)]
    return Breakdown([*labels, f"{starts[-1]}+"], list(map(len, members)), scores)
