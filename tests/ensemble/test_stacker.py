from functools import partial

import numpy as np
import pytest

from svdstack.data.interactions import Pairs, Ratings
from svdstack.ensemble.stacker import fit_stacker
from svdstack.features.rating_statistics import meta_features
from svdstack.metrics.metric import RMSE, rmse

SIZE, SCALE = 6000, (-50.0, 50.0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def stack(predictions, truth, meta=None, shares=None):
    meta = np.random.default_rng(1).normal(size=(len(truth), 8)) if meta is None else meta
    arrays = [np.asarray(a, np.float32) for a in (np.column_stack(predictions), meta, truth)]
    return fit_stacker(
        *arrays, np.arange(len(truth)) % 5, SCALE, RMSE, partial(rmse, arrays[2]), shares
    )


def test_planted_weights_are_found(rng):
    a, b, c = rng.normal(size=(3, SIZE))
    result = stack([a, b, c], 0.7 * a + 0.3 * b + rng.normal(0, 0.2, SIZE))
    np.testing.assert_allclose(result.weights, [0.7, 0.3, 0], atol=0.02)
    assert min(result.scores.values()) == pytest.approx(0.2, abs=0.01)


def test_near_identical_members_share_their_weight(rng):
    a = rng.normal(size=SIZE)
    result = stack([a, a + rng.normal(0, 1e-3, SIZE)], a + rng.normal(size=SIZE))
    np.testing.assert_allclose(result.weights, 0.5, atol=0.05)


def test_weights_follow_a_meta_feature_when_that_scores_better(rng):
    a, b = rng.normal(size=(2, SIZE))
    meta = rng.uniform(size=(SIZE, 8))
    truth = np.float32(meta[:, 1] * a + (1 - meta[:, 1]) * b + rng.normal(0, 0.1, SIZE))
    result = stack([a, b], truth, meta)
    assert rmse(truth, result.cv_predictions) == result.scores["weighted_ridge"] < 0.12
    assert result.scores["plain_ridge"] > 0.3


def test_cold_rows_get_their_own_weights(rng):
    a, b = rng.normal(size=(2, SIZE))
    meta = np.zeros((SIZE, 8))
    meta[:, 0] = rng.random(SIZE) < 0.2
    assert stack([a, b], np.where(meta[:, 0], b, a), meta).scores["plain_ridge"] < 0.05


def test_a_rows_answer_never_reaches_its_cross_validated_prediction(rng):
    # Only row 0 sets the third member apart from b, so a ridge that saw that row would fit it.
    a, b = rng.normal(size=(2, SIZE))
    bump = 20.0 * (np.arange(SIZE) == 0)
    members, meta = np.column_stack([a, b, b + bump]), np.zeros((SIZE, 8))
    result = stack(members.T, a + bump, meta)
    assert result.stacker.estimate(members, meta)[0] == pytest.approx(a[0] + 20, abs=1)
    assert result.cv_predictions[0] == pytest.approx(a[0], abs=1)


@pytest.mark.parametrize(
    ("rows", "tried"),
    [(100, ["average"]), (300, ["plain_ridge"]), (500, ["plain_ridge", "weighted_ridge"])],
)
def test_fewer_rows_get_simpler_stackers(rng, rows, tried):
    a, b = rng.normal(size=(2, rows))
    assert list(stack([a, b], a).scores) == tried


def test_a_meta_feature_that_only_tells_the_folds_apart_gets_no_say(rng):
    truth = rng.normal(size=SIZE) + 0.2 * (np.arange(SIZE) % 5)
    meta = np.zeros((SIZE, 8))
    meta[:, 1] = -1e-4 * (np.arange(SIZE) % 5)
    result = stack([np.full(SIZE, 0.4)], truth, meta)
    assert result.stacker.estimate(np.full((1, 1), 0.4), meta[:1] + 0.2) == pytest.approx(
        0.4, abs=0.3
    )


def test_without_evidence_the_weights_are_the_given_shares(rng):
    a = rng.normal(size=SIZE)
    result = stack(
        [a, a + rng.normal(0, 1e-3, SIZE)], a + rng.normal(size=SIZE), shares=np.array([0, 1.0])
    )
    np.testing.assert_allclose(result.weights, [0, 1], atol=0.05)


def test_meta_features_describe_the_user_and_the_item():
    codes = np.array([0, 0, 0, 1], np.int32)
    ratings = Ratings(Pairs(codes, np.arange(4, dtype=np.int32)), np.float32([5, 5, 4, 1]))
    asked = np.array([0, 1, -1, 7], np.int32)
    cold, log_count, mean, _ = meta_features(ratings, Pairs(asked, asked))[:, :4].T
    assert cold.tolist() == [0, 0, 1, 1]
    np.testing.assert_allclose(np.expm1(log_count), [3, 1, 0, 0], atol=1e-5)
    assert mean[0] > mean[2] == 0 > mean[1]
