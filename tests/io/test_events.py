"""Finding the column of events, and asking where no target is named."""

import itertools

import numpy as np
import pandas as pd
import pytest

import svdstack
from impressions import make_shop
from svdstack import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions

TRAIN, TEST = make_shop(40)
KINDS = ("views", "carts", "buys")
NUMBERED = TRAIN.assign(action=TRAIN["action"].map({"view": 0, "buy": 1, "cart": 2}))


def load(train, test=None, history=None, sample=None, **options):
    return load_competition(train, test, sample, history, options=ReadOptions(**options), lists=5)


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


def otto_sample(layout):
    rows = pd.DataFrame(itertools.product((3, 1), KINDS), columns=["user", "type"])
    rows["labels"] = "7 8 9 10 11"
    keys = rows["user"].astype(str) + "_" + rows["type"]
    keyed = pd.DataFrame({"session_type": keys, "labels": rows["labels"]})
    return keyed if layout == "key" else rows


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("key", ["session_type,labels", "3_buys,{}", "1_buys,{}"]),
        ("column", ["user,type,labels", "3,buys,{}", "1,buys,{}"]),
    ],
)
def test_of_a_sample_with_a_row_for_each_kind_only_the_targets_are_written(layout, expected, save):
    sample = save(otto_sample(layout).to_csv(index=False), "sample.csv")
    data = load(TRAIN, sample=sample, target_event="buy")
    assert "only the rows for 'buys'" in "".join(data.notes)
    written = data.template.write([range(5)] * 2, sample.with_name("out.csv")).read_text()
    assert written.splitlines() == [row.format(" ".join(data.items.labels[:5])) for row in expected]

    with pytest.raises(InputError, match=r"'buys, carts, views'.*--target-event"):
        load(TRAIN, sample=sample, columns="skip=action")
    with pytest.raises(InputError, match="Keep only the rows of one kind"):
        load(NUMBERED, sample=sample, target_event="1")


def test_a_sample_with_a_column_for_each_kind_needs_one_to_be_named(save):
    sample = save(["user,views,buys", "3,7 8 9 10 11,7 8 9 10 11"], "sample.csv")
    with pytest.raises(InputError, match="--submission-columns item=NAME"):
        load(TRAIN, sample=sample, target_event="buy")
    data = load(TRAIN, sample=sample, target_event="buy", submission_columns="item=buys")
    written = data.template.write([range(5)], sample.with_name("out.csv")).read_text()
    assert written.splitlines()[1] == "3,7 8 9 10 11," + " ".join(data.items.labels[:5])


def test_lists_and_answers_of_several_kinds_are_scored_for_the_target(save):
    lists = ["key,labels", "1_views,5 6", "1_buys,7 8", "2_views,5 6", "2_buys,8 9"]
    answers = ["user,type,item", "1,views,5", "1,buys,7", "2,views,6", "2,buys,9"]
    files = save(lists, "lists.csv"), save(answers, "answers.csv")
    assert svdstack.score(*files, metric="mrr@2", target_event="buys").score == 0.75
    plain = save(["user,items", "1,7 8", "2,8 9"], "plain.csv")
    for submission in (files[0], plain):
        with pytest.raises(InputError, match="--target-event"):
            svdstack.score(submission, files[1], metric="mrr@2")


def test_a_kind_is_one_however_it_is_typed():
    rows = TRAIN.copy()
    rows.loc[rows.index[rows["action"] == "buy"][:2], "action"] = ["buy.", "\uff42uy"]
    assert load(rows, target_event="buy").fit_digest == load(TRAIN, target_event="buy").fit_digest
