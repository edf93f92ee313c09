"""The schemes of --split: random, by time, by user or by item, for ratings and interactions.

They make folds that resemble the test file, so that the local score predicts the leaderboard's.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Doubles, Mask
from svdstack.data.interactions import Pairs, PairSampling
from svdstack.data.repeats import has_repeats, keep_together
from svdstack.data.resemblance import Resemblance, Timing, compare_to_training
from svdstack.data.times import DAY, places_within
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
    ids_covering,
    latest_of_each_user,
    latest_overall,
    one_holdout,
    random_folds,
)
from svdstack.splitting.negative_sampling import FEWEST_POSITIVES

USUAL_SHARE = 0.2
"""The share of the interactions that one holdout takes."""
PERIOD_SHARE = 0.1
"""The same for a last period. It is less, since training needs the rows just before it most."""
_FEW_TARGETS = 0.5
"""If the test's users have less than this share of the rows, only theirs are held out."""
MOST_LISTS = 25_000
"""The most held-out lists that are scored and stacked on, over all folds."""
FEWEST_USERS = 30
"""With fewer of the test's users in a fold, other users' lists are scored too."""
_MOST_SCORED_PLACES = 1_250_000  # held-out lists × their length, which bounds the memory

_ASKED = "it was asked for"
_SCHEMES: dict[Timing, tuple[Scheme, str]] = {
    "later": ("time", "the test rows are later than the training rows"),
    "later for each user": ("user-latest", "each user's test rows follow their training rows"),
    "mixed": ("random", "the test rows' times lie among the training rows'"),
    "order": ("user-latest", "--in-order says that the rows are in time order"),
    "unknown": ("time", "the rows have times, and the test is taken to follow them"),
}


@dataclass(frozen=True, eq=False)
class TestDescription:
    """What is known of the test without its answers."""

    users: Codes
    timing: Timing
    sampling: PairSampling | None
    """For given pairs, their share of positives and how their negatives were sampled."""
    are_new: bool = False
    """Whether nearly all the users have no interaction."""


def split_ratings(
    pairs: Pairs,
    test: Pairs | None,
    scheme: Scheme = "auto",
    n_folds: int = 5,
    seed: int = 0,
    *,
    probe: bool = False,
    whole_pairs: bool = False,
    why: str = _ASKED,
) -> Folds:
    """Assign the ratings to folds, from their pairs and times alone.

    `time` and `user-latest` give one holdout, and so does `probe`, of at most about PROBE_ROWS
    ratings. With `whole_pairs`, the ratings of a repeated pair stay in one fold. `why` is the
    reason that the user is given for a scheme other than `auto`.
    """
    check_split(pairs, scheme, n_folds)
    resemblance = compare_to_training(test, pairs)
    if scheme == "auto":
        scheme, why = resemblance.best_scheme()
    rng = np.random.default_rng(seed)
    most = PROBE_ROWS if probe else len(pairs)
    share = min(1 / n_folds, most / len(pairs)) if probe else None

    if scheme == "time":
        assignment, how = _latest(pairs, test, resemblance, n_folds, most, rng)
    elif scheme == "user-latest":
        held = _of_each_user(pairs, scheme, share or 1 / n_folds, None, rng)
        assignment = one_holdout(held)
        how = f"One holdout of each user's latest ratings ({held.sum():,})"
    else:
        assignment = random_folds(len(pairs), n_folds, share, rng)
        how = "One random holdout" if probe else f"{n_folds} random folds"
    if scheme in ("user", "item"):
        codes = pairs.users if scheme == "user" else pairs.items
        cold = resemblance.extra_cold[scheme] if resemblance.is_cold(scheme) else 1.0
        chosen = ids_covering(codes, cold, rng)
        assignment = _with_whole_ids(
            assignment, codes, chosen, random_folds(len(chosen), n_folds, share, rng)
        )
        how = "One holdout" if probe else f"{n_folds} folds"
        how += f" with {cold:.0%} of the ratings held out as whole {scheme}s"
    if whole_pairs:
        assignment = keep_together(pairs, assignment)
    n_folds = 1 if probe or scheme in BY_TIME else n_folds
    return _usable(Folds(assignment, n_folds, scheme, f"{how}, since {why}."), "ratings or ids")


