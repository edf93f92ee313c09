"""Validation pairs are made up as the test's were, whichever way that was."""

import numpy as np
import pandas as pd
import pytest

from fitting import folds_of, splitter_of
from svdstack.data.interactions import Pairs
from svdstack.ensemble.output import top_share
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions

N_USERS, N_ITEMS = 600, 5_000
POPULARITY = 1 / (np.arange(N_ITEMS) + 10)


def drawn(each, weights, seed):
    items = np.random.default_rng(seed).choice(N_ITEMS, N_USERS * each, p=weights / weights.sum())
    return pd.DataFrame({"user": np.arange(N_USERS).repeat(each), "item": items})


def validation(train, test, **options):
    data = load_competition(train, test, options=ReadOptions(implicit=True, **options))
    folds = folds_of(data, probe=True)
    return data, folds, splitter_of(data).with_negatives(folds).rows


@pytest.mark.parametrize("power", [0, 0.5, 1])
@pytest.mark.parametrize("n_false", [1, 19])
def test_false_pairs_are_as_new_and_as_popular_as_the_tests(power, n_false):
    train, false = drawn(15, POPULARITY, 0).drop_duplicates(), drawn(n_false, POPULARITY**power, 1)
    data, folds, rows = validation(train, pd.concat([drawn(1, POPULARITY, 2), false]))
    assert rows.values.mean() == pytest.approx(1 / (1 + n_false), abs=0.01)
    kept = np.bincount(data.ratings.pairs.items[~folds.held_out(0)], minlength=len(data.items))
    ours = kept[rows.pairs.items[rows.values == 0]]
    theirs = train["item"].value_counts().reindex(false["item"], fill_value=0)
    for least in (1, 5):
        assert np.mean(ours >= least) == pytest.approx(np.mean(theirs >= least), abs=0.08)


def test_pairs_stay_within_the_tests_pool_of_items():
    train, pool = drawn(15, POPULARITY, 0).drop_duplicates(), np.arange(N_ITEMS) < 300
    test = pd.concat([drawn(1, POPULARITY * pool, 2), drawn(49, 1.0 * pool, 1)])
    data, _, rows = validation(train, test)
    assert rows.values.mean() == pytest.approx(1 / 50, abs=0.002)
    assert data.items.decode(rows.pairs.items).astype(int).max() < 300


def test_a_test_of_new_items_is_validated_on_new_items():
    train = drawn(15, POPULARITY * (np.arange(N_ITEMS) < 300), 0).drop_duplicates()
    data, folds, rows = validation(train, drawn(4, 1.0 * (np.arange(N_ITEMS) > 4_900), 1))
    assert not np.isin(rows.pairs.items, data.ratings.pairs.items[~folds.held_out(0)]).any()


def test_a_test_of_rated_pairs_is_validated_on_liked_against_disliked():
    rated = drawn(20, POPULARITY, 0).drop_duplicates().sample(frac=1, random_state=0)
    rated["rating"] = np.random.default_rng(0).integers(1, 6, len(rated))
    train, test = rated[2_000:], rated[:2_000][["user", "item"]]
    data, folds, rows = validation(train, test, liked_from=4)
    held = train[folds.held_out(0)]
    assert (len(rows), rows.values.sum()) == (len(held), (held["rating"] >= 4).sum())
    with_drawn = pd.concat(
        [test, test.assign(item=drawn(4, POPULARITY**0, 1)["item"][:2_000].array)]
    )
    data, folds, rows = validation(train, with_drawn, liked_from=4)
    assert not np.isin(rows.pairs.items, data.ratings.pairs.items).all()


def test_ties_go_neither_by_row_nor_by_code():
    pairs = Pairs(np.arange(500, dtype=np.int32).repeat(4), np.tile(np.int32([0, 1, 2, 3]), 500))
    tied, order = np.full(2_000, 0.5, np.float32), np.random.default_rng(0).permutation(2_000)
    chosen = top_share(pairs, tied, 0.5)
    assert (chosen.reshape(500, 4).sum(axis=1) == 2).all()
    assert chosen.reshape(500, 4).mean(axis=0) == pytest.approx([0.5] * 4, abs=0.08)
    assert (top_share(pairs.take(order), tied, 0.5) == chosen[order]).all()
    unknown = Pairs(np.zeros(4, np.int32), np.full(4, -1, np.int32))
    assert np.ptp(top_share(unknown, tied[:4], 0.5)) == 0
