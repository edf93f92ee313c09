"""Mirrors a run to MLflow, in the background, so that no fit waits for it or fails with it."""

from __future__ import annotations

import gc
import itertools
import os
import pickle
import queue
import socket
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar, TypeVarTuple

from svdstack.errors import InputError
from svdstack.services import environment
from svdstack.services.environment import mlflow_unreachable, users_mlflow
from svdstack.storage.records import MemberRecord, RunRecord, Scored, Trial, ranked
from svdstack.storage.workspace import Workspace

KIND_TAG = "svdstack.kind"
RUNS_PER_PAGE = 1000
_ORIGIN_TAG = "svdstack.origin"
_FACTS = {"dual_gain", "tuning_gain", "seconds", "tuning_seconds", "nbytes", "trials"}
Steps = tuple[str, Iterable[tuple[int, float | None]]]


class ModelColumn(NamedTuple):
    name: str
    required: bool = True
    only_text: bool = False


class Mirror:
    """Writes a run to MLflow: a parent run, a child for each member, and under that its trials.

    Its methods import MLflow themselves, since they may run in another process.
    """

    def __init__(self, workspace: Workspace, warn: Callable[[str], None]) -> None:
        self._workspace, self._warn = workspace, warn
        self._own_database = not users_mlflow()
        self._origin = f"{socket.gethostname()}:{workspace.root}"
        self._started: dict[str, int] = {}
        self._children: dict[str, str] = {}

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of its methods, through the same interface as `MirrorProcess`."""
        return method(self, *arguments)

    def connect(self) -> None:
        from mlflow import MlflowClient

        from svdstack.services.mlflow_store import experiment_id, tracking_uri

        self._client = MlflowClient(tracking_uri(self._workspace, self._warn))
        self._experiment = experiment_id(self._client, self._workspace)

    def open(self, record: RunRecord) -> str:
        """Start the parent run, and give its id."""
        self._metric_info, self._metric = record.metric, record.metric.slug
        self._run_id = self._create(record.name, record.kind, {})
        return self._run_id

    def end_abandoned(self) -> None:
        """Close this workspace's other open runs. We hold its lock, so they were killed."""
        find = partial(
            self._client.search_runs, [self._experiment], "attributes.status = 'RUNNING'"
        )
        pages = [find(max_results=RUNS_PER_PAGE)]
        while pages[-1].token:  # All are read first, since ending a run would shift the pages.
            pages.append(find(max_results=RUNS_PER_PAGE, page_token=pages[-1].token))
        for run in itertools.chain(*pages):
            run_id, origin = run.info.run_id, run.data.tags.get(_ORIGIN_TAG)
            from_here = origin == self._origin or (origin and self._own_database)
            if from_here and run_id != self._run_id:
                saved = self._workspace.runs / str(run.info.run_name) / "run.json"
                finished = saved.is_file() and run_id.encode() in saved.read_bytes()
                self._client.set_terminated(run_id, "FINISHED" if finished else "KILLED")

    def log_file(self, path: Path) -> None:
        self._client.log_artifact(self._run_id, str(path))

    def log_text(self, text: str, name: str) -> None:
        self._client.log_text(self._run_id, text, name)

    def log_record_file(self, record: RunRecord) -> None:
        from svdstack.services.mlflow_store import log_record_file

        log_record_file(
            self._client, self._workspace, record.model_copy(update={"run_id": self._run_id})
        )

    def log_scores(self, scores: Mapping[str, float]) -> None:
        """Log each score as `<name>_<metric>`."""
        self._log(self._run_id, {}, {f"{name}_{self._metric}": x for name, x in scores.items()})

    def log_trial(self, member: str, trial: Trial) -> None:
        tags = {"mlflow.parentRunId": self._child(member), "svdstack.state": trial.state}
        # MLflow's table truncates names, so the number and the score come first.
        outcome = f"{trial.score:.4f}" if trial.state == "complete" else trial.state
        run_id = self._create(f"#{trial.number} {outcome} {member}", "trial", tags)
        metrics = {f"trial_{self._metric}": trial.score, "seconds": trial.seconds}
        self._log(run_id, trial.params, metrics, (f"curve_{self._metric}", trial.curve))
        self._end(run_id, trial.seconds, "FAILED" if trial.state == "failed" else "FINISHED")

    def log_member(self, member: MemberRecord, trials: Sequence[Trial]) -> None:
        """Log a member, with its best score after each trial, reused trials included."""
        best = [
            (trial.number, leader.score)
            for trial in trials
            for leader in ranked(trials[: trial.number + 1], self._metric_info)[:1]
        ]
        run_id = self._child(member.name)
        self._log(
            run_id,
            member.params | ({"study": member.study} if member.study else {}),
            self._scores(member) | member.model_dump(include=_FACTS),
            (f"curve_{self._metric}", member.curve),
            (f"trial_{self._metric}", best),
        )
        self._end(run_id, member.seconds + member.tuning_seconds, "FINISHED")
        del self._children[member.name]

    def log_model(
        self, model_file: Path, columns: Sequence[ModelColumn], length: int | None, encodes: bool
    ) -> str | None:
        """Log a model that takes these columns. With a `length`, it returns lists."""
        from svdstack.services.mlflow_model import libraries_for, log_model, signature_of

        takes, needs = signature_of(columns, length), libraries_for(encodes_text=encodes)
        return log_model(self._workspace, model_file, takes, needs, self._client, self._run_id)

    def log_record(self, record: RunRecord) -> None:
        params = {
            **record.settings,
            **({"validation": record.validation} if record.cv_score is not None else {}),
            # Named to sort last, since MLflow's comparison plots the first parameters that differ.
            **{f"version.digest.{name}": digest for name, digest in record.digests.items()},
            **{f"version.{name}": version for name, version in record.versions.items()},
        }
        metrics = self._scores(record) | {
            "cold_rows": record.cold_rows,
            **{f"stage.{one.stage}.cv_{self._metric}": one.cv_score for one in record.stages},
            **{f"{record.weights[0]}.{name}": x for name, x in record.weights[1].items()},
            **{f"timings.{name}": value for name, value in record.timings},
        }
        self._log(self._run_id, params, metrics)

    def end(self, status: str) -> None:
        """End the run, and any child still open, as FINISHED, FAILED or KILLED."""
        for run_id in [self._run_id, *self._children.values()]:
            self._client.set_terminated(run_id, status)

    def close(self) -> None:
        if self._own_database and hasattr(self, "_client"):
            from svdstack.services.mlflow_store import disconnect

            disconnect(self._client)

    def _scores(self, scored: Scored) -> dict[str, float | None]:
        own = {f"cv_{self._metric}": scored.cv_score, f"test_{self._metric}": scored.test_score}
        return own | scored.model_dump(include={"cv_rmse", "test_rmse"})

    def _child(self, member: str) -> str:
        if member not in self._children:
            tags = {"mlflow.parentRunId": self._run_id}
            self._children[member] = self._create(member, "member", tags)
        return self._children[member]

    def _create(self, name: str, kind: str, tags: dict[str, str]) -> str:
        tags = tags | {KIND_TAG: kind, _ORIGIN_TAG: self._origin}
        info = self._client.create_run(self._experiment, tags=tags, run_name=name).info
        self._started[info.run_id] = info.start_time
        return str(info.run_id)

    def _end(self, run_id: str, seconds: float, status: str) -> None:
        """End a run with the time of its fits as its duration."""
        self._client.set_terminated(
            run_id, status, self._started.pop(run_id) + round(1e3 * seconds)
        )

    def _log(
        self,
        run_id: str,
        params: Mapping[str, Any],
        metrics: Mapping[str, float | None],
        *series: Steps,
    ) -> None:
        from mlflow.entities import Metric, Param

        now = int(time.time() * 1000)
        singles = [(name, [(0, value)]) for name, value in metrics.items()]
        points = [
            Metric(name, float(value), now, step)
            for name, steps in [*singles, *series]
            for step, value in steps
            if value is not None
        ]
        texts = [Param(name, str(value)) for name, value in params.items()]
        self._client.log_batch(run_id, points, texts)


