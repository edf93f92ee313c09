"""The retrievers that count or regress on steps, each against a slow twin."""

from dataclasses import replace

import numpy as np
import pytest

from svdstack import BasketKNN, Covisitation, InputError, SequenceRidge, SessionKNN
from svdstack.data.candidates import Candidates, ItemFilter
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.data.queries import Histories
from svdstack.models.retrievers import sequence_ridge, sequential

MODELS = [Covisitation, SequenceRidge, SessionKNN, BasketKNN]
N_USERS, N_ITEMS = 40, 25
RNG = np.random.default_rng(0)
# Baskets and repeats are common. The users 0 and 39 and the last item have no rows.
USERS, ITEMS = (np.int32(RNG.integers(*ends, 400)) for ends in ((1, N_USERS - 1), (0, N_ITEMS - 1)))
TIMES = RNG.integers(9, size=400) + RNG.random(N_USERS)[USERS]


def ratings(users, items, times):
    pairs = Pairs(np.int32(users), np.int32(items), np.float64(times))
    return Ratings(pairs, np.ones(len(users), np.float32))


DATA = Dataset(ratings(USERS, ITEMS, TIMES), N_USERS, N_ITEMS)


def scores(retriever, rows=DATA.ratings, n_users=N_USERS, n_items=N_ITEMS):
    queries = Histories(rows, n_items).queries(np.arange(n_users, dtype=np.int32))
    pairs = Pairs(*np.int32(np.indices((n_users, n_items)).reshape(2, -1)))
    return retriever.score(queries, Candidates.by_user(pairs, n_items)).reshape(n_users, n_items)


def history(user):
    """The times of a user's steps, from the first, and each step's counts of items."""
    times = np.unique(TIMES[user == USERS])
    steps = [np.bincount(ITEMS[(user == USERS) & (at == TIMES)], None, N_ITEMS) for at in times]
    return times, np.reshape(steps, (-1, N_ITEMS))


HISTORIES = [history(user) for user in range(N_USERS)]


def faded(steps, model):
    last = enumerate(steps[::-1][: model.window], 1)
    return sum((step * g**-model.recency for g, step in last), np.zeros(N_ITEMS))


def asking(model):
    return np.array([faded(steps, model) for _, steps in HISTORIES])


def fresh(time, model):
    return np.exp(-model.trend * (TIMES.max() - time) / np.ptp(TIMES))


def highest(values, n):
    return values * (values >= np.sort(values)[-min(n, len(values))])


def covisitation(model):
    counts = np.zeros((N_ITEMS, N_ITEMS))
    for times, steps in HISTORIES:
        heaviest = np.zeros_like(counts)
        for a, b in np.ndindex(len(steps), len(steps)):
            if abs(b - a) <= model.window:
                weight = max(abs(b - a), 1) ** -model.fade * (1 if b > a else model.backward)
                pairs = np.outer(steps[a] > 0, steps[b] > 0) * (1 - (a == b) * np.eye(N_ITEMS))
                heaviest = np.maximum(heaviest, pairs * weight * fresh(times[a], model))
        counts += heaviest
    n = np.bincount(ITEMS, None, N_ITEMS) + 5
    links = counts / np.outer(n ** (1 - model.beta), n**model.beta)
    return asking(model) @ [highest(row, model.n_neighbours) for row in links]


def ridge(model):
    gram, products = np.zeros((2, N_ITEMS, N_ITEMS))
    mean = np.concatenate([fresh(times, model) for times, _ in HISTORIES]).mean()
    for times, steps in HISTORIES[1:-1]:
        weights = fresh(times, model) / mean
        for t in range(len(steps)):
            gram += weights[t] * np.outer(faded(steps[:t], model), faded(steps[:t], model))
            for source in range(max(0, t - model.window), t):
                for target in range(t, min(len(steps), source + model.window + 1)):
                    weight = (t - source) ** -model.recency * model.ahead ** (target - t)
                    products += weights[t] * weight * np.outer(steps[source], steps[target])
        for first in range(-model.window, len(steps)):
            run = steps[max(0, first) : first + model.window + 1].sum(axis=0)
            both = weights[-1] * model.together / (model.window + 1) * np.outer(run, run)
            gram, products = gram + both, products + both
    gram += np.diag(model.l2 + model.dropout * gram.diagonal())
    links = np.zeros_like(gram)
    for item in range(N_ITEMS):
        used = highest(products[:, item] / gram.diagonal() ** 0.5, model.n_neighbours) > 0
        used |= sequence_ridge.MAX_DENSE_ITEMS >= N_ITEMS
        links[used, item] = np.linalg.solve(gram[np.ix_(used, used)], products[used, item])
    return asking(model) @ links


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)


def neighbours(queries, trained, model):
    ends = np.array([times.max(initial=0) for times, _ in HISTORIES])
    latest = np.transpose([highest(ends * (has > 0), model.n_latest) > 0 for has in trained.T])
    index = unit(trained) * latest * (trained > 0).sum(axis=0).clip(1) ** -model.idf
    similarities = queries @ index.T * fresh(ends, model)
    votes = np.array([highest(row, model.n_neighbours) ** model.power for row in similarities])
    return votes / votes.sum(axis=1, keepdims=True).clip(1e-30)


