"""Each step alone, on values made here, and the graph that Prefect draws of them all."""

import itertools
import pickle
import time
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter

import svdstack
from svdstack.ensemble.members import Role
from svdstack.ensemble.stacker import RidgeStacker
from svdstack.flows import ensembling, publishing, training
from svdstack.flows.launch import running
from svdstack.flows.preparing import prepare
from svdstack.flows.values import CrossValidated, Stacked
from svdstack.jobs.progress import Journal, Progress
from svdstack.metrics.registry import METRICS
from svdstack.services.prefect_internals import flush_events
from svdstack.services.prefect_server import LocalServer
from svdstack.settings.settings import Settings
from svdstack.storage.records import MemberRecord, Run, RunRecord
from svdstack.storage.workspace import Workspace
from svdstack.tasks.task import make_task


@pytest.fixture
def settings(quick, workspace):
    return Settings.of(quick, {"workspace": workspace})


@pytest.fixture
def inputs(settings):
    return prepare("run", settings, Progress())


@pytest.fixture
def task(inputs):
    return inputs.task


@pytest.fixture
def holdout(task):
    return task.hold_out(task.splitter.split(n_folds=2))


@pytest.fixture
def opened(settings):
    record = RunRecord(name="one", kind="run", started=datetime.now(UTC), settings={}, versions={})
    return Run(Workspace.at(settings.workspace), record)


@pytest.fixture
def alone(settings, inputs, opened):
    """Calls one step, with the runtime as its last argument."""

    def call(step, *values):
        with running(opened, settings, inputs, Journal(Progress()), None) as runtime:
            only = flow(lambda: step(*values, runtime), name="alone")
            return only.with_options(task_runner=runtime.dispatcher.workers.runner)()

    return call


def noisy_member(name, holdout, noise):
    truth, rng = holdout.rows.truth.values, np.random.default_rng(len(name))
    out_of_fold = np.float32(truth + rng.normal(0, noise, len(truth)))
    test = np.full(len(holdout.split.competition.test), 3.25, np.float32)
    return CrossValidated(MemberRecord(name=name), out_of_fold, test=test)


@pytest.fixture
def stacked(holdout):
    member = noisy_member("only", holdout, 0.2)
    return Stacked([member], RidgeStacker.of_one(0, 1, holdout.bounds), member.out_of_fold)


@pytest.fixture
def final(alone, stacked, holdout, task):
    return alone(ensembling.decide, stacked, holdout, task)


@pytest.fixture
def tested(alone, final, holdout, task, settings):
    return alone(ensembling.predict_test, final, holdout, task, settings)


def test_split_gives_the_folds_that_were_asked_for(alone, inputs, settings):
    holdout = alone(training.split, inputs, settings)
    assert holdout.split.competition is inputs.task.competition
    assert np.ptp(np.bincount(holdout.rows.parts)) <= 1 < holdout.split.n_folds == settings.folds


def test_tune_gives_new_recipes_and_leaves_the_old(alone, inputs, holdout, settings):
    (tuned,) = alone(training.tune, inputs.recipes[:1], holdout.stage(Role.SCORER, {}), settings)
    assert len(tuned.trials) == settings.trials
    assert tuned.choices[0] == min(tuned.trials, key=lambda trial: trial.score).params
    assert not inputs.recipes[0].trials


def test_cross_validate_predicts_every_held_out_row_and_refits(alone, inputs, holdout, settings):
    stage, truth = holdout.stage(Role.SCORER, {}), holdout.rows.truth
    (member,) = alone(training.cross_validate, inputs.recipes[:1], stage, settings)
    in_sample = member.fitted.predict(truth.pairs)
    errors = [(one - truth.values).std() for one in (in_sample, member.out_of_fold)]
    assert errors[0] < errors[1] < truth.values.std()


def test_stack_weighs_the_better_member_more(alone, holdout):
    members = [noisy_member("good", holdout, 0.1), noisy_member("bad", holdout, 1)]
    good, bad = alone(ensembling.stack, members, holdout).members
    assert good.record.weight > 0.9 > 0.1 > bad.record.weight
    assert members[0].record.weight is None


