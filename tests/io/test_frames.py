"""An estimator's frames and arrays are read by the rules for files."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import coo_array

from svdstack import EASE, BayesianSVDPlusPlus, BiasedSVD, InputError, SVDPlusPlus
from svdstack.data.ids import IdMap
from svdstack.io.estimator_input import encode_pairs, encode_training
from svdstack.io.options import ReadOptions
from svdstack.io.schema.roles import TrainingInfo

pytestmark = pytest.mark.filterwarnings("error")
N = np.arange(48)
X = pd.DataFrame({"user": N // 6, "item": 10 + N % 6})
Y = 1 + N * 7 % 5
TIMES = 1_300_000_000 + 86_400 * N


def trained(X, y=Y, **tables):
    return encode_training(X, y, None, tables.get("users"), tables.get("items"))


def asked(model, rows):
    users, items, _, layout = model
    pairs = encode_pairs(rows, TrainingInfo.of_model(users, items, layout))
    return pairs.users.tolist(), pairs.items.tolist()


CODES = (N // 6).tolist(), (N % 6).tolist()
FORMS = {
    "item first": X[["item", "user"]],
    "one name known": X[["item", "user"]].rename(columns={"item": "quiz"}),
    "no name known": X.set_axis(["a", "b"], axis=1),
    "an index": X.set_index(["item", "user"]),
    "half an index": X.set_index("item"),
    "a saved index": pd.read_csv(io.StringIO(X.to_csv())),
    "a tuple of arrays": (X["user"].to_numpy(), X["item"].to_numpy()),
    "a list of lists": [X["user"].tolist(), X["item"].tolist()],
    "padding": X.assign(user=X["user"].astype(str) + np.where(N % 2, "\u00a0", "\u200b")),
    "float32": X.astype(np.float32),
    "sparse": coo_array((Y, (X["user"], X["item"]))),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pairs(form):
    model = trained(FORMS[form])
    assert asked(model, X.to_numpy()) == asked(model, FORMS[form]) == CODES
    assert asked(trained(X), FORMS[form]) == CODES


def test_the_ratings_may_come_with_the_rows():
    for rows in (FORMS["sparse"], FORMS["sparse"].tocsr(), X.assign(rating=Y)):
        assert trained(rows, None)[2].ratings.values.tolist() == Y.tolist()
    assert trained(X, np.where(Y > 3, "yes", "no"))[2].ratings.values.tolist() == (Y > 3).tolist()
    with pytest.raises(InputError, match="Give the ratings as y"):
        trained(X, None)


def test_an_array_on_its_side_is_refused():
    with pytest.raises(InputError, match="2 rows of 48 columns"):
        asked(trained(X), X.to_numpy().T)


def test_a_third_column_is_the_time_only_if_it_may_be():
    with pytest.warns(UserWarning, match=r"not used: 'age'.*user_features"):
        assert trained(X.assign(age=20 + N // 6))[3].moment is None
    spelt = pd.to_datetime(TIMES, unit="s").strftime("%d/%m/%Y %H:%M:%S")
    for rows in (X.assign(when=TIMES), X.assign(date=spelt).iloc[:, ::-1], np.c_[X, TIMES]):
        assert trained(rows)[2].ratings.pairs.times.tolist() == TIMES.tolist()


def test_numbers_stand_for_ids_with_zeros_where_that_is_sure():
    padded = X.assign(item="00" + X["item"].astype(str))
    for rows in (X, X.astype(float), X.astype(object)):
        assert asked(trained(padded), rows) == CODES
    assert IdMap(["07", "007", "08", "8", "09"]).encode(np.array([7, 8, 9])).tolist() == [-1, 3, 4]
    assert asked(trained(X), padded) == CODES


def test_ids_that_an_old_model_kept_apart_still_encode():
    assert IdMap(["a", "a ", "b"]).encode(["b", "a ", "c"]).tolist() == [2, 0, -1]


@pytest.mark.parametrize(("start", "dtype"), [(2**60, np.float64), (2**25, np.float32)])
def test_ids_that_floats_have_rounded_are_refused(start, dtype):
    with pytest.raises(InputError, match="user ids are floats"):
        trained(X.assign(user=(X["user"] + start).astype(dtype)))


def test_a_stray_rating_or_a_marker_is_refused_unless_the_scale_is_given():
    for y, message in (
        (np.where(N == 5, 999, Y), "row 6: the rating 999"),
        (Y * (N % 3 > 0), "row 1: the rating 0, in"),
    ):
        with pytest.raises(InputError, match=message):
            BiasedSVD(n_factors=2).fit(X, y)
        assert BiasedSVD(n_factors=2).fit(X, y, rating_scale=(0, 999)).predict(X).max() > 3


def test_a_side_table_is_joined_on_its_ids_wherever_they_are():
    about = pd.DataFrame({"ref": range(10, 16), "kind": list("aabbcc")})[::-1]
    for table in (
        about.iloc[:, ::-1],
        about.set_index("ref"),
        about.set_index("ref").rename_axis(None),
    ):
        matrix = trained(X, items=table)[2].item_features.matrix
        assert matrix.toarray().tolist() == np.repeat(np.eye(3), 2, axis=0).tolist()


@pytest.mark.parametrize("kind", [BiasedSVD, EASE])
def test_ratings_in_another_order_are_refused(kind):
    y, by_ids = pd.Series(Y), X.assign(y=Y).set_index(["user", "item"])
    for rows, values in ((X[::-1], y), (X, y[::-1]), (by_ids[[]], by_ids["y"][::-1])):
        with pytest.raises(InputError, match="different orders"):
            kind().fit(rows, values)


def test_what_is_refused_in_a_file_is_refused_in_an_estimator():
    model, prefixed = BiasedSVD(n_factors=2).fit(X, Y), X.assign(user="u" + X["user"].astype(str))
    assert model.predict(X.to_numpy()[:, ::-1]).tolist() == model.predict(X).tolist()
    strangers = pd.DataFrame({"item": list("uvwxyz"), "kind": list("aabbcc")})
    for message, call in [
        ("almost", lambda: model.fold_in(prefixed, Y)),
        ("almost", lambda: model.recommend(prefixed["user"], fallback=True)),
        ("almost", lambda: SVDPlusPlus().fit(X, Y, history=prefixed)),
        ("No user and no item", lambda: SVDPlusPlus().fit(X, Y, history=X + 100)),
        ("No item of", lambda: BayesianSVDPlusPlus().fit(X, Y, item_features=strangers)),
        ("implicit data", lambda: BiasedSVD().fit(X, np.ones(len(X)))),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_the_column_named_item_is_the_item():
    layout = encode_training(
        X.assign(place_id=N % 7), Y, None, None, None, ReadOptions(context=True)
    )[3]
    assert (layout.names, layout.context) == (("user", "item"), (("place_id", "category"),))
