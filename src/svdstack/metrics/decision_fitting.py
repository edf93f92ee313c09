"""Choosing and fitting a metric's decision rule on out-of-fold estimates."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Doubles, Floats, Mask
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

N = TypeVar("N", np.intp, np.float64)

VERSION = 1
"""Raised whenever the same estimates would give another decision."""
MIN_ROWS = 200
"""With fewer held-out rows, a fitted decision would mostly follow their noise."""
MAX_ROWS = 200_000
_EDGES = 256  # quantiles of the estimates, among which cuts are chosen
_SIGNAL = 2.5  # standard errors by which estimates must correlate with the answers


class HeldOutEstimates(NamedTuple):
    """Held-out rows: their answers, their expected ratings, and any class probabilities."""

    truth: Floats
    estimates: Floats
    probabilities: Floats | None = None

    def take(self, rows: NDArray[np.intp] | Mask | slice) -> HeldOutEstimates:
        probabilities = None if self.probabilities is None else self.probabilities[rows]
        return HeldOutEstimates(self.truth[rows], self.estimates[rows], probabilities)


@stored("Decided")
@dataclass(frozen=True, eq=False)
class FittedDecision:
    decision: Decision
    how: str
    """The decision in words."""
    cv_submitted: Floats
    """What each row gets from a decision that was fitted without the row's part."""


Learner = Callable[[Evaluator, HeldOutEstimates], Decision]


def fit_decision(
    evaluator: Evaluator, rows: HeldOutEstimates, parts: NDArray[np.integer]
) -> FittedDecision:
    """Cross-validate each kind of rule over `parts`, and fit the best on all the rows."""

    def learn(learner: Learner, known: NDArray[np.intp]) -> Decision:
        return learner(evaluator, rows.take(known[:: 1 + len(known) // MAX_ROWS]))

    def cross_validated(learner: Learner) -> Floats:
        submitted = np.empty_like(rows.truth)
        for part in np.unique(parts):
            decision = learn(learner, np.flatnonzero(parts != part))
            asked = rows.take(parts == part)
            submitted[parts == part] = decision(asked.estimates, asked.probabilities)
        return submitted

    learners = dict(_learners(evaluator, rows))
    tried = {how: cross_validated(learner) for how, learner in learners.items()}
    how = min(tried, key=lambda how: evaluator.info.loss(evaluator.score(rows.truth, tried[how])))
    return FittedDecision(learn(learners[how], np.arange(len(parts))), how, tried[how])


def _learners(evaluator: Evaluator, rows: HeldOutEstimates) -> Iterator[tuple[str, Learner]]:
    """The kinds of rule that apply, by description. The simplest is first, and wins a tie."""
    submits, levels = evaluator.metric.submits, evaluator.levels
    if submits == "level" and len(rows.truth) >= MIN_ROWS and not _has_signal(rows):
        yield "one level, since the estimates say nothing of the answers", _constant
        return
    plain = {"level": "its estimate, cut at fixed thresholds", "probability": "its estimate"}
    yield (
        plain.get(submits, "the estimate"),
        lambda _, some: evaluator.plain_decision(some.estimates),
    )
    if len(rows.truth) < MIN_ROWS:
        return
    if submits == "probability":
        yield "a calibrated probability", fit_calibration
    elif levels is None:
        yield "a tuned function of the estimate", _piecewise_linear
    else:
        yield "the level between tuned cuts", _cuts
        if rows.probabilities is not None:
            yield "the median of the levels' probabilities", lambda *_: Median(levels)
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
    """Platt scaling: a logistic regression of the answers on the estimates' log odds."""
    from sklearn.linear_model import LogisticRegression

    plain = evaluator.plain_decision(rows.estimates)
    assert isinstance(plain, Calibration)
    if not np.ptp(rows.truth):
        return plain
    log_odds = plain.log_odds(rows.estimates)[:, None]
    fit = LogisticRegression(tol=1e-8).fit(log_odds, rows.truth == rows.truth.max())
    # A slope below zero is noise, and would reverse the order of the rows.
    if (slope := float(fit.coef_[0, 0])) <= 0:
        return plain
    return replace(plain, slope=slope, intercept=float(fit.intercept_[0]))


def _cuts(evaluator: Evaluator, rows: HeldOutEstimates) -> Decision:
    """Tune cuts among the estimates' quantiles, so that a trial needs only a confusion matrix."""
    levels = evaluator.levels
    assert levels is not None
    inner = np.unique(np.quantile(rows.estimates, np.arange(1, _EDGES) / _EDGES).astype(np.float32))
    most = np.finfo(np.float32).max
    edges = np.concatenate([[-most], inner, [most]], dtype=np.float32)
    below = np.zeros((len(levels), len(edges)))
    bins = np.searchsorted(inner, rows.estimates, side="right")
    np.add.at(below, (np.searchsorted(levels, rows.truth), bins + 1), 1)
    below = below.cumsum(axis=1)

    def bounds(at: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.sort(at).clip(0, len(edges) - 1)

    def loss(at: NDArray[np.intp]) -> float:
        counts = np.diff(below[:, [0, *bounds(at), -1]], axis=1)
        return evaluator.info.loss(evaluator.score_counts(counts))

    starts = Cuts.nearest(levels), evaluator.matching_cuts(rows.estimates)
    start = min((np.searchsorted(edges, plain.cuts) for plain in starts), key=loss)
    return Cuts(levels, edges[bounds(_descend(loss, start, (16, 8, 4, 2, 1)))])


def _weighted_mode(evaluator: Evaluator, rows: HeldOutEstimates) -> Decision:
    levels, probabilities = evaluator.levels, rows.probabilities
    assert levels is not None
    assert probabilities is not None
    size = len(levels)
    cells = np.searchsorted(levels, rows.truth) * size

    def loss(log_weights: Doubles) -> float:
        chosen = (probabilities * np.exp(log_weights, dtype=np.float32)).argmax(axis=1)
        counts = np.bincount(cells + chosen, minlength=size * size).reshape(size, size)
        return evaluator.info.loss(evaluator.score_counts(counts))

    return Mode(levels, np.exp(_descend(loss, np.zeros(size), (0.4, 0.2, 0.1))))


def _piecewise_linear(evaluator: Evaluator, rows: HeldOutEstimates) -> Decision:
    """A piecewise linear function through the best constant for each group of similar estimates."""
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


def _descend(
    loss: Callable[[NDArray[N]], float], point: NDArray[N], steps: tuple[float, ...]
) -> NDArray[N]:
    """Coordinate descent: move one coordinate at a time while that helps, in ever smaller steps."""
    lowest = loss(point)
    for step in steps:
        for move in step * np.vstack([sign * np.eye(len(point), dtype=int) for sign in (1, -1)]):
            while (tried := loss(point + move)) < lowest:
                point, lowest = point + move, tried
    return point
