"""A denoising autoencoder over each user's ratings. The dual encodes each item's."""

from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from svdstack.arrays import Floats, Indices, Offsets
from svdstack.data.interactions import Dataset, summarise
from svdstack.data.sparse_rows import implicit_matrix, user_rows
from svdstack.kernels import sparse_layers as network
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import aligned_zeros, padded, width_of
from svdstack.models.estimator import Estimator, Trainer
from svdstack.models.parameters import (
    Count,
    FactorCount,
    NonNegative,
    Positive,
    Range,
    Share,
    Uniform,
    with_settings,
)
from svdstack.models.svd.estimators import baseline
from svdstack.models.svd.factors import Factors
from svdstack.models.svd.trainers import check_loss

_STEPS_PER_EPOCH = 8
_ADAM_COST = 8  # a row's step takes about as long as this many of its ratings
_DECODER_RATE = 0.2  # of the learning rate: its inputs are dense, where the encoder's are sparse


@with_settings
class Autoencoder(Estimator):
    """b_ui + v_i·tanh(b + |R(u)|^-½ Σ (r_uj − b_uj) x_j + |N(u)|^-½ Σ y_j), trained with Adam.

    Each step hides some of a user's ratings from the encoder, and learns to predict those.
    """

    n_factors: FactorCount = 256
    """Hidden units."""
    n_epochs: Count = 40
    learning_rate: Positive = 0.012
    """It falls linearly to zero."""
    reg: NonNegative = 5.0
    """The L2 penalty on x and y, against the sum of squared errors."""
    decoder_reg: NonNegative = 35.0
    hidden_share: Share = 0.5

    version: ClassVar[int] = 2
    reads_history: ClassVar[bool] = True
    purpose = "A denoising autoencoder, which errs differently from factor models."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return _Trainer(self, data, rng)

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return {"reg": Uniform(3, 40, log=True), "decoder_reg": Uniform(15, 200, log=True)}

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        if self.dual:
            n_users, n_items = n_items, n_users
        return 60 * n_ratings + 4 * padded(self.n_factors) * (2 * n_users + 13 * n_items)


class _Entries(NamedTuple):
    """A sparse matrix with a row for each user."""

    starts: Offsets
    items: Indices
    values: Floats

    def of(self, users: Offsets) -> "_Entries":
        sizes = self.starts[users + 1] - self.starts[users]
        starts = np.concatenate([[0], sizes.cumsum()])
        at = np.arange(starts[-1]) + np.repeat(self.starts[users] - starts[:-1], sizes)
        return _Entries(starts, self.items[at], self.values[at])

    def where(self, keep: np.ndarray) -> "_Entries":
        at = np.flatnonzero(keep)
        return _Entries(np.searchsorted(at, self.starts), self.items[at], self.values[at])

    def as_input(self, counts: Offsets) -> "_Entries":
        """Scaled to stand for the sum over all of a user's `counts` ratings, times counts^-½."""
        sizes = np.diff(self.starts)
        scales = (np.sqrt(counts) / sizes.clip(min=1)).astype(np.float32)
        return self._replace(values=self.values * np.repeat(scales, sizes))


class _Weights:
    def __init__(self, n_rows: int, width: int, penalty: float) -> None:
        self.values, self.pulls, *self.moments = (aligned_zeros(n_rows, width) for _ in range(4))
        self.penalty = np.float32(penalty)

    def step(self, rate: float, first_row: int, end_row: int) -> None:
        values, pulls, first, second = (
            a[first_row:end_row].reshape(-1) for a in (self.values, self.pulls, *self.moments)
        )
        network.adam_step(values, pulls, first, second, np.float32(rate), self.penalty)


class _Pass(NamedTuple):
    """Some of a step's users, taken forward through the network and back to the hidden layer."""

    shown: _Entries
    looked: _Entries
    errors: _Entries
    hidden: Floats
    back: Floats


