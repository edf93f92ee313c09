"""A --candidates file with each user's or group's own items, and the layout for their order."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from svdstack.arrays import Codes, Floats
from svdstack.data.candidates import run_starts
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Pairs
from svdstack.data.repeats import among, pair_keys
from svdstack.data.text import as_floats
from svdstack.data.times import TEST_TIME, places_within
from svdstack.errors import InputError
from svdstack.features.target_encoding import CrossKeys
from svdstack.io.cells import Positions
from svdstack.io.context_checks import context_like
from svdstack.io.formats import Text, shown
from svdstack.io.id_columns import original_spelling
from svdstack.io.names import is_rank_name, plain
from svdstack.io.rows import Note, ParsedRows, describe, explain, read_keys, read_rows
from svdstack.io.schema import resolve
from svdstack.io.schema.of_lists import explode_lists
from svdstack.io.schema.roles import Schema, TrainingInfo, named_columns
from svdstack.io.submission import template_of
from svdstack.io.submission.lists import ListTemplate, lists_like, plain_lists
from svdstack.io.submission.orders import Numbering, OrderTemplate, first_rank_of, place_texts
from svdstack.io.table import RawTable
from svdstack.io.test_set import match_rows, users_of_sample
from svdstack.io.writing import id_text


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
        return "".join(map(self.entries.schema.name_of, self.entries.schema.all_of("group")))

    @property
    def group_of_row(self) -> Codes:
        assert self.pairs.groups is not None
        return self.pairs.groups

    @cached_property
    def in_file_order(self) -> tuple[pd.Categorical, Codes]:
        """The groups' ids as the table spells and orders them, and each entry's place there."""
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
    """They keep their times and context only if the training rows were `logged` with such."""
    rows, column = read_rows(schema, known), schema.options.group or known.layout.group
    if column and not schema.has("group"):
        raise InputError(f"{rows.name} has no column {shown(column)} to tell its groups apart.")
    users = known.users.extend_sorted(rows.users.categories)
    items = known.items.extend_sorted(rows.items.categories)
    named = rows.ids.get("group", rows.users)
    groups = IdMap().extend_sorted(named.categories)
    pairs = Pairs(users.encode(rows.users), items.encode(rows.items))
    if logged:
        times = rows.times if known.layout.moment is not None else None
        if known.layout.time_format == "order":
            times = np.full(len(rows), TEST_TIME)
        pairs = replace(pairs, times=times, context=context_like(rows.context, known, len(rows)))
    firsts, row_of_entry = distinct_candidates(pairs.in_groups(groups.encode(named)), items)
    pairs, codes = pairs.take(firsts), groups.encode(named)[firsts]
    starts = run_starts(pairs.users, codes)
    if len(shared := np.flatnonzero(pd.Index(codes[starts[:-1]]).duplicated())):
        group = groups.labels[codes[starts[shared[0]]]]
        raise InputError(f"{rows.name}: the group {shown(group)} has the rows of several users.")
    numbers = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    groups = IdMap(groups.decode(codes[starts[:-1]]))
    return GivenCandidates(
        rows, users, items, groups, pairs.in_groups(numbers), firsts, row_of_entry
    )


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
    places[order] = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    return order[starts[:-1]], places


def order_template(
    given: GivenCandidates, sample: RawTable | None, length: int
) -> tuple[OrderTemplate, list[Note]]:
    """The sample's layout, or else each group's id and all its items. `length` is the metric's."""
    ids, numbers = given.in_file_order
    if sample is None:
        sizes = np.bincount(numbers[given.entry_of_row]).astype(np.int32)
        layout, notes = plain_lists(
            id_text(ids), _texts(given.items), int(sizes.max()), sizes, given.column or "user"
        )
        return _of_items(given, layout), [*notes]
    own = given.entries.schema
    options = replace(own.options, ignore_times=True, group=given.column or own.options.group)
    names = {name: what for name, what in own.names.items() if what == "item" or not given.column}
    keyed = TrainingInfo(IdMap(pd.Index(ids, dtype="str")), given.items, names=names, orders=True)
    if len(sample) == len(given.entries):
        entries, known = given.entries, TrainingInfo(given.users, given.items, names=own.names)
        if plain(given.column) in named_columns(sample):
            entries, known = replace(entries, ids={**entries.ids, "user": ids[numbers]}), keyed
        with suppress(InputError):  # Then it has no number for each candidate, and may be lists.
            return _with_a_number_each(given, entries, resolve(sample, "sample", options, known))
    schema = resolve(sample, "sample", options, replace(keyed, list_length=length))
    return _with_lists(given, schema, length), [describe(schema), explain(schema, describe(schema))]


