"""The one kind of work that flows hand out: fit an estimator, and predict with it."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from sklearn.base import clone

from svdstack.ensemble.members import Fitted, Prediction, Role
from svdstack.errors import DivergenceError
from svdstack.jobs.foreign import ForeignScorer, fit_foreign, is_ours, role_of
from svdstack.jobs.foreign_retriever import ForeignRetriever, fit_retriever
from svdstack.metrics.metric import MetricInfo
from svdstack.storage.records import Curve, Trial
from svdstack.tasks.stage import Stage
from svdstack.tasks.task import make_task

CURVE_POINTS = 8

PruningThresholds = tuple[tuple[int, float], ...]
"""(point on the learning curve, the loss above which a trial stops there)"""


@dataclass(frozen=True)
class Job:
    """One fit and its predictions. The key decides the result, so it may be cached or repeated."""

    key: str
    label: str
    stage: str
    """The token of its `Stage`, which every process already holds."""
    estimator: Any
    fold: int | None
    """The fold to hold out and predict. None is the refit on all the rows."""
    with_context: bool = False
    """Whether somebody else's regressor gets the context columns."""
    thresholds: PruningThresholds | None = None
    """The pruning thresholds. Every trial has them, even if empty, and records a curve."""
    deadline: float = math.inf
    """Stop at this `time.time()`."""
    allowance: float = math.inf
    """Stop as soon as the fit is seen to need more thread-seconds than this."""
    must_predict: bool = False
    """When time is up, predict with the model as it stands."""


@dataclass
class Result:
    state: Literal["done", "pruned", "diverged", "late"] = "done"
    predictions: Prediction | None = None
    """Predictions for the held-out rows, or for the test if a refit's model cannot be kept."""
    fitted: Fitted | None = None
    """The fitted model, if the job was a refit."""
    curve: Curve = field(default_factory=list)
    curve_metric: tuple[str, ...] = ()
    """The key of the metric that `curve` measures."""
    nbytes: int | None = None
    importances: dict[str, float] = field(default_factory=dict)
    error: str = ""
    started: float = 0.0
    seconds: float = 0.0
    cost: float = math.inf
    """The thread-seconds that such a fit takes to finish, once its kernels are compiled."""


@dataclass(frozen=True)
class HeldStage:
    """A stage while this process runs its jobs."""

    stage: Stage
    cancelled: threading.Event = field(default_factory=threading.Event)
    progress: dict[str, float] = field(default_factory=dict)
    """For each job's key, the share of its epochs that is done."""


_held: dict[str, HeldStage] = {}


@contextmanager
def holding(stage: Stage) -> Iterator[HeldStage]:
    """Let this process's jobs find the stage. Any that are still running afterwards stop."""
    _held[stage.token] = held = HeldStage(stage)
    try:
        yield held
    finally:
        held.cancelled.set()
        del _held[stage.token]


def execute(job: Job, threads: int) -> Result:
    fit = _Fit(job, threads)
    try:
        fit.run()
    except _Stop:
        pass
    except DivergenceError as error:
        fit.result.state, fit.result.error = "diverged", str(error)
    fit.result.seconds = time.time() - fit.result.started
    return fit.result


class _Stop(Exception):
    """Ends a fit from inside its `on_epoch`."""


