"""The flags that say how to read files. Each is named after its field of ReadOptions."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from svdstack.cli.run_flags import flag
from svdstack.io import options
from svdstack.io.options import ReadOptions

_LISTS = "Interactions and lists"


def _flag(name: str, text: str, metavar: str | None = None, panel: str = "Reading files") -> Any:
    return flag(panel, name, text, metavar)


Sep = Annotated[str | None, _flag("--sep", "The separator: , ; :: tab space. Found if not given.")]
Columns = Annotated[
    str | None,
    _flag(
        "--columns",
        "What the columns hold: item,user,-,rating or user=NAME,item=NAME. "
        "For a user and then any number of items, user,items.",
        "LIST",
    ),
]
TestColumns = Annotated[str | None, _flag("--test-columns", "The test file's columns.", "LIST")]
HistoryColumns = Annotated[str | None, _flag("--history-columns", "The history's columns.", "LIST")]
SubmissionColumns = Annotated[
    str | None, _flag("--submission-columns", "A sample's or a submission's columns.", "LIST")
]
Encoding = Annotated[str | None, _flag("--encoding", "The text's encoding, if not UTF-8.")]
FeaturesEncoding = Annotated[
    str | None, _flag("--features-encoding", "That of the side tables, if it differs.")
]
Decimal = Annotated[str | None, _flag("--decimal", "The decimal mark, to settle 1,234.", "[.|,]")]
DateOrder = Annotated[
    options.DateOrder | None, _flag("--date-order", "Day or month first, to settle 01/02/2024.")
]
TimeFormat = Annotated[
    str | None,
    _flag("--time-format", "A pattern such as %d/%m/%Y %H:%M, or a unit: s, ms, us, ns, days."),
]
IgnoreTimes = Annotated[bool, _flag("--ignore-times", "Do not read the time column.")]
TrainRatings = Annotated[
    Path | None, _flag("--train-ratings", "A one-column file with the training pairs' ratings.")
]
HistoryMarker = Annotated[
    float | None, _flag("--history-marker", "A rating that means seen but not rated, such as 0.")
]
RatingScale = Annotated[
    str | None,
    _flag("--rating-scale", "The lowest and the highest rating, to settle a doubt.", "LOW,HIGH"),
]
DropBadRatings = Annotated[
    bool, _flag("--drop-bad-ratings", "Leave out and count rows whose rating is not a number.")
]
Duplicates = Annotated[
    options.Duplicates | None,
    _flag(
        "--duplicates",
        "For a pair rated twice. By default the later rating wins, unless the two differ in "
        "context or test pairs also occur in training: then all but copies are kept.",
    ),
]
RoundToScale = Annotated[
    bool,
    _flag(
        "--round-to-scale",
        "Round the submission to the steps of the rating scale.",
        panel="Results",
    ),
]
TestLayout = Annotated[
    bool,
    _flag(
        "--test-layout", "With no sample, submit in the test file's own layout.", panel="Results"
    ),
]
AllowMissingColumns = Annotated[
    bool,
    _flag("--allow-missing-columns", "Go on without times or context that the model needs."),
]
Grid = Annotated[bool, _flag("--grid", "The ratings are a grid of users by items.")]
Context = Annotated[
    str | None,
    _flag(
        "--context",
        "The further columns to use. By default, all that train and test share.",
        "LIST",
    ),
]
NoContext = Annotated[bool, _flag("--no-context", "Use no further columns.")]
Implicit = Annotated[
    bool, _flag("--implicit", "The rows are interactions. A list metric implies it.", panel=_LISTS)
]
LikedFrom = Annotated[
    float | None, _flag("--liked-from", "Only ratings from this one up are positives.", "X", _LISTS)
]
AllowSeen = Annotated[
    bool | None,
    _flag(
        "--allow-seen/--no-allow-seen",
        "Whether a list may hold what its user already has. By default, if users often come back.",
        panel=_LISTS,
    ),
]
InOrder = Annotated[bool, _flag("--in-order", "The training rows are in time order.", panel=_LISTS)]
PositiveShare = Annotated[
    float | None,
    _flag("--positive-share", "This share of each user's test pairs is true.", "X", _LISTS),
]


def read_options(arguments: Mapping[str, Any]) -> ReadOptions:
    """The reading flags among a command's arguments, which `locals()` gives."""
    names = {field.name for field in fields(ReadOptions)}
    return ReadOptions(**{k: v for k, v in arguments.items() if k in names and v is not None})
