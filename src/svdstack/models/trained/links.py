"""How a factor model's score becomes a rating."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from svdstack.features.ratings import Floats
from svdstack.features.tags import stored


@stored("Link")
@dataclass(frozen=True, eq=False)
class Link:
    """From a score to a rating: `offset + slope × score`."""

    offset: float
    slope: float

    def __call__(self, scores: Floats, variances: Floats | None) -> Floats:
        return np.float32(self.offset) + np.float32(self.slope) * scores


@stored("OrderedLink")
@dataclass(frozen=True, eq=False)
class OrderedLink:
    """The expected level, when a score plus normal noise falls between the cuts."""

    levels: NDArray[np.float64]
    cuts: NDArray[np.float64]

    def __call__(self, scores: Floats, variances: Floats | None) -> Floats:
        spread = np.float32(1) if variances is None else np.sqrt(variances)
        ratings = np.full(scores.shape, self.levels[0], np.float32)
        for step, cut in zip(np.diff(self.levels), self.cuts, strict=True):
            ratings += np.float32(step) * ndtr((scores - np.float32(cut)) / spread)
        return ratings
