"""Text in which each line has any number of fields, such as a user and then their items."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.io.formats.comments import without_marked_lines
from svdstack.io.formats.delimited import Row, read_rows
from svdstack.io.formats.layout import SEPARATORS, separator_of
from svdstack.io.formats.stream import SAMPLE_ROWS, Batch, Stream, line_place
from svdstack.io.formats.text import Block, TextFile
from svdstack.io.names import count_meanings, is_number

LINES_ADVICE = (
    "If each line is a user and then their items, give --columns user,items, and --implicit or a "
    "list metric such as --metric map@10."
)
_MANY_WIDTHS = 6
_OPENS_A_LIST = r"\[[^\]]*"
_COMMENT = r"^(([#%]+|//)( |$)|```)"


def are_lines(first: Block, sep: str | None, *, likely: bool) -> bool:
    """Whether the rows differ in width as no table's do. If lists are `likely`, less will do."""
    rows = _rows(first, separator_of(first, sep))
    if len(rows) > 1 and _is_header(rows):
        if rows[0].filled > 2:
            return False
        del rows[0]
        if likely and len({row.fields[0] for row in rows if row.filled > 3}) == len(rows):
            return True  # One name stands above all of a user's items.
    if likely and rows and all(re.fullmatch(_OPENS_A_LIST, "".join(r.fields[1:2])) for r in rows):
        return True
    # Separators at a row's end, with nothing between them, do not make it wider.
    widths, filled = Counter(len(row.fields) for row in rows), Counter(row.filled for row in rows)
    n_widths, usual = min(len(widths), len(filled)), max(filled.values(), default=0)
    if n_widths >= _MANY_WIDTHS and 2 * usual < len(rows):
        return True
    has_each_once = len({row.fields[0] for row in rows}) == len(rows)
    return likely and n_widths > 1 and (has_each_once or (n_widths > 2 and 1.5 * usual < len(rows)))


def open_lines(file: TextFile, sep: str | None) -> Stream:
    """Two columns: each line's first field, and the rest of it."""
    first = next(file.blocks())
    sep = separator_of(first, sep)
    rows = _rows(first, sep)
    top = rows[0] if rows and _is_header(rows) else None
    is_wide = sep == " " or any(row.filled > 2 for row in rows)
    form = f"{SEPARATORS.get(sep, repr(sep))}, {'a' if top else 'no'} header"
    batches, verbatim = (
        partial(_batches, file, sep, top, is_wide),
        partial(file.whole, verbatim=True),
    )
    return Stream(str(file.path), form, batches, "ragged", sep, verbatim)


def _rows(first: Block, sep: str) -> list[Row]:
    return list(islice(read_rows(without_marked_lines(first), sep), SAMPLE_ROWS))


def _is_header(rows: Sequence[Row]) -> bool:
    top = rows[0].fields
    if any(map(is_number, top)):
        return False
    has_digit = [bool(re.search(r"\d", row.fields[0])) for row in rows[:20]]
    stands_out = len(rows) > 1 and not has_digit[0] and all(has_digit[1:])
    return stands_out or count_meanings(name for name in top[:2] if len(name) > 1) > 0


def _batches(file: TextFile, sep: str, top: Row | None, is_wide: bool) -> Iterator[Batch]:
    between = "[ \t]" if sep == " " else re.escape(sep).replace("\\\t", "\t")
    pattern = f'^(?:"(?P<quoted>[^"]*)"|(?P<bare>.*?))(?:{between}(?P<rest>.*))?$'
    for block in file.blocks():
        lines = pc.utf8_trim(pc.split_pattern(pa.array([block.text]), "\n").flatten(), " ")
        numbers = block.first_line + np.arange(len(lines))
        is_blank = pc.equal(pc.utf8_trim(lines, f"{sep} \t"), "")
        skipped = np.asarray(pc.or_(is_blank, pc.match_substring_regex(lines, _COMMENT)))
        rows = np.flatnonzero(~skipped & (numbers > (top.line if top else 0)))
        if len(rows):
            quoted, bare, rest = pc.extract_regex(lines.take(rows), pattern).flatten()
            firsts = pc.utf8_trim_whitespace(pc.binary_join_element_wise(quoted, bare, ""))
            rest = pc.utf8_trim(rest, ' \t"')
            if is_wide and not pc.all(pc.match_substring_regex(rest, r"^\[.*\]$")).as_py():
                fields = pc.split_pattern(pc.replace_substring(rest, "\t", sep), sep)
                rest = pa.ListArray.from_arrays(fields.offsets, pc.utf8_trim(fields.values, ' "'))
            header = (top.fields[0], "items") if top else None
            place = partial(line_place, block.path, numbers[rows])
            yield Batch(header, [firsts, rest], place, block.progress, numbers[rows].copy)
