"""A competition in memory: everything that its files say, with ids encoded."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features import archive
from svdstack.features.arrays import Layout, Spellings
from svdstack.features.columns import Column
from svdstack.features.digests import digest_of
from svdstack.features.ids import IdMap
from svdstack.features.ratings import Dataset, Floats, Pairs, Ratings, SideFeatures
from svdstack.features.splits import Folds, Scheme, make_folds
from svdstack.features.tags import stored
from svdstack.files.asked_pairs import count_cold, find_answers, read_test, share_times
from svdstack.files.context import context_like
from svdstack.files.duplicates import settle_repeats
from svdstack.files.explaining import explain, unused_in_training
from svdstack.files.feature_table import read_feature_table
from svdstack.files.id_checks import check_ids
from svdstack.files.options import DEFAULT_OPTIONS, ReadOptions
from svdstack.files.submission import Scale, Template
from svdstack.files.table import Table, read_table
from svdstack.files.tables.sources import Source, open_sheet
from svdstack.files.training_file import TrainingFile, read_training_file
from svdstack.memory import refusing_what_does_not_fit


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
    template: Template | None
    test_pairs: bool
    """Whether pairs that are to be predicted count as looked at."""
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
        return make_folds(pairs, self.test, scheme, n_folds, seed, probe=probe, whole_pairs=whole)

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
        return digest_of(*parts, *ids, self.test_pairs, *_context_parts(self.ratings.pairs))

    @cached_property
    def test_digest(self) -> str:
        """Of the test rows' ids, order, times and context, and not of their ratings."""
        if self.test is None:
            return digest_of(None)
        users, items = self.users.decode(self.test.users), self.items.decode(self.test.items)
        return digest_of(IdMap(users), IdMap(items), self.test.times, *_context_parts(self.test))

    def save(self, path: Path) -> None:
        """Write everything, the template included, as arrays and JSON."""
        archive.write(path, self)

    @staticmethod
    def load(path: Path) -> Competition:
        parts = Competition, Pairs, Column, Ratings, SideFeatures, Scale, Template
        return cast(Competition, archive.read(path, parts))


def _context_parts(pairs: Pairs) -> list[Any]:
    parts: list[Any] = []
    for name, column in pairs.context.items():
        parts += [name, column.kind]
        if isinstance(column.values, np.ndarray):
            parts.append(column.values)
        else:
            parts += [IdMap(column.values.categories), column.values.codes]
    return parts


@refusing_what_does_not_fit("the competition's files")
def load_competition(
    train: Source,
    test: Source | None = None,
    sample_submission: Source | None = None,
    history: Source | None = None,
    user_features: Source | None = None,
    item_features: Source | None = None,
    *,
    options: ReadOptions = DEFAULT_OPTIONS,
    test_pairs: bool = True,
) -> Competition:
    """Read a competition's files, and check them against each other."""
    sheet = open_sheet(train, "train", options)
    test = None if test is None else open_sheet(test, "test", options)
    sample = None if sample_submission is None else open_sheet(sample_submission, "sample", options)
    rated = read_training_file(sheet, options, explain(sheet, test, sample, options))
    users, items, looked_at = rated.users, rated.items, rated.marked
    training_notes = [*rated.notes, *unused_in_training(sheet, test or sample, rated.column_names)]
    notes: list[str] = []

    if history is not None:
        table = read_table(history, "history", options, rated.column_names).with_zeros(users, items)
        trusted = _order_is_trusted(table, rated, options.history_columns)
        check_ids(table, users, items, "--history-columns", trust_order=trusted)
        users, items, pairs = _encode(table, users, items, Layout())
        looked_at = Pairs.joined(looked_at, pairs)
        notes.append(table.description)
    users, about_users = _read_features(user_features, "user", users, rated, options, notes)
    items, about_items = _read_features(item_features, "item", items, rated, options, notes)
    n_users, n_items = len(users), len(items)

    asked, answers, template, cold_rows = None, None, None, 0
    if test or sample:
        table, rows, template = read_test(test, sample, rated, options, notes)
        said = options.submission_columns if test is None else options.test_columns
        flag = "--submission-columns" if test is None else "--test-columns"
        check_ids(table, users, items, flag, trust_order=_order_is_trusted(table, rated, said))
        users, items, asked = _encode(table, users, items, rated.layout, rows)
        answers = None if test is None else find_answers(table, rows, rated.scale, options, notes)
        if answers is not None and len(answers) > len(rated.ratings):
            notes.append(f"{table.name} has more ratings than the training file. Are they swapped?")
    settled = settle_repeats(rated, asked, options.duplicates)
    ratings = settled.ratings
    if asked is not None:
        ratings, asked = share_times(ratings, asked, notes)
        cold_rows = count_cold(ratings.pairs, asked, notes)
    if test_pairs:
        n_users, n_items = len(users), len(items)
    return Competition(
        users=users,
        items=items,
        ratings=ratings,
        history=looked_at,
        user_features=_with_rows(about_users, n_users),
        item_features=_with_rows(about_items, n_items),
        test=asked,
        test_ratings=answers,
        template=template,
        test_pairs=test_pairs,
        notes=tuple(filter(None, [*training_notes, settled.note, *notes])),
        cold_rows=cold_rows,
        n_users=n_users,
        n_items=n_items,
        has_repeats=settled.has_repeats,
        test_repeats=settled.test_repeats,
        column_names=rated.layout.names,
        spellings=rated.layout.spellings,
    )


def _order_is_trusted(table: Table, rated: TrainingFile, own_flag: str | None) -> bool:
    return bool(own_flag) or (table.columns.certain and rated.columns_certain)


def _encode(
    table: Table, users: IdMap, items: IdMap, layout: Layout, rows: Any = slice(None)
) -> tuple[IdMap, IdMap, Pairs]:
    users, user_codes = users.extend(table.users[rows])
    items, item_codes = items.extend(table.items[rows])
    times = None if table.times is None else table.times[rows]
    further = {name: column.take(rows) for name, column in table.further.items()}
    context = context_like(further, layout, len(user_codes))
    return users, items, Pairs(user_codes, item_codes, times, context)


def _read_features(
    source: Source | None,
    side: str,
    ids: IdMap,
    rated: TrainingFile,
    options: ReadOptions,
    notes: list[str],
) -> tuple[IdMap, SideFeatures | None]:
    if source is None:
        return ids, None
    table = read_feature_table(source, side, ids, options, rated.column_names)
    if table.mismatch:
        raise InputError(table.mismatch)
    notes += [table.description, *([f"Warning: {table.doubt}"] if table.doubt else [])]
    return table.ids, table.features if len(table.features.groups) else None


def _with_rows(features: SideFeatures | None, n_ids: int) -> SideFeatures | None:
    if features is not None:
        features.matrix.resize((n_ids, features.matrix.shape[1]))
    return features
