"""Stages, contributions and suggestions, for every kind of task."""

import json
import re
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from sklearn.base import BaseEstimator, RegressorMixin

import svdstack
from catalogues import catalogue
from impressions import earlier_and_later, make_impressions
from sessions import cut_last, make_sessions
from svdstack.results.report.page import render
from svdstack.results.runs import FinishedRun
from svdstack.results.stages import negligible_loss
from svdstack.results.stored_runs import stored_holdout
from svdstack.results.suggestions import suggestions
from svdstack.services.mlflow_store import tracking_uri
from svdstack.settings.settings import Settings
from svdstack.storage.findings import CandidateQuality
from svdstack.storage.records import Trial, find_run
from svdstack.tasks.diagnostics import examples, history_lengths

MARKUP = '<img src="x.png"> <b id="typed">{{ 1 }}</b>'
HIDDEN = np.random.default_rng(0).uniform(-2, 2, (2, 100, 60))
SMALL = {"n_factors": 4, "n_epochs": 8}
TREES = {"n_epochs": 1, "learning_rate": 0.2, "n_leaves": 4, "reg": 1.0}


class Knows(RegressorMixin, BaseEstimator):
    """Predicts one of the hidden tables. The ratings depend on the first, but not linearly."""

    def __init__(self, table=0):
        self.table = table

    def fit(self, X, y):
        return self

    def predict(self, X):
        return 3 + HIDDEN[self.table, X["user"].astype(int), X["item"].astype(int)]


def ratings():
    rng = np.random.default_rng(1)
    users, items = np.divmod(rng.choice(6_000, 3_000, replace=False), 60)
    in_band = np.abs(np.abs(HIDDEN[0, users, items]) - 1.1) < 0.45
    values = 2.5 + in_band + rng.normal(0, 0.3, 60)[items] + rng.normal(0, 0.3, len(users))
    values[:2] = 1, 5
    planted = [svdstack.Member("planted", Knows(0)), svdstack.Member("useless", Knows(1))]
    return {
        "train": pd.DataFrame({"user": users, "item": items, "rating": values.round(2)}),
        "models": ["biased-svd", *planted, "boosted"],
        "folds": 3,
        "seed": 1,
    }


def labels():
    rows = ratings()["train"]
    rows["rating"] = 1 * (rows["rating"] > 2.8)
    return {"train": rows, "metric": "accuracy", "models": ["biased-svd", "svdpp"], "folds": 2}


def lists():
    rows, items = catalogue()
    rows["rating"] = np.random.default_rng(0).integers(2, 6, len(rows))
    return {
        "train": rows,
        "item_features": items[["item"]].assign(title=items["title"] + " " + MARKUP),
        "liked_from": 3,
        "metric": "ndcg@5",
        "models": ["rp3beta", "popularity", "content", "biased-svd", "boosted"],
        "folds": 2,
    }


def next_items():
    history, answers = cut_last(make_sessions(100, first=9_000, seed=1))
    data = {"train": make_sessions(700), "test_history": history, "test": answers}
    return data | {"metric": "mrr@5", "in_order": True, "models": ["covisitation", "popularity"]}


def groups():
    train, test = earlier_and_later(make_impressions(600))
    data = {"train": train, "candidates": test, "group": "impression", "metric": "ndcg@5"}
    return data | {"models": ["rp3beta", "popularity", "boosted"], "folds": 2}


KINDS = {kind.__name__: kind for kind in (ratings, labels, lists, next_items, groups)}


def name_of(member):
    return getattr(member, "name", member)


def run_without(kind, dropped, workspace):
    settings = KINDS[kind]() | {"trials": 0, "threads": 1, "save_model": False}
    models = [member for member in settings["models"] if name_of(member) != dropped]
    pins = {"biased-svd": SMALL, "svdpp": SMALL, "boosted": TREES}
    pins = {name: pins[name] for name in pins if name in models}
    return svdstack.run(**settings | {"models": models, "set": pins}, workspace=workspace)


@pytest.fixture(scope="module")
def runs(new_workspace):
    """Gives a kind's run, and its report as it was before any contributions were measured."""
    made = {}

    def of(kind):
        if kind not in made:
            run = run_without(kind, None, new_workspace())
            made[kind] = run, run.report.read_text("utf-8")
        return made[kind]

    return of


