"""Counting sorts that put ratings in the order that the other kernels read them."""

import numpy as np

from svdstack.arrays import Codes, Floats, Indices, Offsets, Seconds, Sparse
from svdstack.kernels.compiling import in_place_kernel, kernel

Grouped = tuple[Offsets, Indices, Codes]
"""A result of `group_rows`, and the column of items that its rows index."""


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


def count_codes(codes: Codes, size: int) -> Offsets:
    """`np.bincount` in pieces, since it makes a 64-bit copy of the codes."""
    counts, piece = np.zeros(size, np.int64), max(size, 2**18)
    for start in range(0, len(codes), piece):
        counts += np.bincount(codes[start : start + piece], minlength=size)
    return counts


def group_rows(
    users: Codes, items: Codes, user_offset: Offsets, item_offset: Offsets, n_groups: int
) -> tuple[Offsets, Indices]:
    """Sort row numbers by `user_offset[user] + item_offset[item]`: (group starts, rows)."""
    starts, rows = np.zeros(n_groups + 2, np.int64), np.empty(len(users), np.uint32)
    _group_rows(users, items, user_offset, item_offset, starts, rows)
    return starts[:-1], rows


@in_place_kernel
def _group_rows(
    users: Codes,
    items: Codes,
    user_offset: Offsets,
    item_offset: Offsets,
    starts: Offsets,
    rows: Indices,
) -> None:
    for row in range(len(users)):
        starts[user_offset[users[row]] + item_offset[items[row]] + 2] += 1
    for group in range(2, len(starts)):
        starts[group] += starts[group - 1]
    for row in range(len(users)):
        group = user_offset[users[row]] + item_offset[items[row]] + 1
        rows[starts[group]] = row
        starts[group] += 1


def merge_sets(
    rated: Grouped, looked: Grouped, item_slot: Offsets, keep_rated: bool
) -> tuple[Offsets, Indices]:
    """Each group's distinct items, as their slots.

    Without `keep_rated`, a group keeps only the items of `looked` that are not in `rated`.
    """
    starts = np.zeros(len(rated[0]), np.int64)
    members = np.empty(len(rated[1]) + len(looked[1]), np.uint32)
    last_group = np.full(len(item_slot), -1, np.int64)
    _merge_sets((rated, looked), item_slot, keep_rated, last_group, starts, members)
    return starts, members[: starts[-1]]


@in_place_kernel
def _merge_sets(
    sources: tuple[Grouped, Grouped],
    item_slot: Offsets,
    keep_rated: bool,
    last_group: Offsets,
    starts: Offsets,
    members: Indices,
) -> None:
    size = 0
    for group in range(len(starts) - 1):
        keep = keep_rated
        for bounds, rows, items in sources:
            for n in range(bounds[group], bounds[group + 1]):
                item = items[rows[n]]
                if keep and last_group[item] != group:
                    members[size] = item_slot[item]
                    size += 1
                last_group[item] = group
            keep = True
        starts[group + 1] = size


@in_place_kernel
def shuffle_ratings(
    starts: Offsets,
    rows: Indices,
    items: Codes,
    values: Floats,
    item_slot: Offsets,
    out: tuple[Indices, Floats],
) -> None:
    """Shuffle each group's rows, and fill `out` with their item slots and their values.

    The seed is fixed. Shuffling undoes any sorting of the file.
    """
    state = np.uint64(1)
    for group in range(len(starts) - 1):
        first = starts[group]
        for n in range(first + 1, starts[group + 1]):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            other = first + np.int64(
                (state >> np.uint64(33)) * np.uint64(n - first + 1) >> np.uint64(31)
            )
            rows[n], rows[other] = rows[other], rows[n]
    for n in range(len(rows)):
        out[0][n], out[1][n] = item_slot[items[rows[n]]], values[rows[n]]


@in_place_kernel
def overlap_squares(
    starts: Offsets, items: Indices, norms: Floats, batches: Offsets, totals: Floats, out: Floats
) -> None:
    """Add each batch's ‖Σ_u norm_u 1_N(u)‖² to `out`. `totals` is a zero for each item."""
    for batch in range(len(out)):
        for user in range(batches[batch], batches[batch + 1]):
            for n in range(starts[user], starts[user + 1]):
                totals[items[n]] += norms[user]
        square = 0.0
        for n in range(starts[batches[batch]], starts[batches[batch + 1]]):
            square += totals[items[n]] * totals[items[n]]
            totals[items[n]] = 0
        out[batch] += square


@in_place_kernel
def number_by_first_use(codes: Indices, numbers: Indices) -> None:
    """Renumber `codes` in the order in which they first occur, and keep the map in `numbers`.

    `numbers` starts with its own length in every place, which the codes that never occur keep.
    """
    n_seen = 0
    for n in range(len(codes)):
        number = numbers[codes[n]]
        is_new = number == len(numbers)
        numbers[codes[n]] = codes[n] = np.uint32(n_seen) if is_new else number
        n_seen += is_new
