"""Files as people save them give the clean file's result, or a message that names the cause."""

import gzip
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer

import svdstack.io
from reading import read
from svdstack.cli.main import app
from svdstack.errors import InputError
from svdstack.io import formats as streams
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.io.table import read_in_chunks

HEADER = ["userId", "movieId", "rating", "timestamp"]
ROWS = [[f"{7 + n // 3}", f"0{31 + n}", f"{1 + n / 2:g}", f"{1260759144 + n}"] for n in range(9)]


def text(rows, sep):
    return "".join(sep.join(row) + "\n" for row in rows)


def each_field(change):
    return lambda rows, sep: text([map(change, row) for row in rows], sep)


RESAVED = {
    "clean": text,
    "BOM": lambda rows, sep: "\ufeff" + text(rows, sep),
    "CRLF": lambda rows, sep: text(rows, sep).replace("\n", "\r\n"),
    "CR": lambda rows, sep: text(rows, sep).replace("\n", "\r"),
    "no last line end": lambda rows, sep: text(rows, sep).rstrip(),
    "blank rows": lambda rows, sep: "\n" + text(rows, sep).replace("\n", "\n\n  \n"),
    "rows of separators": lambda rows, sep: text([*rows[:3], [""] * 4, *rows[3:], [""] * 2], sep),
    "title": lambda rows, sep: "Ratings, as of May 2024\n\n" + text(rows, sep),
    "padded title": lambda rows, sep: text([["My ratings", "", "", ""], *rows], sep),
    "comments": lambda rows, sep: "# exported by me\n# rows: 9\n" + text(rows, sep),
    "separator line": lambda rows, sep: f"sep={sep}\n" + text(rows, sep),
    "quotes": each_field('"{}"'.format),
    "spaces": each_field(" {} ".format),
    "space before quotes": lambda rows, sep: each_field('"{}"'.format)(rows, sep + " "),
    "capitals": each_field(str.upper),
    "empty last column": lambda rows, sep: text([[*row, ""] for row in rows], sep),
    "some trailing separators": lambda rows, sep: text(
        [row + [""] * (n % 3) for n, row in enumerate(rows)], sep
    ),
    "text column": lambda rows, sep: text([[*row, '"so, so\nand ""so"""'] for row in rows], sep),
    "decimal commas": lambda rows, sep: text(rows, ";").replace(".", ","),
    "pandas index": lambda rows, sep: text(
        [["" if n < 0 else str(n), *row] for n, row in enumerate(rows, len(ROWS) - len(rows))], sep
    ),
}


def contents(table):
    times = [] if table.times is None else [table.times.tolist()]
    return [list(table.users), list(table.items), table.ratings.tolist(), *times]


def expected(rows):
    users, items, *numbers = map(list, zip(*rows, strict=True))
    return [users, items, *([float(value) for value in column] for column in numbers)]


@pytest.mark.parametrize("way", RESAVED)
def test_a_resaved_file_reads_like_the_clean_one(way, save):
    for sep in (",", "\t", "::", ";", "|"):
        for rows in ([HEADER, *ROWS], ROWS):
            table = read(save(RESAVED[way](rows, sep)), "train")
            assert contents(table) == expected(ROWS), (sep, rows[0])


def test_columns_are_found_by_name_in_any_order(save):
    rows = [["Movie ID", "USER_ID", "Rating", "Time"], *([i, u, r, t] for u, i, r, t in ROWS)]
    assert contents(read(save(text(map(reversed, rows), ",")), "train")) == expected(ROWS)


def test_row_names_as_r_writes_them(save):
    rows = [HEADER, *([str(n), *row] for n, row in enumerate(ROWS, 1))]
    assert contents(read(save(each_field('"{}"'.format)(rows, " ")), "train")) == expected(ROWS)


def test_ids_that_look_like_column_names_are_not_a_header(save):
    rows = [["u", "i", "4"], ["r", "t", "2"], ["user", "item", "1"]]
    assert contents(read(save(text(rows, ",")), "train")) == expected(rows)


