"""Rules that find the rows of a matrix that are most like some other rows, and weigh them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from svdstack.arrays import Codes
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import (
    Sizes,
    stored,
    within,
)
from svdstack.kernels.linear_algebra import regress_rows
from svdstack.kernels.threads import Threads
from svdstack.kernels.top_k import NO_KEY, best_products, in_order

_SWEEPS = 8


@stored("Overlap")
@dataclass(frozen=True)
class AsymmetricCosine:
    """(a·b / (size(a)^own × size(b)^other + shrinkage))^power, for the nearest rows b of a."""

    n_neighbours: int
    own: float
    other: float
    shrinkage: float = 0.0
    power: float = 1.0

    def weights(
        self, targets: SparseRows, among: SparseRows, selves: Codes, threads: Threads
    ) -> SparseRows:
        """A row for each target, nearest first. It leaves out the row of `among` in `selves`."""
        is_there = (selves >= 0) & (selves < len(among))
        barred = SparseRows.of_table(
            selves[:, None], is_there[:, None].astype(np.float32), len(among)
        )
        sizes = targets.sizes_to(self.own), among.sizes_to(self.other)
        best = np.full((len(targets), min(self.n_neighbours, len(among))), NO_KEY)
        threads.share(
            best_products,
            targets.arrays,
            among.transposed.arrays,
            barred.arrays,
            (*sizes, np.float32(self.shrinkage)),
            best,
        )
        neighbours, overlaps = in_order(best)
        return SparseRows.of_table(neighbours, overlaps ** np.float32(self.power), len(among))

    def check(self, sizes: Sizes) -> None:
        within("the neighbourhoods", 1, 5000, self.n_neighbours)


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
