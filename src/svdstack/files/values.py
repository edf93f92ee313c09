"""From the text in a column to ids, numbers and times."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features.ratings import Seconds
from svdstack.features.time_units import COMPACT_DATE, LATEST, UNITS, find_unit, to_seconds
from svdstack.files.names import is_number
from svdstack.files.options import DateOrder
from svdstack.files.tables.sheet import Batch, Text, shown

_PLAIN_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
_GROUPED = r"^[-+]?[1-9][0-9]{{0,2}}(\{0}[0-9]{{3}})+(\{1}[0-9]*)?$"
GROUPED_INTEGER = "^[1-9][0-9]{0,2}([,. \u00a0\u202f][0-9]{3})+$"
_ROUNDED_TIME = r"^\d([.,]\d{1,5})?E\+0*(8|9|1\d)$"
_YEAR_LAST = r"^(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d\d)\b"


def first_row(mask: Text) -> int | None:
    """The first true row of a PyArrow mask."""
    row: int = pc.index(mask, True).as_py()
    return None if row < 0 else row


def compound_pattern(sample: Sequence[str]) -> str | None:
    """A pattern whose groups `a` and `b` are the halves of ids such as `7_31` and `r7_c31`."""
    patterns = [r"^[rR](?P<a>\d+)_[cC](?P<b>\d+)$"]
    patterns += [rf"^(?P<a>[^{mark}]+)[{mark}](?P<b>[^{mark}]+)$" for mark in "_-:|"]
    for pattern in patterns:
        found = [match for value in sample if (match := re.match(pattern, value))]
        if len(found) >= 0.9 * len(sample):
            # In `user_7` the first half is a prefix and not an id.
            halves = {match["a"] for match in found}
            return pattern if len(halves) > 1 or re.search(r"\d", halves.pop()) else None
    return None


def parse_numbers(batch: Batch, column: int, decimal: str | None) -> NDArray[np.float64]:
    """NaN where the text is not a number."""
    text = batch.column(column)
    if decimal != ",":
        try:
            values = np.array(text.cast(pa.float64()))
        except pa.ArrowInvalid:
            pass
        else:
            if decimal is None and (values >= 100).any():
                _check_points(batch, text, values)
            return values
    mark = decimal or _find_decimal_mark(batch, text)
    thousands = "." if mark == "," else ","
    grouped = pc.match_substring_regex(text, _GROUPED.format(thousands, mark))
    text = pc.if_else(grouped, pc.replace_substring(text, thousands, ""), text)
    return _as_floats(pc.replace_substring(text, mark, "."))


def _as_floats(text: Text) -> NDArray[np.float64]:
    text = pc.replace_substring(text, "−", "-")
    text = pc.if_else(pc.match_substring_regex(text, _PLAIN_NUMBER), text, "nan")
    return np.array(text.cast(pa.float64()))


def _check_points(batch: Batch, text: Text, values: NDArray[np.float64]) -> None:
    """Among whole numbers such as 750, a lone 1.250 is more likely to be the larger."""
    has_point = pc.match_substring(text, ".")
    if (row := first_row(has_point)) is None or values[np.asarray(has_point)].max() == values.max():
        return
    if pc.all(pc.match_substring_regex(text.filter(has_point), GROUPED_INTEGER)).as_py():
        raise _unclear_mark(batch, text, row)


def _unclear_mark(batch: Batch, text: Text, row: int) -> InputError:
    return batch.error(
        row,
        f"the mark in {shown(text[row].as_py())} may set off decimals or thousands. "
        "Give the decimal mark: --decimal , or --decimal .",
    )


def _find_decimal_mark(batch: Batch, text: Text) -> str:
    with_comma = pc.match_substring_regex(text, r"^[-+−]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?$")
    if first_row(with_comma) is None:
        return "."
    could_group = pc.match_substring_regex(text, _GROUPED.format(",", "."))
    if first_row(pc.and_not(with_comma, could_group)) is None:
        row = first_row(with_comma)
    else:
        row = first_row(pc.match_substring_regex(text, _GROUPED.format(".", ",")))
    if row is not None:
        raise _unclear_mark(batch, text, row)
    return ","


def looks_like_times(sample: Sequence[str]) -> bool:
    """Dates, or numbers too large to be ratings and large enough to be epoch times."""

    def is_time(value: str) -> bool:
        if re.match(GROUPED_INTEGER, value):
            value = re.sub(r"\D", "", value)
        if is_number(value):
            return abs(float(value.replace(",", "."))) >= 1e8
        return bool(re.match(r"\d{1,4}[-/.]\d\d?[-/.]\d|\d\d?[- ]\w{3,9}[- ]\d\d", value))

    return sum(map(is_time, sample)) > len(sample) / 2


@dataclass(frozen=True)
class TimeFormat:
    """How one file writes its times. Settled on the first batch, so all batches agree."""

    name: str
    order: DateOrder | None = None

    @staticmethod
    def find(batch: Batch, column: int, order: DateOrder | None) -> "TimeFormat":
        text = batch.column(column)
        head = text[:100].to_pylist()
        if sum(is_number(v) or bool(re.match(GROUPED_INTEGER, v)) for v in head) <= len(head) / 2:
            order = order or _find_date_order(batch, text)
            names = {None: "dates", "dmy": "day-first dates", "mdy": "month-first dates"}
            return TimeFormat(names[order], order)
        if pc.all(pc.match_substring_regex(text, COMPACT_DATE)).as_py():
            return TimeFormat("dates")
        return TimeFormat(find_unit(_time_numbers(batch, column)))

    def parse(self, batch: Batch, column: int) -> Seconds:
        text = batch.column(column)
        if self.name in UNITS:
            seconds = to_seconds(_time_numbers(batch, column), self.name)
        else:
            seconds = _parse_dates(text, self.order)
        if not (valid := np.abs(seconds) < LATEST).all():
            row = int(valid.argmin())
            raise batch.error(
                row,
                f"{shown(text[row].as_py())} is not a time like the others ({self.name}). "
                "Mend it, or do without times: --ignore-times.",
            )
        return np.asarray(seconds, np.float64)


def _time_numbers(batch: Batch, column: int) -> NDArray[np.float64]:
    text = batch.column(column)
    try:
        return np.asarray(text.cast(pa.int64()), np.float64)
    except pa.ArrowInvalid:
        if (row := first_row(pc.match_substring_regex(text, _ROUNDED_TIME))) is not None:
            raise batch.error(
                row,
                f"the time {shown(text[row].as_py())} looks rounded by a spreadsheet. "
                "Use the original file, or do without times: --ignore-times.",
            ) from None
        grouped = pc.match_substring_regex(text, GROUPED_INTEGER)
        # A time of 12.345 is a day and its fraction; one of 1.260.759.144 has no fraction.
        grouped = pc.and_(grouped, pc.greater(pc.utf8_length(text), 7))
        text = pc.if_else(grouped, pc.replace_substring_regex(text, "[^0-9]", ""), text)
        return _as_floats(pc.replace_substring(text, ",", "."))


def _find_date_order(batch: Batch, text: Text) -> DateOrder | None:
    row = first_row(pc.match_substring_regex(text, _YEAR_LAST))
    if row is None:
        return None
    above_12 = r"(1[3-9]|[23]\d)[-/.]"
    if first_row(pc.match_substring_regex(text, rf"^({above_12}|\d\d?\.)")) is not None:
        return "dmy"
    if first_row(pc.match_substring_regex(text, rf"^\d\d?[-/]{above_12}")) is not None:
        return "mdy"
    raise batch.error(
        row,
        f"the date {shown(text[row].as_py())} may have its day or its month first. "
        "Say which: --date-order dmy or --date-order mdy.",
    )


def _parse_dates(text: Text, order: DateOrder | None) -> Seconds:
    """NaN where the text is not a date. A date that names no zone is in UTC."""
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            return np.asarray(text.cast(kind).cast(pa.int64()), np.float64) / 1e6
        except pa.ArrowInvalid:
            continue
    encoded = text.dictionary_encode()
    dates = pd.Series(encoded.dictionary, dtype="str")
    dates = dates.str.replace(r"^(\d{8})(\d{6})$", r"\1T\2", regex=True)
    if order:
        dates = dates.str.replace(_YEAR_LAST, lambda date: _year_first(date, order), regex=True)
    parsed = pd.to_datetime(dates, format="ISO8601", errors="coerce", utc=True)
    # The lenient parser would make a date of "today" or "May", and guess the order of 1/2/2024.
    spelt_out = parsed.isna() & dates.str.contains(r"\d\d.*[A-Za-z]{2}|[A-Za-z]{3}.*\d.*\d\d")
    lenient = pd.to_datetime(dates[spelt_out], format="mixed", errors="coerce", utc=True)
    seconds = _since_1970(parsed.where(dates.str.match(r"\d{4}")))
    seconds[spelt_out.to_numpy()] = _since_1970(lenient)
    return seconds[np.asarray(encoded.indices, np.int32)]


def _year_first(date: re.Match[str], order: DateOrder) -> str:
    day, month = date.group(1, 2) if order == "dmy" else date.group(2, 1)
    century = "" if len(date[3]) == 4 else "19" if int(date[3]) >= 69 else "20"
    return f"{century}{date[3]}-{month:0>2}-{day:0>2}"


def _since_1970(dates: pd.Series) -> Seconds:
    naive = dates.dt.tz_localize(None).to_numpy("datetime64[us]")
    seconds: Seconds = (naive - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    return seconds
