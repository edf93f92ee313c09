"""The SVD family, trained by stochastic gradient descent. docs/models.md has the formulas.

Every penalty is a multiple of `reg` and every rate a multiple of `learning_rate`, so `reg=0` is
the unpenalised model.
"""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import padded
from svdstack.models.estimator import Estimator, Trainer
from svdstack.models.parameters import (
    Choice,
    Count,
    FactorCount,
    NonNegative,
    Positive,
    Range,
    Uniform,
    with_settings,
)
from svdstack.models.svd import trainers
from svdstack.models.svd.factors import Factors
from svdstack.models.svd.trainers import Rates


@with_settings
class SVD(Estimator):
    """p_u·q_i, with no penalty. Only a small start and few epochs keep it from overfitting."""

    n_factors: FactorCount = 32
    n_epochs: Count = 25
    learning_rate: Positive = 0.013
    lr_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """SGD's learning rate is multiplied by this after each epoch. None ends it at an eighth."""
    init_scale: Positive = 0.008
    """The standard deviation of the starting factors."""
    solver: Literal["sgd", "batch"] = "sgd"

    biased: ClassVar[bool] = False
    _item_tables: ClassVar[int] = 1
    purpose = "Plain factors, with no penalty: a baseline."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        solver = trainers.BatchTrainer if self.solver == "batch" else trainers.PlainTrainer
        return solver(self, data, rng)

    def penalties(self, counts: Floats) -> tuple[Floats, Floats]:
        """λ of the factors and of the bias, for rows with these numbers of ratings."""
        return np.zeros_like(counts), np.zeros_like(counts)

    def rates(self, rate: float, shrinkings: float) -> Rates:
        return rate, 0, 0, 1

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        if self.dual:
            n_users, n_items = n_items, n_users
        per_rating = 40 if self.solver == "batch" else 18
        rows = 3 * n_users + 2 * self._item_tables * n_items
        return per_rating * n_ratings + 4 * padded(self.n_factors) * rows

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return {
            "n_factors": Choice((32, 64, 128)),
            "learning_rate": Uniform(0.004, 0.025, log=True),
            "init_scale": Uniform(0.003, 0.05, log=True),
        }


@with_settings
class RSVD(SVD):
    """p_u·q_i, with an L2 penalty."""

    n_factors: FactorCount = 64
    learning_rate: Positive = 0.03
    init_scale: Positive = 0.02
    reg: NonNegative = 0.05
    shrinkage: NonNegative = 0.5
    """A row with n ratings has the penalty reg × (1 + shrinkage / n)."""

    purpose = "Factors with an L2 penalty."

    def penalties(self, counts: Floats) -> tuple[Floats, Floats]:
        return _penalty(self.reg, 1, self.shrinkage, counts), np.zeros_like(counts)

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return super().search_space(data) | {
            "learning_rate": Uniform(0.008, 0.05, log=True),
            "reg": Uniform(0.02, 0.13, log=True),
        }


@with_settings
class BiasedSVD(RSVD):
    """μ + b_u + b_i + q_i·p_u."""

    learning_rate: Positive = 0.045
    shrinkage: NonNegative = 40.0
    bias_rate: Positive = 0.7
    """The biases' learning rate, as a multiple of `learning_rate`."""
    bias_reg: NonNegative = 0.1
    bias_shrinkage: NonNegative = 50.0
    """A bias with n ratings has the penalty reg × (bias_reg + bias_shrinkage / n)."""

    biased: ClassVar[bool] = True
    purpose = "Factors and biases: quick, and a sound start."

    def penalties(self, counts: Floats) -> tuple[Floats, Floats]:
        factors, _ = super().penalties(counts)
        return factors, _penalty(self.reg, self.bias_reg, self.bias_shrinkage, counts)

    def rates(self, rate: float, shrinkings: float) -> Rates:
        return rate, rate * self.bias_rate, 0, 1

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return super().search_space(data) | {
            "learning_rate": Uniform(0.02, 0.07, log=True),
            "shrinkage": Uniform(5, 100, log=True),
            "bias_rate": Uniform(0.3, 2, log=True),
        }


