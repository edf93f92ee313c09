"""Each SGD kernel against its twin, and the twin against finite differences."""

import itertools

import numpy as np
import pytest

import twins
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.kernels import sgd
from svdstack.kernels.threads import Threads
from svdstack.models.registry import create
from svdstack.models.svd import schedule, trainers


def parameters(trainer):
    users, items = trainer.users.side, trainer.items.side
    implicit, none = trainer.implicit, np.zeros_like(items.vectors)
    arrays = {
        "p": users.vectors,
        "q": items.vectors,
        "bu": users.scalars["bias"],
        "bi": items.scalars["bias"],
        "y": implicit.y if implicit else none,
        "x": implicit.x if implicit and len(implicit.x) else none,
        "t": trainer.effects.table[:, 0],
    }
    return {name: array.astype(np.float64) for name, array in arrays.items()}


def twin_epoch(params, trainer, batches):
    """The twin takes only the order of the steps from the trainer, and the rest from settings."""
    model, data, plan = trainer.settings, trainer.data, trainer.schedule
    get, stream, n = model.get_params().get, plan.stream, plan.stream.n_shards
    u_of, i_of = plan.user_slot[data.ratings.pairs.users], plan.item_slot[data.ratings.pairs.items]
    rating = dict(
        zip(
            zip(u_of, i_of, strict=True),
            (data.ratings.values - trainer.link.offset) / trainer.link.slope,
            strict=True,
        )
    )
    looked = set(
        zip(plan.user_slot[data.history.users], plan.item_slot[data.history.items], strict=True)
    )
    looked = looked - set(rating) if get("implicit") == "unrated" else looked | set(rating)
    n_u, n_i = (
        np.bincount(of, minlength=len(params[name])) for of, name in ((u_of, "p"), (i_of, "q"))
    )

    rate, reg, asymmetric = (
        get("learning_rate") * get("lr_decay") ** trainer.epoch,
        get("reg", 0),
        "leave_out" in vars(model),
    )
    rates = {"p": 0 if asymmetric else rate, "q": rate, "t": rate * get("time_rate", 0)}
    rates |= dict.fromkeys(["bu", "bi"], rate * get("bias_rate", 0))
    rates |= dict.fromkeys(["x", "y"], rate * get("implicit_rate", 0))
    penalties = {}
    for factor, bias, counts in (("p", "bu", n_u.clip(min=1)), ("q", "bi", n_i.clip(min=1))):
        penalties[factor] = reg * (1 + get("shrinkage", 0) / counts)
        penalties[bias] = reg * (get("bias_reg", 0) + get("bias_shrinkage", 0) / counts)
    implicit_penalty = reg * get("implicit_reg", 0) / np.sqrt(n_u @ n_u / np.count_nonzero(n_i))
    penalties["x"] = penalties["y"] = np.full(len(n_i), implicit_penalty)
    columns, time_weights = trainer.effects.columns[: len(rating)], trainer.effects.weights
    counts = np.bincount(columns.ravel(), minlength=len(params["t"]))
    penalties["t"] = get("time_shrinkage", 0) / counts.clip(min=1)

    def step(u, at):
        terms = (columns[at], time_weights[at]) if len(columns) else ((), ())
        effects = list(itertools.zip_longest(*terms, fillvalue=1))
        return stream.items[at], rating.pop((u, stream.items[at])), effects

    for batch in batches:
        users, first = {}, stream.groups[batch * n]
        for u in range(first, stream.groups[(batch + 1) * n]):
            weights = {
                j: (r - params["bu"][u] - params["bi"][j]) / np.sqrt(n_u[u])
                for (v, j), r in rating.items()
                if v == u and asymmetric
            }
            seen = [j for v, j in looked if v == u and rates["y"]]
            users[u] = twins.User(u, weights, seen, get("leave_out", False))
        runs = []
        for turn, shard in itertools.product(range(n), range(n)):
            group = batch * n + (shard ^ turn)
            for u in range(stream.groups[group], stream.groups[group + 1]):
                own = range(*stream.starts[shard * stream.n_users + u :][:2])
                for start in range(0, len(own), sgd.LONGEST_RUN):
                    runs.append((u, [step(u, at) for at in own[start : start + sgd.LONGEST_RUN]]))
        twins.run_batch(params, rates, penalties, users, runs)
    assert not rating, "the schedule missed some ratings"


