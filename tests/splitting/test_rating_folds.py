"""Folds resemble the test file, and never depend on the ratings."""

import numpy as np
import pandas as pd
import pytest

from fitting import folds_of
from svdstack.errors import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.splitting import schemes as splits
from svdstack.splitting.folds import TRAIN_ONLY, read_folds, write_folds
from svdstack.tasks.local_split import choose_test_rows


@pytest.fixture(scope="module")
def ratings(small_demo):
    return small_demo.train


def held_back(ratings, by, **settings):
    in_test = choose_test_rows(load_competition(ratings), by, **settings)
    return load_competition(ratings[~in_test], ratings[in_test])


def cold_share(competition, folds, side):
    codes = getattr(competition.ratings.pairs, side)
    masks = map(folds.held_out, range(folds.n_folds))
    return np.mean([np.mean(~np.isin(codes[held], codes[~held])) for held in masks])


def test_a_random_test_file_gets_equal_random_folds(ratings):
    competition = held_back(ratings, "random")
    folds = folds_of(competition)
    assert (folds.scheme, folds.n_folds) == ("random", 5)
    assert np.ptp(np.bincount(folds.assignment)) <= 1
    assert folds.digest == folds_of(competition).digest != folds_of(competition, seed=1).digest


def test_a_later_test_file_gets_the_latest_ratings(ratings):
    competition = held_back(ratings, "latest")
    folds = folds_of(competition)
    held, times = folds.held_out(0), competition.ratings.pairs.times
    assert (folds.scheme, folds.n_folds, held.sum()) == ("time", 1, len(competition.test))
    assert times[held].min() >= times[~held].max()
    assert set(folds.assignment) == {0, TRAIN_ONLY}


def test_each_users_latest_are_mirrored(ratings):
    competition = held_back(ratings, "user-latest")
    folds = folds_of(competition)
    held, pairs = folds.held_out(0), competition.ratings.pairs
    assert folds.scheme == "time"
    assert "each user" in folds.reason
    times = pd.Series(pairs.times)
    first_held = times[held].groupby(pairs.users[held]).min()
    last_kept = times[~held].groupby(pairs.users[~held]).max()
    assert (first_held >= last_kept[first_held.index]).all()
    assert held.sum() == pytest.approx(len(competition.test), rel=0.05)


@pytest.mark.parametrize("side", ["user", "item"])
@pytest.mark.parametrize("share", [0.4, 0.9])
def test_folds_are_as_cold_as_the_test_file(side, share, ratings):
    in_test = choose_test_rows(load_competition(ratings), "new-users", new_user_share=share)
    if side == "item":
        ratings = ratings.rename(columns={"user": "item", "item": "user"})
    competition = load_competition(ratings[~in_test], ratings[in_test])
    folds = folds_of(competition)
    assert folds.scheme == side
    assert folds.assignment.min() == 0
    assert cold_share(competition, folds, f"{side}s") == pytest.approx(share, abs=0.04)


def test_sparse_data_and_tied_times_still_look_random():
    rng = np.random.default_rng(0)
    users = rng.integers(4_000, size=6_000)
    frame = pd.DataFrame({"user": users, "item": np.arange(6_000) % 499, "rating": users % 5})
    competition = held_back(frame.assign(time=1e9 + 86_400 * users).drop_duplicates(), "random")
    assert competition.cold_rows > 0.2 * len(competition.test)
    assert folds_of(competition).scheme == "random"


@pytest.mark.parametrize("scheme", ["random", "time", "user", "item"])
def test_folds_ignore_ratings_and_keep_a_repeated_pair_together(scheme, ratings):
    again = ratings[:500].assign(timestamp=ratings["timestamp"][:500][::-1].to_numpy())
    twice = pd.concat([ratings, again])
    flipped = twice.assign(rating=6 - twice["rating"])
    first, second = (
        folds_of(load_competition(frame, options=ReadOptions(duplicates="keep")), scheme)
        for frame in (twice, flipped)
    )
    assert first.digest == second.digest
    assert first.assignment[:500].tolist() == first.assignment[-500:].tolist()


@pytest.mark.parametrize("by", ["random", "latest", "user-latest", "new-users"])
def test_a_probe_is_one_holdout_of_bounded_size(by, ratings, monkeypatch):
    monkeypatch.setattr(splits, "PROBE_ROWS", 300)
    competition = held_back(ratings, by)
    folds = folds_of(competition, probe=True)
    assert (folds.scheme, folds.n_folds) == (folds_of(competition).scheme, 1)
    assert set(folds.assignment) == {0, TRAIN_ONLY}
    assert folds.held_out(0).sum() == pytest.approx(300, rel=0.3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("time",), "what came first.*time=NAME"),
        (("user",), "too few"),
        (("random", 1), "--folds must be"),
    ],
)
def test_impossible_folds_are_refused(settings, message, train):
    with pytest.raises(InputError, match=message):
        folds_of(load_competition(train), *settings)


@pytest.mark.parametrize("scheme", ["random", "time"])
def test_folds_survive_a_file_in_any_order(scheme, ratings, tmp_path):
    competition = load_competition(ratings)
    folds = folds_of(competition, scheme)
    frame = pd.read_csv(write_folds(folds, competition, tmp_path / "folds.csv"))
    assert list(frame) == ["user", "item", "fold"]
    read = read_folds(frame[::-1], competition)
    assert (read.digest, read.n_folds) == (folds.digest, folds.n_folds)
    with pytest.raises(InputError, match="lacks 1 of"):
        read_folds(frame[1:], competition)
    with pytest.raises(InputError, match="has 1 fold"):
        read_folds(frame.assign(fold=3), competition)


def test_a_fold_file_may_not_split_a_pair(ratings):
    twice = pd.concat([ratings, ratings[:1]])
    competition = load_competition(twice, options=ReadOptions(duplicates="keep"))
    with pytest.raises(InputError, match="one pair in two folds"):
        read_folds(twice.assign(fold=np.arange(len(twice)) // 1_000), competition)


def test_a_fold_table_of_numbers_matches_ids_with_leading_zeros():
    rows = pd.DataFrame({"user": [7, 8, 9] * 4, "item": range(12), "rating": [1, 2, 3, 4] * 3})
    competition = load_competition(rows.assign(user=rows["user"].map("{:03}".format)))
    folds = read_folds(rows[["user", "item"]].assign(fold=[0, 1] * 6), competition)
    assert folds.assignment.tolist() == [0, 1] * 6
