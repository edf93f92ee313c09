"""EASE (Steck, 2019): a ridge regression of every item on all the others, in closed form."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from scipy.linalg import lapack

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset
from svdstack.data.sparse_rows import SparseRows
from svdstack.errors import DivergenceError
from svdstack.kernels.linear_algebra import PANEL, times_panel
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import aligned_zeros
from svdstack.models.parameters import Range, Uniform, with_settings
from svdstack.models.retrievers.base import (
    Exponent,
    NeighbourCount,
    OneStepEstimator,
    PositiveWeight,
    Weight,
    discounted,
)
from svdstack.models.retrievers.scoring import ItemToItem

MAX_SIDE = 16_000
"""The largest side of the matrix that is inverted: 1 GB, and about a minute of one core."""
_TUNED_SIDE = 5_000
_MAX_STEPS = 2e11  # items × interactions, for the weights when the users' side is inverted
_BLOCK = 512  # rows of a square matrix that are worked on at once

RowsOf = Callable[[slice], Floats]
"""Gives some rows, `PANEL` at most, of a matrix that is never all in memory."""


@with_settings
class EASE(OneStepEstimator):
    """A ridge regression of every item on all the others, in closed form.

    The score of item i is Σ_j h_j × −P_ji / P_ii over the history's items j, where P is the
    inverse of XᵀX plus the penalties, and X is the matrix of interactions.

    Source: Steck (2019), Embarrassingly Shallow Autoencoders for Sparse Data.

    Settings:
        l2: The L2 penalty; the paper's λ.
        dropout: Adds this multiple of an item's squared length to its `l2`, as dropout would.
        discount: A user's row of X counts for (the size of their history)^−discount in XᵀX.
        n_neighbours: Each item keeps so many of its weights, the farthest from 0.
        dual: Regress users on users, which comes to leaving out the division by P_ii.
    """

    l2: PositiveWeight = 10.0
    dropout: Weight = 0.5
    discount: Exponent = 0.5
    n_neighbours: NeighbourCount = 400

    has_dual: ClassVar[bool] = True
    purpose = "Every item regressed on all others: strong on a small catalogue."

    def build(self, data: Dataset, threads: Threads) -> ItemToItem:
        items = discounted(data, self.discount)
        scales = np.asarray((self.l2 + self.dropout * items.squares) ** -0.5, np.float32)
        items = items.scaled(rows=scales)  # Every penalty is now 1.
        hat = _hat_by_items(items) if data.n_items <= data.n_users else _hat_by_users(items)
        parts, unexplained = [], np.empty(data.n_items, np.float32)
        for first in range(0, data.n_items, PANEL):
            some = slice(first, min(first + PANEL, data.n_items))
            rows = hat(some)
            unexplained[some] = 1 - rows[:, some].diagonal()
            np.fill_diagonal(rows[:, some], 0)
            parts.append(largest(rows / scales, self.n_neighbours))
        links = SparseRows.stacked(*parts)
        links = links.scaled(scales, None if self.dual else 1 / unexplained.clip(1e-6))
        return ItemToItem(self.history_weights(data), links)

    def is_slow(self, data: Dataset) -> bool:
        return min(data.n_users, data.n_items) > _TUNED_SIDE

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "l2": Uniform(1, 300, log=True),
            "dropout": Uniform(0.05, 5, log=True),
            "discount": Uniform(0, 1),
        }

    def why_not(self, data: Dataset) -> str | None:
        if (side := min(data.n_users, data.n_items)) > MAX_SIDE:
            return f"it would invert a matrix of {side:,} rows, and the limit is {MAX_SIDE:,}"
        n_rows = len(data.part_of or data.ratings)
        if data.n_items > data.n_users and data.n_items * (n_rows + data.n_items) > _MAX_STEPS:
            return f"weighing all pairs of {data.n_items:,} items would take too long"
        return super().why_not(data)

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        side, links = min(n_users, n_items), 24 * n_items * min(self.n_neighbours, n_items)
        square = 4 * side * (side + 4 * _BLOCK)
        return super().memory(n_ratings, n_users, n_items) + 16 * n_ratings + square + links


def _hat_by_items(items: SparseRows) -> RowsOf:
    """I − (ZᵀZ + I)⁻¹, where `items` is Zᵀ."""
    hat = _ridge_inverse(items)
    hat *= -1
    hat[np.diag_indices_from(hat)] += 1
    return lambda some: hat[some]


def _hat_by_users(items: SparseRows) -> RowsOf:
    """The same matrix as Zᵀ (ZZᵀ + I)⁻¹ Z."""
    inverse, matrix = _ridge_inverse(items.transposed), items.matrix
    on_items, on_users = (aligned_zeros(size, PANEL) for size in items.shape)

    def rows(some: slice) -> Floats:
        count = some.stop - some.start
        on_users[:, :count] = (matrix[some] @ inverse).T
        times_panel(items.arrays, on_users, on_items)
        return on_items[:, :count].T.copy()

    return rows


def _ridge_inverse(rows: SparseRows) -> Floats:
    """(rows @ rows.T + I)⁻¹, in the memory of one square."""
    size, left, right = len(rows), rows.matrix, rows.transposed.matrix
    square = np.empty((size, size), np.float32)
    blocks = [slice(first, first + _BLOCK) for first in range(0, size, _BLOCK)]
    for block in blocks:
        (left[block] @ right).toarray(out=square[block])
    square[np.diag_indices(size)] += 1
    factor, failed = lapack.spotrf(square.T, lower=True, overwrite_a=True, clean=True)
    if failed:
        raise DivergenceError("The penalties are too small for 32 bits.")
    square = lapack.spotri(factor, lower=True, overwrite_c=True)[0].T
    for block in blocks:  # LAPACK fills in one triangle.
        square[block, block] += np.triu(square[block, block], 1).T
        square[block.stop :, block] = square[block, block.stop :].T
    return np.asarray(square)


def largest(rows: Floats, n: int) -> SparseRows:
    """Each row's entries that are farther from 0 than its (n + 1)th."""
    n_columns = rows.shape[1]
    if n < n_columns:
        sizes = np.abs(rows)
        rows = rows * (sizes > np.partition(sizes, -n - 1, axis=1)[:, -n - 1, None])
    return SparseRows.of_table(np.broadcast_to(np.arange(n_columns), rows.shape), rows, n_columns)
