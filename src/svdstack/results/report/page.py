"""From a run's record and predictions to its page. A section with nothing to show is left out."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from svdstack.arrays import Codes, Offsets, Submitted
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
    support,
    tuning_panels,
)
from svdstack.results.suggestions import how_to_measure
from svdstack.storage.records import MemberRecord, Run
from svdstack.tasks.answers import GroupAnswers, ListAnswers
from svdstack.tasks.diagnostics import history_lengths
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.stage import Parts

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
    is_shown = with_data and holdout.split.folds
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
        n_rated={
            side: np.count_nonzero(
                np.bincount(getattr(holdout.split.competition.ratings.pairs, side))
            )
            for side in ("users", "items")
        },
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
    """The charts of the out-of-fold predictions, which differ between lists and rows."""
    if holdout.split.folds is None:
        return {}
    by_name = dict(zip((member.name for member in run.models), members, strict=True))
    ranked = {member.name: by_name[member.name] for member in run.best_first if is_blend}
    answers, trained = holdout.answers, holdout.split.competition.ratings.pairs
    submitted = [blend, *map(holdout.submitted, ranked.values())]
    scores = [answers.score_of(one) for one in submitted]

    def by_count(counts: Offsets) -> tuple[Breakdown, Chart | None]:
        return _drawn(by_support(counts, lambda rows: [score(rows) for score in scores]))

    def breakdown(codes: Codes, asked: Codes, parts: Parts) -> tuple[Breakdown, Chart | None]:
        return by_count(support(codes, holdout.split.assignment, asked, parts))

    if isinstance(answers, ListAnswers):
        lengths = history_lengths(holdout)
        assert lengths is not None
        by_length = {"has_lists": True, "breakdowns": {"user": by_count(lengths)}}
        if isinstance(answers, GroupAnswers):
            return by_length
        popularity = np.bincount(trained.items, minlength=holdout.split.competition.n_items)
        wanted = np.concatenate([positives.items for positives in answers.positives])
        labels = ["blend", *ranked] if is_blend else by_name
        named = [*zip(labels, submitted, strict=True), ("what users chose", wanted)]
        return by_length | {
            "coverages": {name: coverage_of(lists, popularity) for name, lists in named},
        }
    truth, held, parts = answers.truth.values, answers.truth.pairs, holdout.rows.parts
    levels, submits, values = (
        answers.evaluator.levels,
        holdout.metric.submits,
        holdout.by_row(blend),
    )
    charts: dict[str, object] = {
        "breakdowns": {
            "user": breakdown(trained.users, held.users, parts),
            "item": breakdown(trained.items, held.items, parts),
        }
    }
    if is_blend:
        charts["correlations"] = correlations(
            [*map(holdout.column, ranked.values())], truth
        ).tolist()
    if levels is not None and submits == "level":
        charts["confusion"] = confusion(levels, truth, values)
    if levels is not None and submits == "probability":
        charts["calibration"] = calibration(levels, truth, values)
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
