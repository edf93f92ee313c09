"""Scoring predictions and lists under a metric."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Doubles, Floats
from svdstack.data.interactions import Pairs
from svdstack.data.repeats import Keys, pair_keys
from svdstack.errors import InputError
from svdstack.metrics.decision_rules import MIN_PROBABILITY, Calibration, Cuts, Decision, Mean
from svdstack.metrics.metric import Metric, from_scale, to_scale
from svdstack.metrics.registry import Hits, Scores, Weights, ndcg

MAX_LEVELS = 101
_CELLS_AT_ONCE = 2_000_000  # users × the length of a list
_ROWS_FOR_COUNTS = 20_000
_HEAVY_SKEW = 3.0


class Evaluator:
    """Scores predictions of one competition's ratings under a metric.

    It knows the levels of the training ratings, so it can also score expected ratings, by first
    turning them into what the metric takes.
    """

    def __init__(self, metric: Metric, ratings: Floats) -> None:
        self.metric, self.info, self._ratings = metric, metric.info, ratings

    @cached_property
    def levels(self) -> Floats | None:
        """The ratings' distinct values, unless there are too many to be levels."""
        if len(np.unique(self._ratings[:100_000])) > MAX_LEVELS:
            return None
        levels = np.unique(self._ratings)
        return levels if len(levels) <= MAX_LEVELS else None

    def check(self) -> None:
        """Refuse a metric that cannot apply to these ratings."""
        metric, lowest = self.metric, self._ratings.min()
        if metric.scale == "log1p" and lowest < 0:
            raise InputError(
                f"--metric {metric.name} needs ratings of 0 or more, and one is {lowest:g}."
            )
        if metric.submits != "level" and not metric.is_binary:
            return
        found = f"over {MAX_LEVELS}" if self.levels is None else len(self.levels)
        if metric.is_binary and found != 2:
            others = "mae or rmse" if self.levels is None else "macro-f1, accuracy or qwk"
            raise InputError(
                f"--metric {metric.name} needs ratings with two levels, such as 0 and 1, and "
                f"these have {found}. For them there is {others}."
            )
        if self.levels is None:
            raise InputError(
                f"--metric {metric.name} needs ratings on a few levels, and these take {found} "
                "values. For numbers there is mae, rmse or rmsle."
            )

    def hint(self) -> str | None:
        """Advice for a user who named no metric, if the ratings suggest one."""
        sample = self._ratings[:: 1 + len(self._ratings) // 100_000].astype(np.float64)
        if len(np.unique(sample)) == 2:
            return (
                "The ratings have two levels, and RMSE is the metric. For a competition that is "
                "scored otherwise, give --metric accuracy, f1, auc or logloss."
            )
        skewed = np.mean((sample - sample.mean()) ** 3) > _HEAVY_SKEW * sample.std() ** 3
        if skewed and sample.min() >= 0:
            return (
                "The ratings have a heavy tail, which will rule RMSE. For a competition that is "
                "scored otherwise, give --metric rmsle or mae."
            )
        return None

    def score(self, truth: Floats, submitted: Floats, weights: Weights = None) -> float:
        """The metric's value for what would be submitted."""
        arrays: list[NDArray[np.number]] = [truth, submitted]
        if self.metric.submits != "mean":
            arrays = [np.asarray(array, np.float64) for array in arrays]
        if self.metric.is_binary:
            assert self.levels is not None
            arrays[0] = (truth >= self.levels.mean()).astype(np.int8)
            if self.metric.submits != "probability":
                arrays[1] = (submitted >= self.levels.mean()).astype(np.int8)
        more = {} if weights is None else {"sample_weight": weights}
        return float(self.metric.function(*arrays, **more))

    def score_counts(self, counts: NDArray[np.number]) -> float:
        """The score of a confusion matrix, whose rows are true levels. It is quick at any size."""
        assert self.levels is not None
        cells = counts.nonzero()
        (truth, submitted), weights = (self.levels[codes] for codes in cells), counts[cells]
        if self._takes_weights:
            return self.score(truth, submitted, weights)
        repeats = np.ceil(weights * min(1, _ROWS_FOR_COUNTS / weights.sum())).astype(int)
        return self.score(truth.repeat(repeats), submitted.repeat(repeats))

    def score_estimates(self, truth: Floats, estimates: Floats) -> float:
        """The score of expected ratings, after the plain decision."""
        return self.score(truth, self.plain_decision(estimates)(estimates, None))

    def plain_decision(self, estimates: Floats) -> Decision:
        """The decision rule that is used without fitting one to any answers."""
        if self.metric.submits in ("mean", "number"):
            return Mean()
        assert self.levels is not None
        if self.metric.submits == "probability":
            return Calibration(*map(float, self.levels))
        if self._rewards_rare_levels and len(estimates):
            return self.matching_cuts(estimates)
        return Cuts.nearest(self.levels)

    def matching_cuts(self, estimates: Floats) -> Cuts:
        """The cuts that submit each level as often as the training ratings have it.

        Estimates that tie with a cut go to the side that comes nearer to that.
        """
        assert self.levels is not None
        wanted = self._shares.cumsum()[:-1]
        cuts = np.quantile(estimates, wanted).astype(np.float32)
        under = np.array([np.mean(estimates < cut) for cut in cuts])
        up_to = np.array([np.mean(estimates <= cut) for cut in cuts])
        just_above = np.nextafter(cuts, np.float32(np.inf))
        return Cuts(self.levels, np.where(up_to - wanted < wanted - under, just_above, cuts))

    def best_constant(self, truth: Floats) -> tuple[float, float]:
        """The one value that scores best on this truth, and its score."""
        metric, sample = self.metric, truth[:: 1 + len(truth) // 50_000]
        mean = np.asarray(to_scale(truth, metric.scale).mean(dtype=float))
        values = [float(from_scale(mean, metric.scale))]
        if metric.submits == "probability":
            assert self.levels is not None
            values = [
                np.clip(np.mean(truth >= self.levels.mean()), MIN_PROBABILITY, 1 - MIN_PROBABILITY)
            ]
        elif metric.submits == "level":
            assert self.levels is not None
            values = list(self.levels)
        elif metric.submits == "number":
            values = [*values, *np.unique(np.quantile(truth, np.linspace(0.05, 0.95, 19)))]
        best = min(
            values, key=lambda v: self.info.loss(self.score(sample, np.full_like(sample, v)))
        )
        return float(best), self.score(truth, np.full_like(truth, best))

    @cached_property
    def _shares(self) -> Doubles:
        return np.unique(self._ratings, return_counts=True)[1] / len(self._ratings)

    @cached_property
    def _rewards_rare_levels(self) -> bool:
        """Whether guessing each level at its own rate scores no worse than always the commonest.

        That holds for F1 and kappa, where rounding an expected rating would miss the rare levels.
        """
        counts = _ROWS_FOR_COUNTS * np.outer(self._shares, self._shares)
        commonest = np.zeros_like(counts)
        commonest[:, self._shares.argmax()] = counts.sum(axis=1)
        return self.info.gain(self.score_counts(commonest), self.score_counts(counts)) > -1e-9

    @cached_property
    def _takes_weights(self) -> bool:
        with suppress(ValueError, TypeError):  # A built-in function has no signature.
            return "sample_weight" in inspect.signature(self.metric.function).parameters
        return False


def gain(member: Floats, others: Sequence[Floats], truth: Floats, evaluator: Evaluator) -> float:
    """By how much adding `member` improves a least-squares blend of `others`."""
    scores = (_blend_score(members, truth, evaluator) for members in (others, [*others, member]))
    return evaluator.info.gain(*scores)


def _blend_score(members: Sequence[Floats], truth: Floats, evaluator: Evaluator) -> float:
    scale = evaluator.metric.scale
    design = np.column_stack([np.ones(len(truth)), *(to_scale(one, scale) for one in members)])
    weights = np.linalg.lstsq(design.T @ design, design.T @ to_scale(truth, scale))[0]
    return evaluator.score_estimates(truth, from_scale(design @ weights, scale))


def score_lists(metric: Metric, users: Codes, lists: Codes, positives: Pairs) -> Scores:
    """Each user's score, or NaN if they have no positive.

    `lists` has a row of item codes for each of `users`, with -1 for nothing. An item that a list
    repeats can hit only once.
    """
    wanted = np.unique(pair_keys(positives.users, positives.items))
    firsts = users.astype(np.int64) << 32
    counts = np.searchsorted(wanted, firsts + (1 << 32)) - np.searchsorted(wanted, firsts)
    scores, scored = np.full(len(users), np.nan), np.flatnonzero(counts)
    length = lists.shape[1] if metric.needs_groups else metric.length
    step = 1 + _CELLS_AT_ONCE // length
    for rows in (scored[start : start + step] for start in range(0, len(scored), step)):
        hits = _hits(firsts[rows, None] | lists[rows, :length], wanted, length)
        sizes = [np.count_nonzero(lists[rows] >= 0, axis=1)] if metric.needs_groups else []
        given = np.asarray(metric.function(hits, counts[rows], *sizes))
        if given.shape != rows.shape:
            raise InputError(f"The metric {metric.name} must give one score for each user's list.")
        scores[rows] = given
    return scores


def score_graded(
    metric: Metric, users: Codes, lists: Codes, positives: Pairs, grades: Scores | None
) -> Scores:
    """`score_lists`, but for NDCG an item's gain is 2^grade - 1, as on Kaggle."""
    if grades is None or metric.function is not ndcg:
        return score_lists(metric, users, lists, positives)
    scored, owners = np.unique(positives.users, return_inverse=True)
    top = np.full(len(scored), -np.inf)
    np.maximum.at(top, owners, grades)
    gains = 2 ** (grades - top[owners]) - 2 ** -top[owners]  # scaled, so that none overflows
    theirs = np.full((len(scored), metric.length), -1, np.int32)
    rows = np.flatnonzero(np.isin(users, scored))
    places = np.searchsorted(scored, users[rows])
    theirs[places, : lists.shape[1]] = lists[rows, : metric.length]
    scores = np.full(len(users), np.nan)
    renumbered = replace(positives, users=owners.astype(np.int32))
    scores[rows] = graded_ndcg(theirs, renumbered, gains)[places]
    return scores


def graded_ndcg(lists: Codes, positives: Pairs, gains: Scores) -> Scores:
    """Each user's NDCG, where each of the distinct `positives` has one of the `gains`.

    Users are numbered by their rows in `lists`, and each must have a positive.
    """
    n_users, length = lists.shape
    keys = pair_keys(positives.users, positives.items)
    order = np.argsort(keys)
    asked = (np.arange(n_users, dtype=np.int64)[:, None] << 32) | lists
    found = gains[order].take(np.searchsorted(keys[order], asked), mode="clip")
    discounts = 1 / np.log2(np.arange(2, 2 + max(length, np.bincount(positives.users).max())))
    best = np.lexsort((-gains, positives.users))
    places = np.arange(len(best)) - np.searchsorted(positives.users[best], positives.users[best])
    ideal = np.bincount(positives.users[best], gains[best] * discounts[places] * (places < length))
    return np.asarray((_hits(asked, keys[order], length) * found) @ discounts[:length] / ideal)


def _hits(keys: Keys, wanted: Keys, length: int) -> Hits:
    """Mark the `keys` that are among the sorted `wanted`, each only at its first place in a row."""
    found = np.searchsorted(wanted, keys)
    rows, places = np.nonzero(wanted.take(found, mode="clip") == keys)
    first = np.unique(rows * len(wanted) + found[rows, places], return_index=True)[1]
    hits = np.zeros((len(keys), length), bool)
    hits[rows[first], places[first]] = True
    return hits
