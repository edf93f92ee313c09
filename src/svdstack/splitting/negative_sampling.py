"""Negative sampling for validation, when the test file gives pairs to label as true or false.

The test's pairs are a mixture of positives and of negatives that the organiser sampled. Its share
of positives and its way of sampling are estimated, and each fold's negatives are sampled alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Doubles, Mask
from svdstack.data.interactions import Implicit, Pairs, PairSampling, Ratings, SampledPairs
from svdstack.data.repeats import Keys, among, distinct_pairs, pair_keys, pairs_of
from svdstack.data.times import places_within
from svdstack.errors import InputError
from svdstack.splitting.folds import ids_covering

MOST_ROWS = 1_000_000
"""The most validation pairs, over all folds."""
FEWEST_POSITIVES = 5_000
"""The fewest held-out positives to stack on, even if the test file has fewer."""
_PLAIN_FIT_PAIRS = 1_000_000  # of the test, that `find_sampling` looks at
_REFINED_FIT_PAIRS = 200_000  # and `refine_sampling`
_NEARLY_ALL = 0.95
_FEW_USERS = 5
_ROUNDS = 30  # of rejection sampling
_EXPONENTS = (0.25, 0.5, 0.75)  # of popularity
_CLEAR_GAIN, _CLEAR_GAIN_PER_PAIR = 5.0, 0.005  # of the log likelihood
_FEW_ITEMS, _LOW_COUNTS = 30, 4
_NOTABLY_NEW = 0.01  # of the negatives
_NARROW_POOL, _PAIRS_PER_ITEM = 0.8, 3


def sample_negatives(
    ratings: Ratings,
    splits: Sequence[tuple[Mask, Mask]],
    sampling: PairSampling,
    implicit: Implicit,
) -> SampledPairs:
    """Each fold's validation pairs: its positives, among negatives sampled as the test's were.

    `splits` marks, for each fold, the rows that are held out and those that are trained on.
    """
    rng, pairs, parts = np.random.default_rng(0), ratings.pairs, []
    for held, kept in splits:
        positives = held_out_positives(ratings, held, kept, implicit)
        if sampling.source == "rated":
            every = held_out_positives(ratings, held, kept, replace(implicit, liked_from=None))
            negatives = np.setdiff1d(
                pair_keys(every.users, every.items), pair_keys(positives.users, positives.items)
            )
        else:
            if sampling.pool is not None:
                positives = positives.take(sampling.pool[positives.items])
            positives = _thinned(positives, sampling, len(splits), rng)
            users, counts = np.unique(positives.users, return_counts=True)
            wanted = np.floor(
                counts * (1 / sampling.share - 1) + rng.uniform(1e-6, 1 - 1e-6, len(users))
            )
            seen = pairs.take(np.isin(pairs.users, users) & implicit.seen(ratings.values))
            excluded = np.sort(pair_keys(seen.users, seen.items))
            weights = _negative_weights(sampling, pairs, held)
            negatives = _draw(np.repeat(users, wanted.astype(np.intp)), weights, excluded, rng)
        if not len(positives) or not len(negatives):
            raise InputError(
                "A fold has no true pair or no false one to judge. Try fewer --folds, another "
                "--split, or more data."
            )
        keys = np.concatenate([pair_keys(positives.users, positives.items), negatives])
        order = np.argsort(keys)
        parts.append(Ratings(pairs_of(keys[order]), (order < len(positives)).astype(np.float32)))
    of_rows = np.repeat(np.arange(len(splits), dtype=np.int32), [len(part) for part in parts])
    return SampledPairs(Ratings.joined(*parts), of_rows, _reason(sampling))


def held_out_positives(ratings: Ratings, held: Mask, kept: Mask, implicit: Implicit) -> Pairs:
    """The distinct held-out pairs that are liked, and are new to their users if they must be."""
    pairs = ratings.pairs
    positives = distinct_pairs(pairs.take(held & implicit.positives(ratings.values)))
    if implicit.allow_seen:
        return positives
    seen = pairs.take(kept & implicit.seen(ratings.values) & np.isin(pairs.users, positives.users))
    known = np.sort(pair_keys(seen.users, seen.items))
    return positives.take(~among(pair_keys(positives.users, positives.items), known))


def _thinned(
    positives: Pairs, sampling: PairSampling, n_folds: int, rng: np.random.Generator
) -> Pairs:
    """A sample of the positives: as many for each user, or in all, as the test seems to have."""
    if not len(positives):
        return positives
    positives = positives.take(rng.permutation(len(positives)))
    if sampling.positives_each:
        positives = positives.take(np.argsort(positives.users, kind="stable"))
        positives = positives.take(places_within(positives.users) < sampling.positives_each)
    else:
        positives = positives.take(
            slice(round(max(sampling.n_positives, FEWEST_POSITIVES / n_folds)))
        )
    room = MOST_ROWS * sampling.share / n_folds / len(positives)
    return (
        positives.take(np.isin(positives.users, ids_covering(positives.users, room, rng)))
        if room < 1
        else positives
    )


def _negative_weights(sampling: PairSampling, pairs: Pairs, held: Mask) -> Doubles:
    """Each item's weight in the sampling of negatives."""
    if sampling.source == "new items":
        return np.asarray(np.bincount(pairs.items[held]) > 0, np.float64)
    if sampling.weights is not None:
        return sampling.weights
    return _popularity(pairs) if sampling.by_popularity else np.ones(pairs.items.max() + 1)


