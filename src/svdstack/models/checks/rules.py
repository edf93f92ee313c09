"""What the checks are written with. Each raises ValueError."""

from typing import Any

import numpy as np


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def shaped(what: str, shape: tuple[int, ...], *arrays: Any) -> None:
    for array in arrays:
        require(array is None or array.shape == shape, f"{what} do not have the shape {shape}")


def within(what: str, low: float, high: float, *arrays: Any) -> None:
    for array in arrays:
        if array is not None and np.size(array):
            require(low <= np.min(array) and np.max(array) <= high, f"{what} are out of range")
