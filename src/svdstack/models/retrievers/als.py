"""Implicit ALS: weighted matrix factorisation by alternating least squares."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import Sizes, require, shaped, single_precision, stored
from svdstack.kernels.linear_algebra import solve_vectors
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import aligned_zeros, padded, width_of
from svdstack.models.parameters import Choice, Count, FactorCount, Range, Uniform, with_settings
from svdstack.models.retrievers.base import (
    PositiveWeight,
    RetrievalEstimator,
    RetrieverTrainer,
    Weight,
    by_item,
    by_user,
)
from svdstack.models.retrievers.scoring import InnerProduct, ItemVectors

_STEPS = 3  # of conjugate gradients for each vector in each sweep
_STEPS_FROM_ZERO = 12  # for a query's vector
_BLOCK = 2048  # rows that are rotated at once


@with_settings
class ALS(RetrievalEstimator):
    """Weighted matrix factorisation for implicit feedback, by alternating least squares.

    With r_ui = log2(1 + count), training minimises over all pairs

        Σ (1 + confidence × r_ui)([r_ui > 0] − x_u·y_i)² + penalty × (|X|² + |Y|²).

    The score is x·y_i, where x is solved for from the history that asks.

    Source: Hu, Koren and Volinsky (2008), Collaborative Filtering for Implicit Feedback Datasets.

    Settings:
        n_factors: The length of the vectors x_u and y_i.
        confidence: How much more an interaction weighs than a pair with none; the paper's α.
        penalty: The L2 penalty on the factors; the paper's λ.
        n_epochs: Sweeps, each of which solves for all users and then all items.
    """

    n_factors: FactorCount = 128
    confidence: Weight = 20.0
    penalty: PositiveWeight = 50.0
    n_epochs: Count = 10

    purpose = "Weighted factors, for sparse clicks."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> RetrieverTrainer:
        return ALSTrainer(self, data, rng)

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "n_factors": Choice((16, 64, 128, 256)),
            "confidence": Uniform(1, 100, log=True),
            "penalty": Uniform(3, 400, log=True),
        }

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        tables = 4 * padded(self.n_factors) * (n_users + 3 * n_items)
        return super().memory(n_ratings, n_users, n_items) + tables


class ALSTrainer:
    """Keeps the factors rotated so that the fixed side's Gram matrix is diagonal.

    Rotating both sides alike changes no score and no penalty. A step of conjugate gradients then
    costs a row's entries × factors, with no factors² beside it, and the diagonal preconditions it.
    """

    def __init__(self, settings: ALS, data: Dataset, rng: np.random.Generator) -> None:
        self.settings, self.weights = settings, settings.history_weights(data)
        self.by_user, self.by_item = by_user(data), by_item(data)
        width, n_factors = padded(settings.n_factors), settings.n_factors
        self.users, self.items = (aligned_zeros(n, width) for n in self.by_user.shape)
        self.items[:, :n_factors] = 0.1 * rng.standard_normal((data.n_items, n_factors), "f")
        self.diagonal = self._rotate_to(self.items)

    def advance(self, threads: Threads) -> None:
        self._solve(self.by_user, self.items, self.users, threads)
        self.diagonal = self._rotate_to(self.users)
        self._solve(self.by_item, self.users, self.items, threads)
        self.diagonal = self._rotate_to(self.items)

    def snapshot(self) -> FittedALS:
        vectors, n_items = aligned_zeros(*self.items.shape), len(self.items)
        vectors[:] = self.items
        items, links = ItemVectors(vectors), SparseRows.empty(n_items, n_items)
        confidence = float(self.settings.confidence)
        return FittedALS(self.weights, links, items, self.diagonal, confidence)

    def _solve(self, rows: SparseRows, fixed: Floats, solved: Floats, threads: Threads) -> None:
        problem = rows.arrays, fixed, self.diagonal, np.float32(self.settings.confidence)
        threads.share(solve_vectors, width_of(fixed), *problem, _STEPS, solved)

    def _rotate_to(self, fixed: Floats) -> Floats:
        """Rotate both sides to the principal axes of `fixed`. Returns its Gram matrix + penalty."""
        used = slice(self.settings.n_factors)
        spectrum, axes = np.linalg.eigh((fixed.T @ fixed)[used, used].astype(np.float64))
        axes = axes.astype(np.float32)
        for table in (self.users, self.items):
            for first in range(0, len(table), _BLOCK):
                block = table[first : first + _BLOCK, used]
                block[:] = block @ axes
        diagonal = np.full(fixed.shape[1], self.settings.penalty, np.float32)
        diagonal[used] += spectrum.clip(0)
        return diagonal


@stored("SolvedUsers")
@dataclass(frozen=True, eq=False)
class FittedALS(InnerProduct):
    """A query's vector is the regression of its history on the items' vectors."""

    diagonal: Floats
    """The items' Gram matrix plus the penalty. Their factors are rotated to make it diagonal."""
    confidence: float

    def _vectors(self, history: SparseRows) -> Floats:
        fixed = self.items.vectors
        solved, confidence = aligned_zeros(len(history), fixed.shape[1]), self.confidence
        problem = history.arrays, fixed, self.diagonal, np.float32(confidence)
        solve_vectors(0, 1, width_of(fixed), *problem, _STEPS_FROM_ZERO, solved)
        return solved

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        shaped("the items' factors", (self.n_items, *self.diagonal.shape), self.items.vectors)
        require(self.diagonal.min() > 0 and self.confidence >= 0, "ALS has no penalty")
        single_precision(self.diagonal)
