"""Time and memory on synthetic long-tailed ratings, up to the size of the Netflix Prize.

python benchmarks/scale.py [--parts growth members context netflix recommend shop sessions groups]

The largest part needs 16 GB of memory and 8 GB of temporary disk.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from long_tailed import long_tailed_ratings, write_long_tailed
from measuring import Cost, cost_of, timed
from svdstack.data.synthetic import purchases
from svdstack.models.registry import create
from tasks import SVDSTACK, print_header, print_row


def command(what: str, folder: Path, *arguments: object) -> Cost:
    cost = cost_of(SVDSTACK, *arguments, cwd=folder, stderr=subprocess.DEVNULL)
    print_row(what, f"{cost.seconds:.0f}", f"{cost.peak_mb:.0f}")
    return cost


def growth(folder: Path) -> None:
    costs = []
    for millions in (1, 10):
        write_long_tailed(folder / "train.csv", millions * 1_000_000)
        flags = ["--train=train.csv", "--preset=fast", f"--workspace={millions}"]
        costs.append(command(f"`run --preset fast`, {millions}M ratings", folder, "run", *flags))
    print_row("10M ÷ 1M", *(f"{large / small:.1f}" for small, large in zip(*costs, strict=True)))


def _timed_ratings(n_ratings: int) -> pd.DataFrame:
    """Each user rates in twenty sittings of under half an hour, days apart."""
    rows = pd.concat(long_tailed_ratings(n_ratings, n_ratings // 200, n_ratings // 400))
    rng = np.random.default_rng(0)
    joined = rng.integers(1e9, 1.2e9, len(rows))[rows["user"]]
    since = 1_000_000 * rng.integers(20, size=len(rows)) + rng.integers(1500, size=len(rows))
    return rows.assign(timestamp=joined + since).sample(frac=1, random_state=0)


def members(folder: Path) -> None:
    """One fit on one thread, as the ratings, the users and the items all grow tenfold."""
    sizes = [_timed_ratings(n) for n in (200_000, 1_000_000, 10_000_000)]  # the first compiles
    for name in ("time-svdpp", "knn"):
        fit = create(name).fit
        _, small, large = (timed(fit, rows.drop(columns="rating"), rows.rating) for rows in sizes)
        print_row(f"`{name}`, 10M ÷ 1M", f"{large / small:.1f}", "")


def _ratings_in_context(n_ratings: int, n_columns: int) -> pd.DataFrame:
    """Each column is one of eight categories, which shifts the rating."""
    rows = pd.concat(long_tailed_ratings(n_ratings, n_ratings // 50, n_ratings // 100))
    rng = np.random.default_rng(0)
    for column in range(n_columns):
        codes = rng.integers(8, size=len(rows))
        rows[f"c{column}"] = np.array(list("abcdefgh"))[codes]
        rows["rating"] += rng.normal(0, 0.5 / n_columns**0.5, 8)[codes]
    return rows.sample(frac=1, random_state=0)


def context(folder: Path) -> None:
    """The trees and their features, as the rows and then the columns grow tenfold."""
    flags = "--train=train.csv", "--test=test.csv", "--models=biased-svd,boosted", "--trials=0"
    for n_ratings, n_columns in (50_000, 5), (500_000, 5), (50_000, 50):
        rows, cut = _ratings_in_context(n_ratings, n_columns), n_ratings // 10
        rows[cut:].to_csv(folder / "train.csv", index=False)
        rows[:cut].drop(columns="rating").to_csv(folder / "test.csv", index=False)
        what = f"`biased-svd` and `boosted`, untuned, {n_ratings:,} rows, {n_columns} more columns"
        command(what, folder, "run", *flags, f"--workspace={n_ratings}-{n_columns}")


def netflix(folder: Path) -> None:
    write_long_tailed(folder / "train.csv", 100_000_000, 480_000, 17_770)
    what = "`run --preset fast`, 100M ratings, 480,000 × 17,770"
    command(what, folder, "run", "--train=train.csv", "--preset=fast")


def recommend(folder: Path) -> None:
    write_long_tailed(folder / "train.csv", 3_000_000, 130_000, 5_000)
    flags = ["--train=train.csv", "--save=model"]
    cost_of(SVDSTACK, "train", "svdpp", *flags, cwd=folder, stderr=subprocess.DEVNULL)
    what = "`recommend`, top 10 for 130,000 users × 5,000 items"
    command(what, folder, "recommend", "model", "--out=top.csv")


def shop(folder: Path) -> None:
    with (folder / "train.csv").open("w") as file:
        for n, rows in enumerate(purchases(30_000_000, 1_000_000, 100_000, again=0.2)):
            rows.to_csv(file, index=False, header=not n)
    flags = "--train=train.csv", "--metric=map@12", "--allow-seen", "--preset=fast"
    what = "`run --preset fast`, lists for 1M users from 30M purchases of 100,000 items"
    command(what, folder, "run", *flags)


def sessions(folder: Path) -> None:
    """Sessions of eight events on average, as the events, sessions and items all grow tenfold."""
    flags = "--train=train.csv", "--test-history=test.csv", "--metric=mrr@20", "--preset=fast"
    costs = []
    for n_events in (3_000_000, 30_000_000):
        n_trained, n_tested = n_events // 8, n_events // 30
        n_sessions = n_trained + n_tested
        with (folder / "train.csv").open("w") as train, (folder / "test.csv").open("w") as test:
            for n, rows in enumerate(purchases(8 * n_sessions, n_sessions, n_events // 60)):
                rows[rows["user"] <= n_trained].to_csv(train, index=False, header=not n)
                rows[rows["user"] > n_trained].to_csv(test, index=False, header=not n)
        what = f"`run --preset fast`, {n_tested:,} new sessions from {n_events:,} events"
        costs.append(command(what, folder, "run", *flags, f"--workspace={n_events}"))
    print_row("30M ÷ 3M", *(f"{large / small:.1f}" for small, large in zip(*costs, strict=True)))


def _impressions(n_groups: int, start: int, rng: np.random.Generator) -> pd.DataFrame:
    """A week of groups of ten. A new item appears each minute, and young ones are clicked more."""
    times = np.sort(start + rng.integers(7 * 86_400, size=n_groups))
    ages = rng.geometric(1 / 60, (n_groups, 10)).cumsum(axis=1)
    appeal = rng.gumbel(size=ages.shape) - ages / 200
    return pd.DataFrame(
        {
            "impression": np.arange(start, start + n_groups).repeat(10),
            "user": (100_000 * rng.random(n_groups) ** 2).astype(int).repeat(10),
            "timestamp": times.repeat(10),
            "item": (times[:, None] // 60 - ages).ravel(),
            "clicked": 1 * (appeal == appeal.max(axis=1, keepdims=True)).ravel(),
        }
    )


def groups(folder: Path) -> None:
    rng, start = np.random.default_rng(0), 1_700_000_000
    _impressions(1_000_000, start, rng).to_csv(folder / "train.csv", index=False)
    test = _impressions(1_000_000, start + 7 * 86_400, rng).drop(columns="clicked")
    test.to_csv(folder / "test.csv", index=False)
    del test
    flags = "--train=train.csv", "--candidates=test.csv", "--group=impression", "--preset=fast"
    what = "`run --preset fast`, 10M candidates in 1M groups, from 10M logged ones"
    command(what, folder, "run", *flags, "--metric=ndcg@10")


def main() -> None:
    every = growth, members, context, netflix, recommend, shop, sessions, groups
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    options = parser.parse_args()
    print_header("command", "seconds", "peak MB")
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder))


if __name__ == "__main__":
    main()
