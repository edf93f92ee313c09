"""Finding each item's nearest neighbours, and predicting from them."""

import numpy as np

from svdstack.arrays import Codes, Floats, Sparse
from svdstack.kernels.compiling import in_place_kernel, inlined
from svdstack.kernels.linear_algebra import entries
from svdstack.kernels.sgd_schedule import ONE, ZERO
from svdstack.kernels.vectors import LANES, LINE, four, load_four, prefetch, store


def find_neighbours(
    thread: int,
    n_threads: int,
    by_item: Sparse,
    by_user: Sparse,
    shrinkage: float,
    neighbours: Codes,
    similarities: Floats,
) -> None:
    """Each item's most similar items, by Pearson correlation of residuals with shrinkage.

    Work is in proportion to the pairs of co-rated items, and memory to the number of items.
    """
    sums = np.zeros((len(neighbours), 4), np.float32)  # Σab, Σa², Σb², and the common raters
    _find_neighbours(thread, n_threads, by_item, by_user, shrinkage, neighbours, similarities, sums)


@in_place_kernel
def _find_neighbours(
    thread: int,
    n_threads: int,
    by_item: Sparse,
    by_user: Sparse,
    shrinkage: float,
    neighbours: Codes,
    similarities: Floats,
    sums: Floats,
) -> None:
    n_items, (starts, rated, residuals), raters = len(neighbours), by_user, by_item[1]
    for item in range(thread, n_items, n_threads):
        first, last, n_pairs = by_item[0][item], by_item[0][item + 1], 0
        for n in range(first, last):
            user, a, ahead = raters[n], by_item[2][n], starts[raters[n + 2 if n + 2 < last else n]]
            prefetch(rated, ahead // LANES, LINE)
            prefetch(residuals, ahead // LANES, LINE)
            for m in entries(by_user, user):
                other, b = np.uint32(rated[m]), residuals[m]
                store(sums, other, load_four(sums, other) + four(a, a, b, ONE) * four(b, a, b, ONE))
            n_pairs += starts[user + 1] - starts[user]
        sums[item, 0] = 0
        best, scores = neighbours[item], similarities[item]
        if n_pairs >= n_items:
            for n in range(n_items):
                _consider(np.uint32(n), sums, shrinkage, best, scores)
        else:
            for n in range(first, last):
                for m in entries(by_user, raters[n]):
                    _consider(np.uint32(rated[m]), sums, shrinkage, best, scores)


@inlined
def _consider(item: np.uint32, sums: Floats, shrinkage: float, best: Codes, scores: Floats) -> None:
    """Keep an item if it is among the most similar so far, and clear its sums."""
    ab, aa, bb, count = sums[item, 0], sums[item, 1], sums[item, 2], sums[item, 3]
    store(sums, item, four(ZERO, ZERO, ZERO, ZERO))
    # Most items fail this test on squares, which needs no root and no division.
    have, need = float(ab) * (count - 1), scores[0] * (count - 1 + shrinkage)
    if have * abs(have) > 0.999 * need * need * aa * bb:
        correlation = ab / (np.sqrt(aa * bb) + 1e-12)
        _keep(item, np.float32(correlation * (count - 1) / (count - 1 + shrinkage)), best, scores)


@inlined
def _keep(item: np.uint32, score: np.float32, best: Codes, scores: Floats) -> None:
    """Put an item into the min-heap (`best`, `scores`), if it beats the lowest there."""
    if score <= scores[0]:
        return
    at = 0
    while 2 * at + 1 < len(best):
        child = 2 * at + 1
        if child + 1 < len(best) and scores[child + 1] < scores[child]:
            child += 1
        if scores[child] >= score:
            break
        best[at], scores[at], at = best[child], scores[child], child
    best[at], scores[at] = item, score


def average_residuals(
    users: Codes,
    items: Codes,
    by_user: Sparse,
    neighbours: Codes,
    similarities: Floats,
    damping: float,
) -> Floats:
    """Σ s_ij e_uj / (damping + Σ s_ij) over the neighbours j of i that u rated.

    It is quickest when the pairs come user by user.
    """
    known = np.zeros((len(neighbours), 2), np.float32)  # the present user's (residual, 1)
    out = np.empty(len(users), np.float32)
    _average_residuals(users, items, by_user, neighbours, similarities, damping, known, out)
    return out


@in_place_kernel
def _average_residuals(
    users: Codes,
    items: Codes,
    by_user: Sparse,
    neighbours: Codes,
    similarities: Floats,
    damping: float,
    known: Floats,
    out: Floats,
) -> None:
    (_, rated, residuals), present = by_user, len(by_user[0]) - 2
    for n in range(len(users)):
        if users[n] != present:
            for m in entries(by_user, present):
                known[rated[m], 0] = known[rated[m], 1] = 0
            present = users[n]
            for m in entries(by_user, present):
                known[rated[m], 0], known[rated[m], 1] = residuals[m], 1
        total, weight, item = np.float32(0), np.float32(damping), np.uint32(items[n])
        for m in range(neighbours.shape[1]):
            other = np.uint32(neighbours[item, m])
            total += similarities[item, m] * known[other, 0]
            weight += similarities[item, m] * known[other, 1]
        out[n] = total / weight
