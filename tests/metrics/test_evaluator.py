import numpy as np
import pytest

from svdstack import InputError, Metric
from svdstack.metrics.evaluator import Evaluator
from svdstack.metrics.registry import METRICS, find_metric

HALVES = np.float32([0.5, 0.5, 0.5, 1, 1, 1.5]), np.float32([0.5, 0.5, 1, 1, 1.5, 1.5])
TWO = np.float32([1, 1, 2, 2])
CASES = {
    "rmse": (*HALVES, (0.5 / 6) ** 0.5),
    "mae": (*HALVES, 1 / 6),
    "rmsle": (np.float32([0, 3]), np.float32([1, 7]), np.log(2)),
    "accuracy": (*HALVES, 4 / 6),
    "f1": (TWO, np.float32([1, 2, 2, 2]), 0.8),
    "macro-f1": (*HALVES, (0.8 + 0.5 + 2 / 3) / 3),
    "weighted-f1": (*HALVES, (3 * 0.8 + 2 * 0.5 + 2 / 3) / 6),
    "qwk": (*HALVES, 1 - 2 / 8),
    "auc": (TWO, np.float32([0.1, 0.6, 0.5, 0.9]), 0.75),
    "logloss": (TWO, np.float32([0.5, 0.5, 0.25, 0.25]), 1.5 * np.log(2)),
}


@pytest.mark.parametrize("name", [name for name in METRICS if METRICS[name].submits != "list"])
def test_each_metric_on_a_small_case(name):
    truth, submitted, expected = CASES[name]
    assert Evaluator(METRICS[name], truth).score(truth, submitted) == pytest.approx(expected, 1e-6)


def agreement(truth, submitted):
    return np.mean(truth == submitted)


@pytest.mark.parametrize("metric", [METRICS["accuracy"], Metric("own", agreement, True, "level")])
def test_a_confusion_matrix_scores_as_its_rows_do(metric):
    assert Evaluator(metric, TWO).score_counts(np.array([[30, 10], [0, 60]])) == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("name", "ratings", "message"),
    [
        ("auc", [1, 2, 3], "two levels.* have 3"),
        ("f1", [1, 2, 3], "macro-f1"),
        ("accuracy", np.arange(500), "over 101 values"),
        ("rmsle", [-1, 2], "one is -1"),
    ],
)
def test_a_metric_that_cannot_apply_is_refused(name, ratings, message):
    with pytest.raises(InputError, match=message):
        Evaluator(METRICS[name], np.float32(ratings)).check()


def test_the_ratings_suggest_a_metric():
    def hint(ratings):
        return Evaluator(METRICS["rmse"], np.float32(ratings)).hint()

    assert "logloss" in hint([0, 1, 1])
    assert "rmsle" in hint(np.random.default_rng(0).lognormal(0, 2, 1000))
    assert hint([1, 2, 3, 4, 5, 5]) is None


def test_a_members_estimates_reach_a_rare_level_under_f1_and_not_under_accuracy():
    truth = np.float32(np.arange(100) >= 95)
    estimates = np.linspace(0, 0.3, 100, dtype=np.float32)
    assert Evaluator(METRICS["f1"], truth).score_estimates(truth, estimates) == 1
    assert Evaluator(METRICS["accuracy"], truth).score_estimates(truth, estimates) == 0.95


def test_names_are_found_however_they_are_spelt():
    assert find_metric("Log_Loss") is METRICS["logloss"]
    with pytest.raises(InputError, match="Did you mean 'accuracy'"):
        find_metric("acuracy")


def test_an_own_metrics_key_follows_its_code():
    first, same, other = (Metric("own", f) for f in (agreement, agreement, lambda a, b: 0.0))
    assert first.key == same.key != other.key
    assert Metric("own", agreement, two_levels=True).key != first.key
    with pytest.raises(InputError, match="submits must be one of"):
        Metric("own", agreement, submits="label")


def test_every_metric_has_a_key_of_its_own():
    metrics = [*METRICS.values(), find_metric("ndcg@5")]
    assert len({metric.key for metric in metrics} - {()}) == len(metrics)
