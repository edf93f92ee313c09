"""The five public competitions that docs/accuracy.md describes, and tables to print."""

import sys
from pathlib import Path

import pandas as pd

SVDSTACK = Path(sys.executable).with_name("svdstack")
FILES = {
    "ml-100k": {
        "train": "train.csv",
        "test": "test.csv",
        "user_features": "users.csv",
        "item_features": "items.csv",
    },
    "ml-1m": {"train": "train.csv.gz", "test": "test.csv"},
    "cil": {"train": "train.csv.gz", "sample_submission": "sample_submission.csv"},
    "baidu": {"train": "training_set.txt", "test": "predict.txt"},
    "movietweetings": {"train": "train.dat", "test": "test.dat"},
}


def files_of(folder: Path, task: str) -> dict[str, Path]:
    return {role: folder / task / name for role, name in FILES[task].items()}


def solution_of(folder: Path, task: str) -> Path:
    return folder / task / "solution.csv"


def movielens_1m(folder: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """(train, test), each with the columns user, item and rating."""
    return pd.read_csv(files_of(folder, "ml-1m")["train"]), pd.read_csv(
        solution_of(folder, "ml-1m")
    )


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
