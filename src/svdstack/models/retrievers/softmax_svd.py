"""SVD++'s implicit half, trained to rank: a user is the sum of their items' vectors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from svdstack.arrays import Codes, Floats, Offsets
from svdstack.data.interactions import Dataset
from svdstack.data.runs import ranges_from
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import (
    LARGEST_WEIGHT,
    Sizes,
    require,
    shaped,
    single_precision,
    stored,
    within,
)
from svdstack.ensemble.members import Retriever
from svdstack.kernels import sparse_layers as kernels
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import LANES, aligned_zeros, padded, width_of
from svdstack.models.parameters import (
    Choice,
    Count,
    FactorCount,
    Range,
    Share,
    Uniform,
    with_settings,
)
from svdstack.models.retrievers.base import (
    Exponent,
    RetrievalEstimator,
    RetrieverTrainer,
    by_item,
    by_user,
)
from svdstack.models.retrievers.next_step import (
    SoftmaxRetriever,
    Steps,
    centred,
    is_sparse,
    sampled_negatives,
    training_steps,
    users_come_back,
    why_no_next_step,
)
from svdstack.models.retrievers.scoring import ItemVectors, SummedVectors

_TUNED_ROWS = 250_000
_WIDEST_WINDOW = 10_000
_BATCH = 256  # users who share their negatives
NEXT_STEP: dict[str, Any] = {
    "next_step": True,
    "n_factors": 64,
    "n_epochs": 6,
    "learning_rate": 0.9,
    "hidden": 0.1,
    "tied": True,
    "recency": 1.0,
}
"""The settings of `svdpp-next`."""


@with_settings
class SoftmaxSVD(RetrievalEstimator):
    """The implicit half of SVD++, trained to rank by a sampled softmax.

    The score of item i is the cosine between q_i and Σ_j h_j y_j, over the history's items j. Each
    epoch hides a part of every history. The rest must pick each hidden item out from those that
    the user lacks, by a softmax whose sum is estimated from sampled negatives.

    With `next_step`, each prefix of a history must pick out the items of the step that follows
    it. Then h_j = (1 + steps back)^−recency, in training too, and the last step's items also add
    vectors z_j of their own. The logit is cosine / temperature + popularity × log(item i's users),
    and the score is exp(logit − the mean logit) − 1.

    Source: the model of Koren (2008), Factorization Meets the Neighborhood, with the loss of Wu et
    al. (2024), On the Effectiveness of Sampled Softmax Loss for Item Recommendation. The next
    step follows He and McAuley (2016), Fusing Similarity Models with Markov Chains for Sparse
    Sequential Recommendation.

    Settings:
        n_factors: The length of the vectors q_i and y_j.
        n_epochs: Passes over the users, or with `next_step` over the prefixes.
        learning_rate: Adagrad's step size. With `next_step` it falls to 0 over the epochs.
        temperature: The softmax divides the cosines by this.
        hidden: The share of each history that is hidden in an epoch.
        n_negatives: Items that are sampled as negatives for each batch of users.
        tied: Whether y_j is q_j.
        next_step: Learn what comes next, as `svdpp-next` does. It needs times.
        window: With `next_step`, how many of a history's latest interactions are read.
        last_weight: With `next_step`, the weight of z_j.
        popularity: With `next_step`, the weight of an item's log popularity in its logit.
        recency: With times, an interaction weighs (its distance from the end of the history) to
            the power −recency. Only with `next_step` does training use it too.
    """

    n_factors: FactorCount = 128
    n_epochs: Count = 30
    learning_rate: Annotated[float, Field(gt=0, le=10)] = 0.5
    temperature: Annotated[float, Field(ge=0.03, le=10)] = 0.1
    hidden: Share = 0.5
    n_negatives: Count = 512
    tied: bool = False
    next_step: bool = False
    window: Annotated[int, Field(ge=1, le=_WIDEST_WINDOW)] = 30
    last_weight: Exponent = 1.0
    popularity: Exponent = 0.5

    @property
    def purpose(self) -> str:  # type: ignore[override]
        if self.next_step:
            return "SVD++'s implicit half, weighed by position, that learns what comes next."
        return "SVD++'s implicit half under a ranking loss: strong on given pairs."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> RetrieverTrainer:
        return (_NextStepTrainer if self.next_step else _HiddenPartTrainer)(self, data, rng)

    def why_not(self, data: Dataset) -> str | None:
        return super().why_not(data) or (why_no_next_step(data) if self.next_step else None)

    def for_later_rows(self, data: Dataset) -> dict[str, float]:
        if not self.next_step:
            return super().for_later_rows(data)
        if users_come_back(data):  # A sharp softmax on tied vectors favours the history's items.
            return {"temperature": 0.07, "last_weight": 0.4, "popularity": 0.2}
        return {"tied": is_sparse(data)}

    def is_slow(self, data: Dataset) -> bool:
        return len(data.ratings) > _TUNED_ROWS

    def ranges(self, data: Dataset) -> dict[str, Range]:
        if self.next_step:
            return {
                "temperature": Uniform(0.05, 0.25, log=True),
                "hidden": Uniform(0.02, 0.4),
                "tied": Choice((False, True)),
                "last_weight": Uniform(0, 2),
                "popularity": Uniform(0, 1),
            }
        return {
            "learning_rate": Uniform(0.1, 1.5, log=True),
            "temperature": Uniform(0.05, 0.3, log=True),
            "hidden": Uniform(0.2, 0.8),
            "tied": Choice((False, True)),
        }

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        tables = 20 * padded(self.n_factors) * n_items
        for_steps = tables + 60 * n_ratings if self.next_step else 0
        return super().memory(n_ratings, n_users, n_items) + tables + for_steps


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
        self.settings, self.rng, self.is_known = settings, rng, by_item(data).sizes > 0
        self.slots, self.biases = np.full(data.n_items, -1, np.int32), np.zeros(data.n_items, "f")
        start = np.zeros((data.n_items, padded(settings.n_factors)), np.float32)
        start[:, : settings.n_factors] = rng.standard_normal((len(start), settings.n_factors), "f")
        rate = settings.learning_rate
        self.inputs = _UnitVectors(np.vstack([start, start]) if settings.next_step else start, rate)
        self.outputs = self.inputs if settings.tied else _UnitVectors(start, rate)

    def descend(
        self,
        inputs: SparseRows,
        targets: SparseRows,
        spared: SparseRows,
        negatives: Codes,
        log_weights: Floats | np.float32,
    ) -> None:
        """One step, in which each row of `inputs` must pick out its `targets` from `negatives`.

        A row's `spared` items are not its negatives. `log_weights` is added to negatives' logits.
        """
        outputs, sharpness = self.outputs.vectors, np.float32(1 / self.settings.temperature)
        width, against = width_of(outputs), outputs[negatives]
        users, on_users = np.empty((2, len(inputs), outputs.shape[1]), np.float32)
        lengths, pushes = np.empty((2, len(inputs)), np.float32)
        pulls = replace(targets, values=np.empty_like(targets.values))

        kernels.sum_inputs(width, inputs.arrays, self.inputs.vectors, users, lengths)
        odds = users @ (sharpness * against).T
        odds += log_weights - sharpness
        np.exp(odds, out=odds)
        self.slots[negatives] = np.arange(len(negatives))
        kernels.mask_own_items(spared.arrays, self.slots, odds)
        kernels.mask_own_items(targets.arrays, self.slots, odds)
        self.slots[negatives] = -1
        problem = targets.arrays, outputs, self.biases, users, odds.sum(axis=1), sharpness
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


class _HiddenPartTrainer(_Trainer):
    def __init__(self, settings: SoftmaxSVD, data: Dataset, rng: np.random.Generator) -> None:
        super().__init__(settings, data, rng)
        self.weights, self.rows = settings.history_weights(data), by_user(data)
        self.known = np.flatnonzero(self.is_known).astype(np.int32)

    def advance(self, threads: Threads) -> None:
        users = self.rng.permutation(np.flatnonzero(self.rows.sizes > 1))
        n_negatives = min(self.settings.n_negatives, len(self.known))
        for first in range(0, len(users), _BATCH):
            batch = self.rows.take(users[first : first + _BATCH])
            is_hidden = self.rng.random(len(batch.columns), np.float32) < self.settings.hidden
            self.step(batch, is_hidden, self.rng.choice(self.known, n_negatives, replace=False))

    def step(self, batch: SparseRows, is_hidden: NDArray[np.bool_], negatives: Codes) -> None:
        inputs = batch.where(~is_hidden)
        targets = batch.where(is_hidden & np.repeat(inputs.sizes > 0, batch.sizes))
        log_weight = np.float32(np.log(len(self.known) / len(negatives)))
        self.descend(inputs, targets, batch, negatives, log_weight)

    def snapshot(self) -> Retriever:
        n_items, is_known = len(self.is_known), self.is_known[:, None]
        items, links = (
            ItemVectors(self.outputs.vectors * is_known),
            SparseRows.empty(n_items, n_items),
        )
        inputs = self.inputs.vectors * is_known
        return SummedVectors(self.weights, links, items, inputs, unit_length=True)


class _NextStepTrainer(_Trainer):
    def __init__(self, settings: SoftmaxSVD, data: Dataset, rng: np.random.Generator) -> None:
        super().__init__(settings, data, rng)
        self.steps = data.derived(training_steps)
        self.weights = PositionWeights(
            int(settings.window), float(settings.recency), float(settings.last_weight)
        )
        ends = np.repeat(self.steps.starts[1:], np.diff(self.steps.starts))
        self.targets, self.ends = np.flatnonzero(np.arange(len(ends)) + 1 < ends), ends
        logs = np.log(by_item(data).sizes.clip(min=1), dtype=np.float32)
        self.biases = np.float32(settings.popularity) * (logs - logs.mean())
        self.negatives = sampled_negatives(data, settings.n_negatives, rng)
        self.spares_seen, self.n_done = not users_come_back(data), 0

    def advance(self, threads: Threads) -> None:
        order = self.rng.permutation(self.targets)
        for first in range(0, len(order), _BATCH):
            left = 1 - (self.n_done + first / len(order)) / self.settings.n_epochs
            self.inputs.rate = self.outputs.rate = np.float32(left * self.settings.learning_rate)
            self.step(order[first : first + _BATCH])
        self.n_done += 1

    def step(self, targets: Offsets) -> None:
        """Learn these steps, each from those before it."""
        prefixes = self.weights.of(self.steps, targets + 1, self.ends[targets])
        inputs = prefixes.where(self.rng.random(len(prefixes.columns), "f") >= self.settings.hidden)
        wanted = self.steps.items.take(np.where(inputs.sizes > 0, targets, -1))
        seen = replace(prefixes, columns=prefixes.columns % np.int32(len(self.biases)))
        negatives, log_chances = next(self.negatives)
        spared = seen if self.spares_seen else wanted
        self.descend(inputs, wanted, spared, negatives, self.biases[negatives] - log_chances)

    def snapshot(self) -> Retriever:
        temperature, outputs = self.settings.temperature, self.outputs.vectors[: len(self.biases)]
        items = np.column_stack([outputs, np.float32(temperature) * self.biases])
        inputs = self.inputs.vectors.copy()
        return FittedNextStep(centred(items, self.is_known), self.weights, inputs, 1 / temperature)


@stored("PositionWeights")
@dataclass(frozen=True)
class PositionWeights:
    """How much each interaction of a history weighs, by how many steps back it is."""

    window: int
    recency: float
    last_weight: float

    def of(self, steps: Steps, firsts: Offsets, ends: Offsets) -> SparseRows:
        """A row for each run of steps. Column j is for y_j, and column n_items + j for z_j."""
        rows, (starts, items, _) = steps.items, steps.items.arrays
        begin = starts[firsts]
        sizes = (starts[ends] - begin).clip(max=self.window)
        n_last = np.minimum(starts[np.minimum(firsts + 1, ends)] - begin, sizes)
        runs = np.column_stack([n_last, sizes]).ravel()
        entries = ranges_from(np.repeat(begin, 2), runs)
        is_last = np.repeat(np.arange(len(runs)) % 2 == 0, runs)
        back = steps.of_entry[entries] - np.repeat(firsts, n_last + sizes)
        fades = (np.arange(1.0, self.window + 1) ** -self.recency).astype(np.float32)
        return SparseRows(
            np.append(0, (n_last + sizes).cumsum()),
            items[entries] + is_last * np.int32(rows.n_columns),
            np.where(is_last, np.float32(self.last_weight), fades[back]),
            2 * rows.n_columns,
        )

    def check(self, sizes: Sizes) -> None:
        within("the histories' weights", 0, 4, self.recency, self.last_weight)
        within("the histories' windows", 1, _WIDEST_WINDOW, self.window)


@stored("SummedSteps")
@dataclass(frozen=True, eq=False)
class FittedNextStep(SoftmaxRetriever):
    """A query's vector is a unit sum over its history, and then a 1 for the items' biases."""

    weights: PositionWeights
    inputs: Floats
    """Every item's y_j, and then every item's z_j."""
    sharpness: float

    def _vectors(self, steps: Steps) -> Floats:
        rows = self.weights.of(steps, steps.starts[:-1], steps.starts[1:])
        sums = np.empty((len(rows), self.inputs.shape[1]), np.float32)
        lengths = np.empty(len(rows), np.float32)
        kernels.sum_inputs(width_of(sums), rows.arrays, self.inputs, sums, lengths)
        vectors = np.pad(sums, ((0, 0), (0, LANES)))
        vectors[:, -LANES] = rows.sizes > 0
        return vectors * np.float32(self.sharpness)

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        width = self.items.vectors.shape[1] - LANES
        shaped("the items' factors", (2 * self.n_items, width), self.inputs)
        require(width > 0, "the items have no factors")
        within("the items' factors", -LARGEST_WEIGHT, LARGEST_WEIGHT, self.inputs, self.sharpness)
        single_precision(self.inputs)
