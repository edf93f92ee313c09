"""The conditional draws of the Gibbs sampler.

Random numbers are passed in, so that the result does not depend on how threads share the rows.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Indices, Offsets
from svdstack.kernels.compiling import inlined, kernel
from svdstack.kernels.vectors import (
    LANES,
    LINE,
    STRIP,
    TILE,
    Width,
    load,
    outer,
    prefetch,
    store,
    zeros,
)

_RATINGS_AT_ONCE = 128  # Their vectors stay in the first-level cache while every tile reads them.
_AHEAD = 8  # ratings between prefetching a vector and using it
_ONE, _SMALLEST_PIVOT = np.float32(1), np.float32(1e-6)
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
    other_root_weights: Floats
    own_weights: Floats
    """A rating's noise precision is its own row's weight times the square of the other's root."""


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
    gram, products = np.empty((len(width), full, LANES), np.float32), np.empty(full, np.float32)
    gathered = np.empty((_RATINGS_AT_ONCE, full), np.float32)
    # One row's solve is a long chain of dependent steps. So LANES rows go together, one to a lane.
    systems = np.zeros((size + 2, size, LANES), np.float32)
    for first in range(thread * LANES, len(means), n_threads * LANES):
        n_rows = min(LANES, len(means) - first)
        for lane in range(n_rows):
            row = first + lane
            _normal_equations(data, row, width, gathered, gram, products)
            weight = data.own_weights[row]
            for i in range(np.uint64(size)):
                line, place = i // np.uint64(LANES), i % np.uint64(LANES)
                for j in range(i + np.uint64(1)):
                    systems[i, j, lane] = prior[i, j] + weight * gram[line, j, place]
                systems[size, i, lane] = means[row, i] + weight * products[i]
                systems[size + 1, i, lane] = noises[row, i]
        _cholesky(systems, size)
        _back_substitute(systems, size)
        for lane in range(n_rows):
            store(noises, first + lane, zeros(width))  # for the padding
            for i in range(size):
                means[first + lane, i] = systems[size, i, lane]
                noises[first + lane, i] = systems[size + 1, i, lane]


@inlined
def _normal_equations(
    data: RowRegressions, row: int, width: Width, gathered: Floats, gram: Floats, products: Floats
) -> None:
    """Σ w v vᵀ and Σ w target v. gram[b, i] is line b of row i, in the upper triangle."""
    lines, total = len(width), zeros(width)
    strips = lines * LANES // STRIP
    first, end, last = data.starts[row], data.starts[row + 1], np.uint64(len(data.others) - 1)
    for start in range(first, max(end, first + 1), _RATINGS_AT_ONCE):
        count = min(_RATINGS_AT_ONCE, end - start)
        for at in range(count):
            n = np.uint64(start + at)
            prefetch(data.design, data.others[min(n + np.uint64(_AHEAD), last)], width)
            j = data.others[n]
            root = data.other_root_weights[j]
            vector = root * load(data.design, j, width)
            store(gathered, at, vector)
            total = total + root * (data.targets[data.positions[n]] - data.other_biases[j]) * vector
        for a in range(strips):
            for b in range(a * STRIP // LANES, lines):  # a tile, which stays in registers
                tile = zeros(TILE) if start == first else load(gram, b * strips + a, TILE)
                for at in range(count):
                    line = load(gathered, at * lines + b, LINE)
                    tile = tile + outer(gathered, at * strips + a, line)
                store(gram, b * strips + a, tile)
    store(products, 0, total)


@inlined
def _cholesky(systems: Floats, size: int) -> None:
    """In each lane, replace the lower triangle of A with L, where A = LLᵀ, and the next row, b,
    with L⁻¹b. The diagonal gets the reciprocals of L's.
    """
    for j in range(size):
        for i in range(j, size + 1):
            entry = load(systems, i * size + j, LINE)
            for m in range(j):
                entry = entry - load(systems, i * size + m, LINE) * load(
                    systems, j * size + m, LINE
                )
            if i > j:
                store(systems, i * size + j, entry * load(systems, j * size + j, LINE))
            else:
                store(systems, j * size + j, entry)
                for lane in range(LANES):
                    systems[j, j, lane] = _ONE / np.sqrt(max(systems[j, j, lane], _SMALLEST_PIVOT))


@inlined
def _back_substitute(systems: Floats, size: int) -> None:
    """In each lane, multiply the two rows after L by L⁻ᵀ."""
    mean_at, noise_at = size * size, (size + 1) * size
    for j in range(size - 1, -1, -1):
        mean, noise = load(systems, mean_at + j, LINE), load(systems, noise_at + j, LINE)
        for i in range(size - 1, j, -1):
            entry = load(systems, i * size + j, LINE)
            mean = mean - entry * load(systems, mean_at + i, LINE)
            noise = noise - entry * load(systems, noise_at + i, LINE)
        reciprocal = load(systems, j * size + j, LINE)
        store(systems, mean_at + j, mean * reciprocal)
        store(systems, noise_at + j, noise * reciprocal)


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
