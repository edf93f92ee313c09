"""A competition with its folds, and the splitter that makes them for each kind of task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import pandas as pd

from svdstack.arrays import Codes, Mask
from svdstack.data.interactions import (
    Dataset,
    Implicit,
    Pairs,
    PairSampling,
    Ratings,
    SampledPairs,
    TargetUsers,
)
from svdstack.data.repeats import are_new, pair_keys
from svdstack.fingerprints import digest
from svdstack.io.competition import Competition
from svdstack.splitting.folds import (
    ALWAYS_ALLOWED,
    BY_TIME,
    PROBE_ROWS,
    TRAIN_ONLY,
    Assignment,
    Folds,
    Scheme,
    check_split,
)
from svdstack.splitting.negative_sampling import (
    find_sampling,
    held_out_positives,
    refine_sampling,
    sample_negatives,
)
from svdstack.splitting.new_items import with_new_items
from svdstack.splitting.schemes import (
    TestDescription,
    most_lists,
    split_interactions,
    split_ratings,
    users_to_score,
)
from svdstack.splitting.sequential import (
    hold_out_next,
    hold_out_periods,
    hold_out_sessions,
    with_cuts,
)


@dataclass(frozen=True, eq=False)
class Split:
    """A competition with its folds. The fold None holds out nothing: it is for the refit."""

    competition: Competition
    folds: Folds | None

    @property
    def n_folds(self) -> int:
        return self.folds.n_folds if self.folds else 0

    @property
    def assignment(self) -> Assignment:
        """Each row's fold, or TRAIN_ONLY."""
        rows = self.competition.ratings
        return self.folds.assignment if self.folds else np.full(len(rows), TRAIN_ONLY, np.int8)

    def hidden(self, fold: int) -> Mask:
        """The rows that a fold's fits do not see: its own, its period's and its new items'."""
        hidden: Mask = self.assignment == fold
        if self.folds and self.folds.scheme == "horizon":  # The folds before it are later periods.
            hidden = (self.assignment >= 0) & (self.assignment <= fold)
        pairs, n_history = self.competition.ratings.pairs, self.competition.n_history
        if n_history and self.folds and self.folds.scheme in BY_TIME and pairs.times is not None:
            starts = np.full(pairs.users.max() + 1, np.inf)
            np.minimum.at(starts, pairs.users[hidden], pairs.times[hidden])
            rest = slice(-n_history, None)
            start = (
                starts.min()
                if self.folds.scheme in ("time", "horizon")
                else starts[pairs.users[rest]]
            )
            hidden[rest] = pairs.times[rest] >= start
        elif n_history and pairs.groups is not None and pairs.times is not None:
            # A history may log a held-out click again, a moment after its item was shown.
            keys, times = pair_keys(pairs.users, pairs.items), pairs.times
            shown = pd.Series(times[hidden]).groupby(keys[hidden]).min()
            hidden[-n_history:] = times[-n_history:] >= shown.reindex(keys[-n_history:]).to_numpy()
        if self.folds and self.folds.item_folds is not None:
            hidden |= self.folds.item_folds[pairs.items] == fold
        return hidden

    def allowed(self, fold: int) -> Mask | None:
        """Marks the items that this fold's lists may hold, if not all."""
        if self.folds is None or self.folds.item_folds is None:
            return None
        return np.isin(self.folds.item_folds, (fold, ALWAYS_ALLOWED))

    def kept(self, fold: int) -> Ratings:
        return self.competition.ratings.take(~self.hidden(fold))

    def held_out(self, fold: int) -> Ratings:
        return self.competition.ratings.take(self.assignment == fold)

    def dataset(self, fold: int | None) -> Dataset:
        return self.competition.dataset(None if fold is None else self.hidden(fold))

    def digest(self, fold: int | None) -> str:
        """A hash of everything in `dataset(fold)`."""
        folds = self.folds.digest if self.folds and fold is not None else None
        return digest(self.competition.fit_digest, folds, fold)

    @property
    def digests(self) -> dict[str, str]:
        """The hashes in a run's record, which say which runs can be blended and compared."""
        return self.competition.digests | ({"folds": self.folds.digest} if self.folds else {})


class Splitter(Protocol):
    def split(
        self,
        scheme: Scheme = "auto",
        n_folds: int = 5,
        seed: int = 0,
        *,
        probe: bool = False,
        horizon: float | None = None,
    ) -> Folds:
        """Folds that resemble the test. With `probe`, one holdout takes the place of K folds."""

    def given(self, folds: Folds, scheme: Scheme = "auto", seed: int = 0) -> Folds:
        """Add what a run needs to a user's own folds of the training file's rows."""


@dataclass(frozen=True, eq=False)
class RatingSplitter:
    competition: Competition

    def split(
        self,
        scheme: Scheme = "auto",
        n_folds: int = 5,
        seed: int = 0,
        *,
        probe: bool = False,
        horizon: float | None = None,
    ) -> Folds:
        data = self.competition
        pairs, whole = data.ratings.pairs, data.whole_pairs
        if horizon:
            return hold_out_periods(pairs, horizon)
        if scheme == "next":
            folds = hold_out_next(pairs, (data.test or pairs).users, PROBE_ROWS, seed, False)
            return replace(folds, cuts=None)
        folds = split_ratings(
            pairs, data.test, scheme, n_folds, seed, probe=probe, whole_pairs=whole
        )
        if data.held_out_with is None or folds.scheme in BY_TIME:
            return folds
        return replace(folds, assignment=folds.assignment[data.held_out_with])

    def given(self, folds: Folds, scheme: Scheme = "auto", seed: int = 0) -> Folds:
        return folds


