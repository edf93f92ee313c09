"""A data set as rows of users, for the models that work row by row."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from svdstack.features.ratings import Dataset, Pairs
from svdstack.models.kernels import sorting
from svdstack.models.kernels.sorting import Indices, Offsets


class UserRows(NamedTuple):
    """The ratings grouped by user. There is one more user, with none, who stands for new ones."""

    starts: Offsets
    positions: Indices
    """Each entry's row in the ratings."""
    items: Indices


def user_rows(data: Dataset) -> UserRows:
    starts, positions = _grouped(data, data.ratings.pairs)
    return UserRows(starts, positions, data.ratings.pairs.items[positions].view(np.uint32))


def implicit_matrix(data: Dataset) -> csr_array:
    """|N(u)|^-½ at each j in N(u), with a last row and column for new users and items."""
    rows = data.derived(user_rows)
    starts, items = sorting.merge_sets(
        (rows.starts, rows.positions, data.ratings.pairs.items),
        (*_grouped(data, data.history), data.history.items),
        np.arange(data.n_items),
        True,
    )
    sizes = np.diff(starts)
    values = np.repeat(sizes.clip(min=1).astype(np.float32) ** -0.5, sizes)
    return csr_array(
        (values, items.view(np.int32), starts), shape=(data.n_users + 1, data.n_items + 1)
    )


def _grouped(data: Dataset, pairs: Pairs) -> tuple[Offsets, Indices]:
    by_user, by_item = np.arange(data.n_users), np.zeros(data.n_items, np.int64)
    return sorting.group_rows(pairs.users, pairs.items, by_user, by_item, data.n_users + 1)
