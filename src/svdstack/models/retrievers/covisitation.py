"""Co-visitation: which items come soon after which."""

from __future__ import annotations

import numpy as np

from svdstack.data.interactions import Dataset
from svdstack.kernels.sequences import PairWeights
from svdstack.kernels.threads import Threads
from svdstack.models.parameters import Range, Uniform, with_settings
from svdstack.models.retrievers.base import Exponent, NeighbourCount, too_slow
from svdstack.models.retrievers.scoring import ItemToItem
from svdstack.models.retrievers.sequential import (
    Fraction,
    SequenceEstimator,
    Window,
    pair_sums,
    pairs_in_window,
    steps_of,
)

_PRIOR_ROWS = 5  # added to each item's count, so that one pair of rare items is no strong link


@with_settings
class Covisitation(SequenceEstimator):
    """Directed co-visitation counts, faded by the gap between two items and by their age.

    The score of item i is Σ_j h_j c_ji / (n_j^(1 − beta) × n_i^beta), where n is 5 + an item's
    number of rows, and h_j is the sum of g^−recency over j's rows that are g steps from the end.
    Each training history adds to c_ji its heaviest pair of j and i. A pair weighs d^−fade if i is
    d steps after j, `backward` times that if it is d steps before, and `backward` in one step.

    Source: the sequential rules of Ludewig and Jannach (2018), Evaluation of Session-based
    Recommendation Algorithms.

    Settings:
        window: The widest gap of a pair, in steps, and how many steps of a history are read.
        fade: How fast a pair's weight falls with its gap.
        backward: The weight of a pair in the reverse order.
        beta: The penalty on popular items.
        n_neighbours: How many partners each item keeps.
    """

    window: Window = 10
    fade: Exponent = 0.7
    backward: Fraction = 0.25
    beta: Fraction = 0.2
    n_neighbours: NeighbourCount = 100

    purpose = "What comes soon after a history's last items: quick on any size."

    def build(self, data: Dataset, threads: Threads) -> ItemToItem:
        steps, ahead = data.derived(steps_of), self.faded(self.fade)
        by_gap = np.r_[self.backward * ahead[::-1], self.backward, ahead].astype(np.float32)
        fresh = self.freshness(data, steps.starts[:-1])
        pairs = PairWeights(fresh, by_gap[None], 0, np.zeros_like(by_gap), once=True)
        counts = (np.diff(steps.item_starts) + _PRIOR_ROWS).astype(np.float32)
        links = pair_sums(steps, pairs, threads, counts**-self.beta, n_kept=self.n_neighbours)
        return ItemToItem(self.step_weights(), links.scaled(counts ** (self.beta - 1)))

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "recency": Uniform(0, 2.5),
            "fade": Uniform(0, 1.5),
            "backward": Uniform(0, 1),
            "beta": Uniform(0, 0.6),
            "trend": Uniform(0, 6),
        }

    def why_not(self, data: Dataset) -> str | None:
        return super().why_not(data) or too_slow(
            pairs_in_window(data, self.window), "summing the pairs"
        )

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        n_links = min(n_items * min(self.n_neighbours, n_items), n_ratings * self.n_neighbours)
        return super().memory(n_ratings, n_users, n_items) + 16 * n_links
