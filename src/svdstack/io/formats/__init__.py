"""What all formats share: batches of Arrow columns, and text files read in blocks of lines."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, TypeAlias
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.memory import available_memory, check_room

MAX_COLUMNS = 10_000
SAMPLE_ROWS = 500

Text: TypeAlias = pa.Array
"""An Arrow array of strings, with no nulls and no spaces around them."""
Syntax = Literal["delimited", "ragged", "blocks", "json", "parquet", "matrix", "typed"]
"""In `ragged` text each line has a key and then a list. `blocks` is the Netflix Prize's layout."""


class NoRowsError(InputError):
    """A source has no rows. That is allowed for one part of a folder."""


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a source, as Arrow columns. Blank rows are left out."""

    header: tuple[str, ...] | None
    columns: Sequence[pa.Array]
    """Text, or the source's own types. Lists are flat: their members are plain values."""
    place: Callable[[int], str]
    """Locates a row for a message, as in `train.csv, line 12`. It may be slow."""
    progress: float = 1.0
    """The share of the source that is read by now, or 1 while that is not known."""
    lines: Callable[[], NDArray[np.integer]] | None = None
    """In a text file, the number of each row's first line."""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0


@dataclass(frozen=True)
class BatchStream:
    """An opened source. Each call of `batches` reads it from the start."""

    name: str
    form: str
    """The format in words, such as `commas, a header`."""
    batches: Callable[[], Iterator[Batch]]
    syntax: Syntax = "typed"
    sep: str = ","
    file: "TextFile | None" = None
    """Set if the source is a single text file, whose layout a submission can copy."""


def line_place(path: object, lines: Sequence[int] | NDArray[np.integer], row: int) -> str:
    return f"{path}, line {lines[row]}"


def row_place(name: str, rows_before: int, row: int) -> str:
    return f"{name}, row {rows_before + row + 1}"


@contextmanager
def library_errors(path: Path | str, kind: str) -> Iterator[None]:
    """Turn whatever a library raises for a damaged file into an InputError."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read as {kind}: {error}") from None


def check_width(name: object, width: int) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"{name} has {width:,} columns. The limit is {MAX_COLUMNS:,}.")


def shown(value: object) -> str:
    """A user's value as a message quotes it: short, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= 80 else text[:77] + "...")


BLOCK_CHARS = 4 << 20
MAX_LINE_CHARS = 1 << 20
MAX_UNPACKED_BYTES = 32 << 30
_TELLING_CHARS = 32 << 20
"""How much of a compressed file is read before its full size is estimated."""

PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
# zipfile raises RuntimeError for a password, and NotImplementedError (one too) for a method.
_UNREADABLE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class TextBlock:
    """Whole lines of a file, each ending in a plain line feed."""

    path: Path
    first_line: int
    text: str
    progress: float = 1.0
    """The share of the file that is read by now, or 1 while that is not known."""


@dataclass(frozen=True)
class TextFile:
    """A text file, which may be compressed or be a member of a zip archive."""

    path: Path
    encoding: str | None = None
    flag: str = "--encoding"
    """The flag that sets this file's encoding, for messages."""

    def opening(self) -> bytes:
        """The first bytes, after decompression."""
        with self._open() as (binary, _):
            return binary.read(4096)

    def blocks(self) -> Iterator[TextBlock]:
        line = 1
        for text, progress in self._pieces():
            block = TextBlock(
                self.path, line, text if text.endswith("\n") else text + "\n", progress
            )
            _check_line_lengths(block)
            yield block
            line += text.count("\n")

    def start(self) -> str:
        """The first block of text, or "" if the file is empty."""
        return next(self._pieces(), ("", 1))[0]

    def whole(self, growth: int = 8, *, verbatim: bool = False) -> str:
        """All of the text, refused if `growth` bytes for each character would not fit in memory."""
        pieces, size, room = [], 0, available_memory()
        for text, progress in self._pieces(verbatim=verbatim):
            size += len(text)
            check_room(str(self.path), growth * size / progress, room)
            pieces.append(text)
        return "".join(pieces)

    def _pieces(self, *, verbatim: bool = False) -> Iterator[tuple[str, float]]:
        """Pieces of text, and the share read. Only `verbatim` keeps line ends and the BOM."""
        size = 0
        with self._open() as (binary, share_read):
            file = io.TextIOWrapper(
                binary, self.encoding or "utf-8", newline="" if verbatim else None
            )
            while text := file.read(BLOCK_CHARS):
                text += file.readline(MAX_LINE_CHARS + 1)
                text += _rest_of_quoted_field(text, file)
                text = text if size or verbatim else text.removeprefix("\ufeff")
                if "\0" in text:
                    raise UnicodeError
                size += len(text)
                progress = share_read() if size >= _TELLING_CHARS else 1.0
                _check_size(self.path, size / progress)
                yield text, progress

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], Callable[[], float]]]:
        try:
            with ExitStack() as stack:
                yield _open_bytes(self.path, stack)
        except FileNotFoundError:
            raise InputError(f"{self.path} does not exist.") from None
        except UnicodeError:
            raise InputError(f"{self.path} is {self._not_text()}") from None
        except _UNREADABLE as error:
            raise InputError(f"{self.path} cannot be read: {error}.") from None

    def _not_text(self) -> str:
        if not self.encoding:
            return (
                f"not UTF-8 text. If it is text, name its encoding, such as {self.flag} cp1252 or "
                f"{self.flag} utf-16."
            )
        return f"not {self.encoding} text. {self.flag} is for all such files, so save them alike."


