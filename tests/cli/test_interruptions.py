"""Commands that are cut short: by signals, in processes of their own, and at chosen moments."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import svdstack
from svdstack.flows import preparing
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import to_toml
from svdstack.storage.workspace import Workspace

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
# This one presses Ctrl-C when a module is first asked for, as an impatient user might.
INTERRUPT_IMPORT = """
import os, signal, sys

class Finder:
    def find_spec(name, *_):
        if name == os.environ["MODULE"]:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("as compiled extensions do") from None

sys.meta_path.insert(0, Finder)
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
    assert not list(here.submissions.glob("*.csv"))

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


@pytest.mark.parametrize("module", ["typer", "svdstack.cli.runs", "numpy"])
def test_ctrl_c_during_the_imports_is_silent(files, tmp_path, module):
    (tmp_path / "sitecustomize.py").write_text(INTERRUPT_IMPORT)
    variables = {"MODULE": module, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    words = [sys.executable, "-m", "svdstack", "inspect", files.train]
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


@pytest.fixture
def cut_short(quick, used, monkeypatch):
    """Ends the workspace's second run the moment that one of its files has appeared."""
    replace = Path.replace

    def run(file):
        def and_stop(partial, path):
            replace(partial, path)
            if path == used / file:
                raise SystemExit(137)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", and_stop)
            with pytest.raises(SystemExit):
                svdstack.run(**quick, workspace=used)
        return used / file

    return run


@pytest.mark.parametrize(
    "file", ["models/default-2.svdstack", "submissions/default-2.csv", "models/default-2.toml"]
)
def test_a_run_that_had_begun_to_deliver_keeps_its_name(cut_short, finished, quick, used, file):
    cut_short(file)
    resumed = svdstack.run(**quick | {"threads": 2}, workspace=used)
    assert resumed.name == "default-2"
    assert resumed.submission.read_bytes() == finished.submission.read_bytes()

    (resumed.folder / "run.json").unlink()  # A run that is forgotten was finished all the same.
    assert svdstack.run(**quick, workspace=used).name == "default-3"


@pytest.mark.parametrize("change", ["the file", "the command", "a file beside it"])
def test_only_the_same_command_replaces_only_its_own_files(cut_short, quick, used, change):
    left = cut_short("submissions/default-2.csv")
    if change != "the command":
        left = left if change == "the file" else left.with_suffix(".txt")
        left.write_text("mine")
    before = left.read_bytes()
    settings = quick | ({"trials": 1} if change == "the command" else {})
    assert svdstack.run(**settings, workspace=used).name == "default-3"
    assert left.read_bytes() == before


def test_stored_files_that_were_damaged_are_written_again(finished, quick, used):
    names = finished.workspace.relative(finished.folds_file), "mlruns/svdstack.json"
    whole = {used / name: (used / name).read_bytes() for name in names}
    for path, content in whole.items():
        path.write_bytes(content[: content.rfind(b"\n", 0, len(content) // 2) + 1])
    with (used / finished.record.competition).open("r+b") as data:
        data.seek(500)
        data.write(b"still a zip, by its last bytes")

    again = svdstack.run(**quick, workspace=used)
    assert {path: path.read_bytes() for path in whole} == whole
    assert again.competition().ratings_digest == finished.record.digests["ratings"]
    written = again.folds_file.stat().st_mtime_ns
    assert svdstack.run(**quick, workspace=used).folds_file.stat().st_mtime_ns == written


def test_running_out_of_memory_while_reading_promises_no_resuming(
    command, files, used, monkeypatch
):
    monkeypatch.setattr(preparing, "load_competition", lambda *_, **__: bytearray(2**62))
    done = command("run", "--train", files.train, "--workspace", used)
    assert (done.status, done.stderr) == (1, "Error: Out of memory.\n")
