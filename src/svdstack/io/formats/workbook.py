"""An .xlsx workbook, read as the text that saving its sheet would give."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from svdstack.errors import InputError
from svdstack.io.formats.layout import open_delimited
from svdstack.io.formats.matrices import unpacked_size
from svdstack.io.formats.stream import NoRowsError, Stream, library_errors, shown
from svdstack.io.formats.text import TextInMemory
from svdstack.memory import check_room

_DIGITS_KEPT = 15


def open_workbook(path: Path, name: str | None = None, *, grid: bool = False) -> Stream:
    """The sheet of that name, or the only one that has anything in it."""
    with library_errors(path, "an .xlsx workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about styles and extensions.
        check_room(str(path), 5 * unpacked_size(path))
        cells = pd.read_excel(
            path, [name] if name else None, header=None, dtype=object, na_filter=False
        )
    filled = {title: frame for title, frame in cells.items() if frame.size}
    if not filled:
        raise NoRowsError(f"{path} has no rows of data.")
    if len(filled) > 1:
        titles = ", ".join(map(shown, filled))
        raise InputError(f"{path} has the sheets {titles}. Name one, as {path}/NAME.")
    ((title, frame),) = filled.items()
    text = frame.map(_cell_text).to_csv(header=False, index=False, lineterminator="\n")
    stream = open_delimited(TextInMemory(path / (name or ""), text=text), ",", grid=grid)
    return replace(stream, form=stream.form.replace("commas", f"the sheet {shown(title)}", 1))


def _cell_text(cell: Any) -> str:
    if isinstance(cell, int) and abs(cell) >= 10**_DIGITS_KEPT:
        return f"{cell:.{_DIGITS_KEPT - 1}E}"  # Rounded, and so of no use as an id.
    return "#N/A" if pd.isna(cell) else str(cell).replace("\r", "")
