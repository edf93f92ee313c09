"""Folds as a file of `user,item,fold`, for other tools and from them."""

from pathlib import Path

import numpy as np
import pandas as pd

from svdstack.data.repeats import keep_together
from svdstack.errors import InputError, counted
from svdstack.io.competition import Competition
from svdstack.io.scoring import read_about, rows_of_pairs
from svdstack.io.table import TableSource
from svdstack.io.writing import CsvColumn, write_csv
from svdstack.splitting.folds import MAX_FOLDS, TRAIN_ONLY, Folds, are_usable


def write_folds(folds: Folds, competition: Competition, path: Path) -> Path:
    """Export `user,item,fold` for other tools. The fold -1 is never held out."""
    pairs = competition.ratings.pairs
    columns: dict[str, CsvColumn] = {
        "user": pd.Categorical.from_codes(pairs.users, competition.users.labels),
        "item": pd.Categorical.from_codes(pairs.items, competition.items.labels),
        "fold": folds.assignment,
    }
    return write_csv(columns, path)


def read_folds(source: TableSource, competition: Competition) -> Folds:
    """Folds from `user,item,fold`, matched by id and renumbered from 0 in their order."""
    table = read_about(source, "folds", competition)
    folds = table.whole_numbers("fold")
    assert folds is not None
    pairs = competition.ratings.pairs
    given = folds[rows_of_pairs(table, competition, pairs)]
    numbers = np.unique(given[given >= 0])
    assignment = np.where(given < 0, TRAIN_ONLY, np.searchsorted(numbers, given)).astype(np.int8)
    if len(numbers) > MAX_FOLDS or not are_usable(assignment, len(numbers)):
        raise InputError(
            f"{table.name} has {counted(len(numbers), 'fold')}. It needs 2 to {MAX_FOLDS}, or one "
            "beside rows with the fold -1, which are never held out."
        )
    if competition.whole_pairs and keep_together(pairs, assignment):
        raise InputError(f"{table.name} puts one pair in two folds, which would leak.")
    return Folds(
        assignment, len(numbers), "file", f"{counted(len(numbers), 'fold')} from {table.name}."
    )
