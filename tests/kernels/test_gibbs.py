"""The Gibbs kernels against plain NumPy and SciPy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import truncnorm

from svdstack.kernels import gibbs
from svdstack.kernels.vectors import padded, width_of
from svdstack.models import bayesian_distributions as distributions
from svdstack.models.bayesian import ratings_by_user


@pytest.mark.parametrize("size", [6, 21])
@pytest.mark.parametrize("copies", [1, 40])  # With many, a row's sums are made in several parts.
def test_rows_get_their_normal_posterior(tiny, size, copies):
    tiny = replace(tiny, ratings=tiny.ratings.take(np.tile(np.arange(len(tiny.ratings)), copies)))
    rng, rows, full = np.random.default_rng(0), ratings_by_user(tiny), padded(size)
    n_users, n_items = tiny.n_users + 1, tiny.n_items + 1

    def table(n_rows):
        return np.pad(rng.normal(size=(n_rows, size)), ((0, 0), (0, full - size))).astype(
            np.float32
        )

    design, pulls, normals, root = table(n_items), table(n_users), table(n_users), table(50)
    biases, weights, own = (
        rng.uniform(0.5, 2, n).astype(np.float32) for n in (n_items, n_items, n_users)
    )
    own /= copies
    prior, means, noises = root.T @ root / 10, pulls.copy(), normals.copy()
    noises[:, size:] = 1
    data = gibbs.RowRegressions(*rows, tiny.ratings.values, design, biases, weights**0.5, own)
    for thread in range(2):
        gibbs.solve_rows(thread, 2, width_of(prior), size, data, prior, means, noises)

    for u in range(n_users):
        mine = tiny.ratings.take(tiny.ratings.pairs.users == u)
        items = mine.pairs.items
        v, w = design[items, :size].astype(np.float64), own[u] * weights[items]
        precision = prior[:size, :size] + v.T @ (w[:, None] * v)
        mean = np.linalg.solve(
            precision, pulls[u, :size] + v.T @ (w * (mine.values - biases[items]))
        )
        noise = np.linalg.solve(np.linalg.cholesky(precision).T, normals[u, :size])
        np.testing.assert_allclose(means[u, :size], mean, atol=2e-4)
        np.testing.assert_allclose(noises[u, :size], noise, atol=2e-4)
    assert not means[:, size:].any()
    assert not noises[:, size:].any()


def test_feature_weights_without_noise_reach_the_ridge_solution():
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(30, 4)).astype(np.float32), rng.normal(size=(30, 16))
    columns = np.arange(0, 121, 30), np.tile(np.arange(30, dtype=np.int32), 4), features.T.ravel()
    squares = (features**2).sum(axis=0)
    variances = np.repeat(1 / (squares[:, None] + 3), 16, axis=1)
    weights, residuals = np.zeros((4, 16), np.float32), targets.astype(np.float32)
    for _ in range(60):
        gibbs.draw_feature_weights(
            (0,), columns, squares, variances, 0 * weights, np.float32(0.6), weights, residuals
        )
    ridge = np.linalg.solve(features.T @ features + 3 * np.eye(4), features.T @ targets)
    np.testing.assert_allclose(weights, ridge, atol=1e-4)
    np.testing.assert_allclose(residuals, targets - features @ ridge, atol=1e-4)


def test_latents_settle_into_a_truncated_normal():
    rng, size = np.random.default_rng(0), 50_000
    latents, scores, precisions = (np.full(size, value, np.float32) for value in (9, 0.3, 4))
    bounds = np.array([-1e3, 0.1, 1.2, 1e3], np.float32)
    for _ in range(10):
        draws = distributions.exponentials(rng, size), distributions.random_bits(rng, size)
        gibbs.slice_latents(latents, scores, precisions, np.ones(size, np.int32), bounds, *draws)
    exact = truncnorm(-0.4, 1.8, loc=0.3, scale=0.5)
    assert (latents.mean(), latents.std()) == pytest.approx((exact.mean(), exact.std()), abs=0.005)