@dataclass(frozen=True, eq=False)
class _InteractionSplitter(ABC):
    competition: Competition
    implicit: Implicit

    @property
    @abstractmethod
    def test(self) -> TestDescription: ...

    def split(
        self,
        scheme: Scheme = "auto",
        n_folds: int = 5,
        seed: int = 0,
        *,
        probe: bool = False,
        horizon: float | None = None,
    ) -> Folds:
        whole, pairs = self.competition.has_repeats and not self.implicit.allow_seen, self._pairs
        folds = self._sequential(pairs, scheme, seed, horizon) or split_interactions(
            pairs,
            self.test,
            scheme,
            n_folds,
            seed,
            probe=probe,
            whole_pairs=whole,
            answers=self._answers,
        )
        return self.complete(folds, seed)

    def given(self, folds: Folds, scheme: Scheme = "auto", seed: int = 0) -> Folds:
        return self.complete(folds, seed)

    @property
    def _pairs(self) -> Pairs:
        return self.competition.without_history().ratings.pairs

    @property
    def _answers(self) -> Mask | None:
        """Marks those of `_pairs` that are of the target event, if there are several kinds."""
        values = self.competition.without_history().ratings.values
        return self.implicit.positives(values) if self.implicit.events else None

    def complete(self, folds: Folds, seed: int) -> Folds:
        history = np.full(self.competition.n_history, TRAIN_ONLY, np.int8)
        return replace(folds, assignment=np.append(folds.assignment, history))

    def _sequential(
        self, pairs: Pairs, scheme: Scheme, seed: int, horizon: float | None
    ) -> Folds | None:
        """The holdout, if it is of what comes next."""
        if horizon:
            return hold_out_periods(pairs, horizon)
        if scheme == "next":
            folds = hold_out_next(pairs, self.test.users, PROBE_ROWS, seed, False, self._answers)
            return replace(folds, cuts=None)
        return None

    def _described(self, users: Codes, sampling: PairSampling | None) -> TestDescription:
        data = self.competition
        return TestDescription(users, data.timing, sampling, are_new(users, data.ratings.pairs))


@dataclass(frozen=True, eq=False)
class ListSplitter(_InteractionSplitter):
    """Splits interactions for top-N lists, and chooses the users whose lists are scored."""

    targets: TargetUsers
    length: int

    @cached_property
    def test(self) -> TestDescription:
        return self._described(self.targets.users, None)

    def _sequential(
        self, pairs: Pairs, scheme: Scheme, seed: int, horizon: float | None
    ) -> Folds | None:
        histories, most = self.targets.histories, most_lists(self.length)
        is_next = scheme == "next" or (scheme == "auto" and histories is not None)
        if histories is not None and self.test.are_new and (is_next or horizon):
            return hold_out_sessions(pairs, histories.pairs, most, seed, horizon)
        if horizon:
            return hold_out_periods(pairs, horizon, most)
        if is_next:
            return hold_out_next(pairs, self.targets.users, most, seed, True, self._answers)
        return None

    def given(self, folds: Folds, scheme: Scheme = "auto", seed: int = 0) -> Folds:
        histories, pairs = self.targets.histories, self._pairs
        if scheme == "next" or histories is not None:
            check_split(pairs, "next", n_folds=2)
            sessions = histories.pairs if histories is not None and self.test.are_new else None
            folds = with_cuts(folds, pairs, sessions, most_lists(self.length), seed)
        return self.complete(folds, seed)

    def complete(self, folds: Folds, seed: int) -> Folds:
        if self.competition.allowed is not None:
            folds = with_new_items(folds, self._pairs, self.competition.allowed, seed)
        folds, rows = super().complete(folds, seed), self.competition.ratings
        if folds.cuts is not None:
            return folds
        split, found, known = Split(self.competition, folds), [], []
        for fold in range(folds.n_folds):
            kept = ~split.hidden(fold)
            positives = held_out_positives(rows, folds.held_out(fold), kept, self.implicit)
            if (allowed := split.allowed(fold)) is not None:
                positives = positives.take(allowed[positives.items])
            found.append(np.unique(positives.users))
            known.append(np.unique(rows.pairs.users[kept]))
        scored, said = users_to_score(found, known, self.test, self.length)
        return replace(folds, scored_users=scored, reason=folds.reason + said)


@dataclass(frozen=True, eq=False)
class PairSplitter(_InteractionSplitter):
    """Splits interactions for given pairs, and samples negatives that resemble the test's."""

    pairs: Pairs

    @cached_property
    def test(self) -> TestDescription:
        drawn = None if self.sampling.source == "rated" else self.sampling
        return self._described(self.pairs.users, drawn)

    @cached_property
    def sampling(self) -> PairSampling:
        """An estimate of how the test's positives and negatives were sampled."""
        rows, later = self.competition.ratings, self.competition.timing in ("later", "unknown")
        return refine_sampling(self._plain_sampling, self.pairs, rows, self.implicit, later=later)

    def complete(self, folds: Folds, seed: int) -> Folds:
        sampling = self.sampling if self.sampling.how else None
        return replace(super().complete(folds, seed), sampling=sampling)

    def with_negatives(self, folds: Folds) -> SampledPairs:
        """The rows on which predictions for given pairs are validated."""
        split = Split(self.competition, folds)
        masks = [(folds.held_out(fold), ~split.hidden(fold)) for fold in range(folds.n_folds)]
        sampling = folds.sampling or self._plain_sampling
        return sample_negatives(self.competition.ratings, masks, sampling, self.implicit)

    @cached_property
    def _plain_sampling(self) -> PairSampling:
        rated = self.competition.ratings.pairs
        return find_sampling(self.pairs, rated, self.implicit.positive_share)
