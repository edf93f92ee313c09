"""What a trainer needs to know of its model: how to start, and how far a step goes."""

from typing import ClassVar, Protocol

from svdstack.features.ratings import Floats

Rates = tuple[float, float, float, float]
"""η of the factors, of the biases, and of x and y; and 1 − ηλ of x and y."""


class Rule(Protocol):
    n_factors: int
    n_epochs: int
    learning_rate: float
    lr_decay: float | None
    init_scale: float
    biased: ClassVar[bool]

    def penalties(self, counts: Floats) -> tuple[Floats, Floats]: ...

    def rates(self, rate: float, shrinkings: float) -> Rates: ...
