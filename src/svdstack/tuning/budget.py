"""Spending a time limit: first on the members that promise most, then on tuning them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from svdstack.features.ratings import Floats
from svdstack.jobs.candidates import Candidate
from svdstack.jobs.dispatch import Dispatcher
from svdstack.jobs.job import Result
from svdstack.jobs.problem import Problem
from svdstack.metrics.gains import gain
from svdstack.tuning.trials import ranked

MARGIN = 1.3
"""Fits take longer than their epochs: data is laid out first, and threads idle at the end."""
PROBING_SHARE = 0.35


class Budget:
    """Without a limit, the deadline is infinite and everything is affordable."""

    def __init__(
        self, limit: float | None, started: float, problem: Problem, dispatcher: Dispatcher
    ) -> None:
        self._problem, self._dispatcher = problem, dispatcher
        self.limited = limit is not None
        self.deadline = math.inf
        """When training has to end, to leave time for stacking and writing."""
        if limit is not None:
            rows = sum(len(problem.held_out(fold)) for fold in range(problem.n_folds))
            self.deadline = started + 0.98 * limit - 3 - 4e-6 * rows - 5e-8 * len(problem)

    def affordable(
        self, candidates: list[Candidate], say: Callable[[str], None]
    ) -> list[Candidate]:
        """The members that fit in the time at their defaults, the most promising first."""
        if not self.limited:
            return candidates
        probes = self._probe(candidates)
        left = {c: probe.predictions for c, probe in probes.items() if probe.state == "done"}
        kept: dict[Candidate, Floats] = {}
        truth, spare = self._problem.held_out(0).values, self._spare()
        while left := {c: p for c, p in left.items() if self._cost(c, {}, c.cost) <= spare}:
            best = _most_promising(left, list(kept.values()), truth)
            kept[best] = left.pop(best)
            spare -= self._cost(best, {}, best.cost)
        # A submission is owed whatever the limit, if need be from an unfinished model.
        diverged = [c for c, probe in probes.items() if probe.state == "diverged"]
        chosen = list(kept) or [min(candidates, key=lambda c: (c in diverged, c.cost))]
        if dropped := [c.name for c in candidates if c not in chosen and c not in diverged]:
            say(f"The time limit leaves no room for {', '.join(dropped)}.")
        return chosen + [candidate for candidate in diverged if candidate not in chosen]

    def tuning_deadline(self, candidates: list[Candidate]) -> float:
        """When tuning has to end, for the best settings so far to be trained in time."""
        if not self.limited:
            return math.inf
        cost = sum(self._options(candidate)[0][0] for candidate in candidates)
        return self.deadline - cost / self._dispatcher.capacity.threads

    def trim_choices(self, candidates: list[Candidate]) -> None:
        """Pass over tuned settings that have turned out too slow for the time that is left."""
        if not self.limited:
            return
        options = {candidate: self._options(candidate) for candidate in candidates}
        cheapest = {c: min(cost for cost, _ in options[c]) for c in candidates}
        slack = max(0.0, self._spare() - sum(cheapest.values()))
        for c in candidates:
            within = [option for option in options[c] if option[0] <= cheapest[c] + slack]
            c.choices = [params for _, params in within]
            slack = max(0.0, slack - (within[0][0] - cheapest[c]))

    def _probe(self, candidates: list[Candidate]) -> dict[Candidate, Result]:
        """Fit fold 0 at the defaults, which is work that the run needs anyway.

        Quick members finish in the first pass. Slow ones only show their cost there, and are
        then probed from the cheapest up, as far as the time allows.
        """
        # Compiling the kernels is in no projection, and must not use up the whole limit.
        deadline = (time.time() + self.deadline) / 2

        def run(members: list[Candidate], allowance: float) -> dict[Candidate, Result]:
            how = {"deadline": deadline, "allowance": allowance}
            results = self._dispatcher.run([c.job(self._problem, 0, {}, **how) for c in members])
            for candidate, result in zip(members, results, strict=True):
                candidate.cost = result.cost if result.state != "diverged" else 0.0
            return dict(zip(members, results, strict=True))

        share = PROBING_SHARE * self._spare()
        self._dispatcher.progress.stage("Timing the models", len(candidates))
        probes = run(candidates, share / 2 / len(candidates))
        share -= sum(probe.cost for probe in probes.values() if probe.state == "done")
        again = []
        for c in sorted(candidates, key=lambda candidate: candidate.cost):
            fits = c.cost <= share and self._cost(c, {}, c.cost) <= self._spare()
            if probes[c].state == "late" and fits:
                again.append(c)
                share -= c.cost
        if again:
            self._dispatcher.progress.stage("Trying the slower models", len(again))
        return probes | run(again, math.inf)

    def _options(self, candidate: Candidate) -> list[tuple[float, dict[str, Any]]]:
        """What finishing the member would cost with each of its settings, the best first."""
        options = [(trial.cost, trial.params) for trial in ranked(candidate.trials)]
        options = options or [(candidate.cost, {})]
        return [(self._cost(candidate, p, one_fit), p) for one_fit, p in options]

    def _cost(self, candidate: Candidate, params: Mapping[str, Any], one_fit: float) -> float:
        jobs = [candidate.job(self._problem, fold, params) for fold in self._problem.fits]
        return sum(MARGIN * one_fit for job in jobs if job not in self._dispatcher.cache)

    def _spare(self) -> float:
        """The thread-seconds that are left."""
        return max(0.0, self.deadline - time.time()) * self._dispatcher.capacity.threads


def _most_promising(left: dict[Candidate, Floats], kept: list[Floats], truth: Floats) -> Candidate:
    """The best member first; after that, the one that adds most to the blend for its cost."""
    gains = {candidate: gain(left[candidate], kept, truth) for candidate in left}
    return max(left, key=lambda c: gains[c] / (max(c.cost, 1e-3) if kept else 1.0))
