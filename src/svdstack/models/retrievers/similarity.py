"""Similarity between the rows of sparse matrices, and each row's nearest neighbours."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from svdstack.arrays import Codes
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import Sizes, require, stored, within
from svdstack.kernels.threads import Threads
from svdstack.kernels.top_k import NO_KEY, best_products, in_order


class Similarity(Protocol):
    def weights(
        self, targets: SparseRows, among: SparseRows, selves: Codes, threads: Threads
    ) -> SparseRows:
        """For each target, the weights of its neighbours. Its own row, in `selves`, is left out."""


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
        # Under any other, the empty places of a short list would get a weight.
        require(self.power >= 1e-30, "the similarities' power is not positive")


def nearest_items(items: SparseRows, rule: Similarity, threads: Threads) -> SparseRows:
    return rule.weights(items, items, np.arange(len(items), dtype=np.int32), threads)
