"""Turning any ratings file into a competition whose answers are known."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, cast, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.data.candidates import run_starts
from svdstack.data.columns import GROUP, Column
from svdstack.data.interactions import TARGET_EVENT, Pairs, Ratings
from svdstack.data.repeats import distinct_pairs, keep_together
from svdstack.errors import InputError
from svdstack.io.competition import Competition
from svdstack.io.names import plain
from svdstack.io.submission.lists import ListTemplate
from svdstack.io.writing import CsvColumn, write_csv
from svdstack.splitting.folds import ids_covering, latest_of_each_user, latest_overall
from svdstack.splitting.sequential import check_horizon, hold_out_next, hold_out_periods

SplitBy = Literal["random", "latest", "user-latest", "next", "new-users"]


@dataclass(frozen=True)
class LocalFiles:
    paths: dict[str, Path]
    train_rows: int
    test_rows: int
    """The number of test rows, or for lists of test users."""
    notes: tuple[str, ...]
    """How the file was understood."""


def choose_test_rows(
    competition: Competition,
    by: SplitBy = "random",
    test_share: float = 0.1,
    new_user_share: float = 0.9,
    seed: int = 1234,
    horizon: float | None = None,
) -> NDArray[np.bool_]:
    """Mark the test set: about `test_share` of the ratings, the next steps, or the last period."""
    competition = competition.without_history()
    pairs = competition.ratings.pairs
    if pairs.groups is not None:  # Each group is split as its first row would be, and so is whole.
        starts = run_starts(pairs.users, pairs.groups)
        firsts = competition.ratings.take(starts[:-1])
        firsts = replace(firsts, pairs=replace(firsts.pairs, context={}))
        one_each = replace(competition, ratings=firsts, has_repeats=False)
        chosen = choose_test_rows(one_each, by, test_share, new_user_share, seed, horizon)
        return chosen.repeat(np.diff(starts))
    size = int(test_share * len(pairs) + 1e-9) if 0 < test_share < 1 else 0
    if not size:
        raise InputError(
            f"--test-share {test_share:g} of {len(pairs):,} ratings leaves one side empty."
        )
    if by not in get_args(SplitBy) or not 0 < new_user_share <= 1:
        ways = ", ".join(get_args(SplitBy))
        raise InputError(f"--by must be one of {ways}, and --new-user-share from 0 to 1.")
    if by in ("latest", "user-latest", "next") and pairs.times is None:
        raise InputError(
            f"--by {by} needs times. Give --columns time=NAME, or --in-order for ordered rows."
        )
    rng = np.random.default_rng(seed)
    in_test, implicit, answers = np.zeros(len(pairs), bool), competition.implicit, None
    if implicit and implicit.events:
        answers = implicit.positives(competition.ratings.values[: len(pairs)])
    if horizon:
        check_horizon(competition, horizon)
        in_test = hold_out_periods(pairs, horizon).held_out(0)
    elif by == "next":
        in_test = hold_out_next(pairs, pairs.users, len(pairs), seed, False, answers).held_out(0)
    elif by == "random":
        # The legacy generator, because published splits were made with it.
        in_test[np.random.RandomState(seed).permutation(len(pairs))[:size]] = True
    elif by == "latest":
        in_test = latest_overall(pairs, size, rng)
    elif by == "user-latest":
        counts = np.bincount(pairs.users)
        in_test = latest_of_each_user(pairs, np.maximum(1, np.round(test_share * counts)), rng)
    else:
        in_test = np.isin(pairs.users, ids_covering(pairs.users, new_user_share * test_share, rng))
        others = np.flatnonzero(~in_test)
        n_more = min(len(others), round(in_test.sum() * (1 / new_user_share - 1)))
        in_test[rng.choice(others, n_more, replace=False)] = True
    may_return = horizon or by == "next" or (implicit and implicit.allow_seen)
    if answers is not None and by == "random" and not horizon:  # Other kinds stay in training.
        in_test &= answers
    elif competition.has_repeats and not may_return and answers is None:
        in_test = keep_together(pairs, in_test)
    if in_test.all() or not in_test.any():
        raise InputError(f"These ratings are too few to split --by {by}.")
    return in_test


def write_local_competition(
    competition: Competition, in_test: NDArray[np.bool_], folder: Path, *, overwrite: bool = False
) -> LocalFiles:
    """Write train, test, sample submission, solution and any history, rows in the file's order."""
    competition = competition.without_history()
    train, test = competition.ratings.take(~in_test), competition.ratings.take(in_test)

    def ids(pairs: Pairs) -> dict[str, CsvColumn]:
        return ({} if pairs.groups is None else {"group": pairs.groups}) | {
            "user": pd.Categorical.from_codes(pairs.users, competition.users.labels),
            "item": pd.Categorical.from_codes(pairs.items, competition.items.labels),
        }

    def other_columns(pairs: Pairs) -> dict[str, CsvColumn]:
        times = None if competition.timing == "order" else pairs.times
        columns: dict[str, CsvColumn] = {} if times is None else {"timestamp": times}
        for name, column in pairs.context.items():
            taken = plain(name) in ("user", "item", "rating", "timestamp")
            taken |= name == "group" and pairs.groups is not None
            if name != GROUP:
                columns[f"{name} (context)" if taken else name] = _written(column)
        return columns

    filler = np.full(len(test), np.quantile(train.values, 0.5, method="lower"), np.float32)
    tables = {
        "train": ids(train.pairs) | {"rating": train.values} | other_columns(train.pairs),
        "test": ids(test.pairs) | other_columns(test.pairs),
        "sample_submission": ids(test.pairs) | {"rating": filler},
        "solution": ids(test.pairs) | {"rating": test.values},
    }
    if test.pairs.groups is not None:
        keys = {name: tables["test"][name] for name in ("group", "item")}
        tables["sample_submission"] = keys | {"score": np.zeros(len(test), np.float32)}
        tables["solution"] = keys | {"rating": test.values}
    elif competition.implicit:
        tables |= _for_lists(competition, train, test, ids)
        if kinds := competition.implicit.events:
            numbers = train.values.astype(np.intp) - TARGET_EVENT
            tables["train"]["event"] = pd.Categorical(np.array(kinds, object)[numbers])
        if kinds or np.all(competition.ratings.values == 1):
            del tables["train"]["rating"]
    if len(competition.history):
        tables["history"] = ids(competition.history) | other_columns(competition.history)
    paths = {name: folder / f"{name}.csv" for name in tables}
    if not overwrite and (taken := [path for path in paths.values() if path.exists()]):
        raise InputError(f"{taken[0]} exists. Choose another --out, or replace it with --force.")
    for name, columns in tables.items():
        write_csv(columns, paths[name])
    return LocalFiles(paths, len(train), len(tables["test"]["user"]), competition.notes)


