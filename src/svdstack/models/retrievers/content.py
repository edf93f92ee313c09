"""Likeness by side features, which needs no history of a user or an item."""

from typing import ClassVar

import numpy as np

from svdstack.data.interactions import Dataset, SideFeatures
from svdstack.data.sparse_rows import SparseRows
from svdstack.kernels.threads import Threads
from svdstack.models.parameters import Range, Uniform, with_settings
from svdstack.models.retrievers.base import (
    Exponent,
    Neighbourhood,
    OneStepEstimator,
    Weight,
    by_item,
    too_slow,
)
from svdstack.models.retrievers.fitted import NO_SCALE, FeatureLinks
from svdstack.models.retrievers.similarity import AsymmetricCosine


@with_settings
class Content(OneStepEstimator):
    """An item's mean cosine with the user's items, plus its share among users of the same kind."""

    rarity: Exponent = 1.0
    """A feature weighs its inverse document frequency to this power."""
    popularity: Exponent = 0.5
    """Cosines are multiplied by (1 + the item's users) to this power, over the largest such."""
    kinship: Weight = 1.0
    """The weight of the users' features."""
    n_neighbours: Neighbourhood = 1000
    """Each feature of users keeps so many items."""

    reads_side_features: ClassVar[bool] = True
    purpose = "Likeness by side tables, for users and items with no history."

    def build(self, data: Dataset, threads: Threads) -> FeatureLinks:
        items = self._described(data.item_features, data.n_items)
        users = self._described(data.user_features, data.n_users)
        counts = 1.0 + by_item(data).sizes
        prior = np.asarray((counts / counts.max()) ** self.popularity, np.float32)
        kinds = users.transposed
        shares = AsymmetricCosine(self.n_neighbours, own=0.0, other=0.0).weights(
            kinds, by_item(data), np.full(len(kinds), -1, np.int32), threads
        )
        # The 1 keeps the habits of a feature's only user from passing for a rule.
        shares = shares.scaled(np.float32(self.kinship) / (1 + kinds.totals(kinds.values)))
        links = SparseRows.stacked(items.transposed.scaled(columns=prior), shares)
        return FeatureLinks(NO_SCALE, self.history(data), links, items, users)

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
        items = _marks(data.item_features, data.n_items)
        # A user's list visits all the items of each feature that any of their items has.
        reach = items.totals(items.transposed.sizes_to(1)[items.columns])
        n_terms = min(float(reach @ by_item(data).sizes), data.n_users * len(items.columns))
        return super().why_not(data) or too_slow(n_terms, "matching the features")

    def _described(self, side: SideFeatures | None, n_rows: int) -> SparseRows:
        marks = _marks(side, n_rows)
        rarities = np.log1p(n_rows * marks.transposed.sizes_to(-1)) ** np.float32(self.rarity)
        weighed = marks.scaled(columns=rarities)
        return weighed.scaled(weighed.squares.clip(1e-30) ** np.float32(-0.5))


def _marks(side: SideFeatures | None, n_rows: int) -> SparseRows:
    """Without the standardised numbers, which have signs. Their bins stand for them."""
    if side is None:
        return SparseRows.empty(n_rows, 0)
    signed = side.matrix.indices[side.matrix.data < 0]
    rows = SparseRows.of(side.matrix[:, np.setdiff1d(np.arange(side.matrix.shape[1]), signed)])
    return rows.take(np.arange(n_rows))
