"""Train RecTools' SASRec on one thread, and print its seconds and NDCG@10 after each epoch.

python benchmarks/rectools_sasrec.py TRAIN SOLUTION SECONDS WINDOW DROPOUT LOSS

It runs in RecTools' own environment, and imports nothing of svdstack. Scoring is not timed.
"""

import sys
import time

import numpy as np
import pandas as pd
import torch
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel


def main(train: str, solution: str, seconds: str, window: str, dropout: str, loss: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows, answers = pd.read_csv(train).iloc[:, :2], pd.read_csv(solution)
    rows.columns = answers.columns = Columns.UserItem
    # The files are in order of time.
    rows[Columns.Datetime], rows[Columns.Weight] = pd.to_datetime(rows.index, unit="s"), 1
    dataset = Dataset.construct(rows)
    model = SASRecModel(
        n_factors=64,
        n_heads=2,
        session_max_len=int(window),
        dropout_rate=float(dropout),
        loss=loss,
        n_negatives=64,
        lr=0.003,
        batch_size=64,
    )
    spent = 0.0
    while spent < float(seconds):
        start = time.process_time()
        model.fit_partial(dataset, min_epochs=1, max_epochs=1)
        spent += time.process_time() - start
        lists = model.recommend(answers[Columns.User], dataset, k=10, filter_viewed=True)
        ranks = lists.merge(answers)[Columns.Rank]
        print(spent, (1 / np.log2(1 + ranks)).sum() / len(answers), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
