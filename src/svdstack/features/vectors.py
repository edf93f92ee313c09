"""Features from vectors: those of rows, of side tables, and of a text model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from svdstack.arrays import Floats
from svdstack.data.columns import Column
from svdstack.data.stored import Sizes, require, shaped, stored
from svdstack.data.vectors import numbered_vectors
from svdstack.kernels.threads import one_blas_thread

_MOST_ROWS = 50_000  # from which principal components are found
_ROWS_AT_ONCE = 2**14
_WIDEST_KEPT, _COMPONENTS = 64, 32


@stored("Projection")
@dataclass(frozen=True, eq=False)
class Projection:
    """A linear map of each row's vector."""

    columns: tuple[str, ...]
    """The one column that has the vectors, or the numbered columns that make them up."""
    mean: Floats
    axes: Floats
    """A row for each output."""

    def __call__(self, context: Mapping[str, Column], n_rows: int) -> Floats:
        """A row for each row, of NaN if it has no vector."""
        out = np.full((n_rows, len(self.axes)), np.nan, np.float32)
        if all(name in context for name in self.columns):
            for start in range(0, n_rows, _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                table = vectors_of([context[name].take(rows) for name in self.columns])
                # Unlike BLAS, einsum rounds a row alike whatever other rows there are.
                out[rows] = np.einsum("nd,kd->nk", table - self.mean, self.axes)
        return out

    def check(self, sizes: Sizes) -> None:
        require(self.columns and self.mean.ndim == 1, "a projection has no vector")
        shaped("a projection's axes", (len(self.axes), len(self.mean)), self.axes)


def vector_columns(context: Mapping[str, Column]) -> list[tuple[str, ...]]:
    """The `columns` of each vector that the rows have."""
    own = [(name,) for name, column in context.items() if column.vectors is not None]
    return [*own, *numbered_vectors(context)]


def vectors_of(columns: list[Column]) -> Floats:
    """Each row's vector, from one column that has vectors or from several of numbers."""
    if len(columns) == 1:
        return columns[0].row_vectors()
    return np.column_stack([column.numbers for column in columns]).astype(np.float32)


def for_trees(name: str, column: Column) -> Projection:
    """A short vector as it is, and a long one's principal components, since trees are slow."""
    table = column.take(slice(None, None, 1 + len(column.values) // _MOST_ROWS)).row_vectors()
    if (width := table.shape[1]) <= _WIDEST_KEPT:
        return Projection((name,), np.zeros(width, np.float32), np.eye(width, dtype=np.float32))
    return Projection((name,), mean_of(table), principal_axes(centred(table), _COMPONENTS))


def mean_of(table: Floats) -> Floats:
    """The mean of the rows that are not missing."""
    given = table[~np.isnan(table).any(axis=1)]
    return np.asarray(given.sum(axis=0, dtype=np.float64) / max(1, len(given)), np.float32)


def centred(table: Floats) -> Floats:
    """The vectors less their mean, with zeros for a missing one."""
    table = table - mean_of(table)
    table[np.isnan(table).any(axis=1)] = 0
    return table


def typical_length(table: Floats) -> float:
    """The root mean square length of `centred` vectors, or 1 if they are all zero."""
    squares = np.einsum("nd,nd->n", table, table, dtype=np.float64)
    return float(np.sqrt(squares.sum() / max(1, np.count_nonzero(squares)))) or 1.0


def principal_axes(table: Floats, n: int) -> Floats:
    """A row for each of the `n` directions in which `centred` vectors vary most."""
    some = table[:: 1 + len(table) // _MOST_ROWS].astype(np.float64)
    with one_blas_thread:
        _, axes = np.linalg.eigh(some.T @ some)
    return np.ascontiguousarray(axes.T[::-1][:n], np.float32)
