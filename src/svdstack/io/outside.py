"""Another tool's lists or scores for a run on interactions, as files or DataFrames."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from svdstack.arrays import Codes, Doubles
from svdstack.data.ids import UNKNOWN
from svdstack.data.interactions import Layout, Pairs
from svdstack.errors import InputError
from svdstack.io.competition import Competition
from svdstack.io.formats import shown
from svdstack.io.id_columns import read_ids
from svdstack.io.options import ReadOptions
from svdstack.io.rows import read_rows
from svdstack.io.schema import resolve
from svdstack.io.schema.roles import TrainingInfo
from svdstack.io.submission.lists import ListTemplate
from svdstack.io.table import RawTable, TableSource, read_table

_SCORED = ("user", "item", "score")


@dataclass(frozen=True, eq=False)
class OutsideRows:
    name: str
    pairs: Pairs
    scores: Doubles
    """For lists that have no scores, 1 / the item's place."""
    keys: dict[str, pd.Categorical]
    """Whichever it has of the columns `group` and `fold`."""
    is_scored: bool


def read_outside(source: TableSource, data: Competition) -> OutsideRows:
    """Rows of user, item and score or rank, or lists in a layout of submissions."""
    options = ReadOptions(implicit=True, ignore_times=True)
    if isinstance(source, pd.DataFrame) and {*_SCORED} <= {*source}:
        source = source[[name for name in source if name in (*_SCORED, "group", "fold")]]
    table = read_table(source, "submission", options)
    header = table.header or ()
    keys: dict[str, pd.Categorical] = {
        name: read_ids(table.columns[header.index(name)], name, table)
        for name in ("group", "fold")
        if name in header
    }
    known = TrainingInfo.of_model(data.users, data.items, Layout(data.column_names))
    if isinstance(data.template, ListTemplate):
        known = replace(known, list_length=data.template.length)
    rows = read_rows(resolve(_without_extras(table), "submission", options, known), known)
    if not {"user", "item"} <= rows.ids.keys():
        raise InputError(f"{table.name} must name the user and the item of each row.")
    if (lines := rows.schema.table.source_rows) is not None:
        keys = {name: ids[lines] for name, ids in keys.items()}
    pairs = Pairs(data.users.encode(rows.users), data.items.encode(rows.items))
    for side, codes in (("item", pairs.items), ("user", pairs.users)):
        if (unknown := codes == UNKNOWN).any():
            first = shown(rows.ids[side][int(unknown.argmax())])
            raise InputError(f"{table.name} names the {side} {first}, which the run does not know.")
    if (ranks := rows.whole_numbers("rank")) is not None:
        scores = 1 / (1 + ranks - ranks.min())
    elif rows.ratings is not None:
        scores = rows.ratings.astype(np.float64)
    else:
        scores = 1 / (1.0 + _places(pairs.users, keys))
    return OutsideRows(table.name, pairs, scores, keys, ranks is None and rows.ratings is not None)


def _without_extras(table: RawTable) -> RawTable:
    """Without the keys, or any features and labels that came back beside the scores."""
    if not (header := table.header):
        return table
    wanted = {*_SCORED} if {*_SCORED} <= {*header} else {*header} - {"group", "fold"}
    kept = [at for at, name in enumerate(header) if name in wanted]
    columns = [table.columns[at] for at in kept]
    return replace(table, header=tuple(header[at] for at in kept), columns=columns)


def _places(users: Codes, keys: dict[str, pd.Categorical]) -> Codes:
    """Each row's place in its list, from 0."""
    lists = pd.Series(users).groupby([users, *(ids.codes for ids in keys.values())])
    return np.asarray(lists.cumcount(), np.int32)
