"""Predicting from factors."""

import numpy as np

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats
from svdstack.models.kernels.compiling import kernel
from svdstack.models.kernels.vectors import LANES, dot, load, zeros

_LINE = (0,)


@kernel
def row_products(left: Floats, left_rows: Codes, right: Floats, right_rows: Codes) -> Floats:
    """`left[a]·right[b]` for each pair of row numbers. Rows are whole lines, of any number."""
    lines = left.shape[1] // LANES
    out = np.empty(len(left_rows), np.float32)
    for n in range(len(out)):
        a, b, total = left_rows[n] * lines, right_rows[n] * lines, zeros(_LINE)
        for line in range(lines):
            total = total + load(left, a + line, _LINE) * load(right, b + line, _LINE)
        out[n] = dot(total, zeros(_LINE) + 1)
    return out
