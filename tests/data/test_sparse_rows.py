"""Sparse rows against dense arrays."""

import numpy as np

from svdstack.data.sparse_rows import SparseRows, implicit_sets


def test_rows_and_entries_are_selected_as_in_a_dense_array(tiny):
    ratings, dense = tiny.ratings, np.zeros((tiny.n_users + 1, tiny.n_items))
    dense[ratings.pairs.users, ratings.pairs.items] = ratings.values
    rows = SparseRows.of_ratings(ratings, tiny.n_users, tiny.n_items)
    assert (rows.columns[: rows.sizes[0]] == ratings.pairs.items[ratings.pairs.users == 0]).all()
    chosen = np.array([3, -1, 0, 3])
    assert (rows.take(chosen).matrix.toarray() == dense[chosen]).all()
    assert (rows.where(rows.values > 3).matrix.toarray() == (dense * (dense > 3))[:-1]).all()


def test_an_implicit_set_has_each_rated_or_seen_item_once(tiny):
    seen = np.zeros((tiny.n_users + 1, tiny.n_items + 1))
    for pairs in (tiny.ratings.pairs, tiny.history):
        seen[pairs.users, pairs.items] = 1
    expected = seen / np.sqrt(seen.sum(axis=1, keepdims=True).clip(min=1))
    np.testing.assert_allclose(implicit_sets(tiny).matrix.toarray(), expected, rtol=1e-6)
