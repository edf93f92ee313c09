"""Item-based neighbourhood models: RP3beta and item k-NN. Their duals are user-based."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from svdstack.arrays import Floats
from svdstack.data.candidates import Candidates, ItemFilter, Top
from svdstack.data.interactions import Dataset
from svdstack.data.queries import Queries
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import Sizes, require, shaped, single_precision, stored
from svdstack.ensemble.members import Retriever
from svdstack.kernels.threads import Threads
from svdstack.models.parameters import Integers, Range, Uniform, with_settings
from svdstack.models.retrievers.base import (
    Exponent,
    NeighbourCount,
    OneStepEstimator,
    Weight,
    by_item,
    by_user,
    discounted,
    pairs_within,
    too_slow,
)
from svdstack.models.retrievers.scoring import HistoryWeights, ItemToItem, SparseProduct, cosines
from svdstack.models.retrievers.similarity import AsymmetricCosine, Similarity, nearest_items

_MOST_PAIRS, _MOST_LINKS = 3e8, 2e7
"""Up to here, finding every item's neighbours again takes a few seconds at most."""


@with_settings
class NeighbourhoodEstimator(OneStepEstimator):
    """A model that keeps, for each item, the weights of its most similar items.

    Settings:
        n_neighbours: How many neighbours each item keeps, or in the dual each user.
        discount: A user whom two items share counts for (the size of their history)^−discount.
            In the dual, an item that two users share counts for (its number of users)^−discount.
        dual: Use the similarities between users, and recommend what the nearest users have.
    """

    n_neighbours: NeighbourCount = 200
    discount: Exponent = 0.5

    has_dual: ClassVar[bool] = True

    @abstractmethod
    def rule(self) -> Similarity: ...

    def build(self, data: Dataset, threads: Threads) -> Retriever:
        if not self.dual:
            return self._item_model(data, threads)
        weights = by_item(data).sizes_to(-self.discount / 2)
        trained, links = by_user(data).scaled(columns=weights), self._user_links(data)
        return UserToUser(self.history_weights(data), links, self.rule(), weights, trained)

    def why_not(self, data: Dataset) -> str | None:
        side, via = ("users", by_item) if self.dual else ("items", by_user)
        return super().why_not(data) or too_slow(pairs_within(via(data)), f"comparing the {side}")

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        links = 0 if self.dual else 40 * n_items * min(self.n_neighbours, n_items)
        return super().memory(n_ratings, n_users, n_items) + 16 * n_ratings + links

    def _item_model(self, data: Dataset, threads: Threads) -> Retriever:
        rule, items = self.rule(), discounted(data, self.discount)
        assert isinstance(rule, AsymmetricCosine)
        weights = self.history_weights(data)
        linked = ItemToItem(weights, nearest_items(items, rule, threads))
        model = ItemNeighbours(weights, rule, items)
        if len(linked.links.values) <= len(items.values) or not model.is_quick_to_link:
            return linked
        vars(model)["linked"] = linked
        return model

    def _user_links(self, data: Dataset) -> SparseRows:
        return by_user(data)


@with_settings
class RP3Beta(NeighbourhoodEstimator):
    """A random walk of three steps: from the user to an item, to another user, and to an item.

    The score of an item is the probability of ending there, with each step's probability raised to
    `discount` (the paper's α), divided by its number of users to the power `beta`.

    Source: Paudel, Christoffel, Newell and Bernstein (2016), Updatable, Accurate, Diverse, and
    Scalable Recommendations for Interactive Applications.

    Settings:
        beta: The penalty on popular items.
    """

    beta: Exponent = 0.3

    purpose = "A random walk of three steps: quick on any size."

    def rule(self) -> AsymmetricCosine:
        if self.dual:
            return AsymmetricCosine(self.n_neighbours, own=0.0, other=self.discount)
        return AsymmetricCosine(self.n_neighbours, own=self.discount, other=self.beta)

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "n_neighbours": Integers(30, 800, log=True),
            "discount": Uniform(0.1, 1.1),
            "beta": Uniform(0, 0.7),
        }

    def _user_links(self, data: Dataset) -> SparseRows:
        return by_user(data).scaled(columns=by_item(data).sizes_to(-self.beta))


