"""What the models that learn a history's next step by a softmax share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from svdstack.arrays import Codes, Floats, Mask, Offsets
from svdstack.data.candidates import ItemFilter, Top
from svdstack.data.interactions import Dataset
from svdstack.data.queries import Queries, Sequences
from svdstack.data.runs import run_numbers
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import LARGEST_WEIGHT, Sizes, within
from svdstack.kernels.linear_algebra import row_products
from svdstack.kernels.top_k import ScoreKeys, best_inner_products
from svdstack.kernels.vectors import LANES
from svdstack.models.retrievers.base import by_item, by_user, sequences
from svdstack.models.retrievers.scoring import ItemVectors, KernelRetriever

_HIGHEST_LOGIT = 60.0  # so that a score, and a sum of scores, is finite in 32 bits
_ROWS_OF_DENSE_ITEMS = 100
_STRAY_REPEATS = 0.01  # of the interactions


@dataclass(frozen=True, eq=False)
class Steps:
    """Histories as steps, each of which has the items of one time. They go from the latest back."""

    starts: Offsets
    """Where each history's steps start among the rows of `items`."""
    items: SparseRows
    """A row for each step, with a 1 for each interaction."""

    @staticmethod
    def of(histories: Sequences, is_known: Mask) -> Steps:
        """Items that are not known are left out, as are steps that have no others."""
        kept = np.flatnonzero(histories.items < len(is_known))
        kept = kept[is_known[histories.items[kept]]]
        owners, back = histories.owners[kept], histories.steps_back[kept]
        firsts = np.flatnonzero(np.diff(owners, prepend=-1) | np.diff(back, prepend=-1))
        entries = histories.items[kept], np.ones(len(kept), np.float32)
        return Steps(
            np.searchsorted(owners[firsts], np.arange(len(histories.starts))),
            SparseRows(np.append(firsts, len(kept)), *entries, len(is_known)),
        )

    @cached_property
    def of_entry(self) -> Codes:
        """The step of each entry of `items`."""
        return run_numbers(self.items.starts)


def training_steps(data: Dataset) -> Steps:
    """Get it by `data.derived`, so that fits share it."""
    return Steps.of(data.derived(sequences), np.ones(data.n_items, bool))


def why_no_next_step(data: Dataset) -> str | None:
    if data.ratings.pairs.times is None:
        return "it needs times, or --in-order"
    if not data.derived(sequences).steps_back.any():
        return "no history has interactions at two different times"
    return None


def users_come_back(data: Dataset) -> bool:
    """If they do not, a history's own items are no use as negatives: no list will hold them."""
    return len(by_user(data).columns) < (1 - _STRAY_REPEATS) * len(data.ratings)


def is_sparse(data: Dataset) -> bool:
    """Whether items have so few rows each that a model must be held back from overfitting."""
    return len(data.part_of or data.ratings) < _ROWS_OF_DENSE_ITEMS * data.n_items


def sampled_negatives(
    data: Dataset, size: int, rng: np.random.Generator
) -> Iterator[tuple[Codes, Floats]]:
    """Endless samples of distinct items, each item with the log of its chance to be in one.

    The chance goes with the root of its popularity. It is 1 for all if there are only `size`.
    """
    users = by_item(data).sizes
    known, roots = np.flatnonzero(users).astype(np.int32), np.sqrt(users[users > 0])
    chances = (size * roots / roots.sum()).clip(max=1) if len(known) > size else roots**0
    logs = np.log(chances, dtype=np.float32)
    while True:
        order = rng.permutation(len(known))
        ends = chances[order].cumsum()
        for _ in range(1 + len(known) // size):  # Systematic sampling costs only the sample's size.
            at = order[np.searchsorted(ends, np.arange(rng.random(), ends[-1]))]
            yield known[at], logs[at]


@dataclass(frozen=True, eq=False)
class SoftmaxRetriever(KernelRetriever):
    """Scores are exp(logit) − 1, where the logit is `_vectors(steps)`·`items`.

    The items' vectors are centred, so a score is above 0 if its logit is above the query's mean.
    The best items' scores are then nearly in proportion to their probabilities.
    """

    items: ItemVectors

    @abstractmethod
    def _vectors(self, steps: Steps) -> Floats:
        """A row for each history, as wide as the items' vectors. An empty history's is 0."""

    @property
    def n_items(self) -> int:
        return len(self.items.vectors)

    def similar(self, item: int) -> Floats:
        return self.items.cosines(item)

    def top(self, queries: Queries, n: int, item_filter: ItemFilter) -> Top:
        by_logit = super().top(queries, n, item_filter)
        return Top(by_logit.items, _scores(by_logit.scores))

    def _query_vectors(self, queries: Queries) -> Floats:
        return self._vectors(Steps.of(queries.sequences, self.items.lengths > 0))

    def _choose(self, queries: Queries, barred: SparseRows, allowed: Mask, best: ScoreKeys) -> None:
        vectors, none = self._query_vectors(queries), SparseRows.empty(len(queries), 1).arrays
        best_inner_products(vectors, self.items.index, none, none, barred.arrays, allowed, best)

    def _score(self, queries: Queries, starts: Offsets, items: Codes) -> Floats:
        vectors = self._query_vectors(queries)
        return _scores(row_products(vectors, run_numbers(starts), self.items.vectors, items))

    def check(self, sizes: Sizes) -> None:
        within("a retriever's items", 1, sizes.n_items, self.n_items)
        within("the items' factors", -LARGEST_WEIGHT, LARGEST_WEIGHT, self.items.vectors)


def _scores(logits: Floats) -> Floats:
    return np.asarray(np.expm1(logits.clip(max=_HIGHEST_LOGIT)))


def centred(vectors: Floats, is_known: Mask) -> ItemVectors:
    """For a `SoftmaxRetriever`. An item that training did not have gets the vector 0."""
    moved = (vectors - vectors[is_known].mean(axis=0)) * is_known[:, None]
    return ItemVectors(np.pad(moved, ((0, 0), (0, -vectors.shape[1] % LANES))))
