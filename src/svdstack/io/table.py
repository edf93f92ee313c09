"""Opening a source of any format, and gathering its rows into whole columns."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import issparse

from svdstack.data.text import MISSING, as_floats
from svdstack.errors import InputError
from svdstack.io.cells import Cells, CellsBuilder, Positions
from svdstack.io.formats import (
    SAMPLE_ROWS,
    Batch,
    BatchStream,
    NoRowsError,
    TextFile,
    check_are_parts,
    check_width,
    files_in,
    open_parts,
    refuse_non_table,
    shown,
)
from svdstack.io.formats.delimited import open_blocks, starts_with_heading
from svdstack.io.formats.sniffing import are_lines, open_delimited, open_lines, open_workbook
from svdstack.io.formats.typed import (
    as_text,
    entries_of,
    is_json,
    open_frame,
    open_json,
    open_matrix_market,
    open_npz,
    open_parquet,
)
from svdstack.io.names import is_index_name, is_number, meant_by
from svdstack.io.options import (
    DEFAULT_OPTIONS,
    Purpose,
    ReadOptions,
    given_columns,
    is_frame,
    listed,
    says_lists,
)
from svdstack.memory import (
    available_memory,
    check_room,
    refusing_what_does_not_fit,
    return_freed_memory,
)

TableSource = Any
"""A path, a data frame of any library, an Arrow table or a sparse matrix."""
TableSources = TableSource | Sequence[TableSource] | None
"""One source, several that are to be joined, or none."""
PARQUET = (".parquet", ".pq")
_WORKBOOK = (".xlsx", ".xlsm")

Shape = Literal[
    "table", "side table", "one column", "grid", "lines", "lines if ragged", "likely lines"
]
"""What a source is expected to be. In `lines`, each line has a key and any number of items."""


def open_source(source: TableSource, purpose: Purpose, options: ReadOptions) -> BatchStream:
    shape = _shape(purpose, options)
    its = "the" if purpose == "any" else f"the {purpose}"
    if issparse(source):
        stream = open_frame(entries_of(source), f"{its} matrix", "sparse, with ids from 0")
    elif is_frame(source):
        frame = _with_index(source, shape)
        stream = open_frame(frame, f"{its} DataFrame", keyed=shape == "side table")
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
    """Keep an unnamed index where it holds ids: a pivoted grid's users, or a side table's."""
    if not isinstance(frame, pd.DataFrame):
        return frame
    has_names = any(isinstance(name, str) for name in frame)
    if shape == "grid" and not (isinstance(frame.index, pd.RangeIndex) and has_names):
        return frame.rename_axis(index="user")
    counts_rows = frame.index.names != [None] or frame.index.equals(pd.RangeIndex(len(frame)))
    if shape == "side table" and has_names and not counts_rows:
        return frame.reset_index(names="", allow_duplicates=True)
    return frame


def _open_path(file: TextFile, sep: str | None, shape: Shape) -> BatchStream:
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
    refuse_non_table(path, file.opening())
    return _open_text(file, sep, shape)


def _open_text(file: TextFile, sep: str | None, shape: Shape) -> BatchStream:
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


def _open_folder(folder: TextFile, sep: str | None, shape: Shape) -> BatchStream:
    path, paths = folder.path, files_in(folder.path)
    files = [replace(folder, path=part) for part in paths]
    if paths and paths[0].suffix == ".txt" and starts_with_heading(files[0].start()):
        return open_blocks(path, files)
    check_are_parts(path, paths)
    return open_parts(path, paths, lambda part: _open_path(replace(folder, path=part), sep, shape))


_SURE_TO_FIT = 100_000  # bytes
_MANY_ROWS = 1_000_000
_COPIES = 3
"""Encoding the ids and looking for repeated pairs take twice as much memory again as the table."""


@dataclass(frozen=True, eq=False)
class RawTable:
    """A source's rows as whole columns, before the columns are given roles."""

    stream: BatchStream
    header: tuple[str, ...] | None
    columns: Sequence[Cells] = field(repr=False)
    source_rows: Positions | None = field(default=None, repr=False)
    """Each row's position in the source, if rows were selected or lists expanded."""

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def name(self) -> str:
        return self.stream.name

    @property
    def width(self) -> int:
        return len(self.columns)

    def title(self, at: int) -> str:
        """How a message names a column."""
        return shown(self.header[at]) if self.header and self.header[at] else f"column {at + 1}"

    def with_column(self, cells: Cells, name: str = "") -> RawTable:
        return replace(
            self, columns=[*self.columns, cells], header=self.header and (*self.header, name)
        )

    def take(self, rows: Positions) -> RawTable:
        source_rows = rows if self.source_rows is None else self.source_rows[rows]
        return replace(self, columns=[c.take(rows) for c in self.columns], source_rows=source_rows)

    def place(self, row: int) -> str:
        """Locate a row for a message, as in `train.csv, line 12`. It reads the source again."""
        row = int(row if self.source_rows is None else self.source_rows[row])
        for batch in self.stream.batches():
            if row < len(batch):
                return batch.place(row)
            row -= len(batch)
        return self.name

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.place(row)}: {problem}")


def read_table(
    source: TableSource, purpose: Purpose, options: ReadOptions = DEFAULT_OPTIONS
) -> RawTable:
    is_path = isinstance(source, str | PathLike)
    with refusing_what_does_not_fit(str(source) if is_path else f"the {purpose} data"):
        return table_of(open_source(source, purpose, options))


def read_tables(sources: TableSources, purpose: Purpose, options: ReadOptions) -> list[RawTable]:
    return [read_table(source, purpose, options) for source in listed(sources)]


