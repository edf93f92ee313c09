"""Writing files: ids and numbers as text, in the format that a file's name asks for."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from svdstack.atomic import atomic_path
from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.formats.stream import Text
from svdstack.io.formats.text import PACKED_SUFFIXES

_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_NOT_WRITTEN = (".xlsx", ".xlsm", ".xls", ".ods", ".npy", ".npz", ".pkl", ".feather", ".7z", ".tar")


def format_of(path: Path) -> str | None:
    """`text`, `json` or `parquet`, if the name says."""
    suffix = unpacked(path).suffix.lower()
    is_packed = unpacked(path) != Path(path)
    if suffix in _NOT_WRITTEN or (is_packed and _FORMATS.get(suffix) == "parquet"):
        raise InputError(
            f"{path} names a format that is not written. End it in .csv, .json, .jsonl or "
            ".parquet, or for packed text in .gz or .zip."
        )
    return _FORMATS.get(suffix)


def unpacked(path: Path) -> Path:
    path = Path(path)
    return path.with_suffix("") if path.suffix.lower() in PACKED_SUFFIXES else path


@contextmanager
def text_file(path: Path, encoding: str = "utf-8", suffix: str = ".csv") -> Iterator[IO[str]]:
    """A new file, packed if its name says so. `suffix` is for the member of `submission.zip`."""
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
    """As Parquet, as JSON records, or else as CSV."""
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


def write_csv(columns: dict[str, Any], path: Path) -> Path:
    """Write text (as Categoricals) and numbers, quoting only what needs it. NaN is left empty."""
    n_rows = len(next(iter(columns.values())))
    with text_file(path) as file:
        file.write(",".join(quoted(pa.array(list(columns)), ",").to_pylist()) + "\n")
        for start in range(0, n_rows, 1_000_000):
            parts = [column[start : start + 1_000_000] for column in columns.values()]
            cells = [
                id_text(part, ",") if isinstance(part, pd.Categorical) else number_text(part)
                for part in parts
            ]
            cells = [cell.fill_null("") for cell in cells]
            file.write(whole(joined([joined(cells, ","), "\n"])))
    return path


def id_text(ids: pd.Categorical, quoted_for: str | None = None) -> Text:
    labels = pa.array(ids.categories.to_numpy(object), pa.string())
    return (quoted(labels, quoted_for) if quoted_for else labels).take(
        pa.array(ids.codes, mask=ids.codes < 0)
    )


def type_of_ids(ids: Text | pd.Categorical) -> str:
    """Whole numbers, where no id loses a character as one."""
    labels = pa.array(ids.categories) if isinstance(ids, pd.Categorical) else ids
    are_numbers = pc.all(pc.match_substring_regex(labels, r"^(0|[1-9]\d{0,14})$")).as_py()
    return "int64" if are_numbers else "string"


def number_text(values: Any) -> Text:
    """The shortest text that reads back as the same number."""
    return pa.array(values, from_pandas=True).cast(pa.string())


def quoted(text: Text, sep: str) -> Text:
    needs = pc.or_(
        pc.match_substring(text, sep), pc.match_substring_regex(text, r'["\r\n]|^([#%]+|//) ')
    )
    if not pc.any(needs).as_py():
        return text
    return pc.if_else(needs, joined(['"', pc.replace_substring(text, '"', '""'), '"']), text)


def joined(parts: list[Text], sep: str = "") -> Text:
    return pc.binary_join_element_wise(*parts, sep)


def whole(lines: Text) -> str:
    lines = lines.combine_chunks() if isinstance(lines, pa.ChunkedArray) else lines
    return str(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_py())
