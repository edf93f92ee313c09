"""What a fitted member of an ensemble is: a scorer of rows, or a retriever of items."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.arrays import Bounds, Codes, Floats
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.stored import Sizes, require, stored
from svdstack.metrics.metric import TrainingScale, from_scale, pairs_on, ratings_on


class Role(Enum):
    """What a member does. A run trains its members in this order."""

    RETRIEVER = "retriever"
    """Trained on interactions. It proposes candidates for a query, and scores given items."""
    SCORER = "scorer"
    """Trained on ratings. It predicts a number for each row."""
    RERANKER = "re-ranker"
    """Trained on held-out rows, with their features and the other members' predictions."""


@dataclass(frozen=True, eq=False)
class Scorer(ABC):
    """A trained model over codes. A code that it has not seen stands for a new user or item."""

    scale: Bounds
    """The lowest and the highest training rating."""

    @abstractmethod
    def estimate(self, pairs: Pairs) -> Floats:
        """Predictions before clipping."""

    @abstractmethod
    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        """A model for which the users in `new` have those ratings, in place of their old ones."""

    def predict(self, pairs: Pairs) -> Floats:
        return self.estimate(pairs).clip(*self.scale)

    def transposed(self) -> Self:
        """The same model with users and items swapped, if its dual is trained that way."""
        raise NotImplementedError

    def similar(self, item: int) -> Floats | None:
        """For each item's code, how much it is like this one, if the model has a view."""
        return None

    def factors(self, users: Codes, items: Codes) -> tuple[Floats, Floats] | None:
        """For each side a row for each code, its bias first, if the model has such a form.

        The two biases and the inner product of the rest add up to the model's score.
        """
        return None

    @property
    def reads_context(self) -> bool:
        return False

    @property
    def columns_read(self) -> frozenset[str]:
        """The columns of context, and TIME, on which its predictions depend."""
        return frozenset()

    def importances(self) -> dict[str, float]:
        """Each feature's share in the fit, the largest first, for a model that has features."""
        return {}

    @property
    def nbytes(self) -> int:
        return _nbytes(self)


def _nbytes(value: Any) -> int:
    if is_dataclass(value):
        return sum(_nbytes(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, tuple | dict):
        return sum(map(_nbytes, value.values() if isinstance(value, dict) else value))
    return 0 if isinstance(value, np.generic) else int(getattr(value, "nbytes", 0))


class Top(NamedTuple):
    """A row for each user, best first. A row that runs out is filled with the item -1 and 0."""

    items: Codes
    scores: Floats


@dataclass(frozen=True, eq=False)
class Retriever(Scorer):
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


@stored("Rescaled")
@dataclass(frozen=True, eq=False)
class Rescaled(Scorer):
    """A model that was trained on another scale, and here takes and gives ratings."""

    inner: Scorer
    trained_on: TrainingScale

    def estimate(self, pairs: Pairs) -> Floats:
        estimates = self.inner.estimate(pairs_on(pairs, self.trained_on))
        return np.asarray(from_scale(estimates, self.trained_on))

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        both = (ratings_on(ratings, self.trained_on) for ratings in (new, trained_on))
        return replace(self, inner=self.inner.fold_in(*both))

    @property
    def columns_read(self) -> frozenset[str]:
        return self.inner.columns_read

    @property
    def reads_context(self) -> bool:
        return self.inner.reads_context

    def similar(self, item: int) -> Floats | None:
        return self.inner.similar(item)

    def factors(self, users: Codes, items: Codes) -> tuple[Floats, Floats] | None:
        return self.inner.factors(users, items)

    def importances(self) -> dict[str, float]:
        return self.inner.importances()


@stored("Averaged")
@dataclass(frozen=True, eq=False)
class Averaged(Scorer):
    """One model, trained from several seeds."""

    parts: tuple[Scorer, ...]

    def estimate(self, pairs: Pairs) -> Floats:
        return average([part.predict(pairs) for part in self.parts])

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        return replace(self, parts=tuple(part.fold_in(new, trained_on) for part in self.parts))

    def similar(self, item: int) -> Floats | None:
        return self.parts[0].similar(item)

    def factors(self, users: Codes, items: Codes) -> tuple[Floats, Floats] | None:
        return side_by_side([part.factors(users, items) for part in self.parts])

    @property
    def reads_context(self) -> bool:
        return self.parts[0].reads_context

    @property
    def columns_read(self) -> frozenset[str]:
        return frozenset(name for part in self.parts for name in part.columns_read)

    def check(self, sizes: Sizes) -> None:
        require(self.parts, "there is nothing to average")


def average(predictions: list[Floats]) -> Floats:
    """Summed in 64 bits, so that it never leaves the range of what is averaged."""
    if len(predictions) == 1:
        return predictions[0]
    return np.asarray(np.mean(predictions, axis=0, dtype=np.float64), np.float32)


def side_by_side(models: list[tuple[Floats, Floats] | None]) -> tuple[Floats, Floats] | None:
    """The factors whose score is the mean of these models'."""
    if not (known := list(filter(None, models))):
        return None
    users, items = (
        np.column_stack(
            [average([t[:, 0] for t in side]), *(t[:, 1:] / len(side) ** 0.5 for t in side)]
        )
        for side in zip(*known, strict=True)
    )
    return users, items
