"""Explicit and implicit feedback: what a model's rows mean, and how new rows are folded in."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from svdstack.arrays import Codes, Floats, Mask
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Implicit, Layout, Ratings
from svdstack.data.queries import Histories
from svdstack.data.repeats import Keys
from svdstack.data.stored import stored
from svdstack.data.times import DAY, END, places_within, times_from_order
from svdstack.errors import InputError
from svdstack.features.target_encoding import ITEM, USER, CrossKeys
from svdstack.io.estimator_input import (
    as_positives,
    encode_new_events,
    encode_new_ratings,
    encode_rated_rows,
)
from svdstack.io.schema.roles import TrainingInfo

_LIKED = np.float32(3)  # as a count, which retrievers damp to twice the weight of a single one
_MOST_LEVELS = 32
_MARGIN_OF_LEVELS, _MARGIN = 0.01, 0.1
"""Shares of the scale: for rounding, and since a new measurement may well exceed the old ones."""


class Change(NamedTuple):
    added: Ratings
    removed: Mask
    """Marks the model's rows that are replaced."""


@stored("ExplicitFeedback")
@dataclass(frozen=True)
class ExplicitFeedback:
    """The rows are ratings, and are predicted with their times and context."""

    implicit: ClassVar[None] = None
    has_context: ClassVar[bool] = True
    allow_seen: ClassVar[bool] = False
    score_name: ClassVar[str] = "rating"
    """What `recommend` calls its third column."""
    advice_on_lists: ClassVar[str] = (
        "These lists go by predicted rating, which ignores what people choose. A run with "
        "--metric ndcg@10 --liked-from X makes far better ones."
    )

    def as_counts(self, rows: Ratings) -> Ratings:
        return rows

    def read(self, X: Any, y: Any, known: TrainingInfo, old: Ratings) -> tuple[IdMap, Ratings]:
        """The model's users followed by any new ones, and the rows in those codes."""
        users, given = encode_new_ratings(X, y, known)
        _check_scale(given.values, old.values)
        return users, given

    def change(self, given: Ratings, old: Ratings, timed: bool) -> Change:
        """What these rows add to the model's own, and which of those they replace."""
        if _has_repeats(old):
            return replacing(given, old, timed)
        return replacing(latest(given), old, timed=False)

    def dated(self, rows: Ratings, latest_time: float) -> Ratings:
        """New rows whose times are unknown, as the model keeps them."""
        return rows


@stored("ImplicitFeedback")
@dataclass(frozen=True)
class ImplicitFeedback:
    """The rows are interactions. What is predicted is a pair alone, with no time or context."""

    implicit: Implicit
    has_context: ClassVar[bool] = False
    score_name: ClassVar[str] = "score"
    advice_on_lists: ClassVar[str] = ""

    @property
    def allow_seen(self) -> bool:
        return self.implicit.allow_seen

    def as_counts(self, rows: Ratings) -> Ratings:
        """The rows as counts for retrievers. Any rating counts, and a high one counts for more."""
        rows = rows.interactions()
        if self.implicit.events:  # Each retriever weighs the kinds in its own way.
            return replace(rows, values=np.ones_like(rows.values))
        if (liked_from := self.implicit.liked_from) is None:
            return rows
        return replace(rows, values=np.where(rows.values >= liked_from, _LIKED, np.float32(1)))

    def read(self, X: Any, y: Any, known: TrainingInfo, old: Ratings) -> tuple[IdMap, Ratings]:
        if self.implicit.events:
            return encode_new_events(X, known)
        liked_from = self.implicit.liked_from
        users, given = encode_rated_rows(*as_positives(X, y, known, liked_from), known)
        if liked_from is not None:
            _check_scale(given.values, old.values)
        elif not np.ptp(given.values) and (old.values == 1).all():
            # A run reads a column that never varies as ones.
            given = replace(given, values=np.ones_like(given.values))
        return users, given

    def change(self, given: Ratings, old: Ratings, timed: bool) -> Change:
        are_counts = self.implicit.has_counts
        keeps_rows = self.allow_seen or self.implicit.events or _has_repeats(old)
        if not (are_counts or keeps_rows):
            return replacing(latest(given), old, timed=False)
        if timed:
            return replacing(given, old, timed)
        if keeps_rows:
            return adding(given, old, are_counts=are_counts)
        if (old.values == 1).all():  # Nobody has had an item twice, so a known pair adds nothing.
            return replacing(summed(given), old, timed)
        added, removed = adding(summed(given), old, are_counts=True)
        merged = np.isin(keys_of(old), keys_of(added)) & ~removed
        return Change(summed(Ratings.joined(old.take(merged), added)), removed | merged)

    def dated(self, rows: Ratings, latest_time: float) -> Ratings:
        """The rows with unknown times set to the latest, since recency needs a time for each."""
        if rows.pairs.times is None:
            return rows
        return replace(rows, pairs=replace(rows.pairs, times=np.full(len(rows), latest_time)))


Feedback = ExplicitFeedback | ImplicitFeedback


def histories_of(rows: Ratings, feedback: Feedback, n_items: int) -> Histories:
    rows = rows.interactions()
    return Histories(feedback.as_counts(rows), n_items, rows.values, events_of(rows, feedback))


def events_of(rows: Ratings, feedback: Feedback) -> Codes | None:
    """Each row's kind of event, if there are several kinds."""
    return rows.values.astype(np.int32) if feedback.implicit and feedback.implicit.events else None


def with_new_rows(
    old: Ratings, given: Ratings, feedback: Feedback, only_order: bool
) -> tuple[Ratings, Ratings]:
    """A model's rows once these are folded in, and all the rows of the users who changed."""
    given = given.take(given.pairs.items != UNKNOWN)
    if not len(given):
        raise InputError("The model knows none of the items in these ratings.")
    timed = not (given.pairs.times is None or old.pairs.times is None or only_order)
    given = replace(given, pairs=given.pairs.with_columns_of(old.pairs))
    added, removed = feedback.change(given, old, timed)
    if only_order:
        added = _after_their_users_rows(added, old)
    elif not timed:
        added = feedback.dated(added, latest_time(old))
    rows = Ratings.joined(old.take(~removed), added)
    changed = np.union1d(added.pairs.users, old.pairs.users[removed])
    return rows, rows.take(np.isin(rows.pairs.users, changed))


def latest_time(rows: Ratings) -> float:
    return 0.0 if rows.pairs.times is None else float(np.nanmax(rows.pairs.times))


def has_only_order(rows: Ratings, layout: Layout) -> bool:
    """Whether the times were made from the rows' order (--in-order), and no file has any."""
    times = rows.pairs.times
    if times is None or layout.names:
        return times is not None and len(layout.names) == 2
    return bool(np.any(times == END) and np.any(times % DAY) and latest_time(rows) < END + DAY)


def _after_their_users_rows(rows: Ratings, old: Ratings) -> Ratings:
    rows = rows.take(np.argsort(rows.pairs.users, kind="stable"))
    users, times = rows.pairs.users, np.empty(0)
    if len(users):
        later = latest_time(old) + 1 + places_within(users)
        times = np.where(np.isin(users, old.pairs.users), later, times_from_order(users))
    return replace(rows, pairs=replace(rows.pairs, times=times))


def _has_repeats(rows: Ratings) -> bool:
    return pd.Index(keys_of(rows)).has_duplicates


def _check_scale(given: Floats, trained_on: Floats) -> None:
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
