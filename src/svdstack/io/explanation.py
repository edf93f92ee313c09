"""How each table was understood: every column's role, and the reason for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from svdstack.io.schema.roles import UNUSED, Schema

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
