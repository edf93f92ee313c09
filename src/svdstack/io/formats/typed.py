"""Sources whose columns have types: DataFrames and Parquet.

Their columns become text too, so that one set of rules reads every source.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from svdstack.features.columns import Kind
from svdstack.io.formats.sheet import SAMPLE_ROWS, Batch, Sheet, Text, check_width, library_errors

BATCH_ROWS = 250_000
Pieces = Callable[[], Iterator[Sequence[Any]]]


def open_frame(frame: pd.DataFrame, name: str, form: str = "in memory") -> Sheet:
    if any(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)

    def pieces() -> Iterator[Sequence[Any]]:
        for start in range(0, len(frame), BATCH_ROWS):
            yield [column for _, column in frame.iloc[start : start + BATCH_ROWS].items()]

    return _open_typed(name, form, list(frame.columns), pieces, len(frame))


def open_parquet(path: Path, parts: Sequence[Path] = ()) -> Sheet:
    """One file, or these parts of a folder. A subfolder such as `year=2024` is a column."""
    with library_errors(path, "Parquet"):
        data = pyarrow.dataset.dataset(
            [str(part) for part in parts or [path]],
            format="parquet",
            partitioning="hive" if parts else None,
            partition_base_dir=str(path),
        )
        names = [name for name in data.schema.names if not name.startswith("__index_level_")]
        n_rows = data.count_rows()

    def pieces() -> Iterator[Sequence[Any]]:
        with library_errors(path, "Parquet"):
            for batch in data.to_batches(
                names, batch_size=BATCH_ROWS, batch_readahead=1, fragment_readahead=1
            ):
                batch.validate(full=True)
                if batch.num_rows:
                    yield batch.columns

    form = "Parquet" + (f" in {len(parts):,} parts" if len(parts) > 1 else "")
    return _open_typed(str(path), form, names, pieces, n_rows)


def _open_typed(name: str, form: str, labels: list[Any], pieces: Pieces, n_rows: int) -> Sheet:
    check_width(name, len(labels))
    header = tuple(str(label).strip() for label in labels)

    def batches() -> Iterator[Batch]:
        done = 0
        for piece in pieces():
            place, size = partial(place_of_row, name, done), len(piece[0])
            done += size
            yield Batch(size, cache(partial(_column_text, piece)), place, done / max(n_rows, done))

    head = [column[:SAMPLE_ROWS] for column in next(pieces(), [])]
    return Sheet(
        name=name,
        form=form,
        header=None if all(label.isdigit() for label in header) else header,
        sample=tuple(tuple(as_text(column).to_pylist()) for column in head),
        batches=batches,
        kinds={at: kind for at, column in enumerate(head) if (kind := kind_of_type(column))},
    )


def place_of_row(name: str, rows_before: int, row: int) -> str:
    return f"{name}, row {rows_before + row + 1}"


def kind_of_type(column: Any) -> Kind | None:
    """What the type of a Series or a PyArrow array says that its text would not."""
    if not isinstance(column, pd.Series):
        is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        return "number" if is_number else None
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    return "number" if column.dtype.kind in "iuf" else None


def _column_text(piece: Sequence[Any], number: int) -> Text:
    return as_text(piece[number])


def as_text(column: Any) -> Text:
    """A Series or a PyArrow array, with an empty text for what is missing."""
    try:
        values = pa.array(column, from_pandas=True) if isinstance(column, pd.Series) else column
        if pa.types.is_floating(values.type) and _are_whole(values):
            # Otherwise a long id in a float column would come out with an exponent.
            values = values.cast(pa.int64())
        text = values.cast(pa.string())
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        mixed = column if isinstance(column, pd.Series) else pd.Series(column.to_pylist())
        text = cells_as_text(mixed.astype(object).where(mixed.notna(), None))
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    return pc.utf8_trim_whitespace(text.fill_null(""))


def cells_as_text(cells: Any) -> Text:
    """Python's values, one by one. A list becomes `a|b`."""
    # JSON and Python can hold half a character, which has no UTF-8.
    encoded = [_cell_text(cell).encode(errors="replace") for cell in cells]
    return pc.utf8_trim_whitespace(pa.array(encoded, pa.string()))


def _cell_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, dict):
        return "|".join(f"{key}={_cell_text(value)}" for key, value in cell.items())
    if isinstance(cell, list | tuple | np.ndarray):
        return "|".join(map(_cell_text, cell))
    if isinstance(cell, set | frozenset):
        return "|".join(sorted(map(_cell_text, cell)))
    return "" if cell is None else str(cell).lower() if isinstance(cell, bool) else str(cell)


def _are_whole(values: Any) -> bool:
    """And so small that none can have been rounded."""
    exact = 2.0 ** (53 if values.type == pa.float64() else 24)
    whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), exact))
    return bool(pc.all(whole).as_py())
