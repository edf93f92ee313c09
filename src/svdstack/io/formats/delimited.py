"""Parsing text into columns: delimited fields, comment lines and the Netflix Prize's blocks."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from svdstack.errors import InputError, counted
from svdstack.io.formats import (
    SAMPLE_ROWS,
    Batch,
    BatchStream,
    Text,
    TextBlock,
    TextFile,
    line_place,
    lines_of,
    shown,
)
from svdstack.io.names import count_meanings, is_number

_STAND_IN = "\x1f"
"""The parsers take a separator of one character, so a longer one is replaced by this."""


@dataclass(frozen=True)
class SplitLine:
    """A row's fields, and the number of the line on which it starts."""

    line: int
    fields: list[str]

    @property
    def filled(self) -> int:
        """The width without empty fields at the end."""
        return max(number for number, field in enumerate(self.fields, 1) if field)


def commonest(widths: Iterator[int]) -> int:
    return Counter(widths).most_common(1)[0][0]


def wrong_width(path: Path, row: SplitLine, width: int, sep: str) -> InputError:
    return InputError(
        f"{path}, line {row.line}: {shown(sep.join(row.fields))} has "
        f"{counted(len(row.fields), 'field')} where {width} are expected. "
        f"Mend that line, or give --sep if {sep!r} is not the separator."
    )


def _normalise(text: str, sep: str) -> tuple[str, str]:
    """Rewrite text for the CSV parsers. Returns it with its new separator, of one byte."""
    if sep == " ":
        text = text.replace("\t", " ")
        while "  " in text:
            text = text.replace("  ", " ")
        return text.replace("\n ", "\n").replace(" \n", "\n").removeprefix(" "), sep
    if len(sep.encode()) > 1:
        text, sep = text.replace(sep, _STAND_IN), _STAND_IN
    if '"' in text and f"{sep} " in text:
        text = re.sub(f'{re.escape(sep)} +"(?=[^"\n]*"(?:{re.escape(sep)}|\n))', sep + '"', text)
    if sep in ("\t", _STAND_IN) and '"' in text and _quotes_are_text(text, sep):
        field = f'(?<![^{sep}\n])[^{sep}\n"]*"[^{sep}\n]*'
        text = re.sub(field, lambda found: '"' + found[0].replace('"', '""') + '"', text)
    return text, sep


def _quotes_are_text(text: str, sep: str) -> bool:
    """Whether quotes are ordinary characters, as in many tab-separated files of reviews."""
    lines = lines_of(text)
    lines = lines.filter(pc.not_equal(lines, ""))
    if (
        len(pc.unique(pc.count_substring(lines, sep))) > 1
        or pc.any(pc.starts_with(lines, '"')).as_py()
    ):
        return False
    return not _are_whole_rows(lines, sep)


def _are_whole_rows(lines: Text, delimiter: str) -> bool:
    """Whether every quote that starts a field is closed on the same line."""
    sep = re.escape(delimiter) if delimiter != _STAND_IN else r"\x1f"
    field = rf'(?:"(?:[^"\n]|"")*"[^{sep}\n]*|[^"{sep}\n][^{sep}\n]*|)'
    return bool(pc.all(pc.match_substring_regex(lines, f"^{field}(?:{sep}{field})*$")).as_py())


def split_lines(block: TextBlock, sep: str) -> Iterator[SplitLine]:
    """Split the non-blank rows in Python. It is slow, and meant for samples and messages."""
    text, sep = _normalise(block.text, sep)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=sep)
    line = block.first_line
    for raw in reader:
        if any(fields := [field.strip() for field in raw]):
            yield SplitLine(line, fields)
        line = block.first_line + reader.line_num


def sample_rows(block: TextBlock, sep: str) -> list[SplitLine]:
    return list(islice(split_lines(block, sep), SAMPLE_ROWS))


def parse_block(
    block: TextBlock, sep: str, width: int, header: tuple[str, ...] | None, *, keep_empty: bool
) -> Batch:
    """Parse a block into `width` columns of text. `keep_empty` keeps rows of only separators."""
    text, delimiter = _normalise(block.text, sep)
    if '"' in text:
        _check_quotes(block, text, delimiter)
    try:
        columns = _parse_columns(text, delimiter, width)
    except pa.ArrowInvalid:
        columns = _parse_ragged(block, sep, width)
    if not text.isascii() or any(space in text for space in " \t" if space != delimiter):
        columns = [pc.utf8_trim_whitespace(column) for column in columns]
    if not keep_empty and pc.min(pc.binary_length(columns[0])).as_py() == 0:
        filled = reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
        columns = [column.filter(filled) for column in columns]

    @cache
    def lines() -> NDArray[np.integer]:
        if block.text.count("\n") == len(columns[0]):
            return block.first_line + np.arange(len(columns[0]))
        return np.array([row.line for row in split_lines(block, sep)], int)

    def place(row: int) -> str:
        return line_place(block.path, lines(), row) if row < len(lines()) else str(block.path)

    return Batch(header, columns, place, block.progress, lines)


def _parse_columns(text: str, delimiter: str, width: int) -> list[Text]:
    names = [str(number) for number in range(width)]
    data = text.encode()

    def skip_blank(row: pyarrow.csv.InvalidRow) -> str:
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


def _parse_ragged(block: TextBlock, sep: str, width: int) -> list[Text]:
    """Parse rows that differ in their trailing separators. Any other wrong width is refused."""
    rows = list(split_lines(block, sep))
    needed = commonest(row.filled for row in rows) if rows else width
    for row in rows:
        if row.filled > width or len(row.fields) < min(needed, width):
            raise wrong_width(block.path, row, width, sep)
    return [
        pa.array(["".join(row.fields[at : at + 1]) for row in rows], pa.string())
        for at in range(width)
    ]


