"""Whole runs on interactions: lists, and yes or no on given pairs."""

import json

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from sklearn.tree import ExtraTreeRegressor

import svdstack
from svdstack import InputError
from svdstack.data.synthetic import make_demo, make_shop
from svdstack.flows.api import train as train_one

TREES = {"n_epochs": 1, "learning_rate": 0.1, "n_leaves": 6}
QUICK = {
    "models": ["slim", "item-knn-dual", "als", "popularity", "boosted"],
    "set": {"als": {"n_factors": 16}, "boosted": TREES},
    "trials": 2,
    "threads": 1,
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Settings. The test file has the answers, and a user who is new."""
    folder, (train, test) = tmp_path_factory.mktemp("shop"), make_shop(500, 400)
    train.to_csv(folder / "train.csv", index=False)
    pd.concat([test, test[:1].assign(user=999)]).to_csv(folder / "test.csv", index=False)
    return {"train": folder / "train.csv", "test": folder / "test.csv", "metric": "map@10", **QUICK}


@pytest.fixture(scope="module")
def run(shop, new_workspace):
    return svdstack.run(**shop, workspace=new_workspace(), name="lists")


def pairs_in(run):
    lists = pd.read_csv(run.submission, dtype=str)
    pairs = lists.assign(item=lists.pop("items").str.split()).explode("item", ignore_index=True)
    return pairs.astype("str")


def test_every_user_gets_new_items_that_beat_popularity(run, shop, command):
    listed, (train, test) = (
        pairs_in(run),
        (pd.read_csv(shop[r], dtype=str) for r in ("train", "test")),
    )
    assert listed["user"].unique().tolist() == test["user"].unique().tolist()
    assert (listed.groupby("user")["item"].nunique() == 10).all()
    assert listed["item"].isin(train["item"]).all()
    assert listed.merge(train).empty
    assert run.cold_rows == len(set(test["user"]) - set(train["user"])) > 0

    members = {member.name: member for member in run.models}
    assert run.test_score > 1.15 * members["popularity"].test_score
    assert run.record.candidate_recall > members["slim"].candidate_recall > 0.3
    assert (run.cv_rmse, members["slim"].trials) == (None, 2)
    said = command("score", run.submission, shop["test"], "--metric", "map@10", "--json")
    assert json.loads(said.stdout)["score"] == pytest.approx(run.test_score)
    report = run.report.read_text("utf-8")
    assert all(words in report for words in ("coverage", "what users chose"))


def test_answers_and_threads_change_no_byte_and_a_repeat_trains_nothing(run, shop, workspace):
    users = pd.read_csv(shop["test"])[["user"]].drop_duplicates()
    blind = svdstack.run(**shop | {"test": users, "threads": 2}, workspace=workspace)
    assert (blind.test_score, blind.submission.read_bytes()) == (None, run.submission.read_bytes())
    assert svdstack.run(**shop, workspace=workspace).record.timings.fits == 0


def test_the_model_file_and_the_mlflow_model_give_the_submission(run):
    listed = pairs_in(run)
    users = listed[["user"]].drop_duplicates()
    saved = svdstack.load(run.model_file).recommend(users["user"])
    served = mlflow.pyfunc.load_model(str(run.mlflow_model)).predict(users)
    for lists in (saved, served):
        assert lists[["user", "item"]].to_numpy().tolist() == listed.to_numpy().tolist()


def test_the_effects_of_members_that_work_through_the_trees_add_up_to_the_score(run):
    model = svdstack.load(run.model_file)
    for _, user, item, score in model.recommend(5, 2).itertuples():
        effects = model.explain(user, item).set_index(["kind", "name"])["effect"]
        assert effects.drop("item").sum() == pytest.approx(score, abs=1e-6)
        assert effects["member"].drop("boosted", errors="ignore").max() > 0


def test_a_member_that_the_model_file_leaves_out_can_still_be_blended(workspace):
    """With two kinds of user who share no item, popularity has nothing to add."""
    rows = [(user, user % 2 * 10 + n) for user in range(10) for n in range(4)]
    settings = {"metric": "map@2", "models": ["slim", "popularity"], "trials": 0, "threads": 1}
    train = pd.DataFrame(rows, columns=["user", "item"])
    run = svdstack.run(train=train, **settings, workspace=workspace)
    assert list(svdstack.load(run.model_file).members) == ["slim"]
    other = svdstack.blend(run, models=["popularity"])
    assert list(svdstack.load(other.model_file).members) == ["popularity"]
    for path in run.workspace.cached_files():
        path.unlink()
    assert svdstack.blend(run, models=["popularity"]).model_file is None


def test_a_saved_model_serves_new_users_chosen_items_and_similar_ones(run, shop, command, save):
    def recommend(*flags):
        said = command("recommend", run.model_file, *flags, "--json")
        return [row["item"] for row in json.loads(said.stdout)["recommendations"]]

    theirs, train = recommend("--user", 5), pd.read_csv(shop["train"])
    assert recommend("--user", 5, "--item", theirs[6], "--item", theirs[2]) == theirs[2:7:4]
    double = save(train[train["user"] == 5].assign(user="ann").to_csv(index=False))
    assert len({*recommend("--ratings", double)} & {*theirs}) >= 7
    assert command("recommend", run.model_file, "--user", "ann").status == 2
    assert recommend("--user", "ann", "--fallback") == recommend("--user", 999)
    similar = command("similar", run.model_file, "--item", theirs[0], "-n", 3).stdout.split()
    assert (similar[0], len(similar)) == ("item,similarity", 4)


def test_candidates_come_as_frames(run):
    asked, held = run.test_predictions(), run.out_of_fold()
    listed = asked.dropna(subset="blend").sort_values("blend", kind="stable")
    by_user = listed.groupby("user")["item"].agg(list)
    assert by_user.to_dict() == pairs_in(run).groupby("user")["item"].agg(list).to_dict()
    assert held["rating"][held["blend"] <= 3].mean() > 2 * held["rating"].mean()


def test_blend_and_compare(run, command):
    assert svdstack.blend(run).submission.read_bytes() == run.submission.read_bytes()
    with pytest.raises(InputError, match="boosted scored the candidates of other retrievers"):
        svdstack.blend(run, models="popularity,boosted")
    poor = svdstack.blend(run, models="popularity", name="poor")
    said = command("compare", "poor", "lists", "--workspace", run.workspace.root, "--json")
    gap = json.loads(said.stdout)["test"]
    assert 0 < gap["low"] < gap["gap"] == pytest.approx(run.test_score - poor.test_score)
    shorter = svdstack.blend(run, metric="ndcg@5")
    assert (pairs_in(shorter).groupby("user").size() == 5).all()
    with pytest.raises(InputError, match="lists"):
        svdstack.blend(run, metric="rmse")


def test_train_tune_seeds_and_a_time_limit(shop, workspace):
    data = {key: shop[key] for key in ("train", "test", "metric")} | {"workspace": workspace}
    alone = train_one("als", {"n_factors": 16}, **data, seeds=2, save=workspace / "als")
    saved = svdstack.load(alone.model_file).recommend(pairs_in(alone)["user"].unique())
    assert saved["item"].tolist() == pairs_in(alone)["item"].tolist()
    assert svdstack.tune(**data, models="rp3beta", trials=2).models[0].cv_score > 0
    hurried = svdstack.run(**shop | data, time_limit=0.1)
    assert (pairs_in(hurried).groupby("user").size() == 10).all()
    with pytest.raises(InputError, match="it predicts ratings"):
        svdstack.run(**data, models="svdpp")


def test_a_shop_where_people_buy_again(workspace):
    train, test = make_shop(500, 400, again=0.5)
    settings = {"train": train, "test": test, "metric": "map@10", "workspace": workspace}
    settings |= {"models": ["slim", "repeat", "boosted"], "trials": 0}
    again = svdstack.run(**settings, set={"boosted": TREES})
    with pytest.raises(InputError, match=r"repeat cannot be used.*--allow-seen"):
        svdstack.run(**settings, allow_seen=False)
    never = svdstack.run(**settings | {"models": "slim"}, allow_seen=False)
    assert pairs_in(never).merge(train.astype(str)).empty
    assert again.test_score > 2 * never.test_score
    assert any("seen items are allowed" in note for note in again.record.notes)


def test_ratings_inform_lists_of_what_is_liked(workspace):
    demo = make_demo(600, 120, ratings_per_user=40)
    test = demo.solution.assign(timestamp=demo.test["timestamp"])
    settings = {"train": demo.train, "test": test, "metric": "ndcg@10", "liked_from": 4}
    settings |= {"trials": 0, "folds": 2, "workspace": workspace}
    plain = svdstack.run(**settings, models="slim")
    pins = {"svdpp.n_factors": 8, "boosted": TREES}
    run = svdstack.run(**settings, models="slim,svdpp,boosted", set=pins)
    assert run.test_score > 1.1 * plain.test_score
    assert run.models[2].inputs == ["slim", "svdpp"]
    saved = svdstack.load(run.model_file).recommend(pairs_in(run)["user"].unique())
    assert saved["item"].tolist() == pairs_in(run)["item"].tolist()


def test_a_users_regressor_scores_candidates_under_several_seeds(small_demo, workspace):
    trees = svdstack.Member(
        "trees",
        make_pipeline(
            OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
            ExtraTreeRegressor(max_depth=4),
        ),
    )
    settings = {
        "train": small_demo.train[["user", "item", "rating"]],
        "metric": "ndcg@5",
        "liked_from": 4,
    }
    run = svdstack.run(
        **settings, models=["rp3beta", trees], seeds=2, trials=0, folds=2, workspace=workspace
    )
    assert (pairs_in(run).groupby("user").size() == 5).all()
    assert run.model_file is None


def test_given_pairs(workspace, command, tmp_path):
    rows, rng = make_shop(500, 400)[0][["user", "item"]], np.random.default_rng(0)
    true = rows.sample(frac=0.1, random_state=0)
    false = true.assign(item=rng.choice(rows["item"].unique(), len(true)))
    test = pd.concat([true.assign(label=1), false.assign(label=0)], ignore_index=True)
    test = test.drop_duplicates(["user", "item"]).sample(frac=1, random_state=0)
    settings = {"train": rows.drop(true.index), "implicit": True, "workspace": workspace, **QUICK}
    settings |= {"metric": "accuracy", "positive_share": 0.5, "folds": 2}
    run = svdstack.run(**settings, test=test)
    assert run.test_score == pytest.approx(run.cv_score, abs=0.06)
    assert run.test_score > 0.68
    assert any("drawn evenly" in note for note in run.record.notes)
    chosen = pd.read_csv(run.submission).groupby("user")["rating"].agg(["sum", "size"])
    assert ((2 * chosen["sum"] - chosen["size"]).abs() <= 1).all()

    test[["user", "item"]].to_csv(pairs := tmp_path / "pairs.csv", index=False)
    assert command("predict", run.model_file, pairs, "--out", tmp_path / "out.csv").status == 0
    blind = svdstack.run(**settings, test=pairs).submission
    assert (tmp_path / "out.csv").read_text() == run.submission.read_text() == blind.read_text()
    probabilities = svdstack.blend(run, metric="logloss")
    assert pd.read_csv(probabilities.submission)["rating"].between(0, 1, inclusive="neither").all()
    assert probabilities.test_score < 0.6
    one_member = {"models": "als", "set": {"als.n_factors": 16}, "trials": 0}
    one_member |= {"metric": "auc", "positive_share": None}
    seeded = svdstack.run(**settings | one_member, test=pairs, seeds=2)
    saved = svdstack.load(seeded.model_file).predict(test[["user", "item"]])
    assert saved == pytest.approx(pd.read_csv(seeded.submission)["rating"], abs=1e-4)
    with pytest.raises(InputError, match="no ratings to predict"):
        svdstack.run(train=rows, test=pairs, implicit=True, workspace=workspace)


def test_the_demo(command, workspace):
    said = command("demo", "--metric", "map@10", "--models", "slim", "--workspace", workspace)
    assert said.status == 0
    assert all(
        words in said.stdout for words in ("test MAP@10", "candidates' recall", "demo sessions")
    )
