"""The flags of the commands that train. Each is named after its field of Settings."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from svdstack.errors import InputError
from svdstack.io.options import ReadOptions
from svdstack.metrics.registry import METRICS
from svdstack.settings.members import PRESETS

_FIRST = "Most runs need only these"


def flag(panel: str, name: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=text, metavar=metavar, show_default=False, rich_help_panel=panel)


def _file(name: str, text: str) -> Any:
    return flag("Data", name, text, "FILE")


Config = Annotated[
    Path | None,
    typer.Argument(metavar="competition.toml", help="Settings from a file. Flags win."),
]
Train = Annotated[
    list[Path] | None, flag(_FIRST, "--train", "The ratings or interactions. Repeatable.", "FILE")
]
Test = Annotated[
    Path | None,
    flag(_FIRST, "--test", "The pairs or users to predict. Answers are only scored.", "FILE"),
]
Sample = Annotated[
    Path | None, flag(_FIRST, "--sample-submission", "The layout to submit in.", "FILE")
]
History = Annotated[list[Path] | None, _file("--history", "Pairs that were looked at. Repeatable.")]
UserFeatures = Annotated[
    list[Path] | None, _file("--user-features", "A table about users. Repeatable.")
]
ItemFeatures = Annotated[
    list[Path] | None, _file("--item-features", "A table about items. Repeatable.")
]
TestPairs = Annotated[
    bool | None,
    flag("Data", "--test-pairs/--no-test-pairs", "Count test pairs as looked at. On by default."),
]

Metric = Annotated[
    str | None,
    flag(_FIRST, "--metric", f"What it is scored by: {', '.join(METRICS)}.", "NAME"),
]

Preset = Annotated[
    str | None, flag(_FIRST, "--preset", "Which models, trials and folds.", "|".join(PRESETS))
]
Models = Annotated[str | None, flag("Models", "--models", "These, not the preset's.", "A,B")]
Trials = Annotated[int | None, flag("Models", "--trials", "For each model. 0 for no tuning.", "N")]
Set = Annotated[
    list[str] | None,
    flag("Models", "--set", "Pin a parameter, as in svdpp.n_factors=200. Repeatable.", "M.P=V"),
]
TimeLimit = Annotated[
    str | None, flag("Models", "--time-limit", "Finish within 90s, 10m or 1h30m.", "TIME")
]
Seed = Annotated[int | None, flag("Models", "--seed", "For the models and the tuner.", "N")]
Seeds = Annotated[int | None, flag("Models", "--seeds", "Average each model over N seeds.", "N")]

Folds = Annotated[int | None, flag("Validation", "--folds", "The number of folds.", "K")]
Split = Annotated[
    str | None,
    flag(
        "Validation",
        "--split",
        "auto (like the test file), random, time, user-latest, user or item.",
        "HOW",
    ),
]
FoldSeed = Annotated[int | None, flag("Validation", "--fold-seed", "For the folds alone.", "N")]
FoldFile = Annotated[
    Path | None, flag("Validation", "--fold-file", "Your own folds: user,item,fold.", "FILE")
]

Out = Annotated[Path | None, flag("Results", "--out", "Where to write the submission.", "FILE")]
Save = Annotated[Path | None, flag("Results", "--save", "Where to write the model.", "FILE")]
SaveModel = Annotated[
    bool | None,
    flag("Results", "--save-model/--no-save-model", "Write the model file. On by default."),
]
Force = Annotated[
    bool | None, flag("Results", "--force", "Replace a file that no run wrote. Never an input.")
]
UploadModel = Annotated[
    bool | None, flag("Results", "--upload-model", "Send the model file to your MLflow server.")
]
Name = Annotated[str | None, flag("Results", "--name", "The run's name.", "NAME")]
Workspace = Annotated[
    Path | None, flag("Results", "--workspace", "Where runs are kept, if not here.", "DIR")
]
Json = Annotated[bool, flag("Results", "--json", "Print one JSON object and nothing else.")]

Threads = Annotated[
    int | None, flag("Machines", "--threads", "The most to use. All cores by default.", "N")
]
Scheduler = Annotated[
    str | None, flag("Machines", "--scheduler", "Train on this Dask cluster.", "ADDRESS")
]


def settings_among(arguments: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """The settings that were typed, out of a command's `locals()`."""
    switches = {field.name for field in fields(ReadOptions) if field.default is False}
    given = {
        name: value
        for name, value in arguments.items()
        if name not in ("as_json", *others) and not (name in switches and value is False)
    }
    if given.pop("no_context", False):
        if given.get("context") is not None:
            raise InputError("--context and --no-context contradict each other.")
        given["context"] = False
    if pins := given.pop("set", None):
        given["set"] = parse_pins(pins)
    return given


def parse_pins(pins: list[str]) -> dict[str, Any]:
    """`name=value` texts, where the value is a number, true, false or else a word."""
    parsed = {}
    for pin in pins:
        name, equals, text = (part.strip() for part in pin.partition("="))
        if not (name and equals and text):
            raise InputError(f"--set takes a name and a value, as in svdpp.reg=0.1, not {pin!r}.")
        parsed[name] = _value(text)
    return parsed


def _value(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)
