"""Choosing the best of many scored items.

A score and its item make one integer, a key. Keys are in the order that lists want: the higher
score first, and of equal scores the lower code.
"""

import numpy as np
from numpy.typing import NDArray

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats
from svdstack.models.kernels.compiling import inlined

Keys = NDArray[np.int64]

NO_KEY = 0xFFFFFFFF
"""The item -1 with the score 0. It is below the key of every score above 0."""


@inlined
def key_of(score: np.float32, item: int | np.uint32) -> np.int64:
    return (np.int64(np.float32(score).view(np.int32)) << 32) | (NO_KEY - 1 - np.int64(item))


@inlined
def score_of(key: np.int64) -> np.float32:
    return np.int32(key >> 32).view(np.float32)


@inlined
def keep_best(keys: Keys, size: int | np.int64, n: int) -> int:
    """Move the `n` highest of `keys[:size]` to the front, their lowest last. Returns how many.

    It is quickselect, with no branch on a comparison, since no processor could predict those.
    """
    low, high = 0, int(size) - 1
    while low < high and n <= size:
        middle = (low + high) // 2
        pivot, keys[middle] = keys[middle], keys[high]
        above = np.uint64(low)
        for at in range(np.uint64(low), np.uint64(high)):
            key = keys[at]
            keys[at], keys[above] = keys[above], key
            above += np.uint64(key > pivot)
        keys[high], keys[above] = keys[above], pivot
        split = int(np.int64(above))
        if split >= n - 1:
            high = split - 1
        if split <= n - 1:
            low = split + 1
    return min(int(size), n)


def in_order(keys: Keys) -> tuple[Codes, Floats]:
    """Each row's items and scores, best first."""
    keys = np.sort(keys, axis=1)[:, ::-1]
    items = (NO_KEY - 1 - (keys & NO_KEY)).astype(np.int32)
    return items, (keys >> 32).astype(np.int32).view(np.float32)
