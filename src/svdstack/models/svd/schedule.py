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
_SHORT_RUN, _LARGE_SHARD = 24, 500_000  # in ratings


class Batching(NamedTuple):
    most_shards: int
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
    user_counts, item_counts = data.derived(rating_counts)
    n_shards, pairs = _n_shards(user_counts, batching.most_shards), data.ratings.pairs
    user_slot, groups = _assign_users(user_counts, n_shards, batching.ratings_per_batch)
    item_slot, item_shard = _assign_items(item_counts, n_shards)
    n_users = int(groups[-1])

    def grouped(part: Pairs) -> sorting.Grouped:
        offsets = user_slot, item_shard * n_users
        return *sorting.group_rows(part.users, part.items, *offsets, n_shards * n_users), part.items

    rated, looked = grouped(pairs), None
    if implicit:
        sets = sorting.merge_sets(rated, grouped(data.history), item_slot, implicit == "all")
        looked = _item_sets(*sets, groups[::n_shards].copy(), item_slot.max() + 1)

    starts, rows, _ = rated
    items, values = np.zeros(len(rows) + LOOKAHEAD, np.uint32), np.empty(len(rows), np.float32)
    sorting.shuffle_ratings(
        starts, rows, pairs.items, data.ratings.values, item_slot, (items, values)
    )
    stream = RatingStream(n_shards, n_users, groups, starts, items, values)
    return Schedule(stream, user_slot, item_slot, looked, None if pairs.times is None else rows)


def _n_shards(user_counts: Offsets, most: int) -> int:
    """Fewer shards give longer runs, which are faster. Large data keeps many, for many threads."""
    n_ratings, n_shards = user_counts.sum(), most
    wanted = min(_SHORT_RUN * np.count_nonzero(user_counts), _LARGE_SHARD)
    while n_shards > 2 and n_ratings / n_shards < wanted:
        n_shards //= 2
    return n_shards


def _item_sets(starts: Offsets, items: Indices, batches: Offsets, n_items: int) -> ItemSets:
    """Add their norms and overlaps to the sets of each (shard, user).

    A batch's overlap is ‖Σ_u |N(u)|^-½ 1_N(u)‖² over its number of users with a set.
    """
    n_users = batches[-1]
    sizes = np.diff(starts).reshape(-1, n_users).sum(axis=0)
    norms = ((sizes > 0) / np.sqrt(sizes.clip(min=1))).astype(np.float32)
    totals, squares = np.zeros(n_items, np.float32), np.zeros(len(batches) - 1, np.float32)
    for shard_start in range(0, len(starts) - 1, n_users):
        sorting.overlap_squares(starts[shard_start:], items, norms, batches, totals, squares)
    overlap = squares / np.add.reduceat(sizes > 0, batches[:-1]).clip(min=1)
    padded = np.pad(items, (0, LOOKAHEAD))
    return ItemSets(starts, padded, norms, overlap.clip(min=1).astype(np.float32))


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


def _assign_users(
    counts: Offsets, n_groups: int, ratings_per_batch: int
) -> tuple[Offsets, Offsets]:
    """Batch users with similar numbers of ratings: (each user's slot, each group's first)."""
    order = np.argsort(-counts, kind="stable")
    sizes, assigned = [], 0
    while assigned < len(order):
        wanted = max(1, ratings_per_batch // max(1, int(counts[order[assigned]])))
        sizes.append(min(_part_size(min(wanted, len(order) - assigned), n_groups), _MAX_PER_GROUP))
        assigned += sizes[-1] * n_groups
    groups = np.concatenate([[0], np.cumsum(np.repeat(sizes, n_groups))])
    batch = np.repeat(np.arange(len(sizes)), np.multiply(sizes, n_groups))[: len(order)]
    lap, place = np.divmod(np.arange(len(order)) - groups[batch * n_groups], n_groups)
    slots = np.empty(len(order), np.int64)
    slots[order] = groups[batch * n_groups + np.where(lap % 2, n_groups - 1 - place, place)] + lap
    return slots, groups
