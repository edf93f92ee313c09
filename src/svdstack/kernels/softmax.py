"""The sparse parts of a step on a sampled-softmax loss. The dense parts are matrix products.

A batch is some users' rows, in which each entry is an input, a target, or neither.
"""

import numpy as np

from svdstack.arrays import Codes, Floats, Sparse
from svdstack.kernels.compiling import kernel
from svdstack.kernels.top_k import entries
from svdstack.kernels.vectors import Width, dot, load, prefetch, store, zeros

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
def strike_own(rows: Sparse, slots: Codes, odds: Floats) -> None:
    """A user's own items are no negatives. `slots` has each item's column in `odds`, or -1."""
    for user in range(len(odds)):
        for n in entries(rows, user):
            if slots[rows[1][n]] >= 0:
                odds[user, slots[rows[1][n]]] = 0


@kernel
def pull_targets(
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
def turn_vectors(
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
