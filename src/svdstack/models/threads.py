"""Running a kernel on several threads at once."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from svdstack.models.kernels.arguments import Team


def usable_threads(n_jobs: int | None) -> int:
    """scikit-learn's meaning of `n_jobs`, but never more than the cores, as threads spin."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    n_jobs = n_jobs or 1
    return max(1, cores + 1 + n_jobs) if n_jobs < 0 else min(n_jobs, cores)


class Threads(ThreadPoolExecutor):
    """The calling thread and `size - 1` more, kept for a whole fit."""

    def __init__(self, size: int) -> None:
        super().__init__(max(1, size - 1), thread_name_prefix="svdstack-kernel")
        self.size = size

    def run(self, kernel: Callable[..., None], n_shards: int, *args: Any) -> None:
        """Call `kernel(team, *args)` on as many threads as can share the shards equally."""
        size = min(n_shards, 1 << (self.size.bit_length() - 1))
        arrivals = np.zeros(16, np.int64)[8:]  # a cache line to itself
        try:
            others = [self.submit(kernel, Team(n, size, arrivals), *args) for n in range(1, size)]
            kernel(Team(0, size, arrivals), *args)
        except BaseException:
            arrivals[0] = 2**61  # nobody may go on waiting for this thread
            raise
        for other in others:
            other.result()

    def share(self, kernel: Callable[..., None], *args: Any) -> None:
        """Call `kernel(thread, n_threads, *args)` on every thread. They never meet."""
        others = [self.submit(kernel, n, self.size, *args) for n in range(1, self.size)]
        kernel(0, self.size, *args)
        for other in others:
            other.result()
