"""The arrays that a run keeps under features/, each named by its content."""

from __future__ import annotations

import dataclasses
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from svdstack.arrays import Floats
from svdstack.atomic import atomic_path, write_text
from svdstack.data import archive
from svdstack.data.digests import digest_of
from svdstack.data.interactions import Mixture, Pairs
from svdstack.errors import InputError
from svdstack.fingerprints import file_digest
from svdstack.io.competition import Competition
from svdstack.splitting.fold_file import write_folds
from svdstack.splitting.folds import Folds
from svdstack.storage.workspace import Workspace


class Predictions(NamedTuple):
    out_of_fold: Floats
    """One for each rating that some fold holds out, in the order of the ratings."""
    test: Floats

    def store(self, workspace: Workspace) -> str:
        path = workspace.features / "predictions" / f"{digest_of(self.out_of_fold, self.test)}.npz"
        with atomic_path(path) as partial, partial.open("wb") as file:
            np.savez(file, out_of_fold=self.out_of_fold, test=self.test)
        return workspace.relative(path)

    @staticmethod
    def read(path: Path) -> Predictions:
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                return Predictions(arrays["out_of_fold"], arrays["test"])
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
            raise InputError(f"{path} is damaged. Repeat the run that wrote it.") from error


def store_competition(workspace: Workspace, competition: Competition) -> str:
    shape = competition.template, repr(competition.layout)
    layout = np.frombuffer(pickle.dumps(shape), np.uint8)  # only to be hashed
    parts: tuple[object, ...] = (
        competition.fit_digest,
        competition.asked_digest,
        competition.test_ratings,
        layout,
    )
    if competition.implicit:
        answers = (competition.target_users and competition.target_users.answers) or Pairs.empty()
        parts += repr(competition.implicit), answers.users, answers.items
        if competition.target_users and competition.target_users.grades is not None:
            parts += (competition.target_users.grades,)
    path = workspace.features / "data" / f"{digest_of(*parts)}.zip"
    _store_once(path, competition.save)
    return workspace.relative(path)


def store_folds(workspace: Workspace, competition: Competition, folds: Folds) -> str:
    folder = workspace.features / "folds" / digest_of(competition.ratings_digest, folds.digest)
    _store_once(folder / "folds.csv", lambda path: write_folds(folds, competition, path))
    fields = {field.name: getattr(folds, field.name) for field in dataclasses.fields(folds)}
    archive.write(folder / "folds.zip", fields)
    return workspace.relative(folder / "folds.zip")


def read_folds(path: Path) -> Folds:
    return Folds(**archive.read(path, [Mixture]))


def _store_once(path: Path, write: Callable[[Path], object]) -> None:
    """For a file that is slow to write: again only if it is no longer as it was written."""
    seal = path.with_name(f".{path.name}.digest")
    if not (path.exists() and seal.exists() and seal.read_bytes() == file_digest(path).encode()):
        write(path)
        write_text(seal, file_digest(path))
