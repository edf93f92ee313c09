"""The form that every kind of source takes on its way in: named columns of text, in batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from svdstack.errors import InputError
from svdstack.features.columns import Kind

MAX_COLUMNS = 10_000
SAMPLE_ROWS = 500

Text = Any
"""A PyArrow array of strings, with no nulls and no spaces around them."""


class NoRowsError(InputError):
    """A source is empty, as one part of a folder may be."""


@dataclass(frozen=True)
class Batch:
    """Some rows of a sheet. Blank rows are already gone."""

    n_rows: int
    column: Callable[[int], Text]
    place: Callable[[int], str]
    """Where a row stands, such as `train.csv, line 12`. Slow: for messages only."""
    progress: float = 1.0
    """The share of the sheet that is read by now, or 1 while that is not known."""

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.place(row)}: {problem}")

    def sample(self, width: int) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(self.column(at)[:SAMPLE_ROWS].to_pylist()) for at in range(width))

    def place_of(self, rows: Any, row: int) -> str:
        """For a batch whose rows were made from these of its own."""
        return self.place(int(rows[row]))


@dataclass(frozen=True)
class Sheet:
    """A table whose columns have no meaning yet."""

    name: str
    form: str
    """How it is stored, in words."""
    header: tuple[str, ...] | None
    sample: tuple[tuple[str, ...], ...]
    """The first values of each column."""
    batches: Callable[[], Iterator[Batch]]
    sep: str = ","
    header_line: str | None = None
    """The header as it was typed."""
    in_blocks: bool = False
    """The Netflix Prize's layout. The item, from each block's heading, is column 0."""
    kinds: Mapping[int, Kind] = field(default_factory=dict)
    """The columns that were numbers or categories before they became text."""
    list_mark: str = ""
    """What stands between the items, if each row is a user and a list of them."""
    list_width: int | None = None
    """If each item of such a list was a field: how many the header has room for, or else 0."""

    def __post_init__(self) -> None:
        if not self.sample or not self.sample[0]:
            raise NoRowsError(f"{self.name} has no rows of data.")

    @property
    def width(self) -> int:
        return len(self.sample)


def line_place(path: object, lines: Any, row: int) -> str:
    return f"{path}, line {lines[row]}"


@contextmanager
def library_errors(path: Path, kind: str) -> Iterator[None]:
    """A library's reader has many ways to say that a file is damaged."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read as {kind}: {error}") from None


def check_width(name: str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"{name} has {width:,} columns. The limit is {MAX_COLUMNS:,}.")


def shown(value: object) -> str:
    """A user's value as a message quotes it: short, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= 80 else text[:77] + "...")
