"""Declaring a dataclass as one that archives may hold, and checking one that was read back.

A model file may be anybody's, and kernels check no bounds. So every field is held to its
annotation, dtypes and finiteness included, and then to its class's `check(sizes)` if it has one,
which looks at shapes and ranges. A failed check raises ValueError.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from pkgutil import resolve_name
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    Protocol,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T", bound=type)

TAGS: dict[type, str] = {}


def stored(tag: str) -> Callable[[T], T]:
    """Let archives hold a dataclass. The tag and the fields' names are part of the format."""

    def register(kind: T) -> T:
        TAGS[kind] = tag
        return kind

    return register


MAY_BE_NAN = "NaN is a missing value"
"""As in `Annotated[Floats, MAY_BE_NAN]`. All other floats must be finite."""


class PublicName:
    """Stands in a pickle for `svdstack.<name>`, so that it names no module that may move."""

    def __init__(self, name: str) -> None:
        self._path = f"svdstack:{name}"

    def __call__(self, *arguments: object) -> object:
        return resolve_name(self._path)(*arguments)

    def __reduce__(self) -> tuple[Callable[[str], object], tuple[str]]:
        return resolve_name, (self._path,)


LARGEST_WEIGHT = 1e6
"""The limit on a stored weight, in standard deviations. Training diverges well before it."""


class Sizes(NamedTuple):
    """What the parts of one model must agree on."""

    n_users: int
    n_items: int
    n_members: int
    last_rated_user: int

    def check_tables(self, what: str, n_users: int, n_items: int) -> None:
        """A table's last row is for unknown codes. Fold-in adds rows for users, but not items."""
        require(self.last_rated_user < n_users - 1 and n_items > 1, f"there are too few {what}")


def checked_parts(value: Any, hint: Any, where: str, allow_nan: bool = False) -> list[Any]:
    """`value` and all that it nests, children first. Raises ValueError unless it fits `hint`."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return checked_parts(value, arguments[0], where, MAY_BE_NAN in arguments)
    if origin in (Union, UnionType):
        hint = next((one for one in arguments if _is_a(value, one)), arguments[0])
        return checked_parts(value, hint, where, allow_nan)
    if not _is_a(value, hint):
        raise ValueError(f"{where} has the wrong type")
    if not _is_finite(value, allow_nan):
        raise ValueError(f"{where} is not finite")
    found = []
    for name, part, part_hint in _parts(value, arguments):
        found += checked_parts(part, part_hint, f"{where}.{name}", allow_nan)
    return [*found, value]


def _is_a(value: Any, hint: Any) -> bool:
    """Looks no deeper than the value itself."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _is_a(value, arguments[0])
    if origin is Literal:
        return isinstance(value, str | int) and value in arguments
    if origin in (np.ndarray, NDArray):
        (kind,) = get_args(arguments[-1]) or arguments
        # Kernels compile for either width of float, and for no other.
        kinds = (np.float32, np.float64) if issubclass(kind, np.floating) else (kind,)
        return isinstance(value, np.ndarray) and value.dtype in kinds
    if origin is tuple:
        return isinstance(value, tuple) and (... in arguments or len(value) == len(arguments))
    if hint is float:
        return type(value) in (int, float)
    if Protocol in getattr(hint, "__bases__", ()):
        return is_dataclass(value)
    return hint is Any or isinstance(value, origin or hint)


def _is_finite(value: Any, allow_nan: bool) -> bool:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return bool(not np.isinf(value).any() if allow_nan else np.isfinite(value).all())
    return not isinstance(value, float) or math.isfinite(value)


def _parts(value: Any, arguments: tuple[Any, ...]) -> Iterator[tuple[object, Any, Any]]:
    """(name, part, hint)."""
    if is_dataclass(value):
        kind: type = type(value)
        for field in fields(value):
            yield field.name, getattr(value, field.name), _hints(kind)[field.name]
    elif isinstance(value, dict):
        for name, part in value.items():
            yield name, part, arguments[-1] if arguments else Any
    elif isinstance(value, tuple):
        for n, part in enumerate(value):
            yield n, part, arguments[0 if ... in arguments else n] if arguments else Any


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def shaped(what: str, shape: tuple[int, ...], *arrays: Any) -> None:
    for array in arrays:
        require(array is None or array.shape == shape, f"{what} do not have the shape {shape}")


def within(what: str, low: float, high: float, *arrays: Any) -> None:
    for array in arrays:
        if array is not None and np.size(array):
            require(low <= np.min(array) and np.max(array) <= high, f"{what} are out of range")


def ascending(what: str, values: NDArray[np.floating]) -> None:
    require(values.ndim == 1 and (values[:-1] <= values[1:]).all(), f"{what} are out of order")


def single_precision(*arrays: NDArray[np.floating]) -> None:
    require(all(array.dtype == np.float32 for array in arrays), "an array is not in 32 bits")
