"""Finding where a sample's predictions stand in its text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from svdstack.errors import InputError
from svdstack.io.cells import Cells, Positions
from svdstack.io.formats.records import open_json
from svdstack.io.formats.text import PACKED_SUFFIXES, TextInMemory
from svdstack.io.names import count_meanings
from svdstack.io.schema.roles import Schema
from svdstack.io.submission.template import Columns, Template
from svdstack.io.table import Table, table_of

_OWN_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_JSON_TOKEN = re.compile(r'"((?:[^"\\]|\\.)*)"(\s*:)?|([-+.\w]+)|\[\s*\]')
_FENCE = re.compile(r"(?m)^(\ufeff?)```.*(\r\n|\r|\n|\Z)")

Gap = tuple[int, int, int, str]
"""Where its row starts, where it starts and ends, and a separator that the row lacks."""


def template_of(
    schema: Schema, gaps: Mapping[int, str], *, to_end: bool = False
) -> tuple[Template, Positions, list[str]]:
    """The table as it is written, with gaps for the columns of `gaps`, which gives their types.

    Also each gap's number among all that the rows have in turn, and some of the text that it
    replaces. With `to_end`, the last gap takes the rest of its line.
    """
    table, stream = schema.table, schema.table.stream
    columns, places = _columns(table, gaps), sorted(gaps)
    if table.width == 1 and count_meanings(re.split("[,;\t]", schema.name_of(0))) > 1:
        raise InputError(f"{table.name} has each whole line in quotes. Use the original file.")
    if stream.verbatim is None:
        cells = [None if at in gaps else c.text(" ") for at, c in enumerate(table.columns)]
        cells += [None] * (len(columns) - len(cells))
        template = Template.of_columns(cells, len(table), columns, header=bool(table.header))
        template = replace(template, suffix=".parquet" if stream.syntax == "parquet" else ".csv")
        return template, np.arange(len(template)), []
    text = stream.verbatim()
    if stream.syntax == "json":
        found = _json_gaps(text, table, places)
    else:
        found = list(_delimited_gaps(text, table, places, to_end))
    order = np.argsort([gap[1] for gap in found], kind="stable")
    found = [found[at] for at in order]
    ends = [0, *(end for _, _, end, _ in found)]
    starts = [*(max(row, end) for (row, *_), end in zip(found, ends, strict=False)), len(text)]
    before = [
        text[at:start] + added for at, (_, start, _, added) in zip(starts, found, strict=False)
    ]
    after = [text[end:at] for at, (_, _, end, _) in zip(starts[1:], found, strict=True)]
    head, after[-1] = _FENCE.sub(r"\1", text[: starts[0]]), _FENCE.sub("", after[-1])
    if places[-1] >= table.width and table.header:
        head = re.sub(r"(?=[\r\n]+\Z)", lambda _: stream.sep + columns[-1][0], head, count=1)
    is_table = stream.syntax == "delimited" and not to_end
    template = Template(
        head,
        pa.array(before, pa.string()),
        pa.array(after, pa.string()),
        "json" if stream.syntax == "json" else "delimited" if is_table else "lines",
        stream.sep,
        _suffix_of(table),
        schema.options.encoding or "utf-8",
        columns,
    )
    return template, order, [text[start:end] for _, start, end, _ in found[:100]]


def _columns(table: Table, gaps: Mapping[int, str]) -> Columns:
    names = [*(table.header or map(str, range(table.width))), "rating"]
    kinds = {at: type_of(cells) for at, cells in enumerate(table.columns)} | dict(gaps)
    return tuple((names[at], kinds[at]) for at in range(len(kinds)))


def type_of(cells: Cells) -> str:
    kind = "int64" if pa.types.is_integer(cells.values.type) else "string"
    if cells.declared is not None and not cells.is_category:
        kind = str(cells.declared)
    return " " * cells.is_list + kind


def _suffix_of(table: Table) -> str:
    path = Path(table.name.lower())
    suffix = (path.with_suffix("") if path.suffix in PACKED_SUFFIXES else path).suffix
    if table.stream.syntax == "json":
        return ".jsonl" if suffix == ".jsonl" else ".json"
    is_csv = table.stream.sep in ",;" and table.stream.syntax == "delimited"
    return suffix if suffix in _OWN_SUFFIXES else ".csv" if is_csv else ".txt"


def _delimited_gaps(text: str, table: Table, places: Sequence[int], to_end: bool) -> Iterator[Gap]:
    sep = table.stream.sep
    pad = {" ": "", "\t": " *"}.get(sep, "[ \t]*")
    between = "[ \t]+" if sep == " " else re.escape(sep)
    ends = rf"(?={between}|[\r\n]|\Z)"

    def field(at: int) -> str:
        if to_end and at == places[-1]:
            return rf"{pad}(?P<g{at}>[^\r\n]*?)(?={pad}(?:{between})*(?:[\r\n]|\Z))"
        value = rf'(?(q{at})(?:[^"]|"")*|[^\r\n]*?)'
        return rf'(?>{pad}(?P<q{at}>")?(?P<g{at}>{value})(?(q{at})"){pad}{ends})'

    # A sample's rows may stop where the prediction is to go.
    pattern = "\ufeff?" + "[ \t]*" * (sep == " ") + field(0)
    pattern += "".join(f"(?:{between}{field(at)})?" for at in range(1, places[-1] + 1))
    match, groups = re.compile(pattern).match, [f"g{at}" for at in places]
    line_starts = [0, 0, *(found.end() for found in re.finditer(r"\r\n|\r|\n", text))]
    lines = np.concatenate([batch.lines() for batch in table.stream.batches() if batch.lines])
    for line in lines.tolist():
        row = line_starts[line]
        if len(lines) != len(table) or not (found := match(text, row)):
            raise InputError(f"{table.name}, line {line}: the sample's layout cannot be followed.")
        for group in groups:
            start, end = found.span(group)
            yield (row, start, end, "") if start >= 0 else (row, found.end(), found.end(), sep)


def _json_gaps(text: str, table: Table, places: Sequence[int]) -> list[Gap]:
    """The text is read again with a number in place of each value, so any form will do."""
    spans: list[tuple[int, int]] = []

    def numbered(token: re.Match[str]) -> str:
        if token[2]:
            return token[0]
        is_empty_list = token.lastindex is None
        spans.append(
            (token.start() + 1,) * 2 if is_empty_list else token.span(token.lastindex or 0)
        )
        return f"[{len(spans) - 1}]" if is_empty_list else str(len(spans) - 1)

    copy = TextInMemory(Path(table.name), text=_JSON_TOKEN.sub(numbered, text))
    columns = table_of(open_json(copy)).columns
    by_place = []
    for at in places:
        cells = columns[at] if at < len(columns) else None
        if (
            cells is None
            or not cells.members.holds_numbers
            or len(table) not in (len(cells), len(cells.members))
        ):
            raise InputError(
                f"{table.name}: give each of its rows a value where the prediction goes."
            )
        found = [spans[number] for number in cells.values.to_pylist()]
        if cells.lengths is not None and table.columns[at].is_list:
            lasts = cells.lengths.cumsum() - 1
            found = [
                (text.rindex("[", 0, found[first][0]), text.index("]", found[last][1]) + 1)
                for first, last in zip(lasts - cells.lengths + 1, lasts, strict=True)
            ]
        by_place.append([(start - 1, start, end, "") for start, end in found])
    return [gap for row in zip(*by_place, strict=True) for gap in row]
