"""The re-ranker's features of a candidate against the others in its group."""

from dataclasses import dataclass

import numpy as np

from svdstack.arrays import Floats
from svdstack.data.candidates import Candidates
from svdstack.data.columns import Column
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Ratings, SideFeatures
from svdstack.data.queries import Queries
from svdstack.data.stored import Sizes, require, stored
from svdstack.features.interaction_features import Features, as_columns
from svdstack.kernels.groups import against_group

_MOST_NUMBERS = 8
_MEASURES = "rank in the group", "gap to the group's mean", "gap to the group's best"
_OF_THE_QUERY = "user: ", "history: "
"""Features with such a name are the same for a whole group."""


@stored("ItemNumbers")
@dataclass(frozen=True, eq=False)
class ItemNumbers:
    """The numbers of the items' side table, such as a price, to be set against the group's."""

    table: Floats
    """A row for each item, and a last one for unknown items."""

    @staticmethod
    def of(side: SideFeatures) -> "ItemNumbers":
        # Only standardised numbers are ever negative.
        numbers = np.unique(side.matrix.indices[side.matrix.data < 0])[:_MOST_NUMBERS]
        return ItemNumbers(np.pad(side.matrix[:, numbers].toarray(), ((0, 1), (0, 0))))

    def fit(self, known: Ratings) -> Features:
        return self._columns

    def _columns(self, queries: Queries, candidates: Candidates) -> dict[str, Column]:
        rows = self.table[known_or_last(candidates.pairs.items, len(self.table))]
        return as_columns((f"item: number {n}", values) for n, values in enumerate(rows.T, 1))

    def check(self, sizes: Sizes) -> None:
        require(self.table.ndim == 2 and len(self.table), "a side table is no table")


@stored("GroupFeatures")
@dataclass(frozen=True)
class GroupFeatures:
    """The group's size, and each earlier column of numbers set against the group's others."""

    def fit(self, known: Ratings) -> Features:
        return self._columns

    def _columns(self, queries: Queries, candidates: Candidates) -> dict[str, Column]:
        starts = Candidates.by_group(candidates.pairs, candidates.n_items).starts
        sizes = np.diff(starts)
        columns = {"group: size": Column("number", sizes.repeat(sizes).astype(np.float32))}
        for name, column in candidates.pairs.context.items():
            is_shared = name.startswith(_OF_THE_QUERY)
            if column.kind in ("number", "date", "estimate") and not is_shared:
                found = against_group(starts, column.numbers.astype(np.float64))
                if column.numbers.dtype == np.float16:
                    found = found.clip(-6e4, 6e4).astype(np.float16)
                for measure, values in zip(_MEASURES, found, strict=True):
                    columns[f"{name}: {measure}"] = Column("number", values)
        return columns
