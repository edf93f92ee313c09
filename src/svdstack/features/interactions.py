"""What a competition on interactions says besides its rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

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


class Judged(NamedTuple):
    """Held-out positives among drawn negatives, as the test's pairs seem to be."""

    rows: Ratings
    """With the values 1 and 0, sorted by fold, then user, then item."""
    folds: Codes
    reason: str
