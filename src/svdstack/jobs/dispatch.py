"""Running jobs as Prefect tasks, within one budget of threads, and never twice."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext, TaskRunContext
from prefect.task_runners import ThreadPoolTaskRunner

from svdstack.jobs.cache import Cache
from svdstack.jobs.job import HeldStage, Job, Result, execute, holding
from svdstack.jobs.progress import Progress
from svdstack.storage.records import Timings
from svdstack.tasks.stage import Stage

SECONDS_BETWEEN_REPORTS = 0.25


@task(name="fit", task_run_name="{job.label}", cache_policy=NO_CACHE, persist_result=False)
def fit(job: Job, threads: int) -> Result:
    return execute(job, threads)


@dataclass(frozen=True)
class Workers:
    """Where jobs run: on this process's threads, or on a cluster."""

    runner: Any
    """Prefect's task runner."""
    fits: int
    """How many fits may run at once."""
    threads: int
    """The most threads for all fits together. It is strict, since waiting kernels spin."""
    send: Callable[[Stage], None] | None = None
    """Gives a stage to workers in other processes."""
    watch: Callable[[], None] = lambda: None
    """Called while fits are awaited. It raises if there is nobody left to do them."""

    @staticmethod
    def local(fits: int, threads: int) -> Workers:
        return Workers(ThreadPoolTaskRunner(fits), fits, threads)

    @property
    def remote(self) -> bool:
        return self.send is not None


class Dispatcher(ExitStack):
    """Runs jobs on the workers. Leaving it as a context manager stops any running fit."""

    def __init__(
        self, cache: Cache, workers: Workers, progress: Progress, timings: Timings
    ) -> None:
        super().__init__()
        self.cache, self.workers, self.progress = cache, workers, progress
        self._timings = timings
        self._seen: set[str] = set()
        self._held: dict[Stage, HeldStage] = {}

    def run(self, stage: Stage, jobs: Sequence[Job]) -> list[Result]:
        """Each job's result. Jobs start in order, and each is one unit of progress."""
        distinct = {job.key: job for job in jobs}
        found = {key: self.cache.get(job, stage.metric.key) for key, job in distinct.items()}
        results = {key: result for key, result in found.items() if result}
        self._timings.reused_fits += len(results.keys() - self._seen)
        self._seen |= distinct.keys()
        missing = [job for key, job in distinct.items() if key not in results]
        self.progress.advance(len(jobs) - len(missing))
        if not missing:
            return [results[job.key] for job in jobs]
        held = self._hold(stage)
        try:
            with _without_parameters():
                fresh = self._train(held, deque(missing))
        except BaseException:
            held.cancelled.set()
            raise
        self._timings.fits += len(fresh)
        self._timings.training += _seconds_covered(list(fresh.values()))
        results |= fresh
        return [results[job.key] for job in jobs]

    def _hold(self, stage: Stage) -> HeldStage:
        if stage not in self._held:
            self._held[stage] = self.enter_context(holding(stage))
            if self.workers.send:
                self.workers.send(stage)
        return self._held[stage]

    def _train(self, held: HeldStage, waiting: deque[Job]) -> dict[str, Result]:
        results: dict[str, Result] = {}
        running: dict[Any, tuple[Job, int]] = {}
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        reported = 0.0

        def fetch(future: Any) -> None:
            with suppress(BaseException):  # `result` raises it again, in the loop below.
                future.wait()
            finished.put(future)

        def start_fetching(future: Any) -> None:
            """A result whose worker is lost may never arrive. That must hold up neither the loop
            below, nor the one thread that Dask has for all callbacks, nor the program's exit."""
            threading.Thread(target=fetch, args=[future], daemon=True).start()

        def start_more() -> None:
            # A cluster is sent spare jobs, so that no worker waits for the network.
            room = self.workers.fits * (2 if self.workers.remote else 1)
            while waiting and len(running) < room:
                threads = self._threads_for(len(waiting), [used for _, used in running.values()])
                job = waiting.popleft()
                future = fit.submit(job, threads)
                running[future] = job, threads
                future.add_done_callback(start_fetching)

        start_more()
        while running:
            try:
                future = finished.get(timeout=SECONDS_BETWEEN_REPORTS)
            except queue.Empty:
                self.workers.watch()
            else:
                job, _ = running.pop(future)
                results[job.key] = future.result()
                start_more()
                self.cache.put(job, results[job.key])
            done = len(results) + sum(
                held.progress.get(job.key, 0.0) for job, _ in running.values()
            )
            self.progress.advance(done - reported)
            reported = done
        return results

    def _threads_for(self, waiting: int, in_use: list[int]) -> int:
        """The threads for the next fit: one, unless there are more threads than fits to run."""
        fits, threads = self.workers.fits, self.workers.threads
        if self.workers.remote:
            return threads // fits
        return max(1, (threads - sum(in_use)) // min(waiting, fits - len(in_use)))


@contextmanager
def _without_parameters() -> Iterator[None]:
    """Keep Prefect from sending the calling flow's and task's parameters with each remote fit."""
    with ExitStack() as stack:
        for context in filter(None, (FlowRunContext.get(), TaskRunContext.get())):
            stack.enter_context(context.model_copy(update={"parameters": {}}))
        yield


def _seconds_covered(results: list[Result]) -> float:
    """For how long at least one of the fits was running."""
    covered = reached = 0.0
    for result in sorted(results, key=lambda result: result.started):
        end = result.started + result.seconds
        covered += max(0.0, end - max(reached, result.started))
        reached = max(reached, end)
    return covered
