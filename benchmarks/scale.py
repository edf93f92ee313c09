"""Time and memory on synthetic long-tailed ratings, up to the size of the Netflix Prize.

python benchmarks/scale.py [--parts growth netflix recommend shop]

The largest part needs 12 GB of memory and 8 GB of temporary disk.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from measuring import Cost, cost_of
from svdstack.features.shop import purchases
from svdstack.features.synthetic import write_long_tailed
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


def netflix(folder: Path) -> None:
    write_long_tailed(folder / "train.csv", 100_000_000, 480_000, 17_770)
    what = "`train svdpp`, 100M ratings, 480,000 × 17,770"
    command(what, folder, "train", "svdpp", "--train=train.csv", "--save=model")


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


def main() -> None:
    parts = {part.__name__: part for part in (growth, netflix, recommend, shop)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    options = parser.parse_args()
    print_header("command", "seconds", "peak MB")
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder))


if __name__ == "__main__":
    main()
