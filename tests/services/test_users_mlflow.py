"""A run that is mirrored on an MLflow server of the user's, which here is MLflow's own."""

import json
import shutil
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient
from sklearn.dummy import DummyRegressor
from sklearn.pipeline import make_pipeline

import svdstack
from svdstack import InputError, Member
from svdstack.jobs.progress import Progress
from svdstack.services import environment, mlflow_tracking
from svdstack.services.mlflow_store import tracking_uri
from svdstack.storage.workspace import Workspace

# A file in its folder makes it misbehave.
SERVER = """
import pathlib, sys, time, flask, werkzeug.serving
from svdstack.services.mlflow_ui import flask_app

def misbehave():
    while pathlib.Path("silent").exists():
        time.sleep(0.1)
    if (limit := pathlib.Path("limited")).exists() and (left := int(limit.read_text())):
        limit.write_text(str(left - 1))
        flask.abort(429)
    if pathlib.Path("no outputs").exists() and flask.request.path.endswith("/outputs"):
        flask.abort(403)

app = flask_app(*sys.argv[1:])
app.before_request(misbehave)
server = werkzeug.serving.make_server("127.0.0.1", 0, app, threaded=True)
print(server.port, flush=True)
server.serve_forever()
"""


@dataclass
class Server:
    uri: str
    folder: Path
    client: MlflowClient

    def files_of(self, run):
        return {file.path for file in self.client.list_artifacts(run.run_id)} - {"model"}

    def models_of(self, run):
        experiment = self.client.get_run(run.run_id).info.experiment_id
        found = self.client.search_logged_models([experiment])
        return [model for model in found if model.source_run_id == run.run_id]


class AtStacking(Progress):
    def __init__(self, act):
        self._act = act

    def stage(self, title, total=None, unit="fit"):
        if title == "Stacking":
            self._act()


@pytest.fixture(scope="module")
def started(new_workspace):
    folder = new_workspace()
    arguments = tracking_uri(Workspace.at(folder)), (folder / "mlruns/artifacts").as_uri()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [sys.executable, "-c", SERVER, *arguments], cwd=folder, **pipes
    ) as process:
        try:
            uri = f"http://127.0.0.1:{int(process.stdout.readline())}"
            yield Server(uri, folder, MlflowClient(uri))
        finally:
            process.kill()


