"""Boosted trees as plain arrays, with all that turns a row into their features."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from svdstack.features.columns import TIME
from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.features.tabulating import Tabulator
from svdstack.features.tags import stored
from svdstack.models.kernels.trees import sum_leaves
from svdstack.models.trained.fitted import Fitted

Doubles = NDArray[np.float64]


@stored("Trees")
@dataclass(frozen=True, eq=False)
class Trees:
    """The nodes of all trees in one list. `kernels/trees.py` says what the arrays hold."""

    roots: Codes
    features: Codes
    values: Doubles
    children: Codes
    gains: Doubles
    """For each feature, by how much its splits lowered the loss."""

    def total(self, table: Floats) -> Floats:
        if table.shape[1] != len(self.gains):
            raise ValueError("the trees were grown on other features")
        return sum_leaves(table, self.roots, self.features, self.values, self.children)


@stored("Start")
@dataclass(frozen=True, eq=False)
class Start:
    """What the trees correct: a linear blend of other members, or with none a constant."""

    intercept: float
    weights: Doubles

    def __call__(self, pairs: Pairs) -> Floats:
        blended = np.einsum("nm,m->n", pairs.estimates(), self.weights)
        return np.asarray(self.intercept + blended, np.float32)


@stored("Mix")
@dataclass(frozen=True)
class Mix:
    """A chance, from the log odds that the start and the trees each give."""

    constant: float
    of_start: float
    of_trees: float

    def __call__(self, starts: Floats, trees: Floats) -> Floats:
        return np.asarray(expit(self.constant + self.of_start * starts + self.of_trees * trees))


@stored("Forest")
@dataclass(frozen=True, eq=False)
class Forest(Fitted):
    tabulator: Tabulator
    start: Start
    trees: Trees
    names: tuple[str, ...]
    """Of the features."""
    mix: Mix | None = None
    """For candidates. Ratings are the plain sum of the start and the trees."""
    newcomers: Ratings | None = None
    """All the ratings of the users who were folded in. They inform only those users' rows."""

    def estimate(self, pairs: Pairs) -> Floats:
        out = self.start(pairs)
        is_new = np.isin(pairs.users, self.newcomers.pairs.users if self.newcomers else [])
        for refreshed in np.unique(is_new):
            rows, tabulator = is_new == refreshed, self._refreshed if refreshed else self.tabulator
            _, table = tabulator.tabulate(pairs.take(rows), out[rows])
            out[rows] = (self.mix or np.add)(out[rows], self.trees.total(table))
        return out

    def transposed(self) -> Self:
        return replace(self, tabulator=self.tabulator.transposed())

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        if not self.tabulator.crosses:
            return self
        new = replace(new, pairs=new.pairs.with_columns_of(self.tabulator.known.pairs))
        return replace(self, newcomers=_replacing(self.newcomers, new) if self.newcomers else new)

    @cached_property
    def _refreshed(self) -> Tabulator:
        assert self.newcomers
        return replace(self.tabulator, known=_replacing(self.tabulator.known, self.newcomers))

    @property
    def reads_context(self) -> bool:
        return True

    @property
    def columns_read(self) -> frozenset[str]:
        """A category is a feature only through its crosses."""
        known, kinds = self.tabulator.known.pairs, self.tabulator.kinds
        names = [
            name for name, kind in kinds.items() if kind != "category" or name in known.context
        ]
        return frozenset(names if known.times is None else [TIME, *names])

    def importances(self) -> dict[str, float]:
        gains = Counter[str]()
        for name, gain in zip(self.names, self.trees.gains, strict=True):
            gains[name] += gain
        return {name: float(gain / gains.total()) for name, gain in gains.most_common() if gain}


def _replacing(old: Ratings, new: Ratings) -> Ratings:
    """The new ratings, in place of all that their users had."""
    return Ratings.joined(old.take(~np.isin(old.pairs.users, new.pairs.users)), new)
