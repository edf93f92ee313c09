"""From a run's record and predictions to its page. A section with nothing to show is left out."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from svdstack.errors import counted
from svdstack.jobs.lists import Lists
from svdstack.jobs.problem import Problem
from svdstack.models.registry import DUAL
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
from svdstack.storage.predictions import Predictions
from svdstack.storage.records import MemberRecord, Run

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("svdstack.results.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(
    run: Run, problem: Problem, members: Sequence[Predictions], blend: Predictions | None
) -> str:
    """`members` are in the record's order, and `blend` is what the run submits."""
    record, scored = run.record, [m for m in run.models if m.cv_score is not None]
    is_blend = blend is not None and len(scored) > 1
    scores = [score for entry in [record, *scored] if (score := entry.cv_score) is not None]
    ranked = run.best_first
    names = [member.name for member in ranked]
    return _TEMPLATES.get_template("page.html").render(
        counted=counted,
        record=record,
        metric=record.metric,
        data=problem.competition,
        folds=problem.folds,
        members=ranked,
        is_blend=is_blend,
        scores=Axis.over(scores) if len(scored) > 1 else None,
        duals=_duals(run.models),
        curves=[(m, Chart.of(Series("member", points))) for m in ranked if (points := _curve(m))],
        lone_duals=[name for name in names if name.removesuffix(DUAL) not in names and scored],
        searches=(searches := _searches(run)),
        untuned=_untuned(ranked, {search.member.name for search in searches}),
        n_rated={
            side: np.count_nonzero(np.bincount(getattr(problem.competition.ratings.pairs, side)))
            for side in ("users", "items")
        },
        **_outcomes(problem, blend),
        **_residuals(run, problem, members, blend, is_blend),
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


def _outcomes(problem: Problem, blend: Predictions | None) -> dict[str, Any]:
    submits, levels = problem.metric.submits, problem.evaluator.levels
    if blend is None or problem.folds is None or submits == "list" or levels is None:
        return {"confusion": None, "calibration": None}
    rows = levels, problem.validation.values, blend.out_of_fold
    return {
        "confusion": confusion(*rows) if submits == "level" else None,
        "calibration": calibration(*rows) if submits == "probability" else None,
    }


def _residuals(
    run: Run,
    problem: Problem,
    members: Sequence[Predictions],
    blend: Predictions | None,
    is_blend: bool,
) -> dict[str, Any]:
    if blend is None or problem.folds is None:
        return {"correlations": None, "breakdowns": {}, "coverages": {}}
    by_name = dict(zip((member.name for member in run.models), members, strict=True))
    names = [member.name for member in run.best_first]
    ranked = [by_name[name] for name in names] if is_blend else []
    submitted = [blend.out_of_fold, *(problem.plainly(one).out_of_fold for one in ranked)]
    pairs, assignment = problem.competition.ratings.pairs, problem.folds.assignment
    if isinstance(problem, Lists):
        counts = support(pairs.users, assignment, problem.owners(0), problem.parts)
        each = [problem.user_scores(lists, 0) for lists in submitted]
        groups = by_support(counts, lambda rows: [scores[rows].mean() for scores in each])
        wanted = np.concatenate([positives.items for positives in problem.positives])
        labels = ["blend", *names] if is_blend else names
        named = [*zip(labels, submitted, strict=True), ("what users chose", wanted)]
        coverages = {
            name: coverage_of(lists, problem.shelf(None).popularity) for name, lists in named
        }
        return {
            "correlations": None,
            "breakdowns": {"user": _drawn(groups)},
            "coverages": coverages,
        }

    truth, held = problem.validation.values, problem.validation.pairs
    sides = ("user", pairs.users, held.users), ("item", pairs.items, held.items)
    breakdowns = {}
    for side, codes, asked in sides:
        groups = by_support(
            support(codes, assignment, asked, problem.parts),
            lambda rows: [problem.evaluator.score(truth[rows], one[rows]) for one in submitted],
        )
        breakdowns[side] = _drawn(groups)
    matrix = correlations([one.out_of_fold for one in ranked], truth).tolist() if is_blend else None
    return {"correlations": matrix, "breakdowns": breakdowns, "coverages": {}}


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
