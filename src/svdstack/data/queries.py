"""What each user has touched, and how much each touch weighs when they ask for a list."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset, Ratings
from svdstack.data.sparse_rows import SparseRows, group_by
from svdstack.data.stored import (
    Sizes,
    stored,
    within,
)
from svdstack.kernels.sorting import merge_repeats


class Interactions(NamedTuple):
    rows: SparseRows
    """log2(1 + count) for each user's distinct items, the latest first."""
    distances: Floats
    """For each entry, 1 + how many of the user's interactions came after the last with it."""

    @staticmethod
    def of(ratings: Ratings, n_users: int, n_items: int) -> Interactions:
        pairs = ratings.pairs
        if pairs.times is None:
            times, (starts, order) = np.empty(0), group_by(pairs.users, n_users)
        else:
            times = np.asarray(pairs.times, np.float64)
            latest_first = np.argsort(-times, kind="stable").astype(np.uint32)
            starts, positions = group_by(pairs.users[latest_first], n_users)
            order = latest_first[positions]
        (starts, items, counts), distances = merge_repeats(
            starts, order, pairs.items, ratings.values, times, n_items
        )
        damped = np.log1p(counts.clip(0, 1e30)) / np.log1p(np.float32(1))
        return Interactions(SparseRows(starts, items, damped, n_items), distances)

    def history(self, recency: float) -> History:
        """Recency moves weight among a user's items, and leaves their total as it is."""
        rows = self.rows
        if recency:
            faded = replace(rows, values=rows.values * self.distances ** np.float32(-recency))
            rows = faded.scaled(rows.totals(rows.values) / rows.totals(faded.values).clip(1e-30))
        return History(rows, float(recency))


def interactions(data: Dataset) -> Interactions:
    return Interactions.of(data.ratings, data.n_users, data.n_items)


@stored("History")
@dataclass(frozen=True, eq=False)
class History:
    rows: SparseRows
    recency: float

    def replaced(self, new: Ratings) -> History:
        """The users in `new` have those interactions and no others. Unknown items are left out."""
        new = new.take(new.pairs.users >= 0)
        users, numbers = np.unique(new.pairs.users, return_inverse=True)
        n_users, n_items = self.rows.shape
        renumbered = replace(new, pairs=replace(new.pairs, users=numbers.astype(np.int32)))
        known = renumbered.take((new.pairs.items >= 0) & (new.pairs.items < n_items))
        added = Interactions.of(known, len(users), n_items).history(self.recency).rows
        sources = np.full(max(n_users, users.max(initial=-1) + 1), -1)
        sources[:n_users] = np.arange(n_users)
        sources[users] = n_users + np.arange(len(users))
        return replace(self, rows=SparseRows.stacked(self.rows, added).take(sources))

    def check(self, sizes: Sizes) -> None:
        within("the histories' items", 1, sizes.n_items, self.rows.n_columns)
        within("the histories' weights", 0, np.inf, self.rows.values, self.recency)
