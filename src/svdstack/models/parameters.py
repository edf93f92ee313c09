"""A model's settings: their valid values, the ranges that are tuned, and what `help()` says."""

import dataclasses
import inspect
import re
import textwrap
from dataclasses import dataclass
from typing import Annotated, TypeVar, dataclass_transform

from pydantic import Field

MAX_FACTORS = 1024
FactorCount = Annotated[int, Field(ge=1, le=MAX_FACTORS)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, lt=1)]

T = TypeVar("T", bound=type)
_HEADING = "Settings:"


@dataclass(frozen=True)
class Uniform:
    """A range of real numbers to tune in. With `log` it is uniform in their logarithm."""

    low: float
    high: float
    log: bool = False
    step: float | None = None


@dataclass(frozen=True)
class Integers:
    """A range of whole numbers to tune in, with both ends included."""

    low: int
    high: int
    log: bool = False
    step: int = 1


@dataclass(frozen=True)
class Choice:
    options: tuple[str | int | float | bool, ...]


Range = Uniform | Integers | Choice


@dataclass_transform(kw_only_default=True, eq_default=False)
def with_settings(model: T) -> T:
    """Make a model's class a dataclass of its settings, and list them all in its docstring.

    The docstring ends with the line `Settings:`, and under it an indented `name: meaning` for each
    setting that the class adds or redefines. Inherited ones and the defaults are filled in here.
    """
    text, _, own = inspect.cleandoc(model.__doc__ or "").partition(_HEADING)
    model.__doc__ = text or model.__name__
    dataclass(kw_only=True, eq=False, repr=False)(model)
    meanings = dict(re.findall(r"(?ms)^    (\w+): (.*?)(?=^    \w+: |\Z)", own))
    for name, meaning in getattr(model, "_meanings", {}).items():
        meanings.setdefault(name, meaning)
    defaults = {field.name: field.default for field in dataclasses.fields(model)}
    lines = [
        textwrap.fill(
            f"{name} = {defaults[name]!r}: {' '.join(meaning.split())}",
            width=92,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
        )
        for name, meaning in meanings.items()
    ]
    model.__doc__ = "\n".join([text.rstrip(), "", _HEADING, *lines])
    model._meanings = meanings  # type: ignore[attr-defined]
    # help() would print the validators, in the signature and among the class's attributes.
    model.__init__.__annotations__.clear()  # type: ignore[misc]
    model.__annotations__ = _Unlisted(inspect.get_annotations(model))
    return model


class _Unlisted(dict[str, object]):
    """A dict whose content `help()` does not show."""

    def __repr__(self) -> str:
        return "{...}"