@dataclass(frozen=True)
class TextInMemory(TextFile):
    """A string that is read like a file. `path` only names it in messages."""

    text: str = ""

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], Callable[[], float]]]:
        yield io.BytesIO(self.text.encode(errors="replace")), lambda: 1.0


def _rest_of_quoted_field(text: str, file: IO[str]) -> str:
    """Read on until an open quote is closed, so that no block ends inside a field."""
    rest, quotes = "", text.count('"') if '"' in text else 0
    while quotes % 2 and len(rest) < MAX_LINE_CHARS and (line := file.readline(MAX_LINE_CHARS)):
        rest += line
        quotes += line.count('"')
    return rest


def _check_line_lengths(block: TextBlock) -> None:
    start = 0
    while start < len(block.text):
        end = block.text.rfind("\n", start, start + MAX_LINE_CHARS + 1)
        if end < 0:
            line = block.first_line + block.text.count("\n", 0, start)
            raise InputError(
                f"{block.path}, line {line}: the line is over the limit of {MAX_LINE_CHARS:,} "
                "characters."
            )
        start = end + 1


def _check_size(path: Path, size: float) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_UNPACKED_BYTES >> 30} GiB, unpacked.")


def _open_bytes(path: Path, stack: ExitStack) -> tuple[IO[bytes], Callable[[], float]]:
    zips = (part for part in (path, *path.parents) if part.suffix.lower() == ".zip")
    if archive_path := next(filter(Path.is_file, zips), None):
        archive = stack.enter_context(zipfile.ZipFile(archive_path))
        member = _find_member(archive, archive_path, path)
        _check_size(path, member.file_size)
        unpacked = stack.enter_context(archive.open(member))
        return unpacked, lambda: unpacked.tell() / member.file_size
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file. Save its contents to one first.")
    size = path.stat().st_size
    _check_size(path, size)
    stored = stack.enter_context(path.open("rb"))
    unpack = _UNPACKERS.get(path.suffix.lower())
    return stack.enter_context(unpack(stored)) if unpack else stored, lambda: stored.tell() / size


def _find_member(archive: zipfile.ZipFile, archive_path: Path, path: Path) -> zipfile.ZipInfo:
    """The file that `data.zip/train.csv` names, or the only data file in `data.zip`."""
    members = [
        member
        for member in archive.infolist()
        if not member.filename.endswith("/") and is_data_file(PurePosixPath(member.filename).name)
    ]
    wanted = path.relative_to(archive_path).as_posix()
    matches = [member for member in members if wanted in (".", member.filename)]
    if len(matches) != 1:
        names = ", ".join(member.filename for member in members[:10]) or "no data file"
        raise InputError(f"{archive_path} holds {names}. Name one file, as {archive_path}/NAME.")
    return matches[0]


def is_data_file(name: str) -> bool:
    return not name.lower().startswith((".", "readme", "license", "licence"))


