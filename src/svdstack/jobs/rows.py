"""Problems on interactions whose rows are not the training file's: each came true, or did not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats
from svdstack.data.columns import Column, estimate_column, members_among
from svdstack.data.digests import digest_of
from svdstack.data.interactions import Dataset, Implicit, Pairs, Ratings
from svdstack.ensemble.retrieval import as_counts
from svdstack.features.interaction_features import InteractionFeatures
from svdstack.fingerprints import digest
from svdstack.io.competition import Competition
from svdstack.io.submission import YES_OR_NO, RatingScale
from svdstack.jobs.problem import Problem
from svdstack.metrics.evaluator import Evaluator
from svdstack.metrics.metric import RMSE, Metric
from svdstack.splitting.folds import Folds
from svdstack.storage.predictions import Predictions

UPPER_FOLDS = 3
MIN_HITS = 50
"""Trees need about so many hits, and so many misses, among the held-out rows."""
_MISSES_PER_HIT, _FEW_MISSES = 6, 150_000
_ROWS_AT_ONCE = 2**16


class GivenRows(Problem):
    """Fits see the competition's rows as ever, and are asked about these."""

    def __init__(
        self,
        competition: Competition,
        folds: Folds | None,
        metric: Metric,
        rows: Ratings,
        parts: NDArray[np.int8],
        test: Pairs,
    ) -> None:
        super().__init__(competition, folds, metric)
        self._rows, self._parts, self._test = rows, parts, test
        self.evaluator = Evaluator(metric, np.append(rows.values, np.array([0, 1], np.float32)))
        hits = int(np.count_nonzero(rows.values))
        self.teaches_trees = min(hits, len(rows) - hits) >= MIN_HITS

    def digest(self, fold: int | None) -> str:
        asked = self.queries(fold)
        return digest(super().digest(fold), digest_of(asked.users, asked.items))

    @property
    def validation(self) -> Ratings:
        return self._rows

    @property
    def parts(self) -> NDArray[np.int8]:
        return self._parts

    def held_out(self, fold: int) -> Ratings:
        return self._rows if self.n_folds == 1 else self._rows.take(self._parts == fold)

    def queries(self, fold: int | None) -> Pairs:
        return self._test if fold is None else self.held_out(fold).pairs

    @cached_property
    def upper_parts(self) -> NDArray[np.int8]:
        """By user, who may have the same candidates in several folds."""
        dealt = np.random.default_rng(0).permutation(len(self.competition.users)) % UPPER_FOLDS
        parts = np.asarray(dealt[self._rows.pairs.users], np.int8)
        enough = len(np.unique(parts)) == UPPER_FOLDS
        return parts if enough else (np.arange(len(parts)) % UPPER_FOLDS).astype(np.int8)

    @property
    def scale(self) -> RatingScale:
        return YES_OR_NO

    @property
    def fit_metric(self) -> Metric:
        return RMSE

    def watch(self, fitted: Any) -> float | None:
        return None

    @property
    def trial_folds(self) -> range:
        return range(self.n_folds)

    def score_folds(self, answers: Sequence[Any]) -> float:
        return self.score(self.gather(answers))

    def for_tuning(self) -> Problem:
        return self

    def informed(self, members: Mapping[str, Predictions]) -> Problem:
        assert self.competition.implicit
        repeats, sides = self.competition.implicit.allow_seen, []
        by_fold = [
            InteractionFeatures(self.kept(fold), repeats).columns(self.queries(fold))
            for fold in range(self.n_folds)
        ]
        held = {
            name: Column("number", self.gather([columns.pop(name).values for columns in by_fold]))
            for name in list(by_fold[0])
        }
        asked = InteractionFeatures(self.competition.ratings, repeats).columns(self._test)
        for side, (pairs, habits) in enumerate(((self._rows.pairs, held), (self._test, asked))):
            told = {
                estimate_column(n): Column("estimate", made[side]) for n, made in members.items()
            }
            sides.append(pairs.with_columns(self.described(side) | habits | told))
        return Examples(self, replace(self._rows, pairs=sides[0]), sides[1])

    def described(self, side: int) -> dict[str, Column]:
        """Further columns of the held-out rows (0) or the test rows (1), for trees."""
        return {}


class Examples(GivenRows):
    """Such rows with the members' predictions. Here a fit learns from the rows themselves."""

    follows_others = True

    def __init__(self, source: GivenRows, rows: Ratings, test: Pairs) -> None:
        parts = source.upper_parts
        folds = Folds(parts, UPPER_FOLDS, "user", "")
        super().__init__(source.competition, folds, source.metric, rows, parts, test)
        self._source, self.rows_digest = source, source.rows_digest

    def digest(self, fold: int | None) -> str:
        test = _columns_digest(self._test) if fold is None else None
        return digest(self._learnt_from, fold, test)

    def dataset(self, fold: int | None) -> Dataset:
        """Nearly all rows are misses, and a sample of those will do."""
        data, hits = self.competition, self._rows.values > 0
        share = min(1.0, max(_FEW_MISSES, _MISSES_PER_HIT * hits.sum()) / np.sum(~hits))
        drawn = hits | (np.random.default_rng(0).random(len(hits), np.float32) < share)
        rows = self._rows.take(drawn & (self._parts != fold))
        sides = data.user_features, data.item_features
        return Dataset(rows, data.n_users, data.n_items, Pairs.empty(), *sides, negative_rate=share)

    def ask(self, fitted: Any, fold: int | None, threads: int = 1) -> Any:
        pairs = self._test if fold is None else self._rows.pairs
        rows = np.arange(len(pairs)) if fold is None else np.flatnonzero(self._parts == fold)
        blocks = np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)
        return np.concatenate([fitted.predict(pairs.take(block)) for block in blocks])

    def score(self, estimates: Floats) -> float:
        return self._source.score(estimates)

    def gain(self, member: Any, others: Sequence[Any], fold: int | None = None) -> float | None:
        return None

    @property
    def informants(self) -> list[str]:
        return members_among(self._rows.pairs.context)

    @cached_property
    def _learnt_from(self) -> str:
        rows = _columns_digest(self._rows.pairs), digest_of(self._rows.values, self._parts)
        return digest(self.digests["data"], rows)


def of_counts(data: Dataset, implicit: Implicit) -> Dataset:
    graded = implicit.liked_from is not None
    return replace(data, ratings=as_counts(data.ratings, implicit), graded=graded)


def _columns_digest(pairs: Pairs) -> str:
    columns = (column.values for column in pairs.context.values())
    return digest_of(pairs.users, pairs.items, *pairs.context, *columns)