def _for_lists(
    competition: Competition,
    train: Ratings,
    test: Ratings,
    ids: Callable[[Pairs], dict[str, CsvColumn]],
) -> dict[str, dict[str, CsvColumn]]:
    """The test file, sample and solution for lists. Only users with a positive are tested."""
    assert competition.implicit
    template = competition.template
    assert isinstance(template, ListTemplate)
    positives = distinct_pairs(test.pairs.take(competition.implicit.positives(test.values)))
    if not len(positives):
        raise InputError("No row of the test set is a positive. Give a larger --test-share.")
    users = pd.Categorical.from_codes(np.unique(positives.users), competition.users.labels)
    popular = np.argsort(-np.bincount(train.pairs.items), kind="stable")[: template.length]
    filler = template.style.mark.join(competition.items.labels[popular])
    return {
        "test": {"user": users},
        "sample_submission": {
            "user": users,
            "items": pd.Categorical(np.full(len(users), filler, object)),
        },
        "solution": ids(positives),
    }


def _written(column: Column) -> CsvColumn:
    """A context column as it is to be written, with dates as text."""
    if column.kind != "date":
        return cast(CsvColumn, column.written)
    dates = pd.Categorical(pd.to_datetime(column.values, unit="s"))
    return pd.Categorical.from_codes(dates.codes, dates.categories.astype("str"))
