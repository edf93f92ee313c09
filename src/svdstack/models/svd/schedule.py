"""The fixed order in which SGD visits the ratings, whatever the number of threads.

Items are dealt into shards, and users into batches of as many groups. A *cell* is one group's
ratings of one shard. In turn t of a batch, shard s takes group `s ^ t`, so the cells of a turn
share no user and no item. A thread keeps its shards, and so its items stay in its cache.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from svdstack.arrays import Indices, Offsets
from svdstack.data.interactions import Dataset, Pairs
from svdstack.kernels import sorting
from svdstack.kernels.sgd_schedule import LOOKAHEAD, ItemSets, Stream

_PER_LINE = 4  # users or items whose biases share a cache line, and so must share a thread
_MAX_PER_GROUP = 64


class Batching(NamedTuple):
    n_shards: int
    """A power of two, and the most threads that one fit can use."""
    ratings_per_batch: int


@dataclass(frozen=True)
class Schedule:
    stream: Stream
    user_slot: Offsets
    item_slot: Offsets
    looked: ItemSets | None
    """N(u), if it was asked for."""
    rows: Indices | None
    """Each stream position's row in the ratings. Kept only for data with times."""

    @property
    def n_batches(self) -> int:
        return (len(self.stream.groups) - 1) // self.stream.n_shards


def rating_counts(data: Dataset) -> tuple[Offsets, Offsets]:
    """How many ratings each user has, and each item."""
    pairs = data.ratings.pairs
    return (
        sorting.count_codes(pairs.users, data.n_users),
        sorting.count_codes(pairs.items, data.n_items),
    )


def build_schedule(data: Dataset, batching: Batching, implicit: str | None) -> Schedule:
    n_shards, pairs = batching.n_shards, data.ratings.pairs
    user_counts, item_counts = data.derived(rating_counts)
    user_slot, groups = _deal_users(user_counts, batching)
    item_slot, item_shard = _deal(item_counts, n_shards)

    def grouped(part: Pairs) -> tuple[Offsets, Indices]:
        n_groups = int(groups[-1]) * n_shards
        return sorting.group_rows(
            part.users, part.items, user_slot * n_shards, item_shard, n_groups
        )

    starts, rows = grouped(pairs)
    looked = None
    if implicit:
        history = (*grouped(data.history), data.history.items)
        rated = (starts, rows, pairs.items)
        sets = sorting.merge_sets(rated, history, item_slot, implicit == "all")
        batches = groups[::n_shards].copy()
        looked = ItemSets(*sets, sorting.crowding(*sets, batches, n_shards, item_slot.max() + 1))

    seats, values = np.empty(len(rows), np.uint16), np.empty(len(rows), np.float32)
    items = np.zeros(len(rows) + LOOKAHEAD, np.uint32)
    sorting.shuffle_groups(starts, rows)
    cells = sorting.interleave(starts, rows, groups, n_shards, seats)
    sorting.gather_ratings(rows, pairs.items, data.ratings.values, item_slot, (items, values))
    stream = Stream(n_shards, groups, cells, seats, items, values)
    return Schedule(stream, user_slot, item_slot, looked, None if pairs.times is None else rows)


def _hand_size(count: int, n_hands: int) -> int:
    return -(-count // (n_hands * _PER_LINE)) * _PER_LINE


def _deal(counts: Offsets, n_hands: int) -> tuple[Offsets, Offsets]:
    """Deal back and forth, busiest first, so that the hands get equal work: (slots, hands)."""
    rank = np.empty(len(counts), np.int64)
    rank[np.argsort(-counts, kind="stable")] = np.arange(len(counts))
    lap, place = np.divmod(rank, n_hands)
    hand = np.where(lap % 2, n_hands - 1 - place, place)
    return hand * _hand_size(len(counts), n_hands) + lap, hand


def _deal_users(counts: Offsets, batching: Batching) -> tuple[Offsets, Offsets]:
    """Batch users of like activity together: (each user's slot, each group's first slot)."""
    n_groups = batching.n_shards
    order = np.argsort(-counts, kind="stable")
    sizes, dealt = [], 0
    while dealt < len(order):
        wanted = max(1, batching.ratings_per_batch // max(1, int(counts[order[dealt]])))
        sizes.append(min(_hand_size(min(wanted, len(order) - dealt), n_groups), _MAX_PER_GROUP))
        dealt += sizes[-1] * n_groups
    groups = np.concatenate([[0], np.cumsum(np.repeat(sizes, n_groups))])
    batch = np.repeat(np.arange(len(sizes)), np.multiply(sizes, n_groups))[: len(order)]
    lap, place = np.divmod(np.arange(len(order)) - groups[batch * n_groups], n_groups)
    slots = np.empty(len(order), np.int64)
    slots[order] = groups[batch * n_groups + np.where(lap % 2, n_groups - 1 - place, place)] + lap
    return slots, groups
