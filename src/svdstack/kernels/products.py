"""Inner products of rows of factors, and a sparse matrix times a narrow dense one."""

import numpy as np

from svdstack.arrays import Codes, Floats, Sparse
from svdstack.kernels.compiling import inlined, kernel
from svdstack.kernels.top_k import entries
from svdstack.kernels.vectors import LANES, LINE, dot, load, store, zeros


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


_WIDTH = (0, 0)
PANEL = LANES * len(_WIDTH)
"""Columns of the dense matrix: so few that it stays in the cache while it is read at random."""


@kernel
def times_panel(rows: Sparse, panel: Floats, out: Floats) -> None:
    """out = rows @ panel."""
    for row in range(len(out)):
        total = zeros(_WIDTH)
        for n in entries(rows, row):
            total = total + rows[2][n] * load(panel, rows[1][n], _WIDTH)
        store(out, row, total)
