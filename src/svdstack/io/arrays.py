"""From the arrays and DataFrames that an estimator is given to encoded ratings."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features.arrays import Layout
from svdstack.features.ids import UNKNOWN, Codes, IdMap
from svdstack.features.ratings import Dataset, Floats, Pairs, Ratings, SideFeatures
from svdstack.io.context import context_like, understand
from svdstack.io.feature_table import read_feature_table
from svdstack.io.formats.sheet import SAMPLE_ROWS, shown
from svdstack.io.formats.typed import as_text
from svdstack.io.frames import (
    Rows,
    as_frame,
    check_no_counts_are_ignored,
    count_column,
    id_column,
    rows_to_predict,
    rows_to_train_on,
    warn,
)
from svdstack.io.id_checks import misspelling
from svdstack.io.names import meaning_of, plain
from svdstack.io.oddities import far_outliers
from svdstack.io.options import DEFAULT_OPTIONS
from svdstack.io.rating_column import MAX_RATING, are_truths, truth_values
from svdstack.io.required import NOTHING, ColumnCheck, Required

_MANY_ROWS = 20  # that a few rows are all new is no sign of a mistake


def encode_pairs(
    X: Any, layout: Layout, users: IdMap, items: IdMap, required: Required = NOTHING
) -> Pairs:
    """Rows to predict, in a trained model's codes."""
    rows = rows_to_predict(as_frame(X, layout.names), layout)
    pairs = _pairs(rows, *_checked_codes("X", rows, users, items), layout)
    if len(pairs):
        check = ColumnCheck(required)
        check.add(rows.times is not None, rows.further, pairs.context)
        check.finish()
    return pairs


def _checked_codes(name: str, rows: Rows, users: IdMap, items: IdMap) -> tuple[Codes, Codes]:
    """Refuses ids that are unknown only for being misread, as in a file."""
    codes = users.encode(rows.users), items.encode(rows.items)
    _check_spelling(name, "user", rows.users, codes[0], users)
    _check_spelling(name, "item", rows.items, codes[1], items)
    if len(rows.users) < _MANY_ROWS:
        return codes
    unknown = _unknown_share(*codes)
    is_cold_start = sorted(map(_unknown_share, codes)) == [0, 1]
    if not (rows.names or is_cold_start) and unknown > 0.02:
        swapped = _unknown_share(items.encode(rows.users), users.encode(rows.items))
        if swapped < unknown / 10:
            raise InputError(
                f"The users and the items of {name} seem to be swapped. As given, {unknown:.0%} of "
                f"the ids are unknown; swapped, {swapped:.0%}. Name the columns 'user' and 'item'."
            )
    if unknown == 1:
        raise InputError(
            f"The model knows none of the ids in these {len(rows.users):,} rows of {name}. Ids are "
            "compared as text, so read them as for training: with dtype=str if they have leading "
            "zeros."
        )
    return codes


def _unknown_share(*codes: Codes) -> float:
    return float(np.mean([np.mean(side == UNKNOWN) for side in codes]))


def _check_spelling(
    name: str, side: str, ids: pd.Series | pd.Index, codes: Codes, known: IdMap
) -> None:
    if (codes == UNKNOWN).any() and ids.dtype.kind not in "iuf":
        labels = pd.Index(ids.drop_duplicates()).astype("str")
        if fault := misspelling(name, side, labels, known):
            raise InputError(fault)


def encode_new_ratings(
    X: Any, y: Any, layout: Layout, users: IdMap, items: IdMap
) -> tuple[IdMap, Ratings]:
    """Rated rows, and `users` with the new ones among them. Their items may be UNKNOWN."""
    check_same_order(X, y)
    frame, y = _with_ratings(as_frame(X, layout.names), y)
    rows = rows_to_predict(frame, layout)
    values = rating_values(y, len(frame))
    item_codes = items.encode(rows.items)
    _check_spelling("X", "user", rows.users, users.encode(rows.users), users)
    _check_spelling("X", "item", rows.items, item_codes, items)
    users, user_codes = users.extend(rows.users)
    return users, Ratings(_pairs(rows, user_codes, item_codes, layout), values)


def _pairs(rows: Rows, users: Codes, items: Codes, layout: Layout) -> Pairs:
    return Pairs(users, items, rows.times, context_like(rows.further, layout, len(users)))


def encode_users(
    names: Any, users: IdMap, layout: Layout, fallback: bool = False
) -> tuple[pd.Index, Codes]:
    """The ids and codes of one user or several. Without `fallback` the model must know them all."""
    names = id_column(names, "user", layout)
    codes = users.encode(names)
    _check_spelling("The users", "user", names, codes, users)
    if (codes == UNKNOWN).any() and not fallback:
        raise InputError(
            f"The model does not know user {str(names[int(codes.argmin())])!r}. Give some of their "
            "ratings with --ratings (fold_in() in Python), or ask for --fallback."
        )
    return users.decode(codes).where(codes != UNKNOWN, names.astype("str")), codes


def mark_items(names: Any, items: IdMap, layout: Layout) -> NDArray[np.bool_]:
    """For each code, whether it is among these. Unknown ones are passed over, unless all are."""
    names = id_column(names, "item", layout)
    codes = items.encode(names)
    _check_spelling("The items", "item", names, codes, items)
    marks = np.isin(np.arange(len(items)), codes)
    if not marks.any():
        which = f"item {str(names[0])!r}" if len(names) == 1 else f"any of these {len(names)} items"
        raise InputError(f"The model does not know {which}.")
    return marks


