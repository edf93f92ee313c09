"""ALS against the `implicit` library on gowalla, on one thread, with the same loss and factors.

python benchmarks/lists_speed.py FOLDER

The two take turns, and each time is the median of the rounds. Compiling is left out.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from svdstack import ALS
from svdstack.data.candidates import ItemFilter
from svdstack.data.interactions import Pairs
from svdstack.data.queries import Histories
from svdstack.io.loading import load_competition
from svdstack.metrics.evaluator import score_lists
from svdstack.metrics.registry import find_metric
from tasks import files_of, print_header, print_row, solution_of

FACTORS, SWEEPS, CONFIDENCE, PENALTY, LENGTH = 128, 12, 20.0, 50.0, 20


def ours(data, matrix, users):
    model = ALS(n_factors=FACTORS, n_epochs=SWEEPS, confidence=CONFIDENCE, penalty=PENALTY)
    yield (retriever := model.train(data.dataset()))
    queries = Histories(data.ratings, data.n_items).queries(users)
    yield retriever.top(queries, LENGTH, ItemFilter(allow_seen=False)).items


def theirs(data, matrix, users):
    """Its confidence is alpha, where ours is one more than the setting."""
    settings = {"regularization": PENALTY, "alpha": 1 + CONFIDENCE, "iterations": SWEEPS}
    model = AlternatingLeastSquares(FACTORS, **settings, num_threads=1, random_state=0)
    yield model.fit(matrix, show_progress=False)
    yield model.recommend(users, matrix, N=LENGTH)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    data = load_competition(files_of(options.folder, "gowalla")["train"], lists=LENGTH)
    pairs, users = data.ratings.pairs, data.target_users.users
    matrix = csr_matrix((data.ratings.values, (pairs.users, pairs.items)))
    answers = pd.read_csv(solution_of(options.folder, "gowalla"))
    positives = Pairs(data.users.encode(answers["user"]), data.items.encode(answers["item"]))

    times, scores = {ours: [], theirs: []}, {}
    with threadpool_limits(1):
        list(ours(data, matrix, users))
        for side in [ours, theirs] * options.rounds:
            start = time.perf_counter()
            (trained, _), (listed, lists) = (
                (time.perf_counter(), made) for made in side(data, matrix, users)
            )
            times[side].append((trained - start, listed - trained))
            scores[side] = np.nanmean(score_lists(find_metric("ndcg@20"), users, lists, positives))
    medians = {side: [median(part) for part in zip(*times[side], strict=True)] for side in times}
    print_header("", "training, s", "every user's top 20, s", "NDCG@20")
    for name, side in (("svdstack", ours), ("implicit", theirs)):
        print_row(name, *(f"{seconds:.2f}" for seconds in medians[side]), f"{scores[side]:.4f}")
    print_row("times as fast", *(f"{r:.1f}" for r in np.divide(medians[theirs], medians[ours])), "")


if __name__ == "__main__":
    main()
