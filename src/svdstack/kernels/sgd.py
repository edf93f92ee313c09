"""One epoch of SGD for each model of the SVD family.

Every thread calls the epoch with its own `Team`, and they walk the schedule together. Within a
cell several users take turns. A step that shares no row with the one before it has its error
worked out early, so the long wait for an inner product is spent on that step's writes.
"""

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Offsets
from svdstack.kernels.compiling import kernel
from svdstack.kernels.sgd_schedule import (
    ZERO,
    ImplicitSets,
    Side,
    Step,
    Stream,
    TimeTerms,
    cell,
    cell_start,
    end_turn,
    first_user,
    item_ahead,
    next_step,
    own_shards,
)
from svdstack.kernels.sgd_steps import (
    asvd_error,
    asvd_step,
    close_sums,
    effect,
    open_sums,
    plain_error,
    plain_step,
    read_x,
    read_y,
    step_biases,
    step_effects,
    svdpp_error,
    svdpp_step,
    write_x,
    write_y,
)
from svdstack.kernels.threads import Team, flush_denormals, meet, restore_float_mode
from svdstack.kernels.vectors import prefetch


@kernel
def plain_epoch(
    team: Team,
    stream: Stream,
    batches: Offsets,
    step: Step,
    users: Side,
    items: Side,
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
                    plain_step(step, error, users, first + stream.seats[n], items, stream.items[n])
                    loss += error * error
                losses[shard, 0] += loss
            end_turn(team, stream, turn)
    restore_float_mode(mode)


@kernel
def svdpp_epoch(
    team: Team,
    stream: Stream,
    batches: Offsets,
    step: Step,
    users: Side,
    items: Side,
    losses: NDArray[np.float64],
    implicit: ImplicitSets,
    effects: TimeTerms | None,
) -> None:
    """b_u + b_i + q_i·(p_u + s_u), with s_u = |N(u)|^-½ Σ y_j, plus any time effects."""
    mode, width, sums = flush_denormals(), step.width, implicit.sums
    for batch in batches:
        first = first_user(stream, batch)
        for shard in own_shards(team, stream):
            read_y(stream, batch, shard, width, implicit)
        meet(team.arrivals, team.size)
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
                        error -= effect(effects, n)
                        step_effects(effects, n, error)
                    seat, u, i = stream.seats[n], first + stream.seats[n], stream.items[n]
                    svdpp_step(step, error, users, u, items, i, sums, seat)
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
    stream: Stream,
    batches: Offsets,
    step: Step,
    users: Side,
    items: Side,
    losses: NDArray[np.float64],
    implicit: ImplicitSets,
    leave_out: bool,
) -> None:
    """b_u + b_i + q_i·(Σ w_j x_j + |N(u)|^-½ Σ y_j), with j = i left out of the first if asked."""
    mode, width, left_out = flush_denormals(), step.width, np.float32(leave_out)
    for batch in batches:
        first = first_user(stream, batch)
        for shard in own_shards(team, stream):
            read_y(stream, batch, shard, width, implicit)
            read_x(stream, batch, shard, step, users, items, implicit)
        meet(team.arrivals, team.size)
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
                    seat, u, i = stream.seats[n], first + stream.seats[n], stream.items[n]
                    asvd_step(step, error, implicit, seat, own, items, i)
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
