"""Boosted trees: grown by scikit-learn, and kept as plain arrays that predict without it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from svdstack.arrays import Codes, Doubles, Floats, Mask
from svdstack.data.stored import Sizes, require, shaped, stored, within
from svdstack.kernels.trees import sum_leaves

_BINS = 255


@stored("Trees")
@dataclass(frozen=True, eq=False)
class Trees:
    """The nodes of all trees in one list. `kernels/trees.py` says what the arrays hold."""

    roots: Codes
    features: Codes
    values: Doubles
    """A leaf's value, or a split's threshold."""
    children: Codes
    gains: Doubles
    """For each feature, by how much its splits lowered the loss."""

    def total(self, table: Floats) -> Floats:
        if table.shape[1] != len(self.gains):
            raise ValueError("the trees were grown on other features")
        nodes = self.features, self._thresholds, self.children, self.values
        return sum_leaves(table, self.roots, *nodes)

    @cached_property
    def _thresholds(self) -> Floats:
        """Rounded down to 32 bits, so that a feature compares with them as with the exact ones."""
        largest = np.finfo(np.float32).max
        exact = self.values.clip(-largest, largest)
        nearest = exact.astype(np.float32)
        return np.nextafter(nearest, np.where(nearest > exact, -largest, nearest))

    def check(self, sizes: Sizes) -> None:
        size = len(self.features)
        shaped("the trees' nodes", (size,), self.features, self.values)
        shaped("the trees' branches", (size, 3), self.children)
        shaped("the trees' roots", (len(self.roots),), self.roots)
        within("the trees' features", -1, len(self.gains) - 1, self.features)
        splits = np.flatnonzero(self.features >= 0)
        within("the trees' branches", 0, size - 1, self.children[splits], self.roots)
        require((self.children[splits] > splits[:, None]).all(), "a tree has a loop")


def round_to_quantiles(table: Floats) -> None:
    """Round each column, in place, to as many of its values as scikit-learn has bins.

    It then splits midway between them, and skips its weighted quantiles, which cost ten times as
    much as the trees.
    """
    for column in table.T:
        known = np.isfinite(column)
        if len(np.unique(values := column[known])) > _BINS:
            kept = np.unique(np.quantile(values, (np.arange(_BINS) + 0.5) / _BINS, method="lower"))
            column[known] = kept[np.searchsorted((kept[1:] + kept[:-1].astype(float)) / 2, values)]


def grow(
    booster: Any, n_trees: int, table: Floats, targets: Floats, weights: Floats | None = None
) -> None:
    """Add trees to a scikit-learn booster until it has so many."""
    with threadpool_limits(1, user_api="openmp"):  # The sums depend on the number of threads.
        booster.set_params(max_iter=n_trees).fit(table, targets, weights)


def export(booster: Any, n_trees: int, used: Mask | None = None) -> Trees:
    """The first trees of a scikit-learn booster, without its initial constant.

    `used` marks the columns that it was given, if they were only some of the table's.
    """
    used = np.ones(booster.n_features_in_, bool) if used is None else used
    trees = [predictor.nodes for (predictor,) in booster._predictors[: max(1, n_trees)]]
    nodes, sizes = np.concatenate(trees), [len(tree) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    is_leaf = nodes["is_leaf"] == 1
    missing = np.where(nodes["missing_go_to_left"], nodes["left"], nodes["right"])
    children = np.column_stack([nodes["left"], nodes["right"], missing])
    features = np.flatnonzero(used)[nodes["feature_idx"]]
    # A split of the missing from all the rest has an infinite threshold.
    thresholds = nodes["num_threshold"].clip(-1e300, 1e300)
    gains = np.bincount(features[~is_leaf], nodes["gain"][~is_leaf], len(used))
    return Trees(
        roots.astype(np.int32),
        np.where(is_leaf, -1, features).astype(np.int32),
        np.where(is_leaf, nodes["value"] * (n_trees > 0), thresholds),
        (children + roots.repeat(sizes)[:, None]).astype(np.int32),
        np.asarray(gains * (n_trees > 0), np.float64),
    )
