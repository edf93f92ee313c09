"""Folds that resemble the test file, so that the local score predicts the leaderboard's."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes
from svdstack.data.digests import digest_of
from svdstack.data.interactions import Mixture, Pairs
from svdstack.data.repeats import keep_together
from svdstack.errors import InputError, counted
from svdstack.io.resemblance import Resemblance, compare_to_training

Scheme = Literal["auto", "random", "time", "user-latest", "user", "item"]
Assignment = NDArray[np.int8]

BY_TIME = ("time", "user-latest")
NEVER = -1
MAX_FOLDS = 100
PROBE_FROM = 20_000_000
"""From this many ratings on, one holdout is as telling as K folds."""
PROBE_ROWS = 1_000_000


@dataclass(frozen=True, eq=False)
class Folds:
    assignment: Assignment
    """Each rating's fold, or NEVER if it is always trained on."""
    n_folds: int
    scheme: str
    reason: str
    scored_users: Codes | None = None
    """For lists, the users whose held-out lists are scored, if not just the test's."""
    mixture: Mixture | None = None
    """For given pairs, what the false ones are, if they are no plain draw."""

    def held_out(self, fold: int) -> NDArray[np.bool_]:
        return np.equal(self.assignment, fold)

    @cached_property
    def digest(self) -> str:
        users = [] if self.scored_users is None else [self.scored_users]
        drawn = vars(self.mixture).values() if self.mixture else ()
        return digest_of(self.assignment, *users, *drawn)


def make_folds(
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
        assignment = np.where(held, np.int8(0), np.int8(NEVER))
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


def check_split(pairs: Pairs, scheme: Scheme, n_folds: int) -> None:
    """Refuse what is plainly impossible, without making any folds."""
    if scheme not in get_args(Scheme):
        raise InputError(f"--split must be one of {', '.join(get_args(Scheme))}, not {scheme!r}.")
    if not 2 <= n_folds <= min(MAX_FOLDS, len(pairs)):
        raise InputError(f"--folds must be from 2 to {min(MAX_FOLDS, len(pairs))}, not {n_folds}.")
    if scheme in BY_TIME and pairs.times is None:
        raise InputError(
            f"--split {scheme} needs times in the training and any test file, or --in-order."
        )


def are_usable(assignment: Assignment, n_folds: int) -> bool:
    sizes = [int(np.count_nonzero(assignment == fold)) for fold in range(n_folds)]
    return 0 < min(sizes, default=0) <= max(sizes) < len(assignment)


def deal(count: int, n_folds: int, share: float | None, rng: np.random.Generator) -> Assignment:
    """Equal folds at random, or with `share` just one holdout of that size."""
    if share is None:
        assignment = np.tile(np.arange(n_folds, dtype=np.int8), count // n_folds + 1)[:count]
        rng.shuffle(assignment)
        return assignment
    assignment = np.full(count, NEVER, np.int8)
    assignment[rng.choice(count, max(1, round(share * count)), replace=False)] = 0
    return assignment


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
    fold_of_id = np.full(codes.max() + 1, NEVER - 1, np.int8)
    fold_of_id[chosen] = deal(len(chosen), n_folds, share, rng)
    whole = fold_of_id[codes]
    np.copyto(assignment, whole, where=whole >= NEVER)


def ids_covering(codes: Codes, share: float, rng: np.random.Generator) -> NDArray[np.intp]:
    """Ids drawn at random until their rows make up about `share` of all."""
    counts = np.bincount(codes)
    order = rng.permutation(len(counts))
    middles = np.cumsum(counts[order]) - counts[order] / 2
    return order[: max(1, int(np.searchsorted(middles, share * len(codes))))]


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
    return np.where(held, np.int8(0), np.int8(NEVER)), f"One holdout of {whose} ({held.sum():,})"


def latest_overall(pairs: Pairs, count: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """The latest `count` rows. Ties are broken at random, since files are often sorted by id."""
    assert pairs.times is not None
    cutoff = np.partition(pairs.times, -count)[-count]
    held: NDArray[np.bool_] = pairs.times > cutoff
    tied = np.flatnonzero(pairs.times == cutoff)
    held[rng.choice(tied, count - held.sum(), replace=False)] = True
    return held


def latest_of_each_user(
    pairs: Pairs, wanted: NDArray[np.float64], rng: np.random.Generator
) -> NDArray[np.bool_]:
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
