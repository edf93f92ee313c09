"""The table of features that trees learn from. No row's features know its own part's ratings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.arrays import Floats, Seconds
from svdstack.data.columns import PART, Column, ColumnKind
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Dataset, Pairs, Ratings, SideFeatures
from svdstack.data.stored import Sizes, require, stored
from svdstack.data.times import DAY
from svdstack.features.rating_statistics import Timeline
from svdstack.features.target_encoding import (
    ITEM,
    MAX_CROSSES,
    USER,
    Cross,
    CrossKeys,
    Effects,
    Groups,
    choose_crosses,
    columns_in,
    title,
)

Named = Iterator[tuple[str, Any]]
"""Features: the name and the values of each."""
_BIAS_SHRINKAGE, _BIAS_SWEEPS = 3, 3
_MAX_BARS = 6


class Describer:
    """What some ratings say of other rows. They must not include those rows' own."""

    def __init__(self, known: Ratings, crosses: tuple[Cross, ...], bars: Floats) -> None:
        """`bars` are the upper ends of a histogram's bars, as `histogram_bars` gives them."""
        self._crosses, self._bars = crosses, bars
        keys, values = CrossKeys(known.pairs), known.values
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
        keys = CrossKeys(pairs)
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


def own_features(pairs: Pairs, kinds: dict[str, ColumnKind], has_times: bool) -> Named:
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


N_PARTS = 5
MAX_SIDE_FEATURES = 40
_NO_PART = -2


@stored("Tabulator")
@dataclass(frozen=True, eq=False)
class Tabulator:
    known: Ratings
    """The training ratings, with their parts and the columns that the crosses need."""
    crosses: tuple[Cross, ...]
    bars: Floats
    kinds: dict[str, ColumnKind]
    about_users: Floats
    about_items: Floats
    """From the side tables: a row for each code, and a last one for all that are unknown."""
    turned: bool = False
    """Whether the features call the rows' items users, and their users items."""

    @staticmethod
    def of(data: Dataset) -> Tabulator:
        # Other candidates say nothing of a candidate, so they have no crosses.
        known = data.ratings.take(slice(1)) if data.negative_rate else data.ratings
        pairs = known.pairs
        crosses = () if data.negative_rate else choose_crosses(pairs)
        crossed = {name for cross in crosses for name in cross}
        context = {name: column for name, column in pairs.context.items() if name in crossed}
        context[PART] = Column("part", _usable_parts(pairs))
        return Tabulator(
            Ratings(replace(pairs, context=context), known.values),
            crosses,
            histogram_bars(known.values),
            {name: column.kind for name, column in pairs.context.items() if column.is_read},
            _dense(data.user_features, data.n_users),
            _dense(data.item_features, data.n_items),
        )

    def transposed(self) -> Tabulator:
        """The same features, for rows whose users and items are swapped."""
        return replace(self, known=self.known.transposed(), turned=not self.turned)

    @property
    def parts(self) -> NDArray[np.integer]:
        """Of the known rows. Those of the part NEVER only ever describe others."""
        return np.asarray(self.known.pairs.context[PART].values)

    def tabulate(self, pairs: Pairs, expected: Floats) -> tuple[list[str], Floats]:
        """The features' names, and a row of them for each pair, whose rating is `expected`."""
        pairs = pairs.transposed() if self.turned else pairs
        column = pairs.context.get(PART)
        parts = column.values if column else np.full(len(pairs), _NO_PART)
        names, table = [], np.empty((len(pairs), 0), np.float32)
        for part in np.unique(parts):
            rows = np.flatnonzero(parts == part)
            names, columns = map(
                list, zip(*self._features(pairs.take(rows), expected[rows], part), strict=True)
            )
            if not table.size:
                table = np.empty((len(pairs), len(names)), np.float32)
            table[rows] = np.array(columns, np.float32).T
        return names, table

    def _features(self, pairs: Pairs, expected: Floats, part: int) -> Named:
        if self.crosses:
            others = self.parts != part
            describer = self._all if others.all() else self._describer(self.known.take(others))
            for name, values in describer.describe(pairs, expected):
                yield name, values.astype(np.float32)
        for name, values in own_features(pairs, self.kinds, self.known.pairs.times is not None):
            yield name, values.astype(float).clip(-1e38, 1e38)
        for side, codes in (("user", pairs.users), ("item", pairs.items)):
            about = self.about_users if side == "user" else self.about_items
            for values in about[known_or_last(codes, len(about))].T:
                yield f"{side}: side table", values
        if members := [name for name, c in pairs.context.items() if c.kind == "estimate"]:
            yield "members: their blend", expected
            yield "members: their spread", pairs.estimates().std(axis=1)
            for name in members:
                yield name, pairs.context[name].values - (expected if self.crosses else 0)

    @cached_property
    def _all(self) -> Describer:
        return self._describer(self.known)

    def _describer(self, known: Ratings) -> Describer:
        return Describer(known.transposed() if self.turned else known, self.crosses, self.bars)

    def check(self, sizes: Sizes) -> None:
        crosses, context = set(self.crosses), self.known.pairs.context
        require(
            (not crosses or {(USER,), (ITEM,)} <= crosses) and PART in context,
            "the trees lack a column",
        )
        require(len(self.crosses) <= 2 + len(context) + MAX_CROSSES, "there are too many crosses")
        require(0 < len(self.bars) <= 100, "the histograms have no bars, or too many")
        for about in (self.about_users, self.about_items):
            require(about.ndim == 2 and len(about), "a side table is no table")


def _usable_parts(pairs: Pairs) -> NDArray[np.integer]:
    """The run's folds, so that training rows are described as test rows will be; else random.

    Two folds leave a fit one part, which no other could describe. Random parts are numbered
    beyond any fold.
    """
    if (column := pairs.context.get(PART)) and np.ptp(column.values) > 0:
        return np.asarray(column.values, np.int16)
    return (1000 + np.random.default_rng(0).permutation(len(pairs)) % N_PARTS).astype(np.int16)


def _dense(side: SideFeatures | None, n_codes: int) -> Floats:
    """The features that most ids have."""
    if side is None:
        return np.empty((1, 0), np.float32)
    counts = np.bincount(side.matrix.indices, minlength=side.matrix.shape[1])
    commonest = np.sort(np.argsort(-counts, kind="stable")[:MAX_SIDE_FEATURES])
    table = np.zeros((n_codes + 1, len(commonest)), np.float32)
    table[: side.matrix.shape[0]] = side.matrix[:, commonest].toarray()
    return table
