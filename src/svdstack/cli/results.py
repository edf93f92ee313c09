"""A run's result on standard output: one table, and where the files are."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from svdstack.results.runs import has_blend, member_rows_as_text
from svdstack.storage.paths import shortest

if TYPE_CHECKING:
    from svdstack.storage.records import Run


def show_run(run: Run, as_json: bool, **more_json: Any) -> None:
    if as_json:
        typer.echo(json.dumps(run.summary() | more_json))
        return
    show_table(member_rows_as_text(run), bold_last=has_blend(run))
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


def show_table(rows: Sequence[Mapping[str, str]], bold_last: bool = False) -> None:
    """Text as it is, never markup. Columns with nothing in them are left out."""
    names = [name for name in rows[0] if any(row.get(name) for row in rows)]
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    width = sum(2 + max(len(name), *(len(row.get(name, "")) for row in rows)) for name in names)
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
    for row in rows:
        cells = (row.get(name, "") for name in names)
        table.add_row(*cells, style="bold" if bold_last and row is rows[-1] else None)
    console.print(table)


def number(value: float | None, style: str = ".4f") -> str:
    return "" if value is None else format(value, style)
