"""A run's settings, checked once. The command line, competition.toml and Python share them."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from svdstack.errors import InputError, did_you_mean
from svdstack.io.options import ReadOptions, is_frame, listed
from svdstack.metrics.metric import Metric
from svdstack.metrics.registry import find_metric
from svdstack.settings.members import (
    IMPLICIT_PRESETS,
    PRESETS,
    Member,
    Preset,
    check_name,
    parse_ranges,
)
from svdstack.storage.paths import shortest

SOURCES = ("train", "test", "sample_submission", "history", "user_features", "item_features")
INPUTS = (*SOURCES, "fold_file", "train_ratings")
READ_OPTIONS = tuple(
    field.name
    for field in dataclasses.fields(ReadOptions)
    if field.name != "allow_missing_columns"  # It is for a saved model, and no setting of a run.
)
_DURATION = re.compile(r"(?:([\d.]+)h)?(?:([\d.]+)m(?:in)?)?(?:([\d.]+)s?)?")


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


def _located(options: ReadOptions) -> ReadOptions:
    paths = {key: value for key, value in vars(options).items() if isinstance(value, Path)}
    absolute: dict[str, Any] = {key: _absolute(path) for key, path in paths.items()}
    return dataclasses.replace(options, **absolute)


def _source(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return _absolute(Path(value))
    if value is None or is_frame(value) or hasattr(value, "tocoo"):
        return value
    raise ValueError("it must be a path or a DataFrame, or a sparse matrix")


def _sources(value: Any) -> Any:
    sources = [_source(one) for one in listed(value)]
    paths = [source.resolve() for source in sources if isinstance(source, Path)]
    if len(set(paths)) < len(paths):
        raise ValueError("it names one file twice")
    return sources if len(sources) > 1 else next(iter(sources), None)


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := _DURATION.fullmatch(value.replace(" ", ""))):
        raise ValueError("write a time such as 90s, 10m or 1h30m")
    hours, minutes, seconds = (float(part or 0) for part in match.groups())
    return 3600 * hours + 60 * minutes + seconds


Source = Annotated[Any, AfterValidator(_source)]
Sources = Annotated[Any, AfterValidator(_sources)]
"""One, or a list of several that are joined."""
Location = Annotated[Path, AfterValidator(_absolute)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_seconds)]


class Settings(BaseModel):
    """Each field is a flag, a key of competition.toml and a keyword in Python.

    So is each field of `read`, with no nesting.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    train: Sources = None
    test: Source = None
    sample_submission: Source = None
    history: Sources = None
    user_features: Sources = None
    item_features: Sources = None
    read: Annotated[ReadOptions, AfterValidator(_located)] = ReadOptions()
    test_pairs: bool = True

    split: Literal["auto", "random", "time", "user-latest", "user", "item"] = "auto"
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    fold_seed: Seed = 0
    fold_file: Source = None

    metric: str | InstanceOf[Metric] | None = None
    preset: str = "default"
    models: Annotated[list[str | InstanceOf[Member]], Field(min_length=1)] | None = None
    set: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For each model, the parameters to pin."""
    search: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For each model, ranges to search in place of its own."""
    trials: Annotated[int, Field(ge=0, le=100_000)] | None = None
    time_limit: Seconds | None = None
    seed: Seed = 0
    seeds: Annotated[int, Field(ge=1, le=100)] | None = None

    out: Location | None = None
    save: Location | None = None
    save_model: bool = True
    force: bool = False
    """`out` and `save` may replace a file that no run of this workspace wrote."""
    upload_model: bool = False
    """Send the model file to an MLflow server other than the workspace's own."""
    name: Annotated[str, AfterValidator(check_name)] | None = None
    workspace: Location = Field(default_factory=Path.cwd)
    threads: Annotated[int, Field(ge=1)] | None = None
    scheduler: str | None = None

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> Self:
        """Settings from flat mappings, later ones winning. None stands for "not given"."""
        fields: dict[str, Any] = {}
        known = [*cls.model_fields.keys() - {"read"}, *READ_OPTIONS]
        for key, value in (item for layer in layers for item in layer.items()):
            if key not in known:
                raise InputError(f"There is no setting {key!r}.{did_you_mean(key, known)}")
            if value is not None and key in ("set", "search"):
                fields[key] = _merged(fields.get(key, {}), key, value)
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

    @field_validator("models", mode="before")
    @classmethod
    def _listed(cls, models: Any) -> Any:
        if isinstance(models, str):
            return [name.strip() for name in models.split(",") if name.strip()]
        return [models] if isinstance(models, Member) else models

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, ranges in self.search.items():
            parse_ranges(name, ranges)
        if self.fold_file is not None and (self.folds or self.split != "auto"):
            raise InputError(
                "--fold-file already says what the folds are. Drop --folds and --split."
            )
        if self.save and not self.save_model:
            raise InputError("--save and --no-save-model contradict each other.")
        return self

    @property
    def n_trials(self) -> int:
        return self.chosen_preset.trials if self.trials is None else self.trials

    @property
    def chosen_preset(self) -> Preset:
        presets = IMPLICIT_PRESETS if self.read.implicit or self.list_length else PRESETS
        return presets[self.preset]

    @property
    def list_length(self) -> int | None:
        """Under a list metric."""
        metric = self.chosen_metric()
        return metric.length if metric and metric.submits == "list" else None

    def chosen_metric(self) -> Metric | None:
        return find_metric(self.metric) if isinstance(self.metric, str) else self.metric

    @property
    def n_folds(self) -> int:
        return self.folds or self.chosen_preset.folds

    @property
    def wants_folds(self) -> bool:
        """Whether they were asked for, as they must be for `train` to make any."""
        return bool(self.folds) or self.fold_file is not None or self.split != "auto"

    def flat(self) -> dict[str, Any]:
        """Every setting that has a value, by the name that `of` takes."""
        fields = {key: value for key, value in self if key != "read"}
        fields |= {key: getattr(self.read, key) for key in READ_OPTIONS}
        return {key: value for key, value in fields.items() if value is not None}

    @model_serializer
    def described(self) -> dict[str, Any]:
        """The same as JSON, for the record and for Prefect's API. It holds no data."""
        return {key: _described(value) for key, value in self.flat().items()}

    def sources(self) -> list[Any]:
        """What `load_competition` takes, with paths as short as a message would give them."""

        def short(source: Any) -> Any:
            return shortest(source) if isinstance(source, Path) else source

        given = (getattr(self, name) for name in SOURCES)
        return [[*map(short, one)] if isinstance(one, list) else short(one) for one in given]

    def input_paths(self) -> list[Path]:
        """Every file that these settings read."""
        given = self.flat()
        return [one for key in INPUTS for one in listed(given.get(key)) if isinstance(one, Path)]


def _merged(earlier: dict[str, Any], key: str, later: Any) -> dict[str, Any]:
    """Takes `{"svdpp": {"reg": 0.1}}` and `{"svdpp.reg": 0.1}` alike."""
    if not isinstance(later, Mapping):
        raise InputError(f"{key} must map each model to its parameters, and is {later!r}.")
    merged = {name: dict(params) for name, params in earlier.items()}
    for name, value in later.items():
        if not isinstance(value, Mapping):
            if "." not in name:
                raise InputError(f"{key}: {name!r} needs a model's name, as in svdpp.{name}.")
            name, _, param = name.rpartition(".")
            value = {param: value}
        merged.setdefault(name, {}).update(value)
    return merged


def _described(value: Any) -> Any:
    if isinstance(value, Member | Metric):
        return value.name
    if isinstance(value, list | tuple):
        return [_described(part) for part in value]
    if isinstance(value, Mapping):
        return {key: _described(part) for key, part in value.items()}
    if isinstance(value, str | int | float | None):
        return value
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
    elif key == "metric":
        reason = "give a name, or svdstack.Metric(name, function)"
    return f"--{key.replace('_', '-')} cannot be {str(first['input'])[:60]!r}: {reason}."
