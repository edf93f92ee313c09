"""The table of features that the trees learn from.

The training rows are divided into *parts*, which in a run are its folds. A row's features are
computed from the ratings of the other parts only, so no row's answer leaks into them.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.arrays import Floats
from svdstack.data.columns import PART, Column, ColumnKind
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Dataset, Pairs, Ratings, SideFeatures
from svdstack.data.stored import Sizes, require, stored
from svdstack.data.times import DAY
from svdstack.features.content import vectors_for_trees
from svdstack.features.rating_statistics import RatingFeatures
from svdstack.features.target_encoding import (
    ITEM,
    MAX_CROSSES,
    USER,
    Cross,
    NamedValues,
    choose_crosses,
    histogram_bars,
)
from svdstack.features.vectors import Projection, for_trees

N_PARTS = 5  # for data that comes with no folds
MAX_SIDE_FEATURES = 40
_NO_PART = -2


@stored("Tabulator")
@dataclass(frozen=True, eq=False)
class Tabulator:
    """Builds the table of features for any rows."""

    known: Ratings
    """The training ratings, with their parts and the columns that the crosses need."""
    crosses: tuple[Cross, ...]
    bars: Floats
    """The upper ends of the histograms' bars."""
    kinds: dict[str, ColumnKind]
    """The kind of each context column."""
    about_users: Floats
    about_items: Floats
    """From the side tables: a row for each code, and a last one for all that are unknown."""
    turned: bool = False
    """Whether it was fitted on transposed data, so that rows are transposed to match."""
    projections: dict[str, Projection] = field(default_factory=dict)
    """For each context column that has vectors."""

    @staticmethod
    def of(data: Dataset, *, target_encoding: bool = True) -> Tabulator:
        """Without `target_encoding` no rating is used, and one row is kept to show the columns."""
        known = data.ratings if target_encoding else data.ratings.take(slice(1))
        pairs = known.pairs
        crosses = choose_crosses(pairs) if target_encoding else ()
        crossed = {name for cross in crosses for name in cross}
        context = {name: column for name, column in pairs.context.items() if name in crossed}
        context[PART] = Column("part", _usable_parts(pairs))
        used = data.ratings.pairs.context
        if pairs.groups is not None:  # Many ranks and gaps turn out the same in every group.
            used = {name: column for name, column in used.items() if _varies(column)}
        return Tabulator(
            Ratings(replace(pairs, context=context), known.values),
            crosses,
            histogram_bars(known.values),
            {name: column.kind for name, column in used.items() if column.is_read},
            _side_table(data.user_features, data.n_users),
            _side_table(data.item_features, data.n_items),
            projections={
                name: for_trees(name, column)
                for name, column in data.ratings.pairs.context.items()
                if column.vectors is not None
            },
        )

    def transposed(self) -> Tabulator:
        """The same features, for rows whose users and items are swapped."""
        return replace(self, known=self.known.transposed(), turned=not self.turned)

    @property
    def parts(self) -> NDArray[np.integer]:
        """The part of each known row. The trees do not train on those in TRAIN_ONLY."""
        return np.asarray(self.known.pairs.context[PART].values)

    def tabulate(self, pairs: Pairs, expected: Floats) -> tuple[list[str], Floats]:
        """The features' names, and a row of them for each pair.

        `expected` is the baseline's prediction, which is subtracted from features that are ratings.
        """
        pairs = pairs.transposed() if self.turned else pairs
        column = pairs.context.get(PART)
        parts = column.values if column else np.full(len(pairs), _NO_PART)
        names: list[str] = []
        table = np.empty((len(pairs), 0), np.float32)
        for part in np.unique(parts):
            rows = np.flatnonzero(parts == part)
            features = list(self._features(pairs.take(rows), expected[rows], part))
            names = [name for name, _ in features]
            if not table.size:
                table = np.empty((len(pairs), len(names)), np.float32)
            table[rows] = np.array([values for _, values in features], np.float32).T
        return names, table

    def _features(self, pairs: Pairs, expected: Floats, part: int) -> NamedValues:
        if self.crosses:
            for name, values in self._without(part).features(pairs, expected):
                yield name, values.astype(np.float32)
        for name, values in row_features(pairs, self.kinds, self.known.pairs.times is not None):
            yield name, values.astype(float).clip(-1e38, 1e38)
        for name, projection in self.projections.items():
            for values in projection(pairs.context, len(pairs)).T:
                yield f"{name}: vector", values
        for side, codes in (("user", pairs.users), ("item", pairs.items)):
            about = self.about_users if side == "user" else self.about_items
            for values in about[known_or_last(codes, len(about))].T:
                yield f"{side}: side table", values
        if members := [name for name, c in pairs.context.items() if c.kind == "estimate"]:
            yield "members: their blend", expected
            yield "members: their spread", pairs.estimates().std(axis=1)
            for name in members:
                yield name, pairs.context[name].numbers - (expected if self.crosses else 0)

    def _without(self, part: int) -> RatingFeatures:
        others = self.parts != part
        return self._of_all_known if others.all() else self._source(self.known.take(others))

    @cached_property
    def _of_all_known(self) -> RatingFeatures:
        return self._source(self.known)

    def _source(self, known: Ratings) -> RatingFeatures:
        return RatingFeatures(known.transposed() if self.turned else known, self.crosses, self.bars)

    def check(self, sizes: Sizes) -> None:
        crosses, context = set(self.crosses), self.known.pairs.context
        require(
            (not crosses or {(USER,), (ITEM,)} <= crosses) and PART in context,
            "the trees lack a column",
        )
        require(len(self.crosses) <= 2 + len(context) + MAX_CROSSES, "there are too many crosses")
        require(0 < len(self.bars) <= 100, "the histograms have no bars, or too many")
        for about in (self.about_users, self.about_items):
            require(about.ndim == 2 and len(about), "a side table is no table")


