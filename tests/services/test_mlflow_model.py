import os
import shutil
import socket
import subprocess
import sys
import time
from importlib.metadata import PathDistribution
from pathlib import Path

import mlflow
import pandas as pd
import psutil
import pytest
import requests

import svdstack
from svdstack.flows import api
from svdstack.services import mlflow_model
from svdstack.services.mlflow_store import tracking_uri
from svdstack.services.sqlite_files import sqlite_uri
from svdstack.storage.records import find_run
from svdstack.storage.workspace import Workspace

PAIRS = pd.DataFrame({"user": ["007", "7", "new", "7"], "item": ["01", "01", "1", "new"]})


def train(workspace, **settings):
    """User 007 rates everything low, and user 7 high."""
    levels = {"007": 1, "7": 4, "8": 3}
    rows = [(u, i, levels[u] + len(i) - 1) for u in levels for i in ("01", "1", "2", "03", "4")]
    ratings = pd.DataFrame(rows, columns=["user", "item", "rating"])
    params = {"n_factors": 4, "n_epochs": 20}
    return api.train("biased-svd", params, train=ratings, workspace=workspace, **settings)


@pytest.fixture(scope="module")
def run(new_workspace):
    folder = new_workspace()
    return train(folder, save=folder / "models" / "tiny.svdstack")


@pytest.fixture(scope="module")
def expected(run):
    predictions = svdstack.load(run.model_file).predict(PAIRS).tolist()
    assert predictions[0] < predictions[1]
    return predictions


@pytest.fixture
def load_logged():
    def load(uri, run):
        mlflow.set_tracking_uri(uri)
        return mlflow.pyfunc.load_model(f"runs:/{run.run_id}/model")

    yield load
    mlflow.set_tracking_uri(None)


@pytest.mark.filterwarnings("error:.*predict:UserWarning")
def test_a_blend_is_logged_with_a_signature_and_no_pickle_or_copy(finished, files, load_logged):
    model = load_logged(tracking_uri(finished.workspace), finished)
    pairs = pd.read_csv(files.test, dtype=str)[["user", "item"]].assign(timestamp=1_600_000_000)
    assert (model.predict(pairs) == svdstack.load(finished.model_file).predict(pairs)).all()
    assert model.metadata.signature.inputs.required_input_names() == ["user", "item"]
    assert not list(finished.workspace.mlruns.rglob("*.pkl"))
    assert (finished.mlflow_model / "blend.svdstack").samefile(finished.model_file)
    assert "sentence" not in (finished.mlflow_model / "requirements.txt").read_text()


@pytest.mark.parametrize("times", ["seconds", "milliseconds", "dates"])
def test_it_takes_the_training_files_columns_and_needs_its_times(files, workspace, times):
    names = {"user": "reviewer", "item": "film", "timestamp": "when"}
    rated = pd.read_csv(files.train).rename(columns=names)
    if times != "seconds":
        dates = pd.to_datetime(rated["when"], unit="s").astype(str)
        rated["when"] = dates if times == "dates" else rated["when"].astype("int64") * 1000
    columns = "user=reviewer,item=film,time=when"
    settings = {"train": rated, "columns": columns, "save": workspace / "m", "workspace": workspace}
    run = api.train("time-svdpp", {"n_factors": 4, "n_epochs": 8}, **settings)
    model = mlflow.pyfunc.load_model(str(run.mlflow_model))
    asked = rated.drop(columns="rating")[:50]
    assert model.metadata.signature.inputs.required_input_names() == list(names.values())
    assert (model.predict(asked) == svdstack.load(run.model_file).predict(asked)).all()
    with pytest.raises(mlflow.MlflowException, match=r"missing inputs.*when"):
        model.predict(asked.drop(columns="when"))


def test_it_survives_a_move(workspace, tmp_path, expected, load_logged):
    run = train(workspace, save=workspace / "mine.svdstack")
    run.model_file.write_bytes(b"The user's own file may be rewritten in place.")
    moved = Workspace.at(shutil.move(workspace, tmp_path / "moved here"))
    by_folder = mlflow.pyfunc.load_model(str(find_run(moved, run.name).mlflow_model))
    assert by_folder.predict(PAIRS).tolist() == expected
    assert load_logged(tracking_uri(moved), run).predict(PAIRS).tolist() == expected


def test_it_goes_to_the_users_own_mlflow(workspace, tmp_path, monkeypatch, expected, load_logged):
    uri = sqlite_uri(Path(shutil.copy(workspace / "mlruns" / "mlflow.db", tmp_path)))
    client = mlflow.MlflowClient(uri)
    client.rename_experiment("1", "unused")
    client.create_experiment("svdstack", (tmp_path / "theirs").as_uri())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    run = train(workspace, save=workspace / "models" / "tiny.svdstack", upload_model=True)
    shutil.rmtree(workspace / "models")
    assert load_logged(uri, run).predict(PAIRS).tolist() == expected
    assert not list(workspace.rglob("MLmodel"))


def test_none_is_logged_without_a_model_file(quick, workspace):
    run = svdstack.run(**quick | {"trials": 0}, workspace=workspace, save_model=False)
    assert not mlflow.MlflowClient(tracking_uri(run.workspace)).search_logged_models(["1"])
    assert not list(workspace.rglob("*.svdstack"))


def test_mlflow_serves_the_same_predictions(run, expected, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    server = psutil.Popen(
        [sys.executable, "-m", "mlflow", "models", "serve", "-m", run.mlflow_model, *options],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
    )
    session, url = requests.Session(), f"http://127.0.0.1:{port}/invocations"
    session.trust_env = False
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if server.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        as_json = session.post(url, json={"dataframe_records": PAIRS.to_dict("records")})
        as_csv = session.post(url, PAIRS.to_csv(index=False), headers={"Content-Type": "text/csv"})
        assert as_json.json() == as_csv.json() == {"predictions": expected}
    finally:
        if server.poll() is None:
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()


def test_a_copy_of_unknown_origin_is_required_as_a_wheel_and_not_by_name(tmp_path, monkeypatch):
    (tmp_path / "METADATA").write_text("Name: svdstack\nVersion: 1.2\n")
    monkeypatch.setattr(mlflow_model, "distribution", lambda _: PathDistribution(tmp_path))
    required = mlflow_model.own_requirement(tmp_path, portable=False)
    assert required == "wheels/svdstack-1.2-py3-none-any.whl"
    assert (tmp_path / required).is_file()
