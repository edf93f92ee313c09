"""Each user's best items by an inner product of vectors, plus a sparse product.

Items are met from the longest vector to the shortest. A user drops out once no shorter vector could
reach their list, so the result is exact, though most items are never scored.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Sparse
from svdstack.kernels.compiling import inlined, kernel
from svdstack.kernels.products import inner
from svdstack.kernels.top_k import Keys, entries, keep_best, key_of, score_of
from svdstack.kernels.vectors import (
    LANES,
    LINE,
    STRIP,
    TILE,
    load,
    outer,
    primitive,
    splat,
    store,
    zeros,
)

SPAN = 8 * LANES
"""Items that a batch of users is scored on before the next look at who may drop out."""
_BATCH = 96  # users that share one pass over the items' vectors
_SLACK = np.float32(1.001)  # on a bound, for rounding


class InnerProductIndex(NamedTuple):
    """Items by falling length of their vectors, filled up to whole spans with the item -1."""

    items: Codes
    places: Codes
    """Each code's place on the shelf."""
    lengths: Floats
    panels: Floats
    """[place // LANES, factor, place % LANES]."""
    vectors: Floats
    """By code."""


@primitive
def _reaches(typing: Any, line: Any, floor: Any) -> Any:
    """Whether any float of a one-line vector is at least `floor`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = builder.fcmp_ordered(">=", values[0], splat(builder, values[1], LANES))
        bits = builder.bitcast(lanes, ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(line, types.float32), emit


@inlined
def _cut(keys: Keys, sizes: Keys, floors: Floats, user: int, n: int) -> None:
    """Keep a user's `n` best so far. Nothing below the last of them matters any more."""
    if sizes[user] >= n:
        sizes[user] = keep_best(keys[user], sizes[user], n)
        floors[user] = score_of(keys[user, n - 1])


@kernel
def best_inner_products(
    users: Floats,
    index: InnerProductIndex,
    left: Sparse,
    right: Sparse,
    barred: Sparse,
    allowed: NDArray[np.bool_],
    best: Keys,
) -> None:
    """Each row's highest users[row]·vectors[item] + (left @ right)[row, item]."""
    n, n_factors, n_places = best.shape[1], users.shape[1], len(index.items)
    batch, has_sparse_part = min(_BATCH, len(users)), len(right[1]) > 0
    extras = np.zeros((batch, n_places), np.float32)  # the sparse part, or -inf for a barred item
    keys, sizes = np.empty((batch, 2 * n + SPAN), np.int64), np.empty(batch, np.int64)
    floors, lengths = np.empty(batch, np.float32), np.empty(batch, np.float32)
    ends, active = np.empty(batch, np.int64), np.empty(batch, np.int64)
    strips = np.zeros((batch // STRIP + 1, n_factors, STRIP), np.float32)
    tile = np.empty((STRIP, LANES), np.float32)

    for first in range(0, len(users), _BATCH):
        count = min(batch, len(users) - first)
        for user in range(count):
            row = first + user
            for a in entries(left, row):
                for b in entries(right, left[1][a]):
                    place = np.uint32(index.places[np.uint32(right[1][b])])
                    extras[user, place] += left[2][a] * right[2][b]
            for a in entries(barred, row):
                extras[user, index.places[barred[1][a]]] = -np.inf
            lengths[user] = _SLACK * np.sqrt(inner(users, row, users, row))
            sizes[user], floors[user], ends[user] = 0, 0, n_places

        n_active = batch + STRIP
        for start in range(0, n_places, SPAN):
            n_left = 0
            for user in range(count):
                if ends[user] > start and lengths[user] * index.lengths[start] <= floors[user]:
                    ends[user] = start
                n_left += ends[user] > start
            if -(-n_left // STRIP) < -(-n_active // STRIP):
                n_active = 0
                for user in range(count):
                    if ends[user] > start:
                        for f in range(n_factors):
                            strips[n_active // STRIP, f, n_active % STRIP] = users[first + user, f]
                        active[n_active] = user
                        n_active += 1
            if not n_active:
                break

            for strip in range(-(-n_active // STRIP)):
                for panel in range(start // LANES, (start + SPAN) // LANES):
                    total = zeros(TILE)
                    for f in range(n_factors):
                        line = load(index.panels, panel * n_factors + f, LINE)
                        total = total + outer(strips, strip * n_factors + f, line)
                    store(tile, 0, total)
                    for slot in range(min(STRIP, n_active - strip * STRIP)):
                        user, line = active[strip * STRIP + slot], load(tile, slot, LINE)
                        if has_sparse_part:
                            line = line + load(extras, user * (n_places // LANES) + panel, LINE)
                        if ends[user] > start and _reaches(line, floors[user]):
                            size, floor = sizes[user], floors[user]
                            for lane in range(LANES):
                                item = index.items[panel * LANES + lane]
                                score = tile[slot, lane] + extras[user, panel * LANES + lane]
                                keys[user, size] = key_of(score, item)
                                size += (score > 0) & (score >= floor) & allowed[item]
                            sizes[user] = size
            for user in range(count):
                if sizes[user] > n + n // 4:
                    _cut(keys, sizes, floors, user, n)

        # Beyond a user's end, only an item with a sparse part can still reach the list.
        for user in range(count):
            row = first + user
            for a in entries(left, row):
                for b in entries(right, left[1][a]):
                    item = right[1][b]
                    place = np.uint32(index.places[np.uint32(item)])
                    extra, extras[user, place] = extras[user, place], 0
                    bound = _SLACK * extra + lengths[user] * index.lengths[place]
                    if (place >= ends[user]) & (extra > 0) & (bound >= floors[user]):
                        score = inner(users, row, index.vectors, item) + extra
                        keys[user, sizes[user]] = key_of(score, item)
                        sizes[user] += (score > 0) & (score >= floors[user]) & allowed[item]
                        if sizes[user] > n + n // 4:
                            _cut(keys, sizes, floors, user, n)
            for a in entries(barred, row):
                extras[user, index.places[barred[1][a]]] = 0
            _cut(keys, sizes, floors, user, n)
            for a in range(sizes[user]):
                best[row, a] = keys[user, a]
