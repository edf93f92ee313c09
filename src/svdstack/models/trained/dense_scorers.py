"""Scorers that give each item a vector, and work a user's vector out from their history."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from svdstack.features.ids import Codes, known_or_last
from svdstack.features.ratings import Floats
from svdstack.features.tags import stored
from svdstack.models.kernels.choosing import Keys
from svdstack.models.kernels.dense_scores import SPAN, Shelf, best_inner_products
from svdstack.models.kernels.least_squares import solve_vectors
from svdstack.models.kernels.scoring import row_products
from svdstack.models.kernels.sorting import Offsets
from svdstack.models.kernels.sparse_scores import chosen_products
from svdstack.models.kernels.vectors import LANES, aligned_zeros, width_of
from svdstack.models.trained.personal import Mask, Personal
from svdstack.models.trained.sparse_rows import SparseRows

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
    def shelf(self) -> Shelf:
        (n_items, width), spare = self.vectors.shape, -len(self.vectors) % SPAN
        order = np.argsort(-self.lengths, kind="stable").astype(np.int32)
        panels = aligned_zeros((n_items + spare) // LANES, width, LANES)
        for lane in range(LANES):
            in_lane = order[lane::LANES]
            panels[: len(in_lane), :, lane] = self.vectors[in_lane]
        items = np.pad(order, (0, spare), constant_values=-1)
        places, lengths = np.argsort(order).astype(np.int32), self.lengths[order]
        return Shelf(items, places, np.pad(lengths, (0, spare)), panels, self.vectors)

    def cosines(self, item: int) -> Floats:
        n_items = len(self.vectors)
        if not 0 <= item < n_items:
            return np.zeros(n_items, np.float32)
        one, each = np.full(n_items, item, np.int32), np.arange(n_items, dtype=np.int32)
        products = row_products(self.vectors, one, self.vectors, each)
        return np.asarray(products / (self.lengths * self.lengths[item]).clip(1e-30))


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

    def _choose(self, users: Codes, barred: SparseRows, allowed: Mask, best: Keys) -> None:
        history = self.history.rows.take(users)
        vectors, shelf, links = self._vectors(history), self.items.shelf, self.links.arrays
        best_inner_products(vectors, shelf, history.arrays, links, barred.arrays, allowed, best)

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
