"""Finding one file's rows in another by their ids."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features.ids import UNKNOWN, IdMap
from svdstack.features.repeats import Keys
from svdstack.io.formats.sheet import shown
from svdstack.io.table import Table

Positions = NDArray[np.intp]


def find_keys(wanted: Keys, given: Keys) -> Positions:
    """The row of `given` for each of `wanted`, or UNKNOWN. A key's repeats are paired in order."""
    if np.array_equal(wanted, given):
        return np.arange(len(wanted))
    order = np.argsort(given, kind="stable")
    ordered = np.append(given[order], np.iinfo(np.int64).max)
    repeat = pd.Series(wanted).groupby(wanted).cumcount().to_numpy()
    at = np.minimum(np.searchsorted(ordered, wanted) + repeat, len(given))
    return np.where(ordered[at] == wanted, np.append(order, UNKNOWN)[at], UNKNOWN)


def match_rows(wanted: Table, given: Table) -> Positions:
    """The row of `given` for each row of `wanted`. Both must hold the same rows."""
    if not (wanted.ids and given.ids):
        return _in_order(wanted, given)
    attempts = []
    for ours, theirs in _shared_ids(wanted, given):
        keys = np.zeros(len(wanted), np.int64), np.zeros(len(given), np.int64)
        for our_ids, their_ids in zip(ours, theirs, strict=True):
            ids, codes = IdMap().extend(our_ids)
            keys = (keys[0] << 32) | codes, (keys[1] << 32) | ids.encode(their_ids)
        attempts.append(find_keys(*keys))
        if attempts[-1].min() != UNKNOWN:
            break
    if not attempts:
        raise InputError(
            f"{wanted.name} and {given.name} have no ids in common to match rows by. "
            "Say what the columns hold with --submission-columns."
        )
    rows = max(attempts, key=lambda found: np.count_nonzero(found != UNKNOWN))
    if len(missing := np.flatnonzero(rows == UNKNOWN)):
        first = ", ".join(f"{what} {shown(ids[missing[0]])}" for what, ids in wanted.ids.items())
        raise InputError(
            f"{given.name} lacks {len(missing):,} of the {len(wanted):,} rows of {wanted.name}. "
            f"The first is row {missing[0] + 1:,}: {first}."
        )
    if len(given) != len(wanted):
        raise InputError(
            f"{given.name} has {len(given):,} rows, but {wanted.name} has only {len(wanted):,}."
        )
    return rows


def _in_order(wanted: Table, given: Table) -> Positions:
    """A file with no ids has the other's order, or that of the other's row numbers."""
    if len(given) != len(wanted):
        raise InputError(
            f"{given.name} has {len(given):,} rows and {wanted.name} has {len(wanted):,}. "
            "One has no ids, so they must have the same rows in the same order."
        )
    rows, ids = np.arange(len(wanted)), {**wanted.ids, **given.ids}
    if ids.keys() == {"id"} and ids["id"].categories.str.fullmatch(r"[0-9]{1,15}").all():
        numbers = ids["id"].categories.astype("int64").to_numpy()[ids["id"].codes]
        if numbers.min() <= 1 and np.array_equal(np.sort(numbers), rows + numbers.min()):
            return np.argsort(numbers) if given.ids else numbers - numbers.min()
    return rows


def _shared_ids(wanted: Table, given: Table) -> list[tuple[list[Any], list[Any]]]:
    """Each way in which both tables name their rows, the surest first."""
    shared = wanted.ids.keys() & given.ids.keys()
    ways = [names for names in (("user", "item"), ("id",)) if shared.issuperset(names)]
    # A Netflix submission has no users: its rows follow the test file's within each block.
    if not ways and "item" in shared and (wanted.sheet.in_blocks or given.sheet.in_blocks):
        ways = [("item",)]
    found = [([wanted.ids[n] for n in names], [given.ids[n] for n in names]) for names in ways]
    if {"user", "item"} <= shared and not (wanted.columns.certain and given.columns.certain):
        found.append(([wanted.users, wanted.items], [given.items, given.users]))
    if not ways and "id" in wanted.ids and {"user", "item"} <= given.ids.keys():
        found.append(([wanted.ids["id"]], [_implied_ids(given, wanted.ids["id"])]))
    if not ways and "id" in given.ids and {"user", "item"} <= wanted.ids.keys():
        found.append(([_implied_ids(wanted, given.ids["id"])], [given.ids["id"]]))
    return found


def _implied_ids(table: Table, like: pd.Categorical) -> Any:
    """The ids that the rows of a table with no id column go by: row numbers, or `user_item`."""
    labels = like.categories
    if labels.str.fullmatch(r"\d+").all():
        return np.arange(len(table)) + (0 if "0" in labels else 1)
    return pd.Series(table.users).astype("str") + "_" + pd.Series(table.items).astype("str")
