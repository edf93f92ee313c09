"""What a competition on interactions says besides its rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from svdstack.features.ids import Codes
from svdstack.features.ratings import Pairs, Ratings
from svdstack.features.tags import stored


@stored("Implicit")
@dataclass(frozen=True)
class Implicit:
    """The training rows are positives. Their values are counts, or with `liked_from` ratings."""

    liked_from: float | None = None
    """Only ratings from this one up are positives."""
    allow_seen: bool = False
    """A user's list may hold items that they already have."""
    positive_share: float | None = None
    """Of each user's test pairs, by the organiser's word."""


@stored("Audience")
@dataclass(frozen=True, eq=False)
class Audience:
    """The users who are to get lists."""

    users: Codes
    """Each once, in the submission's order."""
    answers: Pairs | None = None
    """For scoring only: distinct positives. An item that training lacks has a code beyond all."""
    grades: NDArray[np.float64] | None = None
    """How relevant each of the `answers` is, if they differ. NDCG goes by them."""


@stored("Mixture")
@dataclass(frozen=True, eq=False)
class Mixture:
    """What a test file's pairs seem to be made of."""

    share: float
    """Of true pairs."""
    by_popularity: bool
    n_pairs: int
    group: int | None
    """How many pairs each user has, if all have the same number."""
    is_told: bool
    weights: NDArray[np.float64] | None = None
    """Each item's chance in a false pair, if that is not simply even or by popularity."""
    pool: NDArray[np.bool_] | None = None
    """The items that the test's pairs are limited to, if they are."""
    source: Literal["drawn", "new items", "rated"] = "drawn"
    """With `new items` no pair's item has a row, and with `rated` a false pair is one disliked."""
    how: str = ""
    """Those three in words, if any is set."""

    @property
    def n_positives(self) -> float:
        return self.share * self.n_pairs

    @property
    def positives_each(self) -> int | None:
        return self.group and max(1, round(self.share * self.group))


class Judged(NamedTuple):
    """Held-out positives among drawn negatives, as the test's pairs seem to be."""

    rows: Ratings
    """With the values 1 and 0, sorted by fold, then user, then item."""
    folds: Codes
    reason: str
