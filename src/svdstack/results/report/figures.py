"""The numbers behind the report's charts and tables. The template draws them."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats, Submitted
from svdstack.metrics.metric import MetricInfo
from svdstack.storage.records import MemberRecord
from svdstack.storage.workspace import Workspace

if TYPE_CHECKING:  # Only tuned runs import Optuna.
    from optuna.trial import FrozenTrial


@dataclass(frozen=True)
class Axis:
    """A range that ends on round numbers."""

    low: float
    high: float
    ticks: list[tuple[float, str]]
    """The value and the label of each tick."""

    @staticmethod
    def over(values: Sequence[float], steps: int = 4, whole: bool = False) -> Axis:
        """Cover the values in about `steps` steps, each 1, 2 or 5 times a power of ten."""
        low, high = min(values), max(values)
        rough = max(high - low, abs(high) * 1e-4) / steps or 1.0
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        step = max(step, 1.0) if whole else step
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        decimals = max(0, -math.floor(math.log10(step) + 1e-9))
        ticks = [(n * step, f"{n * step:.{decimals}f}") for n in range(first, last + 1)]
        return Axis(first * step, last * step, ticks)

    @staticmethod
    def of_labels(labels: Sequence[str]) -> Axis:
        return Axis(-0.5, len(labels) - 0.5, list(enumerate(labels)))

    def share(self, value: float) -> float:
        """How far along the axis a value lies. One beyond it sits on the edge."""
        return min(max((value - self.low) / (self.high - self.low), 0.0), 1.0)


@dataclass(frozen=True)
class Series:
    style: str
    """A class of the style sheet."""
    points: Sequence[tuple[float, float]]
    line: bool = True
    dots: bool = True


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: Sequence[Series]

    @staticmethod
    def of(*series: Series, x: Axis | None = None, y: Axis | None = None) -> Chart:
        xs, ys = zip(*(point for one in series for point in one.points), strict=True)
        return Chart(x or Axis.over(xs, whole=True), y or Axis.over(ys), series)


MAX_LEVELS = 12
_GROUPS = 10


@dataclass(frozen=True)
class Confusion:
    labels: list[str]
    counts: list[list[int]]
    """A row for each true level, and a column for each submitted one."""


def confusion(levels: Floats, truth: Floats, submitted: Floats) -> Confusion | None:
    if len(levels) > MAX_LEVELS:
        return None
    counts = np.zeros((len(levels), len(levels)), int)
    np.add.at(counts, (np.searchsorted(levels, truth), np.searchsorted(levels, submitted)), 1)
    return Confusion([f"{level:g}" for level in levels], counts.tolist())


def calibration(levels: Floats, truth: Floats, probabilities: Floats) -> Chart:
    """The calibration curve: for equal-sized bins, the positive rate by mean probability."""
    groups = np.array_split(
        np.argsort(probabilities, kind="stable"), min(_GROUPS, len(probabilities))
    )
    points = [
        (float(probabilities[rows].mean()), float(np.mean(truth[rows] == levels[1])))
        for rows in groups
    ]
    ideal, axis = Series("faint", [(0, 0), (1, 1)], dots=False), Axis.over([0, 1], 5)
    return Chart.of(ideal, Series("blend", points), x=axis, y=axis)


HEAD_SHARE = 0.01


class Coverage(NamedTuple):
    """The catalogue coverage and the popularity bias of a set of lists."""

    coverage: float
    """The share of the items that are in some list."""
    head: float
    """The share of the lists' places that go to the most popular hundredth of the items."""
    popularity: float
    """The median number of interactions that a listed item has."""


def coverage_of(lists: Submitted, popularity: NDArray[np.intp]) -> Coverage:
    listed = lists[lists >= 0].astype(np.intp)
    if not len(listed):
        return Coverage(0.0, 0.0, 0.0)
    head = np.argsort(-popularity, kind="stable")[: max(1, round(HEAD_SHARE * len(popularity)))]
    return Coverage(
        len(np.unique(listed)) / len(popularity),
        float(np.isin(listed, head).mean()),
        float(np.median(popularity[listed])),
    )


MAX_ROWS = 200_000
"""Correlations use about this many rows, which is enough for the digits shown."""
_LOWER_ENDS = (1, 3, 10, 30, 100, 300, 1000)
MIN_GROUP = 50
"""A group with fewer rows joins its neighbour, since its score would be mostly noise."""


@dataclass(frozen=True)
class Breakdown:
    """Held-out ratings in groups, by how many ratings their user or item had in training."""

    labels: list[str]
    rows: list[int]
    scores: list[list[float]]
    """For each set of predictions, its score in each group."""


