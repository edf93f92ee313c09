"""Queries: who asks for items, what they have done so far, and when they ask."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array

from svdstack.arrays import Bounds, Codes, Floats, Indices, Offsets, Seconds
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import TARGET_EVENT, Ratings
from svdstack.data.runs import rows_of_runs, run_numbers
from svdstack.data.sparse_rows import SparseRows, group_by
from svdstack.kernels.sorting import merge_repeats

QUERIES_AT_ONCE = 2048
"""How many queries have their histories, vectors or neighbours in memory together."""


@dataclass(frozen=True, eq=False)
class Histories:
    """Interactions, to be looked up by user. Nothing is sorted until a history is read."""

    rows: Ratings
    n_items: int
    ratings: Floats | None = None
    """The rows' own ratings, if their values are counts that were made from those."""
    events: Codes | None = None
    """The rows' kinds of event, if there are several. Only the target kind makes an item seen."""

    def queries(self, users: Codes, time: float | None = None) -> Queries:
        """A query for each of these users, with their own history. A new user's is empty."""
        return Queries(users, self, users, None if time is None else np.full(len(users), time))

    @cached_property
    def popularity(self) -> Offsets:
        """Each item's number of interactions."""
        return np.bincount(self.rows.pairs.items, minlength=self.n_items)

    @cached_property
    def most_popular(self) -> Codes:
        return np.argsort(-self.popularity, kind="stable").astype(np.int32)

    def last_times(self, users: Codes) -> Seconds:
        """The time of each of these users' last interaction, or -inf if they have none."""
        return self._last_times[known_or_last(users, len(self._last_times))]

    @cached_property
    def _last_times(self) -> Seconds:
        pairs = self.rows.pairs
        assert pairs.times is not None
        times = np.full(pairs.users.max(initial=0) + 2, -np.inf)
        np.fmax.at(times, pairs.users, pairs.times)
        return times

    def positions(self, users: Codes) -> tuple[Codes, Indices]:
        """For each of these users' interactions: its user's place in `users`, and its row."""
        starts, order = self._by_user
        sizes, entries = rows_of_runs(starts, users)
        return np.repeat(np.arange(len(users), dtype=np.int32), sizes), order[entries]

    @cached_property
    def _by_user(self) -> tuple[Offsets, Indices]:
        users = self.rows.pairs.users
        return group_by(users, int(users.max(initial=0)) + 1)


class ItemCounts(NamedTuple):
    """The distinct items of each history, the latest first."""

    rows: SparseRows
    """log2(1 + count), with a row for each history."""
    distances: Floats
    """For each entry, 1 + how many of the history's interactions came after the last with it."""


class Sequences(NamedTuple):
    """Each history's interactions, repeats included, from the latest back.

    Those of one time make one step, as the items of a basket do. Within it they are in order of
    code, so that nothing depends on the order of a file. With no times, a history is one step.
    """

    starts: Offsets
    items: Codes
    steps_back: Codes
    """0 for the history's last step, 1 for the one before, and so on."""
    times: Seconds
    """All 0 if there are none."""

    @property
    def owners(self) -> Codes:
        """The number of each interaction's history."""
        return run_numbers(self.starts)

    def weighted(self, weights: Floats, n_items: int) -> SparseRows:
        """A row for each history, with each item's sum of `weights`. Items beyond are left out."""
        kept = (self.items < n_items) & (weights != 0)
        # In 64 bits, since the order in which SciPy adds up repeats depends on the other rows.
        entries = weights[kept].astype(np.float64), (self.owners[kept], self.items[kept])
        return SparseRows.of(coo_array(entries, (len(self.starts) - 1, n_items)))


