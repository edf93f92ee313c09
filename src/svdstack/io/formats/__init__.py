"""What all formats share: batches of Arrow columns, and text files read in blocks of lines."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal

from svdstack.errors import InputError
from svdstack.memory import available_memory, check_room

MAX_COLUMNS = 10_000
SAMPLE_ROWS = 500

Array = Any
"""A PyArrow array."""
Text = Any
"""One of strings, with no nulls and no spaces around them."""
Syntax = Literal["delimited", "ragged", "blocks", "json", "parquet", "matrix", "typed"]
"""`ragged` lines have a first field and then a list. `blocks` are the Netflix Prize's."""


class NoRowsError(InputError):
    """A source is empty, as one part of a folder may be."""


@dataclass(frozen=True)
class Batch:
    """Some rows. Blank rows are already gone."""

    header: tuple[str, ...] | None
    columns: Sequence[Array]
    """Text, or the types that the source has. A column of lists holds neither lists nor records."""
    place: Callable[[int], str]
    """Where a row stands, such as `train.csv, line 12`. Slow: for messages only."""
    progress: float = 1.0
    """The share of the source that is read by now, or 1 while that is not known."""
    lines: Callable[[], Any] | None = None
    """In a text file, the number of each row's first line."""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0


@dataclass(frozen=True)
class BatchStream:
    """A source that can be read again and again."""

    name: str
    form: str
    """How it is stored, in words."""
    batches: Callable[[], Iterator[Batch]]
    syntax: Syntax = "typed"
    sep: str = ","
    verbatim: Callable[[], str] | None = None
    """All of its characters, if it is one text file."""


def line_place(path: object, lines: Any, row: int) -> str:
    return f"{path}, line {lines[row]}"


def row_place(name: str, rows_before: int, row: int) -> str:
    return f"{name}, row {rows_before + row + 1}"


@contextmanager
def library_errors(path: Path | str, kind: str) -> Iterator[None]:
    """A library's reader has many ways to say that a file is damaged."""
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
"""How much of a packed file must be read before it says how large the rest will be."""

PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# zipfile raises RuntimeError for a password, and NotImplementedError (one too) for a method.
_UNREADABLE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

_ShareRead = Callable[[], float]


@dataclass(frozen=True)
class Block:
    """Whole lines of a file, each ending in a plain line feed."""

    path: Path
    first_line: int
    text: str
    progress: float = 1.0
    """The share of the file that is read by now, or 1 while that is not known."""


@dataclass(frozen=True)
class TextFile:
    """A file that may be packed, or be a member of a zip."""

    path: Path
    encoding: str | None = None
    flag: str = "--encoding"
    """What sets this file's encoding."""

    def opening(self) -> bytes:
        """The first bytes, unpacked."""
        with self._open() as (binary, _):
            return binary.read(4096)

    def blocks(self) -> Iterator[Block]:
        line = 1
        for text, progress in self._pieces():
            block = Block(self.path, line, text if text.endswith("\n") else text + "\n", progress)
            _check_line_lengths(block)
            yield block
            line += text.count("\n")

    def start(self) -> str:
        """Enough of the text to hold a whole line."""
        return next(self._pieces(), ("", 1))[0]

    def whole(self, growth: int = 8, *, verbatim: bool = False) -> str:
        """For a reader that cannot stream, and takes `growth` bytes for each character."""
        pieces, size, room = [], 0, available_memory()
        for text, progress in self._pieces(verbatim=verbatim):
            size += len(text)
            check_room(str(self.path), growth * size / progress, room)
            pieces.append(text)
        return "".join(pieces)

    def _pieces(self, *, verbatim: bool = False) -> Iterator[tuple[str, float]]:
        """Unless `verbatim`, every line ends in a line feed, and there is no byte order mark."""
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
    def _open(self) -> Iterator[tuple[IO[bytes], _ShareRead]]:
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
    """Text that goes by a file's name in messages."""

    text: str = ""

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], _ShareRead]]:
        yield io.BytesIO(self.text.encode(errors="replace")), lambda: 1.0


def _rest_of_quoted_field(text: str, file: IO[str]) -> str:
    """A quoted field may hold line breaks, and a block must not end inside it."""
    rest, quotes = "", text.count('"') if '"' in text else 0
    while quotes % 2 and len(rest) < MAX_LINE_CHARS and (line := file.readline(MAX_LINE_CHARS)):
        rest += line
        quotes += line.count('"')
    return rest


def _check_line_lengths(block: Block) -> None:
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


def _open_bytes(path: Path, stack: ExitStack) -> tuple[IO[bytes], _ShareRead]:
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
    start = opening.removeprefix(b"\xef\xbb\xbf").lstrip()
    for signature, what in _NOT_TABLES.items():
        if re.match(signature, start):
            raise InputError(f"{path} is {what}")
