"""Reading a file of ratings or pairs, whole or in chunks."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features.ratings import Floats, Seconds
from svdstack.files.columns import Columns, columns_flag, find_columns
from svdstack.files.id_column import IdColumn, check_id_text
from svdstack.files.names import plain
from svdstack.files.options import DEFAULT_OPTIONS, ReadOptions, Role
from svdstack.files.tables.sheet import Batch, Sheet, Text, shown
from svdstack.files.tables.sources import Source, open_sheet
from svdstack.files.values import TimeFormat, first_row, parse_numbers
from svdstack.plurals import counted

MAX_RATING = 1e15

Piece = dict[str, Any]
"""One batch's columns by meaning: PyArrow text for ids, NumPy arrays for numbers."""


@dataclass(frozen=True, eq=False)
class Table:
    """A file's rows in order, with ids as they were typed."""

    sheet: Sheet
    columns: Columns
    n_rows: int
    ids: Mapping[str, pd.Categorical] = field(repr=False)
    """`user`, `item` and `id`, a row's own id. Only submissions may lack the first two."""
    ratings: Floats | None
    """In a test file or a sample, NaN where there is no number."""
    times: Seconds | None
    folds: NDArray[np.float64] | None
    description: str
    """How the file was understood, in one line."""

    def __len__(self) -> int:
        return self.n_rows

    @property
    def name(self) -> str:
        return self.sheet.name

    @property
    def users(self) -> pd.Categorical:
        return self.ids["user"]

    @property
    def items(self) -> pd.Categorical:
        return self.ids["item"]

    @property
    def names(self) -> dict[str, str]:
        """What each name in the header stands for."""
        header = self.sheet.header or ()
        return {plain(header[at]): what for at, what in self.columns.words.items() if header}

    def rated_rows(self, history_marker: float | None) -> NDArray[np.bool_] | slice:
        """The rows whose rating is not the marker: a slice, which copies nothing, if all."""
        if history_marker is None or self.ratings is None:
            return slice(None)
        rated: NDArray[np.bool_] = self.ratings != np.float32(history_marker)
        if not rated.any():
            raise InputError(f"Every rating in {self.name} is the --history-marker.")
        return rated

    def pairs(self) -> pd.DataFrame:
        """The user, the item and any time, as an estimator's `predict` takes them."""
        times = {} if self.times is None else {"time": self.times}
        return pd.DataFrame({"user": self.users, "item": self.items, **times})


def read_table(
    source: Source,
    role: Role,
    options: ReadOptions = DEFAULT_OPTIONS,
    known_names: Mapping[str, str] | None = None,
) -> Table:
    """Read a whole file. `known_names` is the training table's `names`."""
    reader = _Reader(open_sheet(source, role, options), role, options, known_names or {})
    table = reader.gather(reader.pieces())
    if not len(table):
        raise InputError(f"{table.name} has no row with a valid rating.")
    return table


