"""Mirroring a run in MLflow: a parent run, a child for each member, and below it its trials."""

from __future__ import annotations

import os
import socket
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, Self, TypeVar

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from svdstack.atomic import atomic_path
from svdstack.errors import InputError
from svdstack.workspace.folders import Workspace, sqlite_uri
from svdstack.workspace.records import MemberRecord, RunRecord, Scored, Trial

T = TypeVar("T")

EXPERIMENT = "svdstack"
KIND = "svdstack.kind"
_ORIGIN = "svdstack.origin"
_ARTIFACT_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
}
Steps = tuple[str, Iterable[tuple[int, float | None]]]


def tracking_uri(workspace: Workspace) -> str:
    """The user's MLFLOW_TRACKING_URI, or the workspace's database, made ready for use."""
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    database = workspace.mlruns / "mlflow.db"
    artifacts = _artifact_uri(workspace)
    if not database.exists():
        # MLflow's own creation is not atomic: a kill would leave a database that never opens.
        with atomic_path(database) as partial:
            client = MlflowClient(sqlite_uri(partial))
            _experiment_id(client, artifacts)
            _disconnect(client)
    _follow_move(database, artifacts)
    return sqlite_uri(database)


class Tracker:
    """Writes to MLflow in order on a thread of its own, so that no fit waits for it."""

    def __init__(self, workspace: Workspace, record: RunRecord) -> None:
        self._workspace, self._metric = workspace, record.metric.slug
        self._own_database = not os.environ.get("MLFLOW_TRACKING_URI")
        self._origin = f"{socket.gethostname()}:{workspace.root}"
        self._children: dict[str, str] = {}
        self._writes: list[Future[Any]] = []
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="svdstack-mlflow")
        is_new = self._own_database and not (workspace.mlruns / "mlflow.db").exists()
        self._opened = self._thread.submit(self._open, record)
        if not is_new:
            self._opened.result()  # A wrong address or a damaged file must show before training.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error:
            self._close("FAILED" if isinstance(error, Exception) else "KILLED")
        else:
            self._close("FINISHED")
            self.wait()

    @property
    def run_id(self) -> str:
        return self._opened.result()

    def submit(self, write: Callable[[MlflowClient, str], T]) -> Future[T]:
        """Queue `write(client, run_id)`. If it fails, `wait` raises."""
        if self._opened.done():
            self._opened.result()
        self._writes.append(queued := self._thread.submit(self._write, write))
        return queued

    def log_file(self, path: Path) -> None:
        self.submit(lambda client, run_id: client.log_artifact(run_id, str(path)))

    def log_scores(self, scores: Mapping[str, float]) -> None:
        """Each as `<name>_<metric>`."""
        metrics = {f"{name}_{self._metric}": score for name, score in scores.items()}
        self.submit(lambda _, run_id: self._log(run_id, {}, metrics))

    def log_trial(self, member: str, trial: Trial) -> None:
        def write(client: MlflowClient, _: str) -> None:
            tags = {"mlflow.parentRunId": self._child(member), "svdstack.state": trial.state}
            run_id = self._create(f"{member} trial {trial.number}", "trial", tags)
            metrics = {f"trial_{self._metric}": trial.score, "seconds": trial.seconds}
            self._log(run_id, trial.params, metrics, (f"curve_{self._metric}", trial.curve))
            client.set_terminated(run_id, "FAILED" if trial.state == "failed" else "FINISHED")

        self.submit(write)

    def log_member(self, member: MemberRecord, trials: Sequence[Trial]) -> None:
        """Trials that an earlier run made stay under that run; their scores are repeated here."""

        def write(client: MlflowClient, _: str) -> None:
            run_id = self._child(member.name)
            facts = ("weight", "dual_gain", "seconds", "tuning_seconds", "nbytes", "trials")
            self._log(
                run_id,
                member.params | ({"study": member.study} if member.study else {}),
                self._scores(member) | member.model_dump(include={*facts}),
                (f"curve_{self._metric}", member.curve),
                (f"trial_{self._metric}", [(trial.number, trial.score) for trial in trials]),
            )
            client.set_terminated(run_id)
            del self._children[member.name]

        self.submit(write)

    def log_record(self, record: RunRecord) -> None:
        params = {
            **record.settings,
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
        for write in [self._opened, *self._writes]:
            write.result()

    def _close(self, status: str) -> None:
        """End the run, and any child still open, as FINISHED, FAILED or KILLED."""

        def write(client: MlflowClient, run_id: str) -> None:
            for open_run in [*self._children.values(), run_id]:
                client.set_terminated(open_run, status)
            if self._own_database:
                _disconnect(client)

        self._writes.append(self._thread.submit(self._write, write))
        self._thread.shutdown()

    def _scores(self, scored: Scored) -> dict[str, float | None]:
        own = {f"cv_{self._metric}": scored.cv_score, f"test_{self._metric}": scored.test_score}
        return own | scored.model_dump(include={"cv_rmse", "test_rmse"})

    def _open(self, record: RunRecord) -> str:
        try:
            self._client = MlflowClient(tracking_uri(self._workspace))
            artifacts = _artifact_uri(self._workspace) if self._own_database else None
            self._experiment = _experiment_id(self._client, artifacts)
        except sqlite3.OperationalError:
            raise  # such as a full disk, which is no fault of the input
        except (MlflowException, sqlite3.DatabaseError) as error:
            database = self._workspace.mlruns / "mlflow.db"
            where = database if self._own_database else "MLFLOW_TRACKING_URI"
            raise InputError(f"MLflow cannot use {where}: {error}") from error
        self._mark_killed_runs()
        return self._create(record.name, record.kind, {})

    def _mark_killed_runs(self) -> None:
        """We hold the workspace's lock, so a run from here that is still open was killed."""
        for run in self._client.search_runs([self._experiment], "attributes.status = 'RUNNING'"):
            origin = run.data.tags.get(_ORIGIN)
            if origin == self._origin or (origin and self._own_database):
                self._client.set_terminated(run.info.run_id, "KILLED")

    def _write(self, write: Callable[[MlflowClient, str], T]) -> T:
        run_id = self.run_id
        return write(self._client, run_id)

    def _child(self, member: str) -> str:
        if member not in self._children:
            tags = {"mlflow.parentRunId": self.run_id}
            self._children[member] = self._create(member, "member", tags)
        return self._children[member]

    def _create(self, name: str, kind: str, tags: dict[str, str]) -> str:
        tags = tags | {KIND: kind, _ORIGIN: self._origin}
        return str(self._client.create_run(self._experiment, tags=tags, run_name=name).info.run_id)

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


def _artifact_uri(workspace: Workspace) -> str:
    return (workspace.mlruns / "artifacts").as_uri()


def _experiment_id(client: MlflowClient, artifacts: str | None) -> str:
    experiment = client.get_experiment_by_name(EXPERIMENT)
    if experiment is None:
        # Without this tag MLflow's UI opens on its pages for language models.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return client.create_experiment(EXPERIMENT, artifacts, tags)
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def _disconnect(client: MlflowClient) -> None:
    """MLflow keeps its connections for good, even to a file that is then moved or deleted."""
    client._tracking_client.store.engine.dispose()


def _follow_move(database: Path, artifacts: str) -> None:
    """MLflow stores absolute paths, which a moved or copied workspace has to rewrite."""
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        query = "SELECT artifact_location FROM experiments WHERE name = ?"
        (old,) = connection.execute(query, [EXPERIMENT]).fetchone() or [artifacts]
        if old == artifacts or not old.endswith("/mlruns/artifacts"):
            return
        for table, column in _ARTIFACT_COLUMNS.items():
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column}, 1, length(:old)) = :old",
                {"old": old, "new": artifacts},
            )
