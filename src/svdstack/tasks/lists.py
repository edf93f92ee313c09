"""The holdout of a top-N task: retrievers give lists, and their union makes the rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from svdstack.arrays import UNBOUNDED, Bounds, Codes, Floats, Submitted
from svdstack.data.candidates import Candidates, ItemFilter, Top
from svdstack.data.digests import digest_of
from svdstack.data.interactions import Dataset, Implicit, Pairs, Ratings
from svdstack.data.queries import QUERIES_AT_ONCE, Queries
from svdstack.data.repeats import pair_keys, pairs_of
from svdstack.ensemble.feedback import ImplicitFeedback
from svdstack.ensemble.members import Prediction, Retriever, Role
from svdstack.ensemble.output import Output
from svdstack.ensemble.retrieval import Depth, rank_features
from svdstack.errors import InputError
from svdstack.metrics.evaluator import score_lists
from svdstack.metrics.metric import MAX_LENGTH, Metric
from svdstack.metrics.registry import list_metric
from svdstack.splitting.schemes import MOST_LISTS
from svdstack.splitting.splitters import Split
from svdstack.tasks.answers import ListAnswers
from svdstack.tasks.reranking import CandidateValidation, InteractionHoldout, histories_without
from svdstack.tasks.stage import HeldOutRows, PerProcess, Stage, TrainingData, Validation

TRIAL_LISTS, FEW_LISTS = 5_000, 2_000
"""The most lists that a trial scores in a fold, and about the fewest that it scores in all."""
CURVE_LISTS = 1_500


@dataclass(frozen=True, eq=False)
class ListHoldout(InteractionHoldout):
    depth: Depth
    target_users: Codes
    lists: ListValidation
    tops: Mapping[str, Top] = field(default_factory=dict)
    """The retrievers' out-of-fold lists, once there are any."""

    @cached_property
    def candidates(self) -> Candidates:
        n_items, tops = self.split.competition.n_items, [*self.tops.values()]
        return Candidates.union(self.answers.owners, tops, self.depth.proposed, n_items)

    @cached_property
    def rows(self) -> HeldOutRows:
        pairs = self.candidates.pairs
        parts = self.answers.parts[self.candidates.query_of_row]
        keys, truth = pair_keys(pairs.users, pairs.items), np.zeros(len(pairs), np.float32)
        for fold, found in enumerate(self.answers.positives):
            truth[parts == fold] = np.isin(keys[parts == fold], pair_keys(found.users, found.items))
        return HeldOutRows(Ratings(pairs, truth), parts, self.split.n_folds)

    @property
    def answers(self) -> ListAnswers:
        return self.lists.answers

    @property
    def bounds(self) -> Bounds:
        return UNBOUNDED

    def with_candidates(self, members: Mapping[str, Prediction]) -> Self:
        tops = {name: one for name, one in members.items() if isinstance(one, Top)}
        return replace(self, tops=tops)

    def stage(self, role: Role, members: Mapping[str, Prediction]) -> Stage:
        if role is Role.RETRIEVER:
            training = self.retriever_training()
            return Stage(training, self.lists, self.metric, smaller=partial(self._sample, training))
        if role is Role.RERANKER:
            known = self.rows.truth.pairs.with_columns(rank_features(self.candidates, self.tops))
            stage = self.reranker_stage(members, known)
        else:
            training = TrainingData(self.split, partial(_rated_rows, self.split), "rated")
            stage = Stage(training, CandidateValidation(self.rows), self.metric)
        return replace(stage, candidates=self.rows.digest)

    def column(self, prediction: Prediction) -> Floats:
        return (
            self.candidates.scores_from(prediction) if isinstance(prediction, Top) else prediction
        )

    def by_row(self, submitted: Submitted) -> Floats:
        return places_in_lists(self.candidates, submitted)

    def score(self, estimates: Floats) -> float:
        best = self.candidates.best(estimates, self.metric.length)
        return float(self.answers.by_list(best.items).mean())

    def plain_output(self, prediction: Prediction) -> Output:
        return Output("list")

    def submitted(self, prediction: Prediction) -> Codes:
        if not isinstance(prediction, Top):
            prediction = self.candidates.best(prediction, self.metric.length)
        return self.lists.filled(prediction.items[:, : self.metric.length])

    def scores(self, submitted: Submitted, expected: Prediction) -> dict[str, float]:
        if isinstance(expected, Top):
            proposed = expected.items[:, : self.depth.proposed]
            recall = list_metric("recall", min(proposed.shape[1], MAX_LENGTH))
            recalls = replace(self.answers, metric=recall).by_list(proposed)
        else:
            wanted = [np.unique(one.users, return_counts=True)[1] for one in self.answers.positives]
            owners, truth = self.candidates.query_of_row, self.rows.truth.values
            recalls = np.bincount(owners, truth, len(self.lists)) / np.concatenate(wanted)
        return super().scores(submitted, expected) | {"candidate_recall": float(recalls.mean())}

    def _sample(self, training: TrainingData) -> Stage:
        """A smaller stage for tuning: fewer users, and lists no longer than the metric's."""
        most, length = TRIAL_LISTS * self.split.n_folds, self.metric.length
        fewer = validate_lists(
            self.split, self.metric, self.feedback, self.target_users, length, most
        )
        return Stage(training, fewer, self.metric)


