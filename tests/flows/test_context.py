"""Whole runs on rows with context and text."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin

import svdstack
from svdstack import Member
from svdstack.io.loading import load_competition
from svdstack.metrics.evaluator import Evaluator
from svdstack.metrics.registry import METRICS

QUICK = {
    "models": ["boosted", "biased-svd", "text-ridge"],
    "set": {
        "biased-svd": {"n_factors": 4, "n_epochs": 8},
        "boosted": {"n_epochs": 1, "learning_rate": 0.1, "n_leaves": 6},
    },
    "trials": 0,
    "folds": 3,
}


@pytest.fixture(scope="module")
def run(reviews, new_workspace):
    train, test = reviews
    return svdstack.run(train=train, test=test, **QUICK, threads=1, workspace=new_workspace())


def submitted(run):
    return pd.read_csv(run.submission)["rating"].to_numpy()


def test_trees_come_last_and_join_what_the_others_know(run):
    svd, text, trees = run.models
    assert (trees.name, trees.inputs) == ("boosted", ["biased-svd", "text-ridge"])
    assert run.test_score < 0.85 * text.test_score < 0.85 * svd.test_score
    assert run.cv_score == pytest.approx(run.test_score, abs=0.1)
    assert "user × place" in run.report.read_text("utf-8")


def test_a_repeat_trains_nothing_and_threads_change_no_byte(run, reviews, workspace):
    data = {"train": reviews[0], "test": reviews[1]}
    assert svdstack.run(**data, **QUICK, workspace=run.workspace.root).record.timings.fits == 0
    again = svdstack.run(**data, **QUICK, threads=2, workspace=workspace)
    assert again.submission.read_bytes() == run.submission.read_bytes()
    assert again.model_file.read_bytes() == run.model_file.read_bytes()


def test_the_model_file_and_the_mlflow_model_take_the_columns(run, reviews, command, tmp_path):
    import mlflow.pyfunc

    asked = reviews[1].drop(columns="rating")
    asked.to_csv(tmp_path / "asked.csv", index=False)
    assert (
        command(
            "predict", run.model_file, tmp_path / "asked.csv", "--out", tmp_path / "out.csv"
        ).status
        == 0
    )
    assert (tmp_path / "out.csv").read_bytes() == run.submission.read_bytes()
    served = mlflow.pyfunc.load_model(str(run.mlflow_model))
    as_text = asked.astype({"user": str, "item": str})
    np.testing.assert_allclose(served.predict(as_text), submitted(run), atol=1e-6)
    with pytest.raises(Exception, match="place"):  # MLflow's signature, or else the model
        served.predict(as_text.drop(columns="place"))


def test_fold_in_tells_the_trees_of_a_new_user(run, reviews):
    rows = reviews[0][:40].assign(user="new", place=["home", "work"] * 20)
    folded = svdstack.load(run.model_file).fold_in(rows.drop(columns="rating"), [5, 1] * 20)
    asked = reviews[1].iloc[[0, 0]].assign(user="new", place=["home", "work"])
    at_home, at_work = folded.predict(asked)
    assert at_home > at_work + 0.5


def test_a_blend_keeps_the_trees_wired_to_their_own_members(run, reviews):
    data = {"train": reviews[0], "test": reviews[1], "workspace": run.workspace.root}
    other = svdstack.run(**data, **QUICK, seed=1, name="other")
    both = svdstack.blend(run, other)
    assert both.models[-1].inputs == ["other.biased-svd", "text-ridge"]
    np.testing.assert_allclose(
        svdstack.load(both.model_file).predict(reviews[1]), submitted(both), atol=1e-6
    )
    alone = svdstack.blend(run, models="boosted")
    assert alone.model_file is None
    assert any("reads members that were left out" in note for note in alone.record.notes)


def test_one_holdout_is_cut_up_for_the_trees(files, workspace):
    settings = QUICK | {"models": ["biased-svd", "boosted"], "split": "time", "folds": None}
    run = svdstack.run(train=files.train, test=files.test, **settings, workspace=workspace)
    assert run.record.timings.fits == 2 + 6
    assert run.models[1].cv_score == pytest.approx(run.models[0].cv_score, abs=0.05)
    predictions = svdstack.load(run.model_file).predict(pd.read_csv(files.test))
    np.testing.assert_allclose(predictions, submitted(run), atol=1e-6)


class Columns(RegressorMixin, BaseEstimator):
    """Predicts how many columns it was given."""

    def fit(self, X, y):
        self.n_columns_ = X.shape[1]
        return self

    def predict(self, X):
        return np.full(len(X), self.n_columns_)


def test_a_users_member_gets_the_context_only_if_it_asks(reviews, workspace):
    members = [Member("plain", Columns()), Member("asks", Columns(), context=True)]
    run = svdstack.run(
        train=reviews[0], test=reviews[1], models=members, folds=2, workspace=workspace
    )
    assert [run.member_predictions(member).test[0] for member in run.models] == [2, 4]


def test_inputs_that_no_member_uses_are_refused(reviews, command, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    for name, frame in zip(("train", "test"), reviews, strict=True):
        frame.to_csv(f"{name}.csv", index=False)
    pd.DataFrame({"item": range(200), "genre": ["a", "b"] * 100}).to_csv("items.csv", index=False)
    words = ["train", "biased-svd", "--factors", 4, "--train", "train.csv", "--test", "test.csv"]
    for flag, value in (("--item-features", "items.csv"), ("--context", "place")):
        said = command(*words, flag, value)
        assert (said.status, f"{flag} is not used by biased-svd" in said.stderr) == (2, True)
    assert "The context is not used by biased-svd" in command(*words).stderr


@pytest.mark.parametrize("n_levels", [2, 5])
def test_shuffled_answers_score_no_better_than_a_constant(reviews, workspace, n_levels):
    """Even in a file that is sorted by its answers, with a column that numbers its rows."""
    rows = pd.concat(reviews, ignore_index=True)
    answers = np.random.default_rng(0).permutation(rows["rating"])
    rows = rows.assign(rating=answers if n_levels > 2 else 1 * (answers > 3))
    train, test = (part.sort_values("rating") for part in (rows[:2_500], rows[2_500:]))
    train, test = (
        part.assign(serial=np.arange(len(part)), code=[f"k{n}" for n in part.index])
        for part in (train, test)
    )
    stored = svdstack.run(train=train, test=test, **QUICK, workspace=workspace)
    assert any("no better than a constant" in note for note in stored.record.notes)
    truth = load_competition(train).ratings.values
    of_ratings = [metric for metric in METRICS.values() if metric.submits != "list"]
    for metric in (metric for metric in of_ratings if metric.is_binary == (n_levels == 2)):
        _, constant = Evaluator(metric, truth).best_constant(truth)
        score = svdstack.blend(stored, metric=metric.name, save_model=False).cv_score
        assert metric.info.gain(constant, score) < 0.025, metric.name
