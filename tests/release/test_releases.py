"""What was written against a release, or stored by it, still works. Its source comes from git."""

import io
import json
import os
import pickle
import runpy
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import svdstack

RELEASES = ["dee946d"]
HERE = Path(__file__).parent
COLUMNS = ["user", "item", "timestamp"]


@dataclass
class Release:
    source: Path
    stored: Path
    """A workspace with one tuned run, and some pickled models."""
    offered: dict


@pytest.fixture(scope="module", params=RELEASES)
def release(request, files, new_workspace, tmp_path_factory):
    git = ["git", "-C", HERE.parents[1], "archive", request.param, "src", "flows"]
    packed = shutil.which("git") and subprocess.run(git, capture_output=True)
    if not packed or packed.returncode:
        pytest.skip(f"This copy lacks the history back to the release {request.param}.")
    source = request.config.cache.mkdir(request.param)  # It keeps its compiled kernels there.
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as tar:
        tar.extractall(source, filter="data")

    folder = tmp_path_factory.mktemp("release")
    used = Path(shutil.move(new_workspace(), folder / "used"))
    shutil.copy(files.train, used)
    answers = pd.read_csv(files.solution)["rating"]
    pd.read_csv(files.test).assign(rating=answers).to_csv(used / "test.csv", index=False)
    done = subprocess.run(
        [sys.executable, HERE / "use_release.py"],
        cwd=used,
        env=os.environ | {"PYTHONPATH": str(source / "src")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert Path(done.stdout.strip()).is_relative_to(source)
    return Release(source, folder / "stored", json.loads((folder / "offered.json").read_text()))


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release.stored, tmp_path / "stored"))
    return Path.cwd()


def ratings_in(path):
    return pd.read_csv(path)["rating"].to_numpy()


def test_every_command_flag_key_and_name_is_still_offered(release, stored):
    offered = runpy.run_path(str(HERE / "use_release.py"))["offered"]()
    assert {"run --fold-file", "demo --json"} < set(release.offered["flags"])
    assert ".compare7.cv.significant" in release.offered["json"]
    assert {"SVDPlusPlus(reg)", "2.fold_in(0: X)", "0.cv_rmse"} < set(release.offered["python"])
    lost = {kind: sorted(set(names) - offered[kind]) for kind, names in release.offered.items()}
    assert lost == {"flags": [], "json": [], "python": []}


def test_its_run_is_listed_blended_and_compared(command, stored):
    written = json.loads((stored / "mlruns/runs/tuned/run.json").read_text())
    (listed,) = json.loads(command("leaderboard", "--json").stdout)["runs"]
    assert (listed["cv_rmse"], listed["test_rmse"]) == (written["cv_rmse"], written["test_rmse"])
    assert f"{written['cv_rmse']:.4f}" in command("leaderboard", "tuned").stdout

    blended = svdstack.blend("tuned")
    assert blended.record.timings.fits == 0
    assert [m.cv_rmse for m in blended.models] == [m["cv_rmse"] for m in written["members"]]
    predictions = svdstack.load(blended.model_file).predict(pd.read_csv("test.csv"))
    np.testing.assert_allclose(predictions, ratings_in(blended.submission), atol=1e-5)
    compared = json.loads(command("compare", "tuned", blended.name, "--json").stdout)
    assert compared["cv"]["gap"] == pytest.approx(blended.cv_rmse - written["cv_rmse"], abs=1e-6)
    assert compared["test"]["rows"] == len(predictions)


def test_its_settings_run_again_on_its_studies(stored):
    import optuna

    def studies():
        found = optuna.get_all_study_summaries(f"sqlite:///{stored}/mlruns/optuna.db")
        return {study.study_name: study.n_trials for study in found}

    written, before = json.loads(Path("mlruns/runs/tuned/run.json").read_text()), studies()
    assert list(before.values()) == [2, 2]
    for config in ("mlruns/runs/tuned/competition.toml", "models/tuned.toml"):
        again = svdstack.run(config)
        assert [m.params for m in again.models] == [m["params"] for m in written["members"]]
        assert again.cv_rmse == pytest.approx(written["cv_rmse"], abs=0.01)
    assert studies() == before


def test_its_model_file_and_mlflow_model_predict_its_submission(command, stored):
    import mlflow.pyfunc

    submitted = ratings_in("submissions/tuned.csv")
    assert command("predict", "models/tuned.svdstack", "test.csv", "--out", "out.csv").status == 0
    np.testing.assert_allclose(ratings_in("out.csv"), submitted, atol=1e-5)

    folder = json.loads(command("leaderboard", "tuned", "--json").stdout)["mlflow_model"]
    pairs = pd.read_csv("test.csv", dtype={"user": str, "item": str, "timestamp": float})
    pairs = pairs[COLUMNS].rename(columns={"timestamp": "time"})
    served = mlflow.pyfunc.load_model(folder).predict(pairs)
    np.testing.assert_allclose(served, submitted, atol=1e-5)


def test_its_pickled_models_predict_recommend_fold_in_and_save(stored):
    pairs, expected = pd.read_csv("test.csv")[COLUMNS], pd.read_csv("expected.csv")
    models = pickle.loads(Path("fitted.pickle").read_bytes())
    assert list(models) == list(expected)
    for name, model in models.items():
        np.testing.assert_allclose(model.predict(pairs), expected[name], atol=1e-5)
        folded = model.fold_in(pairs[:3].assign(user="somebody"), [5, 4, 1])
        assert len(folded.recommend("somebody", 3)) == 3
        model.save("again.svdstack")
        assert np.array_equal(svdstack.load("again.svdstack").predict(pairs), model.predict(pairs))


@pytest.mark.parametrize("script", ["competition.py", "tuning_campaign.py", "blend_seeds.py"])
def test_its_scripts_end_with_a_submission(release, script, run_script):
    assert run_script(release.source / "flows" / script).startswith("user,item,rating")


def test_its_deployment_runs_a_config(release, run_deployment):
    assert run_deployment(release.source / "flows" / "deployment.py").is_file()
