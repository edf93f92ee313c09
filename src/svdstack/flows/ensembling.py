"""The steps from the members' predictions to a submission and a model file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from svdstack.arrays import Floats
from svdstack.ensemble import stacker
from svdstack.ensemble.class_probabilities import (
    ClassProbabilities,
    are_learnable,
    fit_class_probabilities,
)
from svdstack.ensemble.output import Output
from svdstack.features.rating_statistics import Histograms
from svdstack.fingerprints import digest
from svdstack.flows.runtime import Runtime, step
from svdstack.flows.values import CrossValidated, Final, Stacked, Tested, out_of_fold
from svdstack.jobs.stacking import blend_of, key_on
from svdstack.metrics import decision_fitting
from svdstack.metrics.decision_fitting import FittedDecision, HeldOutEstimates, fit_decision
from svdstack.metrics.evaluator import Evaluator
from svdstack.settings.settings import Settings
from svdstack.storage.model_file import save_for_run
from svdstack.storage.outputs import model_path
from svdstack.storage.predictions import PredictionsFile, is_whole
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.stage import KEY_VERSION
from svdstack.tasks.task import Task
from svdstack.tasks.test_set import TestPass


@step
def stack(members: list[CrossValidated], holdout: Holdout, runtime: Runtime) -> Stacked:
    """Fit the ridge on the out-of-fold predictions."""
    rerankers = [member.record.name for member in members if member.record.inputs]
    with runtime.finishing("Stacking"):
        blend = blend_of(out_of_fold(members), rerankers, holdout, runtime.dispatcher.cache)
    if blend.is_average:
        runtime.journal.note("The members are averaged: there are too few ratings to weigh them.")
    weighed = [
        replace(member, record=member.record.model_copy(update={"weight": float(weight)}))
        for member, weight in zip(members, blend.weights, strict=True)
    ]
    return Stacked(weighed, blend.stacker, blend.out_of_fold)


@step
def decide(stacked: Stacked, holdout: Holdout, task: Task, runtime: Runtime) -> Final:
    """Build the ensemble with the decision rule that scores best: a median, a level, ..."""
    model, predicted = stacked.ensemble(task), stacked.out_of_fold
    if holdout.split.folds is None:
        test = task.competition.test
        if test and task.metric.submits == "level":  # The cuts go by the estimates' quantiles.
            predicted = model.estimate(test)
        model = replace(model, output=holdout.plain_output(predicted))
        return Final(stacked, model, np.empty(0, np.float32))
    if (evaluator := holdout.decision_evaluator) is None:
        model = replace(model, output=holdout.plain_output(predicted))
        return Final(stacked, model, holdout.submitted(predicted))

    estimates = holdout.column(predicted)
    with runtime.finishing("Deciding what to submit"):
        key = key_on(holdout, "decision", decision_fitting.VERSION, estimates)
        decided, probabilities = runtime.dispatcher.cache.remembered(
            key, lambda: _fit_decision(holdout, evaluator, estimates)
        )
    runtime.journal.note(f"For {task.metric.info.title}, each row gets {decided.how}.")
    output = Output(task.metric.submits, decided.decision, probabilities)
    return Final(stacked, replace(model, output=output), holdout.rounded(decided.cv_submitted))


def _fit_decision(
    holdout: Holdout, evaluator: Evaluator, estimates: Floats
) -> tuple[FittedDecision, ClassProbabilities | None]:
    truth, parts, levels = holdout.rows.truth.values, holdout.stacking_parts, evaluator.levels
    model, by_level = None, None
    if levels is not None and are_learnable(len(levels), len(truth)):
        by_fold = holdout.by_fold(lambda known, pairs: Histograms(known, levels).lookup(pairs))
        counts = holdout.rows.gather(by_fold)
        model, by_level = fit_class_probabilities(levels, estimates, counts, truth, parts)
    decided = fit_decision(evaluator, HeldOutEstimates(truth, estimates, by_level), parts)
    return decided, model if decided.decision.needs_probabilities else None


@step
def predict_test(
    final: Final, holdout: Holdout, task: Task, settings: Settings, runtime: Runtime
) -> Tested:
    """Send the test through the ensemble, and store each member's predictions on the way."""
    stacked, workspace = final.stacked, runtime.workspace
    by_name = out_of_fold(stacked.members)
    unstored = [m for m in stacked.members if holdout.split.folds and not m.record.predictions]

    def predict() -> Tested:
        files = {m.record.name: PredictionsFile(workspace, m.out_of_fold) for m in unstored}
        how = TestPass(
            stacked.ready_made,
            (lambda name: holdout.plain_output(by_name[name])) if stacked.stacker else None,
            lambda name, block: files[name].add(block) if name in files else None,
            # A user's regressor may not be safe to ask from two threads at once.
            1 if stacked.asks_foreign_models else settings.n_threads,
        )
        results = task.test.predict(final.model, how)
        return Tested(results, {name: file.finish() for name, file in files.items()})

    def is_stored(tested: Tested) -> bool:
        return all(is_whole(workspace.root / path) for path in tested.files.values())

    data, keys = task.competition, [(m.record.name, m.key) for m in stacked.members]
    asked = data.fit_digest, data.test_and_context_digest, data.answers_digest, repr(data.implicit)
    versions = KEY_VERSION, stacker.VERSION, decision_fitting.VERSION, bool(stacked.stacker)
    key = digest("test", versions, asked, keys, task.metric.key, task.test.digest, len(unstored))
    with runtime.finishing("Predicting the test"):
        is_repeatable = all(member.key for member in stacked.members)
        return runtime.dispatcher.cache.remembered(
            key if is_repeatable else None, predict, is_stored
        )


@step
def save_model(final: Final, settings: Settings, runtime: Runtime) -> Path | None:
    """Write the model file, if every member has a model to put in it."""
    if settings.features or not (settings.save_model and final.stacked.can_be_saved):
        return None
    path = settings.save or model_path(runtime.workspace, runtime.record.name)
    with runtime.finishing("Saving the model"):
        save_for_run(final.model, path, runtime.workspace, runtime.record.name)
    return path


@step
def submit(tested: Tested, task: Task, settings: Settings, runtime: Runtime) -> Path | None:
    """Write the submission, which is checked against the sample before it is put in place."""
    if (template := task.test.template) is None:
        return None
    name = runtime.record.name + template.text.suffix
    path = settings.out or runtime.workspace.submissions / name
    with runtime.finishing("Writing the submission"):
        template.write(tested.results.submitted, path)
    return path
