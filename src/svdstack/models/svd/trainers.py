"""The trainers of the SVD family: their arrays, and the call of each epoch's kernel.

Ratings are divided by their standard deviation, so one set of defaults serves every scale.
"""

from __future__ import annotations

import math
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array

from svdstack.arrays import Floats, Offsets
from svdstack.data.interactions import Dataset, Summary, summarise
from svdstack.data.sparse_rows import group_by
from svdstack.errors import DivergenceError
from svdstack.features.outliers import ORDINARY, largest_deviation
from svdstack.kernels import sgd
from svdstack.kernels.linear_algebra import row_products
from svdstack.kernels.sgd_schedule import (
    SCALARS,
    SUM_SCALARS,
    BatchSums,
    ImplicitFactors,
    SideParameters,
    StepConstants,
    TimeParameters,
)
from svdstack.kernels.sparse_layers import add_rows
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import LANES, aligned_zeros, padded, width_of
from svdstack.models.svd.factors import Embedding, Factors, Link
from svdstack.models.svd.schedule import Batching, SetKind, build_schedule, rating_counts
from svdstack.models.svd.time_effects import TimeEffects

_DIVERGED = 1e4  # a mean squared error, in variances, from which no fit recovers
_MAX_LEVEL, _FAR_FROM_ZERO = 3.5, 10  # of the mean rating, in standard deviations
_NO_ROWS = np.empty((0, 2), np.float32)
_NO_EFFECTS = TimeParameters(np.empty((0, 0), np.uint32), _NO_ROWS, _NO_ROWS, np.float32(0))


class Rates(NamedTuple):
    """One epoch's learning rates η."""

    factors: float
    biases: float = 0
    implicit: float = 0
    """The learning rate of the implicit factors x and y."""
    implicit_decay: float = 1
    """1 − ηλ of x and y."""


class SGDSettings(Protocol):
    """What a trainer reads of its estimator."""

    n_factors: int
    n_epochs: int
    learning_rate: float
    lr_decay: float | None
    init_scale: float
    biased: ClassVar[bool]

    def penalties(self, counts: Floats) -> tuple[Floats, Floats]: ...

    def rates(self, rate: float, n_decays: float) -> Rates: ...


class PlainTrainer:
    """`svd`, `rsvd` and `biased-svd` by SGD."""

    batching = Batching(most_shards=8, ratings_per_batch=100_000)
    has_p = True
    """Whether users have factors of their own."""

    def __init__(
        self,
        settings: SGDSettings,
        data: Dataset,
        rng: np.random.Generator,
        implicit: SetKind | None = None,
    ) -> None:
        self.settings, self.data, self.rng, self.epoch = settings, data, rng, 0
        self.schedule = schedule = data.derived(build_schedule, self.batching, implicit)
        summary = data.derived(summarise)
        # A step grows with the error, so no rating may be many units from the mean.
        unit = max(summary.spread, largest_deviation(summary) / ORDINARY)
        self.summary = summary = summary._replace(spread=unit)
        if settings.biased:
            self.link, level = Link(summary.mean, summary.spread), 0.0
        else:
            self.link = _link_without_mean(summary)
            mean_score = abs(summary.mean - self.link.offset) / self.link.slope
            level = (mean_score / settings.n_factors) ** 0.5
        user_counts, item_counts = data.derived(rating_counts)
        self.n_decays = float(user_counts @ user_counts) / np.count_nonzero(item_counts)
        """How many steps of an epoch penalise a typical y_j."""
        self.users = _SideState(
            schedule.user_slot, schedule.stream.groups[-1], user_counts, settings
        )
        self.items = _SideState(
            schedule.item_slot, schedule.item_slot.max() + 1, item_counts, settings
        )
        self.users.initialise(level, settings, rng)
        self.items.initialise(math.copysign(level, summary.mean), settings, rng)
        self.implicit: ImplicitFactors | None = None
        self.scratch, self.effects = _batch_sums(0, 0, 0), _NO_EFFECTS

    def advance(self, threads: Threads) -> None:
        with np.errstate(all="ignore"):
            loss = self._run_epoch(threads) / len(self.data.ratings)
        self.epoch += 1
        check_loss(loss)

    def snapshot(self) -> Factors:
        fitted = self._fitted()
        # The last steps can overflow without showing in the loss.
        for table in (fitted.users, fitted.items):
            for values in (table.vectors, table.biases):
                check_loss(max(values.max(), -values.min()))
        return fitted

    def _fitted(self) -> Factors:
        users, items = (
            rows.embedding(rows.side.vectors, self.settings.biased)
            for rows in (self.users, self.items)
        )
        return Factors(self.summary.scale, users, items, self.link)

    def _run_epoch(self, threads: Threads) -> float:
        stream, step = self.schedule.stream, self._step()
        for rows in (self.users, self.items):
            rows.set_rates(float(step.item_rate), float(step.bias_rate))
        batches = self.rng.permutation(self.schedule.n_batches)
        losses = np.zeros((stream.n_shards, LANES))
        sides = self.users.side, self.items.side
        extras = self.implicit, self.scratch, self.effects
        threads.run(sgd.epoch, stream.n_shards, stream, batches, step, *sides, *extras, losses)
        return float(losses.sum())

    def _rate(self) -> float:
        decay = self.settings.lr_decay or math.pow(1 / 8, 1 / self.settings.n_epochs)
        return self.settings.learning_rate * decay**self.epoch

    def _step(self) -> StepConstants:
        rates = self.settings.rates(self._rate(), self.n_decays)
        numbers = self.link.offset, 1 / self.link.slope, rates.factors * self.has_p, *rates
        return StepConstants(width_of(self.items.side.vectors), *np.array(numbers, np.float32))


