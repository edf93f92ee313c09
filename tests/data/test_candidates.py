"""Candidates: the union of the retrievers' lists, and the best of them."""

import numpy as np
import pytest

from svdstack.data.candidates import Candidates, Top


@pytest.mark.parametrize("n", [5, 300])
def test_candidates_are_the_union_of_the_lists_and_are_sorted_stably(n):
    rng, users = np.random.default_rng(0), np.arange(3, dtype=np.int32)
    tops = [Top(rng.integers(-1, 400, (3, 200), np.int32), np.ones((3, 200))) for _ in range(2)]
    candidates = Candidates.union(users, tops, 200, 400)
    scores = (candidates.pairs.items % 7).astype(np.float32)
    for user, best in enumerate(candidates.best(scores, n).items):
        union = {*tops[0].items[user], *tops[1].items[user]} - {-1}
        expected = sorted(union, key=lambda item: (-(item % 7), item))
        assert best.tolist() == [*expected, *[-1] * n][:n]
    with pytest.raises(IndexError, match="there are 300 items"):
        Candidates.union(users, tops, 200, 300)
