"""Opening a path, a data frame or a sparse matrix, whatever its format."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from scipy.sparse import issparse

from svdstack.errors import InputError
from svdstack.io.formats.grid import open_grid
from svdstack.io.formats.impostors import refuse_impostor
from svdstack.io.formats.layout import open_delimited
from svdstack.io.formats.lines import are_lines, open_lines
from svdstack.io.formats.matrices import entries_of, open_matrix_market, open_npz
from svdstack.io.formats.netflix import open_blocks, starts_with_heading
from svdstack.io.formats.parts import check_are_parts, files_in, open_parts
from svdstack.io.formats.records import is_json, open_json
from svdstack.io.formats.stream import NoRowsError, Stream
from svdstack.io.formats.text import TextFile
from svdstack.io.formats.typed import open_frame, open_parquet
from svdstack.io.formats.workbook import open_workbook
from svdstack.io.options import Purpose, ReadOptions, given_columns, is_frame, says_lists

Source = Any
"""A path, a data frame of any library, an Arrow table or a sparse matrix."""
PARQUET = (".parquet", ".pq")
_WORKBOOK = (".xlsx", ".xlsm")

Shape = Literal[
    "table", "side table", "one column", "grid", "lines", "lines if ragged", "likely lines"
]
"""What a source is expected to be. `lines` have a first field and then any number of items."""


def open_source(source: Source, purpose: Purpose, options: ReadOptions) -> Stream:
    shape = _shape(purpose, options)
    its = "the" if purpose == "any" else f"the {purpose}"
    if issparse(source):
        stream = open_frame(entries_of(source), f"{its} matrix", "sparse, with ids from 0")
    elif is_frame(source):
        stream = open_frame(
            _with_index(source, shape), f"{its} DataFrame", keyed=shape == "side table"
        )
    elif isinstance(source, str | os.PathLike):
        file = TextFile(Path(source).expanduser(), options.encoding)
        if purpose.endswith("features"):
            encoding = options.features_encoding or options.encoding
            file = replace(file, encoding=encoding, flag="--features-encoding")
        stream = _open_path(file, options.separator, shape)
    else:
        raise InputError(
            f"{its.capitalize()} data must be a path or a DataFrame, not {type(source)}."
        )
    return open_grid(stream, options.history_marker) if shape == "grid" else stream


def _shape(purpose: Purpose, options: ReadOptions) -> Shape:
    own, trains = given_columns(options, purpose), purpose in ("train", "any")
    if purpose == "ratings":
        return "one column"
    if trains and options.grid:
        return "grid"
    if purpose.endswith("features"):
        return "side table"
    if trains and options.train_ratings:
        return "table"
    if own:
        return "lines" if says_lists(own) else "table"
    if options.implicit and not (trains and options.needs_ratings):
        return "likely lines"
    return "lines if ragged" if trains or options.implicit else "table"


def _with_index(frame: Any, shape: Shape) -> Any:
    """An index with no name may hold a grid's users, as `pivot` leaves them, or a table's ids."""
    if not isinstance(frame, pd.DataFrame):
        return frame
    has_names = any(isinstance(name, str) for name in frame)
    if shape == "grid" and not (isinstance(frame.index, pd.RangeIndex) and has_names):
        return frame.rename_axis(index="user")
    counts_rows = frame.index.names != [None] or frame.index.equals(pd.RangeIndex(len(frame)))
    if shape == "side table" and has_names and not counts_rows:
        return frame.reset_index(names="", allow_duplicates=True)
    return frame


def _open_path(file: TextFile, sep: str | None, shape: Shape) -> Stream:
    path, suffix, grid = file.path, file.path.suffix.lower(), shape == "grid"
    if path.is_dir():
        return _open_folder(file, sep, shape)
    if suffix in PARQUET or (not suffix and path.parent.suffix.lower() in PARQUET):
        return open_parquet(path, keyed=shape == "side table")
    if suffix == ".npz":
        return open_npz(path)
    if suffix in _WORKBOOK:
        return open_workbook(path, grid=grid)
    if path.parent.suffix.lower() in _WORKBOOK and path.parent.is_file():
        return open_workbook(path.parent, path.name, grid=grid)
    if suffix in (".xls", ".ods"):
        raise InputError(f"{path} is a kind of spreadsheet that is not read. Save it as CSV first.")
    refuse_impostor(path, file.opening())
    return open_text(file, sep, shape)


def open_text(file: TextFile, sep: str | None, shape: Shape) -> Stream:
    if not (start := file.start()):
        raise NoRowsError(f"{file.path} is empty.")
    if start.lstrip().startswith("%%MatrixMarket"):
        return open_matrix_market(file)
    if is_json(start):
        return open_json(file, keyed=shape == "side table")
    if starts_with_heading(start):
        return open_blocks(file.path, [file])
    if shape == "lines" or (
        "lines" in shape and are_lines(next(file.blocks()), sep, likely=shape == "likely lines")
    ):
        return open_lines(file, sep)
    return open_delimited(file, sep, one_column=shape == "one column", grid=shape == "grid")


def _open_folder(folder: TextFile, sep: str | None, shape: Shape) -> Stream:
    def open_part(part: Path) -> Stream:
        return _open_path(replace(folder, path=part), sep, shape)

    path, paths = folder.path, files_in(folder.path)
    files = [replace(folder, path=part) for part in paths]
    if paths and paths[0].suffix == ".txt" and starts_with_heading(files[0].start()):
        return open_blocks(path, files)
    check_are_parts(path, paths)
    return open_parts(path, paths, open_part)
