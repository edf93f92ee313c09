"""The command that lists the models and the metrics."""

import json
import textwrap
from typing import Any

import typer

from svdstack.cli.files import Json
from svdstack.metrics.metric import Metric
from svdstack.metrics.registry import METRICS, find_metric

_SUBMITS = {"mean": "a number", "list": "K items for each user"}


def models(as_json: Json = False) -> None:
    """List the models, with what each is for and its settings, and the metrics."""
    from svdstack.models.registry import MODELS, RANKERS

    listed = {
        "For ratings and labels": [_model(name) for name in MODELS],
        "For lists and --implicit, with boosted on top": [_model(name) for name in RANKERS],
    }
    metrics = [_metric(name, find_metric(name.replace("@K", "@10"))) for name in METRICS]
    if as_json:
        every = [model for group in listed.values() for model in group]
        typer.echo(json.dumps({"models": every, "metrics": metrics}))
        return
    for title, group in listed.items():
        typer.secho(title, bold=True)
        for model in group:
            dual = " Also as -dual." * model["has_dual"]
            typer.echo(_wrapped(f"  {model['name']:<17}", model["purpose"] + dual))
            settings = " ".join(f"{name}={value}" for name, value in model["settings"].items())
            typer.secho(_wrapped(" " * 19, settings), dim=True)
        typer.echo()
    typer.echo("Change a setting with --set MODEL.NAME=VALUE.\n")
    typer.secho("Metrics", bold=True)
    for metric in metrics:
        better = "higher" if metric["higher_is_better"] else "lower"
        typer.echo(f"  {metric['name']:<17}{better} is better; submits {metric['submits']}")


def _wrapped(start: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=start, subsequent_indent=" " * len(start))


def _model(name: str) -> dict[str, Any]:
    from svdstack.models.registry import create

    model = create(name)
    shared = "dual", "early_stopping", "validation_fraction", "n_iter_no_change", "n_jobs"
    settings = {k: v for k, v in model.get_params().items() if k not in (*shared, "random_state")}
    facts = {"purpose": model.purpose, "has_dual": model.has_dual, "settings": settings}
    return {"name": name, "class": type(model).__name__, **facts}


def _metric(name: str, metric: Metric) -> dict[str, Any]:
    submits = _SUBMITS.get(metric.submits, f"a {metric.submits}")
    return {"name": name, "higher_is_better": metric.higher_is_better, "submits": submits}
