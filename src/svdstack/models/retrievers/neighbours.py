"""Item-based neighbourhood models: RP3beta and item k-NN. Their duals are user-based."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset
from svdstack.data.queries import Queries
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import Sizes, shaped, single_precision, stored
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
from svdstack.models.retrievers.scoring import ItemToItem, SparseProduct, cosines
from svdstack.models.retrievers.similarity import AsymmetricCosine, Similarity, nearest_items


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

    def build(self, data: Dataset, threads: Threads) -> ItemToItem | UserToUser:
        if not self.dual:
            return ItemToItem(self.history_weights(data), self._item_links(data, threads))
        weights = by_item(data).sizes_to(-self.discount / 2)
        trained, links = by_user(data).scaled(columns=weights), self._user_links(data)
        return UserToUser(self.history_weights(data), links, self.rule(), weights, trained)

    def why_not(self, data: Dataset) -> str | None:
        side, via = ("users", by_item) if self.dual else ("items", by_user)
        return super().why_not(data) or too_slow(pairs_within(via(data)), f"comparing the {side}")

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        links = 0 if self.dual else 40 * n_items * min(self.n_neighbours, n_items)
        return super().memory(n_ratings, n_users, n_items) + 16 * n_ratings + links

    def _item_links(self, data: Dataset, threads: Threads) -> SparseRows:
        return nearest_items(discounted(data, self.discount), self.rule(), threads)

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
