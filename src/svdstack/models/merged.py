"""One model of interactions, trained from several seeds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.features.tags import stored
from svdstack.models.candidates import merged
from svdstack.models.trained.scorer import Scorer, Top
from svdstack.models.trained.wrappers import average, side_by_side


@stored("Merged")
@dataclass(frozen=True, eq=False)
class Merged(Scorer):
    parts: tuple[Scorer, ...]

    def top(
        self,
        users: Codes,
        n: int,
        barred: csr_array | None = None,
        allowed: NDArray[np.bool_] | None = None,
    ) -> Top:
        return merged([part.top(users, n, barred, allowed) for part in self.parts])

    def estimate(self, pairs: Pairs) -> Floats:
        return average([part.estimate(pairs) for part in self.parts])

    def similar(self, item: int) -> Floats:
        return average([part.similar(item) for part in self.parts])

    def factors(self, users: Codes, items: Codes) -> tuple[Floats, Floats] | None:
        return side_by_side([part.factors(users, items) for part in self.parts])

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        return replace(self, parts=tuple(part.fold_in(new, trained_on) for part in self.parts))
