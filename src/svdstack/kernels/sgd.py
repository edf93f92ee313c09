"""One epoch of SGD for the models of the SVD family. docs/models.md has the formulas.

Every model predicts b_u + b_i + q_i·z_u. They differ in what the user's vector z_u is made of.
A user's ratings in a cell are taken in *runs* of steps, during which z_u stays in registers. The
penalty on the user's side is applied once, at the start of a run.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats, Offsets
from svdstack.kernels.compiling import in_place_kernel, inlined
from svdstack.kernels.sgd_schedule import (
    AHEAD,
    ONE,
    BatchSums,
    ImplicitFactors,
    RatingStream,
    SideParameters,
    StepConstants,
    TimeParameters,
    add_parts,
    read_sums,
    residual,
    write_changes,
)
from svdstack.kernels.threads import Team, barrier, flush_denormals, restore_float_mode
from svdstack.kernels.vectors import (
    LANES,
    LINE,
    Vector,
    Width,
    keep_order,
    lane_sum,
    load,
    load_line,
    local_row,
    prefetch,
    store,
    store_line,
    zeros,
)

LONGEST_RUN = 64
"""So few steps that their penalties can be applied together."""
_PER_LINE = np.uint32(LANES // 2)  # rows of the time effects' table
_NEXT, _AFTER_NEXT = np.uint64(1), np.uint64(2)
_TINY = np.float32(1e-30)  # A learning rate may decay to zero.


@in_place_kernel
def epoch(
    team: Team,
    stream: RatingStream,
    batches: Offsets,
    step: StepConstants,
    users: SideParameters,
    items: SideParameters,
    implicit: ImplicitFactors | None,
    scratch: BatchSums,
    effects: TimeParameters,
    losses: NDArray[np.float64],
) -> None:
    """Every thread calls this with its own `Team`, and updates its own shards of the items.

    Without `implicit`, z_u is p_u, and `scratch` and `effects` are not read. `losses` gets each
    shard's squared error, estimated from each run's first step, which is enough to see divergence.
    """
    mode, width, share = flush_denormals(), step.width, stream.n_shards // team.size
    shards = range(team.thread * share, (team.thread + 1) * share)
    for batch in batches:
        first_group = batch * stream.n_shards
        first = stream.groups[first_group]
        if implicit is not None:
            for shard in shards:
                read_sums(stream, batch, shard, step, users, items, implicit, scratch)
            barrier(team.arrivals, team.size)
            own_users = (
                stream.groups[first_group + shards.start],
                stream.groups[first_group + shards.stop],
            )
            add_parts(scratch, first, own_users, implicit.sets.norms, width)
        for turn in range(stream.n_shards):
            for shard in shards:
                group = first_group + (shard ^ turn)
                for u in range(stream.groups[group], stream.groups[group + 1]):
                    at, user = shard * stream.n_users + u, users.scalars[u]
                    start, end = stream.starts[at], stream.starts[at + 1]
                    while start < end:
                        stop = start + LONGEST_RUN if start + LONGEST_RUN < end else end
                        run, n_steps = (np.uint64(start), np.uint64(stop)), np.float32(stop - start)
                        p = run_decay(user.decay, n_steps) * load(users.vectors, u, width)
                        store(users.vectors, u, p)
                        user.bias *= run_decay(user.bias_decay, n_steps)
                        if implicit is None:
                            side = users.vectors, u, user, step.item_rate
                            error = take_steps(stream, run, step, side, items, None, None)
                        else:
                            rate = open_run(scratch, u - first, p, step, n_steps)
                            side = scratch.vectors, u - first, user, rate
                            if implicit.leave_out:
                                error = take_steps(stream, run, step, side, items, implicit, None)
                            elif len(effects.table):
                                error = take_steps(stream, run, step, side, items, None, effects)
                            else:
                                error = take_steps(stream, run, step, side, items, None, None)
                            close_run(scratch, u - first, users.vectors, u, step, rate)
                        losses[shard, 0] += n_steps * error * error
                        start = stop
            if (turn + 1) % share == 0:  # The next turn moves groups between threads.
                barrier(team.arrivals, team.size)
        if implicit is not None:
            write_changes(stream, batch, shards, width, implicit, scratch)
    restore_float_mode(mode)


@inlined
def run_decay(decay: np.float32, n_steps: np.float32) -> np.float32:
    """1 / (1 + n ηλ), the penalty of n steps at once, from one step's 1 − ηλ."""
    return ONE / (ONE + n_steps * (ONE - decay))


@inlined
def open_run(
    scratch: BatchSums, local: int, p: Vector, step: StepConstants, n_steps: np.float32
) -> np.float32:
    """Apply a run's penalty to a user's implicit sum, and set z_u. Return z_u's learning rate."""
    own, decay = scratch.scalars[local], run_decay(step.implicit_decay, n_steps)
    own.decay *= decay
    c = decay * load(scratch.changes, local, step.width)
    z = p + own.decay * load(scratch.sums, local, step.width) + own.gain * c
    store(scratch.changes, local, c)
    store(scratch.vectors, local, z)
    rate: np.float32 = step.user_rate + own.gain * step.implicit_rate + _TINY
    return rate


