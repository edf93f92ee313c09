"""The commands that use a model file: predict, recommend and similar."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from svdstack.cli.options import TEXT_OPTIONS, TIME_OPTIONS, Json, with_options
from svdstack.cli.terminal import TerminalProgress, show_table
from svdstack.io.options import ReadOptions

if TYPE_CHECKING:
    import pandas as pd

ModelFile = Annotated[Path, typer.Argument(help="A file that a run saved in models/.")]
Force = Annotated[
    bool,
    typer.Option("--force", help="Replace a file that svdstack did not write. Never an input."),
]
NewRatings = Annotated[
    Path | None,
    typer.Option("--ratings", metavar="FILE", help="New users' ratings, to fold in first."),
]


@with_options(
    *TEXT_OPTIONS,
    *TIME_OPTIONS,
    *("test_columns", "submission_columns", "round_to_scale", "test_layout"),
    "allow_missing_columns",
)
def predict(
    model_file: ModelFile,
    pairs: Annotated[Path, typer.Argument(help="The users and items, as in a test file.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the predictions.")],
    force: Force = False,
    ratings: NewRatings = None,
    sample_submission: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write in this file's layout.")
    ] = None,
    history: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The histories of the candidates' users.")
    ] = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Predict a file of pairs with a saved model, or put its candidates in order."""
    from svdstack.results.serving import open_model, predict_file, read_history

    out, options = out.expanduser(), ReadOptions(**reading)
    inputs = model_file, pairs, ratings, sample_submission, history
    with _writing(out, force, *inputs), TerminalProgress() as progress:
        progress.stage("Predicting")
        ensemble, _ = open_model(model_file, ratings, options, progress.note)
        rows = None if history is None else read_history(ensemble, history, options, progress.note)
        counts = predict_file(ensemble, pairs, out, sample_submission, options, rows)
    if as_json:
        typer.echo(json.dumps({"out": str(out), **asdict(counts)}))
    else:
        typer.echo(f"{out}: {counts.rows:,} predictions, {counts.cold_rows:,} of them cold")


@with_options(*TEXT_OPTIONS, *TIME_OPTIONS, "allow_missing_columns")
def recommend(
    model_file: ModelFile,
    user: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID", help="A user. Repeatable. By default those in --ratings, or all."
        ),
    ] = None,
    n: Annotated[int, typer.Option("-n", help="How many items for each user.")] = 10,
    item: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Choose only among these items. Repeatable."),
    ] = None,
    fallback: Annotated[
        bool, typer.Option("--fallback", help="Treat an unknown user as one with no history.")
    ] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a CSV file.")] = None,
    force: Force = False,
    ratings: NewRatings = None,
    history: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Histories of the users or sessions to answer, in place of --user."
        ),
    ] = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Give the best items for each user or session."""
    from svdstack.io.writing import csv_text, written_to
    from svdstack.results.serving import open_model, read_history

    out, options = out and out.expanduser(), ReadOptions(**reading)
    with _writing(out, force, model_file, ratings, history):
        say = TerminalProgress().note
        ensemble, folded_in = open_model(model_file, ratings, options, say)
        rows = None if history is None else read_history(ensemble, history, options, say)
        users = list(dict.fromkeys(user)) if user else None if history else folded_in
        blocks = ensemble.recommend_in_blocks(
            users, n, item, fallback, options.allow_missing_columns, history=rows
        )
        if rows is not None:
            users = list(rows.iloc[:, 0].unique())
        # An unknown user is refused with the first block, so compute that before any output.
        blocks = itertools.chain([next(blocks)], blocks)
        if out:
            blocks = written_to(out, blocks)
        if as_json:
            sys.stdout.writelines(_json_text(blocks))
        elif out:
            n_rows = _count_with_progress(blocks, len(users or ensemble.users))
            typer.echo(f"{out}: {n_rows:,} recommendations")
        elif users and sys.stdout.isatty():
            _show_frames(blocks, "There is no unrated item left to recommend.")
        else:
            sys.stdout.writelines(csv_text(blocks))


def similar(
    model_file: ModelFile,
    item: Annotated[str, typer.Option(metavar="ID", help="The item to start from.")],
    n: Annotated[int, typer.Option("-n", help="How many items.")] = 10,
    as_json: Json = False,
) -> None:
    """Give the items that are most like one."""
    from svdstack.io.writing import csv_text
    from svdstack.results.serving import open_model

    ensemble, _ = open_model(model_file, None, ReadOptions(), TerminalProgress().note)
    found = ensemble.similar_items(item, n)
    if as_json:
        typer.echo(json.dumps({"similar": found.to_dict("records")}))
    elif sys.stdout.isatty():
        _show_frames([found], "The model knows of no item like that one.")
    else:
        sys.stdout.writelines(csv_text([found]))


def _writing(out: Path | None, force: bool, *inputs: Path | None) -> AbstractContextManager[None]:
    from svdstack.storage.outputs import writing_without_workspace

    return writing_without_workspace(out, [path.expanduser() for path in inputs if path], force)


def _json_text(blocks: Iterable[pd.DataFrame]) -> Iterator[str]:
    """One JSON object, in pieces, since all the users' rows may not fit in memory."""
    yield '{"recommendations": ['
    for number, block in enumerate(block for block in blocks if len(block)):
        yield ", " * (number > 0) + json.dumps(block.to_dict("records"))[1:-1]
    yield "]}\n"


def _count_with_progress(blocks: Iterable[pd.DataFrame], n_users: int) -> int:
    console, n_rows = Console(stderr=True), 0
    with Progress(console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task("Recommending", total=n_users)
        for block in blocks:
            n_rows += len(block)
            bar.advance(task, block["user"].nunique())
    return n_rows


def _show_frames(blocks: Iterable[pd.DataFrame], if_empty: str) -> None:
    rows = [
        dict(zip(block.columns, [*ids, f"{number:.2f}"], strict=True))
        for block in blocks
        for *ids, number in block.itertuples(index=False)
    ]
    if rows:
        show_table(rows)
    else:
        typer.echo(if_empty)
