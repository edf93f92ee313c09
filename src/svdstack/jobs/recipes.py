"""From the settings to the members that a run will try, and the jobs that train them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from sklearn.base import clone

from svdstack.data.interactions import Dataset
from svdstack.ensemble.members import Role
from svdstack.errors import InputError, did_you_mean
from svdstack.fingerprints import digest, fingerprint
from svdstack.jobs.foreign import is_ours, params_of, role_of
from svdstack.jobs.job import Job
from svdstack.metrics.metric import RMSE, MetricInfo
from svdstack.models import registry
from svdstack.models.estimator import DefaultSeed
from svdstack.models.parameters import Choice, Integers, Range, Uniform
from svdstack.settings.members import Extra, Member, Span, Trait, parse_ranges
from svdstack.settings.settings import Settings
from svdstack.storage.records import MemberRecord, Trial, ranked
from svdstack.tasks.stage import Stage
from svdstack.tasks.task import Task

_NOT_SETTINGS = {"n_jobs"}  # These change no prediction.


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to train a member: checked, with its settings in place, and later with its trials."""

    name: str
    place: int
    """The member's position among the run's members."""
    estimator: Any
    code: object
    """What stands for the estimator's code in a key."""
    pinned: set[str]
    by_user: bool
    """Whether the user chose any of its parameters."""
    space: dict[str, Range]
    seeds: Sequence[dict[str, int]] = ({},)
    """For each of the fits that are averaged, the seeds to change."""
    with_context: bool = False
    when: tuple[Trait, ...] = ()
    """If not empty, the member is used only where the competition has one of these traits."""
    named: bool = False
    """Whether the user named it, in --models or in its settings, so that it is never left out."""
    study: str | None = None
    trials: Sequence[Trial] = ()
    choices: Sequence[dict[str, Any]] = ({},)
    """Tuned parameters to train with: the best first, then what to fall back on."""
    cost: float = 0.0
    """Thread-seconds for one fit at its defaults. Only a time limit measures it."""

    @property
    def role(self) -> Role:
        return role_of(self.estimator)

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"{self.name} cannot be used: {reason}. Leave it out of --models and of --set."
        )

    def preferring(self, params: Mapping[str, Any]) -> Recipe:
        """A copy with these parameter values, except for parameters that are pinned."""
        free = {name: value for name, value in params.items() if name not in self.pinned}
        return replace(self, estimator=_with(self.estimator, free))

    def pinning(self, params: Mapping[str, Any]) -> Recipe:
        """`preferring`, with these parameters then pinned so that no search changes them."""
        return replace(self.preferring(params), pinned={*self.pinned, *params})

    def untuned(self) -> Recipe:
        return replace(self, pinned=set(params_of(self.estimator)), space={})

    def params(self, tuned: Mapping[str, Any]) -> dict[str, Any]:
        """All its parameters as plain values, with the tuned ones in place."""
        params = params_of(self.estimator) | dict(tuned)
        return {name: _plain(value) for name, value in params.items() if name not in _NOT_SETTINGS}

    def identity(self, tuned: Mapping[str, Any]) -> str:
        settings = self.params(tuned) if is_ours(self.estimator) else dict(tuned)
        # 1 and 1.0 train the same model.
        numbers = {name: float(value) for name, value in settings.items() if type(value) is int}
        return digest(self.code, settings | numbers)

    def record(self, info: MetricInfo) -> MemberRecord:
        """What is known of the member from its tuning alone."""
        best = next(iter(ranked(self.trials, info)), None)
        first = self.trials[0] if best and self.trials[0].state == "complete" else None
        return MemberRecord(
            name=self.name,
            params=self.params(self.choices[0]),
            cv_score=best.score if best else None,
            cv_rmse=best.score if best and info == RMSE.info else None,
            curve=best.curve if best else [],
            study=self.study,
            trials=len(self.trials),
            tuning_gain=info.gain(first.score, best.score) if first and best else None,
            tuning_seconds=sum(trial.seconds for trial in self.trials),
        )

    def job(self, stage: Stage, fold: int | None, tuned: Mapping[str, Any], **how: Any) -> Job:
        key, ours = [stage.digest(fold), self.identity(tuned)], is_ours(self.estimator)
        if ours and self.params(tuned).get("early_stopping"):
            key += stage.fit_metric.key
        if not ours and fold is None:  # Its refit predicts the test rows.
            key.append(stage.training.split.competition.test_and_context_digest)
            if self.role is Role.RETRIEVER:  # The test's lists are as deep as the held-out ones.
                key.append(stage.validation.digest)
        label = f"{self.name}, {'all ratings' if fold is None else f'fold {fold}'}"
        estimator = _with(self.estimator, tuned)
        return Job(digest(*key), label, stage.token, estimator, fold, self.with_context, **how)

    def jobs(self, stage: Stage, tuned: Mapping[str, Any], **how: Any) -> list[Job]:
        """For each seed in turn, every fold and then the refit."""
        return [
            self.job(stage, fold, {**tuned, **seed}, **how)
            for seed in self.seeds
            for fold in stage.training.folds
        ]


