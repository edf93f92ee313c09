"""Each private name that we use. A failure here means that the library has moved or changed it."""

import logging
import sqlite3
from contextlib import closing
from importlib import import_module
from inspect import signature
from operator import attrgetter

import psutil
import pytest
from mlflow import MlflowClient

from svdstack.services import mlflow_store, mlflow_ui, prefect_internals
from svdstack.services.sqlite_files import sqlite_uri
from svdstack.storage.workspace import Workspace


def find(module, name):
    try:
        return attrgetter(name)(import_module(module))
    except (ImportError, AttributeError) as error:
        pytest.fail(f"{module}.{name} has moved, so services/ must follow: {error}")


@pytest.mark.parametrize(
    ("module", "name", "parameters"),
    [
        ("prefect.server.api.server", "create_app", {"ephemeral"}),
        ("prefect.events.worker", "EventsWorker.drain_all", {"timeout"}),
        ("prefect.context", "refresh_global_settings_context", set()),
        ("mlflow.db", "commands.main", {"standalone_mode"}),
    ],
)
def test_the_functions_are_where_they_were(module, name, parameters):
    assert parameters <= signature(find(module, name)).parameters.keys()


def test_prefects_tables_can_be_made_from_its_models(tmp_path):
    assert prefect_internals.RUNS_TABLE in find(
        "prefect.server.database.orm_models", "Base.metadata.tables"
    )
    prefect_internals.create_tables(tmp_path / "prefect.db")
    with closing(sqlite3.connect(tmp_path / "prefect.db")) as connection:
        assert connection.execute("SELECT count(*) FROM task_run").fetchone() == (0,)


def test_prefects_routers_are_listed_where_they_were():
    routers = find("prefect.server.api.server", "API_ROUTERS")
    for name in ("admin", "events", "flow_runs", "flows"):
        assert any(router is find("prefect.server.api", f"{name}.router") for router in routers)


def test_prefects_senders_and_its_connection_are_where_they_were():
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.events.clients import NullEventsClient

    sender = find("prefect.events.worker", "EventsWorker")(NullEventsClient, ())
    assert sender in find("prefect._internal.concurrency.services", "_active_services")
    assert (sender._task, sender._loop) == (None, None)
    assert not SyncPrefectClient("http://127.0.0.1/api")._client.is_closed


def test_python_lists_its_log_handlers_where_it_did():
    handler = logging.Handler()
    assert handler in [listed() for listed in find("logging", "_handlerList")]


def test_mlflows_server_is_configured_by_the_same_variables():
    constants = "mlflow.server.constants"
    assert find(constants, "BACKEND_STORE_URI_ENV_VAR") == mlflow_ui.STORE_VARIABLE
    assert find(constants, "ARTIFACT_ROOT_ENV_VAR") == mlflow_ui.ARTIFACTS_VARIABLE


def test_mlflow_keeps_paths_in_the_columns_that_a_move_rewrites_and_no_others(finished):
    here = f"%{finished.workspace.mlruns.as_uri()}/artifacts%"
    with closing(sqlite3.connect(finished.workspace.mlflow_database)) as connection:
        assert mlflow_store.schema_of(connection) == mlflow_store.known_schemas()[0]
        columns = connection.execute(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
            "WHERE t.type = 'table'"
        ).fetchall()
        holding = {
            (table, column)
            for table, column in columns
            if connection.execute(
                f'SELECT 1 FROM {table} WHERE "{column}" LIKE ?', [here]
            ).fetchall()
        }
    assert holding == set(mlflow_store.ARTIFACT_COLUMNS.items())


def test_an_mlflow_client_can_be_made_to_let_go_of_its_file(workspace):
    database = Workspace.at(workspace).mlflow_database

    def is_open():
        return str(database) in [file.path for file in psutil.Process().open_files()]

    client = MlflowClient(sqlite_uri(database))
    assert is_open()
    mlflow_store.disconnect(client)
    assert not is_open()
