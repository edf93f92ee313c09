"""The layouts of real competitions, from their files to a scored submission."""

import bz2
import gzip
import zipfile
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from svdstack.errors import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.io.scoring import score_submission

ASKED = [(7, 60), (9, 31), (99, 31)]
PREDICTIONS = [3.1, 4, 2.5]
PLAIN = "user,item,rating / {u},{i},{p}"

# The training file, test file, sample and expected submission, each as "header / row".
LAYOUTS = {
    "MovieLens CSV": (
        "userId,movieId,rating,timestamp / {u},{i},{r}.0,{t}",
        "userId,movieId / {u},{i}",
        "Id,rating / {u}_{i},3.0",
        "Id,rating / {u}_{i},{p}",
    ),
    "MovieLens 100K": ("{u}\t{i}\t{r}\t{t}", "{u}\t{i}\t{p}\t881250949", None, PLAIN),
    "MovieLens 1M": ("{u}::{i}::{r}::{t}", "{u}::{i}::{p}::1364690142", None, PLAIN),
    "ETH and EPFL": (
        "Id,Prediction / r{u}_c{i},{r}",
        None,
        "Id,Prediction / r{u}_c{i},3",
        "Id,Prediction / r{u}_c{i},{p}",
    ),
    "ETH, newer": (
        "sid_pid,rating / {u}_{i},{r}",
        None,
        "sid_pid,rating / {u}_{i},3",
        "sid_pid,rating / {u}_{i},{p}",
    ),
    "Kaggle in-class": (
        "user,movie,rating,id / {u},{i},{r},{u}_{i}",
        None,
        "user,rating,id / {u},3,{u}_{i}",
        "user,rating,id / {u},{p},{u}_{i}",
    ),
    "Kaggle, row ids": (
        "ID,Movie ID,User ID,Rating / 5{t},{i},{u},{r}",
        "ID,Movie ID,User ID / test_{n},{i},{u}",
        "ID,Rating / test_{n},",
        "ID,Rating / test_{n},{p}",
    ),
    "Kaggle, row numbers": (
        "user,item,rating / {u},{i},{r}",
        "user,item / {u},{i}",
        "Id,Predicted / {n},0",
        "Id,Predicted / {n},{p}",
    ),
    "item first in the compound id": (
        "movieId_userId;rating / {i}_{u};{r}",
        None,
        "movieId_userId;rating / {i}_{u};3,5",
        "movieId_userId;rating / {i}_{u};{comma}",
    ),
    "Baidu": ("{u}\t{i}\t{r}.0", "{u}\t{i}", None, PLAIN),
    "DataCastle": ("uid,iid,score,time / {u},{i},{r},{r}9", "uid,iid / {u},{i}", None, PLAIN),
    "FilmTrust": ("{u} {i} {r}\r", "{u} {i}\r", None, PLAIN),
    "aligned with spaces": ("{u:4}  {i:6} {r:3}", "{u:4} {i:6}", None, PLAIN),
}


def lines(layout, rows):
    *header, row = layout.split(" / ")
    return header + [row.format(**fields) for fields in rows]


def train_lines(layout, rated):
    return lines(layout, [dict(zip("uirt", row, strict=True)) for row in rated])


def asked_lines(layout):
    rows = [
        {"u": u, "i": i, "p": p, "n": n, "comma": str(p).replace(".", ",")}
        for n, ((u, i), p) in enumerate(zip(ASKED, PREDICTIONS, strict=True), 1)
    ]
    return lines(layout, rows)


def decoded(competition, pairs):
    users, items = competition.users.decode(pairs.users), competition.items.decode(pairs.items)
    return list(zip(map(int, users), map(int, items), strict=True))


