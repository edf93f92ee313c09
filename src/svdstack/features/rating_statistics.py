"""Statistics of each user's and each item's ratings: overall, over time and by level."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Doubles, Floats, Mask, Seconds
from svdstack.data.ids import known_or_last, rows_to_grow
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.stored import Sizes, shaped, stored
from svdstack.data.times import DAY
from svdstack.features.target_encoding import (
    ITEM,
    USER,
    Cross,
    CrossKeys,
    NamedValues,
    RowGroups,
    TargetEncoder,
)

_PRIOR_COUNT = 3  # pseudo-ratings that shrink a profile towards the overall mean and spread
N_PROFILE_COLUMNS = 4
COLD_COLUMNS = (0, N_PROFILE_COLUMNS)
"""The meta-features that are 1 for a user, or an item, without ratings."""


WINDOWS = {
    "the same second": 0,
    "a minute": 60,
    "ten minutes": 600,
    "a day": DAY,
    "a month": 30 * DAY,
}
_BITS = 34  # the bits of a sort key that hold the time: five centuries of seconds around 1970
_CROSSES = ((USER,), (ITEM,), (USER, ITEM))
_HISTOGRAM_WINDOWS = ("the same second", "ten minutes")
N_HISTOGRAMS = len(_CROSSES) + len(_HISTOGRAM_WINDOWS)


@stored("Profiles")
@dataclass(frozen=True, eq=False)
class Profiles:
    """The stacker's meta-features: each user's and item's coldness, log count, mean and spread.

    Both tables have a last row for unknown codes.
    """

    users: Floats
    items: Floats

    @staticmethod
    def of(ratings: Ratings) -> Profiles:
        values = _standardised(ratings.values, ratings.values)
        return Profiles(
            _profile(ratings.pairs.users, values), _profile(ratings.pairs.items, values)
        )

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Profiles:
        """A copy with the profiles of the users in `new` recomputed from it."""
        theirs = _profile(new.pairs.users, _standardised(new.values, trained_on.values))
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


def _standardised(values: Floats, reference: Floats) -> Floats:
    return np.asarray((values - reference.mean()) / (reference.std() or 1))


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


class Histograms:
    """Counts of each rating level: the user's, the item's, the pair's, and the user's recent ones.

    They are the features of the model of class probabilities.
    """

    def __init__(self, known: Ratings, levels: Floats) -> None:
        nearest, keys = (
            np.abs(known.values[:, None] - levels).argmin(axis=1),
            CrossKeys(known.pairs),
        )
        self._groups = [RowGroups(keys.of(cross)) for cross in _CROSSES]
        self._counts = [groups.histograms(nearest, len(levels)) for groups in self._groups]
        self._timeline = None
        if (times := known.pairs.times) is not None:
            is_level = nearest[:, None] == np.arange(len(levels))
            self._timeline = Timeline(known.pairs.users, times, is_level)

    def lookup(self, pairs: Pairs) -> Floats:
        """Counts by pair, histogram and level. Without times, those of the windows are zero."""
        keys = CrossKeys(pairs)
        found = np.zeros((len(pairs), N_HISTOGRAMS, self._counts[0].shape[1]), np.float32)
        for n, cross in enumerate(_CROSSES):
            found[:, n] = self._counts[n][self._groups[n].find(keys.of(cross))]
        if self._timeline and pairs.times is not None:
            for n, window in enumerate(_HISTOGRAM_WINDOWS, len(_CROSSES)):
                span = self._timeline.around(pairs.users, pairs.times, WINDOWS[window])
                found[:, n] = self._timeline.sums(*span)
        return found


class RatingFeatures:
    """The trees' features from the `known` ratings. Use it only on rows outside `known`."""

    def __init__(self, known: Ratings, crosses: tuple[Cross, ...], bars: Floats) -> None:
        self._encoder, self._timelines = TargetEncoder(known, crosses, bars), {}
        if (times := known.pairs.times) is not None:
            values = np.column_stack([known.values, self._encoder.residuals])
            for side, codes in (("user", known.pairs.users), ("item", known.pairs.items)):
                self._timelines[side] = Timeline(codes, times, values)

    def features(self, pairs: Pairs, expected: Floats) -> NamedValues:
        """The target encodings, then the user's and the item's ratings around the row's time."""
        yield from self._encoder.features(pairs, expected)
        times = np.full(len(pairs), np.nan) if pairs.times is None else pairs.times
        for side, timeline in self._timelines.items():
            codes = pairs.users if side == "user" else pairs.items
            for name, values in timeline.features(codes, times, expected, detailed=side == "user"):
                yield f"{side}: {name}", np.where(np.isnan(times), np.nan, values)


