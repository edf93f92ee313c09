"""A run's settings, checked once. The command line, competition.toml and Python share them."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.fields import FieldInfo

from svdstack.errors import InputError, did_you_mean, name_of
from svdstack.flags import Flag, Panel
from svdstack.io.options import ReadOptions, is_frame, listed
from svdstack.metrics.metric import Metric
from svdstack.metrics.registry import METRICS, find_metric
from svdstack.settings.fields import (
    ByModel,
    Duration,
    Functions,
    Location,
    Models,
    Name,
    NameOrFolder,
    Seed,
    Source,
    Sources,
    merged_by_model,
    with_absolute_paths,
)
from svdstack.settings.members import (
    IMPLICIT_PRESETS,
    PRESETS,
    SEQUENCE_PRESETS,
    Member,
    Preset,
    parse_ranges,
)
from svdstack.storage.paths import shortest

SOURCES = (
    "train",
    "test",
    "sample_submission",
    "history",
    "user_features",
    "item_features",
    "test_history",
    "candidates",
)
INPUTS = (*SOURCES, "fold_file", "train_ratings")
READ_OPTIONS = tuple(
    field.name
    for field in dataclasses.fields(ReadOptions)
    if field.name != "allow_missing_columns"  # Only predict and recommend take it.
)
Function = TypeVar("Function", bound=Callable[..., object])


def _file_flag(text: str, panel: Panel = Panel.DATA, repeats: bool = False) -> Flag:
    return Flag(text, panel, "FILE", list[Path] if repeats else Path)


class Settings(BaseModel):
    """Each field here and in `read` is a flag, a key of competition.toml and a Python keyword.

    The commands' options and the functions' signatures are generated from these declarations.
    """

    # `--help` reads the fields, and does not need the validator to be built.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    train: Annotated[
        Sources, _file_flag("The ratings or interactions.", Panel.MAIN, repeats=True)
    ] = None
    test: Annotated[
        Source,
        _file_flag(
            "The pairs or users to predict. Any answers are only used for scoring.", Panel.MAIN
        ),
    ] = None
    sample_submission: Annotated[Source, _file_flag("The layout to submit in.", Panel.MAIN)] = None
    metric: Annotated[
        str | InstanceOf[Metric] | None,
        Flag(f"The competition's metric: {', '.join(METRICS)}.", Panel.MAIN, "NAME"),
    ] = None
    preset: Annotated[
        str, Flag("Which models, trials and folds.", Panel.MAIN, "|".join(PRESETS))
    ] = "default"

    history: Annotated[Sources, _file_flag("More pairs, with no ratings.", repeats=True)] = None
    test_history: Annotated[
        Source,
        _file_flag(
            "What each test user or session has done so far. It is not trained on.", Panel.LISTS
        ),
    ] = None
    candidates: Annotated[
        Source,
        _file_flag(
            "The only items to list, or each user's or group's own to put in order.", Panel.LISTS
        ),
    ] = None
    user_features: Annotated[Sources, _file_flag("A table about users.", repeats=True)] = None
    item_features: Annotated[Sources, _file_flag("A table about items.", repeats=True)] = None
    test_pairs: Annotated[
        bool, Flag("Use the test's pairs as history. On by default.", Panel.DATA)
    ] = True
    text_model: Annotated[
        NameOrFolder | None,
        Flag("Encode text with this sentence-transformers model.", Panel.DATA, "NAME|DIR"),
    ] = None
    later_rows: Annotated[
        bool, Flag("Let features count later impressions. On by default.", Panel.LISTS)
    ] = True
    read: Annotated[ReadOptions, AfterValidator(with_absolute_paths)] = ReadOptions()

    models: Annotated[
        Models | None,
        Flag("The models to use, in place of the preset's.", Panel.MODELS, "A,B", str),
    ] = None
    features: Annotated[
        Functions | None, Flag("Functions that give the re-ranker more columns.", Panel.MODELS)
    ] = None
    trials: Annotated[
        int | None,
        Field(ge=0, le=100_000),
        Flag("Tuning trials for each model. 0 for no tuning.", Panel.MODELS, "N"),
    ] = None
    set: Annotated[
        ByModel,
        Flag("Pin a parameter, as in svdpp.n_factors=200.", Panel.MODELS, "M.P=V", list[str]),
    ] = Field(default_factory=dict)
    search: Annotated[
        ByModel, Flag("For each model, the ranges to search in place of its own.", Panel.MODELS)
    ] = Field(default_factory=dict)
    time_limit: Annotated[
        Duration | None, Flag("Finish within 90s, 10m or 1h30m.", Panel.MODELS, "TIME", str)
    ] = None
    seed: Annotated[Seed, Flag("The seed of the models and the tuner.", Panel.MODELS, "N")] = 0
    seeds: Annotated[
        int | None, Field(ge=1, le=100), Flag("Average each model over N seeds.", Panel.MODELS, "N")
    ] = None

    folds: Annotated[
        int | None, Field(ge=2, le=100), Flag("The number of folds.", Panel.VALIDATION, "K")
    ] = None
    split: Annotated[
        Literal["auto", "random", "time", "user-latest", "next", "user", "item"],
        Flag(
            "auto (like the test file), random, time, user-latest, next, user or item.",
            Panel.VALIDATION,
            "HOW",
            str,
        ),
    ] = "auto"
    horizon: Annotated[
        Duration | None, Flag("Hold out the last 7d, 12h or 2w.", Panel.VALIDATION, "TIME", str)
    ] = None
    fold_seed: Annotated[Seed, Flag("The seed of the folds.", Panel.VALIDATION, "N")] = 0
    fold_file: Annotated[
        Source, _file_flag("Your own folds: user,item,fold.", Panel.VALIDATION)
    ] = None

    out: Annotated[Location | None, _file_flag("Where to write the submission.", Panel.RESULTS)] = (
        None
    )
    save: Annotated[Location | None, _file_flag("Where to write the model.", Panel.RESULTS)] = None
    save_model: Annotated[bool, Flag("Write the model file. On by default.", Panel.RESULTS)] = True
    force: Annotated[
        bool, Flag("Replace a file that no run wrote. Never an input.", Panel.RESULTS)
    ] = False
    upload_model: Annotated[
        bool, Flag("Send the model file to your MLflow server.", Panel.RESULTS)
    ] = False
    name: Annotated[Name | None, Flag("The run's name.", Panel.RESULTS, "NAME")] = None
    workspace: Annotated[
        Location, Flag("Where runs are kept, if not here.", Panel.RESULTS, "DIR")
    ] = Field(default_factory=Path.cwd)

    threads: Annotated[
        int | None,
        Field(ge=1),
        Flag("The most threads to use. All cores by default.", Panel.MACHINES, "N"),
    ] = None
    scheduler: Annotated[
        str | None, Flag("Train on this Dask cluster.", Panel.MACHINES, "ADDRESS")
    ] = None

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> Self:
        """Settings from flat mappings, later ones winning. None stands for "not given"."""
        fields: dict[str, Any] = {}
        for key, value in (item for layer in layers for item in layer.items()):
            check_known([key], RUN_SETTINGS)
            if value is not None and key in ("set", "search"):
                fields[key] = merged_by_model(fields.get(key, {}), key, value)
            elif value is not None:
                fields[key] = value
        read = {key: fields.pop(key) for key in READ_OPTIONS if key in fields}
        try:
            return cls.model_validate(fields | {"read": read})
        except ValidationError as error:
            raise InputError(_explain(error)) from None

    @field_validator("preset")
    @classmethod
    def _known_preset(cls, preset: str) -> str:
        if preset not in PRESETS:
            raise ValueError(f"the presets are {', '.join(PRESETS)}")
        return preset

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, ranges in self.search.items():
            parse_ranges(name, ranges)
        suits_a_file = self.split == "auto" or (self.split == "next" and self.list_length)
        if self.fold_file is not None and (self.folds or self.horizon or not suits_a_file):
            raise InputError(
                "--fold-file already says what the folds are. Drop --folds, --split and --horizon."
            )
        if self.horizon and self.split not in ("auto", "time"):
            raise InputError(f"--horizon holds out the last period. Drop --split {self.split}.")
        if self.save and not self.save_model:
            raise InputError("--save and --no-save-model contradict each other.")
        return self

    @property
    def n_trials(self) -> int:
        return self.chosen_preset.trials if self.trials is None else self.trials

    @property
    def chosen_preset(self) -> Preset:
        """It goes by the flags alone, so that members' settings are checked before any reading."""
        is_next = self.split == "next" or self.test_history is not None
        if self.list_length and is_next and not self._names_groups:
            return SEQUENCE_PRESETS[self.preset]
        presets = IMPLICIT_PRESETS if self.read.implicit or self.list_length else PRESETS
        return presets[self.preset]

    @property
    def _names_groups(self) -> bool:
        metric = self.chosen_metric()
        return bool(self.read.group or (metric and metric.needs_groups))

    @property
    def list_length(self) -> int | None:
        """The K of a list metric, and None for any other metric."""
        metric = self.chosen_metric()
        return metric.length if metric and metric.submits == "list" else None

    def chosen_metric(self) -> Metric | None:
        return find_metric(self.metric) if isinstance(self.metric, str) else self.metric

    @property
    def n_folds(self) -> int:
        return self.folds or self.chosen_preset.folds

    @property
    def n_threads(self) -> int:
        from svdstack.kernels.threads import usable_threads  # `--help` must not wait for Numba.

        return usable_threads(self.threads or -1)

    @property
    def wants_folds(self) -> bool:
        """Whether the user asked for folds. `train` makes none otherwise."""
        return (
            bool(self.folds or self.horizon) or self.fold_file is not None or self.split != "auto"
        )

    def flat(self) -> dict[str, Any]:
        """Every setting that has a value, by the name that `of` takes."""
        fields = {key: value for key, value in self if key != "read"}
        fields |= {key: getattr(self.read, key) for key in READ_OPTIONS}
        return {key: value for key, value in fields.items() if value is not None}

    @model_serializer
    def described(self) -> dict[str, Any]:
        """`flat()` as JSON, for the record and for Prefect's API. Tables become placeholders."""
        return {key: _described(value) for key, value in self.flat().items()}

    def sources(self) -> list[Any]:
        """The tables that `load_competition` takes, with paths relative to the current folder."""

        def short(source: Any) -> Any:
            return shortest(source) if isinstance(source, Path) else source

        given = {name: getattr(self, name) for name in SOURCES}
        if self._names_groups and self.list_length and self.candidates is None:
            given |= {"candidates": self.test, "test": None}
        return [[*map(short, x)] if isinstance(x, list) else short(x) for x in given.values()]

    def output_paths(self) -> dict[str, Path]:
        """The files that the user has named for the results, by their setting."""
        return {key: path for key, path in (("out", self.out), ("save", self.save)) if path}

    def input_paths(self) -> list[Path]:
        """Every file that these settings read."""
        given = self.flat()
        return [one for key in INPUTS for one in listed(given.get(key)) if isinstance(one, Path)]


