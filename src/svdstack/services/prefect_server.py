"""The Prefect API that flows report to: the user's if there is one, or else a private one.

Prefect's own temporary server is slow to start, outlives a kill -9 and can hang on Ctrl-C.
"""

import atexit
import base64
import gc
import http.client
import os
import secrets
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from svdstack.atomic import atomic_path
from svdstack.errors import InputError
from svdstack.services import environment
from svdstack.services.environment import HOST, pipes_to_parent, why_unreachable, without_secrets
from svdstack.services.prefect_internals import (
    RUNS_TABLE,
    create_app,
    create_tables,
    flush_events,
    stop_reporting,
)
from svdstack.services.sqlite_files import connect, is_damaged, sqlite_uri, with_journals

# Prefect always uses SQLite's write-ahead log, which is unsafe on network file systems.
_REMOTE = ("9p", "afs", "beegfs", "ceph", "cifs", "fuse.", "gpfs", "lustre", "nfs", "smb", "vboxsf")


SECONDS_TO_START = 180
SECONDS_TO_STOP = 12
_SECONDS_BEFORE_EXIT = 10

# The private server only has to record flow runs and task runs.
_BARE_SERVER = {
    "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "",
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    "PREFECT_SERVER_EVENTS_STREAM_OUT_ENABLED": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
    # The server writes only one more batch of task runs as it ends, so one must hold them all.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1000000",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_UI_ENABLED": "false",
}


def usable_database(home: Path, say: Callable[[str], None]) -> Path | None:
    """The path of the private server's database, or None if it must use a temporary one.

    No run resumes from it, so a damaged database is simply replaced.
    """
    from importlib.metadata import version  # Not at the top, where the child would wait for it.

    if _file_system(home).startswith(_REMOTE):
        return None
    database = home / version("prefect") / "prefect.db"  # Each version has its own: no migration.
    try:
        if is_damaged(database, RUNS_TABLE):
            say(f"{database} was damaged, and is replaced. It held only the history of the flows.")
            database.unlink()
        if database.exists():
            with connect(database) as connection:  # This write fails if it is locked.
                connection.execute("PRAGMA user_version = 0")
        else:
            for journal in with_journals(database):
                journal.unlink()
    except (sqlite3.Error, OSError) as error:
        say(f"{database} cannot be used ({error}), so Prefect keeps no history of this run.")
        return None
    return database


def _file_system(folder: Path) -> str:
    import psutil

    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "")


