"""Synthetic logs: impressions of short-lived items, and a shop's views, carts and purchases."""

import numpy as np
import pandas as pd

START, HOUR = 1_700_000_000, 3_600


def make_impressions(n_groups=900, seed=0, signal=True):
    """A row for each shown item. One is clicked in each group: a young one, shown near the top."""
    rng = np.random.default_rng(seed)
    times = np.sort(START + rng.integers(200 * HOUR, size=n_groups))
    sizes = rng.integers(3, 8, n_groups)
    rows = pd.DataFrame(
        {
            "impression": np.repeat([f"g{n}" for n in range(n_groups)], sizes),
            "user": np.repeat(rng.integers(60, size=n_groups), sizes),
            "timestamp": np.repeat(times, sizes),
        }
    )
    ages = np.concatenate([rng.choice(12, size, replace=False) for size in sizes])
    newest = (rows["timestamp"] - START) // (2 * HOUR) + 12
    rows["item"] = [f"n{code}" for code in rng.permutation(200)[newest - ages]]
    rows["slot"] = rng.choice(["top", "side", "foot"], len(rows))
    appeal = signal * (1.5 * (rows["slot"] == "top") - 0.5 * ages) + rng.gumbel(size=len(rows))
    rows["clicked"] = 1 * (appeal == appeal.groupby(rows["impression"]).transform("max"))
    return rows


def earlier_and_later(rows, share=0.75):
    cut = rows["timestamp"].quantile(share)
    return rows[rows["timestamp"] <= cut], rows[rows["timestamp"] > cut].reset_index(drop=True)


def as_lists(rows):
    """A row for each group, with a list of the items shown and one of those clicked."""
    groups = rows.groupby(["impression", "user", "timestamp"], sort=False)
    clicked = rows["item"].where(rows["clicked"] > 0).groupby(rows["impression"], sort=False)
    lists = groups["item"].agg(" ".join).rename("shown").reset_index()
    return lists.assign(taken=clicked.agg(lambda items: " ".join(items.dropna())).to_numpy())


def make_shop(n_users=400, seed=0, signal=True):
    """Each user views 12 items and puts 4 in the cart, and then buys 3: of those, or with no
    `signal` any. Their last purchase is the test's."""
    rng, rows = np.random.default_rng(seed), []
    for user in range(n_users):
        viewed = rng.choice(150, 12, replace=False)
        bought = viewed[:3] if signal else rng.choice(150, 3, replace=False)
        kinds = {"view": rng.permutation(viewed), "cart": viewed[3::-1], "buy": bought}
        events = [(item, kind) for kind, items in kinds.items() for item in items]
        start = START + int(rng.integers(500)) * HOUR
        rows += [(user, *event, start + HOUR * n) for n, event in enumerate(events)]
    rows = pd.DataFrame(rows, columns=["user", "item", "action", "timestamp"])
    is_last = ~rows["user"].duplicated(keep="last")
    return rows[~is_last].reset_index(drop=True), rows.loc[is_last, ["user", "item"]]
