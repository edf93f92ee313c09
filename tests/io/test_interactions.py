"""Which interactions are positives, when seen items are allowed, and what history adds."""

import json

import numpy as np
import pandas as pd
import pytest

from fitting import folds_of
from svdstack import InputError
from svdstack.data.synthetic import make_shop
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.splitting.splitters import Split

DAY = 86_400


@pytest.fixture(scope="module")
def once():
    """No pair twice."""
    return make_shop(60, 200)[0]


@pytest.fixture(scope="module")
def again():
    return make_shop(60, 200, again=0.3)[0]


def load(train, test=None, history=None, lists=5, **options):
    options = ReadOptions(implicit=True, **options)
    return load_competition(train, test, history=history, options=options, lists=lists)


def allows(train, **options):
    return load(train, **options).implicit.allow_seen


def ids(data, pairs):
    users, items = data.users.decode(pairs.users), data.items.decode(pairs.items)
    return list(zip(users.astype(int), items.astype(int), strict=True))


def in_bursts(rows, seconds=20):
    """Each row one to three times, a few seconds apart."""
    rows = rows.loc[rows.index.repeat(np.random.default_rng(0).integers(1, 4, len(rows)))]
    later = rows["timestamp"] + seconds * rows.groupby(level=0).cumcount()
    return rows.assign(timestamp=later).reset_index(drop=True)


@pytest.mark.parametrize(
    "times", [{}, {"ignore_times": True}, {"ignore_times": True, "in_order": True}]
)
def test_returns_allow_seen_items_and_copies_do_not(once, again, times):
    assert allows(again, **times)
    assert not allows(again, allow_seen=False, **times)
    assert not allows(once, **times)
    assert allows(once, allow_seen=True, **times)
    assert not allows(pd.concat([once, once]), **times)
    assert not allows(pd.concat([once, once.sample(frac=0.3, random_state=0)]), **times)
    (line,) = (note for note in load(again, **times).notes if "seen items" in note)
    assert 20 < int(line.split("%")[0]) < 50


def test_one_visits_clicks_are_no_returns(once):
    assert not allows(in_bursts(once))
    assert not allows(in_bursts(once), ignore_times=True, in_order=True)
    with pytest.raises(InputError, match=r"--allow-seen.*--no-allow-seen"):
        load(in_bursts(once), ignore_times=True)
    assert not allows(in_bursts(once), ignore_times=True, allow_seen=False)


def test_in_a_log_of_single_sessions_a_return_follows_another_item(once, again):
    def as_sessions(rows):
        start = 1_600_000_000 + DAY * rows["user"]
        return rows.assign(timestamp=start + 30 * rows.groupby("user").cumcount())

    assert allows(as_sessions(again))
    assert not allows(as_sessions(in_bursts(once)))


def test_given_pairs_show_whether_the_organiser_asks_about_seen_items(again):
    seen = again[["user", "item"]].sample(100, random_state=0)
    other = seen.assign(item=seen["item"].to_numpy()[::-1])
    new = other.merge(again, how="left").query("timestamp.isna()")[["user", "item"]]
    assert allows(again, test=pd.concat([seen, new]), lists=None)
    assert not allows(again, test=new, lists=None)


@pytest.mark.parametrize(("flags", "has_seen"), [((), True), (("--no-allow-seen",), False)])
def test_a_split_holds_out_returns_unless_they_are_barred(
    again, flags, has_seen, command, tmp_path
):
    again.to_csv(source := tmp_path / "all.csv", index=False)
    said = command("split", source, "--out", tmp_path, "--metric", "map@5", "--json", *flags)
    train, solution = (pd.read_csv(json.loads(said.stdout)[n]) for n in ("train", "solution"))
    assert train.merge(solution).empty != has_seen


@pytest.mark.parametrize("options", [{}, {"allow_seen": False}, {"ignore_times": True}])
def test_a_later_click_leaves_a_purchase_standing(once, options):
    clicks = once.assign(rating=0, timestamp=once["timestamp"] + 60)
    rows = load(pd.concat([once.assign(rating=1), clicks]), liked_from=1, **options).ratings
    assert rows.values.sum() == len(once)


@pytest.mark.parametrize(
    ("name", "no", "yes"),
    [("label", 0, 1), ("label", -1, 1), ("clicked", "false", "true"), ("count", 0, 3)],
)
@pytest.mark.parametrize("lists", [5, None])
def test_rows_of_zero_or_less_are_as_good_as_absent(once, name, no, yes, lists):
    true = np.random.default_rng(0).random(len(once)) < 0.5
    test = None if lists else once[["user", "item"]][:20]
    data = load(once.assign(**{name: np.where(true, yes, no)}), test, lists=lists)
    without = load(once[true], test, lists=lists)
    assert data.ratings_digest == without.ratings_digest
    assert len(data.users) == once["user"].nunique()


def test_a_zero_among_stars_is_a_rating_and_among_counts_is_not(once):
    stars, plays = (
        np.resize([0, 1, 2, 3, 4, 4, 5, 5], len(once)),
        np.resize([0, 1, 1, 1, 2, 3, 9], len(once)),
    )
    assert len(load(once.assign(rating=stars)).ratings) == len(once)
    assert len(load(once.assign(plays=stars)).ratings) == np.count_nonzero(stars)
    assert len(load(once.assign(rating=plays)).ratings) == np.count_nonzero(plays)


def test_a_file_with_no_positive_is_refused(once):
    with pytest.raises(InputError, match="no row is a positive"):
        load(once.assign(label=0))


def test_answers_of_zero_or_less_are_no_positives(once):
    test = once[["user", "item"]][:40].assign(label=[1, -1] * 20)
    assert len(load(once[40:], test).target_users.answers) == 20
    assert load(once[40:], test, lists=None).test_ratings.tolist() == [1, 0] * 20


@pytest.mark.parametrize("marked", [False, True])
def test_history_is_trained_on_with_its_times_and_never_held_out(once, marked):
    own, more = once[::2], once[1::2]
    if marked:
        data = load(pd.concat([more.assign(count=-9), own.assign(count=1)]), history_marker=-9)
    else:
        data = load(own, history=pd.concat([more, own[:50]]))  # Copies would give answers away.
    pairs = data.ratings.pairs
    assert sorted(zip(ids(data, pairs), pairs.times, strict=True)) == sorted(
        ((user, item), time) for user, item, time in once.to_numpy().tolist()
    )
    for scheme in ("random", "time", "user-latest", "user"):
        held = folds_of(data, scheme, 2).assignment >= 0
        assert {*ids(data, pairs.take(held))} <= {*zip(own["user"], own["item"], strict=True)}
    folds = folds_of(data, "time")
    assert pairs.times[~Split(data, folds).hidden(0)].max() < pairs.times[folds.held_out(0)].min()


def test_history_with_no_times_comes_first_and_is_not_liked(once):
    own = once[::2].assign(rating=np.arange(len(once[::2])) % 5 + 1)
    data = load(own, history=once[1::2][["user", "item"]], liked_from=4)
    more = data.ratings.take(slice(len(own), None))
    assert len(more) == len(once[1::2])
    assert (more.pairs.times == own["timestamp"].min()).all()
    assert (more.values < 4).all()
