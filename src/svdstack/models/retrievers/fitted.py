"""The forms that fitted retrievers take: products of sparse matrices, or of vectors."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array, hstack

from svdstack.arrays import Codes, Floats, Mask, Offsets
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.queries import History
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import (
    Sizes,
    require,
    shaped,
    single_precision,
    stored,
)
from svdstack.ensemble.members import Retriever, Top
from svdstack.kernels.linear_algebra import row_products, solve_vectors
from svdstack.kernels.threads import Threads
from svdstack.kernels.top_k import (
    NO_KEY,
    SPAN,
    InnerProductIndex,
    ScoreKeys,
    best_inner_products,
    best_products,
    chosen_products,
    in_order,
)
from svdstack.kernels.vectors import LANES, aligned_zeros, width_of
from svdstack.models.retrievers.similarity import AsymmetricCosine, SlimWeights

NO_SCALE = (0.0, 1.0)
"""Scores are never clipped, so a scorer's `scale` means nothing."""
_BLOCK = 2048  # users whose vectors or neighbours are in memory at once


@dataclass(frozen=True, eq=False)
class Blockwise(Retriever):
    """Takes the requests apart into blocks of users, with no item that the model does not have."""

    @property
    @abstractmethod
    def n_items(self) -> int: ...

    @abstractmethod
    def _choose(self, users: Codes, barred: SparseRows, allowed: Mask, best: ScoreKeys) -> None:
        """Write each user's best keys over the start of their row of `best`, in any order."""

    @abstractmethod
    def _score(self, users: Codes, starts: Offsets, items: Codes) -> Floats:
        """The scores of `items[starts[r]:starts[r + 1]]` for each `users[r]`."""

    def top(
        self, users: Codes, n: int, barred: csr_array | None = None, allowed: Mask | None = None
    ) -> Top:
        bars, mask = SparseRows.empty(0, self.n_items), np.full(self.n_items, allowed is None)
        if barred is not None:
            too_wide = barred.shape[1] > self.n_items
            bars = SparseRows.of(barred[:, : self.n_items] if too_wide else barred)
        if allowed is not None:
            mask[: len(allowed)] = allowed[: self.n_items]
        best = np.full((len(users), n), NO_KEY)
        for first in range(0, len(users) if n else 0, _BLOCK):
            rows = np.arange(first, min(first + _BLOCK, len(users)))
            self._choose(users[rows], bars.take(rows), mask, best[first : first + _BLOCK])
        return Top(*in_order(best))

    def estimate(self, pairs: Pairs) -> Floats:
        out = np.zeros(len(pairs), np.float32)
        known = np.flatnonzero((pairs.items >= 0) & (pairs.items < self.n_items))
        rows = known[np.argsort(pairs.users[known], kind="stable")]
        users = pairs.users[rows]
        starts = np.append(np.flatnonzero(np.diff(users, prepend=users[:1] - 1)), len(rows))
        for first in range(0, len(starts) - 1, _BLOCK):
            bounds = starts[first : first + _BLOCK + 1]
            block = rows[bounds[0] : bounds[-1]]
            out[block] = self._score(users[bounds[:-1]], bounds - bounds[0], pairs.items[block])
        return out


@dataclass(frozen=True, eq=False)
class Personal(Blockwise):
    history: History

    @property
    def n_items(self) -> int:
        return self.history.rows.n_columns

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        return replace(self, history=self.history.replaced(new))


@dataclass(frozen=True, eq=False)
class _Product(Personal):
    """Scores are `_left(users) @ links`."""

    links: SparseRows

    @abstractmethod
    def _left(self, users: Codes) -> SparseRows: ...

    def _choose(self, users: Codes, barred: SparseRows, allowed: Mask, best: ScoreKeys) -> None:
        by_item = np.where(allowed, np.float32(1), np.float32(np.inf))
        divisors = np.ones(len(users), np.float32), by_item, np.float32(0)
        left = self._left(users)
        best_products(0, 1, left.arrays, self.links.arrays, barred.arrays, divisors, best)

    def _score(self, users: Codes, starts: Offsets, items: Codes) -> Floats:
        left = self._left(users)
        return chosen_products(left.arrays, self.links.arrays, self.n_items, starts, items)


