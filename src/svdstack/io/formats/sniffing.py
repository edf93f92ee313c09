"""Finding the table in a text file: its separator, title lines, header and width."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.errors import InputError, counted
from svdstack.io.formats import (
    SAMPLE_ROWS,
    Batch,
    BatchStream,
    NoRowsError,
    TextBlock,
    TextFile,
    TextInMemory,
    check_width,
    library_errors,
    line_place,
    lines_of,
    shown,
)
from svdstack.io.formats.delimited import (
    Comments,
    SplitLine,
    commonest,
    parse_block,
    sample_rows,
    split_lines,
    without_marked_lines,
    wrong_width,
)
from svdstack.io.formats.typed import unpacked_size
from svdstack.io.names import count_meanings, is_id_name, is_list_name, is_number, meant_by
from svdstack.memory import check_room

MAX_TITLE_ROWS = 30
_ROWS_THAT_TELL = 20
# In order of trust: a comma may be a decimal mark, and a space part of a name.
SEPARATORS = {
    "::": "'::'",
    "\t": "tabs",
    ";": "semicolons",
    ",": "commas",
    "|": "'|'",
    " ": "spaces",
}
_ID_AND_LIST = r"[\w.-]+ \[[^][]*\]|\d+ \w+(,\w+){3,}"


def open_delimited(
    file: TextFile, sep: str | None, *, one_column: bool = False, grid: bool = False
) -> BatchStream:
    """Open delimited text, finding its separator, titles and header from the first block."""
    path, raw = file.path, next(file.blocks())
    sep = separator_of(raw, sep)
    if one_column and sep in ", ":
        sep = _one_column_separator(raw, sep)
    comments = Comments.of(raw, sep)
    first = comments.blanked(raw)
    rows = sample_rows(first, sep)
    if not rows:
        raise NoRowsError(f"{path} has no rows of data.")
    n_titles = _count_titles(rows, sep)
    rows = rows[n_titles:]
    top = rows.pop(0) if _is_header(rows) else None
    if not rows:
        raise NoRowsError(f"{path} has a header but no rows of data.")
    if top and _lacks_filler(top, rows):
        rows = [SplitLine(row.line, [*row.fields, ""]) for row in rows]
    width = commonest(len(row.fields) for row in rows)
    check_width(str(path), width)
    if top and not any(len(row.fields) == width and row.filled >= top.filled for row in rows):
        width = max(width, top.filled)
    if not any(len(row.fields) == width for row in rows):
        raise wrong_width(path, rows[0], width, sep)
    header = _fit_header(path, top, rows, width, sep) if top else None
    form = _form(sep, top)
    form += f", {counted(n_titles, 'title line')} skipped" if n_titles else ""
    form += ", comments skipped" if first.text != raw.text else ""
    # In a grid, a row of separators is a user with no ratings, and counts.
    start = 1 if grid and not (top or n_titles) else rows[0].line

    def batches() -> Iterator[Batch]:
        for block in map(comments.blanked, file.blocks()):
            if block.first_line < start:
                text = block.text.split("\n", start - block.first_line)[-1]
                block = replace(block, first_line=start, text=text)
            yield parse_block(block, sep, width, header, keep_empty=grid)

    return BatchStream(str(path), form, batches, "delimited", sep, file)


def _form(sep: str, header: SplitLine | None) -> str:
    return f"{SEPARATORS.get(sep, repr(sep))}, {'a' if header else 'no'} header"


def separator_of(first: TextBlock, given: str | None) -> str:
    """The given --sep if this file uses it, as not all files need to. Otherwise it is detected."""
    return given if given and given in first.text else _find_separator(without_marked_lines(first))


def _find_separator(block: TextBlock) -> str:
    """The separator that splits the most rows alike, preferring one that reveals a header."""
    top, *lines = block.text.strip().split("\n", SAMPLE_ROWS)[:SAMPLE_ROWS]
    if all(re.fullmatch(_ID_AND_LIST, line) for line in [top, *lines] if line):
        return " "
    agreement, named, is_wide = {}, {}, {}
    for sep in SEPARATORS:
        rows = sample_rows(block, sep) if sep in block.text[:100_000] else []
        widths = Counter(len(row.fields) for row in rows if row.filled > 1)
        agreement[sep] = max(widths.values(), default=0) * (2 * widths.total() >= len(rows))
        is_wide[sep] = 2 * widths[2] < widths.total()
        split = [row.fields for row in rows[:MAX_TITLE_ROWS] if row.filled > 1]
        named[sep] = max(map(count_meanings, split), default=0)
    # Spaces stand in names and after commas, so they separate only where nothing else does.
    by_spaces = agreement.pop(" ")
    best = max(agreement.values())
    likely = [sep for sep, count in agreement.items() if count and count >= 0.6 * best]
    # In a sample whose prediction column is left out, only the header has a separator.
    in_header = next((sep for sep in agreement if named[sep] > 1 and sep in top), ",")
    # In `7;31,52,9` the first separator sets off a list.
    line = next((line for line in lines if all(sep in line for sep in likely)), top)
    leading = min(likely, key=lambda sep: line.find(sep) % (len(line) + 1), default=None)
    return max(
        likely,
        key=lambda sep: (min(named[sep], 2), is_wide[sep] or (sep == leading and sep != "|")),
        default=" " if by_spaces else in_header,
    )


def _one_column_separator(block: TextBlock, sep: str) -> str:
    """In a file of ratings alone, a comma is a decimal mark unless the header has one too."""
    top = next(split_lines(block, sep), None)
    has_wide_header = top and len(top.fields) > 1 and not all(map(is_number, top.fields))
    return sep if has_wide_header and sep == "," else "\t"


def _count_titles(rows: list[SplitLine], sep: str) -> int:
    """How many lines of titles or notes precede the table."""
    width = commonest(row.filled for row in reversed(rows))
    named = [_count_names(row.fields) for row in rows[:MAX_TITLE_ROWS]]
    header = named.index(max(named))
    # Data above a header means that files were joined. That is reported, not skipped.
    is_data = (row.filled == width and any(map(is_number, row.fields)) for row in rows[:header])
    if named[header] >= 2 and not any(is_data):
        return header
    # One name is weak evidence, so it counts only with words above it and numbers below.
    is_numeric = [any(map(str.isdigit, "".join(row.fields))) for row in rows]
    stands_out = not any(is_numeric[:header]) and all(is_numeric[header + 1 :] or [False])
    if named[header] and rows[header].filled == width and stands_out:
        return header
    for number, row in enumerate(rows[:MAX_TITLE_ROWS]):
        is_prose = row.filled == 1 or sep == " " or re.search(r"^#|:,|\w \w", ",".join(row.fields))
        if row.filled == width or not is_prose or not re.search(r"[^\d\s.,;:|]", row.fields[0]):
            return number
    return 0


def _count_names(fields: list[str]) -> int:
    """How many column names the row has, or 0 if those may be ids that happen to look so."""
    count = count_meanings(fields)
    if count < 3 and any(map(is_number, fields)):
        return 0
    return count if count > 1 else count_meanings(name for name in fields if len(name) > 1)


def _is_header(rows: list[SplitLine]) -> bool:
    """Whether the first row is a header: it has known names, or is unlike the rows below."""
    top = rows[0].fields
    if _count_names(top) or _numbers_the_columns(rows) or _numbers_places(rows):
        return True
    if any(field[:1].isdigit() or is_number(field) for field in top):
        return False
    for at, name in enumerate(top):
        below = [row.fields[at] for row in rows[1:] if at < len(row.fields) and row.fields[at]]
        unlike = is_number if re.search(r"\d", name) else re.compile(r"\d").search
        if name and below and all(map(unlike, below)):
            return True
    return False


def _numbers_places(rows: list[SplitLine]) -> bool:
    """Whether the first row numbers a list's positions, as in `user_id,1,2,3` or `top_1,top_2`."""
    first, last = rows[0].fields[0], rows[0].fields[-1]
    if last.isdigit():
        return is_id_name(first) or (len(first) > 1 and meant_by(first) in ("user", "id"))
    stem = last.rstrip("0123456789")
    numbers = [name.removeprefix(stem) for name in rows[0].fields if name.startswith(stem)]
    is_unlike = len(rows) > 1 and not any(row.fields[-1].startswith(stem) for row in rows[1:])
    return is_unlike and numbers[:2] in (["0", "1"], ["1", "2"])


