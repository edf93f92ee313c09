"""The commands that look at a workspace: leaderboard, compare, contributions, ui and cache."""

from __future__ import annotations

import json
import sys
import textwrap
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import filesize

from svdstack.cli.options import Json, with_options
from svdstack.cli.terminal import TerminalProgress, format_number, show_run, show_table
from svdstack.errors import InputError
from svdstack.storage.workspace import Workspace

if TYPE_CHECKING:
    from svdstack.storage.records import Run

RunKey = Annotated[str, typer.Argument(metavar="RUN", help="A run's name or MLflow id.")]


@with_options("workspace")
def leaderboard(
    run: Annotated[
        str | None, typer.Argument(metavar="RUN", help="Show this run's members instead.")
    ] = None,
    public_score: Annotated[
        float | None, typer.Option(metavar="X", help="Attach the organiser's score to RUN.")
    ] = None,
    workspace: Path = Path(),
    as_json: Json = False,
) -> None:
    """List the runs, best first, or one run's members."""
    from svdstack.results.runs import attach_public_score, leaderboard_entry, standings
    from svdstack.storage.records import find_run

    folder = Workspace.at(workspace)
    if run is not None:
        found = find_run(folder, run)
        if public_score is not None:
            attach_public_score(found, public_score, TerminalProgress().warn)
        show_run(found, as_json, **leaderboard_entry(found))
        if found.record.public_score is not None and not as_json:
            typer.echo(f"{'public':<10}  {found.record.public_score}")
    elif public_score is not None:
        raise InputError("Say which run scored it: svdstack leaderboard RUN --public-score X.")
    elif as_json:
        typer.echo(json.dumps({"runs": standings(folder)}))
    elif entries := standings(folder):
        _show_standings(entries)
    else:
        typer.echo(f"There are no runs in {folder.root} yet.")


@with_options("workspace")
def compare(first: RunKey, second: RunKey, workspace: Path = Path(), as_json: Json = False) -> None:
    """Show what differs in two runs, and whether the gap in their scores is more than noise."""
    from svdstack.results import api

    found = api.compare(first, second, workspace)
    runs, gaps = found.runs, {"cv": found.cv, "test": found.test}
    if as_json:
        verdicts = {k: g and asdict(g) | {"significant": g.significant} for k, g in gaps.items()}
        rest = {"differences": found.differences, "notes": found.notes}
        typer.echo(json.dumps({"runs": [run.summary() for run in runs], **rest, **verdicts}))
        return
    _show_side_by_side("what differs", runs, found.differences)
    _show_side_by_side(
        " / ".join(dict.fromkeys(r.record.metric.title for r in runs)), runs, _scores(*runs)
    )
    typer.echo(found)


@with_options("workspace")
def contributions(run: RunKey, workspace: Path = Path(), as_json: Json = False) -> None:
    """Measure what a run loses without each member, and add that to its report."""
    from svdstack.results.runs import as_text, contribution_rows
    from svdstack.storage.records import find_run

    found = find_run(Workspace.at(workspace), run)
    with TerminalProgress() as progress:
        rows = contribution_rows(found, progress)
    if as_json:
        typer.echo(json.dumps({"name": found.name, "metric": found.metric, "members": rows}))
    else:
        show_table(as_text([{k.replace("_", " "): v for k, v in row.items()} for row in rows]))


@with_options("workspace")
def ui(
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="By default 5000, or any free port.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the page, if in a terminal.")] = True,
    workspace: Path = Path(),
    as_json: Json = False,
) -> None:
    """Open MLflow on this workspace's runs, until Ctrl-C."""
    import webbrowser

    from svdstack.services.mlflow_ui import serve

    def announce(url: str, for_browser: str) -> None:
        typer.echo(json.dumps({"url": url}) if as_json else f"MLflow is at {url}")
        if browser and sys.stdout.isatty():
            webbrowser.open(for_browser)

    serve(Workspace.at(workspace), port, announce)


def _show_standings(entries: list[dict[str, Any]]) -> None:
    mixed = len({entry["folds"] for entry in entries if entry["cv_score"] is not None}) > 1
    title, *others = dict.fromkeys(entry["metric_label"] for entry in entries)
    title = "score" if others else title
    show_table(
        [
            {
                "run": entry["name"],
                "kind": entry["kind"],
                "folds": f"#{entry['folds']}" if mixed and entry["cv_score"] is not None else "",
                "metric": entry["metric_label"] if others else "",
                f"CV {title}": format_number(entry["cv_score"]),
                f"test {title}": format_number(entry["test_score"]),
                "public": format_number(entry["public_score"], ""),
                "members": str(len(entry["models"])),
                "fit seconds": format_number(entry["fit_seconds"], ".1f"),
                "started": f"{datetime.fromisoformat(entry['started']).astimezone():%b %d %H:%M}",
            }
            for entry in entries
        ]
    )
    if mixed:
        typer.echo("\nCV scores compare only among runs with the same folds and metric.")


def _scores(*runs: Run) -> dict[str, tuple[str, ...]]:
    members = [{member.name: member.cv_score for member in run.models} for run in runs]
    names = dict.fromkeys(name for theirs in members for name in theirs)
    rows = {f"{name}, CV": [theirs.get(name) for theirs in members] for name in names} | {
        "run, CV": [run.cv_score for run in runs],
        "run, test": [run.test_score for run in runs],
        "run, public": [run.record.public_score for run in runs],
    }
    return {
        name: tuple(map(format_number, row)) for name, row in rows.items() if set(row) != {None}
    }


def _show_side_by_side(title: str, runs: tuple[Run, Run], rows: dict[str, Any]) -> None:
    if not rows:
        typer.echo(f"{title}: none\n")
        return
    # The leading space keeps the keys distinct, even if a run's name equals the title.
    names = [f" {run.name}" for run in runs]
    cells = ([key, *map(_cell, sides)] for key, sides in rows.items())
    show_table([dict(zip([title, *names], row, strict=True)) for row in cells])
    typer.echo()


def _cell(value: object) -> str:
    if isinstance(value, list):
        return textwrap.fill(", ".join(map(_cell, value)), 44, break_on_hyphens=False)
    if isinstance(value, float):
        return f"{value:.6g}"
    return "-" if value in (None, "") else str(value)


@with_options("workspace")
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the cached fits.")] = False,
    workspace: Path = Path(),
    as_json: Json = False,
) -> None:
    """Show or free the space that cached fits take. Runs, trials and submissions stay."""
    folder = Workspace.at(workspace)
    files = folder.cached_files()
    size = sum(file.stat().st_size for file in files)
    if clear and files:
        with folder.locked(TerminalProgress().warn):
            for file in files:
                file.unlink(missing_ok=True)
    if as_json:
        typer.echo(json.dumps({"files": len(files), "bytes": size, "cleared": clear}))
    elif clear:
        typer.echo(f"Freed {filesize.decimal(size)} in {len(files):,} files.")
    else:
        typer.echo(f"The cache takes {filesize.decimal(size)} in {len(files):,} files.")
