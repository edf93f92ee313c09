"""Sparse matrices as the plain arrays that kernels read and model files hold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.arrays import Codes, Floats, Indices, Offsets, Sparse
from svdstack.data.interactions import Dataset, Ratings
from svdstack.data.stored import (
    Sizes,
    require,
    shaped,
    single_precision,
    stored,
    within,
)
from svdstack.kernels import sorting

_MOST_FEATURES = 2**24


@stored("SparseRows")
@dataclass(frozen=True, eq=False)
class SparseRows:
    """Compressed rows. A row's entries may be in any order, and keep it."""

    starts: Offsets
    columns: Codes
    values: Floats
    n_columns: int

    @staticmethod
    def of(matrix: Any) -> SparseRows:
        rows = csr_array(matrix)
        columns = rows.indices.astype(np.int32, copy=False)
        values = rows.data.astype(np.float32, copy=False)
        return SparseRows(rows.indptr.astype(np.int64), columns, values, int(rows.shape[1]))

    @staticmethod
    def of_table(columns: NDArray[np.integer], values: Floats, n_columns: int) -> SparseRows:
        """From equally long rows, in which a value of 0 is no entry."""
        kept = values != 0
        starts = _starts(kept.sum(axis=1))
        return SparseRows(starts, columns[kept].astype(np.int32), values[kept], n_columns)

    @staticmethod
    def empty(n_rows: int, n_columns: int) -> SparseRows:
        return SparseRows.of((n_rows, n_columns))

    @staticmethod
    def stacked(*parts: SparseRows) -> SparseRows:
        return SparseRows(
            _starts(np.concatenate([part.sizes for part in parts])),
            np.concatenate([part.columns for part in parts]),
            np.concatenate([part.values for part in parts]),
            parts[0].n_columns,
        )

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.n_columns

    @property
    def arrays(self) -> Sparse:
        return self.starts, self.columns, self.values

    @property
    def matrix(self) -> csr_array:
        """For reading only: it shares these arrays, and some of SciPy's methods sort in place."""
        small = len(self.columns) < 2**31  # SciPy would otherwise widen a copy of the columns
        starts = self.starts.astype(np.int32) if small else self.starts
        return csr_array((self.values, self.columns, starts), shape=self.shape)

    @cached_property
    def sizes(self) -> Offsets:
        return np.diff(self.starts)

    @cached_property
    def squares(self) -> Floats:
        """Each row's squared length."""
        return self.totals(self.values**2)

    @cached_property
    def transposed(self) -> SparseRows:
        return SparseRows.of(self.matrix.T)

    def totals(self, values: Floats) -> Floats:
        """Each row's sum of `values`, which has one for each entry."""
        return np.asarray(replace(self, values=values).matrix @ np.ones(self.n_columns, np.float32))

    def sizes_to(self, power: float) -> Floats:
        """Each row's number of entries to a power. An empty row counts as one entry."""
        return np.asarray(self.sizes.clip(min=1) ** float(power), np.float32)

    def scaled(self, rows: Floats | None = None, columns: Floats | None = None) -> SparseRows:
        values = self.values if rows is None else self.values * np.repeat(rows, self.sizes)
        return replace(self, values=values if columns is None else values * columns[self.columns])

    def take(self, rows: NDArray[np.integer]) -> SparseRows:
        """These rows. A number that is no row's gives an empty one."""
        known = (rows >= 0) & (rows < len(self))
        firsts = self.starts[np.where(known, rows, 0)]
        sizes = self.starts[np.where(known, rows + 1, 0)] - firsts
        starts = _starts(sizes)
        entries = np.repeat(firsts - starts[:-1], sizes) + np.arange(starts[-1])
        return SparseRows(starts, self.columns[entries], self.values[entries], self.n_columns)

    def where(self, kept: NDArray[np.bool_]) -> SparseRows:
        """Only these entries."""
        starts = _starts(kept)[self.starts]
        return SparseRows(starts, self.columns[kept], self.values[kept], self.n_columns)

    def dense_row(self, row: int) -> Floats:
        return np.asarray(self.take(np.array([row])).matrix.toarray()[0])

    def check(self, sizes: Sizes) -> None:
        shaped("a sparse matrix's starts", (len(self) + 1,), self.starts)
        shaped("a sparse matrix's entries", (self.starts[-1],), self.columns, self.values)
        require(self.starts[0] == 0 and (self.sizes >= 0).all(), "a sparse matrix is out of order")
        widest = max(sizes.n_users, sizes.n_items, _MOST_FEATURES)
        within("a sparse matrix's columns", 0, widest, self.n_columns)
        within("a sparse matrix's columns", 0, self.n_columns - 1, self.columns)
        single_precision(self.values)


def _starts(sizes: NDArray[Any]) -> Offsets:
    return np.concatenate([[0], np.cumsum(sizes)], dtype=np.int64)


def group_by(codes: Codes, n_codes: int) -> tuple[Offsets, Indices]:
    """A stable sort of codes below `n_codes`: (where each one's entries start, their positions)."""
    return sorting.group_rows(
        codes, codes, np.arange(n_codes), np.zeros(n_codes, np.int64), n_codes
    )


def compress(ratings: Ratings, n_users: int) -> Sparse:
    """A row for each user, with their items and values in the order of `ratings`."""
    starts, positions = group_by(ratings.pairs.users, n_users)
    return starts, ratings.pairs.items[positions], ratings.values[positions]


class UserRows(NamedTuple):
    """The ratings grouped by user. There is one more user, with none, who stands for new ones."""

    starts: Offsets
    positions: Indices
    """Each entry's row in the ratings."""
    items: Indices


def user_rows(data: Dataset) -> UserRows:
    starts, positions = group_by(data.ratings.pairs.users, data.n_users + 1)
    return UserRows(starts, positions, data.ratings.pairs.items[positions].view(np.uint32))


def implicit_matrix(data: Dataset) -> csr_array:
    """|N(u)|^-½ at each j in N(u), with a last row and column for new users and items."""
    rows = data.derived(user_rows)
    starts, items = sorting.merge_sets(
        (rows.starts, rows.positions, data.ratings.pairs.items),
        (*group_by(data.history.users, data.n_users + 1), data.history.items),
        np.arange(data.n_items),
        True,
    )
    sizes = np.diff(starts)
    values = np.repeat(sizes.clip(min=1).astype(np.float32) ** -0.5, sizes)
    return csr_array(
        (values, items.view(np.int32), starts), shape=(data.n_users + 1, data.n_items + 1)
    )
