"""One order of the items for everybody."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats, Ratings
from svdstack.features.tags import stored
from svdstack.models.kernels.choosing import Keys
from svdstack.models.kernels.sorting import Offsets
from svdstack.models.kernels.sparse_scores import first_unbarred
from svdstack.models.trained.personal import Blockwise, Mask
from svdstack.models.trained.sparse_rows import SparseRows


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

    def _choose(self, users: Codes, barred: SparseRows, allowed: Mask, best: Keys) -> None:
        items = np.flatnonzero(allowed & (self.scores > 0))
        order = items[np.argsort(-self.scores[items], kind="stable")]
        first_unbarred(order, self.scores, barred.arrays, best)

    def _score(self, users: Codes, starts: Offsets, items: Codes) -> Floats:
        return self.scores[items]
