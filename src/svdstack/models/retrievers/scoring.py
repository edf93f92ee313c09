"""The forms in which fitted retrievers score items: a sparse product, or an inner product.

They keep nothing about a user. Each works a query's scores out from its history when it is asked.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from svdstack.arrays import Bounds, Codes, Floats, Mask, Offsets
from svdstack.data.candidates import Candidates, ItemFilter, Top
from svdstack.data.ids import known_or_last
from svdstack.data.queries import QUERIES_AT_ONCE, Queries, Sequences, with_items_below
from svdstack.data.runs import run_numbers
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import Sizes, require, shaped, single_precision, stored, within
from svdstack.ensemble.members import FactorTables, Retriever
from svdstack.kernels.linear_algebra import row_products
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
from svdstack.kernels.vectors import LANES, aligned_zeros

_WIDEST = 1024 + LANES


@stored("HistoryWeights")
@dataclass(frozen=True)
class HistoryWeights:
    """How much each item of a history weighs when that history asks for a list."""

    recency: float = 0.0
    clipped_to: Bounds | None = None
    """The range of an interaction's count, if the training data had outliers."""
    by_event: tuple[float, ...] = ()
    """What each kind of event counts for, as `Queries.counts` takes it."""

    def of(self, queries: Queries) -> SparseRows:
        """Recency moves weight among a history's items, and leaves their total as it is."""
        rows, distances = queries.counts(self.clipped_to, self.by_event)
        if not self.recency:
            return rows
        faded = replace(rows, values=rows.values * distances ** np.float32(-self.recency))
        return faded.scaled(rows.totals(rows.values) / rows.totals(faded.values).clip(1e-30))

    def check(self, sizes: Sizes) -> None:
        within("the histories' weights", 0, np.inf, self.recency, self.clipped_to, self.by_event)


@stored("StepWeights")
@dataclass(frozen=True, eq=False)
class StepWeights:
    """How much each item of a history weighs, by how many steps back it is. Repeats add up."""

    by_step: Floats
    """From the last step back. Earlier steps are not read."""

    def of(self, queries: Queries) -> SparseRows:
        return self.of_sequences(queries.sequences, queries.histories.n_items)

    def of_sequences(self, histories: Sequences, n_items: int) -> SparseRows:
        weights = np.pad(self.by_step, (0, 1))[histories.steps_back.clip(max=len(self.by_step))]
        return histories.weighted(weights, n_items)

    def check(self, sizes: Sizes) -> None:
        require(self.by_step.ndim == 1, "the steps' weights are not a list")
        within("the steps' weights", 0, 1, self.by_step)
        single_precision(self.by_step)


@dataclass(frozen=True, eq=False)
class KernelRetriever(Retriever):
    """A retriever that hides unknown items from its kernels, which check no bounds."""

    @property
    @abstractmethod
    def n_items(self) -> int: ...

    @abstractmethod
    def _choose(self, queries: Queries, barred: SparseRows, allowed: Mask, best: ScoreKeys) -> None:
        """Write each query's best keys over the start of its row of `best`, in any order."""

    @abstractmethod
    def _score(self, queries: Queries, starts: Offsets, items: Codes) -> Floats:
        """The scores of `items[starts[q]:starts[q + 1]]` for each query q."""

    def top(self, queries: Queries, n: int, item_filter: ItemFilter) -> Top:
        best = np.full((len(queries), n), NO_KEY)
        for rows, some in _in_blocks(queries) if best.size else ():
            barred = with_items_below(item_filter.barred(some), self.n_items)
            self._choose(some, barred, item_filter.mask(self.n_items), best[rows])
        return Top(*in_order(best))

    def score(self, queries: Queries, candidates: Candidates) -> Floats:
        items, out = candidates.pairs.items, np.zeros(len(candidates), np.float32)
        known = np.flatnonzero((items >= 0) & (items < self.n_items))
        starts = np.searchsorted(known, candidates.starts)
        for rows, some in _in_blocks(queries) if len(known) else ():
            bounds = starts[rows.start : rows.stop + 1]
            at = known[bounds[0] : bounds[-1]]
            out[at] = self._score(some, bounds - bounds[0], items[at])
        return out


def _in_blocks(queries: Queries) -> Iterator[tuple[slice, Queries]]:
    """The queries in blocks. A single block is not copied, so it keeps its cached histories."""
    if len(queries) <= QUERIES_AT_ONCE:
        return iter([(slice(0, len(queries)), queries)])
    return ((rows, queries.take(rows)) for rows in queries.blocks(QUERIES_AT_ONCE))


