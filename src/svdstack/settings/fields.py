"""The types of the settings' fields, each with the check or conversion that it needs."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

from svdstack.errors import InputError
from svdstack.io.options import ReadOptions, is_frame, listed
from svdstack.settings.members import Member, check_name

_DURATION = re.compile(
    r"(?:([\d.]+)w)?(?:([\d.]+)d)?(?:([\d.]+)h)?(?:([\d.]+)m(?:in)?)?(?:([\d.]+)s?)?"
)


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


def with_absolute_paths(options: ReadOptions) -> ReadOptions:
    paths = {key: value for key, value in vars(options).items() if isinstance(value, Path)}
    absolute: dict[str, Any] = {key: _absolute(path) for key, path in paths.items()}
    return dataclasses.replace(options, **absolute)


def _source(value: object) -> object:
    if isinstance(value, str | os.PathLike):
        return _absolute(Path(value))
    if value is None or is_frame(value) or hasattr(value, "tocoo"):
        return value
    raise ValueError("it must be a path or a DataFrame, or a sparse matrix")


def _sources(value: object) -> object:
    sources = [_source(one) for one in listed(value)]
    paths = [source.resolve() for source in sources if isinstance(source, Path)]
    if len(set(paths)) < len(paths):
        raise ValueError("it names one file twice")
    return sources if len(sources) > 1 else next(iter(sources), None)


def _name_or_folder(value: object) -> object:
    is_folder = isinstance(value, str) and value and _absolute(Path(value)).is_dir()
    return str(_absolute(Path(str(value)))) if is_folder or isinstance(value, Path) else value


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (match := _DURATION.fullmatch(value.replace(" ", ""))):
        raise ValueError("write a time such as 90s, 10m, 1h30m or 7d")
    weeks, days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    return 3600 * (24 * (7 * weeks + days) + hours) + 60 * minutes + seconds


def _models(value: object) -> object:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return [value] if isinstance(value, Member) else value


def _functions(value: object) -> object:
    return [value] if callable(value) else value


Source = Annotated[Any, AfterValidator(_source)]
Sources = Annotated[Any, AfterValidator(_sources)]
"""One table, or a list of tables that are joined."""
Location = Annotated[Path, AfterValidator(_absolute)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Duration = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_seconds)]
Name = Annotated[str, AfterValidator(check_name)]
Models = Annotated[list[str | InstanceOf[Member]], Field(min_length=1), BeforeValidator(_models)]
Functions = Annotated[list[Callable[..., Any]], BeforeValidator(_functions)]
ByModel = dict[str, dict[str, Any]]
"""For each model's name, a value for each of some parameters."""


NameOrFolder = Annotated[str, Field(min_length=1), BeforeValidator(_name_or_folder)]


def merged_by_model(earlier: ByModel, key: str, later: object) -> ByModel:
    """Add `later`, written as `{"svdpp": {"reg": 0.1}}` or `{"svdpp.reg": 0.1}`, to `earlier`."""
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
