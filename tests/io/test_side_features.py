import numpy as np
import pandas as pd
import pytest

from svdstack.errors import InputError
from svdstack.features.side_features import encode_column
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions


def encoded(values):
    return encode_column(pd.Series(values), len(values)).toarray()


def test_several_categories_share_a_unit_of_weight():
    half = 0.5**0.5
    expected = [[1, 0], [half, half], [0, 1], [0, 0], [1, 0]]
    np.testing.assert_allclose(encoded(["a", "a | b", "b", None, "a|once"]), expected, rtol=1e-6)


def test_numbers_are_standardised_and_binned_despite_outliers_and_gaps():
    matrix = encoded([*map(str, range(100)), "1e12", "", "unknown"])
    standard, bins = matrix[:, 0], matrix[:, 1:]
    assert np.corrcoef(standard[:100], np.arange(100))[0, 1] > 0.999
    assert (standard[:101].mean(), standard[:101].std()) == pytest.approx((0, 1), abs=1e-5)
    assert bins.sum(axis=1).tolist() == [1] * 101 + [0, 0]
    assert bins.sum(axis=0).min() >= 12


def test_a_common_word_among_numbers_is_a_gap():
    numbers = list(map(str, range(20)))
    np.testing.assert_array_equal(encoded(numbers + ["unknown"] * 9), encoded(numbers + [""] * 9))


def test_dates_are_numbers_and_postcodes_are_not():
    dates = encoded(pd.date_range("2020-01-01", periods=50))
    assert np.corrcoef(dates[:, 0], np.arange(50))[0, 1] > 0.99
    assert encoded(["0123", "4567", "9000"] * 2).tolist() == np.eye(3).tolist() * 2


@pytest.mark.parametrize(
    "values",
    [
        [f"Film {n}" for n in range(50)] + ["Film 1"],
        [f"Film {n}, The" for n in range(9)],
        ["a"] * 9,
        [7] * 9,
        [None] * 9,
    ],
)
def test_columns_that_tell_nothing_are_dropped(values):
    assert encoded(values).shape == (len(values), 0)


def test_rows_follow_the_codes_and_groups_follow_the_columns(train):
    frame = pd.DataFrame(
        {"id": [52.0, 31.0, 32.0], "name": list("wxy"), "kind": list("aab"), "new": [1, 0, 0]}
    )
    competition = load_competition(train, item_features=frame)
    assert competition.item_features.matrix.toarray().tolist() == [[1, 0], [0, 0], [1, 1], [0, 0]]
    assert competition.item_features.groups.tolist() == [0, 1]
    assert "(none from 'name')" in competition.notes[-1]


@pytest.mark.parametrize(
    "lines",
    [
        ["7|1.5|M", "8|2.5|F", "9|4|M"],
        ["About the users", ";age;UserID;sex", "0;1,5;7;M", "1;2,5;8;F", "2;4;9;M"],
        ["People,Details,", "userId,age,sex", "9,4,M", "8,2.5,F", "7,1.5,M", "7,1.5,M"],
    ],
)
def test_a_features_file_reads_like_the_dataframe(lines, train, save):
    frame = pd.DataFrame({"user": [7, 8, 9], "age": [1.5, 2.5, 4], "sex": list("MFM")})
    digests = {load_competition(train, user_features=s).fit_digest for s in (frame, save(lines))}
    assert len(digests) == 1
    assert load_competition(train).fit_digest not in digests


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["user,age", "1,20", "2,30"], "No user of"),
        (["movieId,year", "7,1990", "8,1991"], "--item-features"),
        (["user", "7"], "at least one more"),
    ],
)
def test_unusable_features_are_refused(lines, message, train, save):
    with pytest.raises(InputError, match=message):
        load_competition(train, user_features=save(lines))


GENRES = [("a", "b"), ("a", "c"), ("b", "c"), ("a", "d"), ("b", "d"), ("c", "d")]


@pytest.mark.parametrize(
    "form", ["{}, {}", "{};{}", "{} {}", "[{}, {}]", "['{}' '{}']", '{{"{}","{}"}}']
)
def test_lists_however_they_are_written(form):
    expected = encoded(["|".join(pair) for pair in GENRES])
    assert expected.shape == (6, 4)
    np.testing.assert_array_equal(encoded([form.format(*pair) for pair in GENRES]), expected)


@pytest.mark.parametrize(
    "names", [["United States", "United Kingdom"], ["1,000 - 5,000", "5,000 - 9,000"]]
)
def test_a_name_of_several_words_is_one_category(names):
    assert encoded(names * 3).sum(axis=1).tolist() == [1] * 6


@pytest.mark.parametrize(
    "spelt",
    [
        ("300", "650", "1,200", "14,000"),
        ("300", "650", "1.200", "14.000"),
        ("$300.00", "$650.00", "$1,200.00", "$14,000.00"),
        ("300,0", "650,0", "1.200,0", "14 000,0"),
        ("0,3", "0,65", "1,200", "14"),
    ],
)
def test_marks_for_thousands(spelt):
    np.testing.assert_allclose(encoded(spelt), encoded([300, 650, 1200, 14000]), rtol=1e-6)


def item_features(train, table, **options):
    competition = load_competition(train, item_features=table, options=ReadOptions(**options))
    return competition.item_features.matrix.toarray().tolist(), competition.notes[-1]


@pytest.mark.parametrize("first", ["", "position", "id"])
def test_a_table_is_not_joined_on_its_row_numbers(first, save):
    train = save(f"{u},{i},{1 + (u + i) % 5}" for u in range(3) for i in range(1, 7))
    rows = (f"{n},{item},{'aabbcc'[item - 1]}" for n, item in enumerate([3, 5, 1, 6, 2, 4], 1))
    table, options = save([f"{first},ref,kind", *rows], "items.csv"), {}
    if first == "id":
        with pytest.raises(InputError, match=r"whether 'id' or 'ref'.*--columns item=NAME"):
            item_features(train, table)
        options = {"columns": "item=ref,skip=id"}
    assert item_features(train, table, **options)[0] == np.repeat(np.eye(3), 2, axis=0).tolist()


@pytest.mark.parametrize("tags", ["abc", "123"])
def test_several_rows_for_an_id_are_gathered(tags, train, save):
    held = {31: tags[:2], 32: tags[1:], 52: tags[::2], 60: tags[0]}
    long = save(["item,tag", *(f"{i},{tag}" for i, own in held.items() for tag in own)], "a.csv")
    short = save(["item,tag", *(f"{i},{'|'.join(own)}" for i, own in held.items())], "b.csv")
    assert item_features(train, long)[0] == item_features(train, short)[0]


def test_side_tables_have_an_encoding_of_their_own(save):
    train = save(f"zoë,{n},{n % 5}" for n in range(12))
    table = save("item,kind\n0,é\n1,é\n2,à\n3,à\n".encode("cp1252"), "items.csv")
    with pytest.raises(InputError, match="--features-encoding cp1252"):
        load_competition(train, item_features=table)
    options = ReadOptions(features_encoding="cp1252")
    competition = load_competition(train, item_features=table, options=options)
    assert (competition.users.labels[0], len(competition.item_features.groups)) == ("zoë", 2)