def session_knn(model):
    sets = np.array([1.0 * steps.any(axis=0) for _, steps in HISTORIES])
    queries, found = asking(model), np.zeros((N_USERS, N_ITEMS))
    for (user, other), vote in np.ndenumerate(neighbours(queries, sets, model)):
        steps = HISTORIES[other][1]
        shared = [(np.float32((queries[user] * (s > 0)).max()), t) for t, s in enumerate(steps)]
        for t, step in enumerate(steps):
            if abs(gap := t - max(shared)[1]) <= model.window:
                weight = (1 + abs(gap)) ** -model.fade * (model.backward if gap < 0 else 1)
                found[user] += vote * weight * step
    return found * sets.sum(axis=0).clip(1) ** -model.beta


def basket_knn(model):
    vectors = unit(asking(model))
    return model.own * vectors + (1 - model.own) * neighbours(vectors, vectors, model) @ vectors


@pytest.mark.parametrize(
    ("model", "twin"),
    [
        (Covisitation(), covisitation),
        (Covisitation(window=2, n_neighbours=6, backward=0.0), covisitation),
        (SequenceRidge(), ridge),
        (SequenceRidge(window=3, l2=1.0, dropout=0.0, ahead=0.0, together=0.0), ridge),
        (SequenceRidge(window=1, ahead=1.0), ridge),
        (SessionKNN(), session_knn),
        (SessionKNN(window=2, n_neighbours=5, n_latest=4, power=2.0), session_knn),
        (BasketKNN(), basket_knn),
        (BasketKNN(window=3, n_neighbours=5, n_latest=4, idf=0.5), basket_knn),
    ],
)
def test_scores_are_the_twins(model, twin, monkeypatch):
    monkeypatch.setattr(sequential, "_ITEMS_AT_ONCE", 7)
    expected = twin(model)
    np.testing.assert_allclose(scores(model.train(DATA)), expected, atol=1e-5 * expected.max())


@pytest.mark.parametrize("n_neighbours", [6, 300])
def test_the_sparse_ridge_is_the_twins_on_any_number_of_threads(n_neighbours, monkeypatch):
    monkeypatch.setattr(sequence_ridge, "MAX_DENSE_ITEMS", 0)
    monkeypatch.setattr(sequential, "_ITEMS_AT_ONCE", 7)
    monkeypatch.setattr("svdstack.models.estimator.usable_threads", int)
    model = SequenceRidge(window=4, l2=10.0, n_neighbours=n_neighbours)
    expected, found = ridge(model), scores(model.train(DATA))
    np.testing.assert_allclose(found, expected, atol=2e-3 * expected.max())
    assert np.array_equal(scores(model.set_params(n_jobs=3).train(DATA)), found)


@pytest.mark.parametrize("kind", MODELS)
def test_the_order_of_the_rows_changes_no_bit(kind):
    rows = DATA.ratings.take(np.random.default_rng(1).permutation(len(USERS)))
    shuffled = kind().train(replace(DATA, ratings=rows))
    assert np.array_equal(scores(shuffled, rows), scores(kind().train(DATA)))


@pytest.mark.parametrize("kind", MODELS)
def test_a_query_is_answered_alike_alone_and_among_others(kind):
    retriever, own = kind().train(DATA), ([0] * 20, [3] * 20, range(20))
    among = ratings(*map(np.append, own, (USERS, ITEMS, TIMES)))
    assert np.array_equal(scores(retriever, ratings(*own), 1)[0], scores(retriever, among)[0])


@pytest.mark.parametrize("kind", MODELS)
def test_an_empty_history_and_one_of_new_items_get_no_items(kind):
    retriever, rows = kind().train(DATA), ratings([1, 2, 2], [N_ITEMS + 1, 3, N_ITEMS], [0, 0, 1])
    assert scores(retriever, rows, 3, N_ITEMS + 2).any(axis=1).tolist() == [False, False, True]
    queries = Histories(rows, N_ITEMS + 2).queries(np.int32([0, 1]))
    assert (retriever.top(queries, 5, ItemFilter(False)).items == -1).all()


@pytest.mark.parametrize("kind", [Covisitation, SequenceRidge, SessionKNN])
def test_what_comes_next_beats_what_came_before(kind):
    walks = [[user, (user + t) % 12, 1e9 + t] for user in range(60) for t in range(4)]
    assert kind().fit(walks).recommend(2, 1)["item"].tolist() == ["6"]


@pytest.mark.parametrize("kind", MODELS)
def test_times_are_needed(kind):
    with pytest.raises(InputError, match="needs times, or --in-order"):
        kind().fit([["a", 1], ["a", 2]])


def test_the_pairs_within_a_window_are_counted():
    sizes = [steps.sum(axis=1) for _, steps in HISTORIES]
    near = [n[a] * n[b] for n in sizes for a, b in np.ndindex(len(n), len(n)) if abs(a - b) <= 2]
    assert sequential.pairs_in_window(DATA, 2) == sum(near)
