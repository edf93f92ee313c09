"""Where MLflow keeps the runs: the user's server, or the workspace's database.

The database is created, migrated, replaced if damaged and updated when the workspace moves. That
takes some of MLflow's private names, and tests/services/test_internals.py fails if they change.
"""

import itertools
import logging
import os
import sqlite3
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment

from svdstack.atomic import atomic_path
from svdstack.errors import InputError
from svdstack.services.environment import (
    mlflow_is_elsewhere,
    mlflow_unreachable,
    users_mlflow,
    without_secrets,
)
from svdstack.services.sqlite_files import (
    connect,
    is_damaged,
    migrate_copy,
    sqlite_uri,
    unused_name,
    with_journals,
)
from svdstack.storage.paths import added_umask
from svdstack.storage.records import RunRecord
from svdstack.storage.workspace import Workspace

_log = logging.getLogger("svdstack")
VERSION_TABLE = "alembic_version"
ARTIFACT_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
}


@cache
def known_schemas() -> list[str]:
    """The schema versions that this MLflow can migrate from. The first is its current one."""
    from alembic.script import ScriptDirectory
    from mlflow.store import db_migrations

    scripts = ScriptDirectory(Path(db_migrations.__file__).parent)
    return [script.revision for script in scripts.walk_revisions()]


def load_database_code() -> None:
    """Import now what MLflow would import on first opening a database."""
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401

    known_schemas()


def schema_of(connection: sqlite3.Connection) -> str:
    return str(connection.execute(f"SELECT max(version_num) FROM {VERSION_TABLE}").fetchone()[0])


def upgrade_schema(uri: str) -> None:
    """`mlflow db upgrade`, without a process that could outlive this one."""
    from mlflow.db import commands

    commands.main(["upgrade", uri], standalone_mode=False)


def disconnect(client: Any) -> None:
    """Close the client's connections, which MLflow keeps even if the file is moved or deleted."""
    client._tracking_client.store.engine.dispose()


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
        with added_umask(workspace.umask()), FileLock(database.with_suffix(".lock")):
            _make_current(workspace, warn)
    _follow_move(workspace)
    return sqlite_uri(database)


def find_experiment(client: MlflowClient) -> Experiment | None:
    """Find it by name or, in the user's own store, by the id from `mlflow.set_experiment`."""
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
    """Log run.json. Its notes may quote the data, so they are not sent to another server."""
    if mlflow_is_elsewhere(workspace.mlflow_database):
        record = record.model_copy(update={"notes": []})
    with added_umask(workspace.umask()):
        client.log_text(record.run_id, record.model_dump_json(indent=2), "run.json")


def artifact_uri(workspace: Workspace) -> str:
    return (workspace.mlruns / "artifacts").as_uri()


def _is_current(database: Path) -> bool:
    if not database.exists() or is_damaged(database, VERSION_TABLE):
        return False
    with connect(database) as connection:
        return schema_of(connection) == known_schemas()[0]


def _make_current(workspace: Workspace, warn: Callable[[str], None]) -> None:
    database = workspace.mlflow_database
    if is_damaged(database, VERSION_TABLE):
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
        disconnect(client)


def _migrate(database: Path, warn: Callable[[str], None]) -> None:
    with connect(database) as connection:
        if schema_of(connection) not in known_schemas():
            raise InputError(f"A newer MLflow wrote {database}. Upgrade MLflow to use it.")
    kept = migrate_copy(database, lambda copy: upgrade_schema(sqlite_uri(copy)))
    warn(f"{database} was migrated for this version of MLflow. The old one is {kept.name}.")


def _follow_move(workspace: Workspace) -> None:
    """MLflow stores absolute paths, which a moved or copied workspace has to rewrite."""
    here = artifact_uri(workspace)
    with connect(workspace.mlflow_database) as connection, connection:
        roots = connection.execute("SELECT artifact_location FROM experiments").fetchall()
        moved = {old for (old,) in roots if old and old.endswith("/mlruns/artifacts")} - {here}
        for old, (table, column) in itertools.product(moved, ARTIFACT_COLUMNS.items()):
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column}, 1, length(:old)) = :old",
                {"old": old, "new": here},
            )
