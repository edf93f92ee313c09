"""What the steps of a flow hand to each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from svdstack.ensemble.class_probabilities import ClassProbabilities
from svdstack.ensemble.members import Scorer
from svdstack.ensemble.stacker import Stacker
from svdstack.io.competition import Competition
from svdstack.jobs.posing import pose
from svdstack.jobs.problem import Problem
from svdstack.jobs.recipes import Recipe
from svdstack.metrics.decision_rules import Decision
from svdstack.metrics.metric import Metric
from svdstack.settings.settings import Settings
from svdstack.splitting.folds import Folds
from svdstack.storage.predictions import Predictions
from svdstack.storage.records import MemberRecord, Trial


@dataclass(frozen=True, eq=False)
class CrossValidated:
    """A member that is ready to be blended."""

    record: MemberRecord
    predictions: Predictions
    fitted: Scorer | None = None
    trials: Sequence[Trial] = ()
    tuned: dict[str, Any] = field(default_factory=dict)
    """The parameters that those trials chose."""


@dataclass(frozen=True, eq=False)
class Stacked:
    """Members with their weights, and what they predict together. One alone has no stacker."""

    members: Sequence[CrossValidated]
    stacker: Stacker | None
    predictions: Predictions
    tried: dict[str, float] = field(default_factory=dict)
    """The score of each kind of stacker."""


@dataclass(frozen=True, eq=False)
class Final:
    """A blend, and what is submitted for it."""

    stacked: Stacked
    decision: Decision
    probabilities: ClassProbabilities | None
    """If the decision needs them."""
    submitted: Predictions


class Inputs:
    """What was read and checked before the flow began."""

    # With slots and no dataclass fields, Prefect neither searches it nor sends it to its API.
    __slots__ = (
        "competition",
        "fits_at_once",
        "folds",
        "members",
        "metric",
        "recipes",
        "rounded",
        "used",
    )

    def __init__(
        self,
        competition: Competition,
        metric: Metric,
        rounded: bool,
        folds: Folds | None,
        used: dict[str, Any],
        *,
        recipes: Sequence[Recipe] = (),
        members: Sequence[CrossValidated] = (),
        fits_at_once: int = 1,
    ) -> None:
        self.competition, self.metric, self.rounded = competition, metric, rounded
        self.folds = folds
        """If a file or an earlier run says what they are."""
        self.used = used
        """The settings for the record, with what was decided for the user spelt out."""
        self.recipes, self.members = list(recipes), list(members)
        """What is to be trained, and what needs no training."""
        self.fits_at_once = fits_at_once

    def problem(self, folds: Folds | None) -> Problem:
        return pose(self.competition, folds, self.metric, self.rounded)

    def tiers(self, settings: Settings) -> list[tuple[list[Recipe], Settings]]:
        """The recipes in the order in which they need each other.

        Each tier comes with its settings, since it must leave the next some of a time limit.
        """
        tiers = [[r for r in self.recipes if r.tier == n] for n in range(3)]
        *lower, last = filter(None, tiers)
        limit, allowed = settings.time_limit, []
        for n in range(len(lower)):
            share = 0.75 ** (len(lower) - n)
            allowed.append(settings.model_copy(update={"time_limit": limit and limit * share}))
        return [*zip(lower, allowed, strict=True), (last, settings)]
