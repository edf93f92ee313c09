"""Telling another tool's in-sample predictions from out-of-fold ones."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LinearRegression

from svdstack.errors import InputError
from svdstack.jobs.problem import Problem
from svdstack.metrics.metric import to_scale
from svdstack.storage.predictions import Predictions

_IMPLAUSIBLE_GAIN, _NOTABLE_GAIN = 0.15, 0.02  # shares of the blend's RMSE
_OTHER_SPREAD = 1.4
_STANDARD_ERRORS = 4


def check_out_of_fold(
    name: str, theirs: Predictions, ours: Sequence[Predictions], problem: Problem
) -> None:
    """Refuses a member that seems to have been trained on the rows that it predicts.

    What it adds to our members then follows their errors: very closely, or less so but with
    another spread than it has on the test rows, whose ratings it cannot have seen.
    """
    scale = problem.metric.scale
    held, asked = (
        to_scale(np.column_stack(side), scale) for side in zip(*ours, theirs, strict=True)
    )
    truth = to_scale(problem.validation.values, scale)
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
