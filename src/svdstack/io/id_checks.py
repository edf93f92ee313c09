"""Whether the ids in another file are the training file's ids."""

import numpy as np
import pandas as pd

from svdstack.errors import InputError
from svdstack.features.ids import UNKNOWN, IdMap
from svdstack.io.formats.sheet import shown
from svdstack.io.table import Table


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
        if problem := misspelling(table.name, side, ids.categories, known):
            raise InputError(problem)
    if unknown == 2:
        raise InputError(
            f"No user and no item of {table.name} is known from the training file. It starts "
            f"with user {shown(table.users[0])} and item {shown(table.items[0])}; the training "
            f"file with {shown(users.labels[0])} and {shown(items.labels[0])}. Check that the "
            f"files belong together, and how their columns are read ({flag})."
        )


def misspelling(name: str, side: str, labels: pd.Index, known: IdMap) -> str | None:
    """`007` and `7` are two ids, but when many new ids differ only so, a program changed them."""
    new = labels[known.encode(labels) == UNKNOWN]
    if len(new) < 3:
        return None
    unmatched = known.labels[~known.labels.isin(labels)]
    loose_new, loose_unmatched = _loose(new), _loose(unmatched)
    twins = np.flatnonzero(loose_new.isin(loose_unmatched))
    if len(twins) >= max(3, len(new) / 3):
        twin = unmatched[loose_unmatched == loose_new[twins[0]]][0]
        return (
            f"{name}: {len(twins):,} {side} ids differ from the training file's only in leading "
            f"zeros or in how their characters are stored, such as {new[twins[0]]!a} and "
            f"{twin!a}. A spreadsheet or pandas may have changed them. Use the original "
            "files, or read them with dtype=str."
        )
    return None


def _loose(labels: pd.Index) -> pd.Index:
    return labels.str.normalize("NFKC").str.lstrip("0")


def _unknown_share(ids: pd.Categorical, known: IdMap) -> float:
    return float(np.mean((known.encode(ids.categories) == UNKNOWN)[ids.codes]))


def _swapped_columns(table: Table) -> str:
    """The list of columns that reads the table with its ids the other way round."""
    other = {"user": "item", "item": "user", "user_item": "item_user", "item_user": "user_item"}
    words = {at: other.get(what, what) for at, what in table.columns.words.items()}
    return ",".join(words.get(at, "-") for at in range(max(words) + 1))
