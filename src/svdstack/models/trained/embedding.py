"""One side of a factor model: the users' vectors and biases, or the items'."""

from dataclasses import dataclass

from svdstack.features.ratings import Floats
from svdstack.features.tags import stored


@stored("Table")
@dataclass(frozen=True, eq=False)
class Embedding:
    """One row for each user (or item), and a last one for all that are unknown."""

    vectors: Floats
    biases: Floats
    looked: Floats | None = None
    """y: what looking at this row adds to a vector of the other side."""
    rated: Floats | None = None
    """x: what rating it adds, for each unit of residual."""
    variances: Floats | None = None
    """Ordered probit: this row's factor in the noise variance, and its own score variance."""

    def __len__(self) -> int:
        return len(self.biases)
