"""The SGD schedule as the kernels see it: their arrays, its cells, and a batch's implicit sums.

`models/svd/schedule.py` explains batches, shards, groups and cells. A step of SVD++ changes every
y_j of the user. To keep an epoch linear in the ratings, each user's sum over y (and ASVD's over x)
is read once before their batch, updated in a private copy, and written back after it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats, Indices, Offsets
from svdstack.kernels.compiling import inlined
from svdstack.kernels.threads import Team, barrier
from svdstack.kernels.vectors import Width, load, prefetch, store, zeros

ONE, ZERO = np.float32(1), np.float32(0)
LOOKAHEAD = 8
"""Kernels prefetch this many ratings ahead, so the arrays that they index are padded by it."""
AHEAD = np.uint64(LOOKAHEAD)
SCALARS = np.dtype(
    [(name, np.float32) for name in ("bias", "bias_decay", "decay", "norm")], align=True
)
"""A row's scalars. A step multiplies the row by its decay, 1 − ηλ. The norm is count^-½."""


class RatingStream(NamedTuple):
    """The ratings in the order of the schedule. Users and items are numbered by their slots."""

    n_shards: int
    groups: Offsets
    """The first user of each (batch, group)."""
    cells: Offsets
    """The first rating of each (batch, shard, group)."""
    local_users: NDArray[np.uint16]
    """Each rating's user, counted from the first user of its batch."""
    items: Indices
    values: Floats


class ItemSets(NamedTuple):
    """A set of items for each user, cut by shard."""

    starts: Offsets
    items: Indices
    overlap: Floats
    """How much the sets of each batch overlap: from 1 if disjoint to its users' number if equal."""


class SideParameters(NamedTuple):
    """The users' parameters, or the items'."""

    vectors: Floats
    scalars: NDArray[Any]
    """An array of `SCALARS`. Kernels read a record's fields as attributes, which no type says."""


class StepConstants(NamedTuple):
    """The constants of one epoch's steps: the scale of the ratings, and the learning rates."""

    width: Width
    mean: np.float32
    inverse_scale: np.float32
    rate: np.float32
    bias_rate: np.float32
    implicit_rate: np.float32
    implicit_decay: np.float32


class ImplicitFactors(NamedTuple):
    """The implicit factors x and y, and scratch space for the sums of one batch."""

    sets: ItemSets
    """N(u)."""
    y: Floats
    x: Floats
    decay_powers: Floats
    """aⁿ for each user, where a is `implicit_decay` and n their number of ratings."""
    parts: Floats
    """Each shard's part of each user's sum, in row `shard * len(sums) + local_u`."""
    part_gains: Floats
    weights: Floats
    """ASVD: w_j = |R(u)|^-½ (r_uj − b_uj) for each shard's ratings."""
    sums: Floats
    """Each user's sum, kept current as if every step wrote to x and y."""
    gains: Floats
    """For each sum, the total of its terms' squared weights: how far a step moves it."""
    changes: Floats
    """After the batch's steps, each user's c: the total change that is owed to x and y."""


class TimeParameters(NamedTuple):
    """Linear terms that each belong to one user or one item: rating n adds weights · values."""

    columns: Indices
    """Each rating's rows of `table`. It is padded by `LOOKAHEAD`."""
    weights: Floats
    table: Floats
    """Each effect's value and its decay, side by side so that they share a cache line."""
    rate: np.float32


_NEXT = np.uint64(1)


@inlined
def own_shards(team: Team, stream: RatingStream) -> range:
    """The shards of items that this thread updates."""
    share = stream.n_shards // team.size
    return range(team.thread * share, (team.thread + 1) * share)


@inlined
def cell_start(stream: RatingStream, batch: int, shard: int, group: int) -> np.uint64:
    """The cell's first rating. It is unsigned, which spares Numba's test for a negative index."""
    return np.uint64(stream.cells[(batch * stream.n_shards + shard) * stream.n_shards + group])


