"""Whether the ids in another file are the training file's ids."""

import numpy as np
import pandas as pd

from svdstack.errors import InputError
from svdstack.features.files.sheet import shown
from svdstack.features.files.table import Table
from svdstack.features.ids import UNKNOWN, IdMap


def check_ids(table: Table, users: IdMap, items: IdMap, flag: str, *, trust_order: bool) -> None:
    """Refuse pairs that would all, or needlessly often, be predicted as new."""
    unknown = _unknown_share(table.users, users) + _unknown_share(table.items, items)
    if unknown == 0:
        return
    swapped = _unknown_share(table.users, items) + _unknown_share(table.items, users)
    advice = f"Say which is which, such as {flag} {_swapped_columns(table)}"
    if not trust_order and unknown > 0.04 and swapped < unknown / 10:
        raise InputError(
            f"{table.name}: the user and the item seem to be swapped. As read, {unknown / 2:.0%} "
            f"of its ids are not in the training file; swapped, {swapped / 2:.0%}. {advice}."
        )
    for side, ids, known in (("user", table.users, users), ("item", table.items, items)):
        check_leading_zeros(table.name, side, ids.categories, known)
    if unknown == 2:
        raise InputError(
            f"No user and no item of {table.name} is known from the training file. It starts "
            f"with user {shown(table.users[0])} and item {shown(table.items[0])}; the training "
            f"file with {shown(users.labels[0])} and {shown(items.labels[0])}. Check that the "
            f"files belong together, and how their columns are read ({flag})."
        )


def check_leading_zeros(name: str, side: str, labels: pd.Index, known: IdMap) -> None:
    """`007` and `7` are two ids, but when most new ids differ only so, a program dropped zeros."""
    new = labels[known.encode(labels) == UNKNOWN]
    if len(new) < 3:
        return
    unmatched = known.labels[~known.labels.isin(labels)]
    twins = new[new.str.lstrip("0").isin(unmatched.str.lstrip("0"))]
    if len(twins) >= max(3, len(new) / 3):
        twin = unmatched[unmatched.str.lstrip("0") == twins[0].lstrip("0")][0]
        raise InputError(
            f"{name}: {len(twins):,} {side} ids differ from the training file's only in leading "
            f"zeros, such as {shown(twins[0])} and {shown(twin)}. A spreadsheet may have dropped "
            "them. Use the original files."
        )


def _unknown_share(ids: pd.Categorical, known: IdMap) -> float:
    return float(np.mean((known.encode(ids.categories) == UNKNOWN)[ids.codes]))


def _swapped_columns(table: Table) -> str:
    """The list of columns that reads the table with its ids the other way round."""
    other = {"user": "item", "item": "user"}
    if table.columns.compound:
        other["id"] = "user_item" if table.columns.item_first else "item_user"
    words = {at: other.get(what, what) for what, at in table.columns.at.items()}
    return ",".join(words.get(at, "-") for at in range(max(words) + 1))
