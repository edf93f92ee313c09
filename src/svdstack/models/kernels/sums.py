"""The sums over y and x that stand for a user: read before a batch's steps, written after them."""

import numpy as np

from svdstack.features.ratings import Floats
from svdstack.models.kernels.arguments import (
    AHEAD,
    ONE,
    ZERO,
    Implicit,
    ItemSets,
    Side,
    Step,
    Stream,
)
from svdstack.models.kernels.compiling import inlined, kernel
from svdstack.models.kernels.steps import (
    residual,
)
from svdstack.models.kernels.vectors import (
    Width,
    load,
    prefetch,
    store,
    zeros,
)
from svdstack.models.kernels.walking import (
    cell_start,
    first_user,
    item_ahead,
    seats_of,
)


@inlined
def _looked(
    stream: Stream, batch: int, seat: int, shard: int, looked: ItemSets
) -> tuple[np.uint64, np.uint64, np.float32]:
    """Where one shard's part of N(u) lies, and |N(u)|^-½."""
    at = (stream.groups[batch * stream.n_shards] + seat) * stream.n_shards
    size = np.float32(looked.starts[at + stream.n_shards] - looked.starts[at])
    start, stop = np.uint64(looked.starts[at + shard]), np.uint64(looked.starts[at + shard + 1])
    return start, stop, ONE / np.sqrt(size) if size else ZERO


@inlined
def _prefetch_y(implicit: Implicit, n: int, stop: np.uint64, width: Width) -> None:
    """Never past `stop`, where the rows may be another thread's."""
    if n + AHEAD < stop:
        prefetch(implicit.y, implicit.looked.items[n + AHEAD], width)


@inlined
def read_y(stream: Stream, batch: int, shard: int, width: Width, implicit: Implicit) -> None:
    """One shard's part of |N(u)|^-½ Σ y_j, for each user of the batch."""
    for seat in seats_of(stream, batch, 0, stream.n_shards):
        start, stop, norm = _looked(stream, batch, seat, shard, implicit.looked)
        total = zeros(width)
        for n in range(start, stop):
            _prefetch_y(implicit, n, stop, width)
            total = total + load(implicit.y, implicit.looked.items[n], width)
        store(implicit.parts, shard * len(implicit.sums) + seat, norm * total)
        implicit.part_gains[shard, seat] = norm * norm * np.float32(stop - start)


@inlined
def write_y(stream: Stream, batch: int, shard: int, width: Width, implicit: Implicit) -> None:
    """y_j ← aⁿ y_j + |N(u)|^-½ c, user after user.

    The users did not see each other's changes, so what their c have in common would be applied
    `crowding` times over, and diverge on dense data. That excess is taken out.
    """
    seats, total, n_users = seats_of(stream, batch, 0, stream.n_shards), zeros(width), ZERO
    for seat in seats:
        if _looked(stream, batch, seat, shard, implicit.looked)[2]:
            total, n_users = total + load(implicit.changes, seat, width), n_users + ONE
    excess = (ONE - ONE / implicit.looked.crowding[batch]) / max(n_users, ONE) * total
    for seat in seats:
        start, stop, norm = _looked(stream, batch, seat, shard, implicit.looked)
        decay = implicit.decays[first_user(stream, batch) + np.uint64(seat)]
        change = norm * (load(implicit.changes, seat, width) - excess)
        for n in range(start, stop):
            j = implicit.looked.items[n]
            _prefetch_y(implicit, n, stop, width)
            store(implicit.y, j, decay * load(implicit.y, j, width) + change)


@inlined
def read_x(
    stream: Stream, batch: int, shard: int, step: Step, users: Side, items: Side, implicit: Implicit
) -> None:
    """Add one shard's part of Σ w_j x_j to each user's sum."""
    first, start = first_user(stream, batch), cell_start(stream, batch, shard, 0)
    for n in range(start, cell_start(stream, batch, shard + 1, 0)):
        prefetch(implicit.x, item_ahead(stream, n), step.width)
        seat, u, j = stream.seats[n], first + stream.seats[n], stream.items[n]
        w = users.terms[u].norm * residual(step, stream.values[n], users, u, items, j)
        row = shard * len(implicit.sums) + seat
        part = load(implicit.parts, row, step.width)
        store(implicit.parts, row, part + w * load(implicit.x, j, step.width))
        implicit.part_gains[shard, seat] += w * w
        implicit.weights[shard, n - start] = w


@inlined
def write_x(stream: Stream, batch: int, shard: int, width: Width, implicit: Implicit) -> None:
    """x_j ← aⁿ x_j + w_j c, rating after rating."""
    first, start = first_user(stream, batch), cell_start(stream, batch, shard, 0)
    for n in range(start, cell_start(stream, batch, shard + 1, 0)):
        prefetch(implicit.x, item_ahead(stream, n), width)
        seat, j = stream.seats[n], stream.items[n]
        change = implicit.weights[shard, n - start] * load(implicit.changes, seat, width)
        store(implicit.x, j, implicit.decays[first + seat] * load(implicit.x, j, width) + change)


@inlined
def open_sums(stream: Stream, batch: int, group: int, width: Width, implicit: Implicit) -> None:
    """Add up the shards' parts for one group's users. `changes` keeps a copy meanwhile."""
    for seat in seats_of(stream, batch, group, 1):
        total, gain = zeros(width), ZERO
        for shard in range(stream.n_shards):
            total = total + load(implicit.parts, shard * len(implicit.sums) + seat, width)
            gain += implicit.part_gains[shard, seat]
        store(implicit.sums, seat, total)
        store(implicit.changes, seat, total)
        implicit.gains[seat, 0] = gain


@inlined
def close_sums(stream: Stream, batch: int, group: int, width: Width, implicit: Implicit) -> None:
    """A sum has become aⁿ × what it was + gain × c, so c need not be stepped beside it."""
    for seat in seats_of(stream, batch, group, 1):
        decay = implicit.decays[first_user(stream, batch) + np.uint64(seat)]
        moved = load(implicit.sums, seat, width) - decay * load(implicit.changes, seat, width)
        store(implicit.changes, seat, ONE / max(implicit.gains[seat, 0], np.float32(1e-20)) * moved)


@kernel
def implicit_sums(
    stream: Stream, step: Step, users: Side, items: Side, implicit: Implicit, out: Floats
) -> None:
    """Add every user's sums over y, and over x if there is one, to `out`."""
    for batch in range((len(stream.groups) - 1) // stream.n_shards):
        for shard in range(stream.n_shards):
            read_y(stream, batch, shard, step.width, implicit)
            if len(implicit.x):
                read_x(stream, batch, shard, step, users, items, implicit)
        for group in range(stream.n_shards):
            open_sums(stream, batch, group, step.width, implicit)
        for seat in seats_of(stream, batch, 0, stream.n_shards):
            u = stream.groups[batch * stream.n_shards] + seat
            store(out, u, load(out, u, step.width) + load(implicit.sums, seat, step.width))
