"""A low-pass filter of the item graph, as in GF-CF and ChebyCF (Kim et al., 2025)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset
from svdstack.data.sparse_rows import SparseRows
from svdstack.kernels.linear_algebra import PANEL, times_panel
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import aligned_zeros, padded
from svdstack.models.parameters import Choice, FactorCount, Range, Uniform, with_settings
from svdstack.models.retrievers.base import (
    Exponent,
    NeighbourCount,
    OneStepEstimator,
    Weight,
    by_item,
    by_user,
    discounted,
    pairs_within,
    too_slow,
)
from svdstack.models.retrievers.scoring import ItemVectors, SummedVectors
from svdstack.models.retrievers.similarity import AsymmetricCosine, nearest_items

_ROUNDS = 3  # of subspace iteration, each with two products
_NOISE = 1e-6  # of the largest singular value, below which 32 bits hold only rounding


@with_settings
class GraphSVD(OneStepEstimator):
    """A graph filter: the normalised item graph, plus its truncated SVD as a low-pass filter.

    The scores are h × D^−own × (G + V diag(smoothing × λ^tilt) Vᵀ) × D^other. G is the item graph,
    normalised by the users' and the items' degrees, and D holds the items' degrees. V and λ are
    G's leading eigenvectors and eigenvalues.

    Source: Shen et al. (2021), How Powerful is Graph Convolution for Recommendation? (GF-CF), and
    Kim et al. (2025), ChebyCF.

    Settings:
        n_factors: The number of eigenvectors.
        n_neighbours: Each item keeps so many of its links in G.
        smoothing: The weight of the low-pass term.
        tilt: The power of the eigenvalues. At 0, all the eigenvectors weigh the same.
        own: The power by which a popular item in the history counts for less.
        other: The power by which a popular item scores more.
    """

    n_factors: FactorCount = 256
    n_neighbours: NeighbourCount = 200
    smoothing: Weight = 0.4
    tilt: Exponent = 0.5
    own: Exponent = 0.4
    other: Exponent = 0.4

    purpose = "A truncated SVD with a graph filter: strong where items form neighbourhoods."

    def build(self, data: Dataset, threads: Threads) -> SummedVectors:
        values, axes = data.derived(leading_axes, self.n_factors)
        sizes, width = by_item(data).sizes_to, padded(self.n_factors)
        inputs, outputs = aligned_zeros(data.n_items, width), aligned_zeros(data.n_items, width)
        gains = np.sqrt(self.smoothing * values**self.tilt, dtype=np.float32)
        inputs[:, : len(values)] = axes * gains * sizes(-self.own)[:, None]
        outputs[:, : len(values)] = axes * gains * sizes(self.other)[:, None]
        rule = AsymmetricCosine(self.n_neighbours, own=0.5 + self.own, other=0.5 - self.other)
        links = nearest_items(discounted(data, 1.0), rule, threads)
        return SummedVectors(self.history_weights(data), links, ItemVectors(outputs), inputs)

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "n_factors": Choice((32, 128, 256, 512)),
            "smoothing": Uniform(0.05, 5, log=True),
            "own": Uniform(0, 0.7),
            "other": Uniform(0.1, 0.6),
        }

    def why_not(self, data: Dataset) -> str | None:
        work = pairs_within(by_user(data))
        return super().why_not(data) or too_slow(work, "comparing the items")

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        tables = 24 * n_items * (padded(self.n_factors) + PANEL) + 4 * PANEL * n_users
        links = 40 * n_items * min(self.n_neighbours, n_items)
        return super().memory(n_ratings, n_users, n_items) + 24 * n_ratings + tables + links


class Spectrum(NamedTuple):
    values: Floats
    axes: Floats
    """A column for each value."""


def leading_axes(data: Dataset, n_factors: int) -> Spectrum:
    """The truncated SVD, by subspace iteration from a fixed start, so all fits can share it."""
    items = discounted(data, 1.0).scaled(rows=by_item(data).sizes_to(-0.5))
    shape = data.n_items, n_factors + PANEL - n_factors % -PANEL
    basis = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(_ROUNDS):
        basis = _orthonormal(_propagate(items, basis, n_steps=2))
    values, turn = np.linalg.eigh(basis.T @ _propagate(items, basis, n_steps=1))
    kept = np.flatnonzero(values > _NOISE * values.max(initial=0))[::-1][:n_factors]
    return Spectrum(values[kept], basis @ turn[:, kept])


def _propagate(items: SparseRows, columns: Floats, n_steps: int) -> Floats:
    """(items @ items.T)^n_steps @ columns."""
    out = np.empty_like(columns)
    on_items, on_users = (aligned_zeros(size, PANEL) for size in items.shape)
    for first in range(0, columns.shape[1], PANEL):
        part = columns[:, first : first + PANEL]
        on_items[:, : part.shape[1]] = part
        for _ in range(n_steps):
            times_panel(items.transposed.arrays, on_items, on_users)
            times_panel(items.arrays, on_users, on_items)
        out[:, first : first + PANEL] = on_items[:, : part.shape[1]]
    return out


def _orthonormal(columns: Floats) -> Floats:
    """A basis of their span. For a tall matrix this is several times faster than QR."""
    exact = columns.astype(np.float64)
    squares, turn = np.linalg.eigh(exact.T @ exact)
    kept = squares > _NOISE**2 * squares.max(initial=0)
    return np.asarray(exact @ (turn[:, kept] / np.sqrt(squares[kept])), np.float32)
