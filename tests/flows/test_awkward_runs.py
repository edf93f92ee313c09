"""Runs with new users, history, long lists, and members that do not belong together."""

import numpy as np
import pandas as pd
import pytest

import svdstack
from fitting import folds_of
from svdstack import InputError
from svdstack.data.candidates import ItemFilter
from svdstack.data.queries import Histories
from svdstack.data.synthetic import make_shop
from svdstack.ensemble.members import Role
from svdstack.features.rating_statistics import RatingFeatures
from svdstack.features.target_encoding import ITEM, USER
from svdstack.flows import preparing
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.metrics.registry import find_metric
from svdstack.models.retrievers.repeat import Repeat
from svdstack.tasks.task import make_task


@pytest.fixture(scope="module")
def rows():
    return make_shop(150, 200)[0]


@pytest.fixture
def run(workspace):
    def launch(train, **settings):
        quick = {"metric": "map@5", "models": "slim,rp3beta", "trials": 0, "folds": 2, "threads": 1}
        return svdstack.run(train=train, workspace=workspace, **quick | settings)

    return launch


def listed(done):
    lists = pd.read_csv(done.submission, dtype=str)
    pairs = lists.assign(item=lists.pop("items").str.split()).explode("item", ignore_index=True)
    return pairs.astype(int)


@pytest.mark.parametrize("known", [[], [1]])
@pytest.mark.parametrize("timed", [False, True])
def test_new_users_get_lists_and_others_are_validated_on(run, rows, known, timed):
    test = pd.DataFrame({"user": [*known, *range(900, 940)]})
    done = run(rows, test=test, ignore_times=not timed)
    lists = listed(done)
    assert lists["user"].tolist() == test["user"].repeat(5).tolist()
    assert lists["item"].iloc[-5] == rows["item"].value_counts(sort=False).idxmax()
    assert len(done.predictions().out_of_fold) > 50
    saved = svdstack.load(done.model_file).recommend(test["user"], n=5)
    assert saved["item"].astype(int).tolist() == lists["item"].tolist()


def test_lapsed_users_get_lists_of_their_own(run, rows):
    lapsed = rows[(rows["user"] > 20) | (rows["timestamp"] < rows["timestamp"].median())]
    done = run(lapsed, test=pd.DataFrame({"user": range(1, 21)}))
    assert listed(done).groupby("user")["item"].first().nunique() > 5
    assert any("other users' lists are scored" in note for note in done.record.notes)


def test_runs_for_other_test_users_are_not_ranked_together(run, rows, workspace):
    folds = rows.assign(fold=np.arange(len(rows)) % 2)[["user", "item", "fold"]]
    settings = {"models": "popularity", "folds": None, "fold_file": folds}
    first, second = (
        run(rows, test=pd.DataFrame({"user": range(start, 150, 2)}), **settings) for start in (1, 2)
    )
    assert first.record.digests["folds"] == second.record.digests["folds"]
    assert svdstack.compare(first, second).cv is None
    assert svdstack.leaderboard(workspace)["folds"].tolist() == [1, 2]


def test_one_item_is_refused_for_that_reason(run):
    with pytest.raises(InputError, match="only one item"):
        run(pd.DataFrame({"user": range(40), "item": 7}))


@pytest.mark.parametrize("liked", [False, True])
def test_history_is_learnt_from_and_seen(run, rows, liked):
    is_history = (rows["user"] <= 10) | (np.arange(len(rows)) % 2 == 0)
    train, history, settings = rows[~is_history], rows[is_history], {}
    if liked:
        train = train.assign(rating=np.arange(len(train)) % 5 + 1)
        settings = {"liked_from": 3, "models": "slim,svdpp", "set": {"svdpp.n_factors": 4}}
    test = rows[["user"]].drop_duplicates()
    done = run(train, test=test, history=history, **settings)
    lists = listed(done)
    assert lists.merge(rows).empty
    assert lists[lists["user"] <= 10].groupby("user")["item"].first().nunique() > 3
    saved = svdstack.load(done.model_file).recommend(test["user"], n=5)
    assert saved["item"].astype(int).tolist() == lists["item"].tolist()
    again = run(
        train, test=test, history=history, folds=None, fold_file=done.folds_file, **settings
    )
    assert len(listed(again)) == len(lists)


def test_a_liked_rating_is_no_return():
    rows = pd.DataFrame({"user": np.arange(20).repeat(3), "item": [1, 2, 2] * 20})
    rows["rating"] = [5, 1, 1] * 20
    data = load_competition(rows, options=ReadOptions(liked_from=4, allow_seen=True), lists=1)
    counts = make_task(data, find_metric("map@1")).training_data(Role.RETRIEVER)
    asked = Histories(counts.ratings, data.n_items).queries(np.int32([0]))
    top = Repeat(loyalty=2).train(counts).top(asked, 1, ItemFilter())
    assert data.items.decode(top.items[0]).tolist() == ["2"]


def test_named_trees_with_too_little_to_learn_from_are_refused(run, rows):
    with pytest.raises(InputError, match="boosted cannot be used"):
        run(rows[:150], models="rp3beta,boosted")


