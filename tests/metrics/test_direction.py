"""A metric that is higher-is-better, and orders predictions just as RMSE does, chooses alike."""

import json
import re

import numpy as np
import pytest
from mlflow import MlflowClient

import svdstack
from svdstack.data.synthetic import make_demo
from svdstack.io.estimator_input import encode_training
from svdstack.metrics.metric import RMSE, Metric, rmse
from svdstack.results.comparison import compare
from svdstack.services.mlflow_store import tracking_uri


def closeness(truth, predictions):
    return 10 - rmse(truth, predictions)


CLOSENESS = Metric("closeness", closeness, higher_is_better=True, submits="mean")


@pytest.fixture(scope="module")
def runs(quick, new_workspace):
    """By RMSE, by closeness, and a poor one by closeness."""
    models = ["biased-svd", "biased-svd-dual"]
    settings = quick | {"workspace": new_workspace(), "models": models, "trials": 12}
    settings["history"] = None
    settings["set"] = {models[0]: {"n_factors": 4, "n_epochs": 16}}
    settings["search"] = {models[0]: {"learning_rate": (1e-4, 0.05, True)}}
    weak = svdstack.Member(models[1], svdstack.BiasedSVD(n_factors=4, n_epochs=1, dual=True), {})
    both = settings | {"models": [weak, models[0]]}
    alone = settings | {"models": [weak], "set": None, "search": None}
    return (
        svdstack.run(**both),
        svdstack.run(**both, metric=CLOSENESS, name="good"),
        svdstack.run(**alone, metric=CLOSENESS, name="poor"),
    )


def test_it_tunes_prunes_and_stacks_to_the_same_submission(runs):
    lower, higher, _ = runs
    assert higher.submission.read_bytes() == lower.submission.read_bytes()
    assert higher.cv_score == pytest.approx(10 - lower.cv_score)
    assert higher.cv_rmse == lower.cv_rmse
    assert higher.models[0].dual_gain == pytest.approx(lower.models[0].dual_gain, abs=1e-9)
    assert higher.models[1].study != lower.models[1].study
    lower, higher = (
        re.search(r"\d+ pruned,.*?trial \d+", r.report.read_text(), re.S)[0] for r in runs[:2]
    )
    assert higher == lower
    assert not lower.startswith("0 pruned")


def test_fits_are_shared_between_metrics(runs):
    assert runs[2].record.timings.fits == 0


def test_scores_are_sorted_and_shown_the_right_way_up(runs, command):
    _, good, poor = runs
    where = "--workspace", good.workspace.root
    listed = json.loads(command("leaderboard", *where, "--json").stdout)["runs"]
    assert [entry["name"] for entry in listed] == ["good", "poor", runs[0].name]
    heading, _, best, *_ = command("leaderboard", "good", *where).stdout.splitlines()
    assert "CV closeness" in heading
    assert best.split()[:2] == ["biased-svd", f"{good.models[1].cv_score:.4f}"]
    assert "Higher is better" in good.report.read_text()
    assert "RMSE" not in good.report.read_text()
    logged = MlflowClient(tracking_uri(good.workspace)).get_run(good.run_id).data.metrics
    assert logged["cv_closeness"] == good.cv_score > 9
    gap = compare(poor, good).cv
    assert 0 < gap.low < gap.gap == pytest.approx(good.cv_score - poor.cv_score)


def test_early_stopping_keeps_the_epoch_that_the_metric_likes():
    train = make_demo(150, 80, ratings_per_user=16).train
    data = encode_training(train[["user", "item"]], train["rating"], None, None, None)[2]
    model = svdstack.BiasedSVD(n_factors=4, early_stopping=True)
    perverse = Metric("distance", rmse, higher_is_better=True)
    usual, alike, worst = (
        model.train(data, metric=metric).predict(data.ratings.pairs)
        for metric in (RMSE, CLOSENESS, perverse)
    )
    assert np.array_equal(usual, alike)
    assert rmse(data.ratings.values, worst) > rmse(data.ratings.values, usual)
