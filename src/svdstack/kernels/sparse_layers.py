"""The sparse layers and the optimisers of the autoencoder and of the sampled-softmax model.

Their dense layers are NumPy's matrix products. A `descent` is minus a gradient.
"""

import numpy as np

from svdstack.arrays import Codes, Floats, Sparse
from svdstack.kernels.compiling import inlined, kernel
from svdstack.kernels.linear_algebra import entries
from svdstack.kernels.sgd_schedule import AHEAD, LOOKAHEAD
from svdstack.kernels.vectors import Width, dot, load, prefetch, store, zeros

_TINY = np.float32(1e-12)
_AHEAD = 6  # entries between prefetching a vector and using it


@inlined
def _ahead(rows: Codes, n: int) -> int:
    """The row to prefetch at entry n."""
    row: int = rows[min(n + AHEAD, np.uint64(len(rows) - 1))]
    return row


@kernel
def add_rows(width: Width, inputs: Sparse, table: Floats, out: Floats) -> None:
    """out[u] += Σ weight × table[row], over the entries of each u."""
    starts, rows, weights = inputs
    for u in range(len(starts) - 1):
        total = load(out, u, width)
        for n in entries(inputs, u):
            prefetch(table, _ahead(rows, n), width)
            total = total + weights[n] * load(table, rows[n], width)
        store(out, u, total)


@kernel
def spread_rows(
    width: Width,
    inputs: Sparse,
    table: Floats,
    back: Floats,
    owned: tuple[int, int],
) -> None:
    """The transpose of `add_rows`: table[row] += weight × back[u].

    Only the rows in the range `owned` are written, so that threads can share a table.
    """
    starts, rows, weights = inputs
    first, n_owned = np.uint32(owned[0]), np.uint32(owned[1] - owned[0])
    kept = np.empty(len(rows), np.uint64)
    for u in range(len(starts) - 1):
        vector, n_kept = load(back, u, width), 0
        for n in entries(inputs, u):
            kept[n_kept] = n
            n_kept += int(np.uint32(rows[n] - first) < n_owned)
        for k in range(n_kept):
            n = kept[k]
            prefetch(table, rows[kept[min(k + LOOKAHEAD, n_kept - 1)]], width)
            store(table, rows[n], load(table, rows[n], width) + weights[n] * vector)


@kernel
def decode(
    width: Width,
    outputs: Sparse,
    hidden: Floats,
    table: Floats,
    hidden_descent: Floats,
) -> None:
    """Subtract hidden[u]·table[row] from each target, which leaves its error.

    `hidden_descent` gets minus the gradient of ½ Σ error² with respect to `hidden`.
    """
    starts, rows, targets = outputs
    for u in range(len(starts) - 1):
        h, descent = load(hidden, u, width), zeros(width)
        for n in entries(outputs, u):
            prefetch(table, _ahead(rows, n), width)
            v = load(table, rows[n], width)
            targets[n] -= dot(h, v)
            descent = descent + targets[n] * v
        store(hidden_descent, u, descent)


@kernel
def adam_step(
    values: Floats,
    descents: Floats,
    first: Floats,
    second: Floats,
    rate: np.float32,
    penalty: np.float32,
) -> None:
    """One step of Adam on flat arrays, with an L2 penalty. It resets `descents` to zero."""
    for n in range(len(values)):
        descent = descents[n] - penalty * values[n] + np.float32(1e-12)  # avoids denormals
        first[n] += np.float32(0.1) * (descent - first[n])
        second[n] += np.float32(0.01) * (descent * descent - second[n])
        values[n] += rate * first[n] / (np.sqrt(second[n]) + np.float32(1e-6))
        descents[n] = 0


@kernel
def sum_inputs(width: Width, inputs: Sparse, table: Floats, users: Floats, lengths: Floats) -> None:
    """Each user's weighted sum of item vectors, as a unit vector and its length."""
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
    """Zero the odds of each user's own items, which must not count as negatives.

    `slots` has each item's column in `odds`, or -1 if it is not among the sampled negatives.
    """
    for user in range(len(odds)):
        for n in entries(rows, user):
            if slots[rows[1][n]] >= 0:
                odds[user, slots[rows[1][n]]] = 0


@kernel
def target_gradients(
    width: Width,
    targets: Sparse,
    table: Floats,
    biases: Floats,
    users: Floats,
    negative_odds: Floats,
    sharpness: np.float32,
    target_weights: Floats,
    user_descents: Floats,
    negative_weights: Floats,
) -> None:
    """Minus the gradients of Σ value × log(1 + negative_odds / odds), over each user's targets.

    Here odds = exp(sharpness × (cosine − 1) + bias), and `negative_odds` is their sum over the
    sampled negatives. It fills `target_weights` with each target's coefficient, `user_descents`
    with the targets' vectors summed by those, and `negative_weights` with the factor on each
    user's negatives' odds. All three leave out a factor of `sharpness`.
    """
    last = np.uint64(max(len(targets[1]) - 1, 0))
    for user in range(len(users)):
        vector, total, shares = load(users, user, width), zeros(width), np.float32(0)
        for n in entries(targets, user):
            prefetch(table, targets[1][min(n + np.uint64(_AHEAD), last)], width)
            item = load(table, targets[1][n], width)
            odds = np.exp(sharpness * (dot(vector, item) - np.float32(1)) + biases[targets[1][n]])
            share = targets[2][n] / (odds + negative_odds[user])
            target_weights[n], shares = share * negative_odds[user], shares + share
            total = total + target_weights[n] * item
        store(user_descents, user, total)
        negative_weights[user] = shares


@kernel
def adagrad_on_sphere(
    width: Width, rows: Sparse, directions: Floats, rate: np.float32, table: Floats, squares: Floats
) -> None:
    """For each entry, a step of Adagrad on table[column] along value × directions[row].

    The vectors stay on the unit sphere, and `squares` has one sum of squared steps for each.
    """
    last = np.uint64(max(len(rows[1]) - 1, 0))
    for row in range(len(directions)):
        direction = load(directions, row, width)
        for n in entries(rows, row):
            prefetch(table, rows[1][min(n + np.uint64(_AHEAD), last)], width)
            item = rows[1][n]
            vector = load(table, item, width)
            step = rows[2][n] * (direction - dot(direction, vector) * vector)
            squares[item] += dot(step, step)
            moved = vector + rate / np.sqrt(squares[item] + _TINY) * step
            store(table, item, moved * (np.float32(1) / np.sqrt(dot(moved, moved))))