def read_in_chunks(
    source: TableSource, purpose: Purpose, options: ReadOptions
) -> Iterator[RawTable]:
    """Read a few hundred thousand rows at a time, in constant memory."""
    stream, done = open_source(source, purpose, options), 0
    for batch in _read_ahead(stream):
        yield replace(table_of(stream, [batch]), source_rows=done + np.arange(len(batch)))
        done += len(batch)
    if not done:
        raise NoRowsError(f"{stream.name} has no rows of data.")


def table_of(stream: BatchStream, batches: Iterable[Batch] | None = None) -> RawTable:
    """Gather batches, matching their columns by name. A column that one lacks is empty there."""
    builders: dict[tuple[str, int], CellsBuilder] = {}
    n_rows, room, has_header = 0, cache(available_memory), False
    for batch in _read_ahead(stream) if batches is None else batches:
        has_header = has_header if builders else batch.header is not None
        keys = _numbered(batch.header or [""] * len(batch.columns))
        if builders and not (batch.header and has_header):
            if len(keys) != len(builders) or batch.header:
                raise InputError(f"{batch.place(0)} does not have the columns of the rows above.")
            keys = list(builders)
        given = dict(zip(keys, batch.columns, strict=True))
        for key in [key for key in keys if key not in builders]:
            builders[key] = CellsBuilder()
            builders[key].add(pa.repeat("", n_rows))
        check_width(stream.name, len(builders))
        for key, builder in builders.items():
            builder.add(given[key] if key in given else pa.repeat("", len(batch)))
        n_rows += len(batch)
        growing, labels = np.sum([builder.nbytes for builder in builders.values()], axis=0)
        # Asking the system for its free memory takes longer than reading a few rows.
        if (needed := _COPIES * growing / batch.progress + 2 * labels) > _SURE_TO_FIT:
            check_room(stream.name, needed, room())
    if not n_rows:
        raise NoRowsError(f"{stream.name} has no rows of data.")
    header = tuple(name for name, _ in builders) if has_header else None
    del batch, given, builder
    columns = []
    for key in list(builders):
        release_memory(n_rows)
        columns.append(builders.pop(key).finish())
    release_memory(n_rows)
    return RawTable(stream, header, columns)


def release_memory(n_rows: int) -> None:
    """After a step on many rows, return freed memory to the system to keep the peak low."""
    if n_rows > _MANY_ROWS:
        pa.default_memory_pool().release_unused()
        return_freed_memory()


def _numbered(names: Sequence[str]) -> list[tuple[str, int]]:
    """Each name with a count of its earlier uses, so that columns of one name stay apart."""
    seen: Counter[str] = Counter()
    keys = []
    for name in names:
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _read_ahead(stream: BatchStream) -> Iterator[Batch]:
    """Parse the next batch while this one is gathered. PyArrow releases the GIL for both."""
    batches = filter(len, stream.batches())
    batch = next(batches, None)
    with ThreadPoolExecutor(1) as pool:
        while batch is not None:
            # A few rows are gathered sooner than a thread starts.
            coming = pool.submit(next, batches, None) if len(batch) > SAMPLE_ROWS else None
            yield batch
            batch = coming.result() if coming else next(batches, None)


def open_grid(grid: BatchStream, unrated: float | None) -> BatchStream:
    """Turn a users-by-items grid into a row for each rating. Unnamed ids count from 1."""
    if (first := next(filter(len, grid.batches()), None)) is None:
        raise NoRowsError(f"{grid.name} has no ratings.")
    top = [as_text(column[:1])[0].as_py() for column in first.columns]
    top_is_header = first.header is None and _names_items(top)
    header = top if top_is_header else first.header
    firsts = as_text(first.columns[0][top_is_header:SAMPLE_ROWS]).to_pylist()
    named_users = bool(header and _is_corner(header[0])) or (
        len(set(firsts)) == len(firsts) and not any(map(is_number, firsts))
    )
    columns = range(named_users, len(top))
    if not columns:
        raise InputError(f"{grid.name} has one column, so it is not a --grid.")
    items = pa.array([header[at] if header else str(n) for n, at in enumerate(columns, 1)])

    def batches() -> Iterator[Batch]:
        done = -top_is_header
        for batch in filter(len, grid.batches()):
            if len(batch.columns) != len(top):
                raise InputError(f"{batch.place(0)}: this row of the grid is not like the first.")
            numbers = np.arange(len(batch)) + done + 1
            users = batch.columns[0] if named_users else pa.array(numbers)
            cells = pa.concat_arrays([as_text(batch.columns[at]) for at in columns])
            empty = np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)))
            if unrated is not None:
                empty = empty | (as_floats(pc.replace_substring(cells, ",", ".")) == unrated)
            rows, places = np.nonzero(~empty.reshape(len(columns), -1).T & (numbers > 0)[:, None])
            done += len(batch)
            long = users.take(rows), items.take(places), cells.take(places * len(users) + rows)
            yield Batch(("user", "item", "rating"), long, partial(_place, batch.place, rows))

    numbered = [side for side, named in (("users", named_users), ("items", header)) if not named]
    form = "a grid" + (f", with {' and '.join(numbered)} numbered from 1" if numbered else "")
    return BatchStream(grid.name, form, batches)


def _place(place: Callable[[int], str], rows: Positions, row: int) -> str:
    return place(int(rows[row]))


def _is_corner(name: str) -> bool:
    """Whether a grid's top left cell says that its first column holds the users."""
    return is_index_name(name) or meant_by(name) in ("user", "id")


def _names_items(row: Sequence[str]) -> bool:
    """Whether a grid's first row is a header of numeric item ids, which looks like data."""
    return _is_corner(row[0]) and all(row[1:]) and len(set(row[1:])) == len(row) - 1
