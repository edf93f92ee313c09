"""The holdout of a task on given pairs: held-out interactions among sampled negatives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from svdstack.arrays import Bounds, Floats
from svdstack.data.candidates import Candidates, ItemFilter, queries_for
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Pairs, Ratings, SampledPairs
from svdstack.data.queries import Histories, Queries
from svdstack.ensemble.members import Prediction, Retriever, Role
from svdstack.ensemble.output import Output
from svdstack.ensemble.retrieval import PairScores
from svdstack.io.submission import YES_OR_NO
from svdstack.metrics.decision_fitting import HeldOutEstimates, fit_calibration
from svdstack.metrics.evaluator import Evaluator, gain
from svdstack.splitting.groups import GroupSplitter
from svdstack.splitting.splitters import PairSplitter
from svdstack.tasks.answers import Answers, RowAnswers
from svdstack.tasks.reranking import InteractionHoldout, histories_without
from svdstack.tasks.stage import HeldOutRows, ProcessCache, RowValidation, Stage

_ROWS_TO_CALIBRATE = 100_000


@dataclass(frozen=True, eq=False)
class PairHoldout(InteractionHoldout):
    splitter: PairSplitter | GroupSplitter
    retrieval: PairScores

    @cached_property
    def rows(self) -> HeldOutRows:
        truth, folds, _ = self._sampled
        return HeldOutRows(truth, folds.astype(np.int8), self.split.n_folds)

    @property
    def answers(self) -> Answers:
        return RowAnswers(self.rows.truth, self.evaluator, None)

    @property
    def bounds(self) -> Bounds:
        return self.retrieval.scale

    @property
    def notes(self) -> list[str]:
        return [*super().notes, self._sampled.reason]

    @property
    def decision_evaluator(self) -> Evaluator | None:
        return None if self._share else self.evaluator

    def asked(self, fold: int) -> tuple[Queries, Candidates]:
        histories = histories_without(self.feedback, self.split, fold)
        return queries_for(self.rows.of_fold(fold).pairs, histories)

    def stage(self, role: Role, members: Mapping[str, Prediction]) -> Stage:
        if role is Role.RERANKER:
            return self.reranker_stage(members, self.rows.truth.pairs)
        histories = ProcessCache(partial(histories_without, self.feedback, self.split))
        validation = _PairValidation(self.rows, self, histories)
        return Stage(self.retriever_training(), validation, self.metric)

    def score(self, estimates: Floats) -> float:
        return self.evaluator.score(self.rows.truth.values, self.submitted(estimates))

    def plain_output(self, prediction: Prediction) -> Output:
        """Scores are no probabilities, so they are cut at the positives' share, or calibrated."""
        estimates, submits = self.column(prediction), self.metric.submits
        if self._share:
            return Output(submits, positive_share=self._share)
        if self.split.folds is None:
            return Output(submits, self.evaluator.plain_decision(estimates))
        if submits == "level":
            return Output(submits, self.evaluator.matching_cuts(estimates))
        sample = slice(None, None, 1 + len(estimates) // _ROWS_TO_CALIBRATE)
        held_out = HeldOutEstimates(self.rows.truth.values, estimates).take(sample)
        return Output(submits, fit_calibration(self.evaluator, held_out))

    def submitted(self, prediction: Prediction) -> Floats:
        output, rows = self.plain_output(prediction), self.rows
        return output.decide(rows.truth.pairs, self.column(prediction), folds=rows.parts)

    @property
    def _share(self) -> float | None:
        return self.feedback.implicit.positive_share if self.metric.submits == "level" else None

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.metric, np.append(self.rows.truth.values, YES_OR_NO.levels))

    @cached_property
    def _sampled(self) -> SampledPairs:
        if self.split.folds:
            return self.splitter.with_negatives(self.split.folds)
        return SampledPairs(
            Ratings(Pairs.empty(), np.empty(0, np.float32)), np.empty(0, np.int32), ""
        )


@dataclass(frozen=True, eq=False)
class _PairValidation(RowValidation[Retriever]):
    holdout: PairHoldout
    histories: ProcessCache[int, Histories]

    def predict(self, fitted: Retriever, fold: int, threads: int = 1) -> Floats:
        pairs, histories = self.rows.of_fold(fold).pairs, self.histories(fold)
        n_items = histories.n_items
        if self.holdout.split.competition.item_features is None:
            # An item whose rows are all held out must look just like one that only the test has.
            had = np.append(histories.popularity > 0, False)
            known = had[known_or_last(pairs.items, len(had))]
            pairs = replace(pairs, items=np.where(known, pairs.items, np.int32(n_items)))
        queries, given = queries_for(pairs, histories)
        item_filter = ItemFilter(self.holdout.feedback.allow_seen)
        return self.holdout.retrieval.score({"": fitted}, queries, given, item_filter).scores[""]

    @property
    def trial_folds(self) -> range:
        return range(self.rows.n_folds)

    def score_trial(self, by_fold: Sequence[Floats]) -> float:
        return self.holdout.score(self.gather(by_fold))

    def estimated_gain(self, member: Floats, others: Sequence[Floats]) -> float:
        return gain(member, others, self.rows.of_fold(0).values, self.holdout.evaluator)
