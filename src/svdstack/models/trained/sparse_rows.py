"""A sparse matrix as the plain arrays that kernels read and model files hold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats
from svdstack.features.tags import stored
from svdstack.models.kernels.neighbours import Sparse
from svdstack.models.kernels.sorting import Offsets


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


def _starts(sizes: NDArray[Any]) -> Offsets:
    return np.concatenate([[0], np.cumsum(sizes)], dtype=np.int64)
