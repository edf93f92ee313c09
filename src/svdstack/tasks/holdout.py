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
    """What is validated on, once there are folds. No fit is ever handed its answers."""

    split: Split
    metric: Metric

    scores_are_comparable: ClassVar[bool] = False
    """Whether the members predict on one scale, so that their plain average is a fair start."""

    @property
    @abstractmethod
    def rows(self) -> HeldOutRows:
        """What the re-ranker and the stacker learn from."""

    @property
    @abstractmethod
    def stacking_parts(self) -> Parts:
        """The folds of those rows in which the re-ranker and the stacker are cross-validated."""

    @property
    @abstractmethod
    def answers(self) -> Answers: ...

    @property
    @abstractmethod
    def bounds(self) -> Bounds:
        """What the stacker's estimates are clipped to."""

    @abstractmethod
    def stage(self, role: Role, members: Mapping[str, Prediction]) -> Stage:
        """For the members of this role, given the out-of-fold predictions of earlier ones."""

    @abstractmethod
    def score(self, estimates: Floats) -> float:
        """The metric of estimates for `rows`."""

    @abstractmethod
    def plain_output(self, prediction: Prediction) -> Output:
        """The output for such predictions that takes no learning out of fold."""

    @abstractmethod
    def submitted(self, prediction: Prediction) -> Submitted:
        """What would be submitted for out-of-fold predictions, by the plain output."""

    @property
    def notes(self) -> list[str]:
        """How the held-out rows came about."""
        return [self.split.folds.reason] if self.split.folds else []

    @property
    def decision_evaluator(self) -> Evaluator | None:
        """If a decision rule is to be learnt out of fold, what scores the rules."""
        return None

    def with_candidates(self, members: Mapping[str, Prediction]) -> Self:
        """The holdout whose rows are what these members retrieved, where rows are not given."""
        return self

    def column(self, prediction: Prediction) -> Floats:
        """A member's out-of-fold predictions, as one number for each of `rows`."""
        return np.asarray(prediction)

    def rounded(self, submitted: Floats) -> Floats:
        """To the steps of the rating scale, if that was asked for."""
        return submitted

    def by_row(self, submitted: Submitted) -> Floats:
        """What was submitted, as one number for each of `rows`."""
        return np.asarray(submitted, np.float32)

    def scores(self, submitted: Submitted, expected: Prediction) -> dict[str, float]:
        """The fields of a run's record."""
        scores = self.answers.scores(submitted, expected)
        return {f"cv_{name}": score for name, score in scores.items()}

    def gain(self, member: Prediction, other: Prediction) -> float | None:
        """What one member adds to another, if there is a quick way to tell."""
        return None

    def by_fold(self, features: Callable[[Ratings, Pairs], V]) -> list[V]:
        """Features of each fold's rows, taken from the training data without that fold."""
        folds = range(self.split.n_folds)
        return [features(self.split.kept(fold), self.rows.of_fold(fold).pairs) for fold in folds]
