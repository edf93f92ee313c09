"""Whether a command may write its results where it was told to."""

from collections.abc import Iterable
from pathlib import Path

from svdstack.errors import InputError
from svdstack.settings.settings import Settings
from svdstack.workspace.paths import check_writable


def check_outputs(settings: Settings, also_read: Iterable[Path] = ()) -> None:
    """Refuse a result that could not be written, or would replace an input."""
    inputs = [*also_read, *settings.input_paths()]
    for flag, path in (("--out", settings.out), ("--save", settings.save)):
        if path:
            check_writable(path, flag)
            if path.exists() and any(p.exists() and path.samefile(p) for p in inputs):
                raise InputError(f"{flag} {path} is one of the input files.")
    if settings.out and settings.save and settings.out.resolve() == settings.save.resolve():
        raise InputError("--out and --save name the same file.")
