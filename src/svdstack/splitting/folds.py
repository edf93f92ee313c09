"""Folds as a value and as a file, and the ways of choosing rows that the schemes share."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.arrays import Codes, Mask, Offsets
from svdstack.data.digests import digest_of
from svdstack.data.interactions import Pairs, PairSampling
from svdstack.data.repeats import keep_together
from svdstack.errors import InputError, counted
from svdstack.io.competition import Competition
from svdstack.io.scoring import read_about, rows_of_pairs
from svdstack.io.table import TableSource
from svdstack.io.writing import CsvColumn, write_csv

Scheme = Literal["auto", "random", "time", "user-latest", "next", "user", "item"]
Assignment = NDArray[np.int8]

BY_TIME = ("time", "user-latest", "next", "horizon")
TRAIN_ONLY = -1
ALWAYS_ALLOWED, NEVER_ALLOWED = -1, -2
MAX_FOLDS = 100
PROBE_FROM = 20_000_000
"""From this many ratings on, one holdout of PROBE_ROWS is as reliable as K folds."""
PROBE_ROWS = 1_000_000


@dataclass(frozen=True, eq=False)
class Folds:
    """Which training rows each fold holds out."""

    assignment: Assignment
    """Each rating's fold, or TRAIN_ONLY if it is always trained on."""
    n_folds: int
    scheme: str
    reason: str
    """A sentence for the user: what was held out, and why."""
    scored_users: Codes | None = None
    """For lists, the users whose held-out lists are scored, if not just the test's."""
    sampling: PairSampling | None = None
    """For given pairs, how the negatives are sampled, if not evenly or by popularity."""
    cuts: Codes | None = None
    """For lists of what comes next, the last row of each held-out query's history. Its answer is
    that user's next step. A user may have several, and only the queries see their held-out rows."""
    item_folds: Assignment | None = None
    """If lists hold only some items: for each item, the fold in which it stands for a new one and
    is allowed, or else ALWAYS_ALLOWED or NEVER_ALLOWED."""

    def held_out(self, fold: int) -> Mask:
        return np.equal(self.assignment, fold)

    @cached_property
    def digest(self) -> str:
        users = [] if self.scored_users is None else [self.scored_users]
        drawn = vars(self.sampling).values() if self.sampling else ()
        more = [part for part in (self.cuts, self.item_folds) if part is not None]
        return digest_of(self.assignment, *users, *drawn, *more)


def check_split(pairs: Pairs, scheme: Scheme, n_folds: int) -> None:
    """Refuse what is plainly impossible, without making any folds."""
    if scheme not in get_args(Scheme):
        raise InputError(f"--split must be one of {', '.join(get_args(Scheme))}, not {scheme!r}.")
    if not 2 <= n_folds <= min(MAX_FOLDS, len(pairs)):
        raise InputError(f"--folds must be from 2 to {min(MAX_FOLDS, len(pairs))}, not {n_folds}.")
    if scheme in BY_TIME and pairs.times is None:
        raise InputError(
            f"--split {scheme} needs to know what came first. Name the column of times, or of "
            "baskets' or visits' numbers, with --columns time=NAME; a test file of pairs needs it "
            "too. If there is none, and each user's rows are in time order, give --in-order."
        )


def are_usable(assignment: Assignment, n_folds: int) -> bool:
    """Whether every fold holds out some rows, and leaves some to train on."""
    sizes = [int(np.count_nonzero(assignment == fold)) for fold in range(n_folds)]
    return 0 < min(sizes, default=0) <= max(sizes) < len(assignment)


