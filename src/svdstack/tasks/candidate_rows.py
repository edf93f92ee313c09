"""The rows that the re-ranker reads, made again from the members' stored predictions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from svdstack.arrays import UNBOUNDED, Codes, Floats
from svdstack.data.interactions import Pairs, Ratings
from svdstack.ensemble.members import Fitted, Prediction, Role, Scorer
from svdstack.ensemble.stacker import RidgeStacker
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.reranking import InteractionHoldout
from svdstack.tasks.stage import HeldOutRows, RowValidation
from svdstack.tasks.task import Task
from svdstack.tasks.test_set import TestPass

_NAME = "<rows>"


def held_out_rows(holdout: Holdout, members: Mapping[str, Prediction]) -> tuple[HeldOutRows, Codes]:
    """The rows with their features and in the re-ranker's folds, and the group of each."""
    assert isinstance(holdout, InteractionHoldout)
    validation = holdout.stage(Role.RERANKER, members).validation
    assert isinstance(validation, RowValidation)
    return validation.rows, holdout.groups


def rows_of_the_test(task: Task, members: Mapping[str, Prediction]) -> Pairs:
    """The rows with their features. They go through an ensemble, so are what its trees get."""
    collector = _Collector(UNBOUNDED)
    parts: dict[str, Fitted] = {**dict.fromkeys(members, Fitted()), _NAME: collector}
    stacker = RidgeStacker.of_one(len(members), len(parts), UNBOUNDED)
    task.test.predict(task.ensemble(parts, {_NAME: tuple(members)}, stacker), TestPass(members))
    return Pairs.joined(*[*filter(len, collector.blocks)] or [Pairs.empty()])


@dataclass(frozen=True, eq=False)
class _Collector(Scorer):
    """Stands in for the re-ranker, and keeps the rows that it is given."""

    blocks: list[Pairs] = field(default_factory=list)

    def estimate(self, pairs: Pairs) -> Floats:
        self.blocks.append(pairs)
        return np.zeros(len(pairs), np.float32)

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        return self

    @property
    def reads_context(self) -> bool:
        return True
