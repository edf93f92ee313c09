"""The test goes through the ensemble a block at a time."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from svdstack.arrays import UNBOUNDED
from svdstack.data.candidates import Top
from svdstack.data.synthetic import make_shop
from svdstack.ensemble.members import Fitted, Role
from svdstack.ensemble.stacker import RidgeStacker
from svdstack.io.loading import load_competition
from svdstack.metrics.registry import find_metric
from svdstack.models.registry import create
from svdstack.tasks import test_set
from svdstack.tasks.task import make_task


@pytest.fixture(scope="module")
def task():
    return make_task(load_competition(make_shop(2_000, 800)[0], lists=10), find_metric("map@10"))


@pytest.fixture(scope="module")
def model(task):
    data = task.training_data(Role.RETRIEVER)
    members = {name: create(name).train(data) for name in ("rp3beta", "popularity")}
    stacker = replace(RidgeStacker.of_one(0, 2, UNBOUNDED), shares=np.array([0.9, 0.1]))
    return task.ensemble(members, {}, stacker)


def test_memory_grows_with_the_users_by_little_more_than_their_lists(task, model):
    def peak(copies):
        test = replace(task.test, users=np.tile(task.test.users, copies))
        tracemalloc.start()
        test.predict(model, test_set.TestPass())
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)  # The model's histories are laid out once.
    one_list = 4 * 10
    assert (peak(20) - peak(4)) / (16 * len(task.test.users)) < 3 * one_list


def test_blocks_threads_and_ready_made_lists_change_nothing(task, model, monkeypatch):
    kept = {name: [] for name in model.members}
    how = test_set.TestPass(keep=lambda name, block: kept[name].append(block))
    expected = task.test.predict(model, how).submitted
    ready = {"rp3beta": Top.joined(kept["rp3beta"])}
    without = replace(model, members=model.members | {"rp3beta": Fitted()})

    monkeypatch.setattr("svdstack.ensemble.retrieval._LISTED_AT_ONCE", 20_000)
    found = task.test.predict(without, test_set.TestPass(ready, threads=2)).submitted
    np.testing.assert_array_equal(found, expected)
    served = model.recommend(model.users.decode(task.test.users))["item"]
    assert served.tolist() == list(model.items.decode(expected.ravel()))
