import json
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from threadpoolctl import threadpool_info, threadpool_limits

import svdstack
from svdstack import BiasedSVD, DivergenceError, InputError, Member
from svdstack.flows.preparing import prepare, uses_a_probe
from svdstack.jobs.progress import Progress
from svdstack.services.mlflow_store import tracking_uri
from svdstack.settings.members import PRESETS, Preset, TuningPolicy
from svdstack.settings.settings import Settings
from svdstack.storage.records import find_run


class ItemMean(RegressorMixin, BaseEstimator):
    def __init__(self, shrinkage=50.0):
        self.shrinkage = shrinkage

    def fit(self, X, y):
        self.mean_ = y.mean()
        groups = pd.Series(y - self.mean_).groupby(X["item"].to_numpy())
        self.offsets_ = groups.sum() / (groups.count() + self.shrinkage)
        return self

    def predict(self, X):
        return self.mean_ + X["item"].map(self.offsets_).fillna(0).to_numpy()


class Broken(ItemMean):
    def predict(self, X):
        return np.full(len(X), np.nan)


def small(**params):
    return Member("small", BiasedSVD(n_factors=4, n_epochs=8, **params))


def test_the_submission_follows_the_test_file_and_beats_the_mean(finished, files):
    submission, solution = pd.read_csv(finished.submission), pd.read_csv(files.solution)
    assert list(submission) == ["user", "item", "rating"]
    assert submission[["user", "item"]].equals(solution[["user", "item"]])
    assert (submission["rating"] - solution["rating"]).std() < 0.95 * solution["rating"].std()
    assert finished.test_rmse is None
    assert finished.cold_rows > 0


def test_the_model_file_reproduces_the_submission(finished, files):
    predictions = svdstack.load(finished.model_file).predict(pd.read_csv(files.test))
    np.testing.assert_allclose(predictions, pd.read_csv(finished.submission)["rating"], atol=1e-5)


def test_the_record_and_its_arrays_load_again(finished, files):
    run = find_run(finished.workspace, finished.run_id[:8])
    assert run.record == finished.record
    truth = run.competition().ratings.values
    for member in [*run.models, None]:
        stored = run.member_predictions(member) if member else run.predictions()
        errors = stored.out_of_fold - truth
        assert np.sqrt(np.mean(errors**2)) == pytest.approx((member or run).cv_rmse)
    exported = pd.read_csv(run.folds_file)
    assert exported[["user", "item"]].equals(pd.read_csv(files.train)[["user", "item"]])
    assert exported["fold"].tolist() == run.folds().assignment.tolist()
    assert [member.dual_gain is not None for member in run.models] == [False, False, True]


def test_mlflow_holds_the_whole_run(finished, tmp_path):
    from mlflow import MlflowClient

    client = MlflowClient(tracking_uri(finished.workspace))
    parent = client.get_run(finished.run_id)

    def children(run):
        query = f"tags.mlflow.parentRunId = '{run.info.run_id}'"
        return {r.info.run_name: r for r in client.search_runs([run.info.experiment_id], query)}

    assert parent.info.status == "FINISHED"
    assert parent.data.metrics["cv_rmse"] == finished.cv_rmse
    assert parent.data.metrics["timings.training"] > 0
    assert parent.data.params["seed"] == "0"
    assert parent.data.params["folds"] == str(finished.folds().n_folds)
    assert parent.data.params["version.digest.ratings"] == finished.record.digests["ratings"]
    assert parent.data.params["version.numba"]
    assert parent.data.params["validation"] == finished.record.validation
    assert children(parent).keys() == {member.name for member in finished.models}
    for member in finished.models:
        child = children(parent)[member.name]
        assert child.info.status == "FINISHED"
        assert child.data.metrics["cv_rmse"] == member.cv_rmse
        assert float(child.data.params["reg"]) == member.params["reg"]
        assert parent.data.metrics[f"weight.{member.name}"] == member.weight
        curve = client.get_metric_history(child.info.run_id, "curve_rmse")
        assert sorted((point.step, point.value) for point in curve) == member.curve
        assert len(curve) == 8
        trials = children(child).values()
        assert len(trials) == 2
        best = min(trial.data.metrics["trial_rmse"] for trial in trials)
        assert best == pytest.approx(member.cv_rmse) == child.data.metrics["trial_rmse"]
        assert any(f"{best:.4f}" in trial.info.run_name[:10] for trial in trials)
        duration = (child.info.end_time - child.info.start_time) / 1000
        assert duration == pytest.approx(member.seconds + member.tuning_seconds, abs=1e-3)
    logged = Path(client.download_artifacts(finished.run_id, "", str(tmp_path)))
    assert (logged / "first.csv").read_bytes() == finished.submission.read_bytes()
    assert json.loads((logged / "run.json").read_text())["name"] == "first"
    assert (logged / "competition.toml").is_file()


