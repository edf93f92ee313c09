"""What a blend needs of a stacker, and what fitting one gives."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from svdstack.features.ratings import Floats
from svdstack.features.tags import stored
from svdstack.metrics.metric import Metric


class Stacker(Protocol):
    """Turns the members' predictions, a column each, and the rows' meta-features into one."""

    @property
    def scale(self) -> tuple[float, float]:
        """What its estimates are clipped to."""

    @property
    def sole_member(self) -> int | None:
        """The member that it passes on as it is, if that is all that it does."""

    def estimate(self, predictions: Floats, meta: Floats) -> Floats: ...


class Referee(Protocol):
    """Says how good estimates of all the held-out rows are."""

    metric: Metric

    def score(self, estimates: Floats) -> float: ...


@stored("Stacking")
@dataclass(frozen=True, eq=False)
class Stacking:
    """A stacker, and what it makes of rows that it did not learn from."""

    stacker: Stacker
    weights: NDArray[np.float64]
    """Each member's weight for a typical pair."""
    cv_predictions: Floats
    scores: dict[str, float]
    """Those of the stackers that were tried, by name."""
