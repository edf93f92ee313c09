"""The trainers of the SVD family: their arrays, and the call of each epoch's kernel.

Ratings are divided by their standard deviation, so one set of defaults serves every scale.
"""

from __future__ import annotations

import math
from collections.abc import Callable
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
from svdstack.kernels.sgd import implicit_sums
from svdstack.kernels.sgd_schedule import (
    LOOKAHEAD,
    SCALARS,
    ImplicitFactors,
    SideParameters,
    StepConstants,
    TimeParameters,
)
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import LANES, aligned_zeros, padded, width_of
from svdstack.models.svd.factors import Embedding, Factors, Link
from svdstack.models.svd.schedule import Batching, SetKind, build_schedule, rating_counts
from svdstack.models.svd.time_effects import TimeEffects, time_terms

_KernelCall = tuple[Callable[..., None], tuple[object, ...]]
"""An epoch's kernel, and the arguments that it takes beyond those of `plain_epoch`."""

_DIVERGED = 1e4  # a mean squared error, in variances, from which no fit recovers
_MAX_LEVEL, _FAR_FROM_ZERO = 3.5, 10  # of the mean rating, in standard deviations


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

    batching = Batching(n_shards=8, ratings_per_batch=100_000)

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
            rows.set_rates(float(step.rate), float(step.bias_rate))
        batches = self.rng.permutation(self.schedule.n_batches)
        losses = np.zeros((stream.n_shards, LANES))
        kernel, extras = self._kernel()
        arguments = stream, batches, step, self.users.side, self.items.side, losses
        threads.run(kernel, stream.n_shards, *arguments, *extras)
        return float(losses.sum())

    def _kernel(self) -> _KernelCall:
        return sgd.plain_epoch, ()

    def _rate(self) -> float:
        decay = self.settings.lr_decay or math.pow(1 / 8, 1 / self.settings.n_epochs)
        return self.settings.learning_rate * decay**self.epoch

    def _step(self) -> StepConstants:
        numbers = (
            self.link.offset,
            1 / self.link.slope,
            *self.settings.rates(self._rate(), self.n_decays),
        )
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
    batching = Batching(n_shards=4, ratings_per_batch=2_000)

    def __init__(
        self,
        settings: SGDSettings,
        data: Dataset,
        rng: np.random.Generator,
        implicit: SetKind = "all",
        with_x: bool = False,
    ) -> None:
        super().__init__(settings, data, rng, implicit)
        stream = self.schedule.stream
        assert self.schedule.looked is not None
        n_items, width = self.items.side.vectors.shape
        batch_size = padded(np.diff(stream.groups[:: stream.n_shards]).max())
        n_weights = padded(np.diff(stream.cells[:: stream.n_shards]).max()) if with_x else 0
        self.implicit = ImplicitFactors(
            sets=self.schedule.looked,
            y=aligned_zeros(n_items, width),
            x=aligned_zeros(n_items if with_x else 0, width),
            decay_powers=np.ones_like(self.users.counts),
            parts=aligned_zeros(stream.n_shards * batch_size, width),
            part_gains=aligned_zeros(stream.n_shards, batch_size),
            weights=aligned_zeros(stream.n_shards, n_weights),
            sums=aligned_zeros(batch_size, width),
            changes=aligned_zeros(batch_size, width),
            gains=aligned_zeros(batch_size, 4),  # so that each group has whole cache lines
        )

    def _run_epoch(self, threads: Threads) -> float:
        np.power(self._step().implicit_decay, self.users.counts, out=self.implicit.decay_powers)
        return super()._run_epoch(threads)

    def _kernel(self) -> _KernelCall:
        return sgd.svdpp_epoch, (self.implicit, None)

    def _fitted(self) -> Factors:
        users, items, implicit = self.users, self.items, self.implicit
        z = users.side.vectors.copy()
        implicit_sums(self.schedule.stream, self._step(), users.side, items.side, implicit, z)
        item_table = Embedding(
            items.by_code(items.side.vectors),
            items.by_code(items.side.scalars["bias"]),
            looked=items.by_code(implicit.y),
            rated=items.by_code(implicit.x) if len(implicit.x) else None,
        )
        return Factors(
            self.summary.scale, users.embedding(z, True), item_table, self.link, self._times()
        )

    def _times(self) -> TimeEffects:
        return TimeEffects()


class AsymmetricTrainer(SVDPlusPlusTrainer):
    def __init__(
        self,
        settings: SGDSettings,
        data: Dataset,
        rng: np.random.Generator,
        implicit: SetKind,
        leave_out: bool,
    ) -> None:
        super().__init__(settings, data, rng, implicit, with_x=True)
        self.leave_out = bool(leave_out)
        self.users.side.vectors[:] = 0  # there is no p_u

    def _kernel(self) -> _KernelCall:
        return sgd.asvd_epoch, (self.implicit, self.leave_out)


class TimeTrainer(SVDPlusPlusTrainer):
    def __init__(
        self,
        settings: SGDSettings,
        data: Dataset,
        rng: np.random.Generator,
        rate: float,
        shrinkage: float,
    ) -> None:
        super().__init__(settings, data, rng)
        located, rows = data.derived(time_terms), self.schedule.rows
        assert rows is not None
        self.time_rate = rate
        self.terms = tuple(term for term, _, _ in located)
        self.ends = np.cumsum([0, *map(len, self.terms)])
        self.columns = np.zeros((len(rows) + LOOKAHEAD, len(located)), np.uint32)
        self.weights = np.empty((len(rows), len(located)), np.float32)
        counts = []
        for n, (term, at, weights) in enumerate(located):
            self.columns[: len(rows), n], self.weights[:, n] = at + self.ends[n], weights
            counts.append(np.bincount(at, minlength=len(term)))
        # Row by row into the stream's order, which misses the cache once and not for each term.
        self.columns[: len(rows)] = self.columns.take(rows, axis=0)
        self.weights = self.weights.take(rows, axis=0)
        sizes = np.concatenate([np.empty(0), *counts]).clip(min=1)
        self.time_penalty = (shrinkage / sizes).astype(np.float32)
        self.table = aligned_zeros(self.ends[-1], 2)

    def _kernel(self) -> _KernelCall:
        rate = np.float32(self._rate() * self.time_rate)
        np.maximum(1 - rate * self.time_penalty, 0, out=self.table[:, 1])
        effects = TimeParameters(self.columns, self.weights, self.table, rate)
        return sgd.svdpp_epoch, (self.implicit, effects)

    def _times(self) -> TimeEffects:
        return TimeEffects(self.terms, tuple(np.split(self.table[:, 0].copy(), self.ends[1:])[:-1]))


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