def as_positives(
    X: Any, y: Any, layout: Layout | None = None, liked_from: float | None = None
) -> tuple[pd.DataFrame, Floats]:
    """Interactions and their counts: `y`, a column of `X`, or else ones. A count of 0 is none.

    With `liked_from` the values are ratings, and all rows stay. `layout` is a trained model's.
    """
    check_same_order(X, y)
    frame = as_frame(X, layout.names if layout else ())
    values = None if y is None else rating_values(y, len(frame))
    if (at := count_column(frame, layout, by_position=y is None)) is not None:
        column = frame.iloc[:, at]
        if values is None:
            values = rating_values(column, len(frame))
        elif not np.ptp(values) and not frame.attrs.get("sparse") and (column == 0).any():
            raise InputError(
                f"y makes every row a positive, but the column {shown(column.name)} of X has "
                "zeros. Give that column as y, or drop it."
            )
        frame = frame.iloc[:, np.arange(frame.shape[1]) != at]
        frame.attrs = {}
    elif values is None:
        check_no_counts_are_ignored(frame, layout)
        values = np.full(len(frame), 1 if liked_from is None else liked_from, np.float32)
    if liked_from is not None or values.min(initial=1) > 0:
        return frame, values
    if values.min() < 0:
        raise InputError(
            f"A count or confidence is below 0: {values.min():g}, in row {values.argmin() + 1}. "
            "Give only the rows that are positives, or give the others 0."
        )
    if not values.any():
        raise InputError("Every count or label is 0, so no row is a positive.")
    return frame[values > 0], values[values > 0]


def check_same_order(X: Any, y: Any) -> None:
    """Rows are matched by position, which is a mistake or not where the indexes disagree."""
    if not (isinstance(X, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)):
        return
    ours, theirs = X.index, y.index
    if len(ours) != len(theirs) or ours.nlevels != theirs.nlevels or ours.equals(theirs):
        return
    if theirs.isin(ours).all() and ours.isin(theirs).all():
        raise InputError(
            "X and y have the same index in different orders. Give y.loc[X.index] to match them "
            "by the index, or y.to_numpy() to match them by position."
        )


def rating_values(y: Any, n_rows: int) -> Floats:
    try:
        given = np.asarray(y).reshape(-1)
        if given.dtype.kind in "OU" and are_truths([str(v) for v in given[:SAMPLE_ROWS]]):
            given = truth_values(as_text(pd.Series(given)))
        with np.errstate(over="ignore"):
            values = np.array(given, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"The ratings must be numbers: {error}.") from None
    if len(values) != n_rows or not n_rows:
        raise InputError(f"There are {n_rows} rows and {len(values)} ratings.")
    if not (valid := np.abs(values) <= MAX_RATING).all():
        row = valid.argmin()
        raise InputError(f"The rating in row {row + 1} is {given[row]}.")
    return values


def encode_training(
    X: Any,
    y: Any,
    history: Any,
    user_features: pd.DataFrame | None,
    item_features: pd.DataFrame | None,
    context: bool = False,
) -> tuple[IdMap, IdMap, Dataset, Layout]:
    """With `context`, the further named columns of `X` are used too."""
    check_same_order(X, y)
    frame, y = _with_ratings(as_frame(X), y)
    values = rating_values(y, len(frame))
    rows = rows_to_train_on(frame, values, context=context)
    understood = understand(rows.further, values, rows.times, DEFAULT_OPTIONS)
    unused = [f"{shown(name)} is not used: {why}." for name, why in understood.left_out.items()]
    far = far_outliers(values, lambda value: f"Row {(values == value).argmax() + 1}")
    for doubt in (*unused, *understood.warnings, *far):
        warn(doubt)
    users, user_codes = IdMap().extend(rows.users)
    items, item_codes = IdMap().extend(rows.items)
    rated = Pairs(user_codes, item_codes, rows.times, understood.columns)
    layout = Layout.of(rated, rows.names)

    looked = Pairs.empty()
    if history is not None:
        seen = rows_to_predict(as_frame(history, layout.names), Layout(layout.names))
        _checked_codes("history", seen, users, items)
        users, looked_users = users.extend(seen.users)
        items, looked_items = items.extend(seen.items)
        looked = Pairs(looked_users, looked_items)
    names = dict(zip(map(plain, layout.names), ("user", "item"), strict=False))
    users, about_users = _features(user_features, "user", users, names)
    items, about_items = _features(item_features, "item", items, names)
    data = Dataset(Ratings(rated, values), len(users), len(items), looked, about_users, about_items)
    return users, items, data, layout


def _with_ratings(frame: pd.DataFrame, y: Any) -> tuple[pd.DataFrame, Any]:
    """With no `y`, and in a sparse matrix, the ratings are among the rows' own columns."""
    if y is None or frame.attrs.get("sparse"):
        claims = [(meaning_of(str(name)) or ("", 0), at) for at, name in enumerate(frame)]
        named = sorted((doubt, at) for (what, doubt), at in claims if what == "rating")
        if not named:
            raise InputError("Give the ratings as y, or in a column of X that is named 'rating'.")
        name = frame.columns[named[0][1]]
        return frame.drop(columns=name), frame[name] if y is None else y
    return frame, y


def _features(
    source: pd.DataFrame | None, side: str, ids: IdMap, names: dict[str, str]
) -> tuple[IdMap, SideFeatures | None]:
    if source is None:
        return ids, None
    table = read_feature_table(source, side, ids, DEFAULT_OPTIONS, names)
    if fault := table.mismatch or table.doubt:
        raise InputError(fault)
    return table.ids, table.features
