"""The holdout of a top-N task: retrievers give lists, and their union makes the rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import coo_array

from svdstack.arrays import UNBOUNDED, Bounds, Codes, Floats, Mask, Seconds, Submitted
from svdstack.data.candidates import Candidates, ItemFilter, Top
from svdstack.data.digests import digest_of
from svdstack.data.interactions import Implicit, Pairs, Ratings
from svdstack.data.queries import QUERIES_AT_ONCE, Histories, Queries
from svdstack.data.repeats import among, pair_keys, pairs_of
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.times import step_numbers
from svdstack.ensemble.feedback import ImplicitFeedback, histories_of
from svdstack.ensemble.members import Prediction, Retriever, Role, lists_among
from svdstack.ensemble.output import Output
from svdstack.ensemble.retrieval import Depth, rank_features
from svdstack.errors import InputError
from svdstack.io.competition import Competition
from svdstack.metrics.evaluator import score_lists
from svdstack.metrics.metric import MAX_LENGTH, Metric
from svdstack.metrics.registry import list_metric
from svdstack.splitting.schemes import MOST_LISTS
from svdstack.splitting.splitters import Split
from svdstack.tasks.answers import ListAnswers
from svdstack.tasks.reranking import InteractionHoldout, histories_without
from svdstack.tasks.stage import HeldOutRows, ProcessCache, Stage, TrainingData, Validation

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
        pairs, lists = self.candidates.pairs, self.candidates.query_of_row
        firsts, parts = self.lists.firsts, self.answers.parts[lists]
        found = [
            pair_keys(one.users + first, one.items)
            for one, first in zip(self.answers.positives, firsts, strict=False)
        ]
        truth = among(pair_keys(lists, pairs.items), np.concatenate(found)).astype(np.float32)
        return HeldOutRows(Ratings(pairs, truth), parts, self.split.n_folds)

    @property
    def answers(self) -> ListAnswers:
        return self.lists.answers

    @property
    def groups(self) -> Codes:
        return self.candidates.query_of_row

    @property
    def bounds(self) -> Bounds:
        return UNBOUNDED

    def asked(self, fold: int) -> tuple[Queries, Candidates]:
        first, last = self.lists.firsts[fold : fold + 2]
        return self.lists.asked(fold).queries, self.candidates.of_queries(first, last)

    def with_candidates(self, members: Mapping[str, Prediction]) -> Self:
        return replace(self, tops=lists_among(members))

    def stage(self, role: Role, members: Mapping[str, Prediction]) -> Stage:
        if role is Role.RETRIEVER:
            training = self.retriever_training()
            return Stage(training, self.lists, self.metric, smaller=partial(self._sample, training))
        if role is Role.RERANKER:
            known = self.rows.truth.pairs.with_columns(rank_features(self.candidates, self.tops))
            stage = self.reranker_stage(members, known)
        else:
            stage = self.scorer_stage()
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
            owners, truth = self.candidates.query_of_row, self.rows.truth.values
            recalls = np.bincount(owners, truth, len(self.lists)) / self.answers.n_positives
        return super().scores(submitted, expected) | {"candidate_recall": float(recalls.mean())}

    def _sample(self, training: TrainingData) -> Stage:
        """A smaller stage for tuning: fewer users, and lists no longer than the metric's."""
        most, length = TRIAL_LISTS * self.split.n_folds, self.metric.length
        fewer = validate_lists(
            self.split, self.metric, self.feedback, self.target_users, length, most
        )
        return Stage(training, fewer, self.metric)


class _FoldQueries(NamedTuple):
    queries: Queries
    blocks: list[Queries]
    """The same queries. Each block keeps the histories that it has read, for the next fit."""
    trained: Histories


