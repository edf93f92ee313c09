"""Kernels over histories in order: sums over nearby pairs, local ridges, and neighbours' votes."""

from typing import NamedTuple

import numpy as np

from svdstack.arrays import Codes, Floats, Offsets, Sparse
from svdstack.kernels.compiling import inlined, kernel
from svdstack.kernels.linear_algebra import entries
from svdstack.kernels.top_k import NO_KEY, keep_best, key_of, score_of

_SWEEPS = 30  # of Gauss-Seidel, at most
_CONVERGED = np.float32(0.002)  # a sweep's largest change, over the largest weight


class Steps(NamedTuple):
    """The steps of all histories, each history's from its last step back."""

    starts: Offsets
    """Where each step's items start."""
    items: Codes
    n_later: Codes
    """For each step, how many of its history come after it."""
    n_earlier: Codes
    item_starts: Offsets
    """Where each item's part of `by_item` starts."""
    by_item: Codes
    """The steps that hold each item, in rising order."""


class PairWeights(NamedTuple):
    """What a pair of interactions adds to a sum, if the second is d steps after the first.

    It is Σ_o steps[the step o after the first] × table[zero + o, reach + d], plus
    steps[the history's last step] × anywhere[reach + d]. Pairs beyond the reach add nothing.
    """

    steps: Floats
    table: Floats
    zero: int
    """The row of `table` for an offset of 0."""
    anywhere: Floats
    once: bool
    """Count only the heaviest of a history's pairs of two items, and no interaction with itself."""


@inlined
def _by_gap(steps: Steps, pairs: PairWeights, step: int, low: int, high: int, out: Floats) -> None:
    """out[low:high] = the weights of the pairs whose first interaction is in `step`."""
    later, table, zero = steps.n_later[step], pairs.table, pairs.zero
    for gap in range(np.uint64(low), np.uint64(high)):
        out[gap] = pairs.steps[step - later] * pairs.anywhere[gap]
    for row in range(max(0, zero - steps.n_earlier[step]), min(len(table), zero + later + 1)):
        weight = pairs.steps[step + zero - row]
        for gap in range(np.uint64(low), np.uint64(high)):
            out[gap] += weight * table[np.uint64(row), gap]


@kernel
def sum_pairs(
    first: int, last: int, steps: Steps, pairs: PairWeights, scales: Floats, ranks: Codes, n: int
) -> Sparse:
    """For each item from `first` up to `last`, its `n` highest sums with a partner, scaled.

    A sum is times the partner's scale. Partners of a higher rank than the item's are left out.
    """
    n_items, reach = len(scales), len(pairs.anywhere) // 2
    sums, heaviest = np.zeros(n_items, np.float32), np.zeros(n_items, np.float32)
    met_in, met = np.full(n_items, -1, np.int32), np.empty(n_items + 1, np.int64)
    starts, keys = np.zeros(last - first + 1, np.int64), np.empty(n_items, np.int64)
    by_gap = np.empty_like(pairs.anywhere)
    for item in range(first, last):
        n_met = 0
        for step in steps.by_item[steps.item_starts[item] : steps.item_starts[item + 1]]:
            history = step - steps.n_later[step]
            low = reach - min(reach, steps.n_earlier[step])
            high = reach + min(reach, steps.n_later[step]) + 1
            _by_gap(steps, pairs, step, low, high, by_gap)
            for gap in range(low, high):
                other = step + reach - gap
                for at in range(steps.starts[other], steps.starts[other + 1] if by_gap[gap] else 0):
                    partner, weight = np.uint32(steps.items[at]), by_gap[gap]
                    if pairs.once:
                        before = heaviest[partner] if met_in[partner] == history else np.float32(0)
                        if weight <= before or (other == step and partner == item):
                            continue
                        met_in[partner], heaviest[partner] = history, weight
                        weight -= before
                    met[n_met] = partner
                    n_met += sums[partner] == 0
                    sums[partner] += weight
        size = 0
        for at in range(n_met):
            partner = np.uint32(met[at])
            score, sums[partner], met_in[partner] = sums[partner] * scales[partner], 0, -1
            met[size] = key_of(score, partner)
            size += (score > 0) & (ranks[partner] <= ranks[item])
        start, size = starts[item - first], keep_best(met, size, n)
        if start + size > len(keys):
            keys = np.concatenate((keys, keys))
        for at in range(size):
            keys[start + at] = met[at]
        starts[item - first + 1] = start + size
    columns, values = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
    for at in range(starts[-1]):
        columns[at], values[at] = NO_KEY - 1 - (keys[at] & NO_KEY), score_of(keys[at])
    return starts, columns, values


