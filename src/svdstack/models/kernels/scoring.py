"""Predicting from factors."""

import numpy as np

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats
from svdstack.models.kernels.compiling import inlined, kernel
from svdstack.models.kernels.vectors import LANES, LINE, dot, load, zeros


@inlined
def inner(left: Floats, a: int, right: Floats, b: int) -> np.float32:
    lines, total = left.shape[1] // LANES, zeros(LINE)
    for line in range(lines):
        total = total + load(left, a * lines + line, LINE) * load(right, b * lines + line, LINE)
    return np.float32(dot(total, zeros(LINE) + 1))


@kernel
def row_products(left: Floats, left_rows: Codes, right: Floats, right_rows: Codes) -> Floats:
    """`left[a]·right[b]` for each pair of row numbers. Rows are whole lines, of any number."""
    out = np.empty(len(left_rows), np.float32)
    for n in range(len(out)):
        out[n] = inner(left, left_rows[n], right, right_rows[n])
    return out