def row_features(pairs: Pairs, kinds: dict[str, ColumnKind], has_times: bool) -> NamedValues:
    """The features that come from a row's own columns. A missing column gives NaN."""
    missing = np.full(len(pairs), np.nan)
    if has_times:
        yield from _calendar_features("time", missing if pairs.times is None else pairs.times)
    for name, kind in kinds.items():
        column = pairs.context.get(name)
        if kind == "number":
            yield name, column.numbers if column else missing
        elif kind == "date":
            yield from _calendar_features(name, column.numbers if column else missing)
        elif kind in ("list", "text"):
            yield from _text_features(
                name, column or Column(kind, pd.Categorical(missing, pd.Index([], dtype="str")))
            )


def _calendar_features(name: str, seconds: NDArray[np.floating]) -> NamedValues:
    days = seconds / DAY
    yield name, days
    yield f"{name}: hour", days % 1 * 24
    yield f"{name}: weekday", np.floor(days + 3) % 7


def _text_features(name: str, column: Column) -> NamedValues:
    """Lengths and the like of a column of texts or lists, computed once for each distinct one."""
    used = column.labels.remove_unused_categories()
    texts = pd.Series(used.categories, dtype="str").str
    if column.kind == "text":
        measures = {
            "length": texts.len(),
            "exclamations": texts.count("!"),
            "questions": texts.count(r"\?"),
        }
    else:
        first = pd.to_numeric(texts.replace(r"\|.*", "", regex=True), errors="coerce")
        last = pd.to_numeric(texts.replace(r".*\|", "", regex=True), errors="coerce")
        measures = {
            "length": texts.count(r"\|") + 1,
            "first": first,
            "last": last,
            "last less first": last - first,
        }
    for measure, values in measures.items():
        yield (
            f"{name}: {measure}",
            np.append(values.to_numpy(float, na_value=np.nan), np.nan)[used.codes],
        )


def _varies(column: Column) -> bool:
    return column.kind != "number" or not np.array_equal(
        column.numbers[1:], column.numbers[:-1], equal_nan=True
    )


def _usable_parts(pairs: Pairs) -> NDArray[np.int16]:
    """The run's folds, so that training rows get their features as test rows will; else random.

    With two folds a fit has only one, and no other to compute its features from. Random parts are
    numbered above any fold.
    """
    if (column := pairs.context.get(PART)) and np.ptp(column.values) > 0:
        return np.asarray(column.values, np.int16)
    return (1000 + np.random.default_rng(0).permutation(len(pairs)) % N_PARTS).astype(np.int16)


def _side_table(side: SideFeatures | None, n_codes: int) -> Floats:
    """The commonest side features and the vectors, with a last row for unknown codes."""
    if side is None:
        return np.empty((1, 0), np.float32)
    counts = np.bincount(side.matrix.indices, minlength=side.matrix.shape[1])
    commonest = np.sort(np.argsort(-counts, kind="stable")[:MAX_SIDE_FEATURES])
    table = np.zeros((n_codes + 1, len(commonest)), np.float32)
    table[: side.matrix.shape[0]] = side.matrix[:, commonest].toarray()
    return np.hstack([table, *vectors_for_trees(side, n_codes + 1)])
