"""Running fits on a Dask cluster whose workers share no disk with this process."""

from __future__ import annotations

import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from distributed import Client, Worker, WorkerPlugin
from prefect.settings import get_current_settings
from prefect_dask.task_runners import DaskTaskRunner
from threadpoolctl import threadpool_limits

from svdstack.errors import InputError
from svdstack.jobs.dispatch import Workers
from svdstack.jobs.problem import Problem

SECONDS_TO_CONNECT = 10
SECONDS_FOR_A_WORKER = 60


class _HoldProblem(WorkerPlugin):
    """The scheduler gives this to every worker once, new and restarted ones included."""

    def __init__(self, problem: Problem) -> None:
        self.name = f"svdstack-{problem.token}"
        self._problem = problem

    def setup(self, worker: Worker) -> None:
        import svdstack.jobs.job  # noqa: F401  Loads the BLAS that is limited next.

        threadpool_limits(1)
        self._held = ExitStack()
        self._held.enter_context(self._problem.shared())

    def teardown(self, worker: Worker) -> None:
        self._held.close()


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
        _check_workers(client)

        def send(problem: Problem) -> None:
            plugin = _HoldProblem(problem)
            sent.callback(client.unregister_worker_plugin, plugin.name)
            client.register_plugin(plugin)

        fits = sum(client.nthreads().values())
        runner = DaskTaskRunner(address=address, client_kwargs={"set_as_default": False})
        yield Workers(runner, fits, fits * threads, send)


def _check_workers(client: Any) -> None:
    ours = version("svdstack")
    for worker, theirs in client.run(version, "svdstack", on_error="return").items():
        if theirs != ours:
            has = "none" if isinstance(theirs, PackageNotFoundError) else theirs
            raise InputError(f"The Dask worker {worker} needs svdstack {ours}, and has {has}.")
    url = get_current_settings().api.url
    for worker, error in client.run(_trouble_reaching, f"{url}/health").items():
        if error:
            raise InputError(
                f"The Dask worker {worker} cannot reach Prefect's API at {url}: {error}. "
                "Set PREFECT_API_URL to a server that every machine can reach."
            )


def _trouble_reaching(url: str) -> str | None:
    try:
        urllib.request.urlopen(url, timeout=SECONDS_TO_CONNECT).close()
    except urllib.error.HTTPError:
        pass  # It answered, if only to ask for the key that comes with each task.
    except OSError as error:
        return str(error)
    return None
