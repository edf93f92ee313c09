"""The commands that only read and write files: inspect, split and score."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from svdstack.cli import read_flags as flags
from svdstack.cli.run_flags import Metric
from svdstack.metrics.registry import find_metric

BAR_WIDTH = 40
_MOST_COLUMNS = 60

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def inspect(config: Path | None, as_json: bool, settings: dict[str, Any]) -> None:
    from svdstack.data.archive import is_archive
    from svdstack.results import api

    if config and is_archive(config):
        _inspect_model(config, as_json)
        return
    found = api.inspect(config, **settings)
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


def _fact(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_fact, value)) or "none"
    return (
        f"{value:,g}" if isinstance(value, float) else f"{value:,}" if type(value) is int else value
    )


def split(
    file: Annotated[Path, typer.Argument(help="A file of ratings.")],
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("competition"),
    by: Annotated[
        Literal["random", "latest", "user-latest", "new-users"],
        typer.Option(help="Which ratings make the test set."),
    ] = "random",
    test_share: Annotated[float, typer.Option(help="The test set's share of the ratings.")] = 0.1,
    new_user_share: Annotated[
        float, typer.Option(min=0.01, max=1, help="With new-users, their share of the test rows.")
    ] = 0.9,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Fixes the split.")] = 1234,
    force: Annotated[bool, typer.Option("--force", help="Replace files in the folder.")] = False,
    as_json: Json = False,
    sep: flags.Sep = None,
    columns: flags.Columns = None,
    encoding: flags.Encoding = None,
    decimal: flags.Decimal = None,
    date_order: flags.DateOrder = None,
    time_format: flags.TimeFormat = None,
    ignore_times: flags.IgnoreTimes = False,
    train_ratings: flags.TrainRatings = None,
    history_marker: flags.HistoryMarker = None,
    rating_scale: flags.RatingScale = None,
    drop_bad_ratings: flags.DropBadRatings = False,
    grid: flags.Grid = False,
    duplicates: flags.Duplicates = None,
    context: Annotated[
        str | None, typer.Option(metavar="LIST", help="Further columns to write to train and test.")
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With a list metric, the test asks for lists."),
    ] = None,
    implicit: flags.Implicit = False,
    liked_from: flags.LikedFrom = None,
    allow_seen: flags.AllowSeen = None,
    in_order: flags.InOrder = False,
) -> None:
    """Turn a ratings file into a local competition: train, test, sample and solution."""
    options = flags.read_options(locals())
    from svdstack.results import api
    from svdstack.settings.settings import READ_OPTIONS

    shares: dict[str, Any] = {"test_share": test_share, "new_user_share": new_user_share}
    reading = {name: getattr(options, name) for name in READ_OPTIONS}
    written = api.split(
        file, out, by=by, seed=seed, metric=metric, force=force, **shares, **reading
    )
    _show_notes(written.notes)
    paths = {name: str(path) for name, path in written.paths.items()}
    if as_json:
        counts = {"train_rows": written.train_rows, "test_rows": written.test_rows}
        typer.echo(json.dumps(paths | counts))
        return
    paths["train"] += f" ({written.train_rows:,} rows)"
    paths["test"] += f" ({written.test_rows:,} rows)"
    _show_facts(paths)


def score(
    submission: Annotated[Path, typer.Argument(help="The predictions.")],
    solution: Annotated[Path, typer.Argument(help="The true ratings of the same rows.")],
    metric: Metric = None,
    as_json: Json = False,
    sep: flags.Sep = None,
    columns: flags.Columns = None,
    submission_columns: flags.SubmissionColumns = None,
    encoding: flags.Encoding = None,
    decimal: flags.Decimal = None,
    liked_from: flags.LikedFrom = None,
) -> None:
    """Score a submission. Rows are matched by id; --columns is the solution's."""
    options = flags.read_options(locals())
    from svdstack.io.scoring import score_submission

    chosen = find_metric(metric or "rmse")
    result = score_submission(submission, solution, options, chosen)
    _show_notes(result.notes)
    if as_json:
        fields = {name: value for name, value in asdict(result).items() if name != "notes"}
        typer.echo(json.dumps({"metric": chosen.name} | fields))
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
        bar = "#" * -(-BAR_WIDTH * count // most)
        typer.echo(f"{label:>{width}}  {count:>{len(f'{most:,}')},}  {bar}".rstrip())
