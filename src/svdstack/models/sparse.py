"""Ratings as compressed rows, for the models that work row by row."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from svdstack.features.ids import Codes
from svdstack.features.ratings import Dataset, Ratings
from svdstack.models.kernels import sorting
from svdstack.models.kernels.neighbours import Sparse
from svdstack.models.kernels.sorting import Indices, Offsets


def group_by(codes: Codes, n_codes: int) -> tuple[Offsets, Indices]:
    """A stable sort of codes below `n_codes`: (where each one's entries start, their positions)."""
    return sorting.group_rows(
        codes, codes, np.arange(n_codes), np.zeros(n_codes, np.int64), n_codes
    )


def compress(ratings: Ratings, n_users: int) -> Sparse:
    """A row for each user, with their items and values in the order of `ratings`."""
    starts, positions = group_by(ratings.pairs.users, n_users)
    return starts, ratings.pairs.items[positions], ratings.values[positions]


class UserRows(NamedTuple):
    """The ratings grouped by user. There is one more user, with none, who stands for new ones."""

    starts: Offsets
    positions: Indices
    """Each entry's row in the ratings."""
    items: Indices


def user_rows(data: Dataset) -> UserRows:
    starts, positions = group_by(data.ratings.pairs.users, data.n_users + 1)
    return UserRows(starts, positions, data.ratings.pairs.items[positions].view(np.uint32))


def implicit_matrix(data: Dataset) -> csr_array:
    """|N(u)|^-½ at each j in N(u), with a last row and column for new users and items."""
    rows = data.derived(user_rows)
    starts, items = sorting.merge_sets(
        (rows.starts, rows.positions, data.ratings.pairs.items),
        (*group_by(data.history.users, data.n_users + 1), data.history.items),
        np.arange(data.n_items),
        True,
    )
    sizes = np.diff(starts)
    values = np.repeat(sizes.clip(min=1).astype(np.float32) ** -0.5, sizes)
    return csr_array(
        (values, items.view(np.int32), starts), shape=(data.n_users + 1, data.n_items + 1)
    )
