"""A table's values by their roles: ids, numbers and times, with a row for each item."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.arrays import Seconds
from svdstack.data.ids import UNKNOWN
from svdstack.data.interactions import Spellings
from svdstack.errors import InputError, counted
from svdstack.io.cells import Cells, CellsBuilder
from svdstack.io.context import RawColumn
from svdstack.io.formats import NoRowsError, shown
from svdstack.io.formats.typed import BATCH_ROWS
from svdstack.io.id_columns import read_ids, reconciled, split_cells
from svdstack.io.numeric_columns import read_numbers, read_times, spellings_of
from svdstack.io.options import Purpose, columns_flag
from svdstack.io.schema import UNTRAINED
from svdstack.io.schema.roles import (
    MEANINGS,
    PREDICTIONS,
    SIDES,
    UNUSED,
    AssignedRole,
    Schema,
    TrainingInfo,
)
from svdstack.io.table import RawTable, read_table, release_memory

_MOST_NAMED = 8
_MOST_PREFIXES = 10
"""Of ids such as `movie:31`."""
_ROWS_THAT_TELL = 20
_ONLY_SCORED: tuple[Purpose, ...] = ("submission", "solution")


@dataclass(frozen=True, eq=False)
class ParsedRows:
    schema: Schema = field(repr=False)
    """Of the table with a row for each of these."""
    ids: Mapping[str, pd.Categorical] = field(repr=False)
    """`user`, `item` and `id`, a row's own id. Only submissions may lack the first two."""
    ratings: NDArray[Any] | None
    """In a test file or a sample, NaN where there is no number. To be scored, they are float64."""
    times: Seconds | None
    time_format: str
    description: str
    """How the table was understood, in one line."""

    def __len__(self) -> int:
        return len(self.schema.table)

    @property
    def name(self) -> str:
        return self.schema.table.name

    @property
    def users(self) -> pd.Categorical:
        return self.ids["user"]

    @property
    def items(self) -> pd.Categorical:
        return self.ids["item"]

    @cached_property
    def context(self) -> dict[str, RawColumn]:
        schema, columns = self.schema, self.schema.table.columns
        return {schema.name_of(at): RawColumn.of(columns[at]) for at in schema.all_of("context")}

    @property
    def id_names(self) -> tuple[str, ...]:
        """The names of the user's, the item's and any time's column, if it has such."""
        places = [self.schema.at(what) for what in (*SIDES, "time")]
        names = tuple(self.schema.name_of(at) for at in places if at is not None)
        return names if None not in places[:2] and all(names) else ()

    def spellings(self, rows: Any = slice(None)) -> Spellings:
        cells = self.schema.cells("rating")
        if cells is None or self.ratings is None:
            return ()
        return spellings_of(cells.take(rows), self.ratings[rows])

    def whole_numbers(self, what: str) -> NDArray[np.float64] | None:
        """Its folds or its ranks."""
        if (cells := self.schema.cells(what)) is None:
            return None
        numbers: NDArray[np.float64] = read_numbers(cells, self.schema.table, ".")
        if not (whole := numbers == np.floor(numbers)).all():
            row = int(whole.argmin())
            raise self.schema.table.error(
                row, f"the {what} {shown(cells[row])} is not a whole number."
            )
        return numbers


def read_rows(
    schema: Schema, known: TrainingInfo = UNTRAINED, beside: Sequence[RawTable] = ()
) -> ParsedRows:
    """Ids are spelt as the `known` ones. Tables `beside` it may show the order of its dates."""
    n_source_rows, original = len(schema.table), schema
    schema = one_item_a_row(schema, known)
    if schema.purpose == "train" and schema.options.train_ratings:
        schema = _with_second_file(schema)
    n_rows = len(schema.table)
    may_have_no_items = schema.purpose in PREDICTIONS or (
        schema.purpose == "test" and known.list_length
    )
    if n_source_rows and not n_rows and not may_have_no_items:
        raise NoRowsError(f"{schema.table.name} has only empty lists of items.")
    schema, ratings = _read_ratings(schema)
    ids = read_keys(schema, known)
    release_memory(n_rows)
    times, time_format = None, ""
    if cells := schema.cells("time"):
        times, time_format = read_times(cells, schema.table, schema.options, known.layout, beside)
    said = describe(original, time_format)
    if original.has_lists:
        said += f"; {counted(n_rows, 'item')} in {counted(n_source_rows, 'list')}"
    if schema.purpose == "train" and schema.options.train_ratings:
        said += f", ratings from {schema.options.train_ratings}"
    if n_dropped := n_rows - len(schema.table):
        said += f"; {counted(n_dropped, 'row')} with a bad rating dropped"
    return ParsedRows(schema, ids, ratings, times, time_format, said)


