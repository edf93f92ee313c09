"""Running fits on a Dask cluster whose workers share no disk with this process."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker, Worker, WorkerPlugin
from distributed.comm.core import CommClosedError
from prefect.settings import get_current_settings
from prefect_dask.client import PrefectDaskClient
from prefect_dask.task_runners import DaskTaskRunner
from threadpoolctl import threadpool_limits

from svdstack.errors import InputError
from svdstack.jobs.dispatch import Workers
from svdstack.jobs.job import holding
from svdstack.services.environment import Shared, unproxied, why_unreachable
from svdstack.tasks.stage import Stage

SECONDS_TO_CONNECT = 10
SECONDS_FOR_A_WORKER = 60
_LIBRARIES = ("numba", "numpy", "scikit-learn", "scipy")


def _source_digest() -> str:
    """A hash of the source, since commits share version numbers. It ignores line endings."""
    package = Path(__file__).parents[1]
    names = sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py"))
    sources = b"".join((package / name).read_bytes().replace(b"\r\n", b"\n") for name in names)
    return hashlib.sha256(sources).hexdigest()[:8]


INSTALLED = {
    "svdstack": f"{version('svdstack')} (source {_source_digest()})",
    **{name: ".".join(version(name).split(".")[:2]) for name in _LIBRARIES},
}
"""The versions at import time, which expose a worker that has not restarted since an upgrade."""


def difference(wanted: dict[str, str], found: dict[str, str]) -> str | None:
    for name, needed in wanted.items():
        if found.get(name) != needed:
            return f"needs {name} {needed}, and has {found.get(name, 'none, or an older one')}"
    return None


@Shared
def _one_thread() -> Iterator[None]:
    """Limit a worker's BLAS and OpenMP to one thread, only while it holds some run's stage."""
    with threadpool_limits(1):
        yield


class _HoldStage(WorkerPlugin):
    """A plugin that sends a stage to every worker once, new and restarted ones included."""

    def __init__(self, stage: Stage, api_url: str) -> None:
        self.name = f"svdstack-{stage.token}"
        self._stage, self._api_url = stage, api_url
        self._installed = INSTALLED

    def setup(self, worker: Worker) -> None:
        self._held = ExitStack()
        if lack := difference(self._installed, INSTALLED):  # It may have joined since the check.
            raise InputError(f"The Dask worker {worker.address} {lack}.")
        self._held.enter_context(_one_thread)
        self._held.enter_context(holding(self._stage))
        self._held.enter_context(unproxied(self._api_url))

    def teardown(self, worker: Worker) -> None:
        self._held.close()


class _Runner(DaskTaskRunner):
    """A runner with its own client. Prefect's would prefer any that the caller has open."""

    @cached_property
    def client(self) -> PrefectDaskClient:
        return PrefectDaskClient(self.address, set_as_default=False)  # type: ignore[no-untyped-call]

    def __exit__(self, *args: Any) -> None:
        if client := vars(self).pop("client", None):
            client.close()
        super().__exit__(*args)


class _Watch:
    """Raises once the cluster has lost every worker, where Dask would wait for ever."""

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._empty_since: float | None = None

    def __call__(self) -> None:
        if self._client.status == "running" and self._client.nthreads():
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = time.monotonic()
        elif time.monotonic() > self._empty_since + SECONDS_FOR_A_WORKER:
            raise ConnectionError(f"The Dask scheduler at {self._address} has lost every worker.")


@contextmanager
def on_cluster(address: str, threads: int) -> Iterator[Workers]:
    """The cluster's workers, with so many threads for each fit. They drop the data afterwards."""
    try:
        client: Any = Client(address, timeout=SECONDS_TO_CONNECT, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
    with client, ExitStack() as sent:
        try:
            client.wait_for_workers(1, timeout=SECONDS_FOR_A_WORKER)
        except TimeoutError:
            raise InputError(f"The Dask scheduler at {address} has no workers.") from None
        api_url = str(get_current_settings().api.url)
        _check_workers(client, api_url)

        def send(stage: Stage) -> None:
            plugin = _HoldStage(stage, api_url)
            sent.callback(take_back, plugin.name)
            client.register_plugin(plugin)

        def take_back(name: str) -> None:
            if client.status == "running":
                with suppress(OSError):  # A scheduler that has gone holds nothing.
                    client.unregister_worker_plugin(name)

        fits = sum(client.nthreads().values())
        try:
            yield Workers(
                _Runner(address=address), fits, fits * threads, send, _Watch(client, address)
            )
        except (CancelledError, KilledWorker) as error:
            raise ConnectionError(f"The Dask cluster at {address} lost a fit: {error}") from error
        except OSError as error:
            if not any(isinstance(one, CommClosedError) for one in (error, error.__cause__)):
                raise
            raise ConnectionError(f"The Dask scheduler at {address} is lost: {error}") from error


def _check_workers(client: Any, url: str) -> None:
    def installed() -> dict[str, str]:
        """The worker's versions. Being local, this is pickled by value and needs no svdstack."""
        try:
            return dict(import_module("svdstack.jobs.cluster").INSTALLED)
        except (ImportError, AttributeError):
            return {}

    for worker, theirs in client.run(installed).items():
        if lack := difference(INSTALLED, theirs):
            raise InputError(f"The Dask worker {worker} {lack}. Install that, and restart it.")
    for worker, error in client.run(why_unreachable, f"{url}/health").items():
        if error:
            raise InputError(
                f"The Dask worker {worker} cannot reach Prefect's API at {url}: {error}. "
                "Set PREFECT_API_URL to a server that every machine can reach."
            )
