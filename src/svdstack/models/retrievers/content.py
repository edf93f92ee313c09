"""Content-based retrieval, from the side tables of items and users."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.sparse import hstack

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset, SideFeatures
from svdstack.data.queries import Queries
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import Sizes, require, shaped, stored
from svdstack.features.sequence_features import side_indicators
from svdstack.kernels.threads import Threads
from svdstack.models.parameters import Range, Uniform, with_settings
from svdstack.models.retrievers.base import (
    Exponent,
    NeighbourCount,
    OneStepEstimator,
    Weight,
    by_item,
    too_slow,
)
from svdstack.models.retrievers.scoring import SparseProduct, cosines
from svdstack.models.retrievers.similarity import AsymmetricCosine


@with_settings
class Content(OneStepEstimator):
    """Content-based scores from side tables. New users and new items need no interactions.

    An item's score is its mean cosine, by tf-idf-weighted features, with the history's items. To
    that is added `kinship` times its share among the users who have the asking user's features.

    Source: the vector space model, as in Lops, de Gemmis and Semeraro (2011), Content-based
    Recommender Systems: State of the Art and Trends.

    Settings:
        rarity: A feature weighs its inverse document frequency to this power.
        popularity: Cosines are multiplied by (1 + the item's users) to this power, over the
            largest such number.
        kinship: The weight of the term from the users' features.
        n_neighbours: How many items are kept for each feature of users.
    """

    rarity: Exponent = 1.0
    popularity: Exponent = 0.5
    kinship: Weight = 1.0
    n_neighbours: NeighbourCount = 1000

    reads_side_features: ClassVar[bool] = True
    purpose = "Similarity by side tables, for users and items with no history."

    def build(self, data: Dataset, threads: Threads) -> FittedContent:
        items = self._tfidf(data.item_features, data.n_items)
        users = self._tfidf(data.user_features, data.n_users)
        counts = 1.0 + by_item(data).sizes
        prior = np.asarray((counts / counts.max()) ** self.popularity, np.float32)
        by_feature = users.transposed
        shares = AsymmetricCosine(self.n_neighbours, own=0.0, other=0.0).weights(
            by_feature, by_item(data), np.full(len(by_feature), -1, np.int32), threads
        )
        # Shrinkage, so that a feature with one user does not just repeat that user's items.
        shares = shares.scaled(
            np.float32(self.kinship) / (1 + by_feature.totals(by_feature.values))
        )
        links = SparseRows.stacked(items.transposed.scaled(columns=prior), shares)
        return FittedContent(self.history_weights(data), links, items, users)

    def ranges(self, data: Dataset) -> dict[str, Range]:
        ranges: dict[str, Range] = {"rarity": Uniform(0, 2)}
        if data.item_features:
            ranges["popularity"] = Uniform(0, 1)
        if data.item_features and data.user_features:
            ranges["kinship"] = Uniform(0.02, 5, log=True)
        return ranges

    def why_not(self, data: Dataset) -> str | None:
        if not any(side and side.matrix.nnz for side in (data.user_features, data.item_features)):
            return "it needs a table of the users' or the items' features"
        items = side_indicators(data.item_features, data.n_items)
        # A user's list visits all the items of each feature that any of their items has.
        visited = items.totals(items.transposed.sizes_to(1)[items.columns])
        n_terms = min(float(visited @ by_item(data).sizes), data.n_users * len(items.columns))
        return super().why_not(data) or too_slow(n_terms, "matching the features")

    def _tfidf(self, side: SideFeatures | None, n_rows: int) -> SparseRows:
        indicators = side_indicators(side, n_rows)
        rarities = np.log1p(n_rows * indicators.transposed.sizes_to(-1)) ** np.float32(self.rarity)
        weighed = indicators.scaled(columns=rarities)
        return weighed.scaled(weighed.squares.clip(1e-30) ** np.float32(-0.5))


@stored("FeatureLinks")
@dataclass(frozen=True, eq=False)
class FittedContent(SparseProduct):
    """`links` has a row for each of the items' features, and then for each of the users'."""

    item_features: SparseRows
    user_features: SparseRows

    def similar(self, item: int) -> Floats:
        return cosines(self.item_features, item)

    def _left(self, queries: Queries) -> SparseRows:
        history = self._history(queries)
        shares = history.scaled(1 / history.totals(history.values).clip(1e-30))
        tastes = shares.matrix @ self.item_features.matrix
        own = self.user_features.take(queries.users).matrix
        return SparseRows.of(hstack([tastes, own], format="csr"))

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        n_features = self.item_features.n_columns + self.user_features.n_columns
        shaped("the features' links", (n_features, self.n_items), self.links)
        require(len(self.item_features) == self.n_items, "some items lack their features")
