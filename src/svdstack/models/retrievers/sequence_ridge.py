"""A ridge regression from each faded prefix of a history to the items of its next step."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset
from svdstack.data.sparse_rows import SparseRows
from svdstack.errors import DivergenceError
from svdstack.kernels.sequences import PairWeights, solve_locally
from svdstack.kernels.threads import Threads
from svdstack.models.parameters import Range, Uniform, with_settings
from svdstack.models.retrievers.base import (
    Exponent,
    NeighbourCount,
    PositiveWeight,
    Weight,
    too_slow,
)
from svdstack.models.retrievers.ease import largest
from svdstack.models.retrievers.scoring import ItemToItem
from svdstack.models.retrievers.sequential import (
    Fraction,
    SequenceEstimator,
    pair_sums,
    pairs_in_window,
    steps_of,
)

MAX_DENSE_ITEMS = 5_000
"""Up to so many, every item is regressed on all items, in a few seconds."""
MAX_SUMS = 150_000_000
"""Of the entries of XᵀX that are held: under 4 GB."""
_TUNED_PAIRS = 3e8  # of interactions within the window: about half a minute for a fit


@with_settings
class SequenceRidge(SequenceEstimator):
    """A ridge regression of each step's items on the faded steps before it.

    The score of item i is Σ_j h_j w_ji, where h_j is the sum of g^−recency over j's rows that are
    g steps from the history's end. Each step of a training history gives a row of X, which is h
    for the steps before it, and a row of Y, which holds its items. The weights minimise
    |Y − XW|² plus the penalties. With over 5,000 items, each is regressed only on those that most
    often come before it, as in SLIM.

    Source: SLIST in Choi, Kim, Lee, Shim and Lee (2021), Session-aware Linear Item-Item Models for
    Session-based Recommendation.

    Settings:
        l2: The L2 penalty.
        dropout: Adds this multiple of an item's squared length in X to its `l2`, as dropout would.
        ahead: A row of Y also holds the items d steps later, at this to the power d, if they are
            within the window of the item in X.
        together: The weight of further rows, in which the items of any `window` + 1 steps in a row
            predict themselves. They link items both ways, and favour a history's own.
        n_neighbours: Each item keeps so many of its weights, the farthest from 0. With over 5,000
            items, each is regressed on so many.
    """

    recency: Exponent = 0.85
    l2: PositiveWeight = 100.0
    dropout: Weight = 1.0
    ahead: Fraction = 0.25
    together: Weight = 0.5
    n_neighbours: NeighbourCount = 300

    purpose = "The next step regressed on a faded history: often the best on sequences."

    def build(self, data: Dataset, threads: Threads) -> ItemToItem:
        steps, (inputs, outputs) = data.derived(steps_of), self._pair_weights(data)
        # Each pair is kept in the row of its rarer item, so that no row is long.
        ranks = np.argsort(np.argsort(-np.diff(steps.item_starts), kind="stable")).astype(np.int32)
        gram = pair_sums(steps, inputs, threads, ranks=ranks)
        diagonal = (1 + self.dropout) * gram.matrix.diagonal() + self.l2
        scales = np.asarray(diagonal**-0.5, np.float32)
        gram = gram.scaled(scales, scales)
        if data.n_items <= MAX_DENSE_ITEMS:
            weights = _solve(gram, pair_sums(steps, outputs, threads, scales))
            links = largest(weights * scales[:, None], self.n_neighbours)
        else:
            rows = pair_sums(steps, outputs, threads, scales, n_kept=self.n_neighbours)
            threads.share(solve_locally, gram.arrays, rows.arrays, int(rows.sizes.max()))
            links = rows.scaled(columns=scales).transposed
        return ItemToItem(self.step_weights(), links)

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "recency": Uniform(0.3, 1.5),
            "l2": Uniform(10, 1000, log=True),
            "dropout": Uniform(0.1, 6, log=True),
            "ahead": Uniform(0, 0.6),
            "together": Uniform(0.03, 4, log=True),
            "trend": Uniform(0, 3),
        }

    def is_slow(self, data: Dataset) -> bool:
        return pairs_in_window(data, self.window) > _TUNED_PAIRS

    def why_not(self, data: Dataset) -> str | None:
        if reason := super().why_not(data):
            return reason
        n_pairs = pairs_in_window(data, self.window)
        if (n_sums := min(n_pairs, data.n_items**2) / 2) > MAX_SUMS:
            return (
                f"it would hold up to {n_sums:,.0f} pairs of items, and the limit is {MAX_SUMS:,}"
            )
        return too_slow(n_pairs, "summing the pairs")

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        if n_items <= MAX_DENSE_ITEMS:
            own = 32 * n_items**2
        else:
            n_sums = min(n_ratings * self.window, n_items**2 // 2, MAX_SUMS)
            own = 24 * (n_sums + n_items * self.n_neighbours)
        return super().memory(n_ratings, n_users, n_items) + own

    def _pair_weights(self, data: Dataset) -> tuple[PairWeights, PairWeights]:
        """Those whose sums are XᵀX and YᵀX. An offset leads to the step that a row predicts."""
        fresh, window = self.freshness(data, data.derived(steps_of).starts[:-1]), self.window
        fresh /= fresh.mean()  # so that `trend` does not change what `l2` means
        gaps, fades = np.arange(-window, window + 1), np.pad(self.faded(self.recency), 1)
        later, earlier = gaps[window:, None], gaps[1 if self.ahead else window : window + 1, None]
        inputs = fades[later] * fades[(later - gaps).clip(0, window + 1)]
        outputs = float(self.ahead) ** -earlier * fades[(earlier - gaps).clip(0, window + 1)]
        in_runs = np.asarray(self.together * (1 - abs(gaps) / (window + 1)), np.float32)
        return (
            PairWeights(fresh, inputs, 0, in_runs, once=False),
            PairWeights(fresh, outputs.astype(np.float32), len(earlier) - 1, in_runs, once=False),
        )


def _solve(gram: SparseRows, products: SparseRows) -> Floats:
    """G⁻¹ `products`ᵀ, where G has a diagonal of ones and `gram` each of its other entries once."""
    square = gram.matrix.toarray()
    square += square.T
    np.fill_diagonal(square, 1)
    _, weights, failed = lapack.sposv(
        square.T, products.matrix.toarray().T, overwrite_a=True, overwrite_b=True
    )
    if failed:
        raise DivergenceError("The penalties are too small for 32 bits.")
    return np.asarray(weights)
