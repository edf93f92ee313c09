"""What training on interactions leaves behind: a score for any item, and each user's best."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats, Pairs
from svdstack.models.trained.fitted import Fitted


class Top(NamedTuple):
    """A row for each user, best first. A row that runs out is filled with the item -1 and 0."""

    items: Codes
    scores: Floats


@dataclass(frozen=True, eq=False)
class Scorer(Fitted):
    """Its scores are no ratings: they only put items in order, and 0 means "no reason to"."""

    @abstractmethod
    def top(
        self,
        users: Codes,
        n: int,
        barred: csr_array | None = None,
        allowed: NDArray[np.bool_] | None = None,
    ) -> Top:
        """Each user's `n` best items with a score above 0. Of two equal ones, the lower code.

        Row r of `barred` holds items that `users[r]` must not get. `allowed` marks, by code, the
        only items that anybody may get.
        """

    @abstractmethod
    def similar(self, item: int) -> Floats:
        """For each item's code, how much it is like this one."""

    def predict(self, pairs: Pairs) -> Floats:
        return self.estimate(pairs)
