"""Whole fits of MovieLens 1M on two threads against one, also beside a busy process.

python benchmarks/two_threads.py FOLDER [--rounds 3]

The two take turns, and each time is the least of the rounds.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

from measuring import timed
from svdstack.models.registry import create
from tasks import movielens_1m, print_header, print_row

MODELS = ["biased-svd", "svdpp", "asvd", "knn", "bayesian-svdpp", "autoencoder", "autoencoder-dual"]


def speed_up(name: str, X, y, rounds: int) -> float:
    fits = [create(name).set_params(n_epochs=20, n_jobs=n).fit for n in (1, 2)]
    one, two = np.min([[timed(fit, X, y) for fit in fits] for _ in range(rounds)], axis=0)
    return one / two


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    train, _ = movielens_1m(options.folder)
    problem = train[["user", "item"]], train["rating"], options.rounds
    print_header("20 epochs of", "two threads ÷ one", "while a core is busy")
    for name in MODELS:
        quiet = speed_up(name, *problem)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                print_row(f"`{name}`", f"{quiet:.2f}", f"{speed_up(name, *problem):.2f}")
            finally:
                busy.kill()


if __name__ == "__main__":
    main()
