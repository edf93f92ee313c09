"""A real Dask scheduler, two workers, a Prefect server and an MLflow server, all on loopback."""

import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

import svdstack
from sessions import make_sessions
from svdstack import InputError
from svdstack.data.synthetic import make_shop
from svdstack.jobs.progress import Progress
from svdstack.services import prefect_server
from svdstack.services.prefect_internals import create_tables
from svdstack.services.sqlite_files import sqlite_uri
from svdstack.storage.workspace import Workspace

HOST = "127.0.0.1"
PRIVATE = f"--host {HOST} --dashboard-address {HOST}:0 --no-dashboard"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def wait_for(url):
    for _ in range(1200):
        with suppress(OSError), urllib.request.urlopen(url):
            return
        time.sleep(0.25)
    raise TimeoutError(url)


@pytest.fixture
def start(tmp_path):
    """Starts a program in a folder of its own, and ends it and its children after the test."""
    processes = []

    def start(line, **variables):
        (folder := tmp_path / f"process-{len(processes)}").mkdir()
        program, *words = line.split()
        inherited = {k: v for k, v in os.environ.items() if k != "PREFECT_API_URL"}
        with (folder / "log").open("w") as log:
            processes.append(
                subprocess.Popen(
                    [Path(sys.executable).with_name(program), *words],
                    cwd=folder,
                    env=inherited | {"PREFECT_HOME": str(folder)} | variables,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            )
        return processes[-1]

    yield start
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_a_cluster_that_loses_a_worker_gives_the_local_submission(
    finished, quick, workspace, start, tmp_path, monkeypatch
):
    from distributed import Client
    from mlflow import MlflowClient

    dask, prefect, mlflow = (f"{HOST}:{port}" for port in free_ports(3))
    start(f"dask scheduler {PRIVATE} --port {dask.split(':')[1]}")
    workers = [start(f"dask worker {dask} {PRIVATE} --nthreads 1 --no-nanny") for _ in range(2)]
    create_tables(database := tmp_path / "prefect.db")  # Its own migrations take seconds.
    start(
        f"prefect server start --host {HOST} --port {prefect.split(':')[1]} --no-ui --no-services",
        PREFECT_SERVER_DATABASE_CONNECTION_URL=sqlite_uri(database, "sqlite+aiosqlite"),
        PREFECT_SERVER_DATABASE_MIGRATE_ON_START="false",
        PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
    )
    start(
        f"mlflow server --host {HOST} --port {mlflow.split(':')[1]} --workers 1 "
        f"--backend-store-uri sqlite:///{workspace}/mlruns/mlflow.db",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        PATH=str(Path(sys.executable).parent),  # It would call on any `docker` that it found.
    )
    wait_for(f"http://{prefect}/api/health")
    wait_for(f"http://{mlflow}/health")
    server = MlflowClient(f"http://{mlflow}")
    server.rename_experiment("1", "unused")  # A new one keeps its artifacts behind the server.
    with Client(dask, set_as_default=False) as client:
        client.wait_for_workers(2)
    monkeypatch.setenv("PREFECT_API_URL", f"http://{prefect}/api")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{mlflow}")

    driver = Workspace.at(tmp_path / "driver")
    with ThreadPoolExecutor() as threads:
        running = threads.submit(svdstack.run, **quick, scheduler=dask, workspace=driver.root)
        while len(driver.cached_files()) < 7 and not running.done():
            time.sleep(0.005)
        assert not running.done(), running.result()
        workers[0].kill()
        run = running.result()

    assert run.submission.read_bytes() == finished.submission.read_bytes()
    assert server.get_run(run.run_id).info.status == "FINISHED"
    assert "report.html" in [file.path for file in server.list_artifacts(run.run_id)]
    assert not (driver.mlruns / "mlflow.db").exists()
    with urllib.request.urlopen(f"http://{prefect}/api/flow_runs/filter", data=b"{}") as answer:
        (flow_run,) = json.load(answer)
    assert (flow_run["name"], flow_run["state_type"]) == (run.name, "COMPLETED")


def test_trees_and_lists_on_a_cluster_give_the_local_submission(reviews, new_workspace, start):
    address = f"{HOST}:{free_ports(1)[0]}"
    start(f"dask scheduler {PRIVATE} --port {address.split(':')[1]}")
    start(f"dask worker {address} {PRIVATE} --nthreads 1 --no-nanny")
    bought, later = make_shop(300, 200)
    trees = {"trials": 1, "set": {"boosted": {"n_epochs": 1, "n_leaves": 4}}}
    for settings in (
        {"train": reviews[0], "test": reviews[1], "models": "text-ridge,boosted", "folds": 2},
        {"train": bought, "test": later, "models": "slim,boosted", "metric": "map@5"},
        {"train": make_sessions(1_500), "test_history": make_sessions(50, first=9_000)}
        | {"in_order": True, "models": "covisitation,boosted", "metric": "mrr@5"},
    ):
        here, there = (
            svdstack.run(**settings, **trees, scheduler=scheduler, workspace=new_workspace())
            for scheduler in (None, address)
        )
        assert there.submission.read_bytes() == here.submission.read_bytes()
        assert there.models[-1].name == "boosted"


class AfterSomeFits(Progress):
    def __init__(self, workspace, act):
        self._workspace, self._act = Workspace.at(workspace), act

    def advance(self, amount):
        if len(self._workspace.cached_files()) >= 2:
            self._act()


def test_the_documented_worker_is_used_and_its_loss_ends_the_run(
    quick, workspace, new_workspace, start, monkeypatch
):
    from distributed import Client, system
    from prefect_dask.task_runners import PrefectDaskFuture

    from svdstack.jobs import cluster

    guide = (Path(__file__).parents[2] / "docs/distributed.md").read_text()
    (flags,) = re.findall(r"`(--nthreads 1[^`]*)`", guide)
    named, other, nowhere = (f"{HOST}:{port}" for port in free_ports(3))
    scheduler, _ = (
        start(f"dask scheduler {PRIVATE} --port {address.split(':')[1]}")
        for address in (named, other)
    )
    proxies = {"all_proxy": f"socks5://{nowhere}", "http_proxy": f"http://{nowhere}"}
    worker = start(f"dask worker {named} {PRIVATE} {flags} --no-nanny", no_proxy="", **proxies)
    with Client(named, set_as_default=False) as client:
        client.wait_for_workers(1)
        (described,) = client.scheduler_info()["workers"].values()
    assert described["memory_limit"] == system.MEMORY_LIMIT

    # The caller's own client has no workers, so no fit could finish there.
    monkeypatch.setattr(cluster, "SECONDS_FOR_A_WORKER", 1)
    fetch = PrefectDaskFuture.wait

    def lose_the_worker_first(future):
        """The worst moment: the fit is done, and the worker has been asked for its result."""
        if len(Workspace.at(workspace).cached_files()) >= 2:
            worker.send_signal(signal.SIGSTOP)
            threading.Timer(0.5, worker.kill).start()
        fetch(future)

    monkeypatch.setattr(PrefectDaskFuture, "wait", lose_the_worker_first)
    with Client(other) as callers:
        with pytest.raises(ConnectionError, match=r"(?s)lost every worker.*same command resumes"):
            svdstack.run(**quick, scheduler=named, workspace=workspace)
        assert Client.current() is callers
    assert len(Workspace.at(workspace).cached_files()) >= 2

    # The result that is still awaited must not hold up the next run in this process.
    start(f"dask worker {named} {PRIVATE} {flags} --no-nanny")
    with Client(named, set_as_default=False) as client:
        client.wait_for_workers(1)
    progress = AfterSomeFits(fresh := new_workspace(), scheduler.kill)
    with pytest.raises(ConnectionError, match=named):
        svdstack.run(**quick, scheduler=named, workspace=fresh, progress=progress)


@pytest.mark.parametrize("variable", ["PREFECT_API_URL", "MLFLOW_TRACKING_URI"])
def test_a_server_that_does_not_answer_is_named(quick, workspace, monkeypatch, variable):
    with socket.socket() as deaf:
        deaf.bind((HOST, 0))
        monkeypatch.setenv(variable, f"http://{HOST}:{deaf.getsockname()[1]}/api")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        with pytest.raises(InputError, match=variable):
            svdstack.run(**quick, workspace=workspace)
    assert not Workspace.at(workspace).cached_files()


def test_workers_use_the_private_server_and_must_have_the_same_source(
    finished, quick, workspace, start, monkeypatch
):
    from distributed import Client

    def blas_threads():
        import threadpoolctl

        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    def allow_three_threads():
        import threadpoolctl

        import svdstack.jobs.job  # noqa: F401

        threadpoolctl.threadpool_limits(3)

    def pretend_another_commit():
        from svdstack.jobs.cluster import INSTALLED

        INSTALLED["svdstack"] = INSTALLED["svdstack"].replace("source", "other source")

    address = f"{HOST}:{free_ports(1)[0]}"
    start(f"dask scheduler {PRIVATE} --port {address.split(':')[1]}")
    start(f"dask worker {address} {PRIVATE} --nthreads 1 --no-nanny")
    monkeypatch.delenv("PREFECT_API_URL")
    settings = quick | {"scheduler": address, "workspace": workspace}
    with Client(address, set_as_default=False) as client:
        client.wait_for_workers(1)
        client.run(allow_three_threads)
        run = svdstack.run(**settings)
        assert run.submission.read_bytes() == finished.submission.read_bytes()
        assert list(client.run(blas_threads).values()) == [{3}]
        client.run(pretend_another_commit)
    with pytest.raises(InputError, match=r"needs svdstack .*other source"):
        svdstack.run(**settings)
    (database,) = workspace.glob("mlruns/prefect/*/prefect.db")
    prefect_server._servers.stop_idle()  # as when a command ends
    with closing(sqlite3.connect(database)) as connection:
        assert ("svdpp, all ratings",) in connection.execute("SELECT name FROM task_run")
