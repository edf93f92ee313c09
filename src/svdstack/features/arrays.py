"""What a model remembers of the arrays that it was trained on. Pickles name this module."""

from __future__ import annotations

from dataclasses import dataclass

from svdstack.features.columns import Kind
from svdstack.features.ratings import Pairs
from svdstack.features.tags import stored

Spellings = tuple[tuple[float, str], ...]
"""Each level of the ratings, from the lowest, and how the training file writes it."""


@stored("Layout")
@dataclass(frozen=True)
class Layout:
    """How the training rows were laid out, to read later ones alike."""

    names: tuple[str, ...] = ()
    """The names of the user's, the item's and any time's column, if they had any."""
    moment: float | None = None
    """One of the times, in seconds, if there were any."""
    context: tuple[tuple[str, Kind], ...] = ()
    marks: tuple[str, ...] = ()
    """The `mark` of each column of `context`."""
    spellings: Spellings = ()
    time_format: str = ""
    """How the times were written: their unit, the order of their dates, or `order` for none."""

    @staticmethod
    def of(
        pairs: Pairs, names: tuple[str, ...] = (), spellings: Spellings = (), time_format: str = ""
    ) -> Layout:
        return Layout(
            names[: 2 if pairs.times is None else 3],
            None if pairs.times is None else float(pairs.times[0]),
            tuple((name, column.kind) for name, column in pairs.context.items()),
            tuple(column.mark for column in pairs.context.values()),
            spellings,
            "" if pairs.times is None else time_format,
        )
