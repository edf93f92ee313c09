"""What models read from a side table's text and vectors, beside its matrix of other features."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack
from sklearn.preprocessing import normalize

from svdstack.arrays import Floats
from svdstack.data.columns import Column
from svdstack.data.interactions import Dataset, SideFeatures
from svdstack.features.tfidf import Vocabulary
from svdstack.features.vectors import centred, for_trees

_STEM = 5
"""A word's first so many letters stand for its stem, in any language."""


@dataclass(frozen=True, eq=False)
class ContentFeatures:
    """Two matrices with a row for each id, of length one, or of zeros if it has nothing there."""

    terms: csr_array
    """The tf-idf of all text columns."""
    vectors: Floats
    """All vector columns and the text model's, each centred, and with equal weights."""

    @staticmethod
    def of(side: SideFeatures | None, n_rows: int) -> ContentFeatures:
        columns = [padded(column, n_rows) for column in side.columns] if side else []
        terms = [block for c in columns if c.kind == "text" for block in _tfidf(c)]
        vectors = [normalize(centred(c.row_vectors())) for c in columns if c.vectors is not None]
        return ContentFeatures(
            csr_array(normalize(hstack(terms, format="csr")) if terms else (n_rows, 0), dtype="f"),
            normalize(np.hstack(vectors)) if vectors else np.empty((n_rows, 0), np.float32),
        )


def item_content(data: Dataset) -> ContentFeatures:
    """Get it by `data.derived`, so that fits share it."""
    return ContentFeatures.of(data.item_features, data.n_items)


def vectors_for_trees(side: SideFeatures, n_rows: int) -> list[Floats]:
    """A table for each column that has vectors, with zeros for an id that has none."""
    columns = (padded(column, n_rows) for column in side.columns if column.vectors is not None)
    return [np.nan_to_num(for_trees("", one)({"": one}, n_rows)) for one in columns]


def padded(column: Column, n_rows: int) -> Column:
    """A side table's column for so many codes. Ids that came after the table have no value."""
    codes = np.full(n_rows, -1)
    codes[: len(column.values)] = column.labels.codes[:n_rows]
    return replace(column, values=pd.Categorical.from_codes(codes, dtype=column.labels.dtype))


def _tfidf(column: Column) -> list[csr_array]:
    """Of words and their pairs, and of stems. Titles are short, so few share a whole word."""
    learnt = Vocabulary.learn("", column), Vocabulary.learn("", column, stem=_STEM)
    return [matrix for _, matrix in filter(None, learnt)]
