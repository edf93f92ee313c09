"""The way from queries to estimates: retrieve, add features, score, re-rank and stack."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from svdstack.arrays import Bounds, Codes, Floats, Mask, Offsets
from svdstack.data.candidates import Candidates, ItemFilter, Top, queries_for, run_starts
from svdstack.data.columns import TIME, Column, estimate_column
from svdstack.data.ids import IdMap
from svdstack.data.interactions import Layout, Pairs, Ratings
from svdstack.data.queries import Histories, Queries
from svdstack.ensemble.feedback import ExplicitFeedback, Feedback, histories_of, latest_time
from svdstack.ensemble.members import Fitted, Prediction, Retriever, Scorer, average
from svdstack.ensemble.output import Output
from svdstack.ensemble.retrieval import ROWS_AT_ONCE, AllItems, Retrieval, Retrieved, rank_features
from svdstack.ensemble.stacker import RidgeStacker
from svdstack.errors import InputError
from svdstack.features.interaction_features import Features, FeatureSource, columns_from
from svdstack.features.rating_statistics import Histograms, Profiles


@dataclass(frozen=True, eq=False)
class ScoredBlock:
    """What the stages made of a block of queries."""

    queries: Queries
    retrieved: Retrieved
    by_member: dict[str, Floats]
    """Each member's prediction for each candidate."""
    estimates: Floats
    """The stacker's estimates, before clipping."""

    def prediction(self, member: str) -> Prediction:
        """A member's predictions, in the form that a run stores and that `ready` takes."""
        return self.retrieved.tops.get(member, self.by_member[member])


RowScorer = Callable[[Offsets | slice, Mapping[str, Prediction]], ScoredBlock]
"""Takes the rows to score, and any members' ready-made predictions for all the rows."""


