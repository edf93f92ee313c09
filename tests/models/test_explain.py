"""`explain` accounts for the score that `recommend` gives, and a file holds what that reads."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from model_specimens import rows_with_context
from svdstack import BoostedTrees, InputError, load
from svdstack.arrays import UNBOUNDED
from svdstack.ensemble.stacker import RidgeStacker
from svdstack.models.registry import create

BASKETS = {f"u{n}": ["tea", "milk", "cup"][: 2 + n % 2] for n in range(6)}
BASKETS |= {f"v{n}": ["nail", "saw"] for n in range(4)} | {"ann": ["tea", "nail", "nail"]}
BOUGHT = pd.DataFrame(
    [(user, item) for user, items in BASKETS.items() for item in items], columns=["user", "item"]
)


def effects(table, kind):
    return table[table["kind"] == kind].set_index("name")["effect"]


def total(table):
    return table.loc[table["kind"] != "item", "effect"].sum()


def weighed(shares, *models):
    """An ensemble that is the weighted mean of these estimators, which are named a and b."""
    first, members = models[0].model_, [next(iter(one.model_.members.values())) for one in models]
    scale = UNBOUNDED if first.implicit else first.scale
    stacker = replace(RidgeStacker.of_one(0, 2, scale), shares=np.array(shares))
    return replace(first, members=dict(zip("ab", members, strict=True)), stacker=stacker)


def test_the_item_that_leads_to_it_comes_first_and_its_effect_is_the_loss_without_it():
    model = create("rp3beta").fit(BOUGHT)
    table = model.explain("ann", "milk")
    assert table["kind"].tolist() == ["baseline", "member", "item", "item"]
    assert table["name"].tolist()[2:] == ["tea", "nail"]
    assert table["value"].tolist()[2:] == [1, 2]

    def score(*items):
        lists = model.recommend(history=pd.DataFrame({"user": "new", "item": items}))
        return lists.set_index("item")["score"]["milk"]

    whole = score("tea", "nail", "nail")
    assert total(table) == pytest.approx(whole)
    assert effects(table, "item")["tea"] == pytest.approx(whole)
    assert effects(table, "item")["nail"] == pytest.approx(whole - score("tea"), abs=1e-6)


def test_a_retrievers_effect_is_its_weight_times_its_score():
    model = weighed([0.75, 0.25], create("rp3beta").fit(BOUGHT), create("popularity").fit(BOUGHT))
    best = model.recommend("ann", 1).iloc[0]
    table = model.explain("ann", best["item"])
    members = table[table["kind"] == "member"].set_index("name").loc[["a", "b"]]
    assert (members["value"] > 0).all()
    np.testing.assert_allclose(members["effect"], members["value"] * [0.75, 0.25], rtol=1e-5)
    assert total(table) == pytest.approx(best["score"])


def test_a_rating_is_the_mean_plus_the_members_departures_from_it(small, svdpp, split):
    other, (user, item) = small("biased-svd").fit(*split[:2]), split[2].iloc[0, :2]
    table = weighed([0.6, 0.4], svdpp, other).explain(user, item)
    mean, pair = split[1].mean(), split[2][:1]
    departures = np.ravel([svdpp.predict(pair), other.predict(pair)]) - mean
    assert effects(table, "baseline").item() == pytest.approx(mean)
    np.testing.assert_allclose(
        effects(table, "member")[["a", "b"]], departures * [0.6, 0.4], atol=1e-5
    )


def test_a_ratings_effect_is_what_a_new_user_would_lose_without_it(small, split, name):
    model, (X, y) = small(name, n_epochs=3).fit(*split[:2]), split[:2]
    user = X["user"].iloc[0]
    item = model.recommend(user, 100)["item"].iloc[-1]
    table, theirs = model.explain(user, item), X[X["user"] == user].assign(user="new")
    assert set(effects(table, "item").index) == set(theirs["item"].astype(str))

    def rating(rows):
        return model.fold_in(rows, y[rows.index]).recommend("new", items=item)["rating"].item()

    main = effects(table, "item").index[0]
    lost = rating(theirs) - rating(theirs[theirs["item"].astype(str) != main])
    assert effects(table, "item")[main] == pytest.approx(lost, abs=1e-4)


def test_what_cannot_be_explained_says_why():
    model = create("rp3beta").fit(BOUGHT)
    for user, item, message in [
        ("bob", "milk", "does not know user 'bob'.*fold_in"),
        ("ann", "ink", "does not know item 'ink'"),
        ("ann", "tea", "they have it already"),
        (["ann", "u0"], "saw", "one user to explain, not 2"),
    ]:
        with pytest.raises(InputError, match=message):
            model.explain(user, item)
    rows = rows_with_context([(user, item) for user in range(8) for item in range(user, 9)])
    trees = BoostedTrees(n_epochs=1).fit(rows, 1 + rows["user"] % 5)
    with pytest.raises(InputError, match="reads context"):
        trees.explain(7, 0)
    (rating,) = trees.recommend(7, items=0, allow_missing_columns=True)["rating"]
    assert total(trees.explain(7, 0, allow_missing_columns=True)) == pytest.approx(rating)


def test_a_file_leaves_out_the_members_that_its_lists_do_not_read(tmp_path):
    both = create("popularity").fit(BOUGHT), create("rp3beta").fit(BOUGHT)
    for shares, kept in (([0.0, 1.0], ["b"]), ([0.1, 0.9], ["a", "b"])):
        (model := weighed(shares, *both)).save(tmp_path / "model")
        saved = load(tmp_path / "model")
        assert list(saved.members) == kept
        pd.testing.assert_frame_equal(saved.recommend(), model.recommend(), check_exact=True)
        pairs = BOUGHT.assign(user="ann")
        np.testing.assert_array_equal(saved.predict(pairs), model.predict(pairs))
        assert effects(saved.explain("ann", "milk"), "member").index.sort_values().tolist() == kept
