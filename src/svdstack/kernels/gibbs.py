"""The conditional draws of the Gibbs sampler.

Random numbers are passed in, so that the result does not depend on how threads share the rows.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Indices, Offsets
from svdstack.kernels.compiling import inlined, kernel
from svdstack.kernels.sgd_schedule import ONE
from svdstack.kernels.vectors import LANES, LINE, STRIP, TILE, Width, dot, load, outer, store, zeros

_ROWS_AT_ONCE = 32
_PER_BIT = np.float32(2**-16)


class RowRegressions(NamedTuple):
    """One weighted regression for each row: its ratings' targets on the other side's vectors."""

    starts: Offsets
    positions: Indices
    """Where each of a row's ratings stands in `targets`."""
    others: Indices
    """Each rating's row on the other side."""
    targets: Floats
    design: Floats
    """The other side's vectors, with 1 in place of the bias."""
    other_biases: Floats
    other_weights: Floats
    own_weights: Floats
    """A rating's noise precision is its two rows' weights multiplied."""


@kernel
def solve_rows(
    thread: int,
    n_threads: int,
    width: Width,
    size: int,
    data: RowRegressions,
    prior: Floats,
    means: Floats,
    noises: Floats,
) -> None:
    """Each row's normal posterior, given its prior precision `prior`.

    `means` comes in as precision × prior mean and leaves as the posterior mean. `noises` comes in
    standard normal and leaves with the posterior's covariance.
    """
    full = len(prior)
    matrix, upper = np.zeros((full, full), np.float32), np.zeros((full, full), np.float32)
    units, tile = np.zeros((full, full), np.float32), np.empty((STRIP, LANES), np.float32)
    solved = np.empty(full, np.float32)
    for j in range(size):
        upper[j, j:], units[j, j] = 1, 1
    for first in range(thread * _ROWS_AT_ONCE, len(means), n_threads * _ROWS_AT_ONCE):
        for row in range(first, min(first + _ROWS_AT_ONCE, len(means))):
            rhs = zeros(width)
            for n in range(np.uint64(data.starts[row]), np.uint64(data.starts[row + 1])):
                j = data.others[n]
                target = data.targets[data.positions[n]] - data.other_biases[j]
                rhs = rhs + data.other_weights[j] * target * load(data.design, j, width)
            rhs = load(means, row, width) + data.own_weights[row] * rhs
            _normal_equations(data, row, width, prior, matrix, tile)
            _cholesky(matrix, size, width, upper)
            for j in range(size):  # Uᵀ solved = rhs
                store(means, row, rhs)
                solved[j] = means[row, j] * (ONE / matrix[j, j])
                rhs = rhs - solved[j] * load(matrix, j, width)
            mean, noise = zeros(width), zeros(width)
            for j in range(size - 1, -1, -1):  # U mean = solved, and likewise the noise
                u, unit = load(matrix, j, width), load(units, j, width) * (ONE / matrix[j, j])
                mean = mean + (solved[j] - dot(u, mean)) * unit
                noise = noise + (noises[row, j] - dot(u, noise)) * unit
            store(means, row, mean)
            store(noises, row, noise)


@inlined
def _normal_equations(
    data: RowRegressions, row: int, width: Width, prior: Floats, matrix: Floats, tile: Floats
) -> None:
    """The upper triangle of prior + Σ w v vᵀ, in tiles that each stay in registers."""
    lines = len(width)
    strips = lines * LANES // STRIP
    for a in range(strips):
        for b in range(a * STRIP // LANES, lines):
            total = zeros(TILE)
            for n in range(np.uint64(data.starts[row]), np.uint64(data.starts[row + 1])):
                j = data.others[n]
                weighted = data.other_weights[j] * load(data.design, j * lines + b, LINE)
                total = total + outer(data.design, j * strips + a, weighted)
            store(tile, 0, total)
            for n in range(STRIP):
                at = (a * STRIP + n) * lines + b
                store(
                    matrix,
                    at,
                    load(prior, at, LINE) + data.own_weights[row] * load(tile, n, LINE),
                )


@inlined
def _cholesky(matrix: Floats, size: int, width: Width, upper: Floats) -> None:
    """Replace a symmetric matrix with the triangular U for which it is UᵀU."""
    for j in range(size):
        even, odd = load(matrix, j, width), zeros(width)  # two sums, so neither waits on the other
        for m in range(0, j - 1, 2):
            even = even - matrix[m, j] * load(matrix, m, width)
            odd = odd - matrix[m + 1, j] * load(matrix, m + 1, width)
        if j % 2:
            odd = odd - matrix[j - 1, j] * load(matrix, j - 1, width)
        row = (even + odd) * load(upper, j, width)
        store(matrix, j, row)
        store(matrix, j, row * (ONE / np.sqrt(max(matrix[j, j], np.float32(1e-6)))))


@kernel
def draw_feature_weights(
    width: Width,
    columns: tuple[Offsets, Codes, Floats],
    squares: Floats,
    variances: Floats,
    noises: Floats,
    relaxation: np.float32,
    weights: Floats,
    residuals: Floats,
) -> None:
    """Redraw each feature's weights in turn, keeping `residuals` = vectors − features × weights.

    All is in a basis where the residuals are standard normal and each feature's posterior is
    diagonal, with these `variances`. `noises` are the draws' random parts, already scaled.
    """
    starts, rows, values = columns
    for feature in range(len(weights)):
        entries = range(np.uint64(starts[feature]), np.uint64(starts[feature + 1]))
        old = load(weights, feature, width)
        rhs = squares[feature] * old
        for n in entries:
            rhs = rhs + values[n] * load(residuals, rows[n], width)
        mean = load(variances, feature, width) * rhs
        new = mean - relaxation * (old - mean) + load(noises, feature, width)
        store(weights, feature, new)
        for n in entries:
            store(residuals, rows[n], load(residuals, rows[n], width) - values[n] * (new - old))


@kernel
def weighted_sums(codes: Codes, left: Floats, right: Floats, size: int) -> Floats:
    """Σ left × right for each code."""
    sums = np.zeros(size, np.float64)
    for n in range(len(codes)):
        sums[np.uint32(codes[n])] += left[n] * right[n]
    return sums.astype(np.float32)


@kernel
def add_effects(out: Floats, effects: Floats, codes: Codes, weights: Floats | None) -> None:
    """`out += weights * effects[codes]`, with no temporaries."""
    for n in range(len(codes)):
        effect = effects[np.uint32(codes[n])]
        out[n] += effect if weights is None else weights[n] * effect


@kernel
def look_up(table: Floats, bits: NDArray[np.uint16]) -> Floats:
    """`table[bits]`, without NumPy's 64-bit copy of the indices."""
    out = np.empty(len(bits), np.float32)
    for n in range(len(bits)):
        out[n] = table[bits[n]]
    return out


@kernel
def slice_latents(
    latents: Floats,
    scores: Floats,
    precisions: Floats,
    levels: Codes,
    bounds: Floats,
    exponentials: Floats,
    bits: NDArray[np.uint16],
) -> None:
    """One slice-sampling step for each normal latent, within its level's bounds."""
    for n in range(len(latents)):
        level = np.uint32(levels[n])
        low, high = bounds[level] - scores[n], bounds[level + 1] - scores[n]
        now = min(max(latents[n] - scores[n], low), high)
        radius = np.sqrt(now * now + (exponentials[n] + exponentials[n]) / precisions[n])
        low, high = max(low, -radius), min(high, radius)
        latents[n] = (
            scores[n] + low + (np.float32(bits[n]) + np.float32(0.5)) * _PER_BIT * (high - low)
        )
