"""Whether a command may write its results where it was told to, and how openly."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from svdstack.atomic import watched
from svdstack.errors import InputError
from svdstack.settings.settings import Settings
from svdstack.storage.outputs import WrittenFiles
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
from svdstack.storage.workspace import FOLDERS, Workspace


def outputs_of(settings: Settings) -> dict[str, Path]:
    """The files that the user has named, by their setting."""
    named = {"out": settings.out, "save": settings.save}
    return {setting: path for setting, path in named.items() if path}


def check_outputs(settings: Settings, inputs: Sequence[Path]) -> None:
    """Refuse a result that could not be written, or would change an input."""
    for setting, path in outputs_of(settings).items():
        check_writable(path, f"--{setting}")
        check_is_no_input(path, f"--{setting}", inputs)
    if settings.out and settings.save and is_same(settings.out, settings.save):
        raise InputError("--out and --save name the same file.")


def check_workspace(workspace: Workspace, settings: Settings, inputs: Sequence[Path]) -> None:
    """Refuse a workspace inside an input, and a result among the workspace's own files."""
    for source in filter(Path.is_dir, inputs):
        if any(is_within(workspace.root / folder, source) for folder in FOLDERS):
            raise InputError(
                f"The workspace {workspace.root} would write into the input folder {source}. "
                "Choose another --workspace."
            )
    for setting, path in outputs_of(settings).items():
        if workspace.keeps_for_itself(path):
            raise InputError(
                f"--{setting} {shortest(path)} is where the workspace keeps its own files. "
                "Choose another path."
            )


def check_is_no_input(path: Path, flag: str, inputs: Iterable[Path]) -> None:
    """Under any name or link, and with or without --force."""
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


@contextmanager
def guarding(settings: Settings, inputs: Sequence[Path], written: WrittenFiles) -> Iterator[None]:
    """Refuse to replace an input or a file of the user's: now, and again as each file appears."""
    outputs, files = outputs_of(settings), [holder_of(source) for source in inputs]

    def check(setting: str, path: Path) -> None:
        if os.path.lexists(path) and not settings.force and not written.has(setting, path):
            writer = "run of this workspace" if written.workspace else "predict or recommend"
            raise InputError(
                f"--{setting} {shortest(path)} exists, and is not what any {writer} wrote for "
                f"--{setting}. Choose another path, or replace it with --force."
            )

    def before_replacing(content: Path, path: Path) -> None:
        for setting, output in outputs.items():
            if path.absolute() == output:
                check(setting, output)
                written.add(setting, output, content)
        if path.exists() and any(is_same(path, file) for file in files):
            raise InputError(f"svdstack needs to write {path}, which is an input. Move that file.")

    for setting, path in outputs.items():
        check(setting, path)
    with watched(before_replacing):
        yield


def create_folders(settings: Settings) -> None:
    """Those that the results need, with a .gitignore for just the results."""
    paths = outputs_of(settings).values()
    for path in [path for path in paths if not path.parent.exists()]:
        add_to_gitignore(path.parent, [glob.escape(path.name)])


@contextmanager
def writing_from_a_model(out: Path | None, force: bool, inputs: Sequence[Path]) -> Iterator[None]:
    """All of these guards, for a command that has no workspace."""
    settings = Settings.of({"out": out, "force": force})
    check_outputs(settings, inputs)
    with (
        added_umask(umask_for(inputs, [*outputs_of(settings).values()])),
        guarding(settings, inputs, WrittenFiles.by_saved_models()),
    ):
        create_folders(settings)
        yield
