"""A trained model refuses rows that lack what it reads."""

import numpy as np
import pandas as pd
import pytest

import svdstack
from svdstack import BiasedSVD, BoostedTrees, InputError, TextRidge, TimeSVDPlusPlus, load

N = np.arange(300)
ROWS = pd.DataFrame(
    {
        "user": N % 20,
        "item": N // 20,
        "timestamp": 1_600_000_000 + 40_000 * (N * 7 % 300),
        "place": np.array(["home", "work", "bus"])[N % 3],
        "price": N % 7 / 2,
        "review": [f"visit {n} was {'rather good' if n % 2 else 'quite bad'}" for n in N],
    }
)
Y = 1 + N % 3 + N % 2 + (N % 7 > 3)
FAULTS = {
    "no times": (ROWS.drop(columns="timestamp"), r"times \('timestamp'\), which these rows lack"),
    "no column": (ROWS.drop(columns="place"), "'place', which these rows lack"),
    "empty numbers": (ROWS.assign(price=np.nan), "'price', but it is empty"),
    "empty text": (ROWS.assign(review=""), "'review', but it is empty"),
    "unreadable": (ROWS.assign(price=ROWS["price"].astype(str) + " USD"), "not written as in"),
    "other levels": (ROWS.assign(place=N % 3), "'place', but it knows none"),
}


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("trees") / "trees.svdstack"
    BoostedTrees(n_epochs=1).fit(ROWS, Y).save(path)
    return path


@pytest.mark.parametrize("fault", FAULTS)
def test_rows_without_a_usable_column_are_refused(fault, model_file, command, tmp_path):
    (rows, message), model = FAULTS[fault], load(model_file)
    with pytest.raises(InputError, match=f"{message}.*--allow-missing-columns"):
        model.predict(rows)
    assert np.isfinite(model.predict(rows, allow_missing_columns=True)).all()
    rows.to_csv(tmp_path / "rows.csv", index=False)
    out = tmp_path / "out.csv"
    assert command("predict", model_file, tmp_path / "rows.csv", "--out", out).status == 2
    assert not out.exists()


def test_some_gaps_and_new_levels_are_no_fault(model_file):
    model = load(model_file)
    assert len(model.predict(ROWS[:1].assign(price=np.nan, review="", place="moon"))) == 1
    assert len(model.predict(ROWS.assign(price=ROWS["price"].where(N > 250)))) == len(ROWS)
    rare = ROWS.assign(price=ROWS["price"].where(N % 10 == 0))
    assert len(BoostedTrees(n_epochs=1).fit(rare, Y).predict(rare[N % 10 > 0][:30])) == 30


def test_only_what_is_read_is_required():
    timed, pairs = ROWS[["user", "item", "timestamp"]], ROWS[["user", "item"]]
    blind = BiasedSVD(n_factors=2).fit(timed, Y)
    assert np.array_equal(blind.predict(pairs), blind.predict(timed))
    ridge = TextRidge().fit(ROWS, Y)
    assert np.array_equal(ridge.predict(pairs.assign(review=ROWS["review"])), ridge.predict(ROWS))
    with pytest.raises(InputError, match="trained with times"):
        TimeSVDPlusPlus(n_factors=2).fit(timed, Y).predict(pairs)


def test_a_model_of_rows_in_order_needs_no_times(workspace):
    rated = ROWS[["user", "item"]].assign(rating=Y)
    train, test = rated[N % 11 > 0], rated[N % 11 == 0].drop(columns="rating")
    run = svdstack.run(
        train=train, test=test, in_order=True, models="time-svdpp", trials=0, workspace=workspace
    )
    submitted = pd.read_csv(run.submission)["rating"]
    np.testing.assert_allclose(load(run.model_file).predict(test), submitted, atol=1e-5)


def test_lists_are_for_the_latest_time():
    timed = ROWS[["user", "item", "timestamp"]][N % 7 > 0]
    model = TimeSVDPlusPlus(n_factors=2).fit(timed, Y[N % 7 > 0])
    lists = model.recommend()
    now = lists[["user", "item"]].assign(timestamp=timed["timestamp"].max())
    np.testing.assert_allclose(lists["rating"], model.predict(now), atol=1e-6)


def test_lists_come_from_the_members_that_read_no_context(model_file, workspace):
    with pytest.raises(InputError, match="Every member of this model reads context"):
        load(model_file).recommend(0)
    rated = ROWS.drop(columns="timestamp").assign(rating=Y)[N % 7 > 0]
    settings = {"train": rated, "context": True, "trials": 0, "folds": 2, "workspace": workspace}
    blend, alone = (
        load(svdstack.run(models=models, **settings).model_file)
        for models in ("biased-svd,text-ridge", "biased-svd")
    )
    assert blend.required_columns == ("review",)
    assert blend.recommend(n=1)["item"].tolist() == alone.recommend(n=1)["item"].tolist()
