"""Every kind of source gives the plain file's ratings, and what is no table is named."""

import gzip
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from reading import read
from svdstack.errors import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.results.inspection import inspect_file

ROWS = [(u, i, 1 + (3 * u + i * i) % 5) for u in range(1, 9) for i in range(1, 7) if (u + i) % 3]
FRAME = pd.DataFrame(ROWS, columns=["user", "item", "rating"])
GRID = FRAME.pivot(index="user", columns="item", values="rating")
MATRIX = scipy.sparse.coo_array((FRAME["rating"], (FRAME["user"], FRAME["item"])))
LINES = [f"{u},{i},{r}" for u, i, r in ROWS]


def rows_of(source, **options):
    table = read(source, "train", ReadOptions(**options))
    users, items = ([int(one.lstrip("ui")) for one in ids] for ids in (table.users, table.items))
    return list(zip(users, items, table.ratings.tolist(), strict=True))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_json(orient="records", lines=True),
        FRAME.to_json(orient="records", lines=True).replace("\n", "\r\n\r\n"),
        FRAME.to_json(orient="records", indent=2),
        *(
            FRAME.to_json(orient=o)
            for o in ("records", "columns", "index", "split", "table", "values")
        ),
        json.dumps(FRAME.to_dict("list")),
        "\n".join(map(json.dumps, ROWS)),
    ],
    ids=range(11),
)
def test_json(text, packed, save):
    path = save(gzip.compress(text.encode()), "a.json.gz") if packed else save(text, "a.json")
    assert rows_of(path) == ROWS


def test_json_keeps_long_ids_and_names_a_bad_line(save):
    lines = ['{"user": 12345678901234567891, "item": "007", "rating": 4, "tags": ["a", 1]}'] * 2
    table = read(save(lines), "train", options=ReadOptions(context="tags"))
    assert (table.users[0], table.items[0]) == ("12345678901234567891", "007")
    assert table.context["tags"].text[0] == "a|1"
    with pytest.raises(InputError, match="line 4: this is not valid JSON"):
        read(save([*lines, "", '{"user": 1,']), "train")
    with pytest.raises(InputError, match="line 3: the rating is empty"):
        read(save([*lines, '{"user": 1, "item": 2}']), "train")


def test_an_id_in_braces_is_not_json(save):
    assert read(save(["{7A-1},31,4", "{7A-2},31,5"]), "train").users[0] == "{7A-1}"


def test_a_workbook(tmp_path):
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        FRAME.to_excel(book, sheet_name="train", startrow=2, startcol=1)
        FRAME.assign(user=FRAME["user"] * 10**17).to_excel(book, sheet_name="long", index=False)
    FRAME.to_excel(tmp_path / "one.xlsx", index=False)
    assert rows_of(tmp_path / "one.xlsx") == rows_of(tmp_path / "two.xlsx" / "train") == ROWS
    with pytest.raises(InputError, match="has the sheets 'train', 'long'"):
        rows_of(tmp_path / "two.xlsx")
    with pytest.raises(InputError, match="looks rounded"):
        rows_of(tmp_path / "two.xlsx" / "long")


def test_folders_of_parts(save, tmp_path):
    save("", "csv/_SUCCESS")
    save("", "csv/part-0.csv")
    save(["user,item,rating"], "csv/part-1.csv")
    (tmp_path / "parquet").mkdir()
    for number, part in ((2, FRAME[:9]), (10, FRAME[9:])):
        part.to_csv(tmp_path / "csv" / f"part-{number}.csv", index=False)
        part.to_parquet(tmp_path / "parquet" / f"part-{number}.parquet")
    FRAME.to_parquet(tmp_path / "by_user.parquet", partition_cols=["user"])
    for folder in ("csv", "parquet", "by_user.parquet"):
        assert rows_of(tmp_path / folder) == ROWS
    FRAME.iloc[:, ::-1].to_csv(tmp_path / "csv" / "part-11.csv", index=False)
    assert rows_of(tmp_path / "csv") == ROWS * 2
    FRAME[["user", "item"]].to_csv(tmp_path / "csv" / "part-12.csv", index=False)
    with pytest.raises(InputError, match=r"part-12\.csv, line 2: the rating is empty"):
        rows_of(tmp_path / "csv")


def test_a_competitions_folder_is_not_joined(save):
    save(LINES, "data/test.csv")
    with pytest.raises(InputError, match=r"holds test\.csv, train\.csv"):
        rows_of(save(LINES, "data/train.csv").parent)


