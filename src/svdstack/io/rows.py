"""Parsing a table by its columns' roles into ids, ratings and times."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from svdstack.arrays import Doubles, Floats, Mask, Seconds
from svdstack.data.ids import UNKNOWN
from svdstack.data.interactions import TARGET_EVENT, Spellings
from svdstack.errors import InputError, counted
from svdstack.io.cells import Cells, CellsBuilder, Positions
from svdstack.io.context import RawColumn
from svdstack.io.formats import NoRowsError, shown
from svdstack.io.formats.typed import BATCH_ROWS
from svdstack.io.id_columns import match_spelling, read_ids
from svdstack.io.names import is_count_name
from svdstack.io.notes import Note, describe, notes_on
from svdstack.io.numeric_columns import read_numbers, read_times, spellings_of
from svdstack.io.options import Purpose, ReadOptions, columns_flag
from svdstack.io.schema import resolve
from svdstack.io.schema.events import number_events
from svdstack.io.schema.groups import with_a_row_each
from svdstack.io.schema.roles import (
    BOTH_IDS,
    MEANINGS,
    OWNER_ROLES,
    PREDICTIONS,
    SIDES,
    UNTRAINED,
    AssignedRole,
    Schema,
    TrainingInfo,
)
from svdstack.io.table import RawTable, read_table, release_memory

_ROWS_THAT_TELL = 20


@dataclass(frozen=True, eq=False)
class ParsedRows:
    """A table's ids, ratings and times, with one row for each pair of user and item."""

    schema: Schema = field(repr=False)
    """The table's schema after its lists were expanded, so it has the same rows as these."""
    ids: Mapping[str, pd.Categorical] = field(repr=False)
    """Whichever the table has of `user`, `item`, `group` and `id` (a row's own id)."""
    ratings: Floats | None
    """They are float64 if they are to be scored. A test file or a sample may have NaN."""
    times: Seconds | None
    time_format: str
    description: str
    """How the table was understood, in one line."""
    events: tuple[str, ...] = ()
    """The kinds of event known so far, if the table has any. `ratings` are then their numbers."""

    def __len__(self) -> int:
        return len(self.schema.table)

    @property
    def name(self) -> str:
        return self.schema.table.name

    @property
    def numbered_lines(self) -> bool:
        """Whether the table names no users, so that each line's number stands for one."""
        return any(role.why == "the line's number" for role in self.schema.roles.values())

    @property
    def users(self) -> pd.Categorical:
        return self.ids["user"]

    @property
    def items(self) -> pd.Categorical:
        return self.ids["item"]

    @cached_property
    def context(self) -> dict[str, RawColumn]:
        schema, columns = self.schema, self.schema.columns
        return {schema.name_of(at): RawColumn.of(columns[at]) for at in schema.all_of("context")}

    @property
    def id_names(self) -> tuple[str, ...]:
        """The names of the user, item and any time column, or () if one has no name."""
        places = [self.schema.at(what) for what in (*SIDES, "time")]
        names = tuple(self.schema.name_of(at) for at in places if at is not None)
        return names if None not in places[:2] and all(names) else ()

    def take(self, rows: Positions) -> "ParsedRows":
        return replace(
            self,
            schema=replace(self.schema, table=self.schema.table.take(rows)),
            ids={what: ids[rows] for what, ids in self.ids.items()},
            ratings=None if self.ratings is None else self.ratings[rows],
            times=None if self.times is None else self.times[rows],
        )

    def spellings(self, rows: Mask | slice) -> Spellings:
        cells = self.schema.cells("rating")
        if cells is None or self.ratings is None:
            return ()
        return spellings_of(cells.take(rows), self.ratings[rows])

    def whole_numbers(self, what: str) -> Doubles | None:
        """The column with this role, a fold or a rank, checked to hold integers."""
        if (cells := self.schema.cells(what)) is None:
            return None
        table = self.schema.table
        numbers = read_numbers(cells, table, ".", np.float64)
        if not (whole := numbers == np.floor(numbers)).all():
            row = int(whole.argmin())
            raise table.error(row, f"the {what} {shown(cells[row])} is not a whole number.")
        return numbers

    def values(self, known: TrainingInfo) -> Floats | None:
        """Each row's kind of event if the training rows have kinds, or else any rating."""
        return self.kinds_of_event(known) if known.events else self.ratings

    def kinds_of_event(self, known: TrainingInfo) -> Floats:
        """The number of each row's kind of event. A table that does not say is refused."""
        if not self.events or self.ratings is None:
            raise InputError(
                f"{self.name} has no column with kinds of event such as {shown(known.events[0])}. "
                "Add one, or name it with --columns event=NAME."
            )
        return self.ratings

    def positives(self) -> Positions:
        """The rows that are answers: of the target event, liked, or not marked 0 or less."""
        values, liked_from = self.ratings, self.schema.options.liked_from
        if values is None or np.isnan(values).all():
            return np.arange(len(self))
        if self.events:
            return np.flatnonzero(values == TARGET_EVENT)
        is_rated = liked_from is not None and not np.isin(values, (0, 1)).all()
        return np.flatnonzero(values >= values.dtype.type(liked_from) if is_rated else values > 0)

    def grades(self, rows: Positions) -> Doubles | None:
        """These rows' graded relevance, if it varies. A count, as of plays, is not relevance."""
        schema, at = self.schema, self.schema.at("rating")
        if self.ratings is None or at is None or schema.options.liked_from is not None:
            return None
        grades = self.ratings[rows].astype(np.float64)
        return grades if np.ptp(grades) > 0 and not is_count_name(schema.name_of(at)) else None


