"""Each number against the others of its group."""

import numpy as np

from svdstack.arrays import Doubles, Floats, Offsets
from svdstack.kernels.compiling import kernel


@kernel
def against_group(starts: Offsets, values: Doubles) -> Floats:
    """Three rows: each value's rank from the highest, and its gaps to the mean and the highest.

    Equal values share the mean of their ranks. NaN counts for nothing. It gets NaN, and so do all
    of a group whose values are equal.
    """
    out = np.full((3, len(values)), np.nan, np.float32)
    for group in range(len(starts) - 1):
        start, end = starts[group], starts[group + 1]
        ordered = np.sort(values[start:end])  # NaN comes last.
        count = len(ordered)
        while count and np.isnan(ordered[count - 1]):
            count -= 1
        ordered = ordered[:count]
        if not count or (count == end - start and ordered[0] == ordered[-1]):
            continue
        mean = ordered.mean()
        for row in range(start, end):
            value = values[row]
            if not np.isnan(value):
                below = np.searchsorted(ordered, value)
                up_to = np.searchsorted(ordered, value, side="right")
                out[0, row] = count - (below + up_to + 1) / 2
                out[1, row], out[2, row] = value - mean, value - ordered[-1]
    return out
