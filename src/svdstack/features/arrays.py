"""What a model remembers of the arrays that it was trained on. Pickles name this module."""

from dataclasses import dataclass

from svdstack.features.tags import stored


@stored("Layout")
@dataclass(frozen=True)
class Layout:
    """How the training rows were laid out, to read later ones alike."""

    names: tuple[str, ...] = ()
    """The columns' names, if they had any."""
    moment: float | None = None
    """One of the times, in seconds, if there were any."""
