"""Pairs that occur more than once, and whether users return to items that they have."""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Offsets
from svdstack.data.interactions import Pairs

G = TypeVar("G", bound=np.generic)
Keys = NDArray[np.int64]
"""One integer for each row, equal for rows that are to be treated as one."""

NOTABLE_SHARE = 0.05
VISIT_GAP = 30 * 60
"""Seconds without a row that end a user's visit."""
_FEWEST_REPEATS = 5
_FEW_LATER_VISITS = 0.1  # of the rows. With fewer, the log is one of single sessions.
_ALIKE = 0.97  # If this share of the repeated pairs have equally many rows, those are copies.
_MOST_ROWS = 2_000_000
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
    """Each pair once, sorted by user and then item, with no further columns."""
    keys = np.sort(pair_keys(pairs.users, pairs.items))
    return pairs_of(keys[starts_of_runs(keys)])


def among(keys: Keys, ordered: Keys) -> NDArray[np.bool_]:
    """`np.isin(keys, ordered)`, where `ordered` is sorted."""
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return np.equal(ordered.take(np.searchsorted(ordered, keys), mode="clip"), keys)


def places_among(keys: Keys, ordered: Keys) -> Offsets:
    """Each key's position in `ordered`, which is sorted, or -1 if it is not there."""
    return np.where(among(keys, ordered), np.searchsorted(ordered, keys), -1)


def starts_of_runs(keys: Keys) -> NDArray[np.bool_]:
    """Mark each key that differs from the one before it."""
    return np.append(True, keys[1:] != keys[:-1])[: len(keys)]


def are_new(users: Codes, trained: Pairs) -> bool:
    """Whether nearly all of these users have no training row."""
    return bool(np.isin(users, trained.users, invert=True).mean() >= 0.95)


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


def keep_together(pairs: Pairs, groups: NDArray[G], *, by_time: bool = False) -> NDArray[G]:
    """The groups, with all rows of a repeated pair in that of its last row.

    With `by_time`, only a pair's rows of the same time go together.
    """
    rows, starts = find_repeats(pairs)
    if by_time and pairs.times is not None:
        starts = np.union1d(starts, np.flatnonzero(np.diff(pairs.times[rows])) + 1)
    ends = np.append(starts[1:], len(rows))[: len(starts)]
    groups = groups.copy()
    groups[rows] = np.repeat(groups[rows[ends - 1]], ends - starts)
    return groups


class Repeats(NamedTuple):
    returns: int
    """Interactions in which a user came back to an item."""
    out_of: int
    """Interactions that could have been such a return."""
    unclear: bool = False
    """There are no times and a pair's rows are adjacent, so they may be copies or repeats."""

    @property
    def share(self) -> float:
        return self.returns / max(1, self.out_of)

    @property
    def are_notable(self) -> bool:
        return self.returns >= _FEWEST_REPEATS and self.share >= NOTABLE_SHARE


def count_repeats(pairs: Pairs, targets: NDArray[np.bool_], *, in_order: bool) -> Repeats:
    """How many of the `targets`, the rows of the kind to be predicted, repeat an earlier row.

    Copies of a row do not count, and nor do several clicks on an item in one visit. With
    `in_order`, the times are only the order of the rows.
    """
    if len(pairs) > _MOST_ROWS:
        sample = pairs.users % (1 + len(pairs) // _MOST_ROWS) == 0
        pairs, targets = pairs.take(sample), targets[sample]
    times = np.arange(len(pairs), dtype=float) if pairs.times is None else pairs.times
    order = np.lexsort((times, pairs.users))
    keys, times, targets = pair_keys(pairs.users, pairs.items)[order], times[order], targets[order]
    new_user, new_pair = starts_of_runs(keys >> 32), starts_of_runs(keys)
    if pairs.times is not None and not in_order:
        gaps = np.diff(times, prepend=times[:1])
        by_visit, n_later = _between_steps(keys, new_user | (gaps > VISIT_GAP), targets)
        if n_later >= _FEW_LATER_VISITS * len(keys):
            return by_visit
        return _between_steps(keys, new_user | (new_pair & (gaps > 0)), targets)[0]

    sizes = np.unique(keys, return_counts=True)[1]
    repeated = np.bincount(sizes[sizes > 1])
    if repeated.max(initial=0) >= _ALIKE * repeated.sum():
        return Repeats(0, len(keys))
    apart = _between_steps(keys, new_pair, targets)[0]
    if apart.are_notable or in_order:
        return apart
    together = _between_steps(keys, np.ones(len(keys), bool), targets)[0]
    return together._replace(unclear=True) if together.are_notable else apart


def _between_steps(
    keys: NDArray[np.int64], new_step: NDArray[np.bool_], targets: NDArray[np.bool_]
) -> tuple[Repeats, int]:
    """Count the returns to an item of an earlier step, and the rows after users' first steps.

    A step is a visit, a moment or a row: `new_step` marks the first row of each.
    """
    steps = new_step.cumsum()
    first_of_user = np.maximum.accumulate(np.where(starts_of_runs(keys >> 32), steps, 0))
    _, firsts, pair = np.unique(keys, return_index=True, return_inverse=True)
    later = steps > first_of_user
    rows = np.flatnonzero(later & targets)
    rows = rows[np.unique(steps[rows] << 32 | pair[rows], return_index=True)[1]]
    count = np.count_nonzero(steps[rows] > steps[firsts][pair[rows]])
    return Repeats(int(count), len(rows)), int(later.sum())
