"""The flows as functions, for Python and the command line alike."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from svdstack.atomic import atomic_path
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
from svdstack.storage.outputs import WrittenFiles
from svdstack.storage.paths import holder_of, shortest
from svdstack.storage.records import Run, RunKind, all_runs
from svdstack.storage.workspace import Workspace

if TYPE_CHECKING:
    from svdstack.flows.values import Inputs

Config = str | os.PathLike[str] | None
_DEMO_PINS: dict[str, dict[str, float]] = {
    "svd": {"n_factors": 15},
    "autoencoder": {"n_factors": 15},
    "bayesian": {"n_factors": 15, "n_epochs": 60},
    "boosted": {"learning_rate": 0.15, "n_epochs": 1},
}
"""The demo's parameters for each member whose name holds that word. The last match wins."""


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


def demo(*, progress: Progress | bool = True, **settings: Any) -> tuple[FinishedRun, float | None]:
    """Run a synthetic competition. For ratings, also return the best test RMSE that is possible."""
    given = Settings.of(settings)
    if given.list_length:
        name, roles, pins, write = "shop", ["train", "test"], {}, _write_shop
    else:
        roles = ["train", "test", "sample_submission", *["history"] * _reads_history(given)]
        name, pins, write = "demo", _demo_pins(given), _write_ratings
    folder = given.workspace / "features" / f"svdstack-{name}"
    files = {role: folder / f"{role}.csv" for role in roles}
    own = {"name": "demo", "trials": min(4, given.n_trials), "set": pins}
    checked, noise_floor = Settings.of(own, files, settings), None

    def prepare(journal: Progress) -> Inputs:
        from svdstack.flows import preparing

        nonlocal noise_floor
        with tempfile.TemporaryDirectory() as scratch:
            noise_floor = write(Path(scratch))
            _copy_demo_files(Path(scratch), folder, given)
        journal.note(f"This competition is synthetic. Its files are in {shortest(folder)}.")
        return preparing.prepare("run", checked, journal)

    run = launch("run", checked, progress, prepare, also_read=[folder / "solution.csv"])
    return run, noise_floor


def _write_shop(folder: Path) -> float | None:
    from svdstack.data.synthetic import make_shop, write_tables

    train, test = make_shop()
    write_tables({folder / "train.csv": train, folder / "test.csv": test})
    return None


def _write_ratings(folder: Path) -> float | None:
    from svdstack.data.synthetic import make_demo

    made = make_demo()
    replace(made, test=made.test.assign(rating=made.solution["rating"])).write(folder)
    return made.noise_floor


def _copy_demo_files(made: Path, folder: Path, settings: Settings) -> None:
    """Copy the demo's files into its folder, but not over one that the user has changed."""
    written = WrittenFiles.by_runs(Workspace.at(settings.workspace))
    for source in sorted(made.iterdir()):
        path = folder / source.name
        written.add("demo", path, source)
        if path.exists() and not (settings.force or written.has("demo", path)):
            raise InputError(f"{shortest(path)} is not the demo's own. Replace it with --force.")
        path.unlink(missing_ok=True)  # atomic_path would refuse to replace an input of this run.
        with atomic_path(path) as partial:
            shutil.copyfile(source, partial)


def _reads_history(settings: Settings) -> bool:
    if not settings.models:  # Every preset has a member that does.
        return True
    from svdstack.jobs.foreign import reads_history
    from svdstack.jobs.recipes import recipes_for

    return any(reads_history(recipe.estimator) for recipe in recipes_for(settings, True))


def _demo_pins(settings: Settings) -> dict[str, dict[str, float]]:
    """Pin few factors and epochs, which suit the demo's little data and compile fewer kernels."""
    preset = settings.chosen_preset
    if settings.models:
        return {}
    # Pinning an extra member adds it to the run, so pin only those that would join anyway.
    metric = settings.chosen_metric()
    traits = {"times", "levels to choose"} if metric and metric.submits != "mean" else {"times"}
    extras = [name for name, extra in preset.extras.items() if traits.intersection(extra.when)]
    names = [*preset.members, *extras]
    return {name: pins for name in names for word, pins in _DEMO_PINS.items() if word in name}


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
