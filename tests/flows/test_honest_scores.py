"""For every kind of task, with trees and cold rows: noise scores nothing, and neither the order
of the test file nor its answers change a prediction."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import svdstack

N_USERS, N_ITEMS = 300, 1_500
FEW = {"n_factors": 4, "n_epochs": 6}
TASKS = {
    "ratings": {"models": ["svdpp", "svdpp-dual", "knn", "bayesian-svdpp", "boosted"]},
    "labels": {"models": ["svdpp", "bayesian-probit", "boosted"], "metric": "auc"},
    "lists": {"models": ["popularity", "rp3beta", "als", "boosted"], "metric": "recall@20"},
    "pairs": {"models": ["popularity", "rp3beta", "svdpp-rank", "boosted"], "metric": "accuracy"},
}
PINS = dict.fromkeys(("svdpp", "svdpp-dual", "bayesian-svdpp", "bayesian-probit", "als"), FEW)
PINS |= {"svdpp-rank": FEW, "boosted": {"n_epochs": 1, "learning_rate": 0.2, "n_leaves": 6}}
each_task = pytest.mark.parametrize("task", TASKS)


def make(task, signal):
    """Train, and test with its answers. The test has new users, and many new items."""
    rng, size = np.random.default_rng(0), 7_000
    users, weights = rng.integers(N_USERS, size=size), 1 / (np.arange(N_ITEMS // 5) + 5)
    if task == "pairs" and not signal:
        weights = np.ones(2 * N_ITEMS)
    groups = users % 5 if signal else rng.integers(5, size=size)
    items = 5 * rng.choice(len(weights), size, p=weights / weights.sum()) + groups
    rows = pd.DataFrame(
        {"user": users, "item": items, "timestamp": rng.integers(10**9, 11 * 10**8, size)}
    )
    rows = rows.drop_duplicates(["user", "item"])
    if task in ("ratings", "labels"):
        value = signal * (rows["user"] % 3 - 1) + rng.normal(0, 1, len(rows))
        rows["rating"] = 1 * (value > 0) if task == "labels" else (3 + value).round().clip(1, 5)
    in_test = (rng.random(len(rows)) < 0.15) | (rows["user"] < 5)
    train, test = rows[~in_test], rows[in_test]
    if task == "pairs":
        false = test.assign(item=rng.integers(5 * len(weights), size=len(test)), label=0)
        test = pd.concat([test.assign(label=1), false]).drop(columns="timestamp")
        train, test = train[["user", "item"]], test.drop_duplicates(["user", "item"])
    return train, test.reset_index(drop=True)


@pytest.fixture(scope="module")
def run(new_workspace):
    """Each call has a workspace of its own, so that no cached fit hides a difference."""

    def launch(task, signal, change=None):
        train, test = make(task, signal)
        settings = TASKS[task] | {"trials": 0, "folds": 3, "threads": 1, "split": "auto"}
        settings["set"] = {name: PINS[name] for name in settings["models"] if name in PINS}
        if task == "pairs":
            settings |= {"implicit": True, "positive_share": 0.5}
        test = change(test) if change else test
        return svdstack.run(train=train, test=test, workspace=new_workspace(), **settings)

    return cache(launch)


def edges(task, done):
    """By how many standard errors each member's CV, and the blend's, beats knowing nothing."""
    scores = np.array([*(member.cv_score for member in done.models), done.cv_score])
    held = done.out_of_fold()
    if task == "ratings":
        spread = held["rating"].std(ddof=0)
        return (spread - scores) / (spread / np.sqrt(2 * len(held)))
    if task == "lists":
        return (scores - scores[0]) / np.sqrt(scores[0] * (1 - scores[0]) / held["user"].nunique())
    areas = [roc_auc_score(held["rating"], held[member.name]) for member in done.models]
    return (np.append(scores, areas) - 0.5) / np.sqrt(0.5 / len(held))


@each_task
def test_no_stage_finds_signal_in_noise(run, task):
    assert edges(task, run(task, signal=False)).max() < 3
    assert edges(task, run(task, signal=True)).max() > 5


@each_task
def test_permuting_the_test_permutes_the_submission(run, task):
    first, second = (
        run(task, signal=True),
        run(task, True, lambda test: test.sample(frac=1, random_state=1)),
    )
    assert first.cold_rows > 0
    lines, permuted = (done.submission.read_text().splitlines() for done in (first, second))
    assert lines != permuted
    assert sorted(lines) == sorted(permuted)
    assert first.cv_score == second.cv_score
    for ours, theirs in zip(first.models, second.models, strict=True):
        assert ours.test_score == pytest.approx(theirs.test_score, abs=1e-6)


@each_task
def test_the_answers_change_no_byte(run, task):
    def removed(test):
        if task == "lists":
            return test[["user"]].drop_duplicates()
        return test.iloc[:, :-1]

    def changed(test):
        if task == "lists":  # Other items, at other times, and more of them for some users.
            test = pd.concat([test, test[::3]])
            return test.assign(item=test["item"].array[::-1], timestamp=2 * 10**9)
        return test.assign(**{test.columns[-1]: test.iloc[::-1, -1].array})

    known, blind, wrong = run(task, signal=True), run(task, True, removed), run(task, True, changed)
    assert blind.test_score is None
    assert known.test_score != wrong.test_score
    for other in (blind, wrong):
        assert other.submission.read_bytes() == known.submission.read_bytes()
        assert other.model_file.read_bytes() == known.model_file.read_bytes()


def test_new_items_do_not_come_first_and_the_saved_model_agrees(run):
    done, (train, test) = run("pairs", signal=True), make("pairs", signal=True)
    assert done.test_score > done.models[0].test_score
    chosen = pd.read_csv(done.submission)["rating"]
    assert chosen[~test["item"].isin(train["item"])].mean() < 0.3
    backwards = svdstack.load(done.model_file).predict(test[["user", "item"]][::-1])
    assert backwards[::-1].tolist() == chosen.tolist()
