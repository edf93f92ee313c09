"""What every format gives: a table's rows, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from svdstack.errors import InputError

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
class Stream:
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
