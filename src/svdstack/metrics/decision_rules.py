"""From what is expected of a row to what is submitted for it. Model files hold these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from scipy.special import expit, logit

from svdstack.arrays import Doubles, Floats
from svdstack.data.stored import (
    Sizes,
    ascending,
    require,
    shaped,
    stored,
)

SUREST = 1e-6
"""No probability is nearer than this to 0 or 1."""
_SUREST_ESTIMATE = 0.01  # A mean that was clipped to the scale is no certainty.


class Decision(Protocol):
    needs_probabilities: ClassVar[bool]

    def __call__(self, estimates: Floats, probabilities: Any) -> Floats:
        """`probabilities` has a column for each level, and may be None unless it is needed."""


@stored("Mean")
@dataclass(frozen=True, eq=False)
class Mean:
    """The estimate as it is."""

    needs_probabilities: ClassVar[bool] = False

    def __call__(self, estimates: Floats, probabilities: Any = None) -> Floats:
        return estimates


@stored("Cuts")
@dataclass(frozen=True, eq=False)
class Cuts:
    """The level between whose cuts the estimate falls. With one level, a constant."""

    levels: Floats
    cuts: Floats
    needs_probabilities: ClassVar[bool] = False

    @staticmethod
    def nearest(levels: Floats) -> Cuts:
        return Cuts(levels, (levels[1:] + levels[:-1]) / 2)

    def __call__(self, estimates: Floats, probabilities: Any = None) -> Floats:
        return self.levels[np.searchsorted(self.cuts, estimates, side="right")]

    def check(self, sizes: Sizes) -> None:
        shaped("the levels", (len(self.cuts) + 1,), self.levels)
        ascending("the cuts", self.cuts)


@stored("Bend")
@dataclass(frozen=True, eq=False)
class PiecewiseLinear:
    """A piecewise linear function of the estimate."""

    knots: Doubles
    values: Doubles
    needs_probabilities: ClassVar[bool] = False

    def __call__(self, estimates: Floats, probabilities: Any = None) -> Floats:
        return np.asarray(np.interp(estimates, self.knots, self.values), np.float32)

    def check(self, sizes: Sizes) -> None:
        shaped("the knots", self.values.shape, self.knots)
        ascending("the knots", self.knots)


@stored("Calibration")
@dataclass(frozen=True, eq=False)
class Calibration:
    """The chance of the higher level: a logistic function of the estimate's own log odds."""

    low: float
    high: float
    slope: float = 1.0
    intercept: float = 0.0
    needs_probabilities: ClassVar[bool] = False

    def log_odds(self, estimates: Floats) -> Doubles:
        shares = ((estimates.astype(np.float64) - self.low) / (self.high - self.low)).clip(0, 1)
        return np.asarray(logit(_SUREST_ESTIMATE + (1 - 2 * _SUREST_ESTIMATE) * shares))

    def __call__(self, estimates: Floats, probabilities: Any = None) -> Floats:
        chance = expit(self.slope * self.log_odds(estimates) + self.intercept)
        return np.asarray(chance.clip(SUREST, 1 - SUREST), np.float32)

    def check(self, sizes: Sizes) -> None:
        require(self.low < self.high and self.slope > 0, "a calibration falls")


@stored("Median")
@dataclass(frozen=True, eq=False)
class Median:
    levels: Floats
    needs_probabilities: ClassVar[bool] = True

    def __call__(self, estimates: Floats, probabilities: Any) -> Floats:
        return np.asarray(self.levels[(probabilities[:, :-1].cumsum(axis=1) < 0.5).sum(axis=1)])


@stored("Mode")
@dataclass(frozen=True, eq=False)
class Mode:
    """The likeliest level, once each chance is weighted. F1 gains by favouring rare levels."""

    levels: Floats
    weights: Doubles
    needs_probabilities: ClassVar[bool] = True

    def __call__(self, estimates: Floats, probabilities: Any) -> Floats:
        return np.asarray(self.levels[(probabilities * self.weights).argmax(axis=1)])
