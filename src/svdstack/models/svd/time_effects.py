"""The time effects of time-SVD++ and the Bayesian models: drifting biases, and windows of time.

A *term* is a family of effects, such as one for each user and day. Each row has one effect of each
term, with a weight.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Doubles, Floats, Seconds
from svdstack.data.interactions import Dataset, Pairs
from svdstack.data.repeats import starts_of_runs
from svdstack.data.stored import LARGEST_WEIGHT, MAY_BE_NAN, Sizes, require, shaped, stored, within
from svdstack.data.times import DAY

_WINDOWS = (120.0, 1_200.0, DAY, 14 * DAY, 180 * DAY)
_DRIFT_POWER = 0.4  # Koren's β
_MIN_SHARED = 0.2  # of the ratings must share a window with another, or its length is not used


@stored("TimeEffects")
@dataclass(frozen=True, eq=False)
class TimeEffects:
    """Time terms with a learnt value for each of their effects."""

    terms: tuple[Term, ...] = ()
    values: tuple[Floats, ...] = ()

    def total(self, pairs: Pairs) -> Floats:
        total = np.zeros(len(pairs), np.float32)
        if pairs.times is not None:
            for term, values in zip(self.terms, self.values, strict=True):
                at, weights = locate(term, pairs)
                total += weights * values[at]
        return total

    def transposed(self) -> TimeEffects:
        terms = tuple(replace(term, on_items=not term.on_items) for term in self.terms)
        return TimeEffects(terms, self.values)

    def check(self, sizes: Sizes) -> None:
        require(len(self.terms) == len(self.values), "the time effects do not match their terms")
        for term, values in zip(self.terms, self.values, strict=True):
            require(len(term), "a time term is empty")
            shaped("the time effects", (len(term),), values)
            within("the time effects", -LARGEST_WEIGHT, LARGEST_WEIGHT, values)


@stored("Windows")
@dataclass(frozen=True, eq=False)
class Windows:
    """One effect for each user (or item) and window of time in which it has ratings."""

    on_items: bool
    seconds: float
    keys: NDArray[np.int64]
    """One for each effect, sorted: the code in the high 32 bits, plus the window's number."""

    def __len__(self) -> int:
        return len(self.keys)

    def locate(self, codes: Codes, times: Seconds) -> tuple[Codes, Floats]:
        """The index of each row's effect, and its weight: 1, or 0 if the window is unknown."""
        keys = _keys(codes, np.nan_to_num(times), self.seconds)
        order, at = np.argsort(keys), np.empty(len(keys), np.int32)
        # In any other order, nearly every step of the search would miss the cache.
        at[order] = np.searchsorted(self.keys, keys[order]).clip(max=len(self) - 1)
        return at, ((self.keys[at] == keys) & ~np.isnan(times)).astype(np.float32)

    def check(self, sizes: Sizes) -> None:
        shaped("the windows of time", (len(self),), self.keys)
        in_order = (self.keys[:-1] < self.keys[1:]).all()
        require(in_order and self.seconds >= 1, "the windows of time are out of order")


@stored("Drift")
@dataclass(frozen=True, eq=False)
class Drift:
    """One slope for each user (or item), on sign(t − t̄) |t − t̄|^0.4."""

    on_items: bool
    centres: Annotated[Seconds, MAY_BE_NAN]
    """The mean time of each user's (or item's) ratings, or NaN."""
    unit: float
    """The root mean square of that function in training, by which it is divided."""

    def __len__(self) -> int:
        return len(self.centres)

    def locate(self, codes: Codes, times: Seconds) -> tuple[Codes, Floats]:
        at = codes.clip(0, len(self) - 1)
        return at, (_drift((times - self.centres[at]) * (at == codes)) / self.unit).astype(
            np.float32
        )

    def check(self, sizes: Sizes) -> None:
        shaped("the mean times", (len(self),), self.centres)
        require(self.unit > 0, "a drift has no unit")


Term = Windows | Drift
Located = tuple[Term, Codes, Floats]
"""A term, with each training rating's effect in it and that effect's weight."""


def locate(term: Term, pairs: Pairs) -> tuple[Codes, Floats]:
    assert pairs.times is not None
    return term.locate(pairs.items if term.on_items else pairs.users, pairs.times)


def time_terms(data: Dataset) -> tuple[Located, ...]:
    """The terms for which these ratings have enough data."""
    pairs = data.ratings.pairs
    if pairs.times is None:
        return ()
    return (
        *_side_terms(False, pairs.users, data.n_users, pairs.times),
        *_side_terms(True, pairs.items, data.n_items, pairs.times),
    )


def _side_terms(on_items: bool, codes: Codes, size: int, times: Seconds) -> Iterator[Located]:
    counts = np.bincount(codes, minlength=size)
    centres = np.bincount(codes, times, size) / np.where(counts, counts, np.nan)
    drifts = _drift(times - centres[codes])
    if unit := float(np.sqrt(np.mean(np.square(drifts.astype(np.float32))))):
        # With a unit below 1, a slope learnt within one session would be huge at later dates.
        term = Drift(on_items, centres, max(unit, 1.0))
        yield term, codes, (drifts / term.unit).astype(np.float32)
    del drifts

    # Every window is made of the shortest ones, so the ratings are sorted only once.
    shortest = _keys(codes, times, _WINDOWS[0])
    order = np.argsort(shortest)
    firsts = np.flatnonzero(starts_of_runs(shortest[order]))
    cell_of = np.empty(len(codes), np.int32)
    cell_of[order] = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(codes)))
    cells = codes[order[firsts]], times[order[firsts]]
    coarser, ones = int(np.count_nonzero(counts)), np.ones(len(codes), np.float32)
    for seconds in reversed(_WINDOWS):
        keys = _keys(*cells, seconds)
        is_new = starts_of_runs(keys)
        sizes = np.diff(firsts[is_new], append=len(codes))
        # A window that cuts the ratings no finer than the last one would only repeat it.
        if len(sizes) > 1.02 * coarser and sizes[sizes > 1].sum() >= _MIN_SHARED * len(codes):
            at = is_new.cumsum(dtype=np.int32) - 1
            yield Windows(on_items, seconds, keys[is_new]), at.take(cell_of), ones
            coarser = len(sizes)


def _drift(seconds: Seconds) -> Doubles:
    """sign(t) |t|^0.4 of a time in days, or 0 if it is unknown."""
    days = np.nan_to_num(seconds) / DAY
    return np.asarray(np.sign(days) * np.abs(days) ** _DRIFT_POWER)


def _keys(codes: Codes, times: Seconds, seconds: float) -> NDArray[np.int64]:
    windows = np.floor(times / seconds).clip(-(2**31), 2**31 - 1).astype(np.int64)
    return (codes.astype(np.int64) << 32) + windows
