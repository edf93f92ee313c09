"""Whole runs under other metrics. One run's members are restacked for most of them."""

import json

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import svdstack
from svdstack import InputError, Metric
from svdstack.flows.api import train
from svdstack.metrics.registry import METRICS
from svdstack.services.mlflow_store import tracking_uri

TWO_LEVELS = [name for name, metric in METRICS.items() if metric.is_binary]
SMALL = {"n_factors": 4, "n_epochs": 8}


@pytest.fixture(scope="module")
def run_on(files, new_workspace, tmp_path_factory):
    """Runs two members on the small competition, with its ratings written by this function."""
    workspace, folder = new_workspace(), tmp_path_factory.mktemp("levels")
    frames = pd.read_csv(files.train), pd.read_csv(files.test)
    frames[1]["rating"] = pd.read_csv(files.solution)["rating"]

    def run(name, spell, **settings):
        paths = {role: folder / f"{name}-{role}.csv" for role in ("train", "test")}
        for frame, path in zip(frames, paths.values(), strict=True):
            frame.assign(rating=frame["rating"].map(spell)).to_csv(path, index=False)
        models = ["biased-svd", "svdpp"]
        quick = {"models": models, "set": dict.fromkeys(models, SMALL), "trials": 0, "folds": 3}
        return svdstack.run(**paths | quick | settings, name=name, workspace=workspace, threads=1)

    return run


@pytest.fixture(scope="module")
def stars(run_on):
    return run_on("stars", lambda rating: f"{np.ceil(rating / 1.25):.1f}")


@pytest.fixture(scope="module")
def likes(run_on):
    return run_on("likes", lambda rating: int(rating > 3.5))


@pytest.mark.parametrize("name", [name for name in METRICS if METRICS[name].submits != "list"])
def test_a_metric_is_submitted_scored_and_reproduced(name, stars, likes, command, tmp_path):
    stored, metric = likes if name in TWO_LEVELS else stars, METRICS[name]
    run, solution = svdstack.blend(stored, metric=name), stored.record.settings["test"]
    assert (run.metric, run.record.timings.fits) == (name, 0)
    assert not any("no better than a constant" in note for note in run.record.notes)

    written = pd.read_csv(run.submission, dtype=str)["rating"]
    if metric.submits == "level":
        assert set(written) <= set(pd.read_csv(solution, dtype=str)["rating"])
    elif metric.submits == "probability":
        assert written.astype(float).between(0, 1, inclusive="neither").all()
    scored = json.loads(
        command("score", run.submission, solution, "--metric", name, "--json").stdout
    )
    assert (scored["metric"], scored["score"]) == (name, pytest.approx(run.test_score, abs=1e-6))
    assert run.test_score == pytest.approx(run.cv_score, abs=0.15)

    assert command("predict", run.model_file, solution, "--out", tmp_path / "out.csv").status == 0
    assert (tmp_path / "out.csv").read_bytes() == run.submission.read_bytes()
    logged = MlflowClient(tracking_uri(run.workspace)).get_run(run.run_id).data.metrics
    assert logged[f"cv_{name.replace('-', '_')}"] == run.cv_score > 0
    report = run.report.read_text("utf-8")
    assert ('id="confusion"' in report) == (metric.submits == "level")
    assert ('id="calibration"' in report) == (metric.submits == "probability")


def test_two_levels_and_no_metric_get_a_hint(likes, stars):
    assert [sum("--metric" in note for note in r.record.notes) for r in (likes, stars)] == [1, 0]


def test_compare_pairs_two_runs_under_their_metric(stars, command):
    good = svdstack.blend(stars, metric="qwk")
    poor = svdstack.blend(good, models="biased-svd")
    assert (poor.metric, [member.name for member in poor.models]) == ("qwk", ["biased-svd"])
    where = "--workspace", stars.workspace.root
    gap = json.loads(command("compare", poor.name, good.name, *where, "--json").stdout)["cv"]
    assert gap["low"] < gap["gap"] == pytest.approx(good.cv_score - poor.cv_score)
    assert (
        "no paired gap between rmse and qwk"
        in command("compare", "stars", good.name, *where).stdout
    )
    with pytest.raises(InputError, match="Did you mean 'svdpp'"):
        svdstack.blend(stars, models="svdp")


