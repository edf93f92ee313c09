"""A metric applied to one competition's ratings."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from svdstack.arrays import Floats
from svdstack.errors import InputError
from svdstack.metrics.decision_rules import SUREST, Calibration, Cuts, Decision, Mean
from svdstack.metrics.metric import Metric, from_scale, to_scale


def gain(member: Floats, others: Sequence[Floats], truth: Floats, evaluator: Evaluator) -> float:
    """By how much adding `member` improves a least-squares blend of `others`."""
    scores = (_blend_score(members, truth, evaluator) for members in (others, [*others, member]))
    return evaluator.info.gain(*scores)


def _blend_score(members: Sequence[Floats], truth: Floats, evaluator: Evaluator) -> float:
    scale = evaluator.metric.scale
    design = np.column_stack([np.ones(len(truth)), *(to_scale(one, scale) for one in members)])
    weights = np.linalg.lstsq(design.T @ design, design.T @ to_scale(truth, scale))[0]
    return evaluator.score_estimates(truth, from_scale(design @ weights, scale))


MAX_LEVELS = 101
_ROWS_FOR_COUNTS = 20_000
_HEAVY_SKEW = 3.0


class Evaluator:
    """It knows the training ratings' levels, and so can score an expected rating too."""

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
        """For a user who named no metric, if the ratings suggest one."""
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

    def score(self, truth: Floats, submitted: Floats, weights: Any = None) -> float:
        arrays: list[Any] = [truth, submitted]
        if self.metric.submits != "mean":
            arrays = [np.asarray(array, np.float64) for array in arrays]
        if self.metric.is_binary:
            assert self.levels is not None
            arrays[0] = (truth >= self.levels.mean()).astype(np.int8)
            if self.metric.submits != "probability":
                arrays[1] = (submitted >= self.levels.mean()).astype(np.int8)
        more = {} if weights is None else {"sample_weight": weights}
        return float(self.metric.function(*arrays, **more))

    def score_counts(self, counts: Any) -> float:
        """The score of a confusion matrix, whose rows are true levels. It is quick at any size."""
        assert self.levels is not None
        cells = counts.nonzero()
        (truth, submitted), weights = (self.levels[codes] for codes in cells), counts[cells]
        if self._takes_weights:
            return self.score(truth, submitted, weights)
        repeats = np.ceil(weights * min(1, _ROWS_FOR_COUNTS / weights.sum())).astype(int)
        return self.score(truth.repeat(repeats), submitted.repeat(repeats))

    def score_estimates(self, truth: Floats, estimates: Floats) -> float:
        """The score of expected ratings, under the decision that needs no answers."""
        return self.score(truth, self.plain_decision(estimates)(estimates, None))

    def plain_decision(self, estimates: Floats) -> Decision:
        if self.metric.submits in ("mean", "number"):
            return Mean()
        assert self.levels is not None
        if self.metric.submits == "probability":
            return Calibration(*map(float, self.levels))
        if self._likes_every_level and len(estimates):
            return self.matching_cuts(estimates)
        return Cuts.nearest(self.levels)

    def matching_cuts(self, estimates: Floats) -> Cuts:
        """Those that submit each level as often as the training ratings have it."""
        assert self.levels is not None
        return Cuts(
            self.levels, np.quantile(estimates, self._shares.cumsum()[:-1]).astype(np.float32)
        )

    def best_constant(self, truth: Floats) -> tuple[float, float]:
        """The one value that scores best on this truth, and its score."""
        metric, sample = self.metric, truth[:: 1 + len(truth) // 50_000]
        values: Any = [from_scale(to_scale(truth, metric.scale).mean(dtype=float), metric.scale)]
        if metric.submits == "probability":
            assert self.levels is not None
            values = [np.clip(np.mean(truth >= self.levels.mean()), SUREST, 1 - SUREST)]
        elif metric.submits == "level":
            values = self.levels
        elif metric.submits == "number":
            values = [*values, *np.unique(np.quantile(truth, np.linspace(0.05, 0.95, 19)))]
        best = min(
            values, key=lambda v: self.info.loss(self.score(sample, np.full_like(sample, v)))
        )
        return float(best), self.score(truth, np.full_like(truth, best))

    @cached_property
    def _shares(self) -> Any:
        return np.unique(self._ratings, return_counts=True)[1] / len(self._ratings)

    @cached_property
    def _likes_every_level(self) -> bool:
        """Whether guessing at the levels' own rates loses nothing against the commonest level.

        So it is for F1 and kappa, where rounding an expected rating would miss the rare levels.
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
