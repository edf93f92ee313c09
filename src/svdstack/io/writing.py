"""Writing files: tables in the format that their name asks for, and templates with gaps."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

from svdstack.atomic import atomic_path
from svdstack.data.stored import stored
from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.formats import PACKED_SUFFIXES, Text, TextBlock, TextInMemory
from svdstack.io.formats.delimited import parse_block
from svdstack.io.formats.typed import open_json
from svdstack.io.table import table_of

_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_NOT_WRITTEN = (".xlsx", ".xlsm", ".xls", ".ods", ".npy", ".npz", ".pkl", ".feather", ".7z", ".tar")


CsvColumn = pd.Categorical | NDArray[np.number]


def format_of(path: Path) -> str | None:
    """`text`, `json` or `parquet`, as the path's suffix says. None if it has no known suffix."""
    suffix = unpacked(path).suffix.lower()
    is_packed = unpacked(path) != Path(path)
    if suffix in _NOT_WRITTEN or (is_packed and _FORMATS.get(suffix) == "parquet"):
        raise InputError(
            f"{path} names a format that is not written. End it in .csv, .json, .jsonl or "
            ".parquet, or for packed text in .gz or .zip."
        )
    return _FORMATS.get(suffix)


def unpacked(path: Path) -> Path:
    """The path without a suffix such as `.gz`."""
    path = Path(path)
    return path.with_suffix("") if path.suffix.lower() in PACKED_SUFFIXES else path


@contextmanager
def text_file(path: Path, encoding: str = "utf-8", suffix: str = ".csv") -> Iterator[IO[str]]:
    """Open a new file, compressed if its name says so. `suffix` is for a zip's member."""
    with new_file(path) as partial, ExitStack() as stack:
        binary: Any = stack.enter_context(partial.open("wb"))
        packing, name = Path(path).suffix.lower(), unpacked(path)
        if packing == ".zip":
            member = zipfile.ZipInfo(name.name + ("" if format_of(name) else suffix))
            member.compress_type = zipfile.ZIP_DEFLATED
            archive = stack.enter_context(zipfile.ZipFile(binary, "w"))
            binary = stack.enter_context(archive.open(member, "w", force_zip64=True))
        elif packing == ".gz":  # With no name and no time, the same rows give the same bytes.
            binary = stack.enter_context(gzip.GzipFile("", "wb", 6, binary, mtime=0))
        elif packing in PACKED_SUFFIXES:
            binary = stack.enter_context((bz2 if packing == ".bz2" else lzma).open(binary, "wb"))
        yield stack.enter_context(io.TextIOWrapper(binary, encoding, newline=""))


def write_table(table: pa.Table, path: Path) -> Path:
    """Write Parquet, JSON records or CSV, as the path's suffix says."""
    kind = format_of(path)
    if kind == "parquet":
        with new_file(path) as partial:
            pyarrow.parquet.write_table(table, partial)
    elif kind == "json":
        in_lines = unpacked(path).suffix.lower() != ".json"
        rows = (row for batch in table.to_batches(100_000) for row in batch.to_pylist())
        records = (json.dumps(row, ensure_ascii=False, default=str) for row in rows)
        with text_file(path) as file:
            file.write("\n".join(records) + "\n" if in_lines else "[" + ",\n".join(records) + "]\n")
    else:
        texts = (Cells.of(column.combine_chunks()).text(" ") for column in table.columns)
        columns = (pd.Categorical(text.to_pandas()) for text in texts)
        write_csv(dict(zip(table.column_names, columns, strict=True)), path)
    return Path(path)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """`atomic_path`, with a message for a path that cannot be written."""
    try:
        with atomic_path(Path(path)) as partial:
            yield partial
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be written: {reason}.") from None


def write_csv(columns: Mapping[str, CsvColumn], path: Path) -> Path:
    """Write text (as Categoricals) and numbers, quoting only what needs it. NaN is left empty."""
    n_rows = len(next(iter(columns.values())))
    with text_file(path) as file:
        file.write(",".join(quoted(pa.array(list(columns)), ",").to_pylist()) + "\n")
        for start in range(0, n_rows, 1_000_000):
            file.write(_csv_lines(column[start : start + 1_000_000] for column in columns.values()))
    return path


def _csv_lines(columns: Iterable[CsvColumn]) -> str:
    cells = [id_text(c, ",") if isinstance(c, pd.Categorical) else number_text(c) for c in columns]
    return whole(joined([joined([cell.fill_null("") for cell in cells], ","), "\n"]))


def _recommendation_lines(block: pd.DataFrame, header: bool) -> str:
    *sides, last = block.columns
    columns: list[CsvColumn] = [pd.Categorical(block[side]) for side in sides]
    lines = _csv_lines([*columns, block[last].to_numpy(np.float32)])
    return (",".join(block.columns) + "\n") * header + lines


def id_text(ids: pd.Categorical, quoted_for: str | None = None) -> Text:
    labels = pa.array(ids.categories.to_numpy(object), pa.string())
    labels = quoted(labels, quoted_for) if quoted_for else labels
    return labels.take(pa.array(ids.codes, mask=ids.codes < 0))


def type_of_ids(ids: Text | pd.Categorical) -> str:
    """The Arrow type for ids: integers if that keeps their spelling, or else strings."""
    labels = pa.array(ids.categories) if isinstance(ids, pd.Categorical) else ids
    are_numbers = pc.all(pc.match_substring_regex(labels, r"^(0|[1-9]\d{0,14})$")).as_py()
    return "int64" if are_numbers else "string"


