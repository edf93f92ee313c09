"""Writing a file so that it appears whole or not at all."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

PARTIAL_SUFFIX = ".svdstack-partial"
Watcher = Callable[[Path, Path], None]
_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())


@contextmanager
def atomic_path(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds.

    The new file gives other accounts no more access than the file that it replaces. If it is
    `private`, it gives them none.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with suppress(FileNotFoundError):
            partial.touch(0o600 if private else 0o600 | path.stat().st_mode & 0o066)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        for watcher in _watchers.get():
            watcher(partial, path)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    """Within the block, call `watcher(temporary path, path)` just before each rename."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)
