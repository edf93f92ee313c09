"""Target encoding: a row's features are statistics of the ratings of rows that share its values.

A *cross* is a set of columns whose values are compared, such as the user and the place. Its mean
rating confounds all that its rows have in common, so the crosses also get jointly fitted additive
effects, which trees could not derive from the means.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.arrays import Floats, Mask
from svdstack.data.columns import Column
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.repeats import Keys
from svdstack.data.times import DAY

Cross = tuple[str, ...]
"""Names of context columns, or USER and ITEM."""
NamedValues = Iterator[tuple[str, NDArray[np.floating]]]
"""The name and the values of each feature."""

USER, ITEM = "<user>", "<item>"
MAX_CROSSES = 48
"""The most crosses of two or more columns. It keeps the cost linear in the number of columns."""
_FEW_NUMBERS = 50  # A numeric column with so few values is also a category.
_ROWS_FOR_A_CODE = 50  # Whole numbers that recur so often may be codes, such as a city's.
_MIN_SHARED = 0.05  # of the rows must repeat another's values in a cross, or it is not used
MAX_TERMS = 128
"""The most crosses that have additive effects."""
_MOST_CELLS = 100_000_000  # of those crosses × rows
_SWEEPS = 12
_BIAS_SHRINKAGE, _BIAS_SWEEPS = 3, 3
_MAX_BARS = 6
_ODD = np.int64(-0x61C8_8646_80B5_83EB)  # 2⁶⁴ over the golden ratio, which mixes well


class TargetEncoder:
    """Statistics of the `known` ratings for each cross. Use it only on rows outside `known`."""

    def __init__(self, known: Ratings, crosses: tuple[Cross, ...], bars: Floats) -> None:
        """`bars` are the upper ends of the histograms' bars, as `histogram_bars` gives them."""
        keys, values, self._bars = CrossKeys(known.pairs), known.values, bars
        self._groups = {cross: RowGroups(keys.of(cross)) for cross in crosses}
        sides = self._groups[USER,], self._groups[ITEM,]
        self._biases, self.residuals = _biases(sides, values - values.mean())
        self._sums = {
            cross: (groups.sums(values), groups.sums(self.residuals))
            for cross, groups in self._groups.items()
        }
        several = len(columns_in(list(crosses))) > 1
        self._effects = AdditiveEffects(known, self._groups, keys) if several else None
        bins = np.searchsorted(bars[:-1], values)
        self._histograms = [side.histograms(bins, len(bars)) for side in sides]
        self._squares = [side.sums(self.residuals**2) for side in sides]

    def features(self, pairs: Pairs, expected: Floats) -> NamedValues:
        """Means come less the rating that is `expected` of the row, since trees cannot subtract."""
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
            yield from self._effects.features(keys, expected)
        for n, side in enumerate((USER, ITEM)):
            at, name = found[side,], title((side,))
            counts = self._groups[side,].counts[at]
            spread = np.where(counts > 1, self._squares[n][at] / (counts + 1), np.nan)
            yield f"{name}: bias", self._biases[n][at]
            yield f"{name}: spread", spread
            for bar, heights in zip(self._bars, self._histograms[n].T, strict=True):
                yield f"{name}: histogram up to {bar:.3g}", heights[at] / (counts + 1)


def histogram_bars(values: Floats) -> Floats:
    """The upper ends of a histogram's bars: each level, or some quantiles if there are many."""
    levels = np.unique(values)
    if len(levels) > 2 * _MAX_BARS:
        levels = np.unique(np.quantile(values, np.arange(1, _MAX_BARS + 1) / _MAX_BARS))
    return levels.astype(np.float32)


def choose_crosses(pairs: Pairs) -> tuple[Cross, ...]:
    """The crosses in which enough rows share their values. No rating affects the choice."""
    names = [name for name, column in pairs.context.items() if _is_categorical(column)]
    keys = CrossKeys(pairs)

    def is_shared(cross: Cross) -> bool:
        return 1 - len(pd.unique(keys.of(cross))) / len(pairs) >= _MIN_SHARED

    names = [name for name in names if is_shared((name,))]
    owners: list[Cross] = [(USER,), (ITEM,)]
    wanted: list[Cross] = [(*owner, *names) for owner in owners if len(names) > 1]
    if is_shared((USER, ITEM)):
        wanted.append((USER, ITEM))
        owners.insert(1, (USER, ITEM))
    wanted += [(*owner, name) for name in names for owner in owners]
    singles = [(name,) for name in (USER, ITEM, *names)]
    return (*singles, *filter(is_shared, wanted[:MAX_CROSSES]))


def _is_categorical(column: Column) -> bool:
    """Whether a column's values are treated as categories."""
    if column.kind == "number":
        distinct = pd.unique(column.numbers)
        room = 0 if np.nansum(distinct % 1) else len(column.values) // _ROWS_FOR_A_CODE
        return len(distinct) <= max(_FEW_NUMBERS, room)
    return column.kind in ("category", "list", "date")


