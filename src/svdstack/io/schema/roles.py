"""The roles that columns can have, and those that the flags and the header assign."""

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
from svdstack.io.formats import shown
from svdstack.io.formats.sniffing import LINES_ADVICE
from svdstack.io.id_columns import loosely
from svdstack.io.names import (
    are_placeholders,
    is_id_name,
    is_index_name,
    is_number,
    meaning_of,
    meant_by,
    plain,
)
from svdstack.io.numeric_columns import are_ratings, looks_like_times, may_be_times
from svdstack.io.options import Purpose, ReadOptions, columns_flag, given_columns
from svdstack.io.table import RawTable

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


class AssignedRole(NamedTuple):
    what: str
    why: str
    mark: str = ""
    """For an item column whose cells are lists, what separates the items."""
    pattern: str = ""
    """For a column whose cells have two halves, what captures them as `a` and `b`."""


@dataclass(frozen=True, eq=False)
class TrainingInfo:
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
    def of_model(
        users: IdMap, items: IdMap, layout: Layout, rows: Pairs | None = None
    ) -> TrainingInfo:
        names = {plain(name): "context" for name, _ in layout.context}
        names |= dict(zip(map(plain, layout.names), ("user", "item", "time"), strict=False))
        return TrainingInfo(users, items, layout, names, context=rows.context if rows else {})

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

    table: RawTable
    purpose: Purpose
    options: ReadOptions
    roles: dict[int, AssignedRole] = field(default_factory=dict)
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
        self.roles[at] = AssignedRole(what, why)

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


def looks_like_grid(table: RawTable) -> bool:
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


def by_position(schema: Schema) -> bool:
    """Give the roles that the table's own flag lists, if it lists any."""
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
        schema.give(at, meaning, flag)
    return True


def given_names(spec: str | None, flag: str) -> dict[str, str]:
    if not spec or "=" not in spec:
        return {}
    parts = [part.partition("=") for part in spec.split(",")]
    if not all(name for _, _, name in parts):
        raise InputError(f"{flag}: give every column by name (user=NAME), or all by position.")
    return {plain(name): _meaning(word, flag) for word, _, name in parts}


def name_variants(name: str) -> tuple[str, str]:
    """A flag may call the column `events.item` by either part's name."""
    return plain(name), plain(name.rpartition(".")[2])


def check_names_exist(tables: Sequence[RawTable], spec: str | None, flag: str) -> None:
    names = {one for table in tables for name in table.header or () for one in name_variants(name)}
    for name in given_names(spec, flag).keys() - names:
        has = shown(", ".join(tables[0].header)) if tables[0].header else "no header"
        raise InputError(f"{flag}: no column {name!r} in {tables[0].name} ({has}).")


def names_in_flags(schema: Schema) -> dict[str, tuple[str, str]]:
    """Each name's meaning, and the flag that gives it. Those of --columns hold in every file."""
    options: ReadOptions = schema.options
    own = columns_flag(schema.purpose), given_columns(options, schema.purpose)
    if own[0] != "--columns":
        check_names_exist([schema.table], own[1], own[0])
    names = {plain(name): ("context", "--context") for name in options.context_names or ()}
    for flag, spec in (("--columns", options.columns), own):
        names |= {name: (meaning, flag) for name, meaning in given_names(spec, flag).items()}
    return names


def _meaning(word: str, flag: str) -> str:
    word = word.strip().lower()
    if word in ("-", "_", "", "skip"):
        return UNUSED
    meaning = word if word in MEANINGS else meant_by(word)
    if not meaning:
        raise InputError(f"{flag}: {shown(word)} is not one of {', '.join(MEANINGS)} or -.")
    return "rating" if meaning == "prediction" else meaning


Told = Mapping[str, tuple[str, str]]
"""For a plain name, its meaning and the reason for that."""
BY_FLAG, BY_ANOTHER_TABLE = -4, -2
_FEW_WORDS = 40


class Claim(NamedTuple):
    doubt: int
    """Of two claims to a role, the lower wins."""
    at: int
    why: str


def claims_of(schema: Schema, told: Told) -> dict[str, list[Claim]]:
    """For each meaning, the free columns whose names claim it, the surest first."""
    flagged, claims = names_in_flags(schema), dict[str, list[Claim]]()
    for at, name in enumerate(schema.table.header or ()):
        key, claim = plain(name), meaning_of(name)
        if flag := next((flagged[one] for one in name_variants(name) if one in flagged), None):
            (what, why), doubt = flag, BY_FLAG
        elif key in told:
            (what, why), doubt = told[key], BY_ANOTHER_TABLE
        elif claim:
            (what, doubt), why = claim, "its name"
            # Beside `item_id` a `place_id` is context, and so it is beside `item`.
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


def by_names(schema: Schema, told: Told, known: TrainingInfo) -> None:
    columns, claims = schema.table.columns, claims_of(schema, told)
    for what in (UNUSED, "context"):
        for claim in claims.pop(what, ()):
            schema.give(claim.at, what, claim.why)
    for what, rivals in claims.items():
        rivals = [] if schema.has(what) else rivals
        if what == "time":
            rivals = [c for c in rivals if c.doubt < 0 or may_be_times(columns[c.at].examples)]
            # Beside a `date`, a `time` of 14 or 1430 is the time of day.
            dated = [c for c in rivals if c.doubt < 0 or looks_like_times(columns[c.at].examples)]
            rivals = dated or rivals
        best = [claim for claim in rivals if claim.doubt == rivals[0].doubt]
        if len(best) > 1 and what in SIDES:
            best = [c for c in best if known.share(what, columns[c.at].examples) > 0.5] or best
        if len(best) > 1:
            titles = " or ".join(schema.table.title(claim.at) for claim in best[:2])
            raise schema.unclear(f"whether {titles} is the {what}")
        if best:
            schema.give(best[0].at, what, best[0].why)
    for at, name in enumerate(schema.table.header or ()):
        if at not in schema.roles and is_index_name(name) and not columns[at].is_blank:
            schema.give(at, "index", "its name")