def _numbers_the_columns(rows: list[SplitLine]) -> bool:
    """Whether the first row is pandas' default header `0,1,2`, and not a row of user 0."""
    top, *below = (row.fields for row in rows)
    numbers = top[1:] if top[0] == "" else top
    some_columns = sorted({*map(str, range(2 * len(top)))} & {*numbers}, key=int)
    if not below or not numbers or numbers != some_columns:
        return False
    is_unlike = [
        min(map(len, column)) > len(name) + 1 or not any(map(is_number, column))
        for name, *column in zip(top, *below, strict=False)
    ]
    if len(top) == 1:
        return is_unlike[0] and len(below) > _ROWS_THAT_TELL and "." not in "".join(chain(*below))
    if numbers != [*map(str, range(len(numbers)))]:  # Some columns were dropped.
        return len(below) > _ROWS_THAT_TELL and (top[0] == "" or sum(is_unlike) > 1)
    goes_on = below[0][0] == "0" and below[0][1:2] != ["0"]
    return top[0] == "" or any(is_unlike) or not (goes_on or below[0][1:] == top[1:])


def _lacks_filler(top: SplitLine, rows: list[SplitLine]) -> bool:
    """Whether the header names a prediction column that every row leaves out."""
    last = top.fields[-1]
    names_prediction = meant_by(last) in ("rating", "prediction") or is_list_name(last)
    are_short = all(len(row.fields) == top.filled - 1 for row in rows)
    return are_short and (names_prediction or top.filled == 2)


