"""Whole runs that put candidates in order, learn from events, or keep to given items."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

import svdstack
from impressions import earlier_and_later, make_impressions, make_shop
from svdstack import InputError

TRAIN, TEST = earlier_and_later(make_impressions(1_200))
ASKED = TEST.drop(columns="clicked")
TREES = {"n_epochs": 1, "learning_rate": 0.2, "n_leaves": 4}
QUICK = {"trials": 0, "threads": 1, "folds": 2}
LOGGED = QUICK | {
    "group": "impression",
    "metric": "ndcg@5",
    "models": ["rp3beta", "svdpp-dual", "boosted"],
    "set": {"boosted": TREES, "svdpp-dual": {"n_factors": 4, "n_epochs": 4}},
}
SHOP, BOUGHT = make_shop()
EVENTS = QUICK | {
    "target_event": "buy",
    "metric": "ndcg@5",
    "split": "user-latest",
    "models": ["repeat", "rp3beta", "boosted"],
    "set": {"boosted": TREES},
}


def lists_in(run):
    lists = pd.read_csv(run.submission, dtype=str, keep_default_na=False)
    return dict(zip(lists.iloc[:, 0], lists.iloc[:, 1].str.split(), strict=True))


def lists_of(frame, key):
    return frame.astype(str).groupby(key, sort=False)["item"].agg(list).to_dict()


def by_group(score, rows, scores):
    groups = rows.assign(score=scores).groupby("impression")
    return np.mean([score(group["clicked"], group["score"]) for _, group in groups])


@pytest.fixture(scope="module")
def run(new_workspace):
    return svdstack.run(train=TRAIN, candidates=TEST, **LOGGED, workspace=new_workspace())


@pytest.fixture(scope="module")
def model(run):
    return svdstack.load(run.model_file)


@pytest.fixture(scope="module")
def shop_run(new_workspace):
    return svdstack.run(train=SHOP, test=BOUGHT, **EVENTS, workspace=new_workspace())


def test_young_items_come_first_and_validation_foretells_the_score(run, model):
    assert run.test_score > 0.75 > 0.68 > run.models[0].test_score
    assert run.cv_score == pytest.approx(run.test_score, abs=0.05)
    expected = by_group(lambda y, s: ndcg_score([y], [s], k=5), TEST, model.predict(ASKED))
    assert run.test_score == pytest.approx(expected, abs=0.005)  # It averages over ties.
    scored = svdstack.score(run.submission, TEST[["impression", "item", "clicked"]], "ndcg@5")
    assert scored.score == pytest.approx(run.test_score)
    assert list(lists_in(run)) == TEST["impression"].unique().tolist()


def test_the_saved_model_gives_the_runs_order_in_every_way(run, model, command, save, tmp_path):
    assert lists_of(model.rank(ASKED), "group") == lists_in(run)
    out = tmp_path / "again.csv"
    command("predict", run.model_file, save(ASKED.to_csv(index=False)), "--out", out)
    assert out.read_bytes() == run.submission.read_bytes()
    served = mlflow.pyfunc.load_model(str(run.workspace.root / run.record.mlflow_model))
    np.testing.assert_array_equal(served.predict(ASKED), model.predict(ASKED))
    assert svdstack.blend(run).submission.read_bytes() == run.submission.read_bytes()
    assert len(model.recommend(3, n=4)) == 4
    with pytest.raises(InputError, match="trained with 'slot', which these rows lack"):
        model.rank(ASKED.drop(columns="slot"))


def test_the_trees_of_a_blend_find_their_members_under_new_names(run):
    pins = {"rp3beta.n_neighbours": 5, "svdpp-dual.n_factors": 4, "boosted.n_epochs": 1}
    settings = LOGGED | {"set": pins, "name": "other", "workspace": run.workspace.root}
    other = svdstack.run(train=TRAIN, candidates=TEST, **settings)
    renamed = svdstack.blend(run, other, models=[f"other.{one.name}" for one in other.models])
    expected = svdstack.load(other.model_file).predict(ASKED)
    for blended in (renamed, svdstack.blend(renamed)):
        np.testing.assert_array_equal(svdstack.load(blended.model_file).predict(ASKED), expected)


def test_groups_users_and_items_that_the_model_never_met_are_ordered_alike(model):
    unseen = ~ASKED["item"].isin(TRAIN["item"])
    renamed = ASKED.assign(item=ASKED["item"].mask(unseen, "x" + ASKED["item"]))
    renamed["impression"] += "x"
    np.testing.assert_array_equal(model.predict(renamed), model.predict(ASKED))


def test_the_order_of_the_files_and_the_answers_change_nothing(run, workspace):
    train, test = (rows.sample(frac=1, random_state=0) for rows in (TRAIN, TEST))
    test = test.assign(clicked=test["clicked"].to_numpy()[::-1])
    again = svdstack.run(train=train, candidates=test, **LOGGED, workspace=workspace)
    assert (lists_in(again), again.cv_score) == (lists_in(run), run.cv_score)
    assert again.test_score < run.test_score - 0.1


@pytest.mark.parametrize("flag", ["test_pairs", "later_rows"])
def test_the_rows_that_are_turned_off_change_no_groups_scores(run, model, flag):
    settings = LOGGED | {flag: False, "workspace": run.workspace.root}
    strict = svdstack.load(svdstack.run(train=TRAIN, candidates=TEST, **settings).model_file)
    is_early = ASKED["timestamp"] < ASKED["timestamp"].median()
    kept = is_early if flag == "later_rows" else ~is_early
    np.testing.assert_array_equal(strict.predict(ASKED[kept]), strict.predict(ASKED)[kept])
    assert (model.predict(ASKED[kept]) != model.predict(ASKED)[kept]).any()


def test_gauc_takes_the_test_file_and_scores_nothing_on_noise(workspace):
    train, test = earlier_and_later(make_impressions(1_600, signal=False))
    settings = LOGGED | {"metric": "gauc", "workspace": workspace}
    done = svdstack.run(train=train, test=test, **settings)
    assert max(done.test_score, done.cv_score, *(m.cv_score for m in done.models)) < 0.545
    scores = svdstack.load(done.model_file).predict(test.drop(columns="clicked"))
    assert done.test_score == pytest.approx(by_group(roc_auc_score, test, scores), abs=0.01)
    answers = test.loc[test["clicked"] > 0, ["impression", "item"]]
    assert svdstack.score(done.submission, answers, "gauc").score == pytest.approx(done.test_score)


def test_grades_are_learnt_and_scored_as_gains(workspace):
    rows = make_impressions(500)
    rows["clicked"] = rows["slot"].map({"top": 3, "side": 1, "foot": 0})
    train, test = (
        part.rename(columns={"clicked": "relevance"}) for part in earlier_and_later(rows)
    )
    done = svdstack.run(train=train, candidates=test, context="slot", **LOGGED, workspace=workspace)
    assert min(done.cv_score, done.test_score) > 0.995
    assert done.models[0].test_score < 0.85


def test_a_test_history_reaches_its_own_users_groups_alone(workspace):
    """Users click again what they have just read, which only their history tells."""

    def read_before(rows):
        clicks = rows.loc[rows["clicked"] > 0, ["user", "item", "timestamp"]]
        return clicks.assign(timestamp=clicks["timestamp"] - 60)

    train, test = earlier_and_later(make_impressions(700, signal=False))
    is_drawn = train["impression"].str.endswith(("1", "2"))
    train, test = train[~is_drawn], train[is_drawn]
    files = {"history": read_before(train), "test_history": read_before(test)}
    done = svdstack.run(train=train, candidates=test, **files, **LOGGED, workspace=workspace)
    model, asked = svdstack.load(done.model_file), test.drop(columns="clicked")
    assert done.test_score > 0.9
    assert lists_of(model.rank(asked, files["test_history"]), "group") == lists_in(done)
    own, all_of_them = (
        model.rank(asked, rows).query("user == '7'")["score"].tolist()
        for rows in (files["test_history"].query("user == 7"), files["test_history"])
    )
    assert own == all_of_them


def test_with_no_logged_negatives_they_are_drawn_and_tuning_goes_by_the_order(workspace):
    rng = np.random.default_rng(0)
    users = rng.integers(300, size=4_000)
    rows = pd.DataFrame({"user": users, "item": 5 * rng.integers(60, size=4_000) + users % 5})
    rows = rows.drop_duplicates()
    true = rows.groupby("user").tail(1)
    false = pd.DataFrame({"user": true["user"].repeat(19)})
    false["item"] = (
        5 * np.tile(np.arange(19), len(true)) * 3
        + (false["user"] + rng.integers(1, 5, len(false))) % 5
    )
    settings = QUICK | {"models": ["rp3beta", "boosted"], "set": {"boosted": TREES}, "trials": 2}
    files = {"train": rows.drop(true.index), "candidates": pd.concat([true, false]), "test": true}
    done = svdstack.run(**files, **settings, metric="mrr@20", workspace=workspace)
    assert any("1 in 20 of the held-out pairs are true" in note for note in done.record.notes)
    assert done.test_score > 0.8 > done.cv_score > 0.3
    assert {len(items) for items in lists_in(done).values()} == {20}
    assert lists_of(svdstack.load(done.model_file).rank(files["candidates"]), "user") == lists_in(
        done
    )


def test_a_cart_leads_to_the_purchase_and_only_a_purchase_makes_an_item_seen(shop_run):
    assert shop_run.test_score > 0.7
    lists = pd.Series(lists_in(shop_run)).explode().rename("item").rename_axis("user").reset_index()
    touched = lists.astype(int).merge(SHOP)["action"].value_counts()
    assert "buy" not in touched
    assert touched["cart"] > 1.9 * 400


def test_a_saved_model_takes_a_history_of_events(shop_run, command, save):
    model = svdstack.load(shop_run.model_file)
    assert lists_of(model.recommend(n=5), "user") == lists_in(shop_run)
    theirs = SHOP[SHOP["user"] == 5].assign(user="ann")
    expected = lists_in(shop_run)["5"]
    assert model.recommend(history=theirs, n=5)["item"].tolist() == expected
    assert model.fold_in(theirs).recommend("ann", 5)["item"][0] in expected
    said = command(
        "recommend", shop_run.model_file, "--history", save(theirs.to_csv(index=False)), "-n", 5
    )
    assert [line.split(",")[1] for line in said.stdout.split()[1:]] == expected
    with pytest.raises(InputError, match="no column with kinds of event such as 'buy'"):
        model.recommend(history=theirs.drop(columns="action"))


def test_events_ignore_the_tests_order_and_answers_and_score_nothing_on_noise(
    shop_run, new_workspace
):
    changed = BOUGHT[::-1].assign(item=BOUGHT["item"].to_numpy())
    again = svdstack.run(train=SHOP, test=changed, **EVENTS, workspace=new_workspace())
    assert lists_in(again) == lists_in(shop_run)
    train, test = make_shop(signal=False)
    noise = svdstack.run(train=train, test=test, **EVENTS, workspace=new_workspace())
    by_chance = np.sum(1 / np.log2(np.arange(2, 7))) / 150
    assert max(noise.cv_score, noise.test_score) < by_chance + 0.025


def test_split_keeps_the_events(tmp_path):
    files = svdstack.split(SHOP, tmp_path, metric="map@5", target_event="buy").paths
    train, solution = (pd.read_csv(files[name]) for name in ("train", "solution"))
    counts = train["event"].value_counts() + pd.Series({"buy": len(solution), "cart": 0, "view": 0})
    assert counts.to_dict() == SHOP["action"].value_counts().to_dict()


@pytest.mark.parametrize("how", ["--by random", "--by next", "--by new-users", "--horizon 1d"])
def test_split_keeps_each_group_whole(how, command, save, tmp_path):
    out, rows = tmp_path / "local", save(TRAIN.to_csv(index=False))
    assert command("split", rows, "--group", "impression", "--out", out, *how.split()).status == 0
    names = "train", "test", "sample_submission", "solution"
    files = {name: out / f"{name}.csv" for name in names}
    train, test, _, solution = map(pd.read_csv, files.values())
    assert list(test) == ["group", "user", "item", "timestamp", "slot"]
    assert not {*train["group"]} & {*test["group"]}
    both = pd.concat([train, test.assign(rating=solution["rating"])])
    assert len(both.merge(TRAIN.rename(columns={"clicked": "rating"}))) == len(both) == len(TRAIN)
    assert both["group"].nunique() == TRAIN["impression"].nunique()
    scored = svdstack.score(files["sample_submission"], files.pop("solution"), "ndcg@5")
    assert 0.4 < scored.score < 0.7
    assert svdstack.inspect(**files, group="group", metric="ndcg@5").rows == len(train)


def test_split_refuses_groups_with_no_labels(tmp_path):
    with pytest.raises(InputError, match="--group needs labels"):
        svdstack.split(ASKED, tmp_path, group="impression")


def test_lists_hold_only_the_allowed_items_even_if_those_are_fewer_than_k(workspace):
    rows, allowed = SHOP[["user", "item"]].drop_duplicates(), pd.DataFrame({"item": [3, 4, 5, 999]})
    done = svdstack.run(
        train=rows,
        candidates=allowed,
        models="rp3beta",
        metric="map@5",
        **QUICK,
        workspace=workspace,
    )
    had = rows.astype(str).groupby("user")["item"].agg(set)
    assert all(
        {*items} == {"3", "4", "5", "999"} - had[user] for user, items in lists_in(done).items()
    )
    assert lists_of(svdstack.load(done.model_file).recommend(n=5), "user") == lists_in(done)
