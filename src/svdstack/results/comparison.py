"""Two runs side by side: what was set differently, and whether the gap is more than noise."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import stdtrit

from svdstack.features.ids import Codes
from svdstack.features.ratings import Floats
from svdstack.workspace.records import Run

CONFIDENCE = 0.95
_NO_EFFECT = ("name", "workspace", "out", "save", "digest.model")
_CONSEQUENCES = ("params.", "digest.", "version.")
"""Listed after the settings."""


@dataclass(frozen=True)
class Gap:
    """The second RMSE less the first, on the same rows, and its interval."""

    gap: float
    low: float
    high: float
    rows: int
    users: int

    @property
    def significant(self) -> bool:
        return self.low > 0 or self.high < 0


@dataclass
class Comparison:
    differences: dict[str, tuple[Any, Any]]
    cv: Gap | None = None
    test: Gap | None = None
    notes: list[str] = field(default_factory=list)
    """Why a gap is missing."""


def paired_gap(first: Floats, second: Floats, truth: Floats, users: Codes) -> Gap | None:
    """Users are the independent units, since one user's errors move together.

    The gap is the difference of the mean squares over the sum of the RMSEs. The interval is
    Student's, from that difference's cluster-robust standard error. One user gives none.
    """
    counts = np.bincount(users)
    n_users = int(np.count_nonzero(counts))
    if n_users < 2:
        return None
    before, after = (np.square(side - truth, dtype=np.float64) for side in (first, second))
    change = (after - before).mean()
    surprises = np.bincount(users, after - before) - counts * change
    error = np.sqrt(np.square(surprises).sum() * n_users / (n_users - 1)) / len(truth)
    margin = stdtrit(n_users - 1, (1 + CONFIDENCE) / 2) * error
    both = np.sqrt(before.mean()) + np.sqrt(after.mean()) or 1.0
    gap, low, high = (float((change + shift) / both) for shift in (0, -margin, margin))
    return Gap(gap, low, high, len(truth), n_users)


def compare(first: Run, second: Run) -> Comparison:
    found = Comparison(_differences(first, second))
    if unstored := [run.name for run in (first, second) if not run.record.predictions]:
        found.notes.append(
            f"There is no paired gap, since {unstored[0]} stored no predictions. "
            "`run`, `blend` and `train --folds K` store them."
        )
        return found

    ours, theirs = first.record.digests, second.record.digests
    data, one, other = first.competition(), first.predictions(), second.predictions()
    if ours["ratings"] != theirs["ratings"]:
        found.notes.append("The CV scores cannot be compared: the runs had different ratings.")
    elif ours["folds"] != theirs["folds"]:
        found.notes.append(
            "The CV scores cannot be compared: the runs have different folds. Use the same "
            "--folds, --split and --fold-seed, or pass one's folds.csv to --fold-file."
        )
    else:
        held_out = data.ratings.take(first.folds().assignment >= 0)
        users = held_out.pairs.users
        found.cv = paired_gap(one.out_of_fold, other.out_of_fold, held_out.values, users)

    if data.test and data.test_ratings is not None and second.test_rmse is not None:
        answers = second.competition().test_ratings
        if ours["test"] == theirs["test"] and np.all(data.test_ratings == answers):
            found.test = paired_gap(one.test, other.test, data.test_ratings, data.test.users)
        else:
            found.notes.append("The test scores cannot be compared: the test files differ.")
    return found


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