def test_add_features_gives_new_rows_the_members_predictions(stacked, holdout):
    (member,), plain = stacked.members, holdout.stage(Role.SCORER, {})
    stage = training.add_features.__wrapped__(holdout, Role.RERANKER, [member])
    assert (plain.inputs, stage.inputs) == ((), ("only",))
    assert np.array_equal(stage.validation.rows.truth.pairs.estimates()[:, 0], member.out_of_fold)
    assert stage.digest(0) != plain.digest(0)
    assert not holdout.rows.truth.pairs.context


def test_decide_submits_what_the_metric_wants(alone, stacked, holdout, task):
    task = make_task(task.competition, METRICS["accuracy"])
    final = alone(ensembling.decide, stacked, task.hold_out(holdout.split.folds), task)
    assert np.mean(final.submitted == holdout.rows.truth.values) > 0.75
    test = task.competition.test
    assert set(final.model.decide(test, np.full(len(test), 3.25, np.float32))) <= {3, 3.5}


def test_submit_writes_the_test_predictions(alone, tested, task, settings):
    written = pd.read_csv(alone(ensembling.submit, tested, task, settings))
    assert written["rating"].tolist() == [3.25] * len(task.competition.test)


def test_save_model_needs_every_members_model(alone, final, inputs, holdout, task, settings):
    assert alone(ensembling.save_model, final, settings) is None
    fitted = inputs.recipes[0].estimator.train(task.training_data(Role.SCORER))
    member = replace(final.stacked.members[0], fitted=fitted)
    whole = alone(ensembling.decide, replace(final.stacked, members=[member]), holdout, task)
    assert list(svdstack.load(alone(ensembling.save_model, whole, settings)).members) == ["only"]


def test_record_scores_and_stores_the_predictions(alone, final, tested, holdout, task, settings):
    run = alone(publishing.record, final, tested, None, None, holdout, task, settings)
    assert run.cv_score == run.models[0].cv_score == pytest.approx(0.2, abs=0.02)
    assert np.array_equal(run.predictions().out_of_fold, final.submitted)
    assert (run.member_predictions(run.models[0]).test == 3.25).all()


def test_record_trials_lists_the_members(alone, inputs, holdout, settings):
    run = alone(publishing.record_trials, inputs.recipes, holdout, settings)
    assert [member.name for member in run.models] == settings.models


def test_publish_writes_the_report(alone, opened, holdout, settings):
    opened.record.members.append(MemberRecord(name="only"))
    published = alone(publishing.publish, opened, None, holdout, settings)
    assert "<h1>one</h1>" in published.report.read_text()
    assert opened.report is None


@pytest.fixture
def recording_api(prefect_api, tmp_path, monkeypatch):
    """A server that records tasks, which the shared one does not."""
    server = LocalServer(tmp_path / "prefect", tmp_path / "prefect.db")
    monkeypatch.setenv("PREFECT_API_URL", server.url)
    flush_events()
    server.wait()
    yield server
    flush_events()
    server.stop()


def test_prefect_sees_the_chain_and_none_of_the_data(quick, used, recording_api):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    svdstack.run(**quick | {"train": pd.read_csv(quick["train"])}, workspace=used, name="chained")
    with (
        temporary_settings({PREFECT_API_URL: recording_api.url}),
        get_client(sync_client=True) as api,
    ):
        named = FlowRunFilter(name={"any_": ["chained"]})
        (flow_run,) = api.read_flow_runs(flow_run_filter=named)
        for _ in range(600):  # The server records tasks a little after they end.
            tasks = {t.id: t for t in api.read_task_runs(flow_run_filter=named)}
            if len(tasks) == 10:
                break
            time.sleep(0.1)
    edges = {
        (tasks[source.id].name.split("-")[0], task.name.split("-")[0])
        for task in tasks.values()
        for sources in task.task_inputs.values()
        for source in sources
    }
    chain = ["split", "tune", "cross_validate", "stack", "decide", "predict_test", "submit"]
    chain += ["record", "publish"]
    assert edges >= set(itertools.pairwise(chain))
    assert flow_run.parameters["settings"]["train"] == "<DataFrame>"
    assert len(pickle.dumps(flow_run.parameters)) < 3_000
