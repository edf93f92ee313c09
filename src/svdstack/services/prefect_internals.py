"""All that we use of Prefect beyond its public API. Its test says when any of it has moved."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

RUNS_TABLE = "flow_run"
EVENTS_LOGGER = "EventsWorker"
"""This logger is not a child of `prefect`, so it needs its own level."""


def create_app() -> Any:
    """Prefect's API, with as few background services as possible."""
    from prefect.server.api import admin, events, flow_runs, flows, server

    # A router is built when a request is first tried against it, so those of a run go in front.
    first = admin.router, flows.router, flow_runs.router, events.router
    ordered = sorted(server.API_ROUTERS, key=lambda router: all(router is not f for f in first))
    server.API_ROUTERS = tuple(ordered)  # type: ignore[assignment]
    return server.create_app(ephemeral=True)


def create_tables(database: Path) -> None:
    """Create the present tables directly: replaying Prefect's migrations takes seconds."""
    import sqlalchemy
    from prefect.server.database.orm_models import Base
    from sqlalchemy.schema import CreateTable

    engine = sqlalchemy.create_engine(sqlalchemy.URL.create("sqlite", database=str(database)))
    with engine.begin() as connection:
        connection.exec_driver_sql("PRAGMA synchronous = OFF")
        for table in Base.metadata.tables.values():
            connection.execute(CreateTable(table))
            # Not `create_all`, which fails where Prefect declares one index twice.
            for index in {index.name: index for index in table.indexes}.values():
                index.create(connection)
    engine.dispose()


def flush_events() -> None:
    """Send the queued events and stop the sender, which would otherwise keep its first address."""
    if "prefect.context" in sys.modules:
        from prefect.events.worker import EventsWorker

        # On a thread of its own, since beside a notebook's event loop it would not wait.
        draining = threading.Thread(target=EventsWorker.drain_all, args=[10])
        draining.start()
        draining.join()


def stop_reporting(client: Any) -> None:
    """Drop the queued events and close a flow's client: each would be retried for minutes."""
    from prefect._internal.concurrency.services import _active_services

    for service in list(_active_services):
        if service._task and service._loop:
            service._loop.call_soon_threadsafe(service._task.cancel)
    client._client.close()


def reread_settings() -> None:
    """Make Prefect read the environment and the user's profile again, as it does on import."""
    from prefect.context import refresh_global_settings_context

    with warnings.catch_warnings(action="ignore"):  # that its home cannot be made
        refresh_global_settings_context()


@contextmanager
def handlers_hidden() -> Iterator[None]:
    """Hide the caller's log handlers from Prefect's import, which would close them all."""
    handlers = logging._handlerList  # type: ignore[attr-defined]
    hidden, handlers[:] = handlers[:], []
    try:
        yield
    finally:
        handlers[:0] = hidden
