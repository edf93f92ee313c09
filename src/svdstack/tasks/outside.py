"""Matching another tool's lists or scores to the rows and the queries of a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from svdstack.arrays import Codes, Doubles, Floats, Offsets
from svdstack.data.candidates import ItemFilter, Top
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Pairs
from svdstack.data.queries import Queries
from svdstack.data.repeats import Keys, pair_keys
from svdstack.ensemble.members import Prediction
from svdstack.errors import InputError
from svdstack.io.formats import shown
from svdstack.io.outside import OutsideRows, read_outside
from svdstack.io.scoring import read_predictions
from svdstack.tasks.foreign_scores import ItemScores, top_of
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.lists import ListHoldout
from svdstack.tasks.reranking import InteractionHoldout
from svdstack.tasks.task import Task
from svdstack.tasks.test_set import TestQueries

_NEARLY_ALL = 0.9
"""A table of so many of the candidates, and of nothing else, was meant to have them all."""


def outside_predictions(
    held_out: Any, test: Any, tests: Mapping[str, Prediction], holdout: Holdout, task: Task
) -> tuple[Prediction, Prediction]:
    """Read another tool's two tables. `tests` has our own members' predictions for the test."""
    data, rows = task.competition, holdout.rows
    if isinstance(holdout, InteractionHoldout):
        tables = read_outside(held_out, data), read_outside(test, data)
        return _Matcher(task, holdout, tests).predictions(*tables)
    theirs = read_predictions(held_out, data, rows.truth.pairs, folds=rows.parts)
    return theirs, read_predictions(test, data, data.test) if data.test else np.empty(0, np.float32)


@dataclass(frozen=True, eq=False)
class _Matcher:
    task: Task
    holdout: InteractionHoldout
    """With the candidates of the stored members."""
    tests: Mapping[str, Prediction]
    """Those members' predictions for the test."""

    def predictions(self, held: OutsideRows, test: OutsideRows) -> tuple[Prediction, Prediction]:
        """Scores, if it has one for every row. Otherwise lists, if the task has those."""
        holdout, rows = self.holdout, self.holdout.rows
        pairs, by = rows.truth.pairs, None
        if not _are_equal(held.pairs, pairs):
            by = self._keys(held, holdout.groups, rows.parts.astype(np.int32))
        at = _positions(held, pairs, by)
        if isinstance(holdout, ListHoldout) and (at < 0).any():
            n_found = np.count_nonzero(at >= 0)
            if n_found < len(held.pairs) or n_found < _NEARLY_ALL * len(at):
                return self._held_out_lists(held, holdout), self._test_lists(test)
        return _from_0_to_1(self._scores(held, pairs, at), self._test_scores(test))

    @cached_property
    def _test_rows(self) -> Pairs:
        test = self.task.test
        return test.candidates(self.tests).pairs if isinstance(test, TestQueries) else test.pairs

    def _test_scores(self, given: OutsideRows) -> Doubles:
        pairs, groups, by = self._test_rows, self.task.competition.groups, None
        if groups and pairs.groups is not None and "group" in given.keys:
            by = pairs.groups, groups.ids.encode(given.keys["group"])
        return self._scores(given, pairs, _positions(given, pairs, by))

    def _scores(self, given: OutsideRows, pairs: Pairs, at: Offsets) -> Doubles:
        if len(missing := np.flatnonzero(at < 0)):
            user, item = self.task.competition.decoder.pairs(pairs.take(missing[:1])).iloc[0, :2]
            raise InputError(
                f"{given.name} lacks {len(missing):,} of the {len(pairs):,} rows needed. The first "
                f"is user {shown(user)}, item {shown(item)}. run.candidates() gives them all."
            )
        return given.scores[at]

    def _keys(self, given: OutsideRows, groups: Codes, folds: Codes) -> tuple[Codes, Codes] | None:
        """What tells a user's held-out rows or lists apart: ours, and the table's."""
        n_folds = self.holdout.split.n_folds
        if "group" in given.keys:
            return groups, _numbers(given, "group", int(groups.max(initial=0)) + 1)
        if n_folds == 1:
            return None
        if "fold" not in given.keys:
            raise InputError(
                f"{given.name} needs a column `fold` as in the run's folds.csv, or `group` as in "
                f"run.candidates(), since the run has {n_folds} folds."
            )
        return folds, _numbers(given, "fold", n_folds)

    def _held_out_lists(self, given: OutsideRows, holdout: ListHoldout) -> Top:
        lists, owners = holdout.lists, holdout.answers.owners
        numbers, folds = np.arange(len(owners), dtype=np.int32), holdout.answers.parts
        by = self._keys(given, numbers, folds.astype(np.int32))
        scores, tops = _by_list(given, owners, by), []
        for fold, (first, last) in enumerate(pairwise(lists.firsts)):
            queries, rule = lists.asked(fold).queries, lists.item_filters[fold]
            tops.append(self._top(given, scores[first:last], queries, rule, f"fold {fold}"))
        return Top.joined(tops)

    def _test_lists(self, given: OutsideRows) -> Top:
        test, task = self.task.test, self.task
        assert isinstance(test, TestQueries)
        queries = task.ensemble({}, {}, None).queries(test.users, test.histories)
        rule = ItemFilter(task.feedback.allow_seen, task.competition.allowed)
        return self._top(given, _by_list(given, test.users, None), queries, rule, "the test")

    def _top(
        self,
        given: OutsideRows,
        scores: list[ItemScores],
        queries: Queries,
        rule: ItemFilter,
        what: str,
    ) -> Top:
        assert self.task.depth
        top = top_of(scores, queries, self.task.depth.kept, rule)
        if top.items.max(initial=-1) < 0:
            raise InputError(f"{given.name} has no item that a list of {what} could hold.")
        return top


