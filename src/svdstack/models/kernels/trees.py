"""Walking decision trees."""

import numpy as np
from numpy.typing import NDArray

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats
from svdstack.models.kernels.compiling import kernel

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
    for start in range(0, len(table), _ROWS_AT_ONCE):
        for root in roots:
            for row in range(start, min(start + _ROWS_AT_ONCE, len(table))):
                node = root
                while features[node] >= 0:
                    value = table[row, features[node]]
                    node = children[node, (value > values[node]) + 2 * np.isnan(value)]
                sums[row] += values[node]
    return sums.astype(np.float32)
