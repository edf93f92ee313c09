"""The flows as functions, for Python and the command line alike."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from svdstack.errors import InputError
from svdstack.flows.launch import launch
from svdstack.jobs.progress import Progress
from svdstack.metrics.metric import Metric
from svdstack.results.finished import FinishedRun
from svdstack.settings.keywords import Keywords, spelt_out
from svdstack.settings.outputs import check_outputs
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import read_config
from svdstack.workspace.folders import Workspace
from svdstack.workspace.paths import shortest
from svdstack.workspace.records import Kind, Run

if TYPE_CHECKING:
    from svdstack.flows.values import Inputs

Config = str | os.PathLike[str] | None
_DEMO_PINS: dict[str, dict[str, float]] = {
    "svd": {"n_factors": 15},
    "autoencoder": {"n_factors": 15},
    "bayesian": {"n_factors": 15, "n_epochs": 60},
    "boosted": {"learning_rate": 0.15, "n_epochs": 1},
}
"""By a word in the member's name. The last that it has wins."""


@spelt_out
def run(
    config: Config = None, *, progress: Progress | bool = True, **settings: Unpack[Keywords]
) -> FinishedRun:
    """Tune, predict out of fold, blend and submit.

    The keywords are the flags of `svdstack run`, and win over those in the file `config`. Data
    may be paths or DataFrames, and `models` may hold Members. A notebook shows live progress,
    unless `progress=False`.
    """
    return _launch("run", _settings(config, settings), progress)


@spelt_out
def tune(
    config: Config = None, *, progress: Progress | bool = True, **settings: Unpack[Keywords]
) -> FinishedRun:
    """Only the Optuna campaign of `run`, whose trials a later `run` then reuses."""
    checked = _settings(config, settings)
    if not checked.n_trials:
        raise InputError("There are no trials to run. Give --trials N, or a preset that tunes.")
    return _launch("tune", checked, progress)


def blend(
    *runs: Run | str | Iterable[Run | str],
    members: Mapping[str, tuple[Any, Any]] | None = None,
    trust_members: bool = False,
    models: str | Sequence[str] | None = None,
    metric: str | Metric | None = None,
    round_to_scale: bool = False,
    out: Config = None,
    name: str | None = None,
    save_model: bool = True,
    force: bool | None = None,
    upload_model: bool | None = None,
    workspace: Config = None,
    progress: Progress | bool = True,
) -> FinishedRun:
    """Stack the stored members of these runs, or of all that share the latest one's folds.

    `members` maps a name to another tool's out-of-fold and test predictions, as paths or
    DataFrames of user, item and rating. `models` picks among the stored members, and `metric` is
    by default the first run's. Predictions that look in-sample are refused, but for
    `trust_members`.
    """
    listed = [r for given in runs for r in ([given] if isinstance(given, Run | str) else given)]
    homes = [r.workspace.root for r in listed if isinstance(r, Run)]
    home = workspace or next(iter(homes), None)
    settings = Settings.of(
        {"models": models, "metric": metric, "round_to_scale": round_to_scale},
        {"out": out, "name": name, "save_model": save_model, "workspace": home},
        {"force": force, "upload_model": upload_model},
    )
    outside = [(member, *files) for member, files in (members or {}).items()]
    files = [file for _, *pair in outside for file in pair if isinstance(file, str | os.PathLike)]
    check_outputs(settings, also_read=map(Path, files))

    def prepare(journal: Progress) -> Inputs:
        from svdstack.flows.gathering import gather

        home = Workspace.at(settings.workspace)
        return gather(home, settings, listed, outside, journal, trust_members)

    return launch("blend", settings, progress, prepare)


def train(
    model: str, params: Mapping[str, Any], *, progress: Progress | bool = True, **settings: Any
) -> FinishedRun:
    """Fit one model as it is set. With `folds`, also store it as a member for `blend`."""
    alone = {"models": [model], "trials": 0, "set": {model: params} if params else None}
    keep = {"save_model": settings.get("save") is not None}
    return _launch("train", Settings.of(settings, alone, keep), progress)


def demo(*, progress: Progress | bool = True, **settings: Any) -> tuple[FinishedRun, float | None]:
    """A run on a made-up competition. For ratings, also the test RMSE that an oracle would get."""
    given = Settings.of(settings)
    folder = given.workspace / "features" / f"svdstack-{'shop' if given.list_length else 'demo'}"
    roles = ("train", "test", *(() if given.list_length else ("sample_submission", "history")))
    files = {role: folder / f"{role}.csv" for role in roles}
    own = {"name": "demo", "trials": min(4, given.n_trials), "set": _small(given)}
    checked = Settings.of(own, files, settings)
    floors = []

    def prepare(journal: Progress) -> Inputs:
        from svdstack.features.shop import make_shop
        from svdstack.features.synthetic import make_demo, write_tables
        from svdstack.flows import preparing

        if given.list_length:
            write_tables(dict(zip(files.values(), make_shop(), strict=True)))
        else:
            made = make_demo()
            replace(made, test=made.test.assign(rating=made.solution["rating"])).write(folder)
            floors.append(made.noise_floor)
        journal.note(f"This competition is synthetic. Its files are in {shortest(folder)}.")
        return preparing.prepare("run", checked, journal)

    return launch("run", checked, progress, prepare), next(iter(floors), None)


def _small(settings: Settings) -> dict[str, dict[str, float]]:
    """Its few ratings need few factors and epochs. Each width of a row is also compiled anew."""
    preset = settings.chosen_preset
    names = [] if settings.models or settings.list_length else [*preset.members, *preset.extras]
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
    settings = Settings.of(written, keywords)
    check_outputs(settings, also_read=[path])
    return settings


def _launch(kind: Kind, settings: Settings, progress: Progress | bool) -> FinishedRun:
    def prepare(journal: Progress) -> Inputs:
        from svdstack.flows import preparing

        return preparing.prepare(kind, settings, journal)

    return launch(kind, settings, progress, prepare)
