"""Training rows that log what was shown, and so have the negatives as well as the positives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from svdstack.arrays import Codes, Offsets
from svdstack.data.ids import IdMap
from svdstack.data.interactions import TARGET_EVENT, Ratings
from svdstack.data.repeats import pair_keys
from svdstack.errors import InputError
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
    if options.in_order and rows.times is None:  # The order of the groups is then their time.
        if "group" not in rows.ids:
            return rows
        keys = pair_keys(_ranks(rows.users), _ranks(rows.ids["group"]))
        groups = [pd.factorize(keys)[0].astype(np.int32)]
    else:
        groups = [_ranks(rows.ids.get(what, rows.users)) for what in ("group", "user")]
    items = IdMap(rows.items.categories).hashes[rows.items.codes]
    times = np.zeros(len(rows)) if rows.times is None else rows.times
    return rows.take(np.lexsort([labels, times, items, *groups]))


@dataclass(frozen=True, eq=False)
class Log:
    """What the training files tell of logged candidates, besides the rows themselves."""

    groups: Codes | None
    """The number of each row's group, if the files name groups."""
    places: Offsets
    """For each row, a number that follows the order of the files' own rows."""
    options: ReadOptions
    """As the user gave them, with any --target-event or --liked-from that made the labels."""

    @staticmethod
    def of(parts: Sequence[ParsedRows]) -> "Log":
        places, first = [], 0
        for rows in parts:
            own = rows.schema.table.source_rows
            places.append(first + (np.arange(len(rows)) if own is None else own))
            first = places[-1].max() + 1
        groups = None
        if any("group" in rows.ids for rows in parts):
            if lacking := [rows.name for rows in parts if "group" not in rows.ids]:
                raise InputError(
                    f"{lacking[0]} lacks the column of groups that the other training rows have. "
                    "Add it, or give that file's chosen items as --history."
                )
            groups = _ranks(union_categoricals([rows.ids["group"] for rows in parts]))
        return Log(groups, np.concatenate(places), parts[0].schema.options)

    def joined_by_group(self, rows: Ratings) -> tuple["Log", Ratings]:
        """Bring each group's rows together, which several files may share."""
        groups = rows.pairs.users if self.groups is None else self.groups
        order = np.lexsort((groups, rows.pairs.users))
        in_order = None if self.groups is None else groups[order]
        return replace(self, groups=in_order, places=self.places[order]), rows.take(order)


def _ranks(ids: pd.Categorical) -> Codes:
    """Each id's place among the distinct ones, as text."""
    return np.asarray(ids.categories.argsort().argsort()[ids.codes], np.int32)
