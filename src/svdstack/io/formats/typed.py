"""Sources whose values have types: data frames, Parquet, JSON and sparse matrices."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import scipy.io
import scipy.sparse

from svdstack.errors import InputError
from svdstack.io.formats import (
    Batch,
    BatchStream,
    Text,
    TextFile,
    check_width,
    library_errors,
    line_place,
    row_place,
)
from svdstack.io.names import count_meanings
from svdstack.memory import check_room

BATCH_ROWS = 250_000
_MOST_FIELDS = 64
"""A record with more fields has ids for keys, as in `{"item 7": 4, "item 31": 5}`."""

NamedArrays = list[tuple[str, pa.Array]]


def open_frame(
    frame: Any, name: str, form: str = "in memory", *, keyed: bool = False
) -> BatchStream:
    """Open a pandas frame, whose named index counts as columns, or any Arrow-compatible one."""
    if isinstance(frame, pd.DataFrame):
        if any(level is not None and level not in frame.columns for level in frame.index.names):
            frame = frame.reset_index(allow_duplicates=True)
        check_width(name, frame.shape[1])
        columns = [(str(label), from_pandas(column)) for label, column in frame.items()]
    else:
        with library_errors(name, "an Arrow table"):
            table = pa.table(frame.collect() if hasattr(frame, "collect") else frame)
            columns = _columns_of(table, _range_index(table.schema, len(table), keyed))
    return BatchStream(name, form, lambda: iter([batch_of(columns, name)]))


def open_parquet(path: Path, *, keyed: bool = False) -> BatchStream:
    def batches() -> Iterator[Batch]:
        with library_errors(path, "Parquet"), pyarrow.parquet.ParquetFile(path) as file:
            done, n_rows = 0, file.metadata.num_rows
            index = _range_index(file.schema_arrow, n_rows, keyed)
            for rows in file.iter_batches(BATCH_ROWS):
                rows.validate(full=True)
                progress = (done + rows.num_rows) / max(n_rows, 1)
                yield batch_of(_columns_of(rows, index, done), str(path), done, progress)
                done += rows.num_rows

    return BatchStream(str(path), "Parquet", batches, "parquet")


def _range_index(schema: pa.Schema, n_rows: int, keyed: bool) -> dict[str, range]:
    """Recover a RangeIndex, which pandas saves in the metadata and not as a column.

    An unnamed one is kept only for a `keyed` table: a side table, whose index may hold its ids.
    """
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict):
            numbers = range(index["start"], index["stop"], index["step"])
            matters = index["name"] or (keyed and numbers != range(n_rows))
            if matters and len(numbers) == n_rows:  # Filtering leaves the metadata stale.
                return {index["name"] or "": numbers}
    return {}


def _columns_of(
    table: pa.Table | pa.RecordBatch, index: dict[str, range], rows_before: int = 0
) -> NamedArrays:
    """The index, and then the columns. An unnamed pandas index gets the name "", as in CSV."""
    rows = np.arange(rows_before, rows_before + len(table)) if index else 0
    columns = [(name, pa.array(r.start + r.step * rows)) for name, r in index.items()]
    names = ("" if name.startswith("__index_level_") else name for name in table.schema.names)
    return [*columns, *zip(names, table.columns, strict=True)]


def batch_of(columns: NamedArrays, name: str, rows_before: int = 0, progress: float = 1.0) -> Batch:
    """A batch with nested records flattened. The names 0, 1, 2, ... count as no header."""
    flat = [part for label, column in columns for part in _flattened(str(label).strip(), column)]
    check_width(name, len(flat))
    labels = tuple(label for label, _ in flat)
    numbered = labels == tuple(map(str, range(len(labels))))
    place = partial(row_place, name, rows_before)
    return Batch(None if numbered else labels, [column for _, column in flat], place, progress)


def _flattened(name: str, column: pa.Array) -> NamedArrays:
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


def is_list(column: pa.Array) -> bool:
    return bool(pa.types.is_list(column.type) or pa.types.is_large_list(column.type))


def from_pandas(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    elif column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if column.dtype != object:
        with suppress(pa.ArrowException, TypeError, UnicodeError):
            return pa.array(column, from_pandas=True)
    return from_python(column.astype(object).where(column.notna(), None).tolist())


def from_python(cells: Sequence[Any]) -> pa.Array:
    """An Arrow array of any Python values. Values of mixed types become text."""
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


def _entries(record: dict[object, object]) -> list[dict[str, object]]:
    return [{"key": key, "value": value} for key, value in record.items()]


def as_text(column: pa.Array) -> Text:
    """Any column as trimmed text. Missing values become ""."""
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


def _texts(cells: Iterable[object]) -> Text:
    # A lone surrogate, which JSON and Python strings may hold, has no UTF-8 form.
    return pa.array([_text(cell).encode(errors="replace") for cell in cells], pa.large_string())


def _text(cell: object) -> str:
    if isinstance(cell, dict | list | bool):
        return json.dumps(cell, default=str, skipkeys=True)
    return "" if cell is None else str(cell)


def are_whole(values: pa.Array) -> bool:
    """Whether all floats are integers, and small enough not to have been rounded."""
    exact = 2.0 ** (53 if values.type == pa.float64() else 24)
    whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), exact))
    return bool(pc.all(whole).as_py())


_BYTES_PER_CHARACTER = 12
# Numbers stay text, so that a long id keeps its digits and a rating its spelling.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False).decode


def is_json(start: str) -> bool:
    """Whether text starts as JSON does. An id in braces, such as a GUID, does not count."""
    starts = r'(\[\s*)?\{\s*"|\[\s*\[|\[\s*\]\s*$|\[(?=.*,).*\][ \t\r]*\n\s*\['
    only_ids = r'\[\s*["\d-][^][]*(\]\s*)?\Z'
    return re.match(f"{starts}|{only_ids}", start.lstrip()) is not None


def open_json(file: TextFile, *, keyed: bool = False) -> BatchStream:
    """Open JSON lines or one document. In a `keyed` table (a side table), keys are its ids."""
    in_lines = re.match(r"[{\[].*[}\]][ \t\r]*\n\s*[{\[]", file.start().lstrip()) is not None
    form = "JSON lines" if in_lines else "JSON"
    batches = partial(_json_lines, file) if in_lines else partial(_json_document, file, keyed)
    return BatchStream(str(file.path), form, batches, "json", file=file)


def _json_lines(file: TextFile) -> Iterator[Batch]:
    for block in file.blocks():
        numbered = enumerate(block.text.split("\n"), block.first_line)
        if lines := {number: line for number, line in numbered if line.strip()}:
            records = [_parse_json(line, file, number) for number, line in lines.items()]
            yield _json_batch(
                file, records, partial(line_place, file.path, list(lines)), block.progress
            )


def _json_document(file: TextFile, keyed: bool) -> Iterator[Batch]:
    content = _parse_json(file.whole(_BYTES_PER_CHARACTER), file, 1)
    try:
        records = _records_in(content, keyed) if isinstance(content, dict) else content
        if all(isinstance(record, str) for record in records):  # An array of ids is one column.
            records = [[record] for record in records]
    except (TypeError, ValueError):
        raise InputError(
            f"{file.path} is JSON, but not a table with a record for each row."
        ) from None
    for start in range(0, len(records), BATCH_ROWS):
        place = partial(row_place, str(file.path), start)
        yield _json_batch(file, records[start : start + BATCH_ROWS], place, 1.0)


def _json_batch(
    file: TextFile, records: Sequence[Any], place: Callable[[int], str], progress: float
) -> Batch:
    named = isinstance(records[0], dict)
    for row, record in enumerate(records):
        if not isinstance(record, dict if named else list):
            raise InputError(f"{place(row)}: this JSON is not a record like the first.")
    if not named and len(set(map(len, records))) > 1:
        records = [{0: next(iter(record), None), 1: record[1:]} for record in records]
    elif not named:
        records = [dict(enumerate(record)) for record in records]
    keys = dict.fromkeys(chain(*records))
    check_width(file.path, len(keys))
    columns = [(key, from_python([record.get(key) for record in records])) for key in keys]
    return replace(batch_of(columns, str(file.path)), place=place, progress=progress)


def _records_in(content: dict[str, Any], keyed: bool) -> Sequence[Any]:
    """A JSON object's rows: from pandas' orients, an API's envelope, or keys that are ids."""
    values = list(content.values())
    arrays = [value for value in values if isinstance(value, list)]
    of_records = [array for array in arrays if array and isinstance(array[0], dict)]
    are_ids = _are_ids(content)
    if len(of_records) == 1 and not are_ids:
        return of_records[0]
    if {"columns", "data"} <= content.keys():
        records = [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]
        return _with_keys(content["index"], records) if keyed and "index" in content else records
    if isinstance(content.get("data"), dict) and not count_meanings(content):
        return _records_in(content["data"], keyed)
    if len(arrays) == len(values):
        are_columns = len(set(map(len, arrays))) == 1 and len(arrays) <= len(arrays[0])
        if are_ids or not (are_columns or count_meanings(content)):
            key, name = ("id", "values") if keyed else ("user", "items")
            return [{key: one, name: members} for one, members in content.items()]
        return [dict(zip(content, row, strict=True)) for row in zip(*arrays, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return [{"id": key, "value": v} for key, v in content.items()] if are_ids else [content]
    inner = dict.fromkeys(chain(*values))
    is_full = all(len(value) == len(inner) for value in values)
    if not (is_full or keyed or count_meanings(content)) and _are_ids(inner):
        entries = ((u, i, r) for u, own in content.items() for i, r in own.items())
        return [{"user": user, "item": item, "rating": value} for user, item, value in entries]
    is_in_doubt = keyed and are_ids == _are_ids(inner) and not count_meanings(content)
    has_a_record_for_each_key = len(content) > len(inner) if is_in_doubt else are_ids
    if has_a_record_for_each_key and (keyed or count_meanings(inner)):
        has_lists = not keyed and all(isinstance(one, list) for one in values[0].values())
        return _with_keys(content, values, "user" if has_lists else "")
    if len(inner) * len(values) > 10 * sum(map(len, values)):
        raise ValueError
    records = [{name: column.get(row) for name, column in content.items()} for row in inner]
    return _with_keys(inner, records) if keyed else records


def _with_keys(keys: Iterable[object], records: Sequence[Any], name: str = "") -> list[Any]:
    return [{name: key} | record for key, record in zip(keys, records, strict=True)]


def _are_ids(keys: Collection[str]) -> bool:
    return all(re.search(r"\d", key) for key in keys) and not count_meanings(keys)


def _parse_json(text: str, file: TextFile, first_line: int) -> Any:
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        line, problem = first_line + error.lineno - 1, f"{error.msg} (character {error.colno})"
    except RecursionError:
        line, problem = first_line, "it is nested too deeply"
    raise InputError(f"{file.path}, line {line}: this is not valid JSON: {problem}.")


_BYTES_PER_ENTRY = 40


def entries_of(matrix: Any, first_id: int = 0) -> pd.DataFrame:
    """A sparse matrix as a row for each stored entry, in the order of its `data`."""
    if matrix.ndim != 2:
        raise InputError(f"A sparse matrix must be users by items, not of shape {matrix.shape}.")
    entries = matrix.tocoo()
    users, items = (ids.astype("int64") + first_id for ids in (entries.row, entries.col))
    return pd.DataFrame({"user": users, "item": items, "rating": entries.data})


def open_npz(path: Path) -> BatchStream:
    with library_errors(path, "a sparse matrix that scipy.sparse.save_npz wrote to .npz"):
        check_room(str(path), 4 * unpacked_size(path))
        matrix = scipy.sparse.load_npz(path)
        if hasattr(matrix, "check_format"):  # SciPy converts without checking bounds.
            matrix.check_format(full_check=True)
        entries = entries_of(matrix)
    stream = open_frame(entries, str(path), "a sparse matrix, with ids from 0")
    return replace(stream, syntax="matrix")


def open_matrix_market(file: TextFile) -> BatchStream:
    content = file.whole().lstrip().encode() + b"\n"
    with library_errors(file.path, "Matrix Market"):
        # The reader reserves whatever the size line promises.
        n_entries = scipy.io.mminfo(io.BytesIO(content))[2]
        if n_entries > len(content):
            raise ValueError(f"its size line promises {n_entries:,} entries")
        check_room(str(file.path), _BYTES_PER_ENTRY * n_entries)
        entries = entries_of(scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(content))), 1)
    stream = open_frame(entries, str(file.path), "Matrix Market, with ids from 1")
    return replace(stream, syntax="matrix")


def unpacked_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
