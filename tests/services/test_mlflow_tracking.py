"""Whatever goes wrong with MLflow, a run is recorded and submitted, with a warning."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
from alembic.command import downgrade
from alembic.config import Config
from mlflow import MlflowClient
from mlflow.store import db_migrations

import svdstack
from svdstack.jobs.progress import Progress
from svdstack.services import mlflow_tracking, mlflow_ui, sqlite_files
from svdstack.services.mlflow_store import tracking_uri
from svdstack.services.mlflow_tracking import Mirror, MirrorProcess
from svdstack.services.sqlite_files import sqlite_uri
from svdstack.storage.records import find_run
from svdstack.storage.workspace import Workspace

# MLflow's own server, less what versions before 3 did not have.
OLDER_SERVER = """
import sys, flask, werkzeug.serving
from svdstack.services.mlflow_ui import flask_app

app = flask_app(*sys.argv[1:])
app.before_request(lambda: flask.abort(404) if "logged-models" in flask.request.path else None)
server = werkzeug.serving.make_server("127.0.0.1", 0, app)
print(server.port, flush=True)
server.serve_forever()
"""


class Listener(Progress):
    def __init__(self, on_stacking):
        self.warnings, self._on_stacking = [], on_stacking

    def warn(self, text):
        self.warnings.append(text)

    def stage(self, title, total=None, unit="fit"):
        if title == "Stacking":
            self._on_stacking()


@pytest.fixture
def database(used):
    return Workspace.at(used).mlflow_database


@pytest.fixture
def mirror(used):
    with closing(Mirror(Workspace.at(used), pytest.fail)) as here:
        yield here


@pytest.fixture
def survives(finished, quick, used):
    """Repeats the finished run, sees that it is whole, and gives it with its one warning."""

    def run(on_stacking=lambda: None, **settings):
        listener = Listener(on_stacking)
        svdstack.run(**quick, workspace=used, name="again", progress=listener, **settings)
        stored = find_run(Workspace.at(used), "again")
        assert stored.submission.read_bytes() == finished.submission.read_bytes()
        assert stored.report.exists()
        (warning,) = listener.warnings
        assert warning in stored.record.notes
        return stored, warning

    return run


def change(database, sql):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(sql)


def status(database, run):
    return MlflowClient(sqlite_uri(database)).get_run(run.run_id).info.status


def test_a_run_that_is_deleted_meanwhile(survives, database):
    def delete():
        client = MlflowClient(sqlite_uri(database))
        while not (found := client.search_runs(["1"], "attributes.run_name = 'again'")):
            time.sleep(0.01)
        client.delete_run(found[0].info.run_id)

    assert "deleted" in survives(delete)[1]


def test_a_server_that_has_no_logged_models(survives, database, used, monkeypatch):
    arguments = tracking_uri(Workspace.at(used)), (used / "mlruns/artifacts").as_uri()
    command = [sys.executable, "-c", OLDER_SERVER, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            uri = f"http://127.0.0.1:{int(server.stdout.readline())}"
            monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
            run, warning = survives(upload_model=True)
            logged = MlflowClient(uri).get_run(run.run_id)
        finally:
            server.kill()
    assert "404" in warning
    assert run.mlflow_model is None
    assert (logged.info.status, logged.data.params["folds"]) == ("FINISHED", "2")


def test_a_locked_database(survives, database, monkeypatch):
    monkeypatch.setattr(sqlite_files, "SECONDS_FOR_A_LOCK", 0.05)
    with closing(sqlite3.connect(database)) as other:
        other.execute("BEGIN EXCLUSIVE")
        run, warning = survives()
    assert "locked" in warning
    assert run.run_id == ""
    assert svdstack.blend(run).cv_score == pytest.approx(run.cv_score)


def test_a_read_only_database(survives, database):
    with database.open("r+b") as file:
        file.seek(18)
        file.write(b"\x03")  # SQLite's own mark for it, which binds root too.
    before = database.read_bytes()
    assert "readonly" in survives()[1]
    assert database.read_bytes() == before


def test_after_a_slow_failure_the_queued_writes_do_not_each_wait(
    finished, used, mirror, monkeypatch
):
    monkeypatch.setattr(mlflow_tracking, "SLOW_SECONDS", 0.1)
    warnings, tries = [], []

    def slow(mirror):
        tries.append(time.sleep(0.3))
        mirror.log_file(used / "missing")

    with mlflow_tracking.Tracker(mirror, finished.record, warnings.append) as tracker:
        assert [tracker.submit(slow).result() for _ in range(20)] == [None] * 20
    assert len(tries) == len(warnings) == 1


def test_a_finished_run_that_mlflow_was_not_told_of_is_not_marked_killed(
    finished, mirror, database
):
    change(database, "UPDATE runs SET status = 'RUNNING' WHERE name = 'first'")
    with mlflow_tracking.Tracker(mirror, finished.record, pytest.fail):
        pass
    assert status(database, finished) == "FINISHED"


@pytest.mark.parametrize("length", [0, 200_000])
def test_an_empty_or_damaged_database_is_kept_aside(survives, database, length):
    os.truncate(database, length)
    before = database.read_bytes()
    run, warning = survives()
    assert "mlflow-damaged-1.db" in warning
    assert database.with_name("mlflow-damaged-1.db").read_bytes() == before
    assert status(database, run) == "FINISHED"


def test_an_older_schema_is_migrated_with_a_backup(survives, finished, database):
    config = Config()
    config.set_main_option("script_location", db_migrations.__path__[0])
    config.set_main_option("sqlalchemy.url", sqlite_uri(database))
    downgrade(config, "-1")
    before = database.read_bytes()
    run, warning = survives()
    assert "mlflow-backup-1.db" in warning
    assert database.with_name("mlflow-backup-1.db").read_bytes() == before
    assert status(database, finished) == status(database, run) == "FINISHED"


@pytest.mark.parametrize(
    ("schema", "reason"), [("of-the-future", "A newer MLflow"), ("451aebb31d03", "will lack")]
)
def test_a_schema_that_cannot_be_migrated_is_left_alone(
    survives, database, used, command, schema, reason
):
    change(database, f"UPDATE alembic_version SET version_num = '{schema}'")
    before = database.read_bytes()
    assert reason in survives()[1]
    scored = command("leaderboard", "first", "--public-score", 0.9, "--workspace", used)
    assert scored.status == 0
    assert "not in MLflow" in scored.stderr
    assert database.read_bytes() == before


def test_the_experiments_name_is_the_users(quick, used, command, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/me/cup")
    assert "no experiment /Users/me/cup" in command("ui", "--workspace", used).stderr
    run = svdstack.run(**quick, workspace=used)
    scored = command("leaderboard", run.name, "--public-score", 0.9, "--workspace", used)
    assert (scored.status, scored.stderr) == (0, "")

    moved = Workspace.at(used.rename(used.with_name("moved")))
    uri, experiment = mlflow_ui._share_view(moved)
    client = MlflowClient(uri)
    logged = client.get_run(run.run_id)
    assert client.get_experiment(logged.info.experiment_id).name == "/Users/me/cup"
    assert experiment == logged.info.experiment_id
    assert logged.data.metrics["public_score"] == 0.9
    assert logged.info.artifact_uri.startswith(moved.root.as_uri())


def test_a_process_of_its_own_passes_on_warnings_errors_and_its_end(finished, used, database):
    os.truncate(database, 0)
    said, before = [], set(psutil.Process().children())
    with closing(MirrorProcess(Workspace.at(used), said.append)) as mirror:
        (process,) = set(psutil.Process().children()) - before
        with mlflow_tracking.Tracker(mirror, finished.record, said.append) as tracker:
            tracker.wait()
            assert status(database, tracker) == "RUNNING"
            with pytest.raises(RuntimeError, match="No such file"):
                mirror.call(Mirror.log_file, used / "missing")
            process.kill()
            assert tracker.submit(Mirror.log_scores, {"cv": 1.0}).result() is None
    damaged, ended = said
    assert "mlflow-damaged-1.db" in damaged
    assert "has ended" in ended
