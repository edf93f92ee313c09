"""Merging a user's interactions with the same item."""

import numpy as np

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats, Seconds
from svdstack.models.kernels.compiling import kernel
from svdstack.models.kernels.neighbours import Sparse
from svdstack.models.kernels.sorting import Indices, Offsets


@kernel
def merge_repeats(
    starts: Offsets, rows: Indices, items: Codes, values: Floats, times: Seconds, n_items: int
) -> tuple[Sparse, Floats]:
    """Each user's distinct items with their summed values, and their distances from the end.

    `rows` lists each user's interactions from the latest back. Without times, all distances are 1.
    """
    bounds, slots = np.zeros(len(starts), np.int64), np.full(n_items, -1, np.int64)
    columns, sums = np.empty(len(rows), np.int32), np.zeros(len(rows), np.float32)
    distances, size = np.empty(len(rows), np.float32), 0
    for user in range(len(starts) - 1):
        distance = 1
        for n in range(starts[user], starts[user + 1]):
            row, item = rows[n], items[rows[n]]
            if len(times) and n > starts[user] and times[row] != times[rows[n - 1]]:
                distance = n - starts[user] + 1
            if slots[item] < bounds[user]:
                slots[item], columns[size], distances[size] = size, item, distance
                size += 1
            sums[slots[item]] += values[row]
        bounds[user + 1] = size
    return (bounds, columns[:size], sums[:size]), distances[:size]
