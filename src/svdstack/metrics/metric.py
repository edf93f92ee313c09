"""A metric as a value: its function, its direction, and the scale that members train on."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.fingerprints import fingerprint

if TYPE_CHECKING:  # `--help` imports this module, and pandas is slow to load.
    from svdstack.data.interactions import Dataset, Pairs, Ratings

F = TypeVar("F", bound=np.floating)
Numbers = NDArray[np.floating]
TrainingScale = Literal["linear", "log1p"]
Submits = Literal["number", "mean", "level", "probability", "list"]
MAX_LENGTH = 1_000
_LARGEST_LOG = 80.0  # float32 overflows soon after


@dataclass(frozen=True)
class Metric:
    """What a competition is scored by, such as `Metric("mape", mean_absolute_percentage_error)`.

    `function(truth, submitted)` takes two arrays. `submits` says what the second one holds:

    - `"number"`: whatever number scores best, which is learnt out of fold;
    - `"mean"`: the expected rating as it is, which is best for squared errors;
    - `"level"`: one of the training ratings' values;
    - `"probability"`: the probability of the higher of two levels. The truth is then 0 or 1.
    - `"list"`: `length` items for each user. Then `function(hits, positives)` gets a row of
      booleans for each user's list, and their numbers of positives, and gives each user's score.

    With `scale="log1p"` members train on log(1 + rating). The function still gets ratings.
    """

    name: str
    function: Callable[..., float | NDArray[np.floating]]
    higher_is_better: bool = False
    submits: Submits = "number"
    scale: TrainingScale = "linear"
    label: str = ""
    """How tables show it, if not by its name."""
    two_levels: bool = False
    """Whether it needs exactly two levels, which the function then gets as 0 and 1."""
    length: int = 10
    """The number of items in a list."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.@ -]{0,39}", self.name):
            raise InputError(f"{self.name!r} cannot name a metric. Use up to 40 letters or digits.")
        if not callable(self.function):
            raise InputError(f"The metric {self.name} needs a function(truth, submitted).")
        for field, kind in (("submits", Submits), ("scale", TrainingScale)):
            if getattr(self, field) not in get_args(kind):
                choices = ", ".join(map(repr, get_args(kind)))
                raise InputError(f"The metric {self.name}: {field} must be one of {choices}.")
        if not isinstance(self.length, int) or not 1 <= self.length <= MAX_LENGTH:
            raise InputError(
                f"The metric {self.name}: a list must have from 1 to {MAX_LENGTH:,} items."
            )

    @property
    def info(self) -> MetricInfo:
        return MetricInfo(self.name, self.higher_is_better, self.label)

    @cached_property
    def key(self) -> tuple[str, ...]:
        """What identifies it in the cache keys of the results that depend on it."""
        code = self.function.__name__ if self._is_ours else fingerprint(self.function)
        options = self.higher_is_better, self.submits, self.scale, self.two_levels, self.length
        return self.name, code, repr(options)

    @property
    def _is_ours(self) -> bool:
        return getattr(self.function, "__module__", "").startswith("svdstack.")

    @property
    def needs_groups(self) -> bool:
        """Whether it scores the whole order of given candidates, and no top-N list."""
        return self.name == "gauc" and self._is_ours

    @property
    def is_binary(self) -> bool:
        return self.two_levels or self.submits == "probability"


@dataclass(frozen=True)
class MetricInfo:
    """What a run's record keeps of its metric: enough to label scores and put them in order."""

    name: str
    higher_is_better: bool = False
    label: str = ""
    """How tables show it, if not by its name."""

    @property
    def title(self) -> str:
        return self.label or self.name

    @property
    def slug(self) -> str:
        """The name as a part of a key, such as `cv_rmse`."""
        return re.sub(r"\W+", "_", self.name)

    def loss(self, score: float | None) -> float:
        """The score turned so that lower is better, and a missing one worst. Never shown."""
        if score is None or math.isnan(score):
            return math.inf
        return -score if self.higher_is_better else score

    def gain(self, before: float | None, after: float | None) -> float:
        """By how much the second score is the better one."""
        return self.loss(before) - self.loss(after)


def rmse(truth: Numbers, predictions: Numbers) -> float:
    return float(np.sqrt(np.mean(np.square(predictions - truth, dtype=np.float64))))


RMSE = Metric("rmse", rmse, submits="mean", label="RMSE")


def to_scale(ratings: NDArray[F], scale: TrainingScale) -> NDArray[F]:
    """Ratings on the scale that members train on."""
    return np.log1p(np.maximum(ratings, 0)) if scale == "log1p" else ratings


def from_scale(values: NDArray[F], scale: TrainingScale) -> NDArray[F]:
    """Ratings from values on the training scale."""
    return np.expm1(np.minimum(values, _LARGEST_LOG)) if scale == "log1p" else values


def pairs_on(pairs: Pairs, scale: TrainingScale) -> Pairs:
    """The pairs, with any columns of members' predictions on the training scale."""
    estimates = {name: c for name, c in pairs.context.items() if c.kind == "estimate"}
    return pairs.with_columns(
        {name: replace(c, values=to_scale(c.numbers, scale)) for name, c in estimates.items()}
    )


def ratings_on(ratings: Ratings, scale: TrainingScale) -> Ratings:
    """The ratings, and any members' predictions of them, on the training scale."""
    return replace(
        ratings, pairs=pairs_on(ratings.pairs, scale), values=to_scale(ratings.values, scale)
    )


def dataset_on(data: Dataset, scale: TrainingScale) -> Dataset:
    return replace(data, ratings=ratings_on(data.ratings, scale))
