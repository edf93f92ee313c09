"""The files of a competition explain each other's columns."""

import numpy as np
import pandas as pd
import pytest

import svdstack
from svdstack.errors import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.io.scoring import score_submission
from svdstack.results.inspection import inspect_file

N = np.arange(48)
ROWS = pd.DataFrame({"user_id": N // 6, "quiz_id": 100 + N % 6, "marks": 1 + N * 7 % 5})
IDS = ["user_id", "quiz_id"]


def assert_read(competition):
    assert competition.ratings.values.tolist() == ROWS["marks"].tolist()
    pairs = competition.ratings.pairs
    assert (len({*pairs.users}), len({*pairs.items})) == (8, 6)


def test_the_target_is_the_column_that_the_test_file_lacks():
    train = ROWS.assign(level=N % 3, remark="fine")
    competition = load_competition(train, train[["level", *IDS]])
    assert_read(competition)
    assert list(competition.test.context) == ["level"]
    assert "'remark' (only the training file has it)" in "".join(competition.notes)


def test_the_sample_chooses_among_columns_that_the_test_file_lacks():
    train = ROWS.assign(seconds=N * 3 % 17)
    with pytest.raises(InputError, match="rating=NAME"):
        load_competition(train, ROWS[IDS])
    assert_read(load_competition(train, ROWS[IDS], pd.DataFrame({"id": N + 1, "marks": 0})))


@pytest.mark.parametrize("name", ["rating", "score"])
def test_a_shared_rating_that_describes_the_item_is_context(name):
    train = ROWS.assign(**{name: 3.5 + N % 6 / 10})
    competition = load_competition(train, train.drop(columns="marks"))
    assert_read(competition)
    assert competition.test_ratings is None
    assert list(competition.test.context) == [name]


def test_answers_in_the_test_file_stay_the_target():
    train = ROWS.rename(columns={"marks": "score"}).assign(votes=N % 7)
    competition = load_competition(train, train.drop(columns="votes").assign(user_id=N // 6 + 8))
    assert_read(competition)
    assert competition.test_ratings.tolist() == ROWS["marks"].tolist()


def test_one_file_alone_is_inspected_as_it_is_run():
    found = inspect_file(ROWS[["quiz_id", "user_id", "marks"]])
    assert (found.users, found.items, found.rating_max) == (8, 6, 5)


def test_a_sample_is_matched_by_an_id_that_does_not_split(tmp_path):
    train = ROWS.assign(user_id="user_" + ROWS["user_id"].astype(str))
    test = train[IDS][:3].assign(ID=lambda rows: rows["user_id"] + "_quiz_" + list("abc"))
    competition = load_competition(train, test, test[["ID"]][::-1].assign(marks=0))
    assert competition.items.decode(competition.test.items).tolist() == ["102", "101", "100"]
    written = competition.template.write([3, 2, 1], tmp_path / "out.csv").read_text()
    assert written.splitlines()[:2] == ["ID,marks", "user_0_quiz_c,3"]


@pytest.mark.parametrize("sep", ",;")
def test_a_sample_with_no_filler(sep, save, tmp_path):
    train = save(["userID,bookID,rating", *(f"u{u},b{i},{r}" for u, i, r in ROWS.to_numpy())])
    pairs = save([f"userID-bookID{sep}prediction", "u1-b103", "u2-b100"], "pairs.txt")
    competition = load_competition(train, None, pairs)
    written = competition.template.write([2, 4.5], tmp_path / "out.csv").read_text()
    assert written == "userID-bookID,prediction\nu1-b103,2\nu2-b100,4.5\n".replace(",", sep)
    assert competition.cold_rows == 0
    assert inspect_file(pairs).rows == 2


def test_a_solution_with_no_ids_goes_by_order(save):
    solution = save(["target", "1", "2", "4"], "solution.csv")
    for lines in (["user,item,rating", "9,9,1", "8,8,2", "7,7,1"], ["id,p", "3,1", "1,1", "2,2"]):
        assert score_submission(save(lines), solution).mae == 1
    with pytest.raises(InputError, match="same rows in the same order"):
        score_submission(save(["id,p", "1,1", "2,2"]), solution)


@pytest.mark.parametrize("words", [("1.0", "2.0"), ("05", "10"), ("no", "Yes"), ("False", "True")])
def test_levels_are_written_as_the_training_file_writes_them(words, save, tmp_path):
    train = save(["user,item,liked", *(f"{n // 6},{n % 6},{words[n % 5 % 2]}" for n in N)])
    competition = load_competition(train, save(["user,item", "1,1", "2,2"], "test.csv"))
    template = competition.template
    path = template.holding("level", template.scale).write(
        template.scale.levels[::-1], tmp_path / "out.csv"
    )
    assert path.read_text().splitlines()[1:] == [f"1,1,{words[1]}", f"2,2,{words[0]}"]
    assert competition.layout.spellings == template.scale.spellings


def test_many_distinct_ratings_have_no_levels():
    train = pd.DataFrame({"user": np.arange(300) % 9, "item": range(300), "rating": range(300)})
    assert load_competition(train).layout.spellings == ()


def test_numbers_get_back_the_zeros_of_the_training_ids():
    train = ROWS.assign(quiz_id="00" + ROWS["quiz_id"].astype(str))
    about = pd.DataFrame({"quiz_id": range(100, 106), "kind": list("aabbcc")})
    competition = load_competition(train, ROWS[IDS], item_features=about)
    assert (competition.cold_rows, len(competition.items)) == (0, 6)


def test_a_cell_of_several_lines_survives_in_the_submission(train, save, tmp_path):
    test = save('user,item,review\n7,31,"slow\n# but\nstrong"\n8,32,fine\n', "test.csv")
    template = load_competition(train, test, options=ReadOptions(test_layout=True)).template
    written = pd.read_csv(template.write([2, 3], tmp_path / "out.csv"))
    assert written.to_numpy().tolist() == [[7, 31, "slow\n# but\nstrong", 2], [8, 32, "fine", 3]]


@pytest.mark.parametrize(
    ("item", "other", "values"),
    [
        ("quiz_id", "course", ["art", "law"] * 24),
        ("item", "place_id", N % 7),
        ("item_id", "place_id", N % 7),
    ],
)
def test_context_with_an_items_name_is_not_the_item(item, other, values):
    train = ROWS.assign(quiz_id=N % 16, **{other: values}).rename(columns={"quiz_id": item})
    competition = load_competition(train, train.drop(columns="marks"))
    assert (len(competition.items), list(competition.test.context)) == (16, [other])


@pytest.mark.parametrize("filler", ["", "?", 3])
def test_the_target_may_be_filler_in_the_test_file(filler):
    train = ROWS.assign(level=N % 3)
    assert_read(load_competition(train, train.assign(marks=filler)))


def test_context_that_is_left_out_is_shown_as_unused_in_every_table():
    train = ROWS.assign(level=1)
    tables = svdstack.inspect(train=train, test=train[[*IDS, "level"]]).tables
    assert [table.columns[-1].role for table in tables] == ["not used", "not used"]


def test_a_side_table_has_its_own_description_if_its_name_is_part_of_another(tmp_path):
    paths = [tmp_path / "quiz.csv", tmp_path / "quiz.csv.gz"]
    for path, column in zip(paths, ("topic", "length"), strict=True):
        pd.DataFrame({"item": 100 + N[:6], column: N[:6] % 2}).to_csv(path, index=False)
    train = ROWS.set_axis(["user", "item", "rating"], axis=1)
    tables = svdstack.inspect(train=train, item_features=paths).tables[1:]
    assert [table.description.partition(": ")[0] for table in tables] == [*map(str, paths)]
