"""Does the local score predict the test score? MovieLens 100K, split three ways.

python benchmarks/validation.py FOLDER [--preset fast] [--seed 1234] [--by new-users]

FOLDER holds u1.base and u1.test as GroupLens publishes them, at any depth.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import svdstack
from svdstack.io.loading import load_competition
from svdstack.splitting.splitters import RatingSplitter
from svdstack.tasks.local_split import choose_test_rows

TEST_SETS = {
    "random": "random",
    "user-latest": "each user's latest",
    "new-users": "90% from new users",
}


def read_movielens(folder: Path) -> pd.DataFrame:
    paths = [next(folder.rglob(name), None) for name in ("u1.base", "u1.test")]
    if None in paths:
        raise SystemExit(f"{folder} does not hold u1.base and u1.test.")
    names = ["user", "item", "rating", "timestamp"]
    parts = [pd.read_csv(path, sep="\t", names=names) for path in paths]
    return pd.concat(parts).sort_values(["user", "item"], ignore_index=True)


def compare(ratings: pd.DataFrame, by: str, seed: int, preset: str, workspace: str) -> list[str]:
    in_test = choose_test_rows(load_competition(ratings), by, seed=seed)
    data = {"train": ratings[~in_test], "test": ratings[in_test]}
    picked = RatingSplitter(load_competition(**data)).split().scheme
    cells = [TEST_SETS[by], f"`{picked}`"]
    for split in ("auto", "random"):
        run = svdstack.run(
            **data, split=split, preset=preset, save_model=False, workspace=workspace
        )
        cells += [
            f"{run.cv_rmse:.4f}",
            f"{run.test_rmse:.4f}",
            f"{run.cv_rmse - run.test_rmse:+.4f}",
        ]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--seed", type=int, default=1234, help="of the split into train and test")
    parser.add_argument("--by", choices=TEST_SETS, help="only this test set")
    args = parser.parse_args()
    ratings = read_movielens(args.folder)
    print("| test set | `auto` picks | its CV | test | gap | random folds' CV | test | gap |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as workspace:
        for by in [args.by] if args.by else TEST_SETS:
            cells = compare(ratings, by, args.seed, args.preset, workspace)
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
