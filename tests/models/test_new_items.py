"""Models that read text and vectors, and so can score items that nobody has."""

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import normalize

import retriever_twins as twins
from catalogues import N_ITEMS, N_OLD, N_TOPICS, catalogue, share_on_topic
from model_edits import members_of
from svdstack import BayesianSVDPlusPlus, BoostedTrees, Content, ContentALS, TextRidge, load

ROWS, ITEMS = catalogue()
VECTORS, NEW = np.stack(ITEMS["emb"]), range(N_OLD, N_ITEMS)
R = np.zeros((60, N_ITEMS))
R[ROWS["user"], ROWS["item"]] = 1
ALL_PAIRS = np.indices(R.shape).reshape(2, -1).T


def small_als(**more):
    return ContentALS(n_factors=6, confidence=5.0, penalty=3.0, **more)


def test_content_by_vectors_is_its_twin():
    model = Content(power=3.0).fit(ROWS, item_features=ITEMS[["item", "emb"]])
    expected = twins.content_by_vectors(R, VECTORS, model)
    np.testing.assert_allclose(model.predict(ALL_PAIRS).reshape(R.shape), expected, atol=1e-5)


def test_content_als_is_its_twin():
    genres = np.arange(N_ITEMS) % 3
    table = ITEMS[["item", "emb"]].assign(genre=np.array(["a", "b", "c"])[genres])
    model = small_als(category_weight=0.5).fit(ROWS, item_features=table)
    (retriever,) = model.model_.members.values()
    factors = retriever.als.items.vectors[model.model_.items.encode(ITEMS["item"].astype(str)), :6]
    unit = normalize(VECTORS - VECTORS.mean(axis=0))
    content = np.hstack([0.5 * np.eye(3)[genres], model.vector_weight * unit])
    expected = twins.content_als(R, np.float64(factors), content, model)
    found = model.predict(ALL_PAIRS).reshape(R.shape)
    np.testing.assert_allclose(found, expected, atol=0.03 * expected.max())


@pytest.mark.parametrize("column", ["title", "emb"])
@pytest.mark.parametrize("model", [Content(), small_als()], ids=["content", "content-als"])
def test_new_items_are_listed_by_their_topic_and_a_file_holds_no_title(model, column, tmp_path):
    lists = model.fit(ROWS, item_features=ITEMS[["item", column]]).recommend(n=5, items=NEW)
    assert (len(lists), share_on_topic(lists)) == (300, 1)
    model.save(path := tmp_path / "model.svdstack")
    pd.testing.assert_frame_equal(load(path).recommend(n=5, items=NEW), lists)
    assert b"galaxy" not in b"".join(members_of(path).values())
    assert (model.similar_items(101, 5)["item"].astype(int) % N_TOPICS == 1).all()


def test_an_item_with_no_content_scores_nothing():
    table = ITEMS[["item", "emb"]].assign(emb=[*VECTORS[:-1], None])
    scores = small_als().fit(ROWS, item_features=table).predict([[3, 115], [3, 119]])
    assert scores[0] > 0 == scores[1]


@pytest.mark.parametrize(
    ("model", "column", "every"),
    [
        (BayesianSVDPlusPlus(n_factors=7, n_epochs=40), "emb", 2),
        (BayesianSVDPlusPlus(n_factors=7, n_epochs=40), "title", 2),
        # With one rating for each item, the trees have no mean rating of it to go by.
        (BoostedTrees(n_epochs=2, learning_rate=0.2, reg=1.0), "emb", 60),
    ],
)
def test_ratings_of_new_items_come_from_their_content(model, column, every):
    users, items = ALL_PAIRS.T
    truth = 2.0 + items % 2 + (items % N_TOPICS == 3)
    trained = (items < N_OLD) & ((users + items // 4) % every == 0)
    model.fit(ALL_PAIRS[trained], truth[trained], item_features=ITEMS[["item", column]])
    errors = model.predict(ALL_PAIRS[items >= N_OLD]) - truth[items >= N_OLD]
    assert np.sqrt(np.mean(errors**2)) < 0.5 * truth.std()


@pytest.mark.parametrize(("width", "as_list"), [(8, False), (8, True), (80, True)])
@pytest.mark.parametrize("model", [TextRidge(), BoostedTrees(n_epochs=2, learning_rate=0.2)])
def test_a_rows_vector_predicts_its_rating_in_either_form(model, width, as_list, tmp_path):
    rng = np.random.default_rng(0)
    signal, pairs = rng.normal(size=900), pd.DataFrame(ALL_PAIRS[::8], columns=["user", "item"])
    vectors = np.outer(signal, rng.normal(size=width)) + rng.normal(0, 0.3, (900, width))
    numbered = pairs.join(pd.DataFrame(vectors).add_prefix("x"))
    rows = pairs.assign(look=[*vectors]) if as_list else numbered
    ratings = 3 + signal + rng.normal(0, 0.5, 900)
    found = model.fit(rows[:800], ratings[:800]).predict(rows[800:])
    assert np.sqrt(np.mean((found - 3 - signal[800:]) ** 2)) < 0.4
    model.save(path := tmp_path / "model.svdstack")
    np.testing.assert_array_equal(load(path).predict(rows[:799:-1]), found[::-1])
    assert load(path).predict(rows[800:801]) == found[0]
    assert np.isfinite(load(path).predict(pairs, allow_missing_columns=True)).all()
    assert np.isfinite(load(path).fold_in(rows[:3].assign(user=99), [1, 2, 3]).predict(rows)).all()


@pytest.mark.parametrize("low_share", [0.0, 0.3])
def test_the_ridge_on_vectors_is_the_exact_one(low_share):
    rng = np.random.default_rng(0)
    users, items = ALL_PAIRS[::24].T
    vectors, ratings = rng.normal(3, 2, (300, 5)).round(3), np.tile([1.0, 2, 3, 4, 5, 5], 50)
    rows = pd.DataFrame({"user": users, "item": items, "emb": [*vectors]})
    model = TextRidge(low_share=low_share).fit(rows, ratings)

    centred = vectors - vectors.mean(axis=0)
    scaled = model.vector_weight * centred / np.sqrt(np.square(centred).sum(axis=1).mean())
    design = np.column_stack([np.ones(300), scaled, np.eye(60)[users], np.eye(N_ITEMS)[items]])
    penalties = np.diag([0, *[model.reg] * 5, *[model.bias_reg] * (60 + N_ITEMS)])
    targets = np.where(ratings <= 2, 1.5, 4.25) if low_share else ratings
    weights = np.linalg.solve(design.T @ design + penalties, design.T @ targets)
    np.testing.assert_allclose(model.predict(rows), design @ weights, atol=0.005)
