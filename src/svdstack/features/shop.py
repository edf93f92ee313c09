"""A made-up shop: who bought what, and when."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from svdstack.features.row_order import places_within
from svdstack.features.synthetic import FIRST_DAY, N_DAYS
from svdstack.features.time_units import DAY

AISLE = 40
"""Items that the same people like."""
_WHIMS = 0.2  # of the purchases, which come from any aisle
_ROWS_AT_ONCE = 1_000_000


def purchases(
    n_rows: int, n_users: int, n_items: int, *, again: float = 0.0, seed: int = 0
) -> Iterator[pd.DataFrame]:
    """User, item and timestamp, for whole users at a time.

    Each user has three aisles, and drifts from the first to the last. About `again` of the rows
    repeat one of the user's earlier ones. Other repeats come by chance.
    """
    rng, n_aisles = np.random.default_rng(seed), n_items // AISLE
    activity = rng.lognormal(0, 0.8, n_users)
    counts = 1 + rng.multinomial(n_rows - n_users, activity / activity.sum())
    favourites = (n_aisles * rng.random((n_users, 3)) ** 1.2).astype(int)
    ids = rng.permutation(n_aisles * AISLE) + 1
    for block in np.array_split(np.arange(n_users), 1 + n_rows // _ROWS_AT_ONCE):
        users = np.repeat(block, counts[block])
        size, places = len(users), places_within(users)
        moments = np.sort(users + rng.random(size)) - users
        aisles = favourites[users, (3 * moments + rng.normal(0, 0.8, size)).clip(0, 2).astype(int)]
        aisles = np.where(rng.random(size) < _WHIMS, n_aisles * rng.random(size) ** 2, aisles)
        items = aisles.astype(int) * AISLE + (AISLE * rng.random(size) ** 2).astype(int)
        back = np.ceil(places * rng.random(size)).astype(int) * (rng.random(size) < again)
        times = ((FIRST_DAY + N_DAYS * moments) * DAY).astype(np.int64)
        bought = ids[items[np.arange(size) - back]]
        yield pd.DataFrame({"user": users + 1, "item": bought, "timestamp": times})


def make_shop(
    n_users: int = 1_500, n_items: int = 800, *, again: float = 0.0, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The purchases before the last sixth of the time, and those in it."""
    rows = pd.concat(purchases(30 * n_users, n_users, n_items, again=again, seed=seed))
    rows = rows if again else rows.drop_duplicates(["user", "item"])
    late = rows["timestamp"] > rows["timestamp"].quantile(5 / 6)
    return rows[~late].reset_index(drop=True), rows[late].reset_index(drop=True)
