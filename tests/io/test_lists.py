"""The files of list competitions: reading, writing in the sample's layout, scoring, splitting."""

import json

import numpy as np
import pandas as pd
import pytest

from svdstack import InputError
from svdstack.data.synthetic import make_shop
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions

PAIRS = [("7", "31"), ("7", "52"), ("7", "09"), ("8", "31"), ("9", "14"), ("9", "52")]
PAIRS += [(user, item) for user in "56" for item in ("14", "31")]
LINES = [f"{user},{item}" for user, item in PAIRS]


@pytest.mark.parametrize(
    ("lines", "columns"),
    [
        (["user,item", *LINES], None),
        (LINES, None),
        (["row,col,data", *(f"{line},1.0" for line in LINES)], None),
        (["7 31 52 09", "8 31", "9 14 52", "5 14 31", "6 14 31"], None),
        (["7\t31\t52\t09\r", "8\t31\r", "9\t14\t52", "5\t14\t31", "6\t14\t31"], "user,items"),
        (["user_id,item_list", "7,31 52 09", "8,31", "9,14 52", "5,14 31", "6,14 31"], None),
        (
            [
                "user,items",
                '7,"[31, 52, 09]"',
                "8,[31]",
                '9,"[14, 52]"',
                '5,"[14,31]"',
                '6,"[14,31]"',
            ],
            None,
        ),
        (
            ["t_dat,customer_id,article_id,price"]
            + [f"2020-09-1{n},{line},0.0{n + 1}" for n, line in enumerate(LINES)],
            None,
        ),
    ],
)
def test_layouts_of_interactions(lines, columns, save):
    data = load_competition(save(lines), options=ReadOptions(columns=columns), lists=2)
    pairs = data.ratings.pairs
    users, items = data.users.decode(pairs.users), data.items.decode(pairs.items)
    assert list(zip(users, items, strict=True)) == PAIRS
    assert (data.ratings.values == 1).all()
    assert (pairs.times is not None) == lines[0].startswith("t_dat")


def test_counts_are_confidence_and_repeats_add_up(save):
    rows = ["user,item,count", *(f"{line},2" for line in LINES), "7,31,4"]
    assert load_competition(save(rows), lists=1).ratings.values.tolist() == [6, *[2] * 9]


def test_a_side_table_may_be_triples(save):
    train = save(["row,col,data", *(f"{line},1.0" for line in LINES)])
    triples = save(["row,col,data", "31,0,1.0", "52,0,1.0", "52,1,1.0", "14,1,1.0"], "icm.csv")
    data = load_competition(train, item_features=triples, lists=2)
    rows = data.item_features.matrix[data.items.encode(["31", "52", "14", "09"])].toarray() > 0
    assert (1 * rows @ rows.T).tolist() == [[1, 1, 0, 0], [1, 2, 1, 0], [0, 1, 1, 0], [0] * 4]


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (None, "user,items\n9,09 31\n8,52 14\n"),
        ("user_id,item_list\n9,1 2\n8,1 2\n", "user_id,item_list\n9,09 31\n8,52 14\n"),
        ("customer,prediction\n8,1|2\n9,1|2\n", "customer,prediction\n8,09|31\n9,52|14\n"),
        ('user,items\n9,"[1, 2]"\n8,"[1, 2]"\n', 'user,items\n9,"[09, 31]"\n8,"[52, 14]"\n'),
        ("user;item1;item2\n9;1;2\n8;1;2\n", "user;item1;item2\n9;09;31\n8;52;14\n"),
        ("9 1 2\n8 1 2\n", "9 09 31\n8 52 14\n"),
        (
            "user,item,rank\n9,1,1\n9,2,2\n8,1,1\n8,2,2\n",
            "user,item,rank\n9,09,1\n9,31,2\n8,52,1\n8,14,2\n",
        ),
    ],
)
def test_lists_are_written_like_the_sample_and_scored(sample, expected, save, command, tmp_path):
    test, sample = save(["user", "9", "8"], "test.csv"), sample and save(sample, "sample.csv")
    data = load_competition(save(["user,item", *LINES]), test, sample, lists=2)
    lists = data.items.encode(["09", "31", "52", "14"]).reshape(2, 2)
    assert data.template.write(lists, tmp_path / "out.csv").read_text() == expected
    first, second = data.users.decode(data.target_users.users)
    solution = save(["user,item", f"{first},09", f"{second},14", f"{second},77"], "solution.csv")
    said = command("score", tmp_path / "out.csv", solution, "--metric", "map@2", "--json")
    assert json.loads(said.stdout)["score"] == (1 + 1 / 4) / 2


@pytest.mark.parametrize(
    ("row", "fault"),
    [([1, 1], "twice"), ([1, 9], "does not exist"), ([-1, 1], "a gap"), ([1, -1], "too few")],
)
def test_a_wrong_list_never_replaces_a_file(row, fault, save):
    data = load_competition(save(["user,item", *LINES]), save(["user", "8"], "test.csv"), lists=2)
    out = save("earlier", "out.csv")
    with pytest.raises(InputError, match=fault):
        data.template.write([row], out)
    assert out.read_text() == "earlier"


def test_scored_pairs_are_ranked_and_their_order_breaks_no_tie(save, command):
    solution = save(["user,item,label", "1,b,1", "1,a,0", "1,c,0", "2,b,1", "2,a,0"], "true.csv")
    scored = ["user,item,rating", "1,b,0.5", "1,a,0.5", "1,c,0.9", "2,b,0.7", "2,a,0.1"]
    said = command("score", save(scored), solution, "--metric", "mrr@3")
    assert said.stdout.split() == ["MRR@3", f"{(1 / 3 + 1) / 2:.5f}", "users", "2"]
    said = command("score", save(scored[:4]), solution, "--metric", "mrr@3")
    assert (said.status, "lacks 1 of the 2 users" in said.stderr) == (2, True)


@pytest.mark.parametrize(
    ("options", "lists", "message"),
    [
        ({}, None, "--implicit"),
        ({"allow_seen": True}, None, "--allow-seen needs --implicit"),
        ({"liked_from": 4}, 5, "no ratings"),
        ({"positive_share": 0.5}, 5, "for given pairs"),
    ],
)
def test_flags_that_do_not_suit_the_task(options, lists, message, save):
    with pytest.raises(InputError, match=message):
        load_competition(save(["user,item", *LINES]), options=ReadOptions(**options), lists=lists)


def test_a_split_for_lists(command, tmp_path):
    rows = make_shop(60, 120)[0][["user", "item"]]
    rows.to_csv(source := tmp_path / "all.csv", index=False)
    flags = "--metric", "map@5", "--in-order", "--by", "user-latest", "--json"
    made = json.loads(command("split", source, "--out", tmp_path, *flags).stdout)
    train, test, solution = (pd.read_csv(made[name]) for name in ("train", "test", "solution"))
    whole = pd.concat([train, solution]).sort_values("user", kind="stable")
    assert np.array_equal(whole["user"], rows["user"])
    assert len(whole.merge(rows)) == len(rows)
    assert len(solution.merge(rows.groupby("user").tail(1))) == len(test) == made["test_rows"]
    scored = command("score", made["sample_submission"], made["solution"], "--metric", "hit@5")
    assert scored.stdout.endswith(f"users       {len(test)}\n")
    assert "user = 'user'" in command("inspect", made["train"], "--implicit").stdout