@with_settings
class NearestItems(NeighbourhoodEstimator):
    """Item k-nearest neighbours, by asymmetric cosine similarity with shrinkage.

    The score of item i is Σ_j h_j s_ji^power over the history's items j, where
    s_ji = shared users / (users_j^(1 − asymmetry) × users_i^asymmetry + shrinkage).

    Source: Aiolli (2013), Efficient Top-N Recommendation for Very Large Scale Binary Rated
    Datasets.

    Settings:
        asymmetry: 0.5 is the plain cosine. More holds popular items back.
        shrinkage: Lowers the similarity of items that have few users.
        power: Above 1, the nearest neighbours count for more.
    """

    asymmetry: Annotated[float, Field(ge=0, le=1)] = 0.5
    shrinkage: Weight = 5.0
    power: Annotated[float, Field(gt=0, le=4)] = 1.0

    purpose = "Cosine neighbours of items, or in the dual of users."

    def rule(self) -> AsymmetricCosine:
        sides = 1.0 - self.asymmetry, self.asymmetry
        return AsymmetricCosine(self.n_neighbours, *sides, self.shrinkage, self.power)

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "n_neighbours": Integers(30, 800, log=True),
            "discount": Uniform(0, 1),
            "asymmetry": Uniform(0.1, 0.8),
            "power": Uniform(0.6, 2.5),
        }


@stored("ItemNeighbours")
@dataclass(frozen=True, eq=False)
class ItemNeighbours(Retriever):
    """An `ItemToItem` that stores what its links are computed from, which is far smaller."""

    weights: HistoryWeights
    rule: AsymmetricCosine
    items: SparseRows
    """A row for each item, with its users' weights."""

    @cached_property
    def linked(self) -> ItemToItem:
        with Threads(1) as alone:
            return ItemToItem(self.weights, nearest_items(self.items, self.rule, alone))

    @property
    def is_quick_to_link(self) -> bool:
        n_items, n_each = len(self.items), np.bincount(self.items.columns).astype(np.float64)
        n_links = n_items * min(self.rule.n_neighbours, n_items)
        return bool(np.square(n_each).sum() <= _MOST_PAIRS and n_links <= _MOST_LINKS)

    def top(self, queries: Queries, n: int, item_filter: ItemFilter) -> Top:
        return self.linked.top(queries, n, item_filter)

    def score(self, queries: Queries, candidates: Candidates) -> Floats:
        return self.linked.score(queries, candidates)

    def similar(self, item: int) -> Floats:
        return self.linked.similar(item)

    def check(self, sizes: Sizes) -> None:
        require(self.is_quick_to_link, "the items have too many neighbours to find")
        self.linked.links.check(sizes)
        self.linked.check(sizes)
        require(np.isfinite(self.linked.links.values).all(), "the items' links are not finite")


@stored("Peers")
@dataclass(frozen=True, eq=False)
class UserToUser(SparseProduct):
    """Row v of `links` is what being similar to the trained user v adds to each item's score."""

    rule: Similarity
    item_weights: Floats
    """How much each item counts when two users are compared."""
    trained: SparseRows
    """The trained users' items, times those weights."""

    def similar(self, item: int) -> Floats:
        return cosines(self.trained.transposed, item)

    def _left(self, queries: Queries) -> SparseRows:
        asking = self._history(queries).scaled(columns=self.item_weights)
        with Threads(1) as alone:
            return self.rule.weights(asking, self.trained, queries.users, alone)

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        shaped("the trained users", (len(self.trained), self.n_items), self.links, self.trained)
        shaped("the items' weights", (self.n_items,), self.item_weights)
        single_precision(self.item_weights)
