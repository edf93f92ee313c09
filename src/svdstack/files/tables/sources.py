"""Opening a path or a DataFrame as a sheet, whatever its kind."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from svdstack.errors import InputError
from svdstack.files.options import ReadOptions
from svdstack.files.tables.layout import open_delimited
from svdstack.files.tables.netflix import open_blocks, starts_with_heading
from svdstack.files.tables.sheet import SAMPLE_ROWS, Batch, Sheet, Text, check_width
from svdstack.files.tables.streams import is_data_file, read_blocks

Source = str | os.PathLike[str] | pd.DataFrame
BATCH_ROWS = 250_000


def open_sheet(
    source: Source, what: str, options: ReadOptions, *, one_column: bool = False
) -> Sheet:
    """`what` names a DataFrame in messages, since it has no path."""
    if isinstance(source, pd.DataFrame):
        return _open_frame(source, f"the {what} DataFrame")
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The {what} data must be a path or a DataFrame, not {type(source)}.")
    path = Path(source).expanduser()
    if path.suffix.lower() in (".parquet", ".pq"):
        return _open_parquet(path)
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if is_data_file(file.name))
        first = next(read_blocks(files[0], options.encoding), None) if files else None
        if first is None or not starts_with_heading(first):
            raise InputError(f"{path} is a folder, and not one of Netflix blocks. Name a file.")
        return open_blocks(path, files, options.encoding)
    first = next(read_blocks(path, options.encoding), None)
    if first is None:
        raise InputError(f"{path} is empty.")
    if starts_with_heading(first):
        return open_blocks(path, [path], options.encoding)
    return open_delimited(first, options, one_column=one_column)


def _open_frame(frame: pd.DataFrame, name: str) -> Sheet:
    if any(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)

    def pieces() -> Iterator[Sequence[Any]]:
        for start in range(0, len(frame), BATCH_ROWS):
            yield [column for _, column in frame.iloc[start : start + BATCH_ROWS].items()]

    return _open_typed(name, "in memory", list(frame.columns), pieces)


def _open_parquet(path: Path) -> Sheet:
    def guarded() -> Iterator[Any]:
        """The column names, then the columns of each piece."""
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
                yield names
                yield from (batch.columns for batch in file.iter_batches(BATCH_ROWS, columns=names))
        except FileNotFoundError:
            raise InputError(f"{path} does not exist.") from None
        except (OSError, UnicodeError, pa.ArrowException) as error:
            raise InputError(f"{path} cannot be read as Parquet: {error}") from None

    def pieces() -> Iterator[Sequence[Any]]:
        stream = guarded()
        next(stream)
        yield from stream

    return _open_typed(str(path), "Parquet", next(guarded()), pieces)


def _open_typed(
    name: str, form: str, labels: list[Any], pieces: Callable[[], Iterator[Sequence[Any]]]
) -> Sheet:
    """Typed columns become text too, so that one set of rules reads every source."""
    check_width(name, len(labels))
    header = tuple(str(label).strip() for label in labels)

    def batches() -> Iterator[Batch]:
        done = 0
        for piece in pieces():
            place = partial(_place, name, done)
            yield Batch(len(piece[0]), cache(partial(_column_text, piece)), place)
            done += len(piece[0])

    head = [column[:SAMPLE_ROWS] for column in next(pieces(), [])]
    return Sheet(
        name=name,
        form=form,
        header=None if all(label.isdigit() for label in header) else header,
        sample=tuple(tuple(_as_text(column).to_pylist()) for column in head),
        batches=batches,
    )


def _place(name: str, rows_before: int, row: int) -> str:
    return f"{name}, row {rows_before + row + 1}"


def _column_text(piece: Sequence[Any], number: int) -> Text:
    return _as_text(piece[number])


def _as_text(column: Any) -> Text:
    try:
        values = pa.array(column, from_pandas=True) if isinstance(column, pd.Series) else column
        if pa.types.is_floating(values.type) and _are_whole(values):
            # Otherwise a long id in a float column would come out with an exponent.
            values = values.cast(pa.int64())
        text = values.cast(pa.string())
    except (pa.ArrowException, OverflowError):
        mixed = column if isinstance(column, pd.Series) else pd.Series(column.to_pylist())
        text = pa.array(mixed.map(str, na_action="ignore"), pa.string(), from_pandas=True)
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    return pc.utf8_trim_whitespace(text.fill_null(""))


def _are_whole(values: Any) -> bool:
    whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**53))
    return bool(pc.all(whole).as_py())
