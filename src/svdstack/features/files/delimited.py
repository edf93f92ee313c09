"""Text with a separator between its fields: finding the table in it, and parsing that."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from svdstack.errors import InputError
from svdstack.features.files.names import count_meanings, is_number
from svdstack.features.files.options import ReadOptions
from svdstack.features.files.sheet import SAMPLE_ROWS, Batch, Sheet, Text, check_width, shown
from svdstack.features.files.streams import MAX_LINE_CHARS, Block, read_blocks

MAX_TITLE_ROWS = 30
# In order of trust: a comma may be a decimal mark, and a space part of a name.
SEPARATORS = {
    "::": "'::'",
    "\t": "tabs",
    ";": "semicolons",
    ",": "commas",
    "|": "'|'",
    " ": "spaces",
}
_STAND_IN = "\x1f"
"""The parsers take a separator of one character, so a longer one is replaced by this."""


@dataclass(frozen=True)
class _Row:
    line: int
    fields: list[str]

    @property
    def filled(self) -> int:
        """The width without empty fields at the end."""
        return max(number for number, field in enumerate(self.fields, 1) if field)


def open_delimited(first: Block, options: ReadOptions, *, one_column: bool = False) -> Sheet:
    """Work out the layout from a file's first block."""
    path = first.path
    sep = options.separator or _find_separator(first)
    if one_column and not options.separator and sep in ", ":
        sep = _one_column_separator(first, sep)
    rows = list(islice(_rows(first, sep), SAMPLE_ROWS))
    if not rows:
        raise InputError(f"{path} has no rows of data.")
    n_titles = _count_titles(rows, sep)
    rows = rows[n_titles:]
    top = rows.pop(0) if _is_header(rows) else None
    if not rows:
        raise InputError(f"{path} has a header but no rows of data.")
    width = _commonest(len(row.fields) for row in rows)
    check_width(str(path), width)
    if top and not any(len(row.fields) == width and row.filled >= top.filled for row in rows):
        width = max(width, top.filled)
    whole = [row.fields for row in rows if len(row.fields) == width]
    if not whole:
        raise _wrong_width(path, rows[0], width, sep)
    form = f"{SEPARATORS.get(sep, repr(sep))}, {'a' if top else 'no'} header"
    return Sheet(
        name=str(path),
        form=form + (f", {n_titles} title line(s) skipped" if n_titles else ""),
        header=_fit_header(path, top, rows, width, sep) if top else None,
        sample=tuple(zip(*whole, strict=True)),
        batches=partial(_batches, path, options.encoding, sep, rows[0].line, width),
        sep=sep,
        header_line=first.text.split("\n", top.line)[top.line - 1].strip(" ") if top else None,
    )


def _find_separator(block: Block) -> str:
    """The separator that splits the most rows alike, preferring one that reveals a header."""
    agreement, named = {}, {}
    for sep in SEPARATORS:
        rows = list(islice(_rows(block, sep), SAMPLE_ROWS)) if sep in block.text[:100_000] else []
        widths = Counter(len(row.fields) for row in rows if row.filled > 1)
        agreement[sep] = max(widths.values(), default=0) * (2 * widths.total() >= len(rows))
        named[sep] = max(
            (count_meanings(row.fields) for row in rows[:MAX_TITLE_ROWS] if row.filled > 1),
            default=0,
        )
    best = max(agreement.values())
    likely = [sep for sep, count in agreement.items() if count and count >= 0.6 * best]
    return max(likely, key=lambda sep: (sep != " ", min(named[sep], 2)), default=",")


def _one_column_separator(block: Block, sep: str) -> str:
    """In a file of ratings alone, a comma is a decimal mark unless the header has one too."""
    top = next(_rows(block, sep), None)
    has_wide_header = top and len(top.fields) > 1 and not all(map(is_number, top.fields))
    return sep if has_wide_header and sep == "," else "\t"


def _count_titles(rows: list[_Row], sep: str) -> int:
    named = [count_meanings(row.fields) for row in rows[:MAX_TITLE_ROWS]]
    if max(named) >= 2:
        header = named.index(max(named))
        # Data above a header means that files were joined. That is reported, not skipped.
        if not any(sum(map(is_number, row.fields)) > 1 and sep != " " for row in rows[:header]):
            return header
    width = _commonest(row.filled for row in reversed(rows))
    for number, row in enumerate(rows[:MAX_TITLE_ROWS]):
        words = row.fields[0]
        is_prose = row.filled == 1 or sep == " " or re.search(r"^#|:$|\w \w", words)
        if row.filled == width or not is_prose or not re.search(r"[^\d\s.,;:|]", words):
            return number
    return 0


def _is_header(rows: list[_Row]) -> bool:
    top, below = rows[0].fields, rows[1:]
    # What pandas writes above columns that have no names.
    if len(top) > 2 and top == ["", *map(str, range(len(top) - 1))]:
        return True
    if count_meanings(top) >= 2:
        return True
    if any(field[:1].isdigit() or is_number(field) for field in top):
        return False
    return count_meanings(top) > 0 or any(
        name and all(re.search(r"\d", "".join(row.fields[at : at + 1]) or "0") for row in below)
        for at, name in enumerate(top)
        if not re.search(r"\d", name) and any("".join(row.fields[at : at + 1]) for row in below)
    )


