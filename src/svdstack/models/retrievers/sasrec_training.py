"""SASRec's training. This is the only module that imports PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from svdstack.arrays import Codes, Floats, Offsets
from svdstack.data.candidates import ItemFilter
from svdstack.data.interactions import Dataset
from svdstack.data.queries import Histories, Queries
from svdstack.data.runs import ranges_from
from svdstack.data.stored import LARGEST_WEIGHT
from svdstack.errors import DivergenceError
from svdstack.kernels.threads import Threads
from svdstack.models.retrievers.base import by_item, sequences
from svdstack.models.retrievers.next_step import (
    centred,
    sampled_negatives,
    training_steps,
    users_come_back,
)
from svdstack.models.retrievers.sasrec import FittedSASRec, Layer, SASRec, layer_shapes

_SHARD = 1024  # steps in each half of a batch. Two threads can take one each.
_FEWEST_BATCHES = 16  # in an epoch, so that small data gets enough updates
_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.2, 100, 2000  # of the histories
_JUDGED = 100  # items of each held-out history's list
_MASKED = -1e4  # a logit whose exponential is 0

Weights = dict[str, Tensor]


class Network:
    """The transformer. It draws from no generator of PyTorch's, since a process's fits share it."""

    def __init__(self, settings: SASRec, n_items: int, rng: np.random.Generator) -> None:
        self.settings, width = settings, settings.n_factors
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        start = {
            "items": rng.normal(0, 0.02, (n_items, width)),
            "final": np.array([np.ones(width), np.zeros(width)]),
        }
        for n in range(settings.n_layers):
            for name, shape in layer_shapes(width, settings.n_heads, settings.window).items():
                start[f"{n}.{name}"] = np.vstack(
                    [rng.normal(0, 0.5 * shape[0] ** -0.5, shape)[1:], np.zeros(shape[1])]
                )
            fades = -settings.recency * np.log1p(np.arange(settings.window))
            start[f"{n}.distances"] = np.tile(fades, (settings.n_heads, 1))
        self.weights = {
            name: self.tensor(values.astype(np.float32)).requires_grad_()
            for name, values in start.items()
        }

    def tensor(self, array: NDArray[np.generic]) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def outputs(self, x: Tensor, rng: np.random.Generator | None = None) -> Tensor:
        """For inputs x[history, step, factor], the earliest step first. `rng` is for dropout."""
        (n, length, width), weights, rate = x.shape, self.weights, self.settings.dropout
        apart = self.tensor(np.arange(length)[:, None] - np.arange(length))

        def dropped(x: Tensor) -> Tensor:
            if rng is None or not rate:
                return x
            draws, limit = np.frombuffer(rng.bytes(x.numel()), np.uint8), round(256 * rate)
            factors = (draws >= limit) * np.float32(256 / (256 - limit))
            return x * self.tensor(factors).view(x.shape)

        def affine(x: Tensor, name: str) -> Tensor:
            return torch.addmm(weights[name][-1], x, weights[name][:-1])

        x = dropped(x.reshape(-1, width) * width**0.5)
        for layer in range(self.settings.n_layers):
            parts = affine(functional.layer_norm(x, (width,)), f"{layer}.projections")
            parts = parts.view(n, length, 3, self.settings.n_heads, -1)
            asking, keys, values = parts.permute(2, 0, 3, 1, 4)
            biases = weights[f"{layer}.distances"].index_select(1, apart.clamp(min=0).flatten())
            biases = biases.view(-1, length, length).masked_fill(apart < 0, _MASKED)
            logits = torch.add(biases, asking @ keys.mT, alpha=keys.shape[-1] ** -0.5)
            mixed = (logits.softmax(-1) @ values).transpose(1, 2).reshape(-1, width)
            x = x + dropped(affine(mixed, f"{layer}.merge"))
            wide = affine(functional.layer_norm(x, (width,)), f"{layer}.widen").relu()
            x = x + dropped(affine(wide, f"{layer}.narrow"))
        return functional.layer_norm(x, (width,), *weights["final"]).view(n, length, width)

    def fitted(self, weights: Weights, is_known: NDArray[np.bool_]) -> FittedSASRec:
        arrays = {name: one.detach().cpu().numpy().copy() for name, one in weights.items()}
        if not all(np.abs(one).max() < LARGEST_WEIGHT / 100 for one in arrays.values()):
            raise DivergenceError
        layers = tuple(
            Layer(**{name: arrays[f"{n}.{name}"] for name in layer_shapes(0, 0, 0)})
            for n in range(self.settings.n_layers)
        )
        inputs = arrays["items"] * np.float32(self.settings.n_factors**0.5)
        return FittedSASRec(centred(arrays["items"], is_known), inputs, layers, arrays["final"])


class _Shard(NamedTuple):
    """Windows of like length, and what is drawn for them."""

    windows: Offsets
    negatives: Codes
    log_chances: Floats
    rng: np.random.Generator


class Trainer:
    """Cuts the histories into windows, from their ends, and learns every step of each at once."""

    def __init__(self, settings: SASRec, data: Dataset, rng: np.random.Generator) -> None:
        self.settings, self.rng, self.is_known = settings, rng, by_item(data).sizes > 0
        self.steps, self.holdout = data.derived(training_steps), _Holdout(data, rng)
        self.negatives = sampled_negatives(data, settings.n_negatives, rng)

        firsts, ends = self.steps.starts[:-1].copy(), self.steps.starts[1:]
        firsts[self.holdout.queries.users] += 1
        n_windows = -(-(ends - firsts - 1).clip(min=0) // settings.window)
        numbers = ranges_from(np.zeros_like(n_windows), n_windows)
        latest = np.repeat(firsts, n_windows) + settings.window * numbers
        self.earliest = np.minimum(latest + settings.window, np.repeat(ends - 1, n_windows))
        self.lengths = self.earliest - latest

        with _one_thread():
            self.network = Network(settings, data.n_items, rng)
            weights = self.network.weights
            self.average = {name: one.detach().clone() for name, one in weights.items()}
        self.optimiser = torch.optim.Adam(
            weights.values(), settings.learning_rate, betas=(0.9, 0.98), fused=True
        )
        self.n_updates, self.highest, self.stale = 0, -np.inf, 0

    def advance(self, threads: Threads) -> None:
        """Does nothing once the holdout has stopped gaining."""
        if self.stale >= self.settings.n_iter_no_change:
            return
        with _one_thread():
            batches = self._batches()
            for at in self.rng.permutation(len(batches)):
                self._update(batches[at], threads, len(batches))
            fitted = self.network.fitted(self.average, self.is_known)
        score, self.stale = self.holdout.score(fitted), self.stale + 1
        if score >= self.highest:
            self.best, self.highest, self.stale = fitted, score, 0

    def snapshot(self) -> FittedSASRec:
        return self.best

    def _batches(self) -> list[list[Offsets]]:
        """Each is two shards, or the last one. A shard's windows are of like length."""
        order = np.lexsort((self.rng.random(len(self.lengths)), self.lengths))
        totals = self.lengths[order].cumsum()
        size = np.clip(totals[-1] // (2 * _FEWEST_BATCHES), 1, _SHARD)
        shards = np.split(order, 1 + np.flatnonzero(np.diff((totals - 1) // size)))
        shards = [shards[at] for at in self.rng.permutation(len(shards))]
        return [shards[first : first + 2] for first in range(0, len(shards), 2)]

    def _update(self, batch: list[Offsets], threads: Threads, n_batches: int) -> None:
        weights = list(self.network.weights.values())
        shards = [_Shard(some, *next(self.negatives), *self.rng.spawn(1)) for some in batch]

        def gradients(shard: _Shard) -> tuple[Tensor, ...]:
            with _one_thread():
                return tuple(torch.autograd.grad(self.loss(shard), weights))

        found = list((threads.map if threads.size > 1 else map)(gradients, shards))
        for weight, first, *others in zip(weights, *found, strict=True):
            weight.grad = sum(others, first)
        self.optimiser.step()
        self.n_updates += 1
        share = max(1 / n_batches, 9 / (8 + self.n_updates))  # It spans about the last epoch.
        for mean, weight in zip(self.average.values(), weights, strict=True):
            mean.lerp_(weight.detach(), share)

    def loss(self, shard: _Shard) -> Tensor:
        """The mean of log(1 + the negatives' odds / the target's), over the windows' targets."""
        tensor, lengths = self.network.tensor, self.lengths[shard.windows]
        n, length = len(lengths), int(lengths.max())
        places = np.arange(length)
        at, is_real = self.earliest[shard.windows, None] - places, places < lengths[:, None]
        inputs = self.steps.items.take(np.where(is_real, at, -1).ravel())
        targets = self.steps.items.take(np.where(is_real, at - 1, -1).ravel())
        of_input, of_target = (np.repeat(np.arange(at.size), r.sizes) for r in (inputs, targets))

        codes = inputs.columns, targets.columns, shard.negatives
        vectors = self.network.weights["items"].index_select(0, tensor(np.concatenate(codes)))
        given, wanted, against = vectors.split([len(part) for part in codes])
        given = given * tensor(inputs.sizes_to(-1)[of_input, None])
        x = given.new_zeros(at.size, given.shape[1]).index_add(0, tensor(of_input), given)
        outputs = self.network.outputs(x.view(n, length, -1), shard.rng).flatten(0, 1)

        slots = np.full(len(self.is_known), len(against))
        slots[shard.negatives] = np.arange(len(against))
        spared = np.zeros((at.size, len(against) + 1), bool)
        if not self.holdout.item_filter.allow_seen:
            seen_at = np.full((n, 1, len(against) + 1), length, np.int16)
            seen_at[of_input // length, 0, slots[inputs.columns]] = of_input % length
            spared = (seen_at <= places.astype(np.int16)[:, None]).reshape(spared.shape)
        spared[of_target, slots[targets.columns]] = True
        offsets = spared[:, :-1] * np.float32(_MASKED)
        offsets -= shard.log_chances
        logits = torch.addmm(tensor(offsets), outputs, against.T)

        rows = tensor(of_target)
        own = (outputs.index_select(0, rows) * wanted).sum(1)
        return functional.softplus(logits.logsumexp(1).index_select(0, rows) - own).mean()


class _Holdout:
    """The last steps of some histories. With too few histories there are none, and no stopping."""

    def __init__(self, data: Dataset, rng: np.random.Generator) -> None:
        steps, histories = data.derived(training_steps), data.derived(sequences)
        able = np.flatnonzero(np.diff(steps.starts) > 1)
        size = min(int(_HELD_OUT_SHARE * len(able)), _MOST_HELD_OUT)
        users = rng.choice(able, size if size >= _FEWEST_HELD_OUT else 0, replace=False)
        users = np.sort(users).astype(np.int32)
        before = histories.times[steps.items.starts[steps.starts[users] + 1]]
        self.queries = Queries(users, Histories(data.ratings, data.n_items), users, before)
        self.answers = steps.items.take(steps.starts[users])
        self.item_filter = ItemFilter(users_come_back(data))

    def score(self, fitted: FittedSASRec) -> float:
        """The discounted cumulative gain of their lists."""
        lists = fitted.top(self.queries, _JUDGED, self.item_filter).items
        hits = np.repeat(lists, self.answers.sizes, axis=0) == self.answers.columns[:, None]
        return float((hits.sum(axis=0) / np.log2(2 + np.arange(_JUDGED))).sum())


@contextmanager
def _one_thread() -> Iterator[None]:
    """Hold PyTorch to the calling thread, since its sums depend on the number of threads."""
    before = torch.get_num_threads()
    if before > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if before > 1:
            torch.set_num_threads(before)