@dataclass(frozen=True, eq=False)
class ListValidation(Validation[Retriever, Top]):
    """A list for each user who has a positive in a fold, so a user may have one in each."""

    answers: ListAnswers
    length: int
    item_filters: Sequence[ItemFilter]
    times: Sequence[Seconds | None]
    """When each fold's lists are asked for, if users' histories are cut."""
    asked: ProcessCache[int, _FoldQueries]

    @cached_property
    def digest(self) -> str:
        return digest_of(self.answers.owners, self.answers.parts, self.length, *self.times)

    @property
    def firsts(self) -> Codes:
        """The number of each fold's first list, and then the number of all."""
        return np.cumsum([0, *map(len, self.answers.users)], dtype=np.int32)

    def __len__(self) -> int:
        return sum(map(len, self.answers.users))

    def predict(self, fitted: Retriever, fold: int, threads: int = 1) -> Top:
        top = partial(fitted.top, n=self.length, item_filter=self.item_filters[fold])
        with ThreadPoolExecutor(threads) as pool:
            return Top.joined(list(pool.map(top, self.asked(fold).blocks)))

    def gather(self, by_fold: Sequence[Top]) -> Top:
        return Top.joined([Top.empty(self.length), *by_fold])

    def filled(self, lists: Codes) -> Codes:
        """All folds' lists, with short ones filled up by each fold's own popular items."""
        by_fold = [self.asked(fold) for fold in range(len(self.answers.users))]
        theirs = zip(np.split(lists, self.firsts[1:]), by_fold, self.item_filters, strict=False)
        filled = (rule.filled(some, one.queries, one.trained) for some, one, rule in theirs)
        return np.vstack([lists[:0], *filled])

    def curve_point(self, fitted: Retriever) -> float:
        queries, metric = self.asked(0).queries, self.answers.metric
        sample = np.arange(0, len(queries), math.ceil(len(queries) / CURVE_LISTS))
        lists = fitted.top(queries.take(sample), metric.length, self.item_filters[0]).items
        return float(
            score_lists(metric, sample.astype(np.int32), lists, self.answers.positives[0]).mean()
        )

    @property
    def trial_folds(self) -> range:
        users = self.answers.users
        return range(min(len(users), max(1, round(FEW_LISTS / len(users[0])))))

    def score_trial(self, by_fold: Sequence[Top]) -> float:
        return float(self.answers.by_list(self.gather(by_fold).items).mean())

    def estimated_gain(self, member: Top, others: Sequence[Top]) -> float:
        """The member's own score, since lists cannot be blended quickly."""
        return self.score_trial([member])


def validate_lists(
    split: Split,
    metric: Metric,
    feedback: ImplicitFeedback,
    targets: Codes,
    length: int,
    most_lists: int = MOST_LISTS,
) -> ListValidation:
    users, times, positives, filters = [], [], [], []
    for fold in range(split.n_folds):
        when, most = None, most_lists // split.n_folds
        if split.folds and split.folds.cuts is not None:
            theirs, when, found = _after_cuts(split, split.folds.cuts, feedback.implicit, most)
        else:
            found = _positives(split, fold, feedback.implicit, targets, most)
            theirs, numbers = np.unique(found.users, return_inverse=True)
            found = replace(found, users=numbers.astype(np.int32))
        if not len(found):
            why = _why_empty(split.held_out(fold), feedback.implicit, split.competition)
            raise InputError(f"A fold holds nothing that a list could find. {why}")
        users.append(theirs)
        times.append(when)
        positives.append(found)
        filters.append(ItemFilter(feedback.allow_seen, split.allowed(fold)))
    asked = ProcessCache(partial(_fold_queries, feedback, split, users, times))
    answers = ListAnswers(metric, users, positives)
    return ListValidation(answers, length, filters, times, asked)


