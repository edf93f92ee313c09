"""What a user can say about their files. Light to import, so that `--help` stays quick."""

import io
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator

from svdstack.errors import InputError
from svdstack.flags import Flag, Panel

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
    """How to read the files. Each field is a flag, a key of competition.toml and a keyword."""

    sep: Annotated[str | None, Flag("The separator: , ; :: tab space. Detected if not given.")] = (
        None
    )
    columns: Annotated[
        str | None,
        Flag(
            "What the columns hold: item,user,-,rating or user=NAME,item=NAME. "
            "For a user and then any number of items, user,items.",
            metavar="LIST",
        ),
    ] = None
    """Positions describe the training file, and a file with fewer columns is taken to lack the
    rating or the time. Names apply to every file."""
    test_columns: Annotated[str | None, Flag("The test file's columns.", metavar="LIST")] = None
    history_columns: Annotated[str | None, Flag("The history's columns.", metavar="LIST")] = None
    submission_columns: Annotated[
        str | None, Flag("A sample's or a submission's columns.", metavar="LIST")
    ] = None
    encoding: Annotated[str | None, Flag("The text's encoding, if not UTF-8.")] = None
    features_encoding: Annotated[str | None, Flag("The side tables' encoding, if it differs.")] = (
        None
    )
    decimal: Annotated[str | None, Flag("The decimal mark, to settle 1,234.", metavar="[.|,]")] = (
        None
    )
    date_order: Annotated[DateOrder | None, Flag("Day or month first, to settle 01/02/2024.")] = (
        None
    )
    time_format: Annotated[
        str | None, Flag("A pattern such as %d/%m/%Y %H:%M, or a unit: s, ms, us, ns, days.")
    ] = None
    ignore_times: Annotated[bool, Flag("Do not read the time column.")] = False
    train_ratings: Annotated[
        Path | None, Flag("A one-column file with the training pairs' ratings.")
    ] = None
    history_marker: Annotated[
        float | None, Flag("A rating that means seen but not rated, such as 0.")
    ] = None
    rating_scale: Annotated[
        str | tuple[float, float] | None,
        Flag(
            "The lowest and the highest rating. Every value between them is a rating.",
            metavar="LOW,HIGH",
        ),
    ] = None
    drop_bad_ratings: Annotated[
        bool, Flag("Leave out and count rows whose rating is not a number.")
    ] = False
    duplicates: Annotated[
        Duplicates | None,
        Flag(
            "For a pair rated twice: last, first, mean, keep or error. Else the data decides.",
            metavar="HOW",
        ),
    ] = None
    round_to_scale: Annotated[
        bool, Flag("Round the submission to the steps of the rating scale.", Panel.RESULTS)
    ] = False
    test_layout: Annotated[
        bool, Flag("With no sample, submit in the test file's own layout.", Panel.RESULTS)
    ] = False
    grid: Annotated[bool, Flag("The ratings are a grid of users by items.")] = False
    context: Annotated[
        bool | str | tuple[str, ...] | None,
        Flag(
            "The further columns to use. By default, all that train and test share.",
            metavar="LIST",
            parse_as=str,
            help_for_off="Use no further columns.",
        ),
    ] = None
    """True is like the default, but with no test file it takes all the columns."""
    implicit: Annotated[
        bool, Flag("The rows are interactions. A list metric implies it.", Panel.LISTS)
    ] = False
    liked_from: Annotated[
        float | None, Flag("Only ratings from this one up are positives.", Panel.LISTS, "X")
    ] = None
    allow_seen: Annotated[
        bool | None,
        Flag(
            "Whether a list may hold seen items. By default, if users often repeat an item.",
            Panel.LISTS,
        ),
    ] = None
    in_order: Annotated[bool, Flag("Each user's training rows are in time order.", Panel.LISTS)] = (
        False
    )
    group: Annotated[
        str | None,
        Flag("The column that says which candidates were shown together.", Panel.LISTS, "COLUMN"),
    ] = None
    target_event: Annotated[
        str | None,
        Flag("The kind of event to predict. The others are only input.", Panel.LISTS, "VALUE"),
        BeforeValidator(lambda value: str(value) if isinstance(value, int) else value),
    ] = None
    positive_share: Annotated[
        float | None, Flag("This share of each user's test pairs is positive.", Panel.LISTS, "X")
    ] = None
    allow_missing_columns: Annotated[
        bool, Flag("Go on without times or context that the model needs.")
    ] = False

    def __post_init__(self) -> None:
        for flag, value, choices in (
            ("--duplicates", self.duplicates, get_args(Duplicates)),
            ("--date-order", self.date_order, get_args(DateOrder)),
            ("--decimal", self.decimal, (".", ",")),
        ):
            if value is not None and value not in choices:
                allowed = " or ".join(map(repr, choices))
                raise InputError(f"{flag} must be {allowed}, not {value!r}.")
        if self.separator == "" or set(self.separator or "") & set('"\r\n'):
            raise InputError(f"--sep cannot be {self.sep!r}. Try ',', ';', '::', tab or space.")
        if self.positive_share is not None and not 0 < self.positive_share < 1:
            raise InputError(
                f"--positive-share must be between 0 and 1, such as 0.5, not {self.positive_share}."
            )
        if self.liked_from is not None and not math.isfinite(self.liked_from):
            raise InputError(f"--liked-from must be a rating, not {self.liked_from}.")
        if self.liked_from is not None and self.target_event is not None:
            raise InputError(
                "--liked-from and --target-event both say what a positive is. Drop one."
            )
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
    """The value of the `--columns` flag that applies to this kind of table, if any."""
    if purpose in ("ratings", "user features", "item features"):
        return None
    given: str | None = getattr(options, _OWN_FLAG.get(purpose, "columns"))
    return given


