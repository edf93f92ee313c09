"""What a user can say about their files. Light to import, so that `--help` stays quick."""

import io
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from svdstack.errors import InputError

Purpose = Literal[
    "train",
    "test",
    "history",
    "sample",
    "submission",
    "solution",
    "folds",
    "ratings",
    "user features",
    "item features",
    "any",
]
"""What a table is for, which decides the columns that it needs. `any` is train or test."""

Duplicates = Literal["last", "first", "mean", "keep", "error"]
DateOrder = Literal["dmy", "mdy"]

TIME_UNITS = ("days", "s", "ms", "us", "ns")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class ReadOptions:
    """Each field is also a flag: `date_order` is `--date-order`."""

    sep: str | None = None
    columns: str | None = None
    """The training file's columns by position (`item,user,-,rating`), or any file's by name
    (`user=reviewer,rating=stars`). Narrower files are taken to lack the rating or the time."""
    test_columns: str | None = None
    history_columns: str | None = None
    submission_columns: str | None = None
    encoding: str | None = None
    features_encoding: str | None = None
    decimal: str | None = None
    date_order: DateOrder | None = None
    time_format: str | None = None
    """A pattern for `strptime`, or what numbers count: s, ms, us, ns or days."""
    ignore_times: bool = False
    train_ratings: Path | None = None
    """A one-column file with the rating of each row of the training file."""
    history_marker: float | None = None
    """A rating that means "seen but not rated"."""
    rating_scale: str | tuple[float, float] | None = None
    """The lowest and the highest rating, as `0,10`. Every value between them is a rating."""
    drop_bad_ratings: bool = False
    duplicates: Duplicates | None = None
    """If not given, repeats are kept where their context differs or the test has such too."""
    round_to_scale: bool = False
    test_layout: bool = False
    """With no sample, write the submission in the test file's own layout."""
    grid: bool = False
    """The training file has a row for each user and a column for each item."""
    context: bool | str | tuple[str, ...] | None = None
    """The further columns to use: `a,b`, a list, or False. By default those that training and
    test share. True is the same, but with no test file it is all of them."""
    implicit: bool = False
    """The rows are interactions, and any values are counts or labels. A list metric implies it."""
    liked_from: float | None = None
    """Only ratings from this one up are positives."""
    allow_seen: bool | None = None
    """Whether a list may hold items that its user already has. By default the data decides."""
    in_order: bool = False
    """The training rows are in time order, at least for each user."""
    positive_share: float | None = None
    """Of each user's test pairs, by the organiser's word."""
    allow_missing_columns: bool = False
    """A saved model may predict for rows that lack times or context that it was trained with."""

    def __post_init__(self) -> None:
        for flag, value, choices in (
            ("--duplicates", self.duplicates, get_args(Duplicates)),
            ("--date-order", self.date_order, get_args(DateOrder)),
            ("--decimal", self.decimal, (".", ",")),
        ):
            if value is not None and value not in choices:
                allowed = " or ".join(map(repr, choices))
                raise InputError(f"{flag} must be {allowed}, not {value!r}.")
        if self.separator is not None and (
            not self.separator or set(self.separator) & set('"\r\n')
        ):
            raise InputError(f"--sep cannot be {self.sep!r}. Try ',', ';', '::', tab or space.")
        if self.positive_share is not None and not 0 < self.positive_share < 1:
            raise InputError(
                f"--positive-share must be between 0 and 1, such as 0.5, not {self.positive_share}."
            )
        if self.liked_from is not None and not math.isfinite(self.liked_from):
            raise InputError(f"--liked-from must be a rating, not {self.liked_from}.")
        if self.time_format and "%" not in self.time_format and self.time_format not in TIME_UNITS:
            raise InputError(
                f"--time-format must be a pattern such as %d/%m/%Y, or one of "
                f"{', '.join(TIME_UNITS)}, not {self.time_format!r}."
            )
        if (ends := self.rating_range) and not ends[0] < ends[1]:
            raise InputError(
                f"--rating-scale takes two numbers such as 0,10, not {self.rating_scale}."
            )
        encodings = {"--encoding": self.encoding, "--features-encoding": self.features_encoding}
        for flag, encoding in encodings.items():
            try:
                io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
            except LookupError:
                raise InputError(
                    f"{flag} {encoding!r} is not known. Try cp1252, latin-1 or utf-16."
                ) from None

    @property
    def context_names(self) -> tuple[str, ...] | None:
        """The columns that `context` names, or None if the files are to say."""
        if self.context is None or isinstance(self.context, bool):
            return () if self.context is False else None
        names = self.context.split(",") if isinstance(self.context, str) else self.context
        return tuple(name.strip() for name in names if name.strip())

    @property
    def rating_range(self) -> tuple[float, float] | None:
        if (scale := self.rating_scale) is None:
            return None
        try:
            low, high = map(float, scale.split(",") if isinstance(scale, str) else scale)
        except (TypeError, ValueError):
            return math.nan, math.nan
        return low, high

    @property
    def needs_ratings(self) -> bool:
        return not self.implicit or self.liked_from is not None

    @property
    def separator(self) -> str | None:
        """`sep`, with a name such as `tab` turned into its character."""
        return _SEPARATOR_NAMES.get(self.sep or "", self.sep)


DEFAULT_OPTIONS = ReadOptions()


_OWN_FLAG = {
    "test": "test_columns",
    "history": "history_columns",
    "sample": "submission_columns",
    "submission": "submission_columns",
}


def given_columns(options: ReadOptions, purpose: Purpose) -> str | None:
    """What the flag of this table's own says. A side table has none."""
    if purpose in ("ratings", "user features", "item features"):
        return None
    given: str | None = getattr(options, _OWN_FLAG.get(purpose, "columns"))
    return given


def columns_flag(purpose: Purpose) -> str:
    return "--" + _OWN_FLAG.get(purpose, "columns").replace("_", "-")


def says_lists(spec: str | None) -> bool:
    return (spec or "").lower().replace(" ", "") in ("user,items", "items")


def is_frame(source: Any) -> bool:
    """A table in memory: of pandas, Polars, Arrow, or another library that speaks Arrow."""
    marks = ("iloc", "__arrow_c_stream__", "collect_schema")
    return any(hasattr(type(source), mark) for mark in marks) and getattr(source, "ndim", 2) == 2


def listed(sources: Any) -> list[Any]:
    """What a flag that may be repeated was given."""
    return [] if sources is None else [*sources] if isinstance(sources, list | tuple) else [sources]


def options_for(options: ReadOptions, lists: int | None) -> ReadOptions:
    """A list metric implies --implicit. Flags that contradict the kind of task are refused."""
    implicit = options.implicit or lists is not None
    given = {
        "--liked-from": options.liked_from is not None,
        "--allow-seen": options.allow_seen,
        "--positive-share": options.positive_share is not None,
    }
    if not implicit:
        if flag := next((flag for flag, is_given in given.items() if is_given), None):
            raise InputError(f"{flag} needs --implicit, or a list metric such as --metric map@10.")
        return options
    refused = {
        "--round-to-scale is for ratings, and these are interactions": options.round_to_scale,
        "--context is for ratings: an item that is only a candidate has none": options.context,
        "--positive-share is for given pairs, not for lists": lists and given["--positive-share"],
        "--test-layout is for pairs: lists follow --sample-submission": lists
        and options.test_layout,
    }
    if why := next((why for why, is_given in refused.items() if is_given), None):
        raise InputError(f"{why}. Drop it.")
    return replace(options, implicit=True, context=False)
