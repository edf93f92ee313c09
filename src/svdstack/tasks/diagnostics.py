"""What a holdout can say about a result: its baseline, its candidates, and some users' lists."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from svdstack.arrays import Codes, Floats, Mask, Offsets, Submitted
from svdstack.data.candidates import Top, queries_for
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.queries import QUERIES_AT_ONCE, Queries
from svdstack.data.repeats import among, pair_keys
from svdstack.ensemble.members import Prediction
from svdstack.tasks.answers import RowAnswers
from svdstack.tasks.groups import GroupHoldout
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.lists import ListHoldout
from svdstack.tasks.reranking import histories_without
from svdstack.tasks.stage import Parts

_QUANTILES = (0.9, 0.6, 0.3)  # of the lists' scores, at which the examples are taken


def baseline(holdout: Holdout) -> tuple[str, float]:
    """The name and the score of what needs no model: the best constant, or else popularity."""
    answers = holdout.answers
    if isinstance(answers, RowAnswers):
        return "best constant", answers.best_constant()[1]
    if isinstance(holdout, ListHoldout):
        empty = np.full((len(holdout.lists), holdout.metric.length), -1, np.int32)
        return "overall popularity", answers.score(holdout.lists.filled(empty))
    assert isinstance(holdout, GroupHoldout)

    def times_chosen(known: Ratings, pairs: Pairs) -> Floats:
        chosen = known.pairs.items[holdout.feedback.implicit.positives(known.values)]
        counts = np.bincount(chosen, minlength=pairs.items.max(initial=0) + 1)
        return np.asarray(counts[pairs.items], np.float32)

    counts = holdout.rows.gather(holdout.by_fold(times_chosen))
    # Ties are broken at random, since the order of the rows may give answers away.
    jitter = np.random.default_rng(0).random(len(counts), np.float32) / 2
    return "overall popularity", holdout.score(np.asarray(counts + jitter, np.float32))


@dataclass(frozen=True, eq=False)
class Proposals:
    """Which retriever proposed which of the holdout's rows."""

    by_retriever: dict[str, Mask]
    row_recalls: Floats
    """What each row adds to the candidates' recall."""
    n_lists: int

    def of(self, members: list[str]) -> Mask:
        """Marks the rows that would be candidates with only these members."""
        marks = (self.by_retriever[name] for name in members if name in self.by_retriever)
        return np.asarray(np.logical_or.reduce([np.zeros(len(self.row_recalls), bool), *marks]))

    def recall(self, members: list[str]) -> float:
        return float(self.row_recalls[self.of(members)].sum(dtype=np.float64))


def proposals(holdout: Holdout) -> Proposals | None:
    """None if the rows are given, and not retrieved."""
    if not (isinstance(holdout, ListHoldout) and holdout.tops):
        return None
    candidates, depth, n_lists = holdout.candidates, holdout.depth.proposed, len(holdout.lists)
    n_positives = holdout.answers.n_positives[candidates.query_of_row]
    row_recalls = holdout.rows.truth.values / n_positives / n_lists
    marks = {n: candidates.ranks_in(top.items[:, :depth]) >= 0 for n, top in holdout.tops.items()}
    return Proposals(marks, row_recalls.astype(np.float32), n_lists)


def with_only(
    holdout: Holdout, members: Mapping[str, Prediction]
) -> tuple[Holdout, dict[str, Prediction]] | None:
    """The holdout with only these members' candidates, and their predictions for its rows.

    None if there would be nothing to predict with.
    """
    if not isinstance(holdout, ListHoldout):
        return (holdout, dict(members)) if members else None
    fewer = holdout.with_candidates(members)
    if not fewer.tops:
        return None
    before, after = (
        pair_keys(one.candidates.query_of_row, one.candidates.pairs.items)
        for one in (holdout, fewer)
    )
    kept = among(before, after)
    return fewer, {n: one if isinstance(one, Top) else one[kept] for n, one in members.items()}


