"""Finding the column of events, and asking where no target is named."""

import numpy as np
import pytest

from impressions import make_shop
from svdstack import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions

TRAIN, TEST = make_shop(40)
NUMBERED = TRAIN.assign(action=TRAIN["action"].map({"view": 0, "buy": 1, "cart": 2}))


def load(train, test=None, history=None, **options):
    return load_competition(train, test, None, history, options=ReadOptions(**options), lists=5)


def test_the_column_is_the_one_that_holds_the_value(save):
    data = load(TRAIN, target_event="buy")
    assert data.implicit.events == ("buy", "cart", "view")
    assert np.bincount(data.ratings.values.astype(int)).tolist() == [0, 80, 160, 480]
    assert not data.implicit.allow_seen, "a view before a purchase is no return"
    others = [
        load(TRAIN.rename(columns={"action": "what"}), target_event="BUY"),
        load(TRAIN.rename(columns={"action": "label"}), target_event="buy"),
        load(save(TRAIN.to_csv(index=False, header=False)), target_event="buy"),
        load(TRAIN.assign(quantity=2), target_event="buy"),
    ]
    assert {other.fit_digest for other in others} == {data.fit_digest}


def test_a_number_that_two_columns_hold_needs_a_name():
    rows = NUMBERED.assign(size=NUMBERED.index % 3)
    assert load(rows, target_event="1").implicit.events == ("1", "2", "0")
    rows = rows.rename(columns={"action": "code"})
    with pytest.raises(InputError, match=r"both 'code' and 'size' hold '1'.*--columns event=NAME"):
        load(rows, target_event="1")
    assert load(rows, target_event="1", columns="event=code").implicit.events == ("1", "2", "0")


@pytest.mark.parametrize("rows", [TRAIN, TRAIN.rename(columns={"action": "x"}), NUMBERED])
def test_kinds_of_event_with_no_flag_are_a_question(rows):
    name = rows.columns[2]
    with pytest.raises(InputError, match=f"'{name}' seems to hold kinds of event.*skip={name}"):
        load(rows)
    assert not load(rows, columns=f"skip={name}").implicit.events


def test_a_type_of_item_is_no_kind_of_event():
    assert not load(TRAIN.drop(columns="action").assign(type=TRAIN["item"] % 3)).implicit.events


def test_a_target_that_never_occurs_is_refused():
    with pytest.raises(InputError, match=r"'order' never occurs.*'buy' \(80\), 'cart' \(160\)"):
        load(TRAIN, target_event="order")
    with pytest.raises(InputError, match="no column with kinds of event such as 'buy'"):
        load(TRAIN.drop(columns="action"), target_event="buy")


def test_a_history_adds_its_kinds_and_only_its_own_kind_makes_a_row_a_copy():
    buys, others = (TRAIN[(TRAIN["action"] == "buy") == is_buy] for is_buy in (True, False))
    files = [part.drop(columns="timestamp") for part in (buys, TRAIN)]
    data = load(files[0], history=files[1], target_event="buy")
    assert (data.implicit.events, data.n_history) == (("buy", "cart", "view"), len(others))


def test_only_the_tests_target_events_are_answers():
    views = TEST.assign(item=(TEST["item"] + 1) % 150, action="view")
    both = load(TRAIN, TEST.assign(action="buy").merge(views, how="outer"), target_event="buy")
    assert both.answers_digest == load(TRAIN, TEST, target_event="buy").answers_digest
    assert len(both.target_users.answers) == 40


def test_what_a_kind_is_called_changes_no_number():
    renamed = load(TRAIN.replace({"view": "a look"}), target_event="buy")
    assert renamed.ratings_digest == load(TRAIN, target_event="buy").ratings_digest


def test_a_later_file_with_no_header_has_the_first_ones_columns(save):
    rows = TRAIN.assign(category=9000 + TRAIN["item"] % 7).iloc[:, [0, 1, 4, 2, 3]]
    files = [save(rows[n::2].to_csv(index=False, header=False), f"{n}.csv") for n in (0, 1)]
    for data in (
        load(files, target_event="buy"),
        load(files[0], history=files[1], target_event="buy"),
    ):
        assert sorted(data.ratings.pairs.times) == sorted(rows["timestamp"])
