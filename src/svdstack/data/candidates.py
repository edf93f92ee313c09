"""Candidates: the rows of (query, item) that are scored, and the top-N lists made from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Mask, Offsets
from svdstack.data.interactions import Pairs
from svdstack.data.queries import Histories, Queries
from svdstack.data.runs import run_numbers
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import stored
from svdstack.kernels import top_k as kernels

_SHORT_LIST = 200  # Up to here, inserting each candidate is quicker than sorting them all.
N_FOR_THE_UNIT = 10


@stored("Top")
@dataclass(frozen=True, eq=False)
class Top:
    """A list for each query, best first. One that runs out ends in the item -1 and the score 0."""

    items: Codes
    scores: Floats

    @staticmethod
    def empty(length: int) -> Top:
        return Top(np.empty((0, length), np.int32), np.empty((0, length), np.float32))

    @staticmethod
    def joined(parts: Sequence[Top]) -> Top:
        return Top(np.vstack([p.items for p in parts]), np.vstack([p.scores for p in parts]))

    def __len__(self) -> int:
        return len(self.items)

    def take(self, rows: slice) -> Top:
        return Top(self.items[rows], self.scores[rows])

    @property
    def units(self) -> Floats:
        """The mean of each list's ten best scores, or 1 if it has none."""
        best = self.scores[:, :N_FOR_THE_UNIT]
        means = best.sum(axis=1) / np.count_nonzero(best, axis=1).clip(min=1).astype(np.float32)
        return np.where(means > 0, means, np.float32(1))

    @property
    def normalised(self) -> Floats:
        """The scores divided by their list's unit, so that queries and retrievers compare."""
        return np.asarray(self.scores / self.units[:, None])


@dataclass(frozen=True, eq=False)
class ItemFilter:
    """Which items a query's list may hold."""

    allow_seen: bool = True
    allowed: Mask | None = None
    """A mask over item codes: the only items that any list may hold."""

    def barred(self, queries: Queries) -> SparseRows:
        """A row for each query, with the items that are left out of its list alone."""
        n_items = queries.histories.n_items
        return SparseRows.empty(len(queries), n_items) if self.allow_seen else queries.seen

    def mask(self, n_items: int) -> Mask:
        """`allowed`, for a model that has so many items."""
        mask = np.full(n_items, self.allowed is None)
        if self.allowed is not None:
            mask[: len(self.allowed)] = self.allowed[:n_items]
        return mask

    def filled(self, lists: Codes, queries: Queries, trained: Histories) -> Codes:
        """The lists, with any that are short filled up with the most popular items that pass."""
        lists, short = lists.copy(), np.flatnonzero(lists[:, -1] < 0)
        if len(short):
            barred = self.barred(queries.take(short))
            spare = trained.most_popular[self.mask(trained.n_items)[trained.most_popular]]
            rows = barred.starts, barred.columns
            kernels.fill_up(few := lists[short], rows, spare, trained.n_items)
            lists[short] = few
        return lists


@dataclass(frozen=True, eq=False)
class Candidates:
    """Rows that are grouped by query: those of query q are `pairs[starts[q]:starts[q + 1]]`."""

    starts: Offsets
    pairs: Pairs
    n_items: int
    shown: Pairs | None = None
    """If the rows are logged ones, all that were shown in their period, these included."""

    @staticmethod
    def union(users: Codes, tops: Sequence[Top], depth: int, n_items: int) -> Candidates:
        """The distinct items among the first `depth` of each query's lists, in order of code."""
        lists = np.hstack([top.items[:, :depth] for top in tops])
        lists.sort(axis=1)
        if (highest := lists.max(initial=-1)) >= n_items:
            raise IndexError(f"A list has the item code {highest}, and there are {n_items} items.")
        distinct = lists >= 0
        distinct[:, 1:] &= lists[:, 1:] != lists[:, :-1]
        sizes = distinct.sum(axis=1)
        pairs = Pairs(np.repeat(users, sizes), lists[distinct])
        return Candidates(np.append(0, sizes.cumsum()), pairs, n_items)

    @staticmethod
    def by_user(pairs: Pairs, n_items: int) -> Candidates:
        """The rows as they stand, with a query for each run of one user."""
        return Candidates(run_starts(pairs.users), pairs, n_items)

    @staticmethod
    def by_group(pairs: Pairs, n_items: int) -> Candidates:
        """The same with a query for each run of one user and one group."""
        return Candidates(run_starts(pairs.users, pairs.groups), pairs, n_items)

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def users(self) -> Codes:
        """The user of each query that has a row."""
        return self.pairs.users[self.starts[:-1][np.diff(self.starts) > 0]]

    @property
    def query_of_row(self) -> Codes:
        return run_numbers(self.starts)

    def of_queries(self, first: int, last: int) -> Candidates:
        """The rows of the queries from `first` up to, and not including, `last`."""
        starts = self.starts[first : last + 1]
        return Candidates(
            starts - starts[0], self.pairs.take(slice(starts[0], starts[-1])), self.n_items
        )

    def ranks_in(self, lists: Codes) -> Codes:
        """Where each row's item stands in its query's list, from 0, or -1 if it is not there."""
        lists = np.ascontiguousarray(lists)
        return kernels.places_in(lists, self.starts, self.pairs.items, self.n_items)

    def lookup(self, lists: Codes, values: Floats) -> Floats:
        """For each row, the value that goes with its item in its query's list, or else 0."""
        padded = np.hstack([values, np.zeros((len(values), 1), values.dtype)])  # for the rank -1
        return np.asarray(padded[self.query_of_row, self.ranks_in(lists)], np.float32)

    def scores_from(self, top: Top) -> Floats:
        """A retriever's normalised score of each row. It gives 0 to what its list lacks."""
        return self.lookup(top.items, top.normalised)

    def best(self, scores: Floats, n: int) -> Top:
        """Each query's `n` best rows. Of two equal ones, the earlier."""
        scores, items = np.asarray(scores, np.float32), self.pairs.items
        if len(scores) != len(items):
            raise IndexError(f"There are {len(scores)} scores for {len(items)} candidates.")
        if n <= _SHORT_LIST:
            return Top(*kernels.best_of(self.starts, items, scores, n))
        shape = len(self.starts) - 1, n
        top = Top(np.full(shape, -1, np.int32), np.zeros(shape, np.float32))
        for row, (start, end) in enumerate(pairwise(self.starts)):
            at = start + np.argsort(-scores[start:end], kind="stable")[:n]
            top.items[row, : len(at)], top.scores[row, : len(at)] = items[at], scores[at]
        return top


def queries_for(
    pairs: Pairs, histories: Histories, time: float | None = None
) -> tuple[Queries, Candidates]:
    """A query at `time` for each run of one user's rows. A logged row asks at its own time."""
    if pairs.groups is None or pairs.times is None or histories.rows.pairs.times is None:
        given = Candidates.by_user(pairs, histories.n_items)
        return histories.queries(given.users, time), given
    # Rows that follow their user's whole history share one query.
    times = np.minimum(pairs.times, histories.last_times(pairs.users))
    given = Candidates(run_starts(pairs.users, times), pairs, histories.n_items)
    return Queries(given.users, histories, given.users, times[given.starts[:-1]]), given


def run_starts(first: NDArray[np.number], *others: NDArray[np.number] | None) -> Offsets:
    """Where each run of rows that agree in all these columns starts, and where the last ends."""
    is_first = np.arange(len(first)) == 0
    for column in (first, *others):
        if column is not None:
            is_first[1:] |= column[1:] != column[:-1]
    return np.append(np.flatnonzero(is_first), len(first))
