"""Keeping copies of the organiser's data out of the user's commits."""

from collections.abc import Iterable
from pathlib import Path

from svdstack.atomic import write_text

_HEADING = "# Written by svdstack, whose files here are made from your data."


def create_ignored(folder: Path) -> None:
    """Create a folder that git ignores as a whole. One that exists is left as it is."""
    if not folder.exists():
        write_text(folder / ".gitignore", f"{_HEADING}\n*\n")


def ignore(folder: Path, patterns: Iterable[str]) -> bool:
    """Have git ignore just these in a folder. False if its .gitignore is the user's to write."""
    file = folder / ".gitignore"
    lines = file.read_text("utf-8", "replace").splitlines() if file.exists() else [_HEADING]
    if lines[:1] != [_HEADING]:
        return False
    wanted = dict.fromkeys(f"/{pattern}" for pattern in (".gitignore", *patterns))
    if "*" not in lines and (missing := [line for line in wanted if line not in lines]):
        write_text(file, "\n".join([*lines, *missing, ""]))
    return True
