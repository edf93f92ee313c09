"""Each metric gets its own best decision, on rows whose true probabilities are known."""

import numpy as np
import pytest
from scipy.special import expit, logit

from svdstack.metrics.decision_fitting import HeldOutEstimates, fit_decision
from svdstack.metrics.evaluator import Evaluator
from svdstack.metrics.registry import METRICS

SIZE = 6_000
PARTS = np.arange(SIZE) % 3
LEVELS = np.float32([1, 2, 3, 4])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def decided(name, truth, estimates, probabilities=None):
    evaluator, truth = Evaluator(METRICS[name], np.float32(truth)), np.float32(truth)
    result = fit_decision(
        evaluator, HeldOutEstimates(truth, np.float32(estimates), probabilities), PARTS
    )
    return result, evaluator.score(truth, result.cv_submitted)


@pytest.mark.parametrize(("name", "best"), [("mae", [2, 3]), ("accuracy", [1, 4])])
def test_mae_gets_the_median_and_accuracy_the_mode(rng, name, best):
    kinds = np.float32([[0.4, 0.2, 0.1, 0.3], [0.3, 0.1, 0.2, 0.4]])
    probabilities = kinds[np.arange(SIZE) % 2]
    truth = LEVELS[(rng.random((SIZE, 1)) > probabilities.cumsum(axis=1)[:, :3]).sum(axis=1)]
    result, _ = decided(name, truth, probabilities @ LEVELS, probabilities)
    assert result.decision(kinds @ LEVELS, kinds).tolist() == best


@pytest.mark.parametrize("name", ["macro-f1", "qwk"])
def test_cuts_undo_the_shrinking_of_an_expected_rating(rng, name):
    score = rng.normal(size=SIZE)
    truth = LEVELS[np.digitize(score, [-1.5, 0, 1.5])]
    assert decided(name, truth, 2.5 + 0.1 * score)[1] > 0.98


def test_f1s_cut_is_half_the_best_f1(rng):
    probabilities = rng.beta(1, 6, SIZE)
    result, score = decided("f1", rng.random(SIZE) < probabilities, probabilities)
    assert result.decision.cuts[0] == pytest.approx(score / 2, abs=0.05)


def test_probabilities_are_calibrated_and_never_certain(rng):
    probabilities = rng.uniform(0.1, 0.9, SIZE)
    result, _ = decided(
        "logloss", rng.random(SIZE) < probabilities, expit(2 * logit(probabilities) + 0.5)
    )
    assert np.abs(result.cv_submitted - probabilities).mean() < 0.02
    never, always = result.decision(np.float32([0, 1]), None)
    assert 0 < never < always < 1


def test_mae_on_skewed_numbers_gets_the_median_and_not_the_mean(rng):
    medians = rng.uniform(1, 10, SIZE)
    result, _ = decided("mae", medians * rng.lognormal(0, 1, SIZE), medians * np.exp(0.5))
    assert np.median(result.cv_submitted / medians) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["accuracy", "macro-f1", "weighted-f1", "qwk"])
def test_estimates_that_say_nothing_give_one_level(rng, name):
    result, _ = decided(name, rng.choice(LEVELS, SIZE, p=[0.1, 0.2, 0.5, 0.2]), rng.random(SIZE))
    assert len(set(result.decision(np.float32([0, 0.5, 1]), None))) == 1


def test_a_parts_answers_do_not_move_its_cuts(rng):
    estimates = rng.normal(size=SIZE)
    truth = estimates + rng.normal(0, 0.5, SIZE) > 1
    other = np.where(PARTS == 0, estimates > 0, truth)
    (first, _), (second, _) = (decided("accuracy", one, estimates / 9) for one in (truth, other))
    assert first.how == second.how == "the level between tuned cuts"
    same = first.cv_submitted == second.cv_submitted
    assert same[PARTS == 0].all()
    assert not same[PARTS == 1].all()


@pytest.mark.parametrize(
    ("estimates", "expected"),
    [
        ([0, 0, 0, 0, 0, 0, 1, 2, 3, 4], [0] * 6 + [1] * 4),
        ([1, 2, 3, 4, 5, 5, 5, 5, 5, 5], [0] * 4 + [1] * 6),
    ],
)
def test_estimates_that_tie_at_the_median_do_not_all_get_one_level(estimates, expected):
    evaluator, estimates = Evaluator(METRICS["accuracy"], np.float32([0, 1])), np.float32(estimates)
    assert evaluator.matching_cuts(estimates)(estimates).tolist() == expected
