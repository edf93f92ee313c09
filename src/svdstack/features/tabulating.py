"""The table of features that trees learn from. No row's features know its own part's ratings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from svdstack.features.columns import PART, Column, Kind
from svdstack.features.crosses import Cross, choose_crosses
from svdstack.features.describing import Describer, Named, histogram_bars, own_features
from svdstack.features.ids import known_or_last
from svdstack.features.ratings import Dataset, Floats, Pairs, Ratings, SideFeatures
from svdstack.features.tags import stored

N_PARTS = 5
MAX_SIDE_FEATURES = 40
_NO_PART = -2


@stored("Tabulator")
@dataclass(frozen=True, eq=False)
class Tabulator:
    known: Ratings
    """The training ratings, with their parts and the columns that the crosses need."""
    crosses: tuple[Cross, ...]
    bars: Floats
    kinds: dict[str, Kind]
    about_users: Floats
    about_items: Floats
    """From the side tables: a row for each code, and a last one for all that are unknown."""
    turned: bool = False
    """Whether the features call the rows' items users, and their users items."""

    @staticmethod
    def of(data: Dataset) -> Tabulator:
        # Other candidates say nothing of a candidate, so they have no crosses.
        known = data.ratings.take(slice(1)) if data.misses_kept else data.ratings
        pairs = known.pairs
        crosses = () if data.misses_kept else choose_crosses(pairs)
        crossed = {name for cross in crosses for name in cross}
        context = {name: column for name, column in pairs.context.items() if name in crossed}
        context[PART] = Column("part", _usable_parts(pairs))
        return Tabulator(
            Ratings(replace(pairs, context=context), known.values),
            crosses,
            histogram_bars(known.values),
            {name: column.kind for name, column in pairs.context.items() if column.is_read},
            _dense(data.user_features, data.n_users),
            _dense(data.item_features, data.n_items),
        )

    def transposed(self) -> Tabulator:
        """The same features, for rows whose users and items are swapped."""
        return replace(self, known=self.known.transposed(), turned=not self.turned)

    @property
    def parts(self) -> NDArray[np.integer]:
        """Of the known rows. Those of the part NEVER only ever describe others."""
        return np.asarray(self.known.pairs.context[PART].values)

    def tabulate(self, pairs: Pairs, expected: Floats) -> tuple[list[str], Floats]:
        """The features' names, and a row of them for each pair, whose rating is `expected`."""
        pairs = pairs.transposed() if self.turned else pairs
        column = pairs.context.get(PART)
        parts = column.values if column else np.full(len(pairs), _NO_PART)
        names, table = [], np.empty((len(pairs), 0), np.float32)
        for part in np.unique(parts):
            rows = np.flatnonzero(parts == part)
            names, columns = map(
                list, zip(*self._features(pairs.take(rows), expected[rows], part), strict=True)
            )
            if not table.size:
                table = np.empty((len(pairs), len(names)), np.float32)
            table[rows] = np.array(columns, np.float32).T
        return names, table

    def _features(self, pairs: Pairs, expected: Floats, part: int) -> Named:
        if self.crosses:
            others = self.parts != part
            describer = self._all if others.all() else self._describer(self.known.take(others))
            for name, values in describer.describe(pairs, expected):
                yield name, values.astype(np.float32)
        for name, values in own_features(pairs, self.kinds, self.known.pairs.times is not None):
            yield name, values.astype(float).clip(-1e38, 1e38)
        for side, codes in (("user", pairs.users), ("item", pairs.items)):
            about = self.about_users if side == "user" else self.about_items
            for values in about[known_or_last(codes, len(about))].T:
                yield f"{side}: side table", values
        if members := [name for name, c in pairs.context.items() if c.kind == "estimate"]:
            yield "members: their blend", expected
            yield "members: their spread", pairs.estimates().std(axis=1)
            for name in members:
                yield name, pairs.context[name].values - (expected if self.crosses else 0)

    @cached_property
    def _all(self) -> Describer:
        return self._describer(self.known)

    def _describer(self, known: Ratings) -> Describer:
        return Describer(known.transposed() if self.turned else known, self.crosses, self.bars)


def _usable_parts(pairs: Pairs) -> NDArray[np.integer]:
    """The run's folds, so that training rows are described as test rows will be; else random.

    Two folds leave a fit one part, which no other could describe. Random parts are numbered
    beyond any fold.
    """
    if (column := pairs.context.get(PART)) and np.ptp(column.values) > 0:
        return np.asarray(column.values, np.int16)
    return (1000 + np.random.default_rng(0).permutation(len(pairs)) % N_PARTS).astype(np.int16)


def _dense(side: SideFeatures | None, n_codes: int) -> Floats:
    """The features that most ids have."""
    if side is None:
        return np.empty((1, 0), np.float32)
    counts = np.bincount(side.matrix.indices, minlength=side.matrix.shape[1])
    commonest = np.sort(np.argsort(-counts, kind="stable")[:MAX_SIDE_FEATURES])
    table = np.zeros((n_codes + 1, len(commonest)), np.float32)
    table[: side.matrix.shape[0]] = side.matrix[:, commonest].toarray()
    return table
