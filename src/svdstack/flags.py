"""How a setting is described to users. `Settings` and `ReadOptions` annotate each field with it."""

from dataclasses import dataclass
from enum import StrEnum


class Panel(StrEnum):
    """The sections of a command's `--help`, in the order in which they are shown."""

    MAIN = "Most runs need only these"
    LISTS = "Lists, sessions and candidates"
    DATA = "More data"
    MODELS = "Models"
    VALIDATION = "Validation"
    RESULTS = "Results"
    MACHINES = "Machines"
    READING = "If a file is misread"


@dataclass(frozen=True)
class Flag:
    """What `--help` and `help()` say about a setting.

    The rest comes from the field: `date_order` is spelt `--date-order`, and a Boolean that is not
    off by default also gets a `--no-` form.
    """

    help: str
    panel: Panel = Panel.READING
    metavar: str | None = None
    parse_as: object = None
    """The command line's type, if it is not the first of the field's types. A list may repeat."""
    help_for_off: str | None = None
    """If given, a separate `--no-` flag sets the field to False."""
