"""A ridge regression on the words of a row's text columns."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack
from sklearn.linear_model import Ridge

from svdstack.arrays import Floats
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Dataset, Pairs, Ratings, summarise
from svdstack.data.stored import Sizes, require, shaped, stored
from svdstack.ensemble.members import Scorer
from svdstack.features.tfidf import Vocabulary
from svdstack.models.estimator import OneStep, RatingEstimator, Trainer
from svdstack.models.parameters import Count, Positive, Range, Uniform, with_settings


@with_settings
class TextRidge(RatingEstimator):
    """Ridge regression on the words of a row's text columns, such as a review.

        r̂_ui = μ + b_u + b_i + w·x

    x is the tf-idf of the words and pairs of words in each text. In scripts without spaces, such as
    Chinese, the terms are characters and pairs of characters.

    Source: Hoerl and Kennard, 1970, "Ridge regression: biased estimation for nonorthogonal
    problems"; Salton and Buckley, 1988, "Term-weighting approaches in automatic text retrieval".

    Settings:
        reg: The L2 penalty on w, against the sum of squared errors.
        bias_reg: The same for b_u and b_i.
        texts: Which text columns to read: "all", "body" for the one with the most words, or
            "title" for the others.
        n_epochs: Has no effect, since the first epoch solves it.
    """

    n_epochs: Count = 1
    reg: Positive = 2.0
    bias_reg: Positive = 10.0
    texts: Literal["all", "body", "title"] = "all"

    version: ClassVar[int] = 2
    reads_context: ClassVar[bool] = True
    uses_seed: ClassVar[bool] = False

    @property
    def purpose(self) -> str:  # type: ignore[override]
        if self.texts == "all":
            return "A ridge on the words of the text columns, such as a review."
        return f"The same on the {self.texts} alone, so that trees see where two texts disagree."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return OneStep(lambda _: self._solve(data))

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return {"reg": Uniform(0.3, 20, log=True), "bias_reg": Uniform(2, 100, log=True)}

    def why_not(self, data: Dataset) -> str | None:
        kinds = [column.kind for column in data.ratings.pairs.context.values()]
        if self.texts != "all" and kinds.count("text") < 2:
            return "it needs two columns of text in the context"
        return None if "text" in kinds else "it needs a column of text in the context"

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        return 4_000 * n_ratings

    def _solve(self, data: Dataset) -> LinearText:
        pairs, texts = data.ratings.pairs, data.derived(_texts)
        if self.texts != "all":
            by_size = sorted(texts, key=lambda text: -text[1].nnz)
            texts = by_size[:1] if self.texts == "body" else by_size[1:]
        # Scaling the biases' columns gives them their own penalty under the one `alpha`.
        stretch = np.float32((self.reg / self.bias_reg) ** 0.5)
        blocks = [
            stretch * eye_array(size + 1, dtype=np.float32, format="csr")[codes]
            for size, codes in ((data.n_users, pairs.users), (data.n_items, pairs.items))
        ]
        blocks += [matrix for _, matrix in texts]
        summary = data.derived(summarise)
        ridge = Ridge(alpha=self.reg, solver="sparse_cg")
        ridge.fit(
            hstack(blocks, format="csr"), (data.ratings.values - summary.mean) / summary.spread
        )
        ends = np.cumsum([block.shape[1] for block in blocks])[:-1]
        users, items, *weights = np.split(np.float32(summary.spread) * ridge.coef_, ends)
        return LinearText(
            summary.scale,
            summary.mean + summary.spread * float(ridge.intercept_),
            stretch * users,
            stretch * items,
            tuple(vocabulary for vocabulary, _ in texts),
            tuple(weights),
        )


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

    def estimate(self, pairs: Pairs) -> Floats:
        out = np.full(len(pairs), self.intercept, np.float32)
        for codes, biases in ((pairs.users, self.user_biases), (pairs.items, self.item_biases)):
            out += biases[known_or_last(codes, len(biases))]
        for vocabulary, weights in zip(self.vocabularies, self.weights, strict=True):
            if column := pairs.context.get(vocabulary.column):
                out += vocabulary.weigh(column) @ weights
        return out

    def transposed(self) -> Self:
        return replace(self, user_biases=self.item_biases, item_biases=self.user_biases)

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        return self

    @property
    def columns_read(self) -> frozenset[str]:
        return frozenset(vocabulary.column for vocabulary in self.vocabularies)

    @property
    def reads_context(self) -> bool:
        return True

    def check(self, sizes: Sizes) -> None:
        for biases in (self.user_biases, self.item_biases):
            require(biases.ndim == 1 and len(biases), "the biases are missing")
        for vocabulary, weights in zip(self.vocabularies, self.weights, strict=True):
            shaped("the terms' weights", vocabulary.rarity.shape, weights)