def split_interactions(
    pairs: Pairs,
    target: TestDescription,
    scheme: Scheme = "auto",
    n_folds: int = 5,
    seed: int = 0,
    *,
    probe: bool = False,
    whole_pairs: bool = False,
    answers: Mask | None = None,
) -> Folds:
    """Assign interactions to folds: at random, each user's latest, the last period, or by id.

    `time`, `user-latest` and `probe` give one holdout. The first two ignore `whole_pairs`, which
    keeps the rows of a repeated pair in one fold. `answers` marks the rows of the target event.
    """
    check_split(pairs, scheme, n_folds)
    scheme, why = _scheme_for(pairs, target) if scheme == "auto" else (scheme, _ASKED)
    if answers is not None and scheme in ("random", "user-latest"):
        folds = _split(pairs.take(answers), target, scheme, why, n_folds, seed, probe, whole_pairs)
        return _with_other_events(folds, pairs, answers)
    return _split(pairs, target, scheme, why, n_folds, seed, probe, whole_pairs)


def _with_other_events(folds: Folds, pairs: Pairs, answers: Mask) -> Folds:
    """Folds of the `answers` as folds of all rows. What follows a user's latest is held out too."""
    assignment = np.full(len(pairs), TRAIN_ONLY, np.int8)
    assignment[answers] = folds.assignment
    if folds.scheme in BY_TIME and pairs.times is not None:
        starts, held = np.full(pairs.users.max() + 1, np.inf), assignment == 0
        np.minimum.at(starts, pairs.users[held], pairs.times[held])
        assignment[~answers & (pairs.times >= starts[pairs.users])] = 0
    return replace(folds, assignment=assignment)


def _split(
    pairs: Pairs,
    target: TestDescription,
    scheme: Scheme,
    why: str,
    n_folds: int,
    seed: int,
    probe: bool,
    whole_pairs: bool,
) -> Folds:
    if scheme in ("user", "item"):
        return split_ratings(
            pairs, None, scheme, n_folds, seed, probe=probe, whole_pairs=whole_pairs, why=why
        )
    rng, share = np.random.default_rng(seed), _share(target, len(pairs))
    several = scheme == "random" and not probe

    if scheme == "time":
        # It is cut from all users, since the others' later rows would leak the future.
        held = _last_period(pairs, min(share, PERIOD_SHARE), rng)
        assignment = one_holdout(held)
        assert pairs.times is not None
        days = (pairs.times.max() - pairs.times[~held].max(initial=pairs.times.min())) / DAY
        length = f"{days:,.0f} days, " if days >= 2 else ""
        how = f"One holdout of the last period ({length}{held.sum():,} rows; see --horizon)"
    else:
        each = target.sampling.positives_each if target.sampling else None
        rows, whose = _rows_to_draw_from(pairs, target.users, 0 if several or each else share, rng)
        assignment = np.full(len(pairs), TRAIN_ONLY, np.int8)
        some = pairs if len(rows) == len(pairs) else pairs.take(rows)
        if several:
            assignment[rows], how = (
                random_folds(len(rows), n_folds, None, rng),
                f"{n_folds} random folds",
            )
        else:
            held = _of_each_user(some, scheme, share, each, rng)
            which = "latest rows" if scheme == "user-latest" else "rows, at random"
            assignment[rows] = one_holdout(held)
            how = f"One holdout of each user's {which} ({held.sum():,})"
        how += whose
    if whole_pairs and scheme == "random":
        assignment = keep_together(pairs, assignment)
    elif pairs.times is not None and has_repeats(pairs):  # A copy would leak the row.
        assignment = keep_together(pairs, assignment, by_time=True)
    n_folds = n_folds if several else 1
    return _usable(Folds(assignment, n_folds, scheme, f"{how}, since {why}."), "interactions")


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


