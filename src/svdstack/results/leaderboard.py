"""The workspace's runs in order of merit, and the scores that the organiser gave them."""

import math
import os
from collections.abc import Callable
from typing import Any

from svdstack.errors import InputError
from svdstack.services.environment import go_offline
from svdstack.storage.records import Run, all_runs
from svdstack.storage.workspace import Workspace


def standings(workspace: Workspace) -> list[dict[str, Any]]:
    """Best first among runs that share folds and a metric, and the latest run's group first."""
    runs = all_runs(workspace)
    groups = list(dict.fromkeys(run.record.validation for run in reversed(runs)))

    def standing(run: Run) -> tuple[bool, int, float]:
        group = groups.index(run.record.validation)
        return run.cv_score is None, group, run.record.metric.loss(run.cv_score)

    runs.sort(key=standing)
    return [entry(run) | {"folds": groups.index(run.record.validation) + 1} for run in runs]


def entry(run: Run) -> dict[str, Any]:
    """A run's summary, with its cost. `fit_seconds` counts reused fits too."""
    record = run.record
    return run.summary() | {
        **record.model_dump(mode="json", include={"kind", "started", "public_score"}),
        "metric_label": record.metric.title,
        "seconds": record.timings.total,
        "fit_seconds": sum(member.seconds + member.tuning_seconds for member in run.models),
        "models": [
            member.model_dump(mode="json", exclude={"predictions", "curve", "importances"})
            for member in run.models
        ],
    }


def attach_public_score(run: Run, score: float, warn: Callable[[str], None]) -> None:
    """This takes no lock: nothing else rewrites a finished run, and another may be training."""
    if not math.isfinite(score):
        raise InputError(f"--public-score must be a finite number, not {score}.")
    if run.submission is None:
        raise InputError(f"Run {run.name} wrote no submission, so it cannot have a public score.")
    run.record.public_score = score
    run.save()
    if trouble := _mirror(run, score):
        warn(f"The score is saved with the run, but not in MLflow: {trouble}")


def _mirror(run: Run, score: float) -> str | None:
    database = run.workspace.mlruns / "mlflow.db"
    if not (database.exists() or os.environ.get("MLFLOW_TRACKING_URI")):
        return f"there is no {database}, and MLFLOW_TRACKING_URI is not set."
    go_offline()
    from mlflow import MlflowClient

    from svdstack.services.mlflow_store import log_record_file, tracking_uri

    try:
        client = MlflowClient(tracking_uri(run.workspace))
        client.log_metric(run.run_id, "public_score", score)
        log_record_file(client, run.workspace, run.record)
    except Exception as error:  # Each kind of store has errors of its own.
        return str(error)
    return None