def read_pairs_in_chunks(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[Table]:
    """A test file's rows, a few hundred thousand at a time, in constant memory."""
    reader = _Reader(open_sheet(source, "test", options), "test", options, {})
    for piece in reader.pieces():
        yield reader.gather(iter([piece]))


class _Reader:
    def __init__(
        self, sheet: Sheet, role: Role, options: ReadOptions, known_names: Mapping[str, str]
    ) -> None:
        self.sheet, self.role, self.options = sheet, role, options
        self.columns = find_columns(sheet, role, options, known_names)
        self.time_format: TimeFormat | None = None
        self.n_dropped = 0

    def pieces(self) -> Iterator[Piece]:
        at, options = self.columns.at, self.options
        second_file = self._second_file() if self.role == "train" else None
        done = 0
        for batch in _read_ahead(self.sheet.batches()):
            piece = self._ids(batch)
            if "rating" in at:
                piece["rating"] = self._ratings(batch, at["rating"])
            elif second_file is not None:
                piece["rating"] = second_file[done : done + batch.n_rows]
            if "time" in at:
                self.time_format = self.time_format or TimeFormat.find(
                    batch, at["time"], options.date_order
                )
                piece["time"] = self.time_format.parse(batch, at["time"])
            if "fold" in at:
                piece["fold"] = _fold_numbers(batch, at["fold"])
            done += batch.n_rows
            if second_file is None or done <= len(second_file):
                yield self._without_bad_ratings(piece)
        if second_file is not None and done != len(second_file):
            raise InputError(
                f"{self.sheet.name} has {done:,} rows, but {options.train_ratings} has "
                f"{len(second_file):,} ratings."
            )

    def gather(self, pieces: Iterator[Piece]) -> Table:
        ids: dict[str, IdColumn] = {}
        # A bytearray grows in place, where joining a list of arrays would double the peak.
        numbers: dict[str, bytearray] = {}
        n_rows = 0
        for piece in pieces:
            n_rows += len(next(iter(piece.values())))
            for what, values in piece.items():
                if isinstance(values, np.ndarray):
                    numbers.setdefault(what, bytearray()).extend(values.data)
                else:
                    ids.setdefault(what, IdColumn()).add(values)

        def gathered(what: str, dtype: type) -> Any:
            return np.frombuffer(numbers[what], dtype) if what in numbers else None

        finished = {what: ids.pop(what).finish(self.sheet.name) for what in list(ids)}
        pa.default_memory_pool().release_unused()
        return Table(
            sheet=self.sheet,
            columns=self.columns,
            n_rows=n_rows,
            ids=finished,
            ratings=gathered("rating", np.float32),
            times=gathered("time", np.float64),
            folds=gathered("fold", np.float64),
            description=self._describe(n_rows),
        )

    def _ids(self, batch: Batch) -> Piece:
        at = self.columns.at
        wanted = ("user", "item") if self.role in ("train", "history") else ("user", "item", "id")
        piece = {what: batch.column(at[what]) for what in wanted if what in at}
        if self.columns.compound:
            column, pattern = self.columns.compound
            halves = pc.extract_regex(batch.column(column), pattern)
            if (row := first_row(halves.is_null())) is not None:
                value = shown(batch.column(column)[row].as_py())
                raise batch.error(row, f"{value} is not a user and an item like the ids above it.")
            sides = ("item", "user") if self.columns.item_first else ("user", "item")
            piece |= dict(zip(sides, halves.flatten(), strict=True))
        for what, text in piece.items():
            if what != "id" or "user" not in piece:
                self._check_ids(batch, what, text)
        return piece

    def _check_ids(self, batch: Batch, what: str, text: Text) -> None:
        check_id_text(batch, what, text)
        header, at = self.sheet.header or (), self.columns.at
        if self.role == "train" and "rating" in at:
            return  # A second header is then found, at no cost, as a bad rating.
        row = pc.index(text, header[at[what]]).as_py() if what in at and header else -1
        if row >= 0 and all(batch.column(n)[row].as_py() == header[n] for n in at.values()):
            raise batch.error(row, "the header stands here again. Remove this line.")

    def _ratings(self, batch: Batch, column: int) -> Floats:
        values = parse_numbers(batch, column, self.options.decimal)
        bad = ~(np.abs(values) <= MAX_RATING)
        may_drop = self.role in ("train", "any")
        if self.role in ("test", "sample") or (may_drop and self.options.drop_bad_ratings):
            values[bad] = np.nan
        elif bad.any():
            row = int(bad.argmax())
            value = batch.column(column)[row].as_py()
            problem = f"{shown(value)} is not a finite number" if value else "is empty"
            hint = " Mend it, or leave such rows out with --drop-bad-ratings." if may_drop else ""
            raise batch.error(row, f"the rating {problem}.{hint}")
        return values.astype(np.float32)

    def _second_file(self) -> Floats | None:
        if self.options.train_ratings is None:
            return None
        sheet = open_sheet(self.options.train_ratings, "ratings", self.options, one_column=True)
        filled = [at for at, values in enumerate(sheet.sample) if any(values)]
        named = [at for at in filled if not sheet.header or sheet.header[at]]
        if len(named) != 1:
            raise InputError(f"{sheet.name}: --train-ratings takes a file with one column.")
        return np.concatenate([self._ratings(batch, named[0]) for batch in sheet.batches()])

    def _without_bad_ratings(self, piece: Piece) -> Piece:
        if self.role not in ("train", "any") or "rating" not in piece:
            return piece
        good = np.flatnonzero(~np.isnan(piece["rating"]))
        if len(good) == len(piece["rating"]):
            return piece
        self.n_dropped += len(piece["rating"]) - len(good)
        return {what: values.take(good) for what, values in piece.items()}

    def _describe(self, n_rows: int) -> str:
        sheet, parts = self.sheet, []
        for at, what in self.columns.words.items():
            where = shown(sheet.header[at]) if sheet.header else f"column {at + 1}"
            unit = f" ({self.time_format.name})" if what == "time" and self.time_format else ""
            parts.append(f"{what}{unit}" if sheet.in_blocks else f"{what} = {where}{unit}")
        said = ", ".join(parts)
        if (n_unused := sum(map(any, sheet.sample)) - len(parts)) > 0:
            said += f", {counted(n_unused, 'other column')} not used"
        if self.role == "train" and self.options.train_ratings:
            said += f", ratings from {self.options.train_ratings}"
        if self.n_dropped:
            said += f"; {counted(self.n_dropped, 'row')} with a bad rating dropped"
        return f"{sheet.name}: {n_rows:,} rows; {sheet.form}; {said}"


def _read_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Parse the next batch while this one is converted. PyArrow releases the GIL for both."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch


def _fold_numbers(batch: Batch, column: int) -> NDArray[np.float64]:
    folds = parse_numbers(batch, column, ".")
    if not (whole := np.isfinite(folds) & (folds == np.floor(folds))).all():
        row = int(whole.argmin())
        value = shown(batch.column(column)[row].as_py())
        raise batch.error(row, f"the fold {value} is not a whole number.")
    return folds


def check_columns_are_plausible(table: Table) -> None:
    """Refuse a file with no header whose "ratings" look like ids, and whose ids like ratings."""
    if table.columns.certain or table.ratings is None:
        return
    fewest = min(len(table.users.categories), len(table.items.categories))
    head = table.ratings[:100_000]
    if fewest <= 11 and len(np.unique(head)) > 2 * fewest + 20 and (head % 1 == 0).all():
        raise InputError(
            f"{table.name} has no header, and the column taken for the rating has far more "
            f"distinct values than an id column with {fewest}. Say what the columns hold, "
            f"in order, such as {columns_flag('train')} rating,item,user."
        )
