"""Spending a time limit: first on the members that should gain most, then on tuning them."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from svdstack.ensemble.members import Prediction
from svdstack.jobs.dispatch import Dispatcher
from svdstack.jobs.job import Result
from svdstack.jobs.recipes import Recipe
from svdstack.storage.records import ranked
from svdstack.tasks.stage import Stage

MARGIN = 1.3
"""A safety factor on a fit's time, for preparing data and for threads that idle at the end."""
PROBING_SHARE = 0.35


class _Option(NamedTuple):
    cost: float
    params: dict[str, Any]


class Budget:
    """Plans a run within its time limit. With no limit, everything is affordable."""

    def __init__(
        self, limit: float | None, started: float, stage: Stage, dispatcher: Dispatcher
    ) -> None:
        self._stage, self._dispatcher = stage, dispatcher
        self.limited = limit is not None
        self.deadline = math.inf
        """When training has to end, to leave time for stacking and writing."""
        if limit is not None:
            held_out, rows = len(stage.validation), stage.training.n_rows
            self.deadline = started + 0.98 * limit - 3 - 4e-6 * held_out - 5e-8 * rows

    def affordable(self, recipes: list[Recipe]) -> list[Recipe]:
        """The members that fit in the time at their defaults, the most promising first."""
        if not self.limited or not recipes:
            return recipes
        probes = {replace(r, cost=_cost_of(fit)): fit for r, fit in self._probe(recipes).items()}
        left = {
            r: probe.predictions for r, probe in probes.items() if probe.predictions is not None
        }
        kept: dict[Recipe, Prediction] = {}
        spare = self._spare()
        while left := {r: p for r, p in left.items() if self._cost(r, {}, r.cost) <= spare}:
            best = self._most_promising(left, list(kept.values()))
            kept[best] = left.pop(best)
            spare -= self._cost(best, {}, best.cost)
        # A submission is owed whatever the limit, if need be from an unfinished model.
        diverged = [r for r, probe in probes.items() if probe.state == "diverged"]
        chosen = list(kept)
        if not chosen and self._stage.is_first:
            chosen = [min(probes, key=lambda r: (r in diverged, r.cost))]
        if dropped := ", ".join(r.name for r in probes if r not in chosen and r not in diverged):
            self._dispatcher.progress.note(f"The time limit leaves no room for {dropped}.")
        return chosen + [recipe for recipe in diverged if recipe not in chosen]

    def tuning_deadline(self, recipes: list[Recipe]) -> float:
        """When tuning has to end, for the best settings so far to be trained in time."""
        if not self.limited:
            return math.inf
        cost = sum(self._options(recipe)[0].cost for recipe in recipes)
        return self.deadline - cost / self._dispatcher.workers.threads

    def trimmed(self, recipes: list[Recipe]) -> list[Recipe]:
        """The recipes without the tuned settings that are too slow for the time that is left."""
        if not self.limited:
            return recipes
        options = {recipe: self._options(recipe) for recipe in recipes}
        cheapest = {r: min(option.cost for option in options[r]) for r in recipes}
        slack = max(0.0, self._spare() - sum(cheapest.values()))
        trimmed = []
        for r in recipes:
            within = [option for option in options[r] if option.cost <= cheapest[r] + slack]
            trimmed.append(replace(r, choices=[option.params for option in within]))
            slack = max(0.0, slack - (within[0].cost - cheapest[r]))
        return trimmed

    def _probe(self, recipes: list[Recipe]) -> dict[Recipe, Result]:
        """Fit fold 0 at the defaults, which is work that the run needs anyway.

        Quick members finish in the first pass. Slow ones only show their cost there, and are
        then probed from the cheapest up, as far as the time allows.
        """
        # Compiling the kernels is in no projection, and must not use up the whole limit.
        deadline = (time.time() + self.deadline) / 2

        def run(members: list[Recipe], allowance: float) -> dict[Recipe, Result]:
            how = {"deadline": deadline, "allowance": allowance}
            jobs = [recipe.job(self._stage, 0, {}, **how) for recipe in members]
            return dict(zip(members, self._dispatcher.run(self._stage, jobs), strict=True))

        share = PROBING_SHARE * self._spare()
        self._dispatcher.progress.stage("Timing the models", len(recipes))
        probes = run(recipes, share / 2 / len(recipes))
        share -= sum(probe.cost for probe in probes.values() if probe.state == "done")
        again = []
        for recipe, probe in sorted(probes.items(), key=lambda entry: entry[1].cost):
            fits = probe.cost <= share and self._cost(recipe, {}, probe.cost) <= self._spare()
            if probe.state == "late" and fits:
                again.append(recipe)
                share -= probe.cost
        if again:
            self._dispatcher.progress.stage("Trying the slower models", len(again))
        return probes | run(again, math.inf)

    def _options(self, recipe: Recipe) -> list[_Option]:
        """What finishing the member would cost with each of its settings, the best first."""
        trials = ranked(recipe.trials, self._stage.metric.info)
        options = [(trial.cost, trial.params) for trial in trials] or [(recipe.cost, {})]
        return [_Option(self._cost(recipe, params, one), params) for one, params in options]

    def _cost(self, recipe: Recipe, params: Mapping[str, Any], one_fit: float) -> float:
        jobs = recipe.jobs(self._stage, params)
        return sum(MARGIN * one_fit for job in jobs if job not in self._dispatcher.cache)

    def _spare(self) -> float:
        """The thread-seconds that are left."""
        return max(0.0, self.deadline - time.time()) * self._dispatcher.workers.threads

    def _most_promising(self, left: dict[Recipe, Prediction], kept: list[Prediction]) -> Recipe:
        """The best member first; after that, the one that adds most to the blend for its cost."""
        gains = {r: self._stage.validation.estimated_gain(left[r], kept) for r in left}
        return max(left, key=lambda r: gains[r] / (max(r.cost, 1e-3) if kept else 1.0))


def _cost_of(probe: Result) -> float:
    return 0.0 if probe.state == "diverged" else probe.cost
