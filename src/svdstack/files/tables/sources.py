"""Opening a path, a DataFrame or a sparse matrix as a sheet, whatever its kind."""

import os
from dataclasses import replace
from pathlib import Path

import pandas as pd
from scipy.sparse import issparse

from svdstack.errors import InputError
from svdstack.files.options import ReadOptions
from svdstack.files.tables.grid import open_grid
from svdstack.files.tables.impostors import refuse_impostor
from svdstack.files.tables.layout import open_delimited
from svdstack.files.tables.matrices import entries_of, open_matrix_market, open_npz
from svdstack.files.tables.netflix import open_blocks, starts_with_heading
from svdstack.files.tables.parts import check_are_parts, files_in, open_parts
from svdstack.files.tables.records import is_json, open_json
from svdstack.files.tables.sheet import NoRowsError, Sheet
from svdstack.files.tables.streams import TextFile
from svdstack.files.tables.typed import open_frame, open_parquet
from svdstack.files.tables.workbook import open_workbook
from svdstack.memory import refusing_what_does_not_fit

Source = str | os.PathLike[str] | pd.DataFrame | Sheet
_PARQUET = (".parquet", ".pq")
_WORKBOOK = (".xlsx", ".xlsm")


def open_sheet(source: Source, what: str, options: ReadOptions) -> Sheet:
    """`what` is a Role, `ratings` for a file of them alone, or a side's `features`."""
    if isinstance(source, Sheet):
        return source
    grid = options.grid and what in ("train", "any")
    if issparse(source):
        return open_frame(entries_of(source), f"the {what} matrix", "sparse, with ids from 0")
    if isinstance(source, pd.DataFrame):
        sheet = open_frame(_with_axes(source) if grid else source, f"the {what} DataFrame")
    elif isinstance(source, str | os.PathLike):
        file = TextFile(Path(source).expanduser(), options.encoding)
        if what.endswith("features"):
            encoding = options.features_encoding or options.encoding
            file = replace(file, encoding=encoding, flag="--features-encoding")
        with refusing_what_does_not_fit(str(source)):
            sheet = _open_path(file, options.separator, one_column=what == "ratings", grid=grid)
    else:
        raise InputError(f"The {what} data must be a path or a DataFrame, not {type(source)}.")
    return open_grid(sheet, options.history_marker) if grid else sheet


def _with_axes(grid: pd.DataFrame) -> pd.DataFrame:
    """In memory a grid's users are its index, as `pivot` leaves them, unless a column is."""
    if isinstance(grid.index, pd.RangeIndex) and any(isinstance(name, str) for name in grid):
        return grid
    return grid.rename_axis(index="user")


def _open_path(file: TextFile, sep: str | None, *, one_column: bool, grid: bool) -> Sheet:
    path, suffix = file.path, file.path.suffix.lower()
    if path.is_dir():
        return _open_folder(file, sep, one_column=one_column, grid=grid)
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
    return open_delimited(file.blocks, sep, one_column=one_column, grid=grid)


def _open_folder(folder: TextFile, sep: str | None, *, one_column: bool, grid: bool) -> Sheet:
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
        return _open_path(replace(folder, path=part), sep, one_column=one_column, grid=grid)

    return open_parts(path, paths, open_part)
