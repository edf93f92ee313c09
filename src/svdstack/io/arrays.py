"""From the arrays and DataFrames that an estimator is given to encoded ratings."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features.arrays import Layout
from svdstack.features.ids import UNKNOWN, Codes, IdMap
from svdstack.features.ratings import Dataset, Floats, Pairs, Ratings, SideFeatures
from svdstack.io.context import context_like, lacking, understand
from svdstack.io.feature_table import read_feature_table
from svdstack.io.formats.sheet import SAMPLE_ROWS, shown
from svdstack.io.formats.typed import as_text
from svdstack.io.frames import Rows, as_frame, rows_to_predict, rows_to_train_on, warn
from svdstack.io.id_checks import misspelling
from svdstack.io.names import meaning_of, plain
from svdstack.io.oddities import far_outliers
from svdstack.io.options import DEFAULT_OPTIONS
from svdstack.io.rating_column import MAX_RATING, are_truths, truth_values

_MANY_ROWS = 20  # that a few rows are all new is no sign of a mistake


def encode_pairs(X: Any, layout: Layout, users: IdMap, items: IdMap) -> Pairs:
    """Rows to predict, in a trained model's codes."""
    rows = rows_to_predict(as_frame(X, layout.names), layout)
    pairs = _pairs(rows, users.encode(rows.users), items.encode(rows.items), layout)
    if (
        len(pairs) >= _MANY_ROWS
        and (pairs.users == UNKNOWN).all()
        and (pairs.items == UNKNOWN).all()
    ):
        raise InputError(
            f"The model knows none of the ids in these {len(pairs):,} rows. Ids are compared "
            "as text, so read them as for training: with dtype=str if they have leading zeros."
        )
    sides = ("user", rows.users, pairs.users, users), ("item", rows.items, pairs.items, items)
    for side, raw, codes, known in sides:
        if (codes == UNKNOWN).any() and raw.dtype.kind not in "iuf":
            labels = pd.Index(raw.drop_duplicates()).astype("str")
            warn(misspelling("X", side, labels, known))
    if len(pairs):
        warn(lacking(layout, rows.times is not None, rows.further))
    return pairs


def encode_new_ratings(
    X: Any, y: Any, layout: Layout, users: IdMap, items: IdMap
) -> tuple[IdMap, Ratings]:
    """Ratings to fold in, and `users` with the new ones. Those of unknown items are left out."""
    frame, y = _with_ratings(as_frame(X, layout.names), y)
    rows = rows_to_predict(frame, layout)
    values = rating_values(y, len(frame))
    users, user_codes = users.extend(rows.users)
    given = Ratings(_pairs(rows, user_codes, items.encode(rows.items), layout), values)
    given = given.take(given.pairs.items != UNKNOWN)
    if not len(given):
        raise InputError("The model knows none of the items in these ratings.")
    return users, given


def _pairs(rows: Rows, users: Codes, items: Codes, layout: Layout) -> Pairs:
    return Pairs(users, items, rows.times, context_like(rows.further, layout, len(users)))


def encode_users(names: Any, users: IdMap, fallback: bool = False) -> tuple[pd.Index, Codes]:
    """The ids and codes of one user or several. Without `fallback` the model must know them all."""
    names = pd.Index([names] if np.ndim(names) == 0 else names)
    codes = users.encode(names)
    if (codes == UNKNOWN).any() and not fallback:
        raise InputError(
            f"The model does not know user {str(names[int(codes.argmin())])!r}. Give some of their "
            "ratings with --ratings (fold_in() in Python), or ask for --fallback."
        )
    return users.decode(codes).where(codes != UNKNOWN, names.astype("str")), codes


def mark_items(names: Any, items: IdMap) -> NDArray[np.bool_]:
    """For each code, whether it is among these. Unknown ones are passed over, unless all are."""
    names = pd.Index([names] if isinstance(names, str) or np.isscalar(names) else list(names))
    marks = np.isin(np.arange(len(items)), items.encode(names))
    if not marks.any():
        which = f"item {str(names[0])!r}" if len(names) == 1 else f"any of these {len(names)} items"
        raise InputError(f"The model does not know {which}.")
    return marks


def as_positives(X: Any, y: Any, liked_from: float | None = None) -> tuple[pd.DataFrame, Any]:
    """Rows that need no ratings, and their values: `y`, a sparse matrix's own, or else ones."""
    frame = as_frame(X)
    if y is None and not frame.attrs.get("sparse"):
        y = np.full(len(frame), 1.0 if liked_from is None else liked_from)
    return frame, y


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
    if isinstance(y, pd.Series) and len(y) == len(frame) and not y.index.equals(frame.index):
        numbered = frame.index.equals(pd.RangeIndex(len(frame)))
        if not numbered and y.index.nlevels == 1 and y.index.isin(frame.index).all():
            warn("X and y have the same index in different orders. They are matched by position.")
    return frame, y


def _features(
    source: pd.DataFrame | None, side: str, ids: IdMap, names: dict[str, str]
) -> tuple[IdMap, SideFeatures | None]:
    if source is None:
        return ids, None
    table = read_feature_table(source, side, ids, DEFAULT_OPTIONS, names)
    warn(table.mismatch or table.doubt)
    return table.ids, table.features
