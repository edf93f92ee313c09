"""A file that names users, and may give each some items: a test file, a sample or a submission."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from svdstack.errors import InputError
from svdstack.features.ids import Codes, IdMap
from svdstack.features.ratings import Pairs
from svdstack.features.repeats import distinct_pairs
from svdstack.io.column_flags import by_position, check_names_exist, given_names
from svdstack.io.columns import claims_of, find_columns
from svdstack.io.formats.lists import as_pairs
from svdstack.io.formats.sheet import NoRowsError, Sheet, shown
from svdstack.io.formats.sources import Source, open_with_lists
from svdstack.io.id_column import IdColumn, check_id_text, check_labels
from svdstack.io.names import is_index_name
from svdstack.io.options import ReadOptions, Role, columns_flag, given_columns
from svdstack.io.table import Table, read_table
from svdstack.plurals import counted


@dataclass(frozen=True, eq=False)
class ListFile:
    sheet: Sheet
    users: pd.Categorical
    """Of each row, also where it has no item."""
    pairs: Table | None
    """A row for each item, in the file's order. None if it only names users."""
    description: str

    @property
    def name(self) -> str:
        return self.sheet.name

    def user_codes(self, known: IdMap) -> tuple[IdMap, Codes]:
        """The map with any new users, and each row's user."""
        users: Any = self.users
        if self.sheet.kinds.get(0) == "number" and (self.sheet.list_mark or self.pairs is None):
            users = pd.Categorical.from_codes(users.codes, known.with_zeros(users.categories))
        elif self.pairs and not self.sheet.list_mark:
            users = self.pairs.with_zeros(known, IdMap()).users
        return known.extend(users)

    def positives(self, users: IdMap, items: IdMap, liked_from: float | None) -> Pairs:
        """Its distinct pairs, less those rated too low or marked 0. New ids get the last codes."""
        assert self.pairs is not None
        table = self.pairs.with_zeros(users, items)
        pairs, values = (
            Pairs(users.extend(table.users)[1], items.extend(table.items)[1]),
            table.ratings,
        )
        if values is not None and self.has_labels:
            pairs = pairs.take(values == 1)
        elif values is not None and liked_from is not None:
            pairs = pairs.take(values >= np.float32(liked_from))
        elif values is not None and (values > 0).any():
            pairs = pairs.take(~(values <= 0))
        return distinct_pairs(pairs)

    @property
    def has_labels(self) -> bool:
        """Whether each pair is marked as true or false."""
        values = self.pairs.ratings if self.pairs else None
        return values is not None and np.array_equal(np.unique(values), [0, 1])


def read_list_file(
    source: Source, role: Role, options: ReadOptions, names: Mapping[str, str] | None = None
) -> ListFile:
    """`names` says what the training file's header stands for."""
    options, names = replace(options, implicit=True), names or {}
    sheet = open_with_lists(source, role, options)
    if not sheet.list_mark and _has_items(sheet, role, options, names):
        table = read_table(sheet, "test", _for_pairs(options, role), names)
        return ListFile(sheet, table.users, table, table.description)
    at = 0 if sheet.list_mark else _user_column(sheet, role, options, names)
    users, pairs = _read_users(sheet, at), None
    if sheet.list_mark:
        with suppress(NoRowsError):
            pairs = read_table(as_pairs(sheet), "test")
    where = shown(sheet.header[at]) if sheet.header else f"column {at + 1}"
    listed = f", then {counted(len(pairs), 'item')} in all" if pairs else ""
    said = f"{sheet.name}: {counted(len(users), 'row')}; {sheet.form}; user = {where}{listed}"
    return ListFile(sheet, users, pairs, said)


def _for_pairs(options: ReadOptions, role: Role) -> ReadOptions:
    """Here no file needs a rating, and so each is read as a test file is."""
    return replace(options, test_columns=given_columns(options, role))


def _has_items(sheet: Sheet, role: Role, options: ReadOptions, names: Mapping[str, str]) -> bool:
    claims = claims_of(sheet.header or (), names)
    if sheet.width == 1 and not claims.keys() & {"user_item", "item_user"}:
        return False
    try:
        columns = find_columns(sheet, "test", _for_pairs(options, role), names)
    except InputError:
        if "item" in claims:
            raise
        return False
    return bool(columns.compound) or any(sheet.sample[columns.at["item"]])


def _user_column(sheet: Sheet, role: Role, options: ReadOptions, names: Mapping[str, str]) -> int:
    flag, spec = columns_flag(role), given_columns(options, role)
    if spec and "=" not in spec:
        found = by_position(sheet, spec, flag).get("user")
    else:
        check_names_exist(sheet, spec, role)
        claims = claims_of(sheet.header or (), {**names, **given_names(spec, flag)})
        header = sheet.header or ["unknown"] * sheet.width
        named = [at for at, name in enumerate(header) if not is_index_name(name)]
        first = named[0] if 0 < len(named) <= 2 and "item" not in claims else None
        found = claims["user"][0][1] if "user" in claims else first
    if found is None:
        raise InputError(
            f"{sheet.name}: cannot tell which column holds the users. Say what the columns hold, "
            f"such as {flag} user,- or {flag} user,items."
        )
    return found


def _read_users(sheet: Sheet, at: int) -> pd.Categorical:
    column = IdColumn()
    for batch in sheet.batches():
        check_id_text(batch, "user", batch.column(at))
        column.add(batch.column(at))
    users = column.finish()
    check_labels(sheet.name, users)
    return users
