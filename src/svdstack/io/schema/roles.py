"""The roles that columns can have, and how the flags and the header assign them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from svdstack.io.formats import shown
from svdstack.io.formats.sniffing import LINES_ADVICE
from svdstack.io.id_columns import loose_keys
from svdstack.io.names import (
    are_placeholders,
    is_index_name,
    is_number,
    meaning_of,
    meant_by,
    plain,
)
from svdstack.io.numeric_columns import looks_like_times, may_be_times
from svdstack.io.options import Purpose, ReadOptions, columns_flag, given_columns
from svdstack.io.table import RawTable

MEANINGS = (
    *("user", "item", "rating", "time", "event", "group", "chosen"),
    *("user_item", "item_user", "id", "rank", "fold"),
)
"""What `--columns` can say. A column may also be `context`, an `index`, `usage` or UNUSED."""
UNUSED = "-"
SIDES = ("user", "item")
BOTH_IDS = ("user_item", "item_user")
"""The roles of a column such as `7_31`, which holds a user and an item."""
ITEM_ROLES = ("item", *BOTH_IDS)
OWNER_ROLES = ("user", "id", *BOTH_IDS)
"""The roles that can say whom a list is for."""
PREDICTIONS = ("sample", "submission", "solution")
"""The tables that have a submission's layout."""
GRID_ADVICE = (
    "It looks like a users-by-items grid. If so, give --grid, and --history-marker for any "
    "number that stands in the empty cells."
)


class AssignedRole(NamedTuple):
    """A column's role, and the reason that `inspect` shows for it."""

    what: str
    why: str
    mark: str = ""
    """For an item column whose cells are lists, what separates the items."""
    pattern: str = ""
    """For cells such as `7_31`, a regular expression that captures the halves as `a` and `b`."""


@dataclass(frozen=True, eq=False)
class TrainingInfo:
    """What the training file, or a model trained on it, tells about how to read other tables."""

    users: IdMap = field(default_factory=IdMap)
    items: IdMap = field(default_factory=IdMap)
    layout: Layout = field(default_factory=Layout)
    names: Mapping[str, str] = field(default_factory=dict)
    """The role of each name in the training file's header."""
    order: Sequence[tuple[str, str]] = ()
    """The roles and names of the training file's columns, from left to right."""
    context: Mapping[str, Column] = field(default_factory=dict)
    list_length: int | None = None
    """The number of items to recommend, if the task is to make lists."""
    events: tuple[str, ...] = ()
    """The kinds of event so far, the target first."""
    has_candidates: bool = False
    """Whether the task is to put given candidates in order."""

    @staticmethod
    def of_model(
        users: IdMap, items: IdMap, layout: Layout, rows: Pairs | None = None
    ) -> TrainingInfo:
        names = {plain(name): "context" for name, _ in layout.context}
        names |= dict(zip(map(plain, layout.names), ("user", "item", "time"), strict=False))
        others = {layout.event: "event", layout.group: "group"}
        names |= {plain(name): what for name, what in others.items() if name}
        return TrainingInfo(users, items, layout, names, context=rows.context if rows else {})

    def ids(self, side: str) -> IdMap:
        return self.users if side == "user" else self.items

    def extended(self, users: pd.Categorical, items: pd.Categorical) -> tuple[TrainingInfo, Pairs]:
        """A copy that also knows these rows' ids, and the rows in its codes."""
        all_users, user_codes = self.users.extend(users)
        all_items, item_codes = self.items.extend(items)
        return replace(self, users=all_users, items=all_items), Pairs(user_codes, item_codes)

    def share(self, side: str, texts: Sequence[str]) -> float:
        """The share of `texts` that are known users or items, ignoring case and leading zeros."""
        if not texts or not len(self.ids(side)):
            return 0
        found = self._keys[side].get_indexer(loose_keys(pd.Index([*texts], dtype="str")))
        return float((found >= 0).mean())

    @cached_property
    def _keys(self) -> dict[str, pd.Index]:
        return {side: loose_keys(self.ids(side).labels).unique() for side in SIDES}


UNTRAINED = TrainingInfo()


