"""What the retrievers that read a history in order share: steps, their fading, and pair sums."""

from __future__ import annotations

from typing import Annotated

import numpy as np
from pydantic import Field

from svdstack.arrays import Codes, Floats, Offsets
from svdstack.data.interactions import Dataset
from svdstack.data.sparse_rows import SparseRows, group_by
from svdstack.kernels.sequences import PairWeights, Steps, sum_pairs
from svdstack.kernels.threads import Threads
from svdstack.models.parameters import Range, with_settings
from svdstack.models.retrievers.base import Exponent, OneStepEstimator, Weight, sequences
from svdstack.models.retrievers.scoring import StepWeights

Window = Annotated[int, Field(ge=1, le=500)]
Fraction = Annotated[float, Field(ge=0, le=1)]

_LOWEST = -20.0  # of an exponent, so that products of weights stay above 0 in 32 bits
_ITEMS_AT_ONCE = 2048


@with_settings
class SequenceEstimator(OneStepEstimator):
    """A model of histories in order. A user's rows of one time are one step, such as a basket.

    In the formulas h_j is the weight of item j in the history that asks: the sum of g^−recency
    over its rows, where g is 1 in the last step, 2 in the one before, and so on. Counts are unused.

    Settings:
        recency: How fast a history's steps fade, from its last one back.
        window: How many steps of a history are read, from its last one back.
        trend: A training step counts for exp(−trend × age). Age is 0 at the data's last time, and
            1 at its first.
    """

    recency: Exponent = 1.0
    window: Window = 20
    trend: Weight = 1.0

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return {} if self.why_not(data) or self.is_slow(data) else self.ranges(data)

    def for_later_rows(self, data: Dataset) -> dict[str, float]:
        return {}

    def why_not(self, data: Dataset) -> str | None:
        if len(data.ratings) and data.ratings.pairs.times is None:
            return "it needs times, or --in-order"
        return super().why_not(data)

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        return super().memory(n_ratings, n_users, n_items) + 40 * n_ratings

    def step_weights(self) -> StepWeights:
        return StepWeights(self.faded(self.recency))

    def faded(self, power: float) -> Floats:
        """g^−power, for g from 1 to `window`."""
        return np.asarray(np.arange(1, self.window + 1) ** -float(power), np.float32)

    def freshness(self, data: Dataset, rows: Offsets) -> Floats:
        """exp(−trend × age), for these places in the data's sequences."""
        times = data.derived(sequences).times
        ages = (times.max() - times[rows]) / (np.ptp(times) or 1)
        return np.asarray(np.exp((-self.trend * ages).clip(_LOWEST)), np.float32)


def steps_of(data: Dataset) -> Steps:
    """Get it by `data.derived`, so that fits share it."""
    starts, items, steps_back, _ = data.derived(sequences)
    is_first = np.diff(steps_back, prepend=-1) != 0
    is_first[starts[starts < len(items)]] = True
    firsts = np.flatnonzero(is_first)
    lengths = steps_back[starts[1:][np.diff(starts) > 0] - 1] + 1
    n_earlier = np.repeat(lengths - 1, lengths) - steps_back[firsts]
    item_starts, order = group_by(items, data.n_items)
    by_item = (np.cumsum(is_first, dtype=np.int32) - 1)[order]
    bounds = np.append(firsts, len(items))
    return Steps(bounds, items, steps_back[firsts], n_earlier, item_starts, by_item)


def pairs_in_window(data: Dataset, window: int) -> float:
    """How many ordered pairs of interactions are at most so many steps apart."""
    steps = data.derived(steps_of)
    ends = steps.starts[1:][np.arange(len(steps.n_earlier)) + steps.n_earlier.clip(max=window)]
    sizes = np.diff(steps.starts).astype(np.float64)
    return float((sizes * (2 * (ends - steps.starts[:-1]) - sizes)).sum())


def pair_sums(
    steps: Steps,
    weights: PairWeights,
    threads: Threads,
    scales: Floats | None = None,
    ranks: Codes | None = None,
    n_kept: int | None = None,
) -> SparseRows:
    """A row for each item, as `sum_pairs` gives it. By default it has all partners, unscaled."""
    n_items = len(steps.item_starts) - 1
    scales = np.ones(n_items, np.float32) if scales is None else scales
    ranks = np.zeros(n_items, np.int32) if ranks is None else ranks
    firsts, parts = range(0, n_items, _ITEMS_AT_ONCE), {}

    def work(thread: int, n_threads: int) -> None:
        for first in firsts[thread::n_threads]:
            last = min(first + _ITEMS_AT_ONCE, n_items)
            rows = sum_pairs(first, last, steps, weights, scales, ranks, n_kept or n_items)
            parts[first] = SparseRows(*rows, n_items)

    threads.share(work)
    return SparseRows.stacked(*(parts[first] for first in firsts))
