"""A table about users or items, turned into a sparse matrix with one row for each id."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack

from svdstack.errors import InputError
from svdstack.features.ids import UNKNOWN, IdMap
from svdstack.features.ratings import SideFeatures

QUANTILE_BINS = 8
MAX_CATEGORIES = 2_000
MAX_DEVIATIONS = 3.0
_MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "?", "-")


def encode_features(frame: pd.DataFrame, ids: IdMap) -> SideFeatures:
    """Encode every column after the first, which holds the id.

    Numbers are standardised and also binned; text is one-hot, and `a|b` holds two categories.
    Categories that only one id has tell nothing about any other, and are left out.
    """
    if frame.shape[1] < 2:
        raise InputError("A table of features needs an id column and at least one more.")
    codes = ids.encode(frame.iloc[:, 0])
    rows = (codes != UNKNOWN) & ~pd.Series(codes).duplicated(keep="last").to_numpy()
    frame, codes = frame[rows], codes[rows]
    blocks = [
        _encode_column(frame.iloc[:, number].set_axis(codes).sort_index(), len(ids))
        for number in range(1, frame.shape[1])
    ]
    widths = np.array([block.shape[1] for block in blocks])
    # Columns that gave nothing get no number, so that the groups are 0, 1, 2, ... with no gap.
    groups = np.repeat(np.arange(np.count_nonzero(widths), dtype=np.int32), widths[widths > 0])
    return SideFeatures(csr_array(hstack(blocks, format="csr", dtype=np.float32)), groups)


def _encode_column(column: pd.Series, n_ids: int) -> csr_array:
    """`column` is indexed by code."""
    text = column.dropna().astype("str").str.normalize("NFKC").str.strip()
    text = text[~text.str.lower().isin(_MISSING)]
    numbers = _as_numbers(text)
    if numbers is None or isinstance(column.dtype, pd.CategoricalDtype):
        return _encode_categories(text, n_ids)
    return _encode_numbers(numbers, n_ids)


def _as_numbers(text: pd.Series) -> pd.Series | None:
    """The column's numbers, if it is all but entirely numbers or dates."""
    if text.str.match(r"\d{4}-\d\d-\d\d").mean() > 0.95:
        dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True).dropna()
        return dates.dt.as_unit("s").astype("int64")
    # A leading zero marks a code, such as a postcode, and not a quantity.
    if text.str.fullmatch(r"0\d+").any():
        return None
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce").astype(float).dropna()
    return numbers[np.isfinite(numbers)] if len(numbers) > 0.95 * len(text) else None


def _encode_numbers(numbers: pd.Series, n_ids: int) -> csr_array:
    codes, values = numbers.index.to_numpy(), numbers.to_numpy(float)
    distinct = np.unique(values)
    if len(distinct) < 2:
        return csr_array((n_ids, 0))
    if len(distinct) == 2:
        return _matrix(codes, np.zeros_like(codes), (values == distinct[1]) * 1.0, (n_ids, 1))
    low, high = np.quantile(values, [0.02, 0.98], method="nearest")
    tamed = values.clip(low, high) if low < high else np.searchsorted(distinct, values) * 1.0
    standard = ((tamed - tamed.mean()) / tamed.std()).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    edges = np.quantile(values, np.arange(1, QUANTILE_BINS) / QUANTILE_BINS, method="nearest")
    used, bins = np.unique(np.searchsorted(edges, values), return_inverse=True)
    return _matrix(
        np.tile(codes, 2),
        np.concatenate([np.zeros_like(bins), bins + 1]),
        np.concatenate([standard, np.ones(len(bins))]),
        (n_ids, len(used) + 1),
    )


def _encode_categories(text: pd.Series, n_ids: int) -> csr_array:
    tokens = text.str.split("|").explode().astype("str").str.strip()
    held = pd.DataFrame({"code": tokens.index, "token": tokens.to_numpy()}).drop_duplicates()
    held = held[held["token"] != ""]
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
