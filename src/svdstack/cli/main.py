"""The `svdstack` command: its subcommands, and how errors become exit statuses."""

import gc
import sqlite3
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from svdstack.cli import files, runs, serving, workspace
from svdstack.cli.options import Command, Group
from svdstack.errors import InputError
from svdstack.services.environment import go_offline

app = typer.Typer(
    cls=Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)

_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Train": (runs.demo, runs.run, runs.tune, runs.train, runs.blend, runs.models),
    "Files": (files.inspect, files.split, files.score),
    "Use a model": (serving.predict, serving.recommend, serving.similar),
    "Workspace": (
        workspace.leaderboard,
        workspace.compare,
        workspace.contributions,
        workspace.ui,
        workspace.cache,
    ),
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel, cls=Command)(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"svdstack {version('svdstack')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """From a recommender competition's files to a blended leaderboard submission."""


def main() -> None:
    # Importing the libraries makes millions of objects but no garbage, so collect less often.
    gc.set_threshold(100_000)
    go_offline()
    try:
        app()
    except InputError as error:
        _fail(str(error), 2)
    except Exception as error:
        if not (trouble := _machine_trouble(error)):
            raise
        _fail("\n".join([trouble, *getattr(error, "__notes__", ())]), 1)
    finally:
        gc.freeze()  # Skip the collection at exit too.


def _machine_trouble(error: BaseException | None) -> str | None:
    """The message of a full disk or a like failure, even if a library has wrapped the error."""
    while error and not isinstance(error, OSError | MemoryError | sqlite3.OperationalError):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    return str(error) or ("Out of memory." if isinstance(error, MemoryError) else repr(error))


def _fail(message: str, status: int) -> None:
    typer.echo(f"Error: {message}", err=True)
    sys.exit(status)