def _latest(
    pairs: Pairs,
    test: Pairs | None,
    resemblance: Resemblance,
    n_folds: int,
    most: int,
    rng: np.random.Generator,
) -> tuple[Assignment, str]:
    """Hold out the latest ratings: each user's if the test is like that, or else overall."""
    size = len(pairs) / n_folds
    if test is not None:
        # As many as the test file has, but enough to stack on, and leaving enough to train on.
        size = np.clip(len(test), min(len(pairs) / 10, 20_000), len(pairs) / 4)
    size = max(1, min(round(size), most))
    if test is not None and resemblance.later_for_each_user and not resemblance.later_overall:
        n_users = pairs.users.max() + 1
        asked = np.bincount(test.users, minlength=n_users)[:n_users]
        wanted = _round_at_random(asked * size / asked.sum(), n_users, rng)
        held, whose = latest_of_each_user(pairs, wanted, rng), "each user's latest ratings"
    else:
        held, whose = latest_overall(pairs, size, rng), "the latest ratings"
    return one_holdout(held), f"One holdout of {whose} ({held.sum():,})"


def _with_whole_ids(
    assignment: Assignment, codes: Codes, ids: NDArray[np.intp], folds: Assignment
) -> Assignment:
    """The assignment, with all the rows of each of `ids` moved to its one of `folds`."""
    fold_of_id = np.full(codes.max() + 1, TRAIN_ONLY - 1, np.int8)
    fold_of_id[ids] = folds
    whole = fold_of_id[codes]
    return np.where(whole >= TRAIN_ONLY, whole, assignment)


def _scheme_for(pairs: Pairs, target: TestDescription) -> tuple[Scheme, str]:
    """The scheme for interactions that best resembles the test, and the reason."""
    if target.sampling and target.sampling.source == "new items":
        return "item", "the test's items are new"
    if pairs.times is not None:
        return _SCHEMES[target.timing]
    if target.are_new:
        return "user", "the test's users are new"
    return "random", "the rows have no times (if they are in time order, give --in-order)"


def _share(target: TestDescription, n_rows: int) -> float:
    """The share of the rows to hold out: for given pairs, about as many as the test's positives."""
    if target.sampling is None:
        return USUAL_SHARE
    return min(max(target.sampling.n_positives, FEWEST_POSITIVES) / n_rows, USUAL_SHARE)


def _rows_to_draw_from(
    pairs: Pairs, targets: Codes, share: float, rng: np.random.Generator
) -> tuple[NDArray[np.intp], str]:
    """The rows that may be held out, and words that say whose they are.

    They are limited to the test's users if those are few, and to a sample of the users if `share`
    of them would be more than PROBE_ROWS.
    """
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
) -> Mask:
    """Mark `each` rows of every user, or else `share` of theirs: the latest, or at random."""
    counts = np.bincount(pairs.users)
    wanted = _round_at_random(each or share * counts, len(counts), rng)
    if scheme == "user-latest":
        return latest_of_each_user(pairs, wanted, rng)
    if each:
        wanted = np.minimum(wanted, counts - 1)
    order = rng.permutation(len(pairs))
    order = order[np.argsort(pairs.users[order], kind="stable")]
    held = np.empty(len(pairs), bool)
    held[order] = places_within(pairs.users[order]) < wanted[pairs.users[order]]
    return held


def _last_period(pairs: Pairs, share: float, rng: np.random.Generator) -> Mask:
    """Mark the latest `share` of the rows, keeping those of one time together unless very many."""
    assert pairs.times is not None
    size = max(1, min(round(share * len(pairs)), PROBE_ROWS))
    held = latest_overall(pairs, size, rng)
    whole: Mask = pairs.times >= pairs.times[held].min()
    return whole if whole.sum() <= 2 * size else held


def _usable(folds: Folds, what: str) -> Folds:
    """The folds, unless one is empty or holds everything. `what` names the rows."""
    if not are_usable(folds.assignment, folds.n_folds):
        raise InputError(
            f"There are too few {what} for --split {folds.scheme} with "
            f"{counted(folds.n_folds, 'fold')}. Try fewer --folds, or --split random."
        )
    return folds


def _round_at_random(
    counts: NDArray[np.floating] | int, size: int, rng: np.random.Generator
) -> Doubles:
    """`size` whole numbers, each rounded up or down so that its expected value is kept."""
    return np.floor(counts + rng.random(size))
