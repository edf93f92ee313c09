"""A grid with a row for each user and a column for each item, as a row for each rating."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.data.text import MISSING, as_floats
from svdstack.errors import InputError
from svdstack.io.formats.stream import SAMPLE_ROWS, Batch, NoRowsError, Stream
from svdstack.io.formats.typed import as_text
from svdstack.io.names import is_index_name, is_number, meant_by


def open_grid(grid: Stream, unrated: float | None) -> Stream:
    """Users or items that the grid does not name are numbered from 1."""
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
    return Stream(grid.name, form, batches)


def _place(place: Callable[[int], str], rows: Any, row: int) -> str:
    return place(int(rows[row]))


def _is_corner(name: str) -> bool:
    return is_index_name(name) or meant_by(name) in ("user", "id")


def _names_items(row: Sequence[str]) -> bool:
    """A header of numeric ids, which the search for a header takes for data."""
    return _is_corner(row[0]) and all(row[1:]) and len(set(row[1:])) == len(row) - 1
