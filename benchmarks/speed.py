"""Training speed on MovieLens 1M, side by side with whichever peers are installed.

python benchmarks/speed.py FOLDER [--factors 64] [--rounds 15]

Install the peers with `pip install -e ".[peers]"`. LIBMF joins in if `mf-train` is on PATH.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numba
import numpy as np
import psutil
from sklearn.metrics import root_mean_squared_error as rmse
from sklearn.model_selection import GridSearchCV, ShuffleSplit

from measuring import cost_of, stolen_share, timed
from peers import Cornac, Libmf, Surprise
from svdstack.kernels import vectors
from svdstack.models.registry import create
from tasks import movielens_1m, print_header, print_row

MODELS = ["svd", "rsvd", "biased-svd", "svdpp", "svdpp-dual", "asvd", "asvd-dual"]
PLAIN_PEERS = ["LIBMF", "Cornac MF"]


class Ours:
    def __init__(self, train, name: str) -> None:
        self.name = name
        self.X, self.y = train[["user", "item"]].to_numpy(), train["rating"].to_numpy()

    def fit(self, factors: int, epochs: int, threads: int, **settings):
        settings |= {"n_factors": factors, "n_epochs": epochs, "n_jobs": threads}
        return create(self.name).set_params(**settings).fit(self.X, self.y)


def contenders(scratch: Path) -> dict:
    """How to make each one from the training ratings."""
    peers = {
        "LIBMF": (Libmf.available, partial(Libmf, folder=scratch)),
        "Cornac MF": (Cornac.available, Cornac),
        "Surprise SVD": (Surprise.available, Surprise),
        "Surprise SVD++": (Surprise.available, partial(Surprise, model="SVDpp")),
    }
    ours = {name: partial(Ours, name=name) for name in MODELS}
    return ours | {name: make for name, (available, make) in peers.items() if available}


def epoch_seconds(name: str, trainer, factors: int, threads: int) -> float:
    """A long fit less a short one, which leaves out reading, set-up and saving."""
    few, many = {"Surprise SVD": (1, 4), "Surprise SVD++": (0, 1)}.get(name, (2, 62))
    short, long = (timed(trainer.fit, factors, epochs, threads) for epochs in (few, many))
    return (long - short) / (many - few)


@numba.njit
def _move_rows(rows, width, n_updates):
    for n in range(n_updates):
        for row in (n % 32, 32 + n % 32):
            vectors.store(rows, row, vectors.load(rows, row, width) + 1)


def load_store_limit(factors: int) -> float:
    """Updates a second if one only had to load and store two rows in the first-level cache."""
    rows, n_updates = vectors.aligned_zeros(64, vectors.padded(factors)), 20_000_000
    return n_updates / min(
        timed(_move_rows, rows, vectors.width_of(rows), n_updates) for _ in range(3)
    )


def updates_table(trainers: dict, n_ratings: int, options) -> None:
    seconds, limits, started = {}, [], psutil.cpu_times()
    for turn in range(options.rounds):
        limits.append(load_store_limit(options.factors))
        for (name, trainer), threads in itertools.product(trainers.items(), (1, 2)):
            # Surprise has no threads, and one epoch of its SVD++ takes most of a minute.
            if not (("Surprise" in name and threads == 2) or (name == "Surprise SVD++" and turn)):
                taken = epoch_seconds(name, trainer, options.factors, threads)
                seconds.setdefault((name, threads), []).append(taken)
    print(f"The host took {stolen_share(started):.1%} of the processor time.")
    rates = {key: n_ratings / statistics.median(times) for key, times in seconds.items()}
    peer = max((rates[name, 1] for name in PLAIN_PEERS if name in trainers), default=np.nan)

    print_header(
        "trainer", "M updates/s", "× best plain peer", "two threads ÷ one", "same bits", "peak MB"
    )
    for name, trainer in trainers.items():
        same = ""
        if name in MODELS:
            one, two = (trainer.fit(options.factors, 5, n).predict(trainer.X) for n in (1, 2))
            same = "yes" if np.array_equal(one, two) else "NO"
        alone = cost_of(sys.executable, *sys.argv, "--only", name)
        rate, speed_up = rates[name, 1], rates.get((name, 2), 0) / rates[name, 1]
        print_row(
            name,
            f"{rate / 1e6:.3g}",
            f"{rate / peer:.2g}",
            f"{speed_up:.2f}" if speed_up else "",
            same,
            f"{alone.peak_mb:.0f}",
        )
    limit = statistics.median(limits)
    share = rates["biased-svd", 1] / limit
    print(f"\nLoad and store limit: {limit / 1e6:.0f} M updates/s. biased-svd reaches {share:.0%}.")


def quickest_settings(trainer: Ours, factors: int) -> dict:
    """The best of six settings after five epochs, on a tenth of the training ratings."""
    model = create(trainer.name).set_params(n_factors=factors, n_epochs=5)
    grid = {
        "reg": [round(model.reg * times, 3) for times in (2 / 3, 1, 3 / 2)],
        "learning_rate": [model.learning_rate, 2 * model.learning_rate],
    }
    holdout = ShuffleSplit(1, test_size=0.1, random_state=0)
    search = GridSearchCV(model, grid, cv=holdout, refit=False)
    return search.fit(trainer.X, trainer.y).best_params_


def epochs_to_reach(target: float, fit, test) -> int | None:
    for epochs in range(1, 41):
        if rmse(test["rating"], fit(epochs, 1).predict(test[["user", "item"]])) <= target:
            return epochs
    return None


def time_to_rmse_table(trainers: dict, test, options) -> None:
    """LIBMF gets its best of six settings on the test file, and is charged for its epochs only."""
    libmf, ours, factors = trainers["LIBMF"], trainers["svdpp-dual"], options.factors
    grid = itertools.product((0.04, 0.05, 0.065), (0.05, 0.1))
    curves = {
        (l2, rate): libmf.curve(test, factors, 100, "-l2", l2, "-r", rate) for l2, rate in grid
    }
    target = round(min(map(min, curves.values())) + 0.0005, 3)
    epochs, (l2, rate) = min(
        (next((n + 1 for n, score in enumerate(curve) if score <= target), np.inf), key)
        for key, curve in curves.items()
    )
    peer = f"LIBMF -l2 {l2} -r {rate}"
    entries = {peer: (epochs, lambda: epochs * epoch_seconds("LIBMF", libmf, factors, 1))}
    for settings in ({}, quickest_settings(ours, factors)):
        fit = partial(ours.fit, factors, **settings)
        if needed := epochs_to_reach(target, fit, test):
            entries[f"svdpp-dual {settings or 'defaults'}"] = needed, partial(timed, fit, needed, 1)
    rounds = [[measure() for _, measure in entries.values()] for _ in range(options.rounds)]
    medians = np.median(rounds, axis=0)
    print_header(f"to test RMSE {target}", "epochs", "seconds", "÷ LIBMF")
    for (name, (needed, _)), seconds in zip(entries.items(), medians, strict=True):
        print_row(name, needed, f"{seconds:.2f}", f"{seconds / medians[0]:.2f}")


def compile_table(scratch: Path) -> None:
    print_header("first fit", "seconds of compiling")
    for name in ("biased-svd", "svdpp", "asvd"):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(scratch / name)}
        cold, warm = (
            cost_of(sys.executable, *sys.argv, "--only", name, env=environment) for _ in range(2)
        )
        print_row(name, f"{cold.seconds - warm.seconds:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--factors", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", help="just one short fit of this trainer, to measure its memory")
    options = parser.parse_args()
    train, test = movielens_1m(options.folder)
    with tempfile.TemporaryDirectory() as scratch:
        makers = contenders(Path(scratch))
        if options.only:
            makers[options.only](train).fit(options.factors, int("++" not in options.only), 1)
            return
        trainers = {name: make(train) for name, make in makers.items()}
        for name in MODELS:
            trainers[name].fit(options.factors, 1, 1)  # compiles
        updates_table(trainers, len(train), options)
        if "LIBMF" in trainers:
            time_to_rmse_table(trainers, test, options)
        compile_table(Path(scratch))


if __name__ == "__main__":
    main()
