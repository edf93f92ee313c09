"""Models of each item's nearest items: RP3beta, neighbours and SLIM. Their duals have users'."""

from abc import abstractmethod
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from svdstack.data.interactions import Dataset
from svdstack.data.sparse_rows import SparseRows
from svdstack.kernels.threads import Threads
from svdstack.models.parameters import Choice, Integers, Range, Uniform, with_settings
from svdstack.models.retrievers.base import (
    Exponent,
    Neighbourhood,
    OneStepEstimator,
    PositiveWeight,
    Weight,
    by_item,
    by_user,
    pairs_within,
    too_slow,
)
from svdstack.models.retrievers.fitted import NO_SCALE, ItemLinks, Peers
from svdstack.models.retrievers.similarity import AsymmetricCosine, SlimWeights


@with_settings
class _Nearest(OneStepEstimator):
    n_neighbours: Neighbourhood = 200
    discount: Exponent = 0.5
    """A user whom two items share counts for (the size of their history)^−discount.

    In the dual, an item that two users share counts for (its number of users)^−discount.
    """

    has_dual: ClassVar[bool] = True

    @abstractmethod
    def rule(self) -> AsymmetricCosine | SlimWeights: ...

    def build(self, data: Dataset, threads: Threads) -> ItemLinks | Peers:
        if not self.dual:
            return ItemLinks(NO_SCALE, self.history(data), self._item_links(data, threads))
        weights = by_item(data).sizes_to(-self.discount / 2)
        trained, links = by_user(data).scaled(columns=weights), self._user_links(data)
        return Peers(NO_SCALE, self.history(data), links, self.rule(), weights, trained)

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
class RP3Beta(_Nearest):
    """A walk from the user to an item, a user and an item, with popular ends held back.

    Each step's chance is raised to `discount`, the paper's α. The dual keeps each user's
    likeliest users, in place of each item's likeliest items.
    """

    beta: Exponent = 0.3
    """An item's score is divided by its number of users to this power."""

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
class NearestItems(_Nearest):
    """Σ_j history_uj s_ji^power, with s a shrunk and lopsided cosine."""

    asymmetry: Annotated[float, Field(ge=0, le=1)] = 0.5
    """s_ji = overlap / (size_j^(1 − asymmetry) × size_i^asymmetry + shrinkage)."""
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


@with_settings
class SLIM(_Nearest):
    """Each item's column is regressed on those of its nearest items, with weights of 0 or more."""

    l1: Weight = 0.01
    l2: PositiveWeight = 20.0
    dropout: Weight = 0.5
    """Adds this multiple of a neighbour's squared length to its `l2`."""

    purpose = "Each item regressed on its neighbours: often the best alone."

    def rule(self) -> SlimWeights:
        return SlimWeights(
            AsymmetricCosine(self.n_neighbours, 0.5, 0.5), self.l1, self.l2, self.dropout
        )

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "n_neighbours": Choice((100, 200, 400)),
            "discount": Uniform(0, 1),
            "l2": Uniform(0.3, 300, log=True),
            "dropout": Uniform(0.05, 5, log=True),
        }

    def why_not(self, data: Dataset) -> str | None:
        # Each sweep reads every neighbour's entries, and neighbours tend to be the larger rows.
        n_terms = 10.0 * self.n_neighbours * len(data.ratings)
        return super().why_not(data) or too_slow(n_terms, "the regressions")

    def _item_links(self, data: Dataset, threads: Threads) -> SparseRows:
        rule, items = self.rule(), discounted(data, self.discount)
        nearest = nearest_items(items, rule.nearest, threads)
        return rule.regress(items, items, nearest, threads).transposed


def nearest_items(
    items: SparseRows, rule: AsymmetricCosine | SlimWeights, threads: Threads
) -> SparseRows:
    return rule.weights(items, items, np.arange(len(items), dtype=np.int32), threads)


def discounted(data: Dataset, discount: float) -> SparseRows:
    """A row for each item, such that a shared user adds their size^−discount to a product."""
    return by_item(data).scaled(columns=by_user(data).sizes_to(-discount / 2))
