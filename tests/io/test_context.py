"""A row's further columns: which are used, as what, and that they stay with their rows."""

import numpy as np
import pandas as pd
import pytest

from svdstack.data import archive
from svdstack.errors import InputError
from svdstack.io.estimator_input import encode_pairs, encode_training
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.io.schema.roles import TrainingInfo
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import read_config, to_toml
from svdstack.storage.predictions import read_competition

KINDS = {
    "weather": "category",
    "city_id": "category",
    "price": "number",
    "released": "date",
    "tags": "list",
    "review": "text",
}


@pytest.fixture(scope="module")
def rows():
    rng, n = np.random.default_rng(0), 300
    words = [f"word{number}" for number in range(400)]
    return pd.DataFrame(
        {
            "user": np.arange(n) % 20,
            "item": np.arange(n) // 20 + np.arange(n) % 7 * 15,
            "rating": rng.integers(1, 6, n),
            "weather": rng.choice(["sun", "light rain", None], n),
            "city_id": rng.integers(5, size=n),
            "price": rng.choice(["650", "1,200", "14,000"], n),
            "released": rng.choice(["19/09/2005", "01/02/2006"], n),
            "tags": rng.choice(["a, b", "b, c", "c", "a, c"], n),
            "review": [" ".join(rng.choice(words, 8)) + ", really" for _ in range(n)],
        }
    )


def load(rows, **options):
    test = rows[250:].drop(columns="rating")
    return load_competition(rows[:250], test, options=ReadOptions(**options))


def values(pairs):
    return pd.DataFrame({name: np.asarray(column.values) for name, column in pairs.context.items()})


def test_shared_columns_are_understood(rows):
    competition = load(rows)
    assert dict(competition.layout.context) == KINDS
    assert "'weather' (category of 2), 'city_id' (category of 5)" in competition.notes[1]
    test, typed = values(competition.test), rows[250:].reset_index()
    assert test["price"].tolist() == typed["price"].str.replace(",", "").astype(float).tolist()
    assert test["tags"].tolist() == typed["tags"].str.replace(", ", "|").tolist()
    assert test["weather"].isna().tolist() == typed["weather"].isna().tolist()
    assert set(test["released"]) == {1127088000, 1138752000}
    history = competition.dataset(np.arange(250) < 9).history
    assert (len(history), history.context, history.times) == (59, {}, None)


def test_columns_can_be_named_or_declined(rows):
    for named in ("Price, tags", ("price", "tags")):
        assert list(load(rows, context=named).test.context) == ["price", "tags"]
    assert not load_competition(rows).ratings.pairs.context
    alone = load_competition(rows, options=ReadOptions(context="tags"))
    assert list(alone.ratings.pairs.context) == ["tags"]
    with pytest.raises(InputError, match=r"no column 'wether'\. Did you mean 'weather'"):
        load(rows, context="wether")
    skipping = load(rows, columns="user,item,rating,-")
    assert list(skipping.test.context) == list(KINDS)[1:]


def test_digests_count_context_only_where_there_is_any(rows):
    def digests(loaded):
        return loaded.fit_digest, loaded.test_and_context_digest

    bare = digests(load(rows[["user", "item", "rating"]]))
    assert digests(load(rows, context=False)) == bare
    assert not {*digests(load(rows))} & {*bare}
    later = load(rows.assign(weather=rows["weather"].where(rows.index < 299, "hail")))
    assert (
        later.fit_digest,
        later.test_and_context_digest != load(rows).test_and_context_digest,
    ) == (
        load(rows).fit_digest,
        True,
    )


@pytest.mark.parametrize("context", ["a,b", ["a", "b"], False])
def test_the_setting_survives_a_toml_file(context, tmp_path):
    (tmp_path / "c.toml").write_text(to_toml(Settings.of({"context": context})))
    options = Settings.of(read_config(tmp_path / "c.toml")).read
    assert (options.context_names, options.duplicates) == (("a", "b") if context else (), None)


def test_what_only_tells_rows_apart_is_left_out(rows):
    times = 1_300_000_000 + np.random.default_rng(1).integers(40, size=300) * 86_400
    dates = pd.to_datetime(times, unit="s")
    extra = {
        "Unnamed: 0": range(300),
        "Id": range(300),
        "serial": np.random.default_rng(2).permutation(300),
        "token": [f"t{n}" for n in range(300)],
        "site": "web",
        "timestamp": times,
        "reviewTime": dates.strftime("%m %d, %Y"),
        "written": dates.strftime("%Y-%m-%d"),
        "weekday": dates.day_name(),
        "warmth": np.random.default_rng(3).normal(size=300),
    }
    competition = load(rows[["user", "item", "rating"]].assign(**extra))
    assert list(competition.ratings.pairs.context) == ["weekday", "warmth"]


def test_a_time_of_the_week_is_context_and_no_time(rows):
    competition = load(rows.assign(Time=np.where(rows.index % 3, "Weekday", "Weekend")))
    assert competition.test.times is None
    assert competition.test.context["Time"].kind == "category"


def test_context_stays_with_its_rows(rows, tmp_path):
    labelled = rows[["user", "item"]].assign(
        rating=rows["rating"].astype(str), half=rows["user"] / 2
    )
    train = pd.concat([labelled[:250], labelled[:9]])
    train.iloc[[3, 40], 2], train.iloc[[5, 41], 2] = "0", "bad"
    test = labelled[250:].drop(columns="rating")
    options = ReadOptions(history_marker=0, drop_bad_ratings=True, duplicates="mean")
    sample = test[["user", "item"]][::-1].assign(rating=3)
    archive.write(tmp_path / "saved", load_competition(train, test, sample, options=options))
    competition = read_competition(tmp_path / "saved")
    assert len(competition.ratings) == 248
    for pairs in (competition.ratings.pairs, competition.test):
        users = competition.users.decode(pairs.users).astype(int)
        assert (pairs.context["half"].values * 2).tolist() == users.tolist()


def test_a_local_split_carries_context(rows, command, tmp_path):
    rows.to_csv(tmp_path / "all.csv", index=False)
    arguments = "--out", tmp_path, "--context", ",".join(KINDS)
    assert command("split", tmp_path / "all.csv", *arguments).status == 0
    split = load_competition(tmp_path / "train.csv", tmp_path / "test.csv")
    whole = load_competition(rows, options=ReadOptions(context=True))
    parts = pd.concat([values(split.ratings.pairs), values(split.test)])
    pd.testing.assert_frame_equal(
        parts.sort_values("review", ignore_index=True),
        values(whole.ratings.pairs).sort_values("review", ignore_index=True),
    )


def test_one_later_row_is_read_as_training_read_it(rows):
    competition = load(rows)
    known = TrainingInfo.of_model(competition.users, competition.items, competition.layout)
    in_frame = encode_pairs(rows[250:251].iloc[:, ::-1], known)
    pd.testing.assert_frame_equal(values(in_frame), values(competition.test.take(slice(1))))


def test_an_estimators_frame_follows_the_same_rules(rows):
    X, y = rows[:250].drop(columns="rating"), rows["rating"][:250]
    users, items, data, layout = encode_training(X, y, None, None, None, ReadOptions(context=True))
    pd.testing.assert_frame_equal(values(data.ratings.pairs), values(load(rows).ratings.pairs))
    pairs = encode_pairs(
        X.drop(columns=["price", "tags"]), TrainingInfo.of_model(users, items, layout)
    )
    assert values(pairs)[["price", "tags"]].isna().all(axis=None)
