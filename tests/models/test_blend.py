"""Using a trained model: its file, recommendations and fold-in."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error as rmse

from svdstack import InputError, load

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(scope="module")
def model(small, split):
    return small("svdpp").fit(*split[:2])


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model.svdstack")
    return tmp_path / "model.svdstack"


def rewrite(path, change):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            file.writestr(name, content)


def test_format_1_still_loads():
    expected = pd.read_csv(FORMATS / "model-1.csv", dtype={"user": str, "item": str})
    blend = load(FORMATS / "model-1.svdstack")
    np.testing.assert_allclose(blend.predict(expected.iloc[:, :3]), expected["rating"], atol=1e-4)
    assert (
        len(blend.fold_in([["somebody", expected["item"][0]]], [5]).recommend("somebody", 3)) == 3
    )


def test_a_new_process_needs_only_the_file(model, saved):
    code = "import svdstack, sys; print(svdstack.load(sys.argv[1]).predict([[3, 4]])[0])"
    printed = subprocess.run([sys.executable, "-c", code, saved], capture_output=True, check=True)
    assert float(printed.stdout) == model.predict([[3, 4]])[0]


def test_damage_anywhere_is_refused_or_harmless(model, saved, split):
    whole, rng, refused = saved.read_bytes(), np.random.default_rng(0), 0
    for at in rng.integers(len(whole), size=40):
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        try:
            np.testing.assert_array_equal(load(saved).predict(split[2]), model.predict(split[2]))
        except InputError:
            refused += 1
    assert refused > 30
    saved.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="damaged"):
        load(saved)


def test_a_newer_format_is_refused(saved):
    rewrite(saved, lambda members: members.update({"svdstack.json": json.dumps({"format": 3})}))
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        load(saved)


def test_pickles_and_other_classes_are_not_loaded(saved, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    rewrite(
        saved, lambda members: members.update({"0.npy": (tmp_path / "objects.npy").read_bytes()})
    )
    with pytest.raises(InputError, match="allow_pickle"):
        load(saved)
    manifest = json.dumps({"format": 1, "content": {"class": "Path", "fields": {"dict": {}}}})
    rewrite(saved, lambda members: members.update({"svdstack.json": manifest}))
    with pytest.raises(InputError, match="not the kind of svdstack file"):
        load(saved)


def test_recommendations_are_the_best_unseen_items(model, split):
    X = split[0]
    user = X["user"][0]
    unseen = sorted(set(X["item"]) - set(X["item"][X["user"] == user]))
    scores = model.predict([[user, item] for item in unseen])
    top = model.recommend(user, n=5)
    np.testing.assert_array_equal(top["rating"], np.sort(scores)[::-1][:5])
    np.testing.assert_array_equal(top["rating"], model.predict(top[["user", "item"]]))
    assert sorted(model.recommend(user, n=1000)["item"].astype(int)) == unseen
    assert len(model.recommend(n=2)) == 2 * X["user"].nunique()
    with pytest.raises(InputError, match="does not know user 'nobody'"):
        model.recommend("nobody")


@pytest.mark.parametrize("suffix", ["", "-dual"])
def test_fold_in_comes_close_to_training_again(name, suffix, small, split):
    X, y = split[0][["user", "item", "timestamp"]], split[1]
    new = X["user"] % 8 == 0
    given = new & (X.sample(frac=1, random_state=0).groupby("user").cumcount() < 15).sort_index()
    asked, trained = X[new & ~given], small(name + suffix).fit(X[~new], y[~new])
    before = trained.predict(asked)
    folded = trained.fold_in(X[given], y[given])
    again = small(name + suffix).fit(X[~new | given], y[~new | given])
    cold, warm, best = (
        rmse(y[asked.index], p) for p in (before, folded.predict(asked), again.predict(asked))
    )
    assert warm < min(cold - 0.04, best + 0.04)
    np.testing.assert_array_equal(trained.predict(asked), before)
    np.testing.assert_array_equal(folded.predict(X[~new]), trained.predict(X[~new]))
    user = X["user"][given].iloc[0]
    assert set(folded.recommend(user, n=1000)["item"].astype(int)).isdisjoint(
        X["item"][given & (X["user"] == user)]
    )
