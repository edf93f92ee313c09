"""How often each level was given by a row's user, to its item, and around its time."""

from __future__ import annotations

import numpy as np

from svdstack.features.crosses import ITEM, USER, Groups, Keyring
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.features.timelines import WINDOWS, Timeline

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