class _Trainer:
    """Threads share a step's users, then the weights' rows, so every sum keeps its order."""

    def __init__(self, settings: Autoencoder, data: Dataset, rng: np.random.Generator) -> None:
        self.settings, self.rng, self.steps = settings, rng, 0
        self.base = data.derived(baseline)
        rows, looked = data.derived(user_rows), data.derived(implicit_matrix)
        residuals = data.ratings.values - self.base.estimate(data.ratings.pairs)
        self.rated = _Entries(
            rows.starts,
            rows.items,
            residuals[rows.positions] / np.float32(data.derived(summarise).spread),
        )
        self.looked = _Entries(
            looked.indptr.astype(np.int64), looked.indices.astype(np.uint32), looked.data
        )
        self.counts = np.diff(rows.starts)

        shape = data.n_items + 1, padded(settings.n_factors)
        share = settings.hidden_share / _STEPS_PER_EPOCH  # of the loss, that one step sees
        self.x, self.y = (_Weights(*shape, settings.reg * share) for _ in range(2))
        self.v, self.b = _Weights(*shape, settings.decoder_reg * share), _Weights(1, shape[1], 0)
        known = np.unique(rows.items)
        self.v.values[known, : settings.n_factors] = rng.normal(
            0, 0.02, (len(known), settings.n_factors)
        )
        self.width = width_of(self.v.values)
        work = np.bincount(rows.items, minlength=shape[0]) + _ADAM_COST * _STEPS_PER_EPOCH
        self.work_before = np.concatenate([[0], work.cumsum()])

    def advance(self, threads: Threads) -> None:
        batches = np.array_split(self.rng.permutation(len(self.counts)), _STEPS_PER_EPOCH)
        loss = sum(self._step(users, threads) for users in batches) / len(self.rated.values)
        check_loss(loss)

    def snapshot(self) -> Factors:
        users = replace(
            self.base.users, vectors=self._encode(self.rated.as_input(self.counts), self.looked)
        )
        return replace(
            self.base, users=users, items=replace(self.base.items, vectors=self.v.values.copy())
        )

    def _encode(self, rated: _Entries, looked: _Entries) -> Floats:
        hidden = aligned_zeros(len(rated.starts) - 1, self.b.values.shape[1])
        hidden += self.b.values
        network.add_rows(self.width, *rated, self.x.values, hidden)
        network.add_rows(self.width, *looked, self.y.values, hidden)
        hidden[:, self.settings.n_factors :] = 0  # the padding
        return np.tanh(hidden, out=hidden)

    def _step(self, users: Offsets, threads: Threads) -> float:
        settings, before = self.settings, np.concatenate([[0], self.counts[users].cumsum()])
        hide = self.rng.random(before[-1], np.float32) < settings.hidden_share
        rate = settings.learning_rate * (1 - self.steps / (settings.n_epochs * _STEPS_PER_EPOCH))

        def through(thread: int, n_threads: int) -> _Pass:
            first, end = _even_part(before, thread, n_threads)
            return self._pass(users[first:end], hide[before[first] : before[end]])

        passes = threads.share(through)
        threads.share(self._learn, passes, rate)
        self.b.pulls[0] = np.concatenate([each.back for each in passes]).sum(axis=0)
        self.b.step(rate, 0, 1)
        self.steps += 1
        return sum(float(each.errors.values @ each.errors.values) for each in passes)

    def _pass(self, users: Offsets, hide: np.ndarray) -> _Pass:
        rated, looked = self.rated.of(users), self.looked.of(users)
        shown, errors = rated.where(~hide).as_input(self.counts[users]), rated.where(hide)
        hidden = self._encode(shown, looked)
        back = aligned_zeros(*hidden.shape)
        network.decode(self.width, *errors, hidden, self.v.values, back)
        back *= 1 - hidden * hidden
        return _Pass(shown, looked, errors, hidden, back)

    def _learn(self, thread: int, n_threads: int, passes: list[_Pass], rate: float) -> None:
        rows = _even_part(self.work_before, thread, n_threads)
        for weights, own_rate, sources in (
            (self.x, rate, [(each.shown, each.back) for each in passes]),
            (self.y, rate, [(each.looked, each.back) for each in passes]),
            (self.v, rate * _DECODER_RATE, [(each.errors, each.hidden) for each in passes]),
        ):
            for entries, vectors in sources:
                network.spread_rows(self.width, *entries, weights.pulls, vectors, rows)
            weights.step(own_rate, *rows)


def _even_part(before: Offsets, part: int, n_parts: int) -> tuple[int, int]:
    """The range of rows that is one of equal parts of the work, given the work before each row."""
    cuts = np.searchsorted(before, before[-1] * np.arange(n_parts) // n_parts)
    return int(cuts[part]), int(cuts[part + 1]) if part + 1 < n_parts else len(before) - 1
