"""The arrays that a run keeps under features/, each named by its content."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Submitted
from svdstack.atomic import atomic_path, write_text
from svdstack.data import archive
from svdstack.data.candidates import Top
from svdstack.data.digests import digest_of
from svdstack.ensemble.members import Prediction
from svdstack.errors import InputError
from svdstack.fingerprints import file_digest
from svdstack.io.competition import Competition
from svdstack.splitting.folds import Folds, write_folds
from svdstack.storage import legacy
from svdstack.storage.workspace import Workspace

P = TypeVar("P")
_PACKED = np.dtype([("items", np.int32), ("scores", np.float32)])
"""How a file holds a retriever's lists."""


class Predictions(NamedTuple, Generic[P]):
    out_of_fold: P
    """Predictions for the held-out rows or lists, in their order."""
    test: P


class PredictionsFile:
    """Stores out-of-fold predictions with the test's, which come a block at a time."""

    def __init__(self, workspace: Workspace, out_of_fold: Top | Submitted) -> None:
        self._workspace, self._folder = workspace, workspace.features / "predictions"
        self._out_of_fold, self._n_test = out_of_fold, 0
        self._folder.mkdir(parents=True, exist_ok=True)
        self._test = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  `finish` closes it.

    def add(self, block: Top | Submitted) -> None:
        self._test.write(_as_array(block).tobytes())
        self._n_test += len(block)

    def finish(self) -> str:
        """Write the .npz file. Gives its path in the workspace."""
        held = _as_array(self._out_of_fold)
        header = np.lib.format.header_data_from_array_1_0(held)
        with self._test as test:
            test.seek(0)
            name = digest_of(held, hashlib.file_digest(test, "sha256").hexdigest())
            test.seek(0)
            path = self._folder / f"{name}.npz"
            with atomic_path(path) as partial, zipfile.ZipFile(partial, "w") as file:
                with file.open("out_of_fold.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, held)
                with file.open("test.npy", "w", force_zip64=True) as member:
                    shape = self._n_test, *held.shape[1:]
                    np.lib.format.write_array_header_1_0(member, header | {"shape": shape})
                    shutil.copyfileobj(test, member)
        return self._workspace.relative(path)


def store_submitted(workspace: Workspace, submitted: Predictions[Submitted]) -> str:
    file = PredictionsFile(workspace, submitted.out_of_fold)
    file.add(submitted.test)
    return file.finish()


def read_submitted(path: Path) -> Predictions[Submitted]:
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return Predictions(arrays["out_of_fold"], arrays["test"])
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
        raise InputError(f"{path} is damaged. Repeat the run that wrote it.") from error


def is_whole(path: Path) -> bool:
    """Whether a file of predictions is there, and passes its checksums."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as file:
        return file.testzip() is None
    return False


def read_member(path: Path) -> Predictions[Prediction]:
    return Predictions(*map(_as_prediction, read_submitted(path)))


def _as_array(values: Top | Submitted) -> NDArray[np.generic]:
    if not isinstance(values, Top):
        return np.ascontiguousarray(values)
    packed = np.empty(values.items.shape, _PACKED)
    packed["items"], packed["scores"] = values.items, values.scores
    return packed


def _as_prediction(array: NDArray[Any]) -> Prediction:
    return Top(array["items"], array["scores"]) if array.dtype == _PACKED else array


def store_competition(workspace: Workspace, data: Competition) -> str:
    layout = np.frombuffer(pickle.dumps((data.template, repr(data.layout))), np.uint8)
    parts = data.fit_digest, data.test_and_context_digest, data.answers_digest, repr(data.implicit)
    path = workspace.features / "data" / f"{digest_of(*parts, layout)}.zip"
    _store_once(path, lambda path: archive.write(path, data))
    return workspace.relative(path)


def read_competition(path: Path) -> Competition:
    data: Competition = archive.read(path, legacy.builders)
    return data


def store_folds(workspace: Workspace, competition: Competition, folds: Folds) -> str:
    folder = workspace.features / "folds" / digest_of(competition.ratings_digest, folds.digest)
    _store_once(folder / "folds.csv", lambda path: write_folds(folds, competition, path))
    fields = {field.name: getattr(folds, field.name) for field in dataclasses.fields(folds)}
    archive.write(folder / "folds.zip", fields)
    return workspace.relative(folder / "folds.zip")


def read_folds(path: Path) -> Folds:
    return Folds(**archive.read(path))


def _store_once(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file that is slow to make, unless it is already there and unchanged."""
    seal = path.with_name(f".{path.name}.digest")
    if not (path.exists() and seal.exists() and seal.read_bytes() == file_digest(path).encode()):
        write(path)
        write_text(seal, file_digest(path))