def random_folds(
    count: int, n_folds: int, share: float | None, rng: np.random.Generator
) -> Assignment:
    """Equal folds at random, or with `share` a single holdout of that size."""
    if share is None:
        assignment = np.tile(np.arange(n_folds, dtype=np.int8), count // n_folds + 1)[:count]
        rng.shuffle(assignment)
        return assignment
    assignment = np.full(count, TRAIN_ONLY, np.int8)
    assignment[rng.choice(count, max(1, round(share * count)), replace=False)] = 0
    return assignment


def one_holdout(held: Mask) -> Assignment:
    """The marked rows as fold 0, and all others as TRAIN_ONLY."""
    return np.where(held, np.int8(0), np.int8(TRAIN_ONLY))


def ids_covering(codes: Codes, share: float, rng: np.random.Generator) -> NDArray[np.intp]:
    """Ids drawn at random until their rows make up about `share` of all."""
    counts = np.bincount(codes)
    order = rng.permutation(len(counts))
    middles = np.cumsum(counts[order]) - counts[order] / 2
    return order[: max(1, int(np.searchsorted(middles, share * len(codes))))]


def latest_overall(pairs: Pairs, count: int, rng: np.random.Generator) -> Mask:
    """The latest `count` rows. Ties are broken at random, since files are often sorted by id."""
    assert pairs.times is not None
    cutoff = np.partition(pairs.times, -count)[-count]
    held: Mask = pairs.times > cutoff
    tied = np.flatnonzero(pairs.times == cutoff)
    held[rng.choice(tied, count - held.sum(), replace=False)] = True
    return held


def latest_of_each_user(
    pairs: Pairs, wanted: NDArray[np.float64], rng: np.random.Generator
) -> Mask:
    """Each user's latest `wanted[user]` rows, but never all of them."""
    assert pairs.times is not None
    counts = np.bincount(pairs.users)
    taken = np.minimum(wanted, counts - 1).clip(0).astype(np.intp)
    order = np.lexsort(
        (rng.integers(1 << 16, size=len(pairs), dtype=np.uint16), pairs.times, pairs.users)
    )
    from_end = np.arange(taken.sum()) - np.repeat(np.cumsum(taken) - taken, taken)
    held = np.zeros(len(pairs), bool)
    held[order[np.repeat(np.cumsum(counts) - 1, taken) - from_end]] = True
    return held


def write_folds(folds: Folds, competition: Competition, path: Path) -> Path:
    """Export `user,item,fold` for other tools. The fold -1 is never held out."""
    rows = _in_file_order(competition)
    pairs = competition.ratings.pairs.take(rows)
    # As plain folds, the earlier periods would be predicted from the later ones.
    assignment = one_holdout(folds.held_out(0)) if folds.scheme == "horizon" else folds.assignment
    columns: dict[str, CsvColumn] = {
        "user": pd.Categorical.from_codes(pairs.users, competition.users.labels),
        "item": pd.Categorical.from_codes(pairs.items, competition.items.labels),
        "fold": assignment[rows],
    }
    return write_csv(columns, path)


def read_folds(source: TableSource, competition: Competition) -> Folds:
    """Folds from `user,item,fold`, matched by id and renumbered from 0 in their order."""
    table = read_about(source, "folds", competition)
    folds = table.whole_numbers("fold")
    assert folds is not None
    pairs, rows = competition.ratings.pairs, _in_file_order(competition)
    given = np.empty(len(pairs))
    given[rows] = folds[rows_of_pairs(table, competition, pairs.take(rows))]
    numbers = np.unique(given[given >= 0])
    assignment = np.where(given < 0, TRAIN_ONLY, np.searchsorted(numbers, given)).astype(np.int8)
    if len(numbers) > MAX_FOLDS or not are_usable(assignment, len(numbers)):
        raise InputError(
            f"{table.name} has {counted(len(numbers), 'fold')}. It needs 2 to {MAX_FOLDS}, or one "
            "beside rows with the fold -1, which are never held out."
        )
    if competition.whole_pairs and (keep_together(pairs, assignment) != assignment).any():
        raise InputError(f"{table.name} puts one pair in two folds, which would leak.")
    return Folds(
        assignment, len(numbers), "file", f"{counted(len(numbers), 'fold')} from {table.name}."
    )


def _in_file_order(data: Competition) -> Offsets | slice:
    """The rows as the files have them, which is the order in which a pair's repeats are matched."""
    if data.file_order is None:
        return slice(None)
    return np.append(data.file_order, np.arange(len(data.file_order), len(data.ratings)))