DECLARATIONS = {name: field for name, field in Settings.model_fields.items() if name != "read"} | {
    field.name: FieldInfo.from_annotated_attribute(field.type, field.default)  # type: ignore[arg-type]
    for field in dataclasses.fields(ReadOptions)
}
"""The type, default and `Flag` of every setting."""
RUN_SETTINGS = (*(name for name in Settings.model_fields if name != "read"), *READ_OPTIONS)
BLEND_SETTINGS = (
    *("models", "metric", "round_to_scale", "out", "name"),
    *("save_model", "force", "upload_model", "workspace"),
)


def flag_of(setting: str) -> Flag:
    return next(part for part in DECLARATIONS[setting].metadata if isinstance(part, Flag))


def check_known(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"There is no setting {name!r}.{did_you_mean(name, known)}")


def with_keywords(settings: Sequence[str]) -> Callable[[Function], Function]:
    """List these settings in the signature and the docstring of a function that ends in `**`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        names = [name for name in settings if name not in signature.parameters]
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_default(name))
            for name in names
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords, rest])
        lines = (f"  {name}: {flag_of(name).help}" for name in names)
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keywords:", *lines])
        return function

    return decorate


def _default(setting: str) -> object:
    field = DECLARATIONS[setting]
    return None if field.default_factory else field.default


def _described(value: object) -> object:
    if isinstance(value, Member | Metric):
        return value.name
    if isinstance(value, list | tuple):
        return [_described(part) for part in value]
    if isinstance(value, Mapping):
        return {key: _described(part) for key, part in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    if callable(value):
        return name_of(value)
    if hasattr(value, "tocoo"):
        return "<sparse matrix>"
    return "<DataFrame>" if is_frame(value) else str(value)


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
        return str(cause)
    key = next(str(part) for part in first["loc"] if part != "read")
    reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if key == "models":
        reason = "give one or more names or Members"
    elif key == "features":
        return "features must be a list of functions, which only Python can give."
    elif key == "metric":
        reason = "give a name, or svdstack.Metric(name, function)"
    return f"--{key.replace('_', '-')} cannot be {str(first['input'])[:60]!r}: {reason}."
