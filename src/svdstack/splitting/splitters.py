"""The splitters, for ratings and for interactions. Their folds resemble the test file."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes
from svdstack.data.interactions import Mixture, Pairs
from svdstack.data.repeats import has_repeats, keep_together
from svdstack.data.resemblance import Resemblance, Timing, compare_to_training
from svdstack.data.times import places_within
from svdstack.errors import InputError, counted
from svdstack.splitting.folds import (
    BY_TIME,
    PROBE_ROWS,
    TRAIN_ONLY,
    Assignment,
    Folds,
    Scheme,
    are_usable,
    check_split,
    deal,
    ids_covering,
    latest_of_each_user,
    latest_overall,
)
from svdstack.splitting.negative_sampling import FEWEST_POSITIVES

USUAL_SHARE = 0.2
PERIOD_SHARE = 0.1
"""Of the rows, for the last period. It is shorter, since what came just before it matters most."""
_FEW_TARGETS = 0.5
"""With less than this share of the rows, only the test's users lose any."""
MOST_LISTS = 25_000
"""That are scored and stacked on, over all folds."""
FEWEST_USERS = 30
"""A score of fewer users says little, so others are then validated on as well."""
_MOST_SCORED_PLACES = 1_250_000  # held-out lists times their length, which memory follows

_SCHEMES: dict[Timing, tuple[Scheme, str]] = {
    "later": ("time", "the test rows are later than the training rows"),
    "later for each user": ("user-latest", "each user's test rows follow their training rows"),
    "mixed": ("random", "the test rows' times lie among the training rows'"),
    "order": ("user-latest", "--in-order says that the rows are in time order"),
    "unknown": ("time", "the rows have times, and the test is taken to follow them"),
}


def split_ratings(
    pairs: Pairs,
    test: Pairs | None,
    scheme: Scheme = "auto",
    n_folds: int = 5,
    seed: int = 0,
    *,
    probe: bool = False,
    whole_pairs: bool = False,
) -> Folds:
    """Assign the ratings to folds, from their pairs and times alone.

    `time` and `user-latest` give one holdout, and so does `probe`, of at most about PROBE_ROWS
    ratings. With `whole_pairs`, the ratings of a repeated pair stay in one fold.
    """
    check_split(pairs, scheme, n_folds)
    likeness = compare_to_training(test, pairs)
    scheme, why = likeness.best_scheme() if scheme == "auto" else (scheme, "it was asked for")
    rng = np.random.default_rng(seed)
    most = PROBE_ROWS if probe else len(pairs)
    share = min(1 / n_folds, most / len(pairs)) if probe else None

    if scheme == "time":
        assignment, how = _latest(pairs, test, likeness, n_folds, most, rng)
    elif scheme == "user-latest":
        counts = np.bincount(pairs.users)
        wanted = np.floor(counts * (share or 1 / n_folds) + rng.random(len(counts)))
        held = latest_of_each_user(pairs, wanted, rng)
        assignment = np.where(held, np.int8(0), np.int8(TRAIN_ONLY))
        how = f"One holdout of each user's latest ratings ({held.sum():,})"
    else:
        assignment = deal(len(pairs), n_folds, share, rng)
        how = "One random holdout" if probe else f"{n_folds} random folds"
    if scheme in ("user", "item"):
        codes = pairs.users if scheme == "user" else pairs.items
        cold = likeness.extra_cold[scheme] if likeness.is_cold(scheme) else 1.0
        _hold_out_whole(assignment, codes, cold, n_folds, share, rng)
        how = "One holdout" if probe else f"{n_folds} folds"
        how += f" with {cold:.0%} of the ratings held out as whole {scheme}s"
    if whole_pairs:
        keep_together(pairs, assignment)
    n_folds = 1 if probe or scheme in BY_TIME else n_folds
    if not are_usable(assignment, n_folds):
        raise InputError(
            f"There are too few ratings or ids for --split {scheme} with "
            f"{counted(n_folds, 'fold')}. Try fewer --folds, or --split random."
        )
    return Folds(assignment, n_folds, scheme, f"{how}, since {why}.")


