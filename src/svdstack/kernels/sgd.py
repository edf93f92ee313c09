"""One epoch of SGD for each model of the SVD family."""

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Floats, Offsets
from svdstack.kernels.compiling import inlined, kernel
from svdstack.kernels.sgd_schedule import (
    AHEAD,
    ONE,
    ZERO,
    ImplicitSets,
    ItemSets,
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
    seats_of,
)
from svdstack.kernels.threads import Team, flush_denormals, meet, restore_float_mode
from svdstack.kernels.vectors import (
    LANES,
    LINE,
    Width,
    dot,
    load,
    load_line,
    prefetch,
    store,
    store_line,
    zeros,
)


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


@inlined
def _looked(
    stream: Stream, batch: int, seat: int, shard: int, looked: ItemSets
) -> tuple[np.uint64, np.uint64, np.float32]:
    """Where one shard's part of N(u) lies, and |N(u)|^-½."""
    at = (stream.groups[batch * stream.n_shards] + seat) * stream.n_shards
    size = np.float32(looked.starts[at + stream.n_shards] - looked.starts[at])
    start, stop = np.uint64(looked.starts[at + shard]), np.uint64(looked.starts[at + shard + 1])
    return start, stop, ONE / np.sqrt(size) if size else ZERO


@inlined
def _prefetch_y(implicit: ImplicitSets, n: int, stop: np.uint64, width: Width) -> None:
    """Never past `stop`, where the rows may be another thread's."""
    if n + AHEAD < stop:
        prefetch(implicit.y, implicit.looked.items[n + AHEAD], width)


@inlined
def read_y(stream: Stream, batch: int, shard: int, width: Width, implicit: ImplicitSets) -> None:
    """One shard's part of |N(u)|^-½ Σ y_j, for each user of the batch."""
    for seat in seats_of(stream, batch, 0, stream.n_shards):
        start, stop, norm = _looked(stream, batch, seat, shard, implicit.looked)
        total = zeros(width)
        for n in range(start, stop):
            _prefetch_y(implicit, n, stop, width)
            total = total + load(implicit.y, implicit.looked.items[n], width)
        store(implicit.parts, shard * len(implicit.sums) + seat, norm * total)
        implicit.part_gains[shard, seat] = norm * norm * np.float32(stop - start)


@inlined
def write_y(stream: Stream, batch: int, shard: int, width: Width, implicit: ImplicitSets) -> None:
    """y_j ← aⁿ y_j + |N(u)|^-½ c, user after user.

    The users did not see each other's changes, so what their c have in common would be applied
    `crowding` times over, and diverge on dense data. That excess is taken out.
    """
    seats, total, n_users = seats_of(stream, batch, 0, stream.n_shards), zeros(width), ZERO
    for seat in seats:
        if _looked(stream, batch, seat, shard, implicit.looked)[2]:
            total, n_users = total + load(implicit.changes, seat, width), n_users + ONE
    excess = (ONE - ONE / implicit.looked.crowding[batch]) / max(n_users, ONE) * total
    for seat in seats:
        start, stop, norm = _looked(stream, batch, seat, shard, implicit.looked)
        decay = implicit.decays[first_user(stream, batch) + np.uint64(seat)]
        change = norm * (load(implicit.changes, seat, width) - excess)
        for n in range(start, stop):
            j = implicit.looked.items[n]
            _prefetch_y(implicit, n, stop, width)
            store(implicit.y, j, decay * load(implicit.y, j, width) + change)


@inlined
def read_x(
    stream: Stream,
    batch: int,
    shard: int,
    step: Step,
    users: Side,
    items: Side,
    implicit: ImplicitSets,
) -> None:
    """Add one shard's part of Σ w_j x_j to each user's sum."""
    first, start = first_user(stream, batch), cell_start(stream, batch, shard, 0)
    for n in range(start, cell_start(stream, batch, shard + 1, 0)):
        prefetch(implicit.x, item_ahead(stream, n), step.width)
        seat, u, j = stream.seats[n], first + stream.seats[n], stream.items[n]
        w = users.terms[u].norm * residual(step, stream.values[n], users, u, items, j)
        row = shard * len(implicit.sums) + seat
        part = load(implicit.parts, row, step.width)
        store(implicit.parts, row, part + w * load(implicit.x, j, step.width))
        implicit.part_gains[shard, seat] += w * w
        implicit.weights[shard, n - start] = w


@inlined
def write_x(stream: Stream, batch: int, shard: int, width: Width, implicit: ImplicitSets) -> None:
    """x_j ← aⁿ x_j + w_j c, rating after rating."""
    first, start = first_user(stream, batch), cell_start(stream, batch, shard, 0)
    for n in range(start, cell_start(stream, batch, shard + 1, 0)):
        prefetch(implicit.x, item_ahead(stream, n), width)
        seat, j = stream.seats[n], stream.items[n]
        change = implicit.weights[shard, n - start] * load(implicit.changes, seat, width)
        store(implicit.x, j, implicit.decays[first + seat] * load(implicit.x, j, width) + change)


@inlined
def open_sums(stream: Stream, batch: int, group: int, width: Width, implicit: ImplicitSets) -> None:
    """Add up the shards' parts for one group's users. `changes` keeps a copy meanwhile."""
    for seat in seats_of(stream, batch, group, 1):
        total, gain = zeros(width), ZERO
        for shard in range(stream.n_shards):
            total = total + load(implicit.parts, shard * len(implicit.sums) + seat, width)
            gain += implicit.part_gains[shard, seat]
        store(implicit.sums, seat, total)
        store(implicit.changes, seat, total)
        implicit.gains[seat, 0] = gain


@inlined
def close_sums(
    stream: Stream, batch: int, group: int, width: Width, implicit: ImplicitSets
) -> None:
    """A sum has become aⁿ × what it was + gain × c, so c need not be stepped beside it."""
    for seat in seats_of(stream, batch, group, 1):
        decay = implicit.decays[first_user(stream, batch) + np.uint64(seat)]
        moved = load(implicit.sums, seat, width) - decay * load(implicit.changes, seat, width)
        store(implicit.changes, seat, ONE / max(implicit.gains[seat, 0], np.float32(1e-20)) * moved)


@kernel
def implicit_sums(
    stream: Stream, step: Step, users: Side, items: Side, implicit: ImplicitSets, out: Floats
) -> None:
    """Add every user's sums over y, and over x if there is one, to `out`."""
    for batch in range((len(stream.groups) - 1) // stream.n_shards):
        for shard in range(stream.n_shards):
            read_y(stream, batch, shard, step.width, implicit)
            if len(implicit.x):
                read_x(stream, batch, shard, step, users, items, implicit)
        for group in range(stream.n_shards):
            open_sums(stream, batch, group, step.width, implicit)
        for seat in seats_of(stream, batch, 0, stream.n_shards):
            u = stream.groups[batch * stream.n_shards] + seat
            store(out, u, load(out, u, step.width) + load(implicit.sums, seat, step.width))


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
def effect(effects: TimeTerms, n: int) -> np.float32:
    total = ZERO
    for e in range(effects.columns.shape[1]):
        total += effects.weights[n, e] * effects.table[effects.columns[n, e], 0]
    return total


@inlined
def step_effects(effects: TimeTerms, n: int, error: np.float32) -> None:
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
    implicit: ImplicitSets,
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
    implicit: ImplicitSets,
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
