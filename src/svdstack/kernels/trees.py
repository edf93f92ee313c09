"""Predicting with decision trees."""

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats
from svdstack.kernels.compiling import inlined, kernel

_ROWS_AT_ONCE = 256  # They stay in the cache while every tree sees them.


@kernel
def sum_leaves(
    table: Floats,
    roots: Codes,
    features: Codes,
    thresholds: Floats,
    children: Codes,
    values: NDArray[np.float64],
) -> Floats:
    """For each row, the sum of its leaves' `values`. A leaf is a node whose feature is -1.

    A tree's nodes run from its root to the next root, each before its children. `children` holds
    the next node for a feature that is at most the threshold, above it, and missing.
    """
    sums = np.empty(len(table), np.float32)
    columns = np.empty((table.shape[1], _ROWS_AT_ONCE), np.float32)
    reached, totals = np.empty(_ROWS_AT_ONCE, np.int32), np.empty(_ROWS_AT_ONCE)
    for start in range(0, len(table), _ROWS_AT_ONCE):
        n_rows = min(_ROWS_AT_ONCE, len(table) - start)
        for row in range(n_rows):
            totals[row] = 0
            for feature in range(len(columns)):
                columns[feature, row] = table[start + row, feature]
        for tree in range(len(roots)):
            for row in range(n_rows):
                reached[row] = roots[tree]
            # Every row is put to every split. With few leaves, vector instructions make that
            # several times faster than following each row's own path.
            for node in range(
                roots[tree], roots[tree + 1] if tree + 1 < len(roots) else len(values)
            ):
                if features[node] >= 0:
                    _split(
                        columns[features[node]], thresholds[node], node, children, reached[:n_rows]
                    )
            for row in range(n_rows):
                totals[row] += values[np.uint32(reached[row])]
        for row in range(n_rows):
            sums[start + row] = totals[row]
    return sums


@inlined
def _split(column: Floats, threshold: float, node: int, children: Codes, reached: Codes) -> None:
    """Move the rows that have reached this node on to its children."""
    here, below, above, missing = (
        np.int32(node),
        children[node, 0],
        children[node, 1],
        children[node, 2],
    )
    for row in range(len(reached)):
        value, now = column[row], reached[row]
        child = above if value > threshold else below
        child = missing if np.isnan(value) else child
        # A child's number is the higher. A plain condition would compile to a slow masked store.
        reached[row] = max(now, child if now == here else np.int32(0))
