"""Raw ids and the dense integer codes that stand for them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.errors import InputError

Codes = NDArray[np.int32]
UNKNOWN = -1


class IdMap:
    """Ids in order of first appearance. An id's position is its code.

    Ids are compared as text, so `007` and `7` differ. The number 196, the text `196` and
    `196.0`, which is what a float column makes of it, are one id.
    """

    def __init__(self, labels: Any = ()) -> None:
        self.labels: pd.Index[Any] = pd.Index(labels, dtype="str")

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def _keys(self) -> pd.Index[str]:
        return _comparable(self.labels)

    def encode(self, ids: Any) -> Codes:
        """The code of each id, or UNKNOWN."""
        positions, labels = _factorize(ids)
        return np.asarray(self._keys.get_indexer(_comparable(labels)).astype(np.int32)[positions])

    def extend(self, ids: Any) -> tuple[IdMap, Codes]:
        """A map that also holds the new ids, after the present ones, and each id's code in it."""
        positions, labels = _factorize(ids)
        keys = _comparable(labels)
        new = (self._keys.get_indexer(keys) == UNKNOWN) & ~keys.duplicated()
        codes = self._keys.append(keys[new]).get_indexer(keys).astype(np.int32)
        return IdMap(self.labels.append(labels[new])), codes[positions]

    def decode(self, codes: Codes) -> pd.Index[str]:
        """The ids as they were first typed."""
        return self.labels.take(codes)

    def head(self, count: int) -> IdMap:
        """The map of the first `count` ids."""
        return IdMap(self.labels[:count])


def known_or_last(codes: Codes, n_rows: int) -> Codes:
    """Rows in a table whose last row stands for every code that it does not have."""
    return np.minimum(codes.view(np.uint32), n_rows - 1).view(np.int32)


def rows_to_grow(n_rows: int, at_least: int) -> Codes:
    """The rows to take from such a table to lengthen it, the added codes still being unknown."""
    return known_or_last(np.arange(max(n_rows, at_least), dtype=np.int32), n_rows)


def _factorize(ids: Any) -> tuple[NDArray[np.integer[Any]], pd.Index[str]]:
    """The distinct ids as text, and where each id stands among them."""
    column = pd.Series(ids, copy=False)
    if isinstance(column.dtype, pd.CategoricalDtype):
        # Renumber the categories, not the rows: a file may have a hundred million of those.
        positions = np.asarray(column.array.codes)  # type: ignore[attr-defined]
        used = pd.unique(positions)
        rank = np.full(len(column.cat.categories) + 1, UNKNOWN, np.int32)
        rank[used] = np.where(used < 0, UNKNOWN, np.arange(len(used)))
        positions, distinct = rank[positions], column.cat.categories.take(used[used >= 0])
    else:
        # Ids repeat. A hash table sized for the rows, the default, would not stay in the cache.
        values: Any = column.values
        positions, distinct = pd.factorize(values, size_hint=2**14)
    if len(positions) and positions.min() < 0:
        raise InputError(f"Row {positions.argmin() + 1} has no user or item id.")
    return positions, pd.Index(distinct).astype("str")


def _comparable(labels: pd.Index[str]) -> pd.Index[str]:
    return labels.str.replace(r"^(-?(?:0|[1-9]\d*))\.0+$", r"\1", regex=True)
