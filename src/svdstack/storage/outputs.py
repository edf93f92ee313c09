"""Where a run's files go, and the checks that keep them from replacing the user's files."""

import filecmp
import glob
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from svdstack.atomic import watched
from svdstack.errors import InputError
from svdstack.fingerprints import digest, file_digest
from svdstack.storage.paths import (
    add_to_gitignore,
    added_umask,
    check_writable,
    holder_of,
    is_same,
    is_within,
    shortest,
    umask_for,
)
from svdstack.storage.records import Run, RunKind, all_runs
from svdstack.storage.workspace import FOLDERS, Workspace

_MARKERS = "unfinished"
"""A folder in an unfinished run's folder, with a marker for each result that it has written."""
_CHANGE_NO_RESULT = {"force", "name", "scheduler", "threads", "upload_model", "workspace"}


def model_path(workspace: Workspace, name: str) -> Path:
    return workspace.models / f"{name}.svdstack"


def tuned_settings_path(workspace: Workspace, name: str) -> Path:
    return workspace.models / f"{name}.toml"


def free_name(
    workspace: Workspace,
    wanted: str | None,
    kind: RunKind,
    preset: str,
    settings: Mapping[str, Any],
    inputs: Sequence[Path] = (),
) -> str:
    """The wanted name, or else a numbered one, under which no file would be overwritten.

    The command that resumes an interrupted run may overwrite that run's files.
    """
    names: Iterator[str]
    if wanted:
        names = itertools.chain([wanted], (f"{wanted}-{n}" for n in itertools.count(2)))
    else:
        stem = preset if kind == "run" else kind
        finished = len(list(workspace.runs.glob("*/run.json")))
        names = (f"{stem}-{n}" for n in itertools.count(finished + 1))

    def is_free(name: str) -> bool:
        markers = workspace.runs / name / _MARKERS
        holds_an_input = any(is_within(path, markers.parent) for path in inputs)
        if holds_an_input or _clashes(workspace, name, settings):
            return False
        return all(
            markers.is_dir()
            and path.is_file()
            and (markers / _marker(path, kind, settings)).exists()
            for path in _files_named(workspace, name)
            if os.path.lexists(path)
        )

    return next(filter(is_free, names))


@contextmanager
def resumable(run: Run) -> Iterator[None]:
    """Mark the results that the run writes, so that the same command may resume under its name."""
    workspace, markers = run.workspace, run.folder / _MARKERS

    def mark(written: Path, path: Path) -> None:
        named = path.name.startswith(f"{run.name}.")
        if named and path.parent in (workspace.models, workspace.submissions):
            markers.mkdir(parents=True, exist_ok=True)
            (markers / _marker(written, run.record.kind, run.record.settings)).touch()

    try:
        with watched(mark):
            yield
    except Exception as error:
        if not isinstance(error, InputError) and workspace.cached_files():
            error.add_note("Finished fits are kept: put that right, and the same command resumes.")
        raise
    shutil.rmtree(markers, ignore_errors=True)


def _clashes(workspace: Workspace, name: str, settings: Mapping[str, Any]) -> bool:
    """Whether --out or --save is where a run of this name puts another of its files."""
    out, save = (Path(settings[key]) if settings.get(key) else None for key in ("out", "save"))
    taken = [
        (out, model_path(workspace, name)),
        (out, tuned_settings_path(workspace, name)),
        (save, tuned_settings_path(workspace, name)),
        (save, workspace.submissions / f"{name}{save.suffix if save else ''}"),
    ]
    return any(given and is_same(given, own) for given, own in taken)


def _marker(file: Path, kind: RunKind, settings: Mapping[str, Any]) -> str:
    """A marker's name. It covers the content, so it no longer matches once the file is edited."""
    command = {key: value for key, value in settings.items() if key not in _CHANGE_NO_RESULT}
    return digest(kind, command, file_digest(file))


def _files_named(workspace: Workspace, name: str) -> list[Path]:
    record = workspace.runs / name / "run.json"
    models = model_path(workspace, name), tuned_settings_path(workspace, name)
    submissions = (path for path in workspace.submissions.glob(f"{name}.*") if path.stem == name)
    return [record, *models, *submissions]


@dataclass(frozen=True)
class WrittenFiles:
    """The files that svdstack wrote for --out and --save, and so may replace.

    Each has an empty marker file, named by a digest of the setting, the path and the content. A
    file that has been edited, replaced or copied since has no marker, and counts as the user's.
    """

    folder: Path
    workspace: Workspace | None = None

    @staticmethod
    def by_runs(workspace: Workspace) -> "WrittenFiles":
        return WrittenFiles(workspace.mlruns / "outputs", workspace)

    @staticmethod
    def by_saved_models() -> "WrittenFiles":
        """`predict` and `recommend` have no workspace, and so use the user's cache folder."""
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        return WrittenFiles(Path(cache, "svdstack", "outputs"))

    def add(self, setting: str, path: Path, content: Path) -> None:
        """Record the file `content`, just before it is renamed to `path`."""
        with suppress(OSError):  # With a read-only home, the next command will need --force.
            self.folder.mkdir(parents=True, exist_ok=True)
            self._marker_path(setting, path, content).touch()

    def has(self, setting: str, path: Path) -> bool:
        # Older workspaces have no markers, so the runs' records are consulted too.
        with suppress(OSError):
            return self._marker_path(setting, path, path).exists() or bool(
                self.run_of(setting, path)
            )
        return False

    def run_of(self, setting: str, path: Path) -> Run | None:
        """The latest run that was given this path and, by its record, wrote this very file."""
        with suppress(InputError):  # A damaged record proves nothing.
            for run in reversed(all_runs(self.workspace) if self.workspace else []):
                its = run.submission if setting == "out" else run.model_file
                given = run.record.settings.get(setting)
                if given and its and its.resolve() == path.resolve() and _wrote(run, setting, path):
                    return run
        return None

    def _marker_path(self, setting: str, path: Path, content: Path) -> Path:
        place = path.parent.resolve() / path.name
        name = self.workspace.relative(place) if self.workspace else str(place)
        return self.folder / digest(setting, name, file_digest(content))


