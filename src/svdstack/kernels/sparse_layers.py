"""The sparse layers and optimisers of the autoencoder and the sampled-softmax model."""

import numpy as np

from svdstack.arrays import Codes, Floats, Indices, Offsets, Sparse
from svdstack.kernels.compiling import inlined, kernel
from svdstack.kernels.linear_algebra import entries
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


_TINY = np.float32(1e-12)
_AHEAD = 6  # rows between asking for a vector and using it


@kernel
def sum_inputs(width: Width, inputs: Sparse, table: Floats, users: Floats, lengths: Floats) -> None:
    """Each user's weighted sum of vectors, as a direction and a length."""
    last = np.uint64(max(len(inputs[1]) - 1, 0))
    for user in range(len(users)):
        total = zeros(width)
        for n in entries(inputs, user):
            prefetch(table, inputs[1][min(n + np.uint64(_AHEAD), last)], width)
            total = total + inputs[2][n] * load(table, inputs[1][n], width)
        lengths[user] = np.sqrt(dot(total, total) + _TINY)
        store(users, user, total * (np.float32(1) / lengths[user]))


@kernel
def mask_own_items(rows: Sparse, slots: Codes, odds: Floats) -> None:
    """A user's own items are no negatives. `slots` has each item's column in `odds`, or -1."""
    for user in range(len(odds)):
        for n in entries(rows, user):
            if slots[rows[1][n]] >= 0:
                odds[user, slots[rows[1][n]]] = 0


@kernel
def target_gradients(
    width: Width,
    targets: Sparse,
    table: Floats,
    users: Floats,
    rivals: Floats,
    sharpness: np.float32,
    pulls: Floats,
    on_users: Floats,
    pushes: Floats,
) -> None:
    """The descent of Σ value × log(1 + rivals / odds), with odds = exp(sharpness × (cosine − 1)).

    Leaves each target's share in `pulls`, their sum of vectors in `on_users`, and in `pushes`
    what each user's negatives' odds are to be multiplied by. All lack a factor of `sharpness`.
    """
    last = np.uint64(max(len(targets[1]) - 1, 0))
    for user in range(len(users)):
        vector, total, push = load(users, user, width), zeros(width), np.float32(0)
        for n in entries(targets, user):
            prefetch(table, targets[1][min(n + np.uint64(_AHEAD), last)], width)
            item = load(table, targets[1][n], width)
            odds = np.exp(sharpness * (dot(vector, item) - np.float32(1)))
            share = targets[2][n] / (odds + rivals[user])
            pulls[n], push = share * rivals[user], push + share
            total = total + pulls[n] * item
        store(on_users, user, total)
        pushes[user] = push


@kernel
def adagrad_on_sphere(
    width: Width, rows: Sparse, ways: Floats, rate: np.float32, table: Floats, squares: Floats
) -> None:
    """For each entry, a step of Adagrad on table[column] along value × ways[row].

    The vectors stay on the unit sphere, and each has one sum of squared steps.
    """
    last = np.uint64(max(len(rows[1]) - 1, 0))
    for row in range(len(ways)):
        way = load(ways, row, width)
        for n in entries(rows, row):
            prefetch(table, rows[1][min(n + np.uint64(_AHEAD), last)], width)
            item = rows[1][n]
            vector = load(table, item, width)
            step = rows[2][n] * (way - dot(way, vector) * vector)
            squares[item] += dot(step, step)
            moved = vector + rate / np.sqrt(squares[item] + _TINY) * step
            store(table, item, moved * (np.float32(1) / np.sqrt(dot(moved, moved))))
