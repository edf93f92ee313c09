"""Synthetic ratings of any size, with long tails of user activity and item popularity."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from svdstack.atomic import atomic_path
from svdstack.data.synthetic import MEAN_RATING


def long_tailed_ratings(
    n_ratings: int, n_users: int | None = None, n_items: int | None = None, *, seed: int = 0
) -> Iterator[pd.DataFrame]:
    """Exactly `n_ratings` whole-star ratings of distinct pairs, about a million at a time.

    The default shape is the Netflix Prize's, scaled: 100M ratings give 480,000 x 17,770.
    """
    n_users = n_users or max(50, round(480_000 * n_ratings / 1e8))
    n_items = n_items or max(1_000, round(17_770 * (n_ratings / 1e8) ** 0.35))
    if not n_users <= n_ratings <= n_users * n_items // 2:
        raise ValueError(f"{n_ratings:,} ratings do not suit {n_users:,} x {n_items:,} ids.")
    rng = np.random.default_rng(seed)
    counts = _long_tailed_counts(rng, n_ratings, n_users, n_items)
    user_factors = rng.normal(0, 0.45, (n_users, 8)).astype(np.float32)
    item_factors = rng.normal(0, 0.45, (n_items, 8)).astype(np.float32)
    user_biases, item_biases = rng.normal(0, 0.4, n_users), rng.normal(0, 0.4, n_items)
    item_ids = rng.permutation(n_items) + 1
    for block in np.array_split(np.arange(n_users), min(n_users, -(-n_ratings // 1_000_000))):
        users = np.repeat(block, counts[block])
        items = _distinct_items(rng, counts[block], n_items)
        signal = np.einsum("ij,ij->i", user_factors[users], item_factors[items])
        signal += MEAN_RATING + user_biases[users] + item_biases[items]
        stars = np.round(signal + rng.normal(0, 0.75, len(users))).clip(1, 5).astype(np.int8)
        yield pd.DataFrame({"user": users + 1, "item": item_ids[items], "rating": stars})


def write_long_tailed(
    path: Path,
    n_ratings: int,
    n_users: int | None = None,
    n_items: int | None = None,
    *,
    seed: int = 0,
) -> Path:
    """Stream `long_tailed_ratings` to a CSV file, in constant memory."""
    without_header = pyarrow.csv.WriteOptions(include_header=False)
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(b"user,item,rating\n")
        for frame in long_tailed_ratings(n_ratings, n_users, n_items, seed=seed):
            pyarrow.csv.write_csv(pa.Table.from_pandas(frame), file, without_header)
    return path


def _long_tailed_counts(
    rng: np.random.Generator, n_ratings: int, n_users: int, n_items: int
) -> NDArray[np.int64]:
    """Each user's number of ratings: at least one, at most every item, `n_ratings` in all."""
    activity = rng.lognormal(0, 1.1, n_users)
    counts = np.ones(n_users, np.int64)
    while missing := n_ratings - counts.sum():
        weights = activity * (counts < n_items)
        counts = np.minimum(counts + rng.multinomial(missing, weights / weights.sum()), n_items)
    return counts


def _distinct_items(
    rng: np.random.Generator, counts: NDArray[np.int64], n_items: int
) -> NDArray[np.int64]:
    """`counts[u]` different items for each user in turn, low numbers far more often.

    Draws that never decrease, plus 0, 1, 2, ..., are distinct without any rejection.
    """
    owner = np.repeat(np.arange(len(counts)), counts)
    draws = np.sort(owner + rng.random(len(owner))) - owner
    rank = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    room = n_items - counts[owner]
    items: NDArray[np.int64] = np.minimum(draws**3 * (room + 1), room).astype(np.int64) + rank
    return items
