"""An ensemble's last stage: from its estimates to what is submitted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.arrays import Floats
from svdstack.data.interactions import Pairs
from svdstack.data.repeats import pair_keys
from svdstack.data.stored import Sizes, require, stored
from svdstack.data.times import places_within
from svdstack.ensemble.class_probabilities import ClassProbabilities
from svdstack.ensemble.retrieval import ROWS_AT_ONCE
from svdstack.metrics.decision_rules import Decision, Mean, Median, Mode
from svdstack.metrics.metric import Submits


@stored("Output")
@dataclass(frozen=True, eq=False)
class Output:
    """A number, a level or a probability for each row. A list keeps the estimates, to sort by."""

    submits: Submits = "mean"
    decision: Decision = field(default_factory=Mean)
    probabilities: ClassProbabilities | None = None
    """The model of each level's probability, if the decision rule needs one."""
    positive_share: float | None = None
    """If set, this share of each user's rows, the highest scored, get 1 and the others 0."""

    def decide(
        self,
        pairs: Pairs,
        estimates: Floats,
        histograms: Callable[[Pairs], Floats] | None = None,
        folds: NDArray[np.int8] | None = None,
    ) -> Floats:
        """The values to submit. `positive_share` applies within each of `folds`, if given."""
        if self.positive_share:
            return top_share(pairs, estimates, self.positive_share, folds)
        if not (self.probabilities and histograms):
            return self.decision(estimates, None)
        out = np.empty_like(estimates)
        for start in range(0, len(out), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            by_level = self.probabilities(estimates[rows], histograms(pairs.take(rows)))
            out[rows] = self.decision(estimates[rows], by_level)
        return out

    def check(self, sizes: Sizes) -> None:
        if isinstance(self.decision, Median | Mode):
            levels = self.decision.levels
            fits = self.probabilities and np.array_equal(self.probabilities.levels, levels)
            require(fits, "the decision does not match the class probabilities")


def top_share(
    pairs: Pairs, estimates: Floats, share: float, folds: NDArray[np.int8] | None = None
) -> Floats:
    """1 for this share of each user's rows in each fold, the best, and 0 for the rest.

    Ties go by a hash of the pair, since the order of rows or of codes may give answers away.
    """
    groups = pairs.users.astype(np.int64) * 256 + (0 if folds is None else folds)
    hashes = pd.util.hash_array(pair_keys(pairs.users, pairs.items))
    order = np.lexsort((hashes, -estimates, groups))
    groups, hashes, estimates = groups[order], hashes[order], estimates[order]
    _, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
    places, wanted = np.arange(len(order)) - firsts.repeat(sizes), (share * sizes).repeat(sizes)
    # Rows that nothing tells apart, such as a pair that is asked twice, share their middle place.
    differs = (np.diff(groups) != 0) | (np.diff(hashes) != 0) | (np.diff(estimates) != 0)
    alike = np.append(0, differs.cumsum())[: len(order)]
    places += (np.bincount(alike)[alike] - 1) // 2 - places_within(alike)
    # Where the share is no whole number of rows, the odd row goes by its own estimate.
    odd = (places < wanted - 1e-9) & (estimates > 0.5)
    chosen = np.empty(len(order), np.float32)
    chosen[order] = (places + 1 <= wanted + 1e-9) | odd
    return chosen
