"""Each user's best items: by a sparse product, by inner products, or among candidates.

Scores are computed a few rows at a time, so no users × items matrix is ever in memory.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Offsets, Sparse
from svdstack.kernels.compiling import inlined, kernel
from svdstack.kernels.linear_algebra import entries, inner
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

ScoreKeys = NDArray[np.int64]
"""(score, item) packed into one integer, which sorts by score and then by the lower code."""

NO_KEY = 0xFFFFFFFF
"""The item -1 with the score 0. It is below the key of every score above 0."""
SPAN = 8 * LANES
"""How many items a batch of users is scored on between two checks for users who are done."""
_BATCH = 96  # users that share one pass over the items' vectors
_SLACK = np.float32(1.001)  # on a bound, for rounding


@inlined
def key_of(score: np.float32, item: int | np.uint32) -> np.int64:
    return (np.int64(np.float32(score).view(np.int32)) << 32) | (NO_KEY - 1 - np.int64(item))


@inlined
def score_of(key: np.int64) -> np.float32:
    return np.int32(key >> 32).view(np.float32)


@inlined
def keep_best(keys: ScoreKeys, size: int | np.int64, n: int) -> int:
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


def in_order(keys: ScoreKeys) -> tuple[Codes, Floats]:
    """Each row's items and scores, best first."""
    keys = np.sort(keys, axis=1)[:, ::-1]
    items = (np.uint32(NO_KEY - 1) - keys.astype(np.uint32)).view(np.int32)
    return items, (keys >> 32).astype(np.int32).view(np.float32)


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
    excluded: Sparse,
    divisors: tuple[Floats, Floats, np.float32],
    best: ScoreKeys,
) -> None:
    """Each row's highest (left @ right)[row, column] / (own[row] × other[column] + shrinkage).

    The columns in a row of `excluded` are skipped, and so are scores of 0 or less.
    """
    own, other, shrinkage = divisors
    sums, keys = np.zeros(len(other), np.float32), np.empty(len(other) + 1, np.int64)
    for row in range(thread, len(best), n_threads):
        n_terms = add_product(left, row, right, sums)
        for n in entries(excluded, row):
            sums[excluded[1][n]] = 0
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
def first_not_excluded(order: Offsets, scores: Floats, excluded: Sparse, best: ScoreKeys) -> None:
    """For each row, the first items of `order` that are not in its row of `excluded`."""
    excluded_for = np.full(len(scores), -1, np.int64)
    for row in range(len(best)):
        for n in entries(excluded, row):
            excluded_for[excluded[1][n]] = row
        size = 0
        for item in order:
            if size == best.shape[1]:
                break
            best[row, size] = key_of(scores[item], item) if excluded_for[item] != row else NO_KEY
            size += excluded_for[item] != row


class InnerProductIndex(NamedTuple):
    """Items sorted by falling norm of their vectors, padded to whole spans with the item -1."""

    items: Codes
    places: Codes
    """Each item's position in `items`."""
    lengths: Floats
    panels: Floats
    """The vectors in that order, indexed [place // LANES, factor, place % LANES]."""
    vectors: Floats
    """The vectors by item code."""


@kernel
def best_inner_products(
    users: Floats,
    index: InnerProductIndex,
    left: Sparse,
    right: Sparse,
    excluded: Sparse,
    allowed: NDArray[np.bool_],
    best: ScoreKeys,
) -> None:
    """Each row's highest users[row]·vectors[item] + (left @ right)[row, item].

    Items are scored from the longest vector to the shortest. A user is done once no shorter vector
    could enter their list, so the result is exact, though most items are never scored.
    """
    n, n_factors, n_places = best.shape[1], users.shape[1], len(index.items)
    batch, has_sparse_part = min(_BATCH, len(users)), len(right[1]) > 0
    extras = np.zeros((batch, n_places), np.float32)  # the sparse part, or -inf if excluded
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
            for a in entries(excluded, row):
                extras[user, index.places[excluded[1][a]]] = -np.inf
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
                        if ends[user] > start and _any_at_least(line, floors[user]):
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
            for a in entries(excluded, row):
                extras[user, index.places[excluded[1][a]]] = 0
            _cut(keys, sizes, floors, user, n)
            for a in range(sizes[user]):
                best[row, a] = keys[user, a]


@inlined
def _cut(keys: ScoreKeys, sizes: ScoreKeys, floors: Floats, user: int, n: int) -> None:
    """Keep a user's `n` best so far, and raise their floor to the lowest of those scores."""
    if sizes[user] >= n:
        sizes[user] = keep_best(keys[user], sizes[user], n)
        floors[user] = score_of(keys[user, n - 1])


@primitive
def _any_at_least(typing: Any, line: Any, floor: Any) -> Any:
    """Whether any float of a one-line vector is at least `floor`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = builder.fcmp_ordered(">=", values[0], splat(builder, values[1], LANES))
        bits = builder.bitcast(lanes, ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(line, types.float32), emit


@kernel
def places_in(lists: Codes, starts: Offsets, items: Codes, n_items: int) -> Codes:
    """Each candidate's position in its row of `lists`, or -1.

    The candidates of a row are `items[starts[row] : starts[row + 1]]`.
    """
    places, place_of = np.full(len(items), -1, np.int32), np.full(n_items, -1, np.int32)
    for row in range(len(lists)):
        for place in range(lists.shape[1]):
            if 0 <= lists[row, place] < n_items:
                place_of[lists[row, place]] = place
        for at in range(starts[row], starts[row + 1]):
            if 0 <= items[at] < n_items:
                places[at] = place_of[items[at]]
        for item in lists[row]:
            if 0 <= item < n_items:
                place_of[item] = -1
    return places


@kernel
def best_of(starts: Offsets, items: Codes, scores: Floats, n: int) -> tuple[Codes, Floats]:
    """Each row's `n` best candidates, and their scores. A tie goes to the earlier candidate."""
    lists = np.full((len(starts) - 1, n), -1, np.int32)
    best = np.zeros((len(starts) - 1, n), np.float32)
    for row in range(len(lists)):
        for at in range(starts[row], starts[row + 1]):
            place = min(at - starts[row], n)
            while place > 0 and best[row, place - 1] < scores[at]:
                if place < n:
                    lists[row, place], best[row, place] = (
                        lists[row, place - 1],
                        best[row, place - 1],
                    )
                place -= 1
            if place < n:
                lists[row, place], best[row, place] = items[at], scores[at]
    return lists, best


@kernel
def fill_up(lists: Codes, excluded: tuple[Offsets, Codes], spare: Codes, n_items: int) -> None:
    """Fill the -1s at the end of each list from `spare`, skipping listed and excluded items."""
    starts, theirs = excluded
    last_row = np.full(n_items, -1, np.int64)
    for row in range(len(lists)):
        size = 0
        for at in range(starts[row], starts[row + 1]):
            if 0 <= theirs[at] < n_items:
                last_row[theirs[at]] = row
        while size < lists.shape[1] and 0 <= lists[row, size] < n_items:
            last_row[lists[row, size]], size = row, size + 1
        for item in spare:
            if size == lists.shape[1]:
                break
            if 0 <= item < n_items and last_row[item] != row:
                lists[row, size], size = item, size + 1
