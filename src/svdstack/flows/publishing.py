"""The last steps of every flow: the run's record, its report, and the model in MLflow."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from svdstack.atomic import write_text
from svdstack.fingerprints import file_digest
from svdstack.flows.finishing import blend_of
from svdstack.flows.runtime import Runtime, step
from svdstack.flows.values import Final, Stacked
from svdstack.jobs.problem import Problem
from svdstack.jobs.recipes import Recipe
from svdstack.models.registry import DUAL
from svdstack.results.report.page import render
from svdstack.services.environment import users_mlflow, without_secrets
from svdstack.services.mlflow_tracking import Mirror, ModelColumn
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import to_toml
from svdstack.storage.outputs import tuned_settings_path
from svdstack.storage.predictions import store_competition, store_folds
from svdstack.storage.records import Run


@step
def record(
    final: Final,
    submission: Path | None,
    model_file: Path | None,
    problem: Problem,
    settings: Settings,
    runtime: Runtime,
) -> Run:
    """Score the members and the blend, and store what `blend` and `compare` will need."""
    workspace, blend = runtime.workspace, final.stacked
    with runtime.finishing("Recording the run"):
        fields = dict[str, Any](problem.scores(blend.predictions, final.submitted))
        if problem.folds:
            # MLflow's comparison plots whichever metric was logged first.
            runtime.tracker.submit(Mirror.log_scores, {"cv": fields["cv_score"]} | blend.tried)
            fields["predictions"] = final.submitted.store(workspace)
            fields["competition"] = store_competition(workspace, problem.competition)
            fields["folds"] = store_folds(workspace, problem.competition, problem.folds)
        fields["members"] = members = []
        for member in blend.members:
            alone = problem.plainly(member.predictions) if blend.stacker else final.submitted
            found = dict[str, Any](problem.scores(member.predictions, alone))
            found["predictions"] = member.predictions.store(workspace) if problem.folds else None
            found["dual_gain"] = _dual_gain(member.record.name, blend, problem)
            members.append(member.record.model_copy(update=found))
            runtime.tracker.submit(Mirror.log_member, members[-1], member.trials)
        _warn_if_no_better_than_a_constant(fields, problem, runtime)
        if submission:
            fields["submission"] = workspace.relative(submission)
        if model_file:
            fields["model_file"] = workspace.relative(model_file)
            fields["digests"] = problem.digests | {"model": file_digest(model_file)}
    _save_tuned({m.record.name: m.tuned for m in blend.members if m.trials}, settings, runtime)
    return _run(fields, problem, runtime)


@step
def record_trials(
    recipes: list[Recipe], problem: Problem, settings: Settings, runtime: Runtime
) -> Run:
    """The record of a run that only tuned."""
    members = [recipe.record(problem.metric.info) for recipe in recipes]
    for recipe, member in zip(recipes, members, strict=True):
        if not recipe.space:
            runtime.journal.note(f"{recipe.name} has nothing to tune.")
        runtime.tracker.submit(Mirror.log_member, member, recipe.trials)
    _save_tuned({r.name: r.choices[0] for r in recipes if r.trials}, settings, runtime)
    return _run({"members": members}, problem, runtime)


@step
def publish(
    run: Run, final: Final | None, problem: Problem, settings: Settings, runtime: Runtime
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
            length = problem.metric.length if problem.metric.submits == "list" else None
            columns = _model_columns(final, problem)
            logged = tracker.submit(Mirror.log_model, run.model_file, columns, length)
    with runtime.finishing("Writing the report"):
        members = [member.predictions for member in final.stacked.members] if final else []
        shown = problem, members, final.submitted if final else None
        write_text(path := run.folder / "report.html", page := render(run, *shown))
        if elsewhere:  # Notes may quote the data.
            page = render(replace(run, record=run.record.model_copy(update={"notes": []})), *shown)
    tracker.submit(Mirror.log_text, page, path.name)
    folder = tracker.result(logged) if logged and not elsewhere else None
    fields = {"report": run.workspace.relative(path), "mlflow_model": folder}
    return replace(run, record=run.record.model_copy(update=fields))


def _what_is_sent(run: Run, settings: Settings) -> str:
    server = f"MLflow at {without_secrets(users_mlflow())}"
    files = {"the model file": run.model_file, "the submission": run.submission}
    private = " and ".join(name for name, path in files.items() if path)
    if private and settings.upload_model:
        return f"Uploading {private} to {server}."
    also = f" --upload-model also sends {private}." if private else ""
    return f"{server} gets only the scores, the settings and the report.{also}"


def _model_columns(final: Final, problem: Problem) -> list[ModelColumn]:
    """What the saved model takes, by the training file's names."""
    blend = blend_of(final, problem)
    assert blend
    layout = blend.layout
    user, item, time = (*layout.names, *("user", "item", "time")[len(layout.names) :])
    ids = [
        # As a number, the id 007 would be taken for 7.
        ModelColumn(name, only_text=not known.labels.str.fullmatch(r"0|-?[1-9]\d*").all())
        for name, known in ((user, blend.users), (item, blend.items))
    ]
    if blend.submits == "list":
        return ids[:1]
    further = [*([] if layout.moment is None else [time]), *dict(layout.context)]
    return ids + [ModelColumn(name, name in blend.required_columns) for name in further]


def _run(fields: dict[str, Any], problem: Problem, runtime: Runtime) -> Run:
    opening = runtime.opening
    folds = {"folds": problem.n_folds} if opening.kind in ("run", "tune") else {}
    known = {
        "settings": opening.settings | folds,
        "digests": problem.digests,
        "notes": runtime.journal.notes,
        "cold_rows": problem.competition.cold_rows,
    }
    return Run(runtime.workspace, opening.model_copy(update=known | fields), problem.metric)


def _warn_if_no_better_than_a_constant(
    scores: dict[str, Any], problem: Problem, runtime: Runtime
) -> None:
    if not (truth := problem.truths[0 if problem.folds else 1]):
        return
    rows, info = "cv" if problem.folds else "test", problem.evaluator.info
    (constant, theirs), ours = (
        problem.evaluator.best_constant(truth.values),
        scores[f"{rows}_score"],
    )
    # Less than this is what a constant that is fitted fold by fold gains or loses by luck.
    if info.gain(theirs, ours) <= 1e-3 * abs(theirs):
        runtime.journal.warn(
            f"The result is no better than a constant: its {info.title} is {ours:.4f}, and "
            f"{constant:.4g} for every row scores {theirs:.4f}. The ratings may be too few, or "
            "the columns may be misread."
        )


def _dual_gain(name: str, blend: Stacked, problem: Problem) -> float | None:
    columns = {member.record.name: member.predictions.out_of_fold for member in blend.members}
    if not name.endswith(DUAL) or (primal := columns.get(name.removesuffix(DUAL))) is None:
        return None
    return problem.gain(columns[name], [primal])


def _save_tuned(tuned: dict[str, Any], settings: Settings, runtime: Runtime) -> None:
    """Write the run's settings with what the tuning chose pinned, and no trials."""
    if tuned:
        pinned = Settings.of(settings.flat(), {"set": tuned, "trials": 0})
        write_text(tuned_settings_path(runtime.workspace, runtime.opening.name), to_toml(pinned))