def _hold_out_whole(
    assignment: Assignment,
    codes: Codes,
    cold: float,
    n_folds: int,
    share: float | None,
    rng: np.random.Generator,
) -> None:
    """Move all the ratings of some ids, which make up `cold` of the rows, into one fold each."""
    chosen = ids_covering(codes, cold, rng)
    fold_of_id = np.full(codes.max() + 1, TRAIN_ONLY - 1, np.int8)
    fold_of_id[chosen] = deal(len(chosen), n_folds, share, rng)
    whole = fold_of_id[codes]
    np.copyto(assignment, whole, where=whole >= TRAIN_ONLY)


def _latest(
    pairs: Pairs,
    test: Pairs | None,
    likeness: Resemblance,
    n_folds: int,
    most: int,
    rng: np.random.Generator,
) -> tuple[Assignment, str]:
    size = len(pairs) / n_folds
    if test is not None:
        # As many as the test file has, within what is enough to stack on and leaves enough to fit.
        size = np.clip(len(test), min(len(pairs) / 10, 20_000), len(pairs) / 4)
    size = max(1, min(round(size), most))
    if test is not None and likeness.later_for_each_user and not likeness.later_overall:
        n_users = pairs.users.max() + 1
        asked = np.bincount(test.users, minlength=n_users)[:n_users]
        wanted = np.floor(asked * size / asked.sum() + rng.random(n_users))
        held, whose = latest_of_each_user(pairs, wanted, rng), "each user's latest ratings"
    else:
        held, whose = latest_overall(pairs, size, rng), "the latest ratings"
    return np.where(
        held, np.int8(0), np.int8(TRAIN_ONLY)
    ), f"One holdout of {whose} ({held.sum():,})"


@dataclass(frozen=True, eq=False)
class TestDescription:
    """What is known of the test without its answers."""

    users: Codes
    timing: Timing
    mixture: Mixture | None
    """For given pairs."""
    are_new: bool = False
    """Whether nearly all the users have no interaction."""


def split_interactions(
    pairs: Pairs,
    target: TestDescription,
    scheme: Scheme = "auto",
    n_folds: int = 5,
    seed: int = 0,
    *,
    probe: bool = False,
    whole_pairs: bool = False,
) -> Folds:
    """`time`, `user-latest` and `probe` give one holdout. The first two ignore `whole_pairs`."""
    why = asked = "it was asked for"
    if scheme == "auto" and target.mixture and target.mixture.source == "new items":
        scheme, why = "item", "the test's items are new"
    elif scheme == "auto" and target.are_new and pairs.times is None:
        scheme, why = "user", "the test's users are new"
    if scheme in ("user", "item"):
        folds = split_ratings(
            pairs, None, scheme, n_folds, seed, probe=probe, whole_pairs=whole_pairs
        )
        return replace(folds, reason=folds.reason.replace(asked, why))
    check_split(pairs, scheme, n_folds)
    if scheme == "auto" and pairs.times is None:
        scheme, why = (
            "random",
            "the rows have no times (if they are in time order, give --in-order)",
        )
    elif scheme == "auto":
        scheme, why = _SCHEMES[target.timing]
    rng, share = np.random.default_rng(seed), _share(target, len(pairs))
    several = scheme == "random" and not probe

    if scheme == "time":
        # Of all users, or the others' rows would tell what was to come.
        held = _last_period(pairs, min(share, PERIOD_SHARE), rng)
        assignment, how = (
            _one_holdout(held),
            f"One holdout of the last period ({held.sum():,} rows)",
        )
    else:
        each = target.mixture.positives_each if target.mixture else None
        rows, whose = _rows_to_draw_from(pairs, target.users, 0 if several or each else share, rng)
        assignment = np.full(len(pairs), TRAIN_ONLY, np.int8)
        some = pairs if len(rows) == len(pairs) else pairs.take(rows)
        if several:
            assignment[rows], how = deal(len(rows), n_folds, None, rng), f"{n_folds} random folds"
        else:
            held = _of_each_user(some, scheme, share, each, rng)
            which = "latest rows" if scheme == "user-latest" else "rows, at random"
            assignment[rows] = _one_holdout(held)
            how = f"One holdout of each user's {which} ({held.sum():,})"
        how += whose
    if whole_pairs and scheme == "random":
        keep_together(pairs, assignment)
    elif pairs.times is not None and has_repeats(pairs):  # A row's copy would give it away.
        keep_together(pairs, assignment, by_time=True)
    n_folds = n_folds if several else 1
    if not are_usable(assignment, n_folds):
        raise InputError(
            f"There are too few interactions for --split {scheme} with "
            f"{counted(n_folds, 'fold')}. Try fewer --folds, or --split random."
        )
    return Folds(assignment, n_folds, scheme, f"{how}, since {why}.")


