"""Which training rows count: markers, slips, repeats, copies, labels, and several files."""

import json

import numpy as np
import pandas as pd
import pytest

import svdstack
from fitting import folds_of
from svdstack import InputError
from svdstack.data.repeats import pair_keys
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions

RNG = np.random.default_rng(0)
USERS, ITEMS = np.divmod(RNG.choice(50 * 60, 900, replace=False), 60)
ROWS = pd.DataFrame({"user": USERS, "item": ITEMS, "rating": RNG.binomial(4, 0.6, 900) + 1})
TRAIN, TEST = ROWS[:600], ROWS[600:]


def load(*sources, lists=None, **options):
    return load_competition(*sources, options=ReadOptions(**options), lists=lists)


@pytest.mark.parametrize("marker", [0, -1, 99, -999])
def test_a_marker_for_not_rated_is_a_question(marker):
    marked = pd.concat([TRAIN, TEST.assign(rating=marker)[:80]])
    with pytest.raises(InputError, match=f"--history-marker {marker}.*--rating-scale"):
        load(marked)
    assert len(load(marked, history_marker=marker).ratings) == 600
    assert len(load(marked, rating_scale="-999,99").ratings) == 680


@pytest.mark.parametrize("slip", [11, 55, 999, -40])
def test_a_stray_rating_is_refused_with_its_line(slip, tmp_path):
    TRAIN.assign(rating=TRAIN["rating"].mask(TRAIN.index == 7, slip)).to_csv(
        path := tmp_path / "a.csv", index=False
    )
    with pytest.raises(InputError, match=f"line 9: the rating {slip} .*1,5 --drop-bad-ratings"):
        load(path)
    assert load(path, rating_scale="1,5", drop_bad_ratings=True).ratings.values.max() == 5


def test_counts_tails_and_scales_from_zero_raise_no_question():
    rng = np.random.default_rng(1)
    for _ in range(5):
        for values in (
            rng.geometric(0.4, 900) - 1,
            rng.lognormal(1, 2, 900).round(),
            rng.pareto(1, 900).round() + 1,
            rng.normal(size=900),
            rng.binomial(10, 0.7, 900),
            rng.integers(-1, 2, 900),
        ):
            assert len(load(ROWS.assign(rating=values)).ratings) == 900


@pytest.mark.parametrize("word", ["Total", "average", "Grand total"])
def test_a_last_row_of_totals_is_refused_whatever_the_ids(word):
    rows = TRAIN.assign(user="u" + TRAIN["user"].astype(str), item=TRAIN["item"].astype(str))
    with pytest.raises(InputError, match=r"row 601: .* a row of totals"):
        load(pd.concat([rows, pd.DataFrame([(word, "All", 3.4)], columns=rows.columns)]))


def held_out_repeats(data):
    """The share of the held-out rows whose pair is also trained on."""
    pairs, folds = data.ratings.pairs, folds_of(data, "random", 5).assignment
    keys = pair_keys(pairs.users, pairs.items)
    return np.concatenate([np.isin(keys[folds == n], keys[folds != n]) for n in range(5)]).mean()


def in_contexts(rows, places="abc"):
    rng = np.random.default_rng(len(rows))
    return pd.concat(rows.assign(place=p, rating=rng.integers(1, 6, len(rows))) for p in places)


def test_ratings_in_other_contexts_are_kept_and_held_out_together(tmp_path):
    train = in_contexts(TRAIN)
    data = load(pd.concat([train, train[:9]]), in_contexts(TEST))
    assert (len(data.ratings), held_out_repeats(data)) == (1800, 0)
    made = svdstack.split(train, tmp_path, context="place")
    assert made.train_rows + made.test_rows == 1800


@pytest.mark.parametrize("share", [0.1, 0.4, 1])
def test_held_out_rows_repeat_a_pair_about_as_often_as_test_rows(share):
    test = in_contexts(pd.concat([TRAIN[: int(300 * share)], TEST[int(300 * share) :]]), "ab")
    assert held_out_repeats(load(in_contexts(TRAIN), test)) == pytest.approx(share, abs=0.08)


@pytest.mark.parametrize("n_repeated", [30, 300])
def test_copies_of_a_row_never_straddle_folds(n_repeated):
    copied, test = pd.concat([TRAIN, TRAIN]), ROWS[["user", "item"]][600 - n_repeated :][:300]
    assert load(copied, test).ratings_digest == load(TRAIN, test).ratings_digest
    kept = load(copied, test, duplicates="keep")
    assert (len(kept.ratings), held_out_repeats(kept)) == (1200, 0)


def test_equal_rows_are_no_copies_where_pairs_are_tried_again_and_again():
    attempts = pd.concat([TRAIN] * 5).assign(rating=np.random.default_rng(0).integers(2, size=3000))
    data = load(attempts[:2400], attempts[2400:])
    assert (len(data.ratings), len(data.test_ratings)) == (2400, 600)
    assert held_out_repeats(data) > 0.95


def test_training_rows_are_not_scored_as_a_test():
    data = load(ROWS, TEST)
    assert (data.test_ratings, "300 of the 300 rows" in data.notes[-1]) == (None, True)
    assert load(ROWS[:615], TEST).test_ratings is None
    assert len(load(ROWS[:602], TEST).test_ratings) == 300
    assert (
        load(ROWS[["user", "item"]], TEST[["user", "item"]], lists=3).target_users.answers is None
    )