def training_counts(holdout: Holdout) -> dict[str, Offsets]:
    """For each scored row or list, how many rows training had of its "user", and a row's "item"."""
    if isinstance(holdout, ListHoldout | GroupHoldout):
        return {"user": history_lengths(holdout)}
    trained, held = holdout.split.competition.ratings.pairs, holdout.rows.truth.pairs
    assignment, parts = holdout.split.assignment, holdout.rows.parts
    return {
        "user": support(trained.users, assignment, held.users, parts),
        "item": support(trained.items, assignment, held.items, parts),
    }


def support(codes: Codes, assignment: Parts, asked: Codes, parts: Parts) -> Offsets:
    """For each of the users (or items) `asked`, how many ratings they have outside their fold.

    `codes` and `assignment` give the user and the fold of every rating.
    """
    size = int(max(codes.max(), asked.max())) + 1
    counts = np.bincount(codes, minlength=size)[asked]
    for fold in np.unique(parts):
        rows = parts == fold
        counts[rows] -= np.bincount(codes[assignment == fold], minlength=size)[asked[rows]]
    return counts


def items_to_find(holdout: Holdout) -> Codes | None:
    """All the held-out positives' items, if lists are retrieved from the whole catalogue."""
    if not isinstance(holdout, ListHoldout):
        return None
    return np.concatenate([positives.items for positives in holdout.answers.positives])


def history_lengths(holdout: ListHoldout | GroupHoldout) -> Offsets:
    """How many interactions each held-out list was made from."""
    parts = holdout.answers.parts
    lengths = np.zeros(len(parts), np.int64)
    for fold in np.unique(parts):
        queries = _queries(holdout, int(fold))
        blocks = map(queries.take, queries.blocks(QUERIES_AT_ONCE))
        counts = [np.bincount(some.interactions[0], minlength=len(some)) for some in blocks]
        lengths[parts == fold] = np.concatenate(counts)
    return lengths


class Example(NamedTuple):
    user: int
    score: float
    history: Codes
    """The latest first, if there are times."""
    listed: Codes
    answers: Codes


def examples(holdout: Holdout, submitted: Submitted) -> list[Example]:
    """A good, a middling and a poor list of the first fold, if the task has lists."""
    if not isinstance(holdout, ListHoldout | GroupHoldout):
        return []
    answers, found = holdout.answers, []
    scores = answers.by_list(submitted)
    fold = int(answers.parts.min())
    numbers, queries = np.flatnonzero(answers.parts == fold), _queries(holdout, fold)
    ranked = np.argsort(scores[numbers], kind="stable")[: np.isfinite(scores[numbers]).sum()]
    for at in dict.fromkeys(ranked[int(q * len(ranked))] for q in _QUANTILES if len(ranked)):
        number, positives = int(numbers[at]), answers.positives[0]
        if isinstance(holdout, GroupHoldout):
            groups = holdout.answers.groups
            rows = slice(*groups.starts[number : number + 2])
            listed = groups.pairs.items[rows][np.argsort(-submitted[rows], kind="stable")]
        else:
            listed = np.asarray(submitted[number], np.int32)
        history = queries.take(slice(at, at + 1)).sequences.items
        wanted = positives.items[positives.users == number]
        user = int(answers.owners[number])
        found.append(Example(user, float(scores[number]), history, listed[listed >= 0], wanted))
    return found


def _queries(holdout: ListHoldout | GroupHoldout, fold: int) -> Queries:
    """A query for each of the fold's lists or groups."""
    if isinstance(holdout, ListHoldout):
        return holdout.lists.asked(fold).queries
    groups = holdout.answers.groups
    firsts = groups.pairs.take(groups.starts[:-1][holdout.answers.parts == fold])
    queries, given = queries_for(firsts, histories_without(holdout.feedback, holdout.split, fold))
    return queries.take(given.query_of_row.astype(np.int64))
