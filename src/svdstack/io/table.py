"""A source's rows as whole columns, which have no meaning yet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from os import PathLike

import numpy as np
import pyarrow as pa

from svdstack.errors import InputError
from svdstack.io.cells import Cells, CellsBuilder, Positions
from svdstack.io.formats.sources import Source, open_source
from svdstack.io.formats.stream import Batch, NoRowsError, Stream, check_width, shown
from svdstack.io.options import DEFAULT_OPTIONS, Purpose, ReadOptions
from svdstack.memory import (
    available_memory,
    check_room,
    refusing_what_does_not_fit,
    return_freed_memory,
)

_MANY_ROWS = 1_000_000
_COPIES = 3
"""Encoding the ids and looking for repeated pairs take twice as much memory again as the table."""


@dataclass(frozen=True, eq=False)
class Table:
    stream: Stream
    header: tuple[str, ...] | None
    columns: Sequence[Cells] = field(repr=False)
    source_rows: Positions | None = field(default=None, repr=False)
    """Each row's number in the source, unless they are the same."""

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def name(self) -> str:
        return self.stream.name

    @property
    def width(self) -> int:
        return len(self.columns)

    def title(self, at: int) -> str:
        """How a message names a column."""
        return shown(self.header[at]) if self.header and self.header[at] else f"column {at + 1}"

    def take(self, rows: Positions) -> Table:
        source_rows = rows if self.source_rows is None else self.source_rows[rows]
        return replace(self, columns=[c.take(rows) for c in self.columns], source_rows=source_rows)

    def place(self, row: int) -> str:
        """Such as `train.csv, line 12`. It reads the source again, so it is for messages only."""
        row = int(row if self.source_rows is None else self.source_rows[row])
        for batch in self.stream.batches():
            if row < len(batch):
                return batch.place(row)
            row -= len(batch)
        return self.name

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.place(row)}: {problem}")


def read_table(source: Source, purpose: Purpose, options: ReadOptions = DEFAULT_OPTIONS) -> Table:
    is_path = isinstance(source, str | PathLike)
    with refusing_what_does_not_fit(str(source) if is_path else f"the {purpose} data"):
        return table_of(open_source(source, purpose, options))


def read_in_chunks(source: Source, purpose: Purpose, options: ReadOptions) -> Iterator[Table]:
    """A few hundred thousand rows at a time, in constant memory."""
    stream, done = open_source(source, purpose, options), 0
    for batch in _read_ahead(stream):
        yield replace(table_of(stream, [batch]), source_rows=done + np.arange(len(batch)))
        done += len(batch)
    if not done:
        raise NoRowsError(f"{stream.name} has no rows of data.")


def table_of(stream: Stream, batches: Iterable[Batch] | None = None) -> Table:
    """Batches are lined up by their columns' names. One that lacks a column has empty cells."""
    builders: dict[tuple[str, int], CellsBuilder] = {}
    n_rows, room, has_header = 0, available_memory(), False
    for batch in _read_ahead(stream) if batches is None else batches:
        has_header = has_header if builders else batch.header is not None
        keys = _numbered(batch.header or [""] * len(batch.columns))
        if builders and not (batch.header and has_header):
            if len(keys) != len(builders) or batch.header:
                raise InputError(f"{batch.place(0)} does not have the columns of the rows above.")
            keys = list(builders)
        given = dict(zip(keys, batch.columns, strict=True))
        for key in [key for key in keys if key not in builders]:
            builders[key] = CellsBuilder()
            builders[key].add(pa.repeat("", n_rows))
        check_width(stream.name, len(builders))
        for key, builder in builders.items():
            builder.add(given[key] if key in given else pa.repeat("", len(batch)))
        n_rows += len(batch)
        growing, labels = np.sum([builder.nbytes for builder in builders.values()], axis=0)
        check_room(stream.name, _COPIES * growing / batch.progress + 2 * labels, room)
    if not n_rows:
        raise NoRowsError(f"{stream.name} has no rows of data.")
    header = tuple(name for name, _ in builders) if has_header else None
    del batch, given, builder
    columns = []
    for key in list(builders):
        release_memory(n_rows)
        columns.append(builders.pop(key).finish())
    release_memory(n_rows)
    return Table(stream, header, columns)


def release_memory(n_rows: int) -> None:
    """Of what reading so many rows has freed, so that the next step's arrays do not add to it."""
    if n_rows > _MANY_ROWS:
        pa.default_memory_pool().release_unused()
        return_freed_memory()


def _numbered(names: Sequence[str]) -> list[tuple[str, int]]:
    """Tells columns of one name apart."""
    seen: Counter[str] = Counter()
    keys = []
    for name in names:
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _read_ahead(stream: Stream) -> Iterator[Batch]:
    """Parse the next batch while this one is gathered. PyArrow releases the GIL for both."""
    batches = filter(len, stream.batches())
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch
