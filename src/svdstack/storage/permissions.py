"""Keeping what is written from every account that could not read the inputs."""

import os
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from operator import or_
from pathlib import Path

from svdstack.storage.paths import holder_of

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO
_lock = threading.Lock()
_umasks: list[int] = []
"""The caller's own umask, and then one for each command that is under way in this process."""


def umask_for(inputs: Iterable[Path], outputs: Sequence[Path]) -> int:
    """The permissions that files at `outputs` must lack, to be no more open than the inputs.

    A closed folder around an input counts, unless it is around all the outputs too.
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
    """All the permissions of those who can neither read this file nor enter this folder."""
    needed = 0o111 if stat.S_ISDIR(mode) else 0o444
    return sum(accounts for accounts in (_GROUP, _OTHERS) if not mode & needed & accounts)


@contextmanager
def umask(mask: int) -> Iterator[None]:
    """Add to the process's umask meanwhile. That also binds SQLite, MLflow and child processes."""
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


def restrict(paths: Iterable[Path], mask: int) -> None:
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
