import numpy as np
import pytest

from svdstack.data.interactions import Pairs, Ratings
from svdstack.metrics.evaluator import Evaluator
from svdstack.metrics.metric import RMSE, Metric, rmse
from svdstack.tasks.answers import RowAnswers

N_USERS = 200


def paired_gap(first, second, truth, users, metric=RMSE):
    rows = Ratings(Pairs(users, np.zeros_like(users)), truth)
    return RowAnswers(rows, Evaluator(metric, truth), None).gap(first, second)


def predictions(rng, users, spread=1.0):
    """Errors that are shared within a user, for a truth of zero."""
    shared = rng.normal(0, 0.7, N_USERS)[users]
    return (spread * (shared + rng.normal(0, 0.7, len(users)))).astype(np.float32)


@pytest.fixture
def users():
    return np.repeat(np.arange(N_USERS, dtype=np.int32), np.arange(N_USERS) % 40 + 1)


@pytest.mark.parametrize("metric", [RMSE, Metric("own", rmse)], ids=["closed form", "jackknife"])
def test_the_interval_agrees_with_a_bootstrap_over_users(users, metric):
    rng, truth = np.random.default_rng(0), np.zeros(len(users), np.float32)
    first, second = predictions(rng, users), predictions(rng, users, 1.3)
    gap = paired_gap(first, second, truth, users, metric)

    draws = rng.integers(N_USERS, size=(4000, N_USERS))
    rows, before, after = (np.bincount(users, w)[draws].sum(1) for w in (None, first**2, second**2))
    low, high = np.quantile(np.sqrt(after / rows) - np.sqrt(before / rows), [0.025, 0.975])
    assert gap.gap == pytest.approx(rmse(second, truth) - rmse(first, truth))
    assert (gap.low, gap.high) == pytest.approx((low, high), abs=0.05 * (high - low))
    assert gap.significant


def test_equally_good_runs_are_told_apart_about_one_time_in_twenty(users):
    rng, truth = np.random.default_rng(1), np.zeros(len(users), np.float32)
    alarms = [
        paired_gap(predictions(rng, users), predictions(rng, users), truth, users).significant
        for _ in range(600)
    ]
    assert 0.025 < np.mean(alarms) < 0.08


def test_perfect_runs_have_no_gap_and_one_user_gives_no_interval(users):
    truth = np.ones(len(users), np.float32)
    gap = paired_gap(truth, truth, truth, users)
    assert (gap.low, gap.high, gap.significant) == (0, 0, False)
    assert paired_gap(truth, truth + 1, truth, np.zeros_like(users)) is None
