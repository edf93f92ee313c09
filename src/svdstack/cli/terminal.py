"""Progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import time
from typing import Self

import typer
from rich import progress as bars
from rich.console import Console

from svdstack.errors import counted
from svdstack.jobs.progress import Pace, Progress

SECONDS_BETWEEN_LINES = 15


class TerminalProgress(Progress):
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

    def stage(self, title: str, total: float | None = None) -> None:
        for task_id in self._bars.task_ids:
            self._bars.remove_task(task_id)
        self._bars.add_task(title, total=total, left="")
        self._last_line, self._pace = time.monotonic(), Pace(total)
        if self._bars.disable and total:
            typer.echo(f"{title}: {counted(round(total), 'fit')}", err=True)

    def advance(self, amount: float) -> None:
        (task,) = self._bars.tasks
        self._pace.advance(amount)
        self._bars.update(task.id, advance=amount, left=(left := self._pace.time_left()))
        if self._bars.disable and time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            parts = f"{task.description}: {task.percentage:.0f}%", left
            typer.echo(", ".join(filter(None, parts)), err=True)