@inlined
def cell(stream: RatingStream, batch: int, shard: int, group: int) -> tuple[np.uint64, np.uint64]:
    return cell_start(stream, batch, shard, group), cell_start(stream, batch, shard, group + 1)


@inlined
def item_ahead(stream: RatingStream, n: int) -> int:
    """The item to prefetch at rating n."""
    item: int = stream.items[n + AHEAD]
    return item


@inlined
def next_step(stream: RatingStream, n: int, stop: np.uint64) -> tuple[int, bool]:
    """The step after n (n itself at the cell's end), and whether the two share no row."""
    after: int = min(n + _NEXT, stop - _NEXT)  # type: ignore[assignment]
    return after, stream.local_users[after] != stream.local_users[n] and stream.items[
        after
    ] != stream.items[n]


@inlined
def first_user(stream: RatingStream, batch: int) -> np.uint64:
    return np.uint64(stream.groups[batch * stream.n_shards])


@inlined
def users_in_groups(stream: RatingStream, batch: int, first_group: int, n_groups: int) -> range:
    """The users of some groups of a batch, counted from the batch's first user."""
    at = batch * stream.n_shards
    start, stop = stream.groups[at + first_group], stream.groups[at + first_group + n_groups]
    return range(start - stream.groups[at], stop - stream.groups[at])


