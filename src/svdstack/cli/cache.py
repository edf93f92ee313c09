"""The command that shows and frees the space taken by cached fits."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

from svdstack.cli import run_flags as flags
from svdstack.cli.terminal import TerminalProgress
from svdstack.storage.workspace import Workspace


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the cached fits.")] = False,
    workspace: flags.Workspace = None,
    as_json: flags.Json = False,
) -> None:
    """Show or free the space that cached fits take. Runs, trials and submissions stay."""
    folder = Workspace.at(workspace or Path.cwd())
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
