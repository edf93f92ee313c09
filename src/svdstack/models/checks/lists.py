"""Checks of what a list run adds to a model file."""

from collections.abc import Callable
from typing import Any

from svdstack.features.interactions import Implicit
from svdstack.models.blend import Blend
from svdstack.models.candidates import Depth
from svdstack.models.checks.rules import require
from svdstack.models.merged import Merged
from svdstack.models.trained.scorer import Scorer


def _depth(depth: Depth, blend: Blend) -> None:
    require(1 <= depth.proposed <= depth.kept <= 10_000, "the lists' depth is out of range")
    require(any(isinstance(one, Scorer) for one in blend.members.values()), "no member proposes")


def _merged(merged: Merged, blend: Blend) -> None:
    require(merged.parts, "there is nothing to merge")


CHECKS: dict[type, Callable[[Any, Blend], None] | None] = {
    Implicit: None,
    Depth: _depth,
    Merged: _merged,
}
