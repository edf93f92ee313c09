"""Scorers whose scores are a product of sparse matrices: by items, by users, or by features."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.sparse import hstack

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats
from svdstack.features.tags import stored
from svdstack.models.kernels.choosing import Keys
from svdstack.models.kernels.sorting import Offsets
from svdstack.models.kernels.sparse_scores import best_products, chosen_products
from svdstack.models.threads import Threads
from svdstack.models.trained.likeness import Overlap, Regression
from svdstack.models.trained.personal import Mask, Personal
from svdstack.models.trained.sparse_rows import SparseRows


@dataclass(frozen=True, eq=False)
class _Product(Personal):
    """Scores are `_left(users) @ links`."""

    links: SparseRows

    @abstractmethod
    def _left(self, users: Codes) -> SparseRows: ...

    def _choose(self, users: Codes, barred: SparseRows, allowed: Mask, best: Keys) -> None:
        by_item = np.where(allowed, np.float32(1), np.float32(np.inf))
        divisors = np.ones(len(users), np.float32), by_item, np.float32(0)
        left = self._left(users)
        best_products(0, 1, left.arrays, self.links.arrays, barred.arrays, divisors, best)

    def _score(self, users: Codes, starts: Offsets, items: Codes) -> Floats:
        left = self._left(users)
        return chosen_products(left.arrays, self.links.arrays, self.n_items, starts, items)


@stored("ItemLinks")
@dataclass(frozen=True, eq=False)
class ItemLinks(_Product):
    """Row j of `links` is what having item j adds to each item's score."""

    def similar(self, item: int) -> Floats:
        return self.links.dense_row(item)

    def _left(self, users: Codes) -> SparseRows:
        return self.history.rows.take(users)


@stored("Peers")
@dataclass(frozen=True, eq=False)
class Peers(_Product):
    """Row v of `links` is what being like the trained user v adds to each item's score."""

    rule: Overlap | Regression
    item_weights: Floats
    """How much each item counts when two users are compared."""
    trained: SparseRows
    """The trained users' items, times those weights."""

    def similar(self, item: int) -> Floats:
        return cosines(self.trained.transposed, item)

    def _left(self, users: Codes) -> SparseRows:
        asking = self.history.rows.take(users).scaled(columns=self.item_weights)
        with Threads(1) as alone:
            return self.rule.weights(asking, self.trained, users, alone)


@stored("FeatureLinks")
@dataclass(frozen=True, eq=False)
class FeatureLinks(_Product):
    """`links` has a row for each of the items' features, and then for each of the users'."""

    item_features: SparseRows
    user_features: SparseRows

    def similar(self, item: int) -> Floats:
        return cosines(self.item_features, item)

    def _left(self, users: Codes) -> SparseRows:
        history = self.history.rows.take(users)
        shares = history.scaled(1 / history.totals(history.values).clip(1e-30))
        tastes = shares.matrix @ self.item_features.matrix
        return SparseRows.of(hstack([tastes, self.user_features.take(users).matrix], format="csr"))


def cosines(rows: SparseRows, row: int) -> Floats:
    """Between one row and each of them."""
    one = rows.dense_row(row)
    lengths = np.sqrt(rows.squares * (one @ one))
    return np.asarray(rows.matrix @ one / lengths.clip(1e-30))