@with_settings
class SVDPlusPlus(BiasedSVD):
    """μ + b_u + b_i + q_i·(p_u + |N(u)|^-½ Σ y_j). Koren, 2008."""

    learning_rate: Positive = 0.02
    init_scale: Positive = 0.012
    reg: NonNegative = 0.045
    shrinkage: NonNegative = 25.0
    bias_rate: Positive = 1.0
    solver: Literal["sgd"] = "sgd"
    implicit_rate: Positive = 1.5
    """The learning rate of y (and of ASVD's x), as a multiple of `learning_rate`."""
    implicit_reg: NonNegative = 3.0
    """Their penalty is reg × implicit_reg / √m, where an epoch applies it m times to a y_j."""

    reads_history: ClassVar[bool] = True
    _item_tables: ClassVar[int] = 2
    purpose = "Factors, biases, and what the user looked at."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return trainers.SVDPlusPlusTrainer(self, data, rng)

    def rates(self, rate: float, shrinkings: float) -> Rates:
        implicit_rate = rate * self.implicit_rate
        penalty = self.reg * self.implicit_reg / shrinkings**0.5
        return rate, rate * self.bias_rate, implicit_rate, max(0.0, 1 - implicit_rate * penalty)

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return super().search_space(data) | {
            "learning_rate": Uniform(0.01, 0.03, log=True),
            "init_scale": Uniform(0.004, 0.04, log=True),
            "reg": Uniform(0.02, 0.11, log=True),
            "bias_rate": Uniform(0.4, 2.5, log=True),
            "implicit_rate": Uniform(0.5, 4, log=True),
            "implicit_reg": Uniform(1.5, 8, log=True),
        }


@with_settings
class AsymmetricSVD(SVDPlusPlus):
    """μ + b_u + b_i + q_i·(|R(u)|^-½ Σ (r_uj − b_uj) x_j + |N(u)|^-½ Σ y_j). Koren, 2008."""

    implicit_rate: Positive = 1.2
    implicit: Literal["all", "unrated"] = "all"
    """Whether N(u) holds the rated pairs too, or only those that were just looked at."""
    leave_out: bool = True
    """In training, leave the rating being predicted out of the sum over R(u)."""

    _item_tables: ClassVar[int] = 3
    purpose = "A user is only what they rated: good where users have few ratings."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return trainers.AsymmetricTrainer(self, data, rng, self.implicit, self.leave_out)

    def search_space(self, data: Dataset) -> dict[str, Range]:
        space = super().search_space(data) | {"implicit_rate": Uniform(0.4, 2.5, log=True)}
        del space["shrinkage"]  # it makes no measurable difference without p_u
        if len(data.history):
            space["implicit"] = Choice(("all", "unrated"))
        return space


@with_settings
class TimeSVDPlusPlus(SVDPlusPlus):
    """SVD++ with drifting biases and effects for windows of time. Koren, 2009."""

    time_rate: Positive = 0.1
    """The time effects' learning rate, as a multiple of `learning_rate`."""
    time_shrinkage: NonNegative = 40.0
    """An effect with n ratings has the penalty time_shrinkage / n."""

    purpose = "SVD++ with drift and effects of the day. It needs times."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return trainers.TimeTrainer(self, data, rng, self.time_rate, self.time_shrinkage)

    def why_not(self, data: Dataset) -> str | None:
        if data.ratings.pairs.times is None:
            return "it needs a time for every rating and test pair"
        return None

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        return super().memory(n_ratings, n_users, n_items) + 200 * n_ratings

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return super().search_space(data) | {
            "time_rate": Uniform(0.03, 1, log=True),
            "time_shrinkage": Uniform(3, 100, log=True),
        }


def _penalty(reg: float, base: float, shrinkage: float, counts: Floats) -> Floats:
    return (reg * (base + shrinkage / counts)).astype(np.float32)


def baseline(data: Dataset) -> Factors:
    """μ + b_u + b_i alone, for the models that work on its residuals."""
    trainer = trainers.PlainTrainer(
        BiasedSVD(n_factors=0, lr_decay=0.8), data, np.random.default_rng(0)
    )
    with Threads(1) as threads:
        for _ in range(12):
            trainer.advance(threads)
    return trainer.snapshot()
