"""An ensemble's first stage: where candidates come from, and how retrievers score them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from svdstack.arrays import UNBOUNDED, Bounds, Floats
from svdstack.data.candidates import N_FOR_THE_UNIT, Candidates, ItemFilter, Top
from svdstack.data.columns import Column
from svdstack.data.interactions import Pairs
from svdstack.data.queries import Queries
from svdstack.data.stored import Sizes, require, stored
from svdstack.ensemble.members import Retriever, average

ROWS_AT_ONCE = 2**18
_LISTED_AT_ONCE = 2**17  # items in one retriever's lists, for a block of queries
_MOST_KEPT = 30_000_000  # items in one retriever's lists for all of a test's users

Retrievers = Mapping[str, Retriever | Top]
"""Each retriever by name: its model, or its precomputed lists for these queries."""


@stored("Depth")
@dataclass(frozen=True)
class Depth:
    """How long a list each retriever is asked for."""

    proposed: int
    """How many of a retriever's best items become candidates."""
    kept: int
    """How many of a retriever's best items keep their score. All others score 0."""

    @staticmethod
    def of(length: int, n_queries: int) -> Depth:
        """The depth for final lists of this length. Very many queries get less, to bound cost."""
        room = _MOST_KEPT // max(1, n_queries)
        proposed = int(np.clip(room // 2, length + length // 2, max(40, 2 * length)))
        return Depth(proposed, int(np.clip(room, proposed, 3 * proposed)))

    def check(self, sizes: Sizes) -> None:
        require(1 <= self.proposed <= self.kept <= 10_000, "the lists' depth is out of range")


@dataclass(frozen=True, eq=False)
class Retrieved:
    candidates: Candidates
    scores: dict[str, Floats] = field(default_factory=dict)
    """Each retriever's score of each candidate."""
    tops: dict[str, Top] = field(default_factory=dict)
    """The retrievers' lists, if the scores were taken from those."""

    @staticmethod
    def from_lists(candidates: Candidates, tops: Mapping[str, Top]) -> Retrieved:
        scores = {name: candidates.scores_from(top) for name, top in tops.items()}
        return Retrieved(candidates, scores, dict(tops))


def rank_features(candidates: Candidates, tops: Mapping[str, Top]) -> dict[str, Column]:
    """For the re-ranker: each candidate's rank and raw score in each retriever's list."""
    columns = {}
    for name, top in tops.items():
        ranks = candidates.ranks_in(top.items)
        known = np.where(ranks < 0, np.nan, ranks).astype(np.float16)
        columns[f"{name}: place"] = Column("number", known)
        columns[f"{name}: raw score"] = Column("number", candidates.lookup(top.items, top.scores))
    return columns


class Retrieval(ABC):
    scale: ClassVar[Bounds | None]
    """The range of the ensemble's estimates, or None if it is the members' own."""

    @abstractmethod
    def retrieve(
        self, retrievers: Retrievers, queries: Queries, n: int, item_filter: ItemFilter
    ) -> Retrieved:
        """The candidates for lists of `n` items."""

    @abstractmethod
    def score(
        self, retrievers: Retrievers, queries: Queries, given: Candidates, item_filter: ItemFilter
    ) -> Retrieved:
        """The retrievers' scores of given rows, in place of retrieved candidates."""

    def score_alone(
        self, retrievers: Retrievers, queries: Queries, given: Candidates, item_filter: ItemFilter
    ) -> Retrieved:
        """`score` for a single member with no stacker, whose scores need no common scale."""
        return self.score(retrievers, queries, given, item_filter)

    @abstractmethod
    def queries_at_once(self, n: int, n_items: int) -> int: ...


@stored("AllItems")
@dataclass(frozen=True)
class AllItems(Retrieval):
    """For an ensemble without retrievers: every item that passes the filter is a candidate."""

    scale: ClassVar[None] = None

    def retrieve(
        self, retrievers: Retrievers, queries: Queries, n: int, item_filter: ItemFilter
    ) -> Retrieved:
        barred, n_items = item_filter.barred(queries), queries.histories.n_items
        allowed = np.flatnonzero(item_filter.mask(n_items)).astype(np.int32)
        places = np.full(n_items, len(allowed))  # Items that are not allowed share a spare column.
        places[allowed] = np.arange(len(allowed))
        passes = np.ones((len(queries), len(allowed) + 1), bool)
        passes[np.repeat(np.arange(len(queries)), barred.sizes), places[barred.columns]] = False
        passes = passes[:, :-1]
        owners, columns = passes.nonzero()
        times = None if queries.times is None else queries.times[owners]
        pairs = Pairs(queries.users[owners], allowed[columns], times)
        return Retrieved(Candidates(np.append(0, passes.sum(axis=1).cumsum()), pairs, n_items))

    def score(
        self, retrievers: Retrievers, queries: Queries, given: Candidates, item_filter: ItemFilter
    ) -> Retrieved:
        return Retrieved(given)

    def queries_at_once(self, n: int, n_items: int) -> int:
        return max(1, ROWS_AT_ONCE // n_items)


@dataclass(frozen=True)
class _ByRetrievers(Retrieval):
    """The candidates are the union of the retrievers' lists."""

    depth: Depth

    def retrieve(
        self, retrievers: Retrievers, queries: Queries, n: int, item_filter: ItemFilter
    ) -> Retrieved:
        tops = self._tops(retrievers, queries, n, item_filter)
        depth, n_items = max(n, self.depth.proposed), queries.histories.n_items
        candidates = Candidates.union(queries.users, [*tops.values()], depth, n_items)
        return Retrieved.from_lists(candidates, tops)

    def queries_at_once(self, n: int, n_items: int) -> int:
        return max(1, _LISTED_AT_ONCE // max(n, self.depth.kept))

    def _tops(
        self, retrievers: Retrievers, queries: Queries, n: int, item_filter: ItemFilter
    ) -> dict[str, Top]:
        n = max(n, self.depth.kept)
        return {
            name: one if isinstance(one, Top) else one.top(queries, n, item_filter)
            for name, one in retrievers.items()
        }


@stored("TopLists")
@dataclass(frozen=True)
class TopLists(_ByRetrievers):
    """For top-N lists: a retriever's score of a candidate is read from its own list."""

    scale: ClassVar[Bounds] = UNBOUNDED

    def score(
        self, retrievers: Retrievers, queries: Queries, given: Candidates, item_filter: ItemFilter
    ) -> Retrieved:
        return Retrieved.from_lists(given, self._tops(retrievers, queries, 0, item_filter))

    def score_alone(
        self, retrievers: Retrievers, queries: Queries, given: Candidates, item_filter: ItemFilter
    ) -> Retrieved:
        ((name, retriever),) = retrievers.items()
        assert isinstance(retriever, Retriever)
        return Retrieved(given, {name: retriever.score(queries, given)})


@stored("PairScores")
@dataclass(frozen=True)
class PairScores(_ByRetrievers):
    """For given pairs: each retriever scores every row exactly, on a scale from 0 to 1."""

    scale: ClassVar[Bounds] = (0.0, 1.0)

    def retrieve(
        self, retrievers: Retrievers, queries: Queries, n: int, item_filter: ItemFilter
    ) -> Retrieved:
        candidates = super().retrieve(retrievers, queries, n, item_filter).candidates
        return self.score(retrievers, queries, candidates, ItemFilter(item_filter.allow_seen))

    def score(
        self, retrievers: Retrievers, queries: Queries, given: Candidates, item_filter: ItemFilter
    ) -> Retrieved:
        scores = {
            name: average([_squashed(fit, queries, given, item_filter) for fit in one.by_seed])
            for name, one in retrievers.items()
            if isinstance(one, Retriever)
        }
        return Retrieved(given, scores)


@stored("GroupScores")
@dataclass(frozen=True)
class GroupScores(PairScores):
    """For candidates that are put in order. No estimate is clipped, so that none tie."""

    length: int
    """The metric's K, to which a sample may cut the lists."""

    scale: ClassVar[Bounds] = UNBOUNDED


def _squashed(
    retriever: Retriever, queries: Queries, given: Candidates, item_filter: ItemFilter
) -> Floats:
    """The scores in units of each query's best items, mapped into 0 to 1."""
    units = retriever.top(queries, N_FOR_THE_UNIT, item_filter).units
    scores = retriever.score(queries, given) / units[given.query_of_row]
    return np.asarray(0.5 + 0.5 * scores / (1 + np.abs(scores)), np.float32)
