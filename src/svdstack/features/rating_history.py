"""Features from the ratings that a row's user and item have, over time and by level."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Seconds
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.times import DAY
from svdstack.features.target_encoding import ITEM, USER, Groups, Keyring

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
        keys = Keyring(known.pairs)
        self._groups = [Groups(keys.of(cross)) for cross in _CROSSES]
        self._counts = [np.column_stack([*map(groups.sums, is_level)]) for groups in self._groups]
        self._line = None
        if known.pairs.times is not None:
            self._line = Timeline(known.pairs.users, known.pairs.times)
            self._totals = self._line.totals(is_level.T)

    def lookup(self, pairs: Pairs) -> Floats:
        """Counts by pair, histogram and level. Without times, those of the windows are zero."""
        keys = Keyring(pairs)
        found = np.zeros((len(pairs), N_HISTOGRAMS, self._counts[0].shape[1]), np.float32)
        for n, cross in enumerate(_CROSSES):
            found[:, n] = self._counts[n][self._groups[n].find(keys.of(cross))]
        if self._line and pairs.times is not None:
            for n, window in enumerate(_WINDOWS, len(_CROSSES)):
                start, end = self._line.around(pairs.users, pairs.times, WINDOWS[window])
                found[:, n] = self._totals[end] - self._totals[start]
        return found