@dataclass(eq=False)
class Schema:
    """A table with a role for each column. It is filled in while the table is resolved."""

    table: RawTable
    purpose: Purpose
    options: ReadOptions
    known: TrainingInfo = UNTRAINED
    roles: dict[int, AssignedRole] = field(default_factory=dict)
    certain: bool = True
    """False if only the columns' order says which id is the user and which the item."""

    @property
    def columns(self) -> Sequence[Cells]:
        return self.table.columns

    def at(self, what: str) -> int | None:
        """The position of the first column with this role."""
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

    def assign(self, at: int, what: str, why: str) -> None:
        self.roles[at] = AssignedRole(what, why)

    def with_column(self, cells: Cells, what: str, why: str, name: str = "") -> Schema:
        """A copy with one more column, such as ratings that came from another file."""
        roles = self.roles | {self.table.width: AssignedRole(what, why)}
        return replace(self, table=self.table.with_column(cells, name), roles=roles)

    def lacking_sides(self) -> list[str]:
        return [] if self.has(*BOTH_IDS) else [s for s in SIDES if not self.has(s)]

    @property
    def has_lists(self) -> bool:
        """Whether a row holds several items: in one cell, or in a column each."""
        items = self.all_of("item")
        return len(items) > 1 or any(
            self.roles[at].mark or self.table.columns[at].is_list for at in items
        )

    @property
    def names(self) -> dict[str, str]:
        """The role of each name in the header."""
        used = (at for at, role in self.roles.items() if role.what in (*MEANINGS, "context"))
        return {plain(self.name_of(at)): self.roles[at].what for at in used if self.name_of(at)}

    def unclear(self, question: str, advice: str = "") -> InputError:
        """The error for roles that cannot be worked out, with advice on `--columns`."""
        table, flag = self.table, columns_flag(self.purpose)
        top = table.stream.sep.join(table.header or [cells[0] for cells in table.columns[:40]])
        example = "user,item" if self.purpose in ("test", "history") else "user,item,rating"
        if self.purpose in ("train", "any") and looks_like_grid(table):
            return InputError(f"{table.name}: cannot tell {question}. {GRID_ADVICE}")
        if self.purpose in ("train", "any") and not table.header and table.width > 3:
            advice = f" {LINES_ADVICE}"
        if table.width == 1:
            advice += " If the fields are split wrongly, give --sep."
        named = ",".join(f"{role}=NAME" for role in example.split(","))
        lead = f"Name any of them, as in {flag} {named}. Or say" if table.header else "Say"
        return InputError(
            f"{table.name}: cannot tell {question} in {shown(top)}. {lead} what each column holds "
            f"({table.width} in all), in order, such as {flag} {example} (the words are "
            f"{', '.join(MEANINGS[:-1])}, items for a list, and - to skip a column).{advice}"
        )


def looks_like_grid(table: RawTable) -> bool:
    """Whether it seems to be a users-by-items grid: many unnamed columns on one scale."""
    if table.width < 5 or any(len(n) > 1 and meaning_of(n) for n in (table.header or ())[1:]):
        return False
    columns = [{*cells.examples} for cells in table.columns[1:200]]
    columns = [{text for text in texts if text.lower() not in MISSING} for texts in columns]
    if not all(map(is_number, chain(*columns))):
        return False
    # Among ratings, the item's column would have values that no other has.
    is_sparse = any(cells.find("^$") is not None for cells in table.columns[:2])
    return is_sparse or (len(columns[0]) > 1 and columns[0] <= set(chain(*columns[1:])))


def by_position(schema: Schema) -> bool:
    """Assign the roles that a flag such as `--columns user,item` lists. False if there is none."""
    table, flag = schema.table, columns_flag(schema.purpose)
    spec = given_columns(schema.options, schema.purpose)
    if not spec or "=" in spec:
        return False
    meanings = [_meaning(word, flag) for word in spec.split(",")]
    for meaning in MEANINGS:
        if meanings.count(meaning) > 1:
            raise InputError(f"{flag} names the {meaning} twice.")
    if len(meanings) > table.width:
        raise InputError(
            f"{flag} lists {len(meanings)} columns, but {table.name} has {table.width}."
        )
    has_index = bool(table.header) and is_index_name(schema.name_of(0))
    skipped = has_index and len(meanings) < table.width and meanings[0] not in (UNUSED, "id")
    if plain(spec.split(",")[-1]) == "items":
        meanings += ["item"] * (table.width - skipped - len(meanings))
    for at, meaning in enumerate(meanings, skipped):
        schema.assign(at, meaning, flag)
    return True


def given_names(spec: str | None, flag: str) -> dict[str, str]:
    """The role of each name in a flag such as `--columns user=reviewer`."""
    if not spec or "=" not in spec:
        return {}
    parts = [part.partition("=") for part in spec.split(",")]
    if not all(name for _, _, name in parts):
        raise InputError(f"{flag}: give every column by name (user=NAME), or all by position.")
    return {plain(name): _meaning(word, flag) for word, _, name in parts}


def name_variants(name: str) -> tuple[str, str]:
    """A flag may call the column `events.item` by its full name, or just `item`."""
    return plain(name), plain(name.rpartition(".")[2])


def check_names_exist(tables: Sequence[RawTable], spec: str | None, flag: str) -> None:
    names = {one for table in tables for name in table.header or () for one in name_variants(name)}
    for name in given_names(spec, flag).keys() - names:
        has = shown(", ".join(tables[0].header)) if tables[0].header else "no header"
        raise InputError(f"{flag}: no column {name!r} in {tables[0].name} ({has}).")


