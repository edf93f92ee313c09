"""The commands that start a flow: demo, run, tune, train and blend."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from svdstack.cli import files
from svdstack.cli import read_flags as reading
from svdstack.cli import run_flags as flags
from svdstack.cli.results import show_run
from svdstack.cli.terminal import TerminalProgress
from svdstack.errors import InputError


def _competition_command(flow: str, description: str) -> Callable[..., None]:
    """`run`, `tune` and `inspect` take the same flags."""

    def command(
        config: flags.Config = None,
        train: flags.Train = None,
        test: flags.Test = None,
        sample_submission: flags.Sample = None,
        metric: flags.Metric = None,
        preset: flags.Preset = None,
        history: flags.History = None,
        user_features: flags.UserFeatures = None,
        item_features: flags.ItemFeatures = None,
        test_pairs: flags.TestPairs = None,
        models: flags.Models = None,
        trials: flags.Trials = None,
        set: flags.Set = None,
        time_limit: flags.TimeLimit = None,
        seed: flags.Seed = None,
        seeds: flags.Seeds = None,
        folds: flags.Folds = None,
        split: flags.Split = None,
        fold_seed: flags.FoldSeed = None,
        fold_file: flags.FoldFile = None,
        out: flags.Out = None,
        save: flags.Save = None,
        save_model: flags.SaveModel = None,
        force: flags.Force = None,
        upload_model: flags.UploadModel = None,
        name: flags.Name = None,
        workspace: flags.Workspace = None,
        as_json: flags.Json = False,
        threads: flags.Threads = None,
        scheduler: flags.Scheduler = None,
        sep: reading.Sep = None,
        columns: reading.Columns = None,
        test_columns: reading.TestColumns = None,
        history_columns: reading.HistoryColumns = None,
        submission_columns: reading.SubmissionColumns = None,
        encoding: reading.Encoding = None,
        features_encoding: reading.FeaturesEncoding = None,
        decimal: reading.Decimal = None,
        date_order: reading.DateOrder = None,
        time_format: reading.TimeFormat = None,
        ignore_times: reading.IgnoreTimes = False,
        train_ratings: reading.TrainRatings = None,
        history_marker: reading.HistoryMarker = None,
        rating_scale: reading.RatingScale = None,
        drop_bad_ratings: reading.DropBadRatings = False,
        duplicates: reading.Duplicates = None,
        round_to_scale: reading.RoundToScale = False,
        test_layout: reading.TestLayout = False,
        grid: reading.Grid = False,
        context: reading.Context = None,
        no_context: reading.NoContext = False,
        implicit: reading.Implicit = False,
        liked_from: reading.LikedFrom = None,
        allow_seen: reading.AllowSeen = None,
        in_order: reading.InOrder = False,
        positive_share: reading.PositiveShare = None,
    ) -> None:
        settings = flags.settings_among(locals(), "flow")
        if flow == "inspect":
            files.inspect(settings.pop("config"), as_json, settings)
            return
        from svdstack.flows import api

        with TerminalProgress() as progress:
            done = getattr(api, flow)(progress=progress, **settings)
        show_run(done, as_json)

    command.__name__, command.__doc__ = flow, description
    return command


run = _competition_command("run", "Tune the models, blend them and write a submission.")
tune = _competition_command("tune", "Only tune. A later run reuses the trials.")
inspect = _competition_command("inspect", "Show how a file, or all of a run's, are understood.")


def demo(
    metric: flags.Metric = None,
    preset: flags.Preset = None,
    models: flags.Models = None,
    trials: flags.Trials = None,
    seed: flags.Seed = None,
    out: flags.Out = None,
    force: flags.Force = None,
    workspace: flags.Workspace = None,
    as_json: flags.Json = False,
    threads: flags.Threads = None,
) -> None:
    """Run a synthetic competition from end to end, offline."""
    settings = flags.settings_among(locals())
    from svdstack.flows import api

    with TerminalProgress() as progress:
        done, noise_floor = api.demo(progress=progress, **settings)
    show_run(done, as_json, synthetic=True, noise_floor=noise_floor)
    if not as_json:
        floor = f" Its noise floor is a test RMSE of {noise_floor:.4f}." if noise_floor else ""
        typer.echo(f"\nThe data is synthetic.{floor}")


def train(
    model: Annotated[str, typer.Argument(help="Such as biased-svd, svdpp or svdpp-dual.")],
    train: flags.Train = None,
    test: flags.Test = None,
    sample_submission: flags.Sample = None,
    metric: flags.Metric = None,
    history: flags.History = None,
    user_features: flags.UserFeatures = None,
    item_features: flags.ItemFeatures = None,
    test_pairs: flags.TestPairs = None,
    factors: Annotated[int | None, flags.flag("Model", "--factors", "n_factors", "N")] = None,
    lr: Annotated[float | None, flags.flag("Model", "--lr", "learning_rate", "X")] = None,
    reg: Annotated[float | None, flags.flag("Model", "--reg", "reg, the penalty", "X")] = None,
    epochs: Annotated[int | None, flags.flag("Model", "--epochs", "n_epochs", "N")] = None,
    set: Annotated[
        list[str] | None, flags.flag("Model", "--set", "Any other, as in init_scale=0.05.", "P=V")
    ] = None,
    seed: Annotated[int | None, flags.flag("Model", "--seed", "random_state", "N")] = None,
    seeds: flags.Seeds = None,
    folds: flags.Folds = None,
    split: flags.Split = None,
    fold_seed: flags.FoldSeed = None,
    fold_file: flags.FoldFile = None,
    out: flags.Out = None,
    save: flags.Save = None,
    force: flags.Force = None,
    upload_model: flags.UploadModel = None,
    name: flags.Name = None,
    workspace: flags.Workspace = None,
    as_json: flags.Json = False,
    threads: flags.Threads = None,
    sep: reading.Sep = None,
    columns: reading.Columns = None,
    test_columns: reading.TestColumns = None,
    history_columns: reading.HistoryColumns = None,
    submission_columns: reading.SubmissionColumns = None,
    encoding: reading.Encoding = None,
    features_encoding: reading.FeaturesEncoding = None,
    decimal: reading.Decimal = None,
    date_order: reading.DateOrder = None,
    time_format: reading.TimeFormat = None,
    ignore_times: reading.IgnoreTimes = False,
    train_ratings: reading.TrainRatings = None,
    history_marker: reading.HistoryMarker = None,
    rating_scale: reading.RatingScale = None,
    drop_bad_ratings: reading.DropBadRatings = False,
    duplicates: reading.Duplicates = None,
    round_to_scale: reading.RoundToScale = False,
    test_layout: reading.TestLayout = False,
    grid: reading.Grid = False,
    context: reading.Context = None,
    no_context: reading.NoContext = False,
    implicit: reading.Implicit = False,
    liked_from: reading.LikedFrom = None,
    allow_seen: reading.AllowSeen = None,
    in_order: reading.InOrder = False,
    positive_share: reading.PositiveShare = None,
) -> None:
    """Fit one model, untuned. With --folds K, also store it as a member for blend."""
    settings = flags.settings_among(locals(), "model", "factors", "lr", "reg", "epochs")
    from svdstack.flows import api

    pins = settings.pop("set", {})
    params = {param.removeprefix(f"{model}."): value for param, value in pins.items()}
    named = {"n_factors": factors, "learning_rate": lr, "reg": reg, "n_epochs": epochs}
    params |= {param: value for param, value in named.items() if value is not None}
    with TerminalProgress() as progress:
        done = api.train(model, params, progress=progress, **settings)
    show_run(done, as_json)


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
        typer.Option("--trust-members", help="Take a --member even if it looks in-sample."),
    ] = False,
    models: Annotated[
        str | None, typer.Option(metavar="A,B", help="Only these of the stored members.")
    ] = None,
    metric: flags.Metric = None,
    round_to_scale: reading.RoundToScale = False,
    out: flags.Out = None,
    save_model: flags.SaveModel = True,
    force: flags.Force = None,
    upload_model: flags.UploadModel = None,
    name: flags.Name = None,
    workspace: flags.Workspace = None,
    as_json: flags.Json = False,
) -> None:
    """Stack stored predictions, with no training."""
    settings = flags.settings_among(locals(), "runs", "member")
    from svdstack.flows import api

    members = {label: (out_of_fold, test) for label, out_of_fold, test in member or []}
    if len(members) < len(member or []):
        raise InputError("Each --member needs a name of its own.")
    with TerminalProgress() as progress:
        done = api.blend(runs or [], members=members, progress=progress, **settings)
    show_run(done, as_json)