def assert_holds(competition, rated):
    ratings = competition.ratings
    read = zip(decoded(competition, ratings.pairs), ratings.values, strict=True)
    assert sorted(read) == [((u, i), r) for u, i, r, _ in rated]


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_read_submitted_and_scored(name, save, rated, tmp_path):
    train, test, sample, expected = LAYOUTS[name]
    competition = load_competition(
        save(train_lines(train, rated)),
        test and save(asked_lines(test), "test.csv"),
        sample and save(asked_lines(sample), "sample.csv"),
    )
    assert_holds(competition, rated)
    assert decoded(competition, competition.test) == ASKED
    assert (competition.test_ratings is not None) == ("{p}" in (test or ""))
    submission = competition.template.write(PREDICTIONS, tmp_path / "submission.csv")
    assert submission.read_text().splitlines() == asked_lines(expected)
    solution = save(asked_lines(expected if "{n}" in expected else PLAIN), "solution.csv")
    assert score_submission(submission, solution).rmse == 0


def test_a_wish_list_is_history(save, rated):
    train = save(train_lines("sid_pid,rating / {u}_{i},{r}", rated))
    competition = load_competition(train, history=save(["sid,pid", "7,88", "8,31"], "tbr.csv"))
    assert decoded(competition, competition.history) == [(7, 88), (8, 31)]


@pytest.mark.parametrize("column", ["rating / {r}", "{r}.0", "{r},0", ",rating / {t},{r}"])
def test_liege_has_its_ratings_in_a_second_file(column, save, rated, tmp_path):
    pairs = save(train_lines("user_id,movie_id / {u},{i}", rated))
    header = '"USER_ID_MOVIE_ID","PREDICTED_RATING"'
    competition = load_competition(
        pairs,
        save(asked_lines("user_id,movie_id / {u},{i}"), "test.csv"),
        save(asked_lines(header + " / {u}_{i},1"), "sample.csv"),
        options=ReadOptions(train_ratings=save(train_lines(column, rated), "output.csv")),
    )
    assert_holds(competition, rated)
    written = competition.template.write(PREDICTIONS, tmp_path / "out.csv").read_text()
    assert written.splitlines() == asked_lines(header + " / {u}_{i},{p}")


@pytest.mark.parametrize("n_ratings", [11, 13])
def test_the_second_file_must_be_as_long_as_the_first(n_ratings, save, rated):
    pairs = save(train_lines("user_id,movie_id / {u},{i}", rated))
    with pytest.raises(InputError, match="--train-ratings"):
        load_competition(pairs)
    options = ReadOptions(train_ratings=save(range(n_ratings), "output.csv"))
    with pytest.raises(InputError, match=f"has 12 rows, but .* has {n_ratings} ratings"):
        load_competition(pairs, options=options)


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("{u}\t{i}", "{u}\t{i}\t{p}"),
        ("{u}::{i}::0::1364690142", "{u}::{i}::{p}::1364690142"),
        ("item;user / {i};{u}", "item;user;rating / {i};{u};{p}"),
    ],
)
def test_a_submission_in_the_test_files_own_layout(test, expected, save, train, tmp_path):
    test = save(asked_lines(test), "predict.txt")
    history = save(["7\t88"], "history.txt")
    competition = load_competition(
        train, test, history=history, options=ReadOptions(test_layout=True)
    )
    assert competition.template.text.suffix == ".txt"
    written = competition.template.write(PREDICTIONS, tmp_path / "out.txt").read_text()
    assert written.splitlines() == asked_lines(expected)


def netflix_block(item, rated):
    days = ((u, r, datetime.fromtimestamp(t, UTC).date()) for u, i, r, t in rated if i == item)
    return [f"{item}:", *(f"{u},{r},{day}" for u, r, day in days)]


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize("date", [",2005-12-19", ""])
def test_netflix_blocks(as_folder, date, save, rated, tmp_path):
    blocks = {item: netflix_block(item, rated) for item in (31, 32, 52, 60)}
    train = save([line for block in blocks.values() for line in block], "combined.txt")
    if as_folder:
        for item, block in blocks.items():
            train = save(block, f"training_set/mv_{item:07}.txt").parent
    test = save(["60:", f"7{date}", "31:", f"9{date}", f"99{date}"], "qualifying.txt")
    competition = load_competition(train, test, options=ReadOptions(test_layout=True))
    assert_holds(competition, rated)
    assert decoded(competition, competition.test) == ASKED
    assert (competition.ratings.pairs.times is not None) == bool(date)
    submission = competition.template.write(PREDICTIONS, tmp_path / "out.txt")
    assert submission.read_text() == "60:\n3.1\n31:\n4\n2.5\n"
    solution = save(["user,item,rating", "9,31,5", "99,31,2.5", "7,60,3.1"], "solution.csv")
    assert score_submission(submission, solution).mae == pytest.approx(1 / 3)


