import numpy as np
import pandas as pd
import pytest

from svdstack.errors import InputError
from svdstack.features.ids import IdMap
from svdstack.features.side_features import encode_features
from svdstack.files.competition import load_competition


def encoded(values):
    frame = pd.DataFrame({"id": range(len(values)), "value": values})
    return encode_features(frame, IdMap(map(str, range(len(values))))).matrix.toarray()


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


def test_dates_are_numbers_and_postcodes_are_not():
    dates = encoded(pd.date_range("2020-01-01", periods=50))
    assert np.corrcoef(dates[:, 0], np.arange(50))[0, 1] > 0.99
    assert encoded(["0123", "4567", "9000"] * 2).tolist() == np.eye(3).tolist() * 2


@pytest.mark.parametrize(
    "values", [[f"Film {n}" for n in range(50)] + ["Film 1"], ["a"] * 9, [7] * 9, [None] * 9]
)
def test_columns_that_tell_nothing_are_dropped(values):
    assert encoded(values).shape == (len(values), 0)


def test_rows_follow_the_codes_and_groups_follow_the_columns():
    frame = pd.DataFrame(
        {
            "id": [3.0, 1.0, 9.0, 2.0],
            "name": list("wxyz"),
            "kind": list("aaab"),
            "new": [1, 0, 1, 0],
        }
    )
    features = encode_features(frame, IdMap(["1", "2", "3", "4"]))
    assert features.matrix.toarray().tolist() == [[1, 0], [0, 0], [1, 1], [0, 0]]
    assert features.groups.tolist() == [0, 1]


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
        (["user,tag", "7,a", "7,b"], "different rows for the user '7'"),
        (["user", "7"], "at least one more"),
    ],
)
def test_unusable_features_are_refused(lines, message, train, save):
    with pytest.raises(InputError, match=message):
        load_competition(train, user_features=save(lines))
