"""A run as MLflow shows it: a parent run, a child for each member, and below it its trials.

MLflow is imported only where a mirror is opened, which may be in another process.
"""

from __future__ import annotations

import itertools
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from svdstack.services.environment import users_mlflow
from svdstack.services.mlflow_internals import disconnect
from svdstack.storage.records import MemberRecord, RunRecord, Scored, Trial, ranked
from svdstack.storage.workspace import Workspace

KIND = "svdstack.kind"
RUNS_PER_PAGE = 1000
_ORIGIN = "svdstack.origin"
_FACTS = {"weight", "dual_gain", "tuning_gain", "seconds", "tuning_seconds", "nbytes", "trials"}
Steps = tuple[str, Iterable[tuple[int, float | None]]]


class ModelColumn(NamedTuple):
    name: str
    required: bool = True
    only_text: bool = False


class Mirror:
    def __init__(self, workspace: Workspace, warn: Callable[[str], None]) -> None:
        self._workspace, self._warn = workspace, warn
        self._own_database = not users_mlflow()
        self._origin = f"{socket.gethostname()}:{workspace.root}"
        self._started: dict[str, int] = {}
        self._children: dict[str, str] = {}

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """As a `MirrorProcess` is called."""
        return method(self, *arguments)

    def connect(self) -> None:
        from mlflow import MlflowClient

        from svdstack.services.mlflow_store import experiment_id, tracking_uri

        self._client = MlflowClient(tracking_uri(self._workspace, self._warn))
        self._experiment = experiment_id(self._client, self._workspace)

    def open(self, record: RunRecord) -> str:
        """Start the parent run, and give its id."""
        self._ranking, self._metric = record.metric, record.metric.slug
        self._run_id = self._create(record.name, record.kind, {})
        return self._run_id

    def end_abandoned(self) -> None:
        """We hold the workspace's lock, so any other run from here that is still open has ended."""
        find = partial(
            self._client.search_runs, [self._experiment], "attributes.status = 'RUNNING'"
        )
        pages = [find(max_results=RUNS_PER_PAGE)]
        while pages[-1].token:  # All are read first, since ending a run would shift the pages.
            pages.append(find(max_results=RUNS_PER_PAGE, page_token=pages[-1].token))
        for run in itertools.chain(*pages):
            run_id, origin = run.info.run_id, run.data.tags.get(_ORIGIN)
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
        """Each as `<name>_<metric>`."""
        self._log(self._run_id, {}, {f"{name}_{self._metric}": x for name, x in scores.items()})

    def log_trial(self, member: str, trial: Trial) -> None:
        tags = {"mlflow.parentRunId": self._child(member), "svdstack.state": trial.state}
        # The table cuts names short, so what tells trials apart comes first.
        outcome = f"{trial.score:.4f}" if trial.state == "complete" else trial.state
        run_id = self._create(f"#{trial.number} {outcome} {member}", "trial", tags)
        metrics = {f"trial_{self._metric}": trial.score, "seconds": trial.seconds}
        self._log(run_id, trial.params, metrics, (f"curve_{self._metric}", trial.curve))
        self._end(run_id, trial.seconds, "FAILED" if trial.state == "failed" else "FINISHED")

    def log_member(self, member: MemberRecord, trials: Sequence[Trial]) -> None:
        """Trials stay under the run that made them. Here is the best score after each."""
        best = [
            (trial.number, leader.score)
            for trial in trials
            for leader in ranked(trials[: trial.number + 1], self._ranking)[:1]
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
        self, model_file: Path, columns: Sequence[ModelColumn], length: int | None
    ) -> str | None:
        """It takes these columns. Given a length, it makes lists."""
        from svdstack.services.mlflow_model import log_model, signature_of

        signature = signature_of(columns, length)
        return log_model(self._workspace, model_file, signature, self._client, self._run_id)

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
        self._log(self._run_id, params, metrics)

    def end(self, status: str) -> None:
        """End the run, and any child still open, as FINISHED, FAILED or KILLED."""
        for run_id in [self._run_id, *self._children.values()]:
            self._client.set_terminated(run_id, status)

    def close(self) -> None:
        if self._own_database and hasattr(self, "_client"):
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
