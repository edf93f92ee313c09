"""Holding out whole items, where the test's lists may hold only some items, and new ones."""

from dataclasses import replace

import numpy as np

from svdstack.arrays import Mask
from svdstack.data.interactions import Pairs
from svdstack.splitting.folds import ALWAYS_ALLOWED, BY_TIME, NEVER_ALLOWED, TRAIN_ONLY, Folds

_MOST_IN_A_FOLD = 0.2  # of the items


def with_new_items(folds: Folds, pairs: Pairs, allowed: Mask, seed: int) -> Folds:
    """Make whole items new in each fold, in the share that new ones have among those `allowed`."""
    rng, n_folds = np.random.default_rng(seed), folds.n_folds
    is_trained = np.bincount(pairs.items, minlength=len(allowed)) > 0
    n_new, n_trained = int(np.sum(allowed & ~is_trained)), int(is_trained.sum())
    share = n_new / int(allowed.sum())
    room = n_trained * min(_MOST_IN_A_FOLD, share / (1 - share + n_folds * share))
    count = min(n_new, int(np.ceil(room)))

    item_folds = np.where(allowed & is_trained, np.int8(ALWAYS_ALLOWED), np.int8(NEVER_ALLOWED))
    order = rng.permutation(np.flatnonzero(is_trained))
    order = order[np.argsort(allowed[order], kind="stable")]
    if folds.scheme in BY_TIME and pairs.times is not None:  # The latest to appear are most alike.
        firsts = np.full(len(allowed), np.inf)
        np.minimum.at(firsts, pairs.items, pairs.times)
        order = order[np.argsort(-firsts[order], kind="stable")]
    for fold in range(n_folds):
        usable = order[item_folds[order] < 0]
        if folds.scheme in ("file", "item"):  # These say for themselves which items are whole.
            usable = usable[~np.isin(usable, pairs.items[~folds.held_out(fold)])]
        elif folds.scheme != "random":
            usable = usable[np.isin(usable, pairs.items[folds.held_out(fold)])]
        item_folds[usable[:count]] = fold
    if count < n_new:  # Fewer old items are allowed too, which keeps the share.
        old = rng.permutation(np.flatnonzero(item_folds == ALWAYS_ALLOWED))
        item_folds[old[int(np.ceil(count * (1 - share) / share)) :]] = NEVER_ALLOWED

    assignment, reason = folds.assignment, f"{folds.reason} Held-out lists hold only candidates"
    if folds.scheme == "random":
        of_rows = item_folds[pairs.items]
        assignment = np.where(of_rows == ALWAYS_ALLOWED, assignment, of_rows.clip(TRAIN_ONLY))
    if n_whole := np.count_nonzero(item_folds >= 0):
        reason += f", and {n_whole:,} items are held out whole, since {share:.0%} of those are new"
    if share == 1 and folds.scheme == "random":
        how = "One holdout" if n_folds == 1 else f"{n_folds} folds"
        reason = f"{how} of {n_whole:,} whole items, since all the candidates are new"
    return replace(folds, assignment=assignment, item_folds=item_folds, reason=reason + ".")