def test_it_runs_as_a_subflow_of_the_users_own_flow(quick, used, prefect_api):
    from prefect import flow, get_client, runtime
    from prefect.settings import PREFECT_API_URL, temporary_settings

    @flow
    def mine():
        return svdstack.run(**quick, workspace=used, name="nested"), runtime.flow_run.id

    with temporary_settings({PREFECT_API_URL: prefect_api.url}):
        _, parent_id = mine()
        with get_client(sync_client=True) as client:
            (nested,) = [run for run in client.read_flow_runs() if run.name == "nested"]
            caller = client.read_task_run(nested.parent_task_run_id)
    assert nested.state.is_completed()
    assert str(caller.flow_run_id) == parent_id


def test_threads_and_dataframes_change_no_byte(finished, quick, workspace):
    frames = {role: pd.read_csv(quick[role]) for role in ("test", "history")}
    frames["train"] = pd.read_csv(quick["train"], dtype={"rating": str})  # keeps 3.0 from being 3
    again = svdstack.run(**quick | frames | {"threads": 2}, workspace=workspace)
    assert again.record.timings.reused_fits == 0
    assert again.submission.read_bytes() == finished.submission.read_bytes()
    assert again.model_file.read_bytes() == finished.model_file.read_bytes()


def test_test_ratings_are_scored_and_never_used(finished, quick, files, workspace):
    answers = pd.read_csv(files.solution)["rating"]
    test = pd.read_csv(files.test).assign(rating=6 - answers)
    scored = svdstack.run(**quick | {"test": test}, workspace=workspace)
    assert scored.submission.read_bytes() == finished.submission.read_bytes()
    errors = pd.read_csv(scored.submission)["rating"] - test["rating"]
    assert scored.test_rmse == pytest.approx(np.sqrt(np.mean(errors**2)), abs=1e-5)


def test_a_foreign_member_is_tuned_and_blended_but_not_saved(files, workspace, caplog):
    mine = Member("mine", ItemMean(), {"shrinkage": (0.0, 60.0)})
    settings = {"train": files.train, "sample_submission": files.sample_submission, "folds": 2}
    settings |= {"models": [mine], "trials": 4, "threads": 1, "workspace": workspace}
    with caplog.at_level(logging.WARNING, "svdstack"):
        run = svdstack.run(**settings)
    assert run.models[0].params["shrinkage"] < 50
    assert pd.read_csv(run.submission)["Id"].equals(pd.read_csv(files.sample_submission)["Id"])
    assert run.model_file is None
    assert "No model file" in caplog.text
    assert svdstack.run(**settings).record.timings.fits == 0


def test_a_members_non_finite_predictions_are_refused(files, workspace):
    with pytest.raises(InputError, match=r"broken.*finite"):
        svdstack.run(train=files.train, models=[Member("broken", Broken())], workspace=workspace)


def test_one_holdout_and_no_test_file(files, workspace):
    run = svdstack.run(
        train=files.train, models=[small()], split="time", trials=0, threads=1, workspace=workspace
    )
    assert run.submission is None
    assert len(run.predictions().out_of_fold) == run.folds().held_out(0).sum()
    assert run.models[0].params["n_factors"] == 4


def test_divergence_names_the_learning_rate_and_submits_nothing(quick, workspace):
    from mlflow import MlflowClient

    wild = {"models": [small(learning_rate=50.0)], "set": None, "search": None}
    wild["history"] = None
    with pytest.raises(DivergenceError, match=r"small: .*learning.rate"):
        svdstack.run(**quick | wild, workspace=workspace)
    assert not list((workspace / "submissions").glob("[!.]*"))
    client = MlflowClient(f"sqlite:///{workspace}/mlruns/mlflow.db")
    (parent,) = client.search_runs(["1"], "tags.`svdstack.kind` = 'run'")
    assert parent.info.status == "FAILED"


