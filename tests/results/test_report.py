import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import svdstack
from svdstack.flows import api
from svdstack.metrics.metric import RMSE
from svdstack.results.report.figures import MIN_GROUP, Axis, by_support, correlations
from svdstack.results.report.page import _untuned, render
from svdstack.services.mlflow_store import tracking_uri
from svdstack.storage.records import MemberRecord
from svdstack.tasks.diagnostics import support
from svdstack.tasks.task import make_task

MARKUP = '<img src="x.png"> & <b id="typed">{{ 1 }}</b>'


def sections(run):
    """Without the suggestions, which depend on how long the fits took."""
    found = re.findall(r'<section id="(\w+)"', run.report.read_text("utf-8"))
    return [name for name in found if name != "suggestions"]


def test_a_run_logs_its_report(finished):
    client = MlflowClient(tracking_uri(finished.workspace))
    assert "report.html" in [file.path for file in client.list_artifacts(finished.run_id)]
    assert " ".join(sections(finished)) == (
        "stages contributions members duals curves correlations support tuning settings"
    )


def test_one_model_without_folds_has_no_section_that_needs_them(files, workspace):
    params = {"n_factors": 4, "n_epochs": 2}
    run = api.train("biased-svd", params, train=files.train, workspace=workspace, threads=1)
    assert sections(run) == ["members", "settings"]


def test_a_blend_of_stored_members_leaves_their_trials_to_their_own_report(used, finished):
    run = svdstack.blend("first", workspace=used)
    assert set(sections(finished)) ^ set(sections(run)) == {"tuning"}
    assert (run.mlflow_model / "MLmodel").is_file()


def test_a_campaign_shows_its_trials_and_importances(quick, workspace):
    pins = {"biased-svd": {"n_factors": 4, "n_epochs": 4}}
    settings = quick | {"models": ["biased-svd"], "set": pins, "search": None, "trials": 8}
    settings["history"] = None
    run = svdstack.tune(**settings, workspace=workspace)
    assert sections(run) == ["members", "curves", "tuning", "settings"]
    shares = re.findall(r'importance" title="([\d.]+)%"', run.report.read_text("utf-8"))
    assert len(shares) > 1
    assert sum(map(float, shares)) == pytest.approx(100, abs=0.5)


def test_support_is_counted_without_the_fold_and_small_groups_are_merged():
    # Users with one rating are cold when it is held out. The others keep 20 of their 40.
    codes = np.concatenate([np.arange(MIN_GROUP), np.repeat([100, 101], 40), [200, 200]])
    folds = (np.arange(len(codes)) % 2).astype(np.int8)
    errors = np.where(codes < 100, 2, 0.5)
    groups = by_support(support(codes, folds, codes, folds), lambda rows: [errors[rows].mean()])
    assert (groups.labels, groups.rows, groups.scores) == (["0", "1+"], [MIN_GROUP, 82], [[2, 0.5]])


def test_correlations_are_those_of_the_errors():
    truth, error = np.random.default_rng(0).normal(size=(2, 100))
    matrix = correlations([truth + error, truth - error, truth], truth)
    assert matrix[0] == pytest.approx([1, -1, 0])


@pytest.mark.parametrize("values", [(0.8871, 0.913), (0, 0), (3.5, 3.5), (-2e-7, 1e-7), (9, 4e9)])
def test_an_axis_holds_its_values_under_distinct_labels(values):
    axis = Axis.over(values)
    assert axis.low <= min(values) <= max(values) <= axis.high
    assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 6


def test_a_browser_shows_the_scores_and_fetches_nothing(page, finished):
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(finished.report.as_uri())

    assert (requests, complaints) == ([finished.report.as_uri()], [])
    assert page.inner_text("#cv-rmse") == f"{finished.cv_rmse:.4f}"
    ranked = sorted(finished.models, key=lambda member: member.cv_rmse)
    names = page.locator("#members td:first-child").all_inner_texts()
    assert names == ["blend", *(member.name for member in ranked)]
    dots = [dot.bounding_box()["x"] for dot in page.locator("#members .dot.member").all()]
    assert dots == sorted(set(dots))
    curves = [line.bounding_box() for line in page.locator("#curves polyline").all()]
    assert [curve["width"] > 100 for curve in curves] == [True] * len(ranked)


def test_sixteen_members_fit_the_page_and_names_stay_text(page, finished):
    members = [
        finished.models[n % 3].model_copy(
            update={"name": f"a-members-very-very-long-name-{n}", "trials": 0}
        )
        for n in range(16)
    ]
    members[0].name, members[0].params = "<i>", {MARKUP: MARKUP}
    changes = {"name": MARKUP, "notes": [MARKUP], "members": members}
    run = replace(finished, record=finished.record.model_copy(update=changes))
    predictions = [run.member_predictions(member).out_of_fold for member in members]
    holdout = make_task(run.competition(), RMSE).hold_out(run.folds())
    page.set_content(render(run, holdout, predictions, run.predictions().out_of_fold))

    assert page.inner_text("h1") == page.inner_text("li") == MARKUP
    assert "<i>" in page.locator("#members td:first-child").all_inner_texts()
    assert page.locator("img, #typed").count() == 0
    assert page.locator("#correlations td.cool").count() == 16 * 15 // 2
    too_wide = "all => all.filter(e => e.scrollWidth > e.clientWidth).length"
    assert page.eval_on_selector_all("html, section, figure", too_wide) == 0


def test_on_a_phone_nothing_is_cut_off_and_labels_can_be_read(page, finished):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(finished.report.as_uri())
    too_wide = "all => all.filter(e => e.scrollWidth > e.clientWidth).length"
    assert page.eval_on_selector_all("html, section, figure", too_wide) == 0
    heights = "all => all.map(e => e.getBoundingClientRect().height)"
    assert min(page.eval_on_selector_all("svg text", heights)) >= 10
    name = page.locator("#members td:first-child").last
    assert name.evaluate("e => getComputedStyle(e).position") == "sticky"


def test_it_says_what_is_missing_and_counts_only_what_is_rated(quick, files, workspace):
    models = ["svdpp-dual", "bayesian-svdpp"]
    pins = {name: {"n_factors": 4, "n_epochs": 8} for name in models}
    about = pd.DataFrame({"item": range(500), "kind": ["a", "b"] * 250})
    settings = quick | {"models": models, "set": pins, "search": None, "item_features": about}
    report = svdstack.run(**settings, workspace=workspace).report.read_text("utf-8")
    assert "svdpp-dual: no primal" in report
    assert "No panel for bayesian-svdpp: the sampler learns its own penalties" in report
    assert f" {pd.read_csv(files.train)['item'].nunique()} items" in report
    assert "tuning adds" in report


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"study": "begun"}, "the time limit"), ({"inputs": ["svd"]}, "trees"), ({}, "are pinned")],
)
def test_a_member_without_trials_gets_its_own_reason(fields, reason):
    (given,) = _untuned([MemberRecord(name="one", **fields)], set())
    assert reason in given


def test_a_metric_with_no_value_for_a_group_still_gets_its_report(finished, used):
    def on_all_rows(truth, predicted):
        return np.abs(truth - predicted).mean() if len(truth) >= size else np.nan

    size = len(finished.out_of_fold())
    run = svdstack.blend("first", metric=svdstack.Metric("whole", on_all_rows), workspace=used)
    assert "support" in sections(run)
