"""What the members of one role train on, and how their fits are validated."""

from __future__ import annotations

import sys
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats
from svdstack.data.digests import digest_of
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.ensemble.members import Fitted, Prediction
from svdstack.fingerprints import digest
from svdstack.memory import return_freed_memory
from svdstack.metrics.metric import RMSE, Metric
from svdstack.splitting.splitters import Split

KEY_VERSION = 1
"""Part of every fit's key. Raising it makes every cached fit and study be made again."""
RATINGS_KEPT = 30_000_000
"""Folds' data sets stay cached until they hold this many ratings between them."""

K = TypeVar("K")
V = TypeVar("V")
F = TypeVar("F", bound=Fitted)
G = TypeVar("G", bound=np.generic)
P = TypeVar("P", bound=Prediction)
Parts = NDArray[np.int8]
"""The fold of each held-out row."""


class ProcessCache(Generic[K, V]):
    """A thread-safe cache of a function's latest results. A pickled copy starts empty."""

    def __init__(self, build: Callable[[K], V], room: int = sys.maxsize) -> None:
        self._build, self._room = build, room
        self._made: dict[K, V] = {}
        self._lock = threading.RLock()

    def __call__(self, key: K) -> V:
        with self._lock:
            if key not in self._made:
                if len(self._made) >= self._room:
                    del self._made[next(iter(self._made))]
                self._made[key] = self._build(key)
            return self._made[key]

    def __reduce__(self) -> tuple[type, tuple[Callable[[K], V], int]]:
        return ProcessCache, (self._build, self._room)

    def clear(self) -> None:
        with self._lock:
            self._made.clear()


class TrainingData:
    """A `Dataset` for each fold. The fold None gives all the rows, for the refit."""

    def __init__(
        self, split: Split, build: Callable[[int | None], Dataset], variant: str = ""
    ) -> None:
        """`variant` names what `build` makes of the split, for the cache."""
        self.split, self._variant = split, variant
        self.n_rows = len(split.competition.ratings)
        self.folds: list[int | None] = [*range(split.n_folds), None]
        room = max(1, RATINGS_KEPT // self.n_rows)
        self.holds_every_fold = room >= len(self.folds)
        self.dataset = ProcessCache(build, room)

    def digest(self, fold: int | None) -> str:
        return digest(self.split.digest(fold), self._variant)

    def release(self) -> None:
        """Free the cached data sets."""
        self.dataset.clear()
        return_freed_memory()


@dataclass(frozen=True, eq=False)
class HeldOutRows:
    """The rows that the folds hold out. Out-of-fold predictions follow their order."""

    truth: Ratings
    parts: Parts
    n_folds: int

    def __len__(self) -> int:
        return len(self.truth)

    def of_fold(self, fold: int) -> Ratings:
        return self.truth if self.n_folds == 1 else self.truth.take(self.parts == fold)

    def gather(self, by_fold: Sequence[NDArray[G]]) -> NDArray[G]:
        """Values for each fold's rows, put in the order of all the rows."""
        rows = np.empty((len(self), *by_fold[0].shape[1:]), by_fold[0].dtype)
        for fold, theirs in enumerate(by_fold):
            rows[self.parts == fold] = theirs
        return rows

    @cached_property
    def digest(self) -> str:
        return digest_of(self.truth.pairs.users, self.truth.pairs.items, self.parts)


class Validation(ABC, Generic[F, P]):
    """What a fold's fitted model (type F) predicts, and how the predictions (P) are scored."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash of the rows or queries to predict."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows or lists to predict, over all folds."""

    @abstractmethod
    def predict(self, fitted: F, fold: int, threads: int = 1) -> P: ...

    @abstractmethod
    def gather(self, by_fold: Sequence[P]) -> P:
        """The out-of-fold predictions, from each fold's."""

    def curve_point(self, fitted: F) -> float | None:
        """For a learning curve: the score on a sample of the first fold, if that is quick."""
        return None

    @property
    def trial_folds(self) -> range:
        """The first few folds, which a trial is scored on. Empty if the stage is not tuned."""
        return range(0)

    def score_trial(self, by_fold: Sequence[P]) -> float:
        raise NotImplementedError

    def estimated_gain(self, member: P, others: Sequence[P]) -> float:
        """An estimate, from the first fold, of what `member` adds to `others`. Higher is better."""
        return 0.0


@dataclass(frozen=True, eq=False)
class RowValidation(Validation[F, Floats]):
    """Validation in which each fit predicts its fold's held-out rows."""

    rows: HeldOutRows

    @property
    def digest(self) -> str:
        return self.rows.digest

    def __len__(self) -> int:
        return len(self.rows)

    def gather(self, by_fold: Sequence[Floats]) -> Floats:
        return self.rows.gather(by_fold) if by_fold else np.empty(0, np.float32)


@dataclass(frozen=True, eq=False)
class Stage:
    """The training and validation that the members of one role share. Each worker gets it once."""

    training: TrainingData
    validation: Validation[Any, Any]
    """Its type arguments depend on the role: it validates retrievers or scorers."""
    metric: Metric
    fit_metric: Metric = RMSE
    """The metric that sets the scale to train on, and that scores early stopping."""
    test_rows: Pairs | None = None
    """The test's pairs. None for candidates, which are unknown until retrievers are trained."""
    inputs: tuple[str, ...] = ()
    """The members whose predictions are columns of its rows."""
    candidates: str | None = None
    """A hash of the stage's rows, if they are retrieved candidates."""
    why_not: str | None = None
    """The reason, if no member can be trained on this stage."""
    smaller: Callable[[], Stage] | None = None
    """Makes this stage for a sample of the users, if tuning is to use a sample."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)
    """The id by which jobs refer to this stage."""

    @property
    def is_first(self) -> bool:
        """Whether it builds on no earlier member. If such a stage trains none, the run fails."""
        return not (self.inputs or self.candidates)

    def digest(self, fold: int | None) -> str:
        """A hash of all the data that a fit on this fold, and its predictions, depend on."""
        asked = None if fold is None else self.validation.digest
        return digest(KEY_VERSION, self.training.digest(fold), asked, self.fit_metric.scale)
