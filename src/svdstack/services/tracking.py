"""Writing to a run's `Mirror` so that no fit waits for it, and no failure there ends the run."""

from __future__ import annotations

import itertools
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Self, TypeVar, TypeVarTuple

from svdstack.errors import InputError
from svdstack.services.environment import users_mlflow
from svdstack.services.mirror import Mirror
from svdstack.services.mirror_process import MirrorProcess
from svdstack.workspace.folders import Workspace
from svdstack.workspace.records import RunRecord

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

SLOW_SECONDS = 1.0
"""A write that took longer than this to fail met a lock or a dead server, as the next would."""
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

    MLflow only mirrors the record, so a write that fails costs a warning and nothing else.
    """

    def __init__(
        self, mirror: Mirror | MirrorProcess, record: RunRecord, warn: Callable[[str], None]
    ) -> None:
        self._call, self._warn = mirror.call, warn
        self._run_id, self._warned, self._resting_until = "", False, 0.0
        if connected := bool(users_mlflow()):
            try:
                mirror.call(Mirror.connect)
            except Exception as error:  # Each kind of store has errors of its own.
                raise InputError(f"MLflow cannot use MLFLOW_TRACKING_URI: {error}") from error
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="svdstack-mlflow")
        self._opened = self._thread.submit(self._attempt, partial(self._open, record, connected))
        self.submit(Mirror.end_abandoned)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        stopped = "FAILED" if isinstance(error, Exception) else "KILLED"
        self.submit(Mirror.end, stopped if error else "FINISHED")
        self._thread.shutdown()

    @property
    def run_id(self) -> str:
        """Empty if MLflow does not have the run."""
        self._opened.result()
        return self._run_id

    def submit(
        self, write: Callable[[Mirror, *Arguments], T], *arguments: *Arguments
    ) -> Future[T | None]:
        """Queue a method of `Mirror`. If it fails or is left out, its result is None."""
        return self._thread.submit(
            self._attempt, lambda: self._call(write, *arguments) if self._run_id else None
        )

    def wait(self) -> None:
        """Until everything queued so far is written."""
        self._thread.submit(lambda: None).result()

    def _open(self, record: RunRecord, connected: bool) -> None:
        if not connected:
            self._call(Mirror.connect)
        self._run_id = self._call(Mirror.open, record)

    def _attempt(self, write: Callable[[], T]) -> T | None:
        if (started := time.monotonic()) < self._resting_until:
            return None
        try:
            return write()
        except Exception as error:
            # Waiting as long for each of hundreds of writes would hold up the end of the run.
            if (spent := time.monotonic() - started) > SLOW_SECONDS:
                self._resting_until = time.monotonic() + 10 * spent
            if not self._warned:
                self._warned = True
                lacks = "part of this run" if self._run_id else "this run"
                self._warn(f"MLflow will lack {lacks}, which goes on regardless: {_reason(error)}")
            return None


def _reason(error: Exception) -> str:
    """Without the SQL or the web page that may follow."""
    return textwrap.shorten(str(error).partition("\n")[0], 300) or type(error).__name__
