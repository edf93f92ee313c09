"""A --candidates file of items alone: the only ones that any list may hold."""

from dataclasses import replace

import numpy as np
import pandas as pd

from svdstack.data.ids import UNKNOWN
from svdstack.errors import InputError, counted
from svdstack.io.competition import Competition
from svdstack.io.formats import shown
from svdstack.io.id_columns import match_spelling, read_ids
from svdstack.io.names import is_index_name
from svdstack.io.notes import Note, notes_on
from svdstack.io.options import ReadOptions
from svdstack.io.schema.of_lists import find_list_mark
from svdstack.io.schema.roles import OWNER_ROLES, Schema, claims_of, hints_from_training
from svdstack.io.table import RawTable
from svdstack.io.training_set import TrainingSet


def column_of_items(table: RawTable, options: ReadOptions) -> int | None:
    """The column of items, if the table has them alone and not for each user or group."""
    schema = Schema(table, "test", options)
    filled = [at for at in schema.free() if not (table.header and is_index_name(table.header[at]))]
    claims = claims_of(schema, {})
    if len(filled) == 1:
        return filled[0]
    if "item" not in claims or claims.keys() & {*OWNER_ROLES, "group"}:
        return None
    cells = table.columns[at := claims["item"][0].at]
    if cells.is_list or find_list_mark(schema, at):
        return None
    rows = pd.DataFrame({n: table.columns[n].categorical().codes for n in filled})
    return at if rows.drop_duplicates()[at].is_unique else None


def with_allowed_items(
    data: Competition, table: RawTable, at: int, training: TrainingSet
) -> tuple[Competition, list[Note]]:
    """Add the items of the column `at`, which may be new, as the only ones that lists hold."""
    schema = Schema(table, "test", training.options, training.known)
    claims = claims_of(schema, hints_from_training(training.known))
    for claim in claims.get("user", ()):
        if claim.at == at:
            raise InputError(f"{table.name} holds users, and not candidates. Give it as --test.")
        raise InputError(
            f"{table.name} seems to have each user's own candidates. If so, give --test-columns "
            f"user={schema.name_of(claim.at)}. If its items are for everybody, drop that column."
        )
    schema.assign(at, "item", "the candidates")
    named = match_spelling(
        read_ids(table.columns[at], "item", table), data.items, "item", table.name
    )
    if (data.items.encode(named) == UNKNOWN).all():
        raise InputError(
            f"No item of {table.name}, such as {shown(named[0])}, is in the training file or in "
            "--item-features, so nothing is known of any. Give a table that describes them."
        )
    items = data.items.extend_sorted(named.categories)
    allowed = np.isin(np.arange(len(items)), items.encode(named))
    if data.item_features is not None:
        data.item_features.matrix.resize((len(items), data.item_features.matrix.shape[1]))
    n_new = np.count_nonzero(~np.isin(np.flatnonzero(allowed), data.ratings.pairs.items))
    said = f"{table.name}: lists hold only its {counted(allowed.sum(), 'item')}, {n_new:,} new"
    notes = notes_on(schema, said)
    if allowed.sum() < (length := training.known.list_length or 0):
        notes.append(f"With so few items, lists are shorter than {length}")
    data = replace(data, items=items, n_items=len(items), allowed=allowed)
    if data.allows_only_new_items and data.item_features is None:
        raise InputError(
            f"All the items of {table.name} are new, so only --item-features could tell them "
            "apart. Give a table with columns that describe them."
        )
    return data, notes