class CrossKeys:
    """Hashes each row's values in a cross to one integer, so that no vocabulary is needed."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self._columns = {USER: pairs.users.astype(np.int64), ITEM: pairs.items.astype(np.int64)}

    def of(self, cross: Cross) -> Keys:
        keys = np.zeros(len(self._pairs), np.int64)
        for name in cross:
            if name not in self._columns:
                self._columns[name] = self._keys(self._pairs.context.get(name))
            keys = (keys ^ (keys >> 29)) * _ODD + self._columns[name]
            keys *= _ODD
        return keys

    def _keys(self, column: Column | None) -> Keys:
        """A missing value counts as one more value, and so does a missing column."""
        if column is None:
            return np.full(len(self._pairs), -1, np.int64)
        if isinstance(column.values, pd.Categorical):
            return column.hashes()
        numbers = np.floor(column.values / DAY) if column.kind == "date" else column.values + 0.0
        return np.where(np.isnan(numbers), -1, numbers.astype(np.float64).view(np.int64))


class RowGroups:
    """Rows grouped by their keys, like a group-by that can also look up other rows."""

    def __init__(self, keys: Keys) -> None:
        self.codes, distinct = pd.factorize(keys)
        self.codes, self._index = self.codes.astype(np.int32), pd.Index(distinct)
        self.counts = self.sums(None)

    def sums(self, values: Floats | Mask | None) -> Floats:
        """Each group's sum of `values`, or count without them, and a last zero for unknown keys."""
        return np.bincount(self.codes, values, len(self._index) + 1).astype(np.float32)

    def histograms(self, bins: NDArray[np.intp], n_bins: int) -> Floats:
        """Each group's number of rows in each bin, and a last row of zeros."""
        return np.column_stack([self.sums(bins == n) for n in range(n_bins)])

    def find(self, keys: Keys) -> NDArray[np.intp]:
        """Each key's index in the sums, which is -1 for an unknown key."""
        return self._index.get_indexer(pd.Index(keys))


class AdditiveEffects:
    """An additive model with an effect for each group of each cross, fitted by backfitting."""

    def __init__(self, known: Ratings, crosses: dict[Cross, RowGroups], keys: CrossKeys) -> None:
        room = max(0, min(MAX_TERMS, _MOST_CELLS // len(known)) - len(crosses))
        further = islice(_further_crosses(list(crosses)), room)
        self._groups = crosses | {cross: RowGroups(keys.of(cross)) for cross in further}
        self._effects = {cross: np.zeros_like(one.counts) for cross, one in self._groups.items()}
        self._mean = known.values.mean()
        # The more terms could explain a rating, the less each one should.
        residuals, penalty = known.values - self._mean, 2 + len(self._groups) / 10
        for _ in range(_SWEEPS):
            for cross, groups in self._groups.items():
                effects = self._effects[cross]
                step = (groups.sums(residuals) - penalty * effects) / (groups.counts + penalty)
                residuals -= step[groups.codes]
                effects += step

    def features(self, keys: CrossKeys, expected: Floats) -> NamedValues:
        sums = {owner: np.zeros_like(expected) for owner in ("user", "item", "pair", "context")}
        for cross, groups in self._groups.items():
            sums[_owner(cross)] += self._effects[cross][groups.find(keys.of(cross))]
        yield "effects: all", sum(sums.values(), self._mean - expected)
        for owner, total in sums.items():
            yield f"effects: {owner}", total


def _biases(sides: tuple[RowGroups, RowGroups], centred: Floats) -> tuple[list[Floats], Floats]:
    """The users' and the items' biases, and the residuals of the ratings."""
    biases = [np.zeros_like(side.counts) for side in sides]
    residuals = centred.copy()
    for _ in range(_BIAS_SWEEPS):
        for n, side in enumerate(sides):
            residuals += biases[n][side.codes]
            biases[n] = side.sums(residuals) / (side.counts + _BIAS_SHRINKAGE)
            residuals -= biases[n][side.codes]
    return biases, residuals


def title(cross: Cross) -> str:
    """A cross's name in the names of features."""
    names = [name.strip("<>") if name in (USER, ITEM) else name for name in cross]
    return " × ".join(names if len(names) <= 3 else [names[0], f"{len(names) - 1} columns"])


def columns_in(crosses: list[Cross]) -> list[str]:
    """The context columns that are among the crosses by themselves."""
    return [name for name, *others in crosses if not others and name not in (USER, ITEM)]


def _further_crosses(crosses: list[Cross]) -> Iterator[Cross]:
    """Further crosses: the user with all columns but one; the user, and the pair, with any two."""
    names = columns_in(crosses)
    owners: list[Cross] = [(USER,), (USER, ITEM)] if (USER, ITEM) in crosses else [(USER,)]
    if len(names) > 3:
        yield from ((USER, *rest) for rest in islice(combinations(names, len(names) - 1), 12))
    yield from ((*owner, *two) for two in combinations(names, 2) for owner in owners)


def _owner(cross: Cross) -> str:
    """Which of the summed effects a cross counts towards."""
    return ("context", "user", "item", "pair")[(USER in cross) + 2 * (ITEM in cross)]
