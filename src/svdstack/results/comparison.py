"""Two runs side by side: what was set differently, and whether the gap is more than noise."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import stdtrit

from svdstack.arrays import Codes, Floats
from svdstack.io.competition import Competition
from svdstack.jobs.lists import Lists
from svdstack.jobs.posing import pose
from svdstack.jobs.problem import Problem
from svdstack.metrics.evaluator import Evaluator
from svdstack.metrics.metric import RMSE
from svdstack.storage.records import Run

CONFIDENCE = 0.95
_ROWS_TO_SCORE = 10_000_000
"""What a jackknife may score in all. It decides the number of groups."""
_NO_EFFECT = ("name", "workspace", "out", "save", "digest.model")
_CONSEQUENCES = ("params.", "digest.", "version.")
"""Listed after the settings."""


@dataclass(frozen=True)
class Gap:
    """The second score less the first, on the same rows, and its interval."""

    gap: float
    low: float
    high: float
    rows: int
    users: int

    @staticmethod
    def around(gap: float, error: float, units: int, rows: int, users: int) -> "Gap":
        """`error` is the standard error, as estimated from so many independent units."""
        margin = stdtrit(units - 1, (1 + CONFIDENCE) / 2) * error
        return Gap(float(gap), float(gap - margin), float(gap + margin), rows, users)

    @property
    def significant(self) -> bool:
        return self.low > 0 or self.high < 0


@dataclass(repr=False)
class Comparison:
    runs: tuple[Run, Run]
    differences: dict[str, tuple[Any, Any]]
    cv: Gap | None = None
    test: Gap | None = None
    notes: list[str] = field(default_factory=list)
    """Why a gap is missing."""

    def __repr__(self) -> str:
        gaps = {"CV": self.cv, "Test": self.test}
        said = [f"{rows}: {_verdict(gap, *self.runs)}" for rows, gap in gaps.items() if gap]
        return "\n".join([*said, *self.notes])


def _verdict(gap: Gap, first: Run, second: Run) -> str:
    if gap.low == gap.high == 0:
        return "the runs make the same errors."
    direction = "better" if first.record.metric.loss(gap.gap) < 0 else "worse"
    return (
        f"{second.name} is {abs(gap.gap):.5f} {direction} than {first.name}, which is "
        f"{'more than' if gap.significant else 'within'} noise\n"
        f"  (95% interval of the change: {gap.low:+.5f} to {gap.high:+.5f}, "
        f"paired over {gap.users:,} users)."
    )


def paired_gap(
    first: Floats, second: Floats, truth: Floats, users: Codes, evaluator: Evaluator
) -> Gap | None:
    """Users are the independent units, since one user's errors move together. One gives no gap."""
    known, owners = np.unique(users, return_inverse=True)
    if len(known) < 2:
        return None

    def gap_on(rows: Any) -> float:
        return evaluator.score(truth[rows], second[rows]) - evaluator.score(
            truth[rows], first[rows]
        )

    if evaluator.metric == RMSE:
        error, units = _error_of_squares(first, second, truth, owners), len(known)
    else:
        units = min(len(known), int(np.clip(_ROWS_TO_SCORE // len(truth), 30, 200)))
        groups = (np.random.default_rng(0).permutation(len(known)) % units)[owners]
        error = np.nanstd([gap_on(groups != n) for n in range(units)]) * np.sqrt(units - 1)
    return Gap.around(gap_on(slice(None)), error, units, len(truth), len(known))


def _error_of_squares(first: Floats, second: Floats, truth: Floats, users: Any) -> Any:
    """RMSE needs no jackknife: its gap is that of the mean squares, over the sum of the roots."""
    before, after = (np.square(side - truth, dtype=np.float64) for side in (first, second))
    error = _error_of_mean(after - before, users)
    return error / (np.sqrt(before.mean()) + np.sqrt(after.mean()) or 1.0)


def _error_of_mean(gaps: Any, users: Any) -> Any:
    counts = np.bincount(users)
    surprises = np.bincount(users, gaps) - counts * gaps.mean()
    return np.sqrt(np.square(surprises).sum() * len(counts) / (len(counts) - 1)) / len(gaps)


def mean_gap(gaps: Any, users: Codes) -> Gap | None:
    """For a metric that is a mean over lists. NaN is a list with no answers."""
    gaps, users = gaps[~np.isnan(gaps)], users[~np.isnan(gaps)]
    known, owners = np.unique(users, return_inverse=True)
    if len(known) < 2:
        return None
    return Gap.around(gaps.mean(), _error_of_mean(gaps, owners), len(known), len(gaps), len(known))


def compare(first: Run, second: Run) -> Comparison:
    found = Comparison((first, second), _differences(first, second))
    if unstored := [run.name for run in (first, second) if not run.record.predictions]:
        found.notes.append(
            f"There is no paired gap, since {unstored[0]} stored no predictions. "
            "`run`, `blend` and `train --folds K` store them."
        )
        return found

    if first.record.metric != second.record.metric:
        found.notes.append(
            f"There is no paired gap between {first.metric} and {second.metric}. "
            "`blend RUN --metric` restacks a run for another metric."
        )
        return found
    if not (metric := first.known_metric() or second.known_metric()):
        found.notes.append(f"There is no paired gap, since only your code knows {first.metric}.")
        return found

    ours, theirs = first.record.digests, second.record.digests
    problem = pose(first.competition(), first.folds(), metric)
    one, other = first.predictions(), second.predictions()
    if ours["ratings"] != theirs["ratings"] or ours.get("positives") != theirs.get("positives"):
        found.notes.append("The CV scores cannot be compared: the runs had different ratings.")
    elif ours["folds"] != theirs["folds"]:
        found.notes.append(
            "The CV scores cannot be compared: the runs have different folds. Use the same "
            "--folds, --split and --fold-seed, or pass one's folds.csv to --fold-file."
        )
    elif problem.competition.implicit and ours["test"] != theirs["test"]:
        found.notes.append("The CV scores cannot be compared: they mirror different test files.")
    else:
        found.cv = _gap(problem, one.out_of_fold, other.out_of_fold, 0)

    if first.test_score is not None and second.test_score is not None:
        answers = [_answers(data) for data in (problem.competition, second.competition())]
        if ours["test"] == theirs["test"] and np.array_equal(*answers):
            found.test = _gap(problem, one.test, other.test, 1)
        else:
            found.notes.append("The test scores cannot be compared: the test files differ.")
    return found


def _gap(problem: Problem, first: Any, second: Any, side: int) -> Gap | None:
    """On the held-out rows (0) or the test rows (1)."""
    if isinstance(problem, Lists):
        gaps = problem.user_scores(second, side) - problem.user_scores(first, side)
        return mean_gap(gaps, problem.owners(side))
    truth = problem.truths[side]
    assert truth
    return paired_gap(first, second, truth.values, truth.pairs.users, problem.evaluator)


def _answers(data: Competition) -> Any:
    if not (data.target_users and (listed := data.target_users.answers)):
        return data.test_ratings
    grades = data.target_users.grades
    return listed.users, listed.items, np.ones(len(listed)) if grades is None else grades


def _differences(first: Run, second: Run) -> dict[str, tuple[Any, Any]]:
    shared = {m.name for m in first.models} & {m.name for m in second.models}
    ours, theirs = (dict(_flattened(_choices(run, shared))) for run in (first, second))
    return {
        key: (ours.get(key), theirs.get(key))
        for key in sorted(ours | theirs, key=lambda key: (key.startswith(_CONSEQUENCES), key))
        if ours.get(key) != theirs.get(key) and key not in _NO_EFFECT
    }


def _choices(run: Run, members: set[str]) -> dict[str, Any]:
    """All that could explain a gap. A member that only one run has is not itemised."""
    record = run.record
    return {
        "kind": record.kind,
        **record.settings,
        "models": [member.name for member in run.models],
        "params": {member.name: member.params for member in run.models if member.name in members},
        "digest": record.digests,
        "version": record.versions,
    }


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
