"""Rows as numbers for a tabular model, from their own columns and from other rows' ratings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from svdstack.features.columns import Column, Kind
from svdstack.features.crosses import ITEM, USER, Cross, Groups, Keyring, title
from svdstack.features.effects import Effects, columns_in
from svdstack.features.ratings import Floats, Pairs, Ratings, Seconds
from svdstack.features.time_units import DAY
from svdstack.features.timelines import Timeline

Named = Iterator[tuple[str, Any]]
"""Features: the name and the values of each."""
_BIAS_SHRINKAGE, _BIAS_SWEEPS = 3, 3
_MAX_BARS = 6


class Describer:
    """What some ratings say of other rows. They must not include those rows' own."""

    def __init__(self, known: Ratings, crosses: tuple[Cross, ...], bars: Floats) -> None:
        """`bars` are the upper ends of a histogram's bars, as `histogram_bars` gives them."""
        self._crosses, self._bars = crosses, bars
        keys, values = Keyring(known.pairs), known.values
        self._groups = {cross: Groups(keys.of(cross)) for cross in crosses}
        sides = self._groups[USER,], self._groups[ITEM,]
        self._biases, residuals = _biases(sides, values - values.mean())
        self._sums = {
            cross: (groups.sums(values), groups.sums(residuals))
            for cross, groups in self._groups.items()
        }
        several = len(columns_in(list(crosses))) > 1
        self._effects = Effects(known, self._groups, keys) if several else None
        in_bar = np.searchsorted(bars[:-1], values)
        self._histograms = [[side.sums(in_bar == n) for n in range(len(bars))] for side in sides]
        self._squares = [side.sums(residuals**2) for side in sides]
        self._timelines, both = {}, np.column_stack([values, residuals])
        if (times := known.pairs.times) is not None:
            for side, codes in (("user", known.pairs.users), ("item", known.pairs.items)):
                self._timelines[side] = (line := Timeline(codes, times)), line.totals(both)

    def describe(self, pairs: Pairs, expected: Floats) -> Named:
        """Means are given less what is `expected` of the row, since trees cannot subtract."""
        keys = Keyring(pairs)
        found = {cross: groups.find(keys.of(cross)) for cross, groups in self._groups.items()}
        for cross, at in found.items():
            counts = self._groups[cross].counts[at]
            plain, residual = (sums[at] for sums in self._sums[cross])
            yield f"{title(cross)}: count", counts
            yield f"{title(cross)}: mean", plain / np.where(counts, counts, np.nan) - expected
            if cross not in ((USER,), (ITEM,)):
                yield f"{title(cross)}: mean residual", residual / (counts + 1)
        if self._effects:
            yield from self._effects.describe(keys, expected)
        for n, side in enumerate((USER, ITEM)):
            at, name = found[side,], title((side,))
            counts = self._groups[side,].counts[at]
            yield f"{name}: bias", self._biases[n][at]
            yield (
                f"{name}: spread",
                np.where(counts > 1, self._squares[n][at] / (counts + 1), np.nan),
            )
            for bar, heights in zip(self._bars, self._histograms[n], strict=True):
                yield f"{name}: histogram up to {bar:.3g}", heights[at] / (counts + 1)
        times = np.full(len(pairs), np.nan) if pairs.times is None else pairs.times
        for side, (line, totals) in self._timelines.items():
            codes = pairs.users if side == "user" else pairs.items
            for name, values in line.describe(codes, times, expected, totals, side == "user"):
                yield f"{side}: {name}", np.where(np.isnan(times), np.nan, values)


def histogram_bars(values: Floats) -> Floats:
    """Each level, or where there are many, some quantiles."""
    levels = np.unique(values)
    if len(levels) > 2 * _MAX_BARS:
        levels = np.unique(np.quantile(values, np.arange(1, _MAX_BARS + 1) / _MAX_BARS))
    return levels.astype(np.float32)


def _biases(sides: tuple[Groups, Groups], centred: Floats) -> tuple[list[Floats], Floats]:
    """Each user's and each item's bias, and what they leave of the ratings."""
    biases = [np.zeros_like(side.counts) for side in sides]
    residuals = centred.copy()
    for _ in range(_BIAS_SWEEPS):
        for n, side in enumerate(sides):
            residuals += biases[n][side.codes]
            biases[n] = side.sums(residuals) / (side.counts + _BIAS_SHRINKAGE)
            residuals -= biases[n][side.codes]
    return biases, residuals


def own_features(pairs: Pairs, kinds: dict[str, Kind], has_times: bool) -> Named:
    """What rows say by themselves. A column that they lack gives missing values."""
    missing = np.full(len(pairs), np.nan)
    if has_times:
        yield from _calendar("time", missing if pairs.times is None else pairs.times)
    for name, kind in kinds.items():
        column = pairs.context.get(name)
        if kind == "number":
            yield name, column.values if column else missing
        elif kind == "date":
            yield from _calendar(name, column.values if column else missing)
        elif kind in ("list", "text"):
            yield from _measures(
                name, column or Column(kind, pd.Categorical(missing, pd.Index([], dtype="str")))
            )


def _calendar(name: str, seconds: Seconds) -> Named:
    days = seconds / DAY
    yield name, days
    yield f"{name}: hour", days % 1 * 24
    yield f"{name}: weekday", np.floor(days + 3) % 7


def _measures(name: str, column: Column) -> Named:
    """Of each distinct text, once."""
    used = column.values.remove_unused_categories()
    texts = pd.Series(used.categories, dtype="str").str
    if column.kind == "text":
        measures = {
            "length": texts.len(),
            "exclamations": texts.count("!"),
            "questions": texts.count(r"\?"),
        }
    else:
        first = pd.to_numeric(texts.replace(r"\|.*", "", regex=True), errors="coerce")
        last = pd.to_numeric(texts.replace(r".*\|", "", regex=True), errors="coerce")
        measures = {
            "length": texts.count(r"\|") + 1,
            "first": first,
            "last": last,
            "last less first": last - first,
        }
    for measure, values in measures.items():
        yield (
            f"{name}: {measure}",
            np.append(values.to_numpy(float, na_value=np.nan), np.nan)[used.codes],
        )
