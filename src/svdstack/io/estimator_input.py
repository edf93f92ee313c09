"""The arrays and DataFrames that an estimator is given, read as files are."""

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

from svdstack.arrays import Codes, Floats, Mask
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Dataset, Layout, Pairs, Ratings
from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.context import choose_context
from svdstack.io.context_checks import (
    NONE_REQUIRED,
    ColumnCheck,
    RequiredColumns,
    check_same_unit,
    context_like,
)
from svdstack.io.formats import shown
from svdstack.io.formats.typed import entries_of, open_frame
from svdstack.io.id_columns import match_spelling, read_ids
from svdstack.io.names import is_id_name, meaning_of, meant_by, plain
from svdstack.io.numeric_columns import are_labels, are_numbers, read_numbers
from svdstack.io.options import DEFAULT_OPTIONS, Purpose, ReadOptions
from svdstack.io.rating_checks import check_all_are_ratings
from svdstack.io.rows import ParsedRows, check_some_are_known, read_rows
from svdstack.io.schema import resolve
from svdstack.io.schema.from_values import TWO_VALUES
from svdstack.io.schema.roles import SIDES, UNTRAINED, Schema, TrainingInfo
from svdstack.io.side_tables import read_side_tables
from svdstack.io.table import read_tables, table_of

_MANY_ROWS = 20
"""With fewer rows, it is no sign of a mistake that all their ids are new."""
_UNRATED = ReadOptions(implicit=True, context=False)
NewRows = tuple[IdMap, Ratings]


def encode_pairs(X: Any, model: TrainingInfo, required: RequiredColumns = NONE_REQUIRED) -> Pairs:
    """Encode rows to predict in a trained model's codes, and check their columns."""
    frame = as_frame(X, model.layout.names)
    if not len(frame):
        return Pairs.empty().with_columns(context_like({}, model, 0))
    rows = read_later_rows(frame, model)
    if len(rows) >= _MANY_ROWS:
        check_some_are_known(rows, model)
    pairs = pairs_of(rows, model.users.encode(rows.users), model.items.encode(rows.items), model)
    check = ColumnCheck(required)
    check.add(rows.times is not None, rows.context, pairs.context)
    check.finish()
    return pairs


def read_later_rows(
    frame: pd.DataFrame, model: TrainingInfo, ratings: Floats | None = None, name: str = "X"
) -> ParsedRows:
    """Parse rows that come after training, spelling their ids as the model's."""
    options = ReadOptions(ignore_times=model.layout.moment is None)
    return read_rows(schema_of(frame, "test", options, model, ratings, name), model)


def encode_new_ratings(X: Any, y: Any, model: TrainingInfo) -> NewRows:
    """The model's users extended by any new ones, and the rows. Their items may be UNKNOWN."""
    return encode_rated_rows(*_with_ratings(X, y, model), model)


def encode_rated_rows(frame: pd.DataFrame, values: Floats, model: TrainingInfo) -> NewRows:
    rows = read_later_rows(frame, model, values)
    users, codes = model.users.extend(rows.users)
    return users, Ratings(pairs_of(rows, codes, model.items.encode(rows.items), model), values)


def encode_new_events(X: Any, model: TrainingInfo) -> NewRows:
    """`encode_new_ratings` for a model of several kinds of event."""
    rows = read_later_rows(as_frame(X, model.layout.names), model)
    users, codes = model.users.extend(rows.users)
    pairs = pairs_of(rows, codes, model.items.encode(rows.items), model)
    return users, Ratings(pairs, rows.kinds_of_event(model))


def pairs_of(rows: ParsedRows, users: Codes, items: Codes, model: TrainingInfo) -> Pairs:
    """The rows under the given codes, with their context parsed as in training."""
    context = context_like(rows.context, model, len(users))
    for name in context.keys() & model.context.keys():
        # Rows to predict may well be chosen for their large values, so only the range counts.
        check_same_unit(name, model.context[name], context[name], rows.name, tail=0)
    return Pairs(users, items, rows.times, context)


def encode_users(names: Any, model: TrainingInfo, fallback: bool = False) -> tuple[pd.Index, Codes]:
    """The ids and codes of one user or several. Without `fallback` the model must know them all."""
    names = id_column(names, "user", model)
    codes = model.users.encode(names)
    if (codes == UNKNOWN).any() and not fallback:
        raise InputError(
            f"The model does not know user {str(names[int(codes.argmin())])!r}. Give some of their "
            "ratings with --ratings (fold_in() in Python), or ask for --fallback."
        )
    return model.users.decode(codes).where(codes != UNKNOWN, names), codes


def mark_items(names: Any, model: TrainingInfo) -> Mask:
    """A mask over the item codes. Unknown names are ignored, unless all are unknown."""
    names = id_column(names, "item", model)
    marks = np.isin(np.arange(len(model.items)), model.items.encode(names))
    if not marks.any():
        which = f"item {str(names[0])!r}" if len(names) == 1 else f"any of these {len(names)} items"
        raise InputError(f"The model does not know {which}.")
    return marks


