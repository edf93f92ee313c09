"""Synthetic competitions with known structure, for the demo and the tests."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.atomic import atomic_path
from svdstack.data.times import DAY, places_within

FIRST_DAY = 19_000
N_DAYS = 120
MEAN_RATING = 3.4
AISLE = 40
"""The number of items in an aisle: a cluster that the same users buy from."""
_RANDOM_SHARE = 0.2  # of the purchases come from any aisle
_ROWS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class DemoFiles:
    """Where the tables of a `Demo` were written."""

    train: Path
    test: Path
    sample_submission: Path
    history: Path
    solution: Path


@dataclass(frozen=True, eq=False)
class Demo:
    """A synthetic competition. `solution` has the test file's rows, in order."""

    train: pd.DataFrame
    test: pd.DataFrame
    sample_submission: pd.DataFrame
    history: pd.DataFrame
    solution: pd.DataFrame
    noise_floor: float
    """The test RMSE of an oracle that knows every planted parameter."""

    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: getattr(self, name) for name in DemoFiles.__dataclass_fields__}

    def write(self, folder: Path) -> DemoFiles:
        """Save each table in `folder` as a CSV file of the same name."""
        paths = {name: folder / f"{name}.csv" for name in self.tables()}
        write_tables({paths[name]: table for name, table in self.tables().items()})
        return DemoFiles(**paths)


def write_tables(tables: dict[Path, pd.DataFrame]) -> None:
    for path, table in tables.items():
        with atomic_path(path) as partial:
            table.to_csv(partial, index=False, lineterminator="\n")


def make_demo(
    n_users: int = 1_200,
    n_items: int = 400,
    *,
    ratings_per_user: int = 36,
    n_factors: int = 4,
    noise: float = 0.5,
    seed: int = 0,
) -> Demo:
    """Ratings from 1 to 5 in half steps, from planted biases, factors and day effects.

    Users look at what suits their taste and rate half of it. The other half is the history,
    which therefore reveals their factors. Three users in a hundred have no training rating.
    """
    rng = np.random.default_rng(seed)
    tastes = rng.normal(size=(n_users, n_factors))
    affinity = tastes @ rng.normal(size=(n_factors, n_items)) / np.sqrt(n_factors)
    appeal = 1.2 * affinity + rng.normal(0, 0.8, n_items) + rng.gumbel(size=affinity.shape)
    n_seen = (2 * ratings_per_user * rng.lognormal(-0.18, 0.6, n_users)).clip(6, 0.6 * n_items)
    seen = (-appeal).argsort(axis=1).argsort(axis=1) < n_seen[:, None]
    users, items = np.nonzero(seen)
    rated = rng.random(len(users)) < 0.5
    history = pd.DataFrame({"user": users[~rated] + 1, "item": items[~rated] + 1})
    users, items = users[rated], items[rated]

    visit_days = rng.integers(N_DAYS, size=(n_users, 4))
    days = visit_days[users, rng.integers(4, size=len(users))]
    signal = (
        0.55 * affinity[users, items]
        + rng.normal(0, 0.35, n_users)[users]
        + rng.normal(0, 0.35, n_items)[items]
        + rng.normal(0, 0.12, N_DAYS)[days]
        + rng.normal(0, 0.18, (n_users, N_DAYS))[users, days]
    )
    signal += MEAN_RATING - signal.mean()
    ratings = pd.DataFrame(
        {
            "user": users + 1,
            "item": items + 1,
            "rating": _half_stars(signal + rng.normal(0, noise, len(users))),
            "timestamp": (FIRST_DAY + days) * DAY + rng.integers(DAY, size=len(users)),
        }
    )

    is_new = rng.permutation(n_users) < max(1, 0.03 * n_users)
    in_test = rng.random(len(users)) < 0.12
    in_train = ~in_test & ~is_new[users]
    test = ratings[in_test].reset_index(drop=True)
    # Rounding and clipping move the best guess away from the signal, so average over the noise.
    oracle = _half_stars(signal[in_test, None] + rng.normal(0, noise, 512)).mean(axis=1)
    pair_ids = test["user"].astype(str) + "_" + test["item"].astype(str)
    return Demo(
        train=ratings[in_train].reset_index(drop=True),
        test=test.drop(columns="rating"),
        sample_submission=pd.DataFrame({"Id": pair_ids, "rating": 3.0}),
        history=history,
        solution=test.drop(columns="timestamp"),
        noise_floor=float(np.sqrt(np.mean((oracle - test["rating"].to_numpy()) ** 2))),
    )