def droppable(report):
    return re.search(r'id="droppable">(.*?)<', report)[1].split(", ")


def test_a_member_that_matters_only_through_the_trees_is_told_from_a_useless_one(runs, command):
    run, quick_report = runs("ratings")
    members = {member.name: member for member in run.models}
    for name in ("planted", "useless"):
        assert abs(members[name].weight_before_trees) < 0.05
        assert abs(members[name].linear_loss) < 0.001
    assert members["planted"].tree_share > 0.5 > 0.05 > members["useless"].tree_share
    assert droppable(quick_report) == ["useless"]

    found = run.contributions().set_index("model")
    assert found.loc["planted", "lost_without"] > 0.1 > 5 * found.loc["planted", "noise"]
    assert abs(found.loc["useless", "lost_without"]) < 0.01
    assert found.loc["planted", "verdict"] == "helps" != found.loc["useless", "verdict"]
    assert found.loc["boosted", "lost_without"] == pytest.approx(run.record.stages[-1].gain)
    assert found.loc["biased-svd", "seconds"] == members["biased-svd"].seconds
    report = run.report.read_text("utf-8")
    assert "lost without it" in report
    assert {"useless", "planted"} & {*droppable(report)} == {"useless"}

    asked = "contributions", run.name, "--workspace", run.workspace.root
    stored = json.loads(command(*asked, "--json").stdout)["members"]
    assert [row["lost_without"] for row in stored] == found["lost_without"].tolist()
    assert re.search(r"planted .* helps", command(*asked).stdout)
    logged = MlflowClient(tracking_uri(run.workspace)).get_run(run.run_id).data.metrics
    assert logged["lost_without.planted"] == found.loc["planted", "lost_without"]


def test_the_luck_of_the_trees_draws_is_not_put_down_to_a_useless_member(runs):
    settings = ratings() | {"trials": 0, "threads": 1, "save_model": False}
    settings["set"] = {"biased-svd": SMALL, "boosted": TREES}
    verdicts = pd.DataFrame(
        svdstack.run(**settings | {"seed": seed}, workspace=runs("ratings")[0].workspace.root)
        .contributions()
        .set_index("model")["verdict"]
        for seed in range(4)
    )
    assert set(verdicts["planted"]) == {"helps"}
    assert sum(verdicts["useless"] == "within noise") >= 3  # A 95% interval misses now and then.


@pytest.mark.parametrize(
    ("kind", "dropped"),
    [
        ("ratings", "planted"),
        ("lists", "content"),
        ("next_items", "covisitation"),
        ("groups", "rp3beta"),
    ],
)
def test_a_contribution_is_what_a_run_without_the_member_loses(runs, kind, dropped):
    run, _ = runs(kind)
    found = run.contributions().set_index("model").loc[dropped]
    fewer = run_without(kind, dropped, run.workspace.root)
    lost = run.record.metric.gain(fewer.cv_score, run.cv_score)
    assert found["lost_without"] == pytest.approx(lost, abs=1e-6)
    gap = svdstack.compare(fewer, run).cv
    from_the_seed = found["noise"] - (gap.high - gap.low) / 2
    if kind == "next_items":  # It has no trees.
        assert from_the_seed == pytest.approx(0, abs=1e-6)
    else:
        assert from_the_seed > 0
    assert fewer.contributions()["model"].nunique() == len(run.models) - 1


