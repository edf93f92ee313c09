"""Where MLflow keeps the runs: the user's server, or the workspace's database, kept usable."""

import itertools
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient

from svdstack.atomic import atomic_path
from svdstack.errors import InputError
from svdstack.services import mlflow_internals as internals
from svdstack.services.environment import users_mlflow
from svdstack.services.sqlite_files import connect, is_damaged, with_journals
from svdstack.workspace.folders import Workspace
from svdstack.workspace.paths import sqlite_uri

_log = logging.getLogger("svdstack")


def experiment_name() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or "svdstack"


def tracking_uri(workspace: Workspace, warn: Callable[[str], None] = _log.warning) -> str:
    """The user's MLFLOW_TRACKING_URI, or the workspace's database, made ready for use."""
    if uri := users_mlflow():
        return uri
    database = workspace.mlflow_database
    if not _is_current(database):
        with FileLock(database.with_suffix(".lock")):  # `ui` does not hold the workspace's.
            _make_current(workspace, warn)
    _follow_move(workspace)
    return sqlite_uri(database)


def experiment_id(client: MlflowClient, workspace: Workspace) -> str:
    experiment = client.get_experiment_by_name(experiment_name())
    if experiment is None:
        # Without this tag MLflow's UI opens on its pages for language models.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        artifacts = None if users_mlflow() else artifact_uri(workspace)
        return client.create_experiment(experiment_name(), artifacts, tags)
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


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
        kept = _unused(database, "damaged")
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
    """On a copy, since a migration that stops half-way leaves a database that never opens."""
    with atomic_path(database) as partial:
        with connect(database) as original, connect(partial) as copy:
            if internals.schema_of(original) not in internals.known_schemas():
                raise InputError(f"A newer MLflow wrote {database}. Upgrade MLflow to use it.")
            original.backup(copy)
        internals.migrate(sqlite_uri(partial))
        with atomic_path(kept := _unused(database, "backup")) as backup:
            shutil.copyfile(database, backup)
    warn(f"{database} was migrated for this version of MLflow. The old one is {kept.name}.")


def _unused(database: Path, label: str) -> Path:
    paths = (database.with_name(f"mlflow-{label}-{n}.db") for n in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _follow_move(workspace: Workspace) -> None:
    """MLflow stores absolute paths, which a moved or copied workspace has to rewrite."""
    here = artifact_uri(workspace)
    with connect(workspace.mlflow_database) as connection, connection:
        for root in internals.artifact_roots(connection) - {here}:
            if root.endswith("/mlruns/artifacts"):
                internals.move_artifacts(connection, root, here)
