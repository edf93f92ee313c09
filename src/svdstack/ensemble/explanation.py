"""Why an item has its score for a user: the effect of each member, and of each of their items."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from svdstack.arrays import Codes, Doubles, Floats
from svdstack.data.candidates import Candidates, Top
from svdstack.data.ids import UNKNOWN
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.queries import Queries
from svdstack.ensemble.encoded import EncodedEnsemble, ScoredBlock
from svdstack.ensemble.retrieval import ROWS_AT_ONCE, PairScores
from svdstack.errors import InputError
from svdstack.io.estimator_input import id_column
from svdstack.io.formats import shown
from svdstack.io.schema.roles import TrainingInfo


def explain(model: EncodedEnsemble, user: Any, item: Any, known: TrainingInfo) -> pd.DataFrame:
    """The table of `Ensemble.explain`."""
    pair = _ExplainedPair(model, _code(user, "user", known), _code(item, "item", known))
    if model.gives_lists and not pair.may_be_listed:
        raise InputError(
            f"No list for user {shown(str(user))} holds item {shown(str(item))}: they have it "
            "already, or it is not among the run's --candidates."
        )
    baseline = pd.DataFrame({"name": [""], "value": [np.nan], "effect": [pair.with_only(())]})
    parts = {"baseline": baseline, "member": pair.members(), "item": pair.items()}
    tables = [
        part.assign(kind=kind).sort_values("effect", ascending=False, kind="stable")
        for kind, part in parts.items()
        if len(part)
    ]
    return pd.concat(tables, ignore_index=True)[["kind", "name", "value", "effect"]]


def _code(name: Any, side: str, known: TrainingInfo) -> int:
    if len(names := id_column(name, side, known)) != 1:
        raise InputError(f"Give one {side} to explain, not {len(names):,}.")
    if (code := int(known.ids(side).encode(names)[0])) == UNKNOWN:
        advice = " Give some of their rows to fold_in() first." if side == "user" else ""
        raise InputError(f"The model does not know {side} {shown(names[0])}.{advice}")
    return code


@dataclass(frozen=True, eq=False)
class _ExplainedPair:
    model: EncodedEnsemble
    user: int
    item: int

    @property
    def may_be_listed(self) -> bool:
        model = self.model
        is_barred = not model.feedback.allow_seen and self.item in self._whole.queries.seen.columns
        return not is_barred and (model.allowed is None or bool(model.allowed[self.item]))

    def members(self) -> pd.DataFrame:
        """What each member adds to those before it, as the mean of one order and its reverse.

        That is its Shapley value if members interact at most in pairs. Re-rankers come first, so
        what a member gives through one counts as that member's.
        """
        names, inputs = self.model.members_for_lists, self.model.inputs
        effects = dict.fromkeys(names, 0.0)
        for direction in (1, -1):
            order = sorted(names[::direction], key=lambda name: name not in inputs)
            scores = [self.with_only(order[:n]) for n in range(len(order) + 1)]
            for name, gain in zip(order, np.diff(scores), strict=True):
                effects[name] += gain / 2
        values = [float(self._whole.by_member[name][0]) for name in names]
        return pd.DataFrame({"name": names, "value": values, "effect": effects.values()})

    def with_only(self, members: Collection[str]) -> float:
        """The score if every other member gives the score that it would with no evidence."""
        model, whole, retrieved = self.model, self._whole, self._whole.retrieved
        neutral = {
            name: np.full(1, self._no_evidence(name), np.float32)
            for name in model.members_for_lists
            if name not in members
        }
        scores = {name: neutral.get(name, score) for name, score in retrieved.scores.items()}
        empty = Top(np.full((1, 1), -1, np.int32), np.zeros((1, 1), np.float32))
        tops = {name: empty if name in neutral else top for name, top in retrieved.tops.items()}
        ready = {name: whole.by_member[name] for name in members if name not in model.inputs}
        retrieved = replace(retrieved, scores=scores, tops=tops)
        block = model.score_retrieved(whole.queries, retrieved, ready | neutral)
        return float(block.estimates.astype(np.float64).clip(*model.scale)[0])

    def items(self) -> pd.DataFrame:
        """For each item of the history, by how much the score falls without it."""
        history, feedback = self._history, self.model.feedback
        are_ratings = feedback.implicit is None or feedback.implicit.liked_from is not None
        rows = history.interactions() if are_ratings else feedback.as_counts(history)
        by_item = pd.Series(rows.values, dtype=float).groupby(rows.pairs.items)
        values = by_item.mean() if are_ratings else by_item.sum()
        items, step = values.index.to_numpy(np.int32), max(1, ROWS_AT_ONCE // (len(history) + 1))
        effects = [self._losses(items[at : at + step]) for at in range(0, len(items), step)]
        names, effect = self.model.items.decode(items), np.concatenate([np.empty(0), *effects])
        return pd.DataFrame({"name": names, "value": values.to_numpy(), "effect": effect})

    def _losses(self, items: Codes) -> Doubles:
        """Ask with a copy of the history for each of these items, which lacks that one.

        The first copy is whole, since a user who is folded in differs from the trained one.
        """
        model, history = self.model, self._history
        copies, rows = np.nonzero(np.append(-1, items)[:, None] != history.pairs.items)
        codes, given = np.arange(len(items) + 1, dtype=np.int32), history.take(rows)
        codes += len(model.users)
        given = replace(given, pairs=replace(given.pairs, users=codes[copies]))
        if model.keeps_users:
            model = model.with_rows(Ratings.joined(model.ratings, given), given)
            queries = model.queries(codes)
        else:
            asking = np.full_like(codes, self.user)
            queries = replace(model.queries(codes, given), users=asking)
        scores = self._scored(model, queries).estimates.astype(np.float64)
        return np.asarray(scores[0] - scores[1:])

    def _scored(self, model: EncodedEnsemble, queries: Queries) -> ScoredBlock:
        pairs = Pairs(queries.users, np.full_like(queries.users, self.item), queries.times)
        return model.score_given(
            queries, Candidates(np.arange(len(queries) + 1), pairs, len(model.items))
        )

    def _no_evidence(self, member: str) -> float:
        model = self.model
        if member in self._whole.retrieved.scores:
            return 0.5 if isinstance(model.retrieval, PairScores) else 0.0
        return 0.0 if model.feedback.implicit and member in model.inputs else self._mean

    @cached_property
    def _mean(self) -> float:
        values: Floats = self.model.ratings.values
        return float(values.mean(dtype=np.float64))

    @cached_property
    def _whole(self) -> ScoredBlock:
        return self._scored(self.model, self.model.queries(np.array([self.user], np.int32)))

    @cached_property
    def _history(self) -> Ratings:
        return self.model.ratings.take(self.model.ratings.pairs.users == self.user)
