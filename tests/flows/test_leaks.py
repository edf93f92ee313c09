"""A fold's ratings never reach what predicts that fold."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from svdstack.features.rating_statistics import meta_features
from svdstack.io.loading import load_competition
from svdstack.jobs.job import execute
from svdstack.jobs.problem import Problem
from svdstack.jobs.recipes import recipes_for
from svdstack.models.registry import DUAL, MODELS, create
from svdstack.settings.settings import Settings


@pytest.fixture(scope="module")
def problems(files, reviews):
    """Two problems that differ in the ratings of fold 0, and only in those."""
    texts = {"review": reviews[0]["review"], "headline": reviews[0]["review"].str[-30:]}
    train, test = (pd.read_csv(path).assign(**texts) for path in (files.train, files.test))
    data = load_competition(train, test, history=files.history)
    folds = data.make_folds(n_folds=3)
    values = np.where(folds.held_out(0), 12 - data.ratings.values, data.ratings.values)
    changed = replace(data, ratings=replace(data.ratings, values=values))
    before, after = Problem(data, folds), Problem(changed, folds)
    with before.shared(), after.shared():
        yield before, after


@pytest.mark.parametrize("stops_early", [False, True])
@pytest.mark.parametrize("name", [name + side for name in MODELS for side in ("", DUAL)])
def test_in_any_model(problems, name, stops_early):
    pins = {"n_factors": 4, "n_epochs": 6, "early_stopping": stops_early}
    pins = {param: pins[param] for param in pins.keys() & create(name).get_params()}
    (recipe,) = recipes_for(Settings.of({"models": name, "set": {name: pins}}), use_preset=False)

    def unchanged(fold):
        before, after = (execute(recipe.job(p, fold, {}), 1).predictions for p in problems)
        return before == after

    assert unchanged(0).all()
    assert unchanged(1).mean() < 0.1


def test_in_the_meta_features(problems):
    before, after = (problem.out_of_fold(meta_features) for problem in problems)
    unchanged, in_fold = (before == after).all(axis=1), problems[0].parts == 0
    assert unchanged[in_fold].all()
    assert unchanged[~in_fold].mean() < 0.1
