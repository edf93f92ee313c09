"""A fold's answers never reach what predicts that fold."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fitting import RETRIEVERS, fit, folds_of, quick_pins
from svdstack.data.synthetic import make_shop
from svdstack.ensemble.members import Role
from svdstack.features.rating_statistics import meta_features
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.metrics.metric import RMSE
from svdstack.metrics.registry import find_metric
from svdstack.models.registry import DUAL, create, named
from svdstack.tasks.task import make_task


@pytest.fixture(scope="module")
def ratings(files, reviews):
    """Two holdouts that differ in the ratings of fold 0, and only in those."""
    texts = {"review": reviews[0]["review"], "headline": reviews[0]["review"].str[-30:]}
    train, test = (pd.read_csv(path).assign(**texts) for path in (files.train, files.test))
    data = load_competition(train, test, history=files.history)
    folds = folds_of(data, n_folds=3)
    values = np.where(folds.held_out(0), 12 - data.ratings.values, data.ratings.values)
    changed = replace(data, ratings=replace(data.ratings, values=values))
    return [make_task(one, RMSE).hold_out(folds) for one in (data, changed)]


@pytest.fixture(scope="module")
def lists():
    """Two holdouts in which the items of fold 0 are dealt differently among its rows."""
    data = load_competition(make_shop(500, 400)[0], options=ReadOptions(allow_seen=True), lists=10)
    folds, pairs = folds_of(data, "random", 3), data.ratings.pairs
    items = pairs.items.copy()
    items[folds.held_out(0)] = np.random.default_rng(0).permutation(items[folds.held_out(0)])
    dealt = replace(data, ratings=replace(data.ratings, pairs=replace(pairs, items=items)))
    return [make_task(one, find_metric("map@10")).hold_out(folds) for one in (data, dealt)]


@pytest.mark.parametrize("stops_early", [False, True])
@pytest.mark.parametrize("side", ["", DUAL])
@pytest.mark.parametrize("name", named(Role.SCORER, Role.RERANKER))
def test_in_any_model_of_ratings(ratings, name, side, stops_early):
    pins = {"n_factors": 4, "n_epochs": 6, "early_stopping": stops_early}
    pins = {param: pins[param] for param in pins.keys() & create(name).get_params()}

    def unchanged(fold):
        before, after = (fit(name + side, pins, one, fold).predictions for one in ratings)
        return before == after

    assert unchanged(0).all()
    assert unchanged(1).mean() < 0.1


def test_in_the_meta_features(ratings):
    before, after = (one.by_fold(meta_features) for one in ratings)
    assert np.array_equal(before[0], after[0])
    assert (before[1] == after[1]).all(axis=1).mean() < 0.1


@pytest.mark.parametrize("name", [name for name in RETRIEVERS if "content" not in name])
def test_in_any_retriever(lists, name):
    def unchanged(fold):
        before, after = (fit(name, quick_pins(name), one, fold).predictions for one in lists)
        return np.array_equal(before.items, after.items) and np.array_equal(
            before.scores, after.scores
        )

    assert unchanged(0)
    assert not unchanged(1)


def reranker_rows(holdout):
    stage = holdout.stage(Role.RETRIEVER, {})
    by_fold = [fit("rp3beta", {}, holdout, fold).predictions for fold in range(3)]
    members = {"rp3beta": stage.validation.gather(by_fold)}
    holdout = holdout.with_candidates(members)
    rows = holdout.stage(Role.RERANKER, members).validation.rows.truth
    columns = {name: column.values for name, column in rows.pairs.context.items()}
    table = pd.DataFrame({"user": rows.pairs.users, "item": rows.pairs.items} | columns)
    first = holdout.rows.parts == 0
    return table[first].reset_index(drop=True), rows.values[first], table[~first]


def test_in_the_rerankers_candidates_and_features(lists):
    (before, labels, rest), (after, other_labels, other_rest) = map(reranker_rows, lists)
    assert {"rp3beta: place", "item: count", "times had", "member: rp3beta"} < set(before)
    pd.testing.assert_frame_equal(before, after)
    assert labels.sum() > other_labels.sum()
    assert not rest.equals(other_rest)


def test_in_the_rerankers_features_of_given_pairs():
    train, test = make_shop(500, 400)
    options = ReadOptions(implicit=True, ignore_times=True)
    data = load_competition(train, test[["user", "item"]], options=options)
    holdout = make_task(data, find_metric("auc")).hold_out(folds := folds_of(data, "random", 3))
    table, _, _ = reranker_rows(holdout)
    counts = np.bincount(data.ratings.pairs.items[~folds.held_out(0)], minlength=len(data.items))
    assert np.allclose(table["item: count"], np.log1p(counts[table["item"]]), atol=0.01)
