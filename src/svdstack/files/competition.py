"""A competition in memory: everything that its files say, with ids encoded."""

from __future__ import annotations

from dataclasses import dataclass, replace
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
from svdstack.features.holdouts import Target, hold_out_interactions
from svdstack.features.ids import IdMap
from svdstack.features.interactions import Audience, Implicit, Judged
from svdstack.features.negatives import Mixture, find_mixture, judge_among_negatives
from svdstack.features.ratings import Dataset, Floats, Pairs, Ratings, SideFeatures
from svdstack.features.resemblance import Timing, timing_of
from svdstack.features.row_order import END
from svdstack.features.splits import Folds, Scheme, make_folds
from svdstack.features.tags import stored
from svdstack.files.asked_pairs import count_cold, find_answers, read_test, share_times
from svdstack.files.audience import find_audience
from svdstack.files.context import context_like
from svdstack.files.duplicates import Settled, settle_repeats
from svdstack.files.explaining import explain, unused_in_training
from svdstack.files.feature_table import read_feature_table
from svdstack.files.id_checks import check_ids
from svdstack.files.implicit_rows import options_for, settle_interactions
from svdstack.files.list_file import read_list_file
from svdstack.files.list_submission import ListStyle, ListTemplate
from svdstack.files.options import DEFAULT_OPTIONS, ReadOptions
from svdstack.files.submission import Scale, Template
from svdstack.files.table import Table, read_table
from svdstack.files.tables.sheet import Sheet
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
        """What the test pairs of interactions seem to be made of. With none, half and half."""
        assert self.implicit is not None
        share = self.implicit.positive_share
        if self.test is None:
            return Mixture(share or 0.5, False, len(self.ratings), None, is_told=bool(share))
        return find_mixture(self.test, self.ratings.pairs, share)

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
    lists: int | None = None,
) -> Competition:
    """Read a competition's files, and check them against each other.

    `lists` is the length of the list that each user is to get, if that is the task.
    """
    options = options_for(options, lists)
    sheet = open_sheet(train, "train", options)
    test_sheet = None if lists or test is None else open_sheet(test, "test", options)
    sample = None
    if not lists and sample_submission is not None:
        sample = open_sheet(sample_submission, "sample", options)
    rated = read_training_file(sheet, options, explain(sheet, test_sheet, sample, options))
    known = _read_known(rated, history, user_features, item_features, options)
    unused = unused_in_training(sheet, test_sheet or sample, rated.column_names)
    notes = [*rated.notes, *([] if options.implicit else unused)]
    if lists:
        return _with_lists(known, rated, test, sample_submission, lists, options, notes)
    return _with_pairs(known, rated, test_sheet, sample, options, test_pairs, notes)


def _read_known(
    rated: TrainingFile,
    history: Source | None,
    user_features: Source | None,
    item_features: Source | None,
    options: ReadOptions,
) -> Competition:
    """All that does not depend on the test. Repeated pairs are not settled yet."""
    users, items, looked_at = rated.users, rated.items, rated.marked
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
    implicit = Implicit(options.liked_from, options.allow_seen, options.positive_share)
    return Competition(
        users=users,
        items=items,
        ratings=rated.ratings,
        history=looked_at,
        user_features=_with_rows(about_users, len(users)),
        item_features=_with_rows(about_items, len(items)),
        test=None,
        test_ratings=None,
        template=None,
        test_pairs=False,
        notes=tuple(notes),
        cold_rows=0,
        n_users=len(users),
        n_items=len(items),
        column_names=rated.layout.names,
        spellings=rated.layout.spellings,
        implicit=implicit if options.implicit else None,
        timing="order" if options.in_order else "unknown",
    )


def _with_lists(
    known: Competition,
    rated: TrainingFile,
    test: Source | None,
    sample: Source | None,
    length: int,
    options: ReadOptions,
    notes: list[str],
) -> Competition:
    known = _settled(known, settle_interactions(rated, options, notes), notes)
    notes, names = list(known.notes), rated.column_names
    test_file = None if test is None else read_list_file(test, "test", options, names)
    shape = None if sample is None else read_list_file(sample, "sample", options, names)
    found = find_audience(
        test_file, shape, known.users, known.items, known.ratings.pairs, length, options, notes
    )
    return replace(
        known,
        users=found.users,
        audience=found.audience,
        template=found.template,
        cold_rows=found.n_cold,
        timing=known.timing if options.in_order else found.timing,
        notes=tuple(notes),
    )


def _with_pairs(
    known: Competition,
    rated: TrainingFile,
    test: Sheet | None,
    sample: Sheet | None,
    options: ReadOptions,
    test_pairs: bool,
    training_notes: list[str],
) -> Competition:
    users, items, notes = known.users, known.items, list(known.notes)
    asked, answers, template = None, None, None
    if test or sample:
        table, rows, template = read_test(test, sample, rated, options, notes)
        said = options.submission_columns if test is None else options.test_columns
        flag = "--submission-columns" if test is None else "--test-columns"
        check_ids(table, users, items, flag, trust_order=_order_is_trusted(table, rated, said))
        users, items, asked = _encode(table, users, items, rated.layout, rows)
        answers = None if test is None else find_answers(table, rows, rated.scale, options, notes)
        if answers is not None and len(answers) > len(rated.ratings) and not options.implicit:
            notes.append(f"{table.name} has more ratings than the training file. Are they swapped?")
    timing = known.timing
    if options.implicit:
        settled, test_pairs = settle_interactions(rated, options, training_notes), False
        if asked is not None:
            timing = timing if options.in_order else timing_of(asked, settled.ratings.pairs)
            asked = Pairs(asked.users, asked.items)  # A drawn negative has no time.
    else:
        settled = settle_repeats(rated, asked, options.duplicates)
        if asked is not None:
            asked = replace(asked, times=np.full(len(asked), END)) if options.in_order else asked
            ratings, asked = share_times(settled.ratings, asked, notes)
            settled = replace(settled, ratings=ratings)
    cold_rows = 0 if asked is None else count_cold(settled.ratings.pairs, asked, notes)
    n_users, n_items = (len(users), len(items)) if test_pairs else (known.n_users, known.n_items)
    posed = replace(
        known,
        users=users,
        items=items,
        user_features=_with_rows(known.user_features, n_users),
        item_features=_with_rows(known.item_features, n_items),
        test=asked,
        test_ratings=answers,
        template=template,
        test_pairs=test_pairs,
        notes=tuple(notes),
        cold_rows=cold_rows,
        n_users=n_users,
        n_items=n_items,
        timing=timing,
    )
    return _settled(posed, settled, training_notes)


def _settled(data: Competition, settled: Settled, training_notes: list[str]) -> Competition:
    return replace(
        data,
        ratings=settled.ratings,
        has_repeats=settled.has_repeats,
        test_repeats=settled.test_repeats,
        notes=tuple(filter(None, [*training_notes, settled.note, *data.notes])),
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
