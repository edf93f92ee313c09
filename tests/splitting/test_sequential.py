"""Holdouts of the next step, of late sessions and of the last periods."""

import numpy as np
import pandas as pd
import pytest

import svdstack
from fitting import folds_of
from sessions import cut_last, make_sessions
from svdstack import InputError
from svdstack.data.synthetic import make_shop, purchases
from svdstack.data.times import with_ties_in_order
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.metrics.registry import find_metric
from svdstack.splitting.folds import write_folds
from svdstack.splitting.splitters import Split
from svdstack.tasks.task import make_task

IN_ORDER = ReadOptions(in_order=True)
DAY = 86_400


def holdout_of(data, *how, **more):
    return make_task(data, find_metric("mrr@5")).hold_out(folds_of(data, *how, **more))


@pytest.fixture(scope="module")
def baskets():
    """40 users with 3 baskets of 2 items. The file lists each basket's higher item first."""
    rows = [
        (user, 10 * day + user % 5 + extra, 1.6e9 + DAY * day)
        for user in range(40)
        for day in range(3)
        for extra in (5, 0)
    ]
    return pd.DataFrame(rows, columns=["user", "item", "timestamp"])


@pytest.mark.parametrize("in_order", [False, True])
def test_next_is_the_last_basket_unless_the_rows_are_in_order(baskets, in_order):
    data = load_competition(baskets, options=ReadOptions(in_order=in_order), lists=5)
    folds = folds_of(data, "next")
    assert folds.held_out(0).tolist() == [False] * 4 + [not in_order, True] + [
        *folds.held_out(0)[6:]
    ]
    assert folds.held_out(0).sum() == (40 if in_order else 80)
    assert ("next item" if in_order else "next basket") in folds.reason


def test_a_local_split_leaves_earlier_rows_of_the_answer_in_training(tmp_path):
    rows = make_sessions(200)
    rows = pd.concat([rows, rows[:1]]).sort_values("session", kind="stable")
    files = svdstack.split(
        rows, tmp_path, by="next", metric="mrr@5", in_order=True, allow_seen=False
    )
    assert len(pd.read_csv(files.paths["train"])) == len(rows) - 200


def test_settled_ties_stay_before_the_next_time():
    times = 1.6e9 + np.array([0, 0, 0, 1e-4, 0, 0])
    settled = with_ties_in_order(np.int32([0, 0, 0, 0, 1, 1]), times)
    assert (np.diff(settled[:4]) > 0).all()
    assert settled[[0, 3, 4]].tolist() == times[[0, 3, 4]].tolist()
    assert settled[5] > settled[4]


def test_long_histories_are_cut_several_times_and_hold_nothing_later():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"user": np.arange(40).repeat(150)})
    rows["item"] = np.concatenate([rng.permutation(400)[:150] for _ in range(40)])
    data = load_competition(rows, options=IN_ORDER, lists=5)
    holdout = holdout_of(data, "next")
    (positives,), queries = holdout.answers.positives, holdout.lists.asked(0).queries
    assert np.bincount(queries.users).tolist() == [4] * 40
    sequences, items = queries.sequences, data.ratings.pairs.items.reshape(40, 150)
    for number, user in enumerate(queries.users):
        history = sequences.items[sequences.starts[number] : sequences.starts[number + 1]][::-1]
        assert history.tolist() == items[user, : len(history)].tolist()
        assert positives.items[positives.users == number].tolist() == [items[user, len(history)]]
    assert len(holdout.split.kept(0)) == 40 * 146


@pytest.mark.parametrize("longest", [1, 3])
def test_new_sessions_hold_out_the_latest_whole_and_cut_them_to_the_tests_lengths(longest):
    train = make_sessions(3_000)
    test = cut_last(make_sessions(400, first=9_000))[0].groupby("session").head(longest)
    data = load_competition(train, test_history=test, options=IN_ORDER, lists=5)
    holdout = holdout_of(data)
    held = holdout.split.folds.held_out(0)
    assert 0.09 < held.mean() <= 0.1
    assert (np.diff(held.astype(int)) >= 0).all()
    assert set(train["session"][held]).isdisjoint(train["session"][~held])
    ours = pd.Series(np.diff(holdout.lists.asked(0).queries.sequences.starts))
    theirs = test.groupby("session").size()
    shares = [one.value_counts(normalize=True).sort_index() for one in (ours, theirs)]
    np.testing.assert_allclose(*shares, atol=0.03)


def test_long_sessions_that_overlap_in_time_still_give_many_cuts():
    rows = pd.concat(purchases(40_000, 5_000, 800))
    train, test = rows[rows["user"] <= 4_500], rows[rows["user"] > 4_500]
    cuts = folds_of(load_competition(train, test_history=test, lists=5)).cuts
    assert len(cuts) > 500


def test_a_period_is_predicted_only_from_the_rows_before_it(tmp_path):
    rows = make_shop(400, 200)[0]
    data = load_competition(rows, lists=5)
    span = np.ptp(rows["timestamp"])
    split, times = Split(data, folds_of(data, horizon=span / 20)), data.ratings.pairs.times
    assert split.n_folds == 3
    for fold in range(3):
        held = split.held_out(fold).pairs.times
        assert split.kept(fold).pairs.times.max() < held.min()
        assert times.max() - held.min() == pytest.approx((fold + 1) * span / 20, rel=0.01)
    exported = pd.read_csv(write_folds(split.folds, data, tmp_path / "folds.csv"))["fold"]
    assert exported.tolist() == np.where(split.folds.held_out(0), 0, -1).tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"horizon": "9w"}, "span only 2"),
        ({"horizon": "1d", "ignore_times": True, "in_order": True}, "needs times"),
        ({"horizon": "1d", "split": "next"}, "Drop --split next"),
        ({"horizon": "soon"}, "7d"),
        ({"split": "next", "ignore_times": True}, "--in-order"),
    ],
)
def test_what_cannot_be_held_out_is_refused(baskets, settings, message, workspace):
    with pytest.raises(InputError, match=message):
        svdstack.run(train=baskets, metric="mrr@5", workspace=workspace, **settings)


@pytest.mark.parametrize("flags", [["--split", "next"], ["--by", "next"], ["--horizon", "12h"]])
def test_the_split_command_takes_both(baskets, flags, command, save, tmp_path):
    path = save(baskets.to_csv(index=False))
    assert command("split", path, *flags, "--metric", "mrr@5", "--out", tmp_path / "c").status == 0
    last = baskets[baskets["timestamp"] == baskets["timestamp"].max()]
    solution = pd.read_csv(tmp_path / "c/solution.csv")
    assert len(solution) == len(solution.merge(last)) == len(last)
    assert pd.read_csv(tmp_path / "c/train.csv").merge(last[["user", "item"]]).empty


def test_ratings_can_hold_out_the_next_or_the_last_period(small_demo):
    data = load_competition(small_demo.train)
    users, times = data.ratings.pairs.users, data.ratings.pairs.times
    lasts = pd.Series(times).groupby(users).transform("max") == times
    assert (folds_of(data, "next").held_out(0) <= lasts).all()
    recent = folds_of(data, horizon=30 * DAY)
    assert recent.n_folds == 1
    assert recent.held_out(0).tolist() == (times > times.max() - 30 * DAY).tolist()
