"""Ground truth for held-out or test rows: it scores a submission, or compares two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from svdstack.arrays import Codes, Doubles, Mask, Offsets, Submitted
from svdstack.data.candidates import Candidates
from svdstack.data.interactions import Pairs, Ratings
from svdstack.ensemble.members import Prediction
from svdstack.io.submission import RatingScale
from svdstack.metrics.evaluator import Evaluator, score_graded
from svdstack.metrics.metric import RMSE, Metric, rmse

CONFIDENCE = 0.95
_PLACES_AT_ONCE = 20_000_000  # groups × the length of a list
_ROWS_TO_SCORE = 10_000_000
"""The most rows that a jackknife may score in all. It decides the number of groups."""


@dataclass(frozen=True)
class Gap:
    """The second score minus the first, on the same rows, with its confidence interval."""

    gap: float
    low: float
    high: float
    rows: int
    users: int

    @staticmethod
    def margin(error: float, units: int) -> float:
        """Half the interval, for a standard error that was estimated from so many units."""
        return float(stdtrit(units - 1, (1 + CONFIDENCE) / 2) * error)

    @staticmethod
    def around(gap: float, error: float, units: int, rows: int, users: int) -> Gap:
        margin = Gap.margin(error, units)
        return Gap(float(gap), float(gap - margin), float(gap + margin), rows, users)

    @property
    def significant(self) -> bool:
        return self.low > 0 or self.high < 0


@dataclass(frozen=True, eq=False)
class RowAnswers:
    truth: Ratings
    evaluator: Evaluator
    scale: RatingScale | None
    """The rating scale, if these are ratings. They then get an RMSE too, whatever the metric."""

    def scores(self, submitted: Submitted, expected: Prediction) -> dict[str, float]:
        """`score`, and for ratings `rmse`. A run's record puts `cv_` or `test_` before each."""
        scores = {"score": self.score(submitted)}
        if self.scale:
            scores["rmse"] = rmse(self.truth.values, self.scale.snap(np.asarray(expected)))
        return scores

    def score(self, submitted: Submitted) -> float:
        return self.evaluator.score(self.truth.values, np.asarray(submitted, np.float32))

    def subset_scorer(self, submitted: Submitted) -> Callable[[Mask], float]:
        """A function that scores any subset of the rows."""
        truth, values = self.truth.values, np.asarray(submitted, np.float32)
        return lambda rows: self.evaluator.score(truth[rows], values[rows])

    def best_constant(self) -> tuple[float, float]:
        """The one value that scores best for every row, and its score."""
        return self.evaluator.best_constant(self.truth.values)

    def gap(self, first: Submitted, second: Submitted) -> Gap | None:
        """Users are the independent units, since one user's errors move together."""
        truth, (before, after) = self.truth.values, map(self.subset_scorer, (first, second))
        users, owners = np.unique(self.truth.pairs.users, return_inverse=True)
        if (units := len(users)) < 2:
            return None
        if self.evaluator.metric == RMSE:
            # RMSE needs no jackknife: its gap is that of the mean squares, over the roots' sum.
            one, other = (np.square(side - truth, dtype=np.float64) for side in (first, second))
            roots = np.sqrt(one.mean()) + np.sqrt(other.mean())
            error = _error_of_mean(other - one, owners) / (roots or 1.0)
        else:
            units = min(units, int(np.clip(_ROWS_TO_SCORE // len(truth), 30, 200)))
            groups = (np.random.default_rng(0).permutation(len(users)) % units)[owners]
            gaps = [after(groups != n) - before(groups != n) for n in range(units)]
            error = np.nanstd(gaps) * np.sqrt(units - 1)
        gap = self.score(second) - self.score(first)
        return Gap.around(gap, error, units, len(truth), len(users))


@dataclass(frozen=True, eq=False)
class ListAnswers:
    metric: Metric
    users: Sequence[Codes]
    """The users whose lists are scored, in each fold. The test is one fold."""
    positives: Sequence[Pairs]
    """For each fold. Their "users" are the numbers of its lists, since a user may have several."""
    grades: Doubles | None = None
    """The relevance of each of the test's positives, if it varies."""

    @property
    def owners(self) -> Codes:
        """The user of each list."""
        return np.concatenate([np.empty(0, np.int32), *self.users])

    @property
    def parts(self) -> NDArray[np.int8]:
        """The fold of each list."""
        sizes = [len(users) for users in self.users]
        return np.repeat(np.arange(len(sizes), dtype=np.int8), sizes)

    @property
    def n_positives(self) -> Offsets:
        """How many each list could find. Held-out lists all have at least one."""
        return np.concatenate([np.unique(p.users, return_counts=True)[1] for p in self.positives])

    def scores(self, submitted: Submitted, expected: Prediction | None = None) -> dict[str, float]:
        return {"score": self.score(submitted)}

    def score(self, submitted: Submitted) -> float:
        return float(np.nanmean(self.by_list(submitted)))

    def subset_scorer(self, submitted: Submitted) -> Callable[[Mask], float]:
        scores = self.by_list(submitted)
        return lambda rows: float(pd.Series(scores[rows]).mean())

    def best_constant(self) -> None:
        return None

    def by_list(self, submitted: Submitted) -> Doubles:
        """Each list's score, or NaN if its user has no positive. Later folds may be left off."""
        lists, scores, start = np.asarray(submitted, np.int32), [np.empty(0)], 0
        for users, positives in zip(self.users, self.positives, strict=True):
            if start < len(lists):
                theirs = lists[start : (start := start + len(users))]
                numbers = np.arange(len(users), dtype=np.int32)
                scores.append(score_graded(self.metric, numbers, theirs, positives, self.grades))
        return np.concatenate(scores)

    def gap(self, first: Submitted, second: Submitted) -> Gap | None:
        gaps = self.by_list(second) - self.by_list(first)
        scored = ~np.isnan(gaps)
        users, owners = np.unique(self.owners[scored], return_inverse=True)
        if len(users) < 2:
            return None
        error = _error_of_mean(gaps[scored], owners)
        return Gap.around(gaps[scored].mean(), error, len(users), len(owners), len(users))


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupAnswers(ListAnswers):
    """Scores the order of given candidates. What is submitted is an estimate for each row."""

    groups: Candidates
    folds: NDArray[np.int8]
    """The fold of each group."""

    @staticmethod
    def of(
        metric: Metric,
        groups: Candidates,
        positives: Pairs,
        grades: Doubles | None,
        folds: NDArray[np.int8],
    ) -> GroupAnswers:
        """The "users" of `positives` are the numbers of the groups."""
        return GroupAnswers(metric, [groups.users], [positives], grades, groups=groups, folds=folds)

    @property
    def parts(self) -> NDArray[np.int8]:
        return self.folds

    def by_list(self, submitted: Submitted) -> Doubles:
        estimates, sizes = np.asarray(submitted, np.float32), np.diff(self.groups.starts)
        length = int(sizes.max()) if self.metric.needs_groups else self.metric.length
        step, scores = 1 + _PLACES_AT_ONCE // length, []
        for first in range(0, len(sizes), step):
            some = self.groups.of_queries(first, first + step)
            numbers = np.arange(first, first + len(some.starts) - 1, dtype=np.int32)
            start, (positives,) = self.groups.starts[first], self.positives
            lists = some.best(estimates[start : start + len(some)], length).items
            scores.append(score_graded(self.metric, numbers, lists, positives, self.grades))
        return np.concatenate(scores)


Answers = RowAnswers | ListAnswers


def _error_of_mean(gaps: Doubles, users: Offsets) -> float:
    """The standard error of the mean gap, with each user's rows as one cluster."""
    counts = np.bincount(users)
    deviations = np.bincount(users, gaps) - counts * gaps.mean()
    variance = np.square(deviations).sum() * len(counts) / (len(counts) - 1)
    return float(np.sqrt(variance) / len(gaps))
