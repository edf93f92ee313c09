"""The fixed names under which archives store dataclasses, so that the classes may move."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T", bound=type)

TAGS: dict[type, str] = {}


def stored(tag: str) -> Callable[[T], T]:
    """Let archives hold a dataclass. The tag and the fields' names are part of the format."""

    def register(kind: T) -> T:
        TAGS[kind] = tag
        return kind

    return register
