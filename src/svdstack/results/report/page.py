"""From a run's record and predictions to its page. A section with nothing to show is left out."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from svdstack.arrays import Submitted
from svdstack.atomic import write_text
from svdstack.ensemble.members import Prediction
from svdstack.errors import counted
from svdstack.models.registry import DUAL
from svdstack.results.report.examples import user_examples
from svdstack.results.report.figures import (
    Axis,
    Breakdown,
    Chart,
    Series,
    by_support,
    calibration,
    confusion,
    correlations,
    coverage_of,
    tuning_panels,
)
from svdstack.results.suggestions import how_to_measure
from svdstack.services.environment import mlflow_is_elsewhere
from svdstack.storage.records import MemberRecord, Run
from svdstack.tasks.answers import RowAnswers
from svdstack.tasks.diagnostics import items_to_find, training_counts
from svdstack.tasks.holdout import Holdout

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("svdstack.results.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_NO_CHARTS: dict[str, object] = {
    "confusion": None,
    "calibration": None,
    "correlations": None,
    "breakdowns": {},
    "coverages": {},
    "has_lists": False,
}


def write_report(
    run: Run, holdout: Holdout, members: Sequence[Prediction], blend: Submitted | None
) -> str:
    """Write the run's report. Return MLflow's copy, which lacks the data if it goes elsewhere."""
    write_text(run.folder / "report.html", page := render(run, holdout, members, blend))
    if mlflow_is_elsewhere(run.workspace.mlflow_database):
        return render(run, holdout, members, blend, with_data=False)
    return page


def render(
    run: Run,
    holdout: Holdout,
    members: Sequence[Prediction],
    blend: Submitted | None,
    with_data: bool = True,
) -> str:
    """Build the page from the run's out-of-fold predictions and its members', in record order.

    Without `with_data` it has no users' lists, and no notes, which may quote the data.
    """
    record, scored = run.record, [m for m in run.models if m.cv_score is not None]
    is_blend = blend is not None and len(scored) > 1
    scores = [score for entry in [record, *scored] if (score := entry.cv_score) is not None]
    ranked = run.best_first
    names = [member.name for member in ranked]
    stages = [stage.cv_score for stage in record.stages if stage.cv_score is not None]
    is_shown, rated = with_data and holdout.split.folds, holdout.split.competition.ratings.pairs
    return _TEMPLATES.get_template("page.html").render(
        counted=counted,
        run=run,
        record=record,
        notes=record.notes if with_data else [],
        stage_axis=Axis.over(stages) if stages else None,
        measuring=how_to_measure(run),
        examples=user_examples(holdout, blend) if is_shown and blend is not None else [],
        metric=record.metric,
        data=holdout.split.competition,
        folds=holdout.split.folds,
        members=ranked,
        is_blend=is_blend,
        scores=Axis.over(scores) if len(scored) > 1 else None,
        duals=_duals(run.models),
        curves=[(m, Chart.of(Series("member", points))) for m in ranked if (points := _curve(m))],
        lone_duals=[name for name in names if name.removesuffix(DUAL) not in names and scored],
        searches=(searches := _searches(run)),
        untuned=_untuned(ranked, {search.member.name for search in searches}),
        n_rated={side: len(pd.unique(getattr(rated, side))) for side in ("users", "items")},
        **_NO_CHARTS
        | (_charts(run, holdout, members, blend, is_blend) if blend is not None else {}),
    )


def _duals(members: Sequence[MemberRecord]) -> list[tuple[MemberRecord, MemberRecord]]:
    named = {member.name: member for member in members if member.cv_score is not None}
    return [(primal, named[name + DUAL]) for name, primal in named.items() if name + DUAL in named]


def _curve(member: MemberRecord) -> list[tuple[int, float]]:
    points = [(epoch, score) for epoch, score in member.curve if math.isfinite(score)]
    return points if len(points) > 1 else []


def _untuned(members: Sequence[MemberRecord], shown: set[str]) -> dict[str, list[str]]:
    """The members with no panel of trials, by the reason."""
    reasons = defaultdict(list)
    for member in (member for member in members if member.name not in shown):
        if member.trials:
            why = "no trial was completed"
        elif member.study:
            why = "the time limit left no room for a trial"
        elif "max_draws" in member.params:
            why = "the sampler learns its own penalties"
        elif member.inputs:
            why = "the trees stop by themselves, and have no other search"
        else:
            why = (
                "there was nothing to search, since the settings are pinned or a trial is too slow"
            )
        reasons[why].append(member.name)
    return reasons


def _searches(run: Run) -> Sequence[Any]:
    tuned = [member for member in run.models if member.trials]
    if not tuned or run.record.kind == "blend":  # A blend's trials are in their own runs' reports.
        return []
    return tuning_panels(run.workspace, tuned, run.record.metric)


def _charts(
    run: Run, holdout: Holdout, members: Sequence[Prediction], blend: Submitted, is_blend: bool
) -> dict[str, object]:
    """The charts of the out-of-fold predictions."""
    if holdout.split.folds is None:
        return {}
    by_name = dict(zip((member.name for member in run.models), members, strict=True))
    ranked = {member.name: by_name[member.name] for member in run.best_first if is_blend}
    answers, data, submits = holdout.answers, holdout.split.competition, holdout.metric.submits
    submitted = [blend, *map(holdout.submitted, ranked.values())]
    scorers = [answers.subset_scorer(one) for one in submitted]
    breakdowns = {
        side: _drawn(by_support(counts, lambda rows: [score(rows) for score in scorers]))
        for side, counts in training_counts(holdout).items()
    }
    charts: dict[str, object] = {"breakdowns": breakdowns, "has_lists": submits == "list"}
    if (wanted := items_to_find(holdout)) is not None:
        popularity = np.bincount(data.ratings.pairs.items, minlength=data.n_items)
        labels = ["blend", *ranked] if is_blend else by_name
        named = [*zip(labels, submitted, strict=True), ("what users chose", wanted)]
        charts["coverages"] = {name: coverage_of(lists, popularity) for name, lists in named}
    if isinstance(answers, RowAnswers):
        truth, levels = answers.truth.values, answers.evaluator.levels
        if columns := [*map(holdout.column, ranked.values())]:
            charts["correlations"] = correlations(columns, truth).tolist()
        if levels is not None and submits == "level":
            charts["confusion"] = confusion(levels, truth, holdout.by_row(blend))
        if levels is not None and submits == "probability":
            charts["calibration"] = calibration(levels, truth, holdout.by_row(blend))
    return charts


def _drawn(groups: Breakdown) -> tuple[Breakdown, Chart | None]:
    """A metric of the user's may have no value for some of the groups."""
    lines = zip(("blend", "member"), groups.scores, strict=False)  # The best member alone.
    series = [
        Series(style, [(n, score) for n, score in enumerate(scores) if np.isfinite(score)])
        for style, scores in lines
    ]
    if not any(one.points for one in series):
        return groups, None
    return groups, Chart.of(*reversed(series), x=Axis.of_labels(groups.labels))
