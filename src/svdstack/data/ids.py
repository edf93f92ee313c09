"""Raw ids and the dense integer codes that stand for them."""

from __future__ import annotations

import re
import unicodedata
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from svdstack.arrays import Codes
from svdstack.errors import InputError

UNKNOWN = -1
_FEW = 100
"""Up to so many ids, as in one request, a Python loop is done before pandas has started."""
# The joiners are part of some scripts' words, and so count as invisible only at an id's ends.
_INVISIBLE = "[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]|^[\u200c\u200d]|[\u200c\u200d]$"
_UNUSUAL = re.compile(r"[^ -~]|^ | $|\.0")
"""Matches every id that `comparable` might change."""


class IdMap:
    """Ids in order of first appearance. An id's position is its code.

    Ids are compared as text, so `007` and `7` differ. The number 196, the text `196` and
    `196.0`, which is what a float column makes of it, are one id. Spaces around an id and
    invisible characters do not count. A number stands for the id that has zeros before it, if
    there is just one and the number itself is not an id.
    """

    def __init__(self, labels: Any = ()) -> None:
        self.labels: pd.Index[Any] = pd.Index(labels, dtype="str")

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def _keys(self) -> pd.Index[str]:
        keys = comparable(self.labels)
        # A model of the first release may know two ids that are now one. The first stands for both.
        if keys.has_duplicates:
            keys = keys.where(~keys.duplicated(), "\0" + pd.RangeIndex(len(keys)).astype("str"))
        return keys

    @cached_property
    def _padded(self) -> pd.Series:
        """The ids that have leading zeros, indexed by the number that pandas would make of each."""
        padded = self._keys[self._keys.str.fullmatch(r"0\d+")]
        numbers = padded.str.replace(r"^0+(\d)", r"\1", regex=True)
        sure = ~numbers.duplicated(keep=False) & ~numbers.isin(self._keys)
        return pd.Series(padded[sure], numbers[sure])

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        """An order of the ids that follows neither a file's rows nor the ids' own values."""
        return pd.util.hash_array(self._keys.to_numpy(object), categorize=False)

    def has_any_like(self, keys: pd.Index[str]) -> bool:
        """Whether one of these may be a known id in another case, or with other leading zeros."""
        return any(_folded(key) in self._folded_keys for key in keys.tolist())

    @cached_property
    def _folded_keys(self) -> frozenset[str]:
        return frozenset(map(_folded, self._keys.tolist()))

    def with_zeros(self, numbers: pd.Index[str]) -> pd.Index[str]:
        """Restore the leading zeros of ids that were held as numbers."""
        if not len(self._padded):
            return numbers
        found = pd.Index(self._padded.reindex(comparable(numbers)), dtype="str")
        return numbers.where(found.isna(), found)

    def _distinct(self, ids: Any) -> tuple[NDArray[np.integer], pd.Index[str]]:
        """Each id's position among the distinct ones, and those as text. A few keep repeats."""
        if _is_text(ids) and len(ids) <= _FEW and not ids.hasnans:
            return np.arange(len(ids)), ids
        positions, distinct = _factorize(ids)
        if _is_text(distinct):
            return positions, distinct
        if distinct.dtype == np.float32:  # Its text would have an exponent from a million on.
            distinct = distinct.astype(np.float64)
        labels = distinct.astype("str")
        if distinct.dtype.kind in "iuf":
            labels = self.with_zeros(labels)
        elif distinct.dtype == object:  # pandas reads a long, mixed column partly as numbers.
            is_text = np.array([isinstance(one, str) for one in distinct], bool)
            labels = labels.where(is_text, self.with_zeros(labels))
        return positions, labels

    def encode(self, ids: Any) -> Codes:
        """The code of each id, or UNKNOWN."""
        positions, labels = self._distinct(ids)
        return self._find(comparable(labels)).take(positions)

    def _find(self, keys: pd.Index[str]) -> Codes:
        known = self._keys
        if len(keys) > _FEW:
            return np.asarray(known.get_indexer(keys), np.int32)
        found = [known.get_loc(key) if key in known else UNKNOWN for key in keys.tolist()]
        return np.array(found, np.int32)

    def extend(self, ids: Any) -> tuple[IdMap, Codes]:
        """A map that also holds the new ids, after the present ones, and each id's code in it."""
        positions, labels = self._distinct(ids)
        keys = comparable(labels)
        new = np.flatnonzero((codes := self._find(keys)) == UNKNOWN)
        places, _ = keys.array[new].factorize()
        codes[new], firsts = len(self) + places, new[np.unique(places, return_index=True)[1]]
        return IdMap(self.labels.append(labels[firsts])), codes[positions]

    def extend_sorted(self, ids: pd.Index[str]) -> IdMap:
        """`extend` by the ids sorted by length and text, so that no code depends on their order."""
        ids = ids.sort_values()
        return self.extend(ids[np.argsort(ids.str.len(), kind="stable")])[0]

    def decode(self, codes: Codes) -> pd.Index[str]:
        """The ids as they were first typed."""
        return self.labels.take(codes)

    def texts(self) -> pa.Array:
        """The labels as Arrow strings, which is how they are written."""
        return pa.array(self.labels.to_numpy(object), pa.string())

    def head(self, count: int) -> IdMap:
        """The map of the first `count` ids."""
        return IdMap(self.labels[:count])


