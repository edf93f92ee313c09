"""What the steps of one run share."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from svdstack.jobs.dispatch import Dispatcher
from svdstack.settings.settings import Settings
from svdstack.tuning.budget import Budget
from svdstack.workspace.records import Run

if TYPE_CHECKING:  # Dask's workers import this module, and have no use for MLflow.
    from svdstack.flows.steps.preparing import Plan
    from svdstack.services.tracking import Tracker

_current: ContextVar[Context] = ContextVar("svdstack")


class Context:
    """Not a flow parameter, which Prefect would send to its API and with every remote task.

    Nor a dataclass, which Prefect would search for futures at every call of a task.
    """

    def __init__(
        self, settings: Settings, run: Run, plan: Plan, dispatcher: Dispatcher, tracker: Tracker
    ) -> None:
        self.settings = settings
        self.run, self.record, self.workspace = run, run.record, run.workspace
        self.plan, self.problem, self.tuning_problem = plan, plan.problem, plan.tuning_problem
        self.dispatcher, self.progress = dispatcher, dispatcher.progress
        self.tracker = tracker
        started = run.record.started.timestamp()
        self.budget = Budget(settings.time_limit, started, plan.problem, dispatcher)

    @staticmethod
    def current() -> Context:
        return _current.get()

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def note(self, text: str) -> None:
        self.record.notes.append(text)
        self.progress.note(text)

    def warn(self, text: str) -> None:
        self.record.notes.append(text)
        self.progress.warn(text)

    @contextmanager
    def finishing(self, title: str) -> Iterator[None]:
        """A stage after the training, whose time is the product's and not orchestration's."""
        self.progress.stage(title)
        started = time.time()
        yield
        self.record.timings.finishing += time.time() - started
