"""After the training: the stacker, the submission, the model file and the members' records."""

from __future__ import annotations

import numpy as np
from prefect import task
from prefect.cache_policies import NO_CACHE

from svdstack.features.arrays import Layout
from svdstack.features.digests import digest_of
from svdstack.features.meta import meta_features
from svdstack.features.ratings import Floats, rmse
from svdstack.flows.context import Context
from svdstack.flows.steps.training import Trained
from svdstack.jobs.candidates import Candidate
from svdstack.jobs.problem import Problem
from svdstack.metrics.gains import gain
from svdstack.models.blend import Blend
from svdstack.models.registry import DUAL
from svdstack.models.stacker import VERSION as STACKER_VERSION
from svdstack.models.stacker import Stacker, Stacking, fit_stacker
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import to_toml
from svdstack.workspace.folders import digest, file_digest, write_text
from svdstack.workspace.naming import model_path, tuned_settings_path
from svdstack.workspace.records import Scored
from svdstack.workspace.stored import Predictions, store_competition, store_folds

step = task(cache_policy=NO_CACHE, persist_result=False)


@step
def stack(context: Context, members: list[Trained]) -> tuple[Stacker, Predictions]:
    """Fit the ridge on the out-of-fold predictions. Returns it with the blend's predictions."""
    problem = context.problem
    ratings, test = problem.competition.ratings, problem.queries(None)
    with context.finishing("Stacking"):
        columns = [member.predictions.out_of_fold for member in members]
        data = problem.digests["ratings"], problem.digests["folds"], digest_of(*columns)
        stacking = context.dispatcher.cache.stacking(
            digest("stacker", STACKER_VERSION, data), lambda: _fit_stacker(problem, columns)
        )
        for member, weight in zip(members, stacking.weights, strict=True):
            member.record.weight = float(weight)
        test_predictions = stacking.stacker.predict(
            np.column_stack([member.predictions.test for member in members]),
            meta_features(ratings, test),
        )
    scores = {
        # MLflow's comparison plots whichever metric was logged first.
        "cv_rmse": rmse(stacking.cv_predictions, problem.validation.values),
        "plain_ridge_rmse": stacking.plain_rmse,
        "weighted_ridge_rmse": stacking.weighted_rmse,
    }
    context.tracker.log_metrics(scores)
    return stacking.stacker, Predictions(stacking.cv_predictions, test_predictions)


def _fit_stacker(problem: Problem, columns: list[Floats]) -> Stacking:
    values = problem.competition.ratings.values
    return fit_stacker(
        np.column_stack(columns),
        problem.validation_meta(),
        problem.validation.values,
        problem.parts,
        (float(values.min()), float(values.max())),
    )


@step
def save_model(context: Context, members: list[Trained], stacker: Stacker | None) -> None:
    fitted = {member.record.name: member.fitted for member in members if member.fitted}
    if len(fitted) < len(members):
        return
    competition = context.problem.competition
    ratings, times = competition.ratings, competition.ratings.pairs.times
    layout = Layout(moment=None if times is None else float(times[0]))
    path = context.settings.save or model_path(context.workspace, context.run.name)
    with context.finishing("Saving the model"):
        Blend(competition.users, competition.items, ratings, fitted, stacker, layout).save(path)
        context.record.digests["model"] = file_digest(path)
    context.record.model_file = context.workspace.relative(path)


def save_tuned_settings(context: Context, candidates: list[Candidate]) -> None:
    """Write the run's settings with what the tuning chose pinned, and no trials."""
    if tuned := {c.name: c.choices[0] for c in candidates if c.trials}:
        settings = Settings.of(context.settings.flat(), {"set": tuned, "trials": 0})
        write_text(tuned_settings_path(context.workspace, context.run.name), to_toml(settings))


@step
def submit(context: Context, predictions: Predictions) -> None:
    """Write the submission, which is checked against the sample before it is put in place."""
    competition = context.problem.competition
    if competition.template is None:
        return
    path = context.settings.out or context.workspace.submissions / (
        context.run.name + competition.template.suffix
    )
    with context.finishing("Writing the submission"):
        competition.template.write(predictions.test, path)
    context.record.submission = context.workspace.relative(path)
    context.tracker.log_file(path)


@step
def keep(context: Context, members: list[Trained], blend: Predictions) -> None:
    """Score the members and the blend, and store what `blend` and `compare` will need."""
    problem, record, workspace = context.problem, context.record, context.workspace
    answers = problem.competition.test_ratings
    by_name = {member.record.name: member.predictions for member in members}
    scored: list[tuple[Scored, Predictions]] = [(m.record, m.predictions) for m in members]
    with context.finishing("Recording the run"):
        for entry, predictions in [*scored, (record, blend)]:
            if answers is not None:
                entry.test_rmse = rmse(predictions.test, answers)
            if problem.folds:
                entry.cv_rmse = rmse(predictions.out_of_fold, problem.validation.values)
                entry.predictions = predictions.store(workspace)
        if problem.folds:
            record.competition = store_competition(workspace, problem.competition)
            record.folds = store_folds(workspace, problem.competition, problem.folds)
        for name, member in zip(by_name, members, strict=True):
            if name.endswith(DUAL) and (primal := by_name.get(name.removesuffix(DUAL))):
                dual = member.predictions.out_of_fold
                member.record.dual_gain = gain(
                    dual, [primal.out_of_fold], problem.validation.values
                )
            record.members.append(member.record)
            context.tracker.log_member(member.record, member.trials)
