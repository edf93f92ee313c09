"""Finding the rows of one file in another: by their ids, or else by their order."""

import re

import numpy as np
import pandas as pd

from svdstack.arrays import Mask
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.repeats import Keys
from svdstack.errors import InputError
from svdstack.io.cells import Positions
from svdstack.io.formats import shown
from svdstack.io.id_columns import match_spelling
from svdstack.io.names import plain
from svdstack.io.rows import ParsedRows
from svdstack.io.schema.roles import BOTH_IDS, SIDES, UNUSED, Schema


def find_keys(wanted: Keys, given: Keys) -> Positions:
    """For each of `wanted`, its position in `given`, or UNKNOWN. Repeats are paired in order."""
    if np.array_equal(wanted, given):
        return np.arange(len(wanted))
    order = np.argsort(given, kind="stable")
    ordered = np.append(given[order], np.iinfo(np.int64).max)
    repeat = pd.Series(wanted).groupby(wanted).cumcount().to_numpy()
    at = np.minimum(np.searchsorted(ordered, wanted) + repeat, len(given))
    return np.where(ordered[at] == wanted, np.append(order, UNKNOWN)[at], UNKNOWN)


def match_rows(wanted: ParsedRows, given: ParsedRows, optional: Mask | bool = False) -> Positions:
    """For each row of `wanted`, the matching row of `given`. Both must hold the same rows.

    Rows that are marked as `optional` may be missing from `given`, and then get UNKNOWN.
    """
    if not (wanted.ids and given.ids):
        return _in_order(wanted, given)
    attempts = []
    for ours, theirs in _shared_ids(wanted, given):
        keys = np.zeros(len(wanted), np.int64), np.zeros(len(given), np.int64)
        for our_ids, their_ids in zip(ours, theirs, strict=True):
            ids, codes = IdMap().extend(our_ids)
            spelt = match_spelling(their_ids, ids, "row", given.name)
            keys = (keys[0] << 32) | codes, (keys[1] << 32) | ids.encode(spelt)
        attempts.append(find_keys(*keys))
        if attempts[-1].min() != UNKNOWN:
            break
    if not attempts:
        raise InputError(
            f"{wanted.name} and {given.name} have no ids in common to match rows by. "
            "Say what the columns hold with --submission-columns."
        )
    rows = max(attempts, key=lambda found: np.count_nonzero(found != UNKNOWN))
    if len(missing := np.flatnonzero((rows == UNKNOWN) & ~np.asarray(optional, bool))):
        first = ", ".join(f"{what} {shown(ids[missing[0]])}" for what, ids in wanted.ids.items())
        raise InputError(
            f"{given.name} lacks {len(missing):,} of the {len(wanted):,} rows of {wanted.name}. "
            f"The first is row {missing[0] + 1:,}: {first}."
        )
    if len(given) != np.count_nonzero(rows != UNKNOWN):
        raise InputError(
            f"{given.name} has {len(given):,} rows, but {wanted.name} has only {len(wanted):,}."
        )
    return rows


def _in_order(wanted: ParsedRows, given: ParsedRows) -> Positions:
    """Match rows by position, or by the other file's row numbers, when one file has no ids."""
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


def _shared_ids(
    wanted: ParsedRows, given: ParsedRows
) -> list[tuple[list[pd.Categorical], list[pd.Categorical]]]:
    """The id columns by which the two tables might be matched, the surest first."""
    shared = wanted.ids.keys() & given.ids.keys()
    ways = [names for names in (("user", "item"), ("id",)) if shared.issuperset(names)]
    # A Netflix submission has no users: its rows follow the test file's within each block.
    in_blocks = any(one.schema.table.stream.syntax == "blocks" for one in (wanted, given))
    ways = ways or [("item",)] * ("item" in shared and in_blocks)
    found = [([wanted.ids[n] for n in names], [given.ids[n] for n in names]) for names in ways]
    if {"user", "item"} <= shared and not (wanted.schema.certain and given.schema.certain):
        found.append(([wanted.users, wanted.items], [given.items, given.users]))
    if "id" in wanted.ids and "user" in given.ids:
        found += [([wanted.ids["id"]], [ids]) for ids in _other_ids(given, wanted)]
    elif "id" in given.ids and "user" in wanted.ids:
        found += [([ids], [given.ids["id"]]) for ids in _other_ids(wanted, given)]
    return found


def _other_ids(rows: ParsedRows, named: ParsedRows) -> list[pd.Categorical]:
    """What in `rows` may be the row ids of `named`: a column, row numbers, or `user_item`."""
    labels, found = named.ids["id"].categories, row_ids_of(rows.schema, named.schema)
    if "id" in rows.ids and not rows.schema.has(*BOTH_IDS):
        return found
    if labels.str.fullmatch(r"\d+").all():
        numbers = np.arange(len(rows)) + (0 if "0" in labels else 1)
        return [*found, pd.Categorical(numbers.astype(str))]
    users, items = (pd.Series(rows.ids.get(side, rows.users)).astype("str") for side in SIDES)
    marks = dict.fromkeys(re.findall(r"[\W_]+", labels[0]))
    return [*found, *(pd.Categorical((users + mark + items).to_numpy()) for mark in marks)]


def row_ids_of(schema: Schema, sample: Schema) -> list[pd.Categorical]:
    """The columns that may identify a table's rows. One named like the sample's key is first."""
    keys = {plain(sample.name_of(at)) for at in sample.all_of("id", "user")}
    spare = [*schema.free(), *schema.all_of("id", "context", "index", UNUSED)]
    named = [at for at in spare if plain(schema.name_of(at)) in keys - {""}]
    unique = [at for at in spare if at not in named and schema.columns[at].is_unique]
    return [schema.columns[at].categorical() for at in named + unique]
