"""The search for neighbours against plain NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from svdstack.models.registry import create
from svdstack.models.svd.estimators import baseline


@pytest.mark.parametrize("unrated", [0, 70])
def test_neighbours_match_a_dense_computation(tiny, unrated):
    """Among many items, those that an item has met are looked up, and the rest not searched."""
    tiny = replace(tiny, n_items=tiny.n_items + unrated)
    settings = create("knn").set_params(n_factors=2, n_neighbours=5, shrinkage=3.0)
    model, pairs = settings.train(tiny), tiny.ratings.pairs
    rated, residuals, errors = np.zeros((3, tiny.n_users, tiny.n_items))
    rated[pairs.users, pairs.items] = 1
    residuals[pairs.users, pairs.items] = tiny.ratings.values - baseline(tiny).predict(pairs)
    errors[pairs.users, pairs.items] = tiny.ratings.values - model.base.predict(pairs)
    common, squares = rated.T @ rated, (residuals**2).T @ rated
    similar = residuals.T @ residuals / (np.sqrt(squares * squares.T) + 1e-12)
    similar = (similar * (common - 1) / (common + 2)).clip(min=0) ** 2
    np.fill_diagonal(similar, 0)
    similar[similar < np.sort(similar, axis=1)[:, [-5]]] = 0
    damping = settings.damping * similar[similar > 0].mean()
    corrections = errors @ similar.T / (damping + rated @ similar.T)
    expected = model.base.estimate(pairs) + corrections[pairs.users, pairs.items]
    np.testing.assert_allclose(model.estimate(pairs), expected, atol=1e-5)