def test_small_blocks_change_nothing(save, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_CHARS", 200)
    rows = [[f"u{n % 37}", f"i{n % 101}", f"{n % 5}"] for n in range(400)]
    header = "user,item,rating,note\n"
    path = save(header + text([[*row, '"two\nlines"'] for row in rows], ","))
    assert contents(read(path, "train")) == expected(rows)
    chunks = list(read_in_chunks(path, "test", ReadOptions()))
    assert max(map(len, chunks)) < 20
    assert [user for chunk in chunks for user in chunk.columns[0].text().to_pylist()] == [
        row[0] for row in rows
    ]
    with pytest.raises(InputError, match="line 803: the rating 'x'"):
        read(save(path.read_text() + "\nu1,i1,x,\n"), "train")


@pytest.mark.parametrize(
    "times",
    [
        ("1126008000", "1127131200"),
        ("1126008000000", "1127131200000"),
        ("1.126008e9", "1127131200.0"),
        ("1,126,008,000", "1,127,131,200"),
        ("38601.5", "38614.5"),
        ("2005-09-06 12:00:00", "2005-09-19T12:00"),
        ("2005-09-06T14:00:00+02:00", "2005-09-19T12:00:00Z"),
        ("2005/09/06 12:00", "2005/09/19 12:00"),
        ("20050906120000", "20050919120000"),
        ("06/09/2005 12:00", "19/09/2005 12:00"),
        ("9/6/05 12:00 PM", "9/19/05 12:00 PM"),
        ("06.09.2005 12:00", "19.09.2005 12:00"),
        ("6 Sep 2005 12:00", "September 19, 2005 12:00"),
    ],
    ids=lambda times: times[0],
)
def test_times(times, save):
    path = save(["user\titem\trating\tdate", *(f"7\t31\t4\t{time}" for time in times)])
    assert read(path, "train").times.tolist() == [1126008000, 1127131200]


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_a_dataframes_dates(zone):
    dates = pd.to_datetime([1126008000, 1127131200], unit="s", utc=True).tz_convert(zone)
    frame = pd.DataFrame({"user": [1, "a"], "item": [1e15, 2], "rating": 3, "date": dates})
    assert contents(read(frame, "train")) == [
        ["1", "a"],
        ["1000000000000000", "2"],
        [3, 3],
        [1126008000, 1127131200],
    ]


@pytest.mark.parametrize(
    ("content", "flag", "options", "row"),
    [
        (b"Zo\xeb,31,4\n", "--encoding", {"encoding": "cp1252"}, ["Zoë", "31", 4]),
        ("7\t31\t4\n".encode("utf-16"), "--encoding", {"encoding": "utf-16"}, [7, 31, 4]),
        ("7,31,4\n".encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}, [7, 31, 4]),
        ("7~31~4\n", "--sep", {"sep": "~"}, [7, 31, 4]),
        ("7;31;1,250\n", "--decimal", {"decimal": ","}, [7, 31, 1.25]),
        ("7;31;1,250\n", "--decimal", {"decimal": "."}, [7, 31, 1250]),
        ("7;31;1.250\n7;32;750\n", "--decimal", {"decimal": ","}, [7, 31, 1250]),
        ("7,31,4,1/2/1970\n", "--date-order", {"date_order": "mdy"}, [7, 31, 4, 86400]),
        ("7,31,4,2/1/1970\n", "--date-order", {"date_order": "dmy"}, [7, 31, 4, 86400]),
        ("7,31,4,5\n", "--columns", {"columns": "user,item,-,rating"}, [7, 31, 5]),
        ("a,b,c\n7,31,4\n", "--columns", {"columns": "item,user,rating"}, [31, 7, 4]),
        ("uid,iid,score,stars\n7,31,4,5\n", "--columns", {"columns": "rating=stars"}, [7, 31, 5]),
        (
            "uid,iid,r,day\n7,31,4,2005-13-40\n",
            "--ignore-times",
            {"ignore_times": True},
            [7, 31, 4],
        ),
    ],
)
def test_what_is_ambiguous_names_the_flag_that_settles_it(content, flag, options, row, save):
    path = save(content)
    with pytest.raises(InputError, match=flag):
        read(path, "train")
    table = read(path, "train", ReadOptions(**options))
    assert [column[0] for column in contents(table)] == [str(row[0]), str(row[1]), *row[2:]]


@pytest.mark.parametrize("value", ["", "n/a", "inf", "NaN", "#DIV/0!", "1e99"])
def test_a_bad_rating_is_reported_or_dropped(value, save):
    path = save(["Title", "user,item,rating", "7,31,4", "", f"8,32,{value}", "9,33,-2"])
    with pytest.raises(InputError, match=r"ratings\.csv, line 5: .*--drop-bad-ratings") as error:
        read(path, "train")
    assert (repr(value) if value else "empty") in str(error.value)
    table = read(path, "train", ReadOptions(drop_bad_ratings=True))
    assert contents(table) == [["7", "9"], ["31", "33"], [4, -2]]
    assert "1 row with a bad rating dropped" in table.description


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("8,32", "line 4: '8,32' has 2 field"),
        ("8,32,3,5", "line 4: '8,32,3,5' has 4 field"),
        (",32,3", "line 4: the user is empty"),
        ("user,item,rating", "line 4: the header stands here again"),
        ("Total,63,9", "line 4: 'Total' starts a row of totals"),
        ('8,32,"3\n9,32,4', "line 4: .* opens a quote"),
        ("1.23457E+19,32,3", "'1.23457E\\+19' looks rounded"),
        ("1.000,32,3", "'1.000' looks rounded, reformatted"),
        ("8,#REF!,3", "'#REF!' looks"),
    ],
)
def test_a_damaged_row_is_refused_even_in_a_test_file(line, message, save):
    with pytest.raises(InputError, match=message):
        read(save(["user,item,rating", "7,31,4", "7,32,5", line]), "test")