def _with_a_number_each(
    given: GivenCandidates, entries: ParsedRows, schema: Schema
) -> tuple[OrderTemplate, list[Note]]:
    """The layout with a row for each candidate, and a rank, a score or both."""
    rows, numbers = read_rows(schema, schema.known), given.in_file_order[1]
    found, order = match_rows(rows, entries), np.argsort(numbers, kind="stable")
    ranks = [at for at in schema.free() if is_rank_name(schema.name_of(at))]
    places, first_rank = sorted([*schema.all_of("rating", "rank"), *ranks]), 1
    for at in places:
        first = first_rank_of(as_floats(schema.columns[at].text()), numbers[found])
        if first is not None or is_rank_name(schema.name_of(at)):
            ranks, first_rank = [*ranks, at], 1 if first is None else first
    types = {at: "int64" if at in ranks else "double" for at in places}
    text, gaps, _ = template_of(schema, types)
    row, column = np.divmod(gaps, len(places))
    of_gaps = np.argsort(order)[found[row]].astype(np.int32)
    layout = Numbering(text, of_gaps, ~np.isin(places, ranks)[column], first_rank)
    template = OrderTemplate(numbers[order], given.row_of_entry[order].astype(np.int32), layout)
    return template, [rows.description, explain(schema, rows.description)]


def _with_lists(given: GivenCandidates, sample: Schema, length: int) -> OrderTemplate:
    """The layouts with a list for each group: of its items, or of their ranks or scores."""
    (ids, numbers), table = given.in_file_order, sample.table
    named = users_of_sample(sample, None, ids, sample.known.users)
    owners = sample.known.users.encode(named)
    if (owners == UNKNOWN).any():
        raise InputError(
            f"{table.name} has a row for {shown(named[owners.argmin()])}, which has no candidates "
            f"in {given.entries.name}. If the lists are for groups, name their column with --group."
        )
    if len(lacking := np.setdiff1d(np.arange(len(ids)), owners)):
        raise InputError(
            f"{table.name} has no row for {len(lacking):,} of the groups of {given.entries.name}. "
            f"The first is {shown(ids[lacking[0]])}."
        )
    flat = explode_lists(replace(sample, table=replace(table, source_rows=None)))
    theirs = owners if flat.table.source_rows is None else owners[flat.table.source_rows]
    listed, counts = flat.cells("item"), np.bincount(theirs, minlength=len(ids))
    sizes = np.bincount(numbers[given.entry_of_row]).astype(np.int32)
    if listed is not None and np.array_equal(counts, np.bincount(numbers)) and counts.max() > 1:
        own = np.sort(pair_keys(numbers[given.entry_of_row], given.pairs.items))
        are_own = among(pair_keys(theirs, given.items.encode(listed.categorical())), own)
        values = as_floats(listed.text())
        first = first_rank_of(values, theirs)
        are_scores = np.isfinite(values).all() and ((values % 1).any() or not np.ptp(values))
        if not are_own.all() and (first is not None or are_scores):
            longest, order = int(counts.max()), np.argsort(numbers, kind="stable")
            texts = place_texts(longest, first or 0)[longest * (first is None) :][:longest]
            layout, _ = lists_like(sample, owners, texts, longest, counts.astype(np.int32))
            return OrderTemplate(numbers[order], given.row_of_entry[order].astype(np.int32), layout)
    if counts.max() > length or counts.max() >= sizes.max():  # The sample lists them all.
        length = int(sizes.max())
    if table.header and len(sample.all_of("item")) > 1:
        length = len(sample.all_of("item"))
    layout, _ = lists_like(sample, owners, _texts(given.items), length, sizes.clip(max=length))
    return _of_items(given, layout)


def _of_items(given: GivenCandidates, layout: ListTemplate) -> OrderTemplate:
    groups = given.in_file_order[1][given.entry_of_row]
    rows = np.argsort(groups, kind="stable").astype(np.int32)
    return OrderTemplate(groups[rows], rows, layout, given.pairs.items[rows])


def _texts(items: IdMap) -> Text:
    return pa.array(items.labels.to_numpy(object), pa.string())
