"""What the commands show: progress on standard error, and results on standard output."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

import typer
from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Column, Table

from svdstack.errors import counted
from svdstack.jobs.progress import Pace, Progress
from svdstack.storage.paths import shortest

if TYPE_CHECKING:
    from svdstack.storage.records import Run

SECONDS_BETWEEN_LINES = 15


class TerminalProgress(Progress):
    """Shows a bar on a terminal, and plain lines anywhere else."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bars = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.fields[left]}", style="progress.remaining"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_interactive,
        )
        self._last_line, self._pace = 0.0, Pace(None)

    def __enter__(self) -> Self:
        if not self._bars.disable:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def warn(self, text: str) -> None:
        self._console.print(text, style="yellow", soft_wrap=True)

    def stage(self, title: str, total: float | None = None, unit: str = "fit") -> None:
        for task_id in self._bars.task_ids:
            self._bars.remove_task(task_id)
        self._bars.add_task(title, total=total, left="")
        self._last_line, self._pace = time.monotonic(), Pace(total)
        if self._bars.disable and total:
            typer.echo(f"{title}: {counted(round(total), unit)}", err=True)

    def advance(self, amount: float) -> None:
        (task,) = self._bars.tasks
        self._pace.advance(amount)
        self._bars.update(task.id, advance=amount, left=(left := self._pace.time_left()))
        if self._bars.disable and time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            parts = f"{task.description}: {task.percentage:.0f}%", left
            typer.echo(", ".join(filter(None, parts)), err=True)


def show_run(run: Run, as_json: bool, **more_json: object) -> None:
    from svdstack.results.runs import as_text, has_blend, member_rows, stage_rows

    if as_json:
        typer.echo(json.dumps(run.summary() | more_json))
        return
    show_table(as_text(member_rows(run)), bold_last=has_blend(run))
    if stages := stage_rows(run):
        typer.echo()
        show_table(as_text(stages))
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
    for suggestion in run.record.suggestions:
        typer.echo(f"\n{suggestion.reason}\n  {run.command(suggestion)}")


def show_table(rows: Sequence[Mapping[str, str]], bold_last: bool = False) -> None:
    """Print the cells as plain text, never as markup, and leave out empty columns."""
    names = [name for name in rows[0] if any(row.get(name) for row in rows)]
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    width = sum(2 + max(len(name), *(len(row.get(name, "")) for row in rows)) for name in names)
    # In a narrow terminal, wrap the headings so that the cells need not wrap.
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


def format_number(value: float | None, style: str = ".4f") -> str:
    return "" if value is None else format(value, style)
