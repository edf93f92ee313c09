"""What a run loses without each member. Only the trees and the ridge are fitted again."""

from __future__ import annotations

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from svdstack.arrays import Submitted
from svdstack.ensemble.members import Prediction, Role
from svdstack.errors import DivergenceError, InputError
from svdstack.jobs.cache import Cache
from svdstack.jobs.job import Job, execute, holding
from svdstack.jobs.progress import Progress
from svdstack.jobs.recipes import Recipe, recipes_for
from svdstack.jobs.stacking import blend_of
from svdstack.kernels.threads import usable_threads
from svdstack.models import registry
from svdstack.settings.settings import Settings
from svdstack.storage.findings import Contribution
from svdstack.storage.records import MemberRecord, Run
from svdstack.tasks.answers import Gap
from svdstack.tasks.diagnostics import with_only
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.stage import Stage

_SEEDS = 5
"""The trees are fitted with so many seeds, to measure how far chance alone moves the score."""


def measure(
    run: Run, holdout: Holdout, members: Mapping[str, Prediction], progress: Progress
) -> dict[str, Contribution]:
    """Each member's contribution. One that the run cannot do without, as its only one, has none."""
    found, info = {}, run.record.metric
    with threadpool_limits(1):
        whole = _submitted_without(None, run, holdout, members)
        by_seed = _noise_of_refitting(run, holdout, members, progress)
        progress.stage("Leaving out each member", len(members), "member")
        for name in members:
            fewer = _submitted_without(name, run, holdout, members)
            if whole is not None and fewer is not None:
                scores = map(holdout.answers.score, (fewer, whole))
                gap, loss = holdout.answers.gap(fewer, whole), info.gain(*scores)
                noise = math.hypot(gap.high - gap.gap if gap else math.inf, by_seed)
                if math.isfinite(loss):
                    known = noise if math.isfinite(noise) else None
                    found[name] = Contribution(loss=loss, noise=known)
            progress.advance(1)
    return found


def _noise_of_refitting(
    run: Run, holdout: Holdout, members: Mapping[str, Prediction], progress: Progress
) -> float:
    """Half of a 95% interval for the gap between two fits of the trees on the same members.

    The trees' draws are random, and all of them change when a member is left out.
    """
    if len(run.record.first_stage) == len(run.models):
        return 0.0
    progress.stage("Refitting the trees with other seeds", _SEEDS, "seed")
    scores = []
    for offset in range(_SEEDS):
        if (submitted := _submitted_without(None, run, holdout, members, offset)) is None:
            return 0.0
        scores.append(holdout.answers.score(submitted))
        progress.advance(1)
    return Gap.margin(math.sqrt(2) * float(np.std(scores, ddof=1)), _SEEDS)


def _submitted_without(
    dropped: str | None,
    run: Run,
    whole: Holdout,
    stored: Mapping[str, Prediction],
    seed_offset: int = 0,
) -> Submitted | None:
    """What would be submitted for the held-out rows, had the run lacked this member."""
    first = [member.name for member in run.record.first_stage]
    if not (left := with_only(whole, {name: stored[name] for name in first if name != dropped})):
        return None
    holdout, members = left
    trees = [member for member in run.models if member.name not in (*first, dropped)]
    for member in trees:
        inputs = {
            name: members[name] for name in member.inputs if name in first and name != dropped
        }
        stage = holdout.stage(Role.RERANKER, inputs) if inputs else None
        if stage and not stage.why_not:
            members[member.name] = _cross_validated(member, stage, run, seed_offset)
    rerankers = [member.name for member in trees]
    return holdout.submitted(blend_of(members, rerankers, holdout).out_of_fold)


def _cross_validated(member: MemberRecord, stage: Stage, run: Run, seed_offset: int) -> Prediction:
    """The cache is only read, so another run may train meanwhile."""
    recipe, cache = _recipe_of(member), Cache(run.workspace)

    def predict(job: Job) -> Prediction:
        result = cache.get(job, stage.metric.key) or execute(job, 1)
        if result.predictions is None:
            raise DivergenceError(f"{member.name}: {result.error}")
        return result.predictions

    seed = {"random_state": (recipe.params({})["random_state"] + seed_offset) % 2**32}
    jobs = [recipe.job(stage, fold, seed) for fold in stage.training.folds if fold is not None]
    threads = usable_threads(run.record.settings.get("threads") or -1)
    # The stage is let go first, which stops the fits that the pool would wait for after Ctrl-C.
    with ThreadPoolExecutor(threads) as pool, holding(stage):
        by_fold = list(pool.map(predict, jobs))
    predictions: Prediction = stage.validation.gather(by_fold)
    return predictions


def _recipe_of(member: MemberRecord) -> Recipe:
    """A member may have any name, so its model is told by its parameters."""
    for name in registry.named(Role.RERANKER):
        if member.params.keys() <= registry.create(name).get_params().keys():
            settings = Settings.of({"models": [name], "set": {name: member.params}})
            return recipes_for(settings, use_preset=False)[0]
    raise InputError(f"{member.name} is none of this release's models, so it cannot be refitted.")