@dataclass(frozen=True, eq=False)
class _FromHistory(KernelRetriever):
    weights: HistoryWeights | StepWeights
    links: SparseRows
    """A sparse matrix with a column for each item."""

    @property
    def n_items(self) -> int:
        return self.links.n_columns

    def _history(self, queries: Queries) -> SparseRows:
        return with_items_below(self.weights.of(queries), self.n_items)

    def check(self, sizes: Sizes) -> None:
        within("a retriever's items", 1, sizes.n_items, self.n_items)


@dataclass(frozen=True, eq=False)
class SparseProduct(_FromHistory):
    """Scores are `_left(queries) @ links`."""

    @abstractmethod
    def _left(self, queries: Queries) -> SparseRows: ...

    def _choose(self, queries: Queries, barred: SparseRows, allowed: Mask, best: ScoreKeys) -> None:
        by_item = np.where(allowed, np.float32(1), np.float32(np.inf))
        divisors = np.ones(len(queries), np.float32), by_item, np.float32(0)
        left = self._left(queries)
        best_products(0, 1, left.arrays, self.links.arrays, barred.arrays, divisors, best)

    def _score(self, queries: Queries, starts: Offsets, items: Codes) -> Floats:
        left = self._left(queries)
        return chosen_products(left.arrays, self.links.arrays, self.n_items, starts, items)


@stored("ItemLinks")
@dataclass(frozen=True, eq=False)
class ItemToItem(SparseProduct):
    """Row j of `links` is what having item j adds to each item's score."""

    def similar(self, item: int) -> Floats:
        return self.links.dense_row(item)

    def _left(self, queries: Queries) -> SparseRows:
        return self._history(queries)

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        shaped("the items' links", (self.n_items, self.n_items), self.links)


@stored("ItemVectors")
@dataclass(frozen=True, eq=False)
class ItemVectors:
    vectors: Floats
    """A row for each item, padded to a multiple of LANES."""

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
        require(0 < width <= _WIDEST and not width % LANES, "the factors are not padded")
        single_precision(self.vectors)


@dataclass(frozen=True, eq=False)
class InnerProduct(_FromHistory):
    """Scores are `_vectors(history)`·`items`, plus history @ `links`."""

    items: ItemVectors

    @abstractmethod
    def _vectors(self, history: SparseRows) -> Floats: ...

    def similar(self, item: int) -> Floats:
        return self.items.cosines(item)

    def factors(self, queries: Queries, items: Codes) -> FactorTables:
        padded = np.pad(self.items.vectors, ((0, 1), (1, 0)))
        theirs = np.pad(self._vectors(self._history(queries)), ((0, 0), (1, 0)))
        return theirs, padded[known_or_last(items, len(padded))]

    def _choose(self, queries: Queries, barred: SparseRows, allowed: Mask, best: ScoreKeys) -> None:
        history = self._history(queries)
        vectors, index, links = self._vectors(history), self.items.index, self.links.arrays
        best_inner_products(vectors, index, history.arrays, links, barred.arrays, allowed, best)

    def _score(self, queries: Queries, starts: Offsets, items: Codes) -> Floats:
        history = self._history(queries)
        scores = row_products(
            self._vectors(history), run_numbers(starts), self.items.vectors, items
        )
        linked = chosen_products(history.arrays, self.links.arrays, self.n_items, starts, items)
        return scores + linked

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        shaped("the items' links", (self.n_items, self.n_items), self.links)
        require(len(self.items.vectors) == self.n_items, "some items lack their factors")


@stored("SummedUsers")
@dataclass(frozen=True, eq=False)
class SummedVectors(InnerProduct):
    """A query's vector is a sum over its history."""

    inputs: Floats
    """What each item adds to the vector of a history that has it."""
    unit_length: bool = False

    def _vectors(self, history: SparseRows) -> Floats:
        sums = np.asarray(history.matrix @ self.inputs, np.float32)
        if self.unit_length:
            rows = np.arange(len(sums), dtype=np.int32)
            sums /= np.sqrt(row_products(sums, rows, sums, rows)).clip(1e-30)[:, None]
        return sums

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        shaped("the items' factors", self.items.vectors.shape, self.inputs)
        single_precision(self.inputs)


def cosines(rows: SparseRows, row: int) -> Floats:
    """The cosine similarity between one row and each of `rows`."""
    one = rows.dense_row(row)
    lengths = np.sqrt(rows.squares * (one @ one))
    return np.asarray(rows.matrix @ one / lengths.clip(1e-30))
