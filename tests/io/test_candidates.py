"""Reading candidates and logged impressions, and writing their order in a sample's layout."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import svdstack
from impressions import as_lists, earlier_and_later, make_impressions
from svdstack import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions

TRAIN, TEST = earlier_and_later(make_impressions(80))
SHOP = pd.DataFrame({"user": np.arange(40) // 4, "item": np.arange(40) % 7})
LISTS = "item=shown,chosen=taken"
LOG = [
    "query,user,item,clicked",
    *(f"t{n // 3},u{n // 6},{'abcd'[n % 4]},{n % 3 // 2}" for n in range(24)),
]
ROWS = ["query,user,item", "q1,u1,b", "q1,u1,c", "q1,u1,a", "q2,u1,new", "q3,u2,b", "q3,u2,d"]


def load(train, candidates, sample=None, test=None, length=10, **options):
    options = ReadOptions(**options)
    return load_competition(
        train, test, sample, candidates=candidates, options=options, lists=length
    )


def labelled(data):
    pairs = data.ratings.pairs
    ids = data.users.decode(pairs.users), data.items.decode(pairs.items)
    return list(zip(*ids, pairs.times, pairs.groups, data.ratings.values, strict=True))


@pytest.fixture
def written(save, tmp_path):
    """The submission if a is better than b, b than c, and so on."""

    def write(sample, rows=ROWS, length=10):
        sample = sample and save(sample, "sample.csv")
        data = load(save(LOG), save(rows, "test.csv"), sample, length=length, group="query")
        estimates = [-ord(item[0]) for item in data.items.decode(data.test.items)]
        return data.template.write(estimates, tmp_path / "out.csv").read_text().splitlines()

    return write


def test_rows_lists_and_items_with_their_labels_are_one_log(save):
    rows = load(TRAIN.drop(columns="slot"), TEST.drop(columns="slot"), group="impression")
    assert sum(label for *_, label in labelled(rows)) == TRAIN["impression"].nunique()
    lists = load(as_lists(TRAIN), as_lists(TEST), group="impression", columns=LISTS)
    assert labelled(lists) == labelled(rows)
    assert lists.answers_digest == rows.answers_digest

    suffixed = as_lists(TRAIN.assign(item=TRAIN["item"] + "-" + TRAIN["clicked"].astype(str)))
    files = suffixed.drop(columns="taken"), as_lists(TEST).drop(columns="taken")
    assert labelled(load(*files, group="impression", columns="item=shown")) == labelled(rows)
    real = [as_lists(part).assign(shown=lambda f: f["shown"].str.split()) for part in (TRAIN, TEST)]
    assert labelled(load(*real, group="impression", columns=LISTS)) == labelled(rows)


def test_the_order_of_the_rows_changes_nothing_that_a_fit_or_the_test_sees():
    data = load(TRAIN, TEST, group="impression")
    mixed = load(
        *(part.sample(frac=1, random_state=0) for part in (TRAIN, TEST)), group="impression"
    )
    assert (mixed.digests, mixed.answers_digest) == (data.digests, data.answers_digest)
    assert dict(data.layout.context) == {"slot": "category"}
    assert data.timing == "later"


def test_an_event_or_a_rating_can_be_the_label_of_a_group():
    expected = labelled(load(TRAIN, TEST, group="impression"))
    asked = TEST.drop(columns="clicked")
    kinds = TRAIN.assign(event=np.where(TRAIN["clicked"], "click", "show")).drop(columns="clicked")
    assert labelled(load(kinds, asked, group="impression", target_event="click")) == expected
    stars = TRAIN.assign(rating=2 + 3 * TRAIN["clicked"]).drop(columns="clicked")
    assert labelled(load(stars, asked, group="impression", liked_from=4)) == expected


def test_groups_need_no_users():
    data = load(TRAIN.drop(columns="user"), TEST.drop(columns="user"), group="impression")
    assert sorted(data.groups.ids.labels) == sorted(TEST["impression"].unique())
    assert data.groups.in_training


def test_interactions_with_no_negatives_are_no_log(save):
    data = load(TRAIN[["user", "item"]], save(["3\tn1,n2,n3", "4\tn2,n5,n7"], "run.tsv"))
    assert (data.ratings.pairs.groups, len(data.test), sorted(data.groups.ids.labels)) == (
        None,
        6,
        ["3", "4"],
    )


def test_another_models_scores_are_not_taken_for_answers():
    scored = TEST[["user", "item"]].assign(score=np.linspace(-1, 1, len(TEST)))
    assert load(TRAIN[["user", "item"]], scored).groups.answers is None


def test_a_test_file_beside_the_candidates_has_the_answers():
    answers = TEST.loc[TEST["clicked"] > 0, ["impression", "item"]]
    data = load(TRAIN, TEST.drop(columns="clicked"), test=answers, group="impression")
    assert data.answers_digest == load(TRAIN, TEST, group="impression").answers_digest


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (None, ["query,items", "q1,a b c", "q2,new", "q3,b d"]),
        (
            ["query,items", "q3,d b", "q1,b c a", "q2,new"],
            ["query,items", "q3,b d", "q1,a b c", "q2,new"],
        ),
        (
            ["query;top", "q1;[b, c, a]", "q2;[new]", "q3;[b, d]"],
            ["query;top", "q1;[a, b, c]", "q2;[new]", "q3;[b, d]"],
        ),
        (["q1 [1,2,3]", "q2 [1]", "q3 [1,2]"], ["q1 [2,3,1]", "q2 [1]", "q3 [1,2]"]),
        (
            ["query,ranks", "q1,2 1 0", "q2,0", "q3,1 0"],
            ["query,ranks", "q1,1 2 0", "q2,0", "q3,0 1"],
        ),
        (
            ["query,item", "q1,b", "q1,c", "q1,a", "q2,new", "q3,d", "q3,b"],
            ["query,item", "q1,a", "q1,b", "q1,c", "q2,new", "q3,b", "q3,d"],
        ),
        (
            ["query,item,rank", "q3,d,1", "q3,b,2", "q1,b,1", "q1,c,2", "q1,a,3", "q2,new,1"],
            ["query,item,rank", "q3,d,2", "q3,b,1", "q1,b,2", "q1,c,3", "q1,a,1", "q2,new,1"],
        ),
        (
            [
                "user,item,score",
                "u2,d,0.5",
                "u2,b,0.5",
                "u1,b,0.5",
                "u1,c,0.5",
                "u1,a,0.5",
                "u1,new,0.5",
            ],
            [
                "user,item,score",
                "u2,d,0.5",
                "u2,b,1",
                "u1,b,0.5",
                "u1,c,0.33333334",
                "u1,a,1",
                "u1,new,1",
            ],
        ),
        (
            ["id,prediction", *(f"{n},0" for n in range(6))],
            ["id,prediction", "0,0.5", "1,0.33333334", "2,1", "3,1", "4,1", "5,0.5"],
        ),
    ],
)
def test_the_submission_is_an_order_ranks_or_scores_as_the_sample_has_it(written, sample, expected):
    assert written(sample) == expected


def test_lists_are_cut_to_k_only_if_the_samples_are(written):
    assert written(["query,items", "q1,b c", "q2,new", "q3,b d"], length=2)[1] == "q1,a b"
    assert written(["query,items", "q1,b c a", "q2,new", "q3,b d"], length=2)[1] == "q1,a b c"
    wide = ["query,item_1,item_2", "q1,b,c", "q2,new,", "q3,d,b"]
    assert written(wide, length=2)[1:] == ["q1,a,b", "q2,new,", "q3,b,d"]


def test_a_repeated_candidate_is_listed_once_and_ranked_at_each_of_its_places(written):
    rows = [*ROWS, "q3,u2,b"]
    assert written(None, rows)[3] == "q3,b d"
    assert written(["q1 [1,2,3]", "q2 [1]", "q3 [1,2,3]"], rows)[2] == "q3 [1,3,2]"


@pytest.mark.parametrize(
    ("sample", "rows", "message"),
    [
        (["query,items", "q1,b c a", "q2,new"], ROWS, "no row for 1 of the groups .* 'q3'"),
        (["query,items", "q1,b c a", "q2,new", "q3,b d", "q4,a"], ROWS, "'q4', which has no cand"),
        (None, [*ROWS, "q3,u3,a"], "the group 'q3' has the rows of several users"),
        (None, [row.partition(",")[2] for row in ROWS], "no column 'query'"),
    ],
)
def test_files_that_disagree_are_refused(written, sample, rows, message):
    with pytest.raises(InputError, match=message):
        written(sample, rows)


def test_flags_that_do_not_fit_the_files_are_refused():
    with pytest.raises(InputError, match="--group is for each group's own candidates"):
        load(TRAIN, None, group="impression")
    with pytest.raises(InputError, match="--candidates is for lists"):
        load(TRAIN, TEST, length=None)
    with pytest.raises(InputError, match="has times, and the test DataFrame has none"):
        load(TRAIN, TEST.drop(columns="timestamp"), group="impression")
    with pytest.raises(
        InputError, match="items of 'taken', such as 'x', are not among those shown"
    ):
        load(as_lists(TRAIN).assign(taken="x"), as_lists(TEST), group="impression", columns=LISTS)


@pytest.mark.parametrize(
    "lines", [["item", "n3", "zz"], ["n3", "zz"], ["item,stock", "n3,4", "zz,1", "n3,4"]]
)
def test_items_alone_are_the_only_ones_allowed(save, lines):
    train = pd.DataFrame({"user": np.arange(30) % 7, "item": [f"n{n % 5}" for n in range(30)]})
    data = load(train.drop_duplicates(), save(lines))
    assert list(data.items.labels[data.allowed]) == ["n3", "zz"]
    assert (data.groups, data.template.fewest.max()) == (None, 0)


def test_allowed_items_of_which_nothing_is_known_are_refused(save):
    train = TRAIN[["user", "item"]].drop_duplicates()
    with pytest.raises(InputError, match="such as 'zz', is in the training file or in --item-feat"):
        load(train, save(["item", "zz", "zy"]))
    with pytest.raises(InputError, match="holds users, and not candidates"):
        load(train, train[["user"]].drop_duplicates())


def test_a_column_that_counts_the_rows_is_a_rank_only_if_it_is_called_one(written):
    rows = ["q1,b,3", "q1,c,2", "q1,a,1", "q2,new,1", "q3,b,2", "q3,d,1"]
    assert written(["query,item,score", *rows])[1:4] == ["q1,b,0.5", "q1,c,0.33333334", "q1,a,1"]
    with pytest.raises(InputError, match="whether 'prediction' is a rank or a score"):
        written(["query,item,prediction", *rows])


def test_a_sample_that_does_not_fit_the_candidates_is_not_taken_for_another_layout(written):
    with pytest.raises(InputError, match="has 2 for 'q1', which has 3 candidates"):
        written(["q1 [1,2]", "q2 [1]", "q3 [1,2]"])
    with pytest.raises(InputError, match=r"has 6 rows, but .* has only 5"):
        written(["id,prediction", *(f"{n},0" for n in range(5))])


def test_a_sample_may_have_a_row_for_each_repeat(written):
    rows = [*ROWS, "q3,u2,b"]
    sample = [",".join(row.split(",")[::2]) for row in rows]
    assert written(sample, rows)[-3:] == ["q2,new", "q3,b", "q3,d"]


def test_scores_in_json_stay_numbers(save, tmp_path):
    lines = [
        json.dumps({"query": f"q{n}", "scores": [0.5] * k}) for n, k in enumerate((3, 1, 2), 1)
    ]
    data = load(save(LOG), save(ROWS, "test.csv"), save(lines, "sample.jsonl"), group="query")
    out = data.template.write(np.arange(6), tmp_path / "out.jsonl").read_text().splitlines()
    assert sorted(json.loads(out[2])["scores"]) == [0.5, 1]


def test_a_log_with_no_header_is_read_by_its_positions_or_not_at_all(save):
    def lines(rows, name, items):
        lists = as_lists(rows.assign(item=items)).assign(taken="n1 n2 n3").iloc[:, [0, 1, 2, 4, 3]]
        lists["impression"] = lists["impression"].str[1:]
        return save(lists.to_csv(index=False, header=False, sep="\t"), name)

    train = lines(TRAIN, "train.tsv", TRAIN["item"] + "-" + TRAIN["clicked"].astype(str))
    files = train, lines(TEST, "test.tsv", TEST["item"])
    data = load(*files, columns="group,user,time,-,item")
    assert labelled(data) == labelled(load(TRAIN, TEST, group="impression"))
    assert (len(data.test), len(data.groups.ids)) == (len(TEST), TEST["impression"].nunique())
    with pytest.raises(InputError, match="cannot tell which columns hold the candidates"):
        load(*files)


def test_a_list_beside_the_shown_items_is_context_of_each():
    def with_prices(rows):
        prices = rows.assign(item=rows["item"].str[1:].astype(int).mod(7).add(50).astype(str))
        return as_lists(rows).assign(price=as_lists(prices)["shown"])

    data = load(with_prices(TRAIN), with_prices(TEST), group="impression", columns=LISTS)
    expected = data.items.decode(data.test.items).str[1:].astype(int) % 7 + 50
    assert data.test.context["price"].values.tolist() == expected.tolist()


@pytest.mark.parametrize("step", [1, -1])
def test_a_log_in_which_one_file_lacks_the_groups_is_refused(step, save):
    ungrouped = save([line.split(",", 1)[1] for line in LOG], "more.csv")
    with pytest.raises(InputError, match=r"more\.csv lacks the column of groups"):
        load([save(LOG), ungrouped][::step], save(ROWS, "test.csv"), group="query")


def test_a_group_may_lie_in_two_files():
    parts = [TRAIN[TRAIN["clicked"] == label] for label in (1, 0)]
    data = load(parts, TEST, group="impression")
    assert sorted(labelled(data)) == sorted(labelled(load(TRAIN, TEST, group="impression")))
    assert np.count_nonzero(np.diff(data.ratings.pairs.groups)) + 1 == TRAIN["impression"].nunique()


def test_only_the_target_events_of_a_tests_groups_are_answers():
    train, test = (
        rows.assign(event=np.where(rows["clicked"], "click", "show")).drop(columns="clicked")
        for rows in (TRAIN, TEST)
    )
    flags, expected = (
        {"group": "impression", "target_event": "click"},
        load(TRAIN, TEST, group="impression"),
    )
    for data in (
        load(train, test, **flags),
        load(train, test.drop(columns="event"), test=test, **flags),
    ):
        assert data.answers_digest == expected.answers_digest


def test_in_order_does_not_make_times_of_a_groups_order():
    first_clicked = TRAIN.sort_values(["timestamp", "clicked"]).drop(columns="impression")
    data = load(first_clicked, TEST.drop(columns="impression"), in_order=True)
    assert sorted(data.ratings.pairs.times) == sorted(TRAIN["timestamp"])


def test_a_history_with_no_times_that_restates_the_clicks_is_dropped():
    clicks = TRAIN.loc[TRAIN["clicked"] > 0, ["user", "item"]]
    history, options = (
        pd.concat([clicks, clicks[:3].assign(item="old")]),
        ReadOptions(group="impression"),
    )
    data = load_competition(TRAIN, history=history, candidates=TEST, options=options, lists=5)
    assert data.n_history == 3


def test_ranks_are_scored_against_the_candidates_that_they_stand_for(save):
    ranks = save(["q1 [2,1,3]", "q2 [1,2]"], "ranks.txt")
    solution = ["query,item,label", "q2,71,0", "q2,72,1", "q1,71,0", "q1,73,1", "q1,75,0"]
    assert svdstack.score(ranks, save(solution), "mrr@3").score == 0.75
    with pytest.raises(InputError, match="holds ranks"):
        svdstack.score(ranks, save(["query,item", "q1,73", "q2,72"]), "mrr@3")


def test_gauc_counts_a_tie_as_a_half():
    rows = TEST[["impression", "item"]].rename(columns={"impression": "user"})
    scores = TEST["slot"].map({"top": 0.9, "side": 0.2, "foot": 0.2})
    groups = TEST.assign(score=scores).groupby("impression")
    expected = np.mean([roc_auc_score(group["clicked"], group["score"]) for _, group in groups])
    found = svdstack.score(rows.assign(score=scores), rows.assign(label=TEST["clicked"]), "gauc")
    assert found.score == pytest.approx(expected)


@pytest.mark.parametrize(
    "text", ["[1,2,3]", '["1", "2", "3"]\n', "[\n  1,\n  2,\n  3\n]", '{"items": [1, 2, 3]}']
)
def test_allowed_items_may_be_a_json_array(text, save):
    data = load(SHOP, save(text, "items.json"))
    assert sorted(data.items.labels[data.allowed]) == ["1", "2", "3"]


def test_candidates_that_no_two_users_share_are_not_taken_for_allowed_items(save):
    train = save(SHOP.set_axis(["buyer", "item"], axis=1).to_csv(index=False))
    rows = pd.DataFrame({"buyer": [1, 1, 2, 2], "item": [1, 2, 3, 4]})
    with pytest.raises(InputError, match="--test-columns user=buyer"):
        load(train, rows, columns="user,item")
    assert len(load(train, rows, columns="user,item", test_columns="user=buyer").groups.ids) == 2


@pytest.mark.parametrize("title", ["sep=,", "Impressions of week 2"])
def test_a_line_above_a_table_of_lists_is_skipped(title, save):
    train, test = as_lists(TRAIN), as_lists(TEST).drop(columns="taken")
    titled = save(f"{title}\n{test.to_csv(index=False)}", "test.csv")
    one, other = (load(train, rows, group="impression", columns=LISTS) for rows in (test, titled))
    assert one.test_digest == other.test_digest


def test_chosen_items_that_lost_their_zeros_are_still_chosen(save):
    train, test = (
        as_lists(rows.assign(item=rows["item"].str[1:].str.zfill(3))) for rows in (TRAIN, TEST)
    )
    saved = train.assign(taken=train["taken"].astype(int))
    one, other = (load(rows, test, group="impression", columns=LISTS) for rows in (train, saved))
    assert labelled(one) == labelled(other)
    no_clicks = saved.assign(taken=saved["taken"].where(saved.index < 20, -1))
    assert load(no_clicks, test, group="impression", columns=LISTS).ratings.values.sum() == 20
    saved.loc[5:, "taken"] += 1000
    with pytest.raises(InputError, match=r"\d+ of the \d+ items of 'taken', such as '1\d+'"):
        load(saved, test, group="impression", columns=LISTS)


def test_columns_beside_positives_are_reported_as_not_used():
    data = load(TRAIN[TRAIN["clicked"] > 0].drop(columns="clicked"), TEST, group="impression")
    assert "Context: none; not used: 'slot' (the training rows are all positives)" in data.notes


@pytest.mark.parametrize(
    ("column", "levels", "flag"),
    [
        ("action", ["seen", "click"], {"target_event": "click"}),
        ("rating", [2, 5], {"liked_from": 4}),
    ],
)
def test_a_history_in_the_logs_own_layout_gives_only_its_positives(column, levels, flag):
    rows = TRAIN.assign(**{column: np.array(levels)[TRAIN["clicked"]]}).drop(columns="clicked")
    before, train = earlier_and_later(rows, 0.5)
    files = {"candidates": TEST.drop(columns="clicked"), "history": before, "test_history": before}
    options = ReadOptions(group="impression", **flag)
    data = load_competition(train, **files, options=options, lists=5)
    assert data.n_history == before["impression"].nunique()
    had = data.groups.histories
    assert set(had.values) == {1}
    chosen = TRAIN[TRAIN["clicked"] > 0]
    ids = data.users.decode(had.pairs.users).astype(int), data.items.decode(had.pairs.items)
    assert {*zip(*ids, strict=True)} <= {*zip(chosen["user"], chosen["item"], strict=True)}
