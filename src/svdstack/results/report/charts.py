"""Where the marks of a chart go. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    """A range that ends on round numbers."""

    low: float
    high: float
    ticks: list[tuple[float, str]]
    """Each one's value and label."""

    @staticmethod
    def over(values: Sequence[float], steps: int = 4, whole: bool = False) -> "Axis":
        """At most about so many steps of 1, 2 or 5 times a power of ten."""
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
    def of_labels(labels: Sequence[str]) -> "Axis":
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
    def of(*series: Series, x: Axis | None = None, y: Axis | None = None) -> "Chart":
        xs, ys = zip(*(point for one in series for point in one.points), strict=True)
        return Chart(x or Axis.over(xs, whole=True), y or Axis.over(ys), series)