@pytest.mark.parametrize("name", ["clicked", "is_like", "purchase", "converted", "label", "opened"])
@pytest.mark.parametrize("values", [(0, 1), (False, True), (-1, 1)])
def test_a_column_of_labels_says_which_rows_are_positives(name, values):
    labelled = ROWS[["user", "item"]].assign(**{name: np.where(ROWS.index < 600, *values[::-1])})
    assert (
        load(labelled, lists=3).ratings_digest
        == load(TRAIN[["user", "item"]], lists=3).ratings_digest
    )


def test_other_columns_of_two_values_are_no_labels_or_are_a_question():
    pairs = ROWS[["user", "item"]]
    assert len(load(pairs.assign(premium=USERS % 2), lists=3).ratings) == 900
    assert len(load(pairs.assign(is_weekend=ROWS.index % 2), lists=3).ratings) == 900
    with pytest.raises(InputError, match=r"rating=flag.*skip=flag"):
        load(pairs.assign(flag=ROWS.index % 2), lists=3)
    assert len(load(pairs.assign(flag=ROWS.index % 2), lists=3, columns="skip=flag").ratings) == 900


def test_several_training_files_are_joined_however_each_is_saved(tmp_path):
    rows = ROWS.assign(item=[f"{i:03}" for i in ITEMS], price=RNG.random(900).round(2))
    later = rows[400:600].astype({"item": int}).rename(columns={"user": "userId"}).iloc[:, ::-1]
    later.to_csv(path := tmp_path / "b.csv", sep=";", decimal=",")
    assert (
        load([rows[:400], path], rows[600:]).fit_digest == load(rows[:600], rows[600:]).fit_digest
    )
    with pytest.raises(InputError, match="has no times"):
        load([TRAIN.assign(timestamp=10**9), TEST])


def test_interactions_that_two_files_share_count_once():
    pairs = ROWS[["user", "item"]]
    assert load([pairs[:600], pairs[300:]], lists=3).fit_digest == load(pairs, lists=3).fit_digest


def test_side_tables_are_joined_by_their_columns_or_by_their_rows():
    about = pd.DataFrame({"item": range(60), "kind": list("abc") * 20, "size": RNG.random(60)})

    def digest(tables):
        return load_competition(TRAIN, item_features=tables).fit_digest

    assert digest([about[["item", "kind"]], about[["size", "item"]]]) == digest(about)
    assert digest([about[:25], about[25:].iloc[:, ::-1]]) == digest(about)
    units = pd.DataFrame([("-", "", "kg")], columns=about.columns)
    assert digest(pd.concat([units, about.astype(str)], ignore_index=True)) == digest(
        about.astype(str)
    )


def test_repeated_flags_are_used_or_refused(command, tmp_path):
    for name, rows in {"a": TRAIN[:300], "b": TRAIN[300:], "c": TEST[:9], "d": TEST[9:]}.items():
        rows.to_csv(tmp_path / name, index=False)
    a, b, c, d = (tmp_path / name for name in "abcd")
    flags = "--train", a, "--train", b, "--history", c, "--history", d, "--preset", "fast"
    found = json.loads(command("inspect", *flags, "--json").stdout)
    assert (found["rows"], found["history_rows"], len(found["tables"])) == (600, 300, 4)
    said = command("run", "--train", a, "--test", c, "--test", d)
    assert (said.status, "--test is given twice" in said.stderr) == (2, True)


def test_inspect_shows_every_columns_role_and_the_reason(command, save):
    train = save(
        [
            "who,quiz_id,marks,mood,note",
            *(f"u{u},{i},{r},{'ab'[i % 2]},x" for u, i, r in TRAIN.to_numpy()),
        ]
    )
    test = save(
        ["quiz_id,mood,who", *(f"{i},{'ab'[i % 2]},u{u}" for u, i, _ in TEST.to_numpy())], "t.csv"
    )
    said = command("inspect", "--train", train, "--test", test, "--columns", "user=who").stdout
    lines = {" ".join(line.split()) for line in said.splitlines()}
    assert lines >= {
        "who user --columns",
        "marks rating the test file lacks it",
        "mood context both files have it",
        "note not used only the training file has it",
        "quiz_id item the training file's name for it",
    }


def test_inspect_takes_a_list_of_users_and_a_side_table():
    users = svdstack.inspect(pd.DataFrame({"customer_id": [3, 8, 5]}))
    items = svdstack.inspect(
        pd.DataFrame({"song_id": [1, 2], "artist_id": [7, 7], "bpm": [90, 91]})
    )
    assert (users.users, users.items, items.users, items.items) == (3, 0, 0, 2)
    assert "2 further columns, for --item-features" in items.description


def test_items_with_values_are_not_taken_for_ids(save):
    def lines(cell):
        rated = ROWS.groupby("user")
        return save(f"u{u} {' '.join(map(cell.format, r['item'], r['rating']))}" for u, r in rated)

    with pytest.raises(InputError, match="is an item and a value"):
        load(lines("{}:{}"), lists=3)
    assert len(load(lines("film:{}"), lists=3).items) == 60


@pytest.mark.parametrize("name", ["id", "user_item"])
def test_a_lists_own_id_is_its_user(name, save):
    lists = [
        f"{name},items",
        *(f"{u},{' '.join(map(str, r))}" for u, r in ROWS.groupby("user")["item"]),
    ]
    assert svdstack.inspect(save(lists)).users == len(load(save(lists), lists=3).users) == 50
