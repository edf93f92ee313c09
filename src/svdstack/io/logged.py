"""Training rows that log what was shown, and so have the negatives as well as the positives."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from svdstack.arrays import Codes
from svdstack.data.ids import IdMap
from svdstack.data.interactions import TARGET_EVENT
from svdstack.io.names import is_count_name
from svdstack.io.options import ReadOptions
from svdstack.io.rows import ParsedRows

_MOST_GRADES = 6


def are_logged(parts: Sequence[ParsedRows], options: ReadOptions) -> bool:
    """Whether the files' values are labels or grades of shown items, and no counts or ratings."""
    if any(rows.ratings is None for rows in parts):
        return False
    levels = np.unique(np.concatenate([pd.unique(np.asarray(rows.ratings)) for rows in parts]))
    schema = parts[0].schema
    if len(levels) < 2:
        return False
    if "group" in parts[0].ids:
        names = map(schema.name_of, schema.all_of("rating"))
        return bool(levels[0] <= 0 or not any(map(is_count_name, names)))
    if options.liked_from is not None or options.target_event is not None:
        return False
    return bool(levels[0] <= 0 < levels[-1] and np.count_nonzero(levels > 0) < _MOST_GRADES - 1)


def as_logged(rows: ParsedRows, options: ReadOptions) -> ParsedRows:
    """The rows with 0 for not chosen, in an order that does not depend on theirs within a group."""
    assert rows.ratings is not None
    labels = rows.ratings.clip(0)
    if rows.events:
        labels = (rows.ratings == TARGET_EVENT).astype(np.float32)
    elif options.liked_from is not None:
        labels = (rows.ratings >= np.float32(options.liked_from)).astype(np.float32)
    rows = replace(rows, ratings=labels, events=())
    if options.in_order and "group" not in rows.ids:
        return rows
    users, groups = (_ranks(rows.ids.get(what, rows.users)) for what in ("user", "group"))
    items = IdMap(rows.items.categories).hashes[rows.items.codes]
    keys = [labels, np.zeros(len(rows)) if rows.times is None else rows.times, items]
    keys += (
        [pd.factorize(users.astype(np.int64) << 32 | groups)[0]]
        if options.in_order
        else [groups, users]
    )
    return rows.take(np.lexsort(keys))


def group_numbers(parts: Sequence[ParsedRows]) -> Codes | None:
    """A number for each row's group, if the files name groups. Each file's are its own."""
    if not all("group" in rows.ids for rows in parts):
        return None
    firsts = np.cumsum([0, *(len(rows.ids["group"].categories) for rows in parts)])
    numbered = [
        _ranks(rows.ids["group"]) + first for rows, first in zip(parts, firsts, strict=False)
    ]
    return np.concatenate(numbered).astype(np.int32)


def _ranks(ids: pd.Categorical) -> Codes:
    """Each id's place among the distinct ones, as text."""
    return np.asarray(ids.categories.argsort().argsort()[ids.codes], np.int32)
