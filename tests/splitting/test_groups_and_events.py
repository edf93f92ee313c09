"""Folds for logged groups, for several kinds of event, and for new items."""

import numpy as np
import pandas as pd
import pytest

from impressions import HOUR, earlier_and_later, make_impressions, make_shop
from svdstack import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.metrics.registry import find_metric
from svdstack.splitting.folds import read_folds
from svdstack.tasks.task import checked_task, make_task

ROWS = make_impressions()
SHOP, BOUGHT = make_shop()


def holdout_of(train, scheme="auto", horizon=None, options=None, **files):
    data = load_competition(train, options=ReadOptions(**options or {}), lists=5, **files)
    task = make_task(data, find_metric("ndcg@5"))
    return task.hold_out(task.splitter.split(scheme, 3, horizon=horizon))


def grouped(train, test, scheme="auto", **files):
    return holdout_of(train, scheme, options={"group": "impression"}, candidates=test, **files)


@pytest.mark.parametrize("scheme", ["random", "time", "user", "user-latest", "next"])
def test_no_fold_takes_a_group_apart(scheme):
    split = grouped(*earlier_and_later(ROWS), scheme).split
    folds_of = pd.Series(split.assignment).groupby(split.competition.ratings.pairs.groups).nunique()
    assert folds_of.max() == 1 < len(np.unique(split.assignment))


def test_periods_are_as_long_as_the_tests_and_see_nothing_later_not_even_history():
    train, test = earlier_and_later(ROWS, 0.8)
    history = train[["user", "item"]].assign(timestamp=train["timestamp"] + 1)
    split = grouped(train, test, history=history).split
    assert split.n_folds == 3
    for fold in range(3):
        times = split.held_out(fold).pairs.times
        assert split.kept(fold).pairs.times.max() < times.min()
        assert np.ptp(times) == pytest.approx(np.ptp(test["timestamp"]), abs=2 * HOUR)


def test_the_folds_follow_what_the_test_is_like():
    is_new, is_drawn = ROWS["user"] < 12, ROWS["impression"].str.endswith("7")
    assert grouped(ROWS[~is_new], ROWS[is_new]).split.folds.scheme == "user"
    assert grouped(ROWS[~is_drawn], ROWS[is_drawn]).split.folds.scheme == "random"


def test_a_users_only_group_is_kept_whole():
    rows = ROWS.assign(user=ROWS["impression"])
    split = grouped(*earlier_and_later(rows), "random").split
    assert not np.intersect1d(split.kept(0).pairs.users, split.held_out(0).pairs.users).size


def test_groups_with_nothing_to_order_are_not_validated_on():
    train, test = earlier_and_later(ROWS)
    train = train.assign(clicked=train["clicked"].mask(train["impression"].str.endswith("1"), 0))
    holdout = grouped(train, test, "random")
    scores = holdout.answers.by_list(holdout.rows.truth.values)
    assert scores.tolist() == [1] * train.loc[train["clicked"] > 0, "impression"].nunique()
    with pytest.raises(InputError, match="No group of a fold has both a chosen item and another"):
        _ = grouped(train.assign(impression=np.arange(len(train))), test, "random").rows


@pytest.mark.parametrize("scheme", ["random", "time", "user-latest", "next"])
def test_only_the_target_event_is_an_answer_and_nothing_after_it_is_known(scheme):
    holdout = holdout_of(SHOP, scheme, options={"target_event": "buy"})
    data, answers = holdout.split.competition, holdout.answers
    users = data.users.decode(answers.users[0][answers.positives[0].users]).astype(int)
    found = pd.DataFrame(
        {"user": users, "item": data.items.decode(answers.positives[0].items).astype(int)}
    )
    bought = found.merge(SHOP[SHOP["action"] == "buy"])
    assert len(bought) == len(found) > 50
    kept = holdout.split.kept(0)
    if scheme == "random":
        assert np.sum(kept.values != 1) == np.sum(SHOP["action"] != "buy")
    else:
        lasts = (
            pd.Series(kept.pairs.times)
            .groupby(data.users.decode(kept.pairs.users).astype(int))
            .max()
        )
        assert not (lasts.reindex(bought["user"]).to_numpy() >= bought["timestamp"]).any()


def test_a_cut_session_is_asked_for_its_next_target_event():
    known, new = SHOP[SHOP["user"] < 350], SHOP[SHOP["user"] >= 350]
    history = new[new["action"] == "view"].groupby("user").head(6)
    holdout = holdout_of(known, options={"target_event": "buy"}, test_history=history)
    data, answers = holdout.split.competition, holdout.answers
    firsts = known[known["action"] == "buy"].groupby("user")["item"].first()
    users = data.users.decode(answers.owners).astype(int)
    assert (
        data.items.decode(answers.positives[0].items).astype(int).tolist() == firsts[users].tolist()
    )


@pytest.mark.parametrize(("n_old", "n_new"), [(0, 20), (100, 25), (150, 150), (60, 0)])
def test_whole_items_are_held_out_in_the_share_of_new_candidates(n_old, n_new):
    rows = SHOP[["user", "item"]].drop_duplicates()
    allowed = pd.DataFrame({"item": [*range(n_old), *range(1000, 1000 + n_new)]})
    about = pd.DataFrame({"item": range(1200)}).assign(
        genre=lambda f: "g" + (f["item"] % 4).astype(str)
    )
    holdout = holdout_of(rows, candidates=allowed, item_features=about)
    for fold, positives in enumerate(holdout.answers.positives):
        items = np.flatnonzero(holdout.split.allowed(fold))
        are_new = ~np.isin(items, holdout.split.kept(fold).pairs.items)
        assert are_new.mean() == pytest.approx(n_new / (n_old + n_new), abs=0.03)
        assert np.isin(positives.items, items).all()


def test_a_click_that_the_history_logs_again_is_hidden_with_its_group():
    is_drawn = ROWS["impression"].str.endswith("7")
    clicks = ROWS.loc[(ROWS["clicked"] > 0) & ~is_drawn, ["user", "item", "timestamp"]]
    history = clicks.assign(timestamp=clicks["timestamp"] + 5)
    split = grouped(ROWS[~is_drawn], ROWS[is_drawn], history=history).split
    held, kept = split.held_out(0), split.kept(0).pairs
    clicked = held.pairs.take(held.values > 0)
    again = {*zip(clicked.users, clicked.items, clicked.times + 5, strict=True)}
    assert again.isdisjoint(zip(kept.users, kept.items, kept.times, strict=True))
    assert np.sum(kept.groups == -1) > len(history) / 2


def test_a_file_of_folds_is_matched_in_the_training_files_order():
    train, test = earlier_and_later(ROWS)
    holdout, folds = grouped(train, test), train["impression"].str[1:].astype(int) % 2
    data = holdout.split.competition
    given = read_folds(train[["user", "item"]].assign(fold=folds), data)
    assert holdout.splitter.given(given).held_out(1).sum() == folds.sum()
    given = read_folds(train[["user", "item"]].assign(fold=train.index % 2), data)
    with pytest.raises(InputError, match="one group in two folds"):
        holdout.splitter.given(given)


def test_labels_that_are_all_hits_are_refused_unless_the_metric_takes_grades():
    train, test = earlier_and_later(
        ROWS.assign(relevance=ROWS["clicked"] + 1).drop(columns="clicked")
    )
    data = grouped(train, test).split.competition
    checked_task(data, find_metric("ndcg@5"), rounded=False)
    with pytest.raises(InputError, match=r"every candidate is a hit.*--liked-from"):
        checked_task(data, find_metric("gauc"), rounded=False)
