"""Rankers as scikit-learn estimators: what they take, how they score, and folding users in."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import coo_array
from sklearn.base import is_regressor
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

import svdstack
from svdstack import ALS, EASE, SLIM, BiasedSVD, InputError, Popularity
from svdstack.models.retrievers.repeat import Repeat

RNG = np.random.default_rng(0)
# Each user takes six of the ten items of their own taste.
ROWS = pd.DataFrame(
    [(user, 100 + user % 3 * 10 + at) for user in range(45) for at in RNG.permutation(10)[:6]],
    columns=["user", "item"],
)
COUNTS = RNG.choice([1, 2, 30], len(ROWS))


def same_lists(first, second):
    users = [0, 1, "new"]
    pd.testing.assert_frame_equal(*(m.recommend(users, 30, fallback=True) for m in (first, second)))


def test_the_score_is_map_at_10():
    model = Popularity().fit([["a", 1], ["b", 1], ["c", 1], ["a", 2], ["b", 2], ["a", 3]])
    # b gets 3. c gets 2 and 3, and has an unknown item too. d is new, and gets 1, 2 and 3.
    held_out = [["b", 3], ["c", 3], ["c", 9], ["d", 3], ["d", 1]]
    assert model.score(held_out, [1, 1, 1, 1, 0]) == pytest.approx((1 + 1 / 4 + 1 / 3) / 3)
    assert not is_regressor(model)


@pytest.mark.parametrize("y", [None, np.ones(len(ROWS)), COUNTS], ids=["none", "ones", "counts"])
def test_a_search_picks_the_better_setting(y):
    folds = KFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(ALS(n_epochs=4), {"n_factors": [1, 3]}, cv=folds).fit(ROWS, y)
    assert search.best_params_ == {"n_factors": 3}
    ease, popular = (cross_val_score(m, ROWS, y, cv=folds) for m in (EASE(), Popularity()))
    assert (ease > popular).all()


def test_counts_may_come_with_the_rows():
    expected = Popularity().fit(ROWS, COUNTS)
    matrix = coo_array((COUNTS, (ROWS["user"], ROWS["item"])))
    for X in (ROWS.assign(plays=COUNTS), ROWS.assign(rating=COUNTS), np.c_[ROWS, COUNTS], matrix):
        same_lists(Popularity().fit(X), expected)
    same_lists(Popularity().fit(np.c_[ROWS, 1_600_000_000 + COUNTS]), Popularity().fit(ROWS))
    with pytest.raises(InputError, match="may be counts or times"):
        SLIM(recency=1.0).fit(np.c_[ROWS, COUNTS])


@pytest.mark.parametrize(
    "values", [COUNTS, COUNTS % 2, COUNTS > 1, np.where(COUNTS > 1, "yes", "no")]
)
def test_a_column_that_may_be_counts_or_labels_is_not_ignored(values):
    with pytest.raises(InputError, match="'extra' of X may hold counts or labels"):
        Popularity().fit(ROWS.assign(extra=values))


@pytest.mark.parametrize("values", [COUNTS % 2, COUNTS > 1, np.where(COUNTS > 1, "yes", "no")])
def test_a_column_named_as_a_label_says_which_rows_are_positives(values):
    positives = ROWS[np.isin(values.astype(str), ["1", "True", "yes"])]
    same_lists(Popularity().fit(ROWS.assign(bought=values)), Popularity().fit(positives))


def test_a_table_of_users_by_items_is_refused():
    table = pd.crosstab(ROWS["user"], ROWS["item"])
    named = table.rename(columns="film {}".format).rename_axis(columns=None)
    for X in (table, table.reset_index(), named, named.rename_axis(None), table.to_numpy()):
        with pytest.raises(InputError, match="one row for each pair"):
            SLIM().fit(X)


@pytest.mark.parametrize("kind", [Popularity, SLIM, ALS])
def test_rows_with_zero_are_as_if_absent(kind):
    shown = pd.DataFrame({"user": [*range(45), 0], "item": [999] * 45 + [115]})
    rows = pd.concat([ROWS.assign(label=1), shown.assign(label=0)], ignore_index=True)
    for given in ((rows,), (rows[["user", "item"]], rows["label"])):
        same_lists(kind().fit(*given), kind().fit(ROWS))
    with pytest.raises(InputError, match="has zeros"):
        kind().fit(rows, np.ones(len(rows)))
    model = kind().fit(ROWS)
    same_lists(model.fold_in([[0, 100], [0, 115]], [1, 0]), model.fold_in([[0, 100]]))


def test_ids_come_in_any_container():
    model = SLIM().fit(ROWS)
    expected = model.recommend([1, 2], 3, items=[110, 111, 120, 121])

    def containers(name, ids):
        frame = pd.DataFrame({name: ids})
        wide = pd.concat([frame, frame]).assign(other=0).iloc[:, ::-1]
        return set(ids), dict.fromkeys(ids).keys(), iter(ids), frame, wide, frame.to_numpy()

    both = containers("user_id", [1, 2]), containers("item_id", [110, 111, 120, 121])
    for users, items in zip(*both, strict=True):
        pd.testing.assert_frame_equal(model.recommend(users, 3, items), expected)
    with pytest.raises(InputError, match="not as rows"):
        model.recommend(ROWS.to_numpy())


def test_a_regressor_takes_a_dict_of_columns():
    columns = {name: ROWS[name].to_numpy() for name in ROWS}
    first, second = (BiasedSVD(n_factors=2).fit(X, COUNTS) for X in (columns, ROWS))
    assert np.array_equal(first.predict(columns), second.predict(ROWS))


BASKETS = ROWS.loc[ROWS.index.repeat(1 + ROWS.index % 4)].sample(frac=1, random_state=0)
TIMED = BASKETS.assign(time=1_600_000_000 + 3_600 * np.arange(len(BASKETS)))


def scores(model, user):
    return model.predict(pd.DataFrame({"user": user, "item": range(100, 110)}))


@pytest.mark.parametrize("rows", [BASKETS, TIMED, ROWS.assign(plays=COUNTS)])
def test_a_twin_scores_as_the_trained_user_does(rows):
    model, theirs = Repeat().fit(rows), rows[rows["user"] == 0]
    expected = scores(model, 0)
    np.testing.assert_allclose(scores(model.fold_in(theirs.assign(user="twin")), "twin"), expected)
    assert np.array_equal(scores(model.fold_in(theirs), 0), expected)
    again = theirs[:1].assign(time=1_700_000_000) if "time" in rows else theirs[:1]
    retrained = Repeat(loyalty=0.0).fit(pd.concat([rows, again, again]))
    folded = Repeat(loyalty=0.0).fit(rows).fold_in(pd.concat([again, again]))
    np.testing.assert_allclose(scores(folded, 0), scores(retrained, 0), rtol=1e-6)


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (TIMED, {"allow_seen": True}),
        (BASKETS, {}),
        (BASKETS.sort_values("user"), {"in_order": True}),
    ],
    ids=["times", "no times", "in order"],
)
def test_a_twin_gets_the_same_list_from_a_run(rows, flags, workspace):
    run = svdstack.run(
        train=rows,
        metric="recall@5",
        models="slim,boosted",
        set={"boosted.n_epochs": 1, "slim.recency": 1.0},
        trials=0,
        workspace=workspace,
        **flags,
    )
    folded = svdstack.load(run.model_file).fold_in(rows[rows["user"] == 0].assign(user="twin"))
    np.testing.assert_allclose(scores(folded, "twin"), scores(folded, 0), rtol=1e-5)


def test_a_search_on_rows_that_are_sorted_by_user_picks_the_better_setting():
    search = GridSearchCV(ALS(n_epochs=4), {"n_factors": [1, 3]}, cv=3).fit(ROWS)
    assert search.best_params_ == {"n_factors": 3}
    assert search.best_score_ > 1.2 * cross_val_score(Popularity(), ROWS, cv=3).mean()


@pytest.mark.parametrize("timed", [False, True])
def test_seen_items_are_recommended_where_users_come_back_to_them(timed, tmp_path):
    rows = ROWS.sample(900, replace=True, random_state=0)
    rows = rows.assign(time=1.6e9 + 86_400 * np.arange(900)) if timed else rows

    def seen(model):
        return len(model.recommend(n=3).astype({"user": int, "item": int}).merge(had))

    had = rows[["user", "item"]].drop_duplicates()
    (model := SLIM().fit(rows)).save(tmp_path / "model")
    assert seen(model) == seen(svdstack.load(tmp_path / "model")) > 45
    assert seen(SLIM().fit(rows, allow_seen=False)) == seen(SLIM().fit(had)) == 0
    assert seen(SLIM().fit(had, allow_seen=True)) > 45
    assert seen(Repeat().fit(had)) == 3 * 45
