"""A trained blend over raw ids: what a model file holds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.errors import InputError
from svdstack.features import archive
from svdstack.features.arrays import Layout
from svdstack.features.columns import Column, estimate_column
from svdstack.features.crosses import ITEM, USER, Keyring
from svdstack.features.histograms import Histograms
from svdstack.features.ids import Codes, IdMap
from svdstack.features.meta import Profiles
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.files.arrays import encode_new_ratings, encode_pairs, encode_users
from svdstack.metrics.decisions import Decision, Mean
from svdstack.metrics.metric import Submits
from svdstack.models.chances import Chances
from svdstack.models.stacking import Stacker
from svdstack.models.trained.fitted import Bounds, Fitted

_PAIRS_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False, repr=False)
class Blend:
    """Members and the stacker that weighs them, or one member alone.

    The training ratings come along: they give the meta-features, and say what a user has seen.
    """

    users: IdMap
    items: IdMap
    ratings: Ratings
    members: dict[str, Fitted]
    stacker: Stacker | None
    layout: Layout
    inputs: dict[str, tuple[str, ...]] | None = None
    """For each member that reads others' predictions, their names."""
    submits: Submits = "mean"
    decision: Decision = Mean()  # noqa: RUF009  The first release's pickles need a plain default.
    chances: Chances | None = None
    profiles: Profiles | None = None
    """The meta-features, once fold-in has added ratings that the members' items know nothing of."""

    def __repr__(self) -> str:
        size = f"{len(self.users)} users, {len(self.items)} items"
        return f"<Blend of {', '.join(self.members)}: {size}>"

    @property
    def scale(self) -> Bounds:
        """The lowest and the highest rating that is ever predicted."""
        return (self.stacker or next(iter(self.members.values()))).scale

    def predict(self, X: Any) -> NDArray[np.float64]:
        """What the run would submit for rows of user, item, and any time and context.

        That is a rating, or under another metric a level or a probability. New ids get the
        cold-start rule.
        """
        return self.predict_codes(encode_pairs(X, self.layout, self.users, self.items))

    def predict_codes(self, pairs: Pairs) -> NDArray[np.float64]:
        """The same for pairs that are already encoded with `users` and `items`."""
        out = np.empty(len(pairs))
        for rows in _blocks(pairs):
            estimates, odds = self._estimate(block := pairs.take(rows)).clip(*self.scale), None
            if self.chances:
                odds = self.chances(estimates, self._histograms.lookup(block))
            out[rows] = self.decision(estimates, odds)
        return out

    def recommend(self, users: Any = None, n: int = 10) -> pd.DataFrame:
        """The best `n` unrated items for one user, several, or all: columns user, item, rating."""
        return pd.concat(self.recommend_in_blocks(users, n), ignore_index=True)

    def recommend_in_blocks(self, users: Any = None, n: int = 10) -> Iterator[pd.DataFrame]:
        """The rows of `recommend`, a few users at a time."""
        if n < 1:
            raise InputError(f"The number of recommendations must be at least 1, not {n}.")
        everybody, n_items = np.arange(len(self.users), dtype=np.int32), len(self.items)
        codes = everybody if users is None else encode_users(users, self.users)
        n, step = min(n, n_items), max(1, _PAIRS_AT_ONCE // n_items)
        for start in range(0, max(1, len(codes)), step):
            block = codes[start : start + step]
            items, scores = self._best_items(block, n)
            rows, ranks = np.nonzero(scores > -np.inf)
            yield pd.DataFrame(
                {
                    "user": self.users.decode(block[rows]),
                    "item": self.items.decode(items[rows, ranks]),
                    "rating": scores[rows, ranks].astype(np.float64).clip(*self.scale),
                }
            )

    def fold_in(self, X: Any, y: Any) -> Blend:
        """A blend that also knows these ratings' users, with no training. This one is unchanged.

        A known user moves only as far as the news takes them: a rating that the model has changes
        nothing, and another rating of the same pair replaces it. Ratings of unknown items say
        nothing to the model, and are passed over.
        """
        users, given = encode_new_ratings(X, y, self.layout, self.users, self.items)
        old = self.ratings
        news = _news(replace(given, pairs=given.pairs.with_columns_of(old.pairs)), old)
        if not len(news):
            return replace(self, users=users)
        ratings = Ratings.joined(old.take(~np.isin(_keys(old), _keys(news))), news)
        theirs = ratings.take(np.isin(ratings.pairs.users, news.pairs.users))
        members = {name: member.fold_in(theirs, old) for name, member in self.members.items()}
        profiles = self._profiles.fold_in(theirs, old) if self.stacker else None
        return replace(self, users=users, ratings=ratings, members=members, profiles=profiles)

    def save(self, path: str | Path) -> None:
        """Write a self-contained model file for `svdstack.load`."""
        archive.write(Path(path), {part.name: getattr(self, part.name) for part in fields(self)})

    def _estimate(self, pairs: Pairs) -> Floats:
        """Expected ratings, before clipping."""
        if self.stacker is None:
            (member,) = self.members.values()
            out = member.estimate(pairs)
        else:
            inputs, made = self.inputs or {}, dict[str, Floats]()
            for name in sorted(self.members, key=lambda name: name in inputs):
                told = {
                    estimate_column(n): Column("estimate", made[n]) for n in inputs.get(name, ())
                }
                made[name] = self.members[name].predict(pairs.with_columns(told))
            predictions = np.column_stack([made[name] for name in self.members])
            out = self.stacker.estimate(predictions, self._profiles.lookup(pairs))
        if not np.isfinite(out).all():  # Finite numbers in an edited file can still overflow.
            raise InputError("The model is damaged: its predictions are not finite.")
        return out

    def _best_items(self, users: Codes, n: int) -> tuple[Codes, Floats]:
        """Ranked before clipping, so that items above the top of the scale do not tie."""
        items = np.arange(len(self.items), dtype=np.int32)
        pairs = Pairs(np.repeat(users, len(items)), np.tile(items, len(users)))
        estimates = [self._estimate(pairs.take(rows)) for rows in _blocks(pairs) or [slice(0)]]
        scores = np.concatenate(estimates).reshape(len(users), len(items))
        scores[self._seen[users].nonzero()] = -np.inf
        best = np.sort(np.argpartition(-scores, n - 1, axis=1)[:, :n], axis=1)
        order = np.argsort(-np.take_along_axis(scores, best, 1), axis=1, kind="stable")
        best = np.take_along_axis(best, order, 1)
        return best.astype(np.int32), np.take_along_axis(scores, best, 1)

    @cached_property
    def _profiles(self) -> Profiles:
        return self.profiles or Profiles.of(self.ratings)

    @cached_property
    def _histograms(self) -> Histograms:
        assert self.chances
        return Histograms(self.ratings, self.chances.levels)

    @cached_property
    def _seen(self) -> csr_array:
        pairs, shape = self.ratings.pairs, (len(self.users), len(self.items))
        return csr_array((np.ones(len(pairs), bool), (pairs.users, pairs.items)), shape=shape)


def _keys(ratings: Ratings) -> NDArray[np.int64]:
    """One number for each pair in each context."""
    return Keyring(ratings.pairs).of((USER, ITEM, *ratings.pairs.context))


def _news(given: Ratings, old: Ratings) -> Ratings:
    """The last rating given for each pair, unless `old` already has it."""
    given = given.take(~pd.Index(_keys(given)).duplicated(keep="last"))
    old = old.take(np.isin(old.pairs.users, given.pairs.users))
    asked, had = (pd.MultiIndex.from_arrays([_keys(part), part.values]) for part in (given, old))
    return given.take(~asked.isin(had))


def _blocks(pairs: Pairs) -> list[slice]:
    return [slice(start, start + _PAIRS_AT_ONCE) for start in range(0, len(pairs), _PAIRS_AT_ONCE)]
