import numpy as np
import pandas as pd
import pytest

from svdstack.data import archive
from svdstack.data.columns import Column
from svdstack.data.interactions import Pairs


def pairs_of(frame):
    context = {
        "place": Column("category", pd.Categorical(frame["place"])),
        "price": Column("number", frame["price"].to_numpy()),
    }
    codes = (frame[side].to_numpy(np.int32) for side in ("user", "item"))
    return Pairs(*codes, frame["time"].to_numpy(), context)


def assert_holds(pairs, frame):
    columns = {"user": pairs.users, "item": pairs.items, "time": pairs.times}
    columns |= {name: np.asarray(column.values) for name, column in pairs.context.items()}
    expected = frame.reset_index(drop=True)
    pd.testing.assert_frame_equal(pd.DataFrame(columns), expected, check_dtype=False)


@pytest.fixture
def frame():
    rows = [[0, 5, 10.0, "home", 1.5], [1, 6, 20.0, None, np.nan], [2, 7, 30.0, "work", 3.0]]
    return pd.DataFrame(rows, columns=["user", "item", "time", "place", "price"])


def test_further_columns_follow_their_rows(frame):
    pairs = pairs_of(frame)
    assert_holds(pairs.take(np.array([2, 1])), frame.iloc[[2, 1]])
    assert_holds(Pairs.joined(pairs_of(frame[2:]), pairs_of(frame[:2])), frame.iloc[[2, 0, 1]])
    assert_holds(pairs.transposed(), frame.assign(user=frame["item"], item=frame["user"]))


def test_joining_keeps_the_columns_that_every_part_has(frame):
    pairs = pairs_of(frame)
    poorer = Pairs(pairs.users, pairs.items, context={"price": pairs.context["price"]})
    joined = Pairs.joined(pairs, poorer)
    assert (joined.times, list(joined.context), len(joined)) == (None, ["price"], 6)


def test_further_columns_are_stored(frame, tmp_path):
    archive.write(tmp_path / "pairs", pairs_of(frame))
    assert_holds(archive.read(tmp_path / "pairs"), frame)
