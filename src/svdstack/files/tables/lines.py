"""A user and then any number of items in each row, and the same as a row for each pair."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.files.names import count_meanings, is_list_name, is_number, meaning_of
from svdstack.files.tables.comments import without_marked_lines
from svdstack.files.tables.delimited import Row, read_rows
from svdstack.files.tables.layout import SEPARATORS, find_separator
from svdstack.files.tables.sheet import SAMPLE_ROWS, Batch, NoRowsError, Sheet, Text
from svdstack.files.tables.streams import Block, Blocks

LINES_ADVICE = (
    "If each line is a user and then their items, give --columns user,items, and --implicit or a "
    "list metric such as --metric map@10."
)
_MARKS = ("|", "\t", ",", ";", " ")
_BRACKETS = "[](){}"
_QUOTES = " \t\"'"
_MANY_WIDTHS = 6
_COMMENT = r"^([#%]+|//)( |$)"


def are_lines(first: Block, sep: str | None, *, likely: bool) -> bool:
    """Whether the rows differ in width as no table's do. If lists are `likely`, less will do."""
    rows = _rows(first, _separator(first, sep))
    if len(rows) > 1 and _is_header(rows):
        if rows[0].filled > 2:
            return False
        del rows[0]
    # Separators at a row's end, with nothing between them, do not make it wider.
    widths, filled = Counter(len(row.fields) for row in rows), Counter(row.filled for row in rows)
    n_widths, usual = min(len(widths), len(filled)), max(filled.values(), default=0)
    if n_widths >= _MANY_WIDTHS and 2 * usual < len(rows):
        return True
    return likely and n_widths > 1 and len({row.fields[0] for row in rows}) == len(rows)


def open_lines(blocks: Blocks, sep: str | None) -> Sheet:
    """Two columns: each line's first field, and the rest of it."""
    first = next(blocks())
    sep = _separator(first, sep)
    rows = _rows(first, sep)
    top = rows[0] if rows and _is_header(rows) else None
    batches = partial(_line_batches, blocks, sep, top.line if top else 0)
    batch = next(batches(), None)
    if batch is None:
        raise NoRowsError(f"{first.path} has no rows of data.")
    sample = tuple(tuple(batch.column(at)[:SAMPLE_ROWS].to_pylist()) for at in range(2))
    is_wide = sep == " " or any(row.filled > 2 for row in rows)
    return Sheet(
        name=str(first.path),
        form=f"{SEPARATORS.get(sep, repr(sep))}, {'a' if top else 'no'} header",
        header=(top.fields[0], "items") if top else None,
        sample=sample,
        batches=batches,
        sep=sep,
        header_line=first.text.split("\n", top.line)[top.line - 1].strip(" ") if top else None,
        list_mark=sep if is_wide else _mark_in(sample[1]),
        list_width=0 if is_wide else None,
    )


def _separator(first: Block, sep: str | None) -> str:
    return sep if sep and sep in first.text else find_separator(without_marked_lines(first))


def _rows(first: Block, sep: str) -> list[Row]:
    return list(islice(read_rows(without_marked_lines(first), sep), SAMPLE_ROWS))


def _is_header(rows: Sequence[Row]) -> bool:
    top = rows[0].fields
    if any(map(is_number, top)):
        return False
    has_digit = [bool(re.search(r"\d", row.fields[0])) for row in rows[:20]]
    stands_out = len(rows) > 1 and not has_digit[0] and all(has_digit[1:])
    return stands_out or count_meanings(name for name in top[:2] if len(name) > 1) > 0


def _line_batches(blocks: Blocks, sep: str, header_line: int) -> Iterator[Batch]:
    between = "[ \t]" if sep == " " else re.escape(sep).replace("\\\t", "\t")
    pattern = f'^(?:"(?P<quoted>[^"]*)"|(?P<bare>.*?))(?:{between}(?P<rest>.*))?$'
    for block in blocks():
        lines = pc.utf8_trim(pc.split_pattern(pa.array([block.text]), "\n").flatten(), " ")
        numbers = block.first_line + np.arange(len(lines))
        is_blank = pc.equal(pc.utf8_trim(lines, f"{sep} \t"), "")
        skipped = np.asarray(pc.or_(is_blank, pc.match_substring_regex(lines, _COMMENT)))
        rows = np.flatnonzero(~skipped & (numbers > header_line))
        if len(rows):
            quoted, bare, rest = pc.extract_regex(lines.take(rows), pattern).flatten()
            users = pc.utf8_trim_whitespace(pc.binary_join_element_wise(quoted, bare, ""))
            columns = users, pc.utf8_trim(rest, ' \t"')
            place = partial(_line_place, str(block.path), numbers[rows])
            yield Batch(len(rows), columns.__getitem__, place, block.progress)


def _line_place(name: str, lines: NDArray[np.intp], row: int) -> str:
    return f"{name}, line {lines[row]}"


def with_lists(sheet: Sheet, *, told: bool, likely: bool) -> Sheet:
    """A table marked as lists, if its second column or all its later ones hold them."""
    if sheet.list_mark or sheet.in_blocks or sheet.width < 2:
        return sheet
    if sheet.width > 2:
        numbered = sheet.header and all(name[-1:].isdigit() for name in sheet.header[1:])
        unnamed = likely and not sheet.header and len({*sheet.sample[0]}) == len(sheet.sample[0])
        return _joined(sheet) if told or numbered or unnamed else sheet
    mark = _mark_in(sheet.sample[1])
    items = _split(pa.array(sheet.sample[1], pa.string()), mark)[1].to_pylist()
    name = sheet.header[1] if sheet.header else ""
    # An item's name may have spaces too, as in `Toy Story 2`.
    are_ids = not meaning_of(name) and all(re.search(r"\d", item) for item in items)
    are_several = len(items) > sum(map(bool, sheet.sample[1]))
    if told or is_list_name(name) or (are_several and (are_ids or _is_prediction(name))):
        return replace(
            sheet, list_mark=mark, kinds={at: k for at, k in sheet.kinds.items() if not at}
        )
    return sheet


def _is_prediction(name: str) -> bool:
    return (meaning_of(name) or ("",))[0] == "prediction"


def _mark_in(cells: Sequence[str]) -> str:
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
                place = partial(_item_place, batch, rows)
                yield Batch(len(rows), columns.__getitem__, place, batch.progress)

    first = next(batches(), None)
    if first is None:
        raise NoRowsError(f"{sheet.name} has users and no items.")
    return Sheet(
        name=sheet.name,
        form=f"{sheet.form}, a user's items in each row",
        header=("user", "item"),
        sample=tuple(tuple(first.column(at)[:SAMPLE_ROWS].to_pylist()) for at in range(2)),
        batches=batches,
        kinds=sheet.kinds,
    )


def _item_place(batch: Batch, rows: NDArray[np.intp], row: int) -> str:
    return batch.place(int(rows[row]))
