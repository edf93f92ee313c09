"""Folds of logged candidates. They keep groups whole, and follow time where the test does."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from svdstack.arrays import Offsets
from svdstack.data.candidates import run_starts
from svdstack.data.interactions import Pairs, Ratings, SampledPairs
from svdstack.data.repeats import are_new, keep_together
from svdstack.data.runs import run_numbers
from svdstack.data.times import DAY
from svdstack.errors import InputError, counted
from svdstack.io.candidates import distinct_candidates
from svdstack.io.competition import Competition
from svdstack.splitting.folds import (
    TRAIN_ONLY,
    Assignment,
    Folds,
    Scheme,
    check_split,
    ids_covering,
    latest_of_each_user,
    one_holdout,
    random_folds,
)
from svdstack.splitting.negative_sampling import MOST_ROWS
from svdstack.splitting.splitters import Split

_EARLIEST = 0.1  # The share of the rows that no period holds out, so that every fold can be fitted.
_ENOUGH_ROWS = 200_000
"""For the re-ranker. Periods are lengthened until they hold so many rows, or half of all."""
_SHORT_PERIOD = 0.3
"""The earliest period is dropped if it has less than this share of the last one's rows."""


@dataclass(frozen=True, eq=False)
class GroupSplitter:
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
        """`probe` is ignored: the re-ranker needs many rows, so only MOST_ROWS limits the folds."""
        check_split(self._pairs, scheme, n_folds)
        scheme, why = self._best_scheme() if scheme == "auto" else (scheme, "it was asked for")
        units, rng = self._pairs.take(self._starts[:-1]), np.random.default_rng(seed)
        what = "groups" if self._has_groups else "rows"
        if horizon or scheme == "time":
            assignment, how = self._periods(units, horizon, n_folds)
            why = "it was asked for" if horizon else why
        elif scheme in ("user-latest", "next"):
            counts = np.bincount(units.users)
            wanted = np.ones(len(counts)) if scheme == "next" else np.ceil(counts / n_folds)
            assignment = one_holdout(latest_of_each_user(units, wanted, rng))
            how = f"One holdout of each user's latest {what}"
        elif scheme == "item":
            raise InputError("--split item would take groups apart. Choose another.")
        else:
            owners = units.users if scheme == "user" else np.arange(len(units))
            assignment = random_folds(int(owners.max()) + 1, n_folds, None, rng)[owners]
            n_used = min(n_folds, -(-MOST_ROWS * n_folds // len(self._pairs)))
            assignment[assignment >= n_used] = TRAIN_ONLY
            whose = "whole users" if scheme == "user" else f"random {what}"
            how = f"{counted(n_used, 'fold')} of {whose}"
        assignment = assignment.repeat(np.diff(self._starts))
        if scheme == "random" and not (horizon or self._has_groups):
            assignment = keep_together(self._pairs, assignment)
        name = "horizon" if horizon or scheme == "time" else scheme
        return self._complete(
            Folds(assignment, int(assignment.max()) + 1, name, f"{how}, since {why}.")
        )

    def given(self, folds: Folds, scheme: Scheme = "auto", seed: int = 0) -> Folds:
        firsts = folds.assignment[self._starts[:-1]]
        if (firsts.repeat(np.diff(self._starts)) != folds.assignment).any():
            raise InputError(
                "--fold-file puts the rows of one group in two folds, which would leak."
            )
        return self._complete(folds)

    def held_out(self, folds: Folds, fold: int) -> Ratings:
        """A fold's candidates as a test's would be: each once in its group, with its best label."""
        held = Split(self.competition, folds).held_out(fold)
        firsts, places = distinct_candidates(held.pairs, self.competition.items)
        labels = np.zeros(len(firsts), np.float32)
        np.maximum.at(labels, places, held.values)
        return Ratings(held.pairs.take(firsts), labels)

    def with_negatives(self, folds: Folds) -> SampledPairs:
        """The rows to validate on: a sample of the held-out groups whose labels differ."""
        parts, rng = [], np.random.default_rng(0)
        for fold in range(folds.n_folds):
            rows = self.held_out(folds, fold)
            starts = run_starts(rows.pairs.users, rows.pairs.groups)
            numbers = run_numbers(starts)
            lowest, highest = (
                f.reduceat(rows.values, starts[:-1]) for f in (np.minimum, np.maximum)
            )
            if not (kept := (lowest < highest)[numbers]).any():
                raise InputError(
                    "No group of a fold has both a chosen item and another. Try fewer --folds or "
                    "another --split, and check --group."
                )
            if (share := MOST_ROWS / folds.n_folds / kept.sum()) < 1:
                kept &= np.isin(numbers, ids_covering(numbers[kept], share, rng))
            parts.append(rows.take(kept))
        of_rows = np.repeat(np.arange(folds.n_folds, dtype=np.int32), [*map(len, parts)])
        return SampledPairs(
            Ratings.joined(*parts), of_rows, "What was shown and not chosen is false."
        )

    @cached_property
    def _pairs(self) -> Pairs:
        return self.competition.without_history().ratings.pairs

    @property
    def _has_groups(self) -> bool:
        return bool(self.competition.groups and self.competition.groups.in_training)

    @cached_property
    def _starts(self) -> Offsets:
        """Where each run of rows starts that must share a fold."""
        if self._has_groups:
            return run_starts(self._pairs.users, self._pairs.groups)
        return np.arange(len(self._pairs) + 1)

    def _best_scheme(self) -> tuple[Scheme, str]:
        data = self.competition
        assert data.test
        if data.timing == "later":
            return "time", "the test's groups are later than the training rows"
        if are_new(data.test.users, self._pairs):
            return "user", "the test's users are new"
        if data.timing in ("later for each user", "order"):
            return "user-latest", "each user's candidates follow their training rows"
        return "random", "the test's groups look like a random sample"

    def _periods(self, units: Pairs, horizon: float | None, n_folds: int) -> tuple[Assignment, str]:
        """The last periods, each as long as the test's, and predicted only from the rows before."""
        test, times = self.competition.test, self._pairs.times
        assert test
        assert times is not None
        assert units.times is not None
        end, earliest = times.max(), np.quantile(times, _EARLIEST)
        enough = end - np.quantile(times, 1 - min(0.5, _ENOUGH_ROWS / len(times)))
        ahead = 0 if test.times is None else np.quantile(test.times, 0.99) - end
        length = horizon or max(ahead, enough / n_folds, 1)
        periods = np.where(units.times > earliest, (end - units.times) // length, n_folds)
        # A period with no rows, such as a night, gives no fold.
        periods = np.where(periods < n_folds, np.unique(periods, return_inverse=True)[1], n_folds)
        sizes = np.bincount(periods, np.diff(self._starts), n_folds)[:n_folds]
        count = int(np.clip(np.sum(sizes > 0), 1, 1 + np.searchsorted(sizes.cumsum(), MOST_ROWS)))
        if count > 1 and sizes[count - 1] < _SHORT_PERIOD * sizes[0]:
            count -= 1
        days = f"{min(length, end - earliest) / DAY:.3g} days"
        how = (
            "One holdout of the last" if count == 1 else f"{count} holdouts, of the last periods of"
        )
        return np.where(periods < count, periods, TRAIN_ONLY).astype(np.int8), f"{how} {days}"

    def _complete(self, folds: Folds) -> Folds:
        history = np.full(self.competition.n_history, TRAIN_ONLY, np.int8)
        folds = replace(folds, assignment=np.append(folds.assignment, history))
        split, labels = Split(self.competition, folds), self.competition.ratings.values
        n_own = len(self._pairs)
        if not folds.n_folds or not all(
            folds.held_out(fold).any() and labels[:n_own][~split.hidden(fold)[:n_own]].any()
            for fold in range(folds.n_folds)
        ):
            raise InputError(
                "There are too few groups or chosen items for these folds. Try fewer --folds, or "
                "--split random."
            )
        return folds
