"""What was submitted against what was true: a confusion matrix, or a calibration curve."""

from dataclasses import dataclass

import numpy as np

from svdstack.arrays import Floats
from svdstack.results.report.charts import Axis, Chart, Series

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
    """In groups of equal size, the share of the higher level against its mean chance."""
    groups = np.array_split(
        np.argsort(probabilities, kind="stable"), min(_GROUPS, len(probabilities))
    )
    points = [
        (float(probabilities[rows].mean()), float(np.mean(truth[rows] == levels[1])))
        for rows in groups
    ]
    ideal, axis = Series("faint", [(0, 0), (1, 1)], dots=False), Axis.over([0, 1], 5)
    return Chart.of(ideal, Series("blend", points), x=axis, y=axis)
