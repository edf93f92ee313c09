"""Item neighbours on the residuals of a baseline or a factor model. The dual has users'."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from svdstack.arrays import Codes, Floats, Sparse
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.data.sparse_rows import compress
from svdstack.data.stored import (
    LARGEST_WEIGHT,
    Sizes,
    require,
    shaped,
    stored,
    within,
)
from svdstack.ensemble.members import Scorer
from svdstack.kernels.neighbours import average_residuals, find_neighbours
from svdstack.kernels.threads import Threads
from svdstack.models.estimator import Estimator, Trainer
from svdstack.models.parameters import (
    MAX_FACTORS,
    Choice,
    Count,
    Positive,
    Range,
    Uniform,
    with_settings,
)
from svdstack.models.svd.estimators import BiasedSVD, baseline
from svdstack.models.svd.factors import Factors
from svdstack.models.svd.trainers import PlainTrainer


@stored("Neighbourhood")
@dataclass(frozen=True, eq=False)
class Neighbourhood(Scorer):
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

    def check(self, sizes: Sizes) -> None:
        n_rows, pairs = len(self.neighbours), self.residuals.pairs
        codes = pairs.users if self.between_users else pairs.items
        shape = n_rows, self.neighbours.shape[-1]
        shaped("the neighbours", shape, self.neighbours, self.similarities)
        within("the neighbours", 0, n_rows - 1, self.neighbours, codes)
        within("the similarities", 0, LARGEST_WEIGHT, self.similarities)
        require(self.damping > 0, "the neighbours have no damping")


def residuals_of(base: Factors, ratings: Ratings) -> Ratings:
    pairs = ratings.pairs
    residuals = ratings.values.clip(*base.scale) - base.predict(pairs)
    return Ratings(Pairs(pairs.users, pairs.items), residuals)


_MAX_PER_USER = 1000  # ratings of one user that count towards similarities, which keeps time linear


@with_settings
class Neighbours(Estimator):
    """b_ui + Σ s_ij (r_uj − b_uj) / (damping + Σ s_ij), over the neighbours j of i that u rated."""

    n_neighbours: Annotated[int, Field(ge=1, le=2000)] = 200
    """How many of its most similar items each item keeps."""
    shrinkage: Positive = 150.0
    """A correlation from n common raters is multiplied by (n − 1) / (n − 1 + shrinkage)."""
    power: Positive = 2.0
    """Similarities are raised to this, which favours the closest neighbours."""
    damping: Positive = 10.0
    """In units of the mean similarity of the kept neighbours."""
    n_factors: Annotated[int, Field(ge=0, le=MAX_FACTORS)] = 16
    """Of the `biased-svd` that gives b_ui. With 0 it is biases alone."""
    n_epochs: Count = 20

    purpose = "Neighbours on what a factor model misses: it adds most in a blend."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return _Trainer(self, data, rng)

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return {
            "n_neighbours": Choice((50, 100, 200, 400)),
            "shrinkage": Uniform(20, 1000, log=True),
            "power": Uniform(1, 4),
            "damping": Uniform(2, 60, log=True),
        }

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        base = BiasedSVD(n_factors=self.n_factors).memory(n_ratings, n_users, n_items)
        return base + 60 * n_ratings + 16 * self.n_neighbours * (n_users if self.dual else n_items)


class _Trainer:
    """Finds the neighbours in the first epoch, and trains the base model in every one."""

    def __init__(self, settings: Neighbours, data: Dataset, rng: np.random.Generator) -> None:
        self.settings, self.data, self.rng = settings, data, rng
        self.base = PlainTrainer(BiasedSVD(n_factors=settings.n_factors), data, rng)
        self.found: tuple[Codes, Floats] | None = None

    def advance(self, threads: Threads) -> None:
        self.found = self.found or self._find_neighbours(threads)
        self.base.advance(threads)

    def snapshot(self) -> Neighbourhood:
        assert self.found is not None
        base, (neighbours, similarities) = self.base.snapshot(), self.found
        unit = (
            float(similarities.sum() / np.count_nonzero(similarities))
            if similarities.any()
            else 1.0
        )
        residuals = residuals_of(base, self.data.ratings)
        return Neighbourhood(
            base.scale, base, residuals, neighbours, similarities, self.settings.damping * unit
        )

    def _find_neighbours(self, threads: Threads) -> tuple[Codes, Floats]:
        """From a baseline's residuals, since a factor model's would hold little likeness."""
        settings, data = self.settings, self.data
        residuals = self._thinned(residuals_of(data.derived(baseline), data.ratings))
        shape = (data.n_items + 1, min(settings.n_neighbours, data.n_items))
        neighbours, similarities = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        by_item, by_user = (
            compress(residuals.transposed(), len(neighbours)),
            compress(residuals, data.n_users),
        )
        threads.share(
            find_neighbours, by_item, by_user, float(settings.shrinkage), neighbours, similarities
        )
        return neighbours, similarities ** np.float32(settings.power)

    def _thinned(self, ratings: Ratings) -> Ratings:
        users = ratings.pairs.users
        return ratings.take(self.rng.random(len(users)) * np.bincount(users)[users] < _MAX_PER_USER)
