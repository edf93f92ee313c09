"""What every run measures: each stage's score, and a quick estimate of what each member adds."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from svdstack.data.candidates import Top
from svdstack.data.columns import estimate_column
from svdstack.ensemble.members import Prediction
from svdstack.jobs.cache import Cache
from svdstack.jobs.stacking import blend_of
from svdstack.metrics.metric import from_scale, to_scale
from svdstack.storage.findings import CandidateQuality, StageName, StageScore
from svdstack.storage.records import MemberRecord, RunRecord
from svdstack.tasks.diagnostics import Proposals, baseline, proposals
from svdstack.tasks.holdout import Holdout

NEGLIGIBLE = 0.0005
"""A loss is negligible if it is at most this share of the run's gain over its baseline."""
_SMALL_TREE_SHARE = 0.05  # Even a column of noise gets some of the splits.
_ROWS_TO_FIT = 500_000


def with_stages(
    record: RunRecord,
    members: Mapping[str, Prediction],
    blend: Prediction | None,
    holdout: Holdout,
    cache: Cache,
) -> RunRecord:
    """The record with those scores and estimates. `blend` is None if there is no stacker."""
    first, best, info = record.first_stage, record.best_alone, record.metric
    has_trees, found = len(first) < len(members), {name: dict[str, Any]() for name in members}
    steps: list[tuple[StageName, str, Prediction | None]] = [
        ("best_member", f"{best.name} alone", members[best.name])
    ]
    if has_trees and len(first) > 1:
        ridge = blend_of({one.name: members[one.name] for one in first}, (), holdout, cache)
        steps.append(("ridge", "ridge blend", ridge.out_of_fold))
        for member, weight in zip(first, ridge.weights, strict=True):
            found[member.name]["weight_before_trees"] = float(weight)
    elif has_trees:
        found[best.name]["weight_before_trees"] = 1.0
    if blend is not None:
        steps.append(
            ("trees", "with trees", blend) if has_trees else ("ridge", "ridge blend", blend)
        )
    if holdout.decision_evaluator:
        steps.append(("decision_rule", "with decision rule", None))

    label, score = baseline(holdout)
    stages = [StageScore(stage="baseline", label=label, cv_score=_finite(score))]
    for number, (stage, label, prediction) in enumerate(steps, 1):
        ours = record.cv_score
        if prediction is not None and number < len(steps):
            ours = holdout.answers.score(holdout.submitted(prediction))
        if stage != "best_member" and isinstance(prediction, Top):
            label += " (not used)"  # It was no better than the best retriever's own lists.
        gain = _finite(info.gain(stages[-1].cv_score, ours))
        stages.append(StageScore(stage=stage, label=label, cv_score=_finite(ours), gain=gain))
    record = record.model_copy(update={"stages": stages})
    if blend is not None and len(holdout.rows):
        if proposed := proposals(holdout):
            record.candidates = CandidateQuality(
                recall=proposed.recall([*members]),
                per_list=len(holdout.rows) / proposed.n_lists,
                best_score=_finite(holdout.score(holdout.rows.truth.values)),
            )
        for name, estimates in _quick_estimates(record, members, holdout, proposed).items():
            found[name] |= estimates
    record.members = [member.model_copy(update=found[member.name]) for member in record.members]
    return record


def negligible_loss(record: RunRecord) -> float:
    return NEGLIGIBLE * max(0.0, record.gain_over("baseline") or 0.0)


def _quick_estimates(
    record: RunRecord,
    members: Mapping[str, Prediction],
    holdout: Holdout,
    proposed: Proposals | None,
) -> dict[str, dict[str, Any]]:
    """For each member, the fields of its record that estimate its contribution with no refit."""
    names, limit = [member.name for member in record.first_stage], negligible_loss(record)
    trees = [member for member in record.members if member.name not in names]
    trees_gain = record.trees_gain
    found: dict[str, dict[str, Any]] = {t.name: {"droppable": trees_gain <= limit} for t in trees}
    if len(names) < 2:
        return found
    linear = _LinearBlend({name: members[name] for name in names}, holdout, proposed)
    kept = names
    # The slowest first. Each is judged with those before it gone, so that of two twins one stays.
    for member in sorted(record.first_stage, key=lambda member: -member.total_seconds):
        name, share = member.name, _tree_share(member.name, trees)
        others, rest = ([one for one in some if one != name] for some in (names, kept))
        loss = linear.loss(others)
        found[name] = estimates = {"linear_loss": _finite(loss), "tree_share": share}
        if proposed and name in proposed.by_retriever:
            estimates["unique_recall"] = proposed.recall(names) - proposed.recall(others)
        is_read = share is not None and share > _SMALL_TREE_SHARE and share * trees_gain > limit
        if not is_read and loss <= limit and (kept == names or linear.loss(rest) <= limit):
            estimates["droppable"], kept = True, rest
    return found


class _LinearBlend:
    """A least-squares blend of any of the members. It is far quicker than the stacker."""

    def __init__(
        self, members: Mapping[str, Prediction], holdout: Holdout, proposed: Proposals | None
    ) -> None:
        self._holdout, self._proposed, self._names = holdout, proposed, list(members)
        scale, truth = holdout.metric.scale, holdout.rows.truth.values
        self._columns = [to_scale(holdout.column(one), scale) for one in members.values()]
        rows = slice(None, None, 1 + len(truth) // _ROWS_TO_FIT)
        table = np.array([one[rows] for one in (*self._columns, to_scale(truth, scale))], float)
        self._means, self._covariance = table.mean(axis=1), np.cov(table, bias=True)
        self._whole = self._score(self._names)

    def loss(self, kept: list[str]) -> float:
        """How much worse it scores with only these members, and only their candidates."""
        if not kept or (self._proposed and not self._proposed.by_retriever.keys() & kept):
            return math.inf
        return self._holdout.metric.info.gain(self._score(kept), self._whole)

    def _score(self, kept: list[str]) -> float:
        holdout, at = self._holdout, [self._names.index(name) for name in kept]
        weights = np.linalg.lstsq(self._covariance[np.ix_(at, at)], self._covariance[at, -1])[0]
        total = np.full(len(holdout.rows), self._means[-1] - weights @ self._means[at], np.float32)
        for column, weight in zip(at, weights, strict=True):
            total += np.float32(weight) * self._columns[column]
        estimates = from_scale(total, holdout.metric.scale).clip(*holdout.bounds)
        if self._proposed:
            estimates[~self._proposed.of(kept)] = estimates.min() - 1
        return holdout.score(estimates)


def _tree_share(name: str, trees: Sequence[MemberRecord]) -> float | None:
    """The share of the splits' gain that is on this member's columns, in the trees that read it."""
    column = re.compile(rf"{estimate_column('')}([\w.-]+)|([\w.-]+): (?:place|raw score)")

    def is_theirs(feature: str) -> bool:
        # A blend may have put a run's name before a member's.
        found = column.match(feature)
        return found is not None and f".{name}".endswith(f".{found[1] or found[2]}")

    shares = (
        sum(share for feature, share in one.importances.items() if is_theirs(feature))
        for one in trees
        if name in one.inputs
    )
    return max(shares, default=None)


def _finite(value: float | None) -> float | None:
    """A metric of the user's may have no value, and JSON has no NaN."""
    return float(value) if value is not None and math.isfinite(value) else None
