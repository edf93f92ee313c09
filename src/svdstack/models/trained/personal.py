"""Scorers that work a user's scores out from their history when asked.

They keep nothing else about a user, so a new user needs only a history.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.models.kernels.choosing import NO_KEY, Keys, in_order
from svdstack.models.kernels.sorting import Offsets
from svdstack.models.trained.history import History
from svdstack.models.trained.scorer import Scorer, Top
from svdstack.models.trained.sparse_rows import SparseRows

Mask = NDArray[np.bool_]
NO_SCALE = (0.0, 1.0)
"""Scores are never clipped, so a scorer's `scale` means nothing."""
_BLOCK = 2048  # users whose vectors or neighbours are in memory at once


@dataclass(frozen=True, eq=False)
class Blockwise(Scorer):
    """Takes the requests apart into blocks of users, with no item that the model does not have."""

    @property
    @abstractmethod
    def n_items(self) -> int: ...

    @abstractmethod
    def _choose(self, users: Codes, barred: SparseRows, allowed: Mask, best: Keys) -> None:
        """Write each user's best keys over the start of their row of `best`, in any order."""

    @abstractmethod
    def _score(self, users: Codes, starts: Offsets, items: Codes) -> Floats:
        """The scores of `items[starts[r]:starts[r + 1]]` for each `users[r]`."""

    def top(
        self, users: Codes, n: int, barred: csr_array | None = None, allowed: Mask | None = None
    ) -> Top:
        bars, mask = SparseRows.empty(0, self.n_items), np.full(self.n_items, allowed is None)
        if barred is not None:
            too_wide = barred.shape[1] > self.n_items
            bars = SparseRows.of(barred[:, : self.n_items] if too_wide else barred)
        if allowed is not None:
            mask[: len(allowed)] = allowed[: self.n_items]
        best = np.full((len(users), n), NO_KEY)
        for first in range(0, len(users) if n else 0, _BLOCK):
            rows = np.arange(first, min(first + _BLOCK, len(users)))
            self._choose(users[rows], bars.take(rows), mask, best[first : first + _BLOCK])
        return Top(*in_order(best))

    def estimate(self, pairs: Pairs) -> Floats:
        out = np.zeros(len(pairs), np.float32)
        known = np.flatnonzero((pairs.items >= 0) & (pairs.items < self.n_items))
        rows = known[np.argsort(pairs.users[known], kind="stable")]
        users = pairs.users[rows]
        starts = np.append(np.flatnonzero(np.diff(users, prepend=users[:1] - 1)), len(rows))
        for first in range(0, len(starts) - 1, _BLOCK):
            bounds = starts[first : first + _BLOCK + 1]
            block = rows[bounds[0] : bounds[-1]]
            out[block] = self._score(users[bounds[:-1]], bounds - bounds[0], pairs.items[block])
        return out


@dataclass(frozen=True, eq=False)
class Personal(Blockwise):
    history: History

    @property
    def n_items(self) -> int:
        return self.history.rows.n_columns

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        return replace(self, history=self.history.replaced(new))