def _after_cuts(
    split: Split, cuts: Codes, implicit: Implicit, most: int
) -> tuple[Codes, Seconds, Pairs]:
    """For a sample of the cuts that have a positive: the users, the times, and the next steps."""
    all_rows = split.competition.ratings
    cuts = np.sort(np.random.default_rng(0).permutation(cuts)[:most])
    theirs = np.flatnonzero(np.isin(all_rows.pairs.users, all_rows.pairs.users[cuts]))
    theirs = theirs[theirs < len(all_rows) - split.competition.n_history]
    rows, cuts = all_rows.take(theirs), np.searchsorted(theirs, cuts).astype(np.int32)
    pairs, times = rows.pairs, rows.pairs.times
    assert times is not None
    steps = step_numbers(pairs.users, times)
    answers = _can_be_listed(rows, split, 0, implicit)
    following = steps[cuts] + 1
    if implicit.events:  # Other kinds may come first, or the target never.
        with_target, firsts = np.unique(steps[answers], return_index=True)
        found_at = np.searchsorted(with_target, following)
        is_theirs = np.append(pairs.users[answers][firsts], -1)[found_at] == pairs.users[cuts]
        following = np.where(is_theirs, np.append(with_target, -1)[found_at], -1)
    entries = np.ones(answers.sum(), np.float32), (steps[answers], pairs.items[answers])
    by_step = SparseRows.of(coo_array(entries, (steps.max() + 1, split.competition.n_items)))
    wanted = by_step.take(following)
    keys = pair_keys(np.repeat(np.arange(len(cuts), dtype=np.int32), wanted.sizes), wanted.columns)
    if not implicit.allow_seen:  # No list could hold these.
        users = pairs.users[cuts]
        is_seen = np.isin(all_rows.pairs.users, users) & implicit.seen(all_rows.values)
        histories = Histories(all_rows.take(is_seen), 0)
        owners, at = Queries(users, histories, users, times[cuts]).interactions
        keys = np.setdiff1d(keys, pair_keys(owners, histories.rows.pairs.items[at]))
    found = pairs_of(keys)
    kept, numbers = np.unique(found.users, return_inverse=True)
    return (
        pairs.users[cuts[kept]],
        times[cuts[kept]],
        replace(found, users=numbers.astype(np.int32)),
    )


def _positives(
    split: Split, fold: int, implicit: Implicit, targets: Codes, most_users: int
) -> Pairs:
    """A fold's held-out positives, for a fixed sample of the users who are scored."""
    held, folds = split.held_out(fold), split.folds
    chosen = folds.scored_users if folds else None
    wanted = np.isin(held.pairs.users, targets if chosen is None else chosen)
    wanted &= _can_be_listed(held, split, fold, implicit)
    users = np.random.default_rng(fold).permutation(np.unique(held.pairs.users[wanted]))
    wanted &= np.isin(held.pairs.users, users[:most_users])
    keys = np.unique(pair_keys(held.pairs.users[wanted], held.pairs.items[wanted]))
    if not implicit.allow_seen:  # No list could hold these.
        rows = split.kept(fold)
        theirs = np.isin(rows.pairs.users, held.pairs.users[wanted])
        kept = rows.pairs.take(theirs & implicit.seen(rows.values))
        keys = np.setdiff1d(keys, pair_keys(kept.users, kept.items))
    return pairs_of(keys)


def _can_be_listed(rows: Ratings, split: Split, fold: int, implicit: Implicit) -> Mask:
    """Marks the positives whose items are allowed in this fold's lists."""
    positives, allowed = implicit.positives(rows.values), split.allowed(fold)
    return positives if allowed is None else positives & allowed[rows.pairs.items]


def _why_empty(held: Ratings, implicit: Implicit, data: Competition) -> str:
    if implicit.events and not implicit.positives(held.values).any():
        return "None of its rows is of the --target-event. Try another --split or --horizon."
    if data.allowed is not None:
        return "Too few rows have the items of --candidates. Try fewer --folds or another --split."
    if implicit.liked_from is not None and held.values.max() < np.float32(implicit.liked_from):
        return "None of its ratings reaches --liked-from. Lower that, or try another --split."
    if not implicit.allow_seen and data.has_repeats:
        return "Its users already had those items. Give --allow-seen, or another --split."
    return "There are too few interactions for so many --folds."


def places_in_lists(candidates: Candidates, lists: Submitted) -> Floats:
    """Each candidate's place in its query's list, from 1, or NaN if it is not there."""
    ranks = candidates.ranks_in(np.array(lists, np.int32))
    return np.where(ranks < 0, np.nan, ranks + 1).astype(np.float32)


def _fold_queries(
    feedback: ImplicitFeedback,
    split: Split,
    users: Sequence[Codes],
    times: Sequence[Seconds | None],
    fold: int,
) -> _FoldQueries:
    histories = trained = histories_without(feedback, split, fold)
    if times[fold] is not None:  # A history may hold held-out rows, up to its own time.
        rows = split.competition.ratings
        theirs = rows.take(np.isin(rows.pairs.users, users[fold]))
        histories = histories_of(theirs, feedback, trained.n_items)
    queries = Queries(users[fold], histories, users[fold], times[fold])
    return _FoldQueries(queries, [*map(queries.take, queries.blocks(QUERIES_AT_ONCE))], trained)
