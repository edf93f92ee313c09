"""Target encoding: what the ratings of rows that agree in some columns say of another such row.

A cross is such a set of columns. Its mean rating mixes up all that its rows share, so there are
also additive effects, one for each group of each cross, which trees could not work out from means.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.arrays import Floats
from svdstack.data.columns import Column
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.repeats import Keys
from svdstack.data.times import DAY

Cross = tuple[str, ...]
"""Names of context columns, or USER and ITEM."""

USER, ITEM = "<user>", "<item>"
MAX_CROSSES = 48
"""Of two or more columns. Each column alone comes on top, so the cost is linear in the columns."""
_FEW_NUMBERS = 50
_ROWS_FOR_A_CODE = 50  # Whole numbers that recur so often may be codes, such as a city's.
_MIN_SHARED = 0.05  # a cross is no use unless this share of the rows have company in it
_ODD = np.int64(-0x61C8_8646_80B5_83EB)  # 2⁶⁴ over the golden ratio, which mixes well


def title(cross: Cross) -> str:
    names = [name.strip("<>") if name in (USER, ITEM) else name for name in cross]
    return " × ".join(names if len(names) <= 3 else [names[0], f"{len(names) - 1} columns"])


def choose_crosses(pairs: Pairs) -> tuple[Cross, ...]:
    """Those in which rows do meet, chosen without a look at any rating."""
    names = [name for name, column in pairs.context.items() if _makes_groups(column)]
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


def _makes_groups(column: Column) -> bool:
    if column.kind == "number":
        distinct = pd.unique(column.values)
        room = 0 if np.nansum(distinct % 1) else len(column.values) // _ROWS_FOR_A_CODE
        return len(distinct) <= max(_FEW_NUMBERS, room)
    return column.kind in ("category", "list", "date")


class CrossKeys:
    """One number for each row and cross. It hangs on the values alone, and needs no vocabulary."""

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
        """A missing value is one more value, and so is a missing column."""
        if column is None:
            return np.full(len(self._pairs), -1, np.int64)
        if isinstance(column.values, pd.Categorical):
            return column.hashes()
        numbers = np.floor(column.values / DAY) if column.kind == "date" else column.values + 0.0
        return np.where(np.isnan(numbers), -1, numbers.astype(np.float64).view(np.int64))


class Groups:
    """Some rows, grouped by their keys."""

    def __init__(self, keys: Keys) -> None:
        self.codes, distinct = pd.factorize(keys)
        self.codes, self._index = self.codes.astype(np.int32), pd.Index(distinct)
        self.counts = self.sums(None)

    def sums(self, values: Floats | None) -> Floats:
        """For each group, and a last zero for the keys that none has."""
        return np.bincount(self.codes, values, len(self._index) + 1).astype(np.float32)

    def find(self, keys: Keys) -> NDArray[np.intp]:
        """Where each key's group stands among the sums."""
        return self._index.get_indexer(pd.Index(keys))


MAX_TERMS = 128
_MOST_CELLS = 100_000_000  # terms × rows
_SWEEPS = 12


class Effects:
    def __init__(self, known: Ratings, crosses: dict[Cross, Groups], keys: CrossKeys) -> None:
        room = max(0, min(MAX_TERMS, _MOST_CELLS // len(known)) - len(crosses))
        deeper = islice(_deeper(list(crosses)), room)
        self._groups = crosses | {cross: Groups(keys.of(cross)) for cross in deeper}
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

    def describe(self, keys: CrossKeys, expected: Floats) -> Iterator[tuple[str, Floats]]:
        sums = {owner: np.zeros_like(expected) for owner in ("user", "item", "pair", "context")}
        for cross, groups in self._groups.items():
            sums[_owner(cross)] += self._effects[cross][groups.find(keys.of(cross))]
        yield "effects: all", sum(sums.values(), self._mean - expected)
        for owner, total in sums.items():
            yield f"effects: {owner}", total


def columns_in(crosses: list[Cross]) -> list[str]:
    return [name for name, *others in crosses if not others and name not in (USER, ITEM)]


def _deeper(crosses: list[Cross]) -> Iterator[Cross]:
    """The user with all columns but one, and then the user and the pair with any two."""
    names = columns_in(crosses)
    owners: list[Cross] = [(USER,), (USER, ITEM)] if (USER, ITEM) in crosses else [(USER,)]
    if len(names) > 3:
        yield from ((USER, *rest) for rest in islice(combinations(names, len(names) - 1), 12))
    yield from ((*owner, *two) for two in combinations(names, 2) for owner in owners)


def _owner(cross: Cross) -> str:
    return ("context", "user", "item", "pair")[(USER in cross) + 2 * (ITEM in cross)]
