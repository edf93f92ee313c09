"""One rating's error, and the step that it causes, for each model. docs/models.md has the maths."""

import numpy as np

from svdstack.features.ratings import Floats
from svdstack.models.kernels.arguments import (
    AHEAD,
    ZERO,
    Effects,
    Implicit,
    Side,
    Step,
    Stream,
)
from svdstack.models.kernels.compiling import inlined
from svdstack.models.kernels.vectors import (
    LANES,
    LINE,
    dot,
    load,
    load_line,
    prefetch,
    store_line,
)

_PER_LINE = np.uint32(LANES // 2)


@inlined
def residual(
    step: Step, rating: np.float32, users: Side, u: int, items: Side, i: int
) -> np.float32:
    biases: np.float32 = users.terms[u].bias + items.terms[i].bias
    return (rating - step.mean) * step.inverse_scale - biases


@inlined
def step_biases(step: Step, error: np.float32, users: Side, u: int, items: Side, i: int) -> None:
    change = step.bias_rate * error
    users.terms[u].bias = users.terms[u].bias_keep * users.terms[u].bias + change
    items.terms[i].bias = items.terms[i].bias_keep * items.terms[i].bias + change


@inlined
def effect(effects: Effects, n: int) -> np.float32:
    total = ZERO
    for e in range(effects.columns.shape[1]):
        total += effects.weights[n, e] * effects.table[effects.columns[n, e], 0]
    return total


@inlined
def step_effects(effects: Effects, n: int, error: np.float32) -> None:
    for e in range(effects.columns.shape[1]):
        at = effects.columns[n, e]
        change = effects.rate * error * effects.weights[n, e]
        effects.table[at, 0] = effects.table[at, 1] * effects.table[at, 0] + change
        prefetch(effects.table, effects.columns[n + AHEAD, e] // _PER_LINE, LINE)


@inlined
def plain_error(
    stream: Stream, n: int, first: np.uint64, step: Step, users: Side, items: Side
) -> np.float32:
    u, i = first + stream.seats[n], stream.items[n]
    p, q = load(users.vectors, u, step.width), load(items.vectors, i, step.width)
    product: np.float32 = dot(p, q)
    return residual(step, stream.values[n], users, u, items, i) - product


@inlined
def plain_step(step: Step, error: np.float32, users: Side, u: int, items: Side, i: int) -> None:
    width, push = step.width, step.rate * error
    p_keep, q_keep = users.terms[u].keep, items.terms[i].keep
    for line in range(len(width)):
        p, q = load_line(users.vectors, u, width, line), load_line(items.vectors, i, width, line)
        store_line(users.vectors, u, width, line, p_keep * p + push * q)
        store_line(items.vectors, i, width, line, q_keep * q + push * p)
    step_biases(step, error, users, u, items, i)


@inlined
def svdpp_error(
    stream: Stream, n: int, first: np.uint64, step: Step, users: Side, items: Side, sums: Floats
) -> np.float32:
    seat, u, i = stream.seats[n], first + stream.seats[n], stream.items[n]
    z = load(users.vectors, u, step.width) + load(sums, seat, step.width)
    product: np.float32 = dot(z, load(items.vectors, i, step.width))
    return residual(step, stream.values[n], users, u, items, i) - product


@inlined
def svdpp_step(
    step: Step, error: np.float32, users: Side, u: int, items: Side, i: int, sums: Floats, seat: int
) -> None:
    width, push, pull = step.width, step.rate * error, step.implicit_rate * error
    p_keep, q_keep = users.terms[u].keep, items.terms[i].keep
    for line in range(len(width)):
        p, q = load_line(users.vectors, u, width, line), load_line(items.vectors, i, width, line)
        s = load_line(sums, seat, width, line)
        store_line(sums, seat, width, line, step.implicit_keep * s + pull * q)
        store_line(users.vectors, u, width, line, p_keep * p + push * q)
        store_line(items.vectors, i, width, line, q_keep * q + push * (p + s))
    step_biases(step, error, users, u, items, i)


@inlined
def asvd_error(
    stream: Stream,
    n: int,
    first: np.uint64,
    step: Step,
    users: Side,
    items: Side,
    implicit: Implicit,
    own: np.float32,
) -> np.float32:
    """`own` is how much of x_i to take out of the user's sum."""
    seat, u, i = stream.seats[n], first + stream.seats[n], stream.items[n]
    z = load(implicit.sums, seat, step.width) - own * load(implicit.x, i, step.width)
    product: np.float32 = dot(z, load(items.vectors, i, step.width))
    return residual(step, stream.values[n], users, u, items, i) - product


@inlined
def asvd_step(
    step: Step,
    error: np.float32,
    implicit: Implicit,
    seat: int,
    own: np.float32,
    items: Side,
    i: int,
) -> None:
    """x_i gives back now the share of this step that c will bring to it."""
    width, push, pull = step.width, step.rate * error, step.implicit_rate * error
    gain, q_keep = implicit.gains[seat, 0], items.terms[i].keep
    for line in range(len(width)):
        x, q = load_line(implicit.x, i, width, line), load_line(items.vectors, i, width, line)
        s = load_line(implicit.sums, seat, width, line)
        store_line(implicit.x, i, width, line, x - own * pull * q)
        store_line(implicit.sums, seat, width, line, step.implicit_keep * s + gain * pull * q)
        store_line(items.vectors, i, width, line, q_keep * q + push * (s - own * x))
