"""The real command in processes of its own, each with its private Prefect server."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil

import svdstack
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import to_toml
from svdstack.workspace.folders import Workspace

# Python imports this at start-up, in the command and in its server.
WATCH_SOCKETS = """
import os, sys

def watch(event, args):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    with open(os.environ["HOSTS_FILE"], "a") as file:
        print(host.decode() if isinstance(host, bytes) else host, file=file)

sys.addaudithook(watch)
"""


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def interrupt(process, how):
    """Send the signal as a terminal would, and see that nothing is left behind."""
    children = psutil.Process(process.pid).children(recursive=True)
    assert children
    os.killpg(process.pid, how)
    _, errors = process.communicate(timeout=120)
    for _ in range(600):
        if not any(map(is_alive, children)):
            return errors
        time.sleep(0.1)
    raise AssertionError(f"{children} outlived the command")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def query(database, sql):
    with closing(sqlite3.connect(database)) as connection:
        return [value for (value,) in connection.execute(sql)]


def test_two_kills_and_a_ctrl_c_lose_nothing(quick, workspace, tmp_path):
    settings = quick | {"trials": 6}
    expected = svdstack.run(**settings, workspace=workspace)
    (tmp_path / "competition.toml").write_text(to_toml(Settings.of(settings)))
    (tmp_path / "sitecustomize.py").write_text(WATCH_SOCKETS)
    (home := tmp_path / "home").mkdir()
    ours = ("PREFECT_", "MLFLOW_", "DO_NOT_TRACK", "PYTEST_", "CI")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environment |= {"HOME": str(home), "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    environment |= {"HOSTS_FILE": str(tmp_path / "hosts")}
    here = Workspace.at(tmp_path)

    def start():
        words = ["run", "competition.toml", "--name", "resumed", "--threads", "1", "--json"]
        return subprocess.Popen(
            [sys.executable, "-m", "svdstack", *words],
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    process = start()
    wait_until((here.mlruns / "prefect").exists, process)
    wait_until(lambda: list(here.mlruns.glob(".*partial")), process)  # MLflow's database, half made
    interrupt(process, signal.SIGKILL)

    process = start()
    wait_until(lambda: len(here.cached_files()) > 26, process)  # in the second batch of trials
    interrupt(process, signal.SIGKILL)

    process, kept = start(), len(here.cached_files())
    wait_until(lambda: len(here.cached_files()) > kept, process)
    assert "Traceback" not in interrupt(process, signal.SIGINT)
    assert process.returncode == 130
    assert not list(here.submissions.iterdir())

    with here.locked(print):
        process = start()
        assert "Waiting for another svdstack command" in process.stderr.readline()
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    result = json.loads(output)
    assert (here.submissions / "resumed.csv").read_bytes() == expected.submission.read_bytes()
    timings = json.loads((here.runs / "resumed/run.json").read_text())["timings"]
    assert timings["fits"] < expected.record.timings.fits - kept
    assert not list(tmp_path.rglob("*partial*"))

    parents = "SELECT status FROM runs WHERE name = 'resumed' ORDER BY start_time"
    assert query(here.mlruns / "mlflow.db", parents)[-2:] == ["KILLED", "FINISHED"]
    assert "RUNNING" not in query(here.mlruns / "mlflow.db", "SELECT status FROM runs")
    (prefect,) = here.mlruns.glob("prefect/*/prefect.db")
    assert "COMPLETED" in query(prefect, "SELECT state_type FROM flow_run")
    assert "svdpp, all ratings" in query(prefect, "SELECT name FROM task_run")
    assert result["name"] == "resumed"
    assert set((tmp_path / "hosts").read_text().split()) <= {"127.0.0.1", "::1"}
    assert not list(home.iterdir())
