"""Collecting members for `blend`, from earlier runs and from other tools' files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from svdstack.errors import InputError
from svdstack.files.scoring import read_predictions
from svdstack.flows.values import CrossValidated, Inputs
from svdstack.jobs.problem import Problem
from svdstack.jobs.progress import Progress
from svdstack.metrics.metric import RMSE
from svdstack.models.model_file import load
from svdstack.models.trained.fitted import Fitted
from svdstack.plurals import counted
from svdstack.settings.settings import READ_OPTIONS, SOURCES, Settings, check_name
from svdstack.workspace.folders import Workspace, file_digest
from svdstack.workspace.records import MemberRecord, Run, all_runs, find_run
from svdstack.workspace.stored import Predictions

Outside = tuple[str, Any, Any]
"""Another tool's member: its name, its out-of-fold predictions and its test predictions."""

_MUST_SHARE = {
    "ratings": "were trained on different ratings",
    "folds": "have different folds, so a blend would leak. Use the same --folds, --split and "
    "--fold-seed, or pass one's folds.csv to --fold-file",
    "test": "predict different test rows",
}
_OF_THE_DATA = (*SOURCES, *READ_OPTIONS, "test_pairs", "split", "folds", "fold_seed", "fold_file")
_OF_THE_LAYOUT = ("sample_submission", "test_layout", "round_to_scale")


def gather(
    workspace: Workspace,
    settings: Settings,
    keys: Sequence[str],
    outside: Sequence[Outside],
    progress: Progress,
) -> Inputs:
    notes: list[str] = []
    runs = _named(workspace, keys) if keys else _latest_and_its_like(workspace, notes)
    lead = _with_the_organisers_layout(runs, notes)
    problem = Problem(lead.competition(), lead.folds())
    if settings.out and problem.competition.test is None:
        raise InputError(f"--out needs pairs to predict, and run {lead.name} had none.")
    notes.insert(0, f"Blending the members of {', '.join(run.name for run in runs)}.")

    # Runs share whatever they have reused, and a member counts once.
    origins: dict[str | None, tuple[Run, MemberRecord]] = {}
    for run in runs:
        for record in run.models:
            origins.setdefault(record.predictions, (run, record))
    wants_models = settings.save_model and not outside
    models = {key: fitted for run in runs if wants_models for key, fitted in _models(run, lead)}
    names = [record.name for _, record in origins.values()]
    members = []
    for run, record in origins.values():
        name = record.name if names.count(record.name) == 1 else f"{run.name}.{record.name}"
        copy = record.model_copy(update={"name": name, "test_score": None, "test_rmse": None})
        members.append(
            CrossValidated(copy, run.predictions(record), models.get(record.predictions))
        )
    for name, out_of_fold, test in outside:
        if check_name(name) in [member.record.name for member in members]:
            raise InputError(f"The blend already has a member {name}. Choose another name.")
        members.append(CrossValidated(MemberRecord(name=name), _read(problem, out_of_fold, test)))
    if settings.save_model and (lacking := [m.record.name for m in members if not m.fitted]):
        why = ", ".join(map(repr, [name for name, *_ in outside] or lacking))
        notes.append(f"No model file is saved: there is no saved model of {why} to put in it.")
    given = {key: value for key, value in lead.record.settings.items() if key in _OF_THE_DATA}
    used = {key: value for key, value in settings.described().items() if key != "preset"} | given
    for note in notes:
        progress.note(note)
    metric = settings.metric or RMSE
    return Inputs(problem.competition, metric, problem.folds, used, members=members)


def _with_the_organisers_layout(runs: list[Run], notes: list[str]) -> Run:
    """The run whose submission the blend's resembles: the first of those that were told most."""
    told = [tuple(bool(run.record.settings.get(key)) for key in _OF_THE_LAYOUT) for run in runs]
    lead = runs[told.index(max(told))]
    if len(set(told)) > 1:
        notes.append(f"The submission is laid out like that of {lead.name}.")
    return lead


def _named(workspace: Workspace, keys: Sequence[str]) -> list[Run]:
    first, *others = runs = [find_run(workspace, key) for key in keys]
    for run in runs:
        run.folds()  # Says so if the run stored no predictions.
    for run in others:
        if difference := _difference(first, run):
            raise InputError(f"Runs {first.name} and {run.name} {difference}.")
    return runs


def _latest_and_its_like(workspace: Workspace, notes: list[str]) -> list[Run]:
    stored = [run for run in all_runs(workspace) if run.record.folds and run.record.kind != "blend"]
    if not stored:
        raise InputError(
            f"There is nothing to blend in {workspace.root}. "
            "`run` and `train --folds K` store members."
        )
    alike = [run for run in reversed(stored) if not _difference(stored[-1], run)]
    if len(alike) < len(stored):
        notes.append(f"Left out {counted(len(stored) - len(alike), 'run')} on other data or folds.")
    return alike


def _difference(one: Run, other: Run) -> str | None:
    ours, theirs = one.record.digests, other.record.digests
    return next((how for key, how in _MUST_SHARE.items() if ours[key] != theirs[key]), None)


def _models(run: Run, lead: Run) -> list[tuple[str | None, Fitted]]:
    """The run's fitted members by their predictions, if they use the lead's codes for ids."""
    path, data = run.model_file, run.record.digests["data"]
    if not (path and path.is_file()) or data != lead.record.digests["data"]:
        return []
    if file_digest(path) != run.record.digests["model"]:
        return []  # A file that the user named has been replaced by another run's since.
    fitted = load(path).members
    return [(member.predictions, fitted[member.name]) for member in run.models]


def _read(problem: Problem, out_of_fold: Any, test: Any) -> Predictions:
    data = problem.competition
    return Predictions(
        read_predictions(out_of_fold, data, problem.validation.pairs, folds=problem.parts),
        read_predictions(test, data, data.test) if data.test else np.empty(0, np.float32),
    )
