"""One wild rating, or a heavy tail of them, costs no model its fit."""

import numpy as np
import pytest
from scipy.stats import spearmanr

from svdstack import DivergenceError
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.features.outliers import winsorised
from svdstack.models.svd import trainers


def data_of(values):
    codes = np.arange(len(values), dtype=np.int32)
    return Dataset(Ratings(Pairs(codes, codes), np.float32(values)), len(codes), len(codes))


@pytest.mark.parametrize(
    "values",
    [
        [1, 2, 3, 4, 5] * 200,
        np.random.default_rng(0).normal(size=100_000),
        [0] * 9_990 + [1] * 10,
        [5] * 9_960 + [1, 2, 3, 4] * 10,
        [3] * 100,
    ],
    ids=["levels", "normal", "a rare class", "rare levels", "constant"],
)
def test_ordinary_ratings_are_left_alone(values):
    data = data_of(values)
    assert winsorised(data) is data


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("wild", "tame"), [(999, 5), (-999, 1), (1e30, 5)])
def test_a_wild_rating_becomes_the_nearest_ordinary_one(wild, tame):
    ordinary = [1, 2, 3, 4, 5] * 20
    assert winsorised(data_of([wild, *ordinary])).ratings.values.tolist() == [tame, *ordinary]


@pytest.mark.parametrize("suffix", ["", "-dual"])
def test_a_rating_of_999_does_no_more_harm_than_a_5(name, suffix, small, split):
    X, y, X_test, _ = split
    wild, ordinary = (
        small(name + suffix, n_epochs=5)
        .fit(X, y.mask(y.index == 8, value), rating_scale=(0, 999))
        .predict(X_test)
        for value in (999, 5)
    )
    assert wild.tobytes() == ordinary.tobytes()


@pytest.mark.parametrize("suffix", ["", "-dual"])
def test_play_counts_train_at_the_default_rates(name, suffix, small, split):
    X, y, X_test, y_test = split
    noise = np.random.default_rng(0).normal(size=len(y))
    counts = np.exp(y + 1.2 * noise - 2)
    # Powers of two are few enough levels for the probit.
    counts = 2 ** np.ceil(np.log2(counts.clip(1))) if "probit" in name else np.ceil(counts)
    assert counts.max() > 15 * counts.std()
    predictions = small(name + suffix).fit(X, counts).predict(X_test)
    assert spearmanr(predictions, y_test).statistic > 0.3
    assert np.median(predictions) < 1.2 * counts.mean()


def test_a_model_without_a_learning_rate_is_not_told_to_lower_it(small, split, monkeypatch):
    monkeypatch.setattr(trainers, "_DIVERGED", 0)
    with pytest.raises(DivergenceError, match="Neighbours diverged") as raised:
        small("knn").fit(*split[:2])
    assert "rate" not in str(raised.value)
