"""A model file predicts as its model did, or is refused with a message."""

import io
import json
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest

from model_edits import (
    FORMATS,
    MANIFEST,
    edited,
    is_refused,
    members_of,
    npy,
    originals,
    places,
    write,
)
from svdstack import InputError, RP3Beta, load
from svdstack.ensemble.output import Output


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return originals(tmp_path_factory.mktemp("originals"))


@pytest.fixture
def saved(svdpp, tmp_path):
    svdpp.save(tmp_path / "model.svdstack")
    return tmp_path / "model.svdstack"


def rewrite(path, change):
    change(members := members_of(path))
    write(path, members)


def replace_an_array(path, content):
    name = next(name for name in members_of(path) if name.endswith(".npy"))
    rewrite(path, lambda members: members.update({name: content}))


@pytest.mark.parametrize("number", [3, 4])
def test_later_formats_still_load(number):
    rows = pd.read_csv(FORMATS / f"text-{number}.csv")
    found = load(FORMATS / f"text-{number}.svdstack").predict(rows.drop(columns="prediction"))
    np.testing.assert_allclose(found, rows["prediction"], atol=1e-4)
    lists = pd.read_csv(FORMATS / f"lists-{number}.csv")
    found = load(FORMATS / f"lists-{number}.svdstack").recommend(lists["user"].unique(), 3)
    np.testing.assert_allclose(found.astype(float), lists, atol=1e-3)


def test_format_5_still_loads():
    rows = pd.read_csv(FORMATS / "groups-5.csv")
    found = load(FORMATS / "groups-5.svdstack").predict(rows.drop(columns="score"))
    np.testing.assert_allclose(found, rows["score"], atol=1e-4)
    for name in ("events", "compact"):
        lists = pd.read_csv(FORMATS / f"{name}-5.csv")
        found = load(FORMATS / f"{name}-5.svdstack").recommend(lists["user"].unique(), 3)
        np.testing.assert_allclose(found.astype(float), lists, atol=1e-3)


def test_format_2_still_loads():
    labels, lists = (pd.read_csv(FORMATS / f"{name}-2.csv") for name in ("model", "lists"))
    assert (load(FORMATS / "model-2.svdstack").predict(labels) == labels["rating"]).all()
    found = load(FORMATS / "lists-2.svdstack").recommend(lists["user"].unique(), 3)
    np.testing.assert_allclose(found.astype(float), lists, atol=1e-3)


def test_format_1_still_loads():
    expected = pd.read_csv(FORMATS / "model-1.csv", dtype={"user": str, "item": str})
    blend = load(FORMATS / "model-1.svdstack")
    np.testing.assert_allclose(blend.predict(expected.iloc[:, :3]), expected["rating"], atol=1e-4)
    assert (
        len(blend.fold_in([["somebody", expected["item"][0]]], [5]).recommend("somebody", 3)) == 3
    )


def test_neighbours_that_are_found_again_on_loading_have_the_same_bits(split, tmp_path):
    model = RP3Beta(n_jobs=2).fit(split[0])
    model.save(tmp_path / "model")
    (trained,), (loaded,) = model.model_.members.values(), load(tmp_path / "model").members.values()
    assert (tmp_path / "model").stat().st_size < trained.linked.nbytes / 2
    for ours, theirs in zip(trained.linked.links.arrays, loaded.linked.links.arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_new_process_needs_only_the_file(svdpp, saved):
    code = "import svdstack, sys; print(svdstack.load(sys.argv[1]).predict([[3, 4, 1.6e9]])[0])"
    printed = subprocess.run([sys.executable, "-c", code, saved], capture_output=True, check=True)
    assert float(printed.stdout) == svdpp.predict([[3, 4, 1.6e9]])[0]


def test_a_new_process_knows_every_class_of_every_format():
    code = "import svdstack, sys; [svdstack.load(path) for path in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", code, *FORMATS.glob("*.svdstack")], check=True)


def test_damage_anywhere_is_refused_or_harmless(svdpp, saved, split):
    whole, rng, refused = saved.read_bytes(), np.random.default_rng(0), 0
    for at in rng.integers(len(whole), size=40):
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        try:
            np.testing.assert_array_equal(load(saved).predict(split[2]), svdpp.predict(split[2]))
        except InputError:
            refused += 1
    assert refused > 30
    saved.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="damaged"):
        load(saved)


def test_a_newer_format_is_refused(saved):
    rewrite(saved, lambda members: members.update({"svdstack.json": json.dumps({"format": 99})}))
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        load(saved)


