"""Finding where a sample wants the candidates' order: as items, as ranks or as scores."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from svdstack.arrays import Codes
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.repeats import among, pair_keys
from svdstack.data.text import as_floats
from svdstack.errors import InputError
from svdstack.io.candidates import GivenCandidates
from svdstack.io.cells import Positions
from svdstack.io.formats import Text, shown
from svdstack.io.matching import match_rows
from svdstack.io.names import is_id_name, is_rank_name, plain
from svdstack.io.notes import Note, notes_on
from svdstack.io.options import ReadOptions
from svdstack.io.rows import ParsedRows, read_rows
from svdstack.io.schema import resolve
from svdstack.io.schema.of_lists import explode_with_rows
from svdstack.io.schema.roles import Schema, TrainingInfo, named_columns
from svdstack.io.submission import template_of
from svdstack.io.submission.lists import ListTemplate, lists_like, plain_lists
from svdstack.io.submission.orders import (
    NumberGaps,
    OrderTemplate,
    first_rank_of,
    rank_texts,
    score_texts,
)
from svdstack.io.table import RawTable
from svdstack.io.test_set import users_of_sample
from svdstack.io.writing import id_text


def order_template(
    given: GivenCandidates, sample: RawTable | None, length: int
) -> tuple[OrderTemplate, list[Note]]:
    """The sample's layout, or else each group's id and all its items. `length` is the metric's."""
    ids, numbers = given.in_file_order
    if sample is None:
        sizes = np.bincount(numbers[given.entry_of_row]).astype(np.int32)
        layout, notes = plain_lists(
            id_text(ids), given.items.texts(), int(sizes.max()), sizes, given.column or "user"
        )
        return _of_items(given, layout), [*notes]
    own = given.entries.schema
    options = replace(own.options, ignore_times=True, group=given.column or own.options.group)
    names = {name: what for name, what in own.names.items() if what == "item" or not given.column}
    groups = IdMap(pd.Index(ids, dtype="str"))
    events = own.known.events
    by_group = TrainingInfo(groups, given.items, names=names, events=events, has_candidates=True)
    entries = replace(given.entries, ids={**given.entries.ids, "user": ids[numbers]})
    known = by_group
    if sample.header and plain(given.column) not in named_columns(sample):
        entries, known = given.entries, replace(by_group, users=given.users, names=own.names)
    has_row_each = len(sample) > len(ids) or len(sample) == len(entries)
    if has_row_each and (found := _rows_with_numbers(sample, options, known, entries)):
        return _with_numbers_in_rows(given, *found)
    schema = resolve(sample, "sample", options, replace(by_group, list_length=length))
    return _with_lists(given, schema, length), notes_on(schema)


def _rows_with_numbers(
    sample: RawTable, options: ReadOptions, known: TrainingInfo, entries: ParsedRows
) -> tuple[ParsedRows, Positions] | None:
    """The sample's rows and the entry of each, if it has a rank or a score for each candidate."""
    has_ids = True
    try:
        rows = read_rows(resolve(sample, "sample", options, known), known)
        has_ids = "item" in rows.ids or "user" in rows.ids
        return rows, match_rows(rows, entries)
    except InputError:
        if has_ids:  # They may be places in lists, with any items for filler.
            return None
        raise


