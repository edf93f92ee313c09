"""The SGD schedule: the fixed order in which ratings are visited, whatever the number of threads.

Items are divided into shards. Users are divided into batches, and a batch into as many groups as
there are shards. A *cell* is one group's ratings of one shard. In turn t of a batch, shard s takes
group `s ^ t`, so the cells of a turn share no user and no item, and can run at once. A thread keeps
its shards, and so its items stay in its cache.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from svdstack.arrays import Indices, Offsets
from svdstack.data.interactions import Dataset, Pairs
from svdstack.kernels import sorting
from svdstack.kernels.sgd_schedule import LOOKAHEAD, ItemSets, RatingStream

SetKind = Literal["all", "unrated"]
"""Whether N(u) includes the rated items, or only the history's others."""

_PER_LINE = 4  # users or items whose biases share a cache line, and so must share a thread
_MAX_PER_GROUP = 64


class Batching(NamedTuple):
    n_shards: int
    """A power of two, and the most threads that one fit can use."""
    ratings_per_batch: int


@dataclass(frozen=True)
class Schedule:
    stream: RatingStream
    user_slot: Offsets
    item_slot: Offsets
    """For each code, its row in the arrays that the kernels update."""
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


def build_schedule(data: Dataset, batching: Batching, implicit: SetKind | None) -> Schedule:
    n_shards, pairs = batching.n_shards, data.ratings.pairs
    user_counts, item_counts = data.derived(rating_counts)
    user_slot, groups = _assign_users(user_counts, batching)
    item_slot, item_shard = _assign_items(item_counts, n_shards)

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
        looked = ItemSets(*sets, sorting.set_overlap(*sets, batches, n_shards, item_slot.max() + 1))

    local_users, values = np.empty(len(rows), np.uint16), np.empty(len(rows), np.float32)
    items = np.zeros(len(rows) + LOOKAHEAD, np.uint32)
    sorting.shuffle_groups(starts, rows)
    cells = sorting.interleave(starts, rows, groups, n_shards, local_users)
    sorting.gather_ratings(rows, pairs.items, data.ratings.values, item_slot, (items, values))
    stream = RatingStream(n_shards, groups, cells, local_users, items, values)
    return Schedule(stream, user_slot, item_slot, looked, None if pairs.times is None else rows)


def _part_size(count: int, n_parts: int) -> int:
    """The slots of one of `n_parts` equal parts, rounded up to whole cache lines."""
    return -(-count // (n_parts * _PER_LINE)) * _PER_LINE


def _assign_items(counts: Offsets, n_parts: int) -> tuple[Offsets, Offsets]:
    """Assign items to shards back and forth, busiest first, for equal work: (slots, shards)."""
    rank = np.empty(len(counts), np.int64)
    rank[np.argsort(-counts, kind="stable")] = np.arange(len(counts))
    lap, place = np.divmod(rank, n_parts)
    part = np.where(lap % 2, n_parts - 1 - place, place)
    return part * _part_size(len(counts), n_parts) + lap, part


def _assign_users(counts: Offsets, batching: Batching) -> tuple[Offsets, Offsets]:
    """Batch users with similar numbers of ratings: (each user's slot, each group's first)."""
    n_groups = batching.n_shards
    order = np.argsort(-counts, kind="stable")
    sizes, assigned = [], 0
    while assigned < len(order):
        wanted = max(1, batching.ratings_per_batch // max(1, int(counts[order[assigned]])))
        sizes.append(min(_part_size(min(wanted, len(order) - assigned), n_groups), _MAX_PER_GROUP))
        assigned += sizes[-1] * n_groups
    groups = np.concatenate([[0], np.cumsum(np.repeat(sizes, n_groups))])
    batch = np.repeat(np.arange(len(sizes)), np.multiply(sizes, n_groups))[: len(order)]
    lap, place = np.divmod(np.arange(len(order)) - groups[batch * n_groups], n_groups)
    slots = np.empty(len(order), np.int64)
    slots[order] = groups[batch * n_groups + np.where(lap % 2, n_groups - 1 - place, place)] + lap
    return slots, groups
