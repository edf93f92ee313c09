"""Running a kernel on several threads at once."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

import joblib
import numpy as np
from threadpoolctl import ThreadpoolController

from svdstack.models.kernels.arguments import Team

T = TypeVar("T")

_SECONDS_TO_JUDGE, _LEAST_SHARE = 0.04, 0.75
_REST = 20  # times as long as was spent finding out, before all the threads are tried again


def usable_threads(n_jobs: int | None) -> int:
    """scikit-learn's meaning of `n_jobs`, but never more than the cores, as threads spin."""
    if not n_jobs or n_jobs == 1:  # Counting the cores takes as long as a small fit.
        return 1
    cores: int = joblib.cpu_count()  # within the affinity mask, and a container's limit
    return max(1, cores + 1 + n_jobs) if n_jobs < 0 else min(n_jobs, cores)


class _Pacer:
    """How many threads to keep in step. The result is the same for any number.

    On a busy machine they keep waiting for one that is off its core, and fewer are much faster.
    """

    def __init__(self, most: int) -> None:
        self.size = self._most = most
        self._elapsed = self._worked = self._rest = 0.0

    def note(self, elapsed: float, worked: float) -> None:
        """Of one epoch: its seconds, and the least that a thread was on a core."""
        self._elapsed, self._worked = self._elapsed + elapsed, self._worked + worked
        if self._elapsed < _SECONDS_TO_JUDGE:
            return
        self._rest -= self._elapsed
        if self.size > 1 and self._worked < _LEAST_SHARE * self._elapsed:
            self.size, self._rest = self.size // 2, _REST * self._elapsed
        elif self._rest <= 0:
            self.size = self._most
        self._elapsed = self._worked = 0.0


class Threads(ThreadPoolExecutor):
    """The calling thread and `size - 1` more, kept for a whole fit."""

    def __init__(self, size: int) -> None:
        super().__init__(max(1, size - 1), thread_name_prefix="svdstack-kernel")
        self.size = size
        self._pacer = _Pacer(1 << (size.bit_length() - 1))

    def run(self, kernel: Any, n_shards: int, *args: Any) -> None:
        """Call `kernel(team, *args)` on as many threads as can share the shards equally."""
        size, started = min(n_shards, self._pacer.size), time.monotonic()
        arrivals = np.zeros(16, np.int64)[8:]  # a cache line to itself
        n_compiled = len(kernel.overloads)

        def work(thread: int) -> float:
            before = time.thread_time()
            kernel(Team(thread, size, arrivals), *args)
            return time.thread_time() - before

        try:
            others = [self.submit(work, thread) for thread in range(1, size)]
            worked = work(0)
        except BaseException:
            arrivals[0] = 2**61  # nobody may go on waiting for this thread
            raise
        least = min([worked, *(other.result() for other in others)])
        if len(kernel.overloads) == n_compiled:  # or else the wait was for the compiler
            self._pacer.note(time.monotonic() - started, least)

    def share(self, kernel: Callable[..., T], *args: Any) -> list[T]:
        """Call `kernel(thread, n_threads, *args)` on every thread. They never meet."""
        others = [self.submit(kernel, n, self.size, *args) for n in range(1, self.size)]
        return [kernel(0, self.size, *args), *(other.result() for other in others)]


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