def as_positives(
    X: Any, y: Any, model: TrainingInfo = UNTRAINED, liked_from: float | None = None
) -> tuple[pd.DataFrame, Floats]:
    """The interactions and their counts, from `y`, a column of `X`, or else ones.

    Rows with a count of 0 are dropped. With `liked_from` the values are ratings, and all stay.
    """
    check_same_order(X, y)
    frame = as_frame(X, model.layout.names)
    values = None if y is None else rating_values(y, len(frame))
    if (at := count_column(frame, model, values)) is not None:
        column = frame.iloc[:, at]
        if values is None:
            values = rating_values(column, len(frame))
        elif not np.ptp(values) and not frame.attrs.get("sparse") and (column == 0).any():
            raise InputError(
                f"y makes every row a positive, but the column {shown(column.name)} of X has "
                "zeros. Give that column as y, or drop it."
            )
        frame = _without(frame, at)
    elif values is None:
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


def count_column(frame: pd.DataFrame, model: TrainingInfo, y: Floats | None = None) -> int | None:
    """The position of the column that holds the interactions' counts or labels, if any."""
    if frame.shape[1] == 2 or not len(frame):
        return None
    schema = schema_of(frame, "test", _UNRATED, model)
    at, free = schema.at("rating"), schema.free()
    if y is not None:
        return at if schema.table.header else None
    if at is not None and schema.roles[at].why == TWO_VALUES:
        free, at = [at], None
    columns = {n: schema.columns[n] for n in free if not is_id_name(schema.name_of(n))}
    for n, cells in columns.items() if at is None else ():
        may_be = are_labels(cells.examples) or (len(columns) == 1 and are_numbers(cells.examples))
        if may_be and not cells.is_constant and not meant_by(schema.name_of(n)):
            raise InputError(
                f"The column {schema.table.title(n)} of X may hold counts or labels, but every "
                "row would count as one positive. Give that column as y, or drop it. If it holds "
                "times, name it 'time'."
            )
    return at


def check_no_times_are_taken_for_counts(X: Any) -> None:
    """Refuse an unnamed third column for a retriever that uses times: it may be counts or times."""
    frame = as_frame(X)
    if not any(isinstance(name, str) for name in frame) and count_column(frame, UNTRAINED):
        raise InputError(
            "The third column of X may be counts or times. Give X as a DataFrame in which it is "
            "named 'count' or 'time'."
        )


def _without(frame: pd.DataFrame, at: int) -> pd.DataFrame:
    rest: pd.DataFrame = frame.iloc[:, np.arange(frame.shape[1]) != at]
    rest.attrs = {}
    return rest


def check_same_order(X: object, y: object) -> None:
    """Refuse an `X` and a `y` whose indexes have the same labels in different orders."""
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
    given = pd.Series(np.asarray(y).reshape(-1), name="y")
    if len(given) != n_rows or not n_rows:
        raise InputError(f"There are {n_rows} rows and {len(given)} ratings.")
    table = table_of(open_frame(given.to_frame(), "y"))
    values = read_numbers(table.columns[0], table, None, np.float32)
    if len(bad := np.flatnonzero(np.isnan(values))):
        raise InputError(
            f"The rating in row {bad[0] + 1} is {given[bad[0]]}. Ratings must be numbers."
        )
    return values


def encode_training(
    X: Any,
    y: Any,
    history: Any,
    user_features: Any,
    item_features: Any,
    options: ReadOptions = DEFAULT_OPTIONS,
) -> tuple[IdMap, IdMap, Dataset, Layout]:
    """Encode what `fit` was given. `options` choose the context, and say if `y` is ratings."""
    frame, values = _with_ratings(X, y, UNTRAINED)
    rows = read_rows(schema := schema_of(frame, "train", options, UNTRAINED, values))
    _check_columns(schema, values)
    check_all_are_ratings(values, schema.table, options, in_fit=True)
    raw_context = {name: [raw] for name, raw in rows.context.items()}
    context, left_out = choose_context(raw_context, values, rows.times, options)
    for name, why in left_out.items():
        warn(f"{shown(name)} is not used: {why}.")
    ids, rated = UNTRAINED.extended(rows.users, rows.items)
    rated = replace(rated, times=rows.times, context=context)
    layout = Layout.of(rated, rows.id_names, time_format=rows.time_format)

    looked = Pairs.empty()
    if history is not None and len(history := as_frame(history, layout.names)):
        known = TrainingInfo.of_model(ids.users, ids.items, Layout(layout.names))
        seen = read_later_rows(history, known, name="history")
        if len(seen) >= _MANY_ROWS:
            check_some_are_known(seen, known)
        ids, looked = ids.extended(seen.users, seen.items)
    known = TrainingInfo.of_model(ids.users, ids.items, layout)
    of_users = read_tables(user_features, "user features", DEFAULT_OPTIONS)
    of_items = read_tables(item_features, "item features", DEFAULT_OPTIONS)
    users, about_users, *_ = read_side_tables(of_users, "user", known, DEFAULT_OPTIONS)
    items, about_items, *_ = read_side_tables(of_items, "item", known, DEFAULT_OPTIONS)
    data = Dataset(Ratings(rated, values), len(users), len(items), looked, about_users, about_items)
    return users, items, data, layout


