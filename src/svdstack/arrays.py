"""The types of the arrays that the whole package passes around."""

import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.int32]
"""Users or items, numbered from 0."""
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Seconds = NDArray[np.float64]
Mask = NDArray[np.bool_]
Offsets = NDArray[np.int64]
"""Where each row starts in an array that holds all rows, and then where the last ends."""
Indices = NDArray[np.uint32]
Sparse = tuple[Offsets, Codes, Floats]
"""Compressed rows: their starts, and each entry's column and value."""
Submitted = NDArray[np.float32 | np.int32]
"""A number for each row, or a list of item codes for each query."""
Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-1e30, 1e30)
