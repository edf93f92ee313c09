"""Markers for "not rated" on other scales, and copies among interactions."""

import numpy as np
import pandas as pd
import pytest

from fitting import folds_of
from svdstack import BiasedSVD, InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions

RNG = np.random.default_rng(0)
PAIRS = pd.DataFrame(
    np.column_stack(np.divmod(RNG.permutation(3000), 60)), columns=["user", "item"]
)
PAIRS = PAIRS[:900]
STARS = RNG.binomial(4, 0.6, 900) + 1


@pytest.mark.parametrize(
    ("ratings", "marker"),
    [
        (STARS, 9),
        (STARS, -9),
        (RNG.binomial(5, 0.5, 900), -1),
        (RNG.integers(101, size=900), -1),
        (RNG.integers(101, size=900) / 100, -1),
        (RNG.integers(10, 51, size=900) / 10, 0),
    ],
)
def test_a_marker_is_found_beside_any_scale(ratings, marker):
    assert len(load_competition(PAIRS.assign(rating=ratings)).ratings) == 900
    marked = PAIRS.assign(rating=np.where(PAIRS.index % 8, ratings, marker))
    with pytest.raises(InputError, match=f"--history-marker {marker}\\."):
        load_competition(marked)
    with pytest.raises(InputError, match=r"leave those rows out.*rating_scale=\("):
        BiasedSVD().fit(marked)


@pytest.mark.parametrize("n_returns", [0, 40, 400])
def test_interactions_that_are_all_there_twice_count_once(n_returns):
    once = pd.concat([PAIRS, PAIRS[:n_returns], PAIRS[: n_returns // 4]])
    single, double = (load_competition(rows, lists=3) for rows in (once, pd.concat([once] * 2)))
    assert single.implicit == double.implicit
    assert double.ratings.values.sum() == len(once)


@pytest.mark.parametrize("scheme", ["random", "user-latest", "time"])
def test_an_interaction_and_its_copy_are_held_out_together(scheme):
    rows = PAIRS.assign(time=1.6e9 + 86_400 * RNG.permutation(900))
    options = ReadOptions(allow_seen=True)
    data = load_competition(pd.concat([rows, rows[::2]]), options=options, lists=3)
    folds = pd.Series(folds_of(data, scheme).assignment)
    assert len(folds) == 1350
    assert (folds.groupby(data.ratings.pairs.times).nunique() == 1).all()


def test_a_rating_that_was_sent_twice_is_held_out_as_one_unless_the_test_has_such_rows():
    rows = pd.concat([PAIRS[:300]] * 3).assign(
        rating=STARS, time=1.6e9 + 1e4 * RNG.permutation(900)
    )
    rows = rows.sample(frac=1, random_state=0)
    twice = pd.concat([rows, rows.assign(time=rows["time"] + 2)], ignore_index=True)

    def share_apart(in_test):
        data = load_competition(twice[~in_test], twice[in_test].drop(columns="rating"))
        folds = pd.Series(folds_of(data, "random").assignment)
        return (folds.groupby(data.ratings.pairs.times // 100).nunique() > 1).mean()

    assert share_apart(twice.index % 900 < 150) == 0
    assert share_apart(twice.index < 300) > 0.4


def test_given_pairs_whose_true_ones_were_trained_on_are_not_scored():
    test = PAIRS[600:].assign(label=[0, 1] * 150)
    leaky = pd.concat([PAIRS[:600], PAIRS[601::2]])

    def answers(train, **options):
        options = ReadOptions(implicit=True, **options)
        return load_competition(train, test, options=options).test_ratings

    assert answers(leaky) is None
    assert answers(leaky, allow_seen=True).sum() == answers(PAIRS[:600]).sum() == 150
