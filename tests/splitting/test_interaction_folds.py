"""Holdouts of interactions, and the negatives that are sampled beside them."""

import numpy as np
import pandas as pd
import pytest

from fitting import folds_of, splitter_of
from svdstack.data.repeats import pair_keys
from svdstack.data.synthetic import make_shop
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions


@pytest.fixture(scope="module")
def rows():
    return pd.concat(make_shop(400, 800), ignore_index=True).sort_values(["user", "timestamp"])


def holdout(train, test=None, **options):
    lists = None if options.get("implicit") else 10
    data = load_competition(train, test, options=ReadOptions(**options), lists=lists)
    folds = folds_of(data, probe=True)
    return folds.scheme, folds.held_out(0)


def test_the_holdout_mirrors_the_test(rows):
    in_test = {
        "time": rows["timestamp"] > rows["timestamp"].quantile(0.9),
        "user-latest": rows.groupby("user").cumcount(ascending=False) < 2,
        "random": np.random.default_rng(0).random(len(rows)) < 0.1,
    }
    for expected, marks in in_test.items():
        train = rows[~marks]
        scheme, held = holdout(train, rows[marks], implicit=True)
        assert scheme == expected
        first, last = (
            part.groupby("user")["timestamp"].agg(how)
            for part, how in ((train[held], "min"), (train[~held], "max"))
        )
        assert ((first - last).dropna() >= 0).all() == (scheme != "random")
        assert (first.min() >= last.max()) == (scheme == "time")


def test_the_answers_of_lists_choose_no_holdout(rows):
    marks = np.random.default_rng(0).random(len(rows)) < 0.1
    scheme, held = holdout(rows[~marks], rows[marks])
    assert scheme == "time"
    assert (held == holdout(rows[~marks], rows[marks][["user"]].drop_duplicates())[1]).all()


def test_row_order_counts_only_when_it_is_said_to(rows):
    pairs = rows[["user", "item"]]
    assert holdout(pairs)[0] == "random"
    scheme, held = holdout(pairs, in_order=True)
    assert scheme == "user-latest"
    assert pd.Series(held).groupby(pairs["user"].to_numpy()).is_monotonic_increasing.all()


def test_only_the_target_users_lose_rows(rows):
    targets = pd.DataFrame({"user": range(1, 60)})
    _, held = holdout(rows[["user", "item"]], targets)
    assert set(rows["user"][held]) <= set(targets["user"])


@pytest.mark.parametrize(("by_popularity", "share"), [(False, 0.1), (True, None)])
def test_false_pairs_are_drawn_as_the_tests_were(rows, by_popularity, share):
    rng, rows = np.random.default_rng(0), rows[["user", "item"]]
    true = rows.groupby("user").sample(1, random_state=0)
    pool = rows["item"] if by_popularity else rows["item"].unique()
    false = pd.DataFrame({"user": true["user"].repeat(9), "item": rng.choice(pool, 9 * len(true))})
    test, options = pd.concat([true, false]), ReadOptions(implicit=True, positive_share=share)
    data = load_competition(rows.drop(true.index), test, options=options)
    judged = splitter_of(data).with_negatives(folds_of(data, probe=True))
    assert f"drawn {'by popularity' if by_popularity else 'evenly'}," in judged.reason
    assert judged.rows.values.mean() == pytest.approx(0.1, abs=0.005)
    known, asked = (pair_keys(p.users, p.items) for p in (data.ratings.pairs, judged.rows.pairs))
    assert (np.isin(asked, known) == judged.rows.values).all()
    assert not len(data.dataset().history)