def comparable(labels: pd.Index[str]) -> pd.Index[str]:
    """The ids without the differences that do not count: spaces, invisible marks and `.0`."""
    if len(labels) <= _FEW and not any(_UNUSUAL.search(str(one)) for one in labels.tolist()):
        return labels
    labels = labels.str.replace(_INVISIBLE, "", regex=True).str.strip()
    return labels.str.replace(r"^(-?(?:0|[1-9]\d*))\.0+$", r"\1", regex=True)


def _is_text(ids: object) -> bool:
    return (
        isinstance(ids, pd.Index)
        and isinstance(ids.dtype, pd.StringDtype)
        and str(ids.dtype) == "str"
    )


def _folded(key: str) -> str:
    """Only a key's ASCII characters, in one case and without leading zeros."""
    if not key.isascii():
        key = "".join(filter(str.isascii, unicodedata.normalize("NFKD", key.upper())))
    return key.lower().lstrip("0")


def _factorize(ids: Any) -> tuple[NDArray[np.integer], pd.Index[Any]]:
    values: Any = ids if isinstance(ids, pd.Categorical) else pd.Series(ids, copy=False).values
    if isinstance(values, pd.Categorical):
        # Renumber the categories, not the rows: a file may have a hundred million of those.
        positions = np.asarray(values.codes)
        used = pd.unique(positions)
        if np.array_equal(used, np.arange(len(values.categories))):
            return positions, values.categories
        rank = np.full(len(values.categories) + 1, UNKNOWN, np.int32)
        rank[used] = np.where(used < 0, UNKNOWN, np.arange(len(used)))
        positions, distinct = rank[positions], values.categories.take(used[used >= 0])
    else:
        # Ids repeat. A hash table sized for the rows, the default, would not stay in the cache.
        positions, distinct = pd.factorize(values, size_hint=2**14)
    if len(positions) and positions.min() < 0:
        raise InputError(f"Row {positions.argmin() + 1} has no user or item id.")
    return positions, pd.Index(distinct)


def known_or_last(codes: Codes, n_rows: int) -> Codes:
    """Each code's row in a table of `n_rows`, whose last row stands for all unknown codes."""
    return np.minimum(codes.view(np.uint32), n_rows - 1).view(np.int32)


def rows_to_grow(n_rows: int, at_least: int) -> Codes:
    """The rows to take to lengthen such a table. The added ones are copies of its last row."""
    return known_or_last(np.arange(max(n_rows, at_least), dtype=np.int32), n_rows)
