"""Top-N lists: a job gives each user's best items, and their union makes the rows to stack."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import UNBOUNDED, Bounds, Codes, Floats
from svdstack.data.columns import Column
from svdstack.data.digests import digest_of
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.data.repeats import pair_keys
from svdstack.ensemble.list_blend import ListBlend
from svdstack.ensemble.members import Retriever, Top
from svdstack.ensemble.retrieval import Candidates, Depth, Merged, SeenItems, merged
from svdstack.errors import InputError
from svdstack.fingerprints import digest
from svdstack.io.competition import Competition
from svdstack.io.submission.lists import ListTemplate
from svdstack.jobs.problem import SIDES, Problem
from svdstack.jobs.rows import GivenRows, of_counts
from svdstack.metrics.decision_rules import Mean
from svdstack.metrics.evaluator import score_graded, score_lists
from svdstack.metrics.metric import RMSE, Metric
from svdstack.metrics.registry import find_metric
from svdstack.splitting.folds import Folds
from svdstack.splitting.splitters import MOST_LISTS
from svdstack.storage.predictions import Predictions

TRIAL_LISTS, FEW_LISTS = 5_000, 2_000
"""A trial scores no more, and takes further folds rather than score fewer."""
CURVE_LISTS = 1_500
_USERS_AT_ONCE = 4_000
PACKED = np.dtype([("items", np.int32), ("scores", np.float32)])
"""A `Top` as one array, which is how jobs return it and runs store it."""


def _packed(top: Top) -> NDArray[np.void]:
    packed = np.empty(top.items.shape, PACKED)
    packed["items"], packed["scores"] = top
    return packed


def _top(packed: Any) -> Top:
    return Top(packed["items"], packed["scores"])


class Lists(Problem):
    """Here a "row" is one user's list in one fold. What is submitted is an array of item codes."""

    learns_decisions = False
    _candidates: CandidateRows

    def __init__(
        self, competition: Competition, folds: Folds | None, metric: Metric, most: int = MOST_LISTS
    ) -> None:
        super().__init__(competition, folds, metric)
        assert competition.target_users
        assert competition.implicit
        self.target_users, self.implicit, self._most = (
            competition.target_users,
            competition.implicit,
            most,
        )
        assert isinstance(competition.template, ListTemplate)
        self._template = competition.template.of_length(metric.length)
        self.depth = Depth.of(metric.length, len(self.target_users.users))
        if not all(map(len, self.positives)):
            raise InputError(f"A fold holds nothing that a list could find. {self._why_empty()}")

    def _why_empty(self) -> str:
        liked_from = self.implicit.liked_from
        held = next(self.held_out(n) for n, found in enumerate(self.positives) if not len(found))
        if liked_from is not None and held.values.max() < np.float32(liked_from):
            return "None of its ratings reaches --liked-from. Lower that, or try another --split."
        if not self.implicit.allow_seen and self.competition.has_repeats:
            return "Its users already had those items. Give --allow-seen, or another --split."
        return "There are too few interactions for so many --folds."

    def digest(self, fold: int | None) -> str:
        return digest(super().digest(fold), digest_of(self.users(fold)), self.depth.kept)

    def _lay_out(self, held_out: NDArray[np.bool_] | None) -> Dataset:
        return of_counts(super()._lay_out(held_out), self.implicit)

    def shelf(self, fold: int | None) -> SeenItems:
        with self._lock:
            if fold not in self._shelves:
                data = self.competition
                rows = data.ratings if fold is None else self.kept(fold)
                self._shelves[fold] = SeenItems(rows.pairs, data.n_items, self.implicit.allow_seen)
            return self._shelves[fold]

    def users(self, fold: int | None) -> Codes:
        """Those who get a list: in a fold, the ones who have a positive there."""
        return self.target_users.users if fold is None else np.unique(self.positives[fold].users)

    def owners(self, side: int) -> Codes:
        """Of all the held-out lists (0), or of the test's (1)."""
        folds = [None] if side else range(self.n_folds)
        return np.concatenate([self.target_users.users[:0], *map(self.users, folds)])

    @cached_property
    def positives(self) -> list[Pairs]:
        """Of each fold, for a fixed sample of the users whose lists are scored."""
        chosen = self.folds.scored_users if self.folds else None
        scored = self.target_users.users if chosen is None else chosen
        found = []
        for fold in range(self.n_folds):
            held = self.held_out(fold)
            wanted = np.isin(held.pairs.users, scored)
            if self.implicit.liked_from is not None:
                wanted &= held.values >= self.implicit.liked_from
            users = np.random.default_rng(fold).permutation(np.unique(held.pairs.users[wanted]))
            wanted &= np.isin(held.pairs.users, users[: self._most // self.n_folds])
            keys = np.unique(pair_keys(held.pairs.users[wanted], held.pairs.items[wanted]))
            if not self.implicit.allow_seen:  # No list could hold these.
                kept = self.kept(fold).pairs
                kept = kept.take(np.isin(kept.users, held.pairs.users[wanted]))
                keys = np.setdiff1d(keys, pair_keys(kept.users, kept.items))
            found.append(Pairs((keys >> 32).astype(np.int32), keys.astype(np.int32)))
        return found

    @cached_property
    def parts(self) -> NDArray[np.int8]:
        sizes = [len(self.users(fold)) for fold in range(self.n_folds)]
        return np.repeat(np.arange(self.n_folds, dtype=np.int8), sizes)

    def ask(self, fitted: Retriever, fold: int | None, threads: int = 1) -> Any:
        users, shelf = self.users(fold), self.shelf(fold)

        def top(some: Codes) -> NDArray[np.void]:
            return _packed(fitted.top(some, self.depth.kept, shelf.barred(some)))

        blocks = np.array_split(users, max(threads, math.ceil(len(users) / _USERS_AT_ONCE)))
        shelf.barred(users[:1])  # Laid out once, and not by every thread.
        with ThreadPoolExecutor(threads) as pool:
            return np.concatenate(list(pool.map(top, blocks)))

    def averaged(self, answers: list[Any]) -> Any:
        return _packed(merged(list(map(_top, answers)))) if len(answers) > 1 else answers[0]

    def joined(self, models: Sequence[Any]) -> Merged:
        return Merged(models[0].scale, tuple(models))

    def gather(self, by_fold: Sequence[Any]) -> Any:
        return np.concatenate([np.empty((0, self.depth.kept), PACKED), *by_fold])

    @property
    def fit_metric(self) -> Metric:
        return RMSE

    def watch(self, fitted: Retriever) -> float:
        users = self.users(0)[:: math.ceil(len(self.users(0)) / CURVE_LISTS)]
        lists = fitted.top(users, self.metric.length, self.shelf(0).barred(users)).items
        return float(score_lists(self.metric, users, lists, self.positives[0]).mean())

    @property
    def trial_folds(self) -> range:
        return range(min(self.n_folds, max(1, round(FEW_LISTS / len(self.users(0))))))

    def score_folds(self, answers: Sequence[Any]) -> float:
        return float(
            self.user_scores(np.concatenate(answers)["items"], 0, n_folds=len(answers)).mean()
        )

    def gain(self, member: Any, others: Sequence[Any], fold: int | None = None) -> float | None:
        """Lists have no quick blend, so against a deadline a member's own score is its promise."""
        return None if fold is None else self.score_folds([member])

    def for_tuning(self) -> Problem:
        """Fewer users, and no more of a list than is scored."""
        sample = Lists(self.competition, self.folds, self.metric, TRIAL_LISTS * self.n_folds)
        sample.depth = Depth(self.metric.length, self.metric.length)
        sample._datasets, sample._lock = self._datasets, self._lock
        return sample

    def user_scores(
        self, lists: Any, side: int, metric: Metric | None = None, n_folds: int | None = None
    ) -> NDArray[np.float64]:
        """Of each held-out list (0) or test list (1). NaN for a user with no answer."""
        metric = metric or self.metric
        if side == 1:
            test = self.target_users
            assert test.answers
            return score_graded(metric, test.users, lists, test.answers, test.grades)
        parts = self.parts[: len(lists)]
        return np.concatenate(
            [
                score_lists(metric, self.users(fold), lists[parts == fold], self.positives[fold])
                for fold in range(n_folds or self.n_folds)
            ]
        )

    @property
    def truths(self) -> tuple[None, None]:
        return None, None

    def scores(self, expected: Predictions, submitted: Predictions) -> dict[str, float]:
        known = self.folds, self.target_users.answers
        fields = {
            f"{SIDES[side]}_score": float(np.nanmean(self.user_scores(lists, side)))
            for side, lists in enumerate(submitted)
            if known[side]
        }
        if self.folds:
            proposed: Any = expected.out_of_fold
            fields["candidate_recall"] = (
                self._recall(proposed["items"][:, : self.depth.proposed])
                if proposed.dtype == PACKED
                else self._candidates.recall
            )
        return fields

    def as_rows(self, members: Mapping[str, Predictions]) -> tuple[Problem, dict[str, Predictions]]:
        tops = {name: made for name, made in members.items() if made.test.dtype == PACKED}
        if "_candidates" not in vars(self) or self._candidates.tops.keys() != tops.keys():
            self._candidates = CandidateRows(self, tops)
        return self._candidates, dict(members) | self._candidates.columns

    def plain_decision(self, expected: Predictions) -> Any:
        return Mean()

    def plainly(self, expected: Predictions) -> Predictions:
        """Whole lists, from a member's own or from estimates of the candidates."""
        return Predictions(*(self.lists_of(made, side) for side, made in enumerate(expected)))

    def score_alone(self, member: Predictions) -> float:
        """The CV score of a ranker's own lists."""
        return float(self.user_scores(self.lists_of(member.out_of_fold, 0), 0).mean())

    def lists_of(self, made: Any, side: int) -> Any:
        length = self.metric.length
        best = (
            _top(made[:, :length])
            if made.dtype == PACKED
            else self._candidates.slates[side].best(made, length)
        )
        if side == 1:
            return self.shelf(None).filled(best.items, self.target_users.users)
        folds = range(self.n_folds)
        filled = [self.shelf(n).filled(best.items[self.parts == n], self.users(n)) for n in folds]
        return np.concatenate([best.items[:0], *filled])

    def as_blend(self, *parts: Any) -> ListBlend:
        return ListBlend(*parts, implicit=self.implicit, depth=self.depth)

    def write(self, submitted: Any, path: Path) -> None:
        self._template.write(submitted, path)

    def _recall(self, lists: Codes) -> float:
        return float(
            self.user_scores(lists, 0, find_metric(f"recall@{min(lists.shape[1], 1000)}")).mean()
        )

    @cached_property
    def _shelves(self) -> dict[int | None, SeenItems]:
        return {}


class CandidateRows(GivenRows):
    """The items that some members propose for each list, with whether each came true."""

    follows_others = True

    def __init__(self, lists: Lists, tops: Mapping[str, Predictions]) -> None:
        data, folds = lists.competition, range(lists.n_folds)
        held = lists.owners(0)
        self._lists, self.tops = lists, dict(tops)
        self.slates = [
            Candidates.proposed(
                users, [*self._tops(side).values()], lists.depth.proposed, data.n_items
            )
            for side, users in enumerate((held, lists.owners(1)))
        ]
        pairs, owners = self.slates[0].pairs(), self.slates[0].owners
        parts, keys = lists.parts[owners], pair_keys(pairs.users, pairs.items)
        hits, wanted = np.zeros(len(pairs), np.float32), []
        for fold, positives in zip(folds, lists.positives, strict=True):
            hits[parts == fold] = np.isin(
                keys[parts == fold], pair_keys(positives.users, positives.items)
            )
            wanted.append(np.unique(positives.users, return_counts=True)[1])
        self.recall = float(np.mean(np.bincount(owners, hits, len(held)) / np.concatenate(wanted)))
        super().__init__(
            data, lists.folds, lists.metric, Ratings(pairs, hits), parts, self.slates[1].pairs()
        )
        self.rows_digest = digest_of(*(part for s in self.slates for part in (s.starts, s.items)))

    def _lay_out(self, held_out: NDArray[np.bool_] | None) -> Dataset:
        """For a model of ratings, history is what was looked at, and has no rating."""
        data = super()._lay_out(held_out)
        rows = np.arange(len(self)) if held_out is None else np.flatnonzero(~held_out)
        rated = rows < len(self) - self.competition.n_history
        if rated.all():
            return data
        return replace(
            data, ratings=data.ratings.take(rated), history=data.ratings.pairs.take(~rated)
        )

    @cached_property
    def columns(self) -> dict[str, Predictions]:
        return {
            name: Predictions(
                *(slate.column(_top(one)) for slate, one in zip(self.slates, made, strict=True))
            )
            for name, made in self.tops.items()
        }

    def by_row(self, submitted: Any, side: int) -> Floats:
        """A candidate's place in its list, from 1."""
        places = self.slates[side].places(Top(np.array(submitted), np.empty(0, np.float32)))
        return np.where(places < 0, np.nan, places + 1).astype(np.float32)

    def described(self, side: int) -> dict[str, Column]:
        return self.slates[side].described(self._tops(side))

    @property
    def bounds(self) -> Bounds:
        return UNBOUNDED

    def score(self, estimates: Floats) -> float:
        best = self.slates[0].best(estimates, self.metric.length)
        return float(self._lists.user_scores(best.items, 0).mean())

    def gain(self, member: Any, others: Sequence[Any], fold: int | None = None) -> float | None:
        return None

    def _tops(self, side: int) -> dict[str, Top]:
        return {name: _top(made[side]) for name, made in self.tops.items()}
