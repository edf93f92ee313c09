"""Popularity: the items that most users chose, or chose lately."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svdstack.arrays import Codes, Floats, Mask, Offsets
from svdstack.data.interactions import Dataset, Ratings
from svdstack.data.queries import Queries
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import Sizes, shaped, single_precision, stored
from svdstack.kernels.threads import Threads
from svdstack.kernels.top_k import ScoreKeys, first_not_excluded
from svdstack.models.parameters import Range, Uniform, with_settings
from svdstack.models.retrievers.base import OneStepEstimator, Weight, every_user
from svdstack.models.retrievers.scoring import KernelRetriever

_LOWEST = -60.0  # of an exponent, so that an old item's score stays above 0 in 32 bits


@with_settings
class Popularity(OneStepEstimator):
    """The most popular items, for everybody alike.

    The score of an item is Σ log2(1 + count) over its users, times the mean of exp(−trend × age)
    over its interactions.

    Source: the TopPop baseline of Cremonesi, Koren and Turrin (2010), Performance of Recommender
    Algorithms on Top-N Recommendation Tasks.

    Settings:
        trend: How fast old interactions fade. Age is 0 at the data's last time, and 1 at its first.
    """

    trend: Weight = 0.0

    needs_history: ClassVar[bool] = False
    purpose = "What most people chose, or chose lately."

    def build(self, data: Dataset, threads: Threads) -> FittedPopularity:
        rows = self.history_weights(data).of(every_user(data))
        scores = np.bincount(rows.columns, rows.values, data.n_items)
        return FittedPopularity((scores * self._freshness(data.ratings, data.n_items)).astype("f"))

    def for_later_rows(self, data: Dataset) -> dict[str, float]:
        return {"trend": 10.0}

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {} if data.ratings.pairs.times is None else {"trend": Uniform(0, 60)}

    def _freshness(self, ratings: Ratings, n_items: int) -> Floats:
        items, times = ratings.pairs.items, ratings.pairs.times
        if times is None or not self.trend or not np.ptp(times):
            return np.ones(n_items, np.float32)
        weights = np.exp(((times - times.max()) * (self.trend / np.ptp(times))).clip(_LOWEST))
        counts = np.bincount(items, minlength=n_items).clip(1)
        return np.asarray(np.bincount(items, weights, n_items) / counts, np.float32)


@stored("Popular")
@dataclass(frozen=True, eq=False)
class FittedPopularity(KernelRetriever):
    scores: Floats

    @property
    def n_items(self) -> int:
        return len(self.scores)

    def similar(self, item: int) -> Floats:
        """Popularity says nothing about similarity."""
        return np.zeros_like(self.scores)

    def _choose(self, queries: Queries, barred: SparseRows, allowed: Mask, best: ScoreKeys) -> None:
        items = np.flatnonzero(allowed & (self.scores > 0))
        order = items[np.argsort(-self.scores[items], kind="stable")]
        first_not_excluded(order, self.scores, barred.arrays, best)

    def _score(self, queries: Queries, starts: Offsets, items: Codes) -> Floats:
        return self.scores[items]

    def check(self, sizes: Sizes) -> None:
        shaped("the popularities", (min(self.n_items, sizes.n_items),), self.scores)
        single_precision(self.scores)
