"""Checks of trained rankers, whose kernels index one array by the values of another."""

from collections.abc import Callable
from typing import Any

import numpy as np

from svdstack.models.blend import Blend
from svdstack.models.checks.rules import require, shaped, within
from svdstack.models.kernels.vectors import LANES
from svdstack.models.trained.dense_scorers import ItemVectors, SolvedUsers, SummedUsers
from svdstack.models.trained.history import History
from svdstack.models.trained.likeness import Overlap, Regression
from svdstack.models.trained.popular import Popular
from svdstack.models.trained.sparse_rows import SparseRows
from svdstack.models.trained.sparse_scorers import FeatureLinks, ItemLinks, Peers

_MOST_FEATURES = 2**24
_WIDEST = 1024 + LANES


def _single(*arrays: Any) -> None:
    require(all(array.dtype == np.float32 for array in arrays), "a ranker is not in 32 bits")


def _sparse(rows: SparseRows, blend: Blend) -> None:
    shaped("a sparse matrix's starts", (len(rows) + 1,), rows.starts)
    shaped("a sparse matrix's entries", (rows.starts[-1],), rows.columns, rows.values)
    require(rows.starts[0] == 0 and (rows.sizes >= 0).all(), "a sparse matrix is out of order")
    widest = max(len(blend.users), len(blend.items), _MOST_FEATURES)
    within("a sparse matrix's columns", 0, widest, rows.n_columns)
    within("a sparse matrix's columns", 0, rows.n_columns - 1, rows.columns)
    _single(rows.values)


def _history(history: History, blend: Blend) -> None:
    within("the histories' items", 1, len(blend.items), history.rows.n_columns)
    within("the histories' weights", 0, np.inf, history.rows.values, history.recency)


def _overlap(rule: Overlap, blend: Blend) -> None:
    within("the neighbourhoods", 1, 5000, rule.n_neighbours)


def _popular(popular: Popular, blend: Blend) -> None:
    shaped("the popularities", (min(popular.n_items, len(blend.items)),), popular.scores)
    _single(popular.scores)


def _item_links(scorer: ItemLinks | SolvedUsers | SummedUsers, blend: Blend) -> None:
    shaped("the items' links", (scorer.n_items, scorer.n_items), scorer.links)


def _peers(peers: Peers, blend: Blend) -> None:
    shaped("the peers", (len(peers.trained), peers.n_items), peers.links, peers.trained)
    shaped("the items' weights", (peers.n_items,), peers.item_weights)
    _single(peers.item_weights)


def _feature_links(scorer: FeatureLinks, blend: Blend) -> None:
    n_features = scorer.item_features.n_columns + scorer.user_features.n_columns
    shaped("the features' links", (n_features, scorer.n_items), scorer.links)
    require(len(scorer.item_features) == scorer.n_items, "some items lack their features")


def _item_vectors(items: ItemVectors, blend: Blend) -> None:
    _, width = items.vectors.shape
    require(0 < width <= _WIDEST and not width % LANES, "the factors are not lines")
    _single(items.vectors)


def _solved(scorer: SolvedUsers, blend: Blend) -> None:
    _item_links(scorer, blend)
    shaped("the items' factors", (scorer.n_items, *scorer.diagonal.shape), scorer.items.vectors)
    require(scorer.diagonal.min() > 0 and scorer.confidence >= 0, "ALS has no penalty")
    _single(scorer.diagonal)


def _summed(scorer: SummedUsers, blend: Blend) -> None:
    _item_links(scorer, blend)
    shape = scorer.n_items, scorer.items.vectors.shape[1]
    shaped("the items' factors", shape, scorer.items.vectors, scorer.inputs)
    _single(scorer.inputs)


CHECKS: dict[type, Callable[[Any, Blend], None] | None] = {
    SparseRows: _sparse,
    History: _history,
    Overlap: _overlap,
    Regression: None,
    Popular: _popular,
    ItemLinks: _item_links,
    Peers: _peers,
    FeatureLinks: _feature_links,
    ItemVectors: _item_vectors,
    SolvedUsers: _solved,
    SummedUsers: _summed,
}
