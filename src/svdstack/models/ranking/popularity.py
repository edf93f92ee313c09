"""The items that most users touched, or touched lately."""

from dataclasses import dataclass

import numpy as np

from svdstack.features.ratings import Dataset, Floats, Ratings
from svdstack.models.ranking.ranker import OneStepRanker, Weight
from svdstack.models.search_space import Range, Uniform
from svdstack.models.threads import Threads
from svdstack.models.trained.personal import NO_SCALE
from svdstack.models.trained.popular import Popular

_LOWEST = -60.0  # of an exponent, so that an old item's score stays above 0 in 32 bits


@dataclass(kw_only=True, eq=False, repr=False)
class Popularity(OneStepRanker):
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
