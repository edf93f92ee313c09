"""What every model of interactions promises, and each against its slow twin."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime

import retriever_twins as twins
from fitting import RETRIEVERS, quick_pins
from svdstack import ALS, SLIM, Content, InputError, Popularity, Repeat, SoftmaxSVD, load
from svdstack.data.candidates import Candidates, ItemFilter
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.data.queries import Histories, Queries
from svdstack.data.synthetic import make_shop
from svdstack.models.parameters import Choice
from svdstack.models.registry import create

DUALS = [f"{name}-dual" for name in RETRIEVERS if create(name).has_dual]
PERSONAL = [name for name in (*RETRIEVERS, *DUALS) if name not in ("popularity", "repeat")]


def narrow(name, **params):
    return create(name).set_params(**quick_pins(name) | params)


def dataset(R):
    users, items = np.int32(np.nonzero(R))
    times = np.float64((users + 7 * items) % 11)
    return Dataset(Ratings(Pairs(users, items, times), np.ones(len(users), np.float32)), *R.shape)


def everybody(R):
    return Histories(dataset(R).ratings, R.shape[1]).queries(np.arange(len(R), dtype=np.int32))


def all_scores(retriever, R):
    pairs = Pairs(*np.int32(np.indices(R.shape).reshape(2, -1)))
    return retriever.score(everybody(R), Candidates.by_user(pairs, R.shape[1])).reshape(R.shape)


@pytest.fixture(scope="module")
def R():
    rng = np.random.default_rng(0)
    return 1.0 * (rng.random((60, 40)) < 0.1 + 0.4 * np.outer(rng.random(60), rng.random(40)))


@pytest.fixture(scope="module")
def shop():
    return make_shop(500, 400)


@pytest.fixture(scope="module", params=PERSONAL)
def fitted(request, shop):
    bought = shop[0].groupby("item")["user"].agg(lambda users: "|".join(f"u{u}" for u in users))
    sides = {"item_features": bought.rename("tags").reset_index()}
    sides = sides if "content" in request.param else {}
    return narrow(request.param).fit(shop[0], **sides), sides


@pytest.mark.parametrize(
    ("name", "params", "tolerance"),
    [
        ("popularity", {}, 1e-5),
        ("rp3beta", {}, 1e-5),
        ("item-knn", {"asymmetry": 0.3, "power": 1.5}, 1e-5),
        ("item-knn-dual", {"asymmetry": 0.3, "power": 1.5}, 1e-5),
        ("slim", {"l1": 0.0}, 5e-3),
        ("slim-dual", {"l1": 0.0}, 5e-3),
        ("ease", {}, 1e-4),
        ("graph-svd", {"own": 0.3}, 1e-3),
    ],
)
@pytest.mark.parametrize("turned", [False, True])
def test_scores_are_the_twins(name, params, tolerance, turned, R):
    R, model = R.T if turned else R, narrow(name, **params)
    expected = getattr(twins, name.removesuffix("-dual").replace("-", "_"))(R, model)
    found = all_scores(model.train(dataset(R)), R)
    np.testing.assert_allclose(found, expected, atol=tolerance * expected.max())


def test_als_ends_where_exact_solves_stay(R):
    model = ALS(n_factors=6, confidence=5.0, penalty=3.0, n_epochs=200)
    retriever = model.train(dataset(R))
    items = np.float64(retriever.items.vectors[:, :6])
    users = twins.als_users(R, items, model)
    np.testing.assert_allclose(all_scores(retriever, R), users @ items.T, atol=1e-3)
    np.testing.assert_allclose(twins.als_users(R.T, users, model), items, atol=0.01)


def test_a_softmax_step_descends_the_twins_loss(R):
    model = SoftmaxSVD(n_factors=16, learning_rate=1e-3, temperature=0.5)
    trainer = model.trainer(dataset(R), np.random.default_rng(0))
    batch, tables = trainer.rows.take(np.array([3])), (trainer.inputs, trainer.outputs)
    is_hidden = np.arange(len(batch.columns)) % 2 == 1
    before = np.float64([table.vectors for table in tables])
    trainer.step(batch, is_hidden, np.arange(R.shape[1], dtype=np.int32))
    rest = batch.columns[~is_hidden], batch.columns[is_hidden], R[3] == 0, model.temperature

    def loss(flat):
        vectors = flat.reshape(before.shape)
        return twins.softmax_loss(*vectors / np.linalg.norm(vectors, axis=2, keepdims=True), *rest)

    descent = -approx_fprime(before.ravel(), loss).reshape(before.shape)
    lengths = np.linalg.norm(descent, axis=2, keepdims=True)
    # Adagrad's first step has the length of the learning rate.
    expected = np.where(lengths > 1e-5, descent / lengths.clip(1e-9), 0)
    moved = ([table.vectors for table in tables] - before) / model.learning_rate
    np.testing.assert_allclose(moved, expected, atol=0.01)


@pytest.mark.parametrize("name", [name for name in (*RETRIEVERS, *DUALS) if "content" not in name])
def test_the_top_is_the_best_of_all_scores_and_ties_go_by_code(name, R):
    R = np.hstack([R, R[:, :8]])
    retriever, allowed = narrow(name).train(dataset(R)), np.arange(48) % 7 > 0
    barred = R * (name != "repeat")
    top = retriever.top(everybody(R), 12, ItemFilter(name == "repeat", allowed))
    scores = np.where(allowed & (barred == 0), all_scores(retriever, R), 0).clip(0)
    np.testing.assert_allclose(top.scores, -np.sort(-scores)[:, :12], rtol=1e-4, atol=1e-6)
    own = np.take_along_axis(np.pad(scores, ((0, 0), (0, 1))), top.items, 1)
    np.testing.assert_allclose(top.scores, own, rtol=1e-4, atol=1e-6)
    tied = (np.diff(top.scores) == 0) & (top.items[:, 1:] >= 0)
    assert (np.diff(top.items)[tied] > 0).all()


@pytest.mark.parametrize("name", [name for name in (*RETRIEVERS, *DUALS) if "content" not in name])
def test_a_history_is_answered_as_its_user_is_and_only_up_to_its_time(name, shop):
    model = narrow(name, recency=0.7).fit(shop[0]).model_
    (retriever,), rows, user = model.members.values(), model.ratings, np.int32([4])
    own = rows.take(rows.pairs.users == 4)

    def scores(history, time=None):
        alone = replace(
            history, pairs=replace(history.pairs, users=np.zeros_like(history.pairs.users))
        )
        times = None if time is None else np.array([time])
        asked = Queries(user, Histories(alone, len(model.items)), np.int32([0]), times)
        return retriever.top(asked, 20, ItemFilter(name == "repeat")).scores

    known = retriever.top(model.queries(user), 20, ItemFilter(name == "repeat")).scores
    np.testing.assert_array_equal(scores(own), known)
    middle = np.median(own.pairs.times)
    earlier = scores(own.take(own.pairs.times <= middle))
    np.testing.assert_array_equal(scores(own, middle), earlier)
    assert np.array_equal(earlier, known) == (name == "popularity")


def test_a_count_that_training_clipped_is_clipped_in_a_history_too(shop):
    def lists(outlier):
        counts = 1.0 + np.arange(len(shop[0])) % 3
        counts[0] = outlier
        return SLIM().fit(shop[0][["user", "item"]], counts).recommend(shop[0]["user"][0])

    pd.testing.assert_frame_equal(lists(1e6), lists(3))


def test_lists_beat_popularity_and_hold_only_new_items(fitted, shop):
    (model, _), (train, test) = fitted, shop
    lists, plain = model.recommend(), Popularity().fit(train).recommend()
    assert (lists.groupby("user")["item"].nunique() == 10).all()
    assert lists.groupby("user")["score"].is_monotonic_decreasing.all()
    assert lists.merge(train.astype(str)).empty
    assert len(lists.merge(test.astype(str))) > 1.05 * len(plain.merge(test.astype(str)))


def test_threads_and_a_file_change_no_bit(fitted, shop, tmp_path, monkeypatch):
    monkeypatch.setattr("svdstack.models.estimator.usable_threads", int)  # even on one core
    model, sides = fitted
    type(model)(**model.get_params() | {"n_jobs": 2}).fit(shop[0], **sides).save(tmp_path / "model")
    pd.testing.assert_frame_equal(load(tmp_path / "model").recommend(), model.recommend())


def test_a_new_user_needs_only_a_history(fitted, shop):
    model, rows = fitted[0], shop[0][shop[0]["user"] == 5]
    theirs = set(model.recommend(5)["item"])
    found = set(model.fold_in(rows.assign(user="new")).recommend("new")["item"])
    # In a dual the newcomer has one more peer, their double.
    assert len(found & theirs) >= (7 if model.dual else 10)
    with pytest.raises(InputError, match="fallback"):
        model.recommend("nobody")
    popular = shop[0]["item"].value_counts()
    assert popular[int(model.recommend("nobody", fallback=True)["item"][0])] == popular.max()


def test_similar_items_are_bought_by_the_same_people(fitted, shop):
    buyers = shop[0].astype(str).groupby("item")["user"].agg(set)
    item = buyers.map(len).sort_values().index[-30]
    shared = buyers.drop(item).map(lambda users: len(users & buyers[item]) / len(users))
    similar = fitted[0].similar_items(item, 5)
    assert similar["similarity"].is_monotonic_decreasing
    assert shared[similar["item"]].mean() > 1.3 * shared.mean()


@pytest.mark.parametrize("name", RETRIEVERS)
def test_the_defaults_lie_in_the_search_space(name, tiny):
    model = create(name)
    for param, values in model.search_space(tiny).items():
        value = getattr(model, param)
        is_choice = isinstance(values, Choice)
        assert value in values.options if is_choice else values.low <= value <= values.high


def test_recency_prefers_what_goes_with_the_latest_item():
    others = [[f"{n}{pair}", item, 1e9] for pair in ("ab", "cd") for item in pair for n in range(3)]
    for first, last, expected in ("acd", "cab"):
        rows = [*others, ["me", first, 1e9], ["me", last, 2e9]]
        assert SLIM(recency=1.0).fit(rows).recommend("me", 1)["item"][0] == expected


def test_a_trend_prefers_what_sells_now():
    rows = [[n, "old", 1e9] for n in range(5)] + [[n, "new", 2e9] for n in range(3)]
    models = Popularity(), Popularity(trend=5.0)
    firsts = [model.fit(rows).recommend("x", fallback=True)["item"][0] for model in models]
    assert firsts == ["old", "new"]


def test_repeat_scores_what_a_user_had_by_its_count_and_its_loyalty():
    rows = [["me", "milk"], ["me", "oven"], ["you", "milk"], ["you", "oven"], ["you", "tea"]]
    model = Repeat(loyalty=1.0).fit(rows, [1, 1, 7, 1, 1])
    milk, oven = (1 + 10 / 3) / 12, (10 / 3) / 12
    found = model.predict([["me", "milk"], ["me", "oven"], ["me", "tea"], ["you", "milk"]])
    assert found == pytest.approx([milk, oven, 0, 3 * milk])


def test_side_features_serve_an_item_and_a_user_with_no_history():
    rows = [["ann", "dune"], ["bob", "emma"], ["cat", "emma"], ["dan", "dune"]]
    genres = {"item": ["dune", "emma", "solaris", "persuasion"], "genre": ["sf", "love"] * 2}
    clubs = {"user": ["ann", "bob", "cat", "dan", "eve"], "club": ["a", "b", "b", "a", "b"]}
    sides = {"item_features": pd.DataFrame(genres), "user_features": pd.DataFrame(clubs)}
    lists = Content().fit(rows, **sides).recommend(["ann", "bob", "eve"], 1)
    assert lists["item"].tolist() == ["solaris", "persuasion", "emma"]


def test_a_list_is_short_only_when_no_item_is_left():
    lists = SLIM().fit([["a", 1], ["a", 2], ["a", 3], ["b", 1]]).recommend(n=5)
    assert lists[["user", "item"]].to_numpy().tolist() == [["b", "2"], ["b", "3"]]


@pytest.mark.parametrize("name", ["slim", "item-knn-dual", "als"])
def test_memory_does_not_grow_with_users_times_items(name):
    pairs = np.random.default_rng(0).integers(20_000, size=(100_000, 2))
    model = narrow(name, n_epochs=1)
    tracemalloc.start()
    lists = model.fit(pairs).recommend()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(lists) == 10 * len(set(pairs[:, 0]))
    assert peak < 20_000**2 / 2
