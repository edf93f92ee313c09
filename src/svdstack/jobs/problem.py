"""A competition with its folds and its metric: what jobs name, and each process holds once."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svdstack.features.columns import PART, Column, estimate_column, members_among
from svdstack.features.ratings import Dataset, Floats, Pairs, Ratings
from svdstack.features.splits import Folds
from svdstack.features.tails import has_far_tail
from svdstack.files.competition import Competition
from svdstack.files.submission import Scale
from svdstack.metrics.judge import Judge
from svdstack.metrics.metric import RMSE, Metric
from svdstack.workspace.folders import digest
from svdstack.workspace.stored import Predictions

RATINGS_KEPT = 30_000_000
"""Folds are kept laid out for the next fit until they hold this many ratings between them."""

UPPER_FOLDS = 5

_shared: dict[str, Problem] = {}


class Problem:
    """Throughout, the fold None holds out nothing, and asks for the test pairs."""

    def __init__(
        self,
        competition: Competition,
        folds: Folds | None,
        metric: Metric = RMSE,
        rounded: bool = False,
        token: str = "",
    ) -> None:
        self.competition, self.folds, self.metric = competition, folds, metric
        self.judge = Judge(metric, competition.ratings.values)
        self.rounded = rounded
        """Whether the submission is rounded to the steps of the rating scale."""
        self.n_folds = folds.n_folds if folds else 0
        self.fits: list[int | None] = [*range(self.n_folds), None]
        self.token = token or uuid.uuid4().hex
        self.cancelled = threading.Event()
        self.progress: dict[str, float] = {}
        """For each job's key, the share of its epochs that is done."""
        self._room = max(1, RATINGS_KEPT // len(self))
        self._datasets: dict[int | None, Dataset] = {}
        self._held_out: dict[int, Ratings] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.competition.ratings)

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, (self.competition, self.folds, self.metric, self.rounded, self.token)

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
        return named | ({"folds": self.folds.digest} if self.folds else {})

    def digest(self, fold: int | None) -> str:
        """Of all the data that this fold's predictions depend on."""
        asked = self.digests["test" if fold is None else "folds"]
        return digest(self.digests["data"], asked, fold, *self._treatment)

    @property
    def holds_every_fold(self) -> bool:
        return self._room >= len(self.fits)

    def dataset(self, fold: int | None) -> Dataset:
        with self._lock:
            if fold not in self._datasets:
                if len(self._datasets) >= self._room:
                    del self._datasets[next(iter(self._datasets))]
                mask = None if fold is None else self._mask(fold)
                self._datasets[fold] = self.competition.dataset(mask)
            return self._datasets[fold]

    def release(self) -> None:
        """Free what was laid out for training."""
        with self._lock:
            self._datasets.clear()

    def held_out(self, fold: int) -> Ratings:
        if fold not in self._held_out:
            self._held_out[fold] = self.competition.ratings.take(self._mask(fold))
        return self._held_out[fold]

    def kept(self, fold: int) -> Ratings:
        return self.competition.ratings.take(~self._mask(fold))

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
        rows = np.empty((len(self.parts), *by_fold[0].shape[1:]), np.float32)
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
        informed = replace(
            data,
            ratings=replace(data.ratings, pairs=data.ratings.pairs.with_columns(trained)),
            test=data.test and data.test.with_columns(asked),
        )
        folds = replace(self.folds, assignment=assignment, n_folds=int(assignment.max()) + 1)
        return Problem(informed, folds, self.metric, self.rounded)

    def plainly(self, expected: Predictions) -> Predictions:
        """What a member would submit alone, with no decision learnt for it."""
        decision = self.judge.plain_decision(expected.out_of_fold)
        return Predictions(*(self.scale.snap(decision(rows, None)) for rows in expected))

    @property
    def informants(self) -> list[str]:
        """The members whose predictions its rows have."""
        return members_among(self.competition.ratings.pairs.context)

    @cached_property
    def scale(self) -> Scale:
        return Scale.of(
            self.competition.ratings.values,
            rounded=self.rounded,
            spellings=self.competition.spellings,
        )

    def sample_of_users(self, n_ratings: int) -> Problem:
        """The same problem for a fixed random share of the users, with about so many ratings."""
        assert self.folds
        whole = self.competition
        chosen = np.random.default_rng(0).random(len(whole.users)) < n_ratings / len(self)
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
    def _treatment(self) -> list[str]:
        """Fits and trials that took a far tail as it came must not pass for tamed ones."""
        tamed = ["tamed"] if has_far_tail(self.competition.dataset()) else []
        return tamed if self.metric.scale == "linear" else [*tamed, self.metric.scale]

    @cached_property
    def _rows_by_fold(self) -> list[NDArray[np.intp]]:
        return [np.flatnonzero(self.parts == fold) for fold in range(self.n_folds)]

    @property
    def _assignment(self) -> NDArray[np.int8]:
        assert self.folds
        return self.folds.assignment

    def _mask(self, fold: int) -> NDArray[np.bool_]:
        return np.equal(self._assignment, fold)