def _are_equal(one: Pairs, other: Pairs) -> bool:
    return np.array_equal(one.users, other.users) and np.array_equal(one.items, other.items)


def _numbers(given: OutsideRows, column: str, count: int) -> Codes:
    numbers = IdMap(np.arange(count).astype(str)).encode(given.keys[column])
    if (unknown := numbers == UNKNOWN).any():
        first = shown(given.keys[column][int(unknown.argmax())])
        raise InputError(
            f"{given.name} has the {column} {first}, and the run's are 0 to {count - 1}."
        )
    return numbers


def _owners(given: OutsideRows, users: Codes, by: tuple[Codes, Codes] | None) -> list[Codes]:
    """For our rows and for the table's, a number for each user and key."""
    if by is None:
        return [users, given.pairs.users]
    keys = np.concatenate([pair_keys(users, by[0]), pair_keys(given.pairs.users, by[1])])
    return np.split(pd.factorize(keys)[0].astype(np.int32), [len(users)])


def _distinct(given: OutsideRows, keys: Keys) -> Offsets:
    """The first row of each key. A list may repeat an item, but two scores must agree."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    if given.is_scored and (given.scores != given.scores[firsts][inverse]).any():
        raise InputError(
            f"{given.name} gives a user's item several scores. Tell them apart by the column "
            "`group` of run.candidates()."
        )
    return firsts


def _positions(given: OutsideRows, pairs: Pairs, by: tuple[Codes, Codes] | None) -> Offsets:
    """The table's row for each of `pairs`, or -1."""
    if by is None and _are_equal(given.pairs, pairs):
        return np.arange(len(pairs))
    ours, theirs = _owners(given, pairs.users, by)
    rows = _distinct(given, keys := pair_keys(theirs, given.pairs.items))
    found = pd.Index(keys[rows]).get_indexer(pd.Index(pair_keys(ours, pairs.items)))
    return np.asarray(np.append(rows, -1)[found])


def _by_list(given: OutsideRows, users: Codes, by: tuple[Codes, Codes] | None) -> list[ItemScores]:
    ours, theirs = _owners(given, users, by)
    if len(np.unique(ours)) < len(ours):  # One list for all would come from the latest history.
        raise InputError(
            f"{given.name} has a list for each user, and the run holds out several, from histories "
            "of different lengths. Give the model to `run` as a Member instead."
        )
    rows = _distinct(given, pair_keys(theirs, given.pairs.items))  # These are sorted by list.
    starts, ends = (np.searchsorted(theirs[rows], ours, side) for side in ("left", "right"))
    items, scores = given.pairs.items[rows], given.scores[rows]
    return [ItemScores(items[a:b], scores[a:b]) for a, b in zip(starts, ends, strict=True)]


def _from_0_to_1(held: Doubles, test: Doubles) -> tuple[Floats, Floats]:
    """The stacker estimates probabilities, and would clip any other scale. No order changes."""
    if not all(((side >= 0) & (side <= 1)).all() for side in (held, test)):
        held, test = (expit((side - held.mean()) / (held.std() or 1)) for side in (held, test))
    return held.astype(np.float32), test.astype(np.float32)
