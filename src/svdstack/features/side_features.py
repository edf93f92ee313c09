"""A table about users or items, turned into a sparse matrix with one row for each id."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack

from svdstack.data.columns import Column
from svdstack.data.interactions import SideFeatures
from svdstack.data.text import as_numbers, cleaned, find_format, list_mark, members_of, one_spelling

QUANTILE_BINS = 8
MAX_CATEGORIES = 2_000
MAX_DEVIATIONS = 3.0


def side_by_side(blocks: Sequence[csr_array], columns: Sequence[Column] = ()) -> SideFeatures:
    """Join the matrices that `encode_column` gave for a table's columns.

    `columns` are the table's text and vectors.
    """
    widths = np.array([block.shape[1] for block in blocks])
    # Columns that gave nothing get no number, so that the groups are 0, 1, 2, ... with no gap.
    groups = np.repeat(np.arange(np.count_nonzero(widths), dtype=np.int32), widths[widths > 0])
    matrix = csr_array(hstack(blocks, format="csr", dtype=np.float32))
    return SideFeatures(matrix, groups, tuple(columns))


def encode_column(
    column: pd.Series, n_ids: int, decimal: str | None = None, date_order: str | None = None
) -> csr_array:
    """Encode a column, which is indexed by code, as a matrix with a row for each id.

    Numbers are standardised and also binned. Text is one-hot encoded, and a list holds several
    categories. Categories that only one id has tell nothing about any other, and are left out.
    """
    column = column.sort_index()
    text = cleaned(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _encode_categories(members_of(text, list_mark(text) or "|"), n_ids)
    cell_format = find_format(text, "." if column.dtype.kind == "f" else decimal, date_order)
    if cell_format.kind in ("number", "date"):
        return _encode_numbers(pd.Series(as_numbers(text, cell_format), text.index).dropna(), n_ids)
    return _encode_categories(members_of(text, cell_format.mark or "|"), n_ids)


def _encode_numbers(numbers: pd.Series, n_ids: int) -> csr_array:
    codes, values = numbers.index.to_numpy(), numbers.to_numpy(float)
    distinct = np.unique(values)
    if len(distinct) < 2:
        return csr_array((n_ids, 0))
    if len(distinct) == 2:
        return _matrix(codes, np.zeros_like(codes), (values == distinct[1]) * 1.0, (n_ids, 1))
    low, high = np.quantile(values, [0.02, 0.98], method="nearest")
    winsorised = values.clip(low, high) if low < high else np.searchsorted(distinct, values) * 1.0
    standard = ((winsorised - winsorised.mean()) / winsorised.std()).clip(
        -MAX_DEVIATIONS, MAX_DEVIATIONS
    )
    edges = np.quantile(values, np.arange(1, QUANTILE_BINS) / QUANTILE_BINS, method="nearest")
    used, bins = np.unique(np.searchsorted(edges, values), return_inverse=True)
    return _matrix(
        np.tile(codes, 2),
        np.concatenate([np.zeros_like(bins), bins + 1]),
        np.concatenate([standard, np.ones(len(bins))]),
        (n_ids, len(used) + 1),
    )


def _encode_categories(tokens: pd.Series, n_ids: int) -> csr_array:
    tokens = one_spelling(tokens)
    held = pd.DataFrame({"code": tokens.index, "token": tokens.to_numpy()}).drop_duplicates()
    counts = held["token"].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    shared = counts[counts > 1]
    # Titles and names: the few that repeat do so by accident.
    if len(counts) < 2 or shared.sum() < 0.2 * len(held):
        return csr_array((n_ids, 0))
    columns = shared.index[:MAX_CATEGORIES].get_indexer(pd.Index(held["token"]))
    codes, columns = held["code"].to_numpy()[columns >= 0], columns[columns >= 0]
    weights = np.bincount(codes)[codes] ** -0.5
    return _matrix(codes, columns, weights, (n_ids, min(len(shared), MAX_CATEGORIES)))


def _matrix(
    rows: NDArray[np.integer],
    columns: NDArray[np.integer],
    values: NDArray[np.floating],
    shape: tuple[int, int],
) -> csr_array:
    matrix = csr_array((values, (rows.astype(np.int32), columns.astype(np.int32))), shape=shape)
    matrix.eliminate_zeros()
    return matrix


_ROWS_OF_A_LONG_TABLE = 1.5
"""With this many rows for each id, whole numbers are categories, such as tags' ids."""


def merge_rows_by_id(
    cells: pd.Series, decimal: str | None, date_order: str | None, *, is_category: bool
) -> pd.Series:
    """Give each code in the index one cell: the mean of its numbers, or a list of its values."""
    if not cells.index.is_unique:
        is_long = len(cells) >= _ROWS_OF_A_LONG_TABLE * cells.index.nunique()
        cells = cleaned(cells)
        cells = cells[~pd.MultiIndex.from_arrays([cells.index, cells]).duplicated()]
    if not cells.index.is_unique:
        cell_format = find_format(cells, decimal, date_order)
        if cell_format.kind in ("number", "date") and not is_category:
            numbers = pd.Series(as_numbers(cells, cell_format), cells.index)
            if cell_format.kind == "date" or not is_long or (numbers % 1 > 0).any():
                return numbers.groupby(level=0).mean()
        members = members_of(cells, cell_format.mark if cell_format.kind == "list" else "|")
        cells = members.groupby(level=0).agg("|".join)
    return cells.astype("category") if is_category else cells
