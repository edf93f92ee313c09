"""Cells that hold a list of items: finding them, and making a row of each item."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.io.formats.sheet import Batch, NoRowsError, Sheet, Text
from svdstack.io.names import is_list_name, meaning_of, meant_by

_MARKS = ("|", "\t", ",", ";", " ")
_BRACKETS = "[](){}"
_QUOTES = " \t\"'"


def with_lists(sheet: Sheet, *, told: bool, likely: bool) -> Sheet:
    """A table marked as lists, if its second column or all its later ones hold them."""
    if sheet.list_mark or sheet.in_blocks or sheet.width < 2:
        return sheet
    if sheet.width > 2:
        numbered = sheet.header and all(name[-1:].isdigit() for name in sheet.header[1:])
        unnamed = likely and not sheet.header and len({*sheet.sample[0]}) == len(sheet.sample[0])
        return _joined(sheet) if told or numbered or unnamed else sheet
    mark = mark_in(sheet.sample[1])
    items = _split(pa.array(sheet.sample[1], pa.string()), mark)[1].to_pylist()
    name = sheet.header[1] if sheet.header else ""
    # An item's name may have spaces too, as in `Toy Story 2`.
    are_ids = not meaning_of(name) and all(re.search(r"\d", item) for item in items)
    are_several = len(items) > sum(map(bool, sheet.sample[1]))
    if told or is_list_name(name) or (are_several and (are_ids or meant_by(name) == "prediction")):
        return replace(
            sheet, list_mark=mark, kinds={at: k for at, k in sheet.kinds.items() if not at}
        )
    return sheet


def mark_in(cells: Sequence[str]) -> str:
    return next((mark for mark in _MARKS if any(mark in cell for cell in cells)), " ")


def _joined(sheet: Sheet) -> Sheet:
    """A column for each place in the list, as one column."""

    def batches() -> Iterator[Batch]:
        for batch in sheet.batches():
            cells = map(batch.column, range(1, sheet.width))
            columns = batch.column(0), pc.binary_join_element_wise(*cells, "\x1f")
            yield replace(batch, column=columns.__getitem__)

    return replace(
        sheet,
        header=sheet.header and (sheet.header[0], "items"),
        sample=(sheet.sample[0], tuple(map("\x1f".join, zip(*sheet.sample[1:], strict=True)))),
        batches=batches,
        kinds={},
        list_mark="\x1f",
        list_width=sheet.width - 1 if sheet.header else 0,
    )


def _split(cells: Text, mark: str) -> tuple[NDArray[np.intp], Text]:
    """Every item with its row. `['a', 'b']` is two of them."""
    bracketed = pc.match_substring_regex(cells, r"^[\[({].*[\])}]$")
    cells = pc.if_else(bracketed, pc.utf8_trim(cells, _BRACKETS), cells)
    parts = pc.ascii_split_whitespace(cells) if mark == " " else pc.split_pattern(cells, mark)
    items = pc.utf8_trim(parts.flatten(), _QUOTES)
    filled = pc.not_equal(items, "")
    return np.asarray(pc.list_parent_indices(parts).filter(filled)), items.filter(filled)


def items_in(cell: str, mark: str) -> list[str]:
    return list(_split(pa.array([cell]), mark)[1].to_pylist())


def as_pairs(sheet: Sheet) -> Sheet:
    """A row for each item of each list, in order."""

    def batches() -> Iterator[Batch]:
        for batch in sheet.batches():
            rows, items = _split(batch.column(1), sheet.list_mark)
            if len(rows):
                columns = batch.column(0).take(rows), items
                place = partial(batch.place_of, rows)
                yield Batch(len(rows), columns.__getitem__, place, batch.progress)

    first = next(batches(), None)
    if first is None:
        raise NoRowsError(f"{sheet.name} has users and no items.")
    return Sheet(
        name=sheet.name,
        form=f"{sheet.form}, a user's items in each row",
        header=("user", "item"),
        sample=first.sample(2),
        batches=batches,
        kinds=sheet.kinds,
    )
