"""One epoch of SGD for each model of the SVD family. docs/models.md has the formulas.

Every thread calls the epoch with its own `Team`, and they walk the schedule together. Within a
cell several users take turns, so the processor overlaps their steps.
"""

import numpy as np
from numpy.typing import NDArray

from svdstack.features.ratings import Floats
from svdstack.models.kernels.arguments import (
    BIAS,
    BIAS_KEEP,
    KEEP,
    LOOKAHEAD,
    NORM,
    Effects,
    Implicit,
    ItemSets,
    Side,
    Step,
    Stream,
    Team,
)
from svdstack.models.kernels.compiling import inlined, kernel
from svdstack.models.kernels.processor import flush_denormals, meet, restore_float_mode
from svdstack.models.kernels.sorting import Offsets
from svdstack.models.kernels.vectors import Width, dot, load, prefetch, store, zeros

ONE, ZERO = np.float32(1), np.float32(0)


@inlined
def _shards(team: Team, stream: Stream) -> range:
    share = stream.n_shards // team.size
    return range(team.thread * share, (team.thread + 1) * share)


@inlined
def _cell_start(stream: Stream, batch: int, shard: int, group: int) -> np.uint64:
    """Unsigned, which spares every indexing its test for a negative index."""
    return np.uint64(stream.cells[(batch * stream.n_shards + shard) * stream.n_shards + group])


@inlined
def _cell(stream: Stream, batch: int, shard: int, group: int) -> range:
    return range(
        _cell_start(stream, batch, shard, group), _cell_start(stream, batch, shard, group + 1)
    )


@inlined
def _ahead(stream: Stream, n: int) -> int:
    """The item that will be needed soon."""
    item: int = stream.items[n + np.uint64(LOOKAHEAD)]
    return item


@inlined
def _first_user(stream: Stream, batch: int) -> np.uint64:
    return np.uint64(stream.groups[batch * stream.n_shards])


