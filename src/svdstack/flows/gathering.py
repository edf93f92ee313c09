"""Collecting members for `blend`, from earlier runs and from other tools' files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from svdstack.arrays import Codes
from svdstack.data.candidates import Candidates, Top
from svdstack.data.digests import digest_of
from svdstack.ensemble.members import Fitted, Prediction, Retriever, lists_among
from svdstack.ensemble.retrieval import Depth
from svdstack.errors import InputError, counted, did_you_mean
from svdstack.fingerprints import file_digest
from svdstack.flows.outside import Outside, check_out_of_fold, outside_members
from svdstack.flows.values import CrossValidated, Inputs, out_of_fold
from svdstack.io.competition import Competition
from svdstack.jobs.progress import Progress
from svdstack.metrics.metric import Metric
from svdstack.settings.settings import READ_OPTIONS, SOURCES, Settings
from svdstack.storage.model_file import left_out_members, load
from svdstack.storage.records import MemberRecord, Run, all_runs, find_run
from svdstack.storage.workspace import Workspace
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.task import checked_task

_MUST_SHARE = {
    "ratings": "were trained on different ratings",
    "folds": "have different folds, so a blend would leak. Use the same --folds, --split and "
    "--fold-seed, or pass one's folds.csv to --fold-file",
    "test": "predict different test rows",
    "positives": "differ in --implicit, --liked-from, --allow-seen or --positive-share",
}
_OF_THE_DATA = (
    *SOURCES,
    *READ_OPTIONS,
    "test_pairs",
    "text_model",
    "later_rows",
    "split",
    "horizon",
    "folds",
    "fold_seed",
    "fold_file",
)
_OF_THE_LAYOUT = ("sample_submission", "test_layout", "round_to_scale")


def gather(
    workspace: Workspace,
    settings: Settings,
    keys: Sequence[Run | str],
    outside: Sequence[Outside],
    progress: Progress,
    trust_members: bool = False,
) -> Inputs:
    """The task, folds and members of a blend. `keys` names its runs, if the user has."""
    notes: list[str] = []
    runs = _named(workspace, keys) if keys else _latest_and_compatible(workspace, notes)
    lead = _with_the_best_layout(runs, notes)
    others = (run for run in runs if run.record.digests["data"] != lead.record.digests["data"])
    data = lead.competition().with_items_of(run.competition() for run in others)
    if settings.out and data.template is None:
        raise InputError(f"--out needs pairs to predict, and run {lead.name} had none.")
    if settings.out and data.template is not None:
        data.template.text.check_path(settings.out)
    notes.insert(0, f"Blending the members of {', '.join(run.name for run in runs)}.")

    metric, rounded = _metric(settings, runs, notes), settings.read.round_to_scale
    if not rounded and not settings.metric:
        rounded = bool(lead.record.settings.get("round_to_scale"))
    task = checked_task(data, metric, rounded)
    holdout = task.hold_out(lead.folds())

    members, origins = _stored_members(runs, lead, data, settings.save_model and not outside)
    members = _picked(members, settings)
    if task.depth:
        members = _on_the_same_candidates(members, origins, task.depth, holdout, settings, notes)
    theirs = outside_members(outside, members, holdout, task) if outside else []
    if task.depth and (lists := [one for one in theirs if isinstance(one.out_of_fold, Top)]):
        notes += [f"{one.record.name} gives lists, which join the candidates." for one in lists]
        kept = _on_the_same_candidates(
            members + lists, origins, task.depth, holdout, settings, notes
        )
        members = [member for member in kept if member not in lists]
    for member in [] if trust_members else theirs:
        check_out_of_fold(member, members, holdout, task)
    members += theirs
    names = [member.record.name for member in members]
    lacking = [member.record.name for member in members if not member.fitted]
    if settings.save_model and lacking:
        why = ", ".join(map(repr, [name for name, *_ in outside] or lacking))
        notes.append(f"No model file is saved: there is no saved model of {why} to put in it.")
    elif incomplete := [member for member in members if not {*member.record.inputs} <= {*names}]:
        notes.append(
            f"No model file is saved: {incomplete[0].record.name} reads members that were left out."
        )
        members = [replace(member, fitted=None) for member in members]
    given = {key: value for key, value in lead.record.settings.items() if key in _OF_THE_DATA}
    used = {key: value for key, value in settings.described().items() if key != "preset"} | given
    used["round_to_scale"] = rounded
    with_trees = (origins[member.record.name] for member in members if member.record.inputs)
    if features := [name for run in with_trees for name in run.record.settings.get("features", ())]:
        used["features"] = list(dict.fromkeys(features))  # The trees cannot be refitted without.
    for note in notes:
        progress.note(note)
    return Inputs(task, holdout.split.folds, used, members=members)


def _metric(settings: Settings, runs: list[Run], notes: list[str]) -> Metric:
    """The metric that was asked for, or else the first run's."""
    first = runs[0]
    if not (metric := settings.chosen_metric() or first.known_metric()):
        raise InputError(
            f"Run {first.name} was scored by {first.metric}, which only your code knows. "
            "Give it as metric= in Python, or give another --metric."
        )
    if not settings.metric and len({run.metric for run in runs}) > 1:
        notes.append(f"The metric is {metric.name}, as in {first.name}. --metric changes it.")
    return metric