def test_a_preset_uses_a_side_table(small_demo, workspace):
    table = pd.DataFrame({"item": small_demo.train["item"].unique()})
    table["genre"] = np.where(np.arange(len(table)) % 2, "a", "b")
    settings = {"preset": "fast", "folds": 2, "workspace": workspace}
    done = svdstack.run(train=small_demo.train[:1_500], item_features=table, **settings)
    assert "bayesian-svdpp" in [member.name for member in done.models]


def test_a_blend_matches_items_by_id(run, rows):
    def proposed(done):
        return {*done.test_predictions().iloc[:, :3].itertuples(index=False, name=None)}

    table = pd.DataFrame({"item": [*rows["item"].unique(), *range(1_000, 1_100)]})
    table["genre"] = [f"genre {n % 40}" for n in range(len(table))]
    forwards = run(rows, item_features=table, models="content", name="forwards")
    assert (listed(forwards)["item"] >= 1_000).any()
    others = (
        run(rows, item_features=table[::-1], models="content,slim"),
        run(rows, models="rp3beta"),
    )
    for other, name in zip(others, ("forwards.content", "content"), strict=True):
        assert proposed(svdstack.blend(other, forwards, models=name)) == proposed(forwards)
    assert listed(svdstack.blend(workspace=forwards.workspace.root)).merge(rows).empty


def test_a_blend_of_long_lists_is_no_worse_than_its_best_member(run, rows):
    done = run(rows[["user", "item"]], metric="recall@120", set={"rp3beta.n_neighbours": 5})
    assert done.cv_score >= max(member.cv_score for member in done.models)
    saved = svdstack.load(done.model_file).recommend(n=120)
    assert saved["item"].astype(int).tolist() == listed(done)["item"].tolist()


def test_long_lists_are_scored_for_fewer_users_or_refused(run, monkeypatch):
    many = make_shop(1_500, 1_200)[0][["user", "item"]]
    data = load_competition(many, lists=1_000)
    assert (
        1_000
        < len(make_task(data, find_metric("recall@1000")).hold_out(folds_of(data)).lists)
        < 1_400
    )
    monkeypatch.setattr(preparing, "available_memory", lambda: 200_000_000)
    with pytest.raises(InputError, match="lists of 1,000 items needs about"):
        run(many, metric="recall@1000")


def test_in_sample_predictions_are_refused_and_honest_ones_are_not(finished, files, used):
    train, test = pd.read_csv(files.train), pd.read_csv(files.test)[["user", "item"]]
    folds, rng = pd.read_csv(finished.folds_file), np.random.default_rng(0)
    ours = finished.out_of_fold()["blend"], finished.test_predictions()["blend"]

    def blend(out_of_fold, test_rows):
        theirs = folds.assign(rating=out_of_fold), test.assign(rating=test_rows)
        return svdstack.blend("first", members={"theirs": theirs}, workspace=used)

    errors = train["rating"] - ours[0]
    noise = [rng.normal(0, errors.std() / 2, len(side)) for side in ours]
    assert blend(ours[0] + noise[0], ours[1] + noise[1]).models[-1].weight < 0.2
    with pytest.raises(InputError, match="own training rows"):
        blend(ours[0] + errors / 2 + noise[0], ours[1] + noise[1])
    with pytest.raises(InputError, match="as far on the test rows"):
        blend(ours[0] + errors / 5 + noise[0], ours[1] + noise[1] / 3)


def test_a_bare_blend_keeps_to_the_latest_runs_context(reviews, workspace):
    settings = {"train": reviews[0], "test": reviews[1], "trials": 0, "folds": 2}
    settings |= {"workspace": workspace, "models": "boosted"}
    settings["set"] = {"boosted": {"n_epochs": 1, "n_leaves": 4}}
    placed = svdstack.run(**settings, context="place", name="placed")
    plain = svdstack.run(**settings, context=False, name="plain")
    assert [member.name for member in svdstack.blend(workspace=workspace).models] == ["boosted"]
    assert len(svdstack.blend(placed, plain).models) == 2


def test_in_order_gives_test_rows_the_time_features_of_held_out_ones(small_demo):
    train = small_demo.train[["user", "item", "rating"]].sort_values("user", kind="stable")
    test = small_demo.test[["user", "item"]]
    data = load_competition(train, test, options=ReadOptions(in_order=True))
    held, shares = folds_of(data).held_out(0), []
    sides = (data.ratings.take(~held), data.ratings.pairs.take(held)), (data.ratings, data.test)
    for known, asked in sides:
        features = dict(
            RatingFeatures(known, ((USER,), (ITEM,)), np.float32([5])).features(
                asked, np.zeros(len(asked), np.float32)
            )
        )
        shares.append(np.mean(features["user: count within the same second"] > 0))
    assert shares == [0, 0]


def test_a_retriever_refuses_history(rows):
    with pytest.raises(InputError, match="Add its rows to X"):
        svdstack.SLIM().fit(rows[::2], history=rows[1::2])


def test_the_test_score_goes_by_grades_as_that_of_score_does(run, rows):
    test = rows[::5][["user", "item"]].drop_duplicates()
    train = rows.drop(rows.index[::5])
    graded = test.assign(relevance=np.arange(len(test)) % 4)
    done = run(train, test=graded, metric="ndcg@5", models="slim")
    scores = [
        svdstack.score(done.submission, answers, "ndcg@5").score
        for answers in (graded, test[graded["relevance"] > 0])
    ]
    assert done.test_score == pytest.approx(scores[0])
    assert done.test_score != pytest.approx(scores[1])
