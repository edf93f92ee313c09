"""Made-up sessions, in which an item is usually followed by one of the two after it."""

import numpy as np
import pandas as pd

N_ITEMS = 150


def make_sessions(n_sessions, first=0, seed=0):
    """Rows of session and item, in order. Items are numbered at random."""
    rng, ids = np.random.default_rng(seed), np.random.default_rng(99).permutation(N_ITEMS) + 1
    rows = []
    for session in range(first, first + n_sessions):
        item = rng.integers(N_ITEMS)
        for _ in range(rng.integers(3, 9)):
            rows.append((f"s{session}", ids[item]))
            item = (
                (item + rng.integers(1, 3)) % N_ITEMS
                if rng.random() < 0.8
                else rng.integers(N_ITEMS)
            )
    return pd.DataFrame(rows, columns=["session", "item"])


def cut_last(sessions):
    """Each session without its last row, and that row."""
    is_last = ~sessions["session"].duplicated(keep="last")
    return sessions[~is_last], sessions[is_last]
