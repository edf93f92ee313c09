"""Finding one file's rows in another, and the lists and answers that they hold."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Pairs
from svdstack.data.repeats import Keys
from svdstack.errors import InputError
from svdstack.io.cells import Positions
from svdstack.io.formats import shown
from svdstack.io.id_columns import reconciled
from svdstack.io.names import is_count_name, plain
from svdstack.io.rows import ParsedRows, one_item_a_row
from svdstack.io.schema.roles import UNUSED, Schema


def find_keys(wanted: Keys, given: Keys) -> Positions:
    """The row of `given` for each of `wanted`, or UNKNOWN. A key's repeats are paired in order."""
    if np.array_equal(wanted, given):
        return np.arange(len(wanted))
    order = np.argsort(given, kind="stable")
    ordered = np.append(given[order], np.iinfo(np.int64).max)
    repeat = pd.Series(wanted).groupby(wanted).cumcount().to_numpy()
    at = np.minimum(np.searchsorted(ordered, wanted) + repeat, len(given))
    return np.where(ordered[at] == wanted, np.append(order, UNKNOWN)[at], UNKNOWN)


def rows_by_usage(solution: Schema) -> tuple[NDArray[np.bool_], dict[str, NDArray[np.bool_]]]:
    """The rows that are scored, and those of Kaggle's two leaderboards."""
    if (cells := solution.cells("usage")) is None:
        return np.ones(len(solution.table), bool), {}
    words = pc.utf8_lower(cells.text())
    marked = {
        word: np.asarray(pc.starts_with(words, word)) for word in ("public", "private", "ignore")
    }
    if (scored := ~marked.pop("ignore")).any():
        return scored, {name: rows for name, rows in marked.items() if rows.any()}
    raise InputError(f"Every row of {solution.table.name} is marked as Ignored.")


def match_rows(wanted: ParsedRows, given: ParsedRows, optional: Any = None) -> Positions:
    """The row of `given` for each row of `wanted`. Both must hold the same rows.

    Those that are marked as `optional` may be lacking, and are then UNKNOWN.
    """
    if not (wanted.ids and given.ids):
        return _in_order(wanted, given)
    attempts = []
    for ours, theirs in _shared_ids(wanted, given):
        keys = np.zeros(len(wanted), np.int64), np.zeros(len(given), np.int64)
        for our_ids, their_ids in zip(ours, theirs, strict=True):
            ids, codes = IdMap().extend(our_ids)
            spelt = reconciled(pd.Categorical(their_ids), ids, "row", given.name)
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


def _shared_ids(wanted: ParsedRows, given: ParsedRows) -> list[tuple[list[Any], list[Any]]]:
    """Each way in which both tables name their rows, the surest first."""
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
    """What else may be the row ids of `named`: any column, row numbers, or `user_item`."""
    labels, found = named.ids["id"].categories, row_ids_of(rows.schema, named.schema)
    if "id" in rows.ids and not rows.schema.has("user_item", "item_user"):
        return found
    if labels.str.fullmatch(r"\d+").all():
        numbers = np.arange(len(rows)) + (0 if "0" in labels else 1)
        return [*found, pd.Categorical(numbers.astype(str))]
    users, items = (
        pd.Series(rows.ids.get(side, rows.users)).astype("str") for side in ("user", "item")
    )
    marks = dict.fromkeys(re.findall(r"[\W_]+", labels[0]))
    return [*found, *(pd.Categorical((users + mark + items).to_numpy()) for mark in marks)]


def row_ids_of(schema: Schema, sample: Schema) -> list[pd.Categorical]:
    """Its columns that may name its rows, the one with the name of the sample's key first."""
    keys = {plain(sample.name_of(at)) for at in sample.all_of("id", "user")}
    spare = [*schema.free(), *schema.all_of("id", "context", "index", UNUSED)]
    named = [at for at in spare if plain(schema.name_of(at)) in keys - {""}]
    unique = [at for at in spare if at not in named and schema.table.columns[at].is_unique]
    return [schema.table.columns[at].categorical() for at in named + unique]


def key_of(ids: Mapping[str, pd.Categorical]) -> pd.Categorical:
    """Whose each list is: the user's, or else the row's."""
    return ids["user"] if "user" in ids else ids["id"]


def items_of(schema: Schema) -> pd.Index:
    """Every item that a table names."""
    cells = one_item_a_row(schema).cells("item")
    return IdMap(() if cells is None else cells.distinct.to_pandas()).labels


def rows_with_items(schema: Schema) -> NDArray[np.bool_]:
    """A user with no answer may have a row whose item is empty."""
    if schema.has_lists or (items := schema.cells("item")) is None:
        return np.ones(len(schema.table), bool)
    return np.asarray(items.categorical() != "")


def places_in_keys(schema: Schema) -> NDArray[np.float64]:
    """Of keys such as `45_11`, the number that is not the user. It is 0 where there is none."""
    at = schema.at("user")
    if at is None or not (pattern := schema.roles[at].pattern):
        return np.zeros(len(schema.table))
    other_half = pattern.replace("(?:", "(").replace("(?P<a>", "(?:")
    texts = schema.table.columns[at].text().to_pandas().str.extract(other_half)[0]
    return np.asarray(pd.to_numeric(texts, errors="coerce").fillna(0), np.float64)


def positives_in(answers: ParsedRows, liked_from: float | None) -> Positions:
    """The rows that are not rated too low, or marked with 0 or less."""
    values = answers.ratings
    if values is None or np.isnan(values).all():
        return np.arange(len(answers))
    is_rated = liked_from is not None and not np.isin(values, (0, 1)).all()
    return np.flatnonzero(values >= values.dtype.type(liked_from) if is_rated else values > 0)


def grades_in(answers: ParsedRows, rows: Positions) -> NDArray[np.float64] | None:
    """How relevant these rows are, if they differ. A count of plays is no grade."""
    schema, at = answers.schema, answers.schema.at("rating")
    if answers.ratings is None or at is None or schema.options.liked_from is not None:
        return None
    grades = answers.ratings[rows].astype(np.float64)
    is_graded = np.ptp(grades) > 0 and not is_count_name(schema.name_of(at))
    return grades if is_graded else None


def are_filler(pairs: Pairs) -> bool:
    """Whether several users' distinct pairs are all the same list."""
    n_users = len(np.unique(pairs.users))
    return n_users > 2 and n_users * len(np.unique(pairs.items)) == len(pairs)
