"""SASRec: its settings, and the fitted model, which answers in NumPy without PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated

import numpy as np
from pydantic import Field

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset
from svdstack.data.stored import (
    LARGEST_WEIGHT,
    Sizes,
    require,
    shaped,
    single_precision,
    stored,
    within,
)
from svdstack.kernels.threads import one_blas_thread
from svdstack.models.parameters import Choice, Count, Range, Uniform, with_settings
from svdstack.models.retrievers.base import Exponent, RetrievalEstimator, RetrieverTrainer
from svdstack.models.retrievers.next_step import (
    SoftmaxRetriever,
    Steps,
    is_sparse,
    why_no_next_step,
)

_TUNED_ROWS = 50_000
_LONGEST = 1000
_MOST_LAYERS = 12
_STEPS_AT_ONCE = 2048
_TRAINING = "svdstack.models.retrievers.sasrec_training"  # imports PyTorch, and this module


@with_settings
class SASRec(RetrievalEstimator):
    """A causal transformer over a history's steps, which predicts the items of the next one.

    A step's input is the mean of its items' vectors e_j. Each layer adds self-attention and a
    feed-forward network, both after a layer norm. With x the last step's output, item i's logit
    is x·e_i, and its score is exp(logit − the mean logit) − 1. Training needs PyTorch and uses a
    CUDA GPU if there is one. The fitted model needs neither.

    It differs from the paper in two ways: the loss is a sampled softmax, and positions enter as a
    learnt bias of the attention for each distance. The result is a moving average of the weights,
    from the epoch that best predicts some histories' last steps, which are held out.

    Source: Kang and McAuley (2018), Self-Attentive Sequential Recommendation.

    Settings:
        n_factors: The length of the vectors. A multiple of `n_heads`.
        n_layers: Layers of attention.
        n_heads: Attention heads in each layer.
        window: How many of a history's latest steps are read.
        dropout: The share of the inputs, and of each layer's outputs, that training drops.
        learning_rate: Adam's step size.
        n_negatives: About how many items are sampled as negatives for each batch.
        n_epochs: The most passes over the histories.
        n_iter_no_change: Training ends after so many epochs without a gain on the holdout.
        recency: Attention starts out in proportion to (1 + distance in steps)^−recency.
    """

    n_factors: Annotated[int, Field(ge=1, le=512)] = 64
    n_layers: Annotated[int, Field(ge=1, le=_MOST_LAYERS)] = 2
    n_heads: Count = 2
    window: Annotated[int, Field(ge=1, le=_LONGEST)] = 100
    dropout: Annotated[float, Field(ge=0, le=0.9)] = 0.2
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.003
    n_negatives: Count = 1024
    n_epochs: Count = 20
    n_iter_no_change: Count = 3
    recency: Exponent = 1.0

    purpose = "A transformer that reads a history in order. It needs PyTorch."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> RetrieverTrainer:
        trainer: RetrieverTrainer = import_module(_TRAINING).Trainer(self, data, rng)
        return trainer

    def why_not(self, data: Dataset) -> str | None:
        if not find_spec("torch"):
            return 'it needs PyTorch, which `pip install ".[torch]"` in svdstack\'s checkout adds'
        if self.n_factors % self.n_heads:
            return "n_factors must be a multiple of n_heads"
        return super().why_not(data) or why_no_next_step(data)

    def is_slow(self, data: Dataset) -> bool:
        return len(data.ratings) > _TUNED_ROWS

    def for_later_rows(self, data: Dataset) -> dict[str, float]:
        """The paper's dropout for sparse data."""
        return {"dropout": 0.5} if is_sparse(data) else {}

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "n_layers": Choice((1, 2)),
            "dropout": Uniform(0.1, 0.6),
            "learning_rate": Uniform(0.001, 0.01, log=True),
        }

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        """PyTorch itself and a batch take about a gigabyte."""
        tables = 48 * self.n_factors * n_items
        return super().memory(n_ratings, n_users, n_items) + 60 * n_ratings + tables + 2**30


