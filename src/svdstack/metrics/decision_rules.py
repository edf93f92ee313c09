"""Decision rules: from a row's expected rating to the value that is submitted for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from scipy.special import expit, logit

from svdstack.arrays import Doubles, Floats
from svdstack.data.stored import Sizes, ascending, require, shaped, stored

MIN_PROBABILITY = 1e-6
"""No probability is nearer than this to 0 or 1."""
_ESTIMATE_MARGIN = 0.01  # The same for an estimate, which may have been clipped to the scale.


class Decision(Protocol):
    needs_probabilities: ClassVar[bool]

    def __call__(self, estimates: Floats, probabilities: Floats | None) -> Floats:
        """`probabilities` are the class probabilities, or None for a rule that needs none."""


@stored("Mean")
@dataclass(frozen=True, eq=False)
class Mean:
    """The estimate as it is."""

    needs_probabilities: ClassVar[bool] = False

    def __call__(self, estimates: Floats, probabilities: Floats | None = None) -> Floats:
        return estimates


@stored("Cuts")
@dataclass(frozen=True, eq=False)
class Cuts:
    """Thresholds that give each range of the estimate a level. With one level, a constant."""

    levels: Floats
    cuts: Floats
    needs_probabilities: ClassVar[bool] = False

    @staticmethod
    def nearest(levels: Floats) -> Cuts:
        return Cuts(levels, (levels[1:] + levels[:-1]) / 2)

    def __call__(self, estimates: Floats, probabilities: Floats | None = None) -> Floats:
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

    def __call__(self, estimates: Floats, probabilities: Floats | None = None) -> Floats:
        return np.asarray(np.interp(estimates, self.knots, self.values), np.float32)

    def check(self, sizes: Sizes) -> None:
        shaped("the knots", self.values.shape, self.knots)
        ascending("the knots", self.knots)


@stored("Calibration")
@dataclass(frozen=True, eq=False)
class Calibration:
    """The probability of the higher level: a logistic function of the estimate's log odds."""

    low: float
    high: float
    slope: float = 1.0
    intercept: float = 0.0
    needs_probabilities: ClassVar[bool] = False

    def log_odds(self, estimates: Floats) -> Doubles:
        shares = ((estimates.astype(np.float64) - self.low) / (self.high - self.low)).clip(0, 1)
        return np.asarray(logit(_ESTIMATE_MARGIN + (1 - 2 * _ESTIMATE_MARGIN) * shares))

    def __call__(self, estimates: Floats, probabilities: Floats | None = None) -> Floats:
        probability = expit(self.slope * self.log_odds(estimates) + self.intercept)
        return np.asarray(probability.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY), np.float32)

    def check(self, sizes: Sizes) -> None:
        require(self.low < self.high and self.slope > 0, "a calibration falls")


@stored("Median")
@dataclass(frozen=True, eq=False)
class Median:
    """The median of the class probabilities, which is best for the absolute error."""

    levels: Floats
    needs_probabilities: ClassVar[bool] = True

    def __call__(self, estimates: Floats, probabilities: Floats | None) -> Floats:
        assert probabilities is not None
        return np.asarray(self.levels[(probabilities[:, :-1].cumsum(axis=1) < 0.5).sum(axis=1)])


@stored("Mode")
@dataclass(frozen=True, eq=False)
class Mode:
    """The level with the highest weighted probability. F1 gains by favouring rare levels."""

    levels: Floats
    weights: Doubles
    needs_probabilities: ClassVar[bool] = True

    def __call__(self, estimates: Floats, probabilities: Floats | None) -> Floats:
        assert probabilities is not None
        return np.asarray(self.levels[(probabilities * self.weights).argmax(axis=1)])