def assert_matches_twin(model, data):
    trainer = model.set_params(init_scale=0.2, lr_decay=0.8).trainer(data, np.random.default_rng(0))
    trainer.rng, same_rng = np.random.default_rng(1), np.random.default_rng(1)
    expected = parameters(trainer)
    with Threads(2) as threads:
        for _ in range(3):
            twin_epoch(expected, trainer, same_rng.permutation(trainer.schedule.n_batches))
            trainer.advance(threads)
    for name, array in parameters(trainer).items():
        np.testing.assert_allclose(array, expected[name], atol=2e-5, err_msg=name)
    return trainer


@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("svd", {}),
        ("rsvd", {}),
        ("biased-svd", {}),
        ("biased-svd", {"n_factors": 37}),
        ("svdpp", {}),
        ("time-svdpp", {"time_rate": 1.0, "time_shrinkage": 2.0}),
        ("asvd", {}),
        ("asvd", {"leave_out": False}),
        ("asvd", {"implicit": "unrated"}),
    ],
)
def test_kernel_matches_its_twin(tiny, monkeypatch, model, params):
    monkeypatch.setattr(trainers.SVDPlusPlusTrainer, "batching", schedule.Batching(4, 100))
    monkeypatch.setattr(schedule, "_SHORT_RUN", 0)
    assert_matches_twin(create(model).set_params(**{"n_factors": 5} | params), tiny)


@pytest.mark.parametrize(
    ("model", "params"),
    [("svdpp", {}), ("asvd", {"leave_out": False})],
)
def test_a_batch_of_one_user_matches_its_twin(tiny, monkeypatch, model, params):
    monkeypatch.setattr(schedule, "_PER_LINE", 1)
    monkeypatch.setattr(trainers.SVDPlusPlusTrainer, "batching", schedule.Batching(1, 1))
    trainer = assert_matches_twin(create(model).set_params(n_factors=5, **params), tiny)
    assert trainer.schedule.n_batches == tiny.n_users


@pytest.mark.parametrize("model", ["biased-svd", "svdpp", "asvd"])
def test_a_user_with_many_ratings_takes_several_runs(monkeypatch, model):
    n_items = 2 * sgd.LONGEST_RUN + 10
    users, items = np.divmod(np.arange(2 * n_items, dtype=np.int32), n_items)
    values = np.random.default_rng(0).integers(1, 6, len(users)).astype(np.float32)
    data = Dataset(Ratings(Pairs(users, items), values), 2, n_items)
    monkeypatch.setattr(schedule, "_SHORT_RUN", n_items)
    stream = assert_matches_twin(create(model).set_params(n_factors=5), data).schedule.stream
    assert np.diff(stream.starts).max() > sgd.LONGEST_RUN


@pytest.mark.parametrize(
    ("n_users", "per_user", "expected"),
    [(1000, 5, 2), (1000, 100, 4), (1000, 200, 8), (1_000_000, 5, 8)],
)
def test_only_small_sparse_data_gets_fewer_shards(n_users, per_user, expected):
    assert schedule._n_shards(np.full(n_users, per_user), 8) == expected


