"""The holdout of a task on ratings or labels: the training file's own rows, fold by fold."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from svdstack.arrays import Bounds, Floats
from svdstack.data.columns import PART, Column
from svdstack.data.interactions import Pairs, Ratings
from svdstack.ensemble.encoded import with_predictions
from svdstack.ensemble.members import Prediction, Role, Scorer
from svdstack.ensemble.output import Output
from svdstack.io.submission import RatingScale
from svdstack.metrics.evaluator import Evaluator, gain
from svdstack.splitting.folds import PROBE_FROM
from svdstack.splitting.splitters import Split
from svdstack.tasks.answers import RowAnswers
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.stage import HeldOutRows, Parts, RowValidation, Stage, TrainingData

STACKING_FOLDS = 5
TUNING_SAMPLE = 4_000_000
TRIAL_ROWS = 20_000
"""About the fewest held-out rows that a trial scores. With fewer, tuning mostly fits noise."""
CURVE_ROWS = 50_000


@dataclass(frozen=True, eq=False)
class RatingHoldout(Holdout):
    evaluator: Evaluator
    scale: RatingScale

    scores_are_comparable: ClassVar[bool] = True

    @cached_property
    def rows(self) -> HeldOutRows:
        assignment, rows = self.split.assignment, self.split.competition.ratings
        held = assignment >= 0
        return HeldOutRows(
            rows if held.all() else rows.take(held), assignment[held], self.split.n_folds
        )

    @cached_property
    def stacking_parts(self) -> Parts:
        """The folds themselves. A single holdout is cut up by user."""
        if self.split.n_folds > 1:
            return self.rows.parts
        users = self.rows.truth.pairs.users
        owners = np.unique(users, return_inverse=True)[1]
        if owners.max() < 10 * STACKING_FOLDS:
            owners = np.arange(len(users))
        dealt = np.random.default_rng(0).permutation(owners.max() + 1) % STACKING_FOLDS
        return np.asarray(dealt[owners], np.int8)

    @property
    def answers(self) -> RowAnswers:
        return RowAnswers(self.rows.truth, self.evaluator, self.scale)

    @property
    def bounds(self) -> Bounds:
        return self.scale.low, self.scale.high

    @property
    def decision_evaluator(self) -> Evaluator | None:
        return None if self.metric.submits == "mean" else self.evaluator

    def stage(self, role: Role, members: Mapping[str, Prediction]) -> Stage:
        holdout = self._with_predictions(members) if role is Role.RERANKER else self
        data = holdout.split.competition
        return Stage(
            TrainingData(holdout.split, holdout.split.dataset),
            _RatingValidation(holdout.rows, holdout.evaluator),
            self.metric,
            fit_metric=self.metric,
            test_rows=data.test or Pairs.empty(),
            inputs=tuple(members),
            smaller=holdout._for_some_users if len(data.ratings) >= PROBE_FROM else None,
        )

    def score(self, estimates: Floats) -> float:
        return self.evaluator.score_estimates(self.rows.truth.values, estimates)

    def plain_output(self, prediction: Prediction) -> Output:
        return Output(self.metric.submits, self.evaluator.plain_decision(self.column(prediction)))

    def submitted(self, prediction: Prediction) -> Floats:
        output = self.plain_output(prediction)
        return self.rounded(output.decide(self.rows.truth.pairs, self.column(prediction)))

    def rounded(self, submitted: Floats) -> Floats:
        return self.scale.snap(submitted)

    def gain(self, member: Prediction, other: Prediction) -> float:
        truth = self.rows.truth.values
        return gain(self.column(member), [self.column(other)], truth, self.evaluator)

    def _with_predictions(self, members: Mapping[str, Prediction]) -> RatingHoldout:
        """The same rows, with their fold and these members' predictions as further columns."""
        data, folds = self.split.competition, self.split.folds
        if folds is None:
            return self
        held, columns = folds.assignment >= 0, {}
        for name, prediction in members.items():
            columns[name] = np.full(len(held), np.nan, np.float32)
            columns[name][held] = self.column(prediction)
        pairs = data.ratings.pairs.with_columns({PART: Column("part", folds.assignment)})
        if data.timing == "order":
            # Trees would read each held-out row's place in the order, which no test row has.
            pairs = replace(pairs, times=None)
        ratings = replace(data.ratings, pairs=with_predictions(pairs, columns))
        assignment = folds.assignment.copy()
        assignment[held] = self.stacking_parts
        folds = replace(folds, assignment=assignment, n_folds=int(assignment.max()) + 1)
        return replace(self, split=Split(replace(data, ratings=ratings), folds))

    def _for_some_users(self) -> Stage:
        """The stage for a fixed random share of the users."""
        whole, folds = self.split.competition, self.split.folds
        share = TUNING_SAMPLE / len(whole.ratings)
        chosen = np.random.default_rng(0).random(len(whole.users)) < share
        rows = chosen[whole.ratings.pairs.users]
        part = replace(
            whole,
            ratings=whole.ratings.take(rows),
            history=whole.history.take(chosen[whole.history.users]),
            test=whole.test and whole.test.take(chosen[whole.test.users]),
            test_ratings=None,
            template=None,
        )
        split = Split(part, folds and replace(folds, assignment=folds.assignment[rows]))
        evaluator = Evaluator(self.metric, part.ratings.values)
        return replace(self, split=split, evaluator=evaluator).stage(Role.SCORER, {})


@dataclass(frozen=True, eq=False)
class _RatingValidation(RowValidation[Scorer]):
    evaluator: Evaluator

    def predict(self, fitted: Scorer, fold: int, threads: int = 1) -> Floats:
        return fitted.predict(self.rows.of_fold(fold).pairs)

    def curve_point(self, fitted: Scorer) -> float:
        sample = self._curve_sample
        return self.evaluator.score_estimates(sample.values, fitted.predict(sample.pairs))

    @property
    def trial_folds(self) -> range:
        wanted = round(TRIAL_ROWS / np.count_nonzero(self.rows.parts == 0))
        return range(min(self.rows.n_folds, max(1, wanted)))

    def score_trial(self, by_fold: Sequence[Floats]) -> float:
        truth = [self.rows.truth.values[self.rows.parts == fold] for fold in range(len(by_fold))]
        return self.evaluator.score_estimates(np.concatenate(truth), np.concatenate(by_fold))

    def estimated_gain(self, member: Floats, others: Sequence[Floats]) -> float:
        return gain(member, others, self.rows.of_fold(0).values, self.evaluator)

    @cached_property
    def _curve_sample(self) -> Ratings:
        first = self.rows.of_fold(0)
        return first.take(slice(None, None, math.ceil(len(first) / CURVE_ROWS)))
