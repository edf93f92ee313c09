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
from sklearn.dummy import DummyRegressor

import svdstack
from svdstack import Member
from svdstack.flows import blending, finishing, publishing, training
from svdstack.flows.launch import running
from svdstack.flows.preparing import prepare
from svdstack.flows.values import CrossValidated, Final, Stacked
from svdstack.jobs.problem import Problem
from svdstack.jobs.progress import Journal, Progress
from svdstack.jobs.recipes import recipes_for
from svdstack.metrics.decision_rules import Mean
from svdstack.metrics.registry import METRICS
from svdstack.settings.settings import Settings
from svdstack.storage.predictions import Predictions
from svdstack.storage.records import MemberRecord, Run, RunRecord
from svdstack.storage.workspace import Workspace


@pytest.fixture
def settings(quick, workspace):
    return Settings.of(quick, {"workspace": workspace})


@pytest.fixture
def inputs(settings):
    return prepare("run", settings, Progress())


@pytest.fixture
def problem(inputs):
    return Problem(inputs.competition, inputs.competition.make_folds(n_folds=2))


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


def noisy_member(name, problem, noise):
    truth, rng = problem.validation.values, np.random.default_rng(len(name))
    out_of_fold = np.float32(truth + rng.normal(0, noise, len(truth)))
    test = np.full(len(problem.queries(None)), 3.25, np.float32)
    return CrossValidated(MemberRecord(name=name), Predictions(out_of_fold, test))


@pytest.fixture
def blend(problem):
    member = noisy_member("only", problem, 0.2)
    return Final(Stacked([member], None, member.predictions), Mean(), None, member.predictions)


def test_split_gives_the_folds_that_were_asked_for(alone, inputs, settings):
    problem = alone(training.split, inputs, settings)
    assert problem.competition is inputs.competition
    assert np.ptp(np.bincount(problem.parts)) <= 1 < problem.n_folds == settings.folds


def test_tune_gives_new_recipes_and_leaves_the_old(alone, inputs, problem, settings):
    (tuned,) = alone(training.tune, inputs.recipes[:1], problem, settings)
    assert len(tuned.trials) == settings.trials
    assert tuned.choices[0] == min(tuned.trials, key=lambda trial: trial.score).params
    assert not inputs.recipes[0].trials


def test_cross_validate_predicts_every_held_out_and_test_row(alone, inputs, problem, settings):
    (member,) = alone(training.cross_validate, inputs.recipes[:1], problem, settings)
    truth = problem.validation.values
    assert (member.predictions.out_of_fold - truth).std() < truth.std()
    assert np.array_equal(member.fitted.predict(problem.queries(None)), member.predictions.test)


def test_stack_weighs_the_better_member_more(alone, problem):
    members = [noisy_member("good", problem, 0.1), noisy_member("bad", problem, 1)]
    good, bad = alone(blending.stack, members, problem).members
    assert good.record.weight > 0.9 > 0.1 > bad.record.weight
    assert members[0].record.weight is None


def test_inform_gives_the_rows_the_members_predictions(blend, problem):
    (member,) = blend.stacked.members
    informed = training.inform.fn(problem, 2, [member])
    assert (problem.informants, informed.informants) == ([], ["only"])
    assert np.array_equal(
        informed.validation.pairs.estimates()[:, 0], member.predictions.out_of_fold
    )
    assert informed.digest(0) != problem.digest(0)


def test_decide_submits_what_the_metric_wants(alone, blend, problem):
    by_level = Problem(problem.competition, problem.folds, METRICS["accuracy"])
    final = alone(blending.decide, blend.stacked, by_level)
    assert np.mean(final.submitted.out_of_fold == problem.validation.values) > 0.75
    assert set(final.submitted.test) <= {3, 3.5}


def test_submit_writes_the_test_predictions(alone, blend, problem, settings):
    written = pd.read_csv(alone(finishing.submit, blend, problem, settings))
    assert written["rating"].tolist() == [3.25] * len(problem.queries(None))


def test_save_model_needs_every_members_model(alone, blend, inputs, problem, settings):
    assert alone(finishing.save_model, blend, problem, settings) is None
    fitted = inputs.recipes[0].estimator.train(problem.dataset(None))
    whole = replace(
        blend, stacked=Stacked([CrossValidated(MemberRecord(name="m"), None, fitted)], None, None)
    )
    assert list(svdstack.load(alone(finishing.save_model, whole, problem, settings)).members) == [
        "m"
    ]


def test_record_scores_and_stores_the_predictions(alone, blend, problem, settings):
    run = alone(publishing.record, blend, None, None, problem, settings)
    assert run.cv_score == run.models[0].cv_score == pytest.approx(0.2, abs=0.02)
    assert np.array_equal(run.predictions().out_of_fold, blend.submitted.out_of_fold)


def test_record_trials_lists_the_members(alone, inputs, problem, settings):
    run = alone(publishing.record_trials, inputs.recipes, problem, settings)
    assert [member.name for member in run.models] == settings.models


def test_publish_writes_the_report(alone, opened, problem, settings):
    opened.record.members.append(MemberRecord(name="only"))
    assert (
        "<h1>one</h1>"
        in alone(publishing.publish, opened, None, problem, settings).report.read_text()
    )
    assert opened.report is None


def test_prefect_sees_the_chain_and_none_of_the_data(quick, used, prefect_api):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    svdstack.run(**quick | {"train": pd.read_csv(quick["train"])}, workspace=used, name="chained")
    with (
        temporary_settings({PREFECT_API_URL: prefect_api.url}),
        get_client(sync_client=True) as api,
    ):
        named = FlowRunFilter(name={"any_": ["chained"]})
        (flow_run,) = api.read_flow_runs(flow_run_filter=named)
        for _ in range(600):  # The server records tasks a little after they end.
            tasks = {t.id: t for t in api.read_task_runs(flow_run_filter=named)}
            if len(tasks) == 9:
                break
            time.sleep(0.1)
    edges = {
        (tasks[source.id].name.split("-")[0], task.name.split("-")[0])
        for task in tasks.values()
        for sources in task.task_inputs.values()
        for source in sources
    }
    chain = ["split", "tune", "cross_validate", "stack", "decide", "submit", "record", "publish"]
    assert edges >= set(itertools.pairwise(chain))
    assert flow_run.parameters["settings"]["train"] == "<DataFrame>"
    assert len(pickle.dumps(flow_run.parameters)) < 3_000


@pytest.mark.parametrize(
    ("other", "kept"), [("svd", True), (Member("mean", DummyRegressor()), False)]
)
def test_a_budget_counts_on_models_only_if_all_can_be_saved(other, kept, alone, settings, problem):
    recipes = recipes_for(Settings.of({"models": ["biased-svd", other]}), use_preset=False)
    assert alone(lambda runtime: runtime.budget(settings, problem, recipes).keep_models) == kept
