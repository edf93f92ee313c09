"""How a test file's false pairs seem to have been drawn, and drawing alike for validation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Doubles, Mask
from svdstack.data.interactions import Implicit, Mixture, Pairs, Ratings, SampledPairs
from svdstack.data.repeats import Keys, among, distinct_pairs, pair_keys, pairs_of
from svdstack.data.times import places_within
from svdstack.errors import InputError
from svdstack.splitting.folds import ids_covering

MOST_ROWS = 1_000_000
FEWEST_POSITIVES = 5_000
"""To stack on. A small test file is outdone by this much, if there are so many."""
_JUDGED_PAIRS = 1_000_000
_NEARLY_ALL = 0.95
_FEW_USERS = 5
_ROUNDS = 30
_FITTED_PAIRS = 200_000
_EXPONENTS = (0.25, 0.5, 0.75)
_CLEAR_GAIN, _CLEAR_GAIN_PER_PAIR = 5.0, 0.005  # of the log likelihood
_FEW_ITEMS, _LOW_COUNTS = 30, 4
_NOTABLY_NEW = 0.01  # of the false pairs
_NARROW_POOL, _PAIRS_PER_ITEM = 0.8, 3


def find_mixture(test: Pairs, rated: Pairs, share: float | None = None) -> Mixture:
    """From how many pairs each user has, and how popular their items are.

    True pairs follow popularity. So the likeliest mixture of that and an even draw gives their
    share, unless the false ones follow it too. Then only the users' counts can tell.
    """
    unit, group, shares = _groups(test, share)
    odds = _odds_of_popularity(test, rated)
    fits = [np.log(s * odds + (1 - s)).sum() for s in shares]
    by_popularity = bool(np.log(odds).sum() > max(fits))
    found = shares[np.argmax(fits)]
    if by_popularity and share is None:
        found = 1 / max(unit, 2)
    return Mixture(float(found), by_popularity, len(test), group, bool(share))


def refine_mixture(
    plain: Mixture, test: Pairs, rated: Ratings, implicit: Implicit, *, later: bool
) -> Mixture:
    """`plain`, unless the test's items show that its false pairs came about in another way.

    They may include items that training lacks, be limited to a pool of items, follow a power of
    popularity, or not be drawn at all. `later` says that the test follows the rows in time.
    """
    pairs, n_items = rated.pairs, max(rated.pairs.items.max(), test.items.max()) + 1
    counts, asked = (np.bincount(part.items, minlength=n_items) for part in (pairs, test))
    known = counts > 0
    new, new_if_true = asked[~known].sum() / len(test), _share_of_new_items(pairs, counts, later)
    noise = 2 * np.sqrt(new * (1 - new) / len(test))
    if new_if_true < 0.5 < new and new - noise > 1 - plain.share * (1 - new_if_true) / 2:
        how = "among the held-out items, since the test's items are new"
        return replace(plain, source="new items", how=how)
    if not asked[known].any():
        return replace(plain, weights=asked / len(test), how="among the test's items, all new")

    unit, _, shares = _groups(test, implicit.positive_share)
    # More true pairs look much like more popular false ones. One in each group is the usual thing.
    usual = shares[[np.abs(shares - 1 / max(unit, 2)).argmin()]]
    probabilities = _ItemChances(test.take(known[test.items]), pairs)
    expected = _expected_counts(counts)
    margin = _CLEAR_GAIN + _CLEAR_GAIN_PER_PAIR * probabilities.n_pairs

    def fit(true: Doubles, false: Doubles, shares: Doubles) -> tuple[float, float]:
        """The best log likelihood of the known items, and its share of true pairs."""
        if_true, if_false = probabilities(true), probabilities(false)
        among_known = (shares * (1 - new_if_true) / (1 - new)).clip(max=1)
        fits = np.array([np.log(s * if_true + (1 - s) * if_false).sum() for s in among_known])
        return float(fits.max()), float(shares[fits.argmax()])

    def best_draw(pool: Mask) -> tuple[float, float, Doubles, str]:
        """The first draw that fits about as well as any, at the usual share if that will do."""
        draws: dict[str, Any] = {"evenly": known * 1.0, "by popularity": expected}
        draws |= {f"by popularity to the power {p:g}": expected**p for p in _EXPONENTS}
        draws["by their counts in training"] = counts * 1.0
        best = []
        for tried in (usual, shares):
            fits = [(*fit(expected * pool, w * pool, tried), w * pool, n) for n, w in draws.items()]
            most = max(one[0] for one in fits)
            best.append(next(one for one in fits if one[0] >= most - _CLEAR_GAIN))
        return best[1] if best[1][0] > best[0][0] + (margin if unit > 1 else 0) else best[0]

    likelihood, share, weights, how = best_draw(known)
    if implicit.liked_from is not None and (rated.values < np.float32(implicit.liked_from)).any():
        sizes = np.bincount(pairs.users)
        in_groups = unit > 1 and (plain.group or np.inf) > np.median(sizes[sizes > 0])
        like_training = fit(expected, expected, shares[:1])[0] >= likelihood - margin
        if like_training and not in_groups and not plain.is_told:
            return replace(plain, source="rated", how="held-out ratings")

    each = share * expected / expected.sum() + (1 - share) * weights / weights.sum()
    n_asked, n_distinct = asked[known].sum(), np.count_nonzero(asked[known])
    n_expected, pool = -np.expm1(-n_asked * each).sum(), None
    if n_distinct < _NARROW_POOL * n_expected and n_asked >= _PAIRS_PER_ITEM * n_distinct:
        pool = asked > 0
        likelihood, share, weights, how = best_draw(pool & known)
        how += f" among the {pool.sum():,} items of the test file"
    new_if_false = float(np.clip((new - share * new_if_true) / (1 - share), 0, 0.999))
    if new_if_false < _NOTABLY_NEW:
        new_if_false = 0
    simple = known * (counts + 0.5 if plain.by_popularity else 1.0)
    gain = likelihood - fit(expected, simple, np.array([plain.share]))[0]
    is_better = gain > (-_CLEAR_GAIN if unit > 1 and share == usual[0] != plain.share else margin)
    if pool is None and not new_if_false and not is_better:
        return plain
    weights = (1 - new_if_false) * weights / weights.sum()
    if new_if_false:
        weights[~known] = new_if_false * asked[~known] / asked[~known].sum()
        how += f", and {new_if_false:.0%} of them have an item that training lacks"
    return replace(plain, share=share, weights=weights, pool=pool, how=how)


def _groups(test: Pairs, share: float | None) -> tuple[int, int | None, Doubles]:
    """What divides each user's number of pairs, that number if all have it, and possible shares."""
    counts = np.unique(test.users, return_counts=True)[1]
    usual, unit = int(np.bincount(counts).argmax()), 1
    if len(counts) >= _FEW_USERS:
        divisors = (n for n in range(usual, 1, -1) if usual % n == 0)
        unit = next((n for n in divisors if np.mean(counts % n == 0) >= _NEARLY_ALL), 1)
    same = unit == usual > 1 and np.mean(counts == usual) >= _NEARLY_ALL
    shares = np.arange(1, unit // 2 + 1)[:100] / unit if unit > 1 else np.arange(1, 76) / 100
    return unit, usual if same else None, shares if share is None else np.array([share])


def _share_of_new_items(rated: Pairs, counts: NDArray[np.intp], later: bool) -> float:
    """Among further true pairs: that of the items with one row, or more in a later period."""
    share = np.count_nonzero(counts == 1) / len(rated)
    if not later or rated.times is None:
        return float(share)
    last = rated.times > np.quantile(rated.times, 0.9)
    earlier = np.bincount(rated.items[~last], minlength=len(counts))
    return float(max(share, np.sum(earlier[rated.items[last]] == 0) / max(1, last.sum())))


def _expected_counts(counts: NDArray[np.intp]) -> Doubles:
    """Each known item's count in as many further rows. Low counts get Good-Turing estimates."""
    expected, n_with = counts.astype(np.float64), np.bincount(counts, minlength=_LOW_COUNTS + 2)
    for count in range(1, _LOW_COUNTS + 1):
        if n_with[count] >= _FEW_ITEMS:
            expected[counts == count] = (count + 1) * (n_with[count + 1] + 1) / n_with[count]
    return expected


class _ItemChances:
    """The chance of each test pair's item in a draw by weight among those that its user lacks."""

    def __init__(self, test: Pairs, rated: Pairs, most: int = _FITTED_PAIRS) -> None:
        # Sorted, so that the sums do not depend on the file's order.
        test = pairs_of(np.sort(pair_keys(test.users, test.items)))
        self._test = test.take(slice(None, None, 1 + len(test) // most))
        self._seen = distinct_pairs(rated.take(np.isin(rated.users, self._test.users)))
        self.n_pairs = len(self._test)

    def __call__(self, weights: Doubles) -> Doubles:
        test, seen = self._test, self._seen
        had = np.bincount(seen.users, weights[seen.items], test.users.max(initial=0) + 1)
        return np.asarray(weights[test.items] / (weights.sum() - had).clip(1)[test.users])


def _odds_of_popularity(test: Pairs, rated: Pairs) -> Doubles:
    """How much likelier each known test item is by popularity than evenly."""
    known = (test.users <= rated.users.max()) & (test.items <= rated.items.max())
    probabilities, weights = (
        _ItemChances(test.take(known), rated, _JUDGED_PAIRS),
        _popularity(rated),
    )
    return probabilities(weights) / probabilities(np.ones_like(weights))


def _popularity(rated: Pairs) -> NDArray[np.float64]:
    return np.asarray(np.bincount(rated.items) + 0.5, np.float64)


def sample_negatives(
    ratings: Ratings,
    splits: Sequence[tuple[Mask, Mask]],
    mixture: Mixture,
    implicit: Implicit,
) -> SampledPairs:
    """Each fold's positives, thinned to groups like the test's, among false pairs like the test's.

    `splits` marks, for each fold, the rows that are held out and those that are trained on.
    """
    rng, pairs, parts = np.random.default_rng(0), ratings.pairs, []
    for held, kept in splits:
        true = held_out_positives(ratings, held, kept, implicit)
        if mixture.source == "rated":
            every = held_out_positives(ratings, held, kept, replace(implicit, liked_from=None))
            false = np.setdiff1d(
                pair_keys(every.users, every.items), pair_keys(true.users, true.items)
            )
        else:
            true = true if mixture.pool is None else true.take(mixture.pool[true.items])
            true = _thinned(true, mixture, len(splits), rng)
            users, counts = np.unique(true.users, return_counts=True)
            wanted = np.floor(
                counts * (1 / mixture.share - 1) + rng.uniform(1e-6, 1 - 1e-6, len(users))
            )
            seen = pairs.take(np.isin(pairs.users, users))
            barred = np.sort(pair_keys(seen.users, seen.items))
            weights = _false_weights(mixture, pairs, held)
            false = _draw(np.repeat(users, wanted.astype(np.intp)), weights, barred, rng)
        if not len(true) or not len(false):
            raise InputError(
                "A fold has no true pair or no false one to judge. Try fewer --folds, another "
                "--split, or more data."
            )
        keys = np.concatenate([pair_keys(true.users, true.items), false])
        order = np.argsort(keys)
        parts.append(Ratings(pairs_of(keys[order]), (order < len(true)).astype(np.float32)))
    of_rows = np.repeat(np.arange(len(splits), dtype=np.int32), [len(part) for part in parts])
    return SampledPairs(Ratings.joined(*parts), of_rows, _reason(mixture))


def _false_weights(mixture: Mixture, pairs: Pairs, held: Mask) -> Doubles:
    if mixture.source == "new items":
        return np.asarray(np.bincount(pairs.items[held]) > 0, np.float64)
    if mixture.weights is not None:
        return mixture.weights
    return _popularity(pairs) if mixture.by_popularity else np.ones(pairs.items.max() + 1)


def _reason(mixture: Mixture) -> str:
    if mixture.source == "rated":
        return (
            "The test's pairs look like rated ones, so a held-out rating is true if it reaches "
            "--liked-from, and false if not. With --positive-share, false pairs would be drawn."
        )
    ratio = Fraction(mixture.share).limit_denominator(max(mixture.group or 0, 100))
    whose = "--positive-share says" if mixture.is_told else "the test file's seem to be"
    how = mixture.how or ("by popularity" if mixture.by_popularity else "evenly")
    return (
        f"{ratio.numerator} in {ratio.denominator} of the held-out pairs are true, as {whose}. "
        f"The others are drawn {how}, which fits the test file's items best."
    )


def held_out_positives(ratings: Ratings, held: Mask, kept: Mask, implicit: Implicit) -> Pairs:
    """The distinct ones that are liked, and that are new to their users unless seen is allowed."""
    pairs = ratings.pairs
    if implicit.liked_from is not None:
        held = held & (ratings.values >= np.float32(implicit.liked_from))
    true = distinct_pairs(pairs.take(held))
    if implicit.allow_seen:
        return true
    seen = pairs.take(kept & np.isin(pairs.users, true.users))
    known = np.sort(pair_keys(seen.users, seen.items))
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
    for _ in range(_ROUNDS if len(users) else 0):
        items = rng.choice(len(weights), len(users), p=weights / weights.sum()).astype(np.int32)
        keys, firsts = np.unique(pair_keys(users, items), return_index=True)
        new = ~among(keys, barred) & ~among(keys, drawn)
        drawn = np.sort(np.concatenate([drawn, keys[new]]), kind="stable")
        if not len(users := np.delete(users, firsts[new])):
            break
    return drawn
