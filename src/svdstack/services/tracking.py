"""Writing to a run's `Mirror` so that no fit waits for it, and no failure there ends the run."""

from __future__ import annotations

import itertools
import queue
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar, TypeVarTuple

from svdstack.errors import InputError
from svdstack.services.environment import users_mlflow
from svdstack.services.mirror import Mirror
from svdstack.services.mirror_process import MirrorProcess
from svdstack.services.probing import mlflow_unreachable
from svdstack.storage.records import RunRecord
from svdstack.storage.workspace import Workspace

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

SLOW_SECONDS = 1.0
"""A write that took longer than this to fail met a lock or a dead server, as the next would."""
SECONDS_BETWEEN_PROBES = 10.0
_runs = itertools.count()


@contextmanager
def mirroring(
    workspace: Workspace, warn: Callable[[str], None]
) -> Iterator[Mirror | MirrorProcess]:
    """A process for it, if that spares a program's first run the import of MLflow.

    A program that runs again does better to import it once. A server of the user's may need
    credentials that only this process has.
    """
    if next(_runs) or "mlflow" in sys.modules or users_mlflow():
        mirror: Mirror | MirrorProcess = Mirror(workspace, warn)
    else:
        mirror = MirrorProcess(workspace, warn)
    with closing(mirror):
        yield mirror


class Tracker:
    """Writes in order, on a thread of its own.

    MLflow only mirrors the record, so a write that fails costs a warning and nothing else. MLflow's
    own retries wait out a rate limit, but a server that no longer answers is not waited for.
    """

    def __init__(
        self, mirror: Mirror | MirrorProcess, record: RunRecord, warn: Callable[[str], None]
    ) -> None:
        self._call, self._warn, self._uri = mirror.call, warn, users_mlflow()
        self._run_id, self._warned, self._resting_until = "", False, 0.0
        self._given_up = False
        if self._uri:
            try:
                mirror.call(Mirror.connect)
            except Exception as error:  # Each kind of store has errors of its own.
                raise InputError(f"MLflow cannot use MLFLOW_TRACKING_URI: {error}") from error
        self._writes: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._writes = queue.SimpleQueue()
        # A daemon, unlike a pool's thread, so that a write that hangs does not hold up the exit.
        threading.Thread(target=self._work, name="svdstack-mlflow", daemon=True).start()
        self._queue(partial(self._open, record, bool(self._uri)))
        self.submit(Mirror.end_abandoned)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        stopped = "FAILED" if isinstance(error, Exception) else "KILLED"
        ended = self.submit(Mirror.end, stopped if error else "FINISHED")
        self._writes.put(None)
        self.result(ended)

    @property
    def run_id(self) -> str:
        """Empty if MLflow does not have the run, or not yet."""
        return self._run_id

    def submit(
        self, write: Callable[[Mirror, *Arguments], T], *arguments: *Arguments
    ) -> Future[T | None]:
        """Queue a method of `Mirror`. If it fails or is left out, its result is None."""
        return self._queue(lambda: self._call(write, *arguments) if self._run_id else None)

    def result(self, write: Future[T | None]) -> T | None:
        """Wait for a write, for as long as the server shows signs of life."""
        while not self._given_up:
            with suppress(TimeoutError):
                return write.result(SECONDS_BETWEEN_PROBES)
            if (why := mlflow_unreachable(self._uri)) and not write.done():
                self._given_up = True
                self._warn_once(f"its server gives {why}.")
        return None

    def wait(self) -> None:
        """Until everything queued so far is written."""
        self.result(self._queue(lambda: None))

    def _queue(self, write: Callable[[], T]) -> Future[T | None]:
        future = Future[T | None]()
        self._writes.put((future, write))
        return future

    def _work(self) -> None:
        for future, write in iter(self._writes.get, None):
            try:
                future.set_result(self._attempt(write))
            except BaseException as error:
                future.set_exception(error)

    def _open(self, record: RunRecord, connected: bool) -> None:
        if not connected:
            self._call(Mirror.connect)
        self._run_id = self._call(Mirror.open, record)

    def _attempt(self, write: Callable[[], T]) -> T | None:
        if (started := time.monotonic()) < self._resting_until or self._given_up:
            return None
        try:
            return write()
        except Exception as error:
            # Waiting as long for each of hundreds of writes would hold up the end of the run.
            if (spent := time.monotonic() - started) > SLOW_SECONDS:
                self._resting_until = time.monotonic() + 10 * spent
            self._warn_once(_reason(error))
            return None

    def _warn_once(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            lacks = "part of this run" if self._run_id else "this run"
            self._warn(f"MLflow will lack {lacks}, which goes on regardless: {reason}")


def _reason(error: Exception) -> str:
    """Without the SQL or the web page that may follow."""
    return textwrap.shorten(str(error).partition("\n")[0], 300) or type(error).__name__
