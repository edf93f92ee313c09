"""Running a kernel on several threads: the pool, a barrier, and the floating-point mode."""

import os
import platform
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import joblib
import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from svdstack.kernels.numba_internals import array_data, counting_loop, declare_function, stack_slot
from svdstack.kernels.vectors import primitive

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_SPINS_BEFORE_YIELDING = 4000
_FLUSH_TO_ZERO = 0x8040


T = TypeVar("T")

_MEASURED_SECONDS = 0.04
_LEAST_SHARE = 0.75  # of that time, that every thread must have spent on a core
_BACKOFF = 20  # times the measured time, before all the threads are tried again


def usable_threads(n_jobs: int | None) -> int:
    """scikit-learn's meaning of `n_jobs`, but never more than the cores, as threads spin."""
    if not n_jobs or n_jobs == 1:  # Counting the cores takes as long as a small fit.
        return 1
    cores: int = joblib.cpu_count()  # within the affinity mask, and a container's limit
    return max(1, cores + 1 + n_jobs) if n_jobs < 0 else min(n_jobs, cores)


class Team(NamedTuple):
    """A thread's number, how many run the kernel with it, and the counter of their barrier."""

    thread: int
    size: int
    arrivals: NDArray[np.int64]


class Threads(ThreadPoolExecutor):
    """The calling thread and `size - 1` more, kept for a whole fit."""

    def __init__(self, size: int) -> None:
        super().__init__(max(1, size - 1), thread_name_prefix="svdstack-kernel")
        self.size = size
        self._limit = _ThreadLimit(1 << (size.bit_length() - 1))

    def run(self, kernel: Any, n_shards: int, *args: Any) -> None:
        """Call `kernel(team, *args)` on as many threads as can share the shards equally."""
        size, started = min(n_shards, self._limit.size), time.monotonic()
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
            self._limit.record(time.monotonic() - started, least)

    def share(self, kernel: Callable[..., T], *args: Any) -> list[T]:
        """Call `kernel(thread, n_threads, *args)` on every thread, with no barrier between them."""
        others = [self.submit(kernel, n, self.size, *args) for n in range(1, self.size)]
        return [kernel(0, self.size, *args), *(other.result() for other in others)]


class _ThreadLimit:
    """Chooses how many threads run the next epoch. The result is the same for any number.

    On a busy machine, the threads keep waiting at the barrier for one that has lost its core, and
    then fewer threads are much faster.
    """

    def __init__(self, most: int) -> None:
        self.size = self._most = most
        self._elapsed = self._worked = self._backoff = 0.0

    def record(self, elapsed: float, worked: float) -> None:
        """Record an epoch: its wall time, and the least CPU time that one of its threads got."""
        self._elapsed, self._worked = self._elapsed + elapsed, self._worked + worked
        if self._elapsed < _MEASURED_SECONDS:
            return
        self._backoff -= self._elapsed
        if self.size > 1 and self._worked < _LEAST_SHARE * self._elapsed:
            self.size, self._backoff = self.size // 2, _BACKOFF * self._elapsed
        elif self._backoff <= 0:
            self.size = self._most
        self._elapsed = self._worked = 0.0


class _OneBlasThread:
    """Limits BLAS to one thread while any fit runs, since its results depend on the number."""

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


@primitive
def barrier(typing: Any, arrivals: Any, n_threads: Any) -> Any:
    """Wait until every thread has come here. `arrivals[0]` counts all arrivals so far.

    Threads synchronise every few microseconds, so they spin, and yield the core only after a while.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        counter = array_data(context, builder, arrivals, values[0])
        count = values[1]
        with builder.if_then(builder.icmp_signed(">", count, _LONG(1))):
            before = builder.atomic_rmw("add", counter, _LONG(1), "acq_rel")
            goal = builder.mul(builder.add(builder.udiv(before, count), _LONG(1)), count)
            with counting_loop(builder, _LONG(2**62)) as spin:
                seen = builder.load_atomic(counter, "acquire", 8)
                with builder.if_then(builder.icmp_signed(">=", seen, goal)):
                    spin.do_break()
                with builder.if_then(
                    builder.icmp_signed(">", spin.index, _LONG(_SPINS_BEFORE_YIELDING))
                ):
                    _call(builder, "SwitchToThread" if os.name == "nt" else "sched_yield", _INT)

    return types.none(arrivals, types.int64), emit


@primitive
def flush_denormals(typing: Any) -> Any:
    """Treat denormals as zero on this thread. Returns the mode for `restore_float_mode`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _swap_float_mode(builder, lambda mode: builder.or_(mode, _INT(_FLUSH_TO_ZERO)))

    return types.int32(), emit


@primitive
def restore_float_mode(typing: Any, mode: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _swap_float_mode(builder, lambda _: values[0])

    return types.none(types.int32), emit


def _swap_float_mode(builder: Any, change: Any) -> Any:
    """Only x86 slows down on denormals, so elsewhere this does nothing."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return _INT(0)
    slot = stack_slot(builder, _INT)
    address = builder.bitcast(slot, ir.IntType(8).as_pointer())
    _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), address)
    before = builder.load(slot)
    builder.store(change(before), slot)
    _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), address)
    return before


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(declare_function(builder.module, kind, name), arguments)
