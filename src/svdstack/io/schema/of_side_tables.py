"""The column on which a table about users or items is joined."""

import re

import numpy as np
import pandas as pd

from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.names import is_id_name, is_index_name, meaning_of, meant_by, plain
from svdstack.io.schema.from_names import claims_of, told_by_training
from svdstack.io.schema.roles import Known, Schema

_ROW_NUMBER_NAMES = ("position", "pos", "no", "nr", "n", "sno", "srno", "serial", "rank", "line")
_MEASURES = "(rank|ranking|popularity|price|year|^age|^count)$"


def find_key(schema: Schema, known: Known, side: str) -> None:
    """It is the one that is named for the ids, or else the one that holds them."""
    table, other_side = schema.table, "item" if side == "user" else "user"
    # A name such as `col` says nothing about another file.
    told = {n: e for n, e in told_by_training(known).items() if (meaning_of(n) or ("", 0))[1] < 2}
    claims = claims_of(schema, told)
    numbering = [
        at
        for at, name in enumerate(table.header or ())
        if is_index_name(name)
        or (plain(name) in _ROW_NUMBER_NAMES and table.columns[at].counts_rows())
    ]
    found = _count_known_ids(schema, known, side, numbering)
    named = [claim for claim in claims.get(side, ()) if claim.doubt <= 1]
    named = [claim for claim in named if claim.doubt <= 0 or claim.at in found]
    if named:
        key, why = named[0].at, named[0].why
    else:
        key, why = _holding_ids(schema, side, found, numbering), f"it holds known {side}s"
    if not named and re.search(_MEASURES, plain(schema.name_of(key))):
        raise InputError(
            f"{table.name} has no column that is named for the {side}s, and {table.title(key)} "
            f"may match their ids by chance. Add the ids, or give --columns {side}=NAME."
        )
    if any(claim.at == key and claim.doubt < 4 for claim in claims.get(other_side, ())):
        raise InputError(
            f"{table.name} was given as --{side}-features, but its ids are {table.title(key)}. "
            f"Did you mean --{other_side}-features?"
        )
    if not table.header and table.columns[0].counts_rows():
        numbering = [0]
    for at in numbering:
        schema.give(at, "index", "it numbers the rows")
    for claim in claims.get("-", ()):
        schema.give(claim.at, "-", claim.why)
    schema.give(key, side, why)
    for at in schema.free():
        schema.give(at, "feature", f"it describes the {side}")


def _holding_ids(schema: Schema, side: str, found: dict[int, int], numbering: list[int]) -> int:
    columns = schema.table.columns
    # Row numbers match many numeric ids by chance, so they give way to any fair rival.
    numbering = [at for at in numbering if _may_be_row_numbers(columns[at])]
    best = max((n / 2 if at in numbering else n for at, n in found.items()), default=0)
    rivals = [at for at, n in found.items() if n >= 0.8 * best]
    rivals = [at for at in rivals if not re.search(_MEASURES, plain(schema.name_of(at)))] or rivals
    rivals = [at for at in rivals if at not in numbering] or rivals
    rivals = rivals or [next((at for at in range(len(columns)) if at not in numbering), 0)]
    meanings = {at: meant_by(schema.name_of(at)) for at in rivals}
    key, *others = sorted(rivals, key=lambda at: (meanings[at] != side, meanings[at] != "id"))
    if columns[key].counts_rows() and meanings[key] != side:
        for at in others:
            name = schema.name_of(at)
            is_an_id = is_id_name(name) or plain(name).endswith(("ref", "key", "code"))
            if is_an_id and columns[at].is_unique and not columns[at].counts_rows():
                raise InputError(
                    f"{schema.table.name}: cannot tell whether {schema.table.title(key)} or "
                    f"{schema.table.title(at)} holds the {side}s. Give --columns {side}=NAME."
                )
    return key


def _may_be_row_numbers(cells: Cells) -> bool:
    """An index of text or of large numbers was set on purpose."""
    return not cells.examples or any(
        t.isdecimal() and float(t) <= len(cells) for t in cells.examples
    )


def _count_known_ids(
    schema: Schema, known: Known, side: str, numbering: list[int]
) -> dict[int, int]:
    """For each column that may be the ids. An age may match some of them by chance."""
    columns: dict[int, Cells] = dict(enumerate(schema.table.columns))
    first = next((at for at in columns if at not in numbering), 0)
    enough = min(0.9 * len(schema.table), len(columns[first].distinct))
    found = {}
    for at, cells in columns.items():
        if len(cells.distinct) >= enough and np.mean([*map(len, cells.examples), 0]) < 200:
            texts = list(pd.Index(cells.distinct.to_pandas()))
            n_found = round(known.share(side, texts) * len(texts))
            if n_found and (at <= first or 2 * n_found >= min(len(texts), len(known.ids(side)))):
                found[at] = n_found
    return found
