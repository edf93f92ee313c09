"""The errors that a user can put right, and phrases for their messages."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import SupportsInt


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message says which, and what to do."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the traceback, which would be of no use to the user."""
        return [f"{type(self).__name__}: {self}"]


class DivergenceError(InputError):
    """Training blew up. The message names the learning rate, if the model has one."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, or a notebook's stop button, during a run."""

    def _render_traceback_(self) -> list[str]:
        return [f"KeyboardInterrupt: {self}"]


@contextmanager
def running_users_code(what: str) -> Iterator[None]:
    """Turn whatever a user's own code raises into an error that names it, and gives the line."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]  # after this one and its caller
        where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise InputError(f"{what} raised {type(error).__name__}{where}: {error}") from error


def name_of(function: object) -> str:
    """The name of a user's function, `partial` or callable object."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def counted(number: SupportsInt, noun: str) -> str:
    """`1 row`, or `1,024 rows`."""
    return f"{int(number):,} {noun}{'' if int(number) == 1 else 's'}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or an empty string if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
