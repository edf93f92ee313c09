"""What a flow's steps run with. It holds none of the data, and none of their results."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import opaque

from svdstack.flows.values import Inputs
from svdstack.jobs.dispatch import Dispatcher
from svdstack.jobs.progress import Journal
from svdstack.services.environment import mlflow_is_elsewhere
from svdstack.services.mlflow_tracking import Tracker
from svdstack.services.prefect_server import LocalServer, leave_if_lost
from svdstack.settings.settings import Settings
from svdstack.storage.records import Run
from svdstack.tasks.stage import Stage
from svdstack.tuning.budget import Budget

P = ParamSpec("P")
R = TypeVar("R")


def step(function: Callable[P, R]) -> Callable[P, R]:
    """Declares a Prefect task, with Prefect's cache off: it would hash all the data at every call.

    Prefect draws the graph by searching the arguments for earlier tasks' results. That is slow, and
    is needed only inside lists and stages, which the flows make from such results.
    """
    declared: Any = task(cache_policy=NO_CACHE, persist_result=False)(function)

    @wraps(function)
    def call(*values: P.args, **keywords: P.kwargs) -> R:
        given = (one if isinstance(one, list | Stage) else opaque(one) for one in values)
        return cast(R, declared(*given, **keywords))

    return call


class Runtime:
    # With slots and no dataclass fields, Prefect neither searches it nor sends it to its API.
    __slots__ = ("api", "dispatcher", "journal", "outcome", "record", "tracker", "workspace")

    def __init__(
        self,
        run: Run,
        dispatcher: Dispatcher,
        tracker: Tracker,
        journal: Journal,
        api: LocalServer | None = None,
    ) -> None:
        self.workspace = run.workspace
        self.record = run.record
        """The record as it stands before the flow: its name, its settings and its clock."""
        self.dispatcher, self.tracker, self.journal = dispatcher, tracker, journal
        self.api = api
        self.outcome: Run | Exception | None = None
        """What the flow returned or raised, which Prefect cannot pass on without its API."""

    @property
    def mlflow_is_elsewhere(self) -> bool:
        return mlflow_is_elsewhere(self.workspace.mlflow_database)

    def budget(self, settings: Settings, stage: Stage) -> Budget:
        started = self.record.started.timestamp()
        return Budget(settings.time_limit, started, stage, self.dispatcher)

    def save(self, run: Run) -> None:
        """Write run.json, which marks the run as finished."""
        run.record.run_id = self.tracker.run_id
        run.record.timings.total = time.time() - run.record.started.timestamp()
        run.save()

    @contextmanager
    def finishing(self, title: str) -> Iterator[None]:
        """Report a progress stage after training, and add its time to `timings.finishing`."""
        self.journal.stage(title)
        started = time.time()
        yield
        self.record.timings.finishing += time.time() - started


Steps = Callable[[Settings, Inputs, Runtime], Run]


def pipeline(steps: Steps) -> Any:
    """A flow that ends, and keeps its result, even if Prefect's API is lost on the way."""

    @wraps(steps)
    def run(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
        try:
            runtime.outcome = finished = steps(settings, inputs, runtime)
            runtime.save(finished)
        except Exception as error:
            runtime.outcome = error
            raise
        finally:
            if leave_if_lost(runtime.api):
                runtime.journal.warn("Prefect's API was lost, so it lacks the end of this run.")
        return finished

    return flow(persist_result=False, validate_parameters=False)(run)
