"""From a path to blocks of whole lines: unpacking, decoding and the limits on size."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from svdstack.errors import InputError

BLOCK_CHARS = 4 << 20
MAX_LINE_CHARS = 1 << 20
MAX_UNPACKED_BYTES = 32 << 30

PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# zipfile raises RuntimeError for a password, and NotImplementedError (one too) for a method.
_UNREADABLE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Block:
    """Whole lines of a file, each ending in a plain line feed."""

    path: Path
    first_line: int
    text: str


def read_blocks(path: Path, encoding: str | None) -> Iterator[Block]:
    line, size = 1, 0
    with _open_text(path, encoding) as file:
        while text := file.read(BLOCK_CHARS):
            text += file.readline(MAX_LINE_CHARS + 1)
            text += _rest_of_quoted_field(text, file)
            size += len(text)
            _check_size(path, size)
            if line == 1:
                text = text.removeprefix("\ufeff")
            block = Block(path, line, text if text.endswith("\n") else text + "\n")
            _check_text(block, encoding)
            yield block
            line += text.count("\n")


def _rest_of_quoted_field(text: str, file: IO[str]) -> str:
    """A quoted field may hold line breaks, and a block must not end inside it."""
    rest, quotes = "", text.count('"') if '"' in text else 0
    while quotes % 2 and len(rest) < MAX_LINE_CHARS and (line := file.readline(MAX_LINE_CHARS)):
        rest += line
        quotes += line.count('"')
    return rest


def _not_text(encoding: str | None) -> str:
    if encoding:
        return f"not {encoding} text. --encoding is for every text file, so save them all alike."
    return (
        "not UTF-8 text. If it is text, name its encoding, such as --encoding cp1252 or "
        "--encoding utf-16."
    )


def _check_text(block: Block, encoding: str | None) -> None:
    def refuse(position: int, problem: str) -> InputError:
        line = block.first_line + block.text.count("\n", 0, position)
        return InputError(f"{block.path}, line {line}: {problem}")

    text = block.text
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise refuse(error.start, f"this is {_not_text(encoding)}") from None
    if "\0" in text:
        raise refuse(text.index("\0"), f"this is {_not_text(encoding)}")
    start = 0
    while start < len(text):
        end = text.rfind("\n", start, start + MAX_LINE_CHARS + 1)
        if end < 0:
            raise refuse(start, f"the line is over the limit of {MAX_LINE_CHARS:,} characters.")
        start = end + 1


def _check_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_UNPACKED_BYTES >> 30} GiB, unpacked.")


@contextmanager
def _open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    try:
        with ExitStack() as stack:
            # Bad bytes are let through as surrogates, so that the message can give their line.
            binary = _open_bytes(path, stack)
            yield stack.enter_context(
                io.TextIOWrapper(binary, encoding or "utf-8", errors="surrogateescape")
            )
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except UnicodeError:
        raise InputError(f"{path} is {_not_text(encoding)}") from None
    except _UNREADABLE as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _open_bytes(path: Path, stack: ExitStack) -> Any:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a spreadsheet. Save it as CSV first.")
    for archive_path in (path, *path.parents):
        if archive_path.suffix.lower() == ".zip" and archive_path.is_file():
            archive = stack.enter_context(zipfile.ZipFile(archive_path))
            member = _find_member(archive, archive_path, path)
            _check_size(path, member.file_size)
            return archive.open(member)
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file. Save its contents to one first.")
    _check_size(path, path.stat().st_size)
    return _UNPACKERS.get(suffix, open)(path, "rb")


def _find_member(archive: zipfile.ZipFile, archive_path: Path, path: Path) -> zipfile.ZipInfo:
    """The file that `data.zip/train.csv` names, or the only data file in `data.zip`."""
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and is_data_file(PurePosixPath(member.filename).name)
    ]
    wanted = path.relative_to(archive_path).as_posix()
    matches = [member for member in members if wanted in (".", member.filename)]
    if len(matches) != 1:
        names = ", ".join(member.filename for member in members[:10]) or "no data file"
        raise InputError(f"{archive_path} holds {names}. Name one file, as {archive_path}/NAME.")
    return matches[0]


def is_data_file(name: str) -> bool:
    return not name.lower().startswith((".", "readme", "license", "licence"))
