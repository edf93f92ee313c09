"""The public competitions that docs/accuracy.md describes, and tables to print."""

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
    "csc311": {
        "train": "train_data.csv",
        "test": "test_data.csv",
        "user_features": "student_meta.csv",
        "item_features": "question_meta.csv",
    },
    "av-online-judge": {
        "train": "train_submissions.csv.gz",
        "test": "test_submissions.csv",
        "user_features": "user_data.csv",
        "item_features": "problem_data.csv",
    },
    "frappe": {"train": "train.csv.gz", "test": "test.csv", "item_features": "meta.csv.gz"},
    "amazon-instruments": {"train": "train.json.gz", "test": "test.json.gz"},
    "polimi-2023": {"train": "data_train.csv.gz", "test": "data_target_users_test.csv"},
    "gowalla": {"train": "train.txt.gz", "test": "test_users.csv"},
    "cse258-read": {
        "train": "train_Interactions.csv.gz",
        "test": "pairs_Read.txt",
        "sample_submission": "sample_submission.csv",
    },
    "ncf-ml-1m": {"train": "ml-1m.train.rating.gz", "test": "test_pairs.csv.gz"},
    "beauty": {"train": "train.csv.gz", "test": "test.csv", "item_features": "items.csv"},
    "ml-1m-next": {"train": "train.csv.gz", "test": "test.csv"},
    "diginetica": {"train": "train.csv.gz", "test_history": "test.csv.gz"},
    "tafeng": {"train": "train.csv.gz", "test": "test.csv"},
    "xmrec-t1": {"train": "train.tsv train_5core.tsv", "candidates": "valid_run.tsv.gz"},
    "event-rec": {"train": "train.csv", "candidates": "test.csv", "user_features": "users.csv.gz"},
    "ebnerd-demo": {
        "train": "train.csv.gz",
        "candidates": "test.csv.gz",
        "history": "history_train.csv.gz",
        "test_history": "history_test.csv.gz",
        "sample_submission": "sample_submission.csv.gz",
    },
    "taobao-multi": {"train": "train.csv.gz", "test": "test.csv"},
    "tmall-2014": {"train": "train.csv.gz", "test": "test.csv"},
    "citeulike-cold": {
        "train": "train.csv.gz",
        "test": "test.csv",
        "candidates": "candidates.csv",
        "item_features": "items.csv.gz",
    },
}
RATING_TASKS = list(FILES)[:5]


def files_of(folder: Path, task: str) -> dict[str, Path]:
    return {role: folder / task / name for role, name in FILES[task].items()}


def flags_for(folder: Path, task: str) -> list[str]:
    return [
        f"--{role.replace('_', '-')}={folder / task / name}"
        for role, names in FILES[task].items()
        for name in names.split()
    ]


def solution_of(folder: Path, task: str) -> Path:
    return next((folder / task).glob("solution.csv*"))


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
