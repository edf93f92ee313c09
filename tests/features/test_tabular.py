from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from svdstack.data.columns import PART, Column
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.features.rating_statistics import Histograms, RatingFeatures
from svdstack.features.tabular import Tabulator
from svdstack.features.target_encoding import (
    ITEM,
    MAX_CROSSES,
    USER,
    choose_crosses,
    histogram_bars,
)

SIZE = 900


def category(values):
    return Column("category", pd.Categorical(np.asarray(values).astype(str)))


@pytest.fixture
def ratings():
    rng = np.random.default_rng(0)
    context = {
        "place": category(rng.integers(4, size=SIZE)),
        PART: Column("part", np.arange(SIZE) % 3),
    }
    users, items = rng.integers(20, size=(2, SIZE), dtype=np.int32)
    pairs = Pairs(users, items, 1e9 + 30.0 * rng.integers(50, size=SIZE), context)
    return Ratings(pairs, np.float32(rng.integers(1, 6, SIZE)))


def table_of(ratings, asked):
    tabulator = Tabulator.of(Dataset(ratings, 20, 20))
    return tabulator.tabulate(asked, np.zeros(len(asked), np.float32))[1]


def test_no_feature_of_a_row_knows_its_own_parts_ratings(ratings):
    inside = np.arange(SIZE) % 3 == 0
    flipped = replace(ratings, values=np.where(inside, 6 - ratings.values, ratings.values))
    before, after = (np.nan_to_num(table_of(known, ratings.pairs)) for known in (ratings, flipped))
    unchanged = (before == after).all(axis=1)
    assert unchanged[inside].all()
    assert not unchanged[~inside].any()


def test_the_order_of_the_rows_changes_no_feature(ratings):
    by_answer = ratings.take(np.argsort(ratings.values, kind="stable"))
    before, after = (table_of(known, ratings.pairs) for known in (ratings, by_answer))
    np.testing.assert_allclose(before, after, atol=1e-5)


def test_features_on_a_small_case():
    def pairs(users, places, seconds):
        codes = np.int32(users)
        return Pairs(codes, codes * 0, 1e9 + np.float64(seconds), {"place": category(places)})

    known = Ratings(
        pairs([0, 0, 0, 1], ["home", "home", "work", "home"], [0, 100, 100, 90]),
        np.float32([1, 2, 5, 4]),
    )
    asked, levels = pairs([0], ["home"], [90]), np.float32([1, 2, 4, 5])
    source = RatingFeatures(known, ((USER,), (ITEM,), (USER, "place")), levels)
    found = {name: value for name, (value,) in source.features(asked, np.float32([1]))}
    expected = {
        "user × place: count": 2,
        "user × place: mean": 1.5 - 1,
        "item: histogram up to 4": 1 / (4 + 1),
        "user: time since the first rating": 90,
        "user: time until the next rating": 10,
        "user: ratings before": 1,
        "user: count within the same second": 0,
        "user: mean within a minute": 3.5 - 1,
        "user: mean of the moment before": 1 - 1,
        "user: mean of the moment after": 3.5 - 1,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    by_user, by_item, _, same_second, ten_minutes = (
        Histograms(known, levels).lookup(asked)[0].tolist()
    )
    assert (by_user, by_item, same_second) == ([1, 1, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0])
    assert ten_minutes == by_user


def test_crosses_are_capped_and_leave_out_a_column_that_names_each_row(ratings):
    rng = np.random.default_rng(0)
    columns = {f"c{n}": category(rng.integers(2, size=SIZE)) for n in range(100)}
    crosses = choose_crosses(ratings.pairs.with_columns(columns | {"own": category(range(SIZE))}))
    assert sum(len(cross) == 1 for cross in crosses) == 103
    assert 40 < sum(len(cross) > 1 for cross in crosses) <= MAX_CROSSES
    assert not any("own" in cross for cross in crosses)


def test_effects_separate_what_the_means_of_crosses_mix_up():
    """A rating is one effect of the pair plus one of the user's visit, and no noise."""
    rng, size = np.random.default_rng(0), 6_000
    users, items, days, hours = (rng.integers(n, size=size, dtype=np.int32) for n in (20, 12, 4, 3))
    values = (
        rng.normal(size=(20, 12))[users, items] + rng.normal(size=(20, 4, 3))[users, days, hours]
    )
    context = {"day": Column("number", 1.0 * days), "hour": Column("number", 1.0 * hours)}
    rows = Ratings(Pairs(users, items, context=context), np.float32(values))
    known, asked = rows.take(slice(5_000)), rows.take(slice(5_000, None))
    source = RatingFeatures(known, choose_crosses(known.pairs), histogram_bars(known.values))
    errors = {name: np.nanstd(one) for name, one in source.features(asked.pairs, asked.values)}
    best_mean = min(error for name, error in errors.items() if name.endswith(": mean"))
    assert errors["effects: all"] < 0.4 * best_mean
