"""Columns of ratings, labels or scores as numbers, and columns of times as seconds since 1970."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.arrays import Doubles, Floats, Seconds
from svdstack.data.interactions import Layout, Spellings
from svdstack.data.text import GROUPED, MISSING, as_floats, with_decimal_mark
from svdstack.data.times import (
    COMPACT_DATE,
    DATE_START,
    DAY,
    LATEST,
    UNITS,
    YEAR_LAST,
    find_date_order,
    find_unit,
    parse_dates,
    since_1970,
    to_seconds,
)
from svdstack.io.cells import Cells
from svdstack.io.formats import Text, shown
from svdstack.io.id_columns import GROUPED_INTEGER
from svdstack.io.names import is_number
from svdstack.io.options import TIME_UNITS, ReadOptions
from svdstack.io.table import RawTable
from svdstack.metrics.evaluator import MAX_LEVELS

MAX_RATING = 1e15
_Float = TypeVar("_Float", bound=np.floating)
BOOLEANS = {"false": 0, "true": 1, "no": 0, "yes": 1, "n": 0, "y": 1, "f": 0, "t": 1}
_WITH_COMMA = r"^[-+−]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?$"


def are_numbers(texts: Sequence[str], share: float = 0.5) -> bool:
    return bool(texts) and sum(map(is_number, texts)) >= share * len(texts)


def are_booleans(texts: Sequence[str]) -> bool:
    """Whether all are words such as yes and no, or true and false. They are read as 1 and 0."""
    words = {text.lower() for text in texts} - {*MISSING}
    return bool(words) and words <= BOOLEANS.keys()


def are_ratings(texts: Sequence[str]) -> bool:
    return (are_numbers(texts) and not looks_like_times(texts)) or are_booleans(texts)


def are_labels(texts: Sequence[str]) -> bool:
    """Whether all are boolean words, or 0, 1 or -1."""
    return are_booleans(texts) or all(re.fullmatch(r"(0|-?1)([.,]0+)?", text) for text in texts)


def read_numbers(
    cells: Cells, table: RawTable, decimal: str | None, dtype: type[_Float]
) -> NDArray[_Float]:
    """A column as numbers, with NaN where a cell is no number or is too large for a rating."""
    if cells.holds_numbers and (cells.declared is not None or decimal != ","):
        numbers = cells.values.to_numpy(zero_copy_only=False)
        fit = (
            len(numbers)
            and -MAX_RATING <= float(numbers.min()) <= float(numbers.max()) <= MAX_RATING
        )
        return np.array(numbers if fit else _within_limits(numbers), dtype)
    labels, codes = cells.encoded()
    if are_booleans(cells.examples):
        found = pc.index_in(pc.utf8_lower(labels), pa.array(BOOLEANS.keys(), labels.type))
        numbers = np.array(pa.array(BOOLEANS.values(), pa.float64()).take(found).fill_null(np.nan))
    else:
        numbers = with_decimal_mark(labels, decimal or _decimal_mark(cells, labels, table))
    return np.asarray(_within_limits(numbers).astype(dtype)[codes], dtype)


def _within_limits(numbers: NDArray[np.number]) -> Doubles:
    return np.where(np.abs(numbers.astype(float)) <= MAX_RATING, numbers, np.nan)


def _decimal_mark(cells: Cells, labels: Text, table: RawTable) -> str:
    """Find a column's decimal mark. If it is ambiguous, as in `1,250`, other columns decide."""

    def matching(pattern: str) -> Text:
        return pc.match_substring_regex(labels, pattern)

    could_group, with_comma = matching(GROUPED.format(",", ".")), matching(_WITH_COMMA)
    if pc.and_not(with_comma, could_group).true_count:
        return ","
    doubtful = _WITH_COMMA if with_comma.true_count else None
    with suppress(pa.ArrowInvalid):
        sizes, has_point = np.asarray(labels.cast(pa.float64())), np.asarray(matching(r"\."))
        are_grouped = has_point.any() and np.asarray(matching(GROUPED_INTEGER))[has_point].all()
        if are_grouped and sizes.max() >= 100 and sizes[has_point].max() < sizes.max():
            doubtful = GROUPED_INTEGER
    if doubtful is None or (row := cells.find(doubtful)) is None:
        return "."
    beside = [text for other in table.columns if other is not cells for text in other.examples]
    marks = {mark for mark in ".," if any(re.fullmatch(rf"\d+\{mark}\d\d?", t) for t in beside)}
    if len(marks) == 1:
        return marks.pop()
    raise table.error(
        row,
        f"the mark in {shown(cells[row])} may set off decimals or thousands. "
        "Give the decimal mark: --decimal , or --decimal .",
    )


