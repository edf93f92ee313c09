"""The one kind of work that flows hand out: fit an estimator, and predict with it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from sklearn.base import clone

from svdstack.arrays import Floats
from svdstack.ensemble.members import Scorer
from svdstack.errors import DivergenceError
from svdstack.jobs.curves import Bar, curve_epochs, pruned_at
from svdstack.jobs.foreign import ForeignFit, is_ours
from svdstack.jobs.problem import Problem
from svdstack.storage.records import Curve


@dataclass(frozen=True)
class Job:
    """A pure function of its key, so it may be repeated, cached or run anywhere."""

    key: str
    label: str
    problem: str
    """The `Problem.token` of its data, which every process already holds."""
    estimator: Any
    fold: int | None
    """The fold to hold out and predict. None fits everything and predicts the test pairs."""
    with_context: bool = False
    """Whether somebody else's regressor gets the context columns."""
    keep_model: bool = False
    bar: Bar | None = None
    """A trial has one, even if it is empty, and needs a learning curve under its own metric."""
    deadline: float = math.inf
    """Stop at this `time.time()`."""
    allowance: float = math.inf
    """Stop as soon as the fit is seen to need more thread-seconds than this."""
    must_predict: bool = False
    """When time is up, predict with the model as it stands."""


@dataclass
class Result:
    state: Literal["done", "pruned", "diverged", "late"] = "done"
    predictions: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    fitted: Scorer | None = None
    curve: Curve = field(default_factory=list)
    watched: tuple[str, ...] = ()
    """The key of the metric that the curve is of."""
    nbytes: int | None = None
    importances: dict[str, float] = field(default_factory=dict)
    error: str = ""
    started: float = 0.0
    seconds: float = 0.0
    cost: float = math.inf
    """The thread-seconds that such a fit takes to finish, once its kernels are compiled."""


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
        self.problem = Problem.find(job.problem)
        self.metric = self.problem.metric
        self.result = Result(started=time.time(), watched=self.metric.key)
        self._epochs = 0
        self._warm = self.result.started

    def run(self) -> None:
        job = self.job
        if time.time() > job.deadline and not job.must_predict:
            self.result.state = "late"
            return
        dataset = self.problem.dataset(job.fold)
        if is_ours(job.estimator):
            estimator = clone(job.estimator).set_params(n_jobs=self.threads)
            fitted = estimator.train(dataset, self._on_epoch, self.problem.fit_metric)
            self._measure(self._epochs, lambda: fitted)
        else:
            fitted = ForeignFit(job.label, job.estimator, dataset, self.problem, job.with_context)
        self._predict(fitted)
        self.result.cost = self._projected_cost(self._epochs)

    def _on_epoch(self, epoch: int, n_epochs: int, snapshot: Callable[[], Scorer]) -> None:
        job, result = self.job, self.result
        if self.problem.cancelled.is_set():
            raise CancelledError
        self.problem.progress[job.key] = epoch / n_epochs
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
            if pruned_at(result.curve, job.bar or (), self.metric.info):
                result.state = "pruned"
                raise _Stop

    def _projected_cost(self, n_epochs: int) -> float:
        """Leaves out the first epoch, which may have compiled the kernels."""
        scale = n_epochs / (self._epochs - 1) if self._epochs > 1 else 1.0
        since = self._warm if self._epochs > 1 else self.result.started
        return (time.time() - since) * scale * self.threads

    def _measure(self, epoch: int, snapshot: Callable[[], Scorer]) -> None:
        curve = self.result.curve
        is_due = self.job.fold == 0 and not (curve and curve[-1][0] == epoch)
        if is_due and (score := self.problem.watch(snapshot())) is not None:
            curve.append((epoch, score))

    def _predict(self, fitted: Any) -> None:
        self.result.predictions = self.problem.ask(fitted, self.job.fold, self.threads)
        self.result.nbytes = fitted.nbytes
        self.result.importances = fitted.importances()
        if self.job.keep_model:
            self.result.fitted = fitted
