"""Mirroring a run in MLflow: a parent run, a child for each member, and below it its trials."""

from __future__ import annotations

import socket
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from svdstack.errors import InputError
from svdstack.services.mlflow_internals import disconnect
from svdstack.services.mlflow_store import Say, experiment_id, tracking_uri, users_uri
from svdstack.workspace.folders import Workspace
from svdstack.workspace.records import MemberRecord, RunRecord, Scored, Trial, ranked

T = TypeVar("T")

KIND = "svdstack.kind"
_ORIGIN = "svdstack.origin"
SLOW_SECONDS = 1.0
"""A write that took longer than this to fail met a lock or a dead server, as the next would."""
Steps = tuple[str, Iterable[tuple[int, float | None]]]


class Tracker:
    """Writes to MLflow in order on a thread of its own, so that no fit waits for it.

    MLflow only mirrors the record, so a write that fails costs a warning and nothing else.
    """

    def __init__(self, workspace: Workspace, record: RunRecord, warn: Say) -> None:
        self._workspace, self._metric, self._warn = workspace, record.metric.slug, warn
        self._ranking = record.metric
        self._started: dict[str, int] = {}
        self._own_database = not users_uri()
        self._origin = f"{socket.gethostname()}:{workspace.root}"
        self._children: dict[str, str] = {}
        self._client: MlflowClient
        self._run_id, self._warned, self._resting_until = "", False, 0.0
        if not self._own_database:
            try:
                self._connect()
            except Exception as error:  # Each kind of store has errors of its own.
                raise InputError(f"MLflow cannot use MLFLOW_TRACKING_URI: {error}") from error
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="svdstack-mlflow")
        self._opened = self._thread.submit(self._attempt, lambda: self._open(record))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        stopped = "FAILED" if isinstance(error, Exception) else "KILLED"
        self._close(stopped if error else "FINISHED")

    @property
    def run_id(self) -> str:
        """Empty if MLflow does not have the run."""
        self._opened.result()
        return self._run_id

    def submit(self, write: Callable[[MlflowClient, str], T]) -> Future[T | None]:
        """Queue `write(client, run_id)`. If it fails or is left out, its result is None."""
        return self._thread.submit(
            self._attempt, lambda: write(self._client, self._run_id) if self._run_id else None
        )

    def log_file(self, path: Path) -> None:
        self.submit(lambda client, run_id: client.log_artifact(run_id, str(path)))

    def log_scores(self, scores: Mapping[str, float]) -> None:
        """Each as `<name>_<metric>`."""
        metrics = {f"{name}_{self._metric}": score for name, score in scores.items()}
        self.submit(lambda _, run_id: self._log(run_id, {}, metrics))

    def log_trial(self, member: str, trial: Trial) -> None:
        def write(*_: object) -> None:
            tags = {"mlflow.parentRunId": self._child(member), "svdstack.state": trial.state}
            # The table cuts names short, so what tells trials apart comes first.
            outcome = f"{trial.score:.4f}" if trial.state == "complete" else trial.state
            run_id = self._create(f"#{trial.number} {outcome} {member}", "trial", tags)
            metrics = {f"trial_{self._metric}": trial.score, "seconds": trial.seconds}
            self._log(run_id, trial.params, metrics, (f"curve_{self._metric}", trial.curve))
            self._end(run_id, trial.seconds, "FAILED" if trial.state == "failed" else "FINISHED")

        self.submit(write)

    def log_member(self, member: MemberRecord, trials: Sequence[Trial]) -> None:
        """Trials stay under the run that made them. Here is the best score after each."""
        best = [
            (trial.number, leader.score)
            for trial in trials
            for leader in ranked(trials[: trial.number + 1], self._ranking)[:1]
        ]

        def write(*_: object) -> None:
            run_id = self._child(member.name)
            facts = (
                "weight",
                "dual_gain",
                "tuning_gain",
                "seconds",
                "tuning_seconds",
                "nbytes",
                "trials",
            )
            self._log(
                run_id,
                member.params | ({"study": member.study} if member.study else {}),
                self._scores(member) | member.model_dump(include={*facts}),
                (f"curve_{self._metric}", member.curve),
                (f"trial_{self._metric}", best),
            )
            self._end(run_id, member.seconds + member.tuning_seconds, "FINISHED")
            del self._children[member.name]

        self.submit(write)

    def log_record(self, record: RunRecord) -> None:
        params = {
            **record.settings,
            **({"validation": record.validation} if record.cv_score is not None else {}),
            # Named to sort last, since MLflow's comparison plots the first parameters that differ.
            **{f"version.digest.{name}": digest for name, digest in record.digests.items()},
            **{f"version.{name}": version for name, version in record.versions.items()},
        }
        metrics = {
            **self._scores(record),
            "cold_rows": record.cold_rows,
            **{f"weight.{member.name}": member.weight for member in record.members},
            **{f"timings.{name}": value for name, value in record.timings},
        }
        self.submit(lambda _, run_id: self._log(run_id, params, metrics))

    def wait(self) -> None:
        """Until everything queued so far is written."""
        self._thread.submit(lambda: None).result()

    def _close(self, status: str) -> None:
        """End the run, and any child still open, as FINISHED, FAILED or KILLED."""

        def write(client: MlflowClient, run_id: str) -> None:
            for open_run in [run_id, *self._children.values()]:
                client.set_terminated(open_run, status)

        self.submit(write)
        self._thread.shutdown()
        if self._own_database and hasattr(self, "_client"):
            disconnect(self._client)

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

    def _scores(self, scored: Scored) -> dict[str, float | None]:
        own = {f"cv_{self._metric}": scored.cv_score, f"test_{self._metric}": scored.test_score}
        return own | scored.model_dump(include={"cv_rmse", "test_rmse"})

    def _connect(self) -> None:
        self._client = MlflowClient(tracking_uri(self._workspace, self._warn))
        self._experiment = experiment_id(self._client, self._workspace)

    def _open(self, record: RunRecord) -> None:
        if self._own_database:
            self._connect()
        left_open = self._client.search_runs([self._experiment], "attributes.status = 'RUNNING'")
        self._run_id = self._create(record.name, record.kind, {})
        # We hold the workspace's lock, so a run from here that is still open has ended.
        for run in left_open:
            origin = run.data.tags.get(_ORIGIN)
            if origin == self._origin or (origin and self._own_database):
                saved = self._workspace.runs / str(run.info.run_name) / "run.json"
                finished = saved.is_file() and run.info.run_id.encode() in saved.read_bytes()
                self._client.set_terminated(run.info.run_id, "FINISHED" if finished else "KILLED")

    def _child(self, member: str) -> str:
        if member not in self._children:
            tags = {"mlflow.parentRunId": self._run_id}
            self._children[member] = self._create(member, "member", tags)
        return self._children[member]

    def _create(self, name: str, kind: str, tags: dict[str, str]) -> str:
        tags = tags | {KIND: kind, _ORIGIN: self._origin}
        info = self._client.create_run(self._experiment, tags=tags, run_name=name).info
        self._started[info.run_id] = info.start_time
        return str(info.run_id)

    def _end(self, run_id: str, seconds: float, status: str) -> None:
        """Its duration is what its fits cost, and not how long its entry was open."""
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


def _reason(error: Exception) -> str:
    """Without the SQL or the web page that may follow."""
    return textwrap.shorten(str(error).partition("\n")[0], 300) or type(error).__name__
