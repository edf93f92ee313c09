"""The features of a history, against counts made by hand."""

import numpy as np
import pytest

from svdstack.data.candidates import Candidates
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.queries import Histories
from svdstack.data.sparse_rows import SparseRows
from svdstack.features.sequence_features import SequenceFeatures

A, B, C, D = range(4)
TRAINED = [[A, B, C], [A, B], [A, C], [D, A, B]]


def rows_of(sequences):
    users = np.repeat(np.arange(len(sequences), dtype=np.int32), [*map(len, sequences)])
    times = np.concatenate([1000.0 * n + np.arange(len(one)) for n, one in enumerate(sequences)])
    return Ratings(
        Pairs(users, np.int32(np.concatenate(sequences)), times), np.ones(len(users), "f")
    )


@pytest.fixture(scope="module")
def features():
    """Of the items A to D, and a new one, for the history B, D, B, A."""
    genres = SparseRows.of(np.float32([[1, 0], [0, 1], [1, 0], [0, 0], [0, 0]]))
    queries = Histories(rows_of([[B, D, B, A]]), 5).queries(np.int32([0]))
    candidates = Candidates.by_user(Pairs(np.zeros(5, np.int32), np.arange(5, dtype=np.int32)), 5)
    columns = SequenceFeatures(True, genres).fit(rows_of(TRAINED))(queries, candidates)
    return {name: np.float64(column.values) for name, column in columns.items()}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("last step: times that it came next", np.log1p([0, 3, 1, 0, 0])),
        ("last step: its share of what came next", np.array([0, 3, 1, 0, 0]) / (4 + 5)),
        ("last step: similarity, after", [0, 3 / (9 * 8) ** 0.5, 1.5 / (9 * 7) ** 0.5, 0, 0]),
        ("last step: similarity, before", [0, 0, 0, 1 / (9 * 6) ** 0.5, 0]),
        ("second last step: similarity, after", [0, 0, 1 / (8 * 7) ** 0.5, 0, 0]),
        ("steps since had", [0, 1, np.nan, 2, np.nan]),
        ("times had, faded", [1, 0.8 + 0.8**3, 0, 0.8**2, 0]),
        ("share of steps that had it", [0.25, 0.5, 0, 0.25, 0]),
        ("history: share of repeats", [0.25] * 5),
        ("last step: share of its side values", [1, 0, 1, 0, 0]),
        ("second last step: share of its side values", [0, 1, 0, 0, 0]),
        ("item: count in the 50th before", np.log1p([1, 1, 1, 0, 0])),
        ("item: count in the 50th after", [0] * 5),
    ],
)
def test_a_feature(features, name, expected):
    np.testing.assert_allclose(features[name], expected, rtol=2e-3)
