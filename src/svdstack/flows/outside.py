"""Other tools' predictions as members of a `blend`, and the check that they are out of fold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.linear_model import LinearRegression

from svdstack.data.candidates import Top
from svdstack.data.digests import digest_of
from svdstack.ensemble.members import Prediction
from svdstack.errors import InputError
from svdstack.flows.values import CrossValidated, out_of_fold
from svdstack.metrics.metric import to_scale
from svdstack.settings.members import check_name
from svdstack.storage.records import MemberRecord
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.outside import outside_predictions
from svdstack.tasks.task import Task

Outside = tuple[str, Any, Any]
"""Another tool's member: its name, its out-of-fold predictions and its test predictions."""

_IMPLAUSIBLE_GAIN, _NOTABLE_GAIN = 0.15, 0.02  # shares of the blend's RMSE
_OTHER_SPREAD = 1.4
_STANDARD_ERRORS = 4


def outside_members(
    outside: Sequence[Outside], ours: Sequence[CrossValidated], holdout: Holdout, task: Task
) -> list[CrossValidated]:
    members: list[CrossValidated] = []
    holdout = holdout.with_candidates(out_of_fold(ours))
    for name, held_out, test in outside:
        if check_name(name) in [member.record.name for member in [*ours, *members]]:
            raise InputError(f"The blend already has a member {name}. Choose another name.")
        try:
            both = outside_predictions(held_out, test, _tests(ours), holdout, task)
        except InputError as error:
            raise InputError(f"Member {name}: {error}") from None
        record, arrays = MemberRecord(name=name), list[object]()
        for side in both:
            arrays += [side.items, side.scores] if isinstance(side, Top) else [side]
        if task.depth and not isinstance(both[0], Top):
            record.candidates = holdout.rows.digest
        members.append(CrossValidated(record, both[0], None, both[1], digest_of(*arrays)))
    scorers = [member.record.name for member in members if member.record.candidates]
    if scorers and len(scorers) < len(members):
        raise InputError(
            f"{scorers[0]} scored the run's candidates, which another member's lists would change. "
            "Blend the lists first, and then score the candidates of that blend."
        )
    return members


def _tests(members: Sequence[CrossValidated]) -> dict[str, Prediction]:
    return {member.record.name: member.test for member in members if member.test is not None}


def check_out_of_fold(
    member: CrossValidated, ours: Sequence[CrossValidated], holdout: Holdout, task: Task
) -> None:
    """Refuses a member that seems to have been trained on the rows that it predicts.

    What it adds to our members then follows their errors: very closely, or less so but with
    another spread than it has on the test rows, whose ratings it cannot have seen.
    """
    name, scale, members = member.record.name, holdout.metric.scale, [*ours, member]
    holdout, tests = holdout.with_candidates(out_of_fold(members)), _tests(members)
    held = to_scale(np.column_stack([holdout.column(one.out_of_fold) for one in members]), scale)
    columns = task.test.columns(tests)
    asked = to_scale(np.column_stack([columns[one.record.name] for one in members]), scale)
    truth = to_scale(holdout.rows.truth.values, scale)
    targets = np.column_stack([truth, held[:, -1]]).astype(np.float64)
    fit = LinearRegression().fit(held[:, :-1].astype(np.float64), targets)
    errors, added = (targets - fit.predict(held[:, :-1])).T
    if min(errors.std(), added.std()) <= 1e-4 * truth.std():
        return
    correlation = min(1.0, abs(np.corrcoef(errors, added)[0, 1]))
    gain = 1 - np.sqrt(1 - correlation**2)
    if gain < _NOTABLE_GAIN or correlation * np.sqrt(len(errors)) < _STANDARD_ERRORS:
        return
    found = f"{name} would cut the cross-validated RMSE by {gain:.0%}"
    if gain < _IMPLAUSIBLE_GAIN:
        if len(asked) < 2:
            return
        ratio = (asked[:, -1] - fit.predict(asked[:, :-1])[:, 1]).std() / added.std()
        limit = _OTHER_SPREAD + 2 / np.sqrt(len(asked))
        if 1 / limit < ratio < limit:
            return
        found += f", and departs from the other members {ratio:.1f} times as far on the test rows"
    is_a_ranker = task.has_retrievers and not isinstance(member.out_of_fold, Top)
    folds = "run.candidates()" if is_a_ranker else "the run's folds.csv"
    raise InputError(
        f"{found}. That is how predictions of a model's own training rows look. Predict each fold "
        f"of {folds} with a model that was trained on the other folds. If that is what "
        "you did, give --trust-members."
    )