def read_rows(
    schema: Schema, known: TrainingInfo = UNTRAINED, beside: Sequence[RawTable] = ()
) -> ParsedRows:
    """Parse a table, spelling its ids as the `known` ones. Tables `beside` it may settle dates."""
    original, n_source_rows, purpose = schema, len(schema.table), schema.purpose
    second_file = schema.options.train_ratings if purpose == "train" else None
    schema = with_a_row_each(schema, len(known.users))
    if second_file:
        schema = _with_second_file(schema)
    n_rows = len(schema.table)
    may_have_no_items = purpose in PREDICTIONS or (purpose == "test" and known.list_length)
    if n_source_rows and not n_rows and not may_have_no_items:
        raise NoRowsError(f"{schema.table.name} has only empty lists of items.")
    schema, ratings = _read_ratings(schema)
    ids, events = read_keys(schema, known), schema.known.events * schema.has("event")
    if events:
        events, ratings = number_events(schema, events)
    release_memory(n_rows)
    times, time_format = None, ""
    if cells := schema.cells("time"):
        times, time_format = read_times(cells, schema.table, schema.options, known.layout, beside)
    said = describe(original, time_format)
    if original.has_lists:
        said += f"; {counted(n_rows, 'item')} in {counted(n_source_rows, 'list')}"
    if second_file:
        said += f", ratings from {second_file}"
    if n_dropped := n_rows - len(schema.table):
        said += f"; {counted(n_dropped, 'row')} with a bad rating dropped"
    return ParsedRows(schema, ids, ratings, times, time_format, said, events)


def read_with_notes(
    table: RawTable, purpose: Purpose, options: ReadOptions, known: TrainingInfo
) -> tuple[ParsedRows, list[Note]]:
    """Give a later table's columns their roles, parse it, and say how it was understood."""
    rows = read_rows(schema := resolve(table, purpose, options, known), known)
    return rows, notes_on(schema, rows.description)


def list_owners(ids: Mapping[str, pd.Categorical]) -> pd.Categorical:
    """Whom each list is for: the user, or else the row's id."""
    return ids["user"] if "user" in ids else ids["id"]


def are_some_known(rows: ParsedRows, known: TrainingInfo) -> bool:
    return any((known.ids(s).encode(rows.ids[s].categories) != UNKNOWN).any() for s in SIDES)


def check_some_are_known(rows: ParsedRows, known: TrainingInfo) -> None:
    """Refuse rows that share no user and no item with the training rows."""
    if not are_some_known(rows, known):
        raise InputError(
            f"No user and no item of {rows.name} is known from the training rows. It starts with "
            f"user {shown(rows.users[0])} and item {shown(rows.items[0])}, and they with "
            f"{shown(known.users.labels[0])} and {shown(known.items.labels[0])}. Check that the "
            "two belong together, and how the columns are read "
            f"({columns_flag(rows.schema.purpose)})."
        )


def read_keys(
    schema: Schema, known: TrainingInfo = UNTRAINED, *, with_items: bool = True
) -> dict[str, pd.Categorical]:
    """Parse only the id columns, without expanding any lists."""
    table, found = schema.table, dict[str, Cells]()
    _check_for_header(schema)
    _check_outer_rows(schema)
    for at in schema.all_of("item", "group", *OWNER_ROLES):
        role, cells = schema.roles[at], table.columns[at]
        if role.pattern:
            found |= _halves(role, cells, table)
        if role.what in ("id", *BOTH_IDS):
            found["id"] = cells
        elif not role.pattern and (with_items or role.what != "item"):
            found[role.what] = cells
    is_named = found.keys() >= {*SIDES}
    if is_named and schema.purpose in ("train", "history", "any", "folds"):
        found.pop("id", None)
    ids = {}
    for what in list(found):
        cells = found.pop(what)
        release_memory(len(table))
        # Beside a user and an item, a row's id is only a label.
        is_label = what == "id" and is_named
        ids[what] = cells.categorical() if is_label else read_ids(cells, what, table)
        if what in SIDES:
            ids[what] = match_spelling(ids[what], known.ids(what), what, table.name)
    return ids


