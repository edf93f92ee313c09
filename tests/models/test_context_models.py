"""The models that read context: boosted trees and the ridge on text."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import root_mean_squared_error as rmse

from svdstack import BiasedSVD, BoostedTrees, InputError, TextRidge, load
from svdstack.models.trees import export, grow, round_to_quantiles


def test_exported_trees_predict_as_scikit_learns_do():
    """If this fails, its private attributes have moved: see `export` in models/trees.py."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(2_000, 4)).astype(np.float32)
    table[rng.random(table.shape) < 0.2] = np.nan
    y = np.nan_to_num(table[:, 0], nan=3) * (table[:, 1] > 0) + np.isnan(table[:, 2])
    booster = HistGradientBoostingRegressor(max_iter=30).fit(table, y)
    stages = list(booster.staged_predict(table))
    for n_trees in (7, 30):
        ours = y.mean() + export(booster, n_trees).total(table)
        np.testing.assert_allclose(ours, stages[n_trees - 1], atol=1e-5)
    assert not export(booster, 0).total(table).any()
    assert export(booster, 30).gains.argmin() == 3


def test_trees_grown_on_rounded_values_send_the_exact_ones_the_same_way():
    rng = np.random.default_rng(0)
    exact = rng.lognormal(size=(5_000, 3)).astype(np.float32)
    exact[:, 2] = np.where(exact[:, 2] > 2, np.nan, exact[:, 2].round())
    round_to_quantiles(rounded := exact.copy())
    assert len(np.unique(rounded[:, 0])) == 255
    np.testing.assert_array_equal(rounded[:, 2], exact[:, 2])
    booster, y = HistGradientBoostingRegressor(), np.log(exact[:, 0] / exact[:, 1])
    grow(booster, 50, rounded, y, rng.random(len(y)))
    np.testing.assert_array_equal(booster.predict(exact), booster.predict(rounded))
    assert rmse(y, booster.predict(exact)) < 0.2 * y.std()


def test_each_epoch_adds_a_hundred_trees():
    users, items = np.divmod(np.arange(3_000), 50)
    rows = pd.DataFrame({"user": users, "item": items, "price": np.sin(np.arange(3_000) ** 2)})
    ratings = rows["price"] + np.random.default_rng(0).normal(0, 0.7, len(rows))
    for n_epochs in (1, 3):
        model = BoostedTrees(n_epochs=n_epochs, learning_rate=0.005).fit(rows, ratings)
        (fitted,) = model.model_.members.values()
        assert len(fitted.trees.roots) == 100 * n_epochs


@pytest.fixture(scope="module")
def errors(reviews):
    def error(model, *context):
        (train, test), columns = reviews, ["user", "item", *context]
        return rmse(
            test["rating"], model.fit(train[columns], train["rating"]).predict(test[columns])
        )

    return error


def test_trees_find_what_a_place_does_to_each_user(errors):
    model = BoostedTrees()
    assert errors(model, "place") < 0.9 * min(
        errors(BoostedTrees()), errors(BiasedSVD(n_factors=8))
    )
    (fitted,) = model.model_.members.values()
    assert next(iter(fitted.importances())).startswith("user × place")


def test_the_ridge_reads_words_and_pairs_of_words(errors, reviews):
    model = TextRidge()
    assert errors(model, "review") < 0.9 * errors(BiasedSVD(n_factors=8))
    start = reviews[1]["review"][0].split(".")[0]
    texts = [f"{start}. It is {words}." for words in ("awful", "not good", "good", "superb")]
    assert (np.diff(model.predict(reviews[1].iloc[[0] * 4].assign(review=texts))) > 0).all()
    with pytest.raises(InputError, match="needs a column of text"):
        errors(TextRidge(), "place")


@pytest.mark.parametrize("dual", [False, True])
@pytest.mark.parametrize("kind", [BoostedTrees, TextRidge])
def test_a_saved_one_predicts_the_same_and_refuses_a_missing_column(kind, dual, reviews, tmp_path):
    train, test = reviews
    model = kind(dual=dual).fit(train.drop(columns="rating"), train["rating"])
    model.save(tmp_path / "model")
    saved = load(tmp_path / "model")
    assert np.array_equal(saved.predict(test), model.predict(test))
    assert np.array_equal(saved.predict(test[7:8]), model.predict(test)[7:8])
    with pytest.raises(InputError, match="review"):
        saved.predict(test.drop(columns="review"))
    assert len(saved.recommend(0, n=3, allow_missing_columns=True)) == 3


def test_the_body_and_the_title_can_be_read_alone(reviews):
    train, test = (rows.assign(headline=rows["review"].str[-22:]) for rows in reviews)
    X, y = train.drop(columns="rating"), train["rating"]
    for texts, read, unread in (("body", "review", "headline"), ("title", "headline", "review")):
        model = TextRidge(texts=texts).fit(X, y)
        assert np.array_equal(model.predict(test.assign(**{unread: "awful"})), model.predict(test))
        assert model.predict(test.assign(**{read: "awful"})).mean() < model.predict(test).mean()
    with pytest.raises(InputError, match="two columns of text"):
        TextRidge(texts="title").fit(X.drop(columns="headline"), y)


@pytest.mark.parametrize("n_features", [2, None])
def test_trees_can_keep_to_their_strongest_features(n_features):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(24_000, 6)), columns=[*"abcdef"])
    rows.insert(0, "item", rng.integers(300, size=len(rows)))
    rows.insert(0, "user", np.arange(len(rows)) // 3)
    rows = rows.drop_duplicates(["user", "item"])
    y = 3 + np.sign(rows["c"]) + (rows["f"] > 1) + rng.normal(0, 0.3, len(rows))
    model = BoostedTrees(n_features=n_features, n_epochs=1, learning_rate=0.2)
    model.fit(rows[:22_000], y[:22_000])
    (fitted,) = model.model_.members.values()
    assert (set(fitted.importances()) == {"c", "f"}) == (n_features == 2)
    assert rmse(y[22_000:], model.predict(rows[22_000:])) < 0.35
