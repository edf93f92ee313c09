"""A model, and a metric, are each added with one module and one line in a registry."""

import importlib.util
import sys

import numpy as np
import pandas as pd
import pytest

import svdstack
from svdstack.data.stored import TAGS
from svdstack.metrics.registry import METRICS
from svdstack.models.registry import MODELS

MODEL = '''
from dataclasses import dataclass

import numpy as np

from svdstack.arrays import Floats
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import summarise
from svdstack.data.stored import stored
from svdstack.ensemble.members import Scorer
from svdstack.models.estimator import RatingEstimator, OneStep
from svdstack.models.parameters import Positive, Uniform, with_settings


@with_settings
class ItemMean(RatingEstimator):
    """Each item's mean rating, shrunk towards the overall mean.

    Settings:
        shrinkage: How many ratings of the overall mean each item is given.
    """

    shrinkage: Positive = 500.0

    has_dual = False

    def trainer(self, data, rng):
        return OneStep(lambda threads: self._means(data))

    def search_space(self, data):
        return {"shrinkage": Uniform(1, 500, log=True)}

    def memory(self, n_ratings, n_users, n_items):
        return 16 * n_ratings

    def _means(self, data):
        summary, items = data.derived(summarise), data.ratings.pairs.items
        sums = np.bincount(items, data.ratings.values - summary.mean, data.n_items + 1)
        counts = np.bincount(items, minlength=data.n_items + 1)
        means = summary.mean + sums / (counts + self.shrinkage)
        return ItemMeans(summary.scale, means.astype(np.float32))


@stored("ItemMeans")
@dataclass(frozen=True, eq=False)
class ItemMeans(Scorer):
    means: Floats

    def estimate(self, pairs):
        return self.means[known_or_last(pairs.items, len(self.means))]

    def fold_in(self, new, trained_on):
        return self
'''

METRIC = '''
import numpy as np

from svdstack.metrics.metric import Metric


def within_half(truth, submitted):
    """The share of the rows that are off by at most half a star."""
    return float(np.mean(np.abs(truth - submitted) <= 0.5))


WITHIN_HALF = Metric("within-half", within_half, higher_is_better=True)
'''


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    """Imports source text as if it were a file of the package."""

    def add(name, source):
        path = tmp_path / f"{name}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return module

    before = set(TAGS)
    yield add
    for added in set(TAGS) - before:
        del TAGS[added]


def test_a_new_model_and_a_new_metric_serve_a_whole_run(add_module, files, workspace, monkeypatch):
    model = add_module("svdstack.models.item_mean", MODEL)
    metric = add_module("svdstack.metrics.within_half", METRIC)
    monkeypatch.setitem(MODELS, "item-mean", model.ItemMean)
    monkeypatch.setitem(METRICS, "within-half", metric.WITHIN_HALF)

    run = svdstack.run(
        train=files.train,
        test=files.test,
        models=["item-mean", "biased-svd"],
        metric="within-half",
        set={"biased-svd": {"n_factors": 4, "n_epochs": 8}},
        trials=4,
        folds=2,
        threads=1,
        workspace=workspace,
    )

    assert run.metric == "within-half"
    study = run.studies()["item-mean"]
    assert study.best_value == max(trial.value for trial in study.trials if trial.value)
    assert study.best_params["shrinkage"] < 500

    submitted = pd.read_csv(run.submission).iloc[:, -1]
    truth = pd.read_csv(files.solution)["rating"]
    score = svdstack.score(run.submission, files.solution, metric="within-half").score
    assert score == pytest.approx(metric.within_half(truth, submitted))
    assert run.cv_score == pytest.approx(score, abs=0.1)

    loaded = svdstack.load(run.model_file)
    assert set(loaded.members) == {"item-mean", "biased-svd"}
    assert isinstance(loaded.members["item-mean"], model.ItemMeans)
    np.testing.assert_allclose(loaded.predict(pd.read_csv(files.test)), submitted, atol=1e-4)
