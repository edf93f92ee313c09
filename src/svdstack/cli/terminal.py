"""Progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import time
from typing import Self

import typer
from rich import progress as bars
from rich.console import Console
from rich.text import Text

from svdstack.jobs.progress import Progress
from svdstack.plurals import counted

SECONDS_BETWEEN_LINES = 15


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bars = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            _TimeLeft(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=900,
            disable=not self._console.is_interactive,
        )
        self._last_line = 0.0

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
        self._bars.add_task(title, total=total)
        self._last_line = time.monotonic()
        if self._bars.disable and total:
            typer.echo(f"{title}: {counted(round(total), 'fit')}", err=True)

    def advance(self, amount: float) -> None:
        (task,) = self._bars.tasks
        self._bars.advance(task.id, amount)
        if self._bars.disable and time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            parts = f"{task.description}: {task.percentage:.0f}%", _time_left(task)
            typer.echo(", ".join(filter(None, parts)), err=True)


class _TimeLeft(bars.ProgressColumn):
    max_refresh = 1.0

    def render(self, task: bars.Task) -> Text:
        return Text(_time_left(task), style="progress.remaining")


def _time_left(task: bars.Task) -> str:
    # The first fits may be compiling their kernels, which says nothing about the rest.
    if task.percentage < 4 or not (seconds := task.time_remaining):
        return ""
    return f"about {seconds:.0f} s left" if seconds < 120 else f"about {seconds / 60:.0f} min left"
