"""An estimator's `X` in any of its forms, read as a file is."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from traceback import walk_stack
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import issparse

from svdstack.arrays import Floats
from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.formats.matrices import entries_of
from svdstack.io.formats.typed import open_frame
from svdstack.io.ids import read_ids, reconciled
from svdstack.io.names import is_id_name, meant_by, plain
from svdstack.io.options import Purpose, ReadOptions
from svdstack.io.schema.resolver import resolve
from svdstack.io.schema.roles import SIDES, Known, Schema
from svdstack.io.table import table_of

_OURS = str(Path(__file__).parents[1])
_MOST_UNNAMED = 4
"""The user, the item, a rating and a time."""


def warn(doubt: str | None) -> None:
    """A warning that points at the user's own line."""
    if doubt:
        frames = enumerate(walk_stack(inspect.currentframe()), 1)
        outside = (n for n, (frame, _) in frames if not frame.f_code.co_filename.startswith(_OURS))
        warnings.warn(doubt, stacklevel=next(outside, 1))


def as_frame(X: Any, names: Sequence[str] = ()) -> pd.DataFrame:
    """Any form of `X` as a row for each pair. `names` are those of a model's columns."""
    if issparse(X):
        frame = entries_of(X)
        frame.attrs["sparse"] = True
        return frame
    if _is_columns(X):
        if len({len(column) for column in X}) > 1:
            raise InputError("The arrays of X differ in length. Each needs a value for each pair.")
        return pd.DataFrame({at: pd.Series(column).array for at, column in enumerate(X)})
    if isinstance(X, pd.MultiIndex):
        X = X.to_frame(index=False)
    try:
        X = X.collect() if hasattr(type(X), "collect") else X
        rows = X.to_pandas() if hasattr(X, "to_pandas") else X
        frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"X must have a row for each pair of user and item: {error}") from None
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    used = [name for name in levels if name in names or meant_by(name) in ("user", "item", "time")]
    if frame.shape[1] < 2 and frame.index.nlevels > 1:
        frame = frame.reset_index(allow_duplicates=True)
    elif used:
        frame = frame.reset_index(used)
    return frame if frame.shape[1] else pd.DataFrame(columns=[0, 1])


def _is_columns(X: Any) -> bool:
    """`(users, items)`. Two or three short arrays are rows, unless a tuple holds them."""
    if not isinstance(X, tuple | list) or len(X) not in (2, 3):
        return False
    if all(isinstance(part, pd.Series | pd.Index | np.ndarray) and part.ndim == 1 for part in X):
        return isinstance(X, tuple) or len(X[0]) > _MOST_UNNAMED
    return all(isinstance(part, list | tuple) and len(part) > _MOST_UNNAMED for part in X)


def schema_of(
    frame: pd.DataFrame,
    purpose: Purpose,
    options: ReadOptions,
    known: Known,
    ratings: Floats | None = None,
    name: str = "X",
) -> Schema:
    """Columns with unknown names are the user, the item and any time, in that order."""
    is_named = any(isinstance(label, str) and not label.isdigit() for label in frame)
    most = _MOST_UNNAMED - (purpose != "test" or known.layout.moment is not None)
    if frame.shape[1] < 2 or (not is_named and frame.shape[1] > most) or _is_a_matrix(frame):
        raise _wrong_shape(frame)
    frame = frame.reset_index(drop=True)
    table = table_of(
        open_frame(frame if is_named else frame.set_axis(range(frame.shape[1]), axis=1), name)
    )
    if ratings is not None:
        columns = [*table.columns, Cells(pa.array(ratings), pa.float32())]
        table = replace(table, columns=columns, header=table.header and (*table.header, ""))
    if known.layout.moment is not None:
        known = replace(known, order=[(what, "") for what in (*SIDES, "time")])
    return resolve(table, purpose, options, known, by_place=True, has_ratings=ratings is not None)


def _is_a_matrix(frame: pd.DataFrame) -> bool:
    """Of a crosstab or a pivot table, columns of cells would be taken for ids."""
    named = [
        at for at, name in enumerate(frame) if meant_by(name) in SIDES or is_id_name(str(name))
    ]
    if len(named) > 1 or sum(kind.kind not in "biuf" for kind in frame.dtypes) > 1:
        return False
    if frame.columns.name is not None or frame.shape[1] <= 3:
        return frame.columns.name is not None
    is_sparse = not named and frame.iloc[:, :2].duplicated().mean() > 0.5
    return bool(frame.iloc[:, named[0] if named else 0].is_unique or is_sparse)


def id_column(ids: Any, side: str, known: Known) -> pd.Index:
    """One id, any collection of ids, or a table with a column of them, spelt as the known ones."""
    ids = ids.to_pandas() if hasattr(ids, "to_pandas") else ids
    if isinstance(ids, pd.DataFrame):
        named = [name for name in ids if known.names.get(plain(str(name)), meant_by(name)) == side]
        if not named and (ids.shape[1] != 1 or meant_by(ids.columns[0]) in SIDES):
            raise InputError(f"No column of this table is named for the {side}s. Give their ids.")
        ids = ids[(named or ids.columns)[0]].drop_duplicates()
    elif isinstance(ids, set | frozenset):
        ids = sorted(ids, key=lambda one: (len(str(one)), str(one)))
    elif isinstance(ids, str | bytes) or not np.iterable(ids):
        ids = [ids.item() if isinstance(ids, np.ndarray) else ids]
    elif not isinstance(ids, pd.Series | pd.Index | np.ndarray):
        ids = list(ids)
    if isinstance(ids, np.ndarray) and ids.shape[1:] == (1,):
        ids = ids[:, 0]
    if any(np.ndim(one) for one in islice(ids, 1)):
        raise InputError(f"Give the {side}s as one id or a list of ids, and not as rows.")
    if not len(ids):
        return pd.Index([], dtype="str")
    table = table_of(open_frame(pd.DataFrame({side: pd.Series(ids).array}), f"The {side}s"))
    labels = reconciled(read_ids(table.columns[0], side, table), known.ids(side), side, table.name)
    return pd.Index(labels, dtype="str")


def _wrong_shape(frame: pd.DataFrame) -> InputError:
    return InputError(
        f"X has {len(frame):,} rows of {frame.shape[1]:,} columns. It must have one row for each "
        "pair: the user, the item and optionally a time. Further columns need names. "
        "A matrix of users by items must be a SciPy sparse one."
    )
