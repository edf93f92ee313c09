"""What the files of one competition say about each other."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from svdstack.data import archive
from svdstack.errors import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.storage.predictions import read_competition


def test_numbers_and_their_text_are_one_id(train, save):
    frame = pd.DataFrame({"user": [7, 7], "item": [31.0, 31.0]})
    for test in (frame, save(["user,item", "7.0,31", "7,31.0"], "test.csv")):
        competition = load_competition(train, test)
        assert competition.test.users.tolist() == competition.test.items.tolist() == [0, 0]


def test_odd_ids_stay_apart_and_come_back_as_typed(save, tmp_path):
    ids = ["007", "7", "NA", "null", "12345678901234567890"]
    train = save(f"{a},{b},{min(len(a), 5)}" for a in ids for b in ids)
    competition = load_competition(train, save((f"{a},{a}" for a in ids), "test.csv"))
    assert competition.users.labels.tolist() == competition.items.labels.tolist() == ids
    written = competition.template.write([2] * 5, tmp_path / "out.csv").read_text()
    assert written.splitlines()[1:] == [f"{a},{a},2" for a in ids]


def test_more_answers_than_ratings_raise_a_doubt(train, save, rated):
    more = save(["user,item,rating", *(f"{u},{n},{r}" for n, (u, _, r, _) in enumerate(rated * 2))])
    assert any("swapped" in note for note in load_competition(train, more).notes)
    assert not any("swapped" in note for note in load_competition(more, train).notes)


def test_a_test_file_of_strangers_is_refused(train, save):
    with pytest.raises(InputError, match=r"No user and no item of .*test\.csv is known"):
        load_competition(train, save(["user,item", "1,2", "3,4"], "test.csv"))


def test_swapped_columns_go_by_the_header_or_by_the_ids_that_they_hold(train, save):
    named = load_competition(train, save(["item,user", "31,8", "52,7"], "test.csv"))
    bare = save(["31,8", "52,7"], "test.csv")
    assert load_competition(train, bare).test_digest == named.test_digest
    assert load_competition(train, history=bare).history.users.tolist() == [1, 0]
    sample = save(["Id,rating", "31_8,3", "52_7,3"], "sample.csv")
    assert load_competition(train, None, sample).test_digest == named.test_digest
    assert named.cold_rows == 0


def test_columns_that_only_seem_swapped_are_refused(save):
    train = save(f"{u},{i},{1 + (u + i) % 5}" for u in range(60) for i in range(u % 9, 200, 9))
    test = save([*(f"{i},{i % 60}" for i in range(196)), *(f"99{n},98{n}" for n in range(4))], "t")
    with pytest.raises(InputError, match=r"swapped.*--test-columns item,user"):
        load_competition(train, test)
    assert (
        load_competition(train, test, options=ReadOptions(test_columns="item,user")).cold_rows == 4
    )


def test_the_test_files_header_tells_the_order_of_a_training_file_without_one(save, rated, train):
    test = save(["user,item", "8,31", "7,52"], "test.csv")
    item_first = save(f"{i},{u},{r}" for u, i, r, _ in rated)
    assert load_competition(item_first, test).fit_digest == load_competition(train, test).fit_digest


@pytest.mark.parametrize("lost_in", ["train", "test"])
def test_ids_that_lost_their_zeros_are_submitted_with_them(lost_in, save, rated, tmp_path):
    ours, theirs = ("", "00") if lost_in == "train" else ("00", "")
    train = save(f"{u},{ours}{i},{r}" for u, i, r, _ in rated)
    test = save([f"7,{theirs}31", f"8,{theirs}32", f"9,{theirs}77"], "test.csv")
    competition = load_competition(train, test)
    written = competition.template.write([3, 3, 3], tmp_path / "out.csv").read_text()
    assert (competition.cold_rows, written.split()[1:]) == (1, ["7,0031,3", "8,0032,3", "9,0077,3"])


def test_new_users_and_items_are_counted_and_numbered_last(train, save):
    competition = load_competition(
        train,
        save(["user,item", "1,31", "7,2", "1,2", "7,31", "5,31"], "test.csv"),
        history=save(["user,item", "5,31"], "history.csv"),
        user_features=pd.DataFrame({"user": [7, 8, 4], "group": ["a", "b", "a"]}),
    )
    assert competition.users.labels.tolist() == ["7", "8", "9", "5", "4", "1"]
    assert competition.cold_rows == 4
    assert "3 have a new user, 2 a new item, 1 both" in competition.notes[-1]
    assert competition.user_features.matrix.toarray()[:, 0].tolist() == [1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("values", [range(0, 1001, 100), range(-10, 11), [1] * 10 + [650]])
def test_any_scale_is_read_as_it_is(values, save):
    competition = load_competition(save(f"{n % 4},{n},{r}" for n, r in enumerate(values)))
    assert competition.ratings.values.tolist() == list(values)


@pytest.mark.parametrize(
    ("rule", "with_times", "kept"),
    [
        ("last", False, [1]),
        ("last", True, [5]),
        ("first", False, [3]),
        ("first", True, [1]),
        ("mean", False, [3]),
        ("keep", False, [3, 5, 1]),
    ],
)
def test_a_pair_rated_again(rule, with_times, kept, save, rated):
    rows = [(1, 2, 3, 1_200_000_002), *rated, (1, 2, 5, 1_200_000_003), (1, 2, 1, 1_200_000_001)]
    path = save(",".join(map(str, row[: 3 + with_times])) for row in rows)
    competition = load_competition(path, options=ReadOptions(duplicates=rule))
    ratings = competition.ratings
    assert ratings.values[ratings.pairs.users == 0].tolist() == kept
    assert ratings.values[ratings.pairs.users != 0].tolist() == [row[2] for row in rated]
    assert "1 pair rated more than once, in 3 rows" in competition.notes[1]
    with pytest.raises(InputError, match="user '1' and item '2'"):
        load_competition(path, options=ReadOptions(duplicates="error"))


def test_test_rows_follow_the_sample_and_may_repeat(train, save, tmp_path):
    test = save(["user,item,rating", "7,31,1", "8,32,2", "7,31,3"], "test.csv")
    sample = save(["Id,rating", "8_32,0", "7_31,0", "7_31,0"], "sample.csv")
    competition = load_competition(train, test, sample)
    assert competition.test_ratings.tolist() == [2, 1, 3]
    written = competition.template.write([2, 1, 3], tmp_path / "out.csv").read_text()
    assert written == "Id,rating\n8_32,2\n7_31,1\n7_31,3\n"


@pytest.mark.parametrize(
    ("sample", "message"),
    [(["7_31,0", "9_32,0"], "lacks 1 of the 2 rows.*'9_32'"), (["7_31,0"], "has 2 rows, but")],
)
def test_a_sample_must_have_the_test_files_rows(sample, message, train, save):
    test = save(["user,item", "7,31", "8,32"], "test.csv")
    with pytest.raises(InputError, match=message):
        load_competition(train, test, save(["Id,rating", *sample], "sample.csv"))


@pytest.mark.parametrize("values", [(3, 3), ("", ""), ("?", "?"), (4, ""), (700, 800)])
def test_filler_is_not_taken_for_answers(values, train, save):
    test = save(["user,item,rating", f"7,31,{values[0]}", f"8,32,{values[1]}"], "test.csv")
    competition = load_competition(train, test)
    assert competition.test_ratings is None
    assert "not scored" in competition.notes[-1]


def test_implicit_data_and_too_few_ratings(save):
    with pytest.raises(InputError, match=r"Every rating .* is 1, so this is implicit data"):
        load_competition(save(f"{n},{n % 7},1" for n in range(50)))
    with pytest.raises(InputError, match="only 2 rating"):
        load_competition(save(["1,2,3", "1,3,4"]))


def test_memory_is_linear_however_lopsided_the_users_are():
    users = np.concatenate([np.zeros(50_000, int), 1 + np.arange(300_000) // 2])
    frame = pd.DataFrame({"user": users, "item": np.arange(len(users)) % 50_000})
    frame["rating"] = frame["item"] % 5
    tracemalloc.start()
    competition = load_competition(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(competition.users), len(competition.ratings)) == (150_001, 350_000)
    assert peak < 200 * len(frame)


@pytest.mark.parametrize("test_pairs", [True, False])
def test_what_a_fit_may_see(test_pairs, train, save):
    test, history = save(["user,item", "1,31"], "test.csv"), save(["7,88"], "history.csv")
    features = pd.DataFrame({"user": [7, 8, 9], "age": [20, 30, 50]})
    competition = load_competition(train, test, None, history, features, test_pairs=test_pairs)
    assert competition.dataset().ratings is competition.ratings
    data = competition.dataset(np.arange(12) == 5)
    assert data.ratings.values.tolist() == np.delete(competition.ratings.values, 5).tolist()
    looked_at = list(zip(data.history.users, data.history.items, strict=True))
    assert looked_at == ([(0, 4), (3, 0), (1, 1)] if test_pairs else [(0, 4)])
    assert data.n_users == data.user_features.matrix.shape[0] == (4 if test_pairs else 3)


def test_times_are_kept_only_if_the_test_file_has_them(small_demo):
    train, test = small_demo.train, small_demo.test
    assert load_competition(train).ratings.pairs.times is not None
    assert load_competition(train, test).ratings.pairs.times is not None
    assert load_competition(train, test[["user", "item"]]).ratings.pairs.times is None
    assert load_competition(train.drop(columns="timestamp"), test).test.times is None


def test_digests_follow_content_and_never_test_ratings(small_demo):
    train, test = small_demo.train, small_demo.solution

    def digests(*sources, **settings):
        loaded = load_competition(*sources, **settings)
        return np.array([loaded.ratings_digest, loaded.fit_digest, loaded.test_digest])

    def changed(*sources, **settings):
        return (digests(*sources, **settings) != digests(train, test)).tolist()

    assert changed(train, test.assign(rating=6 - test["rating"])) == [False, False, False]
    assert changed(train.assign(rating=6 - train["rating"]), test) == [True, True, False]
    assert changed(train, test[1:]) == [False, True, True]
    assert changed(train, test, history=small_demo.history) == [False, True, False]
    assert changed(train, test, test_pairs=False) == [False, True, False]
    assert (
        digests(train, test[9:], test_pairs=False)[1] == digests(train, test, test_pairs=False)[1]
    )


def test_a_saved_competition_writes_the_same_submission(small_demo, tmp_path):
    features = pd.DataFrame({"item": range(1, 100), "year": range(1900, 1999)})
    demo, options = small_demo, ReadOptions(round_to_scale=True)
    original = load_competition(
        demo.train, demo.test, demo.sample_submission, demo.history, None, features, options=options
    )
    archive.write(tmp_path / "saved", original)
    predictions = np.linspace(1, 5, len(original.test))
    submission = original.template.write(predictions, tmp_path / "a.csv").read_bytes()
    for copy in (read_competition(tmp_path / "saved"), pickle.loads(pickle.dumps(original))):
        assert (copy.fit_digest, copy.test_digest) == (original.fit_digest, original.test_digest)
        assert copy.notes == original.notes
        assert copy.template.write(predictions, tmp_path / "b.csv").read_bytes() == submission
    (tmp_path / "saved").write_bytes((tmp_path / "saved").read_bytes()[:999])
    with pytest.raises(InputError, match="is damaged"):
        read_competition(tmp_path / "saved")
