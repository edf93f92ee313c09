"""The last steps of every flow: the run's record, its report, and the model in MLflow."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from svdstack.arrays import Submitted
from svdstack.atomic import write_text
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.members import Prediction
from svdstack.fingerprints import file_digest
from svdstack.flows.runtime import Runtime, step
from svdstack.flows.values import Final, Stacked, Tested, out_of_fold
from svdstack.jobs.recipes import Recipe
from svdstack.models.registry import DUAL
from svdstack.results.report.page import write_report
from svdstack.results.stages import with_stages
from svdstack.results.suggestions import suggestions
from svdstack.services.environment import users_mlflow, without_secrets
from svdstack.services.mlflow_tracking import Mirror, ModelColumn
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import to_toml
from svdstack.storage.outputs import tuned_settings_path
from svdstack.storage.predictions import (
    Predictions,
    store_competition,
    store_folds,
    store_submitted,
)
from svdstack.storage.records import Run
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.task import Task


@step
def record(
    final: Final,
    tested: Tested,
    submission: Path | None,
    model_file: Path | None,
    holdout: Holdout,
    task: Task,
    settings: Settings,
    runtime: Runtime,
) -> Run:
    """Score the members and the blend, and store what `blend` and `compare` will need."""
    workspace, stacked = runtime.workspace, final.stacked
    with runtime.finishing("Recording the run"):
        fields = _scores(holdout, final.submitted, stacked.out_of_fold, tested.results.scores)
        own_scores, data = dict(fields), holdout.split.competition
        if folds := holdout.split.folds:
            # MLflow's comparison plots whichever metric was logged first.
            runtime.tracker.submit(Mirror.log_scores, {"cv": fields["cv_score"]})
            submitted = Predictions(final.submitted, tested.results.submitted)
            fields["predictions"] = store_submitted(workspace, submitted)
            fields["competition"] = store_competition(workspace, data)
            fields["folds"] = store_folds(workspace, data, folds)
        fields["members"] = members = []
        for member in stacked.members:
            name, own, found = member.record.name, member.out_of_fold, dict(own_scores)
            if stacked.stacker:
                tests = tested.results.member_scores.get(name, {})
                found = _scores(holdout, holdout.submitted(own), own, tests)
            found["predictions"] = tested.files.get(name, member.record.predictions)
            found["dual_gain"] = _dual_gain(name, stacked, holdout)
            members.append(member.record.model_copy(update=found))
        _warn_if_no_better_than_a_constant(fields, holdout, task, runtime)
        if submission:
            fields["submission"] = workspace.relative(submission)
        if model_file:
            fields["model_file"] = workspace.relative(model_file)
            fields["digests"] = holdout.split.digests | {"model": file_digest(model_file)}
        run = _run(fields, holdout, runtime)
        if folds:
            run = _with_findings(run, stacked, holdout, settings, runtime)
        for recorded, member in zip(run.models, stacked.members, strict=True):
            runtime.tracker.submit(Mirror.log_member, recorded, member.trials)
    _save_tuned({m.record.name: m.tuned for m in stacked.members if m.trials}, settings, runtime)
    return run


def _with_findings(
    run: Run, stacked: Stacked, holdout: Holdout, settings: Settings, runtime: Runtime
) -> Run:
    """The run with what each stage and each member gave, and what to try next."""
    members, blend = out_of_fold(stacked.members), stacked.out_of_fold if stacked.stacker else None
    found = with_stages(run.record, members, blend, holdout, runtime.dispatcher.cache)
    run = replace(run, record=found)
    trials = {member.record.name: list(member.trials) for member in stacked.members}
    found.suggestions = suggestions(run, settings, trials)
    return run


def _scores(
    holdout: Holdout, submitted: Submitted, expected: Prediction, test: dict[str, float]
) -> dict[str, Any]:
    """The cross-validation and test scores, by their names in a run's record."""
    held_out = holdout.scores(submitted, expected) if holdout.split.folds else {}
    return held_out | {f"test_{name}": score for name, score in test.items()}


@step
def record_trials(
    recipes: list[Recipe], holdout: Holdout, settings: Settings, runtime: Runtime
) -> Run:
    """The record of a run that only tuned."""
    members = [recipe.record(holdout.metric.info) for recipe in recipes]
    for recipe, member in zip(recipes, members, strict=True):
        if not recipe.space:
            runtime.journal.note(f"{recipe.name} has nothing to tune.")
        runtime.tracker.submit(Mirror.log_member, member, recipe.trials)
    _save_tuned({r.name: r.choices[0] for r in recipes if r.trials}, settings, runtime)
    return _run({"members": members}, holdout, runtime)


