"""Telling the user how a table was understood: in one line, and column by column."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from svdstack.errors import counted
from svdstack.io.schema.roles import MEANINGS, OWNER_ROLES, UNUSED, Schema

_MOST_NAMED = 8
_NOT_USED = "not used"


def describe(schema: Schema, time_format: str = "") -> str:
    """One line that says how a table was understood."""
    table, parts = schema.table, []
    for at in schema.all_of(*MEANINGS):
        what, items = schema.roles[at].what, schema.all_of("item")
        if what == "item" and len(items) > 1:
            parts += [f"items = {table.title(at)} to {table.title(items[-1])}"] * (at == items[0])
        else:
            unit = f" ({time_format})" if what == "time" and time_format else ""
            plural = "s" if what == "item" and schema.has_lists else ""
            parts.append(f"{what}{plural} = {table.title(at)}{unit}")
    said = ", ".join(parts)
    unused = sorted([*schema.free(), *schema.all_of(UNUSED, "index")])
    if unused:
        said += f", {counted(len(unused), 'other column')} not used"
    if unused and table.header and len(unused) <= _MOST_NAMED:
        said += f" ({', '.join(map(table.title, unused))})"
    if not schema.has(*OWNER_ROLES) and table.stream.syntax != "blocks":
        said += ", no ids, so rows go by their order"
    return f"{table.name}: {counted(len(table), 'row')}; {table.stream.form}; {said}"


@dataclass(frozen=True)
class ColumnRole:
    name: str
    role: str
    why: str


@dataclass(frozen=True)
class TableRoles:
    """How a table was understood: every column's role, and the reason for it."""

    name: str
    purpose: str
    description: str
    columns: tuple[ColumnRole, ...]

    def without_context(self, reasons: Mapping[str, str]) -> "TableRoles":
        """A copy with the context columns that `reasons` names marked as not used."""
        columns = (
            ColumnRole(c.name, _NOT_USED, reasons[c.name])
            if c.role == "context" and c.name in reasons
            else c
            for c in self.columns
        )
        return replace(self, columns=tuple(columns))


Note = str | TableRoles
"""What a step of reading reports: a line for the user, or a table's roles for `inspect`."""


def explain(schema: Schema, description: str) -> TableRoles:
    columns = []
    for at, cells in enumerate(schema.columns):
        unknown = UNUSED, "empty" if cells.is_blank else "nothing says what it is"
        what, why = schema.roles.get(at, unknown)[:2]
        what = {UNUSED: _NOT_USED, "item": "item" + "s" * schema.has_lists}.get(what, what)
        columns.append(ColumnRole(schema.name_of(at) or f"column {at + 1}", what, why))
    return TableRoles(schema.table.name, schema.purpose, description, tuple(columns))


def notes_on(schema: Schema, description: str = "") -> list[Note]:
    """Both notes on a table: its `description`, which is by default `describe`'s, and its roles."""
    description = description or describe(schema)
    return [description, explain(schema, description)]
