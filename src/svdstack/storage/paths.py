"""A path as people and SQLAlchemy write it, and whether a file can go there."""

import os
from pathlib import Path

from svdstack.errors import InputError


def shortest(path: Path) -> Path:
    """The path as a person in the current folder would write it."""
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
    """Whether the path is that folder or in it. A link counts where it is and where it leads."""
    places = Path(os.path.realpath(path)), Path(os.path.realpath(path.parent))
    return any(is_same(part, folder) for place in places for part in (place, *place.parents))


def sqlite_uri(path: Path, driver: str = "sqlite") -> str:
    """SQLAlchemy reads escapes in a path only from 2.1 on, so it is asked which form it takes."""
    plain = f"{driver}:///{path}"
    escaped = plain.replace("%", "%25").replace("?", "%3F")
    if escaped == plain:
        return plain
    from sqlalchemy import make_url

    for uri in (plain, escaped):
        if make_url(uri).database == str(path):
            return uri
    raise InputError(
        f'{path}: SQLAlchemy before 2.1 cannot open a path with a "?". Use another --workspace.'
    )


def check_writable(path: Path, flag: str) -> None:
    """Refuse now a file that could not be written after the training."""
    if path.exists() and not path.is_file():
        raise InputError(f"{flag}: {path} is not a file. Give the name of a file.")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir():
        raise InputError(f"{flag}: {folder} is not a folder.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"{flag}: cannot write in {folder}.")
