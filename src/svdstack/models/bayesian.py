"""SVD++ with implicit sets on both sides, sampled and not optimised."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from svdstack.features.ratings import Dataset
from svdstack.models.estimator import Count, Estimator, Trainer
from svdstack.models.gibbs.sampler import Chain, Sampler
from svdstack.models.kernels.sorting import count_codes
from svdstack.models.kernels.vectors import padded

MAX_LEVELS = 32
_SPARSE_BELOW = 20  # ratings for each user and item


@dataclass(kw_only=True, eq=False, repr=False)
class BayesianSVDPlusPlus(Estimator):
    """The posterior mean of b_u + b_i + p_u·q_i, by Gibbs sampling. It learns its own penalties.

    An epoch is one sweep. Times and side features are used when the data has them.
    """

    n_factors: Annotated[int, Field(ge=1, le=255)] | None = None
    """None is 31, or 15 on sparse data, where more only slow the chain down.

    A row also holds its bias, so one less than a multiple of 16 wastes nothing.
    """
    n_epochs: Count = 120
    burn_in: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """The share of the sweeps that is thrown away."""
    max_draws: Annotated[int, Field(ge=1, le=256)] = 16
    """How many draws are kept for prediction. It bounds the model's size."""
    ordered_probit: bool = False
    """Treat the ratings as ordered levels, and not as numbers with normal noise."""
    implicit: bool = True
    noise_weights: bool = True
    """Learn how noisy each user's and each item's ratings are."""
    times: bool = True

    version: ClassVar[int] = 2
    reads_history: ClassVar[bool] = True
    reads_side_features: ClassVar[bool] = True

    @property
    def purpose(self) -> str:  # type: ignore[override]
        if self.ordered_probit:
            return "The Bayesian model for ratings on a few levels, and for yes or no."
        return "SVD++ by Gibbs sampling, with times and side tables: usually the best alone."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        chain = Chain(
            n_factors=self.n_factors or (15 if data.derived(_is_sparse) else 31),
            n_sweeps=self.n_epochs,
            burn_in=self._warm_up(),
            max_draws=self.max_draws,
            ordered_probit=self.ordered_probit,
            implicit=self.implicit,
            noise_weights=self.noise_weights,
            times=self.times,
            dual=self.dual,
        )
        return Sampler(chain, data, rng)

    def _warm_up(self) -> int:
        return int(self.n_epochs * self.burn_in)

    def why_not(self, data: Dataset) -> str | None:
        if self.ordered_probit and not 2 <= (levels := data.derived(_count_levels)) <= MAX_LEVELS:
            return f"ordered probit needs 2 to {MAX_LEVELS} rating levels, and there are {levels}"
        return None

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        floats = (4 * min(self.max_draws, self.n_epochs) + 12) * padded((self.n_factors or 31) + 1)
        return 130 * n_ratings + 4 * floats * (n_users + n_items)


def _is_sparse(data: Dataset) -> bool:
    pairs = data.part_of or data.ratings.pairs
    counts = count_codes(pairs.users, data.n_users), count_codes(pairs.items, data.n_items)
    return bool(len(pairs) < _SPARSE_BELOW * sum(map(np.count_nonzero, counts)))


def _count_levels(data: Dataset) -> int:
    return len(np.unique(data.ratings.values))