def correlations(predictions: Sequence[Floats], truth: Floats) -> NDArray[np.float64]:
    """The correlations between the members' errors. A constant error has correlation 0."""
    rows = slice(None, None, -(-len(truth) // MAX_ROWS))
    with np.errstate(invalid="ignore", divide="ignore"):
        matrix = np.corrcoef([theirs[rows] - truth[rows] for theirs in predictions])
    return np.nan_to_num(np.asarray(matrix, np.float64))


def by_support(
    counts: NDArray[np.intp], score: Callable[[NDArray[np.bool_]], list[float]]
) -> Breakdown:
    """Group rows by their count. `score` takes a group's mask, and scores each prediction set."""
    histogram = np.bincount(counts)
    starts = [int(counts.min())]
    for start in _LOWER_ENDS:
        if min(histogram[starts[-1] : start].sum(), histogram[start:].sum()) >= MIN_GROUP:
            starts.append(start)
    groups = (np.digitize(np.arange(len(histogram)), starts) - 1)[counts]
    by_group = [groups == group for group in range(len(starts))]
    scores = np.transpose([score(rows) for rows in by_group]).tolist()
    labels = [f"{a}–{b - 1}" if b > a + 1 else str(a) for a, b in itertools.pairwise(starts)]
    return Breakdown([*labels, f"{starts[-1]}+"], [int(rows.sum()) for rows in by_group], scores)


MIN_TRIALS = 8
"""With fewer trials, the best quarter is a single one, and importances mean nothing."""


@dataclass(frozen=True)
class TuningPanel:
    member: MemberRecord
    history: Chart
    best: FrozenTrial
    pruned: int
    failed: int
    importances: dict[str, float]


def tuning_panels(
    workspace: Workspace, members: Sequence[MemberRecord], info: MetricInfo
) -> list[TuningPanel]:
    """A panel for each member with a complete trial, from the trials that its run used."""
    from svdstack.tuning.studies import copies, hushed

    studies = copies(workspace, members)
    with hushed():
        found = [_tuning_panel(member, studies[member.name].trials, info) for member in members]
    return list(filter(None, found))


def _tuning_panel(
    member: MemberRecord, trials: list[FrozenTrial], info: MetricInfo
) -> TuningPanel | None:
    from optuna.trial import TrialState

    def scores(state: TrialState) -> list[tuple[int, float]]:
        return [(trial.number, trial.value or 0.0) for trial in trials if trial.state == state]

    complete, pruned = scores(TrialState.COMPLETE), scores(TrialState.PRUNED)
    if not complete:
        return None
    numbers, values = zip(*complete, strict=True)
    best_so_far = list(itertools.accumulate(values, partial(min, key=info.loss)))
    ends = [*numbers[1:], trials[-1].number]
    stairs = [
        (n, best) for *span, best in zip(numbers, ends, best_so_far, strict=True) for n in span
    ]
    # A few wild trials would flatten the rest, so the axis stops short of the worst quarter.
    shown = sorted((value for _, value in complete + pruned), key=info.loss)
    history = Chart.of(
        Series("faint", pruned, line=False),
        Series("blend", stairs, dots=False),
        Series("member", complete, line=False),
        y=Axis.over([values[0], *shown[: len(shown) - len(shown) // 4]]),
    )
    failed = len(trials) - len(complete) - len(pruned)
    best = trials[numbers[values.index(best_so_far[-1])]]
    return TuningPanel(member, history, best, len(pruned), failed, _importances(trials, info))


def _importances(trials: list[FrozenTrial], info: MetricInfo) -> dict[str, float]:
    """PED-ANOVA compares the best trials with all. Pruned and failed trials rank last."""
    import optuna
    from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
    from optuna.trial import TrialState

    if len(trials) < MIN_TRIALS or len(trials[-1].params) < 2:
        return {}
    losses = {t.number: info.loss(t.value) for t in trials if t.state == TrialState.COMPLETE}
    study = optuna.create_study()
    study.add_trials(
        optuna.trial.create_trial(
            params=trial.params,
            distributions=trial.distributions,
            value=losses.get(trial.number, max(losses.values()) + trial.number + 1),
        )
        for trial in trials
    )
    with warnings.catch_warnings(action="ignore"):  # about ties, and small samples
        evaluator = PedAnovaImportanceEvaluator(target_quantile=0.25)
        return get_param_importances(study, evaluator=evaluator)