def most_lists(length: int) -> int:
    """How many held-out lists of this length are scored, over all folds."""
    return min(MOST_LISTS, _MOST_SCORED_PLACES // length)


def users_to_score(
    by_fold: list[Codes], known: list[Codes], target: TestDescription, length: int
) -> tuple[Codes | None, str]:
    """Whose held-out lists to score, or None for the test's users, and a sentence that says so.

    For each fold, `by_fold` has the users with a positive, and `known` those trained on.
    """
    chosen, said = [np.intersect1d(users, target.users) for users in by_fold], ""
    fewest = min(map(len, chosen))
    if fewest < FEWEST_USERS and 2 * fewest < min(map(len, by_fold)):
        cold = [np.setdiff1d(*users) for users in zip(by_fold, known, strict=True)]
        alike = target.are_new and min(map(len, cold)) >= FEWEST_USERS
        chosen = cold if alike else by_fold
        said = " Too few of the test's users have held-out rows, so other users' lists are scored"
        said += ", with no history either." if alike else "."
    users, room = np.unique(np.concatenate(chosen)), most_lists(length)
    if (n_lists := sum(map(len, chosen))) > room and room < MOST_LISTS:
        users = np.sort(np.random.default_rng(0).permutation(users)[: len(users) * room // n_lists])
        said += f" With lists so long, those of {counted(len(users), 'user')} are scored."
    return users if said else None, said


def _share(target: TestDescription, n_rows: int) -> float:
    """As many rows as the test seems to have true pairs, if that is enough to stack on."""
    if target.mixture is None:
        return USUAL_SHARE
    return min(max(target.mixture.n_positives, FEWEST_POSITIVES) / n_rows, USUAL_SHARE)


def _rows_to_draw_from(
    pairs: Pairs, targets: Codes, share: float, rng: np.random.Generator
) -> tuple[NDArray[np.intp], str]:
    """Those of the test's users if they are few, and of a sample if `share` of all is too many."""
    rows, whose = np.flatnonzero(np.isin(pairs.users, targets)), ", from the test's users only"
    is_huge = share * len(rows) > PROBE_ROWS
    too_few = np.count_nonzero(np.bincount(pairs.users[rows]) > 1) < FEWEST_USERS
    if not is_huge and (too_few or len(rows) >= _FEW_TARGETS * len(pairs)):
        rows, whose = np.arange(len(pairs)), ""
    if share * len(rows) > PROBE_ROWS:
        users = pairs.users[rows]
        rows = rows[np.isin(users, ids_covering(users, PROBE_ROWS / share / len(rows), rng))]
        whose = ", from a sample of the users"
    return rows, whose


def _of_each_user(
    pairs: Pairs, scheme: Scheme, share: float, each: int | None, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """`each` rows of every user, or else `share` of theirs."""
    counts = np.bincount(pairs.users)
    wanted = np.floor((each or share * counts) + rng.random(len(counts))).astype(np.float64)
    if scheme == "user-latest":
        return latest_of_each_user(pairs, wanted, rng)
    if each:
        wanted = np.minimum(wanted, counts - 1)
    order = rng.permutation(len(pairs))
    order = order[np.argsort(pairs.users[order], kind="stable")]
    held = np.empty(len(pairs), bool)
    held[order] = places_within(pairs.users[order]) < wanted[pairs.users[order]]
    return held


def _last_period(pairs: Pairs, share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Rows of one moment, such as a day's baskets, stay together unless they are very many."""
    assert pairs.times is not None
    size = max(1, min(round(share * len(pairs)), PROBE_ROWS))
    held = latest_overall(pairs, size, rng)
    whole: NDArray[np.bool_] = pairs.times >= pairs.times[held].min()
    return whole if whole.sum() <= 2 * size else held


def _one_holdout(held: NDArray[np.bool_]) -> Assignment:
    return np.where(held, np.int8(0), np.int8(TRAIN_ONLY))
