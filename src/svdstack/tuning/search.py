"""Tuning every member with Optuna, in rounds: one batch of trials for each member at a time."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from svdstack.fingerprints import digest
from svdstack.jobs.dispatch import Dispatcher
from svdstack.jobs.foreign import params_of
from svdstack.jobs.job import Result, pruned_at, pruning_thresholds
from svdstack.jobs.recipes import Recipe
from svdstack.storage.records import Trial, ranked
from svdstack.storage.workspace import Workspace
from svdstack.tasks.stage import Stage
from svdstack.tuning.studies import Study, open_storage


@dataclass(frozen=True)
class Search:
    stage: Stage
    share: float
    """The share of all the ratings that the stage has."""
    total: int
    """The number of trials for each member."""
    seed: int
    dispatcher: Dispatcher
    on_trial: Callable[[str, Trial], None]
    """Called with the member's name and each new trial."""
    about: Mapping[str, object]
    """A description of the data, which is stored with each study."""

    def run(
        self,
        recipes: Sequence[Recipe],
        workspace: Workspace,
        deadline: Callable[[list[Recipe]], float],
    ) -> list[Recipe]:
        """The recipes with their trials. `deadline` is called on them before each round."""
        progress = self.dispatcher.progress
        with open_storage(workspace) as storage:
            studies = {r: self._study(storage, r) for r in recipes if r.space}

            def so_far() -> list[Recipe]:
                return [self._tuned(r, studies[r]) if r in studies else r for r in recipes]

            left = sum(max(0, self.total - len(study.trials)) for study in studies.values())
            progress.stage("Tuning", left * len(self.stage.validation.trial_folds))
            while unfinished := {r: s for r, s in studies.items() if len(s.trials) < self.total}:
                end = deadline(so_far())
                if time.time() >= end or not self._round(unfinished, end):
                    progress.note("The time limit ended the tuning early.")
                    break
            return so_far()

    def _study(self, storage: Any, recipe: Recipe) -> Study:
        metric, space = self.stage.metric, sorted(recipe.space.items())
        key = digest(self.stage.digest(0), recipe.identity({}), space, self.seed, *metric.key)
        study = Study(storage, f"{recipe.name}-{key[:12]}", recipe.space, self.seed, metric.info)
        study.describe(
            {"model": recipe.name, "metric": metric.name, "seed": self.seed, **self.about}
        )
        return study

    def _tuned(self, recipe: Recipe, study: Study) -> Recipe:
        trials = study.trials[: self.total]
        choices = [trial.params for trial in ranked(trials, self.stage.metric.info)]
        return replace(recipe, study=study.name, trials=trials, choices=choices or [{}])

    def _round(self, studies: dict[Recipe, Study], deadline: float) -> bool:
        """Run and record each study's next batch. False if the deadline came first."""
        stage, info, run = self.stage, self.stage.metric.info, self.dispatcher.run
        thresholds = {
            r: pruning_thresholds(study.earlier_batches, info) for r, study in studies.items()
        }
        proposals = [
            (recipe, params)
            for recipe, study in studies.items()
            for params in study.propose(params_of(recipe.estimator, deep=True), self.total)
        ]
        firsts = run(
            stage,
            [
                r.job(stage, 0, params, thresholds=thresholds[r], deadline=deadline)
                for r, params in proposals
            ],
        )
        for (recipe, _), first in zip(proposals, firsts, strict=True):
            # Judged here as well, so that a whole fit from the cache fares as a fresh one would.
            if points := pruned_at(first.curve, thresholds[recipe], info):
                first.state, first.curve = "pruned", first.curve[:points]

        more_folds = self.stage.validation.trial_folds[1:]
        further = [
            [recipe.job(stage, fold, params, deadline=deadline) for fold in more_folds]
            if first.state == "done"
            else []
            for (recipe, params), first in zip(proposals, firsts, strict=True)
        ]
        self.dispatcher.progress.advance(len(more_folds) * further.count([]))
        results = iter(run(stage, [job for jobs in further for job in jobs]))

        late: set[Recipe] = set()
        for (recipe, params), first, jobs in zip(proposals, firsts, further, strict=True):
            fits = [first, *(next(results) for _ in jobs)]
            if any(fit.state == "late" for fit in fits):
                late.add(recipe)
            if recipe not in late:  # A study has no gaps.
                study = studies[recipe]
                study.add(self._trial(len(study.trials), params, fits))
                self.on_trial(recipe.name, study.trials[-1])
        return not late

    def _trial(self, number: int, params: dict[str, Any], fits: list[Result]) -> Trial:
        first, seconds = fits[0], sum(fit.seconds for fit in fits)
        if first.state == "pruned":
            _, last_score = first.curve[-1]
            return Trial(number, params, "pruned", last_score, first.curve, seconds)
        if any(fit.state == "diverged" for fit in fits):
            return Trial(number, params, "failed", None, first.curve, seconds)
        score = self.stage.validation.score_trial([fit.predictions for fit in fits])
        if not np.isfinite(score):
            return Trial(number, params, "failed", None, [], seconds)
        cost = first.cost / self.share
        return Trial(number, params, "complete", score, first.curve, seconds, cost)
