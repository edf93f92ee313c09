"""Text in which each line is a user and then any number of items."""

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
from svdstack.io.formats.layout import SEPARATORS, find_separator
from svdstack.io.formats.lists import mark_in
from svdstack.io.formats.sheet import SAMPLE_ROWS, Batch, NoRowsError, Sheet, line_place
from svdstack.io.formats.streams import Block, Blocks
from svdstack.io.names import count_meanings, is_number

LINES_ADVICE = (
    "If each line is a user and then their items, give --columns user,items, and --implicit or a "
    "list metric such as --metric map@10."
)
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
    sample = batch.sample(2)
    is_wide = sep == " " or any(row.filled > 2 for row in rows)
    return Sheet(
        name=str(first.path),
        form=f"{SEPARATORS.get(sep, repr(sep))}, {'a' if top else 'no'} header",
        header=(top.fields[0], "items") if top else None,
        sample=sample,
        batches=batches,
        sep=sep,
        header_line=first.text.split("\n", top.line)[top.line - 1].strip(" ") if top else None,
        list_mark=sep if is_wide else mark_in(sample[1]),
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
            place = partial(line_place, block.path, numbers[rows])
            yield Batch(len(rows), columns.__getitem__, place, block.progress)
