"""The steps after the training: stack, save the model and submit."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from svdstack.features.digests import digest_of
from svdstack.features.meta import meta_features
from svdstack.features.ratings import Floats
from svdstack.flows.runtime import Runtime, step
from svdstack.flows.values import CrossValidated, Stacked
from svdstack.jobs.problem import Problem
from svdstack.models.blend import Blend
from svdstack.models.stacker import VERSION as STACKER_VERSION
from svdstack.models.stacker import fit_stacker
from svdstack.models.stacking import Stacking
from svdstack.settings.settings import Settings
from svdstack.workspace.folders import digest
from svdstack.workspace.naming import model_path
from svdstack.workspace.stored import Predictions


@step
def stack(members: list[CrossValidated], problem: Problem, runtime: Runtime) -> Stacked:
    """Fit the ridge on the out-of-fold predictions."""
    with runtime.finishing("Stacking"):
        columns = [member.predictions.out_of_fold for member in members]
        data = problem.digests["ratings"], problem.digests["folds"], digest_of(*columns)
        key = digest("stacker", STACKER_VERSION, data, *problem.metric.key)
        stacking = runtime.dispatcher.cache.stacking(key, lambda: _fit_stacker(problem, columns))
        test = stacking.stacker.estimate(
            np.column_stack([member.predictions.test for member in members]),
            meta_features(problem.competition.ratings, problem.queries(None)),
        )
    # MLflow's comparison plots whichever metric was logged first.
    score = problem.metric.score(problem.validation.values, stacking.cv_predictions)
    runtime.tracker.log_scores({"cv": score} | stacking.scores)
    weighed = [
        replace(member, record=member.record.model_copy(update={"weight": float(weight)}))
        for member, weight in zip(members, stacking.weights, strict=True)
    ]
    predictions = Predictions(stacking.cv_predictions, test.clip(*stacking.stacker.scale))
    return Stacked(weighed, stacking.stacker, predictions)


def _fit_stacker(problem: Problem, columns: list[Floats]) -> Stacking:
    values = problem.competition.ratings.values
    return fit_stacker(
        np.column_stack(columns),
        problem.validation_meta(),
        problem.validation.values,
        problem.parts,
        (float(values.min()), float(values.max())),
        problem.metric,
    )


@step
def save_model(
    blend: Stacked, problem: Problem, settings: Settings, runtime: Runtime
) -> Path | None:
    """Write the model file, if every member has a model to put in it."""
    fitted = {member.record.name: member.fitted for member in blend.members if member.fitted}
    if len(fitted) < len(blend.members):
        return None
    data = problem.competition
    path = settings.save or model_path(runtime.workspace, runtime.opening.name)
    with runtime.finishing("Saving the model"):
        Blend(data.users, data.items, data.ratings, fitted, blend.stacker, data.layout).save(path)
    return path


@step
def submit(blend: Stacked, problem: Problem, settings: Settings, runtime: Runtime) -> Path | None:
    """Write the submission, which is checked against the sample before it is put in place."""
    template = problem.competition.template
    if template is None:
        return None
    path = settings.out or runtime.workspace.submissions / (runtime.opening.name + template.suffix)
    with runtime.finishing("Writing the submission"):
        template.write(blend.predictions.test, path)
    runtime.tracker.log_file(path)
    return path
