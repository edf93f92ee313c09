"""Using a trained model: recommendations and fold-in."""

import numpy as np
import pytest
from sklearn.metrics import root_mean_squared_error as rmse

from svdstack import InputError


def test_recommendations_are_the_best_unseen_items(svdpp, split):
    X = split[0]
    user = X["user"][0]
    unseen = sorted(set(X["item"]) - set(X["item"][X["user"] == user]))
    scores = svdpp.predict([[user, item] for item in unseen])
    top = svdpp.recommend(user, n=5)
    np.testing.assert_array_equal(top["rating"], np.sort(scores)[::-1][:5])
    np.testing.assert_array_equal(top["rating"], svdpp.predict(top[["user", "item"]]))
    assert sorted(svdpp.recommend(user, n=1000)["item"].astype(int)) == unseen
    assert len(svdpp.recommend(n=2)) == 2 * X["user"].nunique()
    with pytest.raises(InputError, match="does not know user 'nobody'"):
        svdpp.recommend("nobody")


@pytest.mark.parametrize("suffix", ["", "-dual"])
def test_fold_in_comes_close_to_training_again(name, suffix, small, split):
    X, y = split[0][["user", "item", "timestamp"]], split[1]
    new = X["user"] % 8 == 0
    given = new & (X.sample(frac=1, random_state=0).groupby("user").cumcount() < 15).sort_index()
    asked, trained = X[new & ~given], small(name + suffix).fit(X[~new], y[~new])
    before = trained.predict(asked)
    folded = trained.fold_in(X[given], y[given])
    again = small(name + suffix).fit(X[~new | given], y[~new | given])
    cold, warm, best = (
        rmse(y[asked.index], p) for p in (before, folded.predict(asked), again.predict(asked))
    )
    assert warm < min(cold - 0.04, best + 0.04)
    np.testing.assert_array_equal(trained.predict(asked), before)
    np.testing.assert_array_equal(folded.predict(X[~new]), trained.predict(X[~new]))
    user = X["user"][given].iloc[0]
    assert set(folded.recommend(user, n=1000)["item"].astype(int)).isdisjoint(
        X["item"][given & (X["user"] == user)]
    )
