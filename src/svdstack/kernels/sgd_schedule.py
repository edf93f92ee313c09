"""The SGD schedule as the kernels see it: their arrays, and a batch's implicit sums.

`models/svd/schedule.py` explains batches, shards, groups and cells. A step of SVD++ changes every
y_j of the user. To keep an epoch linear in the ratings, each user's sum over y (and ASVD's over x)
is read once before their batch, and what their steps owe to x and y is written once after it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats, Indices, Offsets
from svdstack.kernels.compiling import inlined
from svdstack.kernels.vectors import Width, load, prefetch, store, zeros

ONE, ZERO = np.float32(1), np.float32(0)
LOOKAHEAD = 16
"""Kernels prefetch this many ratings ahead, so the arrays that they index are padded by it."""
AHEAD = np.uint64(LOOKAHEAD)
SCALARS = np.dtype(
    [(name, np.float32) for name in ("bias", "bias_decay", "decay", "norm")], align=True
)
"""A row's scalars. The decay is one step's 1 − ηλ, and the norm is count^-½."""
SUM_SCALARS = np.dtype({"names": ["gain", "decay"], "formats": [np.float32] * 2, "itemsize": 16})
"""The scalars of an implicit sum, which is `decay` × the sum at the batch's start + `gain` × c.

The gain is the total of its terms' squared weights. The size gives each group whole cache lines.
"""


class RatingStream(NamedTuple):
    """The ratings by shard, and then by user. Users and items are numbered by their slots."""

    n_shards: int
    n_users: int
    groups: Offsets
    """The first user of each (batch, group)."""
    starts: Offsets
    """The first rating of each (shard, user)."""
    items: Indices
    values: Floats


class ItemSets(NamedTuple):
    """N(u), a set of items for each user, by shard and then by user."""

    starts: Offsets
    items: Indices
    norms: Floats
    """|N(u)|^-½, or 0 for an empty set."""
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
    user_rate: np.float32
    item_rate: np.float32
    bias_rate: np.float32
    implicit_rate: np.float32
    implicit_decay: np.float32


class ImplicitFactors(NamedTuple):
    """The implicit factors y, and ASVD's x. In other models, x and `weights` are empty."""

    sets: ItemSets
    y: Floats
    x: Floats
    weights: Floats
    """w_j = |R(u)|^-½ (r_uj − b_uj) for each of the stream's ratings, as of its batch's start."""
    leave_out: bool


class BatchSums(NamedTuple):
    """Scratch space for the implicit sums of one batch's users, counted from its first."""

    parts: Floats
    """Each shard's part of each sum, in row `shard * len(sums) + user`."""
    part_gains: Floats
    sums: Floats
    """The sums at the batch's start."""
    changes: Floats
    """c, the total change that the user's steps owe to x and y."""
    vectors: Floats
    """z_u, which is p_u plus the present sum."""
    scalars: NDArray[Any]
    """An array of `SUM_SCALARS`."""


class TimeParameters(NamedTuple):
    """Linear terms that each belong to one user or one item: rating n adds weights · values."""

    columns: Indices
    """Each rating's rows of `table`. It is padded by `LOOKAHEAD`."""
    weights: Floats
    """The weights of the first few columns. The others have the weight 1."""
    table: Floats
    """Each effect's value and its decay, side by side so that they share a cache line."""
    rate: np.float32


@inlined
def span(starts: Offsets, at: int) -> range:
    """From one start to the next. Unsigned, which spares Numba's test for a negative index."""
    return range(np.uint64(starts[at]), np.uint64(starts[at + 1]))


@inlined
def residual(step: StepConstants, rating: np.float32, biases: np.float32) -> np.float32:
    """The standardised rating less its biases."""
    return (rating - step.mean) * step.inverse_scale - biases


@inlined
def read_sums(
    stream: RatingStream,
    batch: int,
    shard: int,
    step: StepConstants,
    users: SideParameters,
    items: SideParameters,
    implicit: ImplicitFactors,
    scratch: BatchSums,
) -> None:
    """One shard's part of |N(u)|^-½ Σ y_j + Σ w_j x_j, for each user of the batch."""
    width, sets, first = step.width, implicit.sets, stream.groups[batch * stream.n_shards]
    for u in range(first, stream.groups[(batch + 1) * stream.n_shards]):
        at, total = shard * stream.n_users + u, zeros(width)
        for n in span(sets.starts, at):
            prefetch(implicit.y, sets.items[n + AHEAD], width)
            total = total + load(implicit.y, sets.items[n], width)
        total, gain = sets.norms[u] * total, ZERO
        if len(implicit.x):
            bias, norm = users.scalars[u].bias, users.scalars[u].norm
            for n in span(stream.starts, at):
                prefetch(implicit.x, stream.items[n + AHEAD], width)
                j = stream.items[n]
                w = norm * residual(step, stream.values[n], bias + items.scalars[j].bias)
                total, gain = total + w * load(implicit.x, j, width), gain + w * w
                implicit.weights[n] = w
        store(scratch.parts, shard * len(scratch.sums) + u - first, total)
        scratch.part_gains[shard, u - first] = gain


@inlined
def add_parts(
    scratch: BatchSums, first: int, users: tuple[int, int], norms: Floats, width: Width
) -> None:
    """Add up the shards' parts for a range of the users of a batch that starts at `first`."""
    for u in range(users[0], users[1]):
        local = u - first
        total, gain = zeros(width), ONE if norms[u] else ZERO
        for shard in range(len(scratch.part_gains)):
            total = total + load(scratch.parts, shard * len(scratch.sums) + local, width)
            gain += scratch.part_gains[shard, local]
        store(scratch.sums, local, total)
        store(scratch.changes, local, zeros(width))
        scratch.scalars[local].gain, scratch.scalars[local].decay = gain, ONE


@inlined
def write_changes(
    stream: RatingStream,
    batch: int,
    shards: range,
    width: Width,
    implicit: ImplicitFactors,
    scratch: BatchSums,
) -> None:
    """y_j ← decay × y_j + |N(u)|^-½ c and x_j ← decay × x_j + w_j c, for each user of the batch.

    The users did not see each other's changes, so what their c have in common would reach y
    `overlap` times over, and diverge on dense data. That excess is subtracted.
    """
    first, last = (
        stream.groups[batch * stream.n_shards],
        stream.groups[(batch + 1) * stream.n_shards],
    )
    sets, changes, total, n_users = implicit.sets, scratch.changes, zeros(width), ZERO
    for u in range(first, last):
        if sets.norms[u]:
            total, n_users = total + load(changes, u - first, width), n_users + ONE
    excess = (ONE - ONE / sets.overlap[batch]) / (n_users if n_users else ONE) * total
    for shard in shards:
        for u in range(first, last):
            at, decay = shard * stream.n_users + u, scratch.scalars[u - first].decay
            change = sets.norms[u] * (load(changes, u - first, width) - excess)
            for n in span(sets.starts, at):
                prefetch(implicit.y, sets.items[n + AHEAD], width)
                j = sets.items[n]
                store(implicit.y, j, decay * load(implicit.y, j, width) + change)
            if len(implicit.x):
                change = load(changes, u - first, width)
                for n in span(stream.starts, at):
                    prefetch(implicit.x, stream.items[n + AHEAD], width)
                    j, w = stream.items[n], implicit.weights[n]
                    store(implicit.x, j, decay * load(implicit.x, j, width) + w * change)
