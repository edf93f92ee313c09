"""What a query's history holds, when it comes from --test-history."""

import pandas as pd
import pytest

from svdstack import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions

IN_ORDER = ReadOptions(in_order=True, allow_seen=True)
TRAIN = pd.DataFrame({"user": [*"uuuuuuvvvw"], "item": [*"abacadbcde"]})


def histories_of(data):
    rows = data.target_users.histories.pairs
    ids = {"user": data.users.decode(rows.users), "item": data.items.decode(rows.items)}
    frame = pd.DataFrame(ids | {"time": rows.times}).sort_values("time", kind="stable")
    return frame.groupby("user")["item"].agg("".join).to_dict()


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("a", "abacada"),
        ("ce", "abacadce"),
        ("ab", "ab"),
        ("abacad", "abacad"),
        ("abacade", "abacade"),
        ("ad", "abacad"),
    ],
)
def test_with_no_times_only_a_real_overlap_with_the_training_rows_counts_once(given, used):
    history = pd.DataFrame({"user": ["u"] * len(given) + ["new"], "item": [*given, "b"]})
    data = load_competition(TRAIN, test_history=history, options=IN_ORDER, lists=2)
    assert histories_of(data) == {"u": used, "new": "b"}
    assert any(note.startswith("For 1 of them, training rows") for note in data.notes)


def test_training_rows_after_the_history_are_left_out():
    train = TRAIN.assign(timestamp=range(1_700_000_000, 1_700_100_000, 10_000))
    history = pd.DataFrame({"user": "u", "item": [*"be"], "timestamp": [1700010000, 1700025000]})
    data = load_competition(train, test_history=history, lists=2)
    assert histories_of(data) == {"u": "abae"}


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([1, 2, 3], {"1": "54", "2": "312", "3": "25"}),
        ([2, 0, 1], {"0": "54", "1": "312", "2": "25"}),
        (["z", "x", "y"], {"z": "54", "x": "312", "y": "25"}),
    ],
)
def test_lines_with_no_ids_belong_to_the_samples_users(ids, expected, save):
    files = {
        "train": save("1 2 3 4\n2 3 5\n5 1 4\n3 4\n", "train.txt"),
        "test_history": save("5 4\n3 1 2\n2 5\n", "history.txt"),
        "options": ReadOptions(in_order=True, columns="items"),
        "lists": 2,
    }
    sample = pd.DataFrame({"session": ids, "items": "1 2"})
    assert histories_of(load_competition(**files, sample_submission=sample)) == expected
    with pytest.raises(InputError, match="3 lines with no ids, and 2 users"):
        load_competition(**files, sample_submission=sample[:2])