@pytest.mark.parametrize("model", ["biased-svd", "svdpp", "asvd", "time-svdpp"])
def test_four_threads_give_the_bits_of_one(tiny, monkeypatch, model):
    monkeypatch.setattr(schedule, "_SHORT_RUN", 0)

    def trained(n_threads):
        trainer = create(model).set_params(n_factors=5).trainer(tiny, np.random.default_rng(0))
        assert trainer.schedule.stream.n_shards >= n_threads
        for _ in range(2):
            with Threads(n_threads) as threads:
                trainer.advance(threads)
        return parameters(trainer)

    np.testing.assert_equal(trained(4), trained(1))


def test_the_fitted_time_effects_are_those_that_were_trained(tiny):
    trainer = create("time-svdpp").set_params(n_factors=5).trainer(tiny, np.random.default_rng(0))
    trainer.advance(Threads(1))
    (columns, weights, table, _), rows = trainer.effects, trainer.schedule.rows
    effects = table[columns, 0]
    effects[:, : weights.shape[1]] *= weights
    assert 0 < weights.shape[1] < columns.shape[1]
    fitted = trainer.snapshot().times.total(tiny.ratings.pairs.take(rows))
    np.testing.assert_allclose(fitted, effects[: len(rows)].sum(axis=1), atol=1e-6)


def test_the_twin_steps_down_the_gradient():
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=(5, 3)) for name in "pqxy"}
    params |= {name: rng.normal(size=5) for name in ("bu", "bi", "t")}
    penalties = {name: rng.random(5) for name in params}
    step = twins.User(1, {0: 0.4, 2: -0.7}, [0, 2, 4]), 2, 0.8, [(1, 0.5), (3, 1.0)]
    directions = twins.directions(params, penalties, *step)

    def loss():
        penalty = sum(
            penalties[name][row] * np.sum(params[name][row] ** 2) for name, row in directions
        )
        return (twins.error(params, *step) ** 2 + penalty) / 2

    for name, array in params.items():
        for index in np.ndindex(array.shape):
            array[index] += 1e-6
            higher = loss()
            array[index] -= 2e-6
            slope = (higher - loss()) / 2e-6
            array[index] += 1e-6
            direction = directions.get((name, index[0]), np.zeros_like(array[0]))
            assert np.asarray(direction)[index[1:]] == pytest.approx(-slope, abs=1e-6)


def test_the_batch_solver_steps_down_the_whole_gradient(tiny):
    model = create("biased-svd").set_params(n_factors=5, solver="batch", init_scale=0.2, reg=0.0)
    trainer = model.trainer(tiny, np.random.default_rng(0))
    before, pairs = parameters(trainer), tiny.ratings.pairs
    expected = parameters(trainer)
    no_penalty = {name: np.zeros(len(array)) for name, array in before.items()}
    targets = (tiny.ratings.values - trainer.link.offset) / trainer.link.slope
    for u, i, target in zip(
        trainer.users.slots[pairs.users], trainer.items.slots[pairs.items], targets, strict=True
    ):
        for (name, row), change in twins.directions(
            before, no_penalty, twins.User(u, {}, []), i, target
        ).items():
            count = (trainer.users if name in ("p", "bu") else trainer.items).counts[row]
            expected[name][row] += model.learning_rate * min(1, trainer.cap / count) * change
    trainer.advance(Threads(1))
    for name, array in parameters(trainer).items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5)


def test_asvd_predicts_by_its_formula(tiny):
    model = create("asvd").set_params(n_factors=5, init_scale=0.2).train(tiny)
    pairs, items, link = tiny.ratings.pairs, model.items, model.link
    rated = pairs.users == 0
    residuals = (tiny.ratings.values[rated] - link.offset) / link.slope
    residuals -= model.users.biases[0] + items.biases[pairs.items[rated]]
    looked = list({*pairs.items[rated], *tiny.history.items[tiny.history.users == 0]})
    z = residuals @ items.rated[pairs.items[rated]] / np.sqrt(rated.sum())
    z += items.looked[looked].sum(axis=0) / np.sqrt(len(looked))
    np.testing.assert_allclose(model.users.vectors[0], z, atol=1e-5)