@inlined
def close_run(
    scratch: BatchSums, local: int, factors: Floats, u: int, step: StepConstants, rate: np.float32
) -> None:
    """Share out the run's move of z_u between p_u and c, in proportion to their learning rates."""
    own, width = scratch.scalars[local], step.width
    for line in range(len(width)):
        p, c = load_line(factors, u, width, line), load_line(scratch.changes, local, width, line)
        before = p + own.decay * load_line(scratch.sums, local, width, line) + own.gain * c
        moved = load_line(scratch.vectors, local, width, line) - before
        store_line(factors, u, width, line, p + step.user_rate / rate * moved)
        store_line(scratch.changes, local, width, line, c + step.implicit_rate / rate * moved)


@inlined
def take_steps(
    stream: RatingStream,
    run: tuple[np.uint64, np.uint64],
    step: StepConstants,
    user_side: tuple[Floats, int, Any, np.float32],
    items: SideParameters,
    left_out: ImplicitFactors | None,
    effects: TimeParameters | None,
) -> np.float32:
    """Take one run of steps, with no penalty on the user's side.

    It returns the first rating's error but for the item's bias, as a sign of divergence.
    `user_side` is an array and the row of it that holds z_u, the user's scalars, and z_u's rate.
    Each q_i·z_u is computed two steps early, so that no step waits for the one before it. Those
    past the run's end are not used.

    With `left_out`, a rating is predicted from z_u − w_i x_i. The write of the batch's changes
    will add the step to x_i too, so that share is subtracted now.
    """
    (vectors, row, user, rate), (start, stop), width = user_side, run, step.width
    keep_order()
    z, bias = local_row(width), user.bias
    for line in range(len(width)):
        store_line(z, 0, width, line, load_line(vectors, row, width, line))
    current = inner_product(z, items.vectors, stream.items, start, width, left_out)
    upcoming = inner_product(z, items.vectors, stream.items, start + _NEXT, width, left_out)
    first_error = residual(step, stream.values[start], bias) - current
    for n in range(start, stop):
        i, ahead = stream.items[n], stream.items[n + AHEAD]
        prefetch(items.vectors, ahead, width)
        product, current = current, upcoming
        upcoming = inner_product(z, items.vectors, stream.items, n + _AFTER_NEXT, width, left_out)
        item = items.scalars[i]
        error = residual(step, stream.values[n], bias + item.bias) - product
        if effects is not None:
            error = step_time_effects(effects, n, error)
        bias += step.bias_rate * error
        item.bias = item.bias_decay * item.bias + step.bias_rate * error
        user_step, item_step = rate * error, step.item_rate * error
        keep_order()
        # To save registers, q_i is computed from the new z_u and x_i. Its decay makes up for that.
        decay = item.decay - item_step * user_step
        if left_out is not None:
            prefetch(left_out.x, ahead, width)
            w = left_out.weights[n]
            own_step = w * step.implicit_rate * error
            decay -= item_step * w * own_step
        for line in range(len(width)):
            keep_order()
            q = load_line(items.vectors, i, width, line)
            moved = load_line(z, 0, width, line) + user_step * q
            store_line(z, 0, width, line, moved)
            if left_out is not None:
                x = load_line(left_out.x, i, width, line) - own_step * q
                store_line(left_out.x, i, width, line, x)
                moved = moved - w * x
            store_line(items.vectors, i, width, line, item_step * moved + decay * q)
        keep_order()
    for line in range(len(width)):
        store_line(vectors, row, width, line, load_line(z, 0, width, line))
    user.bias = bias
    return first_error


@inlined
def inner_product(
    z: Floats,
    vectors: Floats,
    rated: NDArray[np.uint32],
    n: np.uint64,
    width: Width,
    left_out: ImplicitFactors | None,
) -> np.float32:
    """q_i·z_u for rating n, or with `left_out`, q_i·(z_u − w_i x_i)."""
    total = zeros(LINE) * -ONE  # Adding to −0 takes no instruction.
    for line in range(len(width)):
        part = load_line(z, 0, width, line)
        if left_out is not None:
            part = part - left_out.weights[n] * load_line(left_out.x, rated[n], width, line)
        total = total + part * load_line(vectors, rated[n], width, line)
    product: np.float32 = lane_sum(total)
    return product


@inlined
def step_time_effects(effects: TimeParameters, n: int, error: np.float32) -> np.float32:
    """Subtract the time effects of rating n from its error, and take their step."""
    (columns, weights, table, rate), n_weighted = effects, effects.weights.shape[1]
    for e in range(columns.shape[1]):
        error -= (weights[n, e] if e < n_weighted else ONE) * table[columns[n, e], 0]
    for e in range(columns.shape[1]):
        at, weight = columns[n, e], weights[n, e] if e < n_weighted else ONE
        table[at, 0] = table[at, 1] * table[at, 0] + rate * error * weight
        prefetch(table, columns[n + AHEAD, e] // _PER_LINE, LINE)
    return error
