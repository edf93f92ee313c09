"""A competition's files are reconciled where they were only saved differently, else refused."""

import numpy as np
import pandas as pd
import pytest

import svdstack
from svdstack import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions

RNG, N = np.random.default_rng(0), 400
ROWS = pd.DataFrame(
    {
        "user": [f"Ab{n % 25}" for n in range(N)],
        "item": [f"{n // 25 * 3 + n % 3:03}" for n in range(N)],
        "rating": RNG.integers(1, 6, N),
        "place": RNG.choice(["Home", "At work", "iPhone"], N),
        "sale": RNG.random(N) < 0.5,
        "shop": RNG.choice(["007", "012", "130"], N),
        "price": RNG.gamma(2, 900, N).round(2),
        "made": pd.to_datetime(16_000 + RNG.integers(900, size=N), unit="D"),
        "tags": RNG.choice(["a|b", "b|c", "c", "a|c"], N),
    }
).sample(frac=1, random_state=0, ignore_index=True)
TRAIN, TEST = ROWS[:300], ROWS[300:].drop(columns="rating")
RESAVED = {
    "user": [lambda s: s.str.lower(), lambda s: s.str.upper()],
    "item": [lambda s: s.astype(int), lambda s: s.astype(float), lambda s: '="' + s + '"'],
    "place": [lambda s: s.str.upper(), lambda s: s + ".", lambda s: s.str.replace(" ", "  ")],
    "sale": [lambda s: s.astype(int), lambda s: s.astype(str).str.upper()],
    "shop": [lambda s: s.astype(int)],
    "price": [
        lambda s: s.map("{:,.2f}".format),
        lambda s: s.map("{:,.2f}".format).str.translate(str.maketrans(",.", ".,")),
        lambda s: s.map("${}".format),
    ],
    "made": [
        lambda s: s.dt.strftime("%d/%m/%Y"),
        lambda s: s.dt.strftime("%m/%d/%y"),
        lambda s: (s - pd.Timestamp("1899-12-30")).dt.days,
        lambda s: s.astype("datetime64[ms]").astype("int64"),
    ],
    "tags": [lambda s: s.str.split("|"), lambda s: s.str.replace("|", ", ")],
}
CHANGES = [(name, change) for name, changes in RESAVED.items() for change in changes]


def seen(test, train=TRAIN, **options):
    data = load_competition(train, test, options=ReadOptions(**options))
    context = {name: np.asarray(column.values) for name, column in data.test.context.items()}
    return pd.DataFrame({"user": data.test.users, "item": data.test.items, **context})


@pytest.fixture(scope="module")
def unchanged():
    return seen(TEST)


@pytest.mark.parametrize(("name", "change"), CHANGES)
def test_a_column_that_was_saved_differently_is_reconciled(name, change, unchanged):
    pd.testing.assert_frame_equal(seen(TEST.assign(**{name: change(TEST[name])})), unchanged)


def test_a_saved_model_reconciles_them_too(tmp_path):
    y = TRAIN["rating"] + 2 * (TRAIN["place"] == "Home") + TRAIN["sale"] + TRAIN["price"] / 1000
    svdstack.BoostedTrees(n_epochs=1).fit(TRAIN.drop(columns="rating"), y).save(tmp_path / "m")
    model, test = svdstack.load(tmp_path / "m"), TEST[TEST["place"] != "iPhone"]
    expected = model.predict(test).tolist()
    for name, change in CHANGES:
        assert model.predict(test.assign(**{name: change(test[name])})).tolist() == expected, name


def test_the_spellings_of_a_category_are_one_in_training():
    mixed = TRAIN.assign(
        place=TRAIN["place"].where(TRAIN.index % 4 > 0, TRAIN["place"].str.lower() + ".")
    )
    assert load_competition(mixed, TEST).fit_digest == load_competition(TRAIN, TEST).fit_digest


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "place",
            lambda s: s.map({"Home": 1, "At work": 2, "iPhone": 3}),
            r"'[123]'.* training file '",
        ),
        ("price", lambda s: np.where(s > 900, "dear", "cheap"), "are no numbers"),
        ("price", lambda s: s * 100, "times as large"),
        ("made", lambda s: s.dt.strftime("week %W"), "are no dates"),
        ("user", lambda s: s.str[2:], "almost, but not quite"),
    ],
)
def test_a_column_that_has_lost_its_meaning_is_refused(name, change, message):
    with pytest.raises(InputError, match=message):
        seen(TEST.assign(**{name: change(TEST[name])}))