@dataclass(frozen=True, eq=False, repr=False)
class EncodedEnsemble:
    """The parts of an `Ensemble`, and all that it does with encoded ids.

    `ready` has, by name, ready-made predictions of members that need not be asked or have no model.
    """

    users: IdMap
    items: IdMap
    ratings: Ratings
    """The training rows. They give the users' histories and the features."""
    members: dict[str, Fitted]
    stacker: RidgeStacker | None
    """None for one member alone."""
    layout: Layout
    inputs: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each re-ranker, the members whose predictions it reads."""
    output: Output = field(default_factory=Output)
    feedback: Feedback = field(default_factory=ExplicitFeedback)
    retrieval: Retrieval = field(default_factory=AllItems)
    feature_sources: tuple[FeatureSource, ...] = ()
    profiles: Profiles | None = None
    """The stacker's meta-features, if fold-in has made them differ from those of `ratings`."""
    allowed: Mask | None = None
    """Marks the only items that a list holds, unless a call names others."""
    inputs_in_training: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """A re-ranker's `inputs` by the names that its features have, if a blend has renamed any."""

    @property
    def scale(self) -> Bounds:
        """The lowest and the highest value that is ever predicted."""
        scorers = (one for one in self.members.values() if isinstance(one, Scorer))
        return self.retrieval.scale or (self.stacker or next(scorers)).scale

    @property
    def gives_lists(self) -> bool:
        """Whether it was trained to retrieve a list for each user, and not to score given rows."""
        return self.output.submits == "list"

    @property
    def column_names(self) -> tuple[str, ...]:
        """The training file's names for the user, the item and the time, or else those words."""
        return (*self.layout.names, *("user", "item", "time")[len(self.layout.names) :])

    def queries(self, users: Codes, histories: Ratings | None = None) -> Queries:
        """For these users, with their training rows as their histories unless others are given."""
        if histories is None:
            return self._histories.queries(users, self._latest_time)
        return histories_of(histories, self.feedback, len(self.items)).queries(users)

    def score_queries(
        self,
        queries: Queries,
        n: int,
        allowed: Mask | None = None,
        ready: Mapping[str, Prediction] = {},
    ) -> ScoredBlock:
        """Retrieve the candidates for lists of `n` items, among those `allowed`, and score them."""
        item_filter = self._filter(allowed)
        retrieved = self.retrieval.retrieve(self._retrievers(ready), queries, n, item_filter)
        return self.score_retrieved(queries, retrieved, ready)

    def score_given(self, queries: Queries, given: Candidates) -> ScoredBlock:
        """Score these candidates as if they had been retrieved."""
        item_filter = ItemFilter(self.feedback.allow_seen, self.allowed)
        retrieved = self.retrieval.score(self._retrievers({}), queries, given, item_filter)
        return self.score_retrieved(queries, retrieved, {})

    def score_retrieved(
        self, queries: Queries, retrieved: Retrieved, ready: Mapping[str, Prediction]
    ) -> ScoredBlock:
        """The stages after retrieval."""
        return self._score(queries, retrieved, ready, self.members_for_lists)

    @property
    def members_for_lists(self) -> list[str]:
        """A retrieved row has no context, so the others' mean replaces members that read some."""
        return self._context_free or [*self.members]

    @property
    def keeps_users(self) -> bool:
        """Whether a member has factors for each user, so that a new history must be folded in."""
        first_stage = self.members.keys() - self.inputs
        return any(isinstance(self.members[name], Scorer) for name in first_stage)

    def pruned(self) -> Self:
        """Without the members that nothing reads, if the lists are one retriever's own."""
        if not (self.stacker and (name := self._sole_retriever)):
            return self
        stacker = replace(
            self.stacker, coefficients=self.stacker.coefficients[:, :3], shares=np.ones(1)
        )
        return replace(self, members={name: self.members[name]}, stacker=stacker, inputs={})

    def with_rows(self, ratings: Ratings, changed: Ratings) -> Self:
        """The model with these training rows, of which `changed` are all the changed users'."""
        old = self.ratings
        # Retrievers read the histories when they are asked, and so stay as they are.
        members = {
            name: one.fold_in(changed, old) if isinstance(one, Scorer) else one
            for name, one in self.members.items()
        }
        profiles = self._profiles.fold_in(changed, old) if self.stacker else None
        return replace(self, ratings=ratings, members=members, profiles=profiles)

    def row_scorer(self, pairs: Pairs, histories: Ratings | None = None) -> RowScorer:
        """A function that scores some of these rows: one of `blocks_of(pairs)` at a time.

        Their users ask with their training rows, unless other `histories` are given.
        """
        n_items = max(len(self.items), int(pairs.items.max(initial=0)) + 1)
        known = self._histories
        if histories is not None or n_items > known.n_items:
            rows = self.ratings if histories is None else histories
            known = histories_of(rows, self.feedback, n_items)
        score = self.retrieval.score if self.stacker else self.retrieval.score_alone

        def scored(rows: Offsets | slice, ready: Mapping[str, Prediction]) -> ScoredBlock:
            theirs = {name: np.asarray(column)[rows] for name, column in ready.items()}
            queries, given = queries_for(pairs.take(rows), known, self._latest_time)
            given, item_filter = replace(given, shown=pairs), ItemFilter(self.feedback.allow_seen)
            retrieved = score(self._retrievers(theirs), queries, given, item_filter)
            return self._score(queries, retrieved, theirs, [*self.members])

        return scored

    def blocks_of(self, pairs: Pairs) -> Sequence[Offsets | slice]:
        """The rows to score at once. Even a few make two blocks, for two threads."""
        step = max(1, min(ROWS_AT_ONCE, -(-len(pairs) // 2)))
        blocks = [slice(start, start + step) for start in range(0, len(pairs), step)]
        if pairs.groups is not None:  # These are in order already, and no group may be cut.
            starts = run_starts(pairs.users, pairs.groups)
            ends = starts[np.searchsorted(starts, [rows.start for rows in blocks])]
            return [slice(*bounds) for bounds in pairwise(np.union1d(ends, [len(pairs)]))]
        if not self._retrievers({}):
            return blocks
        order = np.argsort(pairs.users, kind="stable")  # A retriever then reads each history once.
        return [order[rows] for rows in blocks]

    def estimate(self, pairs: Pairs, histories: Ratings | None = None) -> Floats:
        """The expected value of each row. They may be in any order, unless they are in groups."""
        out, score = np.empty(len(pairs), np.float32), self.row_scorer(pairs, histories)
        for rows in self.blocks_of(pairs):
            out[rows] = score(rows, {}).estimates
        return out.clip(*self.scale)

    def decide(self, pairs: Pairs, estimates: Floats) -> Floats:
        """What is submitted for rows with these expected values."""
        return _finite(self.output.decide(pairs, estimates, lambda p: self._histograms.lookup(p)))

    def lists(self, block: ScoredBlock, n: int, allowed: Mask | None = None) -> Top:
        """Each query's best `n` items. Scores are not clipped, so that the best do not tie."""
        if (own := block.retrieved.tops.get(self._sole_member or "")) is not None:
            best = Top(own.items[:, :n], own.normalised[:, :n])
        else:
            best = block.retrieved.candidates.best(block.estimates, n)
        # What fills a list up has no score of its own, and must not seem to beat what has.
        lowest = np.minimum(best.scores.min(axis=1, keepdims=True), 0)
        filled = self.filled(best.items, block.queries, allowed)
        return Top(filled, np.where(best.items >= 0, best.scores, lowest))

    def filled(self, lists: Codes, queries: Queries, allowed: Mask | None = None) -> Codes:
        """The lists, with any that are short filled up with the most popular training items."""
        return self._filter(allowed).filled(lists, queries, self._histories)

    def _filter(self, allowed: Mask | None) -> ItemFilter:
        return ItemFilter(self.feedback.allow_seen, self.allowed if allowed is None else allowed)

    def _retrievers(self, ready: Mapping[str, Prediction]) -> dict[str, Retriever | Top]:
        members = self.members | dict(ready)
        return {name: one for name, one in members.items() if isinstance(one, Retriever | Top)}

    def _score(
        self,
        queries: Queries,
        retrieved: Retrieved,
        ready: Mapping[str, Prediction],
        asked: list[str],
    ) -> ScoredBlock:
        made = {name: one for name, one in ready.items() if not isinstance(one, Top)}
        made |= retrieved.scores
        pairs, unclipped = retrieved.candidates.pairs, {}
        for name in sorted(asked, key=lambda name: name in self.inputs):
            if name not in made and isinstance(scorer := self.members[name], Scorer):
                rows = (
                    self._with_features(queries, retrieved, name, made)
                    if name in self.inputs
                    else pairs
                )
                unclipped[name] = scorer.estimate(rows)
                made[name] = unclipped[name].clip(*scorer.scale)
        if len(made) < len(self.members):
            made = dict.fromkeys(self.members, average([made[name] for name in asked])) | made
        if self.stacker:
            columns = np.column_stack([made[name] for name in self.members])
            estimates = self.stacker.estimate(columns, self._profiles.lookup(pairs))
        else:
            (estimates,) = (made | unclipped).values()
        return ScoredBlock(queries, retrieved, made, _finite(estimates))

    def _with_features(
        self, queries: Queries, retrieved: Retrieved, name: str, made: dict[str, Floats]
    ) -> Pairs:
        inputs, candidates = self.inputs[name], retrieved.candidates
        known_as = dict(zip(inputs, self.inputs_in_training.get(name, inputs), strict=True))
        read = {known_as[member]: made[member] for member in inputs}
        tops = {known_as[one]: top for one, top in retrieved.tops.items() if one in known_as}
        pairs = candidates.pairs.with_columns(rank_features(candidates, tops))
        candidates = replace(candidates, pairs=with_predictions(pairs, read))
        return candidates.pairs.with_columns(columns_from(self._features, queries, candidates))

    @property
    def _sole_member(self) -> str | None:
        """The member whose predictions are passed on as they are, if that is all that is done."""
        at = self.stacker.sole_member if self.stacker else 0
        return None if at is None else list(self.members)[at]

    @property
    def _sole_retriever(self) -> str | None:
        name, lists = self._sole_member, self.gives_lists
        return name if name and lists and isinstance(self.members[name], Retriever) else None

    @cached_property
    def _context_free(self) -> list[str]:
        context = dict(self.layout.context)
        readers = {name for name, one in self.members.items() if one.columns_read & context.keys()}
        return [name for name in self.members if not readers & {name, *self.inputs.get(name, ())}]

    @cached_property
    def _columns_read(self) -> frozenset[str]:
        if self.ratings.pairs.groups is not None:  # The re-ranker's features read them all.
            timed = [] if self.ratings.pairs.times is None else [TIME]
            return frozenset([*dict(self.layout.context), *timed] if self.inputs else [])
        members = self.members.values() if self.feedback.has_context else ()
        return frozenset(name for one in members for name in one.columns_read)

    @cached_property
    def _latest_time(self) -> float | None:
        return latest_time(self.ratings) if TIME in self._columns_read else None

    @cached_property
    def _histories(self) -> Histories:
        return histories_of(self.ratings, self.feedback, len(self.items))

    @cached_property
    def _features(self) -> list[Features]:
        return [source.fit(self.ratings) for source in self.feature_sources]

    @cached_property
    def _profiles(self) -> Profiles:
        return self.profiles or Profiles.of(self.ratings)

    @cached_property
    def _histograms(self) -> Histograms:
        assert self.output.probabilities
        return Histograms(self.ratings, self.output.probabilities.levels)


def with_predictions(pairs: Pairs, members: Mapping[str, Floats]) -> Pairs:
    """The rows with a column for each of these members' predictions, which a re-ranker reads."""
    return pairs.with_columns(
        {estimate_column(name): Column("estimate", values) for name, values in members.items()}
    )


def _finite(estimates: Floats) -> Floats:
    if not np.isfinite(estimates).all():  # Finite numbers in an edited file can still overflow.
        raise InputError("The model is damaged: its predictions are not finite.")
    return estimates
