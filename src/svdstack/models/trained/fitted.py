"""What training leaves behind: arrays that predict, whatever model made them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Self

import numpy as np

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats, Pairs, Ratings

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-1e30, 1e30)


@dataclass(frozen=True, eq=False)
class Fitted(ABC):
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