def test_pickles_and_other_classes_are_not_loaded(saved, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    replace_an_array(saved, (tmp_path / "objects.npy").read_bytes())
    with pytest.raises(InputError, match="allow_pickle"):
        load(saved)
    manifest = json.dumps({"format": 1, "content": {"class": "Path", "fields": {"dict": {}}}})
    rewrite(saved, lambda members: members.update({"svdstack.json": manifest}))
    with pytest.raises(InputError, match="not the kind of svdstack file"):
        load(saved)


def at_first(number):
    return lambda array: np.where(np.indices(array.shape).sum(0), array, array.dtype.type(number))


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("vectors", at_first(np.nan), r"members\.asvd\.users\.vectors is not finite"),
        ("vectors", at_first(1e30), "factors are out of range"),
        ("vectors", lambda array: array[:-1], "factors do not have the shape"),
        ("vectors", lambda array: array[:, :8], "not lines"),
        ("vectors", lambda array: np.hstack([array, array]), "differ in width"),
        ("vectors", lambda array: array.astype(np.float64), "not lines"),
        ("biases", lambda array: array[:, None], "biases do not have the shape"),
        ("variances", np.negative, "variances are out of range"),
        ("items", lambda ids: {"ids": ids["ids"][:5]}, "items are out of range"),
        ("users", lambda ids: {"ids": ids["ids"] * 2}, "damaged"),
        ("neighbours", at_first(10**6), "neighbours are out of range"),
        ("neighbours", at_first(-1), "neighbours are out of range"),
        ("neighbours", lambda array: array.astype(np.int64), "neighbours has the wrong type"),
        ("damping", lambda _: 0, "no damping"),
        ("cuts", np.flip, "steps between levels"),
        ("keys", np.flip, "out of order"),
        ("times", at_first(np.inf), "times is not finite"),
        ("values", lambda array: array[1:], "ratings do not have the shape"),
        ("slope", lambda _: "steep", "slope has the wrong type"),
        ("slope", lambda _: np.nan, "slope is not finite"),
        ("scale", lambda ends: ends[::-1], "upside down"),
        ("coefficients", lambda array: array[:, :1], "stacker's weights do not have the shape"),
        ("coefficients", at_first(1e300), "predictions are not finite"),
        ("meta_unit", at_first(0), "no units"),
        ("stacker", lambda _: None, "no stacker"),
        ("rp3beta.power", lambda _: 0, "power is not positive"),
        ("trees.children", np.zeros_like, "a tree has a loop"),
        ("trees.roots", at_first(10**6), "branches are out of range"),
        ("trees.gains", lambda array: array[:1], "features are out of range"),
        ("trees.terms", np.zeros_like, "a term is given twice"),
        ("cuts.cuts", np.flip, "cuts are out of order"),
        ("mode.probabilities", lambda _: None, "does not match the class probabilities"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_an_edit_is_named_on_loading(field, change, message, sound, tmp_path):
    name, _, field = field.rpartition(".")
    members = dict(sound[name or "model-1"])
    manifest = json.loads(members[MANIFEST])
    node = next(node for node, key in places(manifest) if key == field and node[key])
    if isinstance(node[field], dict) and (name := node[field].get("array")):
        members[name] = npy(change(np.load(io.BytesIO(members[name]))))
    else:
        node[field] = change(node[field])
    with pytest.raises(InputError, match=message):
        load(write(tmp_path / "file", members | {MANIFEST: json.dumps(manifest)}))


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_decision_that_overflows_is_refused(sound, tmp_path):
    blend = load(write(tmp_path / "file", sound["bend"]))
    decision = replace(blend.output.decision, values=np.full(3, 1e39))
    replace(blend, output=Output(decision=decision)).save(tmp_path / "big")
    with pytest.raises(InputError, match="predictions are not finite"):
        load(tmp_path / "big")


@pytest.mark.filterwarnings("ignore")
def test_any_edit_gives_finite_ratings_or_a_message(sound, tmp_path):
    path, pick, shares = tmp_path / "file", np.random.default_rng(0).integers, []
    for members in sound.values():
        assert not is_refused(write(path, members))
        refused = [is_refused(write(path, edited(members, pick))) for _ in range(40)]
        shares.append(np.mean(refused))
    assert min(shares) > 0.5
    assert np.mean(shares) < 0.97


def test_a_file_that_a_user_compressed_still_loads(svdpp, saved, split):
    write(saved, members_of(saved), zipfile.ZIP_DEFLATED)
    np.testing.assert_array_equal(load(saved).predict(split[2]), svdpp.predict(split[2]))


@pytest.mark.parametrize("bomb", ["array", "manifest", "bzip2", "repeats"])
def test_a_bomb_is_refused_before_it_is_unpacked(bomb, tmp_path):
    size, repeats = (20_000, 1_000) if bomb == "repeats" else (20_000_000, 1)
    manifest = json.dumps({"format": 1, "content": [{"array": "0.npy"}] * repeats})
    members = {MANIFEST: manifest + " " * size * (bomb == "manifest")}
    method = {"bzip2": zipfile.ZIP_BZIP2, "repeats": zipfile.ZIP_STORED}.get(
        bomb, zipfile.ZIP_DEFLATED
    )
    path = write(tmp_path / "file", members | {"0.npy": npy(np.zeros(size, np.int8))}, method)
    tracemalloc.start()
    with pytest.raises(InputError, match="packed more tightly"):
        load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize("shape", [(10**8,), (10**15, 16), (10**15, 0), (-1,)])
def test_an_absurd_shape_is_refused(shape, saved):
    header = {"descr": "<i4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    replace_an_array(saved, buffer.getvalue())
    with pytest.raises(InputError, match="is damaged"):
        load(saved)


def test_saving_replaces_only_a_model_file(svdpp, saved, tmp_path):
    (data := tmp_path / "train.csv").write_text("user,item,rating\n")
    (link := tmp_path / "link").symlink_to(data)
    for model, path in product((svdpp, load(saved)), (data, link, data / "model", tmp_path)):
        with pytest.raises(InputError, match=r"force=True|name of a file"):
            model.save(path)
    assert data.read_text() == "user,item,rating\n"
    svdpp.save(saved)
    svdpp.save(data, force=True)
    assert data.read_bytes() == saved.read_bytes()


def test_a_saved_model_is_for_its_owner_alone(svdpp, saved):
    assert saved.stat().st_mode & 0o777 == 0o600
    saved.chmod(0o644)
    svdpp.save(saved)
    assert saved.stat().st_mode & 0o777 == 0o600
