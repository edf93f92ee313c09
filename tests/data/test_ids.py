import numpy as np
import pandas as pd
import pytest

from svdstack.data.ids import UNKNOWN, IdMap


@pytest.mark.parametrize("n_more", [0, 200], ids=["few", "many"])
@pytest.mark.parametrize("form", [list, pd.Index, pd.Categorical])
def test_a_few_ids_are_encoded_as_many_are(n_more, form):
    known, more = IdMap(["7", "007", "a b"]), [f"id{n}" for n in range(n_more)]
    ids = form(["new", "7.0", " a b", "007", "\u200bnew", "New", "new", *more])
    assert known.encode(ids)[:7].tolist() == [UNKNOWN, 0, 2, 1, UNKNOWN, UNKNOWN, UNKNOWN]
    extended, codes = known.extend(ids)
    assert extended.labels.tolist() == ["7", "007", "a b", "new", "New", *more]
    assert codes.dtype == np.int32
    assert codes.tolist() == [3, 0, 2, 1, 3, 4, 3, *range(5, 5 + n_more)]


@pytest.mark.parametrize(
    ("key", "is_like"), [("42", True), ("ANN", True), ("ZOE\u0308", True), ("420", False)]
)
def test_an_id_is_like_one_in_another_case_or_with_other_zeros(key, is_like):
    assert IdMap(["0042", "ann", "zoë"]).has_any_like(pd.Index([key])) == is_like
