"""What every model promises, checked for every model."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import root_mean_squared_error as rmse
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

from svdstack import BiasedSVD, DivergenceError, InputError, load
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.kernels.threads import usable_threads
from svdstack.models.parameters import Choice
from svdstack.models.registry import create

SGD = ["svd", "rsvd", "biased-svd", "asvd", "svdpp", "time-svdpp"]


def test_a_dual_is_its_primal_on_the_transposed_data(name, small, split, demo):
    X, y, X_test, _ = split
    X_t, test_t, history_t = (
        rows.rename(columns={"user": "item", "item": "user"}) for rows in (X, X_test, demo.history)
    )
    history, history_t = (demo.history, history_t) if small(name).reads_history else (None, None)
    dual = small(f"{name}-dual").fit(X, y, history=history)
    primal = small(name).fit(X_t, y, history=history_t)
    np.testing.assert_allclose(dual.predict(X_test), primal.predict(test_t), atol=1e-5)


def test_threads_do_not_change_the_bits_and_seeds_do(name, small, split, monkeypatch):
    monkeypatch.setattr("svdstack.models.estimator.usable_threads", int)  # even on one core
    X, y, X_test, _ = split
    one, two, other = (
        small(name, **params).fit(X, y).predict(X_test)
        for params in ({}, {"n_jobs": 2}, {"random_state": 1})
    )
    assert one.tobytes() == two.tobytes() != other.tobytes()


@pytest.mark.parametrize(
    "rescale",
    [
        lambda y: y,
        lambda y: (y - 1) * 250,
        lambda y: (y - 3) * 5,
        lambda y: -y,
        lambda y: 1000 + y / 100,
        lambda y: np.where(y == 5, 650, 1),
    ],
    ids=["1 to 5", "0 to 1000", "-10 to 10", "negative", "far from zero", "mostly 1"],
)
def test_defaults_beat_the_mean_on_any_scale(name, small, split, rescale):
    X, y, X_test, y_test = split
    y, y_test = rescale(y), rescale(y_test)
    predictions = small(name).fit(X, y).predict(X_test)
    assert rmse(y_test, predictions) < rmse(y_test, np.full(len(y_test), y.mean()))
    assert np.float32(y.min()) <= predictions.min() <= predictions.max() <= np.float32(y.max())


def test_new_users_and_items_get_what_is_known(name, small, split):
    X, y, _, _ = split
    model = small(name).fit(X, y)
    means = y.groupby(X["item"]).agg(["mean", "size"]).query("size > 30")["mean"]
    rows = [
        ["new", means.idxmax()],
        ["new", means.idxmin()],
        ["new", "newer"],
        [X["user"][0], "newer"],
    ]
    liked, disliked, both, new_item = model.predict(rows, allow_missing_columns=True)
    assert liked > both > disliked
    assert both == pytest.approx(y.mean(), abs=0.45)
    assert new_item == pytest.approx(y[X["user"] == X["user"][0]].mean(), abs=0.6)
    assert model.predict(X[:0]).shape == (0,)


def test_a_saved_model_predicts_the_same(name, small, split, tmp_path):
    X, y, X_test, _ = split
    model = small(f"{name}-dual").fit(X, y)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").predict(X_test), model.predict(X_test))


def test_the_defaults_lie_in_the_search_space(name, tiny):
    model = create(name)
    model.check_params()
    space = model.search_space(tiny)
    assert bool(space) != name.startswith("bayesian")  # Those learn their own penalties.
    for param, values in space.items():
        default = getattr(model, param)
        assert (
            default in values.options
            if isinstance(values, Choice)
            else values.low <= default <= values.high
        )


def test_two_ratings_are_enough(name, small):
    model = small(name).fit([["a", "x", 5], ["b", "y", 5]], [1, 2])
    low, between, high = model.predict([["a", "x"], ["a", "y"], ["b", "y"]])
    assert low < between < high


@pytest.mark.parametrize("model", [*SGD, "autoencoder"])
def test_divergence_names_the_learning_rate(model, small, split):
    with pytest.raises(DivergenceError, match="learning_rate=500"):
        small(model, learning_rate=500).fit(*split[:2])


@pytest.mark.parametrize("model", ["svd", "rsvd", "biased-svd"])
def test_the_batch_solver_is_about_as_good_as_sgd(model, small, split):
    X, y, X_test, y_test = split
    batch, sgd = (
        rmse(y_test, small(model, solver=solver).fit(X, y).predict(X_test))
        for solver in ("batch", "sgd")
    )
    assert sgd != batch < 1.08 * sgd


def test_early_stopping_ends_a_fit_that_overfits(small, tiny):
    epochs = []
    model = small("svd", n_epochs=500, lr_decay=1.0, early_stopping=True)
    model.train(tiny, lambda epoch, *_: epochs.append(epoch))
    assert 5 < len(epochs) < 200
    epochs.clear()
    model.set_params(early_stopping=False).train(tiny, lambda epoch, *_: epochs.append(epoch))
    assert len(epochs) == 500


def test_watching_a_fit_does_not_change_it(name, small, tiny):
    watched = small(name).train(tiny, lambda epoch, total, snapshot: snapshot())
    pairs = tiny.ratings.pairs
    np.testing.assert_array_equal(watched.predict(pairs), small(name).train(tiny).predict(pairs))


def test_scikit_learn_drives_them(small, split):
    X, y, X_test, _ = split
    model, folds = small("svdpp"), KFold(2, shuffle=True, random_state=0)
    assert cross_val_score(model, X, y, cv=folds).min() > 0.2
    search = GridSearchCV(model, {"reg": np.array([0.05, 50.0])}, cv=folds).fit(X.to_numpy(), y)
    assert search.best_params_ == {"reg": 0.05}
    with pytest.raises(NotFittedError):
        clone(search.best_estimator_).predict(X_test)


def test_the_columns_are_counted_and_named_as_in_scikit_learn(small, split):
    X, y = split[:2]
    model = small("svd", n_epochs=1)
    assert not hasattr(model, "n_features_in_")
    assert model.fit(X, y).feature_names_in_.tolist() == ["user", "item", "timestamp"]
    assert model.n_features_in_ == 3
    pairs = X[["user", "item"]]
    for unnamed in (
        pairs.to_numpy(),
        pairs.to_numpy().tolist(),
        pairs.set_axis(["user", 1], axis=1),
    ):
        assert model.fit(unnamed, y).n_features_in_ == 2
        assert not hasattr(model, "feature_names_in_")


def test_threads_stay_within_the_limit_that_joblib_finds(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # It counts like a container's quota.
    assert [usable_threads(n_jobs) for n_jobs in (None, -1, -5, 8)] == [1, 1, 1, 1]


def test_a_second_fit_starts_afresh(small, split):
    X, y, X_test, _ = split
    model = small("svdpp")
    np.testing.assert_array_equal(model.fit(X, y).predict(X_test), model.fit(X, y).predict(X_test))


def test_ids_are_text_but_whole_numbers_are_one_id():
    ids = ["007", "7", "NA", "null", "12345678901234567890"]
    X = pd.DataFrame({"user": [*ids, "196"] * 2, "item": ["242"] * 6 + ["243"] * 6})
    model = BiasedSVD(n_factors=2).fit(X, [1, 2, 3, 4, 5, 6] * 2)
    assert len(set(model.predict(X[:6]))) == 6
    asked = [X[5:6], [[196, 242]], np.array([[196.0, 242.0]]), [["196.0", "242"]]]
    assert len({model.predict(rows)[0] for rows in asked}) == 1


def test_times_may_be_seconds_milliseconds_or_dates(small, split):
    X, y, X_test, _ = split
    model, seconds = small("time-svdpp").fit(X, y), X_test["timestamp"]
    dates = pd.to_datetime(seconds, unit="s")
    assert (model.predict(X_test.assign(timestamp=seconds + 1e7)) != model.predict(X_test)).any()
    for times in (seconds * 1000, dates, dates.astype(str)):
        np.testing.assert_array_equal(
            model.predict(X_test.assign(timestamp=times)), model.predict(X_test)
        )


@pytest.mark.parametrize(
    ("params", "X", "y", "message"),
    [
        ({"n_factors": 10**6}, [[1, 1]], [3], "n_factors=1000000.*1024"),
        ({"learning_rate": -1}, [[1, 1]], [3], "learning_rate=-1"),
        ({"solver": "adam"}, [[1, 1]], [3], "solver='adam'"),
        ({}, [[1, 1], [1, 2]], [3, np.nan], "row 2 is nan"),
        ({}, [[1, 1], [None, 2]], [3, 4], "row 2: the user is empty"),
        ({}, [[1, 1]], [3, 4], "1 rows and 2 ratings"),
        ({}, [[1, 1, 1, 1]], [3], "4 columns"),
        ({}, [[1, 1, "soon"]], [3], "'soon'"),
    ],
)
def test_bad_arguments_are_named(params, X, y, message):
    with pytest.raises(InputError, match=message):
        BiasedSVD(**params).fit(X, y)


def test_a_misspelt_model_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'svdpp-dual'"):
        create("svd++-dual")


@pytest.mark.parametrize("dual", [False, True])
@pytest.mark.parametrize("model", ["svdpp", "asvd", "bayesian-svdpp", "knn"])
def test_one_huge_user_and_many_tiny_ones_take_linear_memory(model, dual, small):
    rng = np.random.default_rng(0)
    users = np.concatenate([np.zeros(50_000, int), np.repeat(np.arange(1, 150_001), 2)])
    items = np.concatenate([np.arange(50_000), rng.integers(50_000, size=300_000)])
    ratings = rng.integers(1, 6, len(users)).astype(np.float32)
    data = Dataset(Ratings(Pairs(*np.int32([users, items])), ratings), 150_001, 50_000)
    estimator = small(model, n_epochs=1, dual=dual)
    tracemalloc.start()
    estimator.train(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * estimator.memory(len(users), data.n_users, data.n_items) + 30e6 < 1e9


@pytest.mark.parametrize("convert", [pl.from_pandas, pl.LazyFrame, pa.table])
def test_polars_and_arrow_give_what_pandas_does(convert, small, split):
    X, y, X_test, _ = split
    expected = small("time-svdpp").fit(X, y).predict(X_test)
    model = small("time-svdpp").fit(convert(X.assign(rating=y).reset_index(drop=True)))
    np.testing.assert_array_equal(model.predict(convert(X_test.reset_index(drop=True))), expected)


def test_predict_goes_by_column_names(small, split):
    X, y, X_test, y_test = split
    model = small("time-svdpp").fit(X, y)
    shuffled = X_test.assign(rating=y_test, Id=range(len(y_test))).iloc[:, ::-1]
    renamed = shuffled.rename(columns={"user": "userId", "item": "movieId", "timestamp": "time"})
    for frame in (shuffled, renamed):
        np.testing.assert_array_equal(model.predict(frame), model.predict(X_test))
    with pytest.raises(InputError, match="No user and no item of X is known"):
        model.predict(X_test.assign(user=X_test["user"] + 9000, item=X_test["item"] + 9000))


def test_ratings_left_in_x_are_not_taken_for_times(small, demo):
    with pytest.raises(InputError, match="is the ratings"):
        small("time-svdpp").fit(demo.train[["user", "item", "rating"]], demo.train["rating"])


def test_a_few_rows_get_the_time_unit_of_the_training_rows(small, split):
    X, y = split[0].assign(timestamp=split[0]["timestamp"] - split[0]["timestamp"].min()), split[1]
    model, early = small("time-svdpp").fit(X, y), X["timestamp"] < 1e5
    assert early.any()
    np.testing.assert_array_equal(model.predict(X[early]), model.predict(X)[early])


def test_ratings_given_in_one_sitting_do_not_drift_away(small, split):
    X, y, X_test, y_test = split
    minutes = np.random.default_rng(0).uniform(0, 300, len(X))
    model = small("bayesian-svdpp").fit(X.assign(timestamp=1e9 + minutes), y)
    now, later = (
        rmse(y_test, model.predict(X_test.assign(timestamp=1e9 + wait))) for wait in (0, 3e6)
    )
    assert later < 1.1 * now


def test_early_stopping_waits_for_the_burn_in(small, tiny):
    epochs = []
    model = small("bayesian-svdpp", n_epochs=100, burn_in=0.5, early_stopping=True)
    model.train(tiny, lambda epoch, *_: epochs.append(epoch))
    assert 50 < len(epochs) < 100