@pytest.mark.parametrize(
    ("kind", "baseline", "later"),
    [
        ("ratings", "best constant", "ridge trees"),
        ("labels", "best constant", "ridge decision_rule"),
        ("lists", "overall popularity", "ridge trees"),
        ("next_items", "overall popularity", "ridge"),
        ("groups", "overall popularity", "ridge trees"),
    ],
)
def test_the_stages_lead_from_the_baseline_to_the_score(runs, kind, baseline, later, command):
    run, _ = runs(kind)
    first, best, *rest = stages = run.record.stages
    assert (first.label, " ".join(stage.stage for stage in rest)) == (baseline, later)
    single = next(member for member in run.best_first if not member.inputs)
    assert (best.label, best.cv_score) == (f"{single.name} alone", single.cv_score)
    assert rest[-1].cv_score == run.cv_score
    assert run.stages()["adds"].sum() == pytest.approx(run.record.gain_over("baseline"))

    asked = "leaderboard", run.name, "--workspace", run.workspace.root
    assert re.search(rf"{baseline} +{first.cv_score:.4f}", command(*asked).stdout)
    assert json.loads(command(*asked, "--json").stdout)["stages"] == [*map(dict, stages)]
    logged = MlflowClient(tracking_uri(run.workspace)).get_run(run.run_id).data.metrics
    slug = run.record.metric.slug
    assert all(logged[f"stage.{one.stage}.cv_{slug}"] == one.cv_score for one in stages)
    assert not [name for name in logged if name.startswith(("average", "plain", "weighted"))]
    assert any(name.startswith("weight.") for name in logged) == ("trees" not in later)


def test_the_baselines_are_right(runs):
    scores = {kind: runs(kind)[0].record.stages[0].cv_score for kind in KINDS}
    assert scores["ratings"] == pytest.approx(ratings()["train"]["rating"].std(ddof=0), abs=1e-5)
    share = labels()["train"]["rating"].mean()
    assert scores["labels"] == pytest.approx(max(share, 1 - share))
    for kind in ("next_items", "groups"):  # That member also damps repeats, and fades by age.
        popular = next(one for one in runs(kind)[0].models if one.name == "popularity")
        assert scores[kind] == pytest.approx(popular.cv_score, abs=0.05)


def test_recall_is_given_by_retriever_and_together(runs):
    run, _ = runs("lists")
    together, (fewer,) = run.record.candidates, [m for m in run.models if m.name == "content"]
    assert together.recall == pytest.approx(run.models[-1].candidate_recall)
    assert run.cv_score < together.best_score <= 1
    without = run_without("lists", "content", run.workspace.root).record.candidates
    assert fewer.unique_recall == pytest.approx(together.recall - without.recall, abs=1e-6)
    assert runs("groups")[0].record.candidates is None


def test_an_example_shows_a_sessions_start_and_its_next_item(runs):
    run, _ = runs("next_items")
    (holdout, _), data = stored_holdout(run), run.competition()
    sessions = make_sessions(700).astype(str).groupby("session")["item"].agg(list)
    found = examples(holdout, run.predictions().out_of_fold)
    for one in found:
        so_far = [*data.items.decode(one.history[::-1]), *data.items.decode(one.answers)]
        assert sessions[data.users.labels[one.user]][: len(so_far)] == so_far
        assert one.score == pytest.approx(np.sum((one.listed == one.answers) / np.arange(1, 6)))
    assert found[0].score > found[-1].score
    assert set(history_lengths(holdout)) == {*range(2, 8)}  # as the test's histories are


@pytest.mark.parametrize("kind", ["lists", "next_items", "groups"])
def test_a_report_that_is_sent_away_has_no_users_lists(runs, kind):
    run, report = runs(kind)
    holdout, members = stored_holdout(run)
    sent = render(run, holdout, [*members.values()], run.predictions().out_of_fold, with_data=False)
    assert ("<bdi>" in report, "<bdi>" in sent, "typed" in sent) == (True, False, False)
    assert "Score by length of history" in sent


def test_in_a_browser_every_kind_fits_and_titles_stay_text(runs, page):
    too_wide = "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.id)"
    for kind in KINDS:
        run, quick_report = runs(kind)
        for report in (quick_report, run.report.read_text("utf-8")):
            page.set_content(report)
            for width in (1200, 390):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.eval_on_selector_all("html, section, figure", too_wide) == []
        assert page.locator("#stages td:nth-child(2)").last.inner_text() == f"{run.cv_score:.4f}"
        assert page.locator("img, #typed").count() == 0
        if kind == "lists":
            assert MARKUP in page.inner_text("#examples li")


