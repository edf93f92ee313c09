"""Tables of groups of shown items: whose each group is, and which of its items were chosen."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.arrays import Mask
from svdstack.data.ids import IdMap
from svdstack.data.repeats import among, pair_keys
from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.formats import shown
from svdstack.io.id_columns import match_spelling, split_cells
from svdstack.io.numeric_columns import are_labels
from svdstack.io.schema.of_lists import explode_lists, explode_with_rows, find_list_mark
from svdstack.io.schema.roles import PREDICTIONS, UNUSED, AssignedRole, Schema

_LABELS, _USERS = "whether the item was chosen", "with no column of users, each group is one"
ADDED_COLUMNS = _LABELS, _USERS
"""The reasons for the columns that are added here, which the file itself lacks."""
_WITH_A_LABEL = r"^(?P<item>.+)-(?P<label>[01])$"


def with_users_for_groups(schema: Schema) -> Schema:
    """Let the groups stand for users: in a table of predictions, or in one that names none."""
    if (at := schema.at("group")) is None:
        return schema
    if schema.purpose in PREDICTIONS:
        for user in schema.all_of("user"):
            schema.assign(user, UNUSED, "a list is for a group")
        schema.assign(at, "user", schema.roles[at].why)
    if schema.has("user"):
        return schema
    return schema.with_column(schema.columns[at], "user", _USERS, schema.name_of(at))


def check_no_column_is_guessed(schema: Schema) -> None:
    """Refuse candidates with unnamed spare columns, of which any may be a history or a group."""
    if not schema.table.header and schema.free() and not schema.certain:
        raise schema.unclear("which columns hold the candidates and their groups")


def with_a_row_each(schema: Schema, n_known_users: int) -> Schema:
    """`explode_lists`, with labels from the chosen items or from cells such as `N31-1 N7-0`."""
    at = schema.at("chosen")
    if at is None:
        flat = explode_lists(schema, n_known_users)
        return _split_labels(flat) if schema.known.has_candidates and schema.has_lists else flat
    cells, table = schema.columns[at], schema.table
    if not schema.has_lists and not cells.is_list and are_labels(cells.examples):
        return replace(schema, roles=schema.roles | {at: AssignedRole("rating", "its values")})
    mark = schema.roles[schema.all_of("item")[-1]].mark or find_list_mark(schema, at)
    chosen = split_cells(cells, mark) if mark and not cells.is_list else cells
    flat, rows = explode_with_rows(schema, n_known_users)
    ids, items = IdMap().extend(flat.columns[flat.all_of("item")[0]].categorical())
    named = match_spelling(chosen.members.categorical(), ids, "item", table.name)
    offered = pair_keys(rows.astype(np.int32), items)
    wanted = pair_keys(chosen.rows.astype(np.int32), ids.encode(named))
    labels = among(offered, np.sort(wanted))
    if schema.purpose == "train":
        _check_were_shown(schema, named, among(wanted, np.sort(offered[labels])))
    return flat.with_column(Cells(pa.array(labels.astype(np.int8))), "rating", _LABELS)


def _check_were_shown(schema: Schema, chosen: pd.Categorical, were_shown: Mask) -> None:
    """Refuse chosen items of which most were never shown. One id, such as -1, may mean none."""
    distinct = pd.Index(chosen.unique()).drop("", errors="ignore")
    stray = distinct[~distinct.isin(chosen[were_shown].unique())]
    if 2 * len(stray) > len(distinct):
        raise InputError(
            f"{schema.table.name}: {len(stray):,} of the {len(distinct):,} items of "
            f"{schema.table.title(schema.all_of('chosen')[0])}, such as {shown(stray[0])}, are not "
            "among those shown in their rows. If it holds a 0 or 1 for each, give it as rating=."
        )


def _split_labels(flat: Schema) -> Schema:
    """Take `-1` and `-0` off the items, if all end so and both occur."""
    at = flat.all_of("item")[0]
    if flat.has("rating") or flat.columns[at].holds_numbers:
        return flat
    texts, codes = flat.columns[at].encoded()
    found = pc.extract_regex(texts, _WITH_A_LABEL)
    if found.null_count or len(pc.unique(found.field("label"))) < 2:
        return flat
    items, labels = (Cells.of(found.field(part)).take(codes) for part in ("item", "label"))
    columns = [items if n == at else cells for n, cells in enumerate(flat.columns)]
    flat = replace(flat, table=replace(flat.table, columns=columns))
    return flat.with_column(labels, "rating", _LABELS)
