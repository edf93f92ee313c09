"""The commands that work on a competition's files: inspect, split and score."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from svdstack.cli.options import RUN_OPTIONS, TEXT_OPTIONS, TIME_OPTIONS, Json, with_options
from svdstack.flags import Flag, Panel
from svdstack.io.options import ReadOptions
from svdstack.metrics.registry import find_metric
from svdstack.settings.settings import flag_of

_BAR_WIDTH = 40
_MOST_COLUMNS = 60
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
    *TEXT_OPTIONS,
    *TIME_OPTIONS,
    *("train_ratings", "history_marker", "rating_scale", "drop_bad_ratings", "grid", "duplicates"),
    *("implicit", "liked_from", "allow_seen", "in_order", "target_event", "group"),
    context=Flag("Further columns to write to train and test.", metavar="LIST", parse_as=str),
    metric=Flag("With a list metric, the test asks for lists.", Panel.LISTS, "NAME"),
)
def split(
    file: Annotated[Path, typer.Argument(help="A file of ratings or interactions.")],
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("competition"),
    by: Annotated[
        Literal["random", "latest", "user-latest", "next", "new-users"],
        typer.Option("--by", "--split", help="Which rows make the test set."),
    ] = "random",
    horizon: Annotated[
        str | None, typer.Option(metavar="TIME", help="The test set is the last 7d, 12h or 2w.")
    ] = None,
    test_share: Annotated[float, typer.Option(help="The test set's share of the rows.")] = 0.1,
    new_user_share: Annotated[
        float,
        typer.Option(min=0.01, max=1, help="With --by new-users, their share of the test rows."),
    ] = 0.9,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed of the split.")] = 1234,
    force: Annotated[bool, typer.Option("--force", help="Replace files in the folder.")] = False,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Turn one file into a local competition: train, test, sample and solution."""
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


@with_options("metric", *TEXT_OPTIONS, "submission_columns", "liked_from", "target_event", "group")
def score(
    submission: Annotated[Path, typer.Argument(help="The predictions.")],
    solution: Annotated[Path, typer.Argument(help="The answers for the same rows or users.")],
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
    for note in notes:
        typer.echo(note, err=True)


def _show_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts))
    for name, fact in facts.items():
        typer.echo(f"{name:<{width}}  {fact}")


def _show_histogram(counts: dict[str, int]) -> None:
    width, most = max(map(len, counts)), max(counts.values())
    for label, count in counts.items():
        bar = "#" * -(-_BAR_WIDTH * count // most)
        typer.echo(f"{label:>{width}}  {count:>{len(f'{most:,}')},}  {bar}".rstrip())
