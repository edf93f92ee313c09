"""The steps from the members' predictions to what is submitted: stack, and decide."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from svdstack.features.digests import digest_of
from svdstack.features.histograms import Histograms
from svdstack.features.meta import meta_features
from svdstack.features.ratings import Floats
from svdstack.flows.runtime import Runtime, step
from svdstack.flows.values import CrossValidated, Final, Stacked
from svdstack.jobs.problem import Problem
from svdstack.metrics import deciding
from svdstack.metrics.deciding import Decided, Evidence
from svdstack.models import chances, stacker
from svdstack.models.stacking import Stacking
from svdstack.workspace.folders import digest
from svdstack.workspace.stored import Predictions


@step
def stack(members: list[CrossValidated], problem: Problem, runtime: Runtime) -> Stacked:
    """Fit the ridge on the out-of-fold predictions."""
    columns = [member.predictions.out_of_fold for member in members]
    # Trees already start from a blend of the others, so the ridge corrects them, not the average.
    upper = np.array([bool(member.record.inputs) for member in members])
    shares = upper / upper.sum() if upper.any() else None

    def fit() -> Stacking:
        meta, truth = problem.out_of_fold(meta_features), problem.validation.values
        bounds, parts = (problem.scale.low, problem.scale.high), problem.upper_parts
        return stacker.fit_stacker(
            np.column_stack(columns), meta, truth, parts, bounds, problem.judge, shares
        )

    with runtime.finishing("Stacking"):
        key = _key(problem, "stacker", stacker.VERSION, shares, *columns)
        stacking = runtime.dispatcher.cache.remembered(key, [Stacking], fit)
        test = stacking.stacker.estimate(
            np.column_stack([member.predictions.test for member in members]),
            meta_features(problem.competition.ratings, problem.queries(None)),
        )
    if "average" in stacking.scores and len(members) > 1:
        runtime.journal.note("The members are averaged: there are too few ratings to weigh them.")
    weighed = [
        replace(member, record=member.record.model_copy(update={"weight": float(weight)}))
        for member, weight in zip(members, stacking.weights, strict=True)
    ]
    predictions = Predictions(stacking.cv_predictions, test.clip(*stacking.stacker.scale))
    return Stacked(weighed, stacking.stacker, predictions, stacking.scores)


@step
def decide(blend: Stacked, problem: Problem, runtime: Runtime) -> Final:
    """Learn what scores best for each expected rating: a median, a level, a probability."""
    estimates, model, odds = blend.predictions, None, None
    if problem.folds is None or problem.metric.submits == "mean":
        decided = Decided(problem.judge.plain_decision(estimates.test), "", estimates.out_of_fold)
    else:
        with runtime.finishing("Deciding what to submit"):
            key = _key(problem, "decision", deciding.VERSION, estimates.out_of_fold)
            decided, model = runtime.dispatcher.cache.remembered(
                key, [Decided], lambda: _learn(problem, estimates.out_of_fold)
            )
        runtime.journal.note(f"For {problem.judge.ranking.title}, each row gets {decided.how}.")
    if model:
        histograms = Histograms(problem.competition.ratings, model.levels)
        odds = model(estimates.test, histograms.lookup(problem.queries(None)))
    submitted = decided.cv_submitted, decided.decision(estimates.test, odds)
    return Final(blend, decided.decision, model, Predictions(*map(problem.scale.snap, submitted)))


def _learn(problem: Problem, estimates: Floats) -> tuple[Decided, chances.Chances | None]:
    truth, parts, levels = problem.validation.values, problem.upper_parts, problem.judge.levels
    model, odds = None, None
    if levels is not None and chances.are_learnable(len(levels), len(truth)):
        counts = problem.out_of_fold(lambda known, pairs: Histograms(known, levels).lookup(pairs))
        model, odds = chances.fit_chances(levels, estimates, counts, truth, parts)
    decided = deciding.decide(problem.judge, Evidence(truth, estimates, odds), parts)
    return decided, model if decided.decision.needs_chances else None


def _key(problem: Problem, *parts: object) -> str:
    data = problem.digests["ratings"], problem.digests["folds"]
    return digest(
        data, digest_of(problem.competition.ratings.pairs.times, *parts), *problem.metric.key
    )
