"""The commands that use a model file: predict, recommend and similar."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from svdstack.cli import read_flags as flags
from svdstack.cli.files import Json
from svdstack.cli.results import show_table
from svdstack.cli.terminal import TerminalProgress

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


def predict(
    model_file: ModelFile,
    pairs: Annotated[Path, typer.Argument(help="The users and items, as in a test file.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the predictions.")],
    force: Force = False,
    ratings: NewRatings = None,
    sample_submission: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write in this file's layout.")
    ] = None,
    as_json: Json = False,
    sep: flags.Sep = None,
    columns: flags.Columns = None,
    test_columns: flags.TestColumns = None,
    submission_columns: flags.SubmissionColumns = None,
    encoding: flags.Encoding = None,
    decimal: flags.Decimal = None,
    date_order: flags.DateOrder = None,
    time_format: flags.TimeFormat = None,
    ignore_times: flags.IgnoreTimes = False,
    round_to_scale: flags.RoundToScale = False,
    test_layout: flags.TestLayout = False,
    allow_missing_columns: flags.AllowMissingColumns = False,
) -> None:
    """Predict a file of pairs with a saved model."""
    options = flags.read_options(locals())
    from svdstack.results.serving import open_model, predict_file

    out = out.expanduser()
    inputs = model_file, pairs, ratings, sample_submission
    with _writing(out, force, *inputs), TerminalProgress() as progress:
        progress.stage("Predicting")
        blend, _ = open_model(model_file, ratings, options, progress.note)
        counts = predict_file(blend, pairs, out, sample_submission, options)
    if as_json:
        typer.echo(json.dumps({"out": str(out), **asdict(counts)}))
    else:
        typer.echo(f"{out}: {counts.rows:,} predictions, {counts.cold_rows:,} of them cold")


def recommend(
    model_file: ModelFile,
    user: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Repeatable. By default those of --ratings, or all."),
    ] = None,
    n: Annotated[int, typer.Option("-n", help="How many items for each user.")] = 10,
    item: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Repeatable. Only among these items.")
    ] = None,
    fallback: Annotated[
        bool, typer.Option("--fallback", help="Give unknown users the list of one with no history.")
    ] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a CSV file.")] = None,
    force: Force = False,
    ratings: NewRatings = None,
    as_json: Json = False,
    sep: flags.Sep = None,
    columns: flags.Columns = None,
    encoding: flags.Encoding = None,
    decimal: flags.Decimal = None,
    date_order: flags.DateOrder = None,
    time_format: flags.TimeFormat = None,
    ignore_times: flags.IgnoreTimes = False,
    allow_missing_columns: flags.AllowMissingColumns = False,
) -> None:
    """Give the best items that each user has not rated."""
    options = flags.read_options(locals())
    from svdstack.io.writing import csv_text, written_to
    from svdstack.results.serving import open_model

    out = out and out.expanduser()
    with _writing(out, force, model_file, ratings):
        blend, folded_in = open_model(model_file, ratings, options, TerminalProgress().note)
        users = list(dict.fromkeys(user)) if user else folded_in
        blocks = blend.recommend_in_blocks(users, n, item, fallback, allow_missing_columns)
        # The first block is where an unknown user is refused, which must precede any output.
        blocks = itertools.chain([next(blocks)], blocks)
        if out:
            blocks = written_to(out, blocks)
        if as_json:
            sys.stdout.writelines(_json_text(blocks))
        elif out:
            n_rows = _count_with_progress(blocks, len(users or blend.users))
            typer.echo(f"{out}: {n_rows:,} recommendations")
        elif users and sys.stdout.isatty():
            _show(blocks, "There is no unrated item left to recommend.")
        else:
            sys.stdout.writelines(csv_text(blocks))


def similar(
    model_file: ModelFile,
    item: Annotated[str, typer.Option(metavar="ID", help="The item to start from.")],
    n: Annotated[int, typer.Option("-n", help="How many items.")] = 10,
    as_json: Json = False,
) -> None:
    """Give the items that are most like one."""
    from svdstack.io.options import DEFAULT_OPTIONS
    from svdstack.io.writing import csv_text
    from svdstack.results.serving import open_model

    blend, _ = open_model(model_file, None, DEFAULT_OPTIONS, TerminalProgress().note)
    found = blend.similar_items(item, n)
    if as_json:
        typer.echo(json.dumps({"similar": found.to_dict("records")}))
    elif sys.stdout.isatty():
        _show([found], "The model knows of no item like that one.")
    else:
        sys.stdout.writelines(csv_text([found]))


def _writing(out: Path | None, force: bool, *inputs: Path | None) -> AbstractContextManager[None]:
    from svdstack.settings.outputs import writing_from_a_model

    return writing_from_a_model(out, force, [path.expanduser() for path in inputs if path])


def _json_text(blocks: Iterable[pd.DataFrame]) -> Iterator[str]:
    """One object, in pieces, since all users' rows need not fit in memory."""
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


def _show(blocks: Iterable[pd.DataFrame], if_empty: str) -> None:
    rows = [
        dict(zip(block.columns, [*ids, f"{number:.2f}"], strict=True))
        for block in blocks
        for *ids, number in block.itertuples(index=False)
    ]
    if rows:
        show_table(rows)
    else:
        typer.echo(if_empty)