def _with_numbers_in_rows(
    given: GivenCandidates, rows: ParsedRows, entries: Positions
) -> tuple[OrderTemplate, list[Note]]:
    schema, numbers = rows.schema, given.in_file_order[1]
    places = [at for at in schema.free() if is_rank_name(schema.name_of(at))]
    places, ranks, first_rank = sorted([*schema.all_of("rating", "rank"), *places]), list[int](), 1
    for at in places:
        name, role = schema.name_of(at), schema.roles.get(at)
        first = first_rank_of(as_floats(schema.columns[at].text()), numbers[entries])
        is_score = "score" in plain(name) or (role and "--" in role.why)
        if is_rank_name(name) or (role and role.what == "rank"):
            ranks, first_rank = [*ranks, at], 1 if first is None else first
        elif first is not None and not is_score and len(entries) > len(given.groups):
            raise schema.unclear(f"whether {schema.table.title(at)} is a rank or a score")
    text, gaps, _ = template_of(schema, {at: "int64" if at in ranks else "double" for at in places})
    row, column = np.divmod(gaps, len(places))
    of_gaps = np.argsort(np.argsort(numbers, kind="stable"))[entries[row]].astype(np.int32)
    layout = NumberGaps(text, of_gaps, ~np.isin(places, ranks)[column], first_rank)
    return _of_numbers(given, layout), notes_on(schema, rows.description)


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
    flat, rows = explode_with_rows(sample)
    counts = np.bincount(owners[rows], minlength=len(ids)).astype(np.int32)
    if (texts := _numbers_in_lists(given, flat, owners[rows], counts)) is not None:
        layout, _ = lists_like(sample, owners, texts, len(texts), counts)
        return _of_numbers(given, replace(layout, style=replace(layout.style, quoting="")))
    sizes = np.bincount(numbers[given.entry_of_row]).astype(np.int32)
    if counts.max() > length or counts.max() >= sizes.max():  # The sample lists them all.
        length = int(max(sizes.max(), counts.max()))
    if table.header and len(sample.all_of("item")) > 1:
        length = len(sample.all_of("item"))
    layout, _ = lists_like(sample, owners, given.items.texts(), length, sizes.clip(max=length))
    return _of_items(given, layout)


def _numbers_in_lists(
    given: GivenCandidates, flat: Schema, owners: Codes, counts: Codes
) -> Text | None:
    """The text for each place, if the sample's lists hold ranks or scores and not items.

    `flat` has a row for each member of those lists, and `owners` has its group.
    """
    (ids, numbers), at = given.in_file_order, flat.at("item")
    if at is None or counts.max() < 2 or flat.known.names.get(plain(name := flat.name_of(at))):
        return None
    codes = given.items.encode(flat.columns[at].categorical())
    own = np.sort(pair_keys(numbers[given.entry_of_row], given.pairs.items))
    values, is_named = as_floats(flat.columns[at].text()), "item" in plain(name)
    if is_named or is_id_name(name.removesuffix("s")) or among(pair_keys(owners, codes), own).all():
        return None
    first = None if "score" in plain(name) else first_rank_of(values, owners)
    are_scores = "score" in plain(name) or (values % 1 > 0).any() or np.ptp(values) == 0
    if first is None and not (are_scores and np.isfinite(values).all()):
        return None
    if len(wrong := np.flatnonzero(counts != np.bincount(numbers))):
        if not np.ptp(counts) and (codes != UNKNOWN).all():  # K items, as filler.
            return None
        raise InputError(
            f"{flat.table.name} seems to hold ranks or scores, and has {counts[wrong[0]]} for "
            f"{shown(ids[wrong[0]])}, which has {np.sum(numbers == wrong[0])} candidates."
        )
    return score_texts(counts.max()) if first is None else rank_texts(counts.max(), first)


def _of_numbers(given: GivenCandidates, layout: ListTemplate | NumberGaps) -> OrderTemplate:
    """Writes a rank or a score for every entry of the table, repeats included."""
    groups = given.in_file_order[1]
    entries = np.argsort(groups, kind="stable")
    return OrderTemplate(groups[entries], given.row_of_entry[entries].astype(np.int32), layout)


def _of_items(given: GivenCandidates, layout: ListTemplate) -> OrderTemplate:
    """Writes each group's distinct items."""
    groups = given.in_file_order[1][given.entry_of_row]
    rows = np.argsort(groups, kind="stable").astype(np.int32)
    return OrderTemplate(groups[rows], rows, layout, given.pairs.items[rows])