def _draw(
    users: Codes, weights: NDArray[np.float64], excluded: Keys, rng: np.random.Generator
) -> Keys:
    """A weighted draw of distinct items, one for each entry of `users`, avoiding `excluded` pairs.

    A user who has nearly all the items may get fewer.
    """
    drawn: Keys = np.empty(0, np.int64)
    for _ in range(_ROUNDS if len(users) else 0):
        items = rng.choice(len(weights), len(users), p=weights / weights.sum()).astype(np.int32)
        keys, firsts = np.unique(pair_keys(users, items), return_index=True)
        new = ~among(keys, excluded) & ~among(keys, drawn)
        drawn = np.sort(np.concatenate([drawn, keys[new]]), kind="stable")
        if not len(users := np.delete(users, firsts[new])):
            break
    return drawn


def _reason(sampling: PairSampling) -> str:
    """The sentence that tells the user how the validation pairs were made."""
    if sampling.source == "rated":
        return (
            "The test's pairs look like rated ones, so a held-out rating is true if it reaches "
            "--liked-from, and false if not. With --positive-share, false pairs would be drawn."
        )
    ratio = Fraction(sampling.share).limit_denominator(max(sampling.group or 0, 100))
    whose = "--positive-share says" if sampling.is_told else "the test file's seem to be"
    how = sampling.how or ("by popularity" if sampling.by_popularity else "evenly")
    advice = " If every user has that share, give --positive-share." * (not sampling.is_told)
    return (
        f"{ratio.numerator} in {ratio.denominator} of the held-out pairs are true, as {whose}. "
        f"The others are drawn {how}, which fits the test file's items best.{advice}"
    )


def find_sampling(test: Pairs, rated: Pairs, share: float | None = None) -> PairSampling:
    """Estimate the test's share of positives, and whether its negatives follow popularity.

    Positives follow popularity, so the likeliest mixture of that and a uniform draw gives their
    share. If the negatives follow popularity too, only the users' numbers of pairs can tell it.
    """
    unit, group, shares = _groups(test, share)
    odds = _odds_of_popularity(test, rated)
    fits = [np.log(s * odds + (1 - s)).sum() for s in shares]
    by_popularity = bool(np.log(odds).sum() > max(fits))
    found = shares[np.argmax(fits)]
    if by_popularity and share is None:
        found = 1 / max(unit, 2)
    return PairSampling(float(found), by_popularity, len(test), group, bool(share))


