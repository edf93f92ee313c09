"""The time column of a file, a DataFrame or an array, in seconds since 1970."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.features.cells import as_floats
from svdstack.features.dates import DATE_START, YEAR_LAST, DateOrder, find_date_order, parse_dates
from svdstack.features.ratings import Seconds
from svdstack.features.time_units import COMPACT_DATE, LATEST, UNITS, find_unit, to_seconds
from svdstack.io.formats.sheet import Batch, Text, shown
from svdstack.io.formats.typed import as_text, kind_of_type, place_of_row
from svdstack.io.names import is_number
from svdstack.io.values import GROUPED_INTEGER, first_row

_ROUNDED_TIME = r"^\d([.,]\d{1,5})?E\+0*(8|9|1\d)$"
_HOUR = r"\d\d?(:\d\d){0,2} ?([aApP][mM])?"
_TIMES_OF_DAY = rf"{_HOUR} ?- ?{_HOUR}|(?=.*:){_HOUR}"
_WITHOUT = "do without times: --ignore-times, or in an estimator drop the column"


def looks_like_times(sample: Sequence[str]) -> bool:
    """Dates, or numbers too large to be ratings and large enough to be epoch times."""

    def is_time(value: str) -> bool:
        if re.match(GROUPED_INTEGER, value):
            value = re.sub(r"\D", "", value)
        if is_number(value):
            return abs(float(value.replace(",", "."))) >= 1e8
        return re.match(DATE_START, value) is not None

    return sum(map(is_time, sample)) > len(sample) / 2


def may_be_times(sample: Sequence[str]) -> bool:
    """Whether a column that is named for the time is one. `Weekend` and `18:30` are not."""
    dated = (value for value in sample if not re.fullmatch(_TIMES_OF_DAY, value))
    return any(is_number(value) or re.search(r"\d\d.*\d\d", value) for value in dated)


@dataclass(frozen=True)
class TimeFormat:
    """How one file writes its times. Settled on the first batch, so all batches agree."""

    name: str
    order: DateOrder | None = None

    @staticmethod
    def find(
        batch: Batch, column: int, order: DateOrder | None, moment: float | None = None
    ) -> "TimeFormat":
        """`moment` is a time that a trained model knows, which these should be near."""
        text = batch.column(column)
        head = text[:100].to_pylist()
        if sum(is_number(v) or bool(re.match(GROUPED_INTEGER, v)) for v in head) <= len(head) / 2:
            order = order or _date_order(batch, text)
            names = {None: "dates", "dmy": "day-first dates", "mdy": "month-first dates"}
            return TimeFormat(names[order], order)
        if pc.all(pc.match_substring_regex(text, COMPACT_DATE)).as_py():
            return TimeFormat("dates")
        return TimeFormat(find_unit(_time_numbers(batch, column), moment))

    def parse(self, batch: Batch, column: int) -> Seconds:
        text = batch.column(column)
        if self.name in UNITS:
            seconds = to_seconds(_time_numbers(batch, column), self.name)
        else:
            seconds = parse_dates(text, self.order)
        if not (valid := np.abs(seconds) < LATEST).all():
            row = int(valid.argmin())
            raise batch.error(
                row,
                f"{shown(text[row].as_py())} is not a time like the others ({self.name}). "
                f"Mend it, or {_WITHOUT}.",
            )
        return np.asarray(seconds, np.float64)


def seconds_of(column: pd.Series, name: str, moment: float | None) -> Seconds:
    """A column in memory, by the rules for a file's. Plain numbers skip the trip through text."""
    if kind_of_type(column) == "number" and not re.match(COMPACT_DATE, f"{column.max():.0f}"):
        numbers = column.to_numpy(np.float64, na_value=np.nan)
        seconds = to_seconds(numbers, find_unit(numbers, moment))
        if (np.abs(seconds) < LATEST).all():
            return seconds
    batch = Batch(
        len(column), [as_text(column)].__getitem__, lambda row: place_of_row(name, 0, row)
    )
    return TimeFormat.find(batch, 0, None, moment).parse(batch, 0)


def _time_numbers(batch: Batch, column: int) -> NDArray[np.float64]:
    text = batch.column(column)
    try:
        return np.asarray(text.cast(pa.int64()), np.float64)
    except pa.ArrowInvalid:
        if (row := first_row(pc.match_substring_regex(text, _ROUNDED_TIME))) is not None:
            raise batch.error(
                row,
                f"the time {shown(text[row].as_py())} looks rounded by a spreadsheet. "
                f"Use the original file, or {_WITHOUT}.",
            ) from None
        grouped = pc.match_substring_regex(text, GROUPED_INTEGER)
        # A time of 12.345 is a day and its fraction; one of 1.260.759.144 has no fraction.
        grouped = pc.and_(grouped, pc.greater(pc.utf8_length(text), 7))
        text = pc.if_else(grouped, pc.replace_substring_regex(text, "[^0-9]", ""), text)
        return as_floats(pc.replace_substring(text, ",", "."))


def _date_order(batch: Batch, text: Text) -> DateOrder | None:
    row = first_row(pc.match_substring_regex(text, YEAR_LAST))
    order = None if row is None else find_date_order(text)
    if row is not None and order is None:
        raise batch.error(
            row,
            f"the date {shown(text[row].as_py())} may have its day or its month first. Say "
            "which: --date-order dmy or --date-order mdy, or in Python pandas.to_datetime.",
        )
    return order