def _check_quotes(block: TextBlock, text: str, delimiter: str) -> None:
    """Refuse a quote that is never closed, which would silently swallow the rows after it."""
    lines = lines_of(text)
    if _are_whole_rows(lines, delimiter):
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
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


_MARKS = ("#", "%", "//", "```")
# A quoted field is matched too, so that its lines are passed over.
_MARKED_LINE = re.compile(r'^(?:[#%]|//|```).*|(?:^|(?<=[,;\t|: ]))"(?:[^"]++|"")*+"', re.MULTILINE)
_PROSE = re.compile(r"([#%]+|//)( |$)")


def has_marks(text: str) -> bool:
    return text.startswith(_MARKS) or any(m[0] in text and f"\n{m}" in text for m in _MARKS)


def without_marked_lines(block: TextBlock) -> TextBlock:
    """The block's start without lines that look like comments, unless all its rows do."""
    if not has_marks(block.text):
        return block
    lines = block.text.split("\n", 4 * SAMPLE_ROWS)[:-1]
    plain = [line for line in lines if not line.startswith(_MARKS)]
    return replace(block, text="\n".join(plain) + "\n") if any(plain[1:]) else block


@dataclass(frozen=True)
class Comments:
    """What a file's first rows show, for telling its comments from ids that start with `#`."""

    sep: str
    width: int
    ids_are_digits: bool
    ids_are_marked: bool
    has_header: bool

    @staticmethod
    def of(first: TextBlock, sep: str) -> "Comments":
        rows = sample_rows(without_marked_lines(first), sep)
        firsts = [row.fields[0] for row in rows[-20:] if count_meanings(row.fields) < 2]
        starts_with_names = any(
            count_meanings(r.fields) and r.fields[0][:1] != "#" for r in rows[:1]
        )
        unmarked = (row.fields for row in rows[:30] if not row.fields[0].startswith(_MARKS))
        return Comments(
            sep,
            width=commonest(len(row.fields) for row in rows) if rows else 1,
            ids_are_digits=bool(firsts) and all(map(str.isdigit, firsts)),
            ids_are_marked=bool(firsts) and all(first.startswith(_MARKS) for first in firsts),
            has_header=starts_with_names or any(count_meanings(fields) > 1 for fields in unmarked),
        )

    def blanked(self, block: TextBlock) -> TextBlock:
        """The block with its comments made blank, so that the lines keep their numbers."""
        if self.ids_are_marked or not has_marks(block.text):
            return block
        return replace(block, text=_MARKED_LINE.sub(lambda m: self._kept(block, m), block.text))

    def _kept(self, block: TextBlock, match: re.Match[str]) -> str:
        """What replaces a line that starts with a comment mark: itself, a header or nothing."""
        line = match[0]
        if line.startswith('"'):
            return line
        bare = line.lstrip("#%/ ") if _PROSE.match(line) else line
        fields = next(split_lines(replace(block, text=bare), self.sep), SplitLine(0, [])).fields
        names = re.split(r"[\s,;]+", line.lstrip("#%/ ").rpartition(": ")[2].strip())
        if len(names) == self.width and count_meanings(names) > 1 and not self.has_header:
            return self.sep.join(names)  # NumPy writes a header as given, whatever the separator.
        if len(fields) != self.width or line.startswith("```"):
            return ""
        is_first = block.first_line == 1 and not match.start() and not any(map(is_number, fields))
        if count_meanings(fields) > (not is_first) and not self.has_header:
            return bare  # The header, as NumPy writes it.
        is_row_put_aside = self.ids_are_digits and fields[0].lstrip("#%/").isdigit()
        return "" if _PROSE.match(line) or is_row_put_aside else line


def starts_with_heading(text: str) -> bool:
    return re.match(r"\d+:[ \t,]*[\r\n]", text.lstrip()) is not None


def open_blocks(name: Path, files: Sequence[TextFile]) -> BatchStream:
    """Open Netflix Prize files, in which a heading such as `31:` precedes that item's rows."""
    form = "blocks by item" + (f" in {len(files):,} files" if len(files) > 1 else "")
    file = files[0] if len(files) == 1 else None
    return BatchStream(str(name), form, partial(_netflix_batches, files), "blocks", file=file)


def _netflix_batches(files: Sequence[TextFile]) -> Iterator[Batch]:
    width = 0
    for number, file in enumerate(files):
        path, item = file.path, ""
        for block in file.blocks():
            if not item and not starts_with_heading(block.text):
                raise InputError(f"{path} does not start with an item's heading, such as '31:'.")
            lines = pc.utf8_trim(lines_of(block.text), " \t,")
            is_heading = pc.ends_with(lines, ":").to_numpy(zero_copy_only=False)
            headings = pc.utf8_rtrim(lines.filter(is_heading), ":")
            headings = pa.concat_arrays([pa.array([item]), headings])
            item = headings[-1].as_py()
            rows = np.flatnonzero(~is_heading & (pc.binary_length(lines).to_numpy() > 0))
            if not len(rows):
                continue
            fields = pc.split_pattern(lines.take(rows), ",")
            widths = pc.list_value_length(fields).to_numpy()
            width = width or int(widths[0])
            numbers = block.first_line + rows
            place = partial(line_place, path, numbers)
            if (widths != width).any():
                row = int((widths != width).argmax())
                line, has = shown(lines[rows[row]].as_py()), counted(widths[row], "field")
                raise InputError(f"{place(row)}: {line} has {has}, not {width}.")
            columns = [headings.take(np.cumsum(is_heading)[rows])]
            columns += [pc.utf8_trim_whitespace(pc.list_element(fields, n)) for n in range(width)]
            yield Batch(None, columns, place, (number + block.progress) / len(files), numbers.copy)