def test_many_ratings_switch_to_a_probe_and_a_sample_of_users(quick, workspace, monkeypatch):
    monkeypatch.setattr("svdstack.flows.preparing.PROBE_FROM", 1_000)
    monkeypatch.setattr("svdstack.tasks.ratings.PROBE_FROM", 1_000)
    monkeypatch.setattr("svdstack.tasks.ratings.TUNING_SAMPLE", 1_000)
    monkeypatch.setattr("svdstack.tasks.stage.RATINGS_KEPT", 1_000)
    run = svdstack.run(**quick | {"folds": None}, workspace=workspace)
    assert run.folds().n_folds == 1
    assert all(words in " ".join(run.record.notes) for words in ("One random holdout", "the users"))
    assert run.record.timings.fits == 3 * (2 + 2)
    assert run.submission.is_file()


def test_a_model_too_large_for_the_memory_is_refused(quick, workspace, monkeypatch):
    monkeypatch.setattr(BiasedSVD, "memory", lambda *_: 10**15)
    with pytest.raises(InputError, match=r"biased-svd .* GB is free"):
        svdstack.run(**quick, workspace=workspace)


class BlasWatcher(ItemMean):
    seen = set()  # noqa: RUF012

    def fit(self, X, y):
        self.seen.update(p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas")
        return super().fit(X, y)


def test_parallel_folds_hold_blas_to_one_thread(files, workspace):
    with threadpool_limits(2):
        members = [Member("watcher", BlasWatcher())]
        svdstack.run(train=files.train, models=members, folds=2, threads=2, workspace=workspace)
    assert BlasWatcher.seen == {1}


@pytest.mark.parametrize(
    ("given", "rows", "trials"),
    [({}, 100, [0, 1]), ({"trials": 1}, 100, [1, 1]), ({}, 10**6, [1, 1])],
)
def test_on_much_data_a_preset_tunes_only_what_pays(given, rows, trials, files, used, monkeypatch):
    members = {name: {"n_factors": 4, "n_epochs": 4} for name in ("biased-svd", "svdpp")}
    monkeypatch.setitem(
        PRESETS,
        "default",
        Preset(members, 1, 2, tuning_policies=(TuningPolicy(rows, {"svdpp": {"n_factors": 16}}),)),
    )
    run = svdstack.run(train=files.train, workspace=used, **given)
    assert [member.trials for member in run.models] == trials
    assert run.models[1].params["n_factors"] == 4  # A pin wins over the preference.
    assert any("the trials go to svdpp." in note for note in run.record.notes) == (0 in trials)


@pytest.mark.parametrize(
    ("columns", "given", "probe"), [(3, {}, True), (3, {"folds": 3}, False), (4, {}, False)]
)
def test_one_holdout_serves_much_data_unless_trees_learn_from_it(
    columns, given, probe, files, monkeypatch
):
    monkeypatch.setitem(PRESETS, "default", replace(PRESETS["default"], probe_from=100))
    train = pd.read_csv(files.train).iloc[:, :3]
    train["timestamp"] = 1_700_000_000 + np.arange(len(train))
    settings = Settings.of({"train": train.iloc[:, :columns], **given})
    assert uses_a_probe(prepare("run", settings, Progress()).task, settings) == probe


@pytest.mark.parametrize("kind", ["run", "tune"])
def test_what_a_tuning_policy_pins_is_set_and_not_searched(kind, files, monkeypatch):
    tuning_policy = TuningPolicy(100, {"knn": {"n_factors": 24}})
    monkeypatch.setitem(
        PRESETS, "default", Preset({"svdpp": {}, "knn": {}}, 1, 2, tuning_policies=(tuning_policy,))
    )
    svdpp, knn = prepare(kind, Settings.of({"train": files.train}), Progress()).recipes
    assert not svdpp.space
    assert knn.estimator.n_factors == 24
    assert knn.space
    assert "n_factors" not in knn.space
