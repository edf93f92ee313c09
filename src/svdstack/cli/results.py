"""A run's result on standard output: one table, and where the files are."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich import box, filesize
from rich.console import Console
from rich.table import Column, Table

from svdstack.workspace.folders import shortest

if TYPE_CHECKING:
    from svdstack.workspace.records import MemberRecord, Run


def show_run(run: Run, as_json: bool, **more_json: Any) -> None:
    if as_json:
        typer.echo(json.dumps(run.summary() | more_json))
        return
    title = run.record.metric.title
    cv, test = f"{'best' if run.record.kind == 'tune' else 'CV'} {title}", f"test {title}"
    rows = [_member_row(member, cv, test) for member in run.best_first]
    blend = None
    if run.record.kind in ("run", "blend"):
        blend = {
            "model": "blend",
            cv: number(run.cv_score),
            test: number(run.test_score),
            "candidates' recall": number(run.record.candidate_recall, ".3f"),
            "seconds": number(run.record.timings.finishing, ".1f"),
            "size": _size(run.model_file),
        }
    show_table(rows, blend)
    files = {
        "submission": run.submission,
        "model": run.model_file,
        "report": run.report,
        "folds": run.folds_file,
        "record": run.folder,
    }
    timings = run.record.timings
    work = f"{timings.total:.0f} s, {timings.fits:,} fits made, {timings.reused_fits:,} reused"
    typer.echo(f"\n{'run':<10}  {run.name} ({work})\n{'MLflow id':<10}  {run.run_id}")
    for label, path in files.items():
        if path:
            typer.echo(f"{label:<10}  {shortest(path)}")


def show_table(rows: Sequence[Mapping[str, str]], last: Mapping[str, str] | None = None) -> None:
    """Text as it is, never markup. Columns with nothing in them are left out."""
    every_row = [*rows, *filter(None, [last])]
    names = [name for name in rows[0] if any(row.get(name) for row in every_row)]
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    width = sum(
        2 + max(len(name), *(len(row.get(name, "")) for row in every_row)) for name in names
    )
    # In a narrow terminal the headings take two lines, before any cell has to.
    first, *others = (name.replace(" ", "\n") if width > console.width else name for name in names)
    table = Table(
        Column(first, overflow="fold"),
        *(Column(name, justify="right", overflow="fold") for name in others),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for row in every_row:
        cells = (row.get(name, "") for name in names)
        table.add_row(*cells, style="bold" if row is last else None)
    console.print(table)


def number(value: float | None, style: str = ".4f") -> str:
    return "" if value is None else format(value, style)


def _size(path: Path | None) -> str:
    return filesize.decimal(path.stat().st_size) if path and path.exists() else ""


def _member_row(member: MemberRecord, cv: str, test: str) -> dict[str, str]:
    return {
        "model": member.name,
        cv: number(member.cv_score),
        test: number(member.test_score),
        "candidates' recall": number(member.candidate_recall, ".3f"),
        "weight": number(member.weight, ".2f"),
        "dual adds": number(member.dual_gain),
        "trials": str(member.trials or ""),
        "seconds": number(member.seconds + member.tuning_seconds or None, ".1f"),
        "size": filesize.decimal(member.nbytes) if member.nbytes else "",
    }