def _wrote(run: Run, setting: str, path: Path) -> bool:
    """Whether the run wrote this file. A submission has no digest, so MLflow's copy tells.

    Without that copy, the file must date from while the run was going on.
    """
    if setting == "save":
        return file_digest(path) == run.record.digests.get("model")
    copy = run.workspace.mlruns / "artifacts" / run.run_id / "artifacts" / path.name
    if copy.is_file():
        return filecmp.cmp(copy, path, shallow=False)
    return 0 <= path.stat().st_mtime - run.record.started.timestamp() <= run.record.timings.total


@dataclass(frozen=True)
class NamedOutputs:
    """The files that the user named for a command's results, and the checks on writing them."""

    paths: Mapping[str, Path]
    """Absolute paths, by their setting: `out` or `save`."""
    inputs: Sequence[Path]
    force: bool

    def check(self) -> None:
        """Refuse a result that could not be written, or that would change an input."""
        for setting, path in self.paths.items():
            check_writable(path, f"--{setting}")
            check_is_no_input(path, f"--{setting}", self.inputs)
        if len(self.paths) > 1 and is_same(*self.paths.values()):
            raise InputError("--out and --save name the same file.")

    def check_workspace(self, workspace: Workspace) -> None:
        """Refuse a workspace inside an input, and a result among the workspace's own files."""
        for source in filter(Path.is_dir, self.inputs):
            if any(is_within(workspace.root / folder, source) for folder in FOLDERS):
                raise InputError(
                    f"The workspace {workspace.root} would write into the input folder {source}. "
                    "Choose another --workspace."
                )
        for setting, path in self.paths.items():
            if workspace.keeps_for_itself(path):
                raise InputError(
                    f"--{setting} {shortest(path)} is where the workspace keeps its own files. "
                    "Choose another path."
                )

    @contextmanager
    def guarded(self, written: WrittenFiles) -> Iterator[None]:
        """Refuse to replace an input or a user's file: now, and again before each file appears."""
        files = [holder_of(source) for source in self.inputs]

        def check(setting: str, path: Path) -> None:
            if os.path.lexists(path) and not self.force and not written.has(setting, path):
                writer = "run of this workspace" if written.workspace else "predict or recommend"
                raise InputError(
                    f"--{setting} {shortest(path)} exists, and is not what any {writer} wrote for "
                    f"--{setting}. Choose another path, or replace it with --force."
                )

        def before_replacing(content: Path, path: Path) -> None:
            for setting, output in self.paths.items():
                if path.absolute() == output:
                    check(setting, output)
                    written.add(setting, output, content)
            if path.exists() and any(is_same(path, file) for file in files):
                raise InputError(
                    f"svdstack needs to write {path}, which is an input. Move that file."
                )

        for setting, path in self.paths.items():
            check(setting, path)
        with watched(before_replacing):
            yield

    def create_folders(self) -> None:
        """Create any missing folder, with a .gitignore that covers only the results."""
        for path in [path for path in self.paths.values() if not path.parent.exists()]:
            add_to_gitignore(path.parent, [glob.escape(path.name)])


@contextmanager
def writing_without_workspace(
    out: Path | None, inputs: Sequence[Path], force: bool
) -> Iterator[None]:
    """Apply a run's checks and permissions to the `--out` of `predict` or `recommend`."""
    outputs = NamedOutputs({"out": out.absolute()} if out else {}, inputs, force)
    outputs.check()
    mask = umask_for(inputs, [*outputs.paths.values()])
    with added_umask(mask), outputs.guarded(WrittenFiles.by_saved_models()):
        outputs.create_folders()
        yield


def check_is_no_input(path: Path, flag: str, inputs: Iterable[Path]) -> None:
    """Refuse to write to an input, under any name or link. --force does not lift this."""
    for source in inputs:
        if is_same(path, source):
            what = "is one of the input files"
        elif is_same(path, holder_of(source)):
            what = f"holds the input {shortest(source)}"
        elif source.is_dir() and (
            is_within(path, source)
            or (path.exists() and any(is_same(path, part) for part in source.rglob("*")))
        ):
            what = f"is in the input folder {shortest(source)}"
        else:
            continue
        raise InputError(f"{flag} {shortest(path)} {what}. Choose another path.")
