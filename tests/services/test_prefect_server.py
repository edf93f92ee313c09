"""The private Prefect server: its database, proxies, and what its caller is left with."""

import base64
import json
import os
import socket
import sqlite3
import subprocess
import sys
import urllib.request
import uuid
from contextlib import closing
from types import SimpleNamespace

import httpx
import psutil
import pytest
import requests.utils

from svdstack.services import sqlite_files
from svdstack.services.environment import unproxied
from svdstack.services.prefect_internals import create_tables
from svdstack.services.prefect_server import LocalServer, booting, usable_database
from svdstack.storage.records import find_run
from svdstack.storage.workspace import Workspace

CALLER = """
import json, logging, os, pathlib, sys
import sklearn, svdstack, threadpoolctl

def state():
    loggers = logging.getLogger(), logging.getLogger("sqlalchemy.engine")
    # Polars sets this one when MLflow imports it.
    variables = {k: v for k, v in os.environ.items() if k != "_RJEM_MALLOC_CONF"}
    return variables, [(x.level, x.handlers[:], x.propagate) for x in loggers]

mine = logging.getLogger("mine")
mine.addHandler(logging.FileHandler("mine.log", "w"))
logging.getLogger("sqlalchemy.engine").setLevel(logging.ERROR)
before = state()
for name in ("one", "two"):
    svdstack.run(**json.loads(sys.argv[1]), name=name)
    assert state() == before, (state()[0].items() ^ before[0].items(), state()[1])
    (database,) = pathlib.Path("mlruns/prefect").glob("*/prefect.db")
    if name == "one":
        database.write_bytes(b"Not a database. " * 1000)
mine.warning("still heard")

import mlflow, prefect.settings
settings = prefect.settings.get_current_settings()
levels = [logging.getLogger(name).level for name in ("prefect", "mlflow")]
print(json.dumps([settings.api.url, str(settings.home), settings.logging.level, levels]))
"""


@pytest.fixture
def proxy():
    """The address of one that refuses every connection."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{deaf.getsockname()[1]}"


@pytest.fixture
def database(tmp_path):
    path = usable_database(tmp_path, pytest.fail)
    path.parent.mkdir()
    create_tables(path)
    return path


def test_runs_behind_a_proxy_leave_their_caller_as_they_found_it(quick, workspace, tmp_path, proxy):
    theirs = f"http://{proxy}/api"
    (tmp_path / ".prefect").mkdir()
    profile = f'active = "work"\n[profiles.work]\nPREFECT_API_URL = "{theirs}"'
    (tmp_path / ".prefect/profiles.toml").write_text(profile)
    ours = ("PREFECT_", "MLFLOW_", "DO_NOT_TRACK", "NO_PROXY")
    environment = {k: v for k, v in os.environ.items() if not k.upper().startswith(ours)}
    environment |= {"HOME": str(tmp_path), "all_proxy": f"socks://{proxy}"}
    environment |= {"http_proxy": f"http://{proxy}", "https_proxy": f"http://{proxy}"}
    settings = json.dumps(quick | {"trials": 0}, default=str)
    done = subprocess.run(
        [sys.executable, "-c", CALLER, settings],
        cwd=workspace,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (line,) = done.stderr.splitlines()
    assert "prefect.db was damaged, and is replaced" in line
    assert json.loads(done.stdout) == [theirs, str(tmp_path / ".prefect"), "INFO", [20, 20]]
    assert (workspace / "mine.log").read_text() == "still heard\n"
    assert [path.name for path in (tmp_path / ".prefect").iterdir()] == ["profiles.toml"]
    (database,) = workspace.glob("mlruns/prefect/*/prefect.db")
    with closing(sqlite3.connect(database)) as connection:
        flows = connection.execute("SELECT name, state_type FROM flow_run").fetchall()
    assert flows == [("two", "COMPLETED")]


@pytest.mark.parametrize("scheme", ["http", "socks5", "socks5h", "socks4"])
def test_a_proxy_is_passed_by_for_our_server_and_kept_for_mlflows(
    prefect_api, proxy, monkeypatch, scheme
):
    monkeypatch.setenv("all_proxy", f"{scheme}://{proxy}")
    monkeypatch.setenv("no_proxy", "inside.example")
    with unproxied(prefect_api.url):
        assert httpx.get(f"{prefect_api.url}/health").json() is True
        assert urllib.request.proxy_bypass("127.0.0.1")
        assert not requests.utils.get_environ_proxies("http://inside.example")
        assert proxy in requests.utils.get_environ_proxies("http://mlflow.example")["all"]
    assert os.environ["no_proxy"] == "inside.example"


@pytest.mark.parametrize("damage", ["empty", "cut short", "overwritten inside"])
def test_a_damaged_database_makes_way_for_a_new_one(database, tmp_path, damage):
    assert usable_database(tmp_path, pytest.fail).exists()
    whole = database.read_bytes()
    half = whole[: len(whole) // 2]
    database.write_bytes(
        {"empty": b"", "cut short": half}.get(damage, half.ljust(len(whole), b"x"))
    )
    said = []
    assert usable_database(tmp_path, said.append) == database
    assert not list(database.parent.iterdir())
    assert "damaged" in said[0]


def test_a_locked_database_is_left_alone(database, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_files, "SECONDS_FOR_A_LOCK", 0.05)
    said = []
    with closing(sqlite3.connect(database)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert usable_database(tmp_path, said.append) is None
    assert "locked" in said[0]
    assert database.exists()


def test_on_a_network_disk_the_database_is_a_temporary_one(tmp_path, monkeypatch):
    (local := tmp_path / "local").mkdir()
    mounts = [
        *psutil.disk_partitions(True),
        SimpleNamespace(mountpoint=tmp_path / "far", fstype="nfs4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr("tempfile.tempdir", str(local))
    home = tmp_path / "far" / "prefect"
    server = LocalServer(home, usable_database(home, pytest.fail))
    try:
        server.wait()
        assert httpx.post(f"{server.url}/flows/count", trust_env=False).json() == 0
        assert [path.parent.parent for path in tmp_path.rglob("prefect.db")] == [local]
    finally:
        server.stop()
    assert not list(local.iterdir())


def test_the_private_server_answers_only_its_own_process(tmp_path, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    before = set(psutil.Process().children())
    with booting(tmp_path, pytest.fail) as server, httpx.Client(trust_env=False) as client:
        server.wait()
        (process,) = set(psutil.Process().children()) - before
        assert len(server.token) >= 32
        assert server.token not in str([process.cmdline(), process.environ(), os.environ])

        def count(token):
            headers = {"Origin": "http://other.example"}
            if token:
                headers["Authorization"] = f"Basic {base64.b64encode(token.encode()).decode()}"
            return client.post(f"{server.url}/flow_runs/count", headers=headers)

        assert [count(token).status_code for token in ("", "x", server.token)] == [401, 401, 200]
        assert "access-control-allow-origin" not in count(server.token).headers
    server.kill()
    with booting(tmp_path, pytest.fail) as second:
        second.kill()
    assert second.token != server.token


LOSES_THE_API = """
import json, signal, sys, psutil, svdstack
from svdstack.jobs.progress import Progress
from svdstack.services import environment

