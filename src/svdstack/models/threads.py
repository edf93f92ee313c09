"""Running a kernel on several threads at once."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import joblib
import numpy as np
from threadpoolctl import ThreadpoolController

from svdstack.models.kernels.arguments import Team


def usable_threads(n_jobs: int | None) -> int:
    """scikit-learn's meaning of `n_jobs`, but never more than the cores, as threads spin."""
    cores: int = joblib.cpu_count()  # within the affinity mask, and a container's limit
    n_jobs = n_jobs or 1
    return max(1, cores + 1 + n_jobs) if n_jobs < 0 else min(n_jobs, cores)


class Threads(ThreadPoolExecutor):
    """The calling thread and `size - 1` more, kept for a whole fit."""

    def __init__(self, size: int) -> None:
        super().__init__(max(1, size - 1), thread_name_prefix="svdstack-kernel")
        self.size = size
        self._team_size, self._compiled = 1 << (size.bit_length() - 1), False

    def run(self, kernel: Callable[..., None], n_shards: int, *args: Any) -> None:
        """Call `kernel(team, *args)` on as many threads as can share the shards equally."""
        size, started, worked = min(n_shards, self._team_size), time.monotonic(), time.thread_time()
        arrivals = np.zeros(16, np.int64)[8:]  # a cache line to itself
        try:
            others = [self.submit(kernel, Team(n, size, arrivals), *args) for n in range(1, size)]
            kernel(Team(0, size, arrivals), *args)
        except BaseException:
            arrivals[0] = 2**61  # nobody may go on waiting for this thread
            raise
        for other in others:
            other.result()
        # On a busy machine the threads keep waiting for one that is off its core, and fewer are
        # much faster. The result is the same.
        elapsed, worked = time.monotonic() - started, time.thread_time() - worked
        if self._compiled and elapsed > 0.1 and worked < 0.6 * elapsed:
            self._team_size = max(1, size // 2)
        self._compiled = True

    def share(self, kernel: Callable[..., None], *args: Any) -> None:
        """Call `kernel(thread, n_threads, *args)` on every thread. They never meet."""
        others = [self.submit(kernel, n, self.size, *args) for n in range(1, self.size)]
        kernel(0, self.size, *args)
        for other in others:
            other.result()


class _OneBlasThread:
    """Holds BLAS at one thread while any fit runs. On more it would give other bits."""

    def __init__(self) -> None:
        self._lock, self._fits = threading.Lock(), 0

    @cached_property
    def _pools(self) -> ThreadpoolController:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._fits:
                self._limit = self._pools.limit(limits=1)
            self._fits += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._fits -= 1
            if not self._fits:
                self._limit.restore_original_limits()


one_blas_thread = _OneBlasThread()
