"""Learning what to submit for a metric from out-of-fold estimates, itself out of fold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats
from svdstack.data.stored import stored
from svdstack.metrics.decision_rules import (
    Calibration,
    Cuts,
    Decision,
    Mean,
    Median,
    Mode,
    PiecewiseLinear,
)
from svdstack.metrics.evaluator import Evaluator

VERSION = 1
"""Raised whenever the same estimates would give another decision."""
MIN_ROWS = 200
"""With fewer, a learnt decision would mostly fit their noise."""
MAX_ROWS = 200_000
_EDGES = 256
_SIGNAL = 2.5  # standard errors of a correlation


class HeldOutEstimates(NamedTuple):
    """Held-out rows: their answers, their expected ratings, and perhaps each level's chance."""

    truth: Floats
    estimates: Floats
    probabilities: Any = None

    def take(self, rows: Any) -> HeldOutEstimates:
        probabilities = None if self.probabilities is None else self.probabilities[rows]
        return HeldOutEstimates(self.truth[rows], self.estimates[rows], probabilities)


@stored("Decided")
@dataclass(frozen=True, eq=False)
class FittedDecision:
    decision: Decision
    how: str
    """In words."""
    cv_submitted: Floats
    """Each row's, from a decision that was learnt without its part of the rows."""


Learner = Callable[[Evaluator, HeldOutEstimates], Decision]


