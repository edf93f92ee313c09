"""The steps from the members' predictions to what is submitted: stack, and decide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from svdstack.arrays import UNBOUNDED, Floats
from svdstack.data.digests import digest_of
from svdstack.ensemble import class_probabilities as probabilities
from svdstack.ensemble import stacker
from svdstack.ensemble.stacker import Stacker, Stacking
from svdstack.features.rating_statistics import Histograms, Profiles, meta_features
from svdstack.fingerprints import digest
from svdstack.flows.runtime import Runtime, step
from svdstack.flows.values import CrossValidated, Final, Stacked
from svdstack.jobs.lists import Lists
from svdstack.jobs.problem import Problem
from svdstack.metrics import decision_fitting as deciding
from svdstack.metrics.decision_fitting import FittedDecision, HeldOutEstimates
from svdstack.storage.predictions import Predictions


@step
def stack(members: list[CrossValidated], problem: Problem, runtime: Runtime) -> Stacked:
    """Fit the ridge on the out-of-fold predictions."""
    rows, by_name = problem.as_rows({member.record.name: member.predictions for member in members})
    columns, asked = zip(*by_name.values(), strict=True)
    ranker = _best_ranker(members, problem)
    if ranker and not len(rows.validation):  # No member proposes anything for users so new.
        return ranker
    shares = _shares(members, columns, rows)

    def fit() -> Stacking:
        meta, truth = rows.out_of_fold(meta_features), rows.validation.values
        return stacker.fit_stacker(
            np.column_stack(columns), meta, truth, rows.upper_parts, rows.bounds, rows, shares
        )

    with runtime.finishing("Stacking"):
        key = _key(rows, "stacker", stacker.VERSION, shares, *columns)
        stacking = runtime.dispatcher.cache.remembered(key, [Stacking], fit)
        if ranker and (
            stacking.stacker.sole_member in _rankers(members)
            or ranker.tried["average"] >= max(stacking.scores.values())
        ):
            return replace(ranker, tried=stacking.scores | ranker.tried)
        test = _estimate(stacking.stacker, asked, rows)
    if stacking.scores.keys() == {"average"} and len(members) > 1:
        runtime.journal.note("The members are averaged: there are too few ratings to weigh them.")
    weighed = _weighed(members, stacking.weights)
    predictions = Predictions(stacking.cv_predictions, test.clip(*stacking.stacker.scale))
    return Stacked(weighed, stacking.stacker, predictions, stacking.scores)


def _weighed(members: list[CrossValidated], weights: Any) -> list[CrossValidated]:
    return [
        replace(member, record=member.record.model_copy(update={"weight": float(weight)}))
        for member, weight in zip(members, weights, strict=True)
    ]


def _rankers(members: list[CrossValidated]) -> list[int]:
    return [n for n, member in enumerate(members) if not member.record.candidates]


def _best_ranker(members: list[CrossValidated], problem: Problem) -> Stacked | None:
    """For lists, the best member's own, which a blend has to beat.

    They end in popular items, where a blend would go on with candidates that it scores alike.
    """
    if not isinstance(problem, Lists):
        return None
    scores = {n: problem.score_alone(members[n].predictions) for n in _rankers(members)}
    best = max(scores, key=scores.__getitem__)
    alone = stacker.RidgeStacker.of_one(best, len(members), UNBOUNDED)
    weighed = _weighed(members, alone.shares)
    return Stacked(weighed, alone, members[best].predictions, {"average": scores[best]})


def _estimate(ridge: Stacker, columns: Sequence[Floats], rows: Problem) -> Floats:
    """The test rows, in blocks: all users' candidates can be a hundred million."""
    profiles, pairs = Profiles.of(rows.competition.ratings), rows.queries(None)
    out = np.empty(len(pairs), np.float32)
    for block in (slice(start, start + 2**20) for start in range(0, len(out), 2**20)):
        members = np.column_stack([column[block] for column in columns])
        out[block] = ridge.estimate(members, profiles.lookup(pairs.take(block)))
    return out


def _shares(members: list[CrossValidated], columns: Sequence[Floats], rows: Problem) -> Any:
    """What the ridge corrects, where that is not the members' plain average.

    Trees already start from a blend of the others. Scores of interactions are on no common scale,
    and their average is often worse than the best of them.
    """
    upper = np.array([bool(member.record.inputs) for member in members])
    if upper.any():
        return upper / upper.sum()
    if rows.competition.implicit:
        losses = [rows.metric.info.loss(rows.score(column)) for column in columns]
        return np.eye(len(members))[np.argmin(losses)]
    return None


@step
def decide(blend: Stacked, problem: Problem, runtime: Runtime) -> Final:
    """Learn what scores best for each expected rating: a median, a level, a probability."""
    estimates, odds = blend.predictions, None
    if problem.folds is None or problem.metric.submits == "mean" or not problem.learns_decisions:
        return Final(blend, problem.plain_decision(estimates), None, problem.plainly(estimates))
    with runtime.finishing("Deciding what to submit"):
        key = _key(problem, "decision", deciding.VERSION, estimates.out_of_fold)
        decided, model = runtime.dispatcher.cache.remembered(
            key, [FittedDecision], lambda: _learn(problem, estimates.out_of_fold)
        )
    runtime.journal.note(f"For {problem.evaluator.info.title}, each row gets {decided.how}.")
    if model:
        histograms = Histograms(problem.competition.ratings, model.levels)
        odds = model(estimates.test, histograms.lookup(problem.queries(None)))
    submitted = decided.cv_submitted, decided.decision(estimates.test, odds)
    return Final(blend, decided.decision, model, Predictions(*map(problem.scale.snap, submitted)))


def _learn(
    problem: Problem, estimates: Floats
) -> tuple[FittedDecision, probabilities.ClassProbabilities | None]:
    truth, parts, levels = problem.validation.values, problem.upper_parts, problem.evaluator.levels
    model, odds = None, None
    if levels is not None and probabilities.are_learnable(len(levels), len(truth)):
        counts = problem.out_of_fold(lambda known, pairs: Histograms(known, levels).lookup(pairs))
        model, odds = probabilities.fit_class_probabilities(levels, estimates, counts, truth, parts)
    decided = deciding.fit_decision(
        problem.evaluator, HeldOutEstimates(truth, estimates, odds), parts
    )
    return decided, model if decided.decision.needs_probabilities else None


def _key(problem: Problem, *parts: object) -> str:
    data = problem.digests["ratings"], problem.digests["folds"], problem.digests.get("positives")
    return digest(
        data, digest_of(problem.competition.ratings.pairs.times, *parts), *problem.metric.key
    )
