"""Learning curves, and the rule that prunes a trial by its curve."""

import statistics
from collections import defaultdict
from collections.abc import Iterable

from svdstack.metrics.metric import MetricInfo
from svdstack.storage.records import Curve, Trial

CURVE_POINTS = 8

Bar = tuple[tuple[int, float], ...]
"""(point on the learning curve, the loss above which a trial stops there)"""


def curve_epochs(n_epochs: int) -> list[int]:
    """The epochs after which a learning curve is measured: evenly spread, the last included."""
    return sorted({-(-point * n_epochs // CURVE_POINTS) for point in range(1, CURVE_POINTS + 1)})


def pruning_bar(earlier: Iterable[Trial], info: MetricInfo) -> Bar:
    """The median of earlier curves at the same share of their epochs, from half-way on.

    Not sooner, because strongly regularised settings start slowly and often finish best.
    """
    losses = defaultdict(list)
    for trial in earlier:
        if trial.state == "complete" and len(trial.curve) == CURVE_POINTS:
            for point in range(CURVE_POINTS // 2 - 1, CURVE_POINTS - 1):
                losses[point].append(info.loss(trial.curve[point][1]))
    return tuple((point, statistics.median(at)) for point, at in losses.items() if len(at) >= 3)


def pruned_at(curve: Curve, bar: Bar, info: MetricInfo) -> int | None:
    """How many points a curve has when the bar stops it, if it does.

    A curve that is above the bar goes on while it falls fast enough to end below the bar's last.
    """
    for point, limit in bar:
        if point < len(curve):
            before, now = (info.loss(score) for _, score in curve[point - 1 : point + 1])
            hoped_for = now - max(before - now, 0.0) * (CURVE_POINTS - 1 - point)
            if now > limit and hoped_for > bar[-1][1]:
                return point + 1
    return None
