"""A submission's text, with a gap wherever a prediction goes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.data.stored import stored
from svdstack.errors import InputError
from svdstack.io.formats.delimited import parse_block
from svdstack.io.formats.records import open_json
from svdstack.io.formats.stream import Array, Text
from svdstack.io.formats.text import Block, TextInMemory
from svdstack.io.table import table_of
from svdstack.io.writing import format_of, joined, quoted, text_file, unpacked, whole, write_table

_GAPS_AT_ONCE = 500_000
Columns = Sequence[tuple[str, str]]
"""Each column's name and Arrow type, or as in `int64/double` the types to try in turn. That of a
list is its items', with the mark before it."""


@stored("SampleTemplate")
@dataclass(frozen=True, eq=False)
class Template:
    head: str
    before: Text
    after: Text
    """What stands around each gap. With the head, that is every other character of the sample."""
    syntax: Literal["delimited", "lines", "json"] = "delimited"
    """`lines` is text that cannot be converted to a table."""
    sep: str = ","
    suffix: str = ".csv"
    """The submission's suffix when `--out` is not given."""
    encoding: str = "utf-8"
    columns: Columns = ()
    """For a submission in another format than this text."""

    def __len__(self) -> int:
        return len(self.before)

    @staticmethod
    def of_columns(
        cells: Sequence[Text | None], n_rows: int, columns: Columns, *, header: bool = True
    ) -> Template:
        """CSV, with gaps in place of the columns that are None."""
        parts, nothing = [list[Any]()], pa.repeat("", n_rows)
        for at, text in enumerate(cells):
            parts[-1].append("," * bool(at))
            parts += [[]] if text is None else []
            parts[-1] += [] if text is None else [quoted(text.cast(pa.string()), ",")]
        *before, after = (joined([nothing, *part]) for part in parts)
        after = [nothing] * (len(before) - 1) + [joined([after, "\n"])]
        by_row = np.arange(n_rows * len(before)).reshape(len(before), -1).T.ravel()
        names = quoted(pa.array([name for name, _ in columns]), ",").to_pylist()
        head = (",".join(names) + "\n") * header
        before, after = (pa.concat_arrays(texts).take(by_row) for texts in (before, after))
        return Template(head, before, after, columns=columns)

    def escaped(self, texts: Text, gaps: Any = slice(None)) -> Text:
        """Text as it can stand in these gaps, within the sample's quotes or with its own."""
        in_quotes = pc.ends_with(self.before[gaps], '"')
        if self.syntax != "json":
            inside = pc.replace_substring(texts, '"', '""')
            return pc.if_else(in_quotes, inside, quoted(texts, self.sep))
        written = [
            text if text is None or (not inside and _is_json(text)) else _json_string(text, inside)
            for text, inside in zip(texts.to_pylist(), in_quotes.to_pylist(), strict=True)
        ]
        return pa.array(written, pa.string())

    def check_path(self, path: Path) -> None:
        """Refuse now a name whose format could not be written."""
        if self._format_for(path) and (self.syntax == "lines" or not self.columns):
            raise InputError(f"The sample's layout is not a table, so {path} cannot hold it.")

    def write(self, texts: Text, path: Path) -> Path:
        """Fill the gaps. Where a text is null, its row is left out, or in JSON is null."""
        self.check_path(path)
        if self.syntax == "json":
            texts = pc.coalesce(texts, pc.if_else(pc.ends_with(self.before, '"'), "", "null"))
        if self._format_for(path):
            return write_table(self._as_table("".join(self.filled(texts)), Path(path)), path)
        with text_file(path, self.encoding, self.suffix) as file:
            file.write(self.head)
            file.writelines(self.filled(texts))
        return Path(path)

    def filled(self, texts: Text) -> Iterator[str]:
        """All but the head, some rows at a time."""
        for gaps in (slice(at, at + _GAPS_AT_ONCE) for at in range(0, len(self), _GAPS_AT_ONCE)):
            yield whole(joined([self.before[gaps], texts[gaps], self.after[gaps]]).drop_null())

    def _format_for(self, path: Path) -> str | None:
        """The format to convert to for this path, or None if the text is written as it is."""
        wanted = format_of(path) or format_of(Path(f"a{self.suffix}"))
        is_same = wanted == ("json" if self.syntax == "json" else "text")
        is_same |= Path(path).suffix == self.suffix == ".txt"
        is_same &= {unpacked(path).suffix, self.suffix} != {".json", ".jsonl"}
        return None if is_same or wanted is None else wanted

    def _as_table(self, body: str, path: Path) -> pa.Table:
        if self.syntax == "json":
            table = table_of(open_json(TextInMemory(path, text=self.head + body)))
            marks = [kind[0] if kind[0].isspace() else "|" for _, kind in self.columns]
            texts = [cells.text(mark) for cells, mark in zip(table.columns, marks, strict=True)]
        else:
            block = Block(path, 1, re.sub("\r\n?", "\n", body) + "\n")
            texts = [
                *parse_block(block, self.sep, len(self.columns), None, keep_empty=False).columns
            ]
        typed = [_typed(text, kind) for text, (_, kind) in zip(texts, self.columns, strict=True)]
        return pa.table(typed, [name for name, _ in self.columns])


def write_in_parts(parts: Iterable[tuple[Template, Text]], path: Path) -> None:
    """Text of any length in constant memory, from templates that have the same head."""
    with text_file(path) as file:
        for number, (template, texts) in enumerate(parts):
            file.write(template.head * (number == 0))
            file.writelines(template.filled(texts))


def _typed(text: Text, kind: str) -> Array:
    """Text stays text wherever the type would change it, as it would `007`."""
    filled = pc.if_else(pc.equal(text, ""), None, text)
    if not kind[0].isalpha():
        lists = pc.split_pattern(filled, kind[0])
        return pa.ListArray.from_arrays(
            lists.offsets.cast(pa.int32()), _typed(lists.values, kind[1:])
        )
    for name in kind.split("/"):
        with suppress(pa.ArrowException, ValueError):
            values = filled.cast(pa.type_for_alias(name))
            if "int" not in name or not pc.any(pc.not_equal(values.cast(text.type), text)).as_py():
                return values
    return text


def _is_json(text: str) -> bool:
    return (
        re.fullmatch(r"(?s)\[.*\]|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?|true|false", text) is not None
    )


def _json_string(text: str, without_quotes: bool) -> str:
    written = json.dumps(text, ensure_ascii=False)
    return written[1:-1] if without_quotes else written
