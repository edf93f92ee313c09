"""A ridge regression on the words of a row's text columns."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array, eye_array, hstack

from svdstack.arrays import Floats
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Dataset, Pairs, Ratings, summarise
from svdstack.data.stored import Sizes, require, shaped, stored
from svdstack.ensemble.members import Scorer
from svdstack.features.tfidf import Vocabulary
from svdstack.features.vectors import (
    Projection,
    centred,
    mean_of,
    typical_length,
    vector_columns,
    vectors_of,
)
from svdstack.models.estimator import OneStep, RatingEstimator, Trainer
from svdstack.models.parameters import Count, Positive, Range, Uniform, with_settings
from svdstack.models.ridge import solve_ridge

_TOLERANCE = 1e-3


@with_settings
class TextRidge(RatingEstimator):
    """Ridge regression on the words of a row's text columns, such as a review.

        r̂_ui = μ + b_u + b_i + w·x

    x is the tf-idf of the words and pairs of words in each text. In scripts without spaces, such as
    Chinese, the terms are characters and pairs of characters. It also holds the row's vectors: a
    text model's, and columns of vectors. Each is centred, and scaled to a mean square length of
    `vector_weight`².

    Source: Hoerl and Kennard, 1970, "Ridge regression: biased estimation for nonorthogonal
    problems"; Salton and Buckley, 1988, "Term-weighting approaches in automatic text retrieval".

    Settings:
        reg: The L2 penalty on w, against the sum of squared errors.
        bias_reg: The same for b_u and b_i.
        vector_weight: The length of a vector in x. That of a text's tf-idf is 1.
        texts: Which text columns to read: "all", "body" for the one with the most words, or
            "title" for the others.
        low_share: If not 0, the ratings are cut in two, with about this share in the lower part,
            and each is replaced by its part's mean. The ridge then learns only that distinction.
        n_epochs: Has no effect, since the first epoch solves it.
    """

    n_epochs: Count = 1
    reg: Positive = 2.0
    bias_reg: Positive = 10.0
    texts: Literal["all", "body", "title"] = "all"
    vector_weight: Positive = 0.5
    low_share: Annotated[float, Field(ge=0, lt=1)] = 0.0

    version: ClassVar[int] = 3
    reads_context: ClassVar[bool] = True
    uses_seed: ClassVar[bool] = False

    @property
    def purpose(self) -> str:  # type: ignore[override]
        if self.low_share:
            return (
                f"The same, only to tell the lowest {self.low_share:.0%} of ratings from the rest."
            )
        if self.texts == "all":
            return "A ridge on the words of the text columns, such as a review."
        return f"The same on the {self.texts} alone, so that trees see where two texts disagree."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return OneStep(lambda _: self._solve(data))

    def search_space(self, data: Dataset) -> dict[str, Range]:
        space: dict[str, Range] = {
            "reg": Uniform(0.3, 20, log=True),
            "bias_reg": Uniform(2, 100, log=True),
        }
        has_vectors = self.texts == "all" and vector_columns(data.ratings.pairs.context)
        return space | ({"vector_weight": Uniform(0.1, 2, log=True)} if has_vectors else {})

    def why_not(self, data: Dataset) -> str | None:
        kinds = [column.kind for column in data.ratings.pairs.context.values()]
        if self.texts != "all" and kinds.count("text") < 2:
            return "it needs two columns of text in the context"
        if "text" in kinds or vector_columns(data.ratings.pairs.context):
            return None
        return "it needs a column of text in the context, or of vectors"

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        return 4_000 * n_ratings

    def _solve(self, data: Dataset) -> LinearText:
        pairs, texts, vectors = data.ratings.pairs, data.derived(_texts), data.derived(_vectors)
        if self.texts != "all":
            by_size = sorted(texts, key=lambda text: -text[1].nnz)
            texts = by_size[:1] if self.texts == "body" else by_size[1:]
            vectors = [one for one in vectors if one.columns in [(v.column,) for v, _ in texts]]
        # Scaling the biases' columns gives them their own penalty under the one `reg`.
        stretch, length = np.float32((self.reg / self.bias_reg) ** 0.5), self.vector_weight
        blocks = [
            stretch * eye_array(size + 1, dtype=np.float32, format="csr")[codes]
            for size, codes in ((data.n_users, pairs.users), (data.n_items, pairs.items))
        ]
        blocks += [matrix for _, matrix in texts]
        dense = np.hstack([np.empty((len(pairs), 0), np.float32), *(v.table for v in vectors)])
        dense *= np.float32(length)
        summary = data.derived(summarise)
        values = data.ratings.values
        values = _cut_in_two(values, self.low_share) if self.low_share else values
        targets = (values[:, None] - summary.mean) / summary.spread
        ridge = solve_ridge(hstack(blocks, format="csr"), dense, targets, self.reg, _TOLERANCE)

        def by_block(weights: Floats, widths: list[int]) -> list[Floats]:
            return np.split(np.float32(summary.spread) * weights[:, 0], np.cumsum(widths))[:-1]

        users, items, *of_terms = by_block(ridge.of_sparse, [block.shape[1] for block in blocks])
        of_vectors = by_block(ridge.of_dense, [len(one.mean) for one in vectors])
        return LinearText(
            summary.scale,
            summary.mean + summary.spread * float(ridge.intercepts[0]),
            stretch * users,
            stretch * items,
            tuple(vocabulary for vocabulary, _ in texts),
            tuple(of_terms),
            tuple(
                Projection(one.columns, one.mean, np.float32(length / one.length) * weights[None])
                for one, weights in zip(vectors, of_vectors, strict=True)
            ),
        )


def _cut_in_two(values: Floats, low_share: float) -> Floats:
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 3:
        return values
    shares = counts.cumsum()[:-1] / len(values)
    is_low = values <= levels[np.abs(shares - low_share).argmin()]
    return np.asarray(np.where(is_low, values[is_low].mean(), values[~is_low].mean()))


class _Vectors(NamedTuple):
    """One vector of each row, less the `mean` and divided by the typical `length`."""

    columns: tuple[str, ...]
    mean: Floats
    length: float
    table: Floats


def _vectors(data: Dataset) -> list[_Vectors]:
    context, found = data.ratings.pairs.context, []
    for names in vector_columns(context):
        table = vectors_of([context[name] for name in names])
        mean, table = mean_of(table), centred(table)
        length = typical_length(table)
        found.append(_Vectors(names, mean, length, table / np.float32(length)))
    return found


def _texts(data: Dataset) -> list[tuple[Vocabulary, csr_array]]:
    """The vocabulary and the tf-idf matrix of each text column that has any shared terms."""
    columns = data.ratings.pairs.context.items()
    learnt = (Vocabulary.learn(name, column) for name, column in columns if column.kind == "text")
    return list(filter(None, learnt))


@stored("Wording")
@dataclass(frozen=True, eq=False)
class LinearText(Scorer):
    """intercept + b_u + b_i + Σ weight × tf-idf, over the terms of each text column."""

    intercept: float
    user_biases: Floats
    item_biases: Floats
    """Each with a last zero for unknown codes."""
    vocabularies: tuple[Vocabulary, ...]
    weights: tuple[Floats, ...]
    projections: tuple[Projection, ...] = ()
    """What each of the row's vectors adds."""

    def estimate(self, pairs: Pairs) -> Floats:
        out = np.full(len(pairs), self.intercept, np.float32)
        for codes, biases in ((pairs.users, self.user_biases), (pairs.items, self.item_biases)):
            out += biases[known_or_last(codes, len(biases))]
        for vocabulary, weights in zip(self.vocabularies, self.weights, strict=True):
            if column := pairs.context.get(vocabulary.column):
                out += vocabulary.weigh(column) @ weights
        for projection in self.projections:
            out += np.nan_to_num(projection(pairs.context, len(pairs))[:, 0])
        return out

    def transposed(self) -> Self:
        return replace(self, user_biases=self.item_biases, item_biases=self.user_biases)

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        return self

    @property
    def columns_read(self) -> frozenset[str]:
        texts = frozenset(vocabulary.column for vocabulary in self.vocabularies)
        return texts.union(*(projection.columns for projection in self.projections))

    @property
    def reads_context(self) -> bool:
        return True

    def check(self, sizes: Sizes) -> None:
        for biases in (self.user_biases, self.item_biases):
            require(biases.ndim == 1 and len(biases), "the biases are missing")
        for vocabulary, weights in zip(self.vocabularies, self.weights, strict=True):
            shaped("the terms' weights", vocabulary.rarity.shape, weights)
