"""Context columns: what a row has besides its user, its item and its time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import union_categoricals
from sklearn.utils import murmurhash3_32

from svdstack.arrays import Floats
from svdstack.data.stored import MAY_BE_NAN, Sizes, require, stored
from svdstack.data.text_model import TextModel

ColumnKind = Literal[
    "category", "number", "date", "list", "text", "vector", "estimate", "part", "group"
]
"""`estimate` (a member's out-of-fold predictions), `part` (the fold) and `group` are no context."""
RowSelection = NDArray[np.bool_] | NDArray[np.integer] | slice
Values = (
    NDArray[np.floating] | NDArray[np.int8] | NDArray[np.int16] | NDArray[np.int32] | pd.Categorical
)

PART = "<part>"
"""The name of the column that holds each row's fold."""
GROUP = "<group>"
"""The name of the column that numbers the groups of rows that were shown together."""
NO_GROUP = -1
"""The group of a row of history, which was not shown among others."""
TIME = "<time>"
"""Stands for the rows' times among the names of columns."""
_MEMBER = "member: "
_HASHED = "\U0010fffd#"  # starts a label that is only the hash of one


def estimate_column(member: str) -> str:
    """The name of the column that holds this member's predictions."""
    return _MEMBER + member


@stored("Column")
@dataclass(frozen=True, eq=False)
class Column:
    kind: ColumnKind
    values: Annotated[Values, MAY_BE_NAN]
    """Floats for numbers and estimates, seconds since 1970 for dates, and integers for parts. The
    others have a Categorical of text, in which a list is written `a|b`, and a vector as its hash.
    NaN is a missing value."""
    mark: str = ""
    """How it was written: a decimal mark, a date's order, or what separated a list's members."""
    vectors: Floats | None = None
    """For vectors, and for text under a text model, a row for each of the Categorical's labels.
    Once `redacted` it has no rows."""
    text_model: TextModel | None = None

    @staticmethod
    def joined(parts: Sequence[Column]) -> Column:
        values: Any = [part.values for part in parts]  # all of one type, which mypy cannot know
        join = union_categoricals if isinstance(values[0], pd.Categorical) else np.concatenate
        whole = replace(parts[0], values=join(values))
        if whole.vectors is None or len(parts) == 1:
            return whole
        if not all(part._has_its_vectors for part in parts):
            return replace(whole, vectors=whole.vectors[:0])
        vectors = np.empty((len(whole.labels.categories), whole.vectors.shape[1]), np.float32)
        for part in parts:
            vectors[whole.labels.categories.get_indexer(part.labels.categories)] = part.vectors
        return replace(whole, vectors=vectors)

    def blank(self, n_rows: int) -> Column:
        """A column of this kind in which every value is missing."""
        if isinstance(self.values, pd.Categorical):
            missing = pd.Categorical.from_codes(np.full(n_rows, -1), dtype=self.values.dtype)
            return replace(self, values=missing)
        if self.kind == "part":
            return Column(self.kind, np.full(n_rows, -1, np.int16))
        if self.kind == "group":
            return Column(self.kind, np.full(n_rows, NO_GROUP, np.int32))
        return Column(self.kind, np.full(n_rows, np.nan, self.numbers.dtype))

    @property
    def is_read(self) -> bool:
        """Whether it was read from the input, and not added by a run."""
        return self.kind not in ("estimate", "part", "group")

    @property
    def numbers(self) -> NDArray[np.floating]:
        """The values of a column of numbers, dates or estimates."""
        assert isinstance(self.values, np.ndarray)
        return cast(NDArray[np.floating], self.values)

    @property
    def labels(self) -> pd.Categorical:
        """The values of a column of categories, lists or texts."""
        assert isinstance(self.values, pd.Categorical)
        return self.values

    def take(self, rows: RowSelection) -> Column:
        return replace(self, values=self.values[rows])

    def row_vectors(self) -> Floats:
        """Each row's vector, of NaN if it is missing or was redacted."""
        assert self.vectors is not None
        codes = np.asarray(self.labels.codes)
        table = np.full((len(codes), self.vectors.shape[1]), np.nan, np.float32)
        if self._has_its_vectors:
            table[codes >= 0] = self.vectors[codes[codes >= 0]]
        return table

    @property
    def _has_its_vectors(self) -> bool:
        return self.vectors is not None and len(self.vectors) == len(self.labels.categories)

    @property
    def written(self) -> Values:
        """The values, with a vector as the list `0.1|0.2` in place of its hash."""
        if self.kind != "vector" or self.vectors is None:
            return self.values
        lists = pd.Index(["|".join(row.astype(str)) for row in self.vectors], dtype="str")
        return pd.Categorical.from_codes(self.labels.codes, lists)

    def hashes(self) -> NDArray[np.int64]:
        """A hash of each row's label, or -1 if it is missing. `redacted` does not change them."""
        return np.append(hashes_of(self.labels.categories), -1).take(np.asarray(self.labels.codes))

    def redacted(self) -> Column:
        """A copy with each label replaced by its hash, and all free text by one placeholder.

        Vectors are dropped too, since a text can be recovered from its vector.
        """
        if not isinstance(self.values, pd.Categorical):
            return self
        used = self.values.remove_unused_categories()
        n_labels = len(used.categories)
        hashes = np.zeros(n_labels, np.int64) if self.kind == "text" else hashes_of(used.categories)
        distinct, places = np.unique(hashes, return_inverse=True)
        labels = pd.Index([f"{_HASHED}{number}" for number in distinct], dtype="str")
        codes = np.append(places, -1)[used.codes]
        vectors = None if self.vectors is None else self.vectors[:0]
        return replace(self, values=pd.Categorical.from_codes(codes, labels), vectors=vectors)

    def check(self, sizes: Sizes) -> None:
        is_text = isinstance(self.values, pd.Categorical)
        fits = self.values.dtype.kind == "f" if self.kind in ("number", "date") else is_text
        if self.kind == "part":
            fits = self.values.dtype == np.int16
        if self.kind == "group":
            fits = self.values.dtype == np.int32
        require(fits, f"a column does not hold values of the kind {self.kind!r}")
        if self.kind == "vector" or self.text_model:
            require(self.vectors is not None and self.vectors.ndim == 2, "vectors are missing")


def hashes_of(labels: pd.Index[str]) -> NDArray[np.int64]:
    """Each label's hash. A label that was redacted gives the hash that it stands for."""

    def hashed(label: str) -> int:
        number = label.removeprefix(_HASHED)
        is_hash = number != label and number.isdecimal() and len(number) <= 10
        return int(number if is_hash else murmurhash3_32(label, positive=True))

    return np.fromiter(map(hashed, labels), np.int64, len(labels))
