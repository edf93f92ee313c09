"""Encoded rows as the DataFrames of raw ids that a user's own code is handed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from svdstack.arrays import Codes
from svdstack.data.columns import Column
from svdstack.data.ids import IdMap
from svdstack.data.interactions import TARGET_EVENT, Pairs, Ratings
from svdstack.data.queries import Queries


@dataclass(frozen=True, eq=False)
class Decoder:
    users: IdMap
    items: IdMap
    events: tuple[str, ...] = ()

    def pairs(self, pairs: Pairs, with_context: bool = False) -> pd.DataFrame:
        """user, item, any time, and on request the context."""
        columns: dict[str, Any] = {
            "user": self.users.decode(pairs.users),
            "item": self.items.decode(pairs.items),
        }
        if pairs.times is not None:
            columns["time"] = pairs.times
        for name, column in pairs.context.items() if with_context else ():
            columns.setdefault(name, as_series(column))
        return pd.DataFrame(columns)

    def interactions(self, rows: Ratings) -> pd.DataFrame:
        """user, item, any time, the value, any kind of event, and the context of logged rows."""
        frame = self.pairs(replace(rows.pairs, context={}))
        frame["value"] = np.ones_like(rows.values) if self.events else rows.values
        if self.events:
            kinds = pd.Series(self.events, TARGET_EVENT + np.arange(len(self.events)), "str")
            frame["event"] = kinds.reindex(rows.values.astype(np.int64)).array
        for name, column in rows.pairs.context.items():
            if column.is_read and name not in frame:
                frame[name] = as_series(column)
        return frame

    def histories(self, queries: Queries) -> tuple[Codes, pd.DataFrame]:
        """The queries' histories, one after another and oldest first, and the query of each row."""
        (owners, at), known = queries.interactions, queries.histories
        if known.rows.pairs.times is not None:
            at = at[np.lexsort((known.rows.pairs.times[at], owners))]  # `owners` is sorted already.
        values = known.rows.values if known.ratings is None else known.ratings
        pairs = replace(known.rows.pairs, context={}).take(at)
        return owners, self.interactions(Ratings(pairs, values[at]))


def as_series(column: Column) -> pd.Series[Any]:
    """Numbers and dates as floats, and all else as text."""
    values = pd.Series(column.written)
    return values if values.dtype.kind == "f" else values.astype("str").where(values.notna())
