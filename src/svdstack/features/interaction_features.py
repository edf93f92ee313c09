"""The re-ranker's features of a (user, item) pair: counts, recency and popularity."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Offsets, Seconds
from svdstack.data.candidates import Candidates
from svdstack.data.columns import Column
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Ratings
from svdstack.data.queries import Queries
from svdstack.data.repeats import pair_keys, places_among
from svdstack.data.stored import stored

_LATELY = {"twentieth": 0.05, "fifth": 0.2}
"""The windows for recent popularity, as the latest share of all the interactions."""

Features = Callable[[Queries, Candidates], dict[str, Column]]
"""Gives named columns for these queries' candidates, whose context has the earlier sources'."""
NamedFeatures = Iterator[tuple[str, NDArray[np.number]]]


class FeatureSource(Protocol):
    def fit(self, known: Ratings) -> Features:
        """Fit the features on `known`: for a fold's rows, the training data without that fold."""


@stored("InteractionFeatures")
@dataclass(frozen=True)
class InteractionFeatures:
    """How many interactions the user and the item have, and how recent those are."""

    repeats: bool
    """Whether to add how often, and how long ago, the user had the item."""

    def fit(self, known: Ratings) -> Features:
        return _Statistics(known.interactions(), self.repeats).columns


@stored("PopularityAmong")
@dataclass(frozen=True, eq=False)
class PopularityAmong:
    """An item's count among the test's users, who may be of one market or be the more active."""

    users: Codes

    def fit(self, known: Ratings) -> Features:
        pairs = known.interactions().pairs
        counts = np.bincount(pairs.items, minlength=pairs.items.max() + 2)
        theirs = np.bincount(pairs.items[np.isin(pairs.users, self.users)], minlength=len(counts))
        about = {"count": np.log1p(theirs), "share": theirs / (counts + 1)}

        def columns(queries: Queries, candidates: Candidates) -> dict[str, Column]:
            items = known_or_last(candidates.pairs.items, len(counts))
            return as_columns((f"item: {n} among the test's users", about[n][items]) for n in about)

        return columns


def columns_from(
    sources: Iterable[Features], queries: Queries, candidates: Candidates
) -> dict[str, Column]:
    """The columns that these fitted sources give, one after another."""
    columns: dict[str, Column] = {}
    for source in sources:
        columns |= source(
            queries, replace(candidates, pairs=candidates.pairs.with_columns(columns))
        )
    return columns


def as_columns(features: Iterable[tuple[str, NDArray[np.number]]]) -> dict[str, Column]:
    """In half precision: trees tell only 255 values apart, and there can be millions of rows."""
    return {name: Column("number", values.astype(np.float16)) for name, values in features}


class Ages:
    """Turns times into ages: 0 for the latest training row or any later one, 1 for the earliest."""

    def __init__(self, trained: Seconds | None) -> None:
        self._end = self._span = 1.0
        if trained is not None:
            self._end, self._span = trained.max(), np.ptp(trained) or 1

    def __call__(self, times: Seconds) -> Floats:
        return np.asarray(((self._end - times) / self._span).clip(0), np.float32)


class _Statistics:
    """An item's statistics come from the training data, and a user's from their history."""

    def __init__(self, known: Ratings, repeats: bool) -> None:
        pairs, self._repeats, self._limits = known.pairs, repeats, {}
        self._ages = Ages(pairs.times)
        if pairs.times is not None:
            ages = self._ages(pairs.times)
            self._limits = {name: np.quantile(ages, share) for name, share in _LATELY.items()}
        self._item_counts = np.bincount(pairs.items, minlength=pairs.items.max() + 2)
        partners = np.bincount(pairs.users)[pairs.users]
        self._items = dict(self._statistics(pairs.items, len(self._item_counts), partners, known))

    def columns(self, queries: Queries, candidates: Candidates) -> dict[str, Column]:
        return as_columns(self._features(queries, candidates))

    def _features(self, queries: Queries, candidates: Candidates) -> Iterator[tuple[str, Floats]]:
        (owners, at), histories = queries.interactions, queries.histories
        history = histories.rows.take(at)
        if histories.ratings is not None:
            history = replace(history, values=histories.ratings[at])
        partners = self._item_counts[known_or_last(history.pairs.items, len(self._item_counts))]
        users = dict(self._statistics(owners, len(queries), partners, history))
        asking = candidates.query_of_row
        items = known_or_last(candidates.pairs.items, len(self._item_counts))
        sides = {"user": (users, asking), "item": (self._items, items)}
        for side, (about, codes) in sides.items():
            for name, values in about.items():
                yield f"{side}: {name}", values[codes]
        for side, other in (("item", "user"), ("user", "item")):
            (about, codes), (theirs, their_codes) = sides[side], sides[other]
            usual = theirs["partners' count"][their_codes]
            yield f"{side}: count, less the {other}'s usual", about["count"][codes] - usual
        if self._repeats:
            had, groups = np.unique(pair_keys(owners, history.pairs.items), return_inverse=True)
            rows = places_among(pair_keys(asking, candidates.pairs.items), had)
            counts = np.bincount(groups, minlength=len(had) + 1)
            yield "times had", counts.clip(max=2_000).astype(np.float32)[rows]
            if history.pairs.times is not None:
                least = np.full(len(counts), np.nan, np.float32)
                np.fmin.at(least, groups, self._ages(history.pairs.times))
                yield "time since had", least[rows]

    def _statistics(
        self, codes: Codes, n_codes: int, partners: Offsets, rows: Ratings
    ) -> Iterator[tuple[str, Floats]]:
        """Statistics of each code's rows. `partners` has, for each row, the other side's count."""
        counts = np.bincount(codes, minlength=n_codes)

        def mean(each: NDArray[np.floating | np.bool_]) -> Floats:
            sums = np.bincount(codes, each, n_codes)
            return np.asarray(sums / np.where(counts, counts, np.nan), np.float32)

        yield "count", np.log1p(counts).astype(np.float32)
        yield "partners' count", mean(np.log1p(partners))
        yield "mean value", mean(rows.values).clip(max=np.finfo(np.float16).max)
        if rows.pairs.times is not None:
            yield "mean age", mean(ages := self._ages(rows.pairs.times))
            for name, limit in self._limits.items():
                yield f"share in the last {name}", mean(ages <= limit)
