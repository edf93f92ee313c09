"""The sparse layers and the optimisers of the autoencoder and of the sampled-softmax model.

Their dense layers are NumPy's matrix products. A `descent` is minus a gradient.
"""

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Sparse
from svdstack.kernels.compiling import in_place_kernel
from svdstack.kernels.linear_algebra import PREFETCH_DISTANCE, column_ahead, entries
from svdstack.kernels.vectors import Width, dot, load, prefetch, store, zeros

_TINY = np.float32(1e-12)


@in_place_kernel
def add_rows(width: Width, inputs: Sparse, table: Floats, out: Floats) -> None:
    """out[u] += Σ weight × table[row], over the entries of each u."""
    starts, rows, weights = inputs
    for u in range(len(starts) - 1):
        total = load(out, u, width)
        for n in entries(inputs, u):
            prefetch(table, column_ahead(inputs, n), width)
            total = total + weights[n] * load(table, rows[n], width)
        store(out, u, total)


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
    kept = np.empty(np.diff(inputs[0]).max(initial=0), np.uint64)
    _spread_rows(width, inputs, table, back, owned, kept)


@in_place_kernel
def _spread_rows(
    width: Width,
    inputs: Sparse,
    table: Floats,
    back: Floats,
    owned: tuple[int, int],
    kept: NDArray[np.uint64],
) -> None:
    starts, rows, weights = inputs
    first, n_owned = np.uint32(owned[0]), np.uint32(owned[1] - owned[0])
    for u in range(len(starts) - 1):
        vector, n_kept = load(back, u, width), 0
        for n in entries(inputs, u):
            kept[n_kept] = n
            n_kept += 1 if np.uint32(rows[n] - first) < n_owned else 0
        for k in range(n_kept):
            n, ahead = kept[k], k + PREFETCH_DISTANCE
            prefetch(table, rows[kept[ahead if ahead < n_kept else k]], width)
            store(table, rows[n], load(table, rows[n], width) + weights[n] * vector)


@in_place_kernel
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
            prefetch(table, column_ahead(outputs, n), width)
            v = load(table, rows[n], width)
            targets[n] -= dot(h, v)
            descent = descent + targets[n] * v
        store(hidden_descent, u, descent)


@in_place_kernel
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


@in_place_kernel
def sum_inputs(width: Width, inputs: Sparse, table: Floats, users: Floats, lengths: Floats) -> None:
    """Each user's weighted sum of item vectors, as a unit vector and its length."""
    for user in range(len(users)):
        total = zeros(width)
        for n in entries(inputs, user):
            prefetch(table, column_ahead(inputs, n), width)
            total = total + inputs[2][n] * load(table, inputs[1][n], width)
        lengths[user] = np.sqrt(dot(total, total) + _TINY)
        store(users, user, total * (np.float32(1) / lengths[user]))


@in_place_kernel
def mask_own_items(rows: Sparse, slots: Codes, odds: Floats) -> None:
    """Zero the odds of each user's own items, which must not count as negatives.

    `slots` has each item's column in `odds`, or -1 if it is not among the sampled negatives.
    """
    for user in range(len(odds)):
        for n in entries(rows, user):
            if slots[rows[1][n]] >= 0:
                odds[user, slots[rows[1][n]]] = 0


@in_place_kernel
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
    for user in range(len(users)):
        vector, total, shares = load(users, user, width), zeros(width), np.float32(0)
        for n in entries(targets, user):
            prefetch(table, column_ahead(targets, n), width)
            item = load(table, targets[1][n], width)
            odds = np.exp(sharpness * (dot(vector, item) - np.float32(1)) + biases[targets[1][n]])
            share = targets[2][n] / (odds + negative_odds[user])
            target_weights[n], shares = share * negative_odds[user], shares + share
            total = total + target_weights[n] * item
        store(user_descents, user, total)
        negative_weights[user] = shares


@in_place_kernel
def adagrad_on_sphere(
    width: Width, rows: Sparse, directions: Floats, rate: np.float32, table: Floats, squares: Floats
) -> None:
    """For each entry, a step of Adagrad on table[column] along value × directions[row].

    The vectors stay on the unit sphere, and `squares` has one sum of squared steps for each.
    """
    for row in range(len(directions)):
        direction = load(directions, row, width)
        for n in entries(rows, row):
            prefetch(table, column_ahead(rows, n), width)
            item = rows[1][n]
            vector = load(table, item, width)
            step = rows[2][n] * (direction - dot(direction, vector) * vector)
            squares[item] += dot(step, step)
            moved = vector + rate / np.sqrt(squares[item] + _TINY) * step
            store(table, item, moved * (np.float32(1) / np.sqrt(dot(moved, moved))))