@inlined
def end_turn(team: Team, stream: RatingStream, turn: int) -> None:
    """Threads wait for each other only when the next turn moves groups between threads."""
    if (turn + 1) % (stream.n_shards // team.size) == 0:
        barrier(team.arrivals, team.size)


@inlined
def residual(
    step: StepConstants,
    rating: np.float32,
    users: SideParameters,
    u: int,
    items: SideParameters,
    i: int,
) -> np.float32:
    """The standardised rating less both biases."""
    biases: np.float32 = users.scalars[u].bias + items.scalars[i].bias
    return (rating - step.mean) * step.inverse_scale - biases


@inlined
def _set_in_shard(
    stream: RatingStream, batch: int, local_u: int, shard: int, sets: ItemSets
) -> tuple[np.uint64, np.uint64, np.float32]:
    """Where one shard's part of N(u) lies, and |N(u)|^-½."""
    at = (stream.groups[batch * stream.n_shards] + local_u) * stream.n_shards
    size = np.float32(sets.starts[at + stream.n_shards] - sets.starts[at])
    start, stop = np.uint64(sets.starts[at + shard]), np.uint64(sets.starts[at + shard + 1])
    return start, stop, ONE / np.sqrt(size) if size else ZERO


@inlined
def _prefetch_y(implicit: ImplicitFactors, n: int, stop: np.uint64, width: Width) -> None:
    """Never past `stop`, where the rows may be another thread's."""
    if n + AHEAD < stop:
        prefetch(implicit.y, implicit.sets.items[n + AHEAD], width)


@inlined
def read_y(
    stream: RatingStream, batch: int, shard: int, width: Width, implicit: ImplicitFactors
) -> None:
    """One shard's part of |N(u)|^-½ Σ y_j, for each user of the batch."""
    for local_u in users_in_groups(stream, batch, 0, stream.n_shards):
        start, stop, norm = _set_in_shard(stream, batch, local_u, shard, implicit.sets)
        total = zeros(width)
        for n in range(start, stop):
            _prefetch_y(implicit, n, stop, width)
            total = total + load(implicit.y, implicit.sets.items[n], width)
        store(implicit.parts, shard * len(implicit.sums) + local_u, norm * total)
        implicit.part_gains[shard, local_u] = norm * norm * np.float32(stop - start)


@inlined
def write_y(
    stream: RatingStream, batch: int, shard: int, width: Width, implicit: ImplicitFactors
) -> None:
    """y_j ← aⁿ y_j + |N(u)|^-½ c for each user, with aⁿ their decay and c their batch's change.

    The users did not see each other's changes, so what their c have in common would be applied
    `overlap` times over, and diverge on dense data. That excess is subtracted.
    """
    local_users, total, n_users = (
        users_in_groups(stream, batch, 0, stream.n_shards),
        zeros(width),
        ZERO,
    )
    for local_u in local_users:
        if _set_in_shard(stream, batch, local_u, shard, implicit.sets)[2]:
            total, n_users = total + load(implicit.changes, local_u, width), n_users + ONE
    excess = (ONE - ONE / implicit.sets.overlap[batch]) / max(n_users, ONE) * total
    for local_u in local_users:
        start, stop, norm = _set_in_shard(stream, batch, local_u, shard, implicit.sets)
        decay = implicit.decay_powers[first_user(stream, batch) + np.uint64(local_u)]
        change = norm * (load(implicit.changes, local_u, width) - excess)
        for n in range(start, stop):
            j = implicit.sets.items[n]
            _prefetch_y(implicit, n, stop, width)
            store(implicit.y, j, decay * load(implicit.y, j, width) + change)


@inlined
def read_x(
    stream: RatingStream,
    batch: int,
    shard: int,
    step: StepConstants,
    users: SideParameters,
    items: SideParameters,
    implicit: ImplicitFactors,
) -> None:
    """Add one shard's part of Σ w_j x_j to each user's sum."""
    first, start = first_user(stream, batch), cell_start(stream, batch, shard, 0)
    for n in range(start, cell_start(stream, batch, shard + 1, 0)):
        prefetch(implicit.x, item_ahead(stream, n), step.width)
        local_u, u, j = stream.local_users[n], first + stream.local_users[n], stream.items[n]
        w = users.scalars[u].norm * residual(step, stream.values[n], users, u, items, j)
        row = shard * len(implicit.sums) + local_u
        part = load(implicit.parts, row, step.width)
        store(implicit.parts, row, part + w * load(implicit.x, j, step.width))
        implicit.part_gains[shard, local_u] += w * w
        implicit.weights[shard, n - start] = w


@inlined
def write_x(
    stream: RatingStream, batch: int, shard: int, width: Width, implicit: ImplicitFactors
) -> None:
    """x_j ← aⁿ x_j + w_j c, rating after rating."""
    first, start = first_user(stream, batch), cell_start(stream, batch, shard, 0)
    for n in range(start, cell_start(stream, batch, shard + 1, 0)):
        prefetch(implicit.x, item_ahead(stream, n), width)
        local_u, j = stream.local_users[n], stream.items[n]
        change = implicit.weights[shard, n - start] * load(implicit.changes, local_u, width)
        store(
            implicit.x,
            j,
            implicit.decay_powers[first + local_u] * load(implicit.x, j, width) + change,
        )


@inlined
def open_sums(
    stream: RatingStream, batch: int, group: int, width: Width, implicit: ImplicitFactors
) -> None:
    """Add up the shards' parts for one group's users. `changes` keeps the starting sums."""
    for local_u in users_in_groups(stream, batch, group, 1):
        total, gain = zeros(width), ZERO
        for shard in range(stream.n_shards):
            total = total + load(implicit.parts, shard * len(implicit.sums) + local_u, width)
            gain += implicit.part_gains[shard, local_u]
        store(implicit.sums, local_u, total)
        store(implicit.changes, local_u, total)
        implicit.gains[local_u, 0] = gain


@inlined
def close_sums(
    stream: RatingStream, batch: int, group: int, width: Width, implicit: ImplicitFactors
) -> None:
    """Recover each user's c from their sum, which is now aⁿ × the starting sum + gain × c."""
    for local_u in users_in_groups(stream, batch, group, 1):
        decay = implicit.decay_powers[first_user(stream, batch) + np.uint64(local_u)]
        moved = load(implicit.sums, local_u, width) - decay * load(implicit.changes, local_u, width)
        store(
            implicit.changes,
            local_u,
            ONE / max(implicit.gains[local_u, 0], np.float32(1e-20)) * moved,
        )
