"""The estimators of the SVD family: their settings, penalties and learning rates.

Every penalty is a multiple of `reg` and every rate a multiple of `learning_rate`, so `reg=0` is the
unpenalised model. docs/models.md has the update rules.
"""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import padded
from svdstack.models.estimator import RatingEstimator, Trainer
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
from svdstack.models.svd.time_trainer import TimeTrainer
from svdstack.models.svd.trainers import Rates


@with_settings
class SVD(RatingEstimator):
    """Matrix factorisation with no penalty. Only small starting factors and few epochs limit it.

        r̂_ui = p_u·q_i

    Source: Funk, 2006, "Netflix Update: Try This at Home", without its regularisation.

    Settings:
        n_factors: The length of each user's and each item's vector.
        learning_rate: The first epoch's step size, for ratings scaled to a variance of 1.
        lr_decay: SGD's learning rate is multiplied by this after each epoch. With None it
            falls to an eighth over all the epochs.
        init_scale: The standard deviation of the starting factors.
        solver: "sgd", or "batch" for full-batch gradient descent with momentum.
    """

    n_factors: FactorCount = 32
    n_epochs: Count = 25
    learning_rate: Positive = 0.013
    lr_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    init_scale: Positive = 0.008
    solver: Literal["sgd", "batch"] = "sgd"

    version: ClassVar[int] = 2
    biased: ClassVar[bool] = False
    _item_tables: ClassVar[int] = 1  # how many of q, y and x it has
    purpose = "Plain factors, with no penalty: a baseline."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        solver = trainers.BatchTrainer if self.solver == "batch" else trainers.PlainTrainer
        return solver(self, data, rng)

    def penalties(self, counts: Floats) -> tuple[Floats, Floats]:
        """λ of the factors and of the bias, for rows with these numbers of ratings."""
        return np.zeros_like(counts), np.zeros_like(counts)

    def rates(self, rate: float, n_decays: float) -> Rates:
        """The learning rates of an epoch whose base rate is `rate`.

        `n_decays` is how many of the epoch's steps apply the penalty to a typical y_j.
        """
        return Rates(rate)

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
    """Regularised SVD: matrix factorisation with an L2 penalty.

        r̂_ui = p_u·q_i

    Source: Paterek, 2007, "Improving regularized singular value decomposition for collaborative
    filtering", after Funk, 2006.

    Settings:
        reg: The L2 penalty in each step. All other penalties are multiples of it.
        shrinkage: More penalty where ratings are few: the factors of a user or an item with n
            ratings have the penalty reg × (1 + shrinkage / n).
    """

    n_factors: FactorCount = 64
    learning_rate: Positive = 0.03
    init_scale: Positive = 0.02
    reg: NonNegative = 0.05
    shrinkage: NonNegative = 0.5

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
    """Matrix factorisation with the mean rating μ, and a bias for each user and item.

        r̂_ui = μ + b_u + b_i + q_i·p_u

    Source: Koren, Bell and Volinsky, 2009, "Matrix factorization techniques for recommender
    systems".

    Settings:
        bias_rate: The biases' learning rate, as a multiple of `learning_rate`.
        bias_reg: The penalty on the biases, as a multiple of `reg`.
        bias_shrinkage: More penalty where ratings are few: a bias with n ratings has the
            penalty reg × (bias_reg + bias_shrinkage / n).
    """

    learning_rate: Positive = 0.045
    shrinkage: NonNegative = 40.0
    bias_rate: Positive = 0.7
    bias_reg: NonNegative = 0.1
    bias_shrinkage: NonNegative = 50.0

    biased: ClassVar[bool] = True
    purpose = "Factors and biases: quick, and a sound start."

    def penalties(self, counts: Floats) -> tuple[Floats, Floats]:
        factors, _ = super().penalties(counts)
        return factors, _penalty(self.reg, self.bias_reg, self.bias_shrinkage, counts)

    def rates(self, rate: float, n_decays: float) -> Rates:
        return Rates(rate, rate * self.bias_rate)

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return super().search_space(data) | {
            "learning_rate": Uniform(0.02, 0.07, log=True),
            "shrinkage": Uniform(5, 100, log=True),
            "bias_rate": Uniform(0.3, 2, log=True),
        }


@with_settings
class SVDPlusPlus(BiasedSVD):
    """SVD++: biased matrix factorisation that also learns from which items a user has seen.

        r̂_ui = μ + b_u + b_i + q_i·(p_u + |N(u)|^-½ Σ y_j)

    The sum is over N(u), the items that u has rated or has in `history`.

    Source: Koren, 2008, "Factorization meets the neighborhood: a multifaceted collaborative
    filtering model".

    Settings:
        implicit_rate: The learning rate of the implicit factors (y, and Asymmetric-SVD's x),
            as a multiple of `learning_rate`.
        implicit_reg: Their penalty is reg × implicit_reg / √m, where m is how often an epoch
            applies it to a typical y_j.
        solver: Only "sgd".
    """

    learning_rate: Positive = 0.02
    init_scale: Positive = 0.012
    reg: NonNegative = 0.045
    shrinkage: NonNegative = 25.0
    bias_rate: Positive = 1.0
    solver: Literal["sgd"] = "sgd"
    implicit_rate: Positive = 1.5
    implicit_reg: NonNegative = 3.0

    reads_history: ClassVar[bool] = True
    _item_tables: ClassVar[int] = 2
    purpose = "Factors, biases, and what the user looked at."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return trainers.SVDPlusPlusTrainer(self, data, rng)

    def rates(self, rate: float, n_decays: float) -> Rates:
        implicit_rate = rate * self.implicit_rate
        penalty = self.reg * self.implicit_reg / n_decays**0.5
        decay = max(0.0, 1 - implicit_rate * penalty)
        return Rates(rate, rate * self.bias_rate, implicit_rate, decay)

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
    """Asymmetric-SVD: a user has no factors of their own, and is described by their items.

        r̂_ui = μ + b_u + b_i + q_i·(|R(u)|^-½ Σ (r_uj − b_uj) x_j + |N(u)|^-½ Σ y_j)

    The first sum is over R(u), the items that u has rated, with b_uj = μ + b_u + b_j. The second is
    over N(u), which adds their items in `history`.

    Source: Koren, 2008, "Factorization meets the neighborhood: a multifaceted collaborative
    filtering model".

    Settings:
        implicit: With "all", N(u) includes the rated items. With "unrated" it has only the
            others.
        leave_out: In training, leave the rating being predicted out of the sum over R(u).
    """

    implicit_rate: Positive = 1.2
    implicit: Literal["all", "unrated"] = "all"
    leave_out: bool = True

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
    """SVD++ with biases that change over time. It needs a time for every row.

        r̂_ui(t) = μ + b_u(t) + b_i(t) + q_i·(p_u + |N(u)|^-½ Σ y_j)
        b(t) = b + α sign(t − t̄) |t − t̄|^0.4 + Σ b_w

    t̄ is the mean time of the user's or item's ratings. The b_w are the effects of the windows that
    contain t, which are from two minutes to half a year long.

    Source: after Koren, 2009, "Collaborative filtering with temporal dynamics".

    Settings:
        time_rate: The time effects' learning rate, as a multiple of `learning_rate`.
        time_shrinkage: A time effect with n ratings has the penalty time_shrinkage / n.
    """

    time_rate: Positive = 0.1
    time_shrinkage: NonNegative = 40.0

    purpose = "SVD++ with drift and effects of the day. It needs times."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return TimeTrainer(self, data, rng, self.time_rate, self.time_shrinkage)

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
