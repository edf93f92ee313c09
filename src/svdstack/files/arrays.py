"""From the arrays and DataFrames that an estimator is given to encoded ratings."""

from typing import Any

import numpy as np
import pandas as pd

from svdstack.errors import InputError
from svdstack.features.arrays import Layout
from svdstack.features.ids import UNKNOWN, Codes, IdMap
from svdstack.features.ratings import Dataset, Floats, Pairs, Ratings, Seconds
from svdstack.features.side_features import encode_features
from svdstack.features.time_units import COMPACT_DATE, find_unit, nearest_unit, to_seconds
from svdstack.files.names import meaning_of

_MANY_ROWS = 20  # that a few rows are all new is no sign of a mistake


def encode_pairs(X: Any, layout: Layout, users: IdMap, items: IdMap) -> Pairs:
    """Rows to predict, in a trained model's codes."""
    raw_users, raw_items, times = _columns(X, layout)
    pairs = Pairs(users.encode(raw_users), items.encode(raw_items), times)
    if (
        len(pairs) >= _MANY_ROWS
        and (pairs.users == UNKNOWN).all()
        and (pairs.items == UNKNOWN).all()
    ):
        raise InputError(
            f"The model knows none of the ids in these {len(pairs):,} rows. Ids are compared "
            "as text: read them with dtype=str if they have leading zeros."
        )
    return pairs


def encode_new_ratings(
    X: Any, y: Any, layout: Layout, users: IdMap, items: IdMap
) -> tuple[IdMap, Ratings]:
    """Ratings to fold in, and `users` with the new ones. Those of unknown items are left out."""
    raw_users, raw_items, times = _columns(X, layout)
    values = rating_values(y, len(raw_users))
    users, user_codes = users.extend(raw_users)
    given = Ratings(Pairs(user_codes, items.encode(raw_items), times), values)
    given = given.take(given.pairs.items != UNKNOWN)
    if not len(given):
        raise InputError("The model knows none of the items in these ratings.")
    return users, given


def encode_users(names: Any, users: IdMap) -> Codes:
    """One user or several, all of whom the model must know."""
    names = pd.Index([names] if np.ndim(names) == 0 else names)
    codes = users.encode(names)
    if (codes == UNKNOWN).any():
        raise InputError(
            f"The model does not know user {str(names[int(codes.argmin())])!r}. "
            "Give some of their ratings with --ratings, or with fold_in() in Python."
        )
    return codes


def _columns(rows: Any, layout: Layout) -> tuple[Any, Any, Seconds | None]:
    """Users, items and times: by the training names, else by known ones, else by position."""
    frame = _frame(rows)
    meanings = {name: found for name in frame if (found := meaning_of(str(name)))}
    # The surest name for each meaning comes last, and so stays.
    known = {meanings[name][0]: name for name in sorted(meanings, key=lambda n: -meanings[n][1])}
    if layout.names and {*layout.names[:2]} <= {*frame}:
        frame = frame[[name for name in layout.names if name in frame]]
    elif {"user", "item"} <= known.keys():
        frame = frame[[known[what] for what in ("user", "item", "time") if what in known]]
    return _split(frame if layout.moment is not None else frame.iloc[:, :2], layout.moment)


def _frame(rows: Any) -> pd.DataFrame:
    frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows, copy=False)
    return frame if frame.shape[1] else pd.DataFrame(columns=[0, 1])


def _split(frame: pd.DataFrame, moment: float | None) -> tuple[Any, Any, Seconds | None]:
    if frame.shape[1] not in (2, 3):
        raise InputError(
            f"There are {frame.shape[1]} columns. Give user, item and optionally a time."
        )
    times = _seconds(frame.iloc[:, 2], moment) if frame.shape[1] == 3 and len(frame) else None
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
) -> tuple[IdMap, IdMap, Dataset, Layout]:
    frame = _frame(X)
    rated_users, rated_items, times = _split(frame, None)
    values = rating_values(y, len(frame))
    if times is not None and np.ptp(values) and _equals(frame.iloc[:, 2], values):
        raise InputError("The third column of X is the ratings. It can only be a time: drop it.")
    names = tuple(frame) if all(isinstance(name, str) for name in frame) else ()
    layout = Layout(tuple(map(str, names)), None if times is None else float(times[0]))
    (users, user_codes), (items, item_codes) = (
        IdMap().extend(rated_users),
        IdMap().extend(rated_items),
    )
    looked = Pairs.empty()
    if history is not None:
        looked_users, looked_items, _ = _columns(history, Layout(layout.names))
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
    return users, items, data, layout


def _equals(column: pd.Series, values: Floats) -> bool:
    return np.array_equal(pd.to_numeric(column, errors="coerce").to_numpy(np.float32), values)


def _seconds(column: pd.Series, moment: float | None) -> Seconds:
    numbers = pd.to_numeric(column, errors="coerce")
    are_dates = column.dtype.kind == "M" or numbers.isna().all()
    if not are_dates and numbers.between(1900_01_01, 2099_12_31).all():
        column = numbers.astype("int64").astype("str")
        are_dates = column.str.match(COMPACT_DATE).all()
    if are_dates:
        dates = pd.to_datetime(column, utc=True, errors="coerce", format="ISO8601")
        numbers = (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    times = numbers.to_numpy(np.float64, copy=True, na_value=np.nan)
    if not np.isfinite(times).all():
        row = int(np.isfinite(times).argmin())
        raise InputError(
            f"The third column is taken as the time, but row {row + 1} has {column.iloc[row]!r}."
        )
    if are_dates:
        return times
    return to_seconds(times, find_unit(times) if moment is None else nearest_unit(times, moment))
