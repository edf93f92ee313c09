"""A finished trial, and the rule that prunes a running one."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from svdstack.workspace.records import Curve

BATCH = 4
"""Trials are drawn and pruned knowing only earlier batches, so any number of threads agrees."""
CURVE_POINTS = 8

Bar = tuple[tuple[int, float], ...]
"""(point on the learning curve, the RMSE above which a trial stops there)"""


@dataclass(frozen=True)
class Trial:
    number: int
    params: dict[str, Any]
    state: Literal["complete", "pruned", "failed"]
    rmse: float | None
    curve: Curve
    seconds: float
    cost: float = 0.0
    """The thread-seconds of one fit with these parameters, on all the users."""


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """The complete trials, best first."""
    complete = (trial for trial in trials if trial.state == "complete")
    return sorted(complete, key=lambda trial: trial.rmse or 0.0)


def curve_epochs(n_epochs: int) -> list[int]:
    """The epochs after which a learning curve is measured: evenly spread, the last included."""
    return sorted({-(-point * n_epochs // CURVE_POINTS) for point in range(1, CURVE_POINTS + 1)})


def pruning_bar(earlier: Iterable[Trial]) -> Bar:
    """The median of earlier curves at the same share of their epochs, from half-way on.

    Not sooner, because strongly regularised settings start slowly and often finish best.
    """
    scores = defaultdict(list)
    for trial in ranked(earlier):
        if len(trial.curve) == CURVE_POINTS:
            for point in range(CURVE_POINTS // 2 - 1, CURVE_POINTS - 1):
                scores[point].append(trial.curve[point][1])
    return tuple((point, statistics.median(at)) for point, at in scores.items() if len(at) >= 3)


def pruned_at(curve: Curve, bar: Bar) -> int | None:
    """How many points a curve has when the bar stops it, if it does.

    A curve that is above the bar goes on while it falls fast enough to end below the bar's last.
    """
    for point, limit in bar:
        if point < len(curve):
            (_, before), (_, now) = curve[point - 1 : point + 1]
            hoped_for = now - max(before - now, 0.0) * (CURVE_POINTS - 1 - point)
            if now > limit and hoped_for > bar[-1][1]:
                return point + 1
    return None
