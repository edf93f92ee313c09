"""Collecting members for `blend`, from earlier runs and from other tools' files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from svdstack.ensemble.members import Scorer
from svdstack.errors import InputError, counted, did_you_mean
from svdstack.fingerprints import file_digest
from svdstack.flows.outside_members import check_out_of_fold
from svdstack.flows.preparing import checked_evaluator
from svdstack.flows.values import CrossValidated, Inputs
from svdstack.io.competition import Competition
from svdstack.io.scoring import read_predictions
from svdstack.jobs.lists import PACKED, Lists
from svdstack.jobs.posing import pose
from svdstack.jobs.problem import Problem
from svdstack.jobs.progress import Progress
from svdstack.metrics.metric import Metric
from svdstack.settings.members import check_name
from svdstack.settings.settings import READ_OPTIONS, SOURCES, Settings
from svdstack.storage.model_file import load
from svdstack.storage.predictions import Predictions
from svdstack.storage.records import MemberRecord, Run, all_runs, find_run
from svdstack.storage.workspace import Workspace

Outside = tuple[str, Any, Any]
"""Another tool's member: its name, its out-of-fold predictions and its test predictions."""

_MUST_SHARE = {
    "ratings": "were trained on different ratings",
    "folds": "have different folds, so a blend would leak. Use the same --folds, --split and "
    "--fold-seed, or pass one's folds.csv to --fold-file",
    "test": "predict different test rows",
    "positives": "differ in --implicit, --liked-from, --allow-seen or --positive-share",
}
_OF_THE_DATA = (*SOURCES, *READ_OPTIONS, "test_pairs", "split", "folds", "fold_seed", "fold_file")
_OF_THE_LAYOUT = ("sample_submission", "test_layout", "round_to_scale")


def gather(
    workspace: Workspace,
    settings: Settings,
    keys: Sequence[Run | str],
    outside: Sequence[Outside],
    progress: Progress,
    trust_members: bool = False,
) -> Inputs:
    notes: list[str] = []
    runs = _named(workspace, keys) if keys else _latest_and_its_like(workspace, notes)
    lead = _with_the_organisers_layout(runs, notes)
    data = _with_every_item(lead.competition(), runs)
    if settings.out and data.template is None:
        raise InputError(f"--out needs pairs to predict, and run {lead.name} had none.")
    if settings.out and data.template is not None:
        data.template.text.check_path(settings.out)
    notes.insert(0, f"Blending the members of {', '.join(run.name for run in runs)}.")

    metric, rounded = _metric(settings, runs, notes), settings.read.round_to_scale
    if not rounded and not settings.metric:
        rounded = bool(lead.record.settings.get("round_to_scale"))
    checked_evaluator(metric, data, rounded)
    problem = pose(data, lead.folds(), metric)

    members = _stored_members(runs, lead, data, settings.save_model and not outside)
    members = _picked(members, settings)
    if isinstance(problem, Lists):
        members = _on_the_same_candidates(members, problem, settings, notes)
    if outside and data.implicit:
        raise InputError("Other tools' predictions can be blended for ratings, not interactions.")
    ours = [member.predictions for member in members]
    for name, out_of_fold, test in outside:
        if check_name(name) in [member.record.name for member in members]:
            raise InputError(f"The blend already has a member {name}. Choose another name.")
        theirs = _read(problem, out_of_fold, test)
        if not trust_members:
            check_out_of_fold(name, theirs, ours, problem)
        members.append(CrossValidated(MemberRecord(name=name), theirs))
    names = [member.record.name for member in members]
    lacking = [member.record.name for member in members if not member.fitted]
    if settings.save_model and lacking:
        why = ", ".join(map(repr, [name for name, *_ in outside] or lacking))
        notes.append(f"No model file is saved: there is no saved model of {why} to put in it.")
    elif needy := [member for member in members if not {*member.record.inputs} <= {*names}]:
        notes.append(
            f"No model file is saved: {needy[0].record.name} reads members that were left out."
        )
        members = [replace(member, fitted=None) for member in members]
    given = {key: value for key, value in lead.record.settings.items() if key in _OF_THE_DATA}
    used = {key: value for key, value in settings.described().items() if key != "preset"} | given
    used["round_to_scale"] = rounded
    for note in notes:
        progress.note(note)
    return Inputs(problem.competition, metric, rounded, problem.folds, used, members=members)


def _metric(settings: Settings, runs: list[Run], notes: list[str]) -> Metric:
    """The one that was asked for, or else the first run's."""
    first = runs[0]
    if not (metric := settings.chosen_metric() or first.known_metric()):
        raise InputError(
            f"Run {first.name} was scored by {first.metric}, which only your code knows. "
            "Give it as metric= in Python, or give another --metric."
        )
    if not settings.metric and len({run.metric for run in runs}) > 1:
        notes.append(f"The metric is {metric.name}, as in {first.name}. --metric changes it.")
    return metric


def _with_every_item(data: Competition, runs: list[Run]) -> Competition:
    """Side tables add items that lists may hold, so runs on the same rows can differ in them."""
    if not data.target_users:
        return data
    items = data.items
    for run in runs:
        if run.record.digests["data"] != data.fit_digest:
            items = items.extend(run.competition().items.labels)[0]
    return data if len(items) == len(data.items) else data.with_items(items)


