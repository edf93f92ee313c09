"""A competition in memory: everything that its files say, with ids encoded."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from svdstack.features import archive
from svdstack.features.arrays import Layout, Spellings
from svdstack.features.columns import Column
from svdstack.features.digests import digest_of
from svdstack.features.holdouts import Target, hold_out_interactions
from svdstack.features.ids import IdMap
from svdstack.features.interactions import Audience, Implicit, Judged
from svdstack.features.negatives import Mixture, find_mixture, judge_among_negatives
from svdstack.features.ratings import Dataset, Floats, Pairs, Ratings, SideFeatures
from svdstack.features.resemblance import Timing
from svdstack.features.splits import Folds, Scheme, make_folds
from svdstack.features.tags import stored
from svdstack.io.list_submission import ListStyle, ListTemplate
from svdstack.io.submission import Scale, Template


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
    """In the order of the submission's rows."""
    test_ratings: Floats | None
    """For scoring only. None unless the test file has real answers."""
    template: Template | ListTemplate | None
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
    audience: Audience | None = None
    """Under a list metric. `test` is then None."""
    timing: Timing = "unknown"
    """When the test's interactions happened."""

    @property
    def whole_pairs(self) -> bool:
        """Whether a repeated pair's ratings must be held out together, as the test's are."""
        return self.has_repeats and not self.test_repeats

    @property
    def layout(self) -> Layout:
        """What a model of these ratings needs to read later rows, and to write levels, alike."""
        return Layout.of(self.ratings.pairs, self.column_names, self.spellings)

    def dataset(self, held_out: NDArray[np.bool_] | None = None) -> Dataset:
        """What a fit may see when the ratings marked in `held_out` are to be predicted."""
        ratings, looked_at = self.ratings, [self.history]
        if self.test_pairs and self.test is not None:
            looked_at.append(self.test)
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

    def make_folds(
        self, scheme: Scheme = "auto", n_folds: int = 5, seed: int = 0, *, probe: bool = False
    ) -> Folds:
        """Folds that resemble the test pairs."""
        pairs, whole = self.ratings.pairs, self.whole_pairs
        if self.implicit is None:
            return make_folds(
                pairs, self.test, scheme, n_folds, seed, probe=probe, whole_pairs=whole
            )
        asking = self.audience or self.test or pairs
        target = Target(asking.users, self.timing, self.mixture if self.test else None)
        whole = self.has_repeats and not self.implicit.allow_seen
        return hold_out_interactions(
            pairs, target, scheme, n_folds, seed, probe=probe, whole_pairs=whole
        )

    @cached_property
    def mixture(self) -> Mixture:
        """What the test pairs of interactions seem to be made of."""
        assert self.implicit is not None
        assert self.test is not None
        return find_mixture(self.test, self.ratings.pairs, self.implicit.positive_share)

    def judged(self, folds: Folds) -> Judged:
        """The rows on which predictions for given pairs are validated."""
        assert self.implicit is not None
        return judge_among_negatives(self.ratings, folds, self.mixture, self.implicit)

    @cached_property
    def ratings_digest(self) -> str:
        """Of the rated rows alone: their ids, order and ratings."""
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
        """Of everything that a fit may see."""
        history = self.dataset().history
        parts: list[Any] = [self.ratings_digest, self.ratings.pairs.times]
        parts += [history.users, history.items]
        for side in (self.user_features, self.item_features):
            parts.append(side and side.groups)
            if side:
                parts += [side.matrix.indptr, side.matrix.indices, side.matrix.data]
        ids = self.users.head(self.n_users), self.items.head(self.n_items)
        if self.implicit is not None:
            parts += [self.implicit.liked_from, self.implicit.allow_seen]
        return digest_of(*parts, *ids, self.test_pairs, *_context_parts(self.ratings.pairs))

    @cached_property
    def test_digest(self) -> str:
        """Of the test rows' ids, order and times. Runs that share it can be blended."""
        if self.audience is not None:
            return digest_of(IdMap(self.users.decode(self.audience.users)))
        if self.test is None:
            return digest_of(None)
        users, items = self.users.decode(self.test.users), self.items.decode(self.test.items)
        return digest_of(IdMap(users), IdMap(items), self.test.times)

    @cached_property
    def asked_digest(self) -> str:
        """Of all that the test rows tell a model: that, and their context."""
        context = _context_parts(self.test) if self.test else []
        return digest_of(self.test_digest, *context) if context else self.test_digest

    def save(self, path: Path) -> None:
        """Write everything, the template included, as arrays and JSON."""
        archive.write(path, self)

    @staticmethod
    def load(path: Path) -> Competition:
        rows = Pairs, Column, Ratings, SideFeatures, Implicit, Audience
        layouts = Scale, Template, ListStyle, ListTemplate
        return cast(Competition, archive.read(path, (Competition, *rows, *layouts)))


def _context_parts(pairs: Pairs) -> list[Any]:
    parts: list[Any] = []
    for name, column in pairs.context.items():
        parts += [name, column.kind]
        if isinstance(column.values, np.ndarray):
            parts.append(column.values)
        else:
            parts += [IdMap(column.values.categories), column.values.codes]
    return parts
