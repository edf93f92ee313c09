"""Tuning every member with Optuna, in rounds: one batch of trials for each member at a time."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any

from svdstack.features.ratings import rmse
from svdstack.flows.context import Context
from svdstack.jobs.candidates import Candidate
from svdstack.jobs.foreign import params_of
from svdstack.jobs.job import Result
from svdstack.jobs.problem import Problem
from svdstack.tuning.trials import Trial, pruned_at, pruning_bar, ranked
from svdstack.workspace.folders import digest

if TYPE_CHECKING:
    from svdstack.tuning.studies import Study

VALIDATION_ROWS = 20_000
"""With fewer, a search mostly fits their noise."""


def tune_members(context: Context, candidates: list[Candidate], then_train: bool = True) -> None:
    """Give each candidate its trials, and its choices of parameters from the best down.

    With `then_train`, enough of a time limit is left for training them afterwards.
    """
    total = context.settings.n_trials
    tunable = [candidate for candidate in candidates if candidate.space]
    if not total or not tunable:
        return
    from svdstack.tuning.studies import (  # Untuned runs never import Optuna.
        Study,
        open_storage,
    )

    problem, seed = context.tuning_problem, context.settings.seed
    with open_storage(context.workspace) as storage:
        studies = {}
        for candidate in tunable:
            space = sorted(candidate.space.items())
            key = digest(problem.digest(0), candidate.identity({}), space, seed)
            candidate.study = f"{candidate.name}-{key[:12]}"
            studies[candidate] = Study(storage, candidate.study, candidate.space, seed)
            _adopt(candidate, studies[candidate], total)
        left = sum(total - len(candidate.trials) for candidate in tunable)
        context.progress.stage("Tuning", left * len(_scored_folds(problem)))
        while unfinished := {c: study for c, study in studies.items() if len(c.trials) < total}:
            deadline = context.budget.tuning_deadline(candidates if then_train else [])
            if time.time() >= deadline or not _round(context, unfinished, deadline):
                context.note("The time limit ended the tuning early.")
                break


def _round(context: Context, studies: dict[Candidate, Study], deadline: float) -> bool:
    """Run and record each study's next batch. False if the deadline came first."""
    problem, total = context.tuning_problem, context.settings.n_trials
    bars = {candidate: pruning_bar(study.earlier_batches) for candidate, study in studies.items()}
    proposals = [
        (candidate, params)
        for candidate, study in studies.items()
        for params in study.propose(params_of(candidate.estimator, deep=True), total)
    ]
    firsts = context.dispatcher.run(
        [c.job(problem, 0, params, bar=bars[c], deadline=deadline) for c, params in proposals]
    )
    for (candidate, _), first in zip(proposals, firsts, strict=True):
        # Judged here as well, so that a whole fit from the cache fares as a fresh one would.
        if points := pruned_at(first.curve, bars[candidate]):
            first.state, first.curve = "pruned", first.curve[:points]

    more_folds = _scored_folds(problem)[1:]
    further = [
        [c.job(problem, fold, params, deadline=deadline) for fold in more_folds]
        if first.state == "done"
        else []
        for (c, params), first in zip(proposals, firsts, strict=True)
    ]
    context.progress.advance(len(more_folds) * further.count([]))
    results = iter(context.dispatcher.run([job for jobs in further for job in jobs]))

    late: set[Candidate] = set()
    for (candidate, params), first, jobs in zip(proposals, firsts, further, strict=True):
        fits = [first, *(next(results) for _ in jobs)]
        if any(fit.state == "late" for fit in fits):
            late.add(candidate)
        if candidate not in late:  # A study has no gaps.
            study = studies[candidate]
            study.add(_trial(context, len(study.trials), params, fits))
            context.tracker.log_trial(candidate.name, study.trials[-1])
            _adopt(candidate, study, total)
    return not late


def _trial(context: Context, number: int, params: dict[str, Any], fits: list[Result]) -> Trial:
    problem, first = context.tuning_problem, fits[0]
    seconds = sum(fit.seconds for fit in fits)
    if first.state == "pruned":
        return Trial(number, params, "pruned", first.curve[-1][1], first.curve, seconds)
    if any(fit.state == "diverged" for fit in fits):
        return Trial(number, params, "failed", None, first.curve, seconds)
    squares = rows = 0.0
    for fold, fit in enumerate(fits):
        truth = problem.held_out(fold).values
        squares += rmse(fit.predictions, truth) ** 2 * len(truth)
        rows += len(truth)
    cost = first.cost * len(context.problem) / len(problem)
    return Trial(number, params, "complete", math.sqrt(squares / rows), first.curve, seconds, cost)


def _adopt(candidate: Candidate, study: Study, total: int) -> None:
    candidate.trials = study.trials[:total]
    candidate.choices = [trial.params for trial in ranked(candidate.trials)] or [{}]


def _scored_folds(problem: Problem) -> range:
    rows = len(problem.held_out(0))
    return range(min(problem.n_folds, max(1, round(VALIDATION_ROWS / rows))))
