"""The re-ranker's features from past interactions."""

import numpy as np

from svdstack.data.candidates import Candidates
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.queries import Histories
from svdstack.features.interaction_features import InteractionFeatures


def test_they_count_and_date_what_a_user_has_had():
    pairs = Pairs(np.int32([0, 0, 0, 1]), np.int32([0, 0, 1, 0]), np.float64([0, 30, 40, 10]))
    known = Ratings(pairs, np.ones(4, np.float32))
    candidates = Candidates.by_user(Pairs(np.int32([0, 1, -1]), np.int32([0, 1, 0])), 2)
    queries = Histories(known, 2).queries(candidates.users)
    columns = InteractionFeatures(repeats=True).fit(known)(queries, candidates)
    expected = {
        "times had": [2, 0, 0],
        "time since had": [0.25, np.nan, np.nan],
        "user: count": np.log([4, 2, 1]),
        "item: mean age": [2 / 3, 0, 2 / 3],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(columns[name].values, values, rtol=1e-3)


def test_a_huge_count_stays_finite():
    known = Ratings(Pairs(np.int32([0, 1]), np.int32([0, 1])), np.float32([1, 350_000]))
    candidates = Candidates.by_user(known.pairs, 2)
    queries = Histories(known, 2).queries(candidates.users)
    columns = InteractionFeatures(repeats=False).fit(known)(queries, candidates)
    assert columns["item: mean value"].values.tolist() == [1, 65_504]
