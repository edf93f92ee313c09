"""Sparse matrices as the plain arrays that kernels read and model files hold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, sparray

from svdstack.arrays import Codes, Floats, Indices, Offsets, Sparse
from svdstack.data.interactions import Dataset, Ratings
from svdstack.data.runs import rows_of_runs
from svdstack.data.stored import Sizes, require, shaped, single_precision, stored, within
from svdstack.kernels import sorting

_MOST_FEATURES = 2**24


@stored("SparseRows")
@dataclass(frozen=True, eq=False)
class SparseRows:
    """A matrix in compressed sparse rows. Unlike SciPy's, it never reorders a row's entries."""

    starts: Offsets
    columns: Codes
    values: Floats
    n_columns: int

    @staticmethod
    def of(matrix: sparray | NDArray[np.floating] | tuple[int, int]) -> SparseRows:
        """Build from anything that SciPy's `csr_array` takes."""
        rows = csr_array(matrix)
        columns = rows.indices.astype(np.int32, copy=False)
        values = rows.data.astype(np.float32, copy=False)
        return SparseRows(rows.indptr.astype(np.int64), columns, values, int(rows.shape[1]))

    @staticmethod
    def of_table(columns: NDArray[np.integer], values: Floats, n_columns: int) -> SparseRows:
        """Build from the columns and values of equally long rows. Entries of 0 are dropped."""
        kept = values != 0
        starts = _starts(kept.sum(axis=1))
        return SparseRows(starts, columns[kept].astype(np.int32), values[kept], n_columns)

    @staticmethod
    def of_ratings(ratings: Ratings, n_users: int, n_items: int) -> SparseRows:
        """A row for each user, with their items and values in the order of `ratings`."""
        starts, order = group_by(ratings.pairs.users, n_users)
        return SparseRows(starts, ratings.pairs.items[order], ratings.values[order], n_items)

    @staticmethod
    def empty(n_rows: int, n_columns: int) -> SparseRows:
        return SparseRows.of((n_rows, n_columns))

    @staticmethod
    def diagonal(values: Floats) -> SparseRows:
        return SparseRows.of_table(np.arange(len(values))[:, None], values[:, None], len(values))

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
        """The form in which kernels take it."""
        return self.starts, self.columns, self.values

    @property
    def matrix(self) -> csr_array:
        """A SciPy view. Only read it: it shares these arrays, and SciPy may sort in place."""
        small = len(self.columns) < 2**31  # SciPy would otherwise widen a copy of the columns
        starts = self.starts.astype(np.int32) if small else self.starts
        return csr_array((self.values, self.columns, starts), shape=self.shape)

    @cached_property
    def sizes(self) -> Offsets:
        """Each row's number of entries."""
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
        """A copy with each row, and each column, multiplied by its factor."""
        values = self.values if rows is None else self.values * np.repeat(rows, self.sizes)
        return replace(self, values=values if columns is None else values * columns[self.columns])

    def as_shares(self) -> SparseRows:
        """A copy in which each row adds up to 1."""
        return self.scaled(1 / self.totals(self.values).clip(1e-30))

    def take(self, rows: NDArray[np.integer]) -> SparseRows:
        """These rows, in this order. An index that is out of range gives an empty row."""
        sizes, entries = rows_of_runs(self.starts, rows)
        starts = _starts(sizes)
        return SparseRows(starts, self.columns[entries], self.values[entries], self.n_columns)

    def where(self, kept: NDArray[np.bool_]) -> SparseRows:
        """Only the entries that are marked."""
        entries = np.flatnonzero(kept)
        starts = np.searchsorted(entries, self.starts)
        return SparseRows(starts, self.columns[entries], self.values[entries], self.n_columns)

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


def _starts(sizes: NDArray[np.integer]) -> Offsets:
    return np.concatenate([[0], np.cumsum(sizes)], dtype=np.int64)


def group_by(codes: Codes, n_codes: int) -> tuple[Offsets, Indices]:
    """Stably sort codes below `n_codes`: where each code's run starts, and the sorting order."""
    return sorting.group_rows(
        codes, codes, np.arange(n_codes), np.zeros(n_codes, np.int64), n_codes
    )


def implicit_sets(data: Dataset) -> SparseRows:
    """|N(u)|^-½ at each j in N(u), with a last row and column for new users and items.

    N(u) is the set of items that u has rated, or has in the history.
    """
    rated, history = (
        (*group_by(pairs.users, data.n_users + 1), pairs.items)
        for pairs in (data.ratings.pairs, data.history)
    )
    starts, items = sorting.merge_sets(rated, history, np.arange(data.n_items), True)
    sizes = np.diff(starts)
    values = np.repeat(sizes.clip(min=1).astype(np.float32) ** -0.5, sizes)
    return SparseRows(starts, items.view(np.int32), values, data.n_items + 1)
