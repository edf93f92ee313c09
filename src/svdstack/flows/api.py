"""The flows as functions, for Python and the command line alike."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from svdstack.errors import InputError
from svdstack.flows.launch import launch
from svdstack.jobs.progress import Progress
from svdstack.results.runs import FinishedRun
from svdstack.settings.settings import (
    BLEND_SETTINGS,
    INPUTS,
    RUN_SETTINGS,
    Settings,
    check_known,
    with_keywords,
)
from svdstack.settings.toml_file import read_config
from svdstack.storage.paths import holder_of
from svdstack.storage.records import Run, RunKind, all_runs
from svdstack.storage.workspace import Workspace

if TYPE_CHECKING:
    from svdstack.flows.values import Inputs

Config = str | os.PathLike[str] | None


@with_keywords(RUN_SETTINGS)
def run(config: Config = None, *, progress: Progress | bool = True, **settings: Any) -> FinishedRun:
    """Tune, predict out of fold, blend and submit.

    The keywords are the flags of `svdstack run`, and win over those in the file `config`. Data
    may be paths or DataFrames, and `models` may hold Members. A notebook shows live progress,
    unless `progress=False`.
    """
    return _launch("run", _settings(config, settings), progress, config)


@with_keywords(RUN_SETTINGS)
def tune(
    config: Config = None, *, progress: Progress | bool = True, **settings: Any
) -> FinishedRun:
    """Only tune the models, as `run` would. A later `run` reuses the trials."""
    checked = _settings(config, settings)
    if not checked.n_trials:
        raise InputError("There are no trials to run. Give --trials N, or a preset that tunes.")
    return _launch("tune", checked, progress, config)


@with_keywords(BLEND_SETTINGS)
def blend(
    *runs: Run | str | Iterable[Run | str],
    members: Mapping[str, tuple[Any, Any]] | None = None,
    trust_members: bool = False,
    progress: Progress | bool = True,
    **keywords: Any,
) -> FinishedRun:
    """Stack the stored members of these runs, or of all that share the latest one's folds.

    `members` maps a name to another tool's out-of-fold and test predictions, as paths or
    DataFrames of user, item and rating. For interactions they are lists, or the frames of
    `run.candidates()` with a column `score`. `models` picks among the stored members, and `metric`
    is by default the first run's. Predictions that look in-sample are refused, unless
    `trust_members` is true.
    """
    check_known(keywords, BLEND_SETTINGS)
    listed = [r for given in runs for r in ([given] if isinstance(given, Run | str) else given)]
    home = next((r.workspace.root for r in listed if isinstance(r, Run)), None)
    settings = Settings.of({"workspace": home}, keywords)
    outside = [(member, *files) for member, files in (members or {}).items()]
    files = [file for _, *pair in outside for file in pair if isinstance(file, str | os.PathLike)]
    also_read = [
        *(Path(file).expanduser() for file in files),
        *_inputs_of_stored_runs(settings.workspace),
    ]

    def prepare(journal: Progress) -> Inputs:
        from svdstack.flows.gathering import gather

        home = Workspace.at(settings.workspace)
        return gather(home, settings, listed, outside, journal, trust_members)

    return launch("blend", settings, progress, prepare, also_read)


def train(
    model: str, params: Mapping[str, Any], *, progress: Progress | bool = True, **settings: Any
) -> FinishedRun:
    """Fit one model with these parameters. With `folds`, also store it as a member for `blend`."""
    alone = {"models": [model], "trials": 0, "set": {model: params} if params else None}
    keep = {"save_model": settings.get("save") is not None}
    return _launch("train", Settings.of(settings, alone, keep), progress)


def _settings(config: Config, keywords: Mapping[str, Any]) -> Settings:
    if config is None:
        return Settings.of(keywords)
    if not isinstance(config, str | os.PathLike):
        raise InputError("The first argument is a competition.toml. Give the ratings as train=.")
    path = Path(config).expanduser()
    written = read_config(path)
    try:
        Settings.of(written)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Settings.of(written, keywords)


def _inputs_of_stored_runs(workspace: Path) -> list[Path]:
    """The data and model files of the workspace's runs, which a blend must not overwrite."""
    paths: list[Path] = []
    for run in all_runs(Workspace.at(workspace)):
        for given in filter(None, map(run.record.settings.get, INPUTS)):
            paths += map(Path, given if isinstance(given, list) else [given])
        paths += filter(None, [run.model_file])
    return [path for path in dict.fromkeys(paths) if holder_of(path).exists()]


def _launch(
    kind: RunKind, settings: Settings, progress: Progress | bool, config: Config = None
) -> FinishedRun:
    def prepare(journal: Progress) -> Inputs:
        from svdstack.flows import preparing

        return preparing.prepare(kind, settings, journal)

    also_read = [] if config is None else [Path(config).expanduser()]
    return launch(kind, settings, progress, prepare, also_read)
