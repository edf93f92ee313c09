"""Finding each item's nearest neighbours, and predicting from them."""

import numpy as np

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats
from svdstack.models.kernels.compiling import kernel
from svdstack.models.kernels.sorting import Offsets

Sparse = tuple[Offsets, Codes, Floats]
"""Compressed rows: (starts, columns, values)."""


@kernel
def find_neighbours(
    thread: int,
    n_threads: int,
    by_item: Sparse,
    by_user: Sparse,
    shrinkage: float,
    neighbours: Codes,
    similarities: Floats,
) -> None:
    """The most similar items by shrunk correlation of residuals, one item at a time.

    Work is in proportion to the pairs of co-rated items, and memory to the number of items.
    """
    n_items, n_kept = neighbours.shape
    sums = np.zeros((n_items, 4), np.float32)  # Σab, Σa², Σb², and the common raters
    met, scores = np.empty(n_items, np.int32), np.empty(n_items, np.float32)
    for item in range(thread, n_items, n_threads):
        n_met = 0
        for n in range(by_item[0][item], by_item[0][item + 1]):
            user, a = by_item[1][n], by_item[2][n]
            for m in range(np.uint64(by_user[0][user]), np.uint64(by_user[0][user + 1])):
                other, b = np.uint32(by_user[1][m]), by_user[2][m]
                if sums[other, 3] == 0:
                    met[n_met] = other
                    n_met += 1
                sums[other, 0] += a * b
                sums[other, 1] += a * a
                sums[other, 2] += b * b
                sums[other, 3] += np.float32(1)
        for n in range(n_met):
            ab, aa, bb, count = sums[met[n]]
            correlation = ab / (np.sqrt(aa * bb) + 1e-12) if met[n] != item else 0.0
            scores[n] = correlation * (count - 1) / (count - 1 + shrinkage)
            sums[met[n]] = 0
        _keep_best(met[:n_met], scores[:n_met], neighbours[item], similarities[item], n_kept)


@kernel
def _keep_best(items: Codes, scores: Floats, best: Codes, best_scores: Floats, size: int) -> None:
    """Fill `best` with the items of highest positive score, by a heap with the lowest on top."""
    for n in range(len(items)):
        at = 0
        if scores[n] <= best_scores[0]:
            continue
        while 2 * at + 1 < size:
            child = 2 * at + 1
            if child + 1 < size and best_scores[child + 1] < best_scores[child]:
                child += 1
            if best_scores[child] >= scores[n]:
                break
            best[at], best_scores[at], at = best[child], best_scores[child], child
        best[at], best_scores[at] = items[n], scores[n]


@kernel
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
    starts, rated, residuals = by_user
    known = np.zeros((len(neighbours), 2), np.float32)  # the present user's (residual, 1)
    out, present = np.empty(len(users), np.float32), len(starts) - 2
    for n in range(len(users)):
        if users[n] != present:
            for m in range(starts[present], starts[present + 1]):
                known[rated[m], 0] = known[rated[m], 1] = 0
            present = users[n]
            for m in range(starts[present], starts[present + 1]):
                known[rated[m], 0], known[rated[m], 1] = residuals[m], 1
        total, weight, item = np.float32(0), np.float32(damping), np.uint32(items[n])
        for m in range(neighbours.shape[1]):
            other = np.uint32(neighbours[item, m])
            total += similarities[item, m] * known[other, 0]
            weight += similarities[item, m] * known[other, 1]
        out[n] = total / weight
    return out