def _half_stars(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return (np.round(2 * values) / 2).clip(1, 5)


def purchases(
    n_rows: int, n_users: int, n_items: int, *, again: float = 0.0, seed: int = 0
) -> Iterator[pd.DataFrame]:
    """A synthetic log of user, item and timestamp, in frames that each hold whole users.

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
        aisles = np.where(
            rng.random(size) < _RANDOM_SHARE, n_aisles * rng.random(size) ** 2, aisles
        )
        items = aisles.astype(int) * AISLE + (AISLE * rng.random(size) ** 2).astype(int)
        back = np.ceil(places * rng.random(size)).astype(int) * (rng.random(size) < again)
        times = ((FIRST_DAY + N_DAYS * moments) * DAY).astype(np.int64)
        bought = ids[items[np.arange(size) - back]]
        yield pd.DataFrame({"user": users + 1, "item": bought, "timestamp": times})


def make_shop(
    n_users: int = 1_500, n_items: int = 800, *, again: float = 0.0, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A synthetic shop's training and test purchases: the test is the latest sixth of them."""
    rows = pd.concat(purchases(30 * n_users, n_users, n_items, again=again, seed=seed))
    rows = rows if again else rows.drop_duplicates(["user", "item"])
    late = rows["timestamp"] > rows["timestamp"].quantile(5 / 6)
    return rows[~late].reset_index(drop=True), rows[late].reset_index(drop=True)


def make_sessions(
    n_sessions: int = 4_000, n_items: int = 600, *, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """A synthetic shop's clicks: training sessions, later sessions so far, and their next clicks.

    Half of the clicks follow one of the five links on the last item's page. Most others stay in
    the aisle where the session began.
    """
    rng, n_aisles, longest = np.random.default_rng(seed), n_items // AISLE, 12

    def item_in(aisles: NDArray[np.int64]) -> NDArray[np.int64]:
        return aisles * AISLE + (AISLE * rng.random(aisles.shape) ** 2).astype(np.int64)

    links = item_in(np.repeat(np.arange(n_aisles), 5 * AISLE)).reshape(-1, 5)
    first_aisles = rng.integers(n_aisles, size=n_sessions)
    clicks = [item_in(first_aisles)]
    for _ in range(longest - 1):
        strays = rng.random(n_sessions) < _RANDOM_SHARE
        browsed = item_in(np.where(strays, rng.integers(n_aisles, size=n_sessions), first_aisles))
        linked = links[clicks[-1], rng.integers(5, size=n_sessions)]
        clicks.append(np.where(rng.random(n_sessions) < 0.5, linked, browsed))

    lengths = 1 + rng.geometric(0.25, n_sessions).clip(max=longest - 1)
    sessions, places = np.nonzero(np.arange(longest) < lengths[:, None])
    starts = FIRST_DAY * DAY + np.sort(rng.integers(N_DAYS * DAY, size=n_sessions))
    ids = rng.permutation(n_aisles * AISLE) + 1
    rows = pd.DataFrame(
        {
            "session": sessions + 1,
            "item": ids[np.array(clicks)[places, sessions]],
            "timestamp": starts[sessions] + 60 * places,
        }
    )
    is_later, is_last = sessions >= 5 / 6 * n_sessions, places == lengths[sessions] - 1
    train, history, answers = rows[~is_later], rows[is_later & ~is_last], rows[is_later & is_last]
    return train, history, answers.drop(columns="timestamp")
