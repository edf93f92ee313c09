"""What the steps of a flow hand to each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from svdstack.arrays import Submitted
from svdstack.data.stored import stored
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.members import Fitted, Prediction, Role
from svdstack.ensemble.stacker import RidgeStacker
from svdstack.jobs.foreign import ForeignScorer
from svdstack.jobs.recipes import Recipe
from svdstack.settings.settings import Settings
from svdstack.splitting.folds import Folds
from svdstack.storage.records import MemberRecord, Trial
from svdstack.tasks.task import Task
from svdstack.tasks.test_set import TestResults


@dataclass(frozen=True, eq=False)
class CrossValidated:
    """A member that is ready to be stacked."""

    record: MemberRecord
    out_of_fold: Prediction
    fitted: Fitted | None = None
    """The member's model, refitted on all the rows."""
    test: Prediction | None = None
    """Its predictions for the test, if they were made elsewhere."""
    key: str | None = None
    """The cache key of its predictions, or None if they are not reproducible."""
    trials: Sequence[Trial] = ()
    tuned: dict[str, Any] = field(default_factory=dict)
    """The parameters that tuning chose."""


def out_of_fold(members: Sequence[CrossValidated]) -> dict[str, Prediction]:
    return {member.record.name: member.out_of_fold for member in members}


@dataclass(frozen=True, eq=False)
class Stacked:
    """Members with their weights, and what they predict together. One alone has no stacker."""

    members: Sequence[CrossValidated]
    stacker: RidgeStacker | None
    out_of_fold: Prediction

    def ensemble(self, task: Task) -> Ensemble:
        members = {one.record.name: one.fitted or Fitted() for one in self.members}
        trees = [one.record for one in self.members if one.record.inputs]
        model = task.ensemble(members, {t.name: tuple(t.inputs) for t in trees}, self.stacker)
        renamed = {t.name: tuple(t.inputs_in_training) for t in trees if t.inputs_in_training}
        return replace(model, inputs_in_training=renamed)

    @property
    def ready_made(self) -> dict[str, Prediction]:
        return {one.record.name: one.test for one in self.members if one.test is not None}

    @property
    def can_be_saved(self) -> bool:
        return all(member.fitted for member in self.members) and not self.asks_foreign_models

    @property
    def asks_foreign_models(self) -> bool:
        """Whether a user's own regressor is among the fitted members, under any of its seeds."""
        fits = (getattr(member.fitted, "parts", [member.fitted]) for member in self.members)
        return any(isinstance(seeds[0], ForeignScorer) for seeds in fits)


@dataclass(frozen=True, eq=False)
class Final:
    """The ensemble, and what it would submit for the held-out rows."""

    stacked: Stacked
    model: Ensemble
    submitted: Submitted


@stored("Tested")
@dataclass(frozen=True, eq=False)
class Tested:
    results: TestResults
    files: dict[str, str]
    """Where in the workspace each member's predictions are stored, if there are folds."""


class Inputs:
    """What was read and checked before the flow began."""

    # With slots and no dataclass fields, Prefect neither searches it nor sends it to its API.
    __slots__ = ("fits_at_once", "folds", "members", "recipes", "task", "used")

    def __init__(
        self,
        task: Task,
        folds: Folds | None,
        used: dict[str, Any],
        *,
        recipes: Sequence[Recipe] = (),
        members: Sequence[CrossValidated] = (),
        fits_at_once: int = 1,
    ) -> None:
        self.task = task
        self.folds = folds
        """The folds, if a file or an earlier run gave them."""
        self.used = used
        """The settings for the record, with what was decided for the user spelt out."""
        self.recipes, self.members = list(recipes), list(members)
        """What is to be trained, and what needs no training."""
        self.fits_at_once = fits_at_once

    @property
    def roles(self) -> list[Role]:
        """The recipes' roles, in the order in which they are trained."""
        return [role for role in Role if any(recipe.role is role for recipe in self.recipes)]

    def of_role(self, role: Role, settings: Settings) -> tuple[list[Recipe], Settings]:
        """A role's recipes, and settings that leave later roles their part of any time limit."""
        n_later, limit = len(self.roles) - 1 - self.roles.index(role), settings.time_limit
        if limit:  # The test is predicted after all the training.
            limit -= min(limit / 3, self.task.test.seconds / settings.n_threads)
        allowed = settings.model_copy(update={"time_limit": limit and limit * 0.75**n_later})
        return [recipe for recipe in self.recipes if recipe.role is role], allowed
