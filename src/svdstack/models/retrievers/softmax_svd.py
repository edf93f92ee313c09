"""SVD++'s implicit half, trained to rank: a user is the sum of their items' vectors."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset
from svdstack.data.sparse_rows import SparseRows
from svdstack.kernels import sparse_layers as kernels
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import aligned_zeros, padded, width_of
from svdstack.models.parameters import (
    Choice,
    Count,
    FactorCount,
    Range,
    Share,
    Uniform,
    with_settings,
)
from svdstack.models.retrievers.base import RetrievalEstimator, RetrieverTrainer, by_item, by_user
from svdstack.models.retrievers.scoring import ItemVectors, SummedVectors

_TUNED_ROWS = 250_000
_BATCH = 256  # users who share their negatives


@with_settings
class SoftmaxSVD(RetrievalEstimator):
    """The implicit half of SVD++, trained to rank by a sampled softmax.

    The score of item i is the cosine between q_i and Σ_j h_j y_j, over the history's items j. Each
    epoch hides a part of every history. The rest must pick each hidden item out from those that
    the user lacks, by a softmax whose sum is estimated from sampled negatives.

    Source: the model of Koren (2008), Factorization Meets the Neighborhood, with the loss of Wu et
    al. (2024), On the Effectiveness of Sampled Softmax Loss for Item Recommendation.

    Settings:
        n_factors: The length of the vectors q_i and y_j.
        n_epochs: Passes over the users.
        learning_rate: Adagrad's step size.
        temperature: The softmax divides the cosines by this.
        hidden: The share of each history that is hidden in an epoch.
        n_negatives: Items that are sampled as negatives for each batch of users.
        tied: Whether y_j is q_j.
    """

    n_factors: FactorCount = 128
    n_epochs: Count = 30
    learning_rate: Annotated[float, Field(gt=0, le=10)] = 0.5
    temperature: Annotated[float, Field(ge=0.03, le=10)] = 0.1
    hidden: Share = 0.5
    n_negatives: Count = 512
    tied: bool = False

    purpose = "SVD++'s implicit half under a ranking loss: strong on given pairs."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> RetrieverTrainer:
        return _Trainer(self, data, rng)

    def is_slow(self, data: Dataset) -> bool:
        return len(data.ratings) > _TUNED_ROWS

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "learning_rate": Uniform(0.1, 1.5, log=True),
            "temperature": Uniform(0.05, 0.3, log=True),
            "hidden": Uniform(0.2, 0.8),
            "tied": Choice((False, True)),
        }

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        tables = 20 * padded(self.n_factors) * n_items
        return super().memory(n_ratings, n_users, n_items) + tables


class _UnitVectors:
    """Vectors of length 1, and what Adagrad remembers of each."""

    def __init__(self, vectors: Floats, rate: float) -> None:
        self.vectors, self.rate = aligned_zeros(*vectors.shape), np.float32(rate)
        self.vectors[:] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        self.squares = np.zeros(len(vectors), np.float32)

    def ascend(self, rows: SparseRows, gradients: Floats) -> None:
        state = self.rate, self.vectors, self.squares
        kernels.adagrad_on_sphere(width_of(gradients), rows.arrays, gradients, *state)


class _Trainer:
    """Works on one thread, since each batch depends on the one before."""

    def __init__(self, settings: SoftmaxSVD, data: Dataset, rng: np.random.Generator) -> None:
        self.settings, self.rng, self.weights = settings, rng, settings.history_weights(data)
        self.rows, self.is_known = by_user(data), by_item(data).sizes > 0
        self.known = np.flatnonzero(self.is_known).astype(np.int32)
        self.slots = np.full(data.n_items, -1, np.int32)
        start = np.zeros((data.n_items, padded(settings.n_factors)), np.float32)
        start[:, : settings.n_factors] = rng.standard_normal((len(start), settings.n_factors), "f")
        self.outputs = _UnitVectors(start, settings.learning_rate)
        self.inputs = self.outputs if settings.tied else _UnitVectors(start, settings.learning_rate)

    def advance(self, threads: Threads) -> None:
        users = self.rng.permutation(np.flatnonzero(self.rows.sizes > 1))
        n_negatives = min(self.settings.n_negatives, len(self.known))
        for first in range(0, len(users), _BATCH):
            batch = self.rows.take(users[first : first + _BATCH])
            is_hidden = self.rng.random(len(batch.columns), np.float32) < self.settings.hidden
            self.step(batch, is_hidden, self.rng.choice(self.known, n_negatives, replace=False))

    def step(
        self, batch: SparseRows, is_hidden: NDArray[np.bool_], negatives: NDArray[np.int32]
    ) -> None:
        inputs = batch.where(~is_hidden)
        targets = batch.where(is_hidden & np.repeat(inputs.sizes > 0, batch.sizes))
        outputs, sharpness = self.outputs.vectors, np.float32(1 / self.settings.temperature)
        width, against = width_of(outputs), outputs[negatives]
        users, on_users = np.empty((2, len(batch), outputs.shape[1]), np.float32)
        lengths, pushes = np.empty((2, len(batch)), np.float32)
        pulls = replace(targets, values=np.empty_like(targets.values))

        kernels.sum_inputs(width, inputs.arrays, self.inputs.vectors, users, lengths)
        odds = users @ (sharpness * against).T
        odds += np.float32(np.log(len(self.known) / len(negatives))) - sharpness
        np.exp(odds, out=odds)
        self.slots[negatives] = np.arange(len(negatives))
        kernels.mask_own_items(batch.arrays, self.slots, odds)
        self.slots[negatives] = -1
        problem = targets.arrays, outputs, users, odds.sum(axis=1), sharpness
        kernels.target_gradients(width, *problem, pulls.values, on_users, pushes)
        odds *= -pushes[:, None]
        on_users += odds @ against
        on_users -= users * np.einsum("ij,ij->i", users, on_users)[:, None]

        each = SparseRows.of_table(
            negatives[:, None], np.ones((len(against), 1), "f"), len(outputs)
        )
        self.outputs.ascend(each, odds.T @ users)
        self.outputs.ascend(pulls, users)
        self.inputs.ascend(inputs, on_users / lengths[:, None])

    def snapshot(self) -> SummedVectors:
        n_items, is_known = len(self.is_known), self.is_known[:, None]
        items, links = (
            ItemVectors(self.outputs.vectors * is_known),
            SparseRows.empty(n_items, n_items),
        )
        inputs = self.inputs.vectors * is_known
        return SummedVectors(self.weights, links, items, inputs, unit_length=True)