def number_text(values: NDArray[np.number]) -> Text:
    """The shortest text that reads back as the same number."""
    return pa.array(values, from_pandas=True).cast(pa.string())


def quoted(text: Text, sep: str) -> Text:
    """Quote the texts that have `sep`, a quote or a line break, or that start like a comment."""
    needs = pc.or_(
        pc.match_substring(text, sep), pc.match_substring_regex(text, r'["\r\n]|^([#%]+|//) ')
    )
    if not pc.any(needs).as_py():
        return text
    return pc.if_else(needs, joined(['"', pc.replace_substring(text, '"', '""'), '"']), text)


def joined(parts: list[Text], sep: str = "") -> Text:
    """Join arrays of text, or single strings, row by row."""
    return pc.binary_join_element_wise(*parts, sep)


def whole(lines: Text) -> str:
    """All the lines as one string."""
    lines = lines.combine_chunks() if isinstance(lines, pa.ChunkedArray) else lines
    return str(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_py())


def csv_text(blocks: Iterable[pd.DataFrame]) -> Iterator[str]:
    """CSV for blocks of recommendations, whose columns are ids and then one of numbers."""
    for number, block in enumerate(blocks):
        yield _recommendation_lines(block, header=number == 0)


def written_to(path: Path, blocks: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Yield the blocks, and write them to `path` on the way. Only CSV is streamed."""
    if format_of(path) in ("json", "parquet"):
        rows = pd.concat(blocks, ignore_index=True)
        write_table(pa.Table.from_pandas(rows.astype({"user": str, "item": str})), path)
        yield rows
        return
    with text_file(path) as file:
        for number, block in enumerate(blocks):
            file.write(_recommendation_lines(block, header=number == 0))
            yield block


_GAPS_AT_ONCE = 500_000
_JSON_VALUE = re.compile(r"(?s)\[.*\]|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?|true|false")
ColumnTypes = Sequence[tuple[str, str]]
"""Each column's name and Arrow type. `int64/double` means the first that fits.

A list's type is the separator of its items, followed by their type.
"""


@stored("SampleTemplate")
@dataclass(frozen=True, eq=False)
class Template:
    """A submission's text, with a gap wherever a prediction goes."""

    head: str
    before: Text
    after: Text
    """The text before and after each gap. With `head`, that is all the rest of the sample."""
    syntax: Literal["delimited", "lines", "json"] = "delimited"
    """`lines` is text that cannot be converted to a table."""
    sep: str = ","
    suffix: str = ".csv"
    """The submission's suffix when `--out` is not given."""
    encoding: str = "utf-8"
    columns: ColumnTypes = ()
    """Needed to convert the text, if the submission is to have another format."""

    def __len__(self) -> int:
        return len(self.before)

    @staticmethod
    def of_columns(
        cells: Sequence[Text | None], n_rows: int, columns: ColumnTypes, *, header: bool = True
    ) -> Template:
        """A CSV template with gaps in place of the columns that are None."""
        parts, nothing = [list[Text | str]()], pa.repeat("", n_rows)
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

    def escaped(self, texts: Text, gaps: slice = slice(None)) -> Text:
        """Escape or quote the texts that fill these gaps (empty cells) of the template."""
        in_quotes = pc.ends_with(self.before[gaps], '"')
        if self.syntax != "json":
            inside = pc.replace_substring(texts, '"', '""')
            return pc.if_else(in_quotes, inside, quoted(texts, self.sep))
        return pa.array(map(_json_text, texts.to_pylist(), in_quotes.to_pylist()), pa.string())

    def check_path(self, path: Path) -> None:
        """Refuse, before any training, a path whose format this layout cannot be written in."""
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
        """The text after `head` with its gaps filled, in pieces."""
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
            block = TextBlock(path, 1, re.sub("\r\n?", "\n", body) + "\n")
            batch = parse_block(block, self.sep, len(self.columns), None, keep_empty=False)
            texts = list(batch.columns)
        typed = [_typed(text, kind) for text, (_, kind) in zip(texts, self.columns, strict=True)]
        return pa.table(typed, [name for name, _ in self.columns])


def write_in_parts(parts: Iterable[tuple[Template, Text]], path: Path) -> None:
    """Write filled templates one after another in constant memory, with the first one's head."""
    with text_file(path) as file:
        for number, (template, texts) in enumerate(parts):
            file.write(template.head * (number == 0))
            file.writelines(template.filled(texts))


def _typed(text: Text, kind: str) -> pa.Array:
    """Cast text to the type `kind`, unless that would change it, as it would `007`."""
    filled = pc.if_else(pc.equal(text, ""), None, text)
    if not kind[0].isalpha():
        lists = pc.split_pattern(filled, kind[0])
        members = _typed(lists.values, kind[1:])
        return pa.ListArray.from_arrays(lists.offsets.cast(pa.int32()), members)
    for name in kind.split("/"):
        with suppress(pa.ArrowException, ValueError):
            values = filled.cast(pa.type_for_alias(name))
            if "int" not in name or not pc.any(pc.not_equal(values.cast(text.type), text)).as_py():
                return values
    return text


def _json_text(text: str | None, in_quotes: bool) -> str | None:
    if text is None or (not in_quotes and _JSON_VALUE.fullmatch(text)):
        return text
    written = json.dumps(text, ensure_ascii=False)
    return written[1:-1] if in_quotes else written