class LocalServer:
    """A Prefect server on loopback that ends when this process does, however that happens."""

    def __init__(self, home: Path, database: Path | None, token: str = "") -> None:
        """With no `database` it uses a temporary one. If there is a `token`, clients need it."""
        self.home, self.database, self.token = home, database, token
        self._lock = threading.Lock()
        self._log = home / "server.log"
        home.mkdir(parents=True, exist_ok=True)
        scratch = [] if database else [tempfile.mkdtemp(prefix="svdstack-prefect-")]
        self._file = database or Path(*scratch, "prefect.db")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        own = {
            "no_proxy": "*",
            "PREFECT_HOME": str(home),
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": sqlite_uri(self._file, "sqlite+aiosqlite"),
        }
        with self._log.open("wb") as log:
            self._process = environment.start_child(
                __name__,
                self._file,
                *scratch,
                stderr=log,
                cwd=home,  # away from the user's .env
                env=inherited | environment.OFFLINE | environment.QUIET | _BARE_SERVER | own,
            )
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        # The token goes through the pipe, since `ps` can show arguments and variables.
        self._process.stdin.write(f"{token}\n".encode())
        self._process.stdin.flush()
        if not (port := self._process.stdout.readline()):
            raise OSError(f"Prefect's server did not start. See {self._log}.")
        self.port = int(port)
        self.url = f"http://{HOST}:{self.port}/api"
        # This request queues until the server is up, and warms the route that Prefect asks first.
        self._first_request = http.client.HTTPConnection(HOST, self.port, timeout=SECONDS_TO_START)
        headers = {"Authorization": f"Basic {base64.b64encode(token.encode()).decode()}"}
        self._first_request.request("GET", "/api/admin/version", headers=headers)

    def serves(self, home: Path, database: Path | None) -> bool:
        same = (self.home, self.database) == (home, database)
        return same and self._process.poll() is None and self._file.exists()

    def wait(self) -> None:
        """Block until it has answered."""
        with self._lock, closing(self._first_request):
            try:
                if self._first_request.sock:
                    self._first_request.getresponse().read()
            except OSError as error:
                raise OSError(f"Prefect's server did not start. See {self._log}.") from error

    def stop(self) -> None:
        """Let it write what it has received, and then end."""
        self._first_request.close()
        # Closing the pipe is not enough, since a fork of this process may hold it open.
        line = b"\n" if self._process.poll() is None else None
        try:
            self._process.communicate(line, timeout=SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class _ServerPool:
    """Keeps the last server, so that only a process's first run in a workspace waits for one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_use: list[LocalServer] = []
        self._idle: LocalServer | None = None
        atexit.register(self.stop_idle)

    @contextmanager
    def lease(self, home: Path, say: Callable[[str], None]) -> Iterator[LocalServer]:
        with self._lock:
            # Prefect sends all of a process's events to one address.
            server = self._in_use[0] if self._in_use else self._idle_or_new(home, say)
            self._in_use.append(server)
        with environment.unproxied(server.url):
            try:
                yield server
            finally:
                with self._lock:
                    self._in_use.remove(server)
                    if not self._in_use:
                        self._idle = server
                        flush_events()

    def _idle_or_new(self, home: Path, say: Callable[[str], None]) -> LocalServer:
        database = usable_database(home, say)
        if (idle := self._idle) and idle.serves(home, database):
            self._idle = None
            return idle
        self.stop_idle()
        return LocalServer(home, database, secrets.token_urlsafe())

    def stop_idle(self) -> None:
        if self._idle:
            self._idle.stop()
            self._idle = None


_servers = _ServerPool()
_importing = threading.Lock()


@contextmanager
def booting(home: Path, say: Callable[[str], None]) -> Iterator[LocalServer | None]:
    """Start a private server without waiting for it, unless the user has one."""
    theirs = os.environ.get("PREFECT_API_URL", "")
    with environment.offline, environment.unproxied(theirs):
        if theirs or _inside_a_flow():
            yield None
        else:
            with _servers.lease(home, say) as server:
                yield server


@contextmanager
def libraries(server: LocalServer | None, with_mlflow: bool) -> Iterator[None]:
    """Import and silence Prefect and MLflow, leaving the caller's logging and home as they are."""
    home = {"PREFECT_HOME": str(server.home)} if server and "PREFECT_HOME" not in os.environ else {}
    with (
        _importing,
        environment.variables(home),
        environment.logging_kept(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "IProgress not found")  # for bars that we never show
        if with_mlflow:
            import mlflow  # noqa: F401
        from prefect import flow  # noqa: F401
    with nullcontext() if _inside_a_flow() else environment.quiet:
        yield


@contextmanager
def connected(server: LocalServer | None) -> Iterator[None]:
    """Point Prefect at its API, once that answers."""
    from prefect import settings

    if _inside_a_flow():
        yield
        return
    url = server.url if server else os.environ["PREFECT_API_URL"]
    updates: dict[Any, object] = {settings.PREFECT_API_URL: url}
    if server:
        server.wait()
        updates[settings.PREFECT_API_AUTH_STRING] = server.token
        updates[settings.PREFECT_LOGGING_TO_API_ENABLED] = False
        updates[settings.PREFECT_CLIENT_CSRF_SUPPORT_ENABLED] = False
    # Prefect may have been imported without these. Dask's workers get them with each task.
    ours = (environment.OFFLINE | environment.QUIET).items()
    defaults = {getattr(settings, name): value for name, value in ours if hasattr(settings, name)}
    with settings.temporary_settings(updates, set_defaults=defaults):
        if not server and (error := _trouble_with_api()):
            raise InputError(
                f"PREFECT_API_URL is {without_secrets(url)}, which does not answer: {error}"
            )
        yield


def leave_if_lost(server: LocalServer | None) -> bool:
    """If the API no longer answers as a flow ends, stop Prefect's retries and return True."""
    from prefect import settings
    from prefect.context import FlowRunContext

    url = str(settings.get_current_settings().api.url)
    if not why_unreachable(f"{url.rstrip('/')}/health"):
        return False
    context = FlowRunContext.get()
    # A subflow shares its client with the user's own flow.
    if context and context.flow_run and not context.flow_run.parent_task_run_id:
        stop_reporting(context.client)
    if server:
        server.kill()
    return True


def _trouble_with_api() -> Exception | None:
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            return client.api_healthcheck()
    except (ImportError, ValueError) as error:  # for a proxy that its client cannot use
        return error


def _inside_a_flow() -> bool:
    context = sys.modules.get("prefect.context")
    return bool(context and (context.FlowRunContext.get() or context.TaskRunContext.get()))


def main() -> None:
    """The server's process. Its arguments are the database, and any folder to remove at the end.

    It prints its port at once. The first line of its input is the token that clients must show.
    A second line, or the end of the input, stops it.
    """
    listener = socket.create_server((HOST, 0))
    print(listener.getsockname()[1], flush=True)
    pipe, _ = pipes_to_parent()
    if token := pipe.readline().decode().strip():
        os.environ["PREFECT_SERVER_API_AUTH_STRING"] = token
    threading.Thread(target=_stop_with_parent, args=[pipe], daemon=True).start()
    gc.disable()  # Collecting garbage would only slow the imports.
    import sqlalchemy.orm
    import uvicorn

    database = Path(sys.argv[1])
    if not database.exists():
        with atomic_path(database) as partial:
            create_tables(partial)
    app = create_app()
    sqlalchemy.orm.configure_mappers()  # now, while the parent is still importing
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="error", timeout_keep_alive=3600)
    uvicorn.Server(config).run([listener])


def _stop_with_parent(pipe: BinaryIO) -> None:
    pipe.readline()
    for folder in sys.argv[2:]:
        shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_BEFORE_EXIT)
    os._exit(1)


if __name__ == "__main__":
    main()