T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

SLOW_SECONDS = 1.0
"""A write that takes longer to fail has met a lock or a dead server, so writes are paused."""
SECONDS_BETWEEN_PROBES = 10.0
_runs = itertools.count()


@contextmanager
def mirroring(
    workspace: Workspace, warn: Callable[[str], None]
) -> Iterator[Mirror | MirrorProcess]:
    """Open a mirror: in a child process if that spares a program's first run the import of MLflow.

    Later runs import it here, once. So does a run with a server of the user's, which may need
    credentials that only this process has.
    """
    if next(_runs) or "mlflow" in sys.modules or users_mlflow():
        mirror: Mirror | MirrorProcess = Mirror(workspace, warn)
    else:
        mirror = MirrorProcess(workspace, warn)
    with closing(mirror):
        yield mirror


class Tracker:
    """Calls a mirror's methods in order, on a background thread.

    MLflow only mirrors the record, so a write that fails costs a warning and nothing else. MLflow's
    own retries wait out a rate limit, but a server that no longer answers is not waited for.
    """

    def __init__(
        self, mirror: Mirror | MirrorProcess, record: RunRecord, warn: Callable[[str], None]
    ) -> None:
        self._call, self._warn, self._uri = mirror.call, warn, users_mlflow()
        self._run_id, self._warned, self._paused_until = "", False, 0.0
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
        """Wait until everything queued so far is written."""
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
        if (started := time.monotonic()) < self._paused_until or self._given_up:
            return None
        try:
            return write()
        except Exception as error:
            # Waiting as long for each of hundreds of writes would hold up the end of the run.
            if (spent := time.monotonic() - started) > SLOW_SECONDS:
                self._paused_until = time.monotonic() + 10 * spent
            self._warn_once(_reason(error))
            return None

    def _warn_once(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            lacks = "part of this run" if self._run_id else "this run"
            self._warn(f"MLflow will lack {lacks}, which goes on regardless: {reason}")


def _reason(error: Exception) -> str:
    """The error's first line, without the SQL or the web page that may follow."""
    return textwrap.shorten(str(error).partition("\n")[0], 300) or type(error).__name__


class MirrorProcess:
    """A `Mirror` in a child process, which imports MLflow while this one does other work."""

    def __init__(self, workspace: Workspace, warn: Callable[[str], None]) -> None:
        self._warn = warn
        variables = environment.OFFLINE | environment.QUIET | os.environ
        self._process = environment.start_child(__name__, workspace.root, env=variables)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of the child's `Mirror`, and wait for its result."""
        assert self._process.stdout
        try:
            _send(self._process.stdin, (method.__name__, arguments))
            while (answer := pickle.load(self._process.stdout))[0] == "warning":
                self._warn(answer[1])
        except (OSError, EOFError):
            raise OSError("The process that writes to MLflow has ended.") from None
        outcome, value = answer
        if outcome == "error":
            raise RuntimeError(value)
        return value

    def close(self) -> None:
        """Kill the child. Each write was complete when it was answered, so none is lost."""
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


def _send(pipe: Any, message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _listen(pipe: BinaryIO, calls: queue.SimpleQueue[Any]) -> None:
    """Queue the calls. Exit when the parent does, since that frees the workspace's lock."""
    try:
        while True:
            calls.put(pickle.load(pipe))
    finally:
        os._exit(1)


def main() -> None:
    incoming, outgoing = environment.pipes_to_parent()
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[incoming, calls], daemon=True).start()
    gc.set_threshold(100_000)  # Collecting garbage would only slow the imports.
    from svdstack.services.mlflow_store import load_database_code

    load_database_code()
    mirror = Mirror(Workspace.at(sys.argv[1]), lambda text: _send(outgoing, ("warning", text)))
    while True:
        method, arguments = calls.get()
        try:
            answer = "value", getattr(mirror, method)(*arguments)
        except Exception as error:  # As text, since not all of MLflow's errors can be unpickled.
            answer = "error", str(error) or type(error).__name__
        _send(outgoing, answer)


if __name__ == "__main__":
    main()
