"""Members propose items, and something else puts them in order. Runs and model files share this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.arrays import Codes, Floats, Offsets
from svdstack.data.columns import Column
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Implicit, Pairs, Ratings
from svdstack.data.repeats import pair_keys
from svdstack.data.stored import (
    Sizes,
    require,
    stored,
)
from svdstack.data.times import places_within
from svdstack.ensemble.members import Retriever, Top, average, side_by_side
from svdstack.kernels import top_k as kernels


@stored("Merged")
@dataclass(frozen=True, eq=False)
class Merged(Retriever):
    parts: tuple[Retriever, ...]

    def top(
        self,
        users: Codes,
        n: int,
        barred: csr_array | None = None,
        allowed: NDArray[np.bool_] | None = None,
    ) -> Top:
        return merged([part.top(users, n, barred, allowed) for part in self.parts])

    def estimate(self, pairs: Pairs) -> Floats:
        return average([part.estimate(pairs) for part in self.parts])

    def similar(self, item: int) -> Floats:
        return average([part.similar(item) for part in self.parts])

    def factors(self, users: Codes, items: Codes) -> tuple[Floats, Floats] | None:
        return side_by_side([part.factors(users, items) for part in self.parts])

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        return replace(self, parts=tuple(part.fold_in(new, trained_on) for part in self.parts))

    def check(self, sizes: Sizes) -> None:
        require(self.parts, "there is nothing to merge")


_FOR_THE_UNIT = 10
_SHORT_LIST = 200  # Up to here, inserting each candidate is quicker than sorting them all.
_LIKED = np.float32(3)  # as a count, which models damp to twice the weight of a single touch
_MOST_KEPT = 30_000_000  # items in all users' lists, for one member


@stored("Depth")
@dataclass(frozen=True)
class Depth:
    proposed: int
    """So many of each member's best items become candidates."""
    kept: int
    """So many have a score from it. It gives all others 0."""

    @staticmethod
    def of(length: int, n_users: int) -> Depth:
        room = _MOST_KEPT // max(1, n_users)
        proposed = int(np.clip(room // 2, length + length // 2, max(40, 2 * length)))
        return Depth(proposed, int(np.clip(room, proposed, 3 * proposed)))


def as_counts(rows: Ratings, implicit: Implicit) -> Ratings:
    """What rankers learn from. Any rating shows a choice, and a high one counts for more."""
    if implicit.liked_from is None:
        return rows
    return replace(rows, values=np.where(rows.values >= implicit.liked_from, _LIKED, np.float32(1)))


class SeenItems:
    """What may be recommended to whom, and what to fall back on."""

    def __init__(self, rows: Pairs, n_items: int, allow_seen: bool) -> None:
        self._rows, self.n_items, self._allow_seen = rows, n_items, allow_seen

    def seen(self, users: Codes) -> csr_array:
        """A row for each of these users."""
        return self._matrix[known_or_last(users, self._matrix.shape[0])]

    def barred(self, users: Codes) -> csr_array | None:
        return None if self._allow_seen else self.seen(users)

    def filled(self, lists: Codes, users: Codes, allowed: NDArray[np.bool_] | None = None) -> Codes:
        """The lists, with any that are short filled up with the most popular items."""
        lists, short = lists.copy(), np.flatnonzero(lists[:, -1] < 0)
        barred = self.barred(users[short])
        barred = csr_array((len(short), 1)) if barred is None else barred
        rows = barred.indptr.astype(np.int64), barred.indices.astype(np.int32)
        spare = self._popular if allowed is None else self._popular[allowed[self._popular]]
        kernels.fill_up(few := lists[short], rows, spare, self.n_items)
        lists[short] = few
        return lists

    @cached_property
    def popularity(self) -> NDArray[np.intp]:
        return np.bincount(self._rows.items, minlength=self.n_items)

    @cached_property
    def _popular(self) -> Codes:
        return np.argsort(-self.popularity, kind="stable").astype(np.int32)

    @cached_property
    def _matrix(self) -> csr_array:
        rows, shape = self._rows, (self._rows.users.max() + 2, self.n_items)
        return csr_array((np.ones(len(rows), bool), (rows.users, rows.items)), shape=shape)


@dataclass(frozen=True, eq=False)
class Candidates:
    """Some users' candidates. A user may be there twice, for two folds."""

    users: Codes
    starts: Offsets
    items: Codes
    n_items: int

    @staticmethod
    def proposed(users: Codes, tops: Sequence[Top], depth: int, n_items: int) -> Candidates:
        """The distinct items among each user's first `depth` of every member, by code."""
        lists = np.hstack([top.items[:, :depth] for top in tops])
        lists.sort(axis=1)
        if (highest := lists.max(initial=-1)) >= n_items:
            raise IndexError(f"A list has the item code {highest}, and there are {n_items} items.")
        distinct = lists >= 0
        distinct[:, 1:] &= lists[:, 1:] != lists[:, :-1]
        return Candidates(
            users, np.append(0, distinct.sum(axis=1).cumsum()), lists[distinct], n_items
        )

    @property
    def owners(self) -> NDArray[np.int32]:
        """Each candidate's place in `users`."""
        return np.repeat(np.arange(len(self.users), dtype=np.int32), np.diff(self.starts))

    def pairs(self) -> Pairs:
        return Pairs(np.repeat(self.users, np.diff(self.starts)), self.items)

    def places(self, top: Top) -> Codes:
        return kernels.places_in(
            np.ascontiguousarray(top.items), self.starts, self.items, self.n_items
        )

    def column(self, top: Top) -> Floats:
        """A member's scores, in units of the user's best, so that users and members compare."""
        scores = np.pad(in_units(top), ((0, 0), (0, 1)))
        return np.asarray(scores[self.owners, self.places(top)], np.float32)

    def best(self, scores: Floats, n: int) -> Top:
        """Each user's `n` best candidates. Of two equal ones, the earlier."""
        scores, shape = np.asarray(scores, np.float32), (len(self.users), n)
        if len(scores) != len(self.items):
            raise IndexError(f"There are {len(scores)} scores for {len(self.items)} candidates.")
        if n <= _SHORT_LIST:
            return Top(*kernels.best_of(self.starts, self.items, scores, n))
        top = Top(np.full(shape, -1, np.int32), np.zeros(shape, np.float32))
        for row, (start, end) in enumerate(pairwise(self.starts)):
            at = start + np.argsort(-scores[start:end], kind="stable")[:n]
            top.items[row, : len(at)], top.scores[row, : len(at)] = self.items[at], scores[at]
        return top

    def described(self, tops: Mapping[str, Top]) -> dict[str, Column]:
        """What trees can use besides the members' scores."""
        columns, owners = {}, self.owners
        for name, top in tops.items():
            places = self.places(top)
            raw = np.pad(top.scores, ((0, 0), (0, 1)))[owners, places]
            known = np.where(places < 0, np.nan, places).astype(np.float16)
            columns[f"{name}: place"] = Column("number", known)
            columns[f"{name}: raw score"] = Column("number", raw)
        return columns


def in_units(top: Top) -> Floats:
    """The scores, over the mean of each user's ten best."""
    return np.asarray(top.scores / _units(top)[:, None])


def _units(top: Top) -> Floats:
    best = top.scores[:, :_FOR_THE_UNIT]
    means = best.sum(axis=1) / np.count_nonzero(best, axis=1).clip(min=1).astype(np.float32)
    return np.where(means > 0, means, np.float32(1))


def judge_pairs(scorer: Retriever, pairs: Pairs, shelf: SeenItems) -> Floats:
    """A member's scores of given pairs, in units of each user's best, and squeezed into 0 to 1."""
    users, owners = np.unique(pairs.users, return_inverse=True)
    scores = (
        scorer.estimate(pairs)
        / _units(scorer.top(users, _FOR_THE_UNIT, shelf.barred(users)))[owners]
    )
    return np.asarray(0.5 + 0.5 * scores / (1 + np.abs(scores)), np.float32)


def merged(tops: Sequence[Top]) -> Top:
    """By the mean of their scores, as for one model from several seeds."""
    n_users, width = tops[0].items.shape
    n_items = 1 + max(int(top.items.max(initial=0)) for top in tops)
    slate = Candidates.proposed(np.arange(n_users, dtype=np.int32), tops, width, n_items)
    return slate.best(np.mean([slate.column(top) for top in tops], axis=0), width)


def top_share(
    pairs: Pairs, estimates: Floats, share: float, folds: NDArray[np.int8] | None = None
) -> Floats:
    """1 for this share of each user's rows in each fold, the best, and 0 for the rest.

    Ties go by a hash of the pair, since the order of rows or of codes may give answers away.
    """
    groups = pairs.users.astype(np.int64) * 256 + (0 if folds is None else folds)
    hashes = pd.util.hash_array(pair_keys(pairs.users, pairs.items))
    order = np.lexsort((hashes, -estimates, groups))
    groups, hashes, estimates = groups[order], hashes[order], estimates[order]
    _, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
    places, wanted = np.arange(len(order)) - firsts.repeat(sizes), (share * sizes).repeat(sizes)
    # Rows that nothing tells apart, such as a pair that is asked twice, share their middle place.
    differs = (np.diff(groups) != 0) | (np.diff(hashes) != 0) | (np.diff(estimates) != 0)
    alike = np.append(0, differs.cumsum())[: len(order)]
    places += (np.bincount(alike)[alike] - 1) // 2 - places_within(alike)
    # Where the share is no whole number of rows, the odd row goes by its own estimate.
    odd = (places < wanted - 1e-9) & (estimates > 0.5)
    chosen = np.empty(len(order), np.float32)
    chosen[order] = (places + 1 <= wanted + 1e-9) | odd
    return chosen
