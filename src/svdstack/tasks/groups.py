"""The holdout of a task that puts candidates in order: logged groups, or sampled ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from svdstack.arrays import Floats
from svdstack.data.candidates import Candidates, run_starts
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.queries import Queries
from svdstack.ensemble.members import Prediction, Role
from svdstack.ensemble.output import Output
from svdstack.metrics.evaluator import Evaluator
from svdstack.metrics.metric import RMSE
from svdstack.splitting.groups import GroupSplitter
from svdstack.tasks.answers import GroupAnswers
from svdstack.tasks.pairs import PairHoldout
from svdstack.tasks.reranking import STACKING_FOLDS
from svdstack.tasks.stage import HeldOutRows, Parts, Stage


@dataclass(frozen=True, eq=False)
class GroupHoldout(PairHoldout):
    @cached_property
    def rows(self) -> HeldOutRows:
        """Their truth is the gain of NDCG, 2^grade - 1, as a share of the highest."""
        rows, folds, _ = self._sampled
        sizes = np.diff(run_starts(folds, rows.pairs.users, rows.pairs.groups))
        pairs = rows.pairs.in_groups(np.repeat(np.arange(len(sizes)), sizes))
        top = rows.values.max(initial=1)
        gains = (2 ** (rows.values - top) - 2**-top) / (1 - 2**-top)
        return HeldOutRows(Ratings(pairs, gains), folds.astype(np.int8), self.split.n_folds)

    @cached_property
    def stacking_parts(self) -> Parts:
        """Periods if the folds are. Otherwise trees could learn an item's best hours by heart."""
        times, folds = self.rows.truth.pairs.times, self.split.folds
        if times is None or folds is None or folds.scheme != "horizon":
            return self._parts_by_user()
        starts = self._groups.starts
        ranks = np.argsort(np.argsort(times[starts[:-1]], kind="stable"))
        return np.repeat(ranks * STACKING_FOLDS // len(ranks), np.diff(starts)).astype(np.int8)

    @cached_property
    def answers(self) -> GroupAnswers:
        groups, grades = self._groups, self._sampled.rows.values
        chosen, firsts = np.flatnonzero(grades), groups.starts[:-1]
        positives = Pairs(groups.query_of_row[chosen], groups.pairs.items[chosen])
        varying = grades[chosen].astype(np.float64) if len(np.unique(grades[chosen])) > 1 else None
        return GroupAnswers.of(self.metric, groups, positives, varying, self.rows.parts[firsts])

    @property
    def decision_evaluator(self) -> None:
        return None

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(RMSE, self.rows.truth.values)

    def asked(self, fold: int) -> tuple[Queries, Candidates]:
        queries, given = super().asked(fold)
        if isinstance(self.splitter, GroupSplitter) and self.split.folds:
            given = replace(given, shown=self.splitter.held_out(self.split.folds, fold).pairs)
        return queries, given

    def stage(self, role: Role, members: Mapping[str, Prediction]) -> Stage:
        if role is Role.SCORER:
            return replace(self.scorer_stage(), candidates=self.rows.digest)
        return super().stage(role, members)

    def score(self, estimates: Floats) -> float:
        return self.answers.score(estimates)

    def plain_output(self, prediction: Prediction) -> Output:
        return Output("number")

    def submitted(self, prediction: Prediction) -> Floats:
        return self.column(prediction)

    @cached_property
    def _groups(self) -> Candidates:
        return Candidates.by_group(self.rows.truth.pairs, self.split.competition.n_items)