def recipes_for(settings: Settings, use_preset: bool) -> list[Recipe]:
    """Checks every name and parameter. Needs no data, so that mistakes show at once."""
    preset = settings.chosen_preset
    wanted = settings.models or [*preset.members, *preset.extras]
    names = [member if isinstance(member, str) else member.name for member in wanted]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"The model {repeated[0]} is given twice.")
    recipes = [_recipe(n, member, settings, use_preset) for n, member in enumerate(wanted)]
    for name in [*settings.set, *settings.search]:
        if name not in names:
            raise InputError(
                f"There are settings for {name!r}, which is not among this run's models "
                f"({', '.join(names)}).{did_you_mean(name, names)}"
            )
    return recipes


def applicable(recipes: list[Recipe], task: Task, skip: Callable[[str], None]) -> list[Recipe]:
    """The recipes that suit this task, with their search spaces. An unfit named one raises."""
    kept, data = [], {role: task.training_data(role) for role in Role}
    reasons: dict[str, list[str]] = {}

    def skipped() -> list[str]:
        return [
            f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} skipped: {reason}."
            for reason, names in reasons.items()
        ]

    for recipe in recipes:
        if recipe.when and not task.traits.intersection(recipe.when):
            continue
        if reason := _why_not(recipe, task, data[recipe.role]):
            if recipe.named:
                raise recipe.refusal(reason)
            reasons.setdefault(reason, []).append(recipe.name)
            continue
        is_our_retriever = recipe.role is Role.RETRIEVER and is_ours(recipe.estimator)
        if is_our_retriever and task.competition.timing != "mixed":
            recipe = recipe.preferring(recipe.estimator.for_later_rows(data[recipe.role]))
        if task.has_retrievers and recipe.role is not Role.RETRIEVER:
            recipe = replace(recipe, space={})  # Its rows will depend on the retrievers' tuning.
        elif is_ours(recipe.estimator):
            own = recipe.estimator.search_space(data[recipe.role]).items()
            free = {name: values for name, values in own if name not in recipe.pinned}
            recipe = replace(recipe, space=free | recipe.space)
        kept.append(recipe)
    if not kept:
        raise InputError(" ".join(["There is no model to train.", *skipped()]))
    if task.has_retrievers and not any(recipe.role is Role.RETRIEVER for recipe in kept):
        names = ", ".join(registry.named(Role.RETRIEVER))
        raise InputError(" ".join([f"Interactions need one of these models: {names}.", *skipped()]))
    for line in skipped():
        skip(line)
    return kept


def _why_not(recipe: Recipe, task: Task, data: Dataset) -> str | None:
    if recipe.role in task.unusable or not is_ours(recipe.estimator):
        return task.unusable.get(recipe.role)
    if getattr(recipe.estimator, "proposes_only_seen", False) and "repeats" not in task.traits:
        return "it proposes only seen items, which are barred without --allow-seen"
    if recipe.role is Role.RETRIEVER and not recipe.estimator.reads_side_features:
        if task.competition.allows_only_new_items:
            return "all the candidates are new items, which only side tables describe"
        if task.competition.orders_only_for_new_users and recipe.estimator.needs_history:
            return "no user who has candidates has a history"
    return cast(str | None, recipe.estimator.why_not(data))


def largest(recipe: Recipe) -> Any:
    """The recipe's estimator with each count, such as `n_factors`, at the top of its range."""
    counts = {name: r.high for name, r in recipe.space.items() if isinstance(r, Integers)}
    for name, r in recipe.space.items():
        if isinstance(r, Choice) and all(type(option) is int for option in r.options):
            counts[name] = max(map(int, r.options))
    return _with(recipe.estimator, counts)


