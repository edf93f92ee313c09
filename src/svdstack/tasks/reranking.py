"""What the holdouts of lists and of given pairs share: 0/1 rows that train the re-ranker."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from svdstack.arrays import Codes, Floats
from svdstack.data.candidates import Candidates, run_starts
from svdstack.data.columns import Column
from svdstack.data.digests import digest_of
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.data.queries import Histories, Queries
from svdstack.ensemble.encoded import with_predictions
from svdstack.ensemble.feedback import Feedback, ImplicitFeedback, events_of, histories_of
from svdstack.ensemble.members import Prediction, Scorer
from svdstack.features.foreign import ForeignFeatures
from svdstack.features.interaction_features import FeatureSource, columns_from
from svdstack.io.competition import Competition
from svdstack.splitting.folds import Folds
from svdstack.splitting.splitters import Split
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.stage import HeldOutRows, Parts, RowValidation, Stage, TrainingData

STACKING_FOLDS = 3
MIN_POSITIVES = 50
"""The re-ranker needs about so many positives, and so many negatives, among the held-out rows."""
_NEGATIVES_PER_POSITIVE, _FEWEST_NEGATIVES = 6, 150_000
_ROWS_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False)
class InteractionHoldout(Holdout):
    feedback: ImplicitFeedback
    feature_sources: tuple[FeatureSource, ...]

    @cached_property
    def stacking_parts(self) -> Parts:
        """Folds grouped by user, since a user may have the same candidates in several folds."""
        return self._parts_by_user()

    @property
    def groups(self) -> Codes:
        """For each row, the number of its list or group, or of its user's pairs in its fold."""
        pairs = self.rows.truth.pairs
        sizes = np.diff(run_starts(self.rows.parts, pairs.users, pairs.groups))
        return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)

    def _parts_by_user(self) -> Parts:
        n_users = len(self.split.competition.users)
        dealt = np.random.default_rng(0).permutation(n_users) % STACKING_FOLDS
        parts = np.asarray(dealt[self.rows.truth.pairs.users], np.int8)
        enough = len(np.unique(parts)) == STACKING_FOLDS
        return parts if enough else (np.arange(len(parts)) % STACKING_FOLDS).astype(np.int8)

    @abstractmethod
    def asked(self, fold: int) -> tuple[Queries, Candidates]:
        """A fold's queries, and its rows grouped by those."""

    def retriever_training(self) -> TrainingData:
        return TrainingData(self.split, partial(as_counts, self.feedback, self.split), "counts")

    def scorer_stage(self) -> Stage:
        """The stage for models of ratings or labels, which score the held-out candidates."""
        training = TrainingData(self.split, partial(_rated_rows, self.split), "rated")
        return Stage(training, CandidateValidation(self.rows), self.metric)

    def reranker_stage(self, members: Mapping[str, Prediction], known: Pairs) -> Stage:
        """The re-ranker's stage. `known` is the held-out rows, with any features so far."""
        truth, parts = self.rows.truth.values, self.stacking_parts
        pairs = with_predictions(known, {name: self.column(one) for name, one in members.items()})
        # Trees would tell rows apart by their times, and the test's are all beyond those.
        pairs = replace(pairs.with_columns(self._features(pairs)), times=None)
        rows = HeldOutRows(Ratings(pairs, truth), parts, STACKING_FOLDS)
        data, columns = self.split.competition, pairs.context.values()
        values = (c.values if isinstance(c.values, np.ndarray) else c.hashes() for c in columns)
        # An edit to a user's function may change only what it gives for the test.
        code = [one.code for one in self.feature_sources if isinstance(one, ForeignFeatures)]
        training = TrainingData(
            Split(data, Folds(parts, STACKING_FOLDS, "user", "")),
            partial(_with_sampled_negatives, rows, data),
            digest_of(rows.digest, truth, *pairs.context, *values, *code),
        )
        why_not = None
        if min(np.count_nonzero(truth), np.count_nonzero(truth < 1)) < MIN_POSITIVES:
            why_not = f"trees need {MIN_POSITIVES} true held-out rows, and as many false ones"
        validation = CandidateValidation(rows)
        return Stage(training, validation, self.metric, inputs=tuple(members), why_not=why_not)

    def _features(self, pairs: Pairs) -> dict[str, Column]:
        """The sources' columns for all the held-out rows, each fold's without its answers."""
        by_fold, gather = [], self.rows.gather
        for fold in range(self.split.n_folds):
            known, (queries, candidates) = self.split.kept(fold), self.asked(fold)
            theirs = pairs if self.split.n_folds == 1 else pairs.take(self.rows.parts == fold)
            fitted = (source.fit(known) for source in self.feature_sources)
            by_fold.append(columns_from(fitted, queries, replace(candidates, pairs=theirs)))
        none = Column("number", np.empty(0, np.float32))  # A function is not asked about no rows.
        return {
            name: replace(first, values=gather([one.pop(name, none).numbers for one in by_fold]))
            for name, first in list(max(by_fold, key=len).items())
        }


class CandidateValidation(RowValidation[Scorer]):
    """Validates the members that score retrieved candidates. Those members are not tuned."""

    def predict(self, fitted: Scorer, fold: int, threads: int = 1) -> Floats:
        rows, pairs = np.flatnonzero(self.rows.parts == fold), self.rows.truth.pairs
        blocks = np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)
        return np.concatenate([fitted.predict(pairs.take(block)) for block in blocks])


def as_counts(feedback: Feedback, split: Split, fold: int | None) -> Dataset:
    """A fold's training data as interaction counts, which retrievers train on."""
    data, implicit = split.dataset(fold), feedback.implicit
    graded = bool(implicit and implicit.liked_from is not None)
    events = events_of(data.ratings, feedback)
    return replace(data, ratings=feedback.as_counts(data.ratings), graded=graded, events=events)


def _with_sampled_negatives(rows: HeldOutRows, data: Competition, fold: int | None) -> Dataset:
    """The re-ranker's training data without this fold: all positives, and sampled negatives."""
    true = rows.truth.values > 0
    rate = min(
        1.0,
        max(_FEWEST_NEGATIVES, _NEGATIVES_PER_POSITIVE * true.sum()) / max(1, int(np.sum(~true))),
    )
    drawn = true | (np.random.default_rng(0).random(len(true), np.float32) < rate)
    sample = rows.truth.take(drawn & (rows.parts != fold))
    sides = data.user_features, data.item_features
    return Dataset(sample, data.n_users, data.n_items, Pairs.empty(), *sides, negative_rate=rate)


def histories_without(feedback: ImplicitFeedback, split: Split, fold: int) -> Histories:
    return histories_of(split.kept(fold), feedback, split.competition.n_items)


def _rated_rows(split: Split, fold: int | None) -> Dataset:
    """The training data for models of ratings, in which the history file's rows are unrated."""
    data, n_rows = split.dataset(fold), len(split.competition.ratings)
    rows = np.arange(n_rows) if fold is None else np.flatnonzero(~split.hidden(fold))
    rated = rows < n_rows - split.competition.n_history
    if rated.all():
        return data
    return replace(data, ratings=data.ratings.take(rated), history=data.ratings.pairs.take(~rated))
