"""A trained blend of models of interactions: what the model file of a list run holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import UNBOUNDED, Bounds, Codes, Floats
from svdstack.data.interactions import Implicit, Pairs, Ratings
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.feedback import Change, adding, keys_of, replacing, summed
from svdstack.ensemble.members import Retriever, Scorer, Top, average
from svdstack.ensemble.retrieval import (
    Candidates,
    Depth,
    Merged,
    SeenItems,
    as_counts,
    in_units,
    judge_pairs,
    top_share,
)
from svdstack.features.interaction_features import InteractionFeatures
from svdstack.io.estimator_input import as_positives


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ListBlend(Ensemble):
    """Its scorers propose candidates, and the stacker orders them. `ratings` are interactions."""

    implicit: Implicit
    depth: Depth

    ranks_by: ClassVar[str] = "score"

    @property
    def scale(self) -> Bounds:
        return UNBOUNDED if self.submits == "list" else (0.0, 1.0)

    @property
    def needs_whole_users(self) -> bool:
        return self.submits == "level" and self.implicit.positive_share is not None

    def predict_codes(self, pairs: Pairs) -> NDArray[np.float64]:
        """A score, or after a run on given pairs what that run would submit."""
        out = super().predict_codes(pairs)
        if self.needs_whole_users and (share := self.implicit.positive_share):
            return top_share(pairs, out.astype(np.float32), share).astype(np.float64)
        return out

    def fold_in(self, X: Any, y: Any = None) -> Self:
        """A blend that also knows these rows' users. With no counts each row is one positive.

        Repeats count as they do in training. A known user's rows are added to their history,
        except those that the model has: it knows them by their times, or with no times by the
        whole history being given again.
        """
        return super().fold_in(*as_positives(X, y, self.known, self.implicit.liked_from))

    def _checked(self, given: Ratings) -> Ratings:
        if self.implicit.liked_from is not None:
            return super()._checked(given)
        # A run reads a column that never varies as ones.
        if not np.ptp(given.values) and (self.ratings.values == 1).all():
            return replace(given, values=np.ones_like(given.values))
        return given

    def _change(self, given: Ratings, timed: bool) -> Change:
        old, are_counts = self.ratings, self.implicit.liked_from is None
        keeps_rows = self._has_repeats or self.implicit.allow_seen
        if not (are_counts or keeps_rows):
            return super()._change(given, timed)
        if timed:
            return replacing(given, old, timed)
        if keeps_rows:
            return adding(given, old, are_counts=are_counts)
        if (old.values == 1).all():  # Nobody has had an item twice, so a known pair is no news.
            return replacing(summed(given), old, timed)
        added, removed = adding(summed(given), old, are_counts=True)
        merged = np.isin(keys_of(old), keys_of(added)) & ~removed
        return Change(summed(Ratings.joined(old.take(merged), added)), removed | merged)

    def _with_times(self, rows: Ratings) -> Ratings:
        """Recency needs a time for every row, so these count as the latest."""
        if rows.pairs.times is None or self._has_only_order:
            return super()._with_times(rows)
        return replace(rows, pairs=replace(rows.pairs, times=np.full(len(rows), self._latest_time)))

    def _fold_into(self, member: Scorer, new: Ratings, trained_on: Ratings) -> Scorer:
        new = as_counts(new, self.implicit) if isinstance(member, Retriever) else new
        return member.fold_in(new, trained_on)

    def _estimate(self, pairs: Pairs) -> Floats:
        if self.submits != "list":
            made = {name: self._judged(one, pairs) for name, one in self._scorers.items()}
            return self._blended(pairs, made)
        if self.stacker is None:
            return super()._estimate(pairs)
        order = np.argsort(pairs.users, kind="stable")
        users, counts = np.unique(pairs.users, return_counts=True)
        slate = Candidates(
            users, np.append(0, counts.cumsum()), pairs.items[order], len(self.items)
        )
        out = np.empty(len(pairs), np.float32)
        out[order] = self._score(slate, self._tops(users, self.depth.kept, None))
        return out

    def _judged(self, scorer: Retriever, pairs: Pairs) -> Floats:
        """Seed by seed, as the run did."""
        parts = scorer.parts if isinstance(scorer, Merged) else [scorer]
        return average([judge_pairs(part, pairs, self._shelf) for part in parts])

    def _best_items(self, users: Codes, n: int, allowed: NDArray[np.bool_] | None) -> Top:
        if alone := self._sole_scorer:
            own = alone.top(users, max(n, self.depth.kept), self._shelf.barred(users), allowed)
            return Top(self._shelf.filled(own.items[:, :n], users, allowed), in_units(own)[:, :n])
        tops = self._tops(users, max(n, self.depth.kept), allowed)
        slate = Candidates.proposed(
            users, [*tops.values()], max(n, self.depth.proposed), len(self.items)
        )
        scores = (
            self._score(slate, tops) if self.submits == "list" else self._estimate(slate.pairs())
        )
        best = slate.best(scores, n)
        # What fills a list up has no score of its own, and must not seem to beat what has.
        lowest = np.minimum(best.scores.min(axis=1, keepdims=True), 0)
        filled = self._shelf.filled(best.items, users, allowed)
        return Top(filled, np.where(best.items >= 0, best.scores, lowest))

    def _tops(self, users: Codes, n: int, allowed: NDArray[np.bool_] | None) -> dict[str, Top]:
        barred = self._shelf.barred(users)
        return {name: one.top(users, n, barred, allowed) for name, one in self._scorers.items()}

    def _score(self, slate: Candidates, tops: dict[str, Top]) -> Floats:
        pairs = slate.pairs().with_columns(slate.described(tops))
        return self._blended(pairs, {name: slate.column(top) for name, top in tops.items()})

    def _blended(self, pairs: Pairs, made: dict[str, Floats]) -> Floats:
        if self.stacker is None:
            (alone,) = made.values()
            return alone
        return self._stacked(
            pairs.with_columns(self._habits.columns(pairs) if self.inputs else {}), made
        )

    @property
    def _users_at_once(self) -> int:
        return 2_000

    def _advise(self) -> None:
        """These are the better lists."""

    @property
    def _scorers(self) -> dict[str, Retriever]:
        return {name: one for name, one in self.members.items() if isinstance(one, Retriever)}

    @property
    def _sole_scorer(self) -> Retriever | None:
        """The member whose own lists the run chose over any blend."""
        at = self.stacker.sole_member if self.stacker and self.submits == "list" else None
        return None if at is None else self._scorers.get(list(self.members)[at])

    @cached_property
    def _columns_read(self) -> frozenset[str]:
        """A candidate has neither a time nor context."""
        return frozenset()

    @cached_property
    def _habits(self) -> InteractionFeatures:
        return InteractionFeatures(self.ratings, self.implicit.allow_seen)

    @cached_property
    def _shelf(self) -> SeenItems:
        rows = self.ratings
        if self.implicit.liked_from is None and not rows.values.all():  # as older rankers have
            rows = rows.take(rows.values != 0)
        return SeenItems(rows.pairs, len(self.items), self.implicit.allow_seen)
