"""The commands that make runs: demo, run, tune, train and blend, and the list of the models."""

from __future__ import annotations

import json
import textwrap
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from svdstack.cli.options import RUN_OPTIONS, Json, with_options
from svdstack.cli.terminal import TerminalProgress, show_run
from svdstack.errors import InputError
from svdstack.flags import Flag, Panel
from svdstack.metrics.metric import Metric
from svdstack.metrics.registry import METRICS, find_metric
from svdstack.settings.settings import BLEND_SETTINGS

_NOT_FOR_TRAIN = ("preset", "models", "trials", "time_limit", "save_model", "scheduler")
_SUBMITS = {"mean": "a number", "list": "K items for each user"}
Config = Annotated[
    Path | None,
    typer.Argument(metavar="competition.toml", help="Settings from a file. Flags win."),
]


@with_options(
    "metric", "preset", "models", "trials", "seed", "out", "force", "workspace", "threads"
)
def demo(
    kind: Annotated[
        Literal["ratings", "lists", "sessions"] | None,
        typer.Argument(metavar="KIND", help="By default ratings, or lists under a list --metric."),
    ] = None,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Run a synthetic competition of ratings, lists or sessions, offline."""
    from svdstack.flows.demo import demo as run_demo

    with TerminalProgress() as progress:
        done, noise_floor = run_demo(kind, progress=progress, **settings)
    show_run(done, as_json, synthetic=True, noise_floor=noise_floor)
    if not as_json:
        floor = f" Its noise floor is a test RMSE of {noise_floor:.4f}." if noise_floor else ""
        typer.echo(f"\nThe data is synthetic.{floor}")
        if kind is None:
            typer.echo("Other kinds of competition: svdstack demo lists, svdstack demo sessions")


@with_options(*RUN_OPTIONS)
def run(config: Config = None, as_json: Json = False, **settings: Any) -> None:
    """Tune the models, blend them and write a submission.

    For example: svdstack run --train train.csv --test test.csv --preset fast
    """
    from svdstack.flows import api

    with TerminalProgress() as progress:
        done = api.run(config, progress=progress, **settings)
    show_run(done, as_json)


# It takes all the flags of `run`, but writes neither a submission nor a model.
@with_options(*RUN_OPTIONS, hidden=("out", "save", "save_model", "round_to_scale", "test_layout"))
def tune(config: Config = None, as_json: Json = False, **settings: Any) -> None:
    """Only tune. A later run reuses the trials."""
    from svdstack.flows import api

    with TerminalProgress() as progress:
        done = api.tune(config, progress=progress, **settings)
    show_run(done, as_json)


@with_options(
    *(name for name in RUN_OPTIONS if name not in _NOT_FOR_TRAIN),
    set=Flag("Set a parameter, as in learning_rate=0.01.", Panel.MODELS, "P=V", list[str]),
    seed=Flag("The model's random_state.", Panel.MODELS, "N"),
)
def train(
    model: Annotated[str, typer.Argument(help="Such as biased-svd, svdpp or svdpp-dual.")],
    factors: Annotated[
        int | None,
        typer.Option(metavar="N", help="The model's n_factors.", rich_help_panel=Panel.MODELS),
    ] = None,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Fit one model, untuned. With --folds K, also store it as a member for blend."""
    from svdstack.flows import api

    pins = settings.pop("set", {}) | ({} if factors is None else {"n_factors": factors})
    params = {param.removeprefix(f"{model}."): value for param, value in pins.items()}
    with TerminalProgress() as progress:
        done = api.train(model, params, progress=progress, **settings)
    show_run(done, as_json)


@with_options(
    *BLEND_SETTINGS, models=Flag("Only these of the stored members.", Panel.MODELS, "A,B", str)
)
def blend(
    runs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN",
            help="Names or MLflow ids. By default, every run with the latest one's folds.",
        ),
    ] = None,
    member: Annotated[
        list[Any] | None,
        typer.Option(
            parser=lambda words: words,  # Typer passes one word or all three, by its version.
            metavar="NAME OOF_FILE TEST_FILE",
            help="Another tool's out-of-fold and test predictions. Repeatable.",
        ),
    ] = None,
    trust_members: Annotated[
        bool,
        typer.Option("--trust-members", help="Accept a --member even if it looks in-sample."),
    ] = False,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Stack stored predictions, with no training."""
    from svdstack.flows import api

    members = {label: (out_of_fold, test) for label, out_of_fold, test in member or []}
    if len(members) < len(member or []):
        raise InputError("Each --member needs a name of its own.")
    with TerminalProgress() as progress:
        done = api.blend(
            runs or [], members=members, trust_members=trust_members, progress=progress, **settings
        )
    show_run(done, as_json)


def models(as_json: Json = False) -> None:
    """List the models, with what each is for and its settings, and the metrics."""
    from svdstack.ensemble.members import Role
    from svdstack.models.registry import named

    listed = {
        "For ratings and labels": [
            _model_facts(name) for name in named(Role.SCORER, Role.RERANKER)
        ],
        "For lists and --implicit, with boosted on top": [
            _model_facts(name) for name in named(Role.RETRIEVER)
        ],
    }
    metrics = [_metric_facts(name, find_metric(name.replace("@K", "@10"))) for name in METRICS]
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


def _model_facts(name: str) -> dict[str, Any]:
    from svdstack.models.registry import create

    model = create(name)
    shared = "dual", "early_stopping", "validation_fraction", "n_iter_no_change", "n_jobs"
    settings = {k: v for k, v in model.get_params().items() if k not in (*shared, "random_state")}
    facts = {"purpose": model.purpose, "has_dual": model.has_dual, "settings": settings}
    return {"name": name, "class": type(model).__name__, **facts}


def _metric_facts(name: str, metric: Metric) -> dict[str, Any]:
    submits = _SUBMITS.get(metric.submits, f"a {metric.submits}")
    return {"name": name, "higher_is_better": metric.higher_is_better, "submits": submits}