def test_sparse_matrices(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", MATRIX.tocsr())
    scipy.io.mmwrite(tmp_path / "a.mtx", MATRIX.tocsr()[1:, 1:], comment="ids start at 1 here")
    for source in (MATRIX, tmp_path / "a.npz", tmp_path / "a.mtx"):
        assert rows_of(source) == ROWS


def test_damaged_matrices_are_refused(save, tmp_path):
    np.savez(tmp_path / "dense.npz", np.eye(3))
    parts = {"data": [1, 2], "indices": [0, 1], "indptr": [0, 10**9, 2], "shape": [2, 2]}
    np.savez(tmp_path / "wild.npz", format="csr", **parts)
    banner = "%%MatrixMarket matrix coordinate real general"
    huge, short = (
        save([banner, f"9 9 {10**15}"], "a.mtx"),
        save([banner, "9 9 2", "1 1 5"], "b.mtx"),
    )
    for path in (tmp_path / "dense.npz", tmp_path / "wild.npz", huge, short):
        with pytest.raises(InputError, match=r"cannot be read as (a sparse matrix|Matrix Market)"):
            rows_of(path)


@pytest.mark.parametrize(
    ("text", "marker"),
    [
        (GRID.add_prefix("i").add_prefix("u", axis=0).to_csv(), None),
        (GRID.to_csv(), None),
        (GRID.rename_axis(index=None).to_csv(sep=";", na_rep="NA"), None),
        (GRID.to_csv(header=False, index=False), None),
        (GRID.fillna(99).to_csv(header=False, index=False), 99),
    ],
    ids=range(5),
)
def test_a_grid_is_read_by_its_flag_and_named_without(text, marker, save):
    assert rows_of(save(text), grid=True, history_marker=marker) == ROWS
    with pytest.raises(InputError, match=r"users-by-items grid.*--grid"):
        inspect_file(save(text))


def test_a_grid_in_memory_and_one_with_an_empty_row(save):
    assert rows_of(GRID, grid=True) == ROWS
    assert rows_of(save([",,", "4,,5", ",,", ",3,"]), grid=True) == [
        (2, 1, 4),
        (2, 3, 5),
        (4, 2, 3),
    ]


def test_recboles_header(save):
    lines = ["user_id:token,item_id:token,rating:float", *LINES]
    assert rows_of(save([line.replace(",", "\t") for line in lines], "a.inter")) == ROWS


@pytest.mark.parametrize(
    "lines",
    [
        ["user,item,rating", "# from,the,shop", *LINES[:4], "#1,2,3", "#the rest", *LINES[4:], "#"],
        ["# user,item,rating", *LINES],
        ["# user,item,rating", "user,item,rating", *LINES, "// 32 rows, 8 users, 6 items"],
        ["% bip weighted", "% 32 8", *(line.replace(",", " ") for line in LINES)],
        ["# user item rating", *(line.replace(",", " ") for line in LINES)],
    ],
    ids=range(5),
)
def test_comments_are_not_data(lines, save):
    assert rows_of(save(lines)) == ROWS


@pytest.mark.parametrize("users", [["ann", "#1fan", "bob"], ["# 1", "# 2", "# 3"]])
def test_ids_may_start_like_comments(users, save):
    path = save(["user,item,rating", *(f"{user},31,4" for user in users)])
    assert list(read(path, "train").users) == users


def test_a_separator_after_each_row_shifts_nothing(save):
    once = [(n, 30 + n, 3) for n in range(1, 6)]
    assert rows_of(save(["user,item,rating", *(f"{u},{i},{r}," for u, i, r in once)])) == once
    numbered = (f"{n},{line}," for n, line in enumerate(LINES, 1))
    assert rows_of(save(["id,user,item,rating", *numbered])) == ROWS


def test_invisible_characters_make_no_new_ids(save):
    marks = ["", "\u200b", "\u00a0", "\ufeff", "\u200e "]
    path = save(f"u{u}{marks[n % 5]},{i},{r}" for n, (u, i, r) in enumerate(ROWS))
    assert inspect_file(path).users == 8


@pytest.mark.parametrize(
    ("content", "what"),
    [
        ("\n<!DOCTYPE html>\n<html lang=en>\n<p>Sign in</p>", r"web page \(HTML\)"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("404: Not Found", "error message"),
        ("Please accept the rules\nand then try again\n", "text, not a table"),
        (gzip.compress(b"7,31,4"), "packed with gzip"),
        (pickle.dumps(ROWS), "pickle"),
    ],
    ids=range(6),
)
def test_what_is_no_table_is_named(content, what, save):
    for reader in (inspect_file, load_competition):
        with pytest.raises(InputError, match=what):
            reader(save(content))


@pytest.mark.parametrize("slip", [999, 55, -400])
def test_a_far_outlier_is_named_with_its_line(slip, save):
    for repeats in (1, 30):
        lines = ["user,item,rating", "9,9,", *LINES[:6], f"9,1,{slip}", *LINES * repeats]
        (note,) = inspect_file(save(lines), ReadOptions(drop_bad_ratings=True)).notes
        assert f"line 9: the rating {slip} is far from the rest" in note


def test_counts_and_scales_from_zero_raise_no_doubt():
    rng = np.random.default_rng(0)
    for ratings in (rng.geometric(0.4, 999) - 1, rng.integers(0, 11, 999), rng.normal(size=999)):
        assert not inspect_file(
            pd.DataFrame({"user": 1, "item": range(999), "rating": ratings})
        ).notes


def test_a_file_with_tabs_need_not_quote(save):
    reviews = ['"Great" he said', '"never closed', '12" vinyl', "fine"]
    path = save(["user\titem\trating\treview", *(f"7\t31\t4\t{text}" for text in reviews)])
    table = read(path, "train", options=ReadOptions(context="review"))
    assert list(table.context["review"].text) == reviews


def test_what_numpy_and_pandas_write_for_columns_without_names(tmp_path):
    np.savetxt(tmp_path / "a.txt", ROWS)
    np.savetxt(tmp_path / "b.txt", ROWS, "%d", header="user item rating")
    pd.DataFrame(ROWS).to_csv(tmp_path / "c.csv")
    pd.DataFrame(ROWS).to_csv(tmp_path / "d.csv", index=False)
    for path in tmp_path.iterdir():
        assert rows_of(path) == rows_of(path, implicit=True) == ROWS


def test_a_first_row_of_user_0_is_no_header(save):
    assert rows_of(save(["0,1,2", "0,4,5", "1,1,3"])) == [(0, 1, 2), (0, 4, 5), (1, 1, 3)]


def test_libfm_is_named(save):
    with pytest.raises(InputError, match="libFM"):
        rows_of(save(f"{r} {u}:1 {9 + i}:1" for u, i, r in ROWS))


def test_parts_may_gain_columns_and_their_folders_hold_text(tmp_path):
    for user, part in (("007", FRAME[:9]), ("7", FRAME[9:].assign(mood="calm"))):
        (folder := tmp_path / f"user={user}").mkdir()
        part.drop(columns="user").assign(note=None if user == "007" else "a").to_parquet(
            folder / "part-0.parquet"
        )
    rows = read(tmp_path, "train", ReadOptions(context="mood,note"))
    assert list(rows.users) == ["007"] * 9 + ["7"] * (len(FRAME) - 9)
    assert rows.context["mood"].text[8:10].tolist() == ["", "calm"]


def test_an_index_that_parquet_keeps_in_its_metadata(tmp_path):
    about = pd.DataFrame(
        {"rank": [4, 2, 6, 1, 3, 5], "kind": list("aabbcc")}, pd.RangeIndex(1, 7, name="item")
    )
    about.to_parquet(path := tmp_path / "items.parquet")
    digests = {
        load_competition(FRAME, item_features=s).fit_digest for s in (path, about.reset_index())
    }
    assert len(digests) == 1


def test_a_json_key_may_first_appear_late(save, monkeypatch):
    monkeypatch.setattr("svdstack.io.formats.BLOCK_CHARS", 99)
    records = FRAME.to_dict("records")
    records[-1]["mood"] = "calm"
    rows = read(save(map(json.dumps, records)), "train", ReadOptions(context="mood"))
    assert rows.context["mood"].text[-2:].tolist() == ["", "calm"]


def test_lists_and_nested_records_are_flattened(save, tmp_path):
    by_user = FRAME.groupby("user").agg(list).reset_index()
    events = [
        {
            "session": u,
            "events": [{"aid": i, "stars": r} for i, r in zip(items, values, strict=True)],
        }
        for u, items, values in by_user.to_numpy()
    ]
    pd.DataFrame(events).to_parquet(tmp_path / "events.parquet")
    by_user.to_parquet(tmp_path / "lists.parquet")
    nested = [{"user": {"id": u}, "product": {"id": i}, "rating": r} for u, i, r in ROWS]
    mapping = {u: dict(zip(items, values, strict=True)) for u, items, values in by_user.to_numpy()}
    for source in (
        *tmp_path.iterdir(),
        by_user,
        save(map(json.dumps, events), "a.jsonl"),
        save(json.dumps(nested), "b.json"),
        save(json.dumps(mapping), "c.json"),
    ):
        assert rows_of(source) == ROWS, source


def test_a_line_of_items_with_no_user_is_a_sequence(save):
    lines = ["7 31 52", "31 7 9 14", "7 52", "14 9 7 31 52", "31 14"]
    for columns in (None, "items"):
        data = load_competition(save(lines), options=ReadOptions(columns=columns), lists=1)
        pairs = data.ratings.pairs
        by_line = pd.Series(data.items.decode(pairs.items)).groupby(pairs.users).agg(" ".join)
        assert (by_line.tolist(), data.users.labels.tolist()) == (lines, list("12345"))


def test_columns_of_many_rows_read_as_those_of_few(tmp_path, monkeypatch):
    monkeypatch.setattr("svdstack.io.formats.BLOCK_CHARS", 1_500_000)
    n, rng = np.arange(60_000), np.random.default_rng(0)
    times, ratings = 10**9 + rng.integers(10**8, size=len(n)), rng.random(len(n), np.float32)
    keys = [f"{k // 300}_{k % 300}" for k in n[:-1]] + ["007_1"]
    frame = pd.DataFrame({"Id": keys, "rating": ratings, "date": pd.to_datetime(times, unit="s")})
    frame.to_csv(tmp_path / "a.csv", index=False)
    rows = read(tmp_path / "a.csv", "train")
    assert (rows.times.tolist(), rows.ratings.tolist()) == (times.tolist(), ratings.tolist())
    assert [f"{u}_{i}" for u, i in zip(rows.users, rows.items, strict=True)] == keys
