"""The folder that runs write to: its layout, its format version and its lock."""

import glob
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from svdstack.atomic import PARTIAL_SUFFIX, write_text
from svdstack.errors import InputError
from svdstack.storage.paths import (
    add_to_gitignore,
    check_writable,
    create_ignored,
    is_within,
    remove_permissions,
    umask_of,
)

FORMAT = 1
FOLDERS = ("features", "models", "submissions", "mlruns")
_DIGEST = "[0-9a-f]" * 16 + "*"
# A project may have folders of these four names already, so only what matches here is ours.
_OWN = {
    "features": tuple(
        f"{folder}/{name}"
        for folder in ("cache", "data", "folds", "predictions")
        for name in (_DIGEST, f".{_DIGEST}")
    ),
    "models": (f"cache/{_DIGEST}",),
    "submissions": (),
    "mlruns": (
        *("artifacts", "outputs", "prefect", "runs"),
        *("mlflow*.db*", "mlflow.lock", "optuna*.db*", "svdstack.lock", "svdstack.json"),
    ),
}
DEMO_FOLDERS = {
    "ratings": "svdstack-demo",
    "lists": "svdstack-shop",
    "sessions": "svdstack-sessions",
}
"""Where in `features/` each demo has its files."""


@dataclass(frozen=True)
class Workspace:
    root: Path

    @staticmethod
    def at(folder: Path | str) -> "Workspace":
        """The workspace in a folder, which need not exist yet. Writes nothing."""
        workspace = Workspace(Path(folder).expanduser().resolve())
        workspace._check_format()
        return workspace

    @property
    def features(self) -> Path:
        return self.root / "features"

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def submissions(self) -> Path:
        return self.root / "submissions"

    @property
    def mlruns(self) -> Path:
        return self.root / "mlruns"

    @property
    def runs(self) -> Path:
        return self.mlruns / "runs"

    @property
    def mlflow_database(self) -> Path:
        return self.mlruns / "mlflow.db"

    @property
    def caches(self) -> tuple[Path, Path]:
        """Where the predictions of fits, and refitted members, are kept for reuse."""
        return self.features / "cache", self.models / "cache"

    def cached_files(self) -> list[Path]:
        """The cache's own files, leaving out any that the user has put in its folders."""
        return [path for cache in self.caches for path in cache.glob("[0-9a-f]" * 32 + ".fit")]

    def relative(self, path: Path) -> str:
        """The path as records store it: relative to the root if inside, so the folder can move."""
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def keeps_for_itself(self, path: Path) -> bool:
        """Whether a file there would be among the caches, stored data, records or databases."""
        place = Path(os.path.realpath(path))
        return is_within(path, self.mlruns) or any(
            part.match(f"{glob.escape(str((self.root / folder).resolve()))}/{pattern}")
            for folder, patterns in _OWN.items()
            for pattern in patterns
            for part in (place, place.parent)
        )

    def umask(self) -> int:
        """The umask of earlier runs. Later runs keep it, since they reuse what those stored."""
        exists = self._format_file.exists()
        return umask_of(self._format_file.stat().st_mode) if exists else 0

    def restrict(self, mask: int) -> None:
        """Take these permissions from earlier runs' files, which this run reuses and adds to."""
        if not mask & ~self.umask():
            return
        try:
            for folder, patterns in self._own_patterns().items():
                for found in chain(*map((self.root / folder).glob, patterns)):
                    if found != self._format_file:
                        remove_permissions([found, *found.rglob("*")], mask)
            remove_permissions([self._format_file], mask)  # Last, since umask() reads its mode.
        except PermissionError as error:
            raise InputError(
                f"{error.filename} is open to accounts that cannot read the inputs, and is not "
                "yours to close. Choose another --workspace."
            ) from None

    def keep_out_of_git(self, run_name: str) -> None:
        """Have git ignore svdstack's files in folders that may hold the user's files too."""
        for folder, patterns in self._own_patterns(run_name).items():
            demos = DEMO_FOLDERS.values() if folder == "features" else ()
            if not add_to_gitignore(self.root / folder, [*patterns, *demos]):
                for inner in {pattern.split("/")[0] for pattern in patterns}:
                    if inner.isalpha():
                        create_ignored(self.root / folder / inner)

    def _own_patterns(self, *new_runs: str) -> dict[str, tuple[str, ...]]:
        names = [*sorted(run.name for run in self.runs.glob("*/")), *new_runs]
        models = (f"{name}.{suffix}" for name in names for suffix in ("svdstack", "toml"))
        submissions = tuple(f"{name}.*" for name in names)
        return _OWN | {"models": (*_OWN["models"], *models), "submissions": submissions}

    def check_writable(self) -> None:
        for folder in FOLDERS:
            check_writable(self.root / folder / "any", "--workspace")

    @contextmanager
    def locked(self, say: Callable[[str], None]) -> Iterator[None]:
        """Create the workspace if need be, and keep other commands out of it."""
        self.check_writable()
        for folder in FOLDERS:
            create_ignored(self.root / folder)
        lock = FileLock(self.mlruns / "svdstack.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            say(f"Waiting for another svdstack command, which is using {self.root}.")
            lock.acquire()
        try:
            if self._stored_format() is None:
                write_text(self._format_file, json.dumps({"format": FORMAT}))
            self._remove_partial_files()
            yield
        finally:
            lock.release()

    @property
    def _format_file(self) -> Path:
        return self.mlruns / "svdstack.json"

    def _stored_format(self) -> int | None:
        """The workspace's format version, or None if its file is missing or damaged."""
        try:
            return int(json.loads(self._format_file.read_bytes())["format"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _check_format(self) -> None:
        if (self._stored_format() or FORMAT) > FORMAT:
            raise InputError(
                f"A newer svdstack wrote the workspace {self.root}. "
                "Upgrade svdstack, or choose another --workspace."
            )

    def _remove_partial_files(self) -> None:
        """Clear away what a killed command was writing, SQLite's journals included."""
        for folder in FOLDERS:
            for parent, children, names in os.walk(self.root / folder):
                children[:] = set(children) - {"artifacts"}  # MLflow's many folders have none.
                for name in names:
                    if PARTIAL_SUFFIX in name:
                        Path(parent, name).unlink(missing_ok=True)
