"""Item neighbours on the residuals of a baseline or a factor model. The dual has users'."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from svdstack.features.ids import Codes
from svdstack.features.ratings import Dataset, Floats, Ratings
from svdstack.models.descent.trainers import PlainTrainer
from svdstack.models.estimator import MAX_FACTORS, Count, Estimator, Positive, Trainer
from svdstack.models.kernels.neighbours import find_neighbours
from svdstack.models.search_space import Choice, Range, Uniform
from svdstack.models.sgd import BiasedSVD, baseline
from svdstack.models.sparse import compress
from svdstack.models.threads import Threads
from svdstack.models.trained.neighbourhood import Neighbourhood, residuals_of

_MAX_PER_USER = 1000  # ratings of one user that count towards similarities, which keeps time linear


@dataclass(kw_only=True, eq=False, repr=False)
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
