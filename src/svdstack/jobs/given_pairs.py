"""Yes or no on given pairs, from interactions alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Dataset, Pairs, Ratings, SampledPairs
from svdstack.ensemble.list_blend import ListBlend
from svdstack.ensemble.members import Retriever
from svdstack.ensemble.retrieval import Depth, Merged, SeenItems, judge_pairs, top_share
from svdstack.fingerprints import digest
from svdstack.io.competition import Competition
from svdstack.jobs.rows import GivenRows, of_counts
from svdstack.metrics.decision_fitting import HeldOutEstimates, fit_calibration
from svdstack.metrics.decision_rules import Decision, Mean
from svdstack.metrics.metric import Metric
from svdstack.splitting.folds import Folds
from svdstack.storage.predictions import Predictions


def shelf_of(data: Dataset, allow_seen: bool) -> SeenItems:
    return SeenItems(data.ratings.pairs, data.n_items, allow_seen)


class GivenPairs(GivenRows):
    """Its rows are held-out positives among negatives that were drawn as the test's seem to be."""

    def __init__(self, competition: Competition, folds: Folds | None, metric: Metric) -> None:
        assert competition.implicit
        assert competition.test
        none = SampledPairs(
            Ratings(Pairs.empty(), np.empty(0, np.float32)), np.empty(0, np.int32), ""
        )
        rows, parts, self._reason = competition.judged(folds) if folds else none
        super().__init__(competition, folds, metric, rows, parts.astype(np.int8), competition.test)
        self._implicit = competition.implicit
        self._share = self._implicit.positive_share if metric.submits == "level" else None
        self.learns_decisions = self._share is None

    @property
    def notes(self) -> list[str]:
        return [*super().notes, self._reason]

    def digest(self, fold: int | None) -> str:
        own = super().digest(fold)
        return own if fold is None else digest(own, "items with no rows are unknown")

    def _lay_out(self, held_out: NDArray[np.bool_] | None) -> Dataset:
        return of_counts(super()._lay_out(held_out), self._implicit)

    def ask(self, fitted: Retriever, fold: int | None, threads: int = 1) -> Any:
        shelf = self.dataset(fold).derived(shelf_of, self._implicit.allow_seen)
        pairs, data = self.queries(fold), self.competition
        if fold is not None and data.item_features is None:
            # An item whose rows are all held out must look just like one that only the test has.
            had = np.append(shelf.popularity > 0, False)
            known = had[known_or_last(pairs.items, len(had))]
            pairs = replace(pairs, items=np.where(known, pairs.items, np.int32(data.n_items)))
        return judge_pairs(fitted, pairs, shelf)

    def joined(self, models: Sequence[Any]) -> Merged:
        return Merged(models[0].scale, tuple(models))

    def as_blend(self, *parts: Any) -> ListBlend:
        return ListBlend(*parts, implicit=self._implicit, depth=Depth.of(1, 1))

    def score(self, estimates: Floats) -> float:
        submitted = self.plainly(Predictions(estimates, estimates[:0])).out_of_fold
        return self.evaluator.score(self.validation.values, submitted)

    def gain(self, member: Any, others: Any, fold: int | None = None) -> float | None:
        return None if fold is None else super().gain(member, others, fold)

    def plain_decision(self, expected: Predictions) -> Decision:
        """Scores are no probabilities, so they are cut at the positives' share, or calibrated."""
        if self._share:
            return Mean()
        if self.folds is None:
            return super().plain_decision(expected)
        if self.metric.submits == "level":
            return self.evaluator.matching_cuts(expected.out_of_fold)
        sample = slice(None, None, 1 + len(self.validation) // 100_000)
        return fit_calibration(
            self.evaluator,
            HeldOutEstimates(self.validation.values, expected.out_of_fold).take(sample),
        )

    def plainly(self, expected: Predictions) -> Predictions:
        if not self._share:
            return super().plainly(expected)
        asked = self.queries(None).take(slice(len(expected.test)))
        return Predictions(
            top_share(self.validation.pairs, expected.out_of_fold, self._share, self.parts),
            top_share(asked, expected.test, self._share),
        )
