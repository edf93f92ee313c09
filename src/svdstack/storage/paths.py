"""Paths: whether a file may be written there, and whether other accounts and git can see it."""

import os
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from operator import or_
from pathlib import Path

from svdstack.atomic import write_text
from svdstack.errors import InputError


def shortest(path: Path) -> Path:
    """The path relative to the current folder if it is inside that, for messages."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def holder_of(path: Path) -> Path:
    """The zip or workbook that a path such as `data.zip/train.csv` leads into, or else the path."""
    return next((parent for parent in path.parents if os.path.isfile(parent)), path)  # noqa: PTH113


def is_same(one: Path, other: Path) -> bool:
    """Whether they are one file, through any link, or would be once it is written."""
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def is_within(path: Path, folder: Path) -> bool:
    """Whether the path is that folder or inside it. For a link, either it or its target may be."""
    places = Path(os.path.realpath(path)), Path(os.path.realpath(path.parent))
    return any(is_same(part, folder) for place in places for part in (place, *place.parents))


def check_writable(path: Path, flag: str) -> None:
    """Refuse, before any training, a file that could not be written."""
    if path.exists() and not path.is_file():
        raise InputError(f"{flag}: {path} is not a file. Give the name of a file.")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir():
        raise InputError(f"{flag}: {folder} is not a folder.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"{flag}: cannot write in {folder}.")


_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO
_lock = threading.Lock()
_umasks: list[int] = []
"""The caller's own umask, and then one for each command that is under way in this process."""


def umask_for(inputs: Iterable[Path], outputs: Sequence[Path]) -> int:
    """The umask that hides `outputs` from every account that cannot read the inputs.

    A private folder makes an input private, unless that folder holds all the outputs too.
    """
    places = [path.resolve() for path in outputs]
    groups = set(map(_group_of_new_file, places))
    mask = 0
    for source in (holder_of(path).resolve() for path in inputs):
        around = [f for f in source.parents if not all(p.is_relative_to(f) for p in places)]
        parts = source.rglob("*") if source.is_dir() else ()
        for path in (source, *around, *parts):
            with suppress(OSError):  # The reader says what is wrong with an input.
                status = path.stat()
                closed = umask_of(status.st_mode)
                mask |= closed | (_GROUP if closed and groups != {status.st_gid} else 0)
    return mask


def umask_of(mode: int) -> int:
    """The umask that shuts out the group or others, if this mode denies them access."""
    needed = 0o111 if stat.S_ISDIR(mode) else 0o444
    return sum(accounts for accounts in (_GROUP, _OTHERS) if not mode & needed & accounts)


@contextmanager
def added_umask(mask: int) -> Iterator[None]:
    """Tighten the process's umask within the block. SQLite, MLflow and child processes obey it."""
    with _lock:
        if not _umasks:
            _umasks.append(os.umask(0o077))
        _umasks.append(mask)
        os.umask(reduce(or_, _umasks))
    try:
        yield
    finally:
        with _lock:
            del _umasks[_umasks.index(mask, 1)]
            os.umask(reduce(or_, _umasks))
            if len(_umasks) == 1:
                _umasks.clear()


def remove_permissions(paths: Iterable[Path], mask: int) -> None:
    """Take these permissions from files that exist already."""
    for path in paths:
        with suppress(FileNotFoundError):
            mode = path.lstat().st_mode
            if mode & mask and not stat.S_ISLNK(mode):
                path.chmod(stat.S_IMODE(mode) & ~mask)


def _group_of_new_file(path: Path) -> int:
    folder = next(parent for parent in path.parents if parent.exists()).stat()
    inherits = folder.st_mode & stat.S_ISGID or not hasattr(os, "getegid")
    return folder.st_gid if inherits else os.getegid()


_OUR_HEADING = "# Written by svdstack, whose files here are made from your data."


def create_ignored(folder: Path) -> None:
    """Create a folder that git ignores as a whole. One that exists is left as it is."""
    if not folder.exists():
        write_text(folder / ".gitignore", f"{_OUR_HEADING}\n*\n")


def add_to_gitignore(folder: Path, patterns: Iterable[str]) -> bool:
    """Add patterns to a folder's .gitignore. Return False, adding none, if the user wrote it."""
    file = folder / ".gitignore"
    lines = file.read_text("utf-8", "replace").splitlines() if file.exists() else [_OUR_HEADING]
    if lines[:1] != [_OUR_HEADING]:
        return False
    wanted = dict.fromkeys(f"/{pattern}" for pattern in (".gitignore", *patterns))
    if "*" not in lines and (missing := [line for line in wanted if line not in lines]):
        write_text(file, "\n".join([*lines, *missing, ""]))
    return True