def fit_decision(
    evaluator: Evaluator, rows: HeldOutEstimates, parts: NDArray[np.integer]
) -> FittedDecision:
    """The kind of decision that cross-validates best, learnt from all the rows."""

    def learn(learner: Learner, known: NDArray[np.intp]) -> Decision:
        return learner(evaluator, rows.take(known[:: 1 + len(known) // MAX_ROWS]))

    def cross_validated(learner: Learner) -> Floats:
        submitted = np.empty_like(rows.truth)
        for part in np.unique(parts):
            decision, asked = (
                learn(learner, np.flatnonzero(parts != part)),
                rows.take(parts == part),
            )
            submitted[parts == part] = decision(asked.estimates, asked.probabilities)
        return submitted

    learners = dict(_learners(evaluator, rows))
    tried = {how: cross_validated(learner) for how, learner in learners.items()}
    how = min(tried, key=lambda how: evaluator.info.loss(evaluator.score(rows.truth, tried[how])))
    return FittedDecision(learn(learners[how], np.arange(len(parts))), how, tried[how])


def _learners(evaluator: Evaluator, rows: HeldOutEstimates) -> Iterator[tuple[str, Learner]]:
    """The simplest first, which wins a tie."""
    submits, levels = evaluator.metric.submits, evaluator.levels
    if submits == "level" and len(rows.truth) >= MIN_ROWS and not _has_signal(rows):
        yield "one level, since the estimates say nothing of the answers", _constant
        return
    plain = {"level": "a level near the estimate", "probability": "the estimate as a probability"}
    yield (
        plain.get(submits, "the estimate"),
        lambda _, some: evaluator.plain_decision(some.estimates),
    )
    if len(rows.truth) < MIN_ROWS:
        return
    if submits == "probability":
        yield "a calibrated probability", fit_calibration
    elif levels is None:
        yield "a tuned function of the estimate", _bend
    else:
        yield "the level between tuned cuts", _cuts
        if rows.probabilities is not None:
            yield "the median of the levels' chances", lambda *_: Median(levels)
            yield "the likeliest level", lambda *_: Mode(levels, np.ones(len(levels)))
            yield "the likeliest level under tuned weights", _weighted_mode


def _has_signal(rows: HeldOutEstimates) -> bool:
    if not np.ptp(rows.estimates) or not np.ptp(rows.truth):
        return False
    return bool(np.corrcoef(rows.estimates, rows.truth)[0, 1] > _SIGNAL / np.sqrt(len(rows.truth)))


def _constant(evaluator: Evaluator, rows: HeldOutEstimates) -> Decision:
    level, _ = evaluator.best_constant(rows.truth)
    return Cuts(np.array([level], np.float32), np.empty(0, np.float32))


def fit_calibration(evaluator: Evaluator, rows: HeldOutEstimates) -> Decision:
    from sklearn.linear_model import LogisticRegression

    plain = evaluator.plain_decision(rows.estimates)
    assert isinstance(plain, Calibration)
    if not np.ptp(rows.truth):
        return plain
    log_odds = plain.log_odds(rows.estimates)[:, None]
    fit = LogisticRegression(tol=1e-8).fit(log_odds, rows.truth == rows.truth.max())
    # A slope below zero would turn the members' order round on the strength of noise.
    if (slope := float(fit.coef_[0, 0])) <= 0:
        return plain
    return replace(plain, slope=slope, intercept=float(fit.intercept_[0]))


def _cuts(evaluator: Evaluator, rows: HeldOutEstimates) -> Decision:
    """Cuts among the estimates' quantiles, so that a trial costs a confusion matrix."""
    levels = evaluator.levels
    assert levels is not None
    inner = np.unique(np.quantile(rows.estimates, np.arange(1, _EDGES) / _EDGES).astype(np.float32))
    most = np.finfo(np.float32).max
    edges = np.concatenate([[-most], inner, [most]], dtype=np.float32)
    below = np.zeros((len(levels), len(edges)))
    bins = np.searchsorted(inner, rows.estimates, side="right")
    np.add.at(below, (np.searchsorted(levels, rows.truth), bins + 1), 1)
    below = below.cumsum(axis=1)

    def bounds(at: Any) -> Any:
        return np.sort(at).clip(0, len(edges) - 1)

    def loss(at: Any) -> float:
        counts = np.diff(below[:, [0, *bounds(at), -1]], axis=1)
        return evaluator.info.loss(evaluator.score_counts(counts))

    starts = Cuts.nearest(levels), evaluator.matching_cuts(rows.estimates)
    start = min((np.searchsorted(edges, plain.cuts) for plain in starts), key=loss)
    return Cuts(levels, edges[bounds(_descend(loss, start, (16, 8, 4, 2, 1)))])


def _weighted_mode(evaluator: Evaluator, rows: HeldOutEstimates) -> Decision:
    levels = evaluator.levels
    assert levels is not None
    size = len(levels)
    cells = np.searchsorted(levels, rows.truth) * size

    def loss(log_weights: Any) -> float:
        chosen = (rows.probabilities * np.exp(log_weights, dtype=np.float32)).argmax(axis=1)
        counts = np.bincount(cells + chosen, minlength=size * size).reshape(size, size)
        return evaluator.info.loss(evaluator.score_counts(counts))

    return Mode(levels, np.exp(_descend(loss, np.zeros(size), (0.4, 0.2, 0.1))))


def _bend(evaluator: Evaluator, rows: HeldOutEstimates) -> Decision:
    """Through the best constant of each group of rows with like estimates."""
    n_groups = int(np.clip(len(rows.truth) ** 0.5 / 8, 2, 24))
    groups = np.array_split(np.argsort(rows.estimates, kind="stable"), n_groups)
    knots, at = np.unique([np.median(rows.estimates[group]) for group in groups], return_index=True)
    if len(knots) < 2:
        return Mean()
    values = np.array([evaluator.best_constant(rows.truth[groups[n]])[0] for n in at])
    # Beyond the outer groups it follows the estimate, to the end of the ratings' range.
    low, high = float(rows.truth.min()), float(rows.truth.max())
    before, after = knots[0] - (values[0] - low), knots[-1] + (high - values[-1])
    return PiecewiseLinear(np.array([before, *knots, after], float), np.array([low, *values, high]))


def _descend(loss: Callable[[Any], float], point: Any, steps: tuple[float, ...]) -> Any:
    """Move one coordinate at a time for as long as that helps, in ever smaller steps."""
    lowest = loss(point)
    for step in steps:
        for move in step * np.vstack([sign * np.eye(len(point), dtype=int) for sign in (1, -1)]):
            while (tried := loss(point + move)) < lowest:
                point, lowest = point + move, tried
    return point
