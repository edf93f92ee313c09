"""The errors that a user can put right, and phrases for their messages."""

import difflib
from collections.abc import Iterable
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


def counted(number: SupportsInt, noun: str) -> str:
    """`1 row`, or `1,024 rows`."""
    return f"{int(number):,} {noun}{'' if int(number) == 1 else 's'}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or an empty string if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