def _recipe(place: int, member: str | Member, settings: Settings, use_preset: bool) -> Recipe:
    if isinstance(member, str):
        name, estimator = member, registry.create(member)
        extra = settings.chosen_preset.extras.get(name, Extra(()))
        preset = dict(settings.chosen_preset.members.get(name, extra.pins)) if use_preset else {}
        chosen, ranges, when = set[str](), None, extra.when
    else:
        name, estimator = member.name, clone(member.estimator, safe=False)
        preset, chosen, ranges, when = {}, _changed_from_defaults(estimator), member.ranges(), ()
    if getattr(estimator, "role", None) is Role.RETRIEVER is not role_of(estimator):
        raise InputError(
            f"{name}: no subclass of svdstack's retrievers can be a member. Write a class with "
            "fit(interactions) and retrieve(user, history, n), which may call one."
        )
    pins = settings.set.get(name, {})
    search = {**(ranges or {}), **parse_ranges(name, settings.search.get(name, {}))}
    known = params_of(estimator, deep=True)
    _check_names(name, [*pins, *search], known)

    seeds = [param for param in known if param.split("__")[-1] == "random_state"]
    unset = [p for p in seeds if isinstance(known[p], DefaultSeed | None)]
    estimator = _with(estimator, dict.fromkeys(unset, settings.seed) | preset | pins)
    _check_values(name, estimator)
    space = {
        param: _range(name, estimator, param, values)
        for param, values in search.items()
        if param not in pins
    }
    # A Member's own search space replaces the model's. Ranges in the settings add to it.
    pinned = set(known) if ranges is not None else {*preset, *chosen, *pins}
    kind, asks = type(estimator), isinstance(member, Member) and member.context
    code = (kind.__name__, kind.version) if is_ours(estimator) else fingerprint((estimator, asks))
    by_user = bool(chosen or pins)
    varies = not is_ours(estimator) or estimator.uses_seed
    averaged = _further_seeds(estimator, seeds, (varies and settings.seeds) or 1)
    named = bool(settings.models or pins or search)
    when = () if named else when
    return Recipe(name, place, estimator, code, pinned, by_user, space, averaged, asks, when, named)


def _further_seeds(estimator: Any, params: list[str], count: int) -> list[dict[str, int]]:
    """Each fit's seeds. They count up from the estimator's, so runs with near seeds share fits."""
    own = params_of(estimator, deep=True)
    numbers = [param for param in params if isinstance(own[param], int | np.integer)]
    return [
        {},
        *({p: (int(own[p]) + n) % 2**32 for p in numbers} for n in range(1, count) if numbers),
    ]


def _changed_from_defaults(estimator: Any) -> set[str]:
    if not is_ours(estimator):
        return set()
    fields = dataclasses.fields(estimator)
    return {field.name for field in fields if getattr(estimator, field.name) != field.default}


def _range(name: str, estimator: Any, param: str, values: Span | list[Any]) -> Range:
    for value in (values.low, values.high) if isinstance(values, Span) else values:
        _check_values(name, _with(estimator, {param: value}))
    if not isinstance(values, Span):
        return Choice(tuple(values))
    real = isinstance(params_of(estimator, deep=True)[param], float)
    low, high, step = values.low, values.high, values.step or 1
    if isinstance(low, int) and isinstance(high, int) and isinstance(step, int) and not real:
        return Integers(low, high, values.log, step)
    return Uniform(float(low), float(high), values.log, values.step and float(values.step))


def _check_names(name: str, params: Iterable[str], known: Mapping[str, Any]) -> None:
    for param in params:
        if param not in known:
            raise InputError(
                f"{name} has no parameter {param!r}.{did_you_mean(param, known)} "
                f"It has: {', '.join(known) or 'none'}."
            )


def _check_values(name: str, estimator: Any) -> None:
    if is_ours(estimator):
        try:
            estimator.check_params()
        except InputError as error:
            kind = type(estimator).__name__
            raise InputError(f"{name}: {str(error).removeprefix(f'{kind}: ')}") from None


def _with(estimator: Any, params: Mapping[str, Any]) -> Any:
    return clone(estimator).set_params(**params) if params else estimator


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float | None) else repr(value)
