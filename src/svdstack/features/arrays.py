"""From the arrays and DataFrames that an estimator is given to encoded ratings."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from svdstack.errors import InputError
from svdstack.features.files.names import meaning_of
from svdstack.features.ids import IdMap
from svdstack.features.ratings import Dataset, Floats, Pairs, Ratings, Seconds
from svdstack.features.side_features import encode_features
from svdstack.features.tags import stored
from svdstack.features.time_units import COMPACT_DATE, find_unit, nearest_unit, to_seconds


@stored("Layout")
@dataclass(frozen=True)
class Layout:
    """What a model remembers of the rows that it was trained on, to read later ones alike."""

    names: tuple[str, ...] = ()
    """The columns' names, if they had any."""
    moment: float | None = None
    """One of the times, in seconds, if there were any."""

    def split(self, rows: Any) -> tuple[Any, Any, Seconds | None]:
        """Users, items and times: by the training names, else by known ones, else by position."""
        frame = _frame(rows)
        meanings = {name: found for name in frame if (found := meaning_of(str(name)))}
        # The surest name for each meaning comes last, and so stays.
        known = {
            meanings[name][0]: name for name in sorted(meanings, key=lambda n: -meanings[n][1])
        }
        if self.names and {*self.names[:2]} <= {*frame}:
            frame = frame[[name for name in self.names if name in frame]]
        elif {"user", "item"} <= known.keys():
            frame = frame[[known[what] for what in ("user", "item", "time") if what in known]]
        return _split(frame if self.moment is not None else frame.iloc[:, :2], self.moment)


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
        looked_users, looked_items, _ = Layout(layout.names).split(history)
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