def are_some_known(rows: ParsedRows, known: TrainingInfo) -> bool:
    return any((known.ids(s).encode(rows.ids[s].categories) != UNKNOWN).any() for s in SIDES)


def check_some_are_known(rows: ParsedRows, known: TrainingInfo) -> None:
    """New users are ordinary, and so are new items, but not both in every row."""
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
    """The ids of each of the table's rows."""
    table, found = schema.table, dict[str, Cells]()
    _check_for_header(schema)
    _check_outer_rows(schema)
    for at in schema.all_of("user", "item", "id", "user_item", "item_user"):
        role, cells = schema.roles[at], table.columns[at]
        if role.pattern:
            found |= _halves(role, cells, table)
        if role.what in ("user_item", "item_user", "id"):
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
        ids[what] = (
            cells.categorical() if what == "id" and is_named else read_ids(cells, what, table)
        )
        if what in SIDES:
            ids[what] = reconciled(ids[what], known.ids(what), what, table.name)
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
    """Files that were joined have it more than once."""
    table = schema.table
    places = [at for at in schema.all_of(*MEANINGS) if schema.name_of(at)]
    if not places or any(table.columns[at].holds_numbers for at in places):
        return
    labels, codes = table.columns[places[0]].encoded()
    for row in np.flatnonzero(codes == pc.index(labels, schema.name_of(places[0])).as_py())[:9]:
        if all(table.columns[at][row] == schema.name_of(at) for at in places):
            raise table.error(row, "the header stands here again. Remove this line.")


def _check_outer_rows(schema: Schema) -> None:
    """Units or a rule under the header, or a last row of totals, have words where ids would be."""
    table = schema.table
    ids = [table.columns[at] for at in schema.all_of(*SIDES)]
    if len(ids) != 2 or len(table) < _ROWS_THAT_TELL:
        return
    for row, what in (
        (0, "a header, units or a rule"),
        (len(table) - 1, "a row of totals or a note"),
    ):
        if all(not cells.holds_numbers and re.fullmatch(r"\D+", cells[row]) for cells in ids):
            others = (cells.take(slice(1, len(table) - 1)) for cells in ids)
            if all(cells.find(r"^\D*$") is None for cells in others):
                words = " and ".join(shown(cells[row]) for cells in ids)
                raise table.error(row, f"{words} look like {what}, not ids. Remove this line.")


def one_item_a_row(schema: Schema, known: TrainingInfo = UNTRAINED) -> Schema:
    """From lists of items, or of an item's users. Lists beside them are taken apart too."""
    users = schema.cells("user")
    side = "user" if users is not None and users.is_list and not schema.has_lists else "item"
    if side == "item" and not schema.has_lists:
        return schema
    table, places = schema.table, schema.all_of(side)
    mark = schema.roles[places[-1]].mark
    parts = [table.columns[at] for at in places]
    parts[-1] = split_cells(parts[-1], mark) if mark else parts[-1]
    lists = parts[0] if len(parts) == 1 else Cells.across(parts)
    labels, codes = lists.members.encoded()
    filled = np.asarray(pc.not_equal(labels, ""))[codes]
    rows, items = lists.rows[filled], lists.members.take(filled)
    if schema.purpose in ("train", "history", "any") and _are_with_values(items):
        raise table.error(
            rows[0],
            f"{shown(items[0])} is an item and a value. Give a row for each: user,item,value.",
        )

    def flat(at: int, cells: Cells) -> Cells:
        if at in places:
            return items
        if mark and at in schema.all_of("rating", "time") and not cells.holds_numbers:
            cells = min(cells, split_cells(cells, mark), key=lambda c: not _run_beside(c, lists))
        return cells.members.take(filled) if _run_beside(cells, lists) else cells.take(rows)

    columns = [flat(at, cells) for at, cells in enumerate(table.columns)]
    roles = {at: role for at, role in schema.roles.items() if at not in places}
    roles[places[0]] = AssignedRole(side, schema.roles[places[0]].why)
    roles |= dict.fromkeys(places[1:], AssignedRole(UNUSED, "in the list"))
    header = table.header
    if not schema.has("user", "id"):  # Each line is a sequence of its own.
        first = 1 + len(known.users) * (schema.purpose in ("train", "test", "history"))
        roles[len(columns)] = AssignedRole("user", "the line's number")
        columns, header = [*columns, Cells(pa.array(first + rows))], header and (*header, "")
    source_rows = rows if table.source_rows is None else table.source_rows[rows]
    return replace(schema, table=RawTable(table.stream, header, columns, source_rows), roles=roles)


