"""Repeat purchases: the items that a user has had before."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

import numpy as np

from svdstack.data.interactions import TARGET_EVENT, Dataset
from svdstack.data.sparse_rows import SparseRows
from svdstack.kernels.threads import Threads
from svdstack.models.parameters import Range, Uniform, with_settings
from svdstack.models.retrievers.base import Exponent, OneStepEstimator, by_item
from svdstack.models.retrievers.scoring import ItemToItem

_PRIOR_USERS = 10  # who come back to every item as often as users do on the whole


@with_settings
class Repeat(OneStepEstimator):
    """Recommends again what the user has had, as in a shop where people buy the same things.

    The score of item i is h_i × (the share of its users who came back to it)^loyalty. Coming back
    is a count above one, or under `--liked-from` a second row. It proposes only seen items, and so
    cannot be used where those are barred. With `--target-event` it proposes all that the user has
    touched, and the share is of those who went on to the target event.

    Source: the personal top frequency baseline, as in Li et al. (2023), A Next Basket
    Recommendation Reality Check.

    Settings:
        loyalty: The power of the item's repurchase rate.
    """

    recency: Exponent = 0.5
    loyalty: Exponent = 0.5

    proposes_only_seen: ClassVar[bool] = True
    version: ClassVar[int] = 2
    purpose = "What the user has had before, where seen items are allowed."

    def build(self, data: Dataset, threads: Threads) -> ItemToItem:
        counts = np.ones_like(data.ratings.values) if data.graded else data.ratings.values
        if data.events is not None:  # So that a pair has a count above 1 if it has the target.
            counts = np.where(data.events == TARGET_EVENT, np.float32(2), np.float32(1e-6))
        items = by_item(replace(data, ratings=replace(data.ratings, values=counts)))
        returns = items.totals((items.values > 1).astype(np.float32))
        usual = (returns.sum() + 1) / (len(items.values) + 1)
        shares = (returns + _PRIOR_USERS * usual) / (items.sizes + _PRIOR_USERS)
        links = SparseRows.diagonal(np.asarray(shares**self.loyalty, np.float32))
        return ItemToItem(self.history_weights(data), links)

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {"loyalty": Uniform(0, 2)}
