"""The commands that train nothing, as Python functions."""

from __future__ import annotations

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from svdstack.errors import InputError
from svdstack.io.competition import Competition
from svdstack.io.loading import load_competition
from svdstack.io.notes import TableRoles
from svdstack.io.options import options_for
from svdstack.io.scoring import Score, score_submission
from svdstack.metrics.metric import RMSE, Metric
from svdstack.results.inspection import Inspection, inspect_competition, inspect_file
from svdstack.results.runs import standings
from svdstack.settings.settings import (
    READ_OPTIONS,
    RUN_SETTINGS,
    Settings,
    check_known,
    with_keywords,
)
from svdstack.settings.toml_file import read_config
from svdstack.storage.outputs import check_is_no_input
from svdstack.storage.paths import added_umask, check_writable, create_ignored, umask_for
from svdstack.storage.records import Run, find_run
from svdstack.storage.workspace import Workspace
from svdstack.tasks.local_split import (
    LocalFiles,
    SplitBy,
    choose_test_rows,
    write_local_competition,
)

if TYPE_CHECKING:
    from svdstack.results.comparison import Comparison

Folder = str | PathLike[str]
Data = Folder | pd.DataFrame
_STANDINGS = "name", "kind", "metric", "cv_score", "test_score", "public_score", "folds"


def leaderboard(workspace: Folder = ".") -> pd.DataFrame:
    """The workspace's runs, best first. CV scores compare only where `folds` is equal."""
    entries = standings(Workspace.at(Path(workspace)))
    rows = [entry | {"members": len(entry["models"])} for entry in entries]
    frame = pd.DataFrame(rows, columns=[*_STANDINGS, "members", "fit_seconds", "started"])
    scores = dict.fromkeys((name for name in _STANDINGS if name.endswith("_score")), float)
    return frame.astype(scores).assign(started=pd.to_datetime(frame["started"], format="ISO8601"))


def compare(first: Run | str, second: Run | str, workspace: Folder | None = None) -> Comparison:
    """What differs in two runs, and the paired gap: the second's score minus the first's."""
    from svdstack.results import comparison

    homes = [run.workspace.root for run in (first, second) if isinstance(run, Run)]
    home = Workspace.at(Path(workspace or next(iter(homes), ".")))
    one, other = (run if isinstance(run, Run) else find_run(home, run) for run in (first, second))
    if one.folder == other.folder:
        raise InputError(f"Both are run {one.name}. Name two different runs.")
    return comparison.compare(one, other)


@with_keywords(RUN_SETTINGS)
def inspect(file: Data | None = None, **settings: Any) -> Inspection:
    """How one file is understood, or with the keywords of `run`, all of a competition's.

    `file` may also be a competition.toml.
    """
    is_config = isinstance(file, str | PathLike) and Path(file).suffix == ".toml"
    first = read_config(Path(file).expanduser()) if is_config else {"train": file}  # type: ignore[arg-type]
    if file is not None and not is_config and settings.get("train") is not None:
        raise InputError("Give the training file as --train or as the argument, and not as both.")
    checked = Settings.of(first, settings)
    train, *others = checked.sources()
    if train is None:
        raise InputError("Give a file, or a competition's files with --train, --test and so on.")
    if file is not None and not is_config and all(other is None for other in others):
        return inspect_file(
            train, options_for(checked.read, checked.list_length, bool(checked.read.group))
        )
    tables: list[TableRoles] = []
    data = load_competition(
        train,
        *others,
        options=checked.read,
        test_pairs=checked.test_pairs,
        later_rows=checked.later_rows,
        lists=checked.list_length,
        on_table=tables.append,
    )
    return inspect_competition(data, tables)


@with_keywords(READ_OPTIONS)
def score(
    submission: Data, solution: Data, metric: str | Metric | None = None, **reading: Any
) -> Score:
    """Score a submission. Rows are matched by id, and `columns` is the solution's."""
    check_known(reading, READ_OPTIONS)
    settings = Settings.of(reading, {"test": submission, "train": solution, "metric": metric})
    chosen = settings.chosen_metric() or RMSE
    return score_submission(settings.test, settings.train, settings.read, chosen)


@with_keywords(READ_OPTIONS)
def split(
    file: Data,
    out: Folder = "competition",
    *,
    by: SplitBy = "random",
    test_share: float = 0.1,
    new_user_share: float = 0.9,
    seed: int = 1234,
    horizon: str | float | None = None,
    metric: str | Metric | None = None,
    force: bool = False,
    **reading: Any,
) -> LocalFiles:
    """Turn ratings into a local competition. With a list metric, the test asks for lists.

    With `group` the rows are logged candidates, and the test has whole groups to put in order.
    """
    metric = metric or ("map@10" if reading.get("implicit") or reading.get("group") else None)
    check_known(reading, READ_OPTIONS)
    settings = Settings.of(
        reading, {"train": file, "metric": metric, "seed": seed, "horizon": horizon}
    )
    if horizon and by not in ("random", "latest"):
        raise InputError(f"--horizon holds out the last period. Drop --by {by}.")
    folder = Path(out).expanduser()
    if (settings.read.implicit or settings.read.group) and not settings.list_length:
        raise InputError("Interactions are split for lists. Give a --metric such as map@10.")
    inputs = settings.input_paths()
    names = ("train", "test", "sample_submission", "solution", "history")
    paths = [folder / f"{name}.csv" for name in names]
    for path in paths:
        check_writable(path, "--out")
        check_is_no_input(path, "The split's file", inputs)
    competition = _read_to_split(settings)
    in_test = choose_test_rows(competition, by, test_share, new_user_share, seed, settings.horizon)
    with added_umask(umask_for(inputs, paths)):
        create_ignored(folder)
        return write_local_competition(competition, in_test, folder, overwrite=force)


def _read_to_split(settings: Settings) -> Competition:
    train, options, lists = settings.sources()[0], settings.read, settings.list_length
    if not options.group:
        return load_competition(train, options=options, lists=lists)
    # Labels are read as such only beside candidates, so the file stands in for those.
    tables: list[TableRoles] = []
    data = load_competition(
        train, candidates=train, options=options, lists=lists, on_table=tables.append
    )
    if data.ratings.pairs.groups is None:
        raise InputError("--group needs labels that say which of each group's rows were chosen.")
    return replace(data, notes=data.notes[: data.notes.index(tables[-1].description, 1)])
