"""The commands that look back at a workspace's runs: leaderboard, compare and ui."""

from __future__ import annotations

import json
import sys
import textwrap
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from svdstack.cli import run_flags as flags
from svdstack.cli.results import number, show_run, show_table
from svdstack.cli.terminal import TerminalProgress
from svdstack.errors import InputError
from svdstack.storage.workspace import Workspace

if TYPE_CHECKING:
    from svdstack.storage.records import Run

RunKey = Annotated[str, typer.Argument(metavar="RUN", help="A run's name or MLflow id.")]


def leaderboard(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="Show this run's members instead.")
    ] = None,
    public_score: Annotated[
        float | None, typer.Option(metavar="X", help="Attach the organiser's score to RUN.")
    ] = None,
    workspace: flags.Workspace = None,
    as_json: flags.Json = False,
) -> None:
    """List the runs, best first, or one run's members."""
    from svdstack.results.runs import attach_public_score, entry, standings
    from svdstack.storage.records import find_run

    folder = Workspace.at(workspace or Path.cwd())
    if run is not None:
        found = find_run(folder, run)
        if public_score is not None:
            attach_public_score(found, public_score, TerminalProgress().warn)
        show_run(found, as_json, **entry(found))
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


def compare(
    first: RunKey,
    second: RunKey,
    workspace: flags.Workspace = None,
    as_json: flags.Json = False,
) -> None:
    """Show what differs in two runs, and whether the gap in their scores is more than noise."""
    from svdstack.results import api

    found = api.compare(first, second, workspace)
    runs, gaps = found.runs, {"cv": found.cv, "test": found.test}
    if as_json:
        verdicts = {k: g and asdict(g) | {"significant": g.significant} for k, g in gaps.items()}
        rest = {"differences": found.differences, "notes": found.notes}
        typer.echo(json.dumps({"runs": [run.summary() for run in runs], **rest, **verdicts}))
        return
    _show_sides("what differs", runs, found.differences)
    _show_sides(
        " / ".join(dict.fromkeys(r.record.metric.title for r in runs)), runs, _scores(*runs)
    )
    typer.echo(found)


def ui(
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="By default 5000, or else a free one.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the page, if in a terminal.")] = True,
    workspace: flags.Workspace = None,
    as_json: flags.Json = False,
) -> None:
    """Open MLflow on this workspace's runs, until Ctrl-C."""
    import webbrowser

    from svdstack.services.mlflow_ui import serve

    def announce(url: str, for_browser: str) -> None:
        typer.echo(json.dumps({"url": url}) if as_json else f"MLflow is at {url}")
        if browser and sys.stdout.isatty():
            webbrowser.open(for_browser)

    serve(Workspace.at(workspace or Path.cwd()), port, announce)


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
                f"CV {title}": number(entry["cv_score"]),
                f"test {title}": number(entry["test_score"]),
                "public": number(entry["public_score"], ""),
                "members": str(len(entry["models"])),
                "seconds": number(entry["fit_seconds"], ".1f"),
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
    return {name: tuple(map(number, row)) for name, row in rows.items() if set(row) != {None}}


def _show_sides(title: str, runs: tuple[Run, Run], rows: dict[str, Any]) -> None:
    if not rows:
        typer.echo(f"{title}: none\n")
        return
    # The space keeps a run's name from being taken for the title, whatever it is.
    names = [f" {run.name}" for run in runs]
    cells = ([key, *map(_cell, sides)] for key, sides in rows.items())
    show_table([dict(zip([title, *names], row, strict=True)) for row in cells])
    typer.echo()


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return textwrap.fill(", ".join(map(_cell, value)), 44, break_on_hyphens=False)
    if isinstance(value, float):
        return f"{value:.6g}"
    return "-" if value in (None, "") else str(value)