class BatchTrainer(PlainTrainer):
    """The same models by full-batch gradient descent with momentum.

    A row's step is its mean gradient times `learning_rate × min(count, cap)`. For a row with few
    ratings that is what an epoch of SGD would give it. The cap keeps a row with many from
    overshooting.
    """

    momentum = 0.85

    def __init__(self, settings: SGDSettings, data: Dataset, rng: np.random.Generator) -> None:
        super().__init__(settings, data, rng)
        self.cap = 16 if settings.biased else 8  # without biases the loss is steeper
        pairs = data.ratings.pairs
        users = self.users.slots[pairs.users].astype(np.int32)
        self.starts, order = group_by(users, len(self.users.counts))
        self.u, self.i = users[order], self.items.slots[pairs.items[order]].astype(np.int32)
        self.targets = (data.ratings.values[order] - self.link.offset) / np.float32(self.link.slope)
        self.velocities: dict[tuple[_SideState, str], Floats] = {}

    def _run_epoch(self, threads: Threads) -> float:
        (p, user_terms), (q, item_terms) = self.users.side, self.items.side
        errors = self.targets - row_products(p, self.u, q, self.i)
        errors -= user_terms["bias"][self.u] + item_terms["bias"][self.i]
        matrix = csr_array((errors, self.i, self.starts), shape=(len(p), len(q)))
        descents = [
            (self.users, matrix @ q, matrix.sum(1)),
            (self.items, matrix.T @ p, matrix.sum(0)),
        ]
        for rows, implicit_size, bias_descent in descents:
            self._descend(rows, "vectors", rows.side.vectors.T, implicit_size.T, rows.penalty)
            if self.settings.biased:
                self._descend(
                    rows, "biases", rows.side.scalars["bias"], bias_descent, rows.bias_penalty
                )
        return float(np.square(errors, dtype=np.float64).sum())

    def _descend(
        self, rows: _SideState, name: str, values: Floats, implicit_size: Floats, penalty: Floats
    ) -> None:
        rates = self.settings.learning_rate * rows.counts.clip(max=self.cap)
        step = (
            rates
            * (implicit_size / rows.counts.clip(min=1) - penalty * values)
            / (1 + rates * penalty)
        )
        self.velocities[rows, name] = self.momentum * self.velocities.get((rows, name), 0) + step
        values += self.velocities[rows, name]


class SVDPlusPlusTrainer(PlainTrainer):
    # Users of a batch change the same y_j without seeing each other, so batches must be small.
    batching = Batching(most_shards=4, ratings_per_batch=2_000)
    implicit: ImplicitFactors

    def __init__(
        self,
        settings: SGDSettings,
        data: Dataset,
        rng: np.random.Generator,
        implicit: SetKind = "all",
    ) -> None:
        super().__init__(settings, data, rng, implicit)
        stream, (n_items, width) = self.schedule.stream, self.items.side.vectors.shape
        assert self.schedule.looked is not None
        y, no_weights = aligned_zeros(n_items, width), np.empty(0, np.float32)
        self.implicit = ImplicitFactors(self.schedule.looked, y, _NO_ROWS, no_weights, False)
        batch_size = padded(np.diff(stream.groups[:: stream.n_shards]).max())
        self.scratch = _batch_sums(stream.n_shards, batch_size, width)

    def _fitted(self) -> Factors:
        users, items, implicit = self.users, self.items, self.implicit
        z = users.side.vectors.copy()
        for shard in range(self.schedule.stream.n_shards):
            self._add_sums(shard, z)
        item_table = Embedding(
            items.by_code(items.side.vectors),
            items.by_code(items.side.scalars["bias"]),
            looked=items.by_code(implicit.y),
            rated=items.by_code(implicit.x) if len(implicit.x) else None,
        )
        return Factors(
            self.summary.scale, users.embedding(z, True), item_table, self.link, self._times()
        )

    def _add_sums(self, shard: int, z: Floats) -> None:
        """Add one shard's part of each user's implicit sums to z."""
        sets = self.implicit.sets
        starts, entries = _shard_of(sets.starts, shard, len(z))
        rows = starts, sets.items[entries].view(np.int32), sets.norms.repeat(np.diff(starts))
        add_rows(width_of(z), rows, self.implicit.y, z)

    def _times(self) -> TimeEffects:
        return TimeEffects()


