"""Sources whose columns have types: data frames of any library, Arrow tables and Parquet."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from svdstack.io.formats.stream import (
    Array,
    Batch,
    Stream,
    Text,
    check_width,
    library_errors,
    row_place,
)

BATCH_ROWS = 250_000
_MOST_FIELDS = 64
"""A record with more has data for its keys, as in `{"item 7": 4, "item 31": 5}`."""

Named = list[tuple[str, Array]]


def open_frame(frame: Any, name: str, form: str = "in memory", *, keyed: bool = False) -> Stream:
    """Of pandas, where a named index counts as columns, or of a library that speaks Arrow."""
    if not isinstance(frame, pd.DataFrame):
        with library_errors(name, "an Arrow table"):
            table = pa.table(frame.collect() if hasattr(frame, "collect") else frame)
            columns = _columns_of(table, _range_index(table.schema, len(table), keyed))
        return Stream(name, form, lambda: iter([batch_of(columns, name)]))
    if any(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    check_width(name, frame.shape[1])
    columns = [(str(label), from_pandas(column)) for label, column in frame.items()]
    return Stream(name, form, lambda: iter([batch_of(columns, name)]))


def open_parquet(path: Path, *, keyed: bool = False) -> Stream:
    def batches() -> Iterator[Batch]:
        with library_errors(path, "Parquet"), pyarrow.parquet.ParquetFile(path) as file:
            done, n_rows = 0, file.metadata.num_rows
            index = _range_index(file.schema_arrow, n_rows, keyed)
            for rows in file.iter_batches(BATCH_ROWS):
                rows.validate(full=True)
                progress = (done + rows.num_rows) / max(n_rows, 1)
                yield batch_of(_columns_of(rows, index, done), str(path), done, progress)
                done += rows.num_rows

    return Stream(str(path), "Parquet", batches, "parquet")


def _range_index(schema: Any, n_rows: int, keyed: bool) -> dict[str, range]:
    """pandas keeps an index of evenly spaced numbers in the metadata alone.

    One with no name matters only in a `keyed` table, which is about users or items.
    """
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict):
            numbers = range(index["start"], index["stop"], index["step"])
            matters = index["name"] or (keyed and numbers != range(n_rows))
            if matters and len(numbers) == n_rows:  # The metadata outlives a filter.
                return {index["name"] or "": numbers}
    return {}


def _columns_of(table: Any, index: dict[str, range], rows_before: int = 0) -> Named:
    """An index that pandas saved without a name gets none, as in its CSV files."""
    rows = np.arange(rows_before, rows_before + len(table)) if index else 0
    columns = [(name, pa.array(r.start + r.step * rows)) for name, r in index.items()]
    names = ("" if name.startswith("__index_level_") else name for name in table.schema.names)
    return [*columns, *zip(names, table.columns, strict=True)]


def batch_of(columns: Named, name: str, rows_before: int = 0, progress: float = 1.0) -> Batch:
    flat = [part for label, column in columns for part in _flattened(str(label).strip(), column)]
    check_width(name, len(flat))
    labels = tuple(label for label, _ in flat)
    numbered = labels == tuple(map(str, range(len(labels))))
    place = partial(row_place, name, rows_before)
    return Batch(None if numbered else labels, [column for _, column in flat], place, progress)


def _flattened(name: str, column: Array) -> Named:
    """A column for each field of a record, named as `events.item`. Lists stay lists."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    kind = column.type
    if pa.types.is_struct(kind):
        fields = zip(kind, column.flatten(), strict=True)
        return [part for key, one in fields for part in _flattened(f"{name}.{key.name}", one)]
    if pa.types.is_map(kind):
        column = column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    elif not hasattr(kind, "value_field"):
        is_kept = pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64())
        is_kept |= pa.types.is_timestamp(kind) or pa.types.is_dictionary(kind)
        return [(name, column if is_kept else as_text(column))]
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    ends = np.append(0, lengths.cumsum(dtype=np.int64))
    lists = []
    for label, members in _flattened(name, column.flatten()):
        if is_list(members) and label != name:  # A user's sessions, each with its events.
            one = pa.LargeListArray.from_arrays(members.offsets.take(ends), members.values)
        else:
            one = pa.LargeListArray.from_arrays(
                ends, as_text(members) if is_list(members) else members
            )
        lists.append((label, one))
    return lists


def is_list(column: Array) -> bool:
    return bool(pa.types.is_list(column.type) or pa.types.is_large_list(column.type))


def from_pandas(column: pd.Series) -> Array:
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    elif column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if column.dtype != object:
        with suppress(pa.ArrowException, TypeError, UnicodeError):
            return pa.array(column, from_pandas=True)
    return from_python(column.astype(object).where(column.notna(), None).tolist())


def from_python(cells: Sequence[Any]) -> Array:
    """Values of mixed types become text."""
    kinds = set(map(type, cells))
    if dict in kinds:
        records = [cell for cell in cells if type(cell) is dict]
        keys = {str(key) for record in records for key in record}
        is_sparse = 2 * sum(map(len, records)) < len(keys) * len(records)
        are_ids = all(re.search(r"\d" if is_sparse else r"^\d+$", key) for key in keys)
        if len(keys) > _MOST_FIELDS or are_ids:
            cells = [_entries(cell) if type(cell) is dict else cell for cell in cells]
    if kinds & {set, frozenset}:
        cells = [
            sorted(map(str, cell)) if isinstance(cell, set | frozenset) else cell for cell in cells
        ]
    if not {int, float} <= kinds:  # A long id would be rounded.
        with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError, RecursionError):
            return pa.array(cells, from_pandas=True)
    if not kinds & {list, tuple, np.ndarray}:
        return _texts(cells)
    lists = [cell if isinstance(cell, list | tuple | np.ndarray) else [cell] for cell in cells]
    ends = np.cumsum([0, *map(len, lists)])
    return pa.LargeListArray.from_arrays(ends, _texts(one for cell in lists for one in cell))


def _entries(record: dict[Any, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": value} for key, value in record.items()]


def as_text(column: Array) -> Text:
    """With an empty text for what is missing."""
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary).take(column.indices).fill_null("")
    try:
        if pa.types.is_floating(column.type) and are_whole(column):
            # Otherwise a long id in a float column would come out with an exponent.
            column = column.cast(pa.int64())
        text = column.cast(pa.large_string())
    except pa.ArrowException:
        text = _texts(column.to_pylist())
    return pc.utf8_trim_whitespace(text.fill_null(""))


def _texts(cells: Iterable[Any]) -> Text:
    # JSON and Python can hold half a character, which has no UTF-8.
    return pa.array([_text(cell).encode(errors="replace") for cell in cells], pa.large_string())


def _text(cell: Any) -> str:
    if isinstance(cell, dict | list | bool):
        return json.dumps(cell, default=str, skipkeys=True)
    return "" if cell is None else str(cell)


def are_whole(values: Array) -> bool:
    """And so small that none can have been rounded."""
    exact = 2.0 ** (53 if values.type == pa.float64() else 24)
    whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), exact))
    return bool(pc.all(whole).as_py())