@inlined
def _end_turn(team: Team, stream: Stream, turn: int) -> None:
    """Threads meet only when the next turn hands groups from one thread to another."""
    if (turn + 1) % (stream.n_shards // team.size) == 0:
        meet(team.arrivals, team.size)


@inlined
def _residual(
    step: Step, rating: np.float32, users: Side, u: int, items: Side, i: int
) -> np.float32:
    biases: np.float32 = users.terms[u, BIAS] + items.terms[i, BIAS]
    return (rating - step.mean) * step.inverse_scale - biases


@inlined
def _step_biases(step: Step, error: np.float32, users: Side, u: int, items: Side, i: int) -> None:
    change = step.bias_rate * error
    users.terms[u, BIAS] = users.terms[u, BIAS_KEEP] * users.terms[u, BIAS] + change
    items.terms[i, BIAS] = items.terms[i, BIAS_KEEP] * items.terms[i, BIAS] + change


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
        first = _first_user(stream, batch)
        for turn in range(stream.n_shards):
            for shard in _shards(team, stream):
                loss = ZERO
                for n in _cell(stream, batch, shard, shard ^ turn):
                    prefetch(items.vectors, _ahead(stream, n), width)
                    u, i = first + stream.seats[n], stream.items[n]
                    p, q = load(users.vectors, u, width), load(items.vectors, i, width)
                    error = _residual(step, stream.values[n], users, u, items, i) - dot(p, q)
                    store(users.vectors, u, users.terms[u, KEEP] * p + step.rate * error * q)
                    store(items.vectors, i, items.terms[i, KEEP] * q + step.rate * error * p)
                    _step_biases(step, error, users, u, items, i)
                    loss += error * error
                losses[shard, 0] += loss
            _end_turn(team, stream, turn)
    restore_float_mode(mode)


@inlined
def _seats(stream: Stream, batch: int, first_group: int, n_groups: int) -> range:
    at = batch * stream.n_shards
    start, stop = stream.groups[at + first_group], stream.groups[at + first_group + n_groups]
    return range(start - stream.groups[at], stop - stream.groups[at])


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
def _read_y(stream: Stream, batch: int, shard: int, width: Width, implicit: Implicit) -> None:
    """One shard's part of |N(u)|^-½ Σ y_j, for each user of the batch."""
    for seat in _seats(stream, batch, 0, stream.n_shards):
        start, stop, norm = _looked(stream, batch, seat, shard, implicit.looked)
        total = zeros(width)
        for n in range(start, stop):
            total = total + load(implicit.y, implicit.looked.items[n], width)
        store(implicit.parts, shard * len(implicit.sums) + seat, norm * total)
        implicit.part_gains[shard, seat] = norm * norm * np.float32(stop - start)


@inlined
def _write_y(stream: Stream, batch: int, shard: int, width: Width, implicit: Implicit) -> None:
    """y_j ← aⁿ y_j + |N(u)|^-½ c, user after user.

    The users did not see each other's changes, so what their c have in common would be applied
    `crowding` times over, and diverge on dense data. That excess is taken out.
    """
    seats, total, n_users = _seats(stream, batch, 0, stream.n_shards), zeros(width), ZERO
    for seat in seats:
        if _looked(stream, batch, seat, shard, implicit.looked)[2]:
            total, n_users = total + load(implicit.changes, seat, width), n_users + ONE
    excess = (ONE - ONE / implicit.looked.crowding[batch]) / max(n_users, ONE) * total
    for seat in seats:
        start, stop, norm = _looked(stream, batch, seat, shard, implicit.looked)
        decay = implicit.decays[_first_user(stream, batch) + np.uint64(seat)]
        change = norm * (load(implicit.changes, seat, width) - excess)
        for n in range(start, stop):
            j = implicit.looked.items[n]
            store(implicit.y, j, decay * load(implicit.y, j, width) + change)


@inlined
def _open_sums(stream: Stream, batch: int, group: int, width: Width, implicit: Implicit) -> None:
    """Add up the shards' parts for one group's users. `changes` keeps a copy meanwhile."""
    for seat in _seats(stream, batch, group, 1):
        total, gain = zeros(width), ZERO
        for shard in range(stream.n_shards):
            total = total + load(implicit.parts, shard * len(implicit.sums) + seat, width)
            gain += implicit.part_gains[shard, seat]
        store(implicit.sums, seat, total)
        store(implicit.changes, seat, total)
        implicit.gains[seat, 0] = gain


@inlined
def _close_sums(stream: Stream, batch: int, group: int, width: Width, implicit: Implicit) -> None:
    """A sum has become aⁿ × what it was + gain × c, so c need not be stepped beside it."""
    for seat in _seats(stream, batch, group, 1):
        decay = implicit.decays[_first_user(stream, batch) + np.uint64(seat)]
        moved = load(implicit.sums, seat, width) - decay * load(implicit.changes, seat, width)
        store(implicit.changes, seat, ONE / max(implicit.gains[seat, 0], np.float32(1e-20)) * moved)


@inlined
def _effect(effects: Effects, n: int) -> np.float32:
    total = ZERO
    for e in range(effects.columns.shape[1]):
        total += effects.weights[n, e] * effects.values[effects.columns[n, e]]
    return total


@inlined
def _step_effects(effects: Effects, n: int, error: np.float32) -> None:
    for e in range(effects.columns.shape[1]):
        at = effects.columns[n, e]
        change = effects.rate * error * effects.weights[n, e]
        effects.values[at] = effects.keeps[at] * effects.values[at] + change


@kernel
def svdpp_epoch(
    team: Team,
    stream: Stream,
    batches: Offsets,
    step: Step,
    users: Side,
    items: Side,
    losses: NDArray[np.float64],
    implicit: Implicit,
    effects: Effects | None,
) -> None:
    """b_u + b_i + q_i·(p_u + s_u), with s_u = |N(u)|^-½ Σ y_j, plus any time effects."""
    mode, width = flush_denormals(), step.width
    for batch in batches:
        first = _first_user(stream, batch)
        for shard in _shards(team, stream):
            _read_y(stream, batch, shard, width, implicit)
        meet(team.arrivals, team.size)
        for group in _shards(team, stream):
            _open_sums(stream, batch, group, width, implicit)
        for turn in range(stream.n_shards):
            for shard in _shards(team, stream):
                loss = ZERO
                for n in _cell(stream, batch, shard, shard ^ turn):
                    prefetch(items.vectors, _ahead(stream, n), width)
                    seat, u, i = stream.seats[n], first + stream.seats[n], stream.items[n]
                    p, q = load(users.vectors, u, width), load(items.vectors, i, width)
                    s = load(implicit.sums, seat, width)
                    error = _residual(step, stream.values[n], users, u, items, i) - dot(p + s, q)
                    if effects is not None:
                        error -= _effect(effects, n)
                        _step_effects(effects, n, error)
                    pull = step.implicit_rate * error
                    store(implicit.sums, seat, step.implicit_keep * s + pull * q)
                    store(users.vectors, u, users.terms[u, KEEP] * p + step.rate * error * q)
                    store(items.vectors, i, items.terms[i, KEEP] * q + step.rate * error * (p + s))
                    _step_biases(step, error, users, u, items, i)
                    loss += error * error
                losses[shard, 0] += loss
                if turn == stream.n_shards - 1:
                    _close_sums(stream, batch, shard ^ turn, width, implicit)
            _end_turn(team, stream, turn)
        for shard in _shards(team, stream):
            _write_y(stream, batch, shard, width, implicit)
    restore_float_mode(mode)


@inlined
def _read_x(
    stream: Stream, batch: int, shard: int, step: Step, users: Side, items: Side, implicit: Implicit
) -> None:
    """Add one shard's part of Σ w_j x_j to each user's sum."""
    first, start = _first_user(stream, batch), _cell_start(stream, batch, shard, 0)
    for n in range(start, _cell_start(stream, batch, shard + 1, 0)):
        prefetch(implicit.x, _ahead(stream, n), step.width)
        seat, u, j = stream.seats[n], first + stream.seats[n], stream.items[n]
        w = users.terms[u, NORM] * _residual(step, stream.values[n], users, u, items, j)
        row = shard * len(implicit.sums) + seat
        part = load(implicit.parts, row, step.width)
        store(implicit.parts, row, part + w * load(implicit.x, j, step.width))
        implicit.part_gains[shard, seat] += w * w
        implicit.weights[shard, n - start] = w


@inlined
def _write_x(stream: Stream, batch: int, shard: int, width: Width, implicit: Implicit) -> None:
    """x_j ← aⁿ x_j + w_j c, rating after rating."""
    first, start = _first_user(stream, batch), _cell_start(stream, batch, shard, 0)
    for n in range(start, _cell_start(stream, batch, shard + 1, 0)):
        prefetch(implicit.x, _ahead(stream, n), width)
        seat, j = stream.seats[n], stream.items[n]
        change = implicit.weights[shard, n - start] * load(implicit.changes, seat, width)
        store(implicit.x, j, implicit.decays[first + seat] * load(implicit.x, j, width) + change)


@kernel
def asvd_epoch(
    team: Team,
    stream: Stream,
    batches: Offsets,
    step: Step,
    users: Side,
    items: Side,
    losses: NDArray[np.float64],
    implicit: Implicit,
    leave_out: bool,
) -> None:
    """b_u + b_i + q_i·(Σ w_j x_j + |N(u)|^-½ Σ y_j), with j = i left out of the first if asked."""
    mode, width = flush_denormals(), step.width
    for batch in batches:
        first = _first_user(stream, batch)
        for shard in _shards(team, stream):
            _read_y(stream, batch, shard, width, implicit)
            _read_x(stream, batch, shard, step, users, items, implicit)
        meet(team.arrivals, team.size)
        for group in _shards(team, stream):
            _open_sums(stream, batch, group, width, implicit)
        for turn in range(stream.n_shards):
            for shard in _shards(team, stream):
                loss, start = ZERO, _cell_start(stream, batch, shard, 0)
                for n in _cell(stream, batch, shard, shard ^ turn):
                    prefetch(items.vectors, _ahead(stream, n), width)
                    prefetch(implicit.x, _ahead(stream, n), width)
                    seat, u, i = stream.seats[n], first + stream.seats[n], stream.items[n]
                    q, s = load(items.vectors, i, width), load(implicit.sums, seat, width)
                    own, x = implicit.weights[shard, n - start], load(implicit.x, i, width)
                    z = s - own * x if leave_out else s
                    error = _residual(step, stream.values[n], users, u, items, i) - dot(z, q)
                    pull = step.implicit_rate * error
                    if leave_out:  # take back now the share of this step that c will bring to x_i
                        store(implicit.x, i, x - own * pull * q)
                    gain = implicit.gains[seat, 0]
                    store(implicit.sums, seat, step.implicit_keep * s + gain * pull * q)
                    store(items.vectors, i, items.terms[i, KEEP] * q + step.rate * error * z)
                    _step_biases(step, error, users, u, items, i)
                    loss += error * error
                losses[shard, 0] += loss
                if turn == stream.n_shards - 1:
                    _close_sums(stream, batch, shard ^ turn, width, implicit)
            _end_turn(team, stream, turn)
        for shard in _shards(team, stream):
            _write_x(stream, batch, shard, width, implicit)
            _write_y(stream, batch, shard, width, implicit)
    restore_float_mode(mode)


@kernel
def implicit_sums(
    stream: Stream, step: Step, users: Side, items: Side, implicit: Implicit, out: Floats
) -> None:
    """Add every user's sums over y, and over x if there is one, to `out`."""
    for batch in range((len(stream.groups) - 1) // stream.n_shards):
        for shard in range(stream.n_shards):
            _read_y(stream, batch, shard, step.width, implicit)
            if len(implicit.x):
                _read_x(stream, batch, shard, step, users, items, implicit)
        for group in range(stream.n_shards):
            _open_sums(stream, batch, group, step.width, implicit)
        for seat in _seats(stream, batch, 0, stream.n_shards):
            u = stream.groups[batch * stream.n_shards] + seat
            store(out, u, load(out, u, step.width) + load(implicit.sums, seat, step.width))
