"""The held-out side of a task: each stage's data, and the rows that the stacker learns from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

import numpy as np

from svdstack.arrays import Bounds, Floats, Submitted
from svdstack.data.interactions import Pairs, Ratings
from svdstack.ensemble.members import Prediction, Role
from svdstack.ensemble.output import Output
from svdstack.metrics.evaluator import Evaluator
from svdstack.metrics.metric import Metric
from svdstack.splitting.splitters import Split
from svdstack.tasks.answers import Answers
from svdstack.tasks.stage import HeldOutRows, Parts, Stage

V = TypeVar("V")


@dataclass(frozen=True, eq=False)
class Holdout(ABC):
    """The validation data of a task, given its folds. No fit is ever handed its answers."""

    split: Split
    metric: Metric

    scores_are_comparable: ClassVar[bool] = False
    """Whether the members predict on one scale, so that their plain average is a fair start."""

    @property
    @abstractmethod
    def rows(self) -> HeldOutRows:
        """The held-out rows that the re-ranker and the stacker learn from."""

    @property
    @abstractmethod
    def stacking_parts(self) -> Parts:
        """The folds of `rows` in which the re-ranker and the stacker are cross-validated."""

    @property
    @abstractmethod
    def answers(self) -> Answers: ...

    @property
    @abstractmethod
    def bounds(self) -> Bounds:
        """What the stacker's estimates are clipped to."""

    @abstractmethod
    def stage(self, role: Role, members: Mapping[str, Prediction]) -> Stage:
        """The stage for this role, given earlier members' out-of-fold predictions."""

    @abstractmethod
    def score(self, estimates: Floats) -> float:
        """The metric of estimates for `rows`."""

    @abstractmethod
    def plain_output(self, prediction: Prediction) -> Output:
        """The default `Output` for these predictions, with no cross-validated decision rule."""

    @abstractmethod
    def submitted(self, prediction: Prediction) -> Submitted:
        """What would be submitted for out-of-fold predictions, by the plain output."""

    @property
    def notes(self) -> list[str]:
        """Lines for the user on how the held-out rows were chosen."""
        return [self.split.folds.reason] if self.split.folds else []

    @property
    def decision_evaluator(self) -> Evaluator | None:
        """The evaluator that scores decision rules, or None if no rule is to be learnt."""
        return None

    def with_candidates(self, members: Mapping[str, Prediction]) -> Self:
        """A copy whose rows are these retrievers' candidates. Given rows stay as they are."""
        return self

    def column(self, prediction: Prediction) -> Floats:
        """A member's out-of-fold predictions, as one number for each of `rows`."""
        return np.asarray(prediction)

    def rounded(self, submitted: Floats) -> Floats:
        """The values rounded to the steps of the rating scale, under --round-to-scale."""
        return submitted

    def by_row(self, submitted: Submitted) -> Floats:
        """What was submitted, as one number for each of `rows`."""
        return np.asarray(submitted, np.float32)

    def scores(self, submitted: Submitted, expected: Prediction) -> dict[str, float]:
        """The cross-validation scores, by their names in a run's record."""
        scores = self.answers.scores(submitted, expected)
        return {f"cv_{name}": score for name, score in scores.items()}

    def gain(self, member: Prediction, other: Prediction) -> float | None:
        """How much blending in `member` improves on `other`, or None if that is slow to tell."""
        return None

    def by_fold(self, features: Callable[[Ratings, Pairs], V]) -> list[V]:
        """Features of each fold's rows, taken from the training data without that fold."""
        folds = range(self.split.n_folds)
        return [features(self.split.kept(fold), self.rows.of_fold(fold).pairs) for fold in folds]
