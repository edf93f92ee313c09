"""A sparse matrix times a narrow dense one."""

from svdstack.features.ratings import Floats
from svdstack.models.kernels.compiling import kernel
from svdstack.models.kernels.neighbours import Sparse
from svdstack.models.kernels.sparse_scores import entries
from svdstack.models.kernels.vectors import LANES, load, store, zeros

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