def _fit_header(path: Path, top: _Row, rows: list[_Row], width: int, sep: str) -> tuple[str, ...]:
    names = top.fields
    # R writes row numbers and gives them no name.
    if len(names) == width - 1 and all(row.fields[0] == str(n) for n, row in enumerate(rows, 1)):
        names = ["", *names]
    for row in rows:
        if row.filled > len(names):
            raise _wrong_width(path, row, len(names), sep)
    return tuple((names + [""] * width)[:width])


def _commonest(widths: Iterator[int]) -> int:
    return Counter(widths).most_common(1)[0][0]


def _wrong_width(path: Path, row: _Row, width: int, sep: str) -> InputError:
    return InputError(
        f"{path}, line {row.line}: {shown(sep.join(row.fields))} has {len(row.fields)} field(s) "
        f"where {width} are expected. Mend that line, or give --sep if {sep!r} is not the "
        "separator."
    )


def _normalise(text: str, sep: str) -> tuple[str, str]:
    """The text with a separator of one byte and no padding before quotes, and that separator."""
    if sep == " ":
        text = text.replace("\t", " ")
        while "  " in text:
            text = text.replace("  ", " ")
        return text.replace("\n ", "\n").replace(" \n", "\n").removeprefix(" "), sep
    if len(sep.encode()) > 1:
        text, sep = text.replace(sep, _STAND_IN), _STAND_IN
    if '"' in text and f"{sep} " in text:
        text = re.sub(f'{re.escape(sep)} +"(?=[^"\n]*"(?:{re.escape(sep)}|\n))', sep + '"', text)
    return text, sep


def _rows(block: Block, sep: str) -> Iterator[_Row]:
    """The rows that are not blank, with their line numbers. For samples and messages only."""
    text, sep = _normalise(block.text, sep)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=sep)
    line = block.first_line
    for raw in reader:
        if any(fields := [field.strip() for field in raw]):
            yield _Row(line, fields)
        line = block.first_line + reader.line_num


def _batches(path: Path, encoding: str | None, sep: str, start: int, width: int) -> Iterator[Batch]:
    for block in read_blocks(path, encoding):
        if block.first_line < start:
            text = block.text.split("\n", start - block.first_line)[-1]
            block = replace(block, first_line=start, text=text)
        batch = _parse(block, sep, width)
        if batch.n_rows:
            yield batch


def _parse(block: Block, sep: str, width: int) -> Batch:
    text, delimiter = _normalise(block.text, sep)
    if '"' in text:
        _check_quotes(block, text, delimiter)
    try:
        columns = _parse_columns(text, delimiter, width)
    except pa.ArrowInvalid:
        columns = _parse_ragged(block, sep, width)
    padded = not text.isascii() or any(space in text for space in " \t" if space != delimiter)

    def trimmed(number: int) -> Text:
        return pc.utf8_trim_whitespace(columns[number]) if padded else columns[number]

    if pc.any(pc.equal(trimmed(0), "")).as_py():
        filled = reduce(pc.or_, (pc.not_equal(trimmed(number), "") for number in range(width)))
        columns = [column.filter(filled) for column in columns]

    def place(row: int) -> str:
        found = next(islice(_rows(block, sep), row, None), None)
        return f"{block.path}, line {found.line}" if found else str(block.path)

    return Batch(len(columns[0]), cache(trimmed), place)


def _parse_columns(text: str, delimiter: str, width: int) -> list[Text]:
    names = [str(number) for number in range(width)]
    data = text.encode()

    def skip_blank(row: Any) -> str:
        return "error" if row.text.replace(delimiter, "").strip() else "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip_blank
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    )
    return [column.combine_chunks() for column in table.columns]


def _parse_ragged(block: Block, sep: str, width: int) -> list[Text]:
    """The slow way, for rows that differ only in separators at their end. Others are refused."""
    rows = list(_rows(block, sep))
    needed = _commonest(row.filled for row in rows) if rows else width
    for row in rows:
        if row.filled > width or len(row.fields) < min(needed, width):
            raise _wrong_width(block.path, row, width, sep)
    return [
        pa.array(["".join(row.fields[at : at + 1]) for row in rows], pa.string())
        for at in range(width)
    ]


def _check_quotes(block: Block, text: str, delimiter: str) -> None:
    """A quote that is never closed would swallow the rows after it without a word."""
    sep = re.escape(delimiter) if delimiter != _STAND_IN else r"\x1f"
    field = rf'(?:"(?:[^"\n]|"")*"[^{sep}\n]*|[^"{sep}\n][^{sep}\n]*|)'
    lines = pc.split_pattern(pa.array([text]), "\n").flatten()
    if pc.all(pc.match_substring_regex(lines, f"^{field}(?:{sep}{field})*$")).as_py():
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + MAX_LINE_CHARS))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    done = 0
    try:
        for _ in reader:
            done = reader.line_num
    except csv.Error:
        raise InputError(
            f"{block.path}, line {block.first_line + done}: {shown(lines[done].as_py())} "
            "opens a quote that is not closed at the end of a field."
        ) from None
