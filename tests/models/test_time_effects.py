"""The time effects that the factor models share."""

import numpy as np

from svdstack.io.estimator_input import encode_training
from svdstack.models.svd.time_effects import Windows, locate, time_terms


def test_time_terms_locate_their_own_ratings_as_they_would_any(small_demo):
    train = small_demo.train
    data = encode_training(train.drop(columns="rating"), train["rating"], None, None, None)[2]
    located = time_terms(data)
    assert sum(isinstance(term, Windows) for term, _, _ in located) > 2
    for term, *found in located:
        np.testing.assert_array_equal(found, locate(term, data.ratings.pairs))
