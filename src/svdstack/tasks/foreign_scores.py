"""Other people's scores of items, which may be any real numbers, on the scale of our retrievers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from svdstack.arrays import Codes, Doubles, Floats, Mask
from svdstack.data.candidates import Candidates, ItemFilter, Top
from svdstack.data.queries import Queries

N_FOR_THE_SHIFT = 100
"""At least so many of a query's best scores are made positive, however short a list is wanted."""
_LEAST, _MOST = 1e-30, 1e30


class ItemScores(NamedTuple):
    """Distinct items and their scores, for one query."""

    items: Codes
    scores: Doubles


def top_of(by_query: Iterable[ItemScores], queries: Queries, n: int, rule: ItemFilter) -> Top:
    """Each query's `n` best items that pass the filter, all with scores above 0."""
    top = Top(np.full((len(queries), n), -1, np.int32), np.zeros((len(queries), n), np.float32))
    allowed = rule.mask(queries.histories.n_items)
    for row, (given, barred) in enumerate(zip(by_query, _barred(queries, rule), strict=True)):
        best = _best(given, allowed, barred, max(n, N_FOR_THE_SHIFT))
        items, scores = best.items[:n], _shifted(best.scores[:n], best)
        top.items[row, : len(items)], top.scores[row, : len(items)] = items, scores.clip(_LEAST)
    return top


def scores_of(
    by_query: Iterable[ItemScores], queries: Queries, candidates: Candidates, rule: ItemFilter
) -> Floats:
    """Each row's score, on the scale of `top_of`. An item that has none gets the lowest."""
    out, allowed = np.zeros(len(candidates), np.float32), rule.mask(queries.histories.n_items)
    for row, (given, barred) in enumerate(zip(by_query, _barred(queries, rule), strict=True)):
        scores = _shifted(given.scores, _best(given, allowed, barred, N_FOR_THE_SHIFT))
        by_item = np.full(len(allowed) + 1, scores.min(initial=0), np.float32)
        by_item[given.items] = scores
        rows = slice(*candidates.starts[row : row + 2])
        out[rows] = by_item[candidates.pairs.items[rows].clip(max=len(allowed))]
    return out


def _barred(queries: Queries, rule: ItemFilter) -> list[Codes]:
    barred = rule.barred(queries)
    return np.split(barred.columns, barred.starts[1:])[:-1]


def _best(given: ItemScores, allowed: Mask, barred: Codes, n: int) -> ItemScores:
    """The `n` best that pass, and of two equal ones the lower code."""
    passes = allowed[given.items] & ~np.isin(given.items, barred)
    if given.scores.min(initial=0) >= 0:  # Then 0 means no evidence, as it does for our own.
        passes &= given.scores > 0
    items, scores = given.items[passes], given.scores[passes]
    if len(items) > n:
        high = scores >= np.partition(scores, -n)[-n]
        items, scores = items[high], scores[high]
    order = np.lexsort((items, -scores))[:n]
    return ItemScores(items[order], scores[order])


def _shifted(scores: Doubles, best: ItemScores) -> Floats:
    """The scores, raised if need be until the last of the `best` is one mean step above 0."""
    if len(best.scores) and (last := best.scores[-1]) <= 0:
        scores = scores - last + ((best.scores[0] - last) / len(best.scores) or 1.0)
    return scores.clip(-_MOST, _MOST).astype(np.float32)