def _fit_header(
    path: Path, top: SplitLine, rows: list[SplitLine], width: int, sep: str
) -> tuple[str, ...]:
    """The header with exactly `width` names. Rows that are wider than it are refused."""
    names = top.fields
    # R writes row numbers and gives them no name. A separator at each row's end is no column.
    is_wider = max(row.filled for row in rows) == top.filled + 1
    firsts = [row.fields[0] for row in rows]
    are_row_names = firsts == [*map(str, range(1, len(rows) + 1))] or (
        all(row.filled == top.filled + 1 for row in rows)
        and all(map(str.isdigit, firsts))
        and len({*firsts}) == len(rows) > _ROWS_THAT_TELL
    )
    if is_wider and are_row_names and top.filled > 2 - (firsts[0] == "1"):
        names = ["", *names]
    for row in rows:
        if row.filled > len(names):
            raise wrong_width(path, row, len(names), sep)
    return tuple((names + [""] * width)[:width])


LINES_ADVICE = (
    "If each line is a user and then their items, give --columns user,items, and --implicit or a "
    "list metric such as --metric map@10."
)
_MANY_WIDTHS = 6
_OPENS_A_LIST = r"\[[^\]]*"
_COMMENT = r"^(([#%]+|//)( |$)|```)"


def are_lines(first: TextBlock, sep: str | None, *, likely: bool) -> bool:
    """Whether rows vary in width as users' lists of items do. `likely` asks for less evidence."""
    rows = sample_rows(without_marked_lines(first), separator_of(first, sep))
    headers = (n for n, row in enumerate(rows[:MAX_TITLE_ROWS]) if _count_names(row.fields) > 1)
    if (at := next(headers, 0)) and all(len(row.fields) == rows[at].filled for row in rows[at:]):
        return False  # A table below its title.
    if len(rows) > 1 and _is_ragged_header(rows):
        if rows[0].filled > 2:
            return False
        del rows[0]
        if likely and len({row.fields[0] for row in rows if row.filled > 3}) == len(rows):
            return True  # The header has one name for all of a user's items.
    if likely and rows and all(re.fullmatch(_OPENS_A_LIST, "".join(r.fields[1:2])) for r in rows):
        return True
    # Separators at a row's end, with nothing between them, do not make it wider.
    widths, filled = Counter(len(row.fields) for row in rows), Counter(row.filled for row in rows)
    n_widths, usual = min(len(widths), len(filled)), max(filled.values(), default=0)
    if n_widths >= _MANY_WIDTHS and 2 * usual < len(rows):
        return True
    has_each_once = len({row.fields[0] for row in rows}) == len(rows)
    return likely and n_widths > 1 and (has_each_once or (n_widths > 2 and 1.5 * usual < len(rows)))


