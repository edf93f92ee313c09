"""The models find what was planted in the data."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error as rmse

from fitting import folds_of
from svdstack import BayesianSVDPlusPlus, InputError
from svdstack.io.loading import load_competition

NOISE = 0.2


@pytest.fixture(scope="module")
def planted():
    """(X, y, X_test, noiseless y_test) from three factors, with 30% of the cells rated."""
    rng = np.random.default_rng(0)
    truth = 3 + 0.6 * rng.normal(size=(200, 3)) @ rng.normal(size=(3, 150))
    pairs = rng.permutation(np.argwhere(truth < np.inf))
    X, X_test = pairs[:9000], pairs[9000:11000]
    return X, truth[*X.T] + rng.normal(0, NOISE, len(X)), X_test, truth[*X_test.T]


@pytest.mark.parametrize(
    ("model", "params", "bound"),
    [
        ("svd", {"n_epochs": 60, "lr_decay": 0.98}, 1),
        ("rsvd", {"reg": 0.01}, 1),
        ("biased-svd", {"reg": 0.01}, 1),
        ("biased-svd", {"reg": 0.01, "solver": "batch", "n_epochs": 100, "learning_rate": 0.01}, 1),
        ("svdpp", {"reg": 0.01, "learning_rate": 0.04}, 1),
        ("bayesian-svdpp", {"n_epochs": 60}, 0.5),
        ("asvd", {}, 2),
        (
            "autoencoder",
            {"n_factors": 16, "n_epochs": 60, "learning_rate": 0.03, "decoder_reg": 2},
            2.2,
        ),
    ],
)
def test_planted_factors_are_recovered(planted, small, model, params, bound):
    X, y, X_test, truth = planted
    assert truth.std() > 4 * NOISE
    assert rmse(truth, small(model, **params).fit(X, y).predict(X_test)) < bound * NOISE


@pytest.mark.parametrize("model", ["asvd", "svdpp", "bayesian-svdpp"])
def test_an_informative_history_helps(model, small, split, demo):
    X, y, X_test, y_test = split
    blind, told = (small(model).fit(X, y, history=h).predict(X_test) for h in (None, demo.history))
    assert rmse(y_test, told) < rmse(y_test, blind) - 0.003


@pytest.mark.parametrize("model", ["time-svdpp", "time-svdpp-dual", "bayesian-svdpp"])
def test_day_effects_and_drift_are_found(model, small, planted):
    X, y, _, _ = planted
    rng = np.random.default_rng(1)
    days = rng.integers(4, size=len(X)) * 100
    y = (
        y
        + rng.normal(0, 0.7, (200, 301))[X[:, 0], days]
        + rng.normal(0, 0.003, 150)[X[:, 1]] * days
    )
    timed = np.column_stack([X, 1e9 + 86_400 * days])
    strong = (
        {"learning_rate": 0.04, "init_scale": 0.05, "time_rate": 0.5, "time_shrinkage": 3.0}
        if "time" in model
        else {}
    )
    fitted = small(model, **strong).fit(timed[:8000], y[:8000])
    assert rmse(y[8000:], fitted.predict(timed[8000:])) < 0.85 * rmse(
        y[8000:], fitted.predict(X[8000:], allow_missing_columns=True)
    )


def test_models_that_cannot_apply_say_why(small, planted):
    with pytest.raises(InputError, match="needs a time"):
        small("time-svdpp").fit(*planted[:2])
    with pytest.raises(InputError, match="rating levels"):
        small("bayesian-probit").fit(*planted[:2])


def test_ordered_probit_finds_uneven_cuts(small, planted):
    X, y, _, _ = planted
    cuts = np.array([2.0, 2.3, 3.5, 3.7])
    model = small("bayesian-probit", n_epochs=80).fit(X, 1 + np.digitize(y, cuts))
    (found,) = (member.link.cuts for member in model.model_.members.values())
    np.testing.assert_allclose(
        np.diff(found) / np.ptp(found), np.diff(cuts) / np.ptp(cuts), atol=0.03
    )


@pytest.mark.parametrize("dual", [False, True])
def test_side_features_serve_new_users_and_items(small, dual):
    rng = np.random.default_rng(0)
    users = pd.DataFrame({"id": range(200), "group": rng.choice(["a", "b"], 200)})
    items = pd.DataFrame({"id": range(100), "year": rng.uniform(1950, 2020, 100)})
    X = rng.permutation(np.argwhere(np.ones((200, 100))))[:6000]
    taste, age = np.where(users["group"] == "a", 1, -1), (items["year"].to_numpy() - 1985) / 20
    y = 3 + taste[X[:, 0]] * age[X[:, 1]] + rng.normal(0, NOISE, len(X))
    new = (X[:, 0] >= 170) | (X[:, 1] >= 85)
    model = small("bayesian-svdpp", n_epochs=80, dual=dual).fit(
        X[~new], y[~new], user_features=users, item_features=items
    )
    assert rmse(y[new], model.predict(X[new])) < 0.45 * y.std()


def test_noisy_users_count_for_less(small, planted):
    X, y, X_test, truth = planted
    y = y + (X[:, 0] % 3 == 0) * np.random.default_rng(1).normal(0, 1.5, len(y))
    steady = X_test[:, 0] % 3 > 0
    equal, weighted = (
        rmse(
            truth[steady],
            small("bayesian-svdpp", n_epochs=60, noise_weights=on)
            .fit(X, y)
            .predict(X_test[steady]),
        )
        for on in (False, True)
    )
    assert weighted < 0.7 * equal


@pytest.mark.parametrize("model", ["svdpp", "asvd", "svdpp-dual"])
def test_users_who_rated_nearly_everything_do_not_make_a_batch_diverge(model, small):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 600)) + rng.normal(size=600)
    X = np.argwhere(rng.random(truth.shape) < 0.8)
    assert small(model, n_epochs=10).fit(X, truth[*X.T]).score(X, truth[*X.T]) > 0.9


@pytest.mark.parametrize("dual", [False, True])
@pytest.mark.parametrize(("n_ratings", "rank"), [(1_900, 15), (2_100, 31)])
def test_a_bayesian_models_folds_get_the_rank_of_its_refit(n_ratings, rank, dual):
    cells = np.random.default_rng(0).permutation(50 * 50)[:n_ratings]
    frame = pd.DataFrame({"user": cells // 50, "item": cells % 50, "rating": cells % 7})
    competition, model = load_competition(frame), BayesianSVDPlusPlus(dual=dual)
    for held_out in (None, folds_of(competition).held_out(0)):
        data = competition.dataset(held_out)
        sampler = model.trainer(data.transposed() if dual else data, np.random.default_rng(0))
        assert sampler.users.k == rank