class AsymmetricTrainer(SVDPlusPlusTrainer):
    has_p = False

    def __init__(
        self,
        settings: SGDSettings,
        data: Dataset,
        rng: np.random.Generator,
        implicit: SetKind,
        leave_out: bool,
    ) -> None:
        super().__init__(settings, data, rng, implicit)
        y, weights = self.implicit.y, np.zeros(len(self.schedule.stream.items), np.float32)
        self.implicit = self.implicit._replace(
            x=aligned_zeros(*y.shape), weights=weights, leave_out=bool(leave_out)
        )
        self.users.side.vectors[:] = 0

    def _add_sums(self, shard: int, z: Floats) -> None:
        super()._add_sums(shard, z)
        stream, users, items = self.schedule.stream, self.users.side, self.items.side
        starts, entries = _shard_of(stream.starts, shard, len(z))
        rated, sizes = stream.items[entries].view(np.int32), np.diff(starts)
        weights = (stream.values[entries] - self.link.offset) / np.float32(self.link.slope)
        weights -= users.scalars["bias"].repeat(sizes) + items.scalars["bias"][rated]
        weights *= users.scalars["norm"].repeat(sizes)
        add_rows(width_of(z), (starts, rated, weights), self.implicit.x, z)


class _SideState:
    """The users' parameters or the items', in the schedule's order, with their penalties."""

    def __init__(self, slots: Offsets, size: int, counts: Offsets, settings: SGDSettings) -> None:
        self.slots, self.counts = slots, np.zeros(size, np.float32)
        self.counts[slots] = counts
        terms = aligned_zeros(size * SCALARS.itemsize // 4).view(SCALARS)
        self.side = SideParameters(aligned_zeros(size, padded(settings.n_factors)), terms)
        self.side.scalars["norm"] = 1 / np.sqrt(self.counts.clip(min=1))
        self.penalty, self.bias_penalty = settings.penalties(self.counts.clip(min=1))

    def initialise(self, level: float, settings: SGDSettings, rng: np.random.Generator) -> None:
        """Set the factors to uniform noise around `level`. Rows without ratings stay at zero."""
        rated = self.slots[self.counts[self.slots] > 0]
        noise = rng.random((len(rated), settings.n_factors), np.float32)
        noise -= 0.5
        noise *= settings.init_scale * 12**0.5
        self.side.vectors[rated, : settings.n_factors] = noise + np.float32(level)

    def set_rates(self, rate: float, bias_rate: float) -> None:
        self.side.scalars["decay"] = (1 - rate * self.penalty).clip(min=0)
        self.side.scalars["bias_decay"] = (1 - bias_rate * self.bias_penalty).clip(min=0)

    def by_code(self, rows: Floats) -> Floats:
        """A copy in the order of the codes, with a last row of zeros."""
        table = np.zeros((len(self.slots) + 1, *rows.shape[1:]), np.float32)
        np.take(rows, self.slots, axis=0, out=table[:-1], mode="clip")
        return table

    def embedding(self, vectors: Floats, centred: bool) -> Embedding:
        vectors = self.by_code(vectors)
        if not centred:  # a zero vector would predict 0, so cold rows get the typical one
            counts = self.by_code(self.counts)
            vectors[counts == 0] = counts @ vectors / counts.sum()
        return Embedding(vectors, self.by_code(self.side.scalars["bias"]))


def _shard_of(starts: Offsets, shard: int, n_users: int) -> tuple[Offsets, slice]:
    """Where each user starts within one shard's entries, and where those entries are."""
    own = starts[shard * n_users : (shard + 1) * n_users + 1]
    return own - own[0], slice(own[0], own[-1])


def _batch_sums(n_shards: int, batch_size: int, width: int) -> BatchSums:
    return BatchSums(
        parts=aligned_zeros(n_shards * batch_size, width),
        part_gains=aligned_zeros(n_shards, batch_size),
        sums=aligned_zeros(batch_size, width),
        changes=aligned_zeros(batch_size, width),
        vectors=aligned_zeros(batch_size, width),
        scalars=aligned_zeros(batch_size * SUM_SCALARS.itemsize // 4).view(SUM_SCALARS),
    )


def _link_without_mean(summary: Summary) -> Link:
    """The link of a model without biases, whose factors must reproduce the mean rating too.

    The ratings are scaled so that their mean is at most _MAX_LEVEL. On a scale far from zero that
    would shrink their differences to nothing, so such a scale is shifted instead.
    """
    if abs(summary.mean) > _FAR_FROM_ZERO * summary.spread:
        offset = summary.mean - math.copysign(_MAX_LEVEL * summary.spread, summary.mean)
        return Link(offset, summary.spread)
    return Link(0.0, max(summary.spread, abs(summary.mean) / _MAX_LEVEL))


def check_loss(loss: float) -> None:
    """Raise DivergenceError if a loss is huge or NaN."""
    if not loss < _DIVERGED:
        raise DivergenceError("Training diverged.")
