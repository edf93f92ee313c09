"""Finding each item's nearest neighbours, and predicting from them."""

import numpy as np

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats
from svdstack.models.kernels.compiling import kernel
from svdstack.models.kernels.sorting import Indices, Offsets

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
    (n_items, n_kept), (starts, rated, residuals) = neighbours.shape, by_user
    sums = np.zeros((n_items, 4), np.float32)  # Σab, Σa², Σb², and the common raters
    met, scores = np.empty(n_items + 1, np.uint32), np.empty(n_items, np.float32)
    for item in range(thread, n_items, n_threads):
        n_met = 0
        for n in range(by_item[0][item], by_item[0][item + 1]):
            user, a = by_item[1][n], by_item[2][n]
            for m in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
                other, b = np.uint32(rated[m]), residuals[m]
                ab, aa, bb, count = sums[other, 0], sums[other, 1], sums[other, 2], sums[other, 3]
                sums[other, 0], sums[other, 1] = ab + a * b, aa + a * a
                sums[other, 2], sums[other, 3] = bb + b * b, count + np.float32(1)
                # With many items, a branch on whether this one is new is mostly mispredicted.
                met[np.uint64(n_met)] = other
                n_met += count == 0
        for n in range(n_met):
            other = met[n]
            ab, aa, bb, count = sums[other, 0], sums[other, 1], sums[other, 2], sums[other, 3]
            sums[other, 0] = sums[other, 1] = sums[other, 2] = sums[other, 3] = 0
            correlation = ab / (np.sqrt(aa * bb) + 1e-12) if other != item else 0.0
            scores[n] = correlation * (count - 1) / (count - 1 + shrinkage)
        _keep_best(met[:n_met], scores[:n_met], neighbours[item], similarities[item], n_kept)


@kernel
def _keep_best(items: Indices, scores: Floats, best: Codes, best_scores: Floats, size: int) -> None:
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