def test_members_train_on_the_log_of_counts_under_rmsle(run_on):
    plain = run_on("counts", lambda rating: int(6**rating))
    logged = run_on("logs", lambda rating: int(6**rating), metric="rmsle")
    assert logged.record.timings.reused_fits == 0
    assert logged.test_score < 0.97 * svdstack.blend(plain, metric="rmsle").test_score
    asked = pd.read_csv(logged.record.settings["test"])
    saved = svdstack.load(logged.model_file).predict(asked)
    np.testing.assert_allclose(saved, pd.read_csv(logged.submission)["rating"], rtol=1e-5)


def caution(truth, submitted):
    """Too high costs nine times as much as too low."""
    return np.mean(np.maximum(9 * (submitted - truth), truth - submitted))


def test_an_own_metric_gets_its_own_decision(stars, command):
    run = svdstack.blend(stars, metric=Metric("caution", caution))
    means = [pd.read_csv(one.submission)["rating"].mean() for one in (run, stars)]
    assert means[0] < means[1] - 0.4
    assert svdstack.blend(run).cv_score == run.cv_score
    refused = command("blend", run.name, "--workspace", run.workspace.root)
    assert (refused.status, "only your code knows" in refused.stderr) == (2, True)


def test_scores_are_those_of_the_rounded_submission(stars):
    rounded = svdstack.blend(stars, round_to_scale=True)
    written, truth = (
        pd.read_csv(p)["rating"] for p in (rounded.submission, stars.record.settings["test"])
    )
    assert set(written) <= {1, 2, 3, 4}
    assert (
        rounded.test_rmse
        == rounded.test_score
        == pytest.approx(np.mean((written - truth) ** 2) ** 0.5)
    )
    assert rounded.cv_rmse > stars.cv_rmse + 0.02


def test_seeds_are_averaged_and_shared_with_runs_of_those_seeds(files, workspace):
    data = {"train": files.train, "test": files.test, "folds": 2, "workspace": workspace}
    ones = [train("biased-svd", SMALL, **data, seed=seed) for seed in (5, 6)]
    both = train("biased-svd", SMALL, **data, seed=5, seeds=2, save=workspace / "both.svdstack")
    first, second, mean = (run.predictions() for run in (*ones, both))
    assert not np.array_equal(first.test, second.test)
    np.testing.assert_allclose(mean.out_of_fold, (first.out_of_fold + second.out_of_fold) / 2, 1e-6)
    assert both.record.timings.fits == 0
    assert np.array_equal(
        svdstack.load(both.model_file).predict(pd.read_csv(files.test)), mean.test
    )


def test_train_takes_a_split_without_folds_and_a_metric_without_either(files, workspace):
    data = {"train": files.train, "test": files.test, "workspace": workspace}
    assert train("biased-svd", SMALL, **data, split="time").folds().scheme == "time"
    levels = pd.read_csv(train("biased-svd", SMALL, **data, metric="accuracy").submission)["rating"]
    assert set(levels) <= set(pd.read_csv(files.train)["rating"])


def test_a_hundred_ratings_by_one_user_give_their_mean_and_a_warning(workspace):
    stars = np.random.default_rng(0).integers(1, 6, 100)
    rated = pd.DataFrame({"user": "me", "item": range(100), "rating": stars})
    asked = pd.DataFrame({"user": "me", "item": range(100, 120)})
    models = ["biased-svd", "svdpp"]
    settings = {"models": models, "set": dict.fromkeys(models, SMALL), "trials": 0}
    run = svdstack.run(train=rated, test=asked, **settings, workspace=workspace)
    np.testing.assert_allclose(pd.read_csv(run.submission)["rating"], stars.mean(), atol=0.2)
    assert any("no better than a constant" in note for note in run.record.notes)
