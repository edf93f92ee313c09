"""A competition in memory: everything that its files say, with ids encoded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Mask
from svdstack.data.columns import Column
from svdstack.data.digests import digest_of
from svdstack.data.frames import Decoder
from svdstack.data.ids import IdMap
from svdstack.data.interactions import (
    Dataset,
    Implicit,
    Layout,
    Pairs,
    Ratings,
    SideFeatures,
    Spellings,
    TargetUsers,
    TestGroups,
)
from svdstack.data.resemblance import Timing
from svdstack.data.stored import stored
from svdstack.fingerprints import digest
from svdstack.io.submission import RatingTemplate
from svdstack.io.submission.lists import ListTemplate
from svdstack.io.submission.orders import OrderTemplate


@stored("Competition")
@dataclass(frozen=True, eq=False)
class Competition:
    users: IdMap
    items: IdMap
    """Ids with ratings first, then those of the history and the features, test-only ids last."""
    ratings: Ratings
    history: Pairs
    user_features: SideFeatures | None
    item_features: SideFeatures | None
    test: Pairs | None
    """The test pairs, in the order of the submission's rows."""
    test_ratings: Floats | None
    """The test's true ratings, if its file has them. Only scoring reads them."""
    template: RatingTemplate | ListTemplate | OrderTemplate | None
    test_pairs: bool
    """Whether pairs that are to be predicted count as looked at. Never for interactions."""
    notes: tuple[str, ...]
    cold_rows: int
    """Test rows whose user or item has no rating."""
    n_users: int
    n_items: int
    """How many ids a fit sees: without `test_pairs`, not the test-only ones."""
    has_repeats: bool = False
    """Whether some pair has several ratings."""
    test_repeats: bool = False
    """Whether the test pairs, too, repeat training pairs."""
    column_names: tuple[str, ...] = ()
    """The training file's names for the user, the item and any time."""
    spellings: Spellings = ()
    implicit: Implicit | None = None
    """None if the ratings themselves are to be predicted."""
    target_users: TargetUsers | None = None
    """The users who get lists, under a list metric. `test` is then None."""
    timing: Timing = "unknown"
    """When the test's interactions happened."""
    n_history: int = 0
    """How many rows at the end of `ratings` are the history file's, and never held out."""
    time_format: str = ""
    held_out_with: Codes | None = None
    """For each row, the row whose fold it shares. Set if only some repeats may be split up."""
    ties_in_order: bool = False
    numbered_lines: bool = False
    event_column: str = ""
    allowed: Mask | None = None
    """Marks the only items that a list may hold, if --candidates names them."""
    file_order: Codes | None = None
    """The training files' rows in their own order, if `ratings` has them in another."""
    groups: TestGroups | None = None
    """If the `test` pairs are candidates to put in order. Each is then there once, in its group."""
    item_titles: pd.Categorical | None = None
    """From the items' side table, by code, for the report. Later codes have none."""

    @cached_property
    def orders_only_for_new_users(self) -> bool:
        """Whether no user who has candidates has any history."""
        if not (self.groups and self.test) or self.groups.histories is not None:
            return False
        return not np.isin(self.test.users, self.ratings.pairs.users).any()

    @cached_property
    def allows_only_new_items(self) -> bool:
        return self.allowed is not None and not self.allowed[self.ratings.pairs.items].any()

    @property
    def whole_pairs(self) -> bool:
        """Whether a repeated pair's ratings must be held out together, as the test's are."""
        return self.has_repeats and not self.test_repeats

    @property
    def layout(self) -> Layout:
        """The training file's layout, by which a model reads new rows and writes levels."""
        layout = Layout.of(self.ratings.pairs, self.column_names, self.spellings, self.time_format)
        return replace(
            layout,
            ties_in_order=self.ties_in_order,
            numbered_lines=self.numbered_lines,
            event=self.event_column,
            group=self.groups.column if self.groups else "",
        )

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.users, self.items, self.implicit.events if self.implicit else ())

    def dataset(self, held_out: NDArray[np.bool_] | None = None) -> Dataset:
        """What a fit may see when the ratings marked in `held_out` are to be predicted."""
        ratings, looked_at = self.ratings, [self.history]
        if self.test_pairs and self.test is not None:
            looked_at.append(self._sorted_test)
        if held_out is not None and held_out.any():
            ratings = ratings.take(~held_out)
            if self.test_pairs:
                looked_at.append(self.ratings.pairs.take(held_out))
        history = Pairs.joined(*looked_at) if len(looked_at) > 1 else self.history
        return Dataset(
            ratings,
            self.n_users,
            self.n_items,
            history,
            self.user_features,
            self.item_features,
            self.ratings.pairs,
        )

    def without_history(self) -> Competition:
        """A copy with the training file's interactions in `ratings`, and the rest in `history`."""
        if not self.n_history:
            return self
        n_own = len(self.ratings) - self.n_history
        own, rest = self.ratings.take(slice(n_own)), self.ratings.pairs.take(slice(n_own, None))
        return replace(self, ratings=own, history=rest, n_history=0)

    def with_items_of(self, others: Iterable[Competition]) -> Competition:
        """A copy with the further items that these competitions' lists may hold, after its own.

        Side tables add items, so competitions with the same rows can differ in them.
        """
        if not isinstance(self.template, ListTemplate):
            return self
        items = self.items
        for other in others:
            items = items.extend(other.items.labels)[0]
        if len(items) == len(self.items):
            return self
        template = replace(self.template, items=items.texts())
        allowed = self.allowed
        if allowed is not None:
            allowed = np.pad(allowed, (0, len(items) - len(allowed)))
        return replace(self, items=items, n_items=len(items), template=template, allowed=allowed)

    @cached_property
    def _sorted_test(self) -> Pairs:
        """The test pairs, sorted so that no fit depends on their order, even by rounding."""
        assert self.test is not None
        return self.test.take(np.lexsort((self.test.items, self.test.users)))

    @property
    def digests(self) -> dict[str, str]:
        named = {"ratings": self.ratings_digest, "data": self.fit_digest, "test": self.test_digest}
        return named | ({"positives": digest(repr(self.implicit))} if self.implicit else {})

    @cached_property
    def ratings_digest(self) -> str:
        """A hash of the rated rows alone: their ids, order and ratings."""
        pairs = self.ratings.pairs
        return digest_of(
            self.users.head(pairs.users.max() + 1),
            self.items.head(pairs.items.max() + 1),
            pairs.users,
            pairs.items,
            self.ratings.values,
        )

    @cached_property
    def fit_digest(self) -> str:
        """A hash of everything that a fit may see."""
        history = self.history
        if self.test_pairs and self.test is not None:
            history = Pairs.joined(history, self.test)
        parts: list[Any] = [self.ratings_digest, self.ratings.pairs.times]
        parts += [history.users, history.items]
        for side in (self.user_features, self.item_features):
            parts.append(side and side.groups)
            if side:
                parts += [side.matrix.indptr, side.matrix.indices, side.matrix.data]
                parts += [part for column in side.columns for part in _column_parts(column)]
        ids = self.users.head(self.n_users), self.items.head(self.n_items)
        if self.implicit is not None:
            parts += [self.implicit.liked_from, self.implicit.allow_seen]
            parts += [self.n_history] if self.n_history else []
            parts += self.implicit.events
        return digest_of(*parts, *ids, self.test_pairs, *_context_parts(self.ratings.pairs))

    @cached_property
    def test_digest(self) -> str:
        """A hash of the test rows' ids, order and times. Runs that share it can be blended."""
        if self.target_users is not None:
            targets, given = self.target_users.users, _history_parts(self.target_users.histories)
            only = [] if self.allowed is None else [IdMap(self.items.labels[self.allowed])]
            return digest_of(IdMap(self.users.decode(targets)), *given, *only)
        if self.test is None:
            return digest_of(None)
        users, items = self.users.decode(self.test.users), self.items.decode(self.test.items)
        more: list[Any] = []
        if self.groups:
            more = [self.groups.ids, self.test.groups, self.groups.visible]
            more += _history_parts(self.groups.histories)
        return digest_of(IdMap(users), IdMap(items), self.test.times, *more)

    @cached_property
    def test_and_context_digest(self) -> str:
        """A hash of `test_digest` and the test rows' context."""
        context = _context_parts(self.test) if self.test else []
        return digest_of(self.test_digest, *context) if context else self.test_digest

    @cached_property
    def answers_digest(self) -> str:
        """A hash of the test's answers, which only scoring sees."""
        targets = self.target_users or self.groups
        if targets and targets.answers:
            return digest_of(targets.answers.users, targets.answers.items, targets.grades)
        return digest_of(self.test_ratings)


def _history_parts(rows: Ratings | None) -> list[Any]:
    if rows is None:
        return []
    return [rows.pairs.users, rows.pairs.items, rows.pairs.times, rows.values]


def _context_parts(pairs: Pairs) -> list[Any]:
    parts: list[Any] = []
    for name, column in pairs.context.items():
        parts += [name, *_column_parts(column)]
    return parts


def _column_parts(column: Column) -> list[Any]:
    if isinstance(column.values, np.ndarray):
        return [column.kind, column.values]
    encoded = [column.text_model.name, column.vectors] if column.text_model else []
    return [column.kind, IdMap(column.values.categories), column.values.codes, *encoded]
