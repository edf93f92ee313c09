"""Counting sorts that put ratings in the order that the other kernels read them."""

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Indices, Offsets, Seconds, Sparse
from svdstack.kernels.compiling import kernel


@kernel
def merge_repeats(
    starts: Offsets, rows: Indices, items: Codes, values: Floats, times: Seconds, n_items: int
) -> tuple[Sparse, Floats]:
    """Each user's distinct items with their summed values, and how many steps ago each last was.

    `rows` lists each user's interactions from the latest back. Rows of the same time are equally
    far back, and without times all are one step back.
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


@kernel
def count_codes(codes: Codes, size: int) -> Offsets:
    """`np.bincount` without its 64-bit copy of the codes."""
    counts = np.zeros(size, np.int64)
    for code in codes:
        counts[code] += 1
    return counts


@kernel
def group_rows(
    users: Codes, items: Codes, user_offset: Offsets, item_offset: Offsets, n_groups: int
) -> tuple[Offsets, Indices]:
    """Sort row numbers by `user_offset[user] + item_offset[item]`: (group starts, rows)."""
    starts = np.zeros(n_groups + 2, np.int64)
    for row in range(len(users)):
        starts[user_offset[users[row]] + item_offset[items[row]] + 2] += 1
    for group in range(2, n_groups + 2):
        starts[group] += starts[group - 1]
    rows = np.empty(len(users), np.uint32)
    for row in range(len(users)):
        group = user_offset[users[row]] + item_offset[items[row]] + 1
        rows[starts[group]] = row
        starts[group] += 1
    return starts[:-1], rows


@kernel
def merge_sets(
    rated: tuple[Offsets, Indices, Codes],
    looked: tuple[Offsets, Indices, Codes],
    item_slot: Offsets,
    keep_rated: bool,
) -> tuple[Offsets, Indices]:
    """Each group's distinct items, from two results of `group_rows` and their item columns.

    Without `keep_rated`, a group keeps only the items of `looked` that are not in `rated`.
    """
    n_groups = len(rated[0]) - 1
    starts = np.zeros(n_groups + 1, np.int64)
    members = np.empty(len(rated[1]) + len(looked[1]), np.uint32)
    last_group = np.full(len(item_slot), -1, np.int64)
    size = 0
    for group in range(n_groups):
        for keep, (bounds, rows, items) in ((keep_rated, rated), (True, looked)):
            for n in range(bounds[group], bounds[group + 1]):
                item = items[rows[n]]
                if keep and last_group[item] != group:
                    members[size] = item_slot[item]
                    size += 1
                last_group[item] = group
        starts[group + 1] = size
    return starts, members[:size]


@kernel
def shuffle_groups(starts: Offsets, rows: Indices) -> None:
    """Shuffle the rows within each group, with a fixed seed, to undo any sorting of the file."""
    state = np.uint64(1)
    for group in range(len(starts) - 1):
        first = starts[group]
        for n in range(first + 1, starts[group + 1]):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            other = first + np.int64(
                (state >> np.uint64(33)) * np.uint64(n - first + 1) >> np.uint64(31)
            )
            rows[n], rows[other] = rows[other], rows[n]


@kernel
def interleave(
    starts: Offsets, rows: Indices, groups: Offsets, n_shards: int, local_users: NDArray[np.uint16]
) -> Offsets:
    """Reorder `rows` from (user, shard) to (batch, shard, group), alternating a group's users.

    Fills `local_users` with each rating's user, counted from the batch's first. Returns where each
    cell starts.
    """
    cells = np.zeros((len(groups) - 1) * n_shards + 1, np.int64)
    cell = size = 0
    for first_group in range(0, len(groups) - 1, n_shards):
        first_user, base = groups[first_group], size
        batch = rows[base : starts[groups[first_group + n_shards] * n_shards]].copy()
        for shard in range(n_shards):
            for group in range(first_group, first_group + n_shards):
                turn, before = 0, -1
                while size > before:
                    before = size
                    for user in range(groups[group], groups[group + 1]):
                        n = starts[user * n_shards + shard] + turn
                        if n < starts[user * n_shards + shard + 1]:
                            rows[size], local_users[size] = batch[n - base], user - first_user
                            size += 1
                    turn += 1
                cell += 1
                cells[cell] = size
    return cells


@kernel
def gather_ratings(
    rows: Indices, items: Codes, values: Floats, item_slot: Offsets, out: tuple[Indices, Floats]
) -> None:
    """Fill `out` with the item slots and the values of these rows."""
    for n in range(len(rows)):
        out[0][n], out[1][n] = item_slot[items[rows[n]]], values[rows[n]]


@kernel
def set_overlap(
    starts: Offsets, items: Indices, batches: Offsets, n_shards: int, n_items: int
) -> Floats:
    """For each batch, ‖Σ_u |N(u)|^-½ 1_N(u)‖² over its number of users.

    It is 1 if their sets are disjoint, and the number of users if their sets are all the same.
    """
    out, totals = np.ones(len(batches) - 1, np.float32), np.zeros(n_items, np.float32)
    for batch in range(len(out)):
        square, n_users = 0.0, 0
        for user in range(batches[batch], batches[batch + 1]):
            first, last = starts[user * n_shards], starts[(user + 1) * n_shards]
            n_users += last > first
            for n in range(first, last):
                totals[items[n]] += 1 / np.sqrt(last - first)
        for n in range(starts[batches[batch] * n_shards], starts[batches[batch + 1] * n_shards]):
            square += totals[items[n]] ** 2
            totals[items[n]] = 0
        out[batch] = max(1.0, square / max(1, n_users))
    return out
