"""The commands that need no workspace: inspect, split, score, predict, recommend and similar."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.console import Console
from rich.progress import Progress

from svdstack.cli.options import Json, with_options
from svdstack.cli.runs import RUN_OPTIONS
from svdstack.cli.terminal import TerminalProgress, show_table
from svdstack.flags import Flag, Panel
from svdstack.io.options import ReadOptions
from svdstack.metrics.registry import find_metric
from svdstack.settings.settings import flag_of

if TYPE_CHECKING:
    import pandas as pd

_BAR_WIDTH = 40
_MOST_COLUMNS = 60
_TEXT_OPTIONS = ("sep", "columns", "encoding", "decimal")
_TIME_OPTIONS = ("date_order", "time_format", "ignore_times")
_TRAINING_PANELS = (Panel.MODELS, Panel.VALIDATION, Panel.RESULTS, Panel.MACHINES)


# It takes all the flags of `run`, and its help shows those about files.
@with_options(*RUN_OPTIONS, hidden=[n for n in RUN_OPTIONS if flag_of(n).panel in _TRAINING_PANELS])
def inspect(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="FILE", help="A table of any kind, a model file or a competition.toml."
        ),
    ] = None,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Show how a file, or all of a run's, are understood."""
    from svdstack.data.archive import is_archive
    from svdstack.results import api

    if file and is_archive(file):
        _inspect_model(file, as_json)
        return
    found = api.inspect(file, **settings)
    if found.notes:
        _show_notes(found.notes)
    if as_json:
        typer.echo(json.dumps(asdict(found)))
        return
    for table in found.tables:
        typer.echo(table.description)
        width = max(len(column.role) for column in table.columns[:_MOST_COLUMNS])
        roles = {
            f"  {c.name}": f"{c.role:<{width}}  {c.why}" for c in table.columns[:_MOST_COLUMNS]
        }
        _show_facts(roles)
        typer.echo()
    if not (found.users and found.items):
        return
    facts = {
        "rows": f"{found.rows:,}",
        "users": f"{found.users:,} ({found.rows / found.users:,.1f} rows each)",
        "items": f"{found.items:,} ({found.rows / found.items:,.1f} rows each)",
        "sparsity": f"{found.sparsity:.3%} of the matrix is empty",
        "duplicates": f"{found.duplicates:,}",
        "times": f"{found.first_time} to {found.last_time} UTC" if found.has_time else "none",
    }
    if found.history_rows:
        facts["history"] = f"{found.history_rows:,} more rows"
    facts["ratings"] = "none"
    if len(found.histogram) == 1:
        facts["ratings"] = f"all {found.rating_min:g}: filler, or implicit data"
    elif found.histogram:
        facts["ratings"] = (
            f"{found.rating_min:g} to {found.rating_max:g}, mean {found.rating_mean:.4f}"
        )
    _show_facts(facts)
    if len(found.histogram) > 1:
        typer.echo()
        _show_histogram(found.histogram)


def _inspect_model(file: Path, as_json: bool) -> None:
    from svdstack.results.serving import describe_model

    facts = describe_model(file)
    if as_json:
        typer.echo(json.dumps(facts))
        return
    _show_facts({name.replace("_", " "): _fact(value) for name, value in facts.items()})


def _fact(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_fact, value)) or "none"
    return format(value, {float: ",g", int: ","}.get(type(value), ""))


@with_options(
    *_TEXT_OPTIONS,
    *_TIME_OPTIONS,
    *("train_ratings", "history_marker", "rating_scale", "drop_bad_ratings", "grid", "duplicates"),
    *("implicit", "liked_from", "allow_seen", "in_order", "target_event"),
    context=Flag("Further columns to write to train and test.", metavar="LIST", parse_as=str),
    metric=Flag("With a list metric, the test asks for lists.", Panel.LISTS, "NAME"),
)
def split(
    file: Annotated[Path, typer.Argument(help="A file of ratings.")],
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("competition"),
    by: Annotated[
        Literal["random", "latest", "user-latest", "next", "new-users"],
        typer.Option("--by", "--split", help="Which ratings make the test set."),
    ] = "random",
    horizon: Annotated[
        str | None, typer.Option(metavar="TIME", help="The test set is the last 7d, 12h or 2w.")
    ] = None,
    test_share: Annotated[float, typer.Option(help="The test set's share of the ratings.")] = 0.1,
    new_user_share: Annotated[
        float,
        typer.Option(min=0.01, max=1, help="With --by new-users, their share of the test rows."),
    ] = 0.9,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed of the split.")] = 1234,
    force: Annotated[bool, typer.Option("--force", help="Replace files in the folder.")] = False,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Turn a ratings file into a local competition: train, test, sample and solution."""
    from svdstack.results import api

    settings |= {"test_share": test_share, "new_user_share": new_user_share}
    written = api.split(file, out, by=by, seed=seed, horizon=horizon, force=force, **settings)
    _show_notes(written.notes)
    paths = {name: str(path) for name, path in written.paths.items()}
    if as_json:
        counts = {"train_rows": written.train_rows, "test_rows": written.test_rows}
        typer.echo(json.dumps(paths | counts))
        return
    paths["train"] += f" ({written.train_rows:,} rows)"
    paths["test"] += f" ({written.test_rows:,} rows)"
    _show_facts(paths)


@with_options("metric", *_TEXT_OPTIONS, "submission_columns", "liked_from", "target_event", "group")
def score(
    submission: Annotated[Path, typer.Argument(help="The predictions.")],
    solution: Annotated[Path, typer.Argument(help="The true ratings of the same rows.")],
    metric: str | None = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Score a submission. Rows are matched by id; --columns is the solution's."""
    from svdstack.io.scoring import score_submission

    chosen = find_metric(metric or "rmse")
    result = score_submission(submission, solution, ReadOptions(**reading), chosen)
    _show_notes(result.notes)
    if as_json:
        facts = {"score": result.score, "rows": result.rows, "parts": result.parts}
        typer.echo(json.dumps({"metric": chosen.name} | facts))
        return
    scores = (
        {chosen.info.title: result.score} | ({} if metric else {"MAE": result.mae}) | result.parts
    )
    size = {"users" if chosen.submits == "list" else "rows": f"{result.rows:,}"}
    _show_facts({name: f"{value:.5f}" for name, value in scores.items()} | size)


def _show_notes(notes: Iterable[str]) -> None:
    typer.echo("\n".join(notes), err=True)


def _show_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts))
    for name, fact in facts.items():
        typer.echo(f"{name:<{width}}  {fact}")


def _show_histogram(counts: dict[str, int]) -> None:
    width, most = max(map(len, counts)), max(counts.values())
    for label, count in counts.items():
        bar = "#" * -(-_BAR_WIDTH * count // most)
        typer.echo(f"{label:>{width}}  {count:>{len(f'{most:,}')},}  {bar}".rstrip())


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
    *_TEXT_OPTIONS,
    *_TIME_OPTIONS,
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


@with_options(*_TEXT_OPTIONS, *_TIME_OPTIONS, "allow_missing_columns")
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
    """Give the best items that each user has not rated."""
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
