"""Joining the rows that are folded in with the rows that a model has of the same users."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from svdstack.arrays import Floats, Mask
from svdstack.data.interactions import Ratings
from svdstack.data.repeats import Keys
from svdstack.errors import InputError
from svdstack.features.target_encoding import ITEM, USER, CrossKeys

_MOST_LEVELS = 32
_MARGIN_OF_LEVELS, _MARGIN = 0.01, 0.1
"""Shares of the scale: for rounding, and since a new measurement may well exceed the old ones."""


class Change(NamedTuple):
    added: Ratings
    removed: Mask
    """For each of the model's rows."""


def check_scale(given: Floats, trained_on: Floats) -> None:
    low, high = trained_on.min(), trained_on.max()
    are_levels = len(pd.unique(trained_on)) <= _MOST_LEVELS
    margin = (high - low) * (_MARGIN_OF_LEVELS if are_levels else _MARGIN)
    if len(outside := given[(given < low - margin) | (given > high + margin)]):
        raise InputError(
            f"The model's ratings go from {low:g} to {high:g}, and {len(outside):,} of the "
            f"{len(given):,} new ones lie outside that scale, such as {outside[0]:g}. Convert "
            "them to the model's scale, or leave those rows out."
        )


def keys_of(rows: Ratings, timed: bool = False) -> Keys:
    """One number for each pair in each context, and if `timed` at each time."""
    context = [name for name, column in rows.pairs.context.items() if column.kind != "text"]
    keys = CrossKeys(rows.pairs).of((USER, ITEM, *context))
    if timed and rows.pairs.times is not None:
        return keys ^ pd.util.hash_array(rows.pairs.times).view(np.int64)
    return keys


def latest(rows: Ratings) -> Ratings:
    """The last row of each pair in each context: by time, and then by position."""
    times = np.zeros(len(rows)) if rows.pairs.times is None else rows.pairs.times
    order = np.argsort(times, kind="stable")
    return rows.take(np.sort(order[~pd.Index(keys_of(rows)[order]).duplicated(keep="last")]))


def summed(rows: Ratings) -> Ratings:
    """One row for each pair, with the sum of its counts."""
    keys = keys_of(rows)
    totals = pd.Series(rows.values).groupby(keys).transform("sum").to_numpy(np.float32)
    return replace(rows, values=totals).take(~pd.Index(keys).duplicated())


def replacing(given: Ratings, old: Ratings, timed: bool) -> Change:
    """The given rows take the place of the old ones with the same keys. Equal rows stay."""
    theirs = np.flatnonzero(np.isin(old.pairs.users, given.pairs.users))
    asked, had = (_numbered(rows, timed) for rows in (given, old.take(theirs)))
    removed = np.zeros(len(old), bool)
    removed[theirs] = had.get_level_values(0).isin(asked.get_level_values(0)) & ~had.isin(asked)
    return Change(given.take(~asked.isin(had)), removed)


def adding(given: Ratings, old: Ratings, *, are_counts: bool) -> Change:
    """Interactions with no times are further ones, unless they restate a whole history."""
    theirs = old.take(np.isin(old.pairs.users, given.pairs.users))
    asked, had = (
        pd.Series(rows.values if are_counts else np.ones(len(rows))).groupby(keys_of(rows)).sum()
        for rows in (given, theirs)
    )
    not_restated = had.index[had > asked.reindex(had.index, fill_value=0)]
    is_further = np.isin(
        given.pairs.users, theirs.pairs.users[np.isin(keys_of(theirs), not_restated)]
    )
    added, removed = replacing(given.take(~is_further), old, timed=False)
    return Change(Ratings.joined(added, given.take(is_further)), removed)


def _numbered(rows: Ratings, timed: bool) -> pd.MultiIndex:
    """Each row's key and value, and how many equal rows come before it."""
    frame = pd.DataFrame({"key": keys_of(rows, timed), "value": rows.values})
    return pd.MultiIndex.from_frame(frame.assign(n=frame.groupby(["key", "value"]).cumcount()))
