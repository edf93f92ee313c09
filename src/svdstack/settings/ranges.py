"""Search ranges as users write them, in competition.toml or for a Member."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from svdstack.errors import InputError


@dataclass(frozen=True)
class Span:
    """Whole numbers if both ends are, and the parameter is not a real number."""

    low: float
    high: float
    log: bool = False
    step: float | None = None


Ranges = dict[str, Span | list[Any]]


def parse_ranges(member: str, written: Mapping[str, Any]) -> Ranges:
    return {param: _parse(f"{member}.{param}", values) for param, values in written.items()}


def _parse(name: str, values: Any) -> Span | list[Any]:
    # Optuna's distributions are taken too, by their attributes.
    if hasattr(values, "choices"):
        values = list(values.choices)
    elif hasattr(values, "low"):
        # Optuna gives whole numbers a step of 1 even on a log scale.
        values = values.low, values.high, values.log, None if values.log else values.step
    if isinstance(values, list):
        if values and all(isinstance(value, str | int | float | None) for value in values):
            return values
        raise InputError(f"The choices for {name} must be one or more numbers or words.")
    try:
        span = Span(**values) if isinstance(values, Mapping) else Span(*values)
        ordered = -math.inf < span.low <= span.high < math.inf
        steps = span.step is None or (0 < span.step < math.inf and not span.log)
    except TypeError:
        raise InputError(
            f"The range for {name} must be a list of choices, or have low, high and "
            f"optionally log or step. It is {values!r}."
        ) from None
    if not ordered or (span.log and span.low <= 0):
        raise InputError(f"The range for {name} needs low <= high, and with log also low > 0.")
    if not steps:
        raise InputError(f"The step for {name} must be above 0, and cannot go with log.")
    return span
