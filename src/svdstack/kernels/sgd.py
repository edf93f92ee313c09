"""One epoch of SGD for each model of the SVD family. docs/models.md has the formulas.

Every thread calls the epoch's kernel with its own `Team`, and all follow the same schedule. Within
a cell, consecutive ratings belong to different users where they can. If the next rating shares no
user and no item with the present one, its error is computed early, so that the processor overlaps
that inner product with the present step's writes.
"""

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats, Offsets
from svdstack.kernels.compiling import inlined, kernel
from svdstack.kernels.sgd_schedule import (
    AHEAD,
    ZERO,
    ImplicitFactors,
    RatingStream,
    SideParameters,
    StepConstants,
    TimeParameters,
    cell,
    cell_start,
    close_sums,
    end_turn,
    first_user,
    item_ahead,
    next_step,
    open_sums,
    own_shards,
    read_x,
    read_y,
    residual,
    users_in_groups,
    write_x,
    write_y,
)
from svdstack.kernels.threads import Team, barrier, flush_denormals, restore_float_mode
from svdstack.kernels.vectors import LANES, LINE, dot, load, load_line, prefetch, store, store_line

_PER_LINE = np.uint32(LANES // 2)  # rows of the time effects' table


@kernel
def plain_epoch(
    team: Team,
    stream: RatingStream,
    batches: Offsets,
    step: StepConstants,
    users: SideParameters,
    items: SideParameters,
    losses: NDArray[np.float64],
) -> None:
    """b_u + b_i + q_i·p_u. With no bias rate and no mean, that is `svd` or `rsvd`."""
    mode, width = flush_denormals(), step.width
    for batch in batches:
        first = first_user(stream, batch)
        for turn in range(stream.n_shards):
            for shard in own_shards(team, stream):
                start, stop = cell(stream, batch, shard, shard ^ turn)
                loss, early, ready = ZERO, ZERO, False
                for n in range(start, stop):
                    prefetch(items.vectors, item_ahead(stream, n), width)
                    error = early
                    if not ready:
                        error = plain_error(stream, n, first, step, users, items)
                    after, ready = next_step(stream, n, stop)
                    early = plain_error(stream, after, first, step, users, items)
                    plain_step(
                        step, error, users, first + stream.local_users[n], items, stream.items[n]
                    )
                    loss += error * error
                losses[shard, 0] += loss
            end_turn(team, stream, turn)
    restore_float_mode(mode)


@kernel
def svdpp_epoch(
    team: Team,
    stream: RatingStream,
    batches: Offsets,
    step: StepConstants,
    users: SideParameters,
    items: SideParameters,
    losses: NDArray[np.float64],
    implicit: ImplicitFactors,
    effects: TimeParameters | None,
) -> None:
    """b_u + b_i + q_i·(p_u + s_u), with s_u = |N(u)|^-½ Σ y_j, plus any time effects."""
    mode, width, sums = flush_denormals(), step.width, implicit.sums
    for batch in batches:
        first = first_user(stream, batch)
        for shard in own_shards(team, stream):
            read_y(stream, batch, shard, width, implicit)
        barrier(team.arrivals, team.size)
        for group in own_shards(team, stream):
            open_sums(stream, batch, group, width, implicit)
        for turn in range(stream.n_shards):
            for shard in own_shards(team, stream):
                start, stop = cell(stream, batch, shard, shard ^ turn)
                loss, early, ready = ZERO, ZERO, False
                for n in range(start, stop):
                    prefetch(items.vectors, item_ahead(stream, n), width)
                    error = early
                    if not ready:
                        error = svdpp_error(stream, n, first, step, users, items, sums)
                    after, ready = next_step(stream, n, stop)
                    early = svdpp_error(stream, after, first, step, users, items, sums)
                    if effects is not None:
                        error -= time_effect(effects, n)
                        step_time_effects(effects, n, error)
                    local_u, u, i = (
                        stream.local_users[n],
                        first + stream.local_users[n],
                        stream.items[n],
                    )
                    svdpp_step(step, error, users, u, items, i, sums, local_u)
                    loss += error * error
                losses[shard, 0] += loss
                if turn == stream.n_shards - 1:
                    close_sums(stream, batch, shard ^ turn, width, implicit)
            end_turn(team, stream, turn)
        for shard in own_shards(team, stream):
            write_y(stream, batch, shard, width, implicit)
    restore_float_mode(mode)


@kernel
def asvd_epoch(
    team: Team,
    stream: RatingStream,
    batches: Offsets,
    step: StepConstants,
    users: SideParameters,
    items: SideParameters,
    losses: NDArray[np.float64],
    implicit: ImplicitFactors,
    leave_out: bool,
) -> None:
    """b_u + b_i + q_i·(Σ w_j x_j + |N(u)|^-½ Σ y_j), with j = i left out of the first if asked."""
    mode, width, left_out = flush_denormals(), step.width, np.float32(leave_out)
    for batch in batches:
        first = first_user(stream, batch)
        for shard in own_shards(team, stream):
            read_y(stream, batch, shard, width, implicit)
            read_x(stream, batch, shard, step, users, items, implicit)
        barrier(team.arrivals, team.size)
        for group in own_shards(team, stream):
            open_sums(stream, batch, group, width, implicit)
        for turn in range(stream.n_shards):
            for shard in own_shards(team, stream):
                start, stop = cell(stream, batch, shard, shard ^ turn)
                loss, early, ready = ZERO, ZERO, False
                offset = cell_start(stream, batch, shard, 0)
                for n in range(start, stop):
                    prefetch(items.vectors, item_ahead(stream, n), width)
                    prefetch(implicit.x, item_ahead(stream, n), width)
                    error, own = early, left_out * implicit.weights[shard, n - offset]
                    if not ready:
                        error = asvd_error(stream, n, first, step, users, items, implicit, own)
                    after, ready = next_step(stream, n, stop)
                    later = left_out * implicit.weights[shard, after - offset]
                    early = asvd_error(stream, after, first, step, users, items, implicit, later)
                    local_u, u, i = (
                        stream.local_users[n],
                        first + stream.local_users[n],
                        stream.items[n],
                    )
                    asvd_step(step, error, implicit, local_u, own, items, i)
                    step_biases(step, error, users, u, items, i)
                    loss += error * error
                losses[shard, 0] += loss
                if turn == stream.n_shards - 1:
                    close_sums(stream, batch, shard ^ turn, width, implicit)
            end_turn(team, stream, turn)
        for shard in own_shards(team, stream):
            write_x(stream, batch, shard, width, implicit)
            write_y(stream, batch, shard, width, implicit)
    restore_float_mode(mode)


@kernel
def implicit_sums(
    stream: RatingStream,
    step: StepConstants,
    users: SideParameters,
    items: SideParameters,
    implicit: ImplicitFactors,
    out: Floats,
) -> None:
    """Add every user's sums over y, and over x if there is one, to `out`."""
    for batch in range((len(stream.groups) - 1) // stream.n_shards):
        for shard in range(stream.n_shards):
            read_y(stream, batch, shard, step.width, implicit)
            if len(implicit.x):
                read_x(stream, batch, shard, step, users, items, implicit)
        for group in range(stream.n_shards):
            open_sums(stream, batch, group, step.width, implicit)
        for local_u in users_in_groups(stream, batch, 0, stream.n_shards):
            u = stream.groups[batch * stream.n_shards] + local_u
            store(out, u, load(out, u, step.width) + load(implicit.sums, local_u, step.width))


@inlined
def plain_error(
    stream: RatingStream,
    n: int,
    first: np.uint64,
    step: StepConstants,
    users: SideParameters,
    items: SideParameters,
) -> np.float32:
    u, i = first + stream.local_users[n], stream.items[n]
    p, q = load(users.vectors, u, step.width), load(items.vectors, i, step.width)
    product: np.float32 = dot(p, q)
    return residual(step, stream.values[n], users, u, items, i) - product


@inlined
def plain_step(
    step: StepConstants,
    error: np.float32,
    users: SideParameters,
    u: int,
    items: SideParameters,
    i: int,
) -> None:
    width, scaled_error = step.width, step.rate * error
    p_decay, q_decay = users.scalars[u].decay, items.scalars[i].decay
    for line in range(len(width)):
        p, q = load_line(users.vectors, u, width, line), load_line(items.vectors, i, width, line)
        store_line(users.vectors, u, width, line, p_decay * p + scaled_error * q)
        store_line(items.vectors, i, width, line, q_decay * q + scaled_error * p)
    step_biases(step, error, users, u, items, i)


@inlined
def svdpp_error(
    stream: RatingStream,
    n: int,
    first: np.uint64,
    step: StepConstants,
    users: SideParameters,
    items: SideParameters,
    sums: Floats,
) -> np.float32:
    local_u, u, i = stream.local_users[n], first + stream.local_users[n], stream.items[n]
    z = load(users.vectors, u, step.width) + load(sums, local_u, step.width)
    product: np.float32 = dot(z, load(items.vectors, i, step.width))
    return residual(step, stream.values[n], users, u, items, i) - product


@inlined
def svdpp_step(
    step: StepConstants,
    error: np.float32,
    users: SideParameters,
    u: int,
    items: SideParameters,
    i: int,
    sums: Floats,
    local_u: int,
) -> None:
    width, scaled_error, implicit_error = step.width, step.rate * error, step.implicit_rate * error
    p_decay, q_decay = users.scalars[u].decay, items.scalars[i].decay
    for line in range(len(width)):
        p, q = load_line(users.vectors, u, width, line), load_line(items.vectors, i, width, line)
        s = load_line(sums, local_u, width, line)
        store_line(sums, local_u, width, line, step.implicit_decay * s + implicit_error * q)
        store_line(users.vectors, u, width, line, p_decay * p + scaled_error * q)
        store_line(items.vectors, i, width, line, q_decay * q + scaled_error * (p + s))
    step_biases(step, error, users, u, items, i)


@inlined
def asvd_error(
    stream: RatingStream,
    n: int,
    first: np.uint64,
    step: StepConstants,
    users: SideParameters,
    items: SideParameters,
    implicit: ImplicitFactors,
    own: np.float32,
) -> np.float32:
    """`own` is the weight of x_i in the user's sum, which is left out of this prediction."""
    local_u, u, i = stream.local_users[n], first + stream.local_users[n], stream.items[n]
    z = load(implicit.sums, local_u, step.width) - own * load(implicit.x, i, step.width)
    product: np.float32 = dot(z, load(items.vectors, i, step.width))
    return residual(step, stream.values[n], users, u, items, i) - product


@inlined
def asvd_step(
    step: StepConstants,
    error: np.float32,
    implicit: ImplicitFactors,
    local_u: int,
    own: np.float32,
    items: SideParameters,
    i: int,
) -> None:
    """The batch's write-back will add this step to x_i too, so that share is subtracted now."""
    width, scaled_error, implicit_error = step.width, step.rate * error, step.implicit_rate * error
    gain, q_decay = implicit.gains[local_u, 0], items.scalars[i].decay
    for line in range(len(width)):
        x, q = load_line(implicit.x, i, width, line), load_line(items.vectors, i, width, line)
        s = load_line(implicit.sums, local_u, width, line)
        store_line(implicit.x, i, width, line, x - own * implicit_error * q)
        store_line(
            implicit.sums, local_u, width, line, step.implicit_decay * s + gain * implicit_error * q
        )
        store_line(items.vectors, i, width, line, q_decay * q + scaled_error * (s - own * x))


@inlined
def step_biases(
    step: StepConstants,
    error: np.float32,
    users: SideParameters,
    u: int,
    items: SideParameters,
    i: int,
) -> None:
    change = step.bias_rate * error
    users.scalars[u].bias = users.scalars[u].bias_decay * users.scalars[u].bias + change
    items.scalars[i].bias = items.scalars[i].bias_decay * items.scalars[i].bias + change


@inlined
def time_effect(effects: TimeParameters, n: int) -> np.float32:
    """The sum of the time effects of rating n."""
    total = ZERO
    for e in range(effects.columns.shape[1]):
        total += effects.weights[n, e] * effects.table[effects.columns[n, e], 0]
    return total


@inlined
def step_time_effects(effects: TimeParameters, n: int, error: np.float32) -> None:
    for e in range(effects.columns.shape[1]):
        at = effects.columns[n, e]
        change = effects.rate * error * effects.weights[n, e]
        effects.table[at, 0] = effects.table[at, 1] * effects.table[at, 0] + change
        prefetch(effects.table, effects.columns[n + AHEAD, e] // _PER_LINE, LINE)