@pytest.fixture
def server(started, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", started.uri)
    yield started
    for name in ("silent", "limited", "no outputs"):
        (started.folder / name).unlink(missing_ok=True)


@pytest.fixture
def run(quick, workspace):
    one = {"models": ["biased-svd"], "trials": 0, "search": None, "workspace": workspace}
    one["history"] = None
    one["set"] = {"biased-svd": quick["set"]["biased-svd"]}
    return lambda **settings: svdstack.run(**quick | one | settings)


def test_unasked_only_scores_settings_and_the_report_go(server, run):
    done = run()
    assert server.files_of(done) == {"competition.toml", "report.html", "run.json"}
    assert server.models_of(done) == []
    assert server.client.get_run(done.run_id).data.metrics["cv_rmse"] == done.cv_score
    assert "--upload-model" in done.record.notes[-1]
    sent = server.folder / "mlruns/artifacts" / done.run_id / "artifacts"
    assert json.loads((sent / "run.json").read_text())["notes"] == []
    assert "--upload-model" in done.report.read_text()
    assert "--upload-model" not in (sent / "report.html").read_text()


def test_contributions_send_their_report_without_the_data(server, run, quick):
    done = run(models=quick["models"], set=quick["set"])
    done.contributions()
    sent = (server.folder / "mlruns/artifacts" / done.run_id / "artifacts/report.html").read_text()
    assert ("lost without it" in sent, "--upload-model" in sent) == (True, False)


def test_an_upload_is_announced_and_needs_nothing_of_this_machine(server, run, tmp_path):
    done = run(upload_model=True)
    assert done.record.notes[-1].startswith("Uploading the model file and the submission")
    assert done.submission.name in server.files_of(done)
    (model,) = server.models_of(done)
    folder = Path(model.artifact_location.removeprefix("file://"))
    assert (folder / "blend.svdstack").read_bytes() == done.model_file.read_bytes()
    _, ours = (folder / "requirements.txt").read_text().splitlines()
    assert "file:" not in ours
    if ours.endswith(".whl"):  # It is, unless svdstack came from a repository's address.
        install = ["install", "--no-index", "--no-deps", "--no-compile", "--target", tmp_path, ours]
        subprocess.run([sys.executable, "-m", "pip", "-q", *install], cwd=folder, check=True)
        assert (tmp_path / "svdstack/storage/model_file.py").is_file()
        assert "__pycache__" not in "".join(zipfile.ZipFile(folder / ours).namelist())


def test_the_workspaces_own_database_is_no_upload_by_any_name(run, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{workspace}/models/../mlruns/mlflow.db")
    assert (run().mlflow_model / "MLmodel").is_file()


def test_a_failed_upload_is_marked_so(server, run):
    (server.folder / "no outputs").touch()
    (model,) = server.models_of(run(upload_model=True))
    assert model.status == "FAILED"


def test_a_deleted_experiment_is_refused_and_stays_deleted(server, run, monkeypatch, workspace):
    server.client.delete_experiment(number := server.client.create_experiment("dropped"))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "dropped")
    with pytest.raises(InputError, match="dropped is deleted"):
        run()
    assert server.client.get_experiment(number).lifecycle_stage == "deleted"
    assert not Workspace.at(workspace).cached_files()


def test_set_experiment_is_honoured(server, run, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "1")  # so that both are put back afterwards
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    chosen = mlflow.set_experiment("chosen").experiment_id
    assert server.client.get_run(run().run_id).info.experiment_id == chosen


def test_a_rate_limit_is_waited_out(server, run, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    done = run(progress=AtStacking(lambda: (server.folder / "limited").write_text("6")))
    assert (server.folder / "limited").read_text() == "0"
    assert not [note for note in done.record.notes if "will lack" in note]
    assert server.client.get_run(done.run_id).info.status == "FINISHED"


def test_a_silent_server_holds_up_neither_the_record_nor_the_end(
    server, run, monkeypatch, workspace
):
    monkeypatch.setattr(mlflow_tracking, "SECONDS_BETWEEN_PROBES", 0.1)
    recorded, probe = [], mlflow_tracking.mlflow_unreachable

    def watched_probe(uri):
        recorded.append((workspace / "mlruns/runs/cut/run.json").exists())
        monkeypatch.setattr(environment, "SECONDS_FOR_AN_ANSWER", 0.5)
        return probe(uri)

    monkeypatch.setattr(mlflow_tracking, "mlflow_unreachable", watched_probe)
    started = time.monotonic()
    done = run(name="cut", upload_model=True, progress=AtStacking((server.folder / "silent").touch))
    assert time.monotonic() - started < 100  # MLflow would wait 120 s for each try.
    assert recorded == [True]
    assert "no answer" in done.record.notes[-1]
    with pytest.raises(InputError, match="no answer"):
        run()


def test_abandoned_runs_are_ended_beyond_the_first_page(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(mlflow_tracking, "RUNS_PER_PAGE", 2)
    workspace = Workspace.at(shutil.copytree(finished.workspace.root, tmp_path / "copy"))
    client = MlflowClient(tracking_uri(workspace))
    left = [client.create_run("1", tags={"svdstack.origin": "before"}) for _ in range(5)]
    svdstack.blend("first", workspace=workspace.root)
    assert {client.get_run(run.info.run_id).info.status for run in left} == {"KILLED"}


class Remote(DummyRegressor):
    def __init__(self, api_key="", url="", headers=None, depth=3, loss="huber"):
        super().__init__()
        self.api_key, self.url, self.headers = api_key, url, headers
        self.depth, self.loss = depth, loss


def test_a_regressors_secrets_are_recorded_nowhere(run, workspace):
    remote = Remote("swordfish", "https://me:swordfish@models.example", {"X-Key": "swordfish"})
    done = run(models=[Member("one", remote), Member("piped", make_pipeline(remote))], set=None)
    assert {"depth": 3, "loss": "huber"}.items() <= done.models[0].params.items()
    stored = (path for path in workspace.rglob("*") if path.is_file())
    assert [path.name for path in stored if b"swordfish" in path.read_bytes()] == []
