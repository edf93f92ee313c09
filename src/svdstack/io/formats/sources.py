"""Opening a path, a DataFrame or a sparse matrix as a sheet, whatever its kind."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pandas as pd
from scipy.sparse import issparse

from svdstack.errors import InputError
from svdstack.io.formats.grid import open_grid
from svdstack.io.formats.impostors import refuse_impostor
from svdstack.io.formats.layout import open_delimited
from svdstack.io.formats.lines import LINES_ADVICE, are_lines, open_lines
from svdstack.io.formats.lists import as_pairs, with_lists
from svdstack.io.formats.matrices import entries_of, open_matrix_market, open_npz
from svdstack.io.formats.netflix import open_blocks, starts_with_heading
from svdstack.io.formats.parts import check_are_parts, files_in, open_parts
from svdstack.io.formats.records import is_json, open_json
from svdstack.io.formats.sheet import NoRowsError, Sheet
from svdstack.io.formats.streams import TextFile
from svdstack.io.formats.typed import open_frame, open_parquet
from svdstack.io.formats.workbook import open_workbook
from svdstack.io.options import ReadOptions, given_columns, says_lists
from svdstack.memory import refusing_what_does_not_fit

Source = str | os.PathLike[str] | pd.DataFrame | Sheet
_PARQUET = (".parquet", ".pq")
_WORKBOOK = (".xlsx", ".xlsm")


Shape = Literal["table", "one column", "grid", "lines", "lines if ragged", "likely lines"]
"""What a text file is expected to be."""


def open_sheet(source: Source, what: str, options: ReadOptions) -> Sheet:
    """`what` is a Role, `ratings` for a file of them alone, or a side's `features`."""
    if isinstance(source, Sheet):
        return source
    if what not in ("train", "any") and not (options.implicit and what in ("test", "history")):
        return _open(source, what, options, "one column" if what == "ratings" else "table")
    if options.grid and what in ("train", "any"):
        return open_grid(_open(source, what, options, "grid"), options.history_marker)
    if options.train_ratings and what == "train":
        return _open(source, what, options, "table")
    sheet = open_with_lists(source, what, options)
    if sheet.list_mark and what == "train" and not options.implicit:
        raise InputError(f"{sheet.name} has lists of items and no ratings. {LINES_ADVICE}")
    return as_pairs(sheet) if sheet.list_mark else sheet


def open_with_lists(source: Source, what: str, options: ReadOptions) -> Sheet:
    """Where each row is a user and their items, it stays so, and the sheet has a `list_mark`."""
    if isinstance(source, Sheet):
        return source
    own = given_columns(options, what)
    told, holds_lists = says_lists(own), what in ("sample", "submission")
    if own and not told:
        return _open(source, what, options, "table")
    likely = options.implicit and (what != "train" or not options.needs_ratings)
    shape: Shape = "lines" if told else "likely lines" if likely else "lines if ragged"
    sheet = _open(source, what, options, shape)
    if not (told or options.implicit or sheet.width == 2):
        return sheet
    # Beside a user and an item, a few more columns may be a rating and a time.
    is_wide = holds_lists or (likely and sheet.width > 4 and what != "train")
    return with_lists(sheet, told=told, likely=is_wide or (likely and says_lists(options.columns)))


def _open(source: Source, what: str, options: ReadOptions, shape: Shape) -> Sheet:
    if issparse(source):
        return open_frame(entries_of(source), f"the {what} matrix", "sparse, with ids from 0")
    if isinstance(source, pd.DataFrame):
        frame = _with_axes(source) if shape == "grid" else source
        return open_frame(frame, f"the {what} DataFrame")
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The {what} data must be a path or a DataFrame, not {type(source)}.")
    file = TextFile(Path(source).expanduser(), options.encoding)
    if what.endswith("features"):
        encoding = options.features_encoding or options.encoding
        file = replace(file, encoding=encoding, flag="--features-encoding")
    with refusing_what_does_not_fit(str(source)):
        return _open_path(file, options.separator, shape)


def _with_axes(grid: pd.DataFrame) -> pd.DataFrame:
    """In memory a grid's users are its index, as `pivot` leaves them, unless a column is."""
    if isinstance(grid.index, pd.RangeIndex) and any(isinstance(name, str) for name in grid):
        return grid
    return grid.rename_axis(index="user")


def _open_path(file: TextFile, sep: str | None, shape: Shape) -> Sheet:
    path, suffix, grid = file.path, file.path.suffix.lower(), shape == "grid"
    if path.is_dir():
        return _open_folder(file, sep, shape)
    if suffix in _PARQUET:
        return open_parquet(path)
    if suffix == ".npz":
        return open_npz(path)
    if suffix in _WORKBOOK:
        return open_workbook(path, grid=grid)
    if path.parent.suffix.lower() in _WORKBOOK and path.parent.is_file():
        return open_workbook(path.parent, path.name, grid=grid)
    if suffix in (".xls", ".ods"):
        raise InputError(f"{path} is a kind of spreadsheet that is not read. Save it as CSV first.")
    opening = file.opening()
    if not opening:
        raise NoRowsError(f"{path} is empty.")
    refuse_impostor(path, opening)
    text = opening.decode(file.encoding or "utf-8", "replace").removeprefix("\ufeff")
    if text.lstrip().startswith("%%MatrixMarket"):
        return open_matrix_market(file)
    if is_json(text):
        return open_json(file, text)
    if starts_with_heading(text):
        return open_blocks(path, [file])
    if shape == "lines" or (
        "lines" in shape and are_lines(next(file.blocks()), sep, likely=shape == "likely lines")
    ):
        return open_lines(file.blocks, sep)
    return open_delimited(file.blocks, sep, one_column=shape == "one column", grid=grid)


def _open_folder(folder: TextFile, sep: str | None, shape: Shape) -> Sheet:
    path, paths = folder.path, files_in(folder.path)
    files = [replace(folder, path=part) for part in paths]
    if paths and paths[0].is_file():
        opening = files[0].opening().decode(folder.encoding or "utf-8", "replace")
        if starts_with_heading(opening.removeprefix("\ufeff")):
            return open_blocks(path, files)
    check_are_parts(path, paths)
    if paths[0].suffix.lower() in _PARQUET or path.suffix.lower() in _PARQUET:
        return open_parquet(path, paths)

    def open_part(part: Path) -> Sheet:
        return _open_path(replace(folder, path=part), sep, shape)

    return open_parts(path, paths, open_part)
