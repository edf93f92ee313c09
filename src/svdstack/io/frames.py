"""Which columns of an estimator's `X` hold what: by their names, and only then by position."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from traceback import walk_stack
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from svdstack.errors import InputError
from svdstack.features.arrays import Layout
from svdstack.features.ratings import Floats, Seconds
from svdstack.io.columns import claims_of, names_in
from svdstack.io.context import Further
from svdstack.io.formats.matrices import entries_of
from svdstack.io.formats.sheet import SAMPLE_ROWS, shown
from svdstack.io.formats.typed import as_text, kind_of_type
from svdstack.io.names import is_count_name, is_id_name, is_index_name, meaning_of, meant_by, plain
from svdstack.io.rating_column import are_truths
from svdstack.io.times import looks_like_times, may_be_times, seconds_of

_OURS = str(Path(__file__).parents[1])
_SIDES = ("user", "item")
_MOST_UNNAMED = 4
"""The user, the item, a rating and a time."""


@dataclass(frozen=True, eq=False)
class Rows:
    users: pd.Series
    items: pd.Series
    times: Seconds | None
    further: dict[str, Further]
    names: tuple[str, ...]
    """Of the user's, the item's and any time's column."""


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


def rows_to_train_on(frame: pd.DataFrame, ratings: Floats, *, context: bool) -> Rows:
    header = _header(frame)
    if header is None and frame.shape[1] > 3:
        raise _wrong_shape(frame)
    found, spare = _find(frame, {})
    _check_not_a_matrix(frame, found)
    for at in spare:
        column = frame.iloc[:, at]
        may_be_target = frame.shape[1] == 3 or (context and header and meant_by(header[at]))
        if may_be_target and np.ptp(ratings) and _equals(column, ratings):
            raise InputError(f"The column {shown(column.name)} of X is the ratings: drop it.")
    if "time" not in found and len(spare) == 1 and (not header or _are_times(frame, spare[0])):
        found["time"] = spare.pop()
    spare = [at for at in spare if header and meant_by(header[at]) not in ("id", "fold")]
    if header and spare and not context:
        warn(
            f"These columns of X are not used: {', '.join(shown(header[at]) for at in spare)}. "
            "What describes a user or an item goes in user_features or item_features, and the "
            "time in a column named 'time'."
        )
    return _rows(frame, found, spare if context else [], None)


def rows_to_predict(frame: pd.DataFrame, layout: Layout) -> Rows:
    header, given = _header(frame), names_in(layout)
    if header is None and frame.shape[1] > (_MOST_UNNAMED if layout.moment is None else 3):
        raise _wrong_shape(frame)
    found, spare = _find(frame, given)
    claimed = claims_of(header or (), given).get("context", [])
    further = [at for _, at in claimed]
    spare = [at for at in spare if at not in further]
    if layout.moment is None:
        found.pop("time", None)
    elif "time" not in found and len(spare) == 1 and (not header or _are_times(frame, spare[0])):
        found["time"] = spare[0]
    return _rows(frame, found, further, layout.moment)


def _check_not_a_matrix(frame: pd.DataFrame, found: Mapping[str, int]) -> None:
    """Of a crosstab or a pivot table, columns of cells would be taken for ids."""
    ids = frame.iloc[:, [found[side] for side in _SIDES]]
    named = [at for at, name in enumerate(ids) if meant_by(name) in _SIDES or is_id_name(str(name))]
    if len(named) == 2 or sum(kind.kind not in "biuf" for kind in frame.dtypes) > 1:
        return
    is_pivoted = frame.columns.name is not None
    if is_pivoted or frame.shape[1] > 3:
        first = ids.iloc[:, named[0] if named else 0]
        if is_pivoted or first.is_unique or (not named and ids.duplicated().mean() > 0.5):
            raise _wrong_shape(frame)


def count_column(
    frame: pd.DataFrame, layout: Layout | None, by_position: bool = True
) -> int | None:
    """Which column of interactions has their counts or labels, as it would in a file."""
    header = _header(frame)
    if header is None:
        may_be = by_position and frame.shape[1] == 3 and (layout is None or layout.moment is None)
        return 2 if may_be and not _are_times(frame, 2) else None
    _, spare = _find(frame, names_in(layout or Layout()))
    claims = [(meaning_of(header[at]) or ("", 0), at) for at in spare]
    named = [at for (what, _), at in sorted(claims) if what == "rating"]
    return next(iter(named + [at for at in spare if is_count_name(header[at])]), None)


def check_no_counts_are_ignored(frame: pd.DataFrame, layout: Layout | None) -> None:
    """A column of 0 and 1 may be labels, and the only further column of numbers may be counts."""
    if (header := _header(frame)) is None:
        return
    found, spare = _find(frame, names_in(layout or Layout()))
    _check_not_a_matrix(frame, found)
    spare = [at for at in spare if not (meant_by(header[at]) or is_id_name(header[at]))]
    for at in spare:
        column = frame.iloc[:, at].dropna()
        if column.dtype.kind in "iuf":
            may_be_counts = len(spare) == 1 and not _are_times(frame, at)
            is_suspect = may_be_counts or bool(column.isin([0, 1]).all())
        else:
            is_suspect = column.dtype.kind == "b" or are_truths(_head(frame, at))
        if is_suspect and column.nunique() > 1:
            raise InputError(
                f"The column {shown(header[at])} of X may hold counts or labels, but every row "
                "would count as one positive. Give that column as y, or drop it. If it holds "
                "times, name it 'time'."
            )