class Timeline:
    """Each user's (or item's) rows in order of time, with running sums of their `values`.

    Rows of the same second always count together, so no feature depends on the order of a file.
    """

    def __init__(self, codes: Codes, times: Seconds, values: Floats | Mask) -> None:
        keys, timed = _keys(codes, times), np.flatnonzero(~np.isnan(times))
        order = timed[np.argsort(keys[timed], kind="stable")]
        sums = values[order].cumsum(axis=0, dtype=np.float64)
        self._keys, self._totals = keys[order], np.vstack([np.zeros(values.shape[1]), sums])

    def around(self, codes: Codes, times: Seconds, seconds: float) -> tuple[Codes, Codes]:
        """Where each code's rows that are within `seconds` of its time start and end."""
        earliest, latest = _keys(codes, times - seconds), _keys(codes, times + seconds)
        return self._place(earliest), self._place(latest + 1)

    def seconds_to(self, places: Codes, codes: Codes, times: Seconds) -> Doubles:
        """How long after its time each code's row at this place came. NaN if it is another's."""
        if not len(self._keys):
            return np.full(len(codes), np.nan)
        keys = self._keys.take(places, mode="clip")
        exists = (places >= 0) & (places < len(self._keys)) & (keys >> _BITS == codes)
        return np.where(exists, keys - _keys(codes, times), np.nan)

    def sums(self, start: Codes, end: Codes) -> Doubles:
        """The sum of each column of the values, over the rows from `start` up to `end`."""
        return np.asarray(self._totals[end] - self._totals[start])

    def features(
        self, codes: Codes, times: Seconds, expected: Floats, *, detailed: bool
    ) -> NamedValues:
        """For values that are (rating, residual). `detailed` adds the windows below a month."""
        now = _keys(codes, times)
        first, last = (self._place((codes.astype(np.int64) + n) << _BITS) for n in (0, 1))
        before, after = self._place(now), self._place(now + 1)
        seconds_to = partial(self.seconds_to, codes=codes, times=times)
        yield "time since the first rating", -seconds_to(first)
        yield "time until the last rating", seconds_to(last - 1)
        yield "time since the rating before", -seconds_to(before - 1)
        yield "time until the next rating", seconds_to(after)
        yield "ratings before", np.asarray(before - first, float)
        yield "place in the history", ((before + after) / 2 - first + 0.5) / (last - first + 1)
        windows = WINDOWS if detailed else ["a month"]
        spans = {f"within {name}": self.around(codes, times, WINDOWS[name]) for name in windows}
        if detailed:
            earlier, later = (self._keys.take(at, mode="clip") for at in (before - 1, after))
            spans["of the moment before"] = self._place(earlier).clip(first, before), before
            spans["of the moment after"] = after, self._place(later + 1).clip(after, last)
        for name, (start, end) in spans.items():
            counts, (plain, residual) = end - start, self.sums(start, end).T
            yield f"count {name}", np.asarray(counts, float)
            yield f"mean {name}", plain / np.where(counts, counts, np.nan) - expected
            yield f"mean residual {name}", residual / (counts + 2)

    def _place(self, keys: NDArray[np.int64]) -> Codes:
        return np.searchsorted(self._keys, keys).astype(np.int32)


def _keys(codes: Codes, times: Seconds) -> NDArray[np.int64]:
    """Integers that sort by code and then by time."""
    seconds = (np.nan_to_num(times) + 2 ** (_BITS - 1)).clip(0, 2**_BITS - 2).astype(np.int64)
    return np.asarray((codes.astype(np.int64) << _BITS) + seconds)
