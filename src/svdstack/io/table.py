"""Reading a file of ratings or pairs, whole or in chunks."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features.arrays import Layout, Spellings
from svdstack.features.ids import IdMap
from svdstack.features.ratings import Floats, Seconds
from svdstack.io.columns import Columns, find_columns, names_in
from svdstack.io.context import Further
from svdstack.io.formats.sheet import Batch, Sheet, shown
from svdstack.io.formats.sources import Source, open_sheet
from svdstack.io.id_column import IdColumn, check_labels, ids_in
from svdstack.io.names import plain
from svdstack.io.oddities import far_outliers, unrated_marker
from svdstack.io.options import DEFAULT_OPTIONS, ReadOptions, Role, columns_flag
from svdstack.io.rating_column import RatingColumn
from svdstack.io.times import TimeFormat
from svdstack.io.values import parse_numbers
from svdstack.memory import available_memory, check_room, refusing_what_does_not_fit
from svdstack.plurals import counted

_COPIES = 2
"""Encoding the ids and looking for repeated pairs take as much memory again as the table."""
_MOST_NAMED = 8

Piece = dict[str | int, Any]
"""One batch's columns by meaning, and its context by position: PyArrow text or NumPy numbers."""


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
    further: Mapping[str, Further] = field(default_factory=dict, repr=False)
    """The columns that were asked for as context."""
    spellings: Spellings = ()
    doubts: tuple[str, ...] = ()
    """Notes on training ratings that may not be what they seem."""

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

    @property
    def id_names(self) -> tuple[str, ...]:
        """The names of the user's, the item's and any time's column, if it has such."""
        header, at = self.sheet.header, self.columns.at
        if not header or not {"user", "item"} <= at.keys():
            return ()
        return tuple(header[at[what]] for what in ("user", "item", "time") if what in at)

    def with_zeros(self, users: IdMap, items: IdMap) -> "Table":
        """Ids that the source held as numbers get back the leading zeros of the known ones."""
        ids: dict[str, Any] = dict(self.ids)
        for side, known in (("user", users), ("item", items)):
            if self.sheet.kinds.get(self.columns.at.get(side, -1)) == "number":
                labels = known.with_zeros(ids[side].categories)
                ids[side] = pd.Categorical.from_codes(ids[side].codes, labels)
        return replace(self, ids=ids)

    def rated_rows(self, history_marker: float | None) -> NDArray[np.bool_] | slice:
        """The rows whose rating is not the marker: a slice, which copies nothing, if all."""
        if history_marker is None or self.ratings is None:
            return slice(None)
        rated: NDArray[np.bool_] = self.ratings != np.float32(history_marker)
        if not rated.any():
            raise InputError(f"Every rating in {self.name} is the --history-marker.")
        return rated

    def pairs(self, names: Sequence[str] = ()) -> pd.DataFrame:
        """The rows as an estimator takes them, under a model's `names` for the first columns."""
        first = [self.users, self.items, *([] if self.times is None else [self.times])]
        names = [*names, *("user", "item", "time")[len(names) :]]
        further = {name: np.asarray(column.text) for name, column in self.further.items()}
        return pd.DataFrame(dict(zip(names, first, strict=False)) | further)


def read_table(
    source: Source,
    role: Role,
    options: ReadOptions = DEFAULT_OPTIONS,
    known_names: Mapping[str, str] | None = None,
    layout: Layout | None = None,
) -> Table:
    """Read a whole file.

    `known_names` says what names in its header stand for, as the training table's `names` does.
    With a model's or the training rows' `layout`, that one's context is read too.
    """
    reader = _Reader(open_sheet(source, role, options), role, options, known_names, layout)
    with refusing_what_does_not_fit(reader.sheet.name):
        table = reader.gather(reader.pieces())
    if not len(table):
        raise InputError(f"{table.name} has no row with a valid rating.")
    return table


def read_pairs_in_chunks(
    source: Source, options: ReadOptions = DEFAULT_OPTIONS, layout: Layout | None = None
) -> Iterator[Table]:
    """A test file's rows, a few hundred thousand at a time, in constant memory."""
    reader = _Reader(open_sheet(source, "test", options), "test", options, None, layout)
    for piece, _ in reader.pieces():
        yield reader.gather(iter([(piece, 1.0)]))