@dataclass(frozen=True, eq=False)
class Queries:
    """Requests for items. Every retriever answers these, for trained and new users alike."""

    users: Codes
    """Who asks. Only a model that knows more of a user than their history reads this."""
    histories: Histories
    history_codes: Codes
    """For each query, the user code under which `histories` has its interactions."""
    times: Seconds | None = None
    """When each is asked. Later interactions are no part of its history. None is after them all."""
    _counts: dict[Hashable, ItemCounts] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.users)

    def take(self, rows: slice | Offsets) -> Queries:
        times = None if self.times is None else self.times[rows]
        return Queries(self.users[rows], self.histories, self.history_codes[rows], times)

    def blocks(self, most: int) -> list[slice]:
        """Slices of at most so many queries. Even a few make two, for two threads to share."""
        step = max(1, min(most, -(-len(self) // 2)))
        return [slice(start, start + step) for start in range(0, max(1, len(self)), step)]

    def counts(
        self, clipped_to: Bounds | None = None, by_event: tuple[float, ...] = ()
    ) -> ItemCounts:
        """Each history's item counts, with every interaction first clipped to `clipped_to`.

        `by_event` has what each kind of event counts for, by its number. The last is for all later.
        """
        if (clipped_to, by_event) not in self._counts:
            self._counts[clipped_to, by_event] = self._count(clipped_to, by_event)
        return self._counts[clipped_to, by_event]

    @cached_property
    def seen(self) -> SparseRows:
        """A row for each query, with the items that its history has made seen."""
        if (events := self.histories.events) is None:
            return self.counts().rows
        owners, at = self.interactions
        kept, items = events[at] == TARGET_EVENT, self.histories.rows.pairs.items[at]
        entries = np.ones(kept.sum(), np.float32), (owners[kept], items[kept])
        return SparseRows.of(coo_array(entries, (len(self), self.histories.n_items)))

    @cached_property
    def interactions(self) -> tuple[Codes, Indices]:
        """For each interaction of each history: its query's number, and its row in `histories`."""
        owners, at = self.histories.positions(self.history_codes)
        times = self.histories.rows.pairs.times
        if times is None or self.times is None:
            return owners, at
        in_time = ~(times[at] > self.times[owners])
        return owners[in_time], at[in_time]

    @cached_property
    def sequences(self) -> Sequences:
        (owners, at), pairs = self.interactions, self.histories.rows.pairs
        times = np.zeros(len(at)) if pairs.times is None else pairs.times[at]
        order = np.lexsort((pairs.items[at], -times, owners))  # `owners` is sorted already.
        starts = np.searchsorted(owners, np.arange(len(self) + 1))
        steps = np.cumsum(np.diff(times[order], prepend=0) != 0, dtype=np.int32)
        return Sequences(
            starts, pairs.items[at][order], steps - steps[starts[owners]], times[order]
        )

    def _count(self, clipped_to: Bounds | None, by_event: tuple[float, ...]) -> ItemCounts:
        owners, at = self.interactions
        rows, n_items, times = self.histories.rows, self.histories.n_items, np.empty(0)
        if rows.pairs.times is not None:
            times = np.asarray(rows.pairs.times[at], np.float64)
            order = np.argsort(-times, kind="stable")
            owners, at, times = owners[order], at[order], times[order]
        values = rows.values[at] if clipped_to is None else rows.values[at].clip(*clipped_to)
        if by_event and self.histories.events is not None:
            values = np.array(by_event, np.float32).take(self.histories.events[at], mode="clip")
        (starts, items, counts), distances = merge_repeats(
            *group_by(owners, len(self)), rows.pairs.items[at], values, times, n_items
        )
        damped = np.log1p(counts.clip(0, 1e30)) / np.log1p(np.float32(1))
        return ItemCounts(SparseRows(starts, items, damped, n_items), distances)


def with_items_below(rows: SparseRows, n_items: int) -> SparseRows:
    """The rows for a model of so many items, which may be fewer or more than they were made for."""
    kept = rows.where(rows.columns < n_items) if rows.n_columns > n_items else rows
    return replace(kept, n_columns=n_items)
