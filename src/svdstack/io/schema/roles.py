"""What the resolver is told, and what it works out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import pandas as pd

from svdstack.data.columns import Column
from svdstack.data.ids import IdMap
from svdstack.data.interactions import Layout, Pairs
from svdstack.data.text import MISSING
from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.formats.lines import LINES_ADVICE
from svdstack.io.formats.stream import shown
from svdstack.io.ids import loosely
from svdstack.io.names import is_number, meaning_of, plain
from svdstack.io.options import Purpose, ReadOptions, columns_flag
from svdstack.io.table import Table

MEANINGS = ("user", "item", "rating", "time", "user_item", "item_user", "id", "rank", "fold")
"""What `--columns` can say. A column may also be `context`, an `index`, `usage` or UNUSED."""
UNUSED = "-"
SIDES = ("user", "item")
PREDICTIONS = ("sample", "submission", "solution")
"""The tables that have a submission's layout."""
GRID_ADVICE = (
    "It looks like a users-by-items grid. If so, give --grid, and --history-marker for any "
    "number that stands in the empty cells."
)


class Role(NamedTuple):
    what: str
    why: str
    mark: str = ""
    """For an item column whose cells are lists, what separates the items."""
    pattern: str = ""
    """For a column whose cells have two halves, what captures them as `a` and `b`."""


@dataclass(frozen=True, eq=False)
class Known:
    """What the training file, or a model that was trained on it, says about other tables."""

    users: IdMap = field(default_factory=IdMap)
    items: IdMap = field(default_factory=IdMap)
    layout: Layout = field(default_factory=Layout)
    names: Mapping[str, str] = field(default_factory=dict)
    """What each name in its header stands for."""
    order: Sequence[tuple[str, str]] = ()
    """Its columns' roles and names, from left to right."""
    context: Mapping[str, Column] = field(default_factory=dict)
    list_length: int | None = None
    """If the task is to make lists."""

    @staticmethod
    def of_model(users: IdMap, items: IdMap, layout: Layout, rows: Pairs | None = None) -> Known:
        names = {plain(name): "context" for name, _ in layout.context}
        names |= dict(zip(map(plain, layout.names), ("user", "item", "time"), strict=False))
        return Known(users, items, layout, names, context=rows.context if rows else {})

    def ids(self, side: str) -> IdMap:
        return self.users if side == "user" else self.items

    def share(self, side: str, texts: Sequence[str]) -> float:
        """How many of these are its users or its items, however they were saved."""
        if not texts or not len(self.ids(side)):
            return 0
        found = self._keys[side].get_indexer(loosely(pd.Index([*texts], dtype="str")))
        return float((found >= 0).mean())

    @cached_property
    def _keys(self) -> dict[str, pd.Index]:
        return {side: loosely(self.ids(side).labels).unique() for side in SIDES}


@dataclass(eq=False)
class Schema:
    """A table with a role for each column. Only the resolver changes one."""

    table: Table
    purpose: Purpose
    options: ReadOptions
    roles: dict[int, Role] = field(default_factory=dict)
    certain: bool = True
    """Whether a flag, a name or known ids, and not just the order, say which id is the user."""

    def at(self, what: str) -> int | None:
        return next(iter(self.all_of(what)), None)

    def all_of(self, *whats: str) -> list[int]:
        return sorted(at for at, role in self.roles.items() if role.what in whats)

    def has(self, *whats: str) -> bool:
        return bool(self.all_of(*whats))

    def cells(self, what: str) -> Cells | None:
        return None if (at := self.at(what)) is None else self.table.columns[at]

    def name_of(self, at: int) -> str:
        return self.table.header[at] if self.table.header else ""

    def free(self) -> list[int]:
        """The columns that hold something, and have no role yet."""
        columns = enumerate(self.table.columns)
        return [at for at, cells in columns if at not in self.roles and not cells.is_blank]

    def give(self, at: int, what: str, why: str) -> None:
        self.roles[at] = Role(what, why)

    def lacking_sides(self) -> list[str]:
        return [] if self.has("user_item", "item_user") else [s for s in SIDES if not self.has(s)]

    @property
    def has_lists(self) -> bool:
        """Whether a row holds several items: in one cell, or in a column each."""
        items = self.all_of("item")
        return len(items) > 1 or any(
            self.roles[at].mark or self.table.columns[at].is_list for at in items
        )

    @property
    def names(self) -> dict[str, str]:
        """What each name in the header stands for."""
        used = (at for at, role in self.roles.items() if role.what in (*MEANINGS, "context"))
        return {plain(self.name_of(at)): self.roles[at].what for at in used if self.name_of(at)}

    def unclear(self, question: str, advice: str = "") -> InputError:
        table, flag = self.table, columns_flag(self.purpose)
        top = table.stream.sep.join(table.header or [cells[0] for cells in table.columns[:40]])
        example = "user,item" if self.purpose in ("test", "history") else "user,item,rating"
        if self.purpose in ("train", "any") and looks_like_grid(table):
            return InputError(f"{table.name}: cannot tell {question}. {GRID_ADVICE}")
        if self.purpose in ("train", "any") and not table.header and table.width > 3:
            advice = f" {LINES_ADVICE}"
        if table.header:
            advice = f" Or name them: {flag} user=NAME,item=NAME,rating=NAME.{advice}"
        if table.width == 1:
            advice += " If the fields are split wrongly, give --sep."
        return InputError(
            f"{table.name}: cannot tell {question} in {shown(top)}. Say what each column holds "
            f"({table.width} in all), in order, such as {flag} {example} (the words are "
            f"{', '.join(MEANINGS[:-1])}, items for a list, and - to skip a column).{advice}"
        )


def looks_like_grid(table: Table) -> bool:
    """Many columns of numbers on one scale, and no names but for the first."""
    if table.width < 5 or any(len(n) > 1 and meaning_of(n) for n in (table.header or ())[1:]):
        return False
    columns = [{*cells.examples} for cells in table.columns[1:200]]
    columns = [{text for text in texts if text.lower() not in MISSING} for texts in columns]
    if not all(map(is_number, chain(*columns))):
        return False
    # Among ratings, the item's column would have values that no other has.
    is_sparse = any(cells.find("^$") is not None for cells in table.columns[:2])
    return is_sparse or (len(columns[0]) > 1 and columns[0] <= set(chain(*columns[1:])))
