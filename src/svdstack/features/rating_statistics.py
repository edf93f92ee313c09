"""Statistics of each user's and each item's ratings: overall, over time and by level."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Seconds
from svdstack.data.ids import known_or_last, rows_to_grow
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.stored import (
    Sizes,
    shaped,
    stored,
)
from svdstack.data.times import DAY
from svdstack.features.target_encoding import ITEM, USER, CrossKeys, Groups

_PRIOR_COUNT = 3  # imagined ratings of the overall mean and spread, which steady small samples
N_PROFILE_COLUMNS = 4
COLD_COLUMNS = (0, N_PROFILE_COLUMNS)
"""The meta-features that are 1 for a user, or an item, without ratings."""


@stored("Profiles")
@dataclass(frozen=True, eq=False)
class Profiles:
    """For each user and item: whether it is cold, its log count, its mean and its spread."""

    users: Floats
    items: Floats

    @staticmethod
    def of(ratings: Ratings) -> Profiles:
        values = _standard(ratings.values, ratings.values)
        return Profiles(
            _profile(ratings.pairs.users, values), _profile(ratings.pairs.items, values)
        )

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Profiles:
        """With the rows of the users in `new` taken from it. As in the members, no other moves."""
        theirs = _profile(new.pairs.users, _standard(new.values, trained_on.values))
        users = self.users[rows_to_grow(len(self.users), len(theirs))]
        users[new.pairs.users] = theirs[new.pairs.users]
        return Profiles(users, self.items)

    def lookup(self, pairs: Pairs) -> Floats:
        users = self.users[known_or_last(pairs.users, len(self.users))]
        return np.hstack([users, self.items[known_or_last(pairs.items, len(self.items))]])

    def check(self, sizes: Sizes) -> None:
        sizes.check_tables("profiles", len(self.users), len(self.items))
        for side in (self.users, self.items):
            shaped("the profiles", (len(side), N_PROFILE_COLUMNS), side)


def meta_features(ratings: Ratings, pairs: Pairs) -> Floats:
    """One row for each pair. For a fold's pairs, give the ratings without that fold."""
    return Profiles.of(ratings).lookup(pairs)


def _standard(values: Floats, among: Floats) -> Floats:
    return np.asarray((values - among.mean()) / (among.std() or 1))


def _profile(codes: Codes, values: Floats) -> Floats:
    counts, sums, squares = np.zeros((3, codes.max() + 2))
    np.add.at(counts, codes, 1.0)
    for start in range(0, len(codes), 2**20):  # in pieces, to bound the 64-bit temporaries
        piece, at = values[start : start + 2**20].astype(np.float64), codes[start : start + 2**20]
        np.add.at(sums, at, piece)
        np.add.at(squares, at, piece * piece)
    scatter = (squares - sums * sums / counts.clip(min=1)).clip(min=0)
    spread = np.sqrt((scatter + _PRIOR_COUNT) / ((counts - 1).clip(min=0) + _PRIOR_COUNT))
    columns = [counts == 0, np.log1p(counts), sums / (counts + _PRIOR_COUNT), spread]
    return np.column_stack(columns).astype(np.float32)


WINDOWS = {
    "the same second": 0,
    "a minute": 60,
    "ten minutes": 600,
    "a day": DAY,
    "a month": 30 * DAY,
}
_BITS = 34  # of a key, for the time: five centuries of seconds around 1970


