"""Trained models that are made of others."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.features.tags import stored
from svdstack.metrics.scales import TrainingScale, from_scale, pairs_on, ratings_on
from svdstack.models.trained.fitted import Fitted


@stored("Rescaled")
@dataclass(frozen=True, eq=False)
class Rescaled(Fitted):
    """A model that was trained on another scale, and here takes and gives ratings."""

    inner: Fitted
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
class Averaged(Fitted):
    """One model, trained from several seeds."""

    parts: tuple[Fitted, ...]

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
