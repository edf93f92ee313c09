"""SLIM: a sparse, non-negative regression of each item on its neighbours."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from svdstack.arrays import Codes
from svdstack.data.interactions import Dataset
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import stored
from svdstack.kernels.linear_algebra import regress_rows
from svdstack.kernels.threads import Threads
from svdstack.models.parameters import Choice, Range, Uniform, with_settings
from svdstack.models.retrievers.base import PositiveWeight, Weight, discounted, too_slow
from svdstack.models.retrievers.neighbours import NeighbourhoodEstimator
from svdstack.models.retrievers.scoring import ItemToItem
from svdstack.models.retrievers.similarity import AsymmetricCosine, nearest_items

_SWEEPS = 8  # of coordinate descent


@with_settings
class SLIM(NeighbourhoodEstimator):
    """Sparse linear methods: a non-negative regression of each item on its nearest items.

    The score of item i is Σ_j h_j w_ji over the history's items j. With x_i the item's column of
    interactions, its weights minimise |x_i − Σ_j w_ji x_j|² / 2 + l1 Σ_j w_ji + l2 Σ_j w_ji² / 2,
    over the items j that are nearest by cosine.

    Source: Ning and Karypis (2011), SLIM: Sparse Linear Methods for Top-N Recommender Systems.

    Settings:
        l1: The L1 penalty.
        l2: The L2 penalty.
        dropout: Adds this multiple of a neighbour's squared length to its `l2`, as dropout would.
    """

    l1: Weight = 0.01
    l2: PositiveWeight = 20.0
    dropout: Weight = 0.5

    purpose = "Each item regressed on its neighbours: often the best alone."

    def rule(self) -> SlimWeights:
        return SlimWeights(
            AsymmetricCosine(self.n_neighbours, 0.5, 0.5), self.l1, self.l2, self.dropout
        )

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "n_neighbours": Choice((100, 200, 400)),
            "discount": Uniform(0, 1),
            "l2": Uniform(0.3, 300, log=True),
            "dropout": Uniform(0.05, 5, log=True),
        }

    def why_not(self, data: Dataset) -> str | None:
        # Each sweep reads every neighbour's entries, and neighbours tend to be the larger rows.
        n_terms = 10.0 * self.n_neighbours * len(data.ratings)
        return super().why_not(data) or too_slow(n_terms, "the regressions")

    def _item_model(self, data: Dataset, threads: Threads) -> ItemToItem:
        rule, items = self.rule(), discounted(data, self.discount)
        nearest = nearest_items(items, rule.nearest, threads)
        links = rule.regress(items, items, nearest, threads).transposed
        return ItemToItem(self.history_weights(data), links)


@stored("Regression")
@dataclass(frozen=True)
class SlimWeights:
    """A non-negative elastic net of each row on its nearest ones."""

    nearest: AsymmetricCosine
    l1: float
    l2: float
    dropout: float
    """Adds this multiple of a neighbour's squared length to its `l2`."""

    def weights(
        self, targets: SparseRows, among: SparseRows, selves: Codes, threads: Threads
    ) -> SparseRows:
        nearest = self.nearest.weights(targets, among, selves, threads)
        return self.regress(targets, among, nearest, threads)

    def regress(
        self, targets: SparseRows, among: SparseRows, nearest: SparseRows, threads: Threads
    ) -> SparseRows:
        weights = replace(nearest, values=np.zeros_like(nearest.values))
        l2 = np.float32(self.l2) + np.float32(self.dropout) * among.squares
        threads.share(
            regress_rows,
            targets.arrays,
            among.arrays,
            among.n_columns,
            among.squares,
            (np.float32(self.l1), l2),
            _SWEEPS,
            weights.arrays,
        )
        matrix = weights.matrix.copy()
        matrix.eliminate_zeros()
        return SparseRows.of(matrix)
