"""Scores of top-N lists. Each takes a row of hits for each user, and their numbers of positives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.metrics.metric import Metric

if TYPE_CHECKING:  # The command line lists the metrics, and starts without pandas.
    from svdstack.arrays import Codes
    from svdstack.data.interactions import Pairs

Hits = NDArray[np.bool_]
Counts = NDArray[np.intp]
Scores = NDArray[np.float64]

_CELLS_AT_ONCE = 2_000_000


def average_precision(hits: Hits, positives: Counts) -> Scores:
    """Divided by the most hits that a list can have, as on Kaggle."""
    precisions = hits.cumsum(axis=1) / _ranks(hits)
    return np.asarray((precisions * hits).sum(axis=1) / np.minimum(positives, hits.shape[1]))


def ndcg(hits: Hits, positives: Counts) -> Scores:
    gains = 1 / np.log2(1 + _ranks(hits))
    best = gains.cumsum()[np.minimum(positives, len(gains)) - 1]
    return np.asarray((hits * gains).sum(axis=1) / best)


def recall(hits: Hits, positives: Counts) -> Scores:
    return np.asarray(hits.sum(axis=1) / positives)


def precision(hits: Hits, positives: Counts) -> Scores:
    return np.asarray(hits.mean(axis=1))


def hit(hits: Hits, positives: Counts) -> Scores:
    return np.asarray(hits.any(axis=1), np.float64)


def reciprocal_rank(hits: Hits, positives: Counts) -> Scores:
    return np.asarray((hits / _ranks(hits)).max(axis=1))


def _ranks(hits: Hits) -> Counts:
    return np.arange(1, hits.shape[1] + 1)


LIST_METRICS: dict[str, tuple[str, Callable[[Hits, Counts], Scores]]] = {
    "map": ("MAP", average_precision),
    "ndcg": ("NDCG", ndcg),
    "recall": ("recall", recall),
    "precision": ("precision", precision),
    "hit": ("hit rate", hit),
    "mrr": ("MRR", reciprocal_rank),
}
"""By the name before the `@`: the label and the function."""


def list_metric(family: str, length: int) -> Metric:
    label, function = LIST_METRICS[family]
    name, label = f"{family}@{length}", f"{label}@{length}"
    return Metric(name, function, True, "list", label=label, length=length)


def score_lists(metric: Metric, users: Codes, lists: Codes, positives: Pairs) -> Scores:
    """Each user's score, or NaN if they have no positive.

    `lists` has a row of item codes for each of `users`, with -1 for nothing. An item that a list
    repeats can hit only once.
    """
    wanted = np.unique((positives.users.astype(np.int64) << 32) | positives.items)
    firsts = users.astype(np.int64) << 32
    counts = np.searchsorted(wanted, firsts + (1 << 32)) - np.searchsorted(wanted, firsts)
    scores, scored = np.full(len(users), np.nan), np.flatnonzero(counts)
    step = _CELLS_AT_ONCE // metric.length
    for rows in (scored[start : start + step] for start in range(0, len(scored), step)):
        hits = _hits(firsts[rows, None] | lists[rows, : metric.length], wanted, metric.length)
        given = np.asarray(metric.function(hits, counts[rows]))
        if given.shape != rows.shape:
            raise InputError(f"The metric {metric.name} must give one score for each user's list.")
        scores[rows] = given
    return scores


def score_graded(
    metric: Metric, users: Codes, lists: Codes, positives: Pairs, grades: Scores | None
) -> Scores:
    """`score_lists`, but for NDCG an item's gain is 2^grade - 1, as on Kaggle."""
    if grades is None or metric.function is not ndcg:
        return score_lists(metric, users, lists, positives)
    scored, owners = np.unique(positives.users, return_inverse=True)
    top = np.full(len(scored), -np.inf)
    np.maximum.at(top, owners, grades)
    gains = 2 ** (grades - top[owners]) - 2 ** -top[owners]  # scaled, so that none overflows
    theirs = np.full((len(scored), metric.length), -1, np.int32)
    rows = np.flatnonzero(np.isin(users, scored))
    places = np.searchsorted(scored, users[rows])
    theirs[places, : lists.shape[1]] = lists[rows, : metric.length]
    scores = np.full(len(users), np.nan)
    scores[rows] = graded_ndcg(theirs, replace(positives, users=owners.astype(np.int32)), gains)[
        places
    ]
    return scores


def graded_ndcg(lists: Codes, positives: Pairs, gains: Scores) -> Scores:
    """For each user from 0, who has a row in `lists` and a positive. Pairs are distinct."""
    n_users, length = lists.shape
    keys = (positives.users.astype(np.int64) << 32) | positives.items
    order = np.argsort(keys)
    asked = (np.arange(n_users, dtype=np.int64)[:, None] << 32) | lists
    found = gains[order].take(np.searchsorted(keys[order], asked), mode="clip")
    discounts = 1 / np.log2(np.arange(2, 2 + max(length, np.bincount(positives.users).max())))
    best = np.lexsort((-gains, positives.users))
    places = np.arange(len(best)) - np.searchsorted(positives.users[best], positives.users[best])
    ideal = np.bincount(positives.users[best], gains[best] * discounts[places] * (places < length))
    return np.asarray((_hits(asked, keys[order], length) * found) @ discounts[:length] / ideal)


def _hits(keys: NDArray[np.int64], wanted: NDArray[np.int64], length: int) -> Hits:
    found = np.searchsorted(wanted, keys)
    rows, places = np.nonzero(wanted.take(found, mode="clip") == keys)
    first = np.unique(rows * len(wanted) + found[rows, places], return_index=True)[1]
    hits = np.zeros((len(keys), length), bool)
    hits[rows[first], places[first]] = True
    return hits
