"""The arrays that the SGD kernels take, and where a thread stands in their schedule."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats, Indices, Offsets
from svdstack.kernels.compiling import inlined
from svdstack.kernels.threads import Team, meet
from svdstack.kernels.vectors import Width

ONE, ZERO = np.float32(1), np.float32(0)
LOOKAHEAD = 8
"""Kernels prefetch this many ratings ahead, so what they look into is that much longer."""
AHEAD = np.uint64(LOOKAHEAD)
TERMS = np.dtype([(name, np.float32) for name in ("bias", "bias_keep", "keep", "norm")], align=True)
"""A row's scalars. A step multiplies by a keep, 1 − ηλ. The norm is count^-½."""


class Stream(NamedTuple):
    """The ratings, cell after cell. Users and items are numbered by their slots."""

    n_shards: int
    groups: Offsets
    """The first user of each (batch, group)."""
    cells: Offsets
    """The first rating of each (batch, shard, group)."""
    seats: NDArray[np.uint16]
    """Each rating's user, counted from the first user of its batch."""
    items: Indices
    values: Floats


class ItemSets(NamedTuple):
    """A set of items for each user, cut by shard."""

    starts: Offsets
    items: Indices
    crowding: Floats
    """For each batch, how many times over its users would make a change that they all want."""


class Side(NamedTuple):
    """The users' parameters, or the items'."""

    vectors: Floats
    terms: Any
    """An array of `TERMS`. Kernels read a record's fields as attributes, which no type says."""


class Step(NamedTuple):
    """What all the steps of an epoch share."""

    width: Width
    mean: np.float32
    inverse_scale: np.float32
    rate: np.float32
    bias_rate: np.float32
    implicit_rate: np.float32
    implicit_keep: np.float32


class ImplicitSets(NamedTuple):
    """The factors behind the implicit sums, and room for one batch of those sums."""

    looked: ItemSets
    y: Floats
    x: Floats
    decays: Floats
    """aⁿ for each user."""
    parts: Floats
    """Each shard's part of each user's sum, in row `shard * seats + seat`."""
    part_gains: Floats
    weights: Floats
    """ASVD: w_j = |R(u)|^-½ (r_uj − b_uj) for each shard's ratings."""
    sums: Floats
    """Each user's sum, kept current as if every step wrote to x and y."""
    gains: Floats
    """The sum of its squared weights, which is how far a step moves it."""
    changes: Floats
    """The running c, once the batch's steps are over."""


class TimeTerms(NamedTuple):
    """Linear terms that each belong to one user or one item: rating n adds weights · values."""

    columns: Indices
    """Longer than the data by `LOOKAHEAD`."""
    weights: Floats
    table: Floats
    """Each effect's value and its keep, side by side so that they share a cache line."""
    rate: np.float32


_NEXT = np.uint64(1)


@inlined
def own_shards(team: Team, stream: Stream) -> range:
    share = stream.n_shards // team.size
    return range(team.thread * share, (team.thread + 1) * share)


@inlined
def cell_start(stream: Stream, batch: int, shard: int, group: int) -> np.uint64:
    """Unsigned, which spares every indexing its test for a negative index."""
    return np.uint64(stream.cells[(batch * stream.n_shards + shard) * stream.n_shards + group])


@inlined
def cell(stream: Stream, batch: int, shard: int, group: int) -> tuple[np.uint64, np.uint64]:
    return cell_start(stream, batch, shard, group), cell_start(stream, batch, shard, group + 1)


@inlined
def item_ahead(stream: Stream, n: int) -> int:
    """The item that will be needed soon."""
    item: int = stream.items[n + AHEAD]
    return item


@inlined
def next_step(stream: Stream, n: int, stop: np.uint64) -> tuple[int, bool]:
    """The step after n (n itself at the cell's end), and whether the two share no row."""
    after: int = min(n + _NEXT, stop - _NEXT)  # type: ignore[assignment]
    return after, stream.seats[after] != stream.seats[n] and stream.items[after] != stream.items[n]


@inlined
def first_user(stream: Stream, batch: int) -> np.uint64:
    return np.uint64(stream.groups[batch * stream.n_shards])


@inlined
def seats_of(stream: Stream, batch: int, first_group: int, n_groups: int) -> range:
    at = batch * stream.n_shards
    start, stop = stream.groups[at + first_group], stream.groups[at + first_group + n_groups]
    return range(start - stream.groups[at], stop - stream.groups[at])


@inlined
def end_turn(team: Team, stream: Stream, turn: int) -> None:
    """Threads meet only when the next turn hands groups from one thread to another."""
    if (turn + 1) % (stream.n_shards // team.size) == 0:
        meet(team.arrivals, team.size)
