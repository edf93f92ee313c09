"""A --candidates file with each user's or group's own items, to be put in order."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from svdstack.arrays import Codes, Floats
from svdstack.data.candidates import run_starts
from svdstack.data.ids import IdMap
from svdstack.data.interactions import Pairs
from svdstack.data.runs import run_numbers
from svdstack.data.times import TEST_TIME, places_within
from svdstack.errors import InputError
from svdstack.features.target_encoding import CrossKeys
from svdstack.io.cells import Positions
from svdstack.io.context_checks import context_like
from svdstack.io.formats import shown
from svdstack.io.id_columns import original_spelling
from svdstack.io.rows import ParsedRows, read_keys, read_rows
from svdstack.io.schema.groups import check_no_column_is_guessed
from svdstack.io.schema.roles import Schema, TrainingInfo


@dataclass(frozen=True, eq=False)
class GivenCandidates:
    """A table's candidates. An *entry* is one as the table has it, and a *row* a distinct one."""

    entries: ParsedRows
    users: IdMap
    items: IdMap
    """The known ids, followed by those that only the table has."""
    groups: IdMap
    """The groups' ids, or the users' if there are no groups, in the order of `pairs`."""
    pairs: Pairs
    """The rows, group by group, in an order that does not depend on the table's."""
    entry_of_row: Positions
    row_of_entry: Positions

    @property
    def column(self) -> str:
        """The name of the groups' column, or "" if the users stand for them."""
        at = self.entries.schema.at("group")
        return "" if at is None else self.entries.schema.name_of(at) or "group"

    @property
    def group_of_row(self) -> Codes:
        assert self.pairs.groups is not None
        return self.pairs.groups

    @cached_property
    def in_file_order(self) -> tuple[pd.Categorical, Codes]:
        """The groups' ids as the table spells and orders them, and each entry's index into them."""
        what = "group" if "group" in self.entries.ids else "user"
        ids = original_spelling(read_keys(self.entries.schema)[what], self.entries.ids[what])
        numbers = pd.factorize(self.group_of_row[self.row_of_entry])[0].astype(np.int32)
        return ids[np.unique(numbers, return_index=True)[1]], numbers

    def ranked(self, scores: Floats) -> pd.DataFrame:
        order = np.lexsort((-scores, self.in_file_order[1][self.entry_of_row]))
        pairs, groups = self.pairs.take(order), self.group_of_row[order]
        columns = {
            "group": self.groups.decode(groups),
            "user": self.users.decode(pairs.users),
            "item": self.items.decode(pairs.items),
        }
        return pd.DataFrame(columns).assign(
            rank=places_within(groups) + 1, score=scores[order].astype(np.float64)
        )


def read_candidates(schema: Schema, known: TrainingInfo, *, logged: bool) -> GivenCandidates:
    """Read the table. Its times and context are kept only if the training rows were `logged`."""
    check_no_column_is_guessed(schema)
    rows, column = read_rows(schema, known), schema.options.group or known.layout.group
    if column and not schema.has("group"):
        raise InputError(f"{rows.name} has no column {shown(column)} to tell its groups apart.")
    users = known.users.extend_sorted(rows.users.categories)
    items = known.items.extend_sorted(rows.items.categories)
    named = rows.ids.get("group", rows.users)
    groups = IdMap().extend_sorted(named.categories)
    codes = groups.encode(named)
    pairs = Pairs(users.encode(rows.users), items.encode(rows.items))
    if logged:
        times = rows.times if known.layout.moment is not None else None
        if known.layout.time_format == "order":
            times = np.full(len(rows), TEST_TIME)
        pairs = replace(pairs, times=times, context=context_like(rows.context, known, len(rows)))
    firsts, row_of_entry = distinct_candidates(pairs.in_groups(codes), items)
    pairs, codes = pairs.take(firsts), codes[firsts]
    starts = run_starts(pairs.users, codes)
    if len(shared := np.flatnonzero(pd.Index(codes[starts[:-1]]).duplicated())):
        group = groups.labels[codes[starts[shared[0]]]]
        raise InputError(
            f"{rows.name}: the group {shown(group)} has the rows of several users. Give each "
            "user's group an id of its own."
        )
    groups, pairs = IdMap(groups.decode(codes[starts[:-1]])), pairs.in_groups(run_numbers(starts))
    return GivenCandidates(rows, users, items, groups, pairs, firsts, row_of_entry)


def distinct_candidates(pairs: Pairs, items: IdMap) -> tuple[Positions, Positions]:
    """The earliest row of each item in each group, and each row's place among those.

    They are in order of user, group and a hash of the item's id, so that no tie goes by a file.
    """
    context = CrossKeys(pairs).of(tuple(name for name, c in pairs.context.items() if c.is_read))
    keys = context, pairs.times, items.hashes[pairs.items], pairs.groups, pairs.users
    order = np.lexsort([key for key in keys if key is not None])
    groups = None if pairs.groups is None else pairs.groups[order]
    starts = run_starts(pairs.users[order], groups, pairs.items[order])
    places = np.empty(len(order), np.intp)
    places[order] = run_numbers(starts)
    return order[starts[:-1]], places
