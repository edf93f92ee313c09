"""Text as the tf-idf of its words and pairs of words. No rating has a say in the vocabulary."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

from svdstack.features.columns import Column
from svdstack.features.ratings import Floats
from svdstack.features.tags import stored

MAX_TERMS = 300_000
_TOKEN = r"\w+(?:'\w+)?|[!?]"


@stored("Vocabulary")
@dataclass(frozen=True, eq=False)
class Vocabulary:
    column: str
    terms: Any
    """A PyArrow array of text."""
    rarity: Floats
    """Each term's inverse document frequency."""

    @staticmethod
    def learn(name: str, column: Column) -> tuple[Vocabulary, csr_array] | None:
        """Of the terms that two or more texts have, and the column's own matrix. None if none."""
        texts, counter = (
            column.values.remove_unused_categories(),
            _counter(min_df=2, max_features=MAX_TERMS),
        )
        try:
            counts = counter.fit_transform([*texts.categories, ""])
        except ValueError:
            return None
        rarity = 1 + np.log(counts.shape[0] / (1 + np.bincount(counts.indices)))
        terms = pa.array(counter.get_feature_names_out(), pa.string())
        vocabulary = Vocabulary(name, terms, rarity.astype(np.float32))
        return vocabulary, vocabulary._rows(counts, texts.codes)

    def weigh(self, column: Column) -> csr_array:
        """A row of length one for each text, and of zeros for a missing one."""
        texts = column.values.remove_unused_categories()
        return self._rows(self._counter.transform([*texts.categories, ""]), texts.codes)

    def _rows(self, counts: Any, codes: Any) -> csr_array:
        counts.sort_indices()
        counts.data = (1 + np.log(counts.data)) * self.rarity[counts.indices]
        return csr_array(normalize(counts))[codes]

    @cached_property
    def _counter(self) -> Any:
        return _counter(vocabulary=self.terms.to_pylist())


def _counter(**options: Any) -> Any:
    return CountVectorizer(token_pattern=_TOKEN, ngram_range=(1, 2), dtype=np.float32, **options)
