"""The models that learn a history's next step: `svdpp-next` and `sasrec`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime
from scipy.special import logsumexp

import svdstack
from model_edits import edited, is_refused, members_of, write
from svdstack import DivergenceError, InputError
from svdstack.data.candidates import Candidates, ItemFilter
from svdstack.data.interactions import Dataset, Pairs, Ratings
from svdstack.data.queries import Histories
from svdstack.kernels.threads import Threads
from svdstack.models.registry import create
from svdstack.models.retrievers.next_step import sampled_negatives

N_ITEMS = 30
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")
NAMES = ["svdpp-next", pytest.param("sasrec", marks=needs_torch)]
QUICK = {"svdpp-next": {"n_epochs": 10}, "sasrec": {"n_epochs": 3, "learning_rate": 0.01}}


def small(name, **params):
    return create(name).set_params(**{"n_factors": 16, "window": 6} | QUICK[name] | params)


def rows_of(histories):
    """Each history is a list of steps, the earliest first, and a step is a list of items."""
    return [
        (user, item, 1e9 + 60 * n)
        for user, steps in enumerate(histories)
        for n, step in enumerate(steps)
        for item in step
    ]


def dataset(histories, n_items=N_ITEMS):
    users, items, times = np.reshape(rows_of(histories), (-1, 3)).T
    pairs = Pairs(np.int32(users), np.int32(items), times.copy())
    return Dataset(Ratings(pairs, np.ones(len(pairs), np.float32)), len(histories), n_items)


def asked(histories):
    ratings = dataset(histories).ratings
    return Histories(ratings, N_ITEMS + 5).queries(np.arange(len(histories), dtype=np.int32))


def all_scores(fitted, histories):
    pairs = Pairs(*np.int32(np.indices((len(histories), N_ITEMS)).reshape(2, -1)))
    return fitted.score(asked(histories), Candidates.by_user(pairs, N_ITEMS)).reshape(-1, N_ITEMS)


def from_logits(logits):
    return np.expm1(logits - logits.mean())


RNG = np.random.default_rng(0)
# Each item is followed by the next of a ring, which the set of a history's items cannot tell.
WALKS = [
    [[(first + n) % N_ITEMS] for n in range(RNG.integers(2, 10))]
    for first in RNG.integers(N_ITEMS, size=300)
]
BASKETS = [
    [sorted(RNG.choice(N_ITEMS, RNG.integers(1, 4), replace=False)) for _ in range(1 + n % 9)]
    for n in range(40)
]


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def fitted(name):
    return small(name).train(dataset(WALKS))


def test_the_next_item_is_learnt_and_not_the_one_before(fitted):
    histories = [[[n], [(n + 1) % N_ITEMS]] for n in range(N_ITEMS)]
    firsts = fitted.top(asked(histories), 1, ItemFilter(False)).items[:, 0]
    assert np.mean(firsts == (np.arange(N_ITEMS) + 2) % N_ITEMS) > 0.9


def test_a_query_gets_the_same_bits_in_any_company(fitted):
    together, top = all_scores(fitted, BASKETS), fitted.top(asked(BASKETS), 5, ItemFilter())
    for n, history in enumerate(BASKETS):
        np.testing.assert_array_equal(all_scores(fitted, [history])[0], together[n])
        alone = fitted.top(asked([history]), 5, ItemFilter())
        np.testing.assert_array_equal(alone.scores[0], top.scores[n])


def test_unknown_items_are_as_if_absent_and_an_empty_history_has_no_list(fitted):
    new = N_ITEMS + 2
    histories = [[], [[new]], [[3], [new], [4, new], [new]], [[3], [4]]]
    scores = all_scores(fitted, histories)
    assert not scores[:2].any()
    np.testing.assert_array_equal(scores[2], scores[3])
    assert (fitted.top(asked(histories[:2]), 3, ItemFilter()).items == -1).all()


def test_an_item_that_training_lacks_is_in_no_list(name):
    fitted = small(name, n_epochs=1).train(dataset(BASKETS, N_ITEMS + 1))
    assert fitted.top(asked(BASKETS), N_ITEMS + 1, ItemFilter()).items.max() < N_ITEMS
    assert not all_scores(fitted, [[[N_ITEMS]]]).any()


def test_neither_the_order_of_the_rows_nor_other_fits_change_a_bit(name):
    data = dataset(BASKETS)
    shuffled = replace(data, ratings=data.ratings.take(RNG.permutation(len(data.ratings))))

    def scores(data, **params):
        return all_scores(small(name, n_epochs=1, **params).train(data), BASKETS)

    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(scores, [data, shuffled]):
            np.testing.assert_array_equal(found, scores(data, n_jobs=2))
    assert not np.array_equal(found, scores(data, random_state=1))


def test_it_needs_an_order(name):
    rows = pd.DataFrame(rows_of(WALKS), columns=["user", "item", "time"])
    with pytest.raises(InputError, match="it needs times, or --in-order"):
        small(name).fit(rows[["user", "item"]])
    with pytest.raises(InputError, match="two different times"):
        small(name).fit(rows.assign(time=1e9 + rows["user"]))


@pytest.mark.filterwarnings("ignore")
def test_any_edit_of_a_model_file_gives_finite_scores_or_a_message(name, tmp_path):
    small(name, n_epochs=1).fit(rows_of(WALKS[:40])).save(tmp_path / "model")
    members, pick = members_of(tmp_path / "model"), np.random.default_rng(0).integers
    assert not is_refused(tmp_path / "model")
    refused = [is_refused(write(tmp_path / "edited", edited(members, pick))) for _ in range(60)]
    assert np.mean(refused) > 0.5


def test_negatives_are_distinct_and_drawn_as_often_as_they_say():
    data = dataset([[list(range(1 + n * n // 30))] for n in range(30)])
    counts, chances = np.zeros((2, N_ITEMS))
    for items, logs in islice(sampled_negatives(data, 8, np.random.default_rng(0)), 4000):
        assert len(set(items)) == len(items)
        counts[items] += 1
        chances[items] = np.exp(logs)
    np.testing.assert_allclose(counts / 4000, chances, atol=0.03)
    assert chances[0] > 3 * chances[28] > 0 == counts[29]


def svd_logits(inputs, outputs, history, model, data):
    latest = [(n, item) for n, step in enumerate(history[::-1]) for item in step][: model.window]
    user = sum(
        (1 + back) ** -model.recency * inputs[item]
        + (back == 0) * model.last_weight * inputs[N_ITEMS + item]
        for back, item in latest
    )
    pairs = data.ratings.pairs
    users = [len(set(pairs.users[pairs.items == item])) for item in range(N_ITEMS)]
    cosines = outputs[:N_ITEMS] @ user / np.linalg.norm(user)
    return cosines / model.temperature + model.popularity * np.log(users)


@pytest.mark.parametrize("tied", [False, True])
def test_svdpp_next_scores_as_its_formula(tied):
    model, data = small("svdpp-next", tied=tied, recency=0.7, last_weight=0.6), dataset(BASKETS)
    trainer = model.trainer(data, np.random.default_rng(0))
    trainer.advance(None)
    tables = np.float64(trainer.inputs.vectors), np.float64(trainer.outputs.vectors)
    expected = [from_logits(svd_logits(*tables, one, model, data)) for one in BASKETS]
    np.testing.assert_allclose(all_scores(trainer.snapshot(), BASKETS), expected, 1e-4, 1e-4)


@pytest.mark.parametrize("histories", [WALKS, BASKETS], ids=["new items", "repeats"])
def test_a_step_of_svdpp_next_descends_the_twins_loss(histories):
    history, data = [[5], [2, 9], [7], [1, 4]], dataset([[[5], [2, 9], [7], [1, 4]], *histories])
    model = small("svdpp-next", tied=False, hidden=1e-9, learning_rate=1e-3, temperature=0.5)
    trainer = model.trainer(data, np.random.default_rng(0))
    before = np.float64(np.vstack([trainer.inputs.vectors, trainer.outputs.vectors]))
    trainer.step(np.array([0]))
    spared = [1, 4] if histories is BASKETS else [1, 4, 5, 2, 9, 7]

    def loss(flat):
        vectors = flat.reshape(before.shape)
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        logits = svd_logits(*np.split(vectors, [2 * N_ITEMS]), history[:-1], model, data)
        odds = np.exp(logits)
        return np.log1p(np.delete(odds, spared).sum() / odds[history[-1]]).sum()

    descent = -approx_fprime(before.ravel(), loss, 1e-7).reshape(before.shape)
    lengths = np.linalg.norm(descent, axis=1, keepdims=True)
    # Adagrad's first step has the length of the learning rate.
    expected = np.where(lengths > 1e-5, descent / lengths.clip(1e-9), 0)
    moved = np.vstack([trainer.inputs.vectors, trainer.outputs.vectors]) - before
    np.testing.assert_allclose(moved / model.learning_rate, expected, atol=0.01)


def sasrec_logits(network, history):
    """By PyTorch, for one history alone."""
    import torch

    items = network.weights["items"]
    x = torch.stack([items[step].mean(0) for step in history[-network.settings.window :]])
    return np.float64((items @ network.outputs(x[None])[0, -1]).detach().cpu())


@needs_torch
def test_sasrec_answers_in_numpy_as_in_pytorch():
    trainer = small("sasrec").trainer(dataset(BASKETS), np.random.default_rng(0))
    trainer.advance(Threads(1))
    fitted = trainer.network.fitted(trainer.network.weights, trainer.is_known)
    expected = [from_logits(sasrec_logits(trainer.network, one)) for one in BASKETS]
    np.testing.assert_allclose(all_scores(fitted, BASKETS), expected, 1e-3, 1e-4)


@needs_torch
@pytest.mark.parametrize("histories", [WALKS[:60], BASKETS], ids=["new items", "repeats"])
def test_sasrecs_loss_is_that_of_each_prefix_alone(histories):
    from svdstack.models.retrievers.sasrec_training import _Shard

    model, rng = small("sasrec", dropout=0.0, window=4), np.random.default_rng(0)
    trainer, losses = model.trainer(dataset(histories), rng), []
    for history in histories:
        for end in range(len(history) - 1, 0, -model.window):
            for at in range(first := max(end - model.window, 0) + 1, end + 1):
                prefix = history[first - 1 : at]
                logits = sasrec_logits(trainer.network, prefix)
                seen = [] if histories is BASKETS else [item for step in prefix for item in step]
                others = logsumexp(np.delete(logits, history[at] + seen))
                losses += list(np.logaddexp(0, others - logits[history[at]]))
    shard = _Shard(np.arange(len(trainer.lengths)), *next(trainer.negatives), rng)
    assert trainer.loss(shard).item() == pytest.approx(np.mean(losses), rel=1e-5)


@needs_torch
def test_sasrec_stops_early_on_steps_that_it_does_not_learn_from():
    noise = [[[item] for item in RNG.permutation(N_ITEMS)[:3]] for _ in range(500)]
    model, snapshots = small("sasrec", n_epochs=50, n_iter_no_change=1), []
    trainer = model.trainer(dataset(noise), np.random.default_rng(0))
    assert trainer.lengths.sum() == 2 * 500 - len(trainer.holdout.queries) == 900
    assert len(trainer.holdout.queries.sequences.items) == 2 * 100
    best = model.train(dataset(noise), lambda _, __, snapshot: snapshots.append(snapshot()))
    assert best is snapshots[8]


@needs_torch
def test_sasrec_names_a_divergence():
    trainer = small("sasrec").trainer(dataset(BASKETS), np.random.default_rng(0))
    trainer.network.weights["final"].data.fill_(np.nan)
    with pytest.raises(DivergenceError):
        trainer.advance(Threads(1))


@needs_torch
def test_a_saved_sasrec_answers_without_importing_pytorch(tmp_path):
    (model := small("sasrec", n_epochs=1).fit(rows_of(WALKS))).save(tmp_path / "model")
    code = (
        "import svdstack, sys; print(svdstack.load(sys.argv[1]).predict([[3, 4]])[0]);"
        "assert 'torch' not in sys.modules"
    )
    ran = subprocess.run([sys.executable, "-c", code, tmp_path / "model"], capture_output=True)
    assert (ran.returncode, float(ran.stdout)) == (0, model.predict([[3, 4]])[0])


def test_without_pytorch_sasrec_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r'pip install "\.\[torch\]"'):
        svdstack.SASRec().fit(rows_of(WALKS))
