"""Finding the pairs that occur more than once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from svdstack.features.ids import Codes
from svdstack.features.ratings import Pairs

Keys = NDArray[np.int64]
_CHUNK = 4_000_000


def pair_keys(users: Codes, items: Codes) -> Keys:
    """One number for each pair, negative if either code is UNKNOWN."""
    keys = users.astype(np.int64)
    keys <<= 32
    keys |= items
    return keys


def pairs_of(keys: Keys) -> Pairs:
    return Pairs((keys >> 32).astype(np.int32), keys.astype(np.int32))


def distinct_pairs(pairs: Pairs) -> Pairs:
    """Each once, by user and then item, with no further columns."""
    keys = np.sort(pair_keys(pairs.users, pairs.items))
    return pairs_of(keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]])


def among(keys: Keys, ordered: Keys) -> NDArray[np.bool_]:
    """`np.isin` for keys that are already sorted."""
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return np.equal(ordered.take(np.searchsorted(ordered, keys), mode="clip"), keys)


def has_repeats(pairs: Pairs) -> bool:
    keys = pair_keys(pairs.users, pairs.items)
    keys.sort()
    return bool(np.any(keys[1:] == keys[:-1]))


def find_repeats(pairs: Pairs) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows whose pair occurs more than once, and where each pair's run of them starts.

    A pair's rows are in order of time, then of the file. Sorting the keys in place, with no
    index, keeps this to nine bytes a row.
    """
    keys = pair_keys(pairs.users, pairs.items)
    keys.sort()
    repeated = np.unique(keys[1:][keys[1:] == keys[:-1]])
    del keys
    if not len(repeated):
        return np.empty(0, np.intp), np.empty(0, np.intp)
    found = []
    for start in range(0, len(pairs), _CHUNK):
        chunk = pairs.take(slice(start, start + _CHUNK))
        found.append(start + np.flatnonzero(among(pair_keys(chunk.users, chunk.items), repeated)))
    rows = np.concatenate(found)
    keys = pair_keys(pairs.users[rows], pairs.items[rows])
    order = np.lexsort((keys,) if pairs.times is None else (pairs.times[rows], keys))
    return rows[order], np.searchsorted(keys[order], repeated)


def keep_together(pairs: Pairs, groups: NDArray[Any], *, by_time: bool = False) -> bool:
    """Move each repeated pair's rows, in place, to the group of its last. Says if any moved.

    With `by_time`, only a pair's rows that have the same time go together.
    """
    rows, starts = find_repeats(pairs)
    if by_time and pairs.times is not None:
        starts = np.union1d(starts, np.flatnonzero(np.diff(pairs.times[rows])) + 1)
    ends = np.append(starts[1:], len(rows))[: len(starts)]
    before = groups[rows]
    groups[rows] = np.repeat(groups[rows[ends - 1]], ends - starts)
    return not np.array_equal(before, groups[rows])
