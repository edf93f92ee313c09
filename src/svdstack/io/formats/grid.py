"""A grid with a row for each user and a column for each item, as a row for each rating."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.errors import InputError
from svdstack.features.cells import MISSING, as_floats
from svdstack.io.formats.sheet import Batch, NoRowsError, Sheet
from svdstack.io.names import is_index_name, is_number, meaning_of, meant_by

GRID_ADVICE = (
    "It looks like a users-by-items grid. If so, give --grid, and --history-marker for any "
    "number that stands in the empty cells."
)


def looks_like_grid(sheet: Sheet) -> bool:
    """Many columns of numbers on one scale, and no names but for the first."""
    columns = [{v for v in column if v.lower() not in MISSING} for column in sheet.sample[1:]]
    if len(columns) < 4 or not all(map(is_number, chain(*columns))):
        return False
    if any(len(name) > 1 and meaning_of(name) for name in (sheet.header or ())[1:]):
        return False
    # Among ratings, the item's column would have values that no other has.
    others = set(chain(*columns[1:]))
    is_sparse = sum(column.count("") for column in sheet.sample[:2]) > 0
    return is_sparse or (len(columns[0]) > 1 and columns[0] <= others)


def open_grid(sheet: Sheet, unrated: float | None) -> Sheet:
    """Users or items that the grid does not name are numbered from 1."""
    top = [column[0] for column in sheet.sample]
    top_is_header = sheet.header is None and _names_items(top)
    header = top if top_is_header else sheet.header
    firsts = sheet.sample[0][top_is_header:]
    named_users = bool(header and _is_corner(header[0])) or (
        len(set(firsts)) == len(firsts) and not any(map(is_number, firsts))
    )
    columns = range(named_users, sheet.width)
    if not columns:
        raise InputError(f"{sheet.name} has one column, so it is not a --grid.")
    items = pa.array([header[at] if header else str(n) for n, at in enumerate(columns, 1)])

    def batches() -> Iterator[Batch]:
        done = -top_is_header
        for batch in sheet.batches():
            numbers = np.arange(batch.n_rows) + done + 1
            users = batch.column(0) if named_users else pa.array(numbers).cast(pa.string())
            cells = pa.concat_arrays([batch.column(at) for at in columns])
            empty = np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)))
            if unrated is not None:
                empty = empty | (as_floats(pc.replace_substring(cells, ",", ".")) == unrated)
            rows, places = np.nonzero(~empty.reshape(len(columns), -1).T & (numbers > 0)[:, None])
            done += batch.n_rows
            if len(rows):
                long = users.take(rows), items.take(places), cells.take(places * len(users) + rows)
                yield Batch(len(rows), long.__getitem__, partial(batch.place_of, rows))

    first = next(batches(), None)
    if first is None:
        raise NoRowsError(f"{sheet.name} has no ratings.")
    numbered = [side for side, named in (("users", named_users), ("items", header)) if not named]
    return Sheet(
        name=sheet.name,
        form="a grid" + (f", with {' and '.join(numbered)} numbered from 1" if numbered else ""),
        header=("user", "item", "rating"),
        sample=first.sample(3),
        batches=batches,
    )


def _is_corner(name: str) -> bool:
    return is_index_name(name) or meant_by(name) in ("user", "id")


def _names_items(row: Sequence[str]) -> bool:
    """A header of numeric ids, which the search for a header takes for data."""
    return _is_corner(row[0]) and all(row[1:]) and len(set(row[1:])) == len(row) - 1
