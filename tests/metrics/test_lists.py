"""List metrics, on cases small enough to work out on paper, and against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics

from svdstack import InputError
from svdstack.data.interactions import Pairs
from svdstack.metrics.evaluator import score_graded, score_lists
from svdstack.metrics.registry import find_metric

SECOND, THIRD = 1 / np.log2(3), 1 / 2


def scores(name, lists, positives):
    users = np.repeat(np.arange(len(positives)), list(map(len, positives)))
    wanted = Pairs(np.int32(users), np.int32(np.concatenate(positives)))
    return score_lists(find_metric(name), np.arange(len(lists)), np.int32(lists), wanted)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("map@3", [(1 + 2 / 3) / 2, (1 / 2) / 3, 0, 1 / 2]),
        (
            "ndcg@3",
            [(1 + THIRD) / (1 + SECOND), SECOND / (1 + SECOND + THIRD), 0, 1 / (1 + SECOND)],
        ),
        ("recall@3", [1, 1 / 5, 0, 1 / 2]),
        ("precision@3", [2 / 3, 1 / 3, 0, 1 / 3]),
        ("hit@3", [1, 1, 0, 1]),
        ("mrr@3", [1, 1 / 2, 0, 1]),
        ("hit@1", [1, 0, 0, 1]),
    ],
)
def test_small_cases(name, expected):
    """The second user has more positives than places. The last list repeats, and is short."""
    lists = [[1, 2, 3], [1, 2, 3], [1, 2, 3], [7, 7, -1], [1, 2, 3]]
    *found, unanswered = scores(name, lists, [[1, 3], [2, 4, 5, 6, 7], [9], [7, 8], []])
    assert found == pytest.approx(expected)
    assert np.isnan(unanswered)


def test_scikit_learn_agrees():
    rng = np.random.default_rng(0)
    values, truth = rng.random((200, 30)), rng.random((200, 30)) < 0.15
    truth[np.arange(200), one := rng.integers(30, size=200)] = True
    lists, positives = np.argsort(-values), list(map(np.flatnonzero, truth))
    listed = np.argsort(lists) < 5
    theirs = {
        "ndcg@5": metrics.ndcg_score(truth, values, k=5),
        "map@30": metrics.average_precision_score(truth, values, average="samples"),
        "recall@5": metrics.recall_score(truth, listed, average="samples"),
        "precision@5": metrics.precision_score(truth, listed, average="samples"),
    }
    assert {name: scores(name, lists, positives).mean() for name in theirs} == pytest.approx(theirs)
    theirs = {
        "hit@5": metrics.top_k_accuracy_score(one, values, k=5, labels=range(30)),
        "mrr@30": metrics.label_ranking_average_precision_score(np.eye(30)[one], values),
    }
    ours = {name: scores(name, lists, one[:, None]).mean() for name in theirs}
    assert ours == pytest.approx(theirs)


def test_names():
    assert {find_metric(name).name for name in ("MAP@10", "map_at_10", "map10")} == {"map@10"}
    for name, message in (("ndcg", "needs the length"), ("map@0", "from 1 to"), ("mep@5", "map@5")):
        with pytest.raises(InputError, match=message):
            find_metric(name)


def test_graded_ndcg_is_scikit_learns_with_exponential_gains():
    rng, metric = np.random.default_rng(0), find_metric("ndcg@3")
    grades, users = rng.integers(4, size=(6, 8)), np.int32([4, 0, 5, 2, 1, 3])
    grades[5] = 0
    lists = np.int32([rng.permutation(8) for _ in users])
    positives = Pairs(*np.int32(np.nonzero(grades)))
    found = score_graded(metric, users, lists, positives, 1.0 * grades[grades > 0])
    expected = [
        metrics.ndcg_score([2 ** grades[user] - 1], [-np.argsort(row)], k=3) if user < 5 else np.nan
        for user, row in zip(users, lists, strict=True)
    ]
    np.testing.assert_allclose(found, expected)
