"""Item neighbours on the residuals of a baseline or a factor model. The dual has users'."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field

from svdstack.arrays import Codes, Floats
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import LARGEST_WEIGHT, Sizes, require, shaped, stored, within
from svdstack.ensemble.members import Scorer
from svdstack.kernels.neighbours import average_residuals, find_neighbours
from svdstack.kernels.threads import Threads
from svdstack.models.estimator import RatingEstimator, Trainer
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

_MAX_PER_USER = 1000  # ratings of one user that count towards similarities, which keeps time linear


@with_settings
class Neighbours(RatingEstimator):
    """Item-based nearest neighbours on the residuals of a factor model. The dual is user-based.

        r̂_ui = b_ui + Σ s_ij (r_uj − b_uj) / (damping × s̄ + Σ s_ij)
        s_ij = (c_ij (n_ij − 1) / (n_ij − 1 + shrinkage)) ^ power

    The sums are over the neighbours j of i that u has rated, and b_ui is a `BiasedSVD`. c_ij is the
    correlation of the two items' residuals over their n_ij common raters, and s̄ the mean
    similarity of the kept neighbours.

    Source: after Koren, 2010, "Factor in the neighbors: scalable and accurate collaborative
    filtering".

    Settings:
        n_neighbours: How many of its most similar items each item keeps.
        shrinkage: Shrinks towards zero the correlations that have few common raters.
        power: The exponent of the similarities. Above 1 it favours the closest neighbours.
        damping: Shrinks the correction towards zero where the user has rated few neighbours.
        n_factors: The factors of b_ui. With 0 it has only biases.
        n_epochs: The epochs of b_ui. The neighbours are found once.
    """

    n_neighbours: Annotated[int, Field(ge=1, le=2000)] = 200
    shrinkage: Positive = 150.0
    power: Positive = 2.0
    damping: Positive = 10.0
    n_factors: Annotated[int, Field(ge=0, le=MAX_FACTORS)] = 16
    n_epochs: Count = 20

    version: ClassVar[int] = 2
    purpose = "Neighbours on what a factor model misses: it adds most in a blend."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return NeighboursTrainer(self, data, rng)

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


class NeighboursTrainer:
    """Finds the neighbours in the first epoch, and trains the base model in every one."""

    def __init__(self, settings: Neighbours, data: Dataset, rng: np.random.Generator) -> None:
        self.settings, self.data, self.rng = settings, data, rng
        self.base = PlainTrainer(BiasedSVD(n_factors=settings.n_factors), data, rng)
        self.found: tuple[Codes, Floats] | None = None

    def advance(self, threads: Threads) -> None:
        self.found = self.found or self._find_neighbours(threads)
        self.base.advance(threads)

    def snapshot(self) -> FittedNeighbours:
        assert self.found is not None
        base, (neighbours, similarities) = self.base.snapshot(), self.found
        n_kept = np.count_nonzero(similarities)
        damping = self.settings.damping * (float(similarities.sum() / n_kept) if n_kept else 1.0)
        residuals = _residuals(base, self.data.ratings)
        return FittedNeighbours(base.scale, base, residuals, neighbours, similarities, damping)

    def _find_neighbours(self, threads: Threads) -> tuple[Codes, Floats]:
        """Correlate the residuals of biases alone: a factor model's keep little similarity."""
        settings, data = self.settings, self.data
        residuals = self._thinned(_residuals(data.derived(baseline), data.ratings))
        shape = (data.n_items + 1, min(settings.n_neighbours, data.n_items))
        neighbours, similarities = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        by_item = SparseRows.of_ratings(residuals.transposed(), len(neighbours), data.n_users)
        by_user = SparseRows.of_ratings(residuals, data.n_users, data.n_items)
        inputs = by_item.arrays, by_user.arrays, float(settings.shrinkage)
        threads.share(find_neighbours, *inputs, neighbours, similarities)
        return neighbours, similarities ** np.float32(settings.power)

    def _thinned(self, ratings: Ratings) -> Ratings:
        """A random sample, of about _MAX_PER_USER ratings from each user who has more."""
        users = ratings.pairs.users
        return ratings.take(self.rng.random(len(users)) * np.bincount(users)[users] < _MAX_PER_USER)


@stored("Neighbourhood")
@dataclass(frozen=True, eq=False)
class FittedNeighbours(Scorer):
    base: Factors
    residuals: Ratings
    """Each training rating less the base model's prediction."""
    neighbours: Codes
    similarities: Floats
    """A row for each item, and a last row of zeros for unknown ones."""
    damping: float
    between_users: bool = False
    """Whether the neighbours are users, and not items."""

    def estimate(self, pairs: Pairs) -> Floats:
        oriented = pairs.transposed() if self.between_users else pairs
        rows = known_or_last(oriented.users, len(self._rows))
        columns = known_or_last(oriented.items, len(self.neighbours))
        order = np.argsort(rows, kind="stable")
        out = self.base.estimate(pairs)
        out[order] += average_residuals(
            rows[order],
            columns[order],
            self._rows.arrays,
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
        """New users' residuals are used with item neighbours. They get no user neighbours."""
        base = self.base.fold_in(new, trained_on)
        if self.between_users:
            return replace(self, base=base)
        new = new.take(new.pairs.items < len(self.neighbours))
        others = self.residuals.take(~np.isin(self.residuals.pairs.users, new.pairs.users))
        return replace(self, base=base, residuals=Ratings.joined(others, _residuals(base, new)))

    @cached_property
    def _rows(self) -> SparseRows:
        residuals = self.residuals.transposed() if self.between_users else self.residuals
        n_rows = int(residuals.pairs.users.max()) + 2
        return SparseRows.of_ratings(residuals, n_rows, len(self.neighbours))

    def check(self, sizes: Sizes) -> None:
        n_rows, pairs = len(self.neighbours), self.residuals.pairs
        codes = pairs.users if self.between_users else pairs.items
        shape = n_rows, self.neighbours.shape[-1]
        shaped("the neighbours", shape, self.neighbours, self.similarities)
        within("the neighbours", 0, n_rows - 1, self.neighbours, codes)
        within("the similarities", 0, LARGEST_WEIGHT, self.similarities)
        require(self.damping > 0, "the neighbours have no damping")


def _residuals(base: Factors, ratings: Ratings) -> Ratings:
    pairs = ratings.pairs
    residuals = ratings.values.clip(*base.scale) - base.predict(pairs)
    return Ratings(Pairs(pairs.users, pairs.items), residuals)