_DOWNLOAD_AGAIN = "The download may have needed a login, or a link to the raw file."
_EXPORT = "Save its table as CSV or Parquet."
_FEATURES = "which does not say which features are the users. Save it as user,item,rating."
_NOT_TABLES = {
    rb"(?is)(<!--.*?-->\s*)?<(!doctype html|html|head|body|script|meta)\b": (
        f"a web page (HTML), not a table. {_DOWNLOAD_AGAIN}"
    ),
    rb"<\?xml\b": f"XML, not a table. {_DOWNLOAD_AGAIN}",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch that with git lfs pull.",
    rb"(/annex/objects/|(\.\./)*\.git/annex/)": "a git-annex pointer, not the data.",
    rb"(?i)(error:? )?[45]\d\d:? (not found|forbidden|unauthorized|bad |internal |service )": (
        f"a web server's error message, not a table. {_DOWNLOAD_AGAIN}"
    ),
    rb"%PDF-": "a PDF document, not a table.",
    rb"\{\\rtf": "a rich text document. Save it as plain text.",
    rb"\x89PNG|\xff\xd8\xff": "a picture, not a table.",
    rb"\x1f\x8b": "packed with gzip. End its name in .gz, or unpack it.",
    rb"BZh\d1AY": "packed with bzip2. End its name in .bz2, or unpack it.",
    rb"\xfd7zXZ": "packed with xz. End its name in .xz, or unpack it.",
    rb"PK\x03\x04": "a zip archive. End its name in .zip, .xlsx or .npz, whichever it is.",
    rb"(?s)7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd|.{257}ustar[\0 ]{2}|.{257}ustar\0": (
        "an archive of a kind that is not read. Unpack it first."
    ),
    rb"PAR1\x15": "a Parquet file. Unpack it if it is packed, and end its name in .parquet.",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office document. Save it as CSV or .xlsx.",
    rb"\x80[\x02-\x05]": f"a Python pickle, which is never opened. {_EXPORT}",
    rb"\x93NUMPY": f"a NumPy array. {_EXPORT}",
    rb"SQLite format 3": f"an SQLite database. {_EXPORT}",
    rb"\x89HDF|MATLAB \d\.\d MAT": f"an HDF5 or MATLAB file. {_EXPORT}",
    rb"ARROW1\0": f"an Arrow or Feather file. {_EXPORT}",
    rb"(#.*\n)*[-+]?[\d.]+([ \t,;]+(qid:|\d+:){1,2}[-\d.e]+){2,}[ \t\r]*(#|\n|$)": (
        f"in the libFM, libFFM or SVMlight format, {_FEATURES}"
    ),
    rb"[-+]?[\d.]+ [^|\n]*\|[a-z]\w* [^|\n]+ \|[a-z]": f"in Vowpal Wabbit's format, {_FEATURES}",
    rb"\{\s*u?'[^'\n]*'\s*:": f"Python dictionaries, not JSON, which has double quotes. {_EXPORT}",
}


def refuse_non_table(path: Path, opening: bytes) -> None:
    """Refuse a file whose first bytes show that it is no table, and say what it is."""
    start = opening.removeprefix(b"\xef\xbb\xbf").lstrip()
    for signature, what in _NOT_TABLES.items():
        if re.match(signature, start):
            raise InputError(f"{path} is {what}")


def lines_of(text: str) -> Text:
    return pc.split_pattern(pa.array([text]), "\n").flatten()


_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def files_in(folder: Path) -> list[Path]:
    """A folder's data files, including partitions such as `year=2024`, in natural order."""
    files = []
    for path in folder.iterdir():
        if is_data_file(path.name) and not path.name.startswith("_"):
            files += files_in(path) if "=" in path.name and path.is_dir() else [path]
    return sorted(
        sorted(files), key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path))
    )


def check_are_parts(folder: Path, files: Sequence[Path]) -> None:
    """Require names that differ only in numbers: joining train.csv and test.csv would leak."""
    shapes = {re.sub(r"[0-9a-f-]{16,}|\d+", "0", file.name) for file in files}
    if len(shapes) != 1 or "0" not in shapes.pop() or any(file.is_dir() for file in files):
        names = ", ".join(file.name for file in files[:6]) or "no data file"
        raise InputError(
            f"{folder} is a folder, and holds {names}. Name a file, or a folder of numbered parts."
        )


def open_parts(
    folder: Path, files: Sequence[Path], open_part: Callable[[Path], BatchStream]
) -> BatchStream:
    """Read a folder's parts as one table. A subfolder such as `year=2024` adds a column."""

    def streams() -> Iterator[tuple[int, BatchStream]]:
        for number, file in enumerate(files):
            with suppress(NoRowsError):
                yield number, open_part(file)

    def batches() -> Iterator[Batch]:
        for number, stream in streams():
            keys = [name.partition("=") for name in files[number].relative_to(folder).parts[:-1]]
            for batch in stream.batches():
                if keys and not batch.header:
                    raise InputError(f"{stream.name} needs a header, since its folder is a column.")
                added = {
                    name: "" if value == _NO_VALUE else unquote(value)
                    for name, _, value in keys
                    if name not in (batch.header or ())
                }
                yield replace(
                    batch,
                    header=batch.header and (*batch.header, *added),
                    columns=[*batch.columns, *(pa.repeat(v, len(batch)) for v in added.values())],
                    progress=(number + batch.progress) / len(files),
                )

    if (first := next((stream for _, stream in streams()), None)) is None:
        raise NoRowsError(f"{folder} has no rows of data.")
    form = f"{first.form}, in {len(files):,} parts" if len(files) > 1 else first.form
    return replace(first, name=str(folder), form=form, batches=batches, file=None)
