"""A denoising autoencoder over each user's ratings. The dual encodes each item's."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from svdstack.arrays import Floats, Mask, Offsets
from svdstack.data.interactions import Dataset, summarise
from svdstack.data.sparse_rows import SparseRows, implicit_sets
from svdstack.kernels import sparse_layers
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import aligned_zeros, padded, width_of
from svdstack.models.estimator import RatingEstimator, Trainer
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
_ADAM_COST = 8  # Adam's step on an item's row takes about as long as this many ratings
_DECODER_RATE = 0.2  # of the learning rate: its inputs are dense, where the encoder's are sparse


@with_settings
class Autoencoder(RatingEstimator):
    """A denoising autoencoder over each user's ratings. The dual encodes each item's.

        r̂_ui = b_ui + v_i·tanh(b + |R(u)|^-½ Σ (r_uj − b_uj) x_j + |N(u)|^-½ Σ y_j)

    b_ui is a baseline of biases. The first sum is over R(u), the items that u has rated, and the
    second over N(u), which adds their items in `history`. Each step of Adam hides some of a user's
    ratings from the encoder, and learns to predict those.

    Source: after Sedhain, Menon, Sanner and Xie, 2015, "AutoRec: autoencoders meet collaborative
    filtering".

    Settings:
        n_factors: The number of hidden units.
        learning_rate: Adam's first step size. It falls linearly to zero.
        reg: The L2 penalty on x and y, against the sum of squared errors.
        decoder_reg: The same for v.
        hidden_share: The share of the ratings that a step hides from the encoder.
    """

    n_factors: FactorCount = 256
    n_epochs: Count = 40
    learning_rate: Positive = 0.012
    reg: NonNegative = 5.0
    decoder_reg: NonNegative = 35.0
    hidden_share: Share = 0.5

    version: ClassVar[int] = 3
    reads_history: ClassVar[bool] = True
    purpose = "A denoising autoencoder, which errs differently from factor models."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return AutoencoderTrainer(self, data, rng)

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return {"reg": Uniform(3, 40, log=True), "decoder_reg": Uniform(15, 200, log=True)}

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        if self.dual:
            n_users, n_items = n_items, n_users
        return 60 * n_ratings + 4 * padded(self.n_factors) * (2 * n_users + 13 * n_items)


class AutoencoderTrainer:
    """Threads divide a step's users and then the weights' rows, so every sum keeps its order."""

    def __init__(self, settings: Autoencoder, data: Dataset, rng: np.random.Generator) -> None:
        self.settings, self.rng, self.steps = settings, rng, 0
        self.base = data.derived(baseline)
        ratings, spread = data.ratings, np.float32(data.derived(summarise).spread)
        residuals = (ratings.values - self.base.estimate(ratings.pairs)) / spread
        self.rated = SparseRows.of_ratings(
            replace(ratings, values=residuals), data.n_users + 1, data.n_items + 1
        )
        self.looked, self.counts = data.derived(implicit_sets), self.rated.sizes

        shape = data.n_items + 1, padded(settings.n_factors)
        share = settings.hidden_share / _STEPS_PER_EPOCH  # of the loss, that one step sees
        self.x, self.y = (_Weights(*shape, settings.reg * share) for _ in range(2))
        self.v, self.b = _Weights(*shape, settings.decoder_reg * share), _Weights(1, shape[1], 0)
        item_counts = np.bincount(self.rated.columns, minlength=shape[0])
        known = np.flatnonzero(item_counts)
        self.v.values[known, : settings.n_factors] = rng.normal(
            0, 0.02, (len(known), settings.n_factors)
        )
        self.width = width_of(self.v.values)
        work = item_counts + _ADAM_COST * _STEPS_PER_EPOCH
        self.work_before = np.concatenate([[0], work.cumsum()])

    def advance(self, threads: Threads) -> None:
        batches = np.array_split(self.rng.permutation(len(self.counts)), _STEPS_PER_EPOCH)
        loss = sum(self._step(users, threads) for users in batches) / len(self.rated.values)
        check_loss(loss)

    def snapshot(self) -> Factors:
        hidden = self._encode(_as_input(self.rated, self.counts), self.looked)
        users = replace(self.base.users, vectors=hidden)
        items = replace(self.base.items, vectors=self.v.values.copy())
        return replace(self.base, users=users, items=items)

    def _encode(self, rated: SparseRows, looked: SparseRows) -> Floats:
        hidden = aligned_zeros(len(rated), self.b.values.shape[1])
        hidden += self.b.values
        sparse_layers.add_rows(self.width, rated.arrays, self.x.values, hidden)
        sparse_layers.add_rows(self.width, looked.arrays, self.y.values, hidden)
        hidden[:, self.settings.n_factors :] = 0  # the padding
        return np.tanh(hidden, out=hidden)

    def _step(self, users: Offsets, threads: Threads) -> float:
        """One step of Adam on these users. Returns the squared error of their hidden ratings."""
        settings, before = self.settings, np.concatenate([[0], self.counts[users].cumsum()])
        hide = self.rng.random(before[-1], np.float32) < settings.hidden_share
        rate = settings.learning_rate * (1 - self.steps / (settings.n_epochs * _STEPS_PER_EPOCH))

        def through(thread: int, n_threads: int) -> _Pass:
            first, end = _even_part(before, thread, n_threads)
            return self._pass(users[first:end], hide[before[first] : before[end]])

        passes = threads.share(through)
        threads.share(self._learn, passes, rate)
        self.b.descents[0] = np.concatenate([each.back for each in passes]).sum(axis=0)
        self.b.step(rate, 0, 1)
        self.steps += 1
        return sum(float(each.errors.values @ each.errors.values) for each in passes)

    def _pass(self, users: Offsets, hide: Mask) -> _Pass:
        rated, looked = self.rated.take(users), self.looked.take(users)
        shown, errors = _as_input(rated.where(~hide), self.counts[users]), rated.where(hide)
        hidden = self._encode(shown, looked)
        back = aligned_zeros(*hidden.shape)
        sparse_layers.decode(self.width, errors.arrays, hidden, self.v.values, back)
        back *= 1 - hidden * hidden
        return _Pass(shown, looked, errors, hidden, back)

    def _learn(self, thread: int, n_threads: int, passes: list[_Pass], rate: float) -> None:
        """Sum the gradients of this thread's rows of x, y and v, and step them."""
        rows = _even_part(self.work_before, thread, n_threads)
        for weights, own_rate, sources in (
            (self.x, rate, [(each.shown, each.back) for each in passes]),
            (self.y, rate, [(each.looked, each.back) for each in passes]),
            (self.v, rate * _DECODER_RATE, [(each.errors, each.hidden) for each in passes]),
        ):
            for entries, vectors in sources:
                sparse_layers.spread_rows(
                    self.width, entries.arrays, weights.descents, vectors, rows
                )
            weights.step(own_rate, *rows)


