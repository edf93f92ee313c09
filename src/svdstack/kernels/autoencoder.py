"""The sparse layers of the autoencoder, and its optimiser."""

import numpy as np

from svdstack.arrays import Floats, Indices, Offsets
from svdstack.kernels.compiling import inlined, kernel
from svdstack.kernels.sgd_schedule import AHEAD, LOOKAHEAD
from svdstack.kernels.vectors import Width, dot, load, prefetch, store, zeros


@inlined
def _ahead(rows: Indices, n: int) -> int:
    """The row that will be needed soon."""
    row: int = rows[min(n + AHEAD, np.uint64(len(rows) - 1))]
    return row


@kernel
def add_rows(
    width: Width, starts: Offsets, rows: Indices, weights: Floats, table: Floats, out: Floats
) -> None:
    """out[u] += Σ weight × table[row], over the entries of each u."""
    for u in range(len(starts) - 1):
        total = load(out, u, width)
        for n in range(np.uint64(starts[u]), np.uint64(starts[u + 1])):
            prefetch(table, _ahead(rows, n), width)
            total = total + weights[n] * load(table, rows[n], width)
        store(out, u, total)


@kernel
def spread_rows(
    width: Width,
    starts: Offsets,
    rows: Indices,
    weights: Floats,
    table: Floats,
    back: Floats,
    owned: tuple[int, int],
) -> None:
    """The transpose of `add_rows`: table[row] += weight × back[u], for a range of `owned` rows."""
    first, n_owned = np.uint32(owned[0]), np.uint32(owned[1] - owned[0])
    kept = np.empty(len(rows), np.uint64)
    for u in range(len(starts) - 1):
        vector, n_kept = load(back, u, width), 0
        for n in range(np.uint64(starts[u]), np.uint64(starts[u + 1])):
            kept[n_kept] = n
            n_kept += int(np.uint32(rows[n] - first) < n_owned)
        for k in range(n_kept):
            n = kept[k]
            prefetch(table, rows[kept[min(k + LOOKAHEAD, n_kept - 1)]], width)
            store(table, rows[n], load(table, rows[n], width) + weights[n] * vector)


@kernel
def decode(
    width: Width,
    starts: Offsets,
    rows: Indices,
    targets: Floats,
    hidden: Floats,
    table: Floats,
    hidden_pull: Floats,
) -> None:
    """Take hidden[u]·table[row] from each target, which leaves its error.

    `hidden_pull` gets minus the gradient of ½ Σ error².
    """
    for u in range(len(starts) - 1):
        h, pull = load(hidden, u, width), zeros(width)
        for n in range(np.uint64(starts[u]), np.uint64(starts[u + 1])):
            prefetch(table, _ahead(rows, n), width)
            v = load(table, rows[n], width)
            targets[n] -= dot(h, v)
            pull = pull + targets[n] * v
        store(hidden_pull, u, pull)


@kernel
def adam_step(
    values: Floats,
    pulls: Floats,
    first: Floats,
    second: Floats,
    rate: np.float32,
    penalty: np.float32,
) -> None:
    """One step of Adam on flat arrays, with an L2 penalty. It leaves `pulls` at zero."""
    for n in range(len(values)):
        pull = pulls[n] - penalty * values[n] + np.float32(1e-12)  # never quite 0: no denormals
        first[n] += np.float32(0.1) * (pull - first[n])
        second[n] += np.float32(0.01) * (pull * pull - second[n])
        values[n] += rate * first[n] / (np.sqrt(second[n]) + np.float32(1e-6))
        pulls[n] = 0