def spellings_of(cells: Cells, ratings: Floats) -> Spellings:
    """How the file first writes each rating level. Empty if there are too many levels."""
    if len(pd.unique(ratings[:100_000])) > MAX_LEVELS + 1:
        return ()
    levels = np.sort(pd.unique(ratings))
    levels = levels[~np.isnan(levels)]
    if len(levels) > MAX_LEVELS:
        return ()
    return tuple((float(x), _spelling(cells[int((ratings == x).argmax())], x)) for x in levels)


def _spelling(text: str, level: np.float32) -> str:
    """A level's text with a decimal point and no thousands separator, safe for any submission."""
    text = text.replace(",", ".")
    is_plain = "e" not in text.lower() and np.float32(pd.to_numeric(text, errors="coerce")) == level
    if is_plain or text.lower() in BOOLEANS:
        return text
    return np.format_float_positional(level, trim="-")


_ROUNDED_TIME = r"^\d([.,]\d{1,5})?E\+0*(8|9|1\d)$"
_HOUR = r"\d\d?(:\d\d){0,2} ?([aApP][mM])?"
_TIMES_OF_DAY = rf"{_HOUR} ?- ?{_HOUR}|(?=.*:){_HOUR}"
_WITHOUT = "do without times: --ignore-times, or in an estimator drop the column"
_ORDERS = {None: "dates", "dmy": "day-first dates", "mdy": "month-first dates"}
_EARLIEST_EPOCH = 1e8
"""In seconds. A smaller number is taken for a counter or a day, not a time before 1973."""
_FARTHEST = 40 * 365 * DAY
"""The largest believable distance between two files' times."""
_PATTERNS_OF_DIGITS = ("%y%m%d", "%d%m%y", "%m%d%y", "%y%m%d%H", "%d%m%Y", "%m%d%Y")
_EPOCH = pd.Timestamp(0)


def looks_like_times(texts: Sequence[str]) -> bool:
    """Whether most are dates, or numbers large enough to be epoch times."""

    def is_time(text: str) -> bool:
        if re.match(GROUPED_INTEGER, text):
            text = re.sub(r"\D", "", text)
        if is_number(text):
            is_large = abs(float(text.replace(",", "."))) >= _EARLIEST_EPOCH
            return is_large or re.match(COMPACT_DATE, text) is not None
        return re.match(DATE_START, text) is not None

    return sum(map(is_time, texts)) > len(texts) / 2


def may_be_times(texts: Sequence[str]) -> bool:
    """Whether a column that is named like a time may hold dates. `Weekend` and `18:30` do not."""
    dated = (text for text in texts if not re.fullmatch(_TIMES_OF_DAY, text))
    return any(is_number(text) or re.search(r"\d\d.*\d\d", text) for text in dated)


def read_times(
    cells: Cells,
    table: RawTable,
    options: ReadOptions,
    trained: Layout,
    beside: Sequence[RawTable] = (),
) -> tuple[Seconds, str]:
    """The times in seconds, and their format. Tables `beside` it may settle the dates' order."""
    seconds, how = _parsed(cells, table, options, trained, beside)
    if len(seconds) and not -LATEST < seconds.min() <= seconds.max() < LATEST:
        valid = np.abs(seconds) < LATEST
        row = int(valid.argmin())
        if not cells[row]:
            problem = "the time is empty. Fill it in"
        elif valid.any():
            problem = f"{shown(cells[row])} is not a time like the others ({how}). Mend it"
        else:
            problem = (
                f"times such as {shown(cells[row])} are not understood. Write any zone as an "
                "offset such as +02:00, or give their pattern, as --time-format '%d/%m/%Y %H:%M'"
            )
        raise table.error(row, f"{problem}, or {_WITHOUT}.")
    if trained.moment is not None and trained.time_format not in ("", "order") and len(seconds):
        counts_on = how == trained.time_format and _is_counter(trained)
        if not counts_on and np.abs(seconds - trained.moment).min() > _FARTHEST:
            raise table.error(
                0,
                f"the time {shown(cells[0])} ({how}) is decades from those of the training rows, "
                f"such as {moment_text(trained.moment)} ({trained.time_format}). Write them "
                f"alike, or {_WITHOUT}.",
            )
    return seconds, how