class Timeline:
    """Ratings at one moment count together, so a file's order of rows says nothing."""

    def __init__(self, codes: Codes, times: Seconds) -> None:
        keys, timed = _keys(codes, times), np.flatnonzero(~np.isnan(times))
        self._order = timed[np.argsort(keys[timed], kind="stable")]
        self._keys = keys[self._order]

    def totals(self, values: Floats) -> NDArray[np.float64]:
        """Running sums: those of the rows between two places are a difference of two."""
        sums = values[self._order].cumsum(axis=0, dtype=np.float64)
        return np.concatenate([np.zeros((1, *sums.shape[1:])), sums])

    def around(self, codes: Codes, times: Seconds, seconds: int) -> tuple[Codes, Codes]:
        """Where the same owner's rows within so many seconds start and end."""
        return self._place(_keys(codes, times - seconds)), self._place(
            _keys(codes, times + seconds) + 1
        )

    def describe(
        self,
        codes: Codes,
        times: Seconds,
        expected: Floats,
        totals: NDArray[np.float64],
        closely: bool,
    ) -> Iterator[tuple[str, NDArray[np.floating]]]:
        """`totals` are of the ratings and their residuals. `closely` adds the short windows."""
        now = _keys(codes, times)
        first, last = (self._place((codes.astype(np.int64) + n) << _BITS) for n in (0, 1))
        before, after = self._place(now), self._place(now + 1)

        def seconds_to(places: Codes, exists: NDArray[np.bool_]) -> NDArray[np.float64]:
            return np.where(exists, self._keys.take(places, mode="clip") - now, np.nan)

        yield "time since the first rating", -seconds_to(first, last > first)
        yield "time until the last rating", seconds_to(last - 1, last > first)
        yield "time since the rating before", -seconds_to(before - 1, before > first)
        yield "time until the next rating", seconds_to(after, last > after)
        yield "ratings before", np.asarray(before - first, float)
        yield "place in the history", ((before + after) / 2 - first + 0.5) / (last - first + 1)
        windows = WINDOWS if closely else ["a month"]
        spans = {f"within {name}": self.around(codes, times, WINDOWS[name]) for name in windows}
        if closely:
            earlier, later = (self._keys.take(at, mode="clip") for at in (before - 1, after))
            spans["of the moment before"] = self._place(earlier).clip(first, before), before
            spans["of the moment after"] = after, self._place(later + 1).clip(after, last)
        for name, (start, end) in spans.items():
            counts, (plain, residual) = end - start, (totals[end] - totals[start]).T
            yield f"count {name}", np.asarray(counts, float)
            yield f"mean {name}", plain / np.where(counts, counts, np.nan) - expected
            yield f"mean residual {name}", residual / (counts + 2)

    def _place(self, keys: NDArray[np.int64]) -> Codes:
        return np.searchsorted(self._keys, keys).astype(np.int32)


def _keys(codes: Codes, times: Seconds) -> NDArray[np.int64]:
    seconds = (np.nan_to_num(times) + 2 ** (_BITS - 1)).clip(0, 2**_BITS - 2).astype(np.int64)
    return np.asarray((codes.astype(np.int64) << _BITS) + seconds)


_CROSSES = ((USER,), (ITEM,), (USER, ITEM))
_WINDOWS = ("the same second", "ten minutes")
N_HISTOGRAMS = len(_CROSSES) + len(_WINDOWS)


class Histograms:
    def __init__(self, known: Ratings, levels: Floats) -> None:
        is_level = np.abs(known.values[:, None] - levels).argmin(axis=1) == np.c_[: len(levels)]
        keys = CrossKeys(known.pairs)
        self._groups = [Groups(keys.of(cross)) for cross in _CROSSES]
        self._counts = [np.column_stack([*map(groups.sums, is_level)]) for groups in self._groups]
        self._line = None
        if known.pairs.times is not None:
            self._line = Timeline(known.pairs.users, known.pairs.times)
            self._totals = self._line.totals(is_level.T)

    def lookup(self, pairs: Pairs) -> Floats:
        """Counts by pair, histogram and level. Without times, those of the windows are zero."""
        keys = CrossKeys(pairs)
        found = np.zeros((len(pairs), N_HISTOGRAMS, self._counts[0].shape[1]), np.float32)
        for n, cross in enumerate(_CROSSES):
            found[:, n] = self._counts[n][self._groups[n].find(keys.of(cross))]
        if self._line and pairs.times is not None:
            for n, window in enumerate(_WINDOWS, len(_CROSSES)):
                start, end = self._line.around(pairs.users, pairs.times, WINDOWS[window])
                found[:, n] = self._totals[end] - self._totals[start]
        return found