class Saboteur(Progress):
    def stage(self, title, total=None, unit="fit"):
        for child in psutil.Process().children() if title == "Stacking" else ():
            if "svdstack.services.prefect_server" in child.cmdline():
                child.send_signal(how)

environment.SECONDS_FOR_AN_ANSWER = 2
for how in (signal.SIGKILL, signal.SIGSTOP):
    svdstack.run(**json.loads(sys.argv[1]), name=how.name, progress=Saboteur())
"""


def test_runs_whose_api_dies_or_hangs_end_and_are_recorded(finished, quick, used):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_API")}
    words = [sys.executable, "-c", LOSES_THE_API, json.dumps(quick, default=str)]
    subprocess.run(words, cwd=used, env=environment, timeout=200, check=True)
    for name in ("SIGKILL", "SIGSTOP"):
        run = find_run(Workspace.at(used), name)
        assert run.submission.read_bytes() == finished.submission.read_bytes()
        assert "Prefect's API was lost" in run.record.notes[-1]
        assert run.run_id


def test_tasks_that_end_just_before_the_server_does_are_recorded(tmp_path):
    from prefect.events import Event
    from websockets.sync.client import connect

    def completed(task):
        state = {"type": "COMPLETED", "name": "Completed", "state_details": {}}
        about = {"name": "fit", "task_key": "fit", "dynamic_key": task}
        return Event(
            event="prefect.task-run.Completed",
            resource={
                "prefect.resource.id": f"prefect.task-run.{task}",
                "prefect.orchestration": "client",
            },
            payload={"validated_state": state, "task_run": about},
        )

    server = LocalServer(tmp_path, database := tmp_path / "prefect.db")
    try:
        server.wait()
        url = f"{server.url.replace('http', 'ws')}/events/in"
        with connect(url, subprotocols=["prefect"], proxy=None) as events:
            events.send(json.dumps({"type": "auth", "token": None}))
            events.recv()
            for _ in range(400):
                events.send(completed(str(uuid.uuid4())).model_dump_json())
    finally:
        server.stop()
    with closing(sqlite3.connect(database)) as connection:
        assert connection.execute("SELECT count(*) FROM task_run").fetchone() == (400,)