class _Weights:
    """A table of weights, with minus their gradients and Adam's two moments."""

    def __init__(self, n_rows: int, width: int, penalty: float) -> None:
        self.values, self.descents, *self.moments = (aligned_zeros(n_rows, width) for _ in range(4))
        self.penalty = np.float32(penalty)

    def step(self, rate: float, first_row: int, end_row: int) -> None:
        values, descents, first, second = (
            a[first_row:end_row].reshape(-1) for a in (self.values, self.descents, *self.moments)
        )
        sparse_layers.adam_step(values, descents, first, second, np.float32(rate), self.penalty)


class _Pass(NamedTuple):
    """The forward and backward pass of one thread's users."""

    shown: SparseRows
    looked: SparseRows
    errors: SparseRows
    """The errors on the hidden ratings."""
    hidden: Floats
    back: Floats
    """Minus the gradient at the hidden layer's input."""


def _as_input(shown: SparseRows, counts: Offsets) -> SparseRows:
    """Scale each row to stand for the sum over all the user's `counts` ratings, times counts^-½."""
    return shown.scaled((np.sqrt(counts) / shown.sizes.clip(min=1)).astype(np.float32))


def _even_part(before: Offsets, part: int, n_parts: int) -> tuple[int, int]:
    """Divide rows into ranges of equal work, given the work before each row, and return one."""
    cuts = np.searchsorted(before, before[-1] * np.arange(n_parts) // n_parts)
    return int(cuts[part]), int(cuts[part + 1]) if part + 1 < n_parts else len(before) - 1
