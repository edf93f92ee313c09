"""From the arrays and DataFrames that an estimator is given to encoded ratings."""

from typing import Any

import numpy as np
import pandas as pd

from svdstack.errors import InputError
from svdstack.features.ids import IdMap
from svdstack.features.ratings import Dataset, Floats, Pairs, Ratings, Seconds
from svdstack.features.side_features import encode_features
from svdstack.features.time_units import find_unit, to_seconds


def split_columns(rows: Any, name: str = "X") -> tuple[Any, Any, Seconds | None]:
    """The users, the items and the times, if any, of a DataFrame or a two-dimensional array."""
    frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows, copy=False)
    if frame.empty and frame.shape[1] < 2:
        return [], [], None
    if frame.shape[1] not in (2, 3):
        raise InputError(
            f"{name} has {frame.shape[1]} columns. It needs user, item and optionally a time."
        )
    times = _seconds(frame.iloc[:, 2], name) if frame.shape[1] == 3 else None
    return frame.iloc[:, 0], frame.iloc[:, 1], times


def rating_values(y: Any, n_rows: int) -> Floats:
    try:
        values = np.array(y, np.float32).reshape(-1)
    except (TypeError, ValueError) as error:
        raise InputError(f"The ratings must be numbers: {error}.") from None
    if len(values) != n_rows or not n_rows:
        raise InputError(f"There are {n_rows} rows and {len(values)} ratings.")
    if not np.isfinite(values).all():
        row = np.isfinite(values).argmin()
        raise InputError(f"The rating in row {row + 1} is {values[row]}.")
    return values


def encode_training(
    X: Any,
    y: Any,
    history: Any,
    user_features: pd.DataFrame | None,
    item_features: pd.DataFrame | None,
) -> tuple[IdMap, IdMap, Dataset]:
    rated_users, rated_items, times = split_columns(X)
    values = rating_values(y, len(rated_users))
    (users, user_codes), (items, item_codes) = (
        IdMap().extend(rated_users),
        IdMap().extend(rated_items),
    )
    looked = Pairs.empty()
    if history is not None:
        looked_users, looked_items, _ = split_columns(history, "history")
        (users, looked_users), (items, looked_items) = (
            users.extend(looked_users),
            items.extend(looked_items),
        )
        looked = Pairs(looked_users, looked_items)
    if user_features is not None:
        users, _ = users.extend(user_features.iloc[:, 0])
    if item_features is not None:
        items, _ = items.extend(item_features.iloc[:, 0])
    data = Dataset(
        Ratings(Pairs(user_codes, item_codes, times), values),
        len(users),
        len(items),
        looked,
        None if user_features is None else encode_features(user_features, users),
        None if item_features is None else encode_features(item_features, items),
    )
    return users, items, data


def _seconds(column: pd.Series, name: str) -> Seconds:
    numbers = pd.to_numeric(column, errors="coerce")
    are_dates = column.dtype.kind == "M" or numbers.isna().all()
    if are_dates:
        dates = pd.to_datetime(column, utc=True, errors="coerce", format="ISO8601")
        numbers = (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    times = numbers.to_numpy(np.float64, copy=True, na_value=np.nan)
    if not np.isfinite(times).all():
        row = int(np.isfinite(times).argmin())
        raise InputError(
            f"The third column of {name} is taken as the time, "
            f"but row {row + 1} has {column.iloc[row]!r}."
        )
    return times if are_dates else to_seconds(times, find_unit(times))
