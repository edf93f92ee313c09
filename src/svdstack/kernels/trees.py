"""Predicting with decision trees."""

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats
from svdstack.kernels.compiling import kernel

_ROWS_AT_ONCE = 256  # They stay in the cache while every tree sees them.


@kernel
def sum_leaves(
    table: Floats,
    roots: Codes,
    features: Codes,
    values: NDArray[np.float64],
    children: Codes,
) -> Floats:
    """For each row, the sum of its leaves. A leaf is a node whose feature is -1.

    `values` holds a leaf's value or a split's threshold, and `children` the next node for a
    feature that is at most the threshold, above it, and missing.
    """
    sums = np.zeros(len(table))
    rows, nodes = np.empty(_ROWS_AT_ONCE, np.uint32), np.empty(_ROWS_AT_ONCE, np.uint32)
    for start in range(0, len(table), _ROWS_AT_ONCE):
        block, totals = table[start : start + _ROWS_AT_ONCE], sums[start : start + _ROWS_AT_ONCE]
        leaves = np.empty(len(block), np.uint32)
        for root in roots:
            for row in range(len(block)):
                rows[row], nodes[row], leaves[row] = row, root, root
            # All rows go down a level together, so that no branch depends on a comparison.
            n_active = len(block) if features[root] >= 0 else 0
            while n_active:
                n_left = np.uint64(0)
                for at in range(n_active):
                    sample, node = rows[at], nodes[at]
                    value = block[sample, np.uint32(features[node])]
                    branch = np.uint32((value > values[node]) + 2 * np.isnan(value))
                    child = np.uint32(children[node, branch])
                    rows[n_left], nodes[n_left], leaves[sample] = sample, child, child
                    n_left += np.uint64(features[child] >= 0)
                n_active = int(np.int64(n_left))
            for row in range(len(block)):
                totals[row] += values[leaves[row]]
    return sums.astype(np.float32)