def test_a_run_that_was_recorded_without_stages_opens_and_is_measured(used, command):
    path = used / "mlruns/runs/first/run.json"
    record = json.loads(path.read_text())
    new = {"stages", "candidates", "suggestions", "droppable", "linear_loss", "contribution"}
    record["members"] = [{k: v for k, v in m.items() if k not in new} for m in record["members"]]
    path.write_text(json.dumps({k: v for k, v in record.items() if k not in new}))
    assert "stage" not in command("leaderboard", "first", "--workspace", used).stdout.split()
    assert command("contributions", "first", "--workspace", used).status == 0
    assert "lost without it" in path.with_name("report.html").read_text("utf-8")


@pytest.fixture
def edited(finished, used):
    """A copy of the quick run, with nothing to suggest until a test changes its record."""
    run = FinishedRun.of(find_run(replace(finished.workspace, root=used), "first"))
    for member in run.models:
        member.curve, member.droppable = [], False
    return run


def test_suggestions_are_measured_few_and_can_be_pasted(edited, quick, command, monkeypatch):
    settings = Settings.of(quick)
    assert suggestions(edited, settings, {}) == []

    best, kept, slow = edited.best_first
    best.curve = [(4, 1.0), (6, 0.9), (8, 0.9 - 5 * negligible_loss(edited.record))]
    assert suggestions(edited, settings, {}) == []  # Any SGD fit ends like that.

    best.curve, slow.droppable, slow.seconds = [(4, 1.0), (6, 0.9), (8, 0.8)], True, 1_000.0
    trials = [Trial(n, {}, "complete", 1 - n / 100, [], 1.0) for n in range(8)]
    edited.record.suggestions = found = suggestions(edited, settings, {kept.name: trials})
    epochs, more_trials, fewer = found
    assert epochs.arguments == ["--set", f"{best.name}.n_epochs=16"]
    assert (more_trials.arguments, "0.0200" in more_trials.reason) == (["--trials", "16"], True)
    assert "--threads 1" in edited.command(fewer)
    edited.save()
    monkeypatch.chdir(edited.workspace.root.parent)
    shown = command("leaderboard", "first", "--workspace", edited.workspace.root).stdout
    assert shown.endswith(f"{fewer.reason}\n  {edited.command(fewer)}\n")

    def pasted(suggestion):
        done = command(*shlex.split(edited.command(suggestion))[1:], "--json")
        return find_run(edited.workspace, json.loads(done.stdout)["name"])

    smaller = pasted(fewer)
    assert [m.cv_score for m in smaller.best_first] == [best.cv_score, kept.cv_score]
    assert smaller.record.timings.fits == 0
    assert {m.name: m.params["n_epochs"] for m in pasted(epochs).models}[best.name] == 16

    in_python = Settings.of(quick, {"train": pd.read_csv(quick["train"])})
    (only,) = suggestions(edited, in_python, {})
    assert edited.command(only) == "svdstack contributions first --workspace used"


@pytest.mark.parametrize(("recall", "flags"), [(0.3, [["--preset", "default"]]), (0.8, [])])
def test_low_recall_suggests_more_retrievers(edited, files, recall, flags):
    edited.record.candidates = CandidateQuality(recall=recall, per_list=50, best_score=recall)
    found = suggestions(edited, Settings.of({"train": files.train, "preset": "fast"}), {})
    assert [one.arguments for one in found] == flags


def test_trees_that_hurt_get_a_command_that_blends_without_them(runs, command):
    run, _ = runs("lists")
    *_, ridge, trees = run.record.stages
    (suggestion, *_) = run.record.suggestions
    assert f"{-trees.gain:.4f} better without the trees" in suggestion.reason
    done = command(*shlex.split(run.command(suggestion))[1:], "--json")
    assert json.loads(done.stdout)["cv_score"] == pytest.approx(ridge.cv_score)


def test_a_blend_takes_over_nothing_that_was_measured_among_other_members(runs):
    run, _ = runs("ratings")
    run.contributions()
    fewer = svdstack.blend(run, models="useless")
    (member,) = fewer.models
    assert (member.contribution, member.droppable, member.tree_share) == (None, False, None)
    assert fewer.table()["weight"][0] == member.weight
    assert fewer.contributions()["verdict"].tolist() == ["needed"]