@dataclass(frozen=True, eq=False)
class ListValidation(Validation[Retriever, Top]):
    """A list for each user who has a positive in a fold, so a user may have one in each."""

    answers: ListAnswers
    length: int
    item_filter: ItemFilter
    queries: PerProcess[int, list[Queries]]
    """Gives a fold's queries, in blocks."""

    @cached_property
    def digest(self) -> str:
        return digest_of(self.answers.owners, self.answers.parts, self.length)

    def __len__(self) -> int:
        return sum(map(len, self.answers.users))

    def predict(self, fitted: Retriever, fold: int, threads: int = 1) -> Top:
        top = partial(fitted.top, n=self.length, item_filter=self.item_filter)
        with ThreadPoolExecutor(threads) as pool:
            return Top.joined(list(pool.map(top, self.queries(fold))))

    def gather(self, by_fold: Sequence[Top]) -> Top:
        return Top.joined([Top.empty(self.length), *by_fold])

    def filled(self, lists: Codes) -> Codes:
        """All folds' lists, with short ones filled up by each fold's own popular items."""
        blocks = [some for fold in range(len(self.answers.users)) for some in self.queries(fold)]
        theirs = np.split(lists, np.cumsum([len(some) for some in blocks], dtype=int))
        return np.vstack([lists[:0], *map(self.item_filter.filled, theirs, blocks)])

    def curve_point(self, fitted: Retriever) -> float:
        users, metric = self.answers.users[0], self.answers.metric
        sample = self.queries(0)[0].histories.queries(users[:: math.ceil(len(users) / CURVE_LISTS)])
        lists = fitted.top(sample, metric.length, self.item_filter).items
        return float(score_lists(metric, sample.users, lists, self.answers.positives[0]).mean())

    @property
    def trial_folds(self) -> range:
        users = self.answers.users
        return range(min(len(users), max(1, round(FEW_LISTS / len(users[0])))))

    def score_trial(self, by_fold: Sequence[Top]) -> float:
        return float(self.answers.by_list(self.gather(by_fold).items).mean())

    def promise(self, member: Top, others: Sequence[Top]) -> float:
        """The member's own score, since lists cannot be blended quickly."""
        return self.score_trial([member])


def validate_lists(
    split: Split,
    metric: Metric,
    feedback: ImplicitFeedback,
    users: Codes,
    length: int,
    most_lists: int = MOST_LISTS,
) -> ListValidation:
    folds = range(split.n_folds)
    positives = [
        _positives(split, fold, feedback.implicit, users, most_lists // len(folds))
        for fold in folds
    ]
    answers = ListAnswers(metric, [np.unique(one.users) for one in positives], positives)
    queries = PerProcess(partial(_queries, feedback, split, answers))
    return ListValidation(answers, length, ItemFilter(feedback.allow_seen), queries)


def _positives(
    split: Split, fold: int, implicit: Implicit, targets: Codes, most_users: int
) -> Pairs:
    """A fold's held-out positives, for a fixed sample of the users who are scored."""
    held, folds = split.held_out(fold), split.folds
    chosen = folds.scored_users if folds else None
    wanted = np.isin(held.pairs.users, targets if chosen is None else chosen)
    if implicit.liked_from is not None:
        wanted &= held.values >= implicit.liked_from
    users = np.random.default_rng(fold).permutation(np.unique(held.pairs.users[wanted]))
    wanted &= np.isin(held.pairs.users, users[:most_users])
    keys = np.unique(pair_keys(held.pairs.users[wanted], held.pairs.items[wanted]))
    if not implicit.allow_seen:  # No list could hold these.
        kept = split.kept(fold).pairs
        kept = kept.take(np.isin(kept.users, held.pairs.users[wanted]))
        keys = np.setdiff1d(keys, pair_keys(kept.users, kept.items))
    if not len(keys):
        why = _why_empty(held, implicit, split.competition.has_repeats)
        raise InputError(f"A fold holds nothing that a list could find. {why}")
    return pairs_of(keys)


def _why_empty(held: Ratings, implicit: Implicit, has_repeats: bool) -> str:
    if implicit.liked_from is not None and held.values.max() < np.float32(implicit.liked_from):
        return "None of its ratings reaches --liked-from. Lower that, or try another --split."
    if not implicit.allow_seen and has_repeats:
        return "Its users already had those items. Give --allow-seen, or another --split."
    return "There are too few interactions for so many --folds."


def places_in_lists(candidates: Candidates, lists: Submitted) -> Floats:
    """Each candidate's place in its query's list, from 1, or NaN if it is not there."""
    ranks = candidates.ranks_in(np.array(lists, np.int32))
    return np.where(ranks < 0, np.nan, ranks + 1).astype(np.float32)


def _queries(
    feedback: ImplicitFeedback, split: Split, answers: ListAnswers, fold: int
) -> list[Queries]:
    queries = histories_without(feedback, split, fold).queries(answers.users[fold])
    return [queries.take(rows) for rows in queries.blocks(QUERIES_AT_ONCE)]


def _rated_rows(split: Split, fold: int | None) -> Dataset:
    """The training data for models of ratings, in which the history file's rows are unrated."""
    data, n_rows = split.dataset(fold), len(split.competition.ratings)
    rows = np.arange(n_rows) if fold is None else np.flatnonzero(~split.hidden(fold))
    rated = rows < n_rows - split.competition.n_history
    if rated.all():
        return data
    return replace(data, ratings=data.ratings.take(rated), history=data.ratings.pairs.take(~rated))
