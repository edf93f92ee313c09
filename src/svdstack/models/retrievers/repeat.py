"""What a user has had before, for shops where people buy again."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from svdstack.data.interactions import Dataset
from svdstack.data.sparse_rows import SparseRows
from svdstack.kernels.threads import Threads
from svdstack.models.parameters import Range, Uniform, with_settings
from svdstack.models.retrievers.base import Exponent, OneStepEstimator, by_item
from svdstack.models.retrievers.fitted import NO_SCALE, ItemLinks

_PRIOR_USERS = 10  # who come back to every item as often as users do on the whole


@with_settings
class Repeat(OneStepEstimator):
    """The item's weight in the user's history × (the share of its users who came back)^loyalty.

    It proposes only seen items, so it has nothing to say where those are barred. Coming back is
    a count above one, or under `--liked-from` a second row.
    """

    recency: Exponent = 0.5
    loyalty: Exponent = 0.5

    proposes_only_seen: ClassVar[bool] = True
    version: ClassVar[int] = 2
    purpose = "What the user has had before, where seen items are allowed."

    def build(self, data: Dataset, threads: Threads) -> ItemLinks:
        once_each = replace(data.ratings, values=np.ones_like(data.ratings.values))
        items = by_item(replace(data, ratings=once_each) if data.graded else data)
        returns = items.totals((items.values > 1).astype(np.float32))
        usual = (returns.sum() + 1) / (len(items.values) + 1)
        shares = (returns + _PRIOR_USERS * usual) / (items.sizes + _PRIOR_USERS)
        weights = np.asarray(shares**self.loyalty, np.float32)
        links = SparseRows.of_table(np.arange(len(items))[:, None], weights[:, None], len(items))
        return ItemLinks(NO_SCALE, self.history(data), links)

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {"loyalty": Uniform(0, 2)}