def _item_codes(data: Competition, run: Run) -> Codes | None:
    """A table from this run's item codes to those of `data`. Its last entry keeps -1 as -1.

    None if the run's codes hold as they are.
    """
    if run.record.digests["data"] == data.fit_digest:
        return None
    codes = data.items.encode(run.competition().items.labels)
    return None if (codes == np.arange(len(codes))).all() else np.append(codes, np.int32(-1))


def _stored_members(
    runs: list[Run], lead: Run, data: Competition, with_models: bool
) -> tuple[list[CrossValidated], dict[str, Run]]:
    """The members, and by name the run of each. One that several runs have reused counts once."""
    origins: dict[str | None, tuple[Run, MemberRecord]] = {}
    for run in runs:
        for record in run.models:
            origins.setdefault(record.predictions, (run, record))
    models = {
        key: fitted for run in runs if with_models for key, fitted in _models(run, lead, data)
    }
    by_name = {run.name: run for run in runs}
    plain = [record.name for _, record in origins.values()]
    names = {
        key: record.name if plain.count(record.name) == 1 else f"{run.name}.{record.name}"
        for key, (run, record) in origins.items()
    }
    members, codes = [], cache(lambda name: _item_codes(data, by_name[name]))
    for key, (run, record) in origins.items():
        renamed = {member.name: names[member.predictions] for member in run.models}
        inputs = [renamed.get(name, f"{run.name}.{name}") for name in record.inputs]
        copy = record.for_another_blend()
        copy.name, copy.inputs = names[key], inputs
        if inputs != record.inputs:
            copy.inputs_in_training = record.inputs_in_training or record.inputs
        held_out, test = stored = run.member_predictions(record)
        if isinstance(test, Top) and (recode := codes(run.name)) is not None:
            held_out, test = (
                Top(recode[one.items], one.scores) if isinstance(one, Top) else one
                for one in stored
            )
            copy.predictions = None  # They are stored again, in these codes.
        members.append(CrossValidated(copy, held_out, models.get(key), test, copy.predictions))
    return members, {names[key]: run for key, (run, _) in origins.items()}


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
    members: list[CrossValidated],
    origins: dict[str, Run],
    depth: Depth,
    holdout: Holdout,
    settings: Settings,
    notes: list[str],
) -> list[CrossValidated]:
    """The members, except those that scored the candidates of other retrievers."""
    retrievers = [member for member in members if isinstance(member.out_of_fold, Top)]
    if not retrievers:
        raise InputError("A blend of lists needs a member that proposes items. Pick one too.")
    if any(top.items.shape[1] != depth.kept for top in lists_among(out_of_fold(members)).values()):
        raise InputError(f"Those lists are not as deep as {holdout.metric.name} needs. Run again.")
    ours = _candidate_digests([(one.out_of_fold, one.test) for one in retrievers], depth, holdout)
    n_rows = len(holdout.with_candidates(out_of_fold(retrievers)).rows)

    @cache
    def has_the_same(name: str) -> bool:
        run = origins[name]
        theirs = [run.member_predictions(one) for one in run.models if not one.candidates]
        return _candidate_digests(theirs, depth, holdout) == ours

    def is_usable(member: CrossValidated) -> bool:
        # Lists of another length may have had another number of each retriever's items.
        return member in retrievers or (
            len(member.out_of_fold) == n_rows and has_the_same(member.record.name)
        )

    if stale := [member.record.name for member in members if not is_usable(member)]:
        if settings.models:
            raise InputError(
                f"{', '.join(stale)} scored the candidates of other retrievers. Name all of that "
                "run's retrievers and no others in --models, or drop it."
            )
        notes.append(f"Left out {', '.join(stale)}, which scored other members' candidates.")
    return list(filter(is_usable, members))


def _candidate_digests(
    retrievers: Sequence[tuple[Prediction, Prediction | None]], depth: Depth, holdout: Holdout
) -> list[str]:
    """Digests of the candidates that these held-out lists and test lists make."""
    digests, n_items = [], holdout.split.competition.n_items
    for side in zip(*retrievers, strict=True):
        tops = [one for one in side if isinstance(one, Top)]
        union = Candidates.union(np.zeros(len(tops[0]), np.int32), tops, depth.proposed, n_items)
        digests.append(digest_of(union.starts, union.pairs.items))
    return digests


def _with_the_best_layout(runs: list[Run], notes: list[str]) -> Run:
    """The run whose data and submission layout the blend uses: a sample's layout wins."""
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


def _latest_and_compatible(workspace: Workspace, notes: list[str]) -> list[Run]:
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


def _models(run: Run, lead: Run, data: Competition) -> list[tuple[str | None, Fitted]]:
    """The run's fitted members by their predictions, if they code ids as the run `lead` does."""
    path, is_alike = run.model_file, run.record.digests["data"] == lead.record.digests["data"]
    if not (path and path.is_file()):
        return []
    if file_digest(path) != run.record.digests["model"]:
        return []  # A file that the user named has been replaced by another run's since.
    model = load(path)
    fitted = model.members | left_out_members(path, run.workspace, run.name)
    sides = (model.users, data.users), (model.items, data.items)
    # A run without the history or a side table may well have the same codes.
    if not is_alike and (
        any(member.columns_read or isinstance(member, Retriever) for member in fitted.values())
        or not all(theirs.labels.equals(ours.labels) for theirs, ours in sides)
    ):
        return []
    return [(one.predictions, fitted[one.name]) for one in run.models if one.name in fitted]
