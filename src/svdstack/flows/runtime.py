"""What a flow's steps run with. It holds none of the data, and none of their results."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prefect import task
from prefect.cache_policies import NO_CACHE

from svdstack.jobs.dispatch import Dispatcher
from svdstack.jobs.foreign import is_ours
from svdstack.jobs.problem import Problem
from svdstack.jobs.progress import Journal
from svdstack.jobs.recipes import Recipe
from svdstack.services.tracking import Tracker
from svdstack.settings.settings import Settings
from svdstack.tuning.budget import Budget
from svdstack.workspace.records import Run

step = task(cache_policy=NO_CACHE, persist_result=False)
"""Fits are cached by their content. Prefect's own cache would hash all the data at every call."""


class Runtime:
    # With slots and no dataclass fields, Prefect neither searches it nor sends it to its API.
    __slots__ = ("dispatcher", "journal", "opening", "tracker", "workspace")

    def __init__(
        self, run: Run, dispatcher: Dispatcher, tracker: Tracker, journal: Journal
    ) -> None:
        self.workspace = run.workspace
        self.opening = run.record
        """The record as it stands before the flow: its name, its settings and its clock."""
        self.dispatcher, self.tracker, self.journal = dispatcher, tracker, journal

    def budget(self, settings: Settings, problem: Problem, recipes: list[Recipe]) -> Budget:
        started = self.opening.started.timestamp()
        keep_models = settings.save_model and all(is_ours(r.estimator) for r in recipes)
        return Budget(settings.time_limit, started, problem, self.dispatcher, keep_models)

    @contextmanager
    def finishing(self, title: str) -> Iterator[None]:
        """A stage after the training, whose time is the product's and not orchestration's."""
        self.journal.stage(title)
        started = time.time()
        yield
        self.opening.timings.finishing += time.time() - started
