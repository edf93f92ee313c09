"""Where a thread stands in the schedule: its shards, their cells, and the steps to come."""

import numpy as np

from svdstack.models.kernels.arguments import (
    AHEAD,
    Stream,
    Team,
)
from svdstack.models.kernels.compiling import inlined
from svdstack.models.kernels.processor import meet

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