def _check_columns(schema: Schema, ratings: Floats) -> None:
    """Refuse an `X` that holds the ratings as a column, and warn of columns that are not used."""
    table = schema.table
    others = [*schema.free(), *schema.all_of("context", "time")]
    for at in others if np.ptp(ratings) else ():
        cells = table.columns[at]
        is_suspect = cells.holds_numbers and (table.width == 4 or meant_by(schema.name_of(at)))
        if is_suspect and np.array_equal(read_numbers(cells, table, ".", np.float32), ratings):
            raise InputError(f"The column {table.title(at)} of X is the ratings: drop it.")
    if schema.free() and table.header:
        warn(
            f"These columns of X are not used: {', '.join(map(table.title, schema.free()))}. "
            "What describes a user or an item goes in user_features or item_features, and the "
            "time in a column named 'time'."
        )


def _with_ratings(X: Any, y: Any, model: TrainingInfo) -> tuple[pd.DataFrame, Floats]:
    """`X` as a frame, and the ratings. With no `y`, or in a sparse matrix, they come from `X`."""
    check_same_order(X, y)
    frame = as_frame(X, model.layout.names)
    if y is None or frame.attrs.get("sparse"):
        claims = [(meaning_of(str(name)) or ("", 0), at) for at, name in enumerate(frame)]
        if not (named := sorted((doubt, at) for (what, doubt), at in claims if what == "rating")):
            raise InputError("Give the ratings as y, or in a column of X that is named 'rating'.")
        frame, y = _without(frame, named[0][1]), frame.iloc[:, named[0][1]] if y is None else y
    return frame, rating_values(y, len(frame))


_OURS = str(Path(__file__).parents[1])
_MOST_UNNAMED = 4
"""The most columns that `X` can have without names: a user, an item, a rating and a time."""


def warn(doubt: str | None) -> None:
    """Issue a warning, if there is one, that points at the user's own line."""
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
    """Whether `X` is `(users, items)`. A list of two or three short arrays is rows instead."""
    if not isinstance(X, tuple | list) or len(X) not in (2, 3):
        return False
    if all(isinstance(part, pd.Series | pd.Index | np.ndarray) and part.ndim == 1 for part in X):
        return isinstance(X, tuple) or len(X[0]) > _MOST_UNNAMED
    return all(isinstance(part, list | tuple) and len(part) > _MOST_UNNAMED for part in X)


def schema_of(
    frame: pd.DataFrame,
    purpose: Purpose,
    options: ReadOptions,
    known: TrainingInfo,
    ratings: Floats | None = None,
    name: str = "X",
) -> Schema:
    """Resolve a frame. Columns with unknown names are the user, the item and any time, in order."""
    is_named = any(isinstance(label, str) and not label.isdigit() for label in frame)
    most = _MOST_UNNAMED - (purpose != "test" or known.layout.moment is not None)
    if frame.shape[1] < 2 or (not is_named and frame.shape[1] > most) or _is_a_matrix(frame):
        raise InputError(
            f"X has {len(frame):,} rows of {frame.shape[1]:,} columns. It must have one row for "
            "each pair: the user, the item and optionally a time. Further columns need names. "
            "A matrix of users by items must be a SciPy sparse one."
        )
    frame = frame.reset_index(drop=True)
    frame = frame if is_named else frame.set_axis(range(frame.shape[1]), axis=1)
    table = table_of(open_frame(frame, name))
    if ratings is not None:
        table = table.with_column(Cells(pa.array(ratings), pa.float32()))
    if known.layout.moment is not None:
        known = replace(known, order=[(what, "") for what in (*SIDES, "time")])
    return resolve(table, purpose, options, known, by_place=True, has_ratings=ratings is not None)


def _is_a_matrix(frame: pd.DataFrame) -> bool:
    """Whether it is a crosstab or a pivot table, whose cells would be mistaken for ids."""
    named = [at for at, n in enumerate(frame) if meant_by(n) in SIDES or is_id_name(str(n))]
    if len(named) > 1 or sum(kind.kind not in "biuf" for kind in frame.dtypes) > 1:
        return False
    if frame.columns.name is not None or frame.shape[1] <= 3:
        return frame.columns.name is not None
    is_sparse = not named and frame.iloc[:, :2].duplicated().mean() > 0.5
    return bool(frame.iloc[:, named[0] if named else 0].is_unique or is_sparse)


def id_column(ids: Any, side: str, known: TrainingInfo) -> pd.Index:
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
    labels = match_spelling(
        read_ids(table.columns[0], side, table), known.ids(side), side, table.name
    )
    return pd.Index(labels, dtype="str")