def check_no_times_are_taken_for_counts(frame: pd.DataFrame) -> None:
    """For a ranker that weighs by time: small numbers with no name may be either."""
    if _header(frame) is None and count_column(frame, None) is not None:
        raise InputError(
            "The third column of X may be counts or times. Give X as a DataFrame in which it is "
            "named 'count' or 'time'."
        )


def id_column(ids: Any, side: str, layout: Layout) -> pd.Index:
    """One id, any collection of ids, or a table with a column of them."""
    ids = ids.to_pandas() if hasattr(ids, "to_pandas") else ids
    if isinstance(ids, pd.DataFrame):
        claims = claims_of(_header(ids) or (), names_in(layout))
        if side not in claims and (ids.shape[1] != 1 or claims.keys() & set(_SIDES)):
            raise InputError(f"No column of this table is named for the {side}s. Give their ids.")
        ids = ids.iloc[:, claims[side][0][1] if side in claims else 0].drop_duplicates()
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
    _check_floats(side, pd.Series(ids))
    labels: pd.Index = pd.Index(ids)
    return labels


def _header(frame: pd.DataFrame) -> tuple[str, ...] | None:
    named = any(isinstance(name, str) and not name.isdigit() for name in frame)
    return tuple(map(str, frame)) if named else None


def _find(frame: pd.DataFrame, given: Mapping[str, str]) -> tuple[dict[str, int], list[int]]:
    """Where the user, the item and any named time are, and the other columns."""
    header = _header(frame) or ()
    # A column named `item` is the item, even beside a `place_id`.
    taken = {
        given.get(name, name.removesuffix("id"))
        for name in map(plain, header)
        if name not in _SIDES
    }
    claims = claims_of(header, {side: side for side in _SIDES if side not in taken} | {**given})
    found: dict[str, int] = {side: claims[side][0][1] for side in _SIDES if side in claims}
    times = [
        at for _, at in claims.get("time", ()) if not len(frame) or may_be_times(_head(frame, at))
    ]
    if times:
        found["time"] = times[0]
    spare = [at for at in range(frame.shape[1]) if at not in found.values()]
    if header:
        if frame.shape[1] > 2:
            spare = [at for at in spare if not is_index_name(header[at])]
        others = {at for what in ("context", "rating", "id") for _, at in claims.get(what, ())}
        if len(found.keys() & {"user", "item"}) == 1:
            spare.sort(key=lambda at: not is_id_name(header[at]))
        if len(spare) - len(others) >= len({"user", "item"} - found.keys()):
            spare.sort(key=others.__contains__)
    for side in _SIDES:
        if side not in found:
            if not spare:
                raise _wrong_shape(frame)
            found[side] = spare.pop(0)
    return found, sorted(spare)


def _rows(
    frame: pd.DataFrame, found: dict[str, int], further: list[int], moment: float | None
) -> Rows:
    header = _header(frame) or ()
    users, items = frame.iloc[:, found["user"]], frame.iloc[:, found["item"]]
    for side, ids in (("user", users), ("item", items)):
        _check_floats(side, ids)
    times = None
    if "time" in found and len(frame):
        column = frame.iloc[:, found["time"]]
        times = seconds_of(column, f"The time column of X ({shown(column.name)})", moment)
    names = tuple(
        header[found[what]] for what in ("user", "item", "time") if header and what in found
    )
    return Rows(
        users, items, times, {header[at]: _further(frame.iloc[:, at]) for at in further}, names
    )


def _further(column: pd.Series) -> Further:
    encoded = as_text(column).dictionary_encode()
    labels = pd.Index(encoded.dictionary.to_pandas(), dtype="str")
    text = pd.Categorical.from_codes(encoded.indices.to_numpy(), labels)
    return Further(text, kind_of_type(column))


def _check_floats(side: str, ids: pd.Series) -> None:
    """Floats hold long ids only roughly, and so make one of several."""
    if ids.dtype.kind != "f" or not len(ids):
        return
    exact = 2.0 ** (53 if ids.dropna().to_numpy().itemsize >= 8 else 24)
    if (largest := ids.abs().max()) >= exact:
        raise InputError(
            f"The {side} ids are floats, which have rounded those as long as {largest:.0f}, so "
            "different ids may have become one. Read them with dtype=str."
        )


def _head(frame: pd.DataFrame, at: int) -> list[str]:
    return list(as_text(frame.iloc[:SAMPLE_ROWS, at]).to_pylist())


def _are_times(frame: pd.DataFrame, at: int) -> bool:
    return looks_like_times(_head(frame, at))


def _equals(column: pd.Series, values: Floats) -> bool:
    numbers = pd.to_numeric(column, errors="coerce") if column.dtype.kind != "M" else column[:0]
    with np.errstate(over="ignore"):
        return np.array_equal(numbers.to_numpy(np.float32, na_value=np.nan), values)


def _wrong_shape(frame: pd.DataFrame) -> InputError:
    return InputError(
        f"X has {len(frame):,} rows of {frame.shape[1]:,} columns. It must have one row for each "
        "pair: the user, the item and optionally a time. Further columns need names. "
        "A matrix of users by items must be a SciPy sparse one."
    )
