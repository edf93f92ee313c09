"""A trained recommender over raw ids: what a run builds, and what a model file holds."""

from __future__ import annotations

import io
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from svdstack.arrays import Doubles, Floats
from svdstack.data import archive
from svdstack.data.columns import TIME
from svdstack.data.interactions import Implicit, Pairs
from svdstack.data.queries import Queries
from svdstack.data.stored import PublicName, Sizes, require, shaped, stored, within
from svdstack.data.times import TEST_TIME
from svdstack.ensemble.encoded import EncodedEnsemble
from svdstack.ensemble.explanation import explain
from svdstack.ensemble.feedback import has_only_order, with_new_rows
from svdstack.ensemble.members import FactorTables, Retriever, Scorer
from svdstack.ensemble.redaction import redacted
from svdstack.ensemble.retrieval import AllItems, GroupScores
from svdstack.errors import InputError
from svdstack.io.candidates import GivenCandidates, read_candidates
from svdstack.io.context_checks import (
    ALLOW_MISSING,
    NONE_REQUIRED,
    ColumnCheck,
    ColumnProfile,
    RequiredColumns,
)
from svdstack.io.estimator_input import as_frame, encode_pairs, encode_users, mark_items, schema_of
from svdstack.io.histories import complete_histories
from svdstack.io.options import ReadOptions
from svdstack.io.schema.roles import Schema, TrainingInfo
from svdstack.metrics.metric import Submits

_FLOAT_MAX = float(np.finfo(np.float32).max)