@stored("AttentionLayer")
@dataclass(frozen=True, eq=False)
class Layer:
    """The last row of each matrix is its bias. The layer norms have no weights of their own."""

    distances: Floats
    """For each head, what each distance in steps adds to the attention's logit."""
    projections: Floats
    """To the attention's queries, keys and values."""
    merge: Floats
    widen: Floats
    narrow: Floats

    def outputs(self, x: Floats, n_wanted: int) -> Floats:
        """From x[history, steps back, factor], the outputs of the latest `n_wanted` steps."""
        (n, length, width), n_heads = x.shape, len(self.distances)
        parts = _affine(_normalised(x), self.projections).reshape(n, length, 3, n_heads, -1)
        asking, keys, values = parts.transpose(2, 0, 3, 1, 4)
        apart = np.arange(length) - np.arange(n_wanted)[:, None]
        logits = asking[:, :, :n_wanted] @ keys.swapaxes(2, 3)
        logits *= np.float32((width / n_heads) ** -0.5)
        logits += np.where(apart < 0, np.float32(-np.inf), self.distances[:, apart])
        shares = np.exp(logits - logits.max(axis=-1, keepdims=True))
        mixed = shares @ values / shares.sum(axis=-1, keepdims=True)
        x = x[:, :n_wanted] + _affine(mixed.swapaxes(1, 2).reshape(n, n_wanted, width), self.merge)
        return x + _affine(_affine(_normalised(x), self.widen).clip(min=0), self.narrow)


def _affine(x: Floats, matrix: Floats) -> Floats:
    return np.asarray(x @ matrix[:-1] + matrix[-1])


def _normalised(x: Floats) -> Floats:
    x = x - x.mean(axis=-1, keepdims=True)
    return np.asarray(x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + np.float32(1e-5)))


@stored("SelfAttention")
@dataclass(frozen=True, eq=False)
class FittedSASRec(SoftmaxRetriever):
    """Histories of one length are stacked, with no padding, and NumPy multiplies each one's
    matrices on their own. So a query gets the same bits in any company.
    """

    inputs: Floats
    layers: tuple[Layer, ...]
    final: Floats
    """The gains and the biases of the last layer norm."""

    def _vectors(self, steps: Steps) -> Floats:
        lengths = np.diff(steps.starts).clip(max=self.layers[0].distances.shape[1])
        vectors = np.zeros((len(lengths), self.items.vectors.shape[1]), np.float32)
        with one_blas_thread:
            for length in np.unique(lengths[lengths > 0]):
                alike = np.flatnonzero(lengths == length)
                for some in np.array_split(alike, -(-len(alike) * length // _STEPS_AT_ONCE)):
                    rows = steps.items.take((steps.starts[some, None] + np.arange(length)).ravel())
                    x = rows.scaled(rows.sizes_to(-1)).matrix @ self.inputs
                    x = x.reshape(len(some), length, -1)
                    for n, layer in enumerate(self.layers, 1):
                        x = layer.outputs(x, length if n < len(self.layers) else 1)
                    last = _normalised(x[:, 0]) * self.final[0] + self.final[1]
                    vectors[some, : last.shape[1]] = last
        return vectors

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        within("the layers", 1, _MOST_LAYERS, len(self.layers))
        (_, width), (n_heads, window) = self.final.shape, self.layers[0].distances.shape
        within("the histories' windows", 1, _LONGEST, window)
        within("the factors", 1, self.items.vectors.shape[1], width, n_heads)
        require(not width % n_heads, "the heads do not share the factors equally")
        shaped("the items' factors", (self.n_items, width), self.inputs)
        shaped("the last layer's weights", (2, width), self.final)
        arrays = [self.inputs, self.final]
        for layer in self.layers:
            for name, shape in layer_shapes(width, n_heads, window).items():
                arrays.append(getattr(layer, name))
                shaped(f"a layer's {name} weights", shape, arrays[-1])
        within("the layers' weights", -LARGEST_WEIGHT, LARGEST_WEIGHT, *arrays)
        single_precision(*arrays)


def layer_shapes(width: int, n_heads: int, window: int) -> dict[str, tuple[int, int]]:
    return {
        "distances": (n_heads, window),
        "projections": (width + 1, 3 * width),
        "merge": (width + 1, width),
        "widen": (width + 1, 2 * width),
        "narrow": (2 * width + 1, width),
    }