def _halves(role: AssignedRole, cells: Cells, table: RawTable) -> dict[str, Cells]:
    builders = {side: CellsBuilder() for side in role.what.split("_")}
    for start in range(0, len(cells), BATCH_ROWS):
        halves = pc.extract_regex(cells.take(slice(start, start + BATCH_ROWS)).text(), role.pattern)
        if halves.null_count:
            row = start + pc.index(halves.is_null(), True).as_py()
            raise table.error(row, f"{shown(cells[row])} is not a user and an item like the rest.")
        for builder, half in zip(builders.values(), halves.flatten(), strict=True):
            builder.add(half)
    return {side: builder.finish() for side, builder in builders.items()}


def _check_for_header(schema: Schema) -> None:
    """Refuse a header line among the rows, as concatenated files have."""
    table = schema.table
    places = [at for at in schema.all_of(*MEANINGS) if schema.name_of(at)]
    if not places or any(table.columns[at].holds_numbers for at in places):
        return
    labels, codes = table.columns[places[0]].encoded()
    for row in np.flatnonzero(codes == pc.index(labels, schema.name_of(places[0])).as_py())[:9]:
        if all(table.columns[at][row] == schema.name_of(at) for at in places):
            raise table.error(row, "the header stands here again. Remove this line.")


def _check_outer_rows(schema: Schema) -> None:
    """Refuse a first or last row that has words where all others have ids, such as totals."""
    table = schema.table
    ids = [table.columns[at] for at in schema.all_of(*SIDES)]
    if len(ids) != 2 or len(table) < _ROWS_THAT_TELL:
        return
    suspects = {0: "a header, units or a rule", len(table) - 1: "a row of totals or a note"}
    for row, what in suspects.items():
        if all(not cells.holds_numbers and re.fullmatch(r"\D+", cells[row]) for cells in ids):
            others = (cells.take(slice(1, len(table) - 1)) for cells in ids)
            if all(cells.find(r"^\D*$") is None for cells in others):
                words = " and ".join(shown(cells[row]) for cells in ids)
                raise table.error(row, f"{words} look like {what}, not ids. Remove this line.")


def _with_second_file(schema: Schema) -> Schema:
    """Add the ratings of --train-ratings as a column."""
    table = schema.table
    second = read_table(schema.options.train_ratings, "ratings", schema.options)
    named = [
        cells
        for at, cells in enumerate(second.columns)
        if not cells.is_blank and (not second.header or second.header[at])
    ]
    if len(named) != 1:
        raise InputError(f"{second.name}: --train-ratings takes a file with one column.")
    if len(second) != len(table):
        raise InputError(
            f"{table.name} has {len(table):,} rows, but {second.name} has {len(second):,} ratings."
        )
    alone = Schema(replace(second, columns=named), "train", schema.options)
    alone.assign(0, "rating", "")
    _read_ratings(alone)  # Checked apart, so that a message names a line of that file.
    return schema.with_column(named[0], "rating", "--train-ratings")


def _read_ratings(schema: Schema) -> tuple[Schema, Floats | None]:
    """Parse the ratings. Bad ones are refused, or under --drop-bad-ratings their rows dropped."""
    table, purpose, options = schema.table, schema.purpose, schema.options
    if (cells := schema.cells("rating")) is None:
        return schema, None
    dtype: type = np.float64 if purpose in ("submission", "solution") else np.float32
    ratings: Floats = read_numbers(cells, table, options.decimal, dtype)
    bad, trains = np.isnan(ratings), purpose in ("train", "any", "history")
    if trains and (ends := options.rating_range):
        low, high = np.array(ends, np.float32)
        bad |= ((ratings < low) | (ratings > high)) & (ratings != options.history_marker)
    if purpose in ("test", "sample") or not bad.any():
        return schema, ratings
    if trains and options.drop_bad_ratings:
        if bad.all():
            raise InputError(f"{table.name} has no row with a valid rating.")
        return replace(schema, table=table.take(np.flatnonzero(~bad))), ratings[~bad]
    read_keys(schema)  # A second header or a row of totals is the likelier cause.
    row = int(bad.argmax())
    problem = "is not a finite number" if np.isnan(ratings[row]) else "is off the --rating-scale"
    problem = f"{shown(cells[row])} {problem}" if cells[row] else "is empty"
    hint = " Mend it, or leave such rows out with --drop-bad-ratings." if trains else ""
    if cells[row] and np.isnan(ratings).all():
        hint = " Labels other than yes and no, or true and false, must be made numbers."
    raise table.error(row, f"the rating {problem}.{hint}")
