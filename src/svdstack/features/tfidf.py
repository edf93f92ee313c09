"""Text as the tf-idf of its tokens and pairs of tokens. No rating affects the vocabulary.

A token is a word, or one character in a script that puts no spaces between words.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from hashlib import blake2b
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

from svdstack.arrays import Floats
from svdstack.data.columns import Column
from svdstack.data.stored import Sizes, require, shaped, stored, within
from svdstack.data.text import UNSPACED

MAX_TERMS = 300_000
_TEXTS_AT_ONCE = 5_000


@stored("Vocabulary")
@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The terms of one text column, and their weights."""

    column: str
    terms: Any
    """A 64-bit hash of each term. Older models hold the terms themselves, in a PyArrow array."""
    rarity: Floats
    """Each term's inverse document frequency."""
    by_script: bool = False
    """Whether tokens depend on the script. In older models each run of letters is one."""
    stem: int = 0
    """If not 0, the terms are each word's first so many letters, and there are no pairs."""

    @staticmethod
    def learn(name: str, column: Column, stem: int = 0) -> tuple[Vocabulary, csr_array] | None:
        """The terms of two or more texts, and the column's tf-idf. None if there is no term."""
        texts = column.labels.remove_unused_categories()
        counter = _counter(True, stem, min_df=2, max_features=MAX_TERMS)
        try:
            counts = counter.fit_transform([*texts.categories, ""])
        except ValueError:
            return None
        rarity = 1 + np.log(counts.shape[0] / (1 + np.bincount(counts.indices)))
        terms = hashes_of_texts(counter.get_feature_names_out())
        vocabulary = Vocabulary(name, terms, rarity.astype(np.float32), by_script=True, stem=stem)
        return vocabulary, vocabulary._rows(counts, texts.codes)

    def hashed(self) -> Vocabulary:
        """The same vocabulary with no readable term."""
        if isinstance(self.terms, np.ndarray):
            return self
        return replace(self, terms=hashes_of_texts(self.terms.to_pylist()))

    def weigh(self, column: Column) -> csr_array:
        """The tf-idf matrix: a row of length one for each text, and of zeros for a missing one."""
        used = column.labels.remove_unused_categories()
        texts = [*used.categories, ""]
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        counts = [self._count(texts[start : start + _TEXTS_AT_ONCE]) for start in starts]
        return self._rows(vstack(counts, format="csr"), used.codes)

    def _count(self, texts: list[str]) -> csr_array:
        terms = list(map(_counter(self.by_script, self.stem).build_analyzer(), texts))
        codes, distinct = pd.factorize(np.fromiter(chain.from_iterable(terms), object))
        columns = self._index.get_indexer(pd.Index(hashes_of_texts(distinct)))[codes]
        rows, known = np.repeat(np.arange(len(texts)), list(map(len, terms))), columns >= 0
        ones = np.ones(known.sum(), np.float32)
        return csr_array((ones, (rows[known], columns[known])), (len(texts), len(self.rarity)))

    def _rows(self, counts: csr_array, codes: NDArray[np.integer]) -> csr_array:
        counts.sort_indices()
        counts.data = (1 + np.log(counts.data)) * self.rarity[counts.indices]
        return csr_array(normalize(counts))[codes]

    @cached_property
    def _index(self) -> pd.Index[int]:
        terms: NDArray[np.int64] = self.hashed().terms
        return pd.Index(terms)

    def check(self, sizes: Sizes) -> None:
        terms = self.hashed().terms
        require(terms.dtype == np.int64 and terms.ndim == 1, "the terms are no hashes")
        require(len(terms) == len(np.unique(terms)) > 0, "a term is given twice")
        shaped("the terms' rarities", (len(terms),), self.rarity)
        within("the terms' rarities", 0, 100, self.rarity)


def hashes_of_texts(texts: Iterable[str]) -> NDArray[np.int64]:
    digests = b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, "<i8").astype(np.int64)


def _counter(by_script: bool, stem: int, **options: int) -> CountVectorizer:
    pattern = _token_pattern() if by_script else r"\w+(?:'\w+)?|[!?]"
    if stem:
        words = re.compile(pattern).findall
        return CountVectorizer(
            analyzer=lambda text: [word[:stem] for word in words(text.lower())],
            dtype=np.float32,
            **options,
        )
    return CountVectorizer(token_pattern=pattern, ngram_range=(1, 2), dtype=np.float32, **options)


@cache
def _token_pattern() -> str:
    """`re` does not count vowel signs and accents as parts of words, so they are listed."""
    marks = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
    mark, letter = f"[{marks}\u200c\u200d]", rf"[^\W{UNSPACED}]"
    return rf"{letter}+(?:{mark}+{letter}*)*(?:'{letter}+)?|\w{mark}*|[!?]"