@stored("ItemLinks")
@dataclass(frozen=True, eq=False)
class ItemLinks(_Product):
    """Row j of `links` is what having item j adds to each item's score."""

    def similar(self, item: int) -> Floats:
        return self.links.dense_row(item)

    def _left(self, users: Codes) -> SparseRows:
        return self.history.rows.take(users)

    def check(self, sizes: Sizes) -> None:
        shaped("the items' links", (self.n_items, self.n_items), self.links)


@stored("Peers")
@dataclass(frozen=True, eq=False)
class Peers(_Product):
    """Row v of `links` is what being like the trained user v adds to each item's score."""

    rule: AsymmetricCosine | SlimWeights
    item_weights: Floats
    """How much each item counts when two users are compared."""
    trained: SparseRows
    """The trained users' items, times those weights."""

    def similar(self, item: int) -> Floats:
        return cosines(self.trained.transposed, item)

    def _left(self, users: Codes) -> SparseRows:
        asking = self.history.rows.take(users).scaled(columns=self.item_weights)
        with Threads(1) as alone:
            return self.rule.weights(asking, self.trained, users, alone)

    def check(self, sizes: Sizes) -> None:
        shaped("the peers", (len(self.trained), self.n_items), self.links, self.trained)
        shaped("the items' weights", (self.n_items,), self.item_weights)
        single_precision(self.item_weights)


@stored("FeatureLinks")
@dataclass(frozen=True, eq=False)
class FeatureLinks(_Product):
    """`links` has a row for each of the items' features, and then for each of the users'."""

    item_features: SparseRows
    user_features: SparseRows

    def similar(self, item: int) -> Floats:
        return cosines(self.item_features, item)

    def _left(self, users: Codes) -> SparseRows:
        history = self.history.rows.take(users)
        shares = history.scaled(1 / history.totals(history.values).clip(1e-30))
        tastes = shares.matrix @ self.item_features.matrix
        return SparseRows.of(hstack([tastes, self.user_features.take(users).matrix], format="csr"))

    def check(self, sizes: Sizes) -> None:
        n_features = self.item_features.n_columns + self.user_features.n_columns
        shaped("the features' links", (n_features, self.n_items), self.links)
        require(len(self.item_features) == self.n_items, "some items lack their features")


def cosines(rows: SparseRows, row: int) -> Floats:
    """Between one row and each of them."""
    one = rows.dense_row(row)
    lengths = np.sqrt(rows.squares * (one @ one))
    return np.asarray(rows.matrix @ one / lengths.clip(1e-30))


_WIDEST = 1024 + LANES
_STEPS = 12  # of conjugate gradients, for a user's vector from nothing


