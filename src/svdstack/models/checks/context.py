"""Checks of the trees, the model of text, and the models that are made of others."""

from collections.abc import Callable
from typing import Any

import numpy as np

from svdstack.features.columns import PART
from svdstack.features.crosses import ITEM, MAX_CROSSES, USER
from svdstack.features.tabulating import Tabulator
from svdstack.features.terms import Vocabulary
from svdstack.models.blend import Blend
from svdstack.models.checks.rules import require, shaped, within
from svdstack.models.trained.forest import Forest, Mix, Start, Trees
from svdstack.models.trained.wording import Wording
from svdstack.models.trained.wrappers import Averaged, Rescaled


def _trees(trees: Trees, blend: Blend) -> None:
    size = len(trees.features)
    shaped("the trees' nodes", (size,), trees.features, trees.values)
    shaped("the trees' branches", (size, 3), trees.children)
    shaped("the trees' roots", (len(trees.roots),), trees.roots)
    within("the trees' features", -1, len(trees.gains) - 1, trees.features)
    splits = np.flatnonzero(trees.features >= 0)
    within("the trees' branches", 0, size - 1, trees.children[splits], trees.roots)
    require((trees.children[splits] > splits[:, None]).all(), "a tree has a loop")


def _tabulator(tabulator: Tabulator, blend: Blend) -> None:
    crosses, context = set(tabulator.crosses), tabulator.known.pairs.context
    require(
        (not crosses or {(USER,), (ITEM,)} <= crosses) and PART in context,
        "the trees lack a column",
    )
    require(len(tabulator.crosses) <= 2 + len(context) + MAX_CROSSES, "there are too many crosses")
    require(0 < len(tabulator.bars) <= 100, "the histograms have no bars, or too many")
    for about in (tabulator.about_users, tabulator.about_items):
        require(about.ndim == 2 and len(about), "a side table is no table")


def _forest(forest: Forest, blend: Blend) -> None:
    shaped("the trees' features", (len(forest.names),), forest.trees.gains)
    if new := forest.newcomers:
        require(
            new.pairs.context.keys() == forest.tabulator.known.pairs.context.keys(),
            "the trees lack a column",
        )


def _vocabulary(vocabulary: Vocabulary, blend: Blend) -> None:
    terms = vocabulary.hashed().terms
    require(terms.dtype == np.int64 and terms.ndim == 1, "the terms are no hashes")
    require(len(terms) == len(np.unique(terms)) > 0, "a term is given twice")
    shaped("the terms' rarities", (len(terms),), vocabulary.rarity)
    within("the terms' rarities", 0, 100, vocabulary.rarity)


def _wording(wording: Wording, blend: Blend) -> None:
    for biases in (wording.user_biases, wording.item_biases):
        require(biases.ndim == 1 and len(biases), "the biases are missing")
    for vocabulary, weights in zip(wording.vocabularies, wording.weights, strict=True):
        shaped("the terms' weights", vocabulary.rarity.shape, weights)


def _averaged(averaged: Averaged, blend: Blend) -> None:
    require(averaged.parts, "there is nothing to average")


CHECKS: dict[type, Callable[[Any, Blend], None] | None] = {
    Trees: _trees,
    Start: None,
    Tabulator: _tabulator,
    Mix: None,
    Forest: _forest,
    Vocabulary: _vocabulary,
    Wording: _wording,
    Rescaled: None,
    Averaged: _averaged,
}