def _in_codes_of(data: Competition, run: Run) -> Callable[[Predictions], Predictions]:
    """What turns the items in this run's lists into the codes that `data` has for them."""
    if not data.target_users or run.record.digests["data"] == data.fit_digest:
        return lambda made: made
    codes = np.append(data.items.encode(run.competition().items.labels), np.int32(-1))

    def recoded(lists: Any) -> Any:
        if lists.dtype == PACKED:
            lists["items"] = codes[lists["items"]]
        return lists

    return lambda made: Predictions(*map(recoded, made))


def _stored_members(
    runs: list[Run], lead: Run, data: Competition, with_models: bool
) -> list[CrossValidated]:
    """Runs share whatever they have reused, and a member counts once."""
    origins: dict[str | None, tuple[Run, MemberRecord]] = {}
    for run in runs:
        for record in run.models:
            origins.setdefault(record.predictions, (run, record))
    models = {
        key: fitted for run in runs if with_models for key, fitted in _models(run, lead, data)
    }
    plain = [record.name for _, record in origins.values()]
    names = {
        key: record.name if plain.count(record.name) == 1 else f"{run.name}.{record.name}"
        for key, (run, record) in origins.items()
    }
    members, recode = [], {run.name: _in_codes_of(data, run) for run in runs}
    for key, (run, record) in origins.items():
        renamed = {member.name: names[member.predictions] for member in run.models}
        inputs = [renamed.get(name, f"{run.name}.{name}") for name in record.inputs]
        copy = record.model_copy(
            update={"name": names[key], "inputs": inputs, "test_score": None, "test_rmse": None}
        )
        members.append(
            CrossValidated(copy, recode[run.name](run.predictions(record)), models.get(key))
        )
    return members


def _picked(members: list[CrossValidated], settings: Settings) -> list[CrossValidated]:
    names = [member.record.name for member in members]
    for name in settings.models or []:
        if name not in names:
            raise InputError(
                f"There is no member {name!r} to pick.{did_you_mean(str(name), names)} "
                f"The members are {', '.join(names)}."
            )
    return [member for member in members if member.record.name in (settings.models or names)]


def _on_the_same_candidates(
    members: list[CrossValidated], problem: Lists, settings: Settings, notes: list[str]
) -> list[CrossValidated]:
    """Without those that predicted the candidates of another set of rankers."""
    rankers = {m.record.name: m.predictions for m in members if not m.record.candidates}
    if not rankers:
        raise InputError("A blend of lists needs a member that proposes items. Pick one too.")
    if any(made.test.shape[1] != problem.depth.kept for made in rankers.values()):
        raise InputError(f"Those lists are not as deep as {problem.metric.name} needs. Run again.")
    usable = None, problem.as_rows(rankers)[0].rows_digest
    if stale := [m.record.name for m in members if m.record.candidates not in usable]:
        if settings.models:
            raise InputError(
                f"{', '.join(stale)} scored the candidates of other rankers. Name all of that "
                "run's rankers and no others in --models, or drop it."
            )
        notes.append(f"Left out {', '.join(stale)}, which scored other members' candidates.")
    return [member for member in members if member.record.candidates in usable]


def _with_the_organisers_layout(runs: list[Run], notes: list[str]) -> Run:
    """The run whose submission the blend's resembles: the first of those that were told most."""
    told = [tuple(bool(run.record.settings.get(key)) for key in _OF_THE_LAYOUT) for run in runs]
    lead = runs[told.index(max(told))]
    if len(set(told)) > 1:
        notes.append(f"The submission is laid out like that of {lead.name}.")
    return lead


def _named(workspace: Workspace, keys: Sequence[Run | str]) -> list[Run]:
    first, *others = runs = [
        find_run(workspace, key)
        if isinstance(key, str)
        else replace(find_run(workspace, key.run_id or key.name), own_metric=key.own_metric)
        for key in keys
    ]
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
    # A column that was dropped since, for giving the answer away, must not come back unasked.
    by_data = {run.record.digests["data"]: run for run in alike}
    if len(by_data) == 1:
        return alike
    context = {key: {*run.competition().ratings.pairs.context} for key, run in by_data.items()}
    wanted = context[alike[0].record.digests["data"]]
    if others := [run.name for run in alike if context[run.record.digests["data"]] != wanted]:
        notes.append(f"Left out {', '.join(others)}, with other context. Name runs to blend those.")
    return [run for run in alike if run.name not in others]


def _difference(one: Run, other: Run) -> str | None:
    ours, theirs = one.record.digests, other.record.digests
    return next((how for key, how in _MUST_SHARE.items() if ours.get(key) != theirs.get(key)), None)


def _models(run: Run, lead: Run, data: Competition) -> list[tuple[str | None, Scorer]]:
    """The run's fitted members by their predictions, if they use the lead's codes for ids."""
    path, is_alike = run.model_file, run.record.digests["data"] == lead.record.digests["data"]
    if not (path and path.is_file()) or (data.implicit and not is_alike):
        return []
    if file_digest(path) != run.record.digests["model"]:
        return []  # A file that the user named has been replaced by another run's since.
    model = load(path)
    fitted, sides = model.members, ((model.users, data.users), (model.items, data.items))
    # A run without the history or a side table may well have the same codes.
    if not is_alike and (
        any(member.columns_read for member in fitted.values())
        or not all(theirs.labels.equals(ours.labels) for theirs, ours in sides)
    ):
        return []
    return [(member.predictions, fitted[member.name]) for member in run.models]


def _read(problem: Problem, out_of_fold: Any, test: Any) -> Predictions:
    data = problem.competition
    return Predictions(
        read_predictions(out_of_fold, data, problem.validation.pairs, folds=problem.parts),
        read_predictions(test, data, data.test) if data.test else np.empty(0, np.float32),
    )
