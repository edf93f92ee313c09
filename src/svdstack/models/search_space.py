"""The ranges that a model offers to the tuner."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float
    log: bool = False
    step: float | None = None

    def __repr__(self) -> str:
        return _written(self, default_step=None)


@dataclass(frozen=True)
class Integers:
    low: int
    high: int
    log: bool = False
    step: int = 1

    def __repr__(self) -> str:
        return _written(self, default_step=1)


@dataclass(frozen=True)
class Choice:
    options: tuple[str | int | float | bool, ...]


Range = Uniform | Integers | Choice


def _written(span: Uniform | Integers, default_step: int | None) -> str:
    """Studies are named by this text, and those of released versions had no step in it."""
    step = "" if span.step == default_step else f", step={span.step!r}"
    return f"{type(span).__name__}(low={span.low!r}, high={span.high!r}, log={span.log!r}{step})"