@pytest.mark.parametrize("time", ["8.75E+08", "1,26076E+12", "1E+009"])
def test_a_time_that_a_spreadsheet_rounded_is_refused(time, save):
    path = save(["user;item;rating;timestamp", f"7;31;4;{time}", f"7;32;5;{time}"])
    with pytest.raises(InputError, match=r"line 2: the time .* looks rounded.*--ignore-times"):
        read(path, "train")
    assert len(read(path, "train", ReadOptions(ignore_times=True))) == 2


def test_a_time_with_an_exponent_and_all_its_digits_is_read(save):
    path = save(["user,item,rating,timestamp", "7,31,4,1.260759144E+09", "7,32,5,1e+09"])
    assert read(path, "train").times.tolist() == [1_260_759_144, 1_000_000_000]


def test_a_test_file_is_not_taken_for_a_solution(save):
    with pytest.raises(InputError, match=r"no column for a rating.*Is it the test file"):
        read(save(["user,item,timestamp", "7,31,1260759144"]), "solution")


@pytest.mark.parametrize("first", ["7,31", "7,31,n/a", "7"])
def test_a_damaged_first_row_is_not_taken_for_a_title(first, save):
    with pytest.raises(InputError, match="line 1"):
        read(save([first, "7,32,4", "7,33,5", "8,31,2"]), "train")


def test_joined_files_do_not_lose_the_rows_above_their_header(save):
    with pytest.raises(InputError, match="line 3"):
        read(save(["ann,up,4", "bob,up,3", "user,item,rating", "cy,up,1"]), "train")


def test_ratings_first_with_no_header_are_refused(save):
    path = save(f"{1 + n % 5},{n % 40},{n}" for n in range(100))
    with pytest.raises(InputError, match="--columns rating,item,user"):
        load_competition(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "\n\n", "no rows"),
        ("a.csv", "user,item,rating\n", "no rows"),
        ("a.csv", "7,31," + "4" * 2**21, "line 1: .* limit of 1,048,576 characters"),
        ("a.csv", "1," * 20_000, "limit is 10,000"),
        ("a.csv.gz", gzip.compress(b"7,31,4\n" * 99)[:-9], "cannot be read"),
        ("a.zip", "7,31,4", "cannot be read"),
        ("a.parquet", "7,31,4", "cannot be read as Parquet"),
        ("a.xls", "PK", "Save it as CSV"),
        ("a.txt", "31:\n7,4,2005-09-06\n8,3\n", "line 3: '8,3' has 2 field"),
    ],
    ids=range(10),
)
def test_unusable_files(name, content, message, save):
    with pytest.raises(InputError, match=message):
        read(save(content, name), "train")


def test_missing_files_and_folders(train):
    with pytest.raises(InputError, match=r"other\.csv does not exist"):
        read(train.with_name("other.csv"), "train")
    with pytest.raises(InputError, match="is a folder"):
        read(train.parent, "train")
    with pytest.raises(InputError, match="a path or a DataFrame"):
        read(np.zeros((3, 3)), "train")


def test_the_unpacked_size_is_limited(save, monkeypatch):
    monkeypatch.setattr(streams, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(InputError, match="over the limit"):
        read(save(gzip.compress(b"7,31,4\n" * 9_999), "a.csv.gz"), "train")


@pytest.mark.parametrize(
    "options",
    [
        {"sep": ""},
        {"encoding": "nonsense"},
        {"encoding": "hex"},
        {"decimal": ";"},
        {"duplicates": "newest"},
        {"columns": "user,itme,rating"},
        {"columns": "user,user,rating"},
        {"columns": "user,item,rating,time"},
        {"columns": "user=who"},
        {"columns": "user=user,item"},
    ],
)
def test_a_bad_option_is_named(options, train):
    with pytest.raises(InputError, match="--" + next(iter(options))):
        read(train, "train", ReadOptions(**options))


def test_every_flag_that_the_readers_name_exists():
    sources = list(Path(svdstack.io.__file__).parent.rglob("*.py"))
    named = {flag for path in sources for flag in re.findall(r"--[a-z][\w-]+", path.read_text())}
    commands = typer.main.get_command(app).commands.values()
    offered = {
        flag
        for command in commands
        for param in command.params
        for flag in param.opts + param.secondary_opts
    }
    assert "--grid" in named
    assert named <= offered | {"--help"}
