"""Optuna studies in SQLite, written so that a kill or a resume changes no trial."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import optuna
import sqlalchemy
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from svdstack.atomic import atomic_path
from svdstack.errors import InputError
from svdstack.metrics.metric import MetricInfo
from svdstack.models.parameters import Choice, Integers, Range
from svdstack.services.sqlite_files import migrate_copy, sqlite_uri
from svdstack.storage.records import MemberRecord, Trial
from svdstack.storage.workspace import Workspace

BATCH = 4
"""Trials are drawn and pruned knowing only earlier batches, so any number of threads agrees."""
SECONDS_FOR_A_LOCK = 10.0
_log = logging.getLogger("svdstack")
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}


@contextmanager
def hushed() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


@contextmanager
def open_storage(workspace: Workspace) -> Iterator[RDBStorage]:
    """The workspace's studies, with Optuna's log lines off meanwhile."""
    path = workspace.mlruns / "optuna.db"
    if not path.exists():
        with atomic_path(path) as partial:
            RDBStorage(sqlite_uri(partial)).engine.dispose()
    with _explained(path, sqlalchemy.exc.DatabaseError, StorageInternalError):
        storage = _current(path)
    try:
        with hushed(), _explained(path, StorageInternalError):
            yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _storage(path: Path, **options: Any) -> RDBStorage:
    waiting = {"connect_args": {"timeout": SECONDS_FOR_A_LOCK}}
    return RDBStorage(sqlite_uri(path), engine_kwargs=waiting, **options)


def _current(path: Path) -> RDBStorage:
    """The storage, migrated first if an older Optuna wrote it."""
    with suppress(RuntimeError):  # Optuna's word for another schema
        return _storage(path)

    def upgrade(copy: Path) -> None:
        storage = _storage(copy, skip_compatibility_check=True, skip_table_creation=True)
        try:
            if storage.get_current_version() not in storage.get_all_versions():
                raise InputError(f"A newer Optuna wrote {path}. Upgrade Optuna to use it.")
            storage.upgrade()
        finally:
            storage.engine.dispose()

    kept = migrate_copy(path, upgrade)
    _log.warning(f"{path} was migrated for this version of Optuna. The old one is {kept.name}.")
    return _storage(path)


@contextmanager
def _explained(path: Path, *kinds: type[Exception]) -> Iterator[None]:
    """Tell a lock from damage. Other trouble, such as a full disk, is raised as it is."""
    try:
        yield
    except kinds as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, sqlite3.Error):
            cause = cause.__cause__
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise InputError(
                f"Another program has locked {path}. Close that program, and give the same "
                "command again: the studies and the finished fits are kept."
            ) from error
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise InputError(
                f"{path} is damaged. Move it aside to start new studies; cached fits are still "
                "reused."
            ) from error
        raise


def copies(workspace: Workspace, members: Iterable[MemberRecord]) -> dict[str, optuna.Study]:
    """In-memory copies of the members' studies, so that no edit reaches later runs."""
    found = {}
    with open_storage(workspace) as storage:
        for member in members:
            try:
                stored = optuna.load_study(study_name=member.study, storage=storage)
            except KeyError:
                raise InputError(f"The study of {member.name} is gone. Run again.") from None
            copy = optuna.create_study(study_name=member.study, direction=stored.direction)
            copy.add_trials(stored.get_trials(deepcopy=False)[: member.trials])
            for name, value in stored.user_attrs.items():
                copy.set_user_attr(name, value)
            found[member.name] = copy
    return found


class Study:
    """A member's study. Only finished trials are stored, in order, so none needs repair."""

    def __init__(
        self,
        storage: RDBStorage,
        name: str,
        space: Mapping[str, Range],
        seed: int,
        info: MetricInfo,
    ) -> None:
        self.name = name
        self._seed = seed
        self._space = {param: _distribution(values) for param, values in sorted(space.items())}
        self._direction = direction_of(info)
        self._stored = optuna.create_study(
            storage=storage, study_name=name, direction=self._direction, load_if_exists=True
        )
        self.trials = [_thaw(trial) for trial in self._stored.get_trials(deepcopy=False)]

    def describe(self, facts: Mapping[str, object]) -> None:
        """Attach facts to the study for people who browse the database: its name is a hash."""
        for name in facts.keys() - self._stored.user_attrs.keys():
            self._stored.set_user_attr(name, facts[name])

    @property
    def earlier_batches(self) -> list[Trial]:
        return self.trials[: len(self.trials) // BATCH * BATCH]

    def propose(self, defaults: Mapping[str, Any], total: int) -> list[dict[str, Any]]:
        """The settings for what is left of the present batch, up to `total` trials in all."""
        earlier = self.earlier_batches
        seed = (self._seed * 100_003 + len(earlier)) % 2**32
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=BATCH - 1)
        scratch = optuna.create_study(sampler=sampler, direction=self._direction)
        # A trial that lacks a parameter would hide that parameter from the joint model.
        scratch.add_trials(
            self._freeze(trial, for_sampler=True)
            for trial in earlier
            if trial.params.keys() == self._space.keys()
        )
        batch = [scratch.ask(self._space).params for _ in range(BATCH)]
        if not earlier:
            batch[0] = self._nearest(defaults)
        return batch[len(self.trials) - len(earlier) : total - len(earlier)]

    def add(self, trial: Trial) -> None:
        self._stored.add_trial(self._freeze(trial))
        self.trials.append(trial)

    def _nearest(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults, moved into the space where the user's ranges leave them out."""
        nearest = {}
        for param, values in self._space.items():
            default = defaults.get(param)
            if isinstance(values, CategoricalDistribution):
                nearest[param] = default if default in values.choices else values.choices[0]
            elif isinstance(default, int | float):
                nearest[param] = _closest(default, values)
        return nearest

    def _freeze(self, trial: Trial, for_sampler: bool = False) -> FrozenTrial:
        state, value = _STATES[trial.state], trial.score
        if for_sampler and trial.state == "failed":
            # The sampler ignores failures, and would go back to where training diverged.
            state, value = TrialState.PRUNED, None
        return optuna.trial.create_trial(
            state=state,
            value=value,
            params=trial.params,
            distributions={param: self._space[param] for param in trial.params},
            intermediate_values={} if for_sampler else dict(trial.curve),
            user_attrs={"seconds": trial.seconds, "cost": trial.cost},
        )


def direction_of(info: MetricInfo) -> Literal["maximize", "minimize"]:
    return "maximize" if info.higher_is_better else "minimize"


def _thaw(trial: FrozenTrial) -> Trial:
    state: Any = next((name for name, known in _STATES.items() if known == trial.state), "failed")
    return Trial(
        trial.number,
        trial.params,
        state,
        trial.value,
        sorted(trial.intermediate_values.items()),
        trial.user_attrs.get("seconds", 0.0),
        trial.user_attrs.get("cost", 0.0),
    )


def _closest(value: float, span: Any) -> Any:
    if span.step:
        value = span.low + round((value - span.low) / span.step) * span.step
    return min(max(value, span.low), span.high)


def _distribution(values: Range) -> BaseDistribution:
    if isinstance(values, Choice):
        return CategoricalDistribution(values.options)
    if isinstance(values, Integers):
        return IntDistribution(values.low, values.high, log=values.log, step=values.step)
    return FloatDistribution(values.low, values.high, log=values.log, step=values.step)
