"""What a time written as a number counts, so that files and arrays are read alike."""

import numpy as np

from svdstack.features.ratings import Seconds

DAY = 86_400
LATEST = 1e11
"""In seconds, the year 5138. A larger number counts something finer."""
COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d(([0-5]\d){0,2}|\d{7}))?(\.0)?$"
_SPREADSHEET_DAY_OF_1970 = 25_569
_MOST_DAYS = 1e5
_TICKS = ("epoch seconds", "epoch milliseconds", "epoch microseconds", "epoch nanoseconds")
UNITS = ("day numbers", *_TICKS)


def find_unit(numbers: Seconds, moment: float | None = None) -> str:
    """By size, or by what puts them nearest to a known `moment`: a few rows cannot tell by size."""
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
