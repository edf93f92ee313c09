"""Products of dense and sparse rows, and the regressions inside ALS and SLIM."""

import numpy as np

from svdstack.arrays import Codes, Floats, Offsets, Sparse
from svdstack.kernels.compiling import in_place_kernel, inlined, kernel
from svdstack.kernels.vectors import LANES, LINE, Width, dot, lane_sum, load, prefetch, store, zeros

_WIDTH = (0, 0)
PANEL = LANES * len(_WIDTH)
"""Columns of the dense matrix: so few that it stays in the cache while it is read at random."""
PREFETCH_DISTANCE = 8
"""Entries between prefetching a vector and using it."""
_SOLVED = np.float32(1e-12)  # a squared residual so small that more steps would be denormal
_CONVERGED = np.float32(0.01)  # a sweep's largest change, over the largest weight


@inlined
def entries(rows: Sparse, row: int) -> range:
    """The positions of a row's entries. Unsigned, which spares Numba's test for negative ones."""
    return range(np.uint64(rows[0][row]), np.uint64(rows[0][row + 1]))


@inlined
def column_ahead(rows: Sparse, n: int) -> int:
    """The column whose vector to prefetch at entry n."""
    ahead, last = np.int64(n) + PREFETCH_DISTANCE, len(rows[1]) - 1
    column: int = rows[1][np.uint64(ahead if ahead < last else last)]
    return column


@inlined
def inner(left: Floats, a: int, right: Floats, b: int) -> np.float32:
    """`left[a]·right[b]`, for rows that are padded to any number of cache lines."""
    lines, total = left.shape[1] // LANES, zeros(LINE)
    for line in range(lines):
        total = total + load(left, a * lines + line, LINE) * load(right, b * lines + line, LINE)
    return np.float32(lane_sum(total))


def row_products(left: Floats, left_rows: Codes, right: Floats, right_rows: Codes) -> Floats:
    """`left[a]·right[b]` for each pair of row numbers."""
    out = np.empty(len(left_rows), np.float32)
    _row_products(left, left_rows, right, right_rows, out)
    return out


@in_place_kernel
def _row_products(
    left: Floats, left_rows: Codes, right: Floats, right_rows: Codes, out: Floats
) -> None:
    for n in range(len(out)):
        out[n] = inner(left, left_rows[n], right, right_rows[n])


@in_place_kernel
def times_panel(rows: Sparse, panel: Floats, out: Floats) -> None:
    """out = rows @ panel."""
    for row in range(len(out)):
        total = zeros(_WIDTH)
        for n in entries(rows, row):
            total = total + rows[2][n] * load(panel, rows[1][n], _WIDTH)
        store(out, row, total)


@kernel
def solve_vectors(
    thread: int,
    n_threads: int,
    width: Width,
    rows: Sparse,
    fixed: Floats,
    diagonal: Floats,
    confidence: np.float32,
    n_steps: int,
    solved: Floats,
) -> None:
    """ALS: conjugate gradients on (diagonal + Σ c y yᵀ) x = Σ (1 + c) y, from x = solved[row].

    The sums are over a row's entries, with c = confidence × value and y = fixed[column].
    """
    columns, values = rows[1], rows[2]
    scales, inverse = load(diagonal, 0, width), load(np.float32(1) / diagonal, 0, width)
    for row in range(len(solved) * thread // n_threads, len(solved) * (thread + 1) // n_threads):
        x = load(solved, row, width)
        if rows[0][row] == rows[0][row + 1]:
            store(solved, row, x - x)
            continue
        residual = scales * x * -1
        for n in entries(rows, row):
            prefetch(fixed, column_ahead(rows, n), width)
            y, c = load(fixed, columns[n], width), confidence * values[n]
            residual = residual + (np.float32(1) + c - c * dot(x, y)) * y
        direction = inverse * residual
        size = dot(residual, direction)
        for _ in range(n_steps):
            if size < _SOLVED:
                break
            product = scales * direction
            for n in entries(rows, row):
                y = load(fixed, columns[n], width)
                product = product + confidence * values[n] * dot(direction, y) * y
            step = size / dot(direction, product)
            x, residual = x + step * direction, residual - step * product
            before, size = size, dot(residual, inverse * residual)
            direction = inverse * residual + size / before * direction
        store(solved, row, x)


@kernel
def regress_rows(
    thread: int,
    n_threads: int,
    targets: Sparse,
    predictors: Sparse,
    n_columns: int,
    squares: Floats,
    penalties: tuple[np.float32, Floats],
    n_sweeps: int,
    weights: Sparse,
) -> None:
    """SLIM: coordinate descent on ½|target − Σ w_j x_j|² + Σ (l1 w_j + ½ l2_j w_j²), with w ≥ 0.

    The x_j are the rows of `predictors`, and `squares` holds each |x_j|². A row of `weights` has
    the j that its target may use. Its values start at zero, and are the result.
    """
    (l1, l2), w = penalties, weights[2]
    residual = np.zeros(n_columns, np.float32)
    for row in range(thread, len(targets[0]) - 1, n_threads):
        for n in entries(targets, row):
            residual[targets[1][n]] = targets[2][n]
        for _ in range(n_sweeps):
            moved = largest = np.float32(0)
            for n in entries(weights, row):
                j, product = weights[1][n], np.float32(0)
                for m in entries(predictors, j):
                    product += predictors[2][m] * residual[np.uint32(predictors[1][m])]
                new = max((product + squares[j] * w[n] - l1) / (squares[j] + l2[j]), np.float32(0))
                change, w[n] = new - w[n], new
                if change != 0:
                    for m in entries(predictors, j):
                        residual[np.uint32(predictors[1][m])] -= change * predictors[2][m]
                moved, largest = max(moved, abs(change)), max(largest, new)
            if moved <= _CONVERGED * largest:
                break
        if n_columns < 1000 * len(entries(weights, row)):
            residual.fill(0)
        else:
            for n in entries(targets, row):
                residual[targets[1][n]] = 0
            for n in entries(weights, row):
                for m in entries(predictors, weights[1][n]):
                    residual[np.uint32(predictors[1][m])] = 0


@kernel
def sparse_row_products(
    left: Sparse, starts: Offsets, right: Sparse, rows: Codes, n_columns: int
) -> Floats:
    """Each row q of `left`, times each of the `rows[starts[q]:starts[q + 1]]` of `right`."""
    dense, out = np.zeros(n_columns, np.float32), np.zeros(len(rows), np.float32)
    for row in range(len(starts) - 1):
        for n in entries(left, row):
            dense[left[1][n]] = left[2][n]
        for at in range(starts[row], starts[row + 1]):
            for n in entries(right, rows[at]):
                out[at] += dense[right[1][n]] * right[2][n]
        for n in entries(left, row):
            dense[left[1][n]] = 0
    return out
