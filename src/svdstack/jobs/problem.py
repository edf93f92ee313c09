"""A competition with its folds and its metric: what jobs name, and each process holds once."""

from __future__ import annotations

import math
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Bounds, Floats
from svdstack.data.columns import PART, Column, estimate_column, members_among
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.members import Averaged, Scorer, average
from svdstack.features.outliers import has_far_tail
from svdstack.fingerprints import digest
from svdstack.io.competition import Competition
from svdstack.io.submission import RatingScale, RatingTemplate
from svdstack.memory import return_freed_memory
from svdstack.metrics.decision_rules import Decision
from svdstack.metrics.evaluator import Evaluator, gain
from svdstack.metrics.metric import RMSE, Metric, rmse
from svdstack.splitting.folds import PROBE_FROM, Folds
from svdstack.storage.predictions import Predictions

RATINGS_KEPT = 30_000_000
"""Folds are kept laid out for the next fit until they hold this many ratings between them."""

UPPER_FOLDS = 5
TUNING_SAMPLE = 4_000_000
TRIAL_ROWS = 20_000
"""With fewer, a search mostly fits their noise."""
CURVE_ROWS = 50_000
SIDES = ("cv", "test")

_shared: dict[str, Problem] = {}


class Problem:
    """Throughout, the fold None holds out nothing, and asks for the test pairs."""

    learns_decisions = True
    """Whether a metric that wants no mean gets a decision that is learnt out of fold."""
    follows_others = False
    """Whether other members have already been trained, so that none of its own is owed."""
    teaches_trees = True
    rows_digest: str | None = None
    """Of its rows, if members proposed them."""

    def __init__(
        self,
        competition: Competition,
        folds: Folds | None,
        metric: Metric = RMSE,
        rounded: bool = False,
    ) -> None:
        self.competition, self.folds, self.metric = competition, folds, metric
        self.evaluator = Evaluator(metric, competition.ratings.values)
        self.rounded = rounded
        """Whether the submission is rounded to the steps of the rating scale."""
        self.n_folds = folds.n_folds if folds else 0
        self.fits: list[int | None] = [*range(self.n_folds), None]
        self.token = uuid.uuid4().hex
        self._room = max(1, RATINGS_KEPT // len(self))
        self.__setstate__({})

    def __len__(self) -> int:
        return len(self.competition.ratings)

    def __getstate__(self) -> dict[str, Any]:
        """Without what is one process's own, and what a worker can work out."""
        own = {"cancelled", "progress", "_datasets", "_held_out", "_lock"}
        derived = {
            n for n in vars(self) if isinstance(getattr(type(self), n, None), cached_property)
        }
        return {name: value for name, value in vars(self).items() if name not in own | derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.cancelled = threading.Event()
        self.progress: dict[str, float] = {}
        """For each job's key, the share of its epochs that is done."""
        self._datasets: dict[int | None, Dataset] = {}
        self._held_out: dict[int, Ratings] = {}
        self._lock = threading.RLock()

    @staticmethod
    def find(token: str) -> Problem:
        return _shared[token]

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Let this process's jobs find it. Any that are still running afterwards stop."""
        _shared[self.token] = self
        try:
            yield
        finally:
            self.cancelled.set()
            del _shared[self.token]

    @cached_property
    def digests(self) -> dict[str, str]:
        data = self.competition
        named = {"ratings": data.ratings_digest, "data": data.fit_digest, "test": data.test_digest}
        if data.implicit:
            named["positives"] = digest(repr(data.implicit))
        return named | ({"folds": self.folds.digest} if self.folds else {})

    def digest(self, fold: int | None) -> str:
        """Of all the data that this fold's predictions depend on."""
        asked = self.competition.asked_digest if fold is None else self.digests["folds"]
        return digest(self.digests["data"], asked, fold, *self._treatment)

    @property
    def holds_every_fold(self) -> bool:
        return self._room >= len(self.fits)

    def dataset(self, fold: int | None) -> Dataset:
        with self._lock:
            if fold not in self._datasets:
                if len(self._datasets) >= self._room:
                    del self._datasets[next(iter(self._datasets))]
                self._datasets[fold] = self._lay_out(None if fold is None else self._hidden(fold))
            return self._datasets[fold]

    def _lay_out(self, held_out: NDArray[np.bool_] | None) -> Dataset:
        return self.competition.dataset(held_out)

    def release(self) -> None:
        """Free what was laid out for training."""
        with self._lock:
            self._datasets.clear()
        return_freed_memory()

    def held_out(self, fold: int) -> Ratings:
        if fold not in self._held_out:
            self._held_out[fold] = self.competition.ratings.take(self._mask(fold))
        return self._held_out[fold]

    def kept(self, fold: int) -> Ratings:
        return self.competition.ratings.take(~self._hidden(fold))

    def queries(self, fold: int | None) -> Pairs:
        if fold is None:
            return self.competition.test or Pairs.empty()
        return self.held_out(fold).pairs

    @cached_property
    def validation(self) -> Ratings:
        """The ratings that some fold holds out. Out-of-fold predictions follow their order."""
        return self.competition.ratings.take(self._assignment >= 0)

    @cached_property
    def parts(self) -> NDArray[np.int8]:
        """The fold of each of those."""
        return self._assignment[self._assignment >= 0]

    def gather(self, by_fold: Sequence[Floats]) -> Floats:
        """Rows for each fold's pairs, put in the order of `validation`."""
        if not by_fold:
            return np.empty(0, np.float32)
        rows = np.empty((len(self.parts), *by_fold[0].shape[1:]), by_fold[0].dtype)
        for at, theirs in zip(self._rows_by_fold, by_fold, strict=True):
            rows[at] = theirs
        return rows

    def out_of_fold(self, features: Callable[[Ratings, Pairs], Floats]) -> Floats:
        """Features of `validation`, each row's taken from the ratings outside its fold."""
        folds = range(self.n_folds)
        return self.gather([features(self.kept(fold), self.queries(fold)) for fold in folds])

    @cached_property
    def upper_parts(self) -> NDArray[np.int8]:
        """The folds of what learns from out-of-fold predictions. One holdout is cut up by user."""
        if self.n_folds > 1:
            return self.parts
        users = self.validation.pairs.users
        owners = np.unique(users, return_inverse=True)[1]
        if owners.max() < 10 * UPPER_FOLDS:
            owners = np.arange(len(users))
        dealt = np.random.default_rng(0).permutation(owners.max() + 1) % UPPER_FOLDS
        return np.asarray(dealt[owners], np.int8)

    def rows_for(self, tier: int, members: Mapping[str, Predictions]) -> Problem:
        """The problem that the members of a tier are given, after these have been trained."""
        rows, columns = self.as_rows(members) if tier else (self, members)
        rows = rows.informed(columns) if tier == 2 else rows
        return_freed_memory()
        return rows

    def informed(self, members: Mapping[str, Predictions]) -> Problem:
        """The same rows, with their fold and these members' predictions as further columns."""
        if self.folds is None:
            return self
        data, held = self.competition, self._assignment >= 0
        trained, asked = {PART: Column("part", self._assignment)}, {}
        for name, predictions in members.items():
            values = np.full(len(self), np.nan, np.float32)
            values[held] = predictions.out_of_fold
            trained[estimate_column(name)] = Column("estimate", values)
            asked[estimate_column(name)] = Column("estimate", predictions.test)
        assignment = self._assignment.copy()
        assignment[held] = self.upper_parts
        pairs, test = data.ratings.pairs, data.test
        if data.timing == "order":
            # Trees would read each held-out row's place in the order, which no test row has.
            pairs, test = replace(pairs, times=None), test and replace(test, times=None)
        informed = replace(
            data,
            ratings=replace(data.ratings, pairs=pairs.with_columns(trained)),
            test=test and test.with_columns(asked),
        )
        folds = replace(self.folds, assignment=assignment, n_folds=int(assignment.max()) + 1)
        problem = Problem(informed, folds, self.metric, self.rounded)
        problem.follows_others = bool(members)
        return problem

    def as_rows(self, members: Mapping[str, Predictions]) -> tuple[Problem, dict[str, Predictions]]:
        """The rows that a stacker learns from, and these members' predictions of them."""
        return self, dict(members)

    def by_row(self, submitted: Any, side: int) -> Floats:
        """What was submitted, for each of the held-out rows (0) or the test rows (1)."""
        return np.asarray(submitted)

    @property
    def fit_metric(self) -> Metric:
        """What gives a fit its scale, and stops it early."""
        return self.metric

    def ask(self, fitted: Any, fold: int | None, threads: int = 1) -> Any:
        """What a job returns for this fold."""
        return fitted.predict(self.queries(fold))

    def averaged(self, answers: list[Any]) -> Any:
        """What `ask` gave for several seeds, as one."""
        return average(answers)

    def joined(self, models: Sequence[Scorer]) -> Scorer:
        """The models of those seeds, as one."""
        return Averaged(models[0].scale, tuple(models))

    def watch(self, fitted: Any) -> float | None:
        """A point of a learning curve: the score on a sample of the first fold."""
        sample = self._curve_sample
        return self.evaluator.score_estimates(sample.values, fitted.predict(sample.pairs))

    @property
    def trial_folds(self) -> range:
        """Those that a trial is scored on."""
        return range(min(self.n_folds, max(1, round(TRIAL_ROWS / len(self.held_out(0))))))

    def score_folds(self, answers: Sequence[Any]) -> float:
        """The score of what `ask` gave for the first folds."""
        truth = np.concatenate([self.held_out(fold).values for fold in range(len(answers))])
        return self.evaluator.score_estimates(truth, np.concatenate(answers))

    def score(self, estimates: Floats) -> float:
        """The score of expected ratings of `validation`."""
        return self.evaluator.score_estimates(self.validation.values, estimates)

    def gain(self, member: Any, others: Sequence[Any], fold: int | None = None) -> float | None:
        """What a member adds to others, on one fold or on all."""
        truth = self.validation if fold is None else self.held_out(fold)
        return gain(member, others, truth.values, self.evaluator)

    def scores(self, expected: Predictions, submitted: Predictions) -> dict[str, float]:
        """The fields of a record. RMSE is that of the expected ratings, rounded if they are."""
        fields = {}
        for side, truth in enumerate(self.truths):
            if truth is not None:
                fields[f"{SIDES[side]}_score"] = self.evaluator.score(truth.values, submitted[side])
                if self.competition.implicit is None:
                    fields[f"{SIDES[side]}_rmse"] = rmse(
                        truth.values, self.scale.snap(expected[side])
                    )
        return fields

    @property
    def truths(self) -> tuple[Ratings | None, Ratings | None]:
        """The held-out rows and the test rows, where their answers are known."""
        test, answers = self.competition.test, self.competition.test_ratings
        scored = Ratings(test, answers) if test and answers is not None else None
        return self.validation if self.folds else None, scored

    def as_blend(self, *parts: Any) -> Ensemble:
        """What goes into the model file, from the fields that every Blend has."""
        return Ensemble(*parts)

    def write(self, submitted: Any, path: Path) -> None:
        template = self.competition.template
        assert isinstance(template, RatingTemplate)
        template.holding(self.metric.submits, self.scale).write(submitted, path)

    def plain_decision(self, expected: Predictions) -> Decision:
        return self.evaluator.plain_decision(expected.out_of_fold if self.folds else expected.test)

    def plainly(self, expected: Predictions) -> Predictions:
        """What a member would submit alone, with no decision learnt for it."""
        decision = self.plain_decision(expected)
        return Predictions(*(self.scale.snap(decision(rows, None)) for rows in expected))

    @property
    def informants(self) -> list[str]:
        """The members whose predictions its rows have."""
        return members_among(self.competition.ratings.pairs.context)

    @cached_property
    def scale(self) -> RatingScale:
        return RatingScale.of(
            self.competition.ratings.values,
            rounded=self.rounded,
            spellings=self.competition.spellings,
        )

    @property
    def bounds(self) -> Bounds:
        """What a blend's estimates are clipped to."""
        return self.scale.low, self.scale.high

    @property
    def notes(self) -> list[str]:
        """How its held-out rows came about."""
        return [self.folds.reason] if self.folds else []

    def for_tuning(self) -> Problem:
        """Itself, or with many ratings the same problem for a fixed random share of the users."""
        assert self.folds
        if len(self) < PROBE_FROM:
            return self
        whole = self.competition
        chosen = np.random.default_rng(0).random(len(whole.users)) < TUNING_SAMPLE / len(self)
        rows = chosen[whole.ratings.pairs.users]
        part = replace(
            whole,
            ratings=whole.ratings.take(rows),
            history=whole.history.take(chosen[whole.history.users]),
            test=whole.test and whole.test.take(chosen[whole.test.users]),
            test_ratings=None,
            template=None,
        )
        folds = replace(self.folds, assignment=self.folds.assignment[rows])
        return Problem(part, folds, self.metric)

    @cached_property
    def _curve_sample(self) -> Ratings:
        held_out = self.held_out(0)
        return held_out.take(slice(None, None, math.ceil(len(held_out) / CURVE_ROWS)))

    @cached_property
    def _treatment(self) -> list[str]:
        """Fits and trials that took a far tail as it came must not pass for tamed ones."""
        if "positives" in self.digests:
            return [self.digests["positives"]]
        winsorised = ["tamed"] if has_far_tail(self.competition.dataset()) else []
        return winsorised if self.metric.scale == "linear" else [*winsorised, self.metric.scale]

    @cached_property
    def _rows_by_fold(self) -> list[NDArray[np.intp]]:
        return [np.flatnonzero(self.parts == fold) for fold in range(self.n_folds)]

    @property
    def _assignment(self) -> NDArray[np.int8]:
        assert self.folds
        return self.folds.assignment

    def _hidden(self, fold: int) -> NDArray[np.bool_]:
        assert self.folds
        return self.competition.hidden(self.folds, fold)

    def _mask(self, fold: int) -> NDArray[np.bool_]:
        return np.equal(self._assignment, fold)
