"""Pairs that are rated more than once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from svdstack.features.files.matching import pair_keys
from svdstack.features.files.options import Duplicates
from svdstack.features.ratings import Pairs, Ratings

_CHUNK = 4_000_000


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
        keys = pair_keys(chunk.users, chunk.items)
        nearest = repeated.take(np.searchsorted(repeated, keys), mode="clip")
        found.append(start + np.flatnonzero(nearest == keys))
    rows = np.concatenate(found)
    keys = pair_keys(pairs.users[rows], pairs.items[rows])
    order = np.lexsort((keys,) if pairs.times is None else (pairs.times[rows], keys))
    return rows[order], np.searchsorted(keys[order], repeated)


def merge_repeats(
    ratings: Ratings, rows: NDArray[np.intp], starts: NDArray[np.intp], rule: Duplicates
) -> Ratings:
    """One rating for each pair, given what `find_repeats` found."""
    if not len(rows) or rule == "keep":
        return ratings
    ends = np.append(starts[1:], len(rows))
    winners = rows[starts if rule == "first" else ends - 1]
    if rule == "mean":
        values = ratings.values.copy()
        values[winners] = np.add.reduceat(values[rows], starts, dtype=float) / (ends - starts)
        ratings = Ratings(ratings.pairs, values)
    kept = np.ones(len(ratings), bool)
    kept[rows] = False
    kept[winners] = True
    return ratings.take(kept)


def keep_together(pairs: Pairs, groups: NDArray[Any]) -> bool:
    """Move each repeated pair's rows, in place, to the group of its last. Says if any moved."""
    rows, starts = find_repeats(pairs)
    ends = np.append(starts[1:], len(rows))[: len(starts)]
    before = groups[rows]
    groups[rows] = np.repeat(groups[rows[ends - 1]], ends - starts)
    return not np.array_equal(before, groups[rows])
