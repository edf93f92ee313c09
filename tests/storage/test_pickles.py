"""A pickle names only `svdstack` itself, so that modules may move between releases."""

import copy
import pickle
import pickletools
import subprocess
import sys

import pandas as pd
import pytest
from sklearn.base import clone

import svdstack
from svdstack.data.synthetic import make_shop
from svdstack.models.estimator import DefaultSeed


class OwnSVD(svdstack.BiasedSVD):
    pass


@pytest.fixture(scope="module")
def models(small_demo):
    X, y = small_demo.train[["user", "item"]], small_demo.train["rating"]
    slim = svdstack.SLIM(l2=5.0).fit(make_shop(100, 80)[0])
    return {
        "ratings": svdstack.Neighbours(n_factors=4, n_epochs=2).fit(X, y),
        "retriever": slim,
        "ensemble": slim.fold_in(pd.DataFrame({"user": "new", "item": [1, 2]})),
        "subclass": OwnSVD(n_factors=4, n_epochs=2).fit(X, y),
    }


@pytest.mark.parametrize("name", ["ratings", "retriever", "ensemble", "subclass"])
def test_a_pickle_names_no_private_module_and_gives_the_same_lists(models, name):
    model = models[name]
    pickled = pickle.dumps(model)
    words = [word for _, word, _ in pickletools.genops(pickled) if isinstance(word, str)]
    assert "svdstack:load" in words
    assert not [word for word in words if word.startswith("svdstack.")]
    for again in (pickle.loads(pickled), copy.deepcopy(model)):
        assert type(again) is type(model)
        pd.testing.assert_frame_equal(again.recommend(n=3), model.recommend(n=3))


def test_settings_survive_and_a_seed_that_nobody_typed_stays_so(models):
    again = pickle.loads(pickle.dumps(models["retriever"]))
    assert again.get_params() == models["retriever"].get_params() != svdstack.SLIM().get_params()
    assert isinstance(clone(again).random_state, DefaultSeed)
    typed = pickle.loads(pickle.dumps(svdstack.SVD(random_state=0)))
    assert not isinstance(typed.random_state, DefaultSeed)


def test_a_new_process_needs_no_import(models):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).recommend(1, 1)['item'][0])"
    model = models["retriever"]
    done = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(model), capture_output=True, check=True
    )
    assert done.stdout.decode().strip() == model.recommend(1, 1)["item"][0]


def test_a_module_that_never_existed_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        __import__("svdstack.models.nothing")
