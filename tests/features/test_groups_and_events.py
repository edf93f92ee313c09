"""The features of groups, exposures and events, against pandas."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from impressions import earlier_and_later, make_impressions, make_shop
from svdstack.data.candidates import Candidates, queries_for
from svdstack.data.columns import Column
from svdstack.data.interactions import Pairs
from svdstack.ensemble.feedback import ImplicitFeedback, histories_of
from svdstack.ensemble.members import Role
from svdstack.features.event_features import EventFeatures, conversion_by_kind
from svdstack.features.exposure_features import ClickRates, ExposureFeatures
from svdstack.features.group_features import GroupFeatures
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.metrics.registry import find_metric
from svdstack.tasks.task import make_task

TRAIN, TEST = earlier_and_later(make_impressions(200))


def columns_of(source, data, pairs):
    histories = histories_of(data.ratings, ImplicitFeedback(data.implicit), len(data.items))
    queries, given = queries_for(pairs, histories)
    found = source.fit(data.ratings)(queries, replace(given, shown=pairs))
    return pd.DataFrame({name: column.numbers.astype(float) for name, column in found.items()})


@pytest.fixture(scope="module")
def logged():
    return load_competition(
        TRAIN, candidates=TEST, options=ReadOptions(group="impression"), lists=5
    )


def test_a_number_is_set_against_its_group():
    rng = np.random.default_rng(0)
    groups, price = np.sort(rng.integers(40, size=200)), pd.Series(rng.integers(4, size=200) / 2)
    price[rng.random(200) < 0.1] = np.nan
    zeros = np.zeros(200, np.int32)
    pairs = Pairs(zeros, zeros, None, {"price": Column("number", price.to_numpy())}).in_groups(
        groups
    )
    found = GroupFeatures().fit(None)(None, Candidates.by_user(pairs, 1))
    by_group = price.groupby(groups)
    varies = by_group.transform("nunique", dropna=False) > 1
    expected = {
        "price: rank in the group": (by_group.rank(ascending=False) - 1).where(varies),
        "price: gap to the group's mean": (price - by_group.transform("mean")).where(varies),
        "price: gap to the group's best": (price - by_group.transform("max")).where(varies),
        "group: size": by_group.transform("size"),
    }
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name].numbers, values, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("counted", ["all", "earlier", "none"])
def test_exposures_count_the_rows_that_they_may(logged, counted):
    found, test = columns_of(ExposureFeatures(counted, True), logged, logged.test), logged.test
    shown = logged.ratings.pairs if counted == "none" else Pairs.joined(logged.ratings.pairs, test)
    gaps = np.where(test.items[:, None] == shown.items, test.times[:, None] - shown.times, np.nan)
    theirs = test.users[:, None] == shown.users
    expected = {
        "item: shown in the six hours before": ((gaps > 0) & (gaps <= 21_600)).sum(axis=1),
        "pair: shown before": ((gaps > 0) & theirs).sum(axis=1),
        "item: time since first shown": pd.DataFrame(gaps).where(gaps > 0).max(axis=1),
        "item: time since last shown": pd.DataFrame(gaps).where(gaps > 0).min(axis=1),
    }
    if counted != "earlier":
        expected["item: shown in the hour after"] = ((gaps < 0) & (gaps >= -3_600)).sum(axis=1)
        expected["pair: time until next shown"] = (
            pd.DataFrame(-gaps).where((gaps < 0) & theirs).min(axis=1)
        )
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], np.log1p(values), rtol=1e-3, err_msg=name)
    assert found.columns.str.contains("after|until").any() == (counted != "earlier")


def test_a_click_rate_is_shrunk_to_the_overall_one(logged):
    found = columns_of(ClickRates((("slot",),)), logged, logged.test)["slot: click rate"]
    centred = (TRAIN["clicked"] - TRAIN["clicked"].mean()).groupby(TRAIN["slot"])
    expected = (centred.sum() / (centred.size() + 10))[
        np.asarray(logged.test.context["slot"].values)
    ]
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_logged_row_asks_with_nothing_later_than_itself(logged):
    histories = histories_of(logged.ratings, ImplicitFeedback(logged.implicit), len(logged.items))
    pairs = logged.ratings.pairs
    queries, given = queries_for(pairs, histories)
    sizes = np.bincount(queries.interactions[0], minlength=len(queries))[given.query_of_row]
    clicks = pairs.take(logged.ratings.values > 0)
    earlier = (pairs.users[:, None] == clicks.users) & (pairs.times[:, None] >= clicks.times)
    assert sizes.tolist() == earlier.sum(axis=1).tolist()


def test_each_kind_of_event_is_counted_with_its_conversion():
    rows, _ = make_shop(60)
    data = load_competition(rows, options=ReadOptions(target_event="buy"), lists=5)
    asked = Pairs(data.ratings.pairs.users, data.ratings.pairs.items)
    found = columns_of(EventFeatures(data.implicit.events), data, asked)
    for kind in ("view", "cart", "buy"):
        is_it = rows["action"] == kind
        for side, keys in {"user": ["user"], "item": ["item"], "pair": ["user", "item"]}.items():
            counts = is_it.groupby([rows[key] for key in keys]).transform("sum")
            np.testing.assert_allclose(
                found[f"{side}: count of {kind}"], np.log1p(counts), atol=2e-3
            )
    ages = (rows["timestamp"].max() - rows["timestamp"]) / np.ptp(rows["timestamp"])
    since = (
        ages.where(rows["action"] == "cart").groupby([rows["user"], rows["item"]]).transform("min")
    )
    np.testing.assert_allclose(found["pair: time since cart"], since, atol=1e-3)
    np.testing.assert_allclose(found["user: conversion from cart"], 0.5, atol=0.01)

    trained = make_task(data, find_metric("map@5")).training_data(Role.RETRIEVER)
    np.testing.assert_allclose(
        conversion_by_kind(trained), [1 / 6, 1, 1 / 2, 1 / 6, 1 / 6], atol=0.01
    )
