"""How a test file's false pairs seem to have been drawn, and drawing alike for validation."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features.ids import Codes
from svdstack.features.interactions import Implicit, Judged
from svdstack.features.ratings import Pairs, Ratings
from svdstack.features.repeats import Keys, among, distinct_pairs, pair_keys, pairs_of
from svdstack.features.row_order import places_within
from svdstack.features.splits import Folds, ids_covering

MOST_ROWS = 1_000_000
FEWEST_POSITIVES = 5_000
"""To stack on. A small test file is outdone by this much, if there are so many."""
_JUDGED_PAIRS = 1_000_000
_NEARLY_ALL = 0.95
_FEW_USERS = 5
_ROUNDS = 30


@dataclass(frozen=True)
class Mixture:
    """What a test file's pairs seem to be made of."""

    share: float
    """Of true pairs."""
    by_popularity: bool
    n_pairs: int
    group: int | None
    """How many pairs each user has, if all have the same number."""
    is_told: bool

    @property
    def n_positives(self) -> float:
        return self.share * self.n_pairs

    @property
    def positives_each(self) -> int | None:
        return self.group and max(1, round(self.share * self.group))

    @property
    def reason(self) -> str:
        ratio = Fraction(self.share).limit_denominator(max(self.group or 0, 100))
        whose = "--positive-share says" if self.is_told else "the test file's seem to be"
        return (
            f"{ratio.numerator} in {ratio.denominator} of the held-out pairs are true, as {whose}. "
            f"The others are drawn {'by popularity' if self.by_popularity else 'evenly'}, which "
            "fits the test file's items better than "
            f"{'an even draw' if self.by_popularity else 'a draw by popularity'}."
        )


def find_mixture(test: Pairs, rated: Pairs, share: float | None = None) -> Mixture:
    """From how many pairs each user has, and how popular their items are.

    True pairs follow popularity. So the likeliest mixture of that and an even draw gives their
    share, unless the false ones follow it too. Then only the users' counts can tell.
    """
    counts = np.unique(test.users, return_counts=True)[1]
    usual, unit = int(np.bincount(counts).argmax()), 1
    if len(counts) >= _FEW_USERS:
        divisors = (n for n in range(usual, 1, -1) if usual % n == 0)
        unit = next((n for n in divisors if np.mean(counts % n == 0) >= _NEARLY_ALL), 1)
    same = unit == usual > 1 and np.mean(counts == usual) >= _NEARLY_ALL
    shares = np.arange(1, unit // 2 + 1)[:100] / unit if unit > 1 else np.arange(1, 76) / 100
    if share is not None:
        shares = np.array([share])
    odds = _odds_of_popularity(test, rated)
    fits = [np.log(s * odds + (1 - s)).sum() for s in shares]
    by_popularity = bool(np.log(odds).sum() > max(fits))
    found = shares[np.argmax(fits)]
    if by_popularity and share is None:
        found = 1 / max(unit, 2)
    return Mixture(float(found), by_popularity, len(test), usual if same else None, bool(share))


def _odds_of_popularity(test: Pairs, rated: Pairs) -> NDArray[np.float64]:
    """How much likelier each test item is by popularity than evenly, among those its user lacks."""
    n_users, n_items = rated.users.max() + 1, rated.items.max() + 1
    # Sorted, so that the sums do not depend on the file's order.
    test = pairs_of(np.sort(pair_keys(test.users, test.items)))
    test = test.take((test.users < n_users) & (test.items < n_items))
    test = test.take(slice(None, None, 1 + len(test) // _JUDGED_PAIRS))
    seen = distinct_pairs(rated.take(np.isin(rated.users, test.users)))
    weights = _popularity(rated)
    left = weights.sum() - np.bincount(seen.users, weights[seen.items], n_users)
    n_left = n_items - np.bincount(seen.users, minlength=n_users)
    return np.asarray(weights[test.items] * (n_left.clip(1) / left.clip(1))[test.users])


def _popularity(rated: Pairs) -> NDArray[np.float64]:
    return np.asarray(np.bincount(rated.items) + 0.5, np.float64)


def judge_among_negatives(
    ratings: Ratings, folds: Folds, mixture: Mixture, implicit: Implicit
) -> Judged:
    """Each fold's positives, thinned to groups like the test's, among pairs that no row has."""
    rng, pairs = np.random.default_rng(0), ratings.pairs
    weights = _popularity(pairs) if mixture.by_popularity else np.ones(pairs.items.max() + 1)
    parts = []
    for fold in range(folds.n_folds):
        true = _thinned(_positives(ratings, folds, fold, implicit), mixture, folds.n_folds, rng)
        users, counts = np.unique(true.users, return_counts=True)
        wanted = np.floor(
            counts * (1 / mixture.share - 1) + rng.uniform(1e-6, 1 - 1e-6, len(users))
        )
        seen = pairs.take(np.isin(pairs.users, users))
        barred = np.sort(pair_keys(seen.users, seen.items))
        false = _draw(np.repeat(users, wanted.astype(np.intp)), weights, barred, rng)
        if not len(true) or not len(false):
            raise InputError(
                "A fold has no true pair or no false one to judge. Try fewer --folds, another "
                "--split, or more data."
            )
        keys = np.concatenate([pair_keys(true.users, true.items), false])
        order = np.argsort(keys)
        parts.append(Ratings(pairs_of(keys[order]), (order < len(true)).astype(np.float32)))
    of_rows = np.repeat(np.arange(folds.n_folds, dtype=np.int32), [len(part) for part in parts])
    return Judged(Ratings.joined(*parts), of_rows, mixture.reason)


def _positives(ratings: Ratings, folds: Folds, fold: int, implicit: Implicit) -> Pairs:
    held, pairs = folds.held_out(fold), ratings.pairs
    liked = held
    if implicit.liked_from is not None:
        liked = held & (ratings.values >= np.float32(implicit.liked_from))
    true = distinct_pairs(pairs.take(liked))
    if implicit.allow_seen:
        return true
    kept = pairs.take(~held & np.isin(pairs.users, true.users))
    known = np.sort(pair_keys(kept.users, kept.items))
    return true.take(~among(pair_keys(true.users, true.items), known))


def _thinned(true: Pairs, mixture: Mixture, n_folds: int, rng: np.random.Generator) -> Pairs:
    if not len(true):
        return true
    true = true.take(rng.permutation(len(true)))
    if mixture.positives_each:
        true = true.take(np.argsort(true.users, kind="stable"))
        true = true.take(places_within(true.users) < mixture.positives_each)
    else:
        true = true.take(slice(round(max(mixture.n_positives, FEWEST_POSITIVES / n_folds))))
    room = MOST_ROWS * mixture.share / n_folds / len(true)
    return true.take(np.isin(true.users, ids_covering(true.users, room, rng))) if room < 1 else true


def _draw(
    users: Codes, weights: NDArray[np.float64], barred: Keys, rng: np.random.Generator
) -> Keys:
    """A different item for each of `users`, but for those who have nearly all."""
    drawn: Keys = np.empty(0, np.int64)
    for _ in range(_ROUNDS):
        items = rng.choice(len(weights), len(users), p=weights / weights.sum()).astype(np.int32)
        keys, firsts = np.unique(pair_keys(users, items), return_index=True)
        new = ~among(keys, barred) & ~among(keys, drawn)
        drawn = np.sort(np.concatenate([drawn, keys[new]]), kind="stable")
        if not len(users := np.delete(users, firsts[new])):
            break
    return drawn
