"""Content-based retrieval, from the side tables of items and users."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from scipy.sparse import hstack

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset, SideFeatures
from svdstack.data.queries import Queries
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import Sizes, require, shaped, stored
from svdstack.features.content import item_content
from svdstack.features.sequence_features import side_indicators
from svdstack.kernels.threads import Threads
from svdstack.models.parameters import Range, Uniform, with_settings
from svdstack.models.retrievers.base import (
    MAX_TERMS,
    Exponent,
    NeighbourCount,
    OneStepEstimator,
    Weight,
    by_item,
    too_slow,
)
from svdstack.models.retrievers.scoring import SparseProduct, cosines
from svdstack.models.retrievers.similarity import AsymmetricCosine

_NEAREST = 100
_PAIRS_AT_ONCE = 2**22
_STEPS_FOR_A_PAIR = 10
_DENSE_GAIN = 30  # BLAS does so many multiply-adds in the time of one step of a sparse product.


@with_settings
class Content(OneStepEstimator):
    """Content-based scores from side tables. New users and new items need no interactions.

    An item's score is its mean cosine, by tf-idf-weighted features, with the history's items. To
    that is added `text_weight` times the mean of s^`power`, where s is the mean of two items'
    cosines by the tf-idf of their text and by their vectors. s counts only for an item's 100
    nearest new items, and its 100 nearest others. Last comes `kinship` times the item's share among
    the users who have the asking user's features.

    Source: the vector space model, as in Lops, de Gemmis and Semeraro (2011), Content-based
    Recommender Systems: State of the Art and Trends.

    Settings:
        rarity: A feature weighs its inverse document frequency to this power.
        popularity: Cosines are multiplied by (1 + the item's users) to this power, over the
            largest such number.
        kinship: The weight of the term from the users' features.
        n_neighbours: How many items are kept for each feature of users.
        text_weight: The weight of the term from text and vectors.
        power: The higher, the more that term goes by the history's few most similar items.
    """

    rarity: Exponent = 1.0
    popularity: Exponent = 0.5
    kinship: Weight = 1.0
    n_neighbours: NeighbourCount = 1000
    text_weight: Weight = 2.0
    power: Annotated[float, Field(gt=0, le=16)] = 2.0

    version: ClassVar[int] = 2
    reads_side_features: ClassVar[bool] = True
    purpose = "Similarity by side tables, for users and items with no history."

    def build(self, data: Dataset, threads: Threads) -> FittedContent:
        items = weighed_indicators(data.item_features, data.n_items, self.rarity)
        users = weighed_indicators(data.user_features, data.n_users, self.rarity)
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
        parts = [items.transposed.scaled(columns=prior), shares]
        if by_text := _compares_items(data):
            near = data.derived(_nearest_by_content)
            near = replace(near, values=near.values ** np.float32(self.power))
            parts.append(near.scaled(columns=np.float32(self.text_weight) * prior))
        links = SparseRows.stacked(*parts)
        return FittedContent(self.history_weights(data), links, items, users, by_text)

    def ranges(self, data: Dataset) -> dict[str, Range]:
        ranges: dict[str, Range] = {"rarity": Uniform(0, 2)}
        if data.item_features:
            ranges["popularity"] = Uniform(0, 1)
        if data.item_features and data.user_features:
            ranges["kinship"] = Uniform(0.02, 5, log=True)
        if _compares_items(data):
            ranges["power"] = Uniform(1, 6, log=True)
            if any(side and side.matrix.nnz for side in (data.user_features, data.item_features)):
                ranges["text_weight"] = Uniform(0.1, 50, log=True)
            else:
                del ranges["rarity"]
        return ranges

    def why_not(self, data: Dataset) -> str | None:
        if not any(side and side.matrix.nnz for side in (data.user_features, data.item_features)):
            if not (steps := _steps_to_compare(data)):
                return "it needs a table of the users' or the items' features"
            return super().why_not(data) or too_slow(steps, "comparing the items")
        items = side_indicators(data.item_features, data.n_items)
        # A user's list visits all the items of each feature that any of their items has.
        visited = items.totals(items.transposed.sizes_to(1)[items.columns])
        n_terms = min(float(visited @ by_item(data).sizes), data.n_users * len(items.columns))
        return super().why_not(data) or too_slow(n_terms, "matching the features")


def weighed_indicators(side: SideFeatures | None, n_rows: int, rarity: float) -> SparseRows:
    """Rows of length one, in which a feature weighs its inverse document frequency to a power."""
    indicators = side_indicators(side, n_rows)
    rarities = np.log1p(n_rows * indicators.transposed.sizes_to(-1)) ** np.float32(rarity)
    weighed = indicators.scaled(columns=rarities)
    return weighed.scaled(weighed.squares.clip(1e-30) ** np.float32(-0.5))


def _steps_to_compare(data: Dataset) -> float:
    """The work of comparing all items by text and vectors, or 0 if they have none."""
    content = data.derived(item_content)
    if not (content.terms.nnz or content.vectors.size):
        return 0
    return float(data.n_items**2 * (_STEPS_FOR_A_PAIR + content.vectors.shape[1] / _DENSE_GAIN))


def _compares_items(data: Dataset) -> bool:
    return 0 < _steps_to_compare(data) <= MAX_TERMS


def _nearest_by_content(data: Dataset) -> SparseRows:
    """Each item's similarity to its nearest new items, and to its nearest others.

    The two are kept apart so that lists of new items alone do not run short.
    """
    content, is_new = data.derived(item_content), by_item(data).sizes == 0
    n_kinds = np.float32(bool(content.terms.nnz) + bool(content.vectors.size))
    step, columns, values = max(1, _PAIRS_AT_ONCE // data.n_items), [], []
    for among in filter(len, (np.flatnonzero(is_new), np.flatnonzero(~is_new))):
        terms, vectors = content.terms[among].T.tocsr(), content.vectors[among].T
        k = min(_NEAREST, len(among))
        columns.append(np.empty((data.n_items, k), np.int32))
        values.append(np.empty((data.n_items, k), np.float32))
        for first in range(0, data.n_items, step):
            rows = slice(first, first + step)
            sums = (content.terms[rows] @ terms).toarray() + content.vectors[rows] @ vectors
            selves = np.flatnonzero((among >= first) & (among < first + step))
            sums[among[selves] - first, selves] = 0
            nearest = np.sort(np.argpartition(-sums, k - 1, axis=1)[:, :k], axis=1)
            columns[-1][rows] = among[nearest]
            values[-1][rows] = np.take_along_axis(sums, nearest, axis=1).clip(0) / n_kinds
    return SparseRows.of_table(np.hstack(columns), np.hstack(values), data.n_items)


@stored("FeatureLinks")
@dataclass(frozen=True, eq=False)
class FittedContent(SparseProduct):
    """`links` has a row for each of the items' features, and then for each of the users'."""

    item_features: SparseRows
    user_features: SparseRows
    by_text: bool = False
    """Whether `links` ends in a row for each item, with its nearest by text and vectors."""

    def similar(self, item: int) -> Floats:
        alike = cosines(self.item_features, item)
        if self.by_text and 0 <= item < self.n_items:
            return alike + self.links.dense_row(len(self.links) - self.n_items + item)
        return alike

    def _left(self, queries: Queries) -> SparseRows:
        shares = self._history(queries).as_shares()
        tastes = shares.matrix @ self.item_features.matrix
        own = self.user_features.take(queries.users).matrix
        return SparseRows.of(hstack([tastes, own, *[shares.matrix] * self.by_text], format="csr"))

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        n_features = self.item_features.n_columns + self.user_features.n_columns
        n_features += self.n_items * self.by_text
        shaped("the features' links", (n_features, self.n_items), self.links)
        require(len(self.item_features) == self.n_items, "some items lack their features")
