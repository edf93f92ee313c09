"""A competition in memory: everything that its files say, with ids encoded."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats
from svdstack.data import archive
from svdstack.data.columns import Column
from svdstack.data.digests import digest_of
from svdstack.data.ids import IdMap
from svdstack.data.interactions import (
    Dataset,
    Implicit,
    Layout,
    Mixture,
    Pairs,
    Ratings,
    SampledPairs,
    SideFeatures,
    Spellings,
    TargetUsers,
)
from svdstack.data.resemblance import Timing
from svdstack.data.stored import stored
from svdstack.io.submission import RatingScale, RatingTemplate
from svdstack.io.submission.earlier_releases import OldListStyle, OldListTemplate, OldTemplate
from svdstack.io.submission.lists import ListStyle, ListTemplate
from svdstack.io.writing import Template
from svdstack.splitting.folds import BY_TIME, TRAIN_ONLY, Folds, Scheme
from svdstack.splitting.negative_sampling import (
    find_mixture,
    held_out_positives,
    refine_mixture,
    sample_negatives,
)
from svdstack.splitting.splitters import (
    TestDescription,
    split_interactions,
    split_ratings,
    users_to_score,
)

_NEARLY_ALL = 0.95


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
    template: RatingTemplate | ListTemplate | None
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
    """Under a list metric. `test` is then None."""
    timing: Timing = "unknown"
    """When the test's interactions happened."""
    n_history: int = 0
    """Of interactions: the last so many rows of `ratings` are history, and never held out."""
    time_format: str = ""
    held_out_with: Codes | None = None
    """Where test pairs repeat training pairs, but not every row may: whose fold each shares."""

    @property
    def whole_pairs(self) -> bool:
        """Whether a repeated pair's ratings must be held out together, as the test's are."""
        return self.has_repeats and not self.test_repeats

    @property
    def layout(self) -> Layout:
        """What a model of these ratings needs to read later rows, and to write levels, alike."""
        return Layout.of(self.ratings.pairs, self.column_names, self.spellings, self.time_format)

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

    def make_folds(
        self, scheme: Scheme = "auto", n_folds: int = 5, seed: int = 0, *, probe: bool = False
    ) -> Folds:
        """Folds that resemble the test pairs."""
        pairs, whole = self.ratings.pairs, self.whole_pairs
        if self.implicit is None:
            folds = split_ratings(
                pairs, self.test, scheme, n_folds, seed, probe=probe, whole_pairs=whole
            )
            if self.held_out_with is None or folds.scheme in BY_TIME:
                return folds
            return replace(folds, assignment=folds.assignment[self.held_out_with])
        whole = self.has_repeats and not self.implicit.allow_seen
        pairs = self.without_history().ratings.pairs
        return self.completed(
            split_interactions(
                pairs, self._target, scheme, n_folds, seed, probe=probe, whole_pairs=whole
            )
        )

    def without_history(self) -> Competition:
        """With only the training file's interactions in `ratings`, and the rest in `history`."""
        if not self.n_history:
            return self
        n_own = len(self.ratings) - self.n_history
        own, rest = self.ratings.take(slice(n_own)), self.ratings.pairs.take(slice(n_own, None))
        return replace(self, ratings=own, history=rest, n_history=0)

    def completed(self, folds: Folds) -> Folds:
        """Folds of `without_history()`, extended to all rows and with what is scored in them."""
        if self.implicit is None:
            return folds
        never = np.full(self.n_history, TRAIN_ONLY, np.int8)
        folds = replace(folds, assignment=np.append(folds.assignment, never))
        if self.test is not None:
            return replace(folds, mixture=self.mixture if self.mixture.how else None)
        if not isinstance(self.template, ListTemplate):
            return folds
        each, users = range(folds.n_folds), self.ratings.pairs.users
        found = [np.unique(self.positives(folds, fold).users) for fold in each]
        known = [np.unique(users[~self.hidden(folds, fold)]) for fold in each]
        scored, said = users_to_score(found, known, self._target, self.template.length)
        return replace(folds, scored_users=scored, reason=folds.reason + said)

    def with_items(self, items: IdMap) -> Competition:
        """For lists: with a catalogue that begins with its own, and goes on."""
        assert isinstance(self.template, ListTemplate)
        template = replace(self.template, items=pa.array(items.labels.tolist(), pa.string()))
        return replace(self, items=items, n_items=len(items), template=template)

    def hidden(self, folds: Folds, fold: int) -> NDArray[np.bool_]:
        """The rows that a fold's fits do not see: its own, and any history from their period."""
        hidden, pairs = folds.held_out(fold), self.ratings.pairs
        if self.n_history and folds.scheme in BY_TIME and pairs.times is not None:
            starts = np.full(pairs.users.max() + 1, np.inf)
            np.minimum.at(starts, pairs.users[hidden], pairs.times[hidden])
            rest = slice(-self.n_history, None)
            start = starts.min() if folds.scheme == "time" else starts[pairs.users[rest]]
            hidden[rest] = pairs.times[rest] >= start
        return hidden

    def positives(self, folds: Folds, fold: int) -> Pairs:
        """The held-out interactions that a model should find."""
        assert self.implicit is not None
        held, kept = folds.held_out(fold), ~self.hidden(folds, fold)
        return held_out_positives(self.ratings, held, kept, self.implicit)

    @cached_property
    def mixture(self) -> Mixture:
        """What the test pairs of interactions seem to be made of."""
        assert self.implicit is not None
        assert self.test is not None
        later = self.timing in ("later", "unknown")
        plain = self._plain_mixture
        return refine_mixture(plain, self.test, self.ratings, self.implicit, later=later)

    def judged(self, folds: Folds) -> SampledPairs:
        """The rows on which predictions for given pairs are validated."""
        assert self.implicit is not None
        splits = [(folds.held_out(n), ~self.hidden(folds, n)) for n in range(folds.n_folds)]
        mixture = folds.mixture or self._plain_mixture
        return sample_negatives(self.ratings, splits, mixture, self.implicit)

    @cached_property
    def _sorted_test(self) -> Pairs:
        """So that no fit depends on the order of the test's rows, even in how its sums round."""
        assert self.test is not None
        return self.test.take(np.lexsort((self.test.items, self.test.users)))

    @cached_property
    def _plain_mixture(self) -> Mixture:
        assert self.implicit is not None
        assert self.test is not None
        return find_mixture(self.test, self.ratings.pairs, self.implicit.positive_share)

    @cached_property
    def _target(self) -> TestDescription:
        users = (self.target_users or self.test or self.ratings.pairs).users
        drawn = self.mixture if self.test and self.mixture.source != "rated" else None
        new = np.isin(users, self.ratings.pairs.users, invert=True)
        return TestDescription(users, self.timing, drawn, bool(new.mean() >= _NEARLY_ALL))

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
        history = self.history
        if self.test_pairs and self.test is not None:
            history = Pairs.joined(history, self.test)
        parts: list[Any] = [self.ratings_digest, self.ratings.pairs.times]
        parts += [history.users, history.items]
        for side in (self.user_features, self.item_features):
            parts.append(side and side.groups)
            if side:
                parts += [side.matrix.indptr, side.matrix.indices, side.matrix.data]
        ids = self.users.head(self.n_users), self.items.head(self.n_items)
        if self.implicit is not None:
            parts += [self.implicit.liked_from, self.implicit.allow_seen]
            parts += [self.n_history] if self.n_history else []
        return digest_of(*parts, *ids, self.test_pairs, *_context_parts(self.ratings.pairs))

    @cached_property
    def test_digest(self) -> str:
        """Of the test rows' ids, order and times. Runs that share it can be blended."""
        if self.target_users is not None:
            return digest_of(IdMap(self.users.decode(self.target_users.users)))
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
        rows = Pairs, Column, Ratings, SideFeatures, Implicit, TargetUsers
        layouts = RatingScale, Template, RatingTemplate, ListStyle, ListTemplate
        old = OldTemplate, OldListStyle, OldListTemplate
        data = archive.read(path, (Competition, *rows, *layouts, *old))
        if isinstance(data.template, OldTemplate | OldListTemplate):
            data = replace(data, template=data.template.upgraded())
        return cast(Competition, data)


def _context_parts(pairs: Pairs) -> list[Any]:
    parts: list[Any] = []
    for name, column in pairs.context.items():
        parts += [name, column.kind]
        if isinstance(column.values, np.ndarray):
            parts.append(column.values)
        else:
            parts += [IdMap(column.values.categories), column.values.codes]
    return parts