def test_book_crossing_marks_history_with_zero(save, rated):
    rows = train_lines('"User-ID";"ISBN";"Book-Rating" / "{u}";"{i}";"{r}"', rated)
    path = save([rows[0], '"5";"88";"0"', *rows[1:], '"7";"88";"0"'])
    competition = load_competition(path, options=ReadOptions(history_marker=0))
    assert_holds(competition, rated)
    assert decoded(competition, competition.history) == [(5, 88), (7, 88)]
    assert competition.users.labels.tolist() == ["7", "8", "9", "5"]
    assert (
        len(load_competition(path, options=ReadOptions(rating_scale="0,5")).ratings)
        == len(rated) + 2
    )


@pytest.mark.parametrize(
    ("order", "columns"), [("A{u},0{i}", None), ("0{i},A{u}", "item,user,rating,time")]
)
@pytest.mark.parametrize("rest", ["", ",1365811200", ",{p}", ",{p},1365811200"])
def test_amazon_in_either_order_with_narrower_files(order, columns, rest, save, rated):
    competition = load_competition(
        save(train_lines(order + ",{r}.0,{t}", rated)),
        save(asked_lines(order + rest), "test.csv"),
        history=save(asked_lines(order), "history.csv"),
        options=ReadOptions(columns=columns),
    )
    for pairs in (competition.test, competition.history):
        assert competition.users.decode(pairs.users).tolist() == ["A7", "A9", "A99"]
        assert competition.items.decode(pairs.items).tolist() == ["060", "031", "031"]
    assert (competition.test.times is not None) == ("1365811200" in rest)
    assert (competition.test_ratings is not None) == ("{p}" in rest)


@pytest.mark.parametrize("columns", ["user,item,rating", "user=who,item=what,rating=mark"])
def test_the_training_headers_names_carry_over_to_the_test_file(columns, save, rated):
    train = save(train_lines("who,what,mark / {u},{i},{r}", rated))
    test = save(asked_lines("what,who / {i},{u}"), "test.csv")
    with pytest.raises(InputError, match="--columns user,item,rating"):
        load_competition(train, test)
    competition = load_competition(train, test, options=ReadOptions(columns=columns))
    assert decoded(competition, competition.test) == ASKED


def test_every_container_gives_the_same_ratings(train, save, tmp_path):
    frame = pd.read_csv(train)
    frame.to_parquet(tmp_path / "train.parquet")
    with zipfile.ZipFile(tmp_path / "one.zip", "w") as archive:
        archive.write(train, "data/train.csv")
        archive.writestr("README.txt", "Ratings")
        archive.writestr("__MACOSX/data/._train.csv", "\0")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(train, "train.csv")
        archive.writestr("test.csv", "7,31")
    sources = [
        save(gzip.compress(train.read_bytes()), "train.CSV.GZ"),
        save(bz2.compress(train.read_bytes()), "train.csv.bz2"),
        tmp_path / "one.zip",
        tmp_path / "all.zip" / "train.csv",
        str(tmp_path / "train.parquet"),
        frame,
        frame.astype(float),
        frame.astype({"user": "category", "item": object}),
        frame.set_index(["user", "item"]),
        frame.set_axis(np.arange(len(frame))[::-1]),
        pd.DataFrame(frame.to_numpy()),
    ]
    assert {load_competition(s).fit_digest for s in sources} == {load_competition(train).fit_digest}
    with pytest.raises(InputError, match=r"holds train\.csv, test\.csv"):
        load_competition(tmp_path / "all.zip")