@kernel
def solve_locally(thread: int, n_threads: int, gram: Sparse, rows: Sparse, longest: int) -> None:
    """Replace the values b of each row by the w for which G w = b, within that row's columns.

    G is symmetric with a diagonal of ones, and `gram` holds each of its other entries once.
    """
    place_of = np.full(len(gram[0]) - 1, longest, np.int32)  # Other items go to a spare column.
    local, weights = np.empty((longest, longest + 1), np.float32), np.empty(longest, np.float32)
    for row in range(thread, len(rows[0]) - 1, n_threads):
        columns = rows[1][rows[0][row] : rows[0][row + 1]]
        residual, size = rows[2][rows[0][row] : rows[0][row + 1]], len(columns)
        for a in range(size):
            place_of[columns[a]], weights[a] = a, 0
            for b in range(np.uint64(size)):
                local[a, b] = 0
        for a in range(size):
            for m in entries(gram, columns[a]):
                local[a, np.uint32(place_of[np.uint32(gram[1][m])])] = gram[2][m]
        for a in range(size):
            place_of[columns[a]], local[a, a] = longest, 1
            for b in range(np.uint64(a)):
                local[a, b] = local[b, a] = local[a, b] + local[b, a]
        for _ in range(_SWEEPS):
            moved = largest = np.float32(0)
            for a in range(size):
                change = residual[a]
                weights[a] += change
                for b in range(np.uint64(size)):
                    residual[b] -= change * local[a, b]
                moved, largest = max(moved, abs(change)), max(largest, abs(weights[a]))
            if moved <= _CONVERGED * largest:
                break
        for a in range(size):
            residual[a] = weights[a]


@kernel
def neighbours_votes(
    asking: Sparse,
    neighbours: Sparse,
    sessions: tuple[Offsets, Codes, Codes],
    by_gap: Floats,
    room: Sparse,
    n_items: int,
) -> None:
    """Write into `room` a row for each query: Σ similarity × by_gap over its neighbours' items.

    An item's gap is how many steps after the neighbour's anchor it is, counted from the middle of
    `by_gap`. The anchor is the latest of its items that weigh most in the query's row of `asking`.
    """
    (starts, items, steps_back), (ends, columns, values) = sessions, room
    weights, sums = np.zeros(n_items, np.float32), np.zeros(n_items, np.float32)
    size, reach = 0, len(by_gap) // 2
    for query in range(len(ends) - 1):
        for n in entries(asking, query):
            weights[asking[1][n]] = asking[2][n]
        for n in entries(neighbours, query):
            session, similarity = neighbours[1][n], neighbours[2][n]
            anchor, heaviest = 0, np.float32(0)
            for at in range(np.uint64(starts[session]), np.uint64(starts[session + 1])):
                if weights[np.uint32(items[at])] > heaviest:
                    anchor, heaviest = steps_back[at], weights[np.uint32(items[at])]
            for at in range(np.uint64(starts[session]), np.uint64(starts[session + 1])):
                gap, item = reach + anchor - steps_back[at], np.uint32(items[at])
                vote = similarity * by_gap[gap] if 0 <= gap < len(by_gap) else np.float32(0)
                if vote > 0:
                    columns[size] = item
                    size += sums[item] == 0
                    sums[item] += vote
        for n in entries(asking, query):
            weights[asking[1][n]] = 0
        for place in range(ends[query], size):
            values[place], sums[columns[place]] = sums[columns[place]], 0
        ends[query + 1] = size
