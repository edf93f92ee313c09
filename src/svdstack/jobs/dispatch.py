"""Running jobs as Prefect tasks, within one budget of threads, and never twice."""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from svdstack.jobs.cache import Cache
from svdstack.jobs.job import Job, Result, execute
from svdstack.jobs.problem import Problem
from svdstack.jobs.progress import Progress
from svdstack.workspace.records import Timings

SECONDS_BETWEEN_REPORTS = 0.25


@task(name="fit", task_run_name="{job.label}", cache_policy=NO_CACHE, persist_result=False)
def fit(job: Job, threads: int) -> Result:
    return execute(job, threads)


@dataclass(frozen=True)
class Capacity:
    fits: int
    """How many may run at once."""
    threads: int
    """How many they have between them. Kernels spin while they wait, so this is never exceeded."""
    remote: bool = False


class Dispatcher:
    def __init__(
        self, cache: Cache, capacity: Capacity, progress: Progress, timings: Timings
    ) -> None:
        self.cache = cache
        self.capacity = capacity
        self.progress = progress
        self._timings = timings
        self._seen: set[str] = set()

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        """Each job's result. Jobs start in order, and each is one unit of progress."""
        distinct = {job.key: job for job in jobs}
        results = {key: result for key, job in distinct.items() if (result := self.cache.get(job))}
        self._timings.reused_fits += len(results.keys() - self._seen)
        self._seen |= distinct.keys()
        missing = [job for key, job in distinct.items() if key not in results]
        self.progress.advance(len(jobs) - len(missing))
        try:
            fresh = self._train(deque(missing))
        except BaseException:
            for job in missing:
                Problem.find(job.problem).cancelled.set()
            raise
        self._timings.fits += len(fresh)
        self._timings.training += _seconds_covered(list(fresh.values()))
        results |= fresh
        return [results[job.key] for job in jobs]

    def _train(self, waiting: deque[Job]) -> dict[str, Result]:
        results: dict[str, Result] = {}
        running: dict[Any, tuple[Job, int]] = {}
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        reported = 0.0

        def start_more() -> None:
            # A cluster is sent spare jobs, so that no worker waits for the network.
            room = self.capacity.fits * (2 if self.capacity.remote else 1)
            while waiting and len(running) < room:
                threads = self._share(len(waiting), [used for _, used in running.values()])
                job = waiting.popleft()
                future = fit.submit(job, threads)
                running[future] = job, threads
                future.add_done_callback(finished.put)

        start_more()
        while running:
            try:
                future = finished.get(timeout=SECONDS_BETWEEN_REPORTS)
            except queue.Empty:
                pass
            else:
                job, _ = running.pop(future)
                results[job.key] = future.result()
                start_more()
                self.cache.put(job, results[job.key])
            done = len(results) + sum(
                Problem.find(job.problem).progress.get(job.key, 0.0) for job, _ in running.values()
            )
            self.progress.advance(done - reported)
            reported = done
        return results

    def _share(self, waiting: int, in_use: list[int]) -> int:
        """The threads for the next fit: one, unless there are more threads than fits to run."""
        fits, threads = self.capacity.fits, self.capacity.threads
        if self.capacity.remote:
            return threads // fits
        return max(1, (threads - sum(in_use)) // min(waiting, fits - len(in_use)))


def _seconds_covered(results: list[Result]) -> float:
    """For how long at least one of the fits was running."""
    covered = reached = 0.0
    for result in sorted(results, key=lambda result: result.started):
        end = result.started + result.seconds
        covered += max(0.0, end - max(reached, result.started))
        reached = max(reached, end)
    return covered
