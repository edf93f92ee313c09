"""Rows of a product of two sparse matrices, one at a time and never all in memory."""

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Offsets, Sparse
from svdstack.kernels.compiling import inlined, kernel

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


@inlined
def entries(rows: Sparse, row: int) -> range:
    """Unsigned, which spares each lookup Numba's test for a negative index."""
    return range(np.uint64(rows[0][row]), np.uint64(rows[0][row + 1]))


@inlined
def add_product(left: Sparse, row: int, right: Sparse, sums: Floats) -> int:
    """sums += left[row] @ right. Returns the number of terms."""
    n_terms = 0
    for n in entries(left, row):
        via, weight = left[1][n], left[2][n]
        n_terms += right[0][via + 1] - right[0][via]
        for m in entries(right, via):
            sums[np.uint32(right[1][m])] += weight * right[2][m]
    return n_terms


@kernel
def best_products(
    thread: int,
    n_threads: int,
    left: Sparse,
    right: Sparse,
    barred: Sparse,
    divisors: tuple[Floats, Floats, np.float32],
    best: Keys,
) -> None:
    """Each row's highest (left @ right)[row, column] / (own[row] × other[column] + shrinkage)."""
    own, other, shrinkage = divisors
    sums, keys = np.zeros(len(other), np.float32), np.empty(len(other) + 1, np.int64)
    for row in range(thread, len(best), n_threads):
        n_terms = add_product(left, row, right, sums)
        for n in entries(barred, row):
            sums[barred[1][n]] = 0
        size, mine = np.uint64(0), own[row]
        if n_terms > len(sums):
            for column in range(len(sums)):
                score, sums[column] = sums[column] / (mine * other[column] + shrinkage), 0
                keys[size] = key_of(score, column)
                size += np.uint64(score > 0)
        else:
            for n in entries(left, row):
                for m in entries(right, left[1][n]):
                    met = np.uint32(right[1][m])
                    score, sums[met] = sums[met] / (mine * other[met] + shrinkage), 0
                    keys[size] = key_of(score, met)
                    size += np.uint64(score > 0)
        for n in range(keep_best(keys, np.int64(size), best.shape[1])):
            best[row, n] = keys[n]


@kernel
def chosen_products(
    left: Sparse, right: Sparse, n_columns: int, starts: Offsets, columns: Codes
) -> Floats:
    """(left @ right)[row, column] for each row's `columns`."""
    sums, out = np.zeros(n_columns, np.float32), np.empty(len(columns), np.float32)
    for row in range(len(starts) - 1):
        n_terms = add_product(left, row, right, sums)
        for n in range(starts[row], starts[row + 1]):
            out[n] = sums[columns[n]]
        if 8 * n_terms > n_columns:
            sums.fill(0)
        else:
            for n in entries(left, row):
                for m in entries(right, left[1][n]):
                    sums[np.uint32(right[1][m])] = 0
    return out


@kernel
def first_unbarred(order: Offsets, scores: Floats, barred: Sparse, best: Keys) -> None:
    """For each row, the first items of `order` that it does not bar."""
    barred_for = np.full(len(scores), -1, np.int64)
    for row in range(len(best)):
        for n in entries(barred, row):
            barred_for[barred[1][n]] = row
        size = 0
        for item in order:
            if size == best.shape[1]:
                break
            best[row, size] = key_of(scores[item], item) if barred_for[item] != row else NO_KEY
            size += barred_for[item] != row