def moment_text(seconds: float) -> str:
    return str(np.datetime64(round(seconds), "s")).replace("T", " ")


def _parsed(
    cells: Cells, table: RawTable, options: ReadOptions, trained: Layout, beside: Sequence[RawTable]
) -> tuple[Seconds, str]:
    told, some = options.time_format or "", cells.examples
    if pa.types.is_timestamp(cells.values.type):
        ticks = cells.values.cast(pa.int64()).to_numpy(zero_copy_only=False)
        return ticks / 1000.0 ** TIME_UNITS[1:].index(cells.values.type.unit), "dates"
    patterns = [p for p in (told, trained.time_format) if follow_pattern(some, p)]
    if not patterns and told not in TIME_UNITS and trained.moment is None:
        patterns = _patterns_of_digits(cells, table)
    if patterns:
        labels, codes = cells.encoded()
        return _by_pattern(labels.to_pylist(), patterns[0])[codes], patterns[0]
    is_compact = told not in TIME_UNITS and all(re.match(COMPACT_DATE, text) for text in some)
    n_numbers = sum(is_number(text) or bool(re.match(GROUPED_INTEGER, text)) for text in some)
    if n_numbers > len(some) / 2 and not is_compact:
        numbers = _numbers(cells, table)
        unit = UNITS[TIME_UNITS.index(told)] if told in TIME_UNITS else _unit(numbers, trained)
        seconds = to_seconds(numbers, unit)
        if unit in UNITS[2:] and np.nanmedian(seconds[:: 1 + len(cells) // 999]) > _EARLIEST_EPOCH:
            # Parts that were joined may count in a coarser unit, and would all fall in 1970.
            seconds[(numbers > _EARLIEST_EPOCH) & (seconds < 30 * DAY)] = np.nan
        return seconds, unit
    labels, codes = cells.encoded()
    order: str | None = options.date_order or find_date_order(labels)
    if order is None and (row := cells.find(YEAR_LAST)) is not None:
        order = _order_shown_by(cells[row], [table, *beside], trained)
        if order is None:
            raise table.error(
                row,
                f"the date {shown(cells[row])} may have its day or its month first. Say which: "
                "--date-order dmy or --date-order mdy, or in Python pandas.to_datetime.",
            )
    if not options.date_order and trained.moment is None:
        _check_year_is_last(cells, table, order)
    return parse_dates(labels, order)[codes], _ORDERS[order]


def follow_pattern(texts: Sequence[str], pattern: str | None) -> bool:
    """Whether most are written as this `strptime` pattern says, if it is one."""
    if not pattern or "%" not in pattern:
        return False
    return bool(2 * np.isfinite(_by_pattern(texts, pattern)).sum() > len(texts))


def _by_pattern(texts: Sequence[str], pattern: str) -> Seconds:
    try:
        written, example = pd.Series(texts, dtype="str"), _EPOCH.strftime(pattern)
        if example.isdigit():  # A column of numbers has lost its leading zeros.
            written = written.str.removesuffix(".0").str.zfill(len(example))
        dates = pd.to_datetime(written, format=pattern, errors="coerce", utc=True)
    except (ValueError, re.error):
        return np.full(len(texts), np.nan)
    return since_1970(dates)


def _patterns_of_digits(cells: Cells, table: RawTable) -> list[str]:
    """The pattern of dates such as 231115, if any: the one that gives the shortest time span."""
    some = sorted({text.removesuffix(".0") for text in cells.examples})
    if len(some) < 3 or not all(map(str.isdigit, some)):
        return []
    if all(re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])", text) for text in some):
        return ["%Y%m"]
    if all(re.match(COMPACT_DATE, text) for text in some):
        return []
    spans = {
        pattern: np.ptp(_by_pattern(some, pattern))
        for pattern in _PATTERNS_OF_DIGITS
        if len(_EPOCH.strftime(pattern)) == max(map(len, some))
    }
    spans = {pattern: span for pattern, span in spans.items() if span < _FARTHEST}
    likely = [pattern for pattern, span in spans.items() if span < 5 * min(spans.values())]
    if len(likely) > 1:
        flags = " or ".join(f"--time-format {pattern}" for pattern in likely)
        raise table.error(
            0, f"the date {shown(cells[0])} can be read in several ways. Give {flags}."
        )
    return likely


def _check_year_is_last(cells: Cells, table: RawTable, order: str | None) -> None:
    """Refuse dates such as 23/11/15 that span far less time if their year is read first."""
    some = [text[:8] for text in cells.examples if re.match(r"(\d\d[-/.]){2}\d\d\b", text)]
    if len({*some}) > 12:
        pattern = some[0][2].join(["%y", "%m", "%d"])
        if 5 * np.ptp(_by_pattern(some, pattern)) < np.ptp(parse_dates(pa.array(some), order)):
            raise table.error(
                0,
                f"the date {shown(cells[0])} seems to have its year first. If so, give its whole "
                f"pattern, as --time-format {pattern}. If not, give --date-order {order}.",
            )


def _unit(numbers: Seconds, trained: Layout) -> str:
    """The unit of numeric times. A counter keeps the unit that it had in the training file."""
    some = numbers[:: 1 + len(numbers) // 100_000]
    if trained.moment is None or trained.time_format == "order":
        return find_unit(np.append(some, [numbers.min(), numbers.max()]))
    may_be_epoch = trained.time_format == UNITS[0] and np.nanmin(np.abs(some)) >= _EARLIEST_EPOCH
    if _is_counter(trained) and not may_be_epoch:
        return trained.time_format
    return find_unit(some, trained.moment)


def _is_counter(trained: Layout) -> bool:
    """Whether the training times were small numbers, such as days or steps, and not epoch times."""
    is_small = trained.time_format == UNITS[0] or abs(trained.moment or 0) < _EARLIEST_EPOCH
    return trained.time_format in UNITS and is_small


def _numbers(cells: Cells, table: RawTable) -> Doubles:
    if cells.holds_numbers:
        return np.asarray(cells.values.to_numpy(zero_copy_only=False), np.float64)
    if (row := cells.find(_ROUNDED_TIME)) is not None:
        raise table.error(
            row,
            f"the time {shown(cells[row])} looks rounded by a spreadsheet. "
            f"Use the original file, or {_WITHOUT}.",
        )
    text, codes = cells.encoded()
    # A time of 12.345 is a day and its fraction; one of 1.260.759.144 has no fraction.
    grouped = pc.match_substring_regex(text, GROUPED_INTEGER)
    grouped = pc.and_(grouped, pc.greater(pc.utf8_length(text), 7))
    text = pc.if_else(grouped, pc.replace_substring_regex(text, "[^0-9]", ""), text)
    return as_floats(pc.replace_substring(text, ",", ".")).take(codes)


def _order_shown_by(date: str, tables: Sequence[RawTable], trained: Layout) -> str | None:
    """The day and month order of other dates with the same separator, if they all agree."""
    like = re.compile(rf"\d\d?{re.escape(date.lstrip('0123456789')[0])}")
    columns = (cells for table in tables for cells in table.columns if not cells.holds_numbers)
    orders: set[str | None] = {
        find_date_order(cells.distinct) for cells in columns if any(map(like.match, cells.examples))
    }
    orders |= {order for order, name in _ORDERS.items() if name == trained.time_format}
    orders.discard(None)
    return orders.pop() if len(orders) == 1 else None