def _are_with_values(items: Cells) -> bool:
    """Such as `31:4.5`, in which one item comes with several values."""
    found = [re.fullmatch(r"(\w+):-?[\d.]+", text) for text in {*items.examples}]
    firsts = {match[1] for match in found if match}
    return all(found) and _MOST_PREFIXES < len(firsts) < len(found)


def _run_beside(cells: Cells, lists: Cells) -> bool:
    return cells.is_list and np.array_equal(cells.lengths, lists.lengths)  # type: ignore[arg-type]


def _with_second_file(schema: Schema) -> Schema:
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
    alone = Schema(
        replace(second, columns=named), "train", schema.options, {0: AssignedRole("rating", "")}
    )
    _read_ratings(alone)  # So that a message names that file's line.
    return with_column(schema, named[0], "rating", "--train-ratings")


def with_column(schema: Schema, cells: Cells, what: str, why: str) -> Schema:
    """The same table with a further column, such as ratings that came apart from it."""
    table = schema.table
    wider = replace(
        table, columns=[*table.columns, cells], header=table.header and (*table.header, "")
    )
    return replace(schema, table=wider, roles=schema.roles | {table.width: AssignedRole(what, why)})


def _read_ratings(schema: Schema) -> tuple[Schema, NDArray[Any] | None]:
    """Without the rows of bad ratings, where those are to be dropped."""
    table, purpose, options = schema.table, schema.purpose, schema.options
    if (cells := schema.cells("rating")) is None:
        return schema, None
    dtype = np.float64 if purpose in _ONLY_SCORED else np.float32
    ratings = read_numbers(cells, table, options.decimal, dtype)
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


def describe(schema: Schema, time_format: str = "") -> str:
    table, parts = schema.table, []
    for at in schema.all_of(*MEANINGS):
        what, items = schema.roles[at].what, schema.all_of("item")
        if what == "item" and len(items) > 1:
            parts += [f"items = {table.title(at)} to {table.title(items[-1])}"] * (at == items[0])
        else:
            unit = f" ({time_format})" if what == "time" and time_format else ""
            parts.append(
                f"{what}{'s' * (what == 'item' and schema.has_lists)} = {table.title(at)}{unit}"
            )
    said = ", ".join(parts)
    unused = sorted([*schema.free(), *schema.all_of(UNUSED, "index")])
    if unused:
        said += f", {counted(len(unused), 'other column')} not used"
    if unused and table.header and len(unused) <= _MOST_NAMED:
        said += f" ({', '.join(map(table.title, unused))})"
    if not schema.has("user", "id", "user_item", "item_user") and table.stream.syntax != "blocks":
        said += ", no ids, so rows go by their order"
    return f"{table.name}: {counted(len(table), 'row')}; {table.stream.form}; {said}"


_NOT_USED = "not used"


@dataclass(frozen=True)
class ColumnRole:
    name: str
    role: str
    why: str


@dataclass(frozen=True)
class TableRoles:
    name: str
    purpose: str
    description: str
    columns: tuple[ColumnRole, ...]


class Explanation:
    """It keeps none of the tables' rows."""

    def __init__(self) -> None:
        self.tables: list[TableRoles] = []

    def add(self, schema: Schema, description: str) -> None:
        columns = []
        for at, cells in enumerate(schema.table.columns):
            unknown = _NOT_USED, "empty" if cells.is_blank else "nothing says what it is"
            what, why = schema.roles.get(at, unknown)[:2]
            what = {UNUSED: _NOT_USED, "item": "item" + "s" * schema.has_lists}.get(what, what)
            columns.append(ColumnRole(schema.name_of(at) or f"column {at + 1}", what, why))
        self.tables.append(TableRoles(schema.table.name, schema.purpose, description, (*columns,)))

    def leave_out(self, reasons: Mapping[str, str]) -> None:
        """These columns were taken for context, and have turned out to be of no use."""

        def corrected(column: ColumnRole) -> ColumnRole:
            why = column.role == "context" and reasons.get(column.name)
            return ColumnRole(column.name, _NOT_USED, why) if why else column

        self.tables = [replace(t, columns=tuple(map(corrected, t.columns))) for t in self.tables]
