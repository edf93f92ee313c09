"""Where MLflow keeps the runs: the user's server, or the workspace's database, kept usable."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment

from svdstack.atomic import atomic_path
from svdstack.errors import InputError
from svdstack.services import mlflow_internals as internals
from svdstack.services.environment import mlflow_is_elsewhere, users_mlflow
from svdstack.services.probing import mlflow_unreachable, without_secrets
from svdstack.services.sqlite_files import (
    connect,
    is_damaged,
    migrate_copy,
    unused_name,
    with_journals,
)
from svdstack.storage import permissions
from svdstack.storage.paths import sqlite_uri
from svdstack.storage.records import RunRecord
from svdstack.storage.workspace import Workspace

_log = logging.getLogger("svdstack")


def experiment_name() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or "svdstack"


def tracking_uri(workspace: Workspace, warn: Callable[[str], None] = _log.warning) -> str:
    """The user's MLFLOW_TRACKING_URI, or the workspace's database, made ready for use."""
    if mlflow_is_elsewhere(workspace.mlflow_database):
        if why := mlflow_unreachable(uri := users_mlflow()):
            raise InputError(f"MLflow's server at {without_secrets(uri)} gives {why}.")
        return uri
    database = workspace.mlflow_database
    if not _is_current(database):
        # `ui` holds neither the workspace's lock nor its umask.
        with permissions.umask(workspace.umask()), FileLock(database.with_suffix(".lock")):
            _make_current(workspace, warn)
    _follow_move(workspace)
    return sqlite_uri(database)


def find_experiment(client: MlflowClient) -> Experiment | None:
    """`mlflow.set_experiment` sets MLFLOW_EXPERIMENT_ID, which means nothing in another store."""
    if users_mlflow() and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        return client.get_experiment(number)
    return client.get_experiment_by_name(experiment_name())


def experiment_id(client: MlflowClient, workspace: Workspace) -> str:
    experiment, elsewhere = find_experiment(client), mlflow_is_elsewhere(workspace.mlflow_database)
    if experiment is None:
        # Without this tag MLflow's UI opens on its pages for language models.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        artifacts = None if elsewhere else artifact_uri(workspace)
        return client.create_experiment(experiment_name(), artifacts, tags)
    if experiment.lifecycle_stage == "deleted":
        if elsewhere:
            raise InputError(
                f"The experiment {experiment.name} is deleted there. Restore it, or choose "
                "another with MLFLOW_EXPERIMENT_NAME."
            )
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def log_record_file(client: MlflowClient, workspace: Workspace, record: RunRecord) -> None:
    """run.json. Its notes may quote the data, and so stay in the workspace."""
    if mlflow_is_elsewhere(workspace.mlflow_database):
        record = record.model_copy(update={"notes": []})
    with permissions.umask(workspace.umask()):
        client.log_text(record.run_id, record.model_dump_json(indent=2), "run.json")


def artifact_uri(workspace: Workspace) -> str:
    return (workspace.mlruns / "artifacts").as_uri()


def _is_current(database: Path) -> bool:
    if not database.exists() or is_damaged(database, internals.VERSION_TABLE):
        return False
    with connect(database) as connection:
        return internals.schema_of(connection) == internals.known_schemas()[0]


def _make_current(workspace: Workspace, warn: Callable[[str], None]) -> None:
    database = workspace.mlflow_database
    if is_damaged(database, internals.VERSION_TABLE):
        kept = unused_name(database, "damaged")
        for path in with_journals(database):
            path.rename(path.with_name(path.name.replace(database.name, kept.name)))
        warn(
            f"{database} was empty or damaged, and is kept as {kept.name}. MLflow starts afresh; "
            "svdstack's own commands still know every run."
        )
    if not database.exists():
        _create(workspace)
    elif not _is_current(database):
        _migrate(database, warn)


def _create(workspace: Workspace) -> None:
    for journal in with_journals(workspace.mlflow_database):
        journal.unlink()
    # MLflow's own creation is not atomic: a kill would leave a database that never opens.
    with atomic_path(workspace.mlflow_database) as partial:
        client = MlflowClient(sqlite_uri(partial))
        experiment_id(client, workspace)
        internals.disconnect(client)


def _migrate(database: Path, warn: Callable[[str], None]) -> None:
    with connect(database) as connection:
        if internals.schema_of(connection) not in internals.known_schemas():
            raise InputError(f"A newer MLflow wrote {database}. Upgrade MLflow to use it.")
    kept = migrate_copy(database, lambda copy: internals.migrate(sqlite_uri(copy)))
    warn(f"{database} was migrated for this version of MLflow. The old one is {kept.name}.")


def _follow_move(workspace: Workspace) -> None:
    """MLflow stores absolute paths, which a moved or copied workspace has to rewrite."""
    here = artifact_uri(workspace)
    with connect(workspace.mlflow_database) as connection, connection:
        for root in internals.artifact_roots(connection) - {here}:
            if root.endswith("/mlruns/artifacts"):
                internals.move_artifacts(connection, root, here)