@stored("ItemVectors")
@dataclass(frozen=True, eq=False)
class ItemVectors:
    vectors: Floats
    """A row of whole lines for each item."""

    @cached_property
    def lengths(self) -> Floats:
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors)))

    @cached_property
    def index(self) -> InnerProductIndex:
        (n_items, width), spare = self.vectors.shape, -len(self.vectors) % SPAN
        order = np.argsort(-self.lengths, kind="stable").astype(np.int32)
        panels = aligned_zeros((n_items + spare) // LANES, width, LANES)
        for lane in range(LANES):
            in_lane = order[lane::LANES]
            panels[: len(in_lane), :, lane] = self.vectors[in_lane]
        items = np.pad(order, (0, spare), constant_values=-1)
        places, lengths = np.argsort(order).astype(np.int32), self.lengths[order]
        return InnerProductIndex(items, places, np.pad(lengths, (0, spare)), panels, self.vectors)

    def cosines(self, item: int) -> Floats:
        n_items = len(self.vectors)
        if not 0 <= item < n_items:
            return np.zeros(n_items, np.float32)
        one, each = np.full(n_items, item, np.int32), np.arange(n_items, dtype=np.int32)
        products = row_products(self.vectors, one, self.vectors, each)
        return np.asarray(products / (self.lengths * self.lengths[item]).clip(1e-30))

    def check(self, sizes: Sizes) -> None:
        _, width = self.vectors.shape
        require(0 < width <= _WIDEST and not width % LANES, "the factors are not lines")
        single_precision(self.vectors)


@dataclass(frozen=True, eq=False)
class _Latent(Personal):
    """Scores are `_vectors(history)`·`items`, plus history @ `links`."""

    items: ItemVectors
    links: SparseRows

    @abstractmethod
    def _vectors(self, history: SparseRows) -> Floats: ...

    def similar(self, item: int) -> Floats:
        return self.items.cosines(item)

    def factors(self, users: Codes, items: Codes) -> tuple[Floats, Floats]:
        padded = np.pad(self.items.vectors, ((0, 1), (1, 0)))
        theirs = np.pad(self._vectors(self.history.rows.take(users)), ((0, 0), (1, 0)))
        return theirs, padded[known_or_last(items, len(padded))]

    def _choose(self, users: Codes, barred: SparseRows, allowed: Mask, best: ScoreKeys) -> None:
        history = self.history.rows.take(users)
        vectors, index, links = self._vectors(history), self.items.index, self.links.arrays
        best_inner_products(vectors, index, history.arrays, links, barred.arrays, allowed, best)

    def _score(self, users: Codes, starts: Offsets, items: Codes) -> Floats:
        history = self.history.rows.take(users)
        rows = np.repeat(np.arange(len(users), dtype=np.int32), np.diff(starts))
        scores = row_products(self._vectors(history), rows, self.items.vectors, items)
        linked = chosen_products(history.arrays, self.links.arrays, self.n_items, starts, items)
        return scores + linked


@stored("SolvedUsers")
@dataclass(frozen=True, eq=False)
class SolvedUsers(_Latent):
    """A user's vector is ALS's regression of their history on the items' vectors."""

    diagonal: Floats
    """The items' Gram matrix plus the penalty. Their factors are turned to make it diagonal."""
    confidence: float

    def _vectors(self, history: SparseRows) -> Floats:
        fixed = self.items.vectors
        solved, confidence = aligned_zeros(len(history), fixed.shape[1]), self.confidence
        problem = history.arrays, fixed, self.diagonal, np.float32(confidence)
        solve_vectors(0, 1, width_of(fixed), *problem, _STEPS, solved)
        return solved

    def check(self, sizes: Sizes) -> None:
        shaped("the items' links", (self.n_items, self.n_items), self.links)
        shaped("the items' factors", (self.n_items, *self.diagonal.shape), self.items.vectors)
        require(self.diagonal.min() > 0 and self.confidence >= 0, "ALS has no penalty")
        single_precision(self.diagonal)


@stored("SummedUsers")
@dataclass(frozen=True, eq=False)
class SummedUsers(_Latent):
    """A user's vector is a sum over their history."""

    inputs: Floats
    """What each item adds to the vector of a user who has it."""
    unit_length: bool = False

    def _vectors(self, history: SparseRows) -> Floats:
        sums = np.asarray(history.matrix @ self.inputs, np.float32)
        if self.unit_length:
            rows = np.arange(len(sums), dtype=np.int32)
            sums /= np.sqrt(row_products(sums, rows, sums, rows)).clip(1e-30)[:, None]
        return sums

    def check(self, sizes: Sizes) -> None:
        shaped("the items' links", (self.n_items, self.n_items), self.links)
        shape = self.n_items, self.items.vectors.shape[1]
        shaped("the items' factors", shape, self.items.vectors, self.inputs)
        single_precision(self.inputs)
