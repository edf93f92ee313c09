"""A map from items' content to their ALS factors, which gives a new item factors too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array, hstack
from sklearn.preprocessing import normalize

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import Sizes, shaped, stored
from svdstack.features.content import item_content
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import aligned_zeros, padded
from svdstack.models.parameters import Choice, Range, Uniform, with_settings
from svdstack.models.retrievers.als import ALS, ALSTrainer, FittedALS
from svdstack.models.retrievers.base import (
    Exponent,
    PositiveWeight,
    RetrieverTrainer,
    Weight,
    by_item,
)
from svdstack.models.retrievers.content import weighed_indicators
from svdstack.models.retrievers.scoring import InnerProduct, ItemVectors
from svdstack.models.ridge import solve_ridge

_MOST_ITEMS = 100_000  # The ridge learns from those with the most users.
_TOLERANCE = 1e-2  # of the ridge. A closer solution gives no better lists.


@with_settings
class ContentALS(ALS):
    """ALS, and a ridge regression from each item's content to the direction of its factors.

    An item's content c_i is the tf-idf of its categories, the tf-idf of its text, and its vectors,
    each of length one before it is weighted. Over the items that have users, W and m minimise

        Σ |y_i / |y_i| − m − W c_i|² + map_penalty × |W|².

    The score is x·z_i, where x is ALS's vector of the history, and z_i is m + W c_i scaled to
    length one. Every item is scored by its content, so new and old ones compare. An item with no
    content scores 0.

    Source: Gantner, Drumond, Freudenthaler, Rendle and Schmidt-Thieme (2010), Learning
    Attribute-to-Feature Mappings for Cold-Start Recommendations.

    Settings:
        map_penalty: The L2 penalty on W.
        popularity: Scores are multiplied by (1 + the item's users) to this power, over the largest
            such number.
        category_weight: The length of the categories in c_i. That of the text is 1.
        vector_weight: The length of the vectors in c_i.
    """

    map_penalty: PositiveWeight = 2.0
    popularity: Exponent = 0.2
    category_weight: Weight = 1.0
    vector_weight: Weight = 0.8

    reads_side_features: ClassVar[bool] = True
    purpose = "ALS factors predicted from the items' side table, for new items."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> RetrieverTrainer:
        return _Trainer(self, data, rng)

    def ranges(self, data: Dataset) -> dict[str, Range]:
        ranges: dict[str, Range] = {
            "n_factors": Choice((32, 64, 128, 256)),
            "confidence": Uniform(5, 100, log=True),
            "penalty": Uniform(10, 400, log=True),
            "map_penalty": Uniform(0.5, 10, log=True),
            "popularity": Uniform(0, 0.5),
        }
        content, side = data.derived(item_content), data.item_features
        has_categories, has_terms = bool(side and side.matrix.nnz), bool(content.terms.nnz)
        if has_categories and has_terms:
            ranges["category_weight"] = Uniform(0.2, 2, log=True)
        if content.vectors.size and (has_categories or has_terms):
            ranges["vector_weight"] = Uniform(0.3, 2, log=True)
        return ranges

    def why_not(self, data: Dataset) -> str | None:
        if data.item_features is None:
            return "it needs a table of the items' features"
        return super().why_not(data)

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        tables = 4 * padded(self.n_factors) * (3 * n_items + 6 * min(n_items, _MOST_ITEMS))
        return super().memory(n_ratings, n_users, n_items) + tables


class _Trainer:
    def __init__(self, settings: ContentALS, data: Dataset, rng: np.random.Generator) -> None:
        self.settings, self.als = settings, ALSTrainer(settings, data, rng)
        content, counts = data.derived(item_content), by_item(data).sizes
        categories = weighed_indicators(data.item_features, data.n_items, rarity=1.0).matrix
        blocks = categories * np.float32(settings.category_weight), content.terms
        self.sparse = csr_array(hstack(blocks, format="csr"))
        self.dense = content.vectors * np.float32(settings.vector_weight)
        has_content = (np.diff(self.sparse.indptr) > 0) | self.dense.any(axis=1)
        self.lengths = has_content * ((1 + counts) / (1 + counts.max())) ** settings.popularity
        known = np.flatnonzero(has_content & (counts > 0))
        self.known = np.sort(known[np.argsort(-counts[known], kind="stable")[:_MOST_ITEMS]])

    def advance(self, threads: Threads) -> None:
        self.als.advance(threads)

    def snapshot(self) -> FittedContentALS:
        als, known, used = self.als.snapshot(), self.known, slice(self.settings.n_factors)
        mapped = aligned_zeros(*als.items.vectors.shape)
        if len(known):
            targets = normalize(als.items.vectors[known, used])
            features = self.sparse[known], self.dense[known]
            ridge = solve_ridge(*features, targets, self.settings.map_penalty, _TOLERANCE)
            predicted = ridge.predict(self.sparse, self.dense)
            mapped[:, used] = normalize(predicted) * self.lengths[:, None]
        return FittedContentALS(als.weights, als.links, ItemVectors(mapped), als)


@stored("MappedFactors")
@dataclass(frozen=True, eq=False)
class FittedContentALS(InnerProduct):
    """`items` are the factors that were predicted from the content."""

    als: FittedALS
    """It gives a history its vector."""

    def _vectors(self, history: SparseRows) -> Floats:
        return self.als._vectors(history)

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        shaped("the items' factors", self.als.items.vectors.shape, self.items.vectors)
