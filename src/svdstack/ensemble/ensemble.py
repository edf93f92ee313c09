"""A trained blend over raw ids: what a model file holds."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.arrays import Bounds, Codes, Floats
from svdstack.data import archive
from svdstack.data.columns import TIME, Column, estimate_column
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Layout, Pairs, Ratings
from svdstack.data.times import DAY, END, TEST_TIME, places_within, times_from_order
from svdstack.ensemble.class_probabilities import ClassProbabilities
from svdstack.ensemble.feedback import Change, check_scale, keys_of, latest, replacing
from svdstack.ensemble.members import Scorer, Top, average
from svdstack.ensemble.retrieval import SeenItems
from svdstack.ensemble.stacker import Stacker
from svdstack.errors import InputError
from svdstack.features.rating_statistics import Histograms, Profiles
from svdstack.features.tfidf import Vocabulary
from svdstack.io.context_checks import ALLOW_MISSING, NONE_REQUIRED, ColumnProfile, RequiredColumns
from svdstack.io.estimator_input import encode_new_ratings, encode_pairs, encode_users, mark_items
from svdstack.io.schema.roles import TrainingInfo
from svdstack.metrics.decision_rules import Decision, Mean
from svdstack.metrics.metric import Submits


def redacted(part: Any) -> Any:
    """`part` with each column and vocabulary in it redacted, whichever member holds it."""
    if isinstance(part, Column):
        return part.redacted()
    if isinstance(part, Vocabulary):
        return part.hashed()
    if isinstance(part, dict):
        return {name: redacted(value) for name, value in part.items()}
    if type(part) in (tuple, list):
        return type(part)(map(redacted, part))
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{f.name: redacted(getattr(part, f.name)) for f in fields(part)})
    return part


_PAIRS_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """Members and the stacker that weighs them, or one member alone.

    The training ratings come along: they give the meta-features, and say what a user has seen.
    """

    users: IdMap
    items: IdMap
    ratings: Ratings
    members: dict[str, Scorer]
    stacker: Stacker | None
    layout: Layout
    inputs: dict[str, tuple[str, ...]] | None = None
    """For each member that reads others' predictions, their names."""
    submits: Submits = "mean"
    decision: Decision = Mean()  # noqa: RUF009  The first release's pickles need a plain default.
    probabilities: ClassProbabilities | None = None
    profiles: Profiles | None = None
    """The meta-features, once fold-in has added ratings that the members' items know nothing of."""

    ranks_by: ClassVar[str] = "rating"
    """What `recommend` calls its third column."""

    def __repr__(self) -> str:
        size = f"{len(self.users)} users, {len(self.items)} items"
        return f"<{type(self).__name__} of {', '.join(self.members)}: {size}>"

    @property
    def scale(self) -> Bounds:
        """The lowest and the highest rating that is ever predicted."""
        return (self.stacker or next(iter(self.members.values()))).scale

    @property
    def needs_whole_users(self) -> bool:
        """Whether a row's prediction hangs on the same user's other rows."""
        return False

    @property
    def required_columns(self) -> tuple[str, ...]:
        """What `predict` needs besides the user and the item, by the names in training."""
        return self.required.names

    @cached_property
    def known(self) -> TrainingInfo:
        """What later rows are read by."""
        return TrainingInfo.of_model(self.users, self.items, self.layout, self.ratings.pairs)

    @cached_property
    def required(self) -> RequiredColumns:
        """The times and the context that some member reads."""
        read, context = self._columns_read, self.ratings.pairs.context
        time = (*self.layout.names[2:], "time")[0]
        return RequiredColumns(
            time if TIME in read and not self._has_only_order else None,
            {name: ColumnProfile.of(column) for name, column in context.items() if name in read},
        )

    def predict(self, X: Any, allow_missing_columns: bool = False) -> NDArray[np.float64]:
        """What the run would submit for rows of user, item, and any time and context.

        That is a rating, or under another metric a level or a probability. New ids get the
        cold-start rule. Rows without the `required_columns` are refused, unless
        `allow_missing_columns` accepts worse predictions.
        """
        required = NONE_REQUIRED if allow_missing_columns else self.required
        return self.predict_codes(encode_pairs(X, self.known, required))

    def predict_codes(self, pairs: Pairs) -> NDArray[np.float64]:
        """The same for pairs that are already encoded with `users` and `items`."""
        if self._has_only_order and TIME in self._columns_read:
            pairs = replace(pairs, times=np.full(len(pairs), TEST_TIME))
        out = np.empty(len(pairs))
        for rows in _blocks(pairs):
            estimates, odds = self._estimate(block := pairs.take(rows)).clip(*self.scale), None
            if self.probabilities:
                odds = self.probabilities(estimates, self._histograms.lookup(block))
            out[rows] = _finite(self.decision(estimates, odds))
        return out

    def recommend(
        self,
        users: Any = None,
        n: int = 10,
        items: Any = None,
        fallback: bool = False,
        allow_missing_columns: bool = False,
    ) -> pd.DataFrame:
        """The best `n` new items for one user, several, or all, and among `items` if given.

        The columns are user, item, and a rating or score. An unknown user is an error, or with
        `fallback` gets the list of a user with no history.

        Items are ranked as of the latest training time, by the members that read no context. A
        model with no such member refuses, unless `allow_missing_columns`.
        """
        blocks = self.recommend_in_blocks(users, n, items, fallback, allow_missing_columns)
        return pd.concat(blocks, ignore_index=True)

    def recommend_in_blocks(
        self,
        users: Any = None,
        n: int = 10,
        items: Any = None,
        fallback: bool = False,
        allow_missing_columns: bool = False,
    ) -> Iterator[pd.DataFrame]:
        """The rows of `recommend`, a few users at a time."""
        if not (self._context_free or allow_missing_columns):
            raise InputError(
                f"Every member of this model reads context ({', '.join(self.required.context)}), "
                "which an item has only once it is rated. Train a model with a member that reads "
                f"none, such as svdpp, or accept worse lists with {ALLOW_MISSING}."
            )
        if n < 1:
            raise InputError(f"The number of recommendations must be at least 1, not {n}.")
        names, codes = self.users.labels, np.arange(len(self.users), dtype=np.int32)
        if users is not None:
            names, codes = encode_users(users, self.known, fallback)
        allowed = None if items is None else mark_items(items, self.known)
        n, step = min(n, len(self.items)), self._users_at_once
        self._advise()
        for start in range(0, max(1, len(codes)), step):
            best, scores = self._best_items(codes[start : start + step], n, allowed)
            rows, ranks = np.nonzero(best >= 0)
            yield pd.DataFrame(
                {
                    "user": names[start + rows],
                    "item": self.items.decode(best[rows, ranks]),
                    self.ranks_by: scores[rows, ranks].astype(np.float64).clip(*self.scale),
                }
            )

    def similar_items(self, item: Any, n: int = 10) -> pd.DataFrame:
        """The `n` items that are most like this one, by the members' mean: item, similarity."""
        if n < 1:
            raise InputError(f"The number of similar items must be at least 1, not {n}.")
        (code,) = np.flatnonzero(mark_items([item], self.known))
        total, count = np.zeros(len(self.items)), 0
        for member in self.members.values():
            if (likeness := member.similar(int(code))) is not None:
                likeness = np.where(np.arange(len(likeness)) == code, 0, likeness)[: len(total)]
                if (most := likeness.max(initial=0)) > 0:
                    total[: len(likeness)] += likeness / most
                    count += 1
        best = np.argsort(-total, kind="stable")[:n].astype(np.int32)
        best = best[total[best] > 0]
        return pd.DataFrame(
            {"item": self.items.decode(best), "similarity": total[best] / max(count, 1)}
        )

    def user_factors(self, member: str | None = None) -> pd.DataFrame:
        """A row for each user's id: `bias`, and then the factors. A blend needs a `member`.

        With u and i a user's and an item's row, the member's prediction before clipping is
        `u["bias"] + i["bias"] + u[1:] @ i[1:]`. The mean rating is in the items' biases, and sums
        over what a user has touched are in their factors. Effects of time are left out.
        """
        return self._factors(member)[0]

    def item_factors(self, member: str | None = None) -> pd.DataFrame:
        """The same for items. `user_factors` has the formula."""
        return self._factors(member)[1]

    def fold_in(self, X: Any, y: Any = None) -> Self:
        """A blend that also knows these ratings' users, with no training. This one is unchanged.

        A known user moves only as far as the news takes them: a rating that the model has changes
        nothing, and another rating of the same pair replaces it. If the model was trained on
        repeated ratings, these are kept too. Ratings of unknown items say nothing to the model, and
        are passed over. Ratings beyond its scale are refused.
        """
        users, given = encode_new_ratings(X, y, self.known)
        given, old = self._checked(given).take(given.pairs.items != UNKNOWN), self.ratings
        if not len(given):
            raise InputError("The model knows none of the items in these ratings.")
        timed = not (given.pairs.times is None or old.pairs.times is None or self._has_only_order)
        given = replace(given, pairs=given.pairs.with_columns_of(old.pairs))
        added, removed = self._change(given, timed)
        if not (len(added) or removed.any()):
            return replace(self, users=users)
        ratings = Ratings.joined(old.take(~removed), added if timed else self._with_times(added))
        moved = np.union1d(added.pairs.users, old.pairs.users[removed])
        theirs = ratings.take(np.isin(ratings.pairs.users, moved))
        members = {name: self._fold_into(one, theirs, old) for name, one in self.members.items()}
        profiles = self._profiles.fold_in(theirs, old) if self.stacker else None
        return replace(self, users=users, ratings=ratings, members=members, profiles=profiles)

    def save(self, path: str | Path, *, force: bool = False) -> None:
        """Write a self-contained model file for `svdstack.load`. It holds no free text.

        It does hold the training rows, which may be private, so only its owner can read it. A file
        that is no model file is replaced only with `force`.
        """
        path = Path(path).expanduser()
        if path.is_dir() or any(parent.is_file() for parent in path.parents):
            raise InputError(f"{path} is a folder, or lies in a file. Give the name of a file.")
        if not force and path.exists() and path.stat().st_size and not archive.is_archive(path):
            raise InputError(
                f"{path} exists, and is no model file. Choose another path, or replace it with "
                "force=True."
            )
        self.write(path, private=True)

    def write(self, path: Path, *, private: bool = False) -> None:
        """`save` with no checks, for a run, which guards its outputs and knows its inputs."""
        archive.write(path, self.__getstate__(), private=private)

    def __getstate__(self) -> dict[str, Any]:
        return {part.name: redacted(getattr(self, part.name)) for part in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles also hold what was cached, which is worked out anew."""
        vars(self).update({f.name: state[f.name] for f in fields(self) if f.name in state})

    def _checked(self, given: Ratings) -> Ratings:
        check_scale(given.values, self.ratings.values)
        return given

    def _change(self, given: Ratings, timed: bool) -> Change:
        """What these rows add to the model's own, and which of those they replace."""
        if self._has_repeats:
            return replacing(given, self.ratings, timed)
        return replacing(latest(given), self.ratings, timed=False)

    def _with_times(self, rows: Ratings) -> Ratings:
        """Rows that came with no times. Under --in-order they follow their user's others."""
        if not self._has_only_order:
            return rows
        rows = rows.take(np.argsort(rows.pairs.users, kind="stable"))
        users, times = rows.pairs.users, np.empty(0)
        if len(users):
            later = self._latest_time + 1 + places_within(users)
            is_known = np.isin(users, self.ratings.pairs.users)
            times = np.where(is_known, later, times_from_order(users))
        return replace(rows, pairs=replace(rows.pairs, times=times))

    def _factors(self, member: str | None) -> list[pd.DataFrame]:
        some = np.zeros(1, np.int32)
        able = [name for name, one in self.members.items() if one.factors(some, some)]
        name = member or (able[0] if len(able) == 1 else None)
        if name is None or name not in able:
            choose = f"Give member= as one of {', '.join(able)}."
            raise InputError(choose if able else "This model has no factors.")
        sides = {"user": self.users, "item": self.items}
        tables = self.members[name].factors(
            *(np.arange(len(ids), dtype=np.int32) for ids in sides.values())
        )
        assert tables
        used = np.append(True, np.any(np.vstack(tables)[:, 1:], axis=0))  # not a row's padding
        names = ["bias", *(f"factor_{n}" for n in range(used.sum() - 1))]
        return [
            pd.DataFrame(table[:, used], ids.labels.rename(side), names)
            for table, (side, ids) in zip(tables, sides.items(), strict=True)
        ]

    def _fold_into(self, member: Scorer, new: Ratings, trained_on: Ratings) -> Scorer:
        return member.fold_in(new, trained_on)

    def _estimate(self, pairs: Pairs) -> Floats:
        """Expected ratings, before clipping."""
        if self.stacker is None:
            (member,) = self.members.values()
            return _finite(member.estimate(pairs))
        return self._stacked(pairs, {})

    def _stacked(self, pairs: Pairs, made: dict[str, Floats]) -> Floats:
        """`made` has the predictions of any members that need not be asked."""
        assert self.stacker
        inputs, made = self.inputs or {}, dict(made)
        for name in sorted(self.members.keys() - made.keys(), key=lambda name: name in inputs):
            told = {estimate_column(n): Column("estimate", made[n]) for n in inputs.get(name, ())}
            made[name] = self.members[name].predict(pairs.with_columns(told))
        predictions = np.column_stack([made[name] for name in self.members])
        return _finite(self.stacker.estimate(predictions, self._profiles.lookup(pairs)))

    @property
    def _users_at_once(self) -> int:
        return max(1, _PAIRS_AT_ONCE // len(self.items))

    def _advise(self) -> None:
        _say_once(
            "These lists go by predicted rating, which ignores what people choose. A run with "
            "--metric ndcg@10 --liked-from X makes far better ones."
        )

    def _best_items(self, users: Codes, n: int, allowed: NDArray[np.bool_] | None) -> Top:
        """Ranked before clipping, so that items above the top of the scale do not tie."""
        items = np.arange(len(self.items), dtype=np.int32)
        items = items if allowed is None else items[allowed]
        pairs = Pairs(np.repeat(users, len(items)), np.tile(items, len(users)))
        if TIME in self._columns_read:
            pairs = replace(pairs, times=np.full(len(pairs), self._latest_time))
        estimates = [self._without_context(pairs.take(at)) for at in _blocks(pairs) or [slice(0)]]
        scores = np.concatenate(estimates).reshape(len(users), len(items))
        scores[self._shelf.seen(users)[:, items].nonzero()] = -np.inf
        n = min(n, len(items))
        best = np.sort(np.argpartition(-scores, n - 1, axis=1)[:, :n], axis=1)
        order = np.argsort(-np.take_along_axis(scores, best, 1), axis=1, kind="stable")
        best = np.take_along_axis(best, order, 1)
        scores = np.take_along_axis(scores, best, 1)
        return Top(np.where(scores > -np.inf, items[best], -1), scores)

    def _without_context(self, pairs: Pairs) -> Floats:
        """The mean of the members that read no context stands in for each of the others."""
        if len(self._context_free) in (0, len(self.members)):
            return self._estimate(pairs)
        made = {name: self.members[name].predict(pairs) for name in self._context_free}
        return self._stacked(pairs, dict.fromkeys(self.members, average([*made.values()])) | made)

    @property
    def _context_free(self) -> list[str]:
        context, inputs = dict(self.layout.context), self.inputs or {}
        readers = {name for name, one in self.members.items() if one.columns_read & context.keys()}
        return [name for name in self.members if not readers & {name, *inputs.get(name, ())}]

    @cached_property
    def _columns_read(self) -> frozenset[str]:
        return frozenset(name for one in self.members.values() for name in one.columns_read)

    @cached_property
    def _latest_time(self) -> float:
        times = self.ratings.pairs.times
        return 0.0 if times is None else float(np.nanmax(times))

    @cached_property
    def _has_only_order(self) -> bool:
        """Whether the times were made from the rows' order (--in-order), and no file has any."""
        times = self.ratings.pairs.times
        if times is None or self.layout.names:
            return times is not None and len(self.layout.names) == 2
        return bool(np.any(times == END) and np.any(times % DAY) and self._latest_time < END + DAY)

    @cached_property
    def _has_repeats(self) -> bool:
        return pd.Index(keys_of(self.ratings)).has_duplicates

    @cached_property
    def _profiles(self) -> Profiles:
        return self.profiles or Profiles.of(self.ratings)

    @cached_property
    def _histograms(self) -> Histograms:
        assert self.probabilities
        return Histograms(self.ratings, self.probabilities.levels)

    @cached_property
    def _shelf(self) -> SeenItems:
        return SeenItems(self.ratings.pairs, len(self.items), allow_seen=False)


@cache
def _say_once(text: str) -> None:
    logging.getLogger("svdstack").warning(text)


def _finite(estimates: Floats) -> Floats:
    if not np.isfinite(estimates).all():  # Finite numbers in an edited file can still overflow.
        raise InputError("The model is damaged: its predictions are not finite.")
    return estimates


def _blocks(pairs: Pairs) -> list[slice]:
    return [slice(start, start + _PAIRS_AT_ONCE) for start in range(0, len(pairs), _PAIRS_AT_ONCE)]
