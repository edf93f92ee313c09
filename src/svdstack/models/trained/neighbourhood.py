"""A trained neighbourhood model: a factor model, corrected by similar items' residuals."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from svdstack.features.ids import Codes, known_or_last
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.features.tags import stored
from svdstack.models.kernels.neighbours import Sparse, average_residuals
from svdstack.models.sparse import compress
from svdstack.models.trained.factors import Factors
from svdstack.models.trained.fitted import Fitted


@stored("Neighbourhood")
@dataclass(frozen=True, eq=False)
class Neighbourhood(Fitted):
    base: Factors
    residuals: Ratings
    """What the base model leaves of each training rating."""
    neighbours: Codes
    similarities: Floats
    """A row for each item, and a last row of zeros for unknown ones."""
    damping: float
    between_users: bool = False
    """Whether the neighbours are users, and not items."""

    def estimate(self, pairs: Pairs) -> Floats:
        turned = pairs.transposed() if self.between_users else pairs
        rows = known_or_last(turned.users, len(self._rows[0]) - 1)
        columns = known_or_last(turned.items, len(self.neighbours))
        order = np.argsort(rows, kind="stable")
        out = self.base.estimate(pairs)
        out[order] += average_residuals(
            rows[order],
            columns[order],
            self._rows,
            self.neighbours,
            self.similarities,
            self.damping,
        )
        return out

    @property
    def columns_read(self) -> frozenset[str]:
        return self.base.columns_read

    def similar(self, item: int) -> Floats:
        return self.base.similar(item)

    def transposed(self) -> Self:
        base, residuals = self.base.transposed(), self.residuals.transposed()
        return replace(self, base=base, residuals=residuals, between_users=not self.between_users)

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        """A new user's residuals count at once among items, but they get no neighbouring users."""
        base = self.base.fold_in(new, trained_on)
        if self.between_users:
            return replace(self, base=base)
        new = new.take(new.pairs.items < len(self.neighbours))
        others = self.residuals.take(~np.isin(self.residuals.pairs.users, new.pairs.users))
        return replace(self, base=base, residuals=Ratings.joined(others, residuals_of(base, new)))

    @cached_property
    def _rows(self) -> Sparse:
        residuals = self.residuals.transposed() if self.between_users else self.residuals
        return compress(residuals, int(residuals.pairs.users.max()) + 2)


def residuals_of(base: Factors, ratings: Ratings) -> Ratings:
    pairs = ratings.pairs
    residuals = ratings.values.clip(*base.scale) - base.predict(pairs)
    return Ratings(Pairs(pairs.users, pairs.items), residuals)
