"""How the test pairs differ from a random sample of the training ratings."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from svdstack.arrays import Codes
from svdstack.data.interactions import Pairs

MOSTLY = 0.9
NOTABLY_COLD = 0.05

Timing = Literal["later", "later for each user", "mixed", "order", "unknown"]
"""When the test rows happened. With `order`, the training rows' times are only their order."""


@dataclass(frozen=True)
class Resemblance:
    has_test: bool = False
    cold: dict[str, float] = field(default_factory=dict)
    """For `user` and `item`, the share of test rows whose id has no rating."""
    extra_cold: dict[str, float] = field(default_factory=dict)
    """`cold` minus the share in a random holdout, which also takes some ids' only rating."""
    later_overall: bool = False
    later_for_each_user: bool = False

    def is_cold(self, side: str) -> bool:
        return self.extra_cold.get(side, 0) >= NOTABLY_COLD

    def best_scheme(self) -> tuple[Literal["random", "time", "user", "item"], str]:
        """The scheme that resembles the test file, and why."""
        if not self.has_test:
            return "random", "there is no test file to resemble"
        if self.later_overall:
            return "time", "the test pairs are later than the training ratings"
        side: Literal["user", "item"] = "user"
        if self.extra_cold["item"] > self.extra_cold["user"]:
            side = "item"
        if self.later_for_each_user and self.extra_cold[side] < 0.5:
            return "time", "each user's test pairs are later than their training ratings"
        if self.is_cold(side):
            return side, f"{self.cold[side]:.0%} of the test rows have a new {side}"
        return "random", "the test pairs look like a random sample of the ratings"


def compare_to_training(test: Pairs | None, rated: Pairs) -> Resemblance:
    """Compare the test pairs with `rated`, whose codes must run from 0 with no gap."""
    if test is None:
        return Resemblance()
    cold, extra_cold = {}, {}
    for side, asked, known in (
        ("user", test.users, rated.users),
        ("item", test.items, rated.items),
    ):
        counts = _counts(known)
        cold[side] = float(np.mean(asked >= len(counts)))
        by_chance = np.count_nonzero(counts == 1) / len(known)
        # Two standard errors, so that a few rows of a small test file decide nothing.
        excess = cold[side] - by_chance
        is_real = excess > 2 * np.sqrt(cold[side] * (1 - cold[side]) / len(asked))
        extra_cold[side] = excess / (1 - by_chance) if is_real else 0.0
    return Resemblance(True, cold, extra_cold, *_lateness(test, rated))


def timing_of(test: Pairs, rated: Pairs) -> Timing:
    """When the test rows happened relative to training, judged by users and times alone."""
    if test.times is None or rated.times is None:
        return "unknown"
    overall, for_each_user = _lateness(test, rated)
    return "later" if overall else "later for each user" if for_each_user else "mixed"


def _counts(codes: Codes) -> np.ndarray:
    """Like `np.bincount`, which would first copy all the codes to 64 bits."""
    counts = np.zeros(codes.max() + 1, np.int64)
    for part in np.array_split(codes, len(codes) // 4_000_000 + 1):
        counts += np.bincount(part, minlength=len(counts))
    return counts


def _lateness(test: Pairs, rated: Pairs) -> tuple[bool, bool]:
    """Whether the test pairs come last: overall, and for each user.

    Coarse times tie, so a random sample is often "not earlier" too. Each share is therefore
    set against the same share among the training ratings.
    """
    if test.times is None or rated.times is None:
        return False, False

    def stands_out(in_test: np.ndarray, in_training: np.ndarray) -> bool:
        if not len(in_test) or not len(in_training):
            return False
        return bool(in_test.mean() > MOSTLY and 1 - in_test.mean() < (1 - in_training.mean()) / 4)

    end = np.quantile(rated.times, 0.99)
    counts = _counts(rated.users)
    last = np.full(len(counts), -np.inf)
    np.maximum.at(last, rated.users, rated.times)
    known = test.take(test.users < len(last))
    assert known.times is not None
    is_last = (rated.times >= last[rated.users])[(counts > 1)[rated.users]]
    return (
        stands_out(test.times >= end, rated.times >= end),
        stands_out(known.times >= last[known.users], is_last),
    )
