"""Telling another tool's in-sample predictions from out-of-fold ones."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LinearRegression

from svdstack.errors import InputError
from svdstack.flows.values import CrossValidated
from svdstack.metrics.metric import to_scale
from svdstack.tasks.holdout import Holdout

_IMPLAUSIBLE_GAIN, _NOTABLE_GAIN = 0.15, 0.02  # shares of the blend's RMSE
_OTHER_SPREAD = 1.4
_STANDARD_ERRORS = 4


def check_out_of_fold(
    member: CrossValidated, ours: Sequence[CrossValidated], holdout: Holdout
) -> None:
    """Refuses a member that seems to have been trained on the rows that it predicts.

    What it adds to our members then follows their errors: very closely, or less so but with
    another spread than it has on the test rows, whose ratings it cannot have seen.
    """
    name, scale, members = member.record.name, holdout.metric.scale, [*ours, member]
    held = to_scale(np.column_stack([np.asarray(one.out_of_fold) for one in members]), scale)
    asked = to_scale(np.column_stack([np.asarray(one.test) for one in members]), scale)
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
    raise InputError(
        f"{found}. That is how predictions of a model's own training rows look. Predict each fold "
        "of the run's folds.csv with a model that was trained on the other folds. If that is what "
        "you did, give --trust-members."
    )