class _Fit:
    def __init__(self, job: Job, threads: int) -> None:
        self.job, self.threads = job, threads
        self.held = _held[job.stage]
        self.stage, self.metric = self.held.stage, self.held.stage.metric
        self.result = Result(started=time.time(), curve_metric=self.metric.key)
        self._epochs = 0
        self._warm = self.result.started

    def run(self) -> None:
        job = self.job
        if time.time() > job.deadline and not job.must_predict:
            self.result.state = "late"
            return
        training = self.stage.training
        if is_ours(job.estimator):
            dataset = training.dataset(job.fold)
            estimator = clone(job.estimator).set_params(n_jobs=self.threads)
            fitted = estimator.train(dataset, self._on_epoch, self.stage.fit_metric)
            self._measure(self._epochs, lambda: fitted)
        elif role_of(job.estimator) is Role.RETRIEVER:
            self.threads = 1  # It may not be safe to ask from two threads at once.
            fitted = fit_retriever(job.label, job.estimator, training.split, job.fold)
        else:
            dataset = training.dataset(job.fold)
            fitted = fit_foreign(job.label, job.estimator, dataset, self.stage, job.with_context)
        self._predict(fitted)
        self.result.cost = self._projected_cost(self._epochs)

    def _on_epoch(self, epoch: int, n_epochs: int, snapshot: Callable[[], Fitted]) -> None:
        job, result = self.job, self.result
        if self.held.cancelled.is_set():
            raise CancelledError
        self.held.progress[job.key] = epoch / n_epochs
        self._epochs = epoch
        if epoch == 1:
            self._warm = time.time()
        if epoch == n_epochs:
            return
        if epoch > 2:
            result.cost = self._projected_cost(n_epochs)
        if time.time() > job.deadline or (epoch > 2 and result.cost > job.allowance):
            result.state = "late"
            if job.must_predict:
                self._predict(snapshot())
            raise _Stop
        if epoch in curve_epochs(n_epochs):
            self._measure(epoch, snapshot)
            if pruned_at(result.curve, job.thresholds or (), self.metric.info):
                result.state = "pruned"
                raise _Stop

    def _projected_cost(self, n_epochs: int) -> float:
        """The whole fit's projected cost, ignoring the first epoch, which may compile kernels."""
        scale = n_epochs / (self._epochs - 1) if self._epochs > 1 else 1.0
        since = self._warm if self._epochs > 1 else self.result.started
        return (time.time() - since) * scale * self.threads

    def _measure(self, epoch: int, snapshot: Callable[[], Fitted]) -> None:
        curve = self.result.curve
        is_due = self.job.fold == 0 and not (curve and curve[-1][0] == epoch)
        if is_due and (score := self.stage.validation.curve_point(snapshot())) is not None:
            curve.append((epoch, score))

    def _predict(self, fitted: Fitted) -> None:
        result, fold, test = self.result, self.job.fold, self.stage.test_rows
        result.nbytes, result.importances = fitted.nbytes, fitted.importances()
        if fold is not None:
            result.predictions = self.stage.validation.predict(fitted, fold, self.threads)
        elif isinstance(fitted, ForeignScorer) and test is not None:
            result.predictions = fitted.predict(test)
        elif isinstance(fitted, ForeignRetriever):
            task = make_task(self.stage.training.split.competition, self.metric)
            result.predictions = task.predict_test(fitted)
        else:
            result.fitted = fitted


def curve_epochs(n_epochs: int) -> list[int]:
    """The epochs after which a learning curve is measured: evenly spread, the last included."""
    return sorted({-(-point * n_epochs // CURVE_POINTS) for point in range(1, CURVE_POINTS + 1)})


def pruning_thresholds(earlier: Iterable[Trial], info: MetricInfo) -> PruningThresholds:
    """The median of earlier curves at the same share of their epochs, from half-way on.

    Not sooner, because strongly regularised settings start slowly and often finish best.
    """
    losses = defaultdict(list)
    for trial in earlier:
        if trial.state == "complete" and len(trial.curve) == CURVE_POINTS:
            for point in range(CURVE_POINTS // 2 - 1, CURVE_POINTS - 1):
                losses[point].append(info.loss(trial.curve[point][1]))
    return tuple((point, statistics.median(at)) for point, at in losses.items() if len(at) >= 3)


def pruned_at(curve: Curve, thresholds: PruningThresholds, info: MetricInfo) -> int | None:
    """How many points a curve has when a threshold stops it, if it does.

    A curve above a threshold goes on while it falls fast enough to end below the last one.
    """
    for point, limit in thresholds:
        if point < len(curve):
            before, now = (info.loss(score) for _, score in curve[point - 1 : point + 1])
            hoped_for = now - max(before - now, 0.0) * (CURVE_POINTS - 1 - point)
            if now > limit and hoped_for > thresholds[-1][1]:
                return point + 1
    return None
