"""The re-ranker's features of a candidate against the others in its group."""

from dataclasses import dataclass

import numpy as np

from svdstack.data.candidates import Candidates
from svdstack.data.columns import Column
from svdstack.data.interactions import Ratings
from svdstack.data.queries import Queries
from svdstack.data.stored import stored
from svdstack.features.interaction_features import Features
from svdstack.kernels.groups import against_group

_MEASURES = "rank in the group", "gap to the group's mean", "gap to the group's best"
_OF_THE_QUERY = "user: ", "history: "
"""Features with such a name are the same for a whole group."""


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
