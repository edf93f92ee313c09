"""The SVD family, trained by stochastic gradient descent. docs/models.md has the formulas.

Every penalty is a multiple of `reg` and every rate a multiple of `learning_rate`, so `reg=0` is
the unpenalised model.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from svdstack.features.ratings import Dataset, Floats
from svdstack.models import sgd_trainers as trainers
from svdstack.models.estimator import Count, Estimator, FactorCount, NonNegative, Positive, Trainer
from svdstack.models.kernels.vectors import padded
from svdstack.models.search_space import Choice, Range, Uniform

Decay = Annotated[float, Field(gt=0, le=1)]


@dataclass(kw_only=True, eq=False, repr=False)
class SVD(Estimator):
    """p_u·q_i, with no penalty. Only few factors and few epochs keep it from overfitting."""

    n_factors: FactorCount = 16
    n_epochs: Count = 30
    learning_rate: Positive = 0.005
    lr_decay: Decay = 0.95
    """The learning rate is multiplied by this after each epoch."""
    init_scale: Positive = 0.02
    """The standard deviation of the starting factors."""
    solver: Literal["sgd", "batch"] = "sgd"

    biased: ClassVar[bool] = False
    _item_tables: ClassVar[int] = 1

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        solver = trainers.BatchTrainer if self.solver == "batch" else trainers.PlainTrainer
        return solver(self, data, rng)

    def penalties(self, counts: Floats) -> tuple[Floats, Floats]:
        """λ of the factors and of the bias, for rows with these numbers of ratings."""
        return np.zeros_like(counts), np.zeros_like(counts)

    def rates(self, rate: float) -> tuple[float, float, float, float]:
        """At this learning rate: η of the factors, the biases and x and y, and 1 − ηλ of x and y."""
        return rate, 0, 0, 1

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        if self.dual:
            n_users, n_items = n_items, n_users
        per_rating = 40 if self.solver == "batch" else 18
        rows = 3 * n_users + 2 * self._item_tables * n_items
        return per_rating * n_ratings + 4 * padded(self.n_factors) * rows

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return {}


@dataclass(kw_only=True, eq=False, repr=False)
class RSVD(SVD):
    """p_u·q_i, with an L2 penalty."""

    n_factors: FactorCount = 64
    learning_rate: Positive = 0.01
    reg: NonNegative = 0.05
    shrinkage: NonNegative = 1.0
    """A row with n ratings has the penalty reg × (1 + shrinkage / n)."""

    def penalties(self, counts: Floats) -> tuple[Floats, Floats]:
        return self.reg * (1 + self.shrinkage / counts), np.zeros_like(counts)


@dataclass(kw_only=True, eq=False, repr=False)
class BiasedSVD(RSVD):
    """μ + b_u + b_i + q_i·p_u."""

    learning_rate: Positive = 0.02
    shrinkage: NonNegative = 50.0
    bias_rate: Positive = 0.5
    """The biases' learning rate, as a multiple of `learning_rate`."""
    bias_reg: NonNegative = 0.1
    bias_shrinkage: NonNegative = 50.0
    """A bias with n ratings has the penalty reg × (bias_reg + bias_shrinkage / n)."""

    biased: ClassVar[bool] = True

    def penalties(self, counts: Floats) -> tuple[Floats, Floats]:
        return super().penalties(counts)[0], self.reg * (
            self.bias_reg + self.bias_shrinkage / counts
        )

    def rates(self, rate: float) -> tuple[float, float, float, float]:
        return rate, rate * self.bias_rate, 0, 1


@dataclass(kw_only=True, eq=False, repr=False)
class SVDPlusPlus(BiasedSVD):
    """μ + b_u + b_i + q_i·(p_u + |N(u)|^-½ Σ y_j). Koren, 2008."""

    solver: Literal["sgd"] = "sgd"
    implicit_rate: Positive = 0.5
    """The learning rate of y (and of ASVD's x), as a multiple of `learning_rate`."""
    implicit_reg: NonNegative = 0.05
    """Their penalty, as a multiple of `reg`."""

    _item_tables: ClassVar[int] = 2

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return trainers.SVDPlusPlusTrainer(self, data, rng)

    def rates(self, rate: float) -> tuple[float, float, float, float]:
        implicit_rate = rate * self.implicit_rate
        keep = max(0.0, 1 - implicit_rate * self.reg * self.implicit_reg)
        return rate, rate * self.bias_rate, implicit_rate, keep


@dataclass(kw_only=True, eq=False, repr=False)
class AsymmetricSVD(SVDPlusPlus):
    """μ + b_u + b_i + q_i·(|R(u)|^-½ Σ (r_uj − b_uj) x_j + |N(u)|^-½ Σ y_j). Koren, 2008."""

    implicit: Literal["all", "unrated"] = "all"
    """Whether N(u) holds the rated pairs too, or only those that were just looked at."""
    leave_out: bool = True
    """In training, leave the rating being predicted out of the sum over R(u)."""

    _item_tables: ClassVar[int] = 3

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return trainers.AsymmetricTrainer(self, data, rng)


@dataclass(kw_only=True, eq=False, repr=False)
class TimeSVDPlusPlus(SVDPlusPlus):
    """SVD++ with drifting biases and effects for windows of time. Koren, 2009."""

    time_rate: Positive = 0.3
    """The time effects' learning rate, as a multiple of `learning_rate`."""
    time_shrinkage: NonNegative = 20.0
    """An effect with n ratings has the penalty time_shrinkage / n."""

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return trainers.TimeTrainer(self, data, rng)

    def why_not(self, data: Dataset) -> str | None:
        return (
            "it needs a time for every rating and test pair"
            if data.ratings.pairs.times is None
            else None
        )

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        return super().memory(n_ratings, n_users, n_items) + 200 * n_ratings