def names_in_flags(schema: Schema) -> NameHints:
    """Each name's role, and the flag that gives it. Those of --columns hold in every file."""
    options = schema.options
    own = columns_flag(schema.purpose), given_columns(options, schema.purpose)
    if own[0] != "--columns":
        check_names_exist([schema.table], own[1], own[0])
    names = {plain(name): ("context", "--context") for name in options.context_names or ()}
    for flag, spec in (("--columns", options.columns), own):
        names |= {name: (meaning, flag) for name, meaning in given_names(spec, flag).items()}
    names |= {plain(options.group): ("group", "--group")} if options.group else {}
    return names


def _meaning(word: str, flag: str) -> str:
    word = word.strip().lower()
    if word in ("-", "_", "", "skip"):
        return UNUSED
    meaning = word if word in MEANINGS else meant_by(word)
    if not meaning:
        raise InputError(f"{flag}: {shown(word)} is not one of {', '.join(MEANINGS)} or -.")
    return "rating" if meaning == "prediction" else meaning


NameHints = dict[str, tuple[str, str]]
"""For a name as `plain` writes it, its role and the reason for that."""
BY_FLAG, BY_ANOTHER_TABLE = -4, -2


class Claim(NamedTuple):
    """A column whose name suggests a role."""

    doubt: int
    """Of two columns that claim a role, the one with less doubt gets it."""
    at: int
    why: str


def claims_of(schema: Schema, hints: NameHints) -> dict[str, list[Claim]]:
    """For each role, the unassigned columns whose names suggest it, the surest first."""
    flagged, claims = names_in_flags(schema), dict[str, list[Claim]]()
    for at, name in enumerate(schema.table.header or ()):
        key, claim = plain(name), meaning_of(name)
        if flag := next((flagged[one] for one in name_variants(name) if one in flagged), None):
            (what, why), doubt = flag, BY_FLAG
        elif key in hints:
            (what, why), doubt = hints[key], BY_ANOTHER_TABLE
        elif claim:
            (what, doubt), why = claim, "its name"
            # `item_id` and `item` outrank a name such as `place_id`, which is then context.
            doubt = -1 if key in ("userid", "itemid") else 2 * doubt + (key != what)
            doubt = 0 if key in SIDES else doubt
        else:
            continue
        if what == "prediction":
            is_wanted = schema.purpose in ("sample", "submission")
            what, doubt = "rating", BY_ANOTHER_TABLE - 1 if is_wanted else 99
        if at not in schema.roles:
            claims.setdefault(what, []).append(Claim(doubt, at, why))
    return {what: sorted(rivals) for what, rivals in claims.items()}


def by_names(schema: Schema, hints: NameHints) -> None:
    """Assign each role to the column whose name suggests it most surely. A tie is refused."""
    columns, claims = schema.columns, claims_of(schema, hints)
    for what in (UNUSED, "context"):
        for claim in claims.pop(what, ()):
            schema.assign(claim.at, what, claim.why)
    for what, rivals in claims.items():
        rivals = [] if schema.has(what) else rivals
        if what == "time":
            rivals = [c for c in rivals if c.doubt < 0 or may_be_times(columns[c.at].examples)]
            # Beside a `date`, a `time` of 14 or 1430 is the time of day.
            dated = [c for c in rivals if c.doubt < 0 or looks_like_times(columns[c.at].examples)]
            rivals = dated or rivals
        best = [claim for claim in rivals if claim.doubt == rivals[0].doubt]
        if len(best) > 1 and what in SIDES:
            best = [
                c for c in best if schema.known.share(what, columns[c.at].examples) > 0.5
            ] or best
        if len(best) > 1:
            titles = " or ".join(schema.table.title(claim.at) for claim in best[:2])
            raise schema.unclear(f"whether {titles} is the {what}")
        if best:
            schema.assign(best[0].at, what, best[0].why)
    for at, name in enumerate(schema.table.header or ()):
        if at not in schema.roles and is_index_name(name) and not columns[at].is_blank:
            schema.assign(at, "index", "its name")


def is_unnamed(table: RawTable, options: ReadOptions) -> bool:
    """Whether it has no header, or one that only numbers the columns and that no flag uses."""
    specs = options.columns, options.test_columns, options.history_columns
    is_referred_to = any("=" in (spec or "") for spec in specs) or options.context_names
    if is_referred_to:
        return all(not name or name.isdigit() for name in table.header or ())
    return are_placeholders(table.header or ())


def hints_from_training(known: TrainingInfo) -> NameHints:
    return {name: (what, "the training file's name for it") for name, what in known.names.items()}


def named_columns(table: RawTable | None) -> dict[str, Cells]:
    columns = zip(table.header, table.columns, strict=True) if table and table.header else ()
    return {plain(name): cells for name, cells in columns if not is_index_name(name)}
