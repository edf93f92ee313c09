"""Times in seconds since 1970: from numbers in any unit, from dates, or from the rows' order."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.arrays import Codes, Offsets, Seconds

DAY = 86_400
LATEST = 1e11
"""The year 5138 in seconds. A larger time is taken to be in a finer unit."""
COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d(([0-5]\d){0,2}|\d{7}))?(\.0)?$"
_SPREADSHEET_DAY_OF_1970 = 25_569
_MOST_DAYS = 1e5
_TICKS = ("epoch seconds", "epoch milliseconds", "epoch microseconds", "epoch nanoseconds")
UNITS = ("day numbers", *_TICKS)


def find_unit(numbers: Seconds, moment: float | None = None) -> str:
    """The unit that puts numeric times nearest to `moment`, or else that fits their size."""
    if moment is not None:
        middle = np.median(np.nan_to_num(numbers, posinf=0, neginf=0), keepdims=True)
        return min(UNITS, key=lambda unit: abs(to_seconds(middle, unit)[0] - moment))
    sizes = np.nan_to_num(np.abs(numbers), posinf=0)
    if sizes.max(initial=0) < _MOST_DAYS:
        return "day numbers"
    typical = np.median(sizes)
    return _TICKS[sum(typical >= LATEST * 1000**power for power in range(len(_TICKS) - 1))]


def to_seconds(numbers: Seconds, unit: str) -> Seconds:
    if unit == "day numbers":
        days: Seconds = numbers.clip(-1e9, 1e9) - _SPREADSHEET_DAY_OF_1970
        return np.round(days * DAY)
    ticks_a_second: int = 1000 ** _TICKS.index(unit)
    return numbers / ticks_a_second if ticks_a_second > 1 else numbers


DATE_START = (
    r"^(\d{1,4}[-/.年]\d\d?[-/.月]\d|\d\d?[- ][A-Za-z]{3,9}[- ,]+\d\d"
    r"|([A-Z][a-z]{2,8}\.?|\d\d?) \d\d?, \d{4}"
    r"|[A-Z][a-z]{2},? ([A-Z][a-z]{2} +\d|\d\d? [A-Z][a-z]{2} ))"
)
YEAR_LAST = r"^(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d\d)\b"
_ZONES = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CDT": -5, "EST": -5, "EDT": -4, "UTC": 0}
_ZONES |= {"GMT": 0, "CET": 1, "CEST": 2, "JST": 9}
"""Hours from UTC. Names that stand for several zones, such as CST and IST, are not here."""
_RESPELLINGS = (
    (r"^(\d{8,14})\.0$", r"\1"),  # It was held as a float.
    (r"^(\d{14})(\d{3})$", r"\1.\2"),
    (r"^(\d{8})[-_]?(\d\d|\d{4}|\d{6}(\.\d+)?)$", r"\1T\2"),
    (r"^(\d\d?) (\d\d?), (\d{4})$", r"\3-\1-\2"),  # Amazon's reviews.
    (r"^(\d{4})年(\d\d?)月(\d\d?)日", r"\1-\2-\3"),
    (r"(\d), (\d\d?:)", r"\1 \2"),
    (r"(:\d\d),(\d)", r"\1.\2"),
    (r"(?:GMT|UTC)([-+]\d[\d:]*).*", r"\1"),
    (r"([-+]\d\d:?\d\d|Z)( [A-Z]{3,5}|\[.*\])$", r"\1"),  # The offset says all.
)
"""Patterns and their replacements, applied in turn, that bring dates nearer to ISO 8601."""


def find_date_order(text: pa.Array) -> str | None:
    """`dmy` or `mdy`, if any date shows whether its day is first, as 19/9/2005 does."""
    text = text.filter(pc.match_substring_regex(text, YEAR_LAST))
    above_12 = r"(1[3-9]|[23]\d)[-/.]"
    signs = {f"^{above_12}": "dmy", rf"^\d\d?[-/.]{above_12}": "mdy", r"^\d\d?\.": "dmy"}
    shown = (o for sign, o in signs.items() if pc.match_substring_regex(text, sign).true_count)
    return next(shown, None)


def parse_dates(text: pa.Array, order: str | None) -> Seconds:
    """Parse dates to seconds, with NaN for other text. A date that names no zone is in UTC."""
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            return np.asarray(text.cast(kind).cast(pa.int64()), np.float64) / 1e6
        except pa.ArrowInvalid:
            continue
    encoded = text.dictionary_encode()
    dates = pd.Series(encoded.dictionary, dtype="str")
    for pattern, replacement in _RESPELLINGS:
        dates = dates.str.replace(pattern, replacement, regex=True)
    for zone in dates.str.extract(r"\d\d (?![AP]M)([A-Z]{3,4})\b")[0].dropna().unique():
        offset = f" {_ZONES[zone]:+03}:00" if zone in _ZONES else " ?"
        dates = dates.str.replace(f" {zone}", offset)
    if order:
        dates = dates.str.replace(YEAR_LAST, lambda date: _year_first(date, order), regex=True)
    parsed = pd.to_datetime(dates, format="ISO8601", errors="coerce", utc=True)
    # The lenient parser would make a date of "today" or "May", and guess the order of 1/2/2024.
    spelt_out = parsed.isna() & dates.str.contains(r"\d\d.*[A-Za-z]{2}|[A-Za-z]{3}.*\d.*\d\d")
    lenient = pd.to_datetime(dates[spelt_out], format="mixed", errors="coerce", utc=True)
    seconds = since_1970(parsed.where(dates.str.match(r"\d{4}")))
    seconds[spelt_out.to_numpy()] = since_1970(lenient)
    return seconds[np.asarray(encoded.indices, np.int32)]


def _year_first(date: re.Match[str], order: str) -> str:
    day, month = date.group(1, 2) if order == "dmy" else date.group(2, 1)
    century = "" if len(date[3]) == 4 else "19" if int(date[3]) >= 69 else "20"
    return f"{century}{date[3]}-{month:0>2}-{day:0>2}"


def since_1970(dates: pd.Series) -> Seconds:
    naive = dates.dt.tz_localize(None).to_numpy("datetime64[us]")
    seconds: Seconds = (naive - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    return seconds


END = 365.0 * DAY
"""When times come from the rows' order, they span a year, and this is the last row's."""
TEST_TIME = 1.07 * END
"""The time that test rows get then: about as long after training as held-out rows are."""


def times_from_order(users: Codes) -> Seconds:
    """Times that follow the rows' order.

    If each user's rows stand together, the order says nothing about different users' times. Every
    user's history is then stretched over the same span.
    """
    n_runs = 1 + np.count_nonzero(users[1:] != users[:-1])
    counts = np.bincount(users)
    if n_runs > np.count_nonzero(counts):
        return END * np.arange(1, len(users) + 1) / len(users)
    return np.asarray(END * (places_within(users) + 1) / counts[users])


def with_ties_in_order(users: Codes, times: Seconds) -> Seconds:
    """The times, moved by under a millisecond each so that a user's equal ones follow the rows."""
    order = np.lexsort((times, users))
    steps = step_numbers(users, times)[order]
    moments, sizes = times[order][places_within(steps) == 0], np.bincount(steps)
    gaps = np.diff(moments, append=np.inf)
    gaps[np.diff(users[order][places_within(steps) == 0], append=-1) != 0] = np.inf
    settled = np.empty(len(times))
    settled[order] = times[order] + places_within(steps) * (gaps.clip(max=1e-3) / sizes)[steps]
    return settled


def step_numbers(users: Codes, times: Seconds) -> Offsets:
    """A number for each step, which is a user's rows of one time. They count up in time."""
    order, steps = np.lexsort((times, users)), np.zeros(len(users), np.int64)
    steps[order[1:]] = np.cumsum((np.diff(users[order]) != 0) | (np.diff(times[order]) != 0))
    return steps


def places_within(groups: NDArray[np.integer]) -> NDArray[np.intp]:
    """Each row's number, from 0, in its run of equal values."""
    starts = np.flatnonzero(np.append(True, groups[1:] != groups[:-1]))[: len(groups)]
    return np.arange(len(groups)) - np.repeat(starts, np.diff(np.append(starts, len(groups))))