@stored("Ensemble")
@dataclass(frozen=True, eq=False, repr=False)
class Ensemble(EncodedEnsemble):
    """Fitted members and the stacker that weighs them, or one member alone."""

    def __repr__(self) -> str:
        size = f"{len(self.users)} users, {len(self.items)} items"
        return f"<{type(self).__name__} of {', '.join(self.members)}: {size}>"

    @property
    def submits(self) -> Submits:
        return self.output.submits

    @property
    def implicit(self) -> Implicit | None:
        """The settings for implicit feedback, or None if the model predicts ratings."""
        return self.feedback.implicit

    @property
    def orders_groups(self) -> bool:
        """Whether it was trained to put given candidates in order."""
        return isinstance(self.retrieval, GroupScores)

    @property
    def needs_whole_users(self) -> bool:
        """Whether a row's prediction depends on the same user's other rows."""
        return self.output.positive_share is not None

    @property
    def required_columns(self) -> tuple[str, ...]:
        """What `predict` needs besides the user and the item, by the names in training."""
        return self.required.names

    @property
    def needs_text_model(self) -> bool:
        """Whether `predict` encodes text with sentence-transformers."""
        return any(column.text_model for column in self.ratings.pairs.context.values())

    @cached_property
    def known(self) -> TrainingInfo:
        """The training data's ids and layout, by which new rows are read."""
        known = TrainingInfo.of_model(self.users, self.items, self.layout, self.ratings.pairs)
        events = self.implicit.events if self.implicit else ()
        return replace(known, events=events, has_candidates=self.orders_groups)

    @cached_property
    def required(self) -> RequiredColumns:
        """The times and the context that some member reads."""
        read, context = self._columns_read, self.ratings.pairs.context
        return RequiredColumns(
            self.column_names[2] if TIME in read and not self._has_only_order else None,
            {name: ColumnProfile.of(column) for name, column in context.items() if name in read},
        )

    def predict(self, X: Any, allow_missing_columns: bool = False) -> Doubles:
        """What the run would submit for rows of user, item, and any time and context.

        That is a rating, or under another metric a level or a probability. New ids get the
        cold-start rule. Rows without the `required_columns` are refused, unless
        `allow_missing_columns` accepts worse predictions. A model that puts candidates in order
        gives the scores of `rank`, one for each candidate.
        """
        if self.orders_groups:
            given, scores = self.score_candidates(self._schema(X), None, allow_missing_columns)
            return scores[given.row_of_entry].astype(np.float64)
        required = NONE_REQUIRED if allow_missing_columns else self.required
        return self.predict_codes(encode_pairs(X, self.known, required))

    def rank(
        self, candidates: Any, history: Any = None, allow_missing_columns: bool = False
    ) -> pd.DataFrame:
        """Each group's candidates from the best down: group, user, item, rank and score.

        `candidates` is a table like the file of --candidates, and `history` like that of
        --test-history. Give a period's groups in one call, since what they show counts as shown.
        """
        if not self.orders_groups:
            raise InputError(
                "This model was not trained on --candidates. Use predict or recommend."
            )
        given, scores = self.score_candidates(
            self._schema(candidates), history, allow_missing_columns
        )
        return given.ranked(scores)

    def score_candidates(
        self, schema: Schema, history: Any, allow_missing_columns: bool
    ) -> tuple[GivenCandidates, Floats]:
        """Read a table of candidates, and score each distinct one."""
        given = read_candidates(schema, self.known, logged=self.ratings.pairs.groups is not None)
        check = ColumnCheck(NONE_REQUIRED if allow_missing_columns else self.required)
        rows, pairs, histories = given.entries, given.pairs, None
        context = {name: raw.take(given.entry_of_row) for name, raw in rows.context.items()}
        check.add(rows.times is not None, context, pairs.context)
        check.finish()
        if history is not None:
            known = replace(self.known, users=given.users, items=given.items)
            _, had = self.feedback.read(history, None, known, self.ratings)
            histories = complete_histories(had, pairs.users, self.ratings, known)
        return given, self.estimate(pairs, histories)

    def predict_codes(self, pairs: Pairs) -> Doubles:
        """`predict` for pairs that are already encoded with `users` and `items`."""
        if self._has_only_order and TIME in self._columns_read:
            pairs = replace(pairs, times=np.full(len(pairs), TEST_TIME))
        return self.decide(pairs, self.estimate(pairs)).astype(np.float64)

    def recommend(
        self,
        users: Any = None,
        n: int = 10,
        items: Any = None,
        fallback: bool = False,
        allow_missing_columns: bool = False,
        *,
        history: Any = None,
    ) -> pd.DataFrame:
        """The best `n` new items for one user, several, or all, and among `items` if given.

        The columns are user, item, and a rating or score. An unknown user is an error, or with
        `fallback` gets the list of a user with no history. Without `items`, any --candidates of
        the run still hold.

        `history` has rows of user or session, item and any time, in order. Its users are then the
        ones who get a list, each from their own rows and from any that they had in training.

        Items are ranked as of the latest training time, by the members that read no context. A
        model with no such member refuses, unless `allow_missing_columns`.
        """
        blocks = self.recommend_in_blocks(
            users, n, items, fallback, allow_missing_columns, history=history
        )
        return pd.concat(blocks, ignore_index=True)

    def recommend_in_blocks(
        self,
        users: Any = None,
        n: int = 10,
        items: Any = None,
        fallback: bool = False,
        allow_missing_columns: bool = False,
        *,
        history: Any = None,
    ) -> Iterator[pd.DataFrame]:
        """The rows of `recommend`, a few users at a time."""
        self._check_needs_no_context(allow_missing_columns)
        if n < 1:
            raise InputError(f"The number of recommendations must be at least 1, not {n}.")
        model, names, queries = self._asked(users, fallback, history)
        allowed = None if items is None else mark_items(items, self.known)
        if self.feedback.advice_on_lists:
            _say_once(self.feedback.advice_on_lists)
        n, model = min(n, len(self.items)), model._for_lists
        n_allowed = len(self.items) if allowed is None else int(allowed.sum())
        for block in queries.blocks(self.retrieval.queries_at_once(n, n_allowed)):
            best = model.lists(model.score_queries(queries.take(block), n, allowed), n, allowed)
            rows, ranks = np.nonzero(best.items >= 0)
            scores = best.scores[rows, ranks].astype(np.float64).clip(*self.scale)
            yield pd.DataFrame(
                {
                    "user": names[block.start + rows],
                    "item": self.items.decode(best.items[rows, ranks]),
                    self.feedback.score_name: scores,
                }
            )

    def explain(self, user: Any, item: Any, allow_missing_columns: bool = False) -> pd.DataFrame:
        """Why `recommend` gives this item its score or rating: kind, name, value and effect.

        The effects of the kinds `baseline` and `member` add up to that score. A member's value is
        its own score. Then each `item` of the user's has their rating or count of it, and as its
        effect by how much the score would fall if they had not had it.
        """
        if self.orders_groups:
            raise InputError("This model scores whole groups, so it cannot explain one pair.")
        self._check_needs_no_context(allow_missing_columns)
        return explain(self._for_lists, user, item, self.known)

    def similar_items(self, item: Any, n: int = 10) -> pd.DataFrame:
        """The `n` items that are most like this one, by the members' mean: item, similarity."""
        if n < 1:
            raise InputError(f"The number of similar items must be at least 1, not {n}.")
        (code,) = np.flatnonzero(mark_items([item], self.known))
        total, count = np.zeros(len(self.items)), 0
        for member in self.members.values():
            if (alike := member.similar(int(code))) is not None:
                alike = np.where(np.arange(len(alike)) == code, 0, alike)[: len(total)]
                if (most := alike.max(initial=0)) > 0:
                    total[: len(alike)] += alike / most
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
        """A row for each item's id: `bias`, and then the factors. See `user_factors`."""
        return self._factors(member)[1]

    def fold_in(self, X: Any, y: Any = None) -> Self:
        """A model that also knows these rows' users, with no training. This one is unchanged.

        For ratings, one that the model has changes nothing, and another rating of the same pair
        replaces it, unless the model was trained on repeated ratings. Ratings beyond its scale are
        refused. Rows with unknown items are ignored.

        Interactions with no counts are one positive each, and are added to the user's history,
        except those that the model has: it knows them by their times, or with no times by the
        whole history being given again.
        """
        old = self.ratings
        users, given = self.feedback.read(X, y, self.known, old)
        ratings, changed = with_new_rows(old, given, self.feedback, self._has_only_order)
        return replace(self.with_rows(ratings, changed) if len(changed) else self, users=users)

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
        archive.write(path, redacted(self.pruned()), private=private, compact=True)

    def __reduce__(self) -> tuple[PublicName, tuple[bytes]]:
        """A pickle holds the model file's bytes, so it opens wherever that file would."""
        archive.write_to(file := io.BytesIO(), redacted(self.pruned()), compact=True)
        return PublicName("load"), (file.getvalue(),)

    def check(self, sizes: Sizes) -> None:
        for ids in (self.users, self.items):
            require(not ids.labels.hasnans, "an id is missing")
            require(ids.labels.is_unique, "an id is given twice")
        shaped("the allowed items", (len(self.items),), self.allowed)
        require(len(self.members) == 1 or self.stacker, "the members have no stacker")
        scorers = [one for one in self.members.values() if isinstance(one, Scorer)]
        retrieves = len(scorers) < len(self.members)
        require(retrieves != isinstance(self.retrieval, AllItems), "no member retrieves")
        for part in filter(None, [self.stacker, *scorers]):
            require(part.scale[0] <= part.scale[1], "a rating scale is upside down")
            within("the ends of a scale", -_FLOAT_MAX, _FLOAT_MAX, part.scale)
        self.predict_codes(self.ratings.pairs.take(slice(1)))  # Do the parts fit together?

    def _check_needs_no_context(self, allow_missing_columns: bool) -> None:
        if not (self._context_free or allow_missing_columns):
            raise InputError(
                f"Every member of this model reads context ({', '.join(self.required.context)}), "
                "which an item has only once it is rated. Train a model with a member that reads "
                f"none, such as svdpp, or accept worse lists with {ALLOW_MISSING}."
            )

    def _schema(self, candidates: Any) -> Schema:
        options = ReadOptions(implicit=True, ignore_times=self.layout.moment is None)
        return schema_of(as_frame(candidates, self.layout.names), "test", options, self.known)

    def _asked(self, users: Any, fallback: bool, history: Any) -> tuple[Self, pd.Index, Queries]:
        """The model to use, with any history folded in; the users' ids; and their queries."""
        if history is None:
            names, codes = self.users.labels, np.arange(len(self.users), dtype=np.int32)
            if users is not None:
                names, codes = encode_users(users, self.known, fallback)
            return self, names, self.queries(codes)
        if users is not None:
            raise InputError("A history names its own users. Give it, or the users, and not both.")
        ids, given = self.feedback.read(history, None, self.known, self.ratings)
        codes = pd.unique(given.pairs.users)
        if self.keeps_users:
            folded = self.fold_in(history)
            return folded, ids.decode(codes), folded.queries(codes)
        rows = complete_histories(given, codes, self.ratings, self.known)
        return self, ids.decode(codes), self.queries(codes, rows)

    def _factors(self, member: str | None) -> list[pd.DataFrame]:
        able = [name for name in self.members if self._factor_tables(name, 1, 1)]
        name = member or (able[0] if len(able) == 1 else None)
        tables = name in able and self._factor_tables(name, len(self.users), len(self.items))
        if not tables:
            choose = f"Give member= as one of {', '.join(able)}."
            raise InputError(choose if able else "This model has no factors.")
        used = np.append(True, np.any(np.vstack(tables)[:, 1:], axis=0))  # not a row's padding
        names = ["bias", *(f"factor_{n}" for n in range(used.sum() - 1))]
        sides = self.users.labels.rename("user"), self.items.labels.rename("item")
        return [pd.DataFrame(t[:, used], ids, names) for t, ids in zip(tables, sides, strict=True)]

    def _factor_tables(self, name: str, n_users: int, n_items: int) -> FactorTables | None:
        users, items = np.arange(n_users, dtype=np.int32), np.arange(n_items, dtype=np.int32)
        if isinstance(member := self.members[name], Retriever):
            return member.factors(self.queries(users), items)
        return member.factors(users, items) if isinstance(member, Scorer) else None

    @cached_property
    def _for_lists(self) -> Ensemble:
        """Itself, or if its lists are one retriever's own, a model that asks only that one."""
        if name := self._sole_retriever:
            return replace(self, members={name: self.members[name]}, stacker=None, inputs={})
        return self

    @cached_property
    def _has_only_order(self) -> bool:
        return has_only_order(self.ratings, self.layout)


@cache
def _say_once(text: str) -> None:
    logging.getLogger("svdstack").warning(text)
