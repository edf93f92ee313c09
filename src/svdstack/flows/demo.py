"""`svdstack demo`: write a synthetic competition into the workspace, and run it."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from svdstack.atomic import atomic_path
from svdstack.errors import InputError
from svdstack.flows.launch import launch
from svdstack.jobs.progress import Progress
from svdstack.results.runs import FinishedRun
from svdstack.settings.settings import Settings
from svdstack.storage.outputs import WrittenFiles
from svdstack.storage.paths import shortest
from svdstack.storage.workspace import DEMO_FOLDERS, Workspace

if TYPE_CHECKING:
    from svdstack.flows.values import Inputs

_DEFAULTS: dict[str, dict[str, str]] = {
    "ratings": {"name": "demo"},
    "lists": {"name": "demo-lists", "metric": "map@10"},
    "sessions": {"name": "demo-sessions", "metric": "mrr@20"},
}
_PINS: dict[str, dict[str, float]] = {
    "svd": {"n_factors": 15},
    "autoencoder": {"n_factors": 15, "n_epochs": 15},
    "bayesian": {"n_factors": 15, "n_epochs": 50},
    "boosted": {"learning_rate": 0.15, "n_epochs": 1},
}
"""The parameters of each rating model whose name holds that word. The last match wins."""


def demo(
    kind: str | None = None, *, progress: Progress | bool = True, **settings: Any
) -> tuple[FinishedRun, float | None]:
    """Run a competition of "ratings", "lists" or "sessions". By default the metric says which.

    For ratings, also return the best test RMSE that is possible.
    """
    kind = kind or ("lists" if Settings.of(settings).list_length else "ratings")
    given = Settings.of(_DEFAULTS[kind], settings)
    if bool(given.list_length) == (kind == "ratings"):
        wanted = "no list metric" if given.list_length else "a list metric, such as ndcg@10"
        raise InputError(f"The demo of {kind} takes {wanted}.")
    folder = given.workspace / "features" / DEMO_FOLDERS[kind]
    files = {role: folder / f"{role}.csv" for role in _inputs(kind, given)}
    small = {"trials": min(2, given.n_trials), "set": _pins(given)}
    checked, noise_floor = Settings.of(_DEFAULTS[kind], small, files, settings), None

    def prepare(journal: Progress) -> Inputs:
        from svdstack.flows import preparing

        nonlocal noise_floor
        with tempfile.TemporaryDirectory() as scratch:
            noise_floor = _write(kind, Path(scratch))
            _copy_files(Path(scratch), folder, given)
        journal.note(f"This competition is synthetic. Its files are in {shortest(folder)}.")
        return preparing.prepare("run", checked, journal)

    run = launch("run", checked, progress, prepare, also_read=[folder / "solution.csv"])
    return run, noise_floor


def _inputs(kind: str, settings: Settings) -> list[str]:
    """The settings that get a file, which is named after them."""
    if kind == "ratings":
        return ["train", "test", "sample_submission", *["history"] * _reads_history(settings)]
    return ["train", "test", *["test_history"] * (kind == "sessions")]


def _write(kind: str, folder: Path) -> float | None:
    """Write the files, with the answers in the test file. For ratings, give the noise floor."""
    from svdstack.data import synthetic

    noise_floor = None
    if kind == "ratings":
        made = synthetic.make_demo()
        tables = made.tables() | {"test": made.test.assign(rating=made.solution["rating"])}
        noise_floor = made.noise_floor
    elif kind == "lists":
        tables = dict(zip(("train", "test"), synthetic.make_shop(), strict=True))
    else:
        names = "train", "test_history", "test"
        tables = dict(zip(names, synthetic.make_sessions(), strict=True))
    synthetic.write_tables({folder / f"{name}.csv": table for name, table in tables.items()})
    return noise_floor


def _copy_files(made: Path, folder: Path, settings: Settings) -> None:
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


def _pins(settings: Settings) -> dict[str, dict[str, float]]:
    """Pin few factors and epochs, which suit the few ratings and compile fewer kernels."""
    preset = settings.chosen_preset
    if settings.models or settings.list_length:
        return {}
    # Pinning an extra member adds it to the run, so pin only those that would join anyway.
    metric = settings.chosen_metric()
    traits = {"times", "levels to choose"} if metric and metric.submits != "mean" else {"times"}
    extras = [name for name, extra in preset.extras.items() if traits.intersection(extra.when)]
    names = [*preset.members, *extras]
    return {name: pins for name in names for word, pins in _PINS.items() if word in name}
