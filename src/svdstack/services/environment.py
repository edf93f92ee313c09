"""What the services need of the process: variables, loggers, proxies and child processes."""

import logging
import os
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from svdstack.services import prefect_internals

HOST = "127.0.0.1"
# The variables of OFFLINE and QUIET are set only if the user has not set them.
OFFLINE = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
_LOGGERS = {
    "MLFLOW_LOGGING_LEVEL": ("mlflow", "alembic"),
    "PREFECT_LOGGING_INTERNAL_LEVEL": ("prefect._internal",),
    "PREFECT_LOGGING_LEVEL": ("prefect", "prefect.client", prefect_internals.EVENTS_LOGGER),
}
QUIET = dict.fromkeys(_LOGGERS, "CRITICAL")


def users_mlflow() -> str:
    """The tracking address that the user has set, or an empty string."""
    return os.environ.get("MLFLOW_TRACKING_URI", "")


def mlflow_is_elsewhere(own_database: Path) -> bool:
    """Whether a tracking address is given, and is not just that of the workspace's database."""
    uri = users_mlflow()
    path = uri.removeprefix("sqlite:///")
    own = path != uri and own_database.resolve() in (
        Path(p).resolve() for p in (path, unquote(path))
    )
    return bool(uri) and not own


def go_offline() -> None:
    """Switch off telemetry and log lines for the whole process. Call it before their imports."""
    os.environ.update(_unset(OFFLINE | QUIET))
    logging.getLogger(prefect_internals.EVENTS_LOGGER).setLevel(logging.ERROR)


class Shared:
    """A process-wide change that concurrent runs share: the first makes it, the last undoes it."""

    def __init__(self, change: Callable[[], Iterator[None]]) -> None:
        self._change = contextmanager(change)
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@Shared
def offline() -> Iterator[None]:
    """Switch off telemetry. If Prefect is imported meanwhile, it rereads its settings after."""
    imported = "prefect.context" in sys.modules
    with variables(_unset(OFFLINE)):
        yield
    if not imported and "prefect.context" in sys.modules:
        existed = (home := Path("~/.prefect").expanduser()).exists()
        prefect_internals.reread_settings()
        if not existed:
            with suppress(OSError):
                home.rmdir()


@Shared
def quiet() -> Iterator[None]:
    """Silence the loggers of Prefect and MLflow."""
    names = {name for unset in _unset(QUIET) for name in _LOGGERS[unset]}
    # Do not create MLflow's logger early: `logging_kept` would take it for the caller's.
    loggers = [logging.getLogger(name) for name in names - ({"mlflow"} - sys.modules.keys())]
    levels = {logger: logger.level for logger in loggers}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    yield
    for logger, level in levels.items():
        logger.setLevel(level)


@Shared
def _loopback_direct() -> Iterator[None]:
    proxies = urllib.request.getproxies()
    direct = [proxies.pop("no", ""), HOST]
    # Prefect's httpx fails on a SOCKS proxy even if it would not use it. A star in the list
    # hides every proxy from httpx, and none from the libraries through which MLflow connects.
    if any(url.lower().startswith("socks") for url in proxies.values()):
        direct.append("*")
    needed = proxies and direct[0] != "*"
    with variables({"no_proxy": ",".join(filter(None, direct))} if needed else {}):
        yield


def unproxied(url: str) -> AbstractContextManager[object]:
    """Bypass any proxy within the block, if the address is on loopback."""
    return _loopback_direct if url.startswith(f"http://{HOST}:") else ExitStack()


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def logging_kept() -> Iterator[None]:
    """Undo what importing Prefect and MLflow does to the loggers that were there before."""
    root = logging.getLogger()
    known = [root, *(x for x in root.manager.loggerDict.values() if isinstance(x, logging.Logger))]
    states = {x: (x.level, x.handlers[:], x.propagate, x.disabled) for x in known}
    try:
        with prefect_internals.handlers_hidden():
            yield
    finally:
        consoles = [handler for handler in root.handlers if handler not in states[root][1]]
        for logger, (level, *others) in states.items():
            if logger.level != level:  # Each call visits every logger.
                logger.setLevel(level)
            logger.handlers, logger.propagate, logger.disabled = others  # type: ignore[assignment]
        for handler in consoles:  # Keep Prefect's console log for the caller's own flows.
            logging.getLogger("prefect").addHandler(handler)


def _unset(values: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in values.items() if name not in os.environ}


SECONDS_FOR_AN_ANSWER = 15.0


def why_unreachable(url: str) -> str | None:
    """Why nothing answers at this address, or None if anything does, even with an error.

    The libraries' own clients take minutes to give up on a server.
    """
    import requests

    try:
        with unproxied(url):
            requests.get(url, timeout=SECONDS_FOR_AN_ANSWER, allow_redirects=False)
    except requests.exceptions.SSLError:
        return None
    except requests.Timeout:
        return f"no answer in {SECONDS_FOR_AN_ANSWER:g} seconds"
    except requests.ConnectionError:
        return "no connection"
    except requests.RequestException:  # A proxy that only the library's own client can use.
        return None
    return None


def mlflow_unreachable(uri: str) -> str | None:
    """Why MLflow's server does not answer. None if it does, or if the store is not HTTP."""
    if not uri.startswith(("http://", "https://")):
        return None
    return why_unreachable(f"{uri.rstrip('/')}/api/2.0/mlflow/experiments/get?experiment_id=0")


def without_secrets(url: str) -> str:
    """The address without its password and query, so that it can be shown and recorded."""
    scheme, mark, rest = url.partition("?")[0].partition("://")
    return scheme + mark + (rest.rpartition("@")[2] if urlsplit(url).netloc else rest)


def start_child(module: str, *arguments: str | Path, **options: Any) -> subprocess.Popen[bytes]:
    """Run a module in a child process, which must end when its standard input closes.

    This process holds the other end, which closes even on kill -9.
    """
    return subprocess.Popen(
        # With -P, a module in the user's folder cannot stand in for a library's.
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # A process group of its own keeps Ctrl-C from it: one option for POSIX, one for Windows.
        process_group=0,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        **options,
    )


def pipes_to_parent() -> tuple[BinaryIO, BinaryIO]:
    """In a child: its standard input and output, moved to descriptors that no library uses.

    On Windows, loading a library hangs while another thread waits on standard input itself.
    """
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return pipes
