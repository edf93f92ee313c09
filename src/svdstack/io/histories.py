"""Histories that come with queries: from --test-history, or given to `recommend`."""

from dataclasses import replace

import numpy as np
import pandas as pd

from svdstack.arrays import Codes, Seconds
from svdstack.data.ids import UNKNOWN
from svdstack.data.interactions import Layout, Pairs, Ratings
from svdstack.data.times import places_within, with_ties_in_order
from svdstack.io.training_set import without_copies


def complete_histories(given: Ratings, users: Codes, trained: Ratings, layout: Layout) -> Ratings:
    """All that these users have done when they ask: their training rows, and then the given ones.

    Unknown items are left out, and so are training rows that are given again, or that come after
    the user's last given row.
    """
    given = given.take(np.isin(given.pairs.users, users) & (given.pairs.items != UNKNOWN))
    own = trained.take(np.isin(trained.pairs.users, users))
    asked, are_real = given.pairs, given.pairs.times is not None and layout.time_format != "order"
    if trained.pairs.times is None:
        asked = replace(asked, times=None)
    elif asked.times is None or not are_real:
        asked = replace(asked, times=_after(float(np.nanmax(trained.pairs.times)), asked))
    elif layout.ties_in_order:
        asked = replace(asked, times=with_ties_in_order(asked.users, asked.times))
    own = without_copies(own, asked if are_real else replace(asked, times=None))
    if own.pairs.times is not None and asked.times is not None:
        lasts = pd.Series(asked.times).groupby(asked.users).max().reindex(own.pairs.users)
        own = own.take(~(own.pairs.times > lasts.to_numpy()))
    return Ratings.joined(own, Ratings(Pairs(asked.users, asked.items, asked.times), given.values))


def _after(moment: float, rows: Pairs) -> Seconds:
    """Times after this one, a second apart, in the order of each user's times or else rows."""
    order = np.lexsort((np.zeros(len(rows)) if rows.times is None else rows.times, rows.users))
    times = np.empty(len(rows))
    times[order] = moment + 1 + places_within(rows.users[order])
    return times