def test_new_users_and_a_new_level_are_ordinary():
    test = TEST.assign(
        user="new" + TEST["user"].str[2:], place=TEST["place"].replace("Home", "Bus")
    )
    assert load_competition(TRAIN, test).cold_rows == len(test)


def test_an_id_that_could_be_either_of_two_is_refused():
    train = TRAIN.replace({"item": {"004": "0003"}})
    with pytest.raises(InputError, match=r"may be '0+3' or '0+3'"):
        seen(TEST.assign(item=3), train)


@pytest.mark.parametrize("mask", [None, "NA", 0, "hidden"])
def test_a_column_that_the_test_file_masks_is_left_out(mask):
    train = TRAIN.assign(
        helpful=TRAIN["rating"] + np.random.default_rng(1).normal(0, 0.6, 300).round(1)
    )
    assert (
        load_competition(train, TEST.assign(helpful=mask)).fit_digest
        == load_competition(TRAIN, TEST).fit_digest
    )
    with pytest.raises(InputError, match="--context: 'helpful' is"):
        seen(TEST.assign(helpful=mask), train, context="helpful")


def test_a_give_away_is_left_out_unless_it_is_named():
    rows = ROWS.assign(verdict=ROWS["rating"].map(dict(enumerate("xabcde"))))
    assert "verdict" not in seen(rows[300:].drop(columns="rating"), rows[:300])
    assert "verdict" in seen(rows[300:].drop(columns="rating"), rows[:300], context="verdict")


def test_a_column_is_judged_by_all_of_its_rows():
    test = pd.concat([TEST.assign(place="")] * 6 + [TEST] * 3, ignore_index=True)
    assert "place" in seen(test)
    assert "place" in seen(test[::-1])


def test_whole_numbers_that_all_differ_are_kept_unless_they_count_the_rows():
    rows = ROWS.assign(
        cents=np.sort(RNG.choice(90_000, N, replace=False)), serial=RNG.permutation(N)
    )
    assert {"cents", "serial"} & {
        *seen(rows[300:].drop(columns="rating"), rows[:300].sample(frac=1))
    } == {"cents"}


def times(ours, theirs, **options):
    pairs = TRAIN[["user", "item"]]
    train = pairs.assign(rating=TRAIN["rating"], time=np.resize(ours, 300))
    data = load_competition(
        train, pairs[: len(theirs)].assign(time=theirs), options=ReadOptions(**options)
    )
    return [*data.ratings.pairs.times[: len(ours)], *data.test.times]


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (["01/02/2024", "03/02/2024"], ["13/02/2024"], {}),
        (["02/01/2024", "02/03/2024"], ["02/13/2024"], {}),
        (["2024-02-01", "2024-02-03"], [1_707_782_400_000], {}),
        ([45323, 45325], ["2024-02-13"], {}),
        ([2024020100, 2024020300], [202402130000], {}),
        (["2 1, 2024", "2 3, 2024"], ["2024-02-12 16:00:00 PST"], {}),
        (["24.032", "24.034"], ["24.044"], {"time_format": "%y.%j"}),
        (["240201", "240203"], ["2024-02-13"], {"time_format": "%y%m%d"}),
    ],
)
def test_times_are_settled_for_all_files_together(ours, theirs, options):
    assert times(ours, theirs, **options) == [1_706_745_600, 1_706_918_400, 1_707_782_400]


def test_a_counter_keeps_one_unit():
    for ours, theirs in (([1, 90_000], [120_000]), ([1, 150_000], [60_000])):
        first, second, third = times(ours, theirs)
        assert (third - first) / (second - first) == pytest.approx((theirs[0] - 1) / (ours[1] - 1))
    assert times([10, 20], [30], time_format="ms") == [0.01, 0.02, 0.03]


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ([1, 2], ["2024-02-13"], "decades from"),
        (["2024-02-01 10:00 IST"], ["2024-02-13"], "not understood.*zone"),
        (["01/02/2024"], ["13.02.2024"], "--date-order"),
    ],
)
def test_times_that_cannot_be_reconciled_are_refused(ours, theirs, message):
    with pytest.raises(InputError, match=message):
        times(ours, theirs)


def test_a_trained_model_refuses_numbers_in_another_unit():
    rng = np.random.default_rng(0)
    users, items = np.divmod(np.arange(400), 20)
    X = pd.DataFrame({"user": users, "item": items, "price": rng.uniform(5, 20, 400).round(2)})
    model = svdstack.BoostedTrees(n_epochs=1).fit(X, rng.integers(1, 6, 400))
    assert np.isfinite(model.predict(X.assign(price=X["price"] * 2))).all()
    with pytest.raises(InputError, match=r"'price' has changed.*times as large"):
        model.predict(X.assign(price=X["price"] * 100))
