"""Checks of what turns an expected rating into a submitted one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from svdstack.metrics.decisions import Bend, Calibration, Cuts, Mean, Median, Mode
from svdstack.metrics.judge import MAX_LEVELS
from svdstack.models.blend import Blend
from svdstack.models.chances import Chances
from svdstack.models.checks.rules import require, shaped, within


def _in_order(what: str, values: Any) -> None:
    require(values.ndim == 1 and (values[:-1] <= values[1:]).all(), f"{what} are out of order")


def _cuts(cuts: Cuts, blend: Blend) -> None:
    shaped("the levels", (len(cuts.cuts) + 1,), cuts.levels)
    _in_order("the cuts", cuts.cuts)


def _bend(bend: Bend, blend: Blend) -> None:
    shaped("the knots", bend.values.shape, bend.knots)
    _in_order("the knots", bend.knots)


def _calibration(calibration: Calibration, blend: Blend) -> None:
    require(calibration.low < calibration.high and calibration.slope > 0, "a calibration falls")


def _by_chances(decision: Median | Mode, blend: Blend) -> None:
    fits = blend.chances and np.array_equal(blend.chances.levels, decision.levels)
    require(fits, "the decision does not match the levels' chances")


def _chances(chances: Chances, blend: Blend) -> None:
    require(len(chances.levels) <= MAX_LEVELS, "there are too many levels")
    _in_order("the knots", chances.knots)
    shaped("the levels' rates", (len(chances.levels),), chances.levels, chances.rates)
    within("the levels' rates", 1e-12, 1, chances.rates)
    shaped("the chances' weights", (len(chances.weights), len(chances.levels)), chances.weights)
    within("the chances' weights", -1e6, 1e6, chances.weights)


CHECKS: dict[type, Callable[[Any, Blend], None] | None] = {
    Mean: None,
    Cuts: _cuts,
    Bend: _bend,
    Calibration: _calibration,
    Median: _by_chances,
    Mode: _by_chances,
    Chances: _chances,
}
