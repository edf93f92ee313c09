"""The ranges that a model offers to the tuner."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float
    log: bool = False


@dataclass(frozen=True)
class Integers:
    low: int
    high: int
    log: bool = False


@dataclass(frozen=True)
class Choice:
    options: tuple[str | int | float | bool, ...]


Range = Uniform | Integers | Choice