@step
def publish(
    run: Run, final: Final | None, holdout: Holdout, settings: Settings, runtime: Runtime
) -> Run:
    """The run with its report, and with its model and its submission in MLflow.

    Those two hold users' data, so they leave the workspace only with --upload-model.
    """
    tracker, elsewhere, logged = runtime.tracker, runtime.mlflow_is_elsewhere, None
    if elsewhere:
        runtime.journal.note(_what_is_sent(run, settings))
    if final and (settings.upload_model or not elsewhere):
        if run.submission:
            tracker.submit(Mirror.log_file, run.submission)
        if run.model_file:
            length = holdout.metric.length if final.model.gives_lists else None
            columns, encodes = _model_columns(final.model), final.model.needs_text_model
            logged = tracker.submit(Mirror.log_model, run.model_file, columns, length, encodes)
    with runtime.finishing("Writing the report"):
        members = [member.out_of_fold for member in final.stacked.members] if final else []
        page = write_report(run, holdout, members, final.submitted if final else None)
    tracker.submit(Mirror.log_text, page, "report.html")
    folder = tracker.result(logged) if logged and not elsewhere else None
    fields = {"report": run.workspace.relative(run.folder / "report.html"), "mlflow_model": folder}
    return replace(run, record=run.record.model_copy(update=fields))


def _what_is_sent(run: Run, settings: Settings) -> str:
    server = f"MLflow at {without_secrets(users_mlflow())}"
    files = {"the model file": run.model_file, "the submission": run.submission}
    private = " and ".join(name for name, path in files.items() if path)
    if private and settings.upload_model:
        return f"Uploading {private} to {server}."
    also = f" --upload-model also sends {private}." if private else ""
    return f"{server} gets only the scores, the settings and the report.{also}"


def _model_columns(ensemble: Ensemble) -> list[ModelColumn]:
    """What the saved model takes, by the training file's names."""
    layout, (user, item, time) = ensemble.layout, ensemble.column_names
    times = [] if layout.moment is None else [time]
    ids = [
        # As a number, the id 007 would be taken for 7.
        ModelColumn(name, only_text=not known.labels.str.fullmatch(r"0|-?[1-9]\d*").all())
        for name, known in ((user, ensemble.users), (item, ensemble.items))
    ]
    if ensemble.gives_lists:  # It takes users, or their histories.
        optional = [ids[1], *map(ModelColumn, [*times, layout.event or "rating"])]
        return [ids[0], *(column._replace(required=False) for column in optional)]
    further = [*times, *dict(layout.context)]
    ids += [ModelColumn(layout.group)] if layout.group not in ("", user) else []
    return ids + [ModelColumn(name, name in ensemble.required_columns) for name in further]


def _run(fields: dict[str, Any], holdout: Holdout, runtime: Runtime) -> Run:
    begun = runtime.record
    folds = {"folds": holdout.split.n_folds} if begun.kind in ("run", "tune") else {}
    known = {
        "settings": begun.settings | folds,
        "digests": holdout.split.digests,
        "notes": runtime.journal.notes,
        "cold_rows": holdout.split.competition.cold_rows,
    }
    return Run(runtime.workspace, begun.model_copy(update=known | fields), holdout.metric)


def _warn_if_no_better_than_a_constant(
    scores: dict[str, Any], holdout: Holdout, task: Task, runtime: Runtime
) -> None:
    rows, info = "cv" if holdout.split.folds else "test", holdout.metric.info
    answers = holdout.answers if holdout.split.folds else task.test.answers
    if answers is None or (baseline := answers.best_constant()) is None:
        return
    (constant, theirs), ours = baseline, scores[f"{rows}_score"]
    # Less than this is what a constant that is fitted fold by fold gains or loses by luck.
    if info.gain(theirs, ours) <= 1e-3 * abs(theirs):
        runtime.journal.warn(
            f"The result is no better than a constant: its {info.title} is {ours:.4f}, and "
            f"{constant:.4g} for every row scores {theirs:.4f}. The ratings may be too few, or "
            "the columns may be misread."
        )


def _dual_gain(name: str, stacked: Stacked, holdout: Holdout) -> float | None:
    columns = out_of_fold(stacked.members)
    if not name.endswith(DUAL) or (primal := columns.get(name.removesuffix(DUAL))) is None:
        return None
    return holdout.gain(columns[name], primal)


def _save_tuned(tuned: dict[str, Any], settings: Settings, runtime: Runtime) -> None:
    """Write the run's settings with what the tuning chose pinned, and no trials."""
    if tuned:
        pinned = Settings.of(settings.flat(), {"set": tuned, "trials": 0})
        write_text(tuned_settings_path(runtime.workspace, runtime.record.name), to_toml(pinned))
