"""The items that most users touched, or touched lately."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from svdstack.arrays import Codes, Floats, Mask, Offsets
from svdstack.data.interactions import Dataset, Ratings
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import (
    Sizes,
    shaped,
    single_precision,
    stored,
)
from svdstack.kernels.threads import Threads
from svdstack.kernels.top_k import ScoreKeys, first_not_excluded
from svdstack.models.parameters import Range, Uniform, with_settings
from svdstack.models.retrievers.base import OneStepEstimator, Weight
from svdstack.models.retrievers.fitted import NO_SCALE, Blockwise


@stored("Popular")
@dataclass(frozen=True, eq=False)
class Popular(Blockwise):
    scores: Floats

    @property
    def n_items(self) -> int:
        return len(self.scores)

    def similar(self, item: int) -> Floats:
        """Popularity says nothing about likeness."""
        return np.zeros_like(self.scores)

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        return self

    def _choose(self, users: Codes, barred: SparseRows, allowed: Mask, best: ScoreKeys) -> None:
        items = np.flatnonzero(allowed & (self.scores > 0))
        order = items[np.argsort(-self.scores[items], kind="stable")]
        first_not_excluded(order, self.scores, barred.arrays, best)

    def _score(self, users: Codes, starts: Offsets, items: Codes) -> Floats:
        return self.scores[items]

    def check(self, sizes: Sizes) -> None:
        shaped("the popularities", (min(self.n_items, sizes.n_items),), self.scores)
        single_precision(self.scores)


_LOWEST = -60.0  # of an exponent, so that an old item's score stays above 0 in 32 bits


@with_settings
class Popularity(OneStepEstimator):
    """Σ_u weight_ui, times the mean of exp(−trend × age) over the item's interactions."""

    trend: Weight = 0.0
    """Age is 0 at the data's last time, and 1 at its first."""

    purpose = "What most people chose, or chose lately."

    def build(self, data: Dataset, threads: Threads) -> Popular:
        rows = self.history(data).rows
        scores = np.bincount(rows.columns, rows.values, data.n_items)
        return Popular(NO_SCALE, (scores * self._freshness(data.ratings, data.n_items)).astype("f"))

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
