"""The Prefect API that flows report to: the user's if there is one, or else a private one.

Prefect's own temporary server is slow to start, outlives a kill -9 and can hang on Ctrl-C.
"""

import atexit
import http.client
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from svdstack.errors import InputError
from svdstack.workspace.folders import sqlite_uri

HOST = "127.0.0.1"
SECONDS_TO_START = 180
SECONDS_TO_STOP = 3

# Prefect and MLflow read these when they are imported. The user's own values win.
OFFLINE_AND_QUIET = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_LEVEL": "CRITICAL",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
# The private server only has to record flow runs and task runs.
_BARE_SERVER = {
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    "PREFECT_SERVER_EVENTS_STREAM_OUT_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_UI_ENABLED": "false",
}


def go_offline() -> None:
    """Switch off the libraries' telemetry and log lines. Call it before importing them."""
    for name, value in OFFLINE_AND_QUIET.items():
        os.environ.setdefault(name, value)
    logging.getLogger("EventsWorker").setLevel(logging.ERROR)  # Prefect's, but outside its tree


class LocalServer:
    """A Prefect server on loopback that ends when this process does, however that happens."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self._lock = threading.Lock()
        self._log = home / "server.log"
        # One database for each version of Prefect, so that none ever needs migrating.
        self.database = home / version("prefect") / "prefect.db"
        home.mkdir(parents=True, exist_ok=True)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        environment = inherited | OFFLINE_AND_QUIET | _BARE_SERVER
        environment["PREFECT_HOME"] = str(home)
        environment["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = sqlite_uri(
            self.database, "sqlite+aiosqlite"
        )
        with socket.create_server((HOST, 0)) as listener, self._log.open("wb") as log:
            self.port: int = listener.getsockname()[1]
            arguments = [str(listener.fileno()), str(self.database)]
            self._process = subprocess.Popen(
                [sys.executable, "-m", "svdstack.services.server_process", *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=home,  # away from the user's .env and modules
                env=environment,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the flow, which then reports here
            )
        self.url = f"http://{HOST}:{self.port}/api"
        # The socket already listens, so this waits in line. It is what Prefect's client asks
        # first, and the server needs over half a second to answer it the first time.
        self._greeting = http.client.HTTPConnection(HOST, self.port, timeout=SECONDS_TO_START)
        self._greeting.request("GET", "/api/admin/version")

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def wait(self) -> None:
        """Block until it has answered."""
        with self._lock, closing(self._greeting):
            try:
                if self._greeting.sock:
                    self._greeting.getresponse().read()
            except OSError as error:
                raise OSError(f"Prefect's server did not start. See {self._log}.") from error

    def stop(self) -> None:
        self._greeting.close()
        try:
            self._process.communicate(timeout=SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:  # A fork of this process still holds its pipe open.
            self._process.kill()
            self._process.wait()


class _Servers:
    """Keeps the last server, so that only a process's first run in a workspace waits for one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_use: list[LocalServer] = []
        self._idle: LocalServer | None = None
        atexit.register(self.stop_idle)

    @contextmanager
    def lease(self, home: Path) -> Iterator[LocalServer]:
        with self._lock:
            idle = self._idle
            if self._in_use:
                # Prefect sends all of a process's events to one address.
                server = self._in_use[0]
            elif idle and idle.home == home and idle.running and idle.database.exists():
                server, self._idle = idle, None
            else:
                self.stop_idle()
                server = LocalServer(home)
            self._in_use.append(server)
        try:
            yield server
        finally:
            with self._lock:
                self._in_use.remove(server)
                if not self._in_use:
                    self._idle = server
                    _flush_events()

    def stop_idle(self) -> None:
        if self._idle:
            self._idle.stop()
            self._idle = None


_servers = _Servers()


@contextmanager
def booting(home: Path) -> Iterator[LocalServer | None]:
    """Start a private server without waiting for it, unless the user has one."""
    go_offline()
    if os.environ.get("PREFECT_API_URL") or _inside_a_flow():
        yield None
        return
    with _servers.lease(home) as server:
        yield server


def import_prefect(server: LocalServer | None) -> None:
    """Import Prefect without letting it create a folder in the user's home."""
    if server is None or "PREFECT_HOME" in os.environ:
        return
    os.environ["PREFECT_HOME"] = str(server.home)
    try:
        import prefect.flow_engine  # noqa: F401
    finally:
        del os.environ["PREFECT_HOME"]


@contextmanager
def connected(server: LocalServer | None) -> Iterator[None]:
    """Point Prefect at its API, once that answers."""
    from prefect import get_client, settings

    if _inside_a_flow():
        yield
        return
    url = server.url if server else os.environ["PREFECT_API_URL"]
    updates: dict[Any, object] = {settings.PREFECT_API_URL: url}
    if server:
        server.wait()
        updates[settings.PREFECT_LOGGING_TO_API_ENABLED] = False
        updates[settings.PREFECT_CLIENT_CSRF_SUPPORT_ENABLED] = False
        _bypass_proxy()
    with settings.temporary_settings(updates):
        if not server:
            with get_client(sync_client=True) as client:
                if error := client.api_healthcheck():
                    raise InputError(f"PREFECT_API_URL is {url}, which does not answer: {error}")
        yield


def _inside_a_flow() -> bool:
    context = sys.modules.get("prefect.context")
    return bool(context and (context.FlowRunContext.get() or context.TaskRunContext.get()))


def _flush_events() -> None:
    """Prefect's event sender keeps its first address for good unless it is stopped."""
    if worker := sys.modules.get("prefect.events.worker"):
        # On a thread of its own, since beside a notebook's event loop it would not wait.
        draining = threading.Thread(target=worker.EventsWorker.drain_all, args=[10])
        draining.start()
        draining.join()


def _bypass_proxy() -> None:
    direct = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if direct != "*" and HOST not in direct.split(","):
        os.environ["no_proxy"] = f"{direct},{HOST}".lstrip(",")
