"""Edits of a model file that keep its checksums right, and what must hold after any of them.

`pick(n)` chooses a number below n: a seeded generator in the tests, and a fuzzer in benchmarks/.
"""

import contextlib
import copy
import io
import json
import zipfile
from itertools import product
from pathlib import Path

import numpy as np

from model_specimens import rows_with_context, specimens
from svdstack import InputError, load

FORMATS = Path(__file__).parent / "formats"
MANIFEST = "svdstack.json"
NUMBERS = [0, 1, -1, 2, 17, 2**31 - 1, -(2**31), 1e-30, 9e5, 3e38, -3e38, 1e300, np.nan, np.inf]
VALUES = [*NUMBERS, 10**400, None, True, False, "", "user", "\ud800", [], {}, {"dict": {}}]
DTYPES = ["f2", "f4", "f8", ">f4", "c8", "i1", "i4", "u4", "i8", "?", "U3", "M8[s]"]


def members_of(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def originals(folder):
    """The members of each file to edit, by its name. `folder` is for scratch."""
    for name, blend in specimens().items():
        blend.save(folder / f"{name}.svdstack")
    paths = [*sorted(FORMATS.glob("*.svdstack")), *sorted(folder.glob("*.svdstack"))]
    return {path.stem: members_of(path) for path in paths}


def write(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return path


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def places(node):
    """Every (container, key) in some JSON, with only the first few of a long list."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(min(len(node), 8)):
            yield node, key
            yield from places(node[key])


def edited(members, pick):
    """A copy with one to three edits, each of an array or of the manifest."""
    members, manifest = dict(members), json.loads(members[MANIFEST])
    arrays = [name for name in members if name.endswith(".npy")]

    def one_of(options):
        return options[pick(len(options))]

    for _ in range(1 + pick(3)):
        if pick(2):
            name = one_of(arrays)
            with np.errstate(all="ignore"), contextlib.suppress(Exception):  # not every edit fits
                members[name] = npy(_edited_array(np.load(io.BytesIO(members[name])), one_of))
        elif found := list(places(manifest)):
            (node, key), (other, other_key) = one_of(found), one_of(found)
            if pick(6):
                node[key] = copy.deepcopy(one_of(VALUES) if pick(2) else other[other_key])
            else:
                del node[key]
    return members | {MANIFEST: json.dumps(manifest)}


def _edited_array(array, one_of):
    def with_a_number(at):
        array.reshape(-1)[at] = one_of(NUMBERS)
        return array

    return one_of(
        [
            lambda: with_a_number(one_of(range(array.size))),
            lambda: with_a_number(slice(None)),
            lambda: (array * one_of(NUMBERS)).astype(array.dtype),
            lambda: array.astype(one_of(DTYPES)),
            lambda: array[: one_of([0, 1, -1])],
            lambda: array[..., : one_of([0, 1, -1])],
            lambda: np.concatenate([array, array], axis=one_of([0, -1])),
            lambda: one_of([array.T, array[::-1], array[None], array[..., None], array.ravel()]),
        ]
    )()


def is_refused(path):
    """Uses the file in every way. It must give finite ratings or an InputError."""
    try:
        blend = load(path)
        users, items = list(blend.users.labels[:3]), list(blend.items.labels[:3])
        rows = rows_with_context([*product([*users, "somebody"], [*items, "new"])])
        rows = rows.assign(impression=rows["user"], action="buy")
        folded = blend.fold_in(rows, np.resize(blend.ratings.values, len(rows)))
        for model in (blend, folded):
            assert np.isfinite(model.predict(rows, allow_missing_columns=True)).all()
            lists = model.recommend(users, n=3, allow_missing_columns=True)
            assert np.isfinite(lists.iloc[:, -1]).all()
            assert np.isfinite(model.similar_items(items[0])["similarity"]).all()
        if not blend.orders_groups and len(lists := lists[lists["user"] == users[0]]):
            why = folded.explain(users[0], lists["item"].iloc[0], allow_missing_columns=True)
            assert np.isfinite(why["effect"]).all()
    except InputError:
        return True
    return False
