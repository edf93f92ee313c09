"""The lists that a table holds: whose they are, their order, and which items are answers."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.data.ids import IdMap
from svdstack.data.interactions import Pairs
from svdstack.io.cells import Positions
from svdstack.io.names import is_count_name
from svdstack.io.rows import Rows, one_item_a_row
from svdstack.io.schema.roles import Schema


def key_of(ids: Mapping[str, pd.Categorical]) -> pd.Categorical:
    """Whose each list is: the user's, or else the row's."""
    return ids["user"] if "user" in ids else ids["id"]


def items_of(schema: Schema) -> pd.Index:
    """Every item that a table names."""
    cells = one_item_a_row(schema).cells("item")
    return IdMap(() if cells is None else cells.distinct.to_pandas()).labels


def rows_with_items(schema: Schema) -> NDArray[np.bool_]:
    """A user with no answer may have a row whose item is empty."""
    if schema.has_lists or (items := schema.cells("item")) is None:
        return np.ones(len(schema.table), bool)
    return np.asarray(items.categorical() != "")


def places_in_keys(schema: Schema) -> NDArray[np.float64]:
    """Of keys such as `45_11`, the number that is not the user. It is 0 where there is none."""
    at = schema.at("user")
    if at is None or not (pattern := schema.roles[at].pattern):
        return np.zeros(len(schema.table))
    other_half = pattern.replace("(?:", "(").replace("(?P<a>", "(?:")
    texts = schema.table.columns[at].text().to_pandas().str.extract(other_half)[0]
    return np.asarray(pd.to_numeric(texts, errors="coerce").fillna(0), np.float64)


def positives_in(answers: Rows, liked_from: float | None) -> Positions:
    """The rows that are not rated too low, or marked with 0 or less."""
    values = answers.ratings
    if values is None or np.isnan(values).all():
        return np.arange(len(answers))
    is_rated = liked_from is not None and not np.isin(values, (0, 1)).all()
    return np.flatnonzero(values >= values.dtype.type(liked_from) if is_rated else values > 0)


def grades_in(answers: Rows, rows: Positions) -> NDArray[np.float64] | None:
    """How relevant these rows are, if they differ. A count of plays is no grade."""
    schema, at = answers.schema, answers.schema.at("rating")
    if answers.ratings is None or at is None or schema.options.liked_from is not None:
        return None
    grades = answers.ratings[rows].astype(np.float64)
    is_graded = np.ptp(grades) > 0 and not is_count_name(schema.name_of(at))
    return grades if is_graded else None


def are_filler(pairs: Pairs) -> bool:
    """Whether several users' distinct pairs are all the same list."""
    n_users = len(np.unique(pairs.users))
    return n_users > 2 and n_users * len(np.unique(pairs.items)) == len(pairs)
