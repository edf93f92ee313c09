"""What was written against a release, or stored by it, still works. Its source comes from git."""

import itertools
import json
import os
import pickle
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import svdstack
from examples import pages_of
from releases import RELEASES, source_of
from svdstack.data.synthetic import make_shop
from svdstack.results.runs import FinishedRun
from svdstack.storage.records import find_run
from svdstack.storage.workspace import Workspace

WITH_TASKS = RELEASES[1:]
HERE = Path(__file__).parent
USAGE = runpy.run_path(str(HERE / "use_release.py"))
COLUMNS = ["user", "item", "timestamp"]


@dataclass
class Release:
    source: Path
    stored: Path
    """A workspace with one tuned run and some pickled models, and in it one for each task."""
    offered: Path


def write_tasks(folder, reviews):
    bought, later = make_shop(300, 200)
    true = later[["user", "item"]]
    false = true.assign(item=np.random.default_rng(0).permutation(true["item"]))
    pairs = pd.concat([true, false]).drop_duplicates().sort_values(["user", "item"])
    tasks = {
        "reviews": reviews,
        "lists": (bought, later),
        "pairs": (bought[["user", "item"]], pairs),
    }
    for name, tables in tasks.items():
        (folder / name).mkdir()
        for role, table in zip(("train", "test"), tables, strict=True):
            table.to_csv(folder / name / f"{role}.csv", index=False)


@pytest.fixture(scope="module")
def use(request, files, reviews, new_workspace, tmp_path_factory):
    @cache
    def use(release):
        source, folder = source_of(release, request.config), tmp_path_factory.mktemp("release")
        used = Path(shutil.move(new_workspace(), folder / "used"))
        shutil.copytree(used, folder / "empty")
        shutil.copy(files.train, used)
        answers = pd.read_csv(files.solution)["rating"]
        pd.read_csv(files.test).assign(rating=answers).to_csv(used / "test.csv", index=False)
        if release in WITH_TASKS:
            write_tasks(used, reviews)
        # The latest release offers all that those before it did.
        asked = ["--offered"] if release == RELEASES[-1] else []
        done = subprocess.run(
            [sys.executable, HERE / "use_release.py", *asked],
            cwd=used,
            env=os.environ | {"PYTHONPATH": str(source / "src")},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert Path(done.stdout.strip()).is_relative_to(source)
        return Release(source, folder / "stored", folder / "offered.json")

    return use


@pytest.fixture
def enter(use, tmp_path, monkeypatch):
    """Changes to a copy of what a release stored."""

    def enter(release):
        monkeypatch.chdir(shutil.copytree(use(release).stored, tmp_path / "stored"))
        return Path.cwd()

    return enter


@pytest.fixture(params=RELEASES)
def stored(request, enter):
    return enter(request.param)


@pytest.fixture(params=list(itertools.product(WITH_TASKS, USAGE["TASKS"])), ids="-".join)
def task(request, enter):
    release, name = request.param
    enter(release)
    return name


def ratings_in(path):
    return pd.read_csv(path)["rating"].to_numpy()


def test_every_documented_flag_and_key_of_json_is_still_offered(use, enter, pytestconfig):
    enter(RELEASES[-1])
    pages = [page for release in RELEASES for page in pages_of(source_of(release, pytestconfig))]
    manuals = "\n\n".join(page.read_text("utf-8") for page in pages)
    before = USAGE["documented"](json.loads(use(RELEASES[-1]).offered.read_text()), manuals)
    offered = USAGE["offered"]()
    assert {"run --fold-file", "demo --json"} < set(before["flags"])
    assert ".compare7.cv.significant" in before["json"]
    lost = {kind: sorted(set(names) - offered[kind]) for kind, names in before.items()}
    assert lost == {"flags": [], "json": []}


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


def test_its_settings_run_again_and_its_studies_are_kept(stored):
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
    assert studies().items() > before.items()
    assert len(studies()) == 2 * len(before)  # The second repeat took up the first one's.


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


def test_a_tasks_models_give_what_they_gave(task):
    import mlflow.pyfunc

    expected = json.loads(Path(task, "expected.json").read_text())
    models = pickle.loads(Path(task, "fitted.pickle").read_bytes())
    for name, model in [*models.items(), ("blend", svdstack.load(f"{task}/models/old.svdstack"))]:
        np.testing.assert_allclose(USAGE["served"](model, task), expected[name], atol=1e-5)
        model.save("again.svdstack")
        again = USAGE["served"](svdstack.load("again.svdstack"), task)
        np.testing.assert_allclose(again, expected[name], atol=1e-5)

    logged = mlflow.pyfunc.load_model(str(find_run(Workspace.at(task), "old").mlflow_model))
    asked = pd.read_csv(f"{task}/test.csv", dtype={"user": str, "item": str})
    if task == "lists":
        given = logged.predict(asked[["user"]].drop_duplicates(), {"n": 5})["item"].astype(int)
    else:
        given = logged.predict(asked.drop(columns="rating", errors="ignore"))
    np.testing.assert_allclose(given, expected["blend"], atol=1e-5)


def test_a_tasks_run_is_read_blended_and_repeated(task):
    old = FinishedRun.of(find_run(Workspace.at(task), "old"))
    assert len(old.out_of_fold()) > 0
    assert len(old.test_predictions()) > 0
    assert all(len(study.trials) == 1 for study in old.studies().values())
    assert bool(old.studies()) == (task == "lists")

    blended = svdstack.blend(old)
    assert blended.record.timings.fits == 0
    assert blended.cv_score == pytest.approx(old.cv_score, abs=0.01)
    assert svdstack.compare(old, blended).cv.gap == pytest.approx(0, abs=0.01)

    assert "allow_seen = false" in (old.folder / "competition.toml").read_text()
    again = svdstack.run(old.folder / "competition.toml", workspace=task, threads=1)
    assert [member.name for member in again.models] == [member.name for member in old.models]
    assert again.record.settings["allow_seen"] is False
    assert len(pd.read_csv(again.submission)) == len(pd.read_csv(old.submission))


@pytest.mark.parametrize("release", WITH_TASKS)
@pytest.mark.parametrize("edited", [None, "mine.csv", "mine.svdstack"])
def test_the_files_that_it_was_told_to_write_are_replaced_unless_edited(
    release, edited, enter, command
):
    enter(release)
    if edited:
        with Path("reviews", edited).open("ab") as file:
            file.write(b"\n")
    done = command(*USAGE["NAMED"].split())
    assert (done.status, "--force" in done.stderr) == ((2, True) if edited else (0, False))


@pytest.mark.parametrize(
    ("release", "script"),  # each script in the releases that added or changed it
    [
        ("dee946d", "competition.py"),
        ("dee946d", "tuning_campaign.py"),
        ("dee946d", "blend_seeds.py"),
        ("09c3819", "own_metric.py"),
    ],
)
def test_its_scripts_end_with_a_submission(release, script, run_script, pytestconfig):
    path = source_of(release, pytestconfig) / "flows" / script
    assert run_script(path).startswith("user,item,rating")


def test_the_first_deployment_runs_a_config(run_deployment, pytestconfig):
    assert run_deployment(source_of("dee946d", pytestconfig) / "flows/deployment.py").is_file()