class _Reader:
    def __init__(
        self,
        sheet: Sheet,
        role: Role,
        options: ReadOptions,
        known_names: Mapping[str, str] | None,
        layout: Layout | None,
    ) -> None:
        self.sheet, self.role, self.options = sheet, role, options
        self.moment = layout.moment if layout else None
        names = {**(names_in(layout) if layout else {}), **(known_names or {})}
        self.columns = find_columns(sheet, role, options, names)
        self.time_format: TimeFormat | None = None
        self.ratings: RatingColumn | None = None
        if (at := self.columns.at.get("rating")) is not None:
            self.ratings = RatingColumn(at, sheet.sample[at], role, options)
        self.n_dropped = 0

    def pieces(self) -> Iterator[tuple[Piece, float]]:
        """Each with the share of the sheet that is read by then."""
        at, options = self.columns.at, self.options
        second_file = self._second_file() if self.role == "train" else None
        done = 0
        for batch in _read_ahead(self.sheet.batches()):
            piece: Piece = dict(ids_in(batch, self.sheet, self.columns, self.role).items())
            piece |= {column: batch.column(column) for column in self.columns.context.values()}
            if second_file is not None:
                piece["rating"] = second_file[done : done + batch.n_rows]
            elif self.ratings:
                piece["rating"] = self.ratings.parse(batch)
            if "time" in at:
                self.time_format = self.time_format or TimeFormat.find(
                    batch, at["time"], options.date_order, self.moment
                )
                piece["time"] = self.time_format.parse(batch, at["time"])
            if "fold" in at:
                piece["fold"] = _fold_numbers(batch, at["fold"])
            done += batch.n_rows
            if second_file is None or done <= len(second_file):
                yield self._without_bad_ratings(piece), batch.progress
        if second_file is not None and done != len(second_file):
            raise InputError(
                f"{self.sheet.name} has {done:,} rows, but {options.train_ratings} has "
                f"{len(second_file):,} ratings."
            )

    def gather(self, pieces: Iterator[tuple[Piece, float]]) -> Table:
        ids: dict[str | int, IdColumn] = {}
        # A bytearray grows in place, where joining a list of arrays would double the peak.
        numbers: dict[str | int, bytearray] = {}
        n_rows, room = 0, available_memory()
        for piece, progress in pieces:
            n_rows += len(next(iter(piece.values())))
            for what, values in piece.items():
                if isinstance(values, np.ndarray):
                    numbers.setdefault(what, bytearray()).extend(values.data)
                else:
                    ids.setdefault(what, IdColumn()).add(values)
            held = sum(map(len, numbers.values())) + sum(len(text.codes) for text in ids.values())
            # Labels may stop growing, so they count only as they are.
            spelt = sum(text.labels.nbytes for text in ids.values())
            check_room(self.sheet.name, _COPIES * (held / progress + spelt), room)

        def gathered(what: str, dtype: type) -> Any:
            return np.frombuffer(numbers[what], dtype) if what in numbers else None

        finished = {what: ids.pop(what).finish() for what in list(ids)}
        pa.default_memory_pool().release_unused()
        further = {
            name: Further(finished.pop(at), self.sheet.kinds.get(at))
            for name, at in self.columns.context.items()
            if at in finished
        }
        for labels in finished.values():
            check_labels(self.sheet.name, labels)
        ratings = gathered("rating", np.float32)
        return Table(
            sheet=self.sheet,
            columns=self.columns,
            n_rows=n_rows,
            ids={str(what): labels for what, labels in finished.items()},
            ratings=ratings,
            times=gathered("time", np.float64),
            folds=gathered("fold", np.float64),
            description=self._describe(n_rows),
            further=further,
            spellings=self.ratings.spellings if self.ratings else (),
            doubts=self._doubts(ratings),
        )

    def _doubts(self, ratings: Floats | None) -> tuple[str, ...]:
        if self.role not in ("train", "any") or ratings is None or self.ratings is None:
            return ()
        if (marker := self.options.history_marker) is not None:
            ratings = ratings[ratings != np.float32(marker)]
        if not len(ratings):
            return ()
        hints = unrated_marker(ratings, self.sheet.name) if marker is None else []
        return (*far_outliers(ratings, self.ratings.place_of), *hints)

    def _second_file(self) -> Floats | None:
        if self.options.train_ratings is None:
            return None
        sheet = open_sheet(self.options.train_ratings, "ratings", self.options)
        filled = [at for at, values in enumerate(sheet.sample) if any(values)]
        named = [at for at in filled if not sheet.header or sheet.header[at]]
        if len(named) != 1:
            raise InputError(f"{sheet.name}: --train-ratings takes a file with one column.")
        self.ratings = RatingColumn(named[0], sheet.sample[named[0]], self.role, self.options)
        return np.concatenate([self.ratings.parse(batch) for batch in sheet.batches()])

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
        used = {*self.columns.words, *self.columns.context.values()}
        unused = [at for at, values in enumerate(sheet.sample) if any(values) and at not in used]
        if unused:
            said += f", {counted(len(unused), 'other column')} not used"
        if unused and sheet.header and len(unused) <= _MOST_NAMED:
            said += f" ({', '.join(shown(sheet.header[at]) for at in unused)})"
        if self.columns.at.keys() == {"rating"}:
            said += ", no ids, so rows are matched by their order"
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
