"""All that we use of MLflow beyond its public API. Its test says when any of it has moved."""

import json
import os
import sqlite3
from functools import cache
from pathlib import Path
from typing import Any

VERSION_TABLE = "alembic_version"
ARTIFACT_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
}
STORE_VARIABLE = "_MLFLOW_SERVER_FILE_STORE"
ARTIFACTS_VARIABLE = "_MLFLOW_SERVER_ARTIFACT_ROOT"
# The first two lines close the panel of MLflow's assistant, which is not served, and its menus
# for GenAI. A shared view is forgotten on reload, so ours is made the browser's own.
_LANDING = """<!doctype html><script>
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
localStorage.setItem("mlflow.workflowType_v1", '"machine_learning"');
const [key, ours, page] = %s;
const theirs = JSON.parse(localStorage.getItem(key) || "{}");
const selectedColumns = [...new Set([...ours.selectedColumns, ...theirs.selectedColumns || []])];
localStorage.setItem(key, JSON.stringify({...theirs, ...ours, selectedColumns}));
location.replace(page);
</script>"""


@cache
def known_schemas() -> list[str]:
    """The versions that this MLflow can migrate from. The first is the one that it works with."""
    from alembic.script import ScriptDirectory
    from mlflow.store import db_migrations

    scripts = ScriptDirectory(Path(db_migrations.__file__).parent)
    return [script.revision for script in scripts.walk_revisions()]


def load_database_code() -> None:
    """What MLflow would import on first opening a database."""
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401

    known_schemas()


def schema_of(connection: sqlite3.Connection) -> str:
    return str(connection.execute(f"SELECT max(version_num) FROM {VERSION_TABLE}").fetchone()[0])


def migrate(uri: str) -> None:
    """`mlflow db upgrade`, without a process that could outlive this one."""
    from mlflow.db import commands

    commands.main(["upgrade", uri], standalone_mode=False)


def disconnect(client: Any) -> None:
    """MLflow keeps its connections for good, even to a file that is then moved or deleted."""
    client._tracking_client.store.engine.dispose()


def artifact_roots(connection: sqlite3.Connection) -> set[str]:
    rows = connection.execute(f"SELECT {ARTIFACT_COLUMNS['experiments']} FROM experiments")
    return {root for (root,) in rows if root}


def move_artifacts(connection: sqlite3.Connection, old: str, new: str) -> None:
    for table, column in ARTIFACT_COLUMNS.items():
        connection.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE substr({column}, 1, length(:old)) = :old",
            {"old": old, "new": new},
        )


def flask_app(uri: str, artifacts: str) -> Any:
    """MLflow's pages and their API, for the rest of this process's life."""
    # How `mlflow server` configures its workers. It also switches on the checks of Host
    # and Origin, which keep other sites' pages out.
    os.environ[STORE_VARIABLE] = uri
    os.environ[ARTIFACTS_VARIABLE] = artifacts
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    # Only the Flask app: the ASGI one around it adds a gateway to language models and an
    # assistant that runs commands, and contacts Docker when it starts.
    from mlflow.server import app

    return app


def landing_page(experiment: str, view: dict[str, object], address: str) -> str:
    """A page that gives the browser this view of the table of runs, and goes on to `address`."""
    key = f'MLflowLocalStorage-1.1-ExperimentPage-["{experiment}"]-ReactComponentState'
    return _LANDING % json.dumps([key, view, address]).replace("<", r"\u003c")
