"""Folding in users whom the model already knows."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error as rmse

from svdstack import InputError, load
from svdstack.data.columns import Column
from svdstack.data.interactions import Pairs

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(scope="module")
def blend():
    """Several members under a stacker."""
    return load(FORMATS / "model-1.svdstack")


def rows_of(blend, at):
    pairs = blend.ratings.pairs.take(at)
    ids = {"user": blend.users.decode(pairs.users), "item": blend.items.decode(pairs.items)}
    return pd.DataFrame(ids | {"timestamp": pairs.times}), blend.ratings.values[at]


@pytest.mark.parametrize("suffix", ["", "-dual"])
def test_known_users_move_only_with_news(name, suffix, small, split):
    X, y, X_test, y_test = split
    late = X.groupby("user").cumcount() == 7
    model = small(name + suffix).fit(X[~late], y[~late])
    before = model.predict(X_test)
    assert model.fold_in(X[~late], y[~late]).predict(X_test).tobytes() == before.tobytes()

    folded = model.fold_in(X[late], y[late])
    assert 0 < rmse(before, folded.predict(X_test)) < 0.12
    assert rmse(y_test, folded.predict(X_test)) < rmse(y_test, before) + 0.002
    assert rmse(y[late], folded.predict(X[late])) < rmse(y[late], model.predict(X[late]))


def test_a_rating_changed_by_a_hair_moves_its_user_by_a_hair(small, split):
    X, y, X_test, _ = split
    model, first = small("bayesian-svdpp").fit(X, y), ~X["user"].duplicated()
    folded = model.fold_in(X[first], y[first] - 0.01)
    assert len(folded.ratings) == len(X)
    assert 0 < np.abs(folded.predict(X_test) - model.predict(X_test)).max() < 0.01


def test_in_a_blend_nobody_moves_but_those_with_news(blend, tmp_path):
    X, y = rows_of(blend, slice(None))
    before, moved = blend.predict(X), (X["user"] == X["user"][0]).to_numpy()
    assert blend.stacker
    assert blend.fold_in(X, y).predict(X).tobytes() == before.tobytes()

    given = pd.concat([X, X[:20].assign(user="somebody")])
    folded = blend.fold_in(given, [3 + (y[0] == 3), *y[1:], *[2] * 20])
    folded.save(tmp_path / "folded")
    after = load(tmp_path / "folded").predict(X)
    assert after.tobytes() == folded.predict(X).tobytes()
    assert after[~moved].tobytes() == before[~moved].tobytes()
    assert (after[moved] != before[moved]).any()


@pytest.mark.filterwarnings("error")
def test_the_ratings_keep_their_times_and_context(blend, tmp_path):
    pairs, size = blend.ratings.pairs, len(blend.ratings)
    context = {
        "place": Column("category", pd.Categorical(np.where(pairs.items % 2, "home", "work"))),
        "price": Column("number", pairs.items.astype(np.float32)),
    }
    pairs = Pairs(pairs.users, pairs.items, pairs.times, context)
    rich = replace(blend, ratings=replace(blend.ratings, pairs=pairs))
    X = rows_of(blend, slice(2))[0].assign(user="somebody")
    rich.fold_in(X[["user", "item"]][:1], [4]).fold_in(X[1:], [2]).save(tmp_path / "folded")
    kept = load(tmp_path / "folded").ratings.pairs
    np.testing.assert_array_equal(kept.times, [*pairs.times, np.nan, pairs.times[1]])
    for name, column in context.items():
        values = kept.context[name].values
        assert (pd.factorize(values[:size])[0] == pd.factorize(column.values)[0]).all()
        assert pd.isna(values[size:]).tolist() == [True, True]


def test_a_rating_of_an_item_that_no_member_knows_is_kept(blend, tmp_path):
    wider = replace(blend, items=blend.items.extend(["only in the test file"])[0])
    wider.fold_in([["somebody", "only in the test file"]], [4]).save(tmp_path / "folded")
    offered = load(tmp_path / "folded").recommend("somebody", n=1000)["item"]
    assert sorted(offered) == sorted(blend.items.labels)


@pytest.mark.parametrize("ratings", [[2, 3, 999], [4, 6, 10], [0, 0.4, 1]])
def test_ratings_from_another_scale_are_refused(ratings, blend):
    X = rows_of(blend, slice(3))[0].assign(user="somebody")
    with pytest.raises(InputError, match="outside that scale"):
        blend.fold_in(X, ratings)


def test_repeated_ratings_are_kept_if_training_kept_them(small, split):
    X, y = (pd.concat([part, part[:200]], ignore_index=True) for part in split[:2])
    model, theirs = small("biased-svd").fit(X, y), X["user"] == X["user"][0]
    assert X[theirs].duplicated().any()
    folded = model.fold_in(X[theirs].assign(user="twin"), y[theirs])
    assert len(folded.ratings) == len(X) + theirs.sum()
    assert len(model.fold_in(X, y).ratings) == len(X)
