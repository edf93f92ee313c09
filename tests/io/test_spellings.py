"""Other programs' ways to write the same times, ids, headers and tables give the same result."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import svdstack
from svdstack import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions

RNG, N = np.random.default_rng(0), 200
PAIRS = RNG.permutation(20 * 30)[:N]
FRAME = pd.DataFrame(
    {"user": 1001 + PAIRS // 30, "item": 501 + PAIRS % 30, "rating": RNG.integers(1, 6, N)}
)
TRAIN, TEST = FRAME[:160], FRAME[160:].drop(columns="rating")
TIMES = pd.Series(pd.Timestamp("2023-11-15") + pd.to_timedelta(np.arange(N) * 11, unit="h"))
EPOCH = TIMES.astype("datetime64[s]").astype("int64")
ITEMS = pd.DataFrame(
    {"kind": RNG.choice(list("abc"), 30), "sales_rank": 501 + RNG.permutation(30)},
    pd.RangeIndex(501, 531),
)


def rows_of(source, **options):
    data = load_competition(source, options=ReadOptions(**options))
    pairs = data.ratings.pairs
    columns = data.users.decode(pairs.users), data.items.decode(pairs.items), data.ratings.values
    return sorted(zip(*columns, strict=True))


def times_of(times, **options):
    train, test = TRAIN.assign(date=times), TEST.assign(date=times)
    data = load_competition(train, test, options=ReadOptions(**options))
    return [*data.ratings.pairs.times, *data.test.times]


@pytest.mark.parametrize(
    ("pattern", "step"),
    [
        ("%Y%m%d%H.0", "h"),
        ("%Y%m%d%H%M%S000", "h"),
        ("%Y%m%d_%H%M", "h"),
        ("%y%m%d%H", "h"),
        ("%y%m%d", "D"),
        ("%d%m%Y", "D"),
        ("%Y%m", "M"),
        ("%m.%d.%Y", "D"),
        ("%d/%m/%Y, %H:%M", "h"),
        ("%Y-%m-%d %H:%M:%S,000", "h"),
        ("%Y-%m-%d %H:%M:%S +0000 UTC", "h"),
        ("%Y年%m月%d日", "D"),
    ],
)
def test_times_are_read_as_they_are_written(pattern, step):
    written = TIMES.dt.strftime(pattern)
    expected = TIMES.dt.to_period(step).dt.start_time.astype("datetime64[s]").astype("int64")
    assert times_of(written.astype(int) if written[0].isdigit() else written) == [*expected]


def test_an_offset_after_gmt_is_east_of_it():
    assert times_of((TIMES + pd.Timedelta(hours=2)).astype(str) + " GMT+2") == [*EPOCH]


def test_a_year_of_two_digits_that_seems_to_be_first_needs_its_pattern():
    written = TIMES.dt.strftime("%y/%m/%d %H")
    with pytest.raises(InputError, match="--time-format %y/%m/%d"):
        times_of(written)
    assert times_of(written, time_format="%y/%m/%d %H") == [*EPOCH]


def test_a_pattern_finds_its_column_and_restores_lost_zeros(save):
    lines = FRAME.assign(t=TIMES.dt.strftime("%Y_%m_%d_%H")).to_csv(header=False, index=False)
    found = svdstack.inspect(save(lines), time_format="%Y_%m_%d_%H")
    assert found.first_time == "2023-11-15 00:00:00"
    assert times_of(TIMES.dt.strftime("%d%m%Y%H").astype(int), time_format="%d%m%Y%H") == [*EPOCH]


def test_an_hour_beside_a_date_is_not_the_time():
    found = svdstack.inspect(FRAME.assign(time=TIMES.dt.hour, date=TIMES.dt.date))
    assert found.first_time == "2023-11-15 00:00:00"


def test_a_clock_keeps_its_unit_as_it_grows():
    ticks = np.arange(N) * 600_000
    assert times_of(pd.Series(ticks)) == [*ticks]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (EPOCH.where(EPOCH.index < 40, EPOCH * 1000), "not a time like the others"),
        (EPOCH.where(EPOCH.index < 160, EPOCH - EPOCH[0]), "decades from"),
    ],
)
def test_times_that_change_their_unit_or_their_zero_are_refused(times, message):
    with pytest.raises(InputError, match=message):
        times_of(times)


@pytest.mark.parametrize("fmt", ["%.3f", "%e", "%d"])
def test_numpy_may_write_its_header_with_another_separator(fmt, tmp_path):
    np.savetxt(tmp_path / "a", FRAME[["item", "user", "rating"]], fmt, header="item,user,rating")
    assert rows_of(tmp_path / "a", decimal=".") == rows_of(FRAME)


@pytest.mark.parametrize(
    "names", [("V1", "V2", "V3"), ("column_0", "column_1", "column_2"), (0, 1, 3), (1, 2, 3)]
)
def test_a_header_that_only_numbers_the_columns_is_none(names, save):
    assert rows_of(save(FRAME.set_axis(names, axis=1).to_csv(index=False))) == rows_of(FRAME)


def test_numbered_columns_do_not_carry_their_roles_to_the_test():
    train = TRAIN.assign(t=EPOCH).set_axis(["V1", "V2", "V3", "V4"], axis=1)
    data = load_competition(train, TEST.assign(t=EPOCH).set_axis(["V1", "V2", "V3"], axis=1))
    assert [*data.test.times] == [*EPOCH[160:]]


@pytest.mark.parametrize(
    "line", ["{r}\t{u}:1\t{i}:1", "{r} 0:{u}:1 1:{i}:1 # seen", "{r} |user {u} |item {i}"]
)
def test_rows_of_features_are_refused(line, save):
    lines = [line.format(u=u, i=i, r=r) for u, i, r in FRAME.to_numpy()]
    with pytest.raises(InputError, match="which features are the users"):
        load_competition(save(lines), lists=3)


def test_nested_json_has_the_same_rows(save):
    def records(key):
        return {str(k): own.drop(columns=key).to_dict("records") for k, own in FRAME.groupby(key)}

    by_user = records("user").items()
    for content in (
        [{"item": item, "reviews": own} for item, own in records("item").items()],
        [{"user": u, "days": [{"seen": own[:2]}, {"seen": own[2:]}]} for u, own in by_user],
        {"data": {"users": [{"user": u, "seen": own} for u, own in by_user]}},
        {u: pd.DataFrame(own).to_dict("list") for u, own in by_user},
    ):
        assert rows_of(save(json.dumps(content), "a.json")) == rows_of(FRAME)


def test_a_side_tables_index_holds_its_ids_however_it_is_saved(save, tmp_path):
    ITEMS.to_parquet(tmp_path / "items.parquet")
    sources = [ITEMS, tmp_path / "items.parquet", pa.Table.from_pandas(ITEMS)]
    sources += [save(ITEMS.to_json(orient=o), f"{o}.json") for o in ("columns", "index", "split")]
    expected = load_competition(FRAME, item_features=ITEMS.reset_index(names="item")).fit_digest
    for source in sources:
        assert load_competition(FRAME, item_features=source).fit_digest == expected, source
    with pytest.raises(InputError, match="'sales_rank' may match their ids by chance"):
        load_competition(FRAME, item_features=ITEMS.reset_index(drop=True))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["At work", "Café", "Sci-Fi"], ["at_work", "Cafe", "sci fi!"]),
        (["No", "Yes"], [False, True]),
        ([1322.5, 2100.25, 950.75], ["1 322,50", "2 100,25", "950,75"]),
    ],
)
def test_context_is_spelt_as_in_training(ours, theirs):
    which = np.arange(N) % len(ours)
    train = TRAIN.assign(x=np.array(ours)[which[:160]])
    found, expected = (
        load_competition(train, TEST.assign(x=np.array(x)[which[160:]])).test.context["x"].values
        for x in (theirs, ours)
    )
    assert list(found) == list(expected)


def test_categories_that_come_and_go_are_left_out_without_a_question():
    weeks = pd.Series([f"week {n // 20}" for n in range(N)])
    data = load_competition(TRAIN.assign(offer=weeks), TEST.assign(offer=weeks))
    assert not data.test.context
    assert any("'offer' (mostly new values" in note for note in data.notes)


def test_training_files_share_one_scale_and_all_their_context():
    first, second = TRAIN[:80], TRAIN[80:]
    with pytest.raises(InputError, match="from 20 to 100"):
        load_competition([first, second.assign(rating=20 * second["rating"])])
    moods = pd.Series(RNG.choice(["calm", "sad"], N))
    data = load_competition([first, second.assign(mood=moods)], TEST.assign(mood=moods))
    assert list(data.test.context["mood"].values) == list(moods[160:])


def test_inspect_says_what_a_table_of_unknown_ids_may_be_for():
    with pytest.raises(InputError, match="--item-features"):
        svdstack.inspect(ITEMS.reset_index(names="sku"))
    sample = pd.DataFrame({"customer_id": [1, 2], "prediction": "7 31 52"})
    assert svdstack.inspect(sample, implicit=True).items == 3


@pytest.mark.parametrize(("row", "line"), [(1, "int,int"), (1, "---,---"), (N + 1, "Max,any")])
def test_words_above_or_below_the_ids_are_refused(row, line, save):
    lines = FRAME[["user", "item"]].to_csv(index=False).splitlines()
    with pytest.raises(InputError, match=f"line {row + 1}: .* not ids"):
        load_competition(save([*lines[:row], line, *lines[row:]]), lists=3)


@pytest.mark.parametrize("printed", ["b'{}'", "tensor({})"])
def test_ids_as_python_prints_them_are_not_new(printed):
    with pytest.raises(InputError, match="almost, but not quite"):
        load_competition(TRAIN, TEST.assign(item=TEST["item"].map(printed.format)))


def test_what_pandas_adds_to_a_test_without_names_is_no_user(save):
    data = load_competition(TRAIN, save(TEST.to_csv(header=False)))
    assert list(data.users.decode(data.test.users)) == [*map(str, TEST["user"])]
    users = pd.Series(range(1001, 1031))
    for text in (users.to_csv(index=False), users[:20].set_axis(range(5, 25)).to_csv(header=False)):
        data = load_competition(TRAIN, save(text), lists=3)
        assert min(map(int, data.users.decode(data.target_users.users))) == 1001


def test_lists_that_are_all_empty_are_refused(save):
    path = save(json.dumps([{"user": user, "items": []} for user in (7, 8)]), "a.json")
    with pytest.raises(InputError, match="only empty lists"):
        svdstack.inspect(path)


def test_tags_between_spaces_are_a_list_however_many_are_rare():
    tags = [f"topic{n % 3} era{n % 2} rare{n} odd{n}" for n in range(30)]
    data = load_competition(FRAME, item_features=pd.DataFrame({"item": ITEMS.index, "tags": tags}))
    assert data.item_features.matrix.shape[1] == 5