def refine_sampling(
    plain: PairSampling, test: Pairs, rated: Ratings, implicit: Implicit, *, later: bool
) -> PairSampling:
    """`plain`, unless the test's items show that its negatives were sampled in another way.

    They may include items that training lacks, be limited to a pool of items, follow a power of
    popularity, or be disliked ratings. `later` says that the test follows the rows in time.
    """
    pairs, n_items = rated.pairs, max(rated.pairs.items.max(), test.items.max()) + 1
    counts, asked = (np.bincount(part.items, minlength=n_items) for part in (pairs, test))
    known = counts > 0
    new, new_if_positive = (
        asked[~known].sum() / len(test),
        _share_of_new_items(pairs, counts, later),
    )
    noise = 2 * np.sqrt(new * (1 - new) / len(test))
    if new_if_positive < 0.5 < new and new - noise > 1 - plain.share * (1 - new_if_positive) / 2:
        how = "among the held-out items, since the test's items are new"
        return replace(plain, source="new items", how=how)
    if not asked[known].any():
        return replace(plain, weights=asked / len(test), how="among the test's items, all new")

    unit, _, shares = _groups(test, implicit.positive_share)
    # More positives look much like more popular negatives, so one in each group is preferred.
    usual = shares[[np.abs(shares - 1 / max(unit, 2)).argmin()]]
    probabilities = _ItemProbabilities(test.take(known[test.items]), pairs)
    expected = _expected_counts(counts)
    margin = _CLEAR_GAIN + _CLEAR_GAIN_PER_PAIR * probabilities.n_pairs

    def fit(positives: Doubles, negatives: Doubles, shares: Doubles) -> tuple[float, float]:
        """The best log likelihood of the known items, and its share of positives."""
        if_positive, if_negative = probabilities(positives), probabilities(negatives)
        among_known = (shares * (1 - new_if_positive) / (1 - new)).clip(max=1)
        fits = np.array(
            [np.log(s * if_positive + (1 - s) * if_negative).sum() for s in among_known]
        )
        return float(fits.max()), float(shares[fits.argmax()])

    def best_draw(pool: Mask) -> tuple[float, float, Doubles, str]:
        """The simplest sampling that fits about as well as any, at the usual share if it can."""
        draws: dict[str, Doubles] = {"evenly": known.astype(float), "by popularity": expected}
        draws |= {f"by popularity to the power {p:g}": expected**p for p in _EXPONENTS}
        draws["by their counts in training"] = counts.astype(float)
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
    new_if_negative = float(np.clip((new - share * new_if_positive) / (1 - share), 0, 0.999))
    if new_if_negative < _NOTABLY_NEW:
        new_if_negative = 0
    simple = known * (counts + 0.5 if plain.by_popularity else 1.0)
    gain = likelihood - fit(expected, simple, np.array([plain.share]))[0]
    is_better = gain > (-_CLEAR_GAIN if unit > 1 and share == usual[0] != plain.share else margin)
    if pool is None and not new_if_negative and not is_better:
        return plain
    weights = (1 - new_if_negative) * weights / weights.sum()
    if new_if_negative:
        weights[~known] = new_if_negative * asked[~known] / asked[~known].sum()
        how += f", and {new_if_negative:.0%} of them have an item that training lacks"
    return replace(plain, share=share, weights=weights, pool=pool, how=how)


def _groups(test: Pairs, share: float | None) -> tuple[int, int | None, Doubles]:
    """The size of the groups that the test's pairs come in, and the shares of positives to try.

    It returns the largest number that divides nearly every user's number of pairs; that number
    again if nearly all have exactly so many, or else None; and the shares.
    """
    counts = np.unique(test.users, return_counts=True)[1]
    usual, unit = int(np.bincount(counts).argmax()), 1
    if len(counts) >= _FEW_USERS:
        divisors = (n for n in range(usual, 1, -1) if usual % n == 0)
        unit = next((n for n in divisors if np.mean(counts % n == 0) >= _NEARLY_ALL), 1)
    same = unit == usual > 1 and np.mean(counts == usual) >= _NEARLY_ALL
    shares = np.arange(1, unit // 2 + 1)[:100] / unit if unit > 1 else np.arange(1, 76) / 100
    return unit, usual if same else None, shares if share is None else np.array([share])


def _share_of_new_items(rated: Pairs, counts: NDArray[np.intp], later: bool) -> float:
    """The expected share of the test's positives whose items have no training row.

    It is the share of the rows whose item occurs once, or that of new items in the last period.
    """
    share = np.count_nonzero(counts == 1) / len(rated)
    if not later or rated.times is None:
        return float(share)
    last = rated.times > np.quantile(rated.times, 0.9)
    earlier = np.bincount(rated.items[~last], minlength=len(counts))
    return float(max(share, np.sum(earlier[rated.items[last]] == 0) / max(1, last.sum())))


def _expected_counts(counts: NDArray[np.intp]) -> Doubles:
    """Each item's expected count in a second sample of this size, by Good-Turing if it is low."""
    expected, n_with = counts.astype(np.float64), np.bincount(counts, minlength=_LOW_COUNTS + 2)
    for count in range(1, _LOW_COUNTS + 1):
        if n_with[count] >= _FEW_ITEMS:
            expected[counts == count] = (count + 1) * (n_with[count + 1] + 1) / n_with[count]
    return expected


class _ItemProbabilities:
    """The probability of each test pair's item, in a weighted draw of its user's unseen items."""

    def __init__(self, test: Pairs, rated: Pairs, most: int = _REFINED_FIT_PAIRS) -> None:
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
    """How much likelier each known test item is in a draw by popularity than in a uniform one."""
    known = (test.users <= rated.users.max()) & (test.items <= rated.items.max())
    probabilities = _ItemProbabilities(test.take(known), rated, _PLAIN_FIT_PAIRS)
    weights = _popularity(rated)
    return probabilities(weights) / probabilities(np.ones_like(weights))


def _popularity(rated: Pairs) -> NDArray[np.float64]:
    return np.asarray(np.bincount(rated.items) + 0.5, np.float64)