def columns_flag(purpose: Purpose) -> str:
    return "--" + _OWN_FLAG.get(purpose, "columns").replace("_", "-")


def says_lists(spec: str | None) -> bool:
    return (spec or "").lower().replace(" ", "") in ("user,items", "items")


def is_frame(source: object) -> bool:
    """Whether it is a table in memory: of pandas, Polars, Arrow or an Arrow-compatible library."""
    marks = ("iloc", "__arrow_c_stream__", "collect_schema")
    return any(hasattr(type(source), mark) for mark in marks) and getattr(source, "ndim", 2) == 2


def listed(sources: Any) -> list[Any]:
    """The value of a repeatable flag as a list, whether it was given none, one or several."""
    return [] if sources is None else [*sources] if isinstance(sources, list | tuple) else [sources]


def options_for(
    options: ReadOptions, lists: int | None, has_candidates: bool = False
) -> ReadOptions:
    """Complete the options for the task: `lists` implies --implicit. Contradictions are refused.

    `has_candidates` says that the lists are given candidates in order.
    """
    if options.group and not has_candidates:
        raise InputError(
            "--group is for each group's own candidates. Give them as --candidates, with a metric "
            "such as ndcg@10 or gauc."
        )
    implicit = options.implicit or lists is not None
    given = {
        "--liked-from": options.liked_from is not None,
        "--allow-seen": options.allow_seen,
        "--target-event": options.target_event is not None,
        "--positive-share": options.positive_share is not None,
    }
    if not implicit:
        if flag := next((flag for flag, is_given in given.items() if is_given), None):
            raise InputError(f"{flag} needs --implicit, or a list metric such as --metric map@10.")
        return options
    refused = {
        "--round-to-scale is for ratings, and these are interactions": options.round_to_scale,
        "--context is for ratings: an item that is only a candidate has none": not has_candidates
        and options.context,
        "--positive-share is for given pairs, not for lists": lists
        and not has_candidates
        and given["--positive-share"],
        "--test-layout is for pairs: lists follow --sample-submission": lists
        and options.test_layout,
    }
    if why := next((why for why, is_given in refused.items() if is_given), None):
        raise InputError(f"{why}. Drop it.")
    return replace(options, implicit=True, context=options.context if has_candidates else False)
