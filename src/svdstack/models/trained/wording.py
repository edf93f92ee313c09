"""A trained linear model of text."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from svdstack.features.ids import known_or_last
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.features.tags import stored
from svdstack.features.terms import Vocabulary
from svdstack.models.trained.fitted import Fitted


@stored("Wording")
@dataclass(frozen=True, eq=False)
class Wording(Fitted):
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