def is_unnamed(table: RawTable, options: ReadOptions) -> bool:
    """It has no header, or one that only numbers the columns and that no flag refers to."""
    specs = options.columns, options.test_columns, options.history_columns
    is_referred_to = any("=" in (spec or "") for spec in specs) or options.context_names
    if is_referred_to:
        return all(not name or name.isdigit() for name in table.header or ())
    return are_placeholders(table.header or ())


def told_by_training(known: TrainingInfo) -> Told:
    return {name: (what, "the training file's name for it") for name, what in known.names.items()}


def told_by_test(
    schema: Schema, test: RawTable | None, sample: RawTable | None, lists: bool
) -> Told:
    """What the test file and the sample say about the training file's columns."""
    flagged = names_in_flags(schema)
    ours = {n: cells for n, cells in named_columns(schema.table).items() if n not in flagged}
    asked, shape = named_columns(test or sample), named_columns(sample)
    ids = [plain(name) for name in schema.table.header or () if is_id_name(name)]
    told = _ids_of_lists(ours, ids, shape or asked) if lists else _ids_among_context(ours, ids)
    if schema.options.needs_ratings and not lists and not schema.options.train_ratings:
        told |= _target(ours, ids, asked, shape, has_test=test is not None)
    taken = {meaning for meaning, _ in flagged.values()}
    return {name: entry for name, entry in told.items() if entry[0] not in taken}


def named_columns(table: RawTable | None) -> dict[str, Cells]:
    columns = zip(table.header, table.columns, strict=True) if table and table.header else ()
    return {plain(name): cells for name, cells in columns if not is_index_name(name)}


def _ids_of_lists(
    ours: Mapping[str, Cells], ids: Sequence[str], shape: Mapping[str, Cells]
) -> dict[str, tuple[str, str]]:
    """The lists are for the sample's first column, and its others are named after the item."""
    key, *others = list(shape) or [""]
    told = {}
    is_id = key in ids or meant_by(key) in ("user", "")
    if key in ours and is_id and meant_by(key) != "item" and not ours[key].is_unique:
        told[key] = "user", "the lists are for these"
    stems = {name.rstrip("0123456789").removesuffix("list").removesuffix("s") for name in others}
    items = [name for name in ours if name in stems and meant_by(name) in ("item", "")]
    if len(items) == 1 and len(stems) == 1 and items != [key]:
        told[items[0]] = "item", "the lists are named after it"
    return told if all(len({*ours[name].examples}) > 2 for name in told) else {}


def _ids_among_context(ours: Mapping[str, Cells], ids: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Beside `question_id`, a `course` with a few words is not the item."""
    unclaimed = [name for name in ids if name in ours and not meaning_of(name)]
    for side in SIDES:
        claims = [name for name in ours if meant_by(name) == side]
        if len(claims) == len(unclaimed) == 1 and claims[0] not in (side, *ids):
            words, codes = ours[claims[0]], ours[unclaimed[0]]
            are_words = not any(map(str.isdigit, "".join(words.examples)))
            is_few = 3 * len(words.distinct) < min(len(codes.distinct), _FEW_WORDS)
            if are_words and is_few and not codes.is_unique:
                return {unclaimed[0]: (side, "its name, beside a column of a few words")}
    return {}


def _target(
    ours: Mapping[str, Cells],
    id_names: Sequence[str],
    asked: Mapping[str, Cells],
    sample: Mapping[str, Cells],
    *,
    has_test: bool,
) -> dict[str, tuple[str, str]]:
    """The column that the sample names, or else the one that the test file lacks."""
    meanings = {name: meaning_of(name) or ("", 0) for name in ours}
    lacked = [
        name
        for name, cells in ours.items()
        if meanings[name][0] in ("", "rating", "prediction")
        and name not in id_names
        and are_ratings(cells.examples)
    ]
    if len(in_sample := [name for name in lacked if name in sample]) > 1 and has_test:
        in_sample = [name for name in in_sample if name not in asked or asked[name].is_constant]
    if len(in_sample) == 1 and (has_test or sample[in_sample[0]].is_constant):
        return {in_sample[0]: ("rating", "the sample names it")}
    lacked = [name for name in lacked if name not in asked or asked[name].is_constant]
    # A column that is always the same in the test file may be filler, or a sparse flag.
    absent = [n for n in lacked if n not in asked or not are_ratings(asked[n].examples)]
    lacked = absent or lacked
    # A test file may hold its answers. But a rating that is fixed for each item describes it.
    named = [name for name in ours if meanings[name][0] == "rating"]
    ids = [ours[name] for name in ours if meanings[name][0] in SIDES or name in id_names]
    answers = [n for n in named if n in lacked or not any(map(ours[n].follows, ids))]
    if answers:
        lacked = [name for name in lacked if name in answers]
        surest = min(meanings[name][1] for name in answers)
        if surest == 0 and not {"target", "label", "y"} & {*lacked}:
            return {}
    if len(lacked) == 1 and ours.keys() & asked.keys():
        return {lacked[0]: ("rating", "the test file lacks it")}
    return {}