def open_lines(file: TextFile, sep: str | None) -> BatchStream:
    """Open text of varying width as two columns: each line's first field, and the rest."""
    first = next(file.blocks())
    sep = separator_of(first, sep)
    rows = sample_rows(without_marked_lines(first), sep)
    top = rows[0] if rows and _is_ragged_header(rows) else None
    is_wide = sep == " " or any(row.filled > 2 for row in rows)
    batches = partial(_ragged_batches, file, sep, top, is_wide)
    return BatchStream(str(file.path), _form(sep, top), batches, "ragged", sep, file)


def _is_ragged_header(rows: Sequence[SplitLine]) -> bool:
    top = rows[0].fields
    if any(map(is_number, top)):
        return False
    has_digit = [bool(re.search(r"\d", row.fields[0])) for row in rows[:20]]
    stands_out = len(rows) > 1 and not has_digit[0] and all(has_digit[1:])
    return stands_out or count_meanings(name for name in top[:2] if len(name) > 1) > 0


def _ragged_batches(
    file: TextFile, sep: str, top: SplitLine | None, is_wide: bool
) -> Iterator[Batch]:
    between = "[ \t]" if sep == " " else re.escape(sep).replace("\\\t", "\t")
    pattern = f'^(?:"(?P<quoted>[^"]*)"|(?P<bare>.*?))(?:{between}(?P<rest>.*))?$'
    for block in file.blocks():
        lines = pc.utf8_trim(lines_of(block.text), " ")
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


_DIGITS_KEPT = 15


def open_workbook(path: Path, name: str | None = None, *, grid: bool = False) -> BatchStream:
    """Read an .xlsx sheet as CSV text: the one called `name`, or the only one with data."""
    with library_errors(path, "an .xlsx workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl warns about styles and extensions.
        check_room(str(path), 5 * unpacked_size(path))
        cells = pd.read_excel(
            path, [name] if name else None, header=None, dtype=object, na_filter=False
        )
    filled = {title: frame for title, frame in cells.items() if frame.size}
    if not filled:
        raise NoRowsError(f"{path} has no rows of data.")
    if len(filled) > 1:
        titles = ", ".join(map(shown, filled))
        raise InputError(f"{path} has the sheets {titles}. Name one, as {path}/NAME.")
    ((title, frame),) = filled.items()
    text = frame.map(_cell_text).to_csv(header=False, index=False, lineterminator="\n")
    stream = open_delimited(TextInMemory(path / (name or ""), text=text), ",", grid=grid)
    return replace(stream, form=stream.form.replace("commas", f"the sheet {shown(title)}", 1))


def _cell_text(cell: Any) -> str:
    if isinstance(cell, int) and abs(cell) >= 10**_DIGITS_KEPT:
        return f"{cell:.{_DIGITS_KEPT - 1}E}"  # Excel has rounded it, so it must fail as an id.
    return "#N/A" if pd.isna(cell) else str(cell).replace("\r", "")
