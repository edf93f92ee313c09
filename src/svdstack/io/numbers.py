"""A column of ratings, labels or scores, as numbers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.arrays import Floats
from svdstack.data.interactions import Spellings
from svdstack.data.text import GROUPED, MISSING, with_decimal_mark
from svdstack.io.cells import Cells
from svdstack.io.formats.stream import Text, shown
from svdstack.io.ids import GROUPED_INTEGER
from svdstack.io.names import is_number
from svdstack.io.table import Table
from svdstack.io.times import looks_like_times

MAX_RATING = 1e15
MAX_LEVELS = 101
TRUTHS = {"false": 0, "true": 1, "no": 0, "yes": 1, "n": 0, "y": 1, "f": 0, "t": 1}
_WITH_COMMA = r"^[-+−]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?$"


def are_numbers(texts: Sequence[str], share: float = 0.5) -> bool:
    return bool(texts) and sum(map(is_number, texts)) >= share * len(texts)


def are_truths(texts: Sequence[str]) -> bool:
    """Yes or no, true or false. They are read as 1 and 0."""
    words = {text.lower() for text in texts} - {*MISSING}
    return bool(words) and words <= TRUTHS.keys()


def are_ratings(texts: Sequence[str]) -> bool:
    return (are_numbers(texts) and not looks_like_times(texts)) or are_truths(texts)


def are_labels(texts: Sequence[str]) -> bool:
    """Truths, or 0 and 1, or -1 and 1."""
    return are_truths(texts) or all(re.fullmatch(r"(0|-?1)([.,]0+)?", text) for text in texts)


def read_numbers(cells: Cells, table: Table, decimal: str | None, dtype: type = np.float64) -> Any:
    """NaN where a cell is no number, or is too large to be a rating."""
    if cells.holds_numbers and (cells.declared is not None or decimal != ","):
        numbers = cells.values.to_numpy(zero_copy_only=False)
        if (
            len(numbers)
            and not -MAX_RATING <= float(numbers.min()) <= float(numbers.max()) <= MAX_RATING
        ):
            numbers = _within_limits(numbers)
        return numbers.astype(dtype)
    labels, codes = cells.encoded()
    if are_truths(cells.examples):
        found = pc.index_in(pc.utf8_lower(labels), pa.array(TRUTHS.keys(), labels.type))
        numbers = np.array(pa.array(TRUTHS.values(), pa.float64()).take(found).fill_null(np.nan))
    else:
        numbers = with_decimal_mark(labels, decimal or _decimal_mark(cells, labels, table))
    return _within_limits(numbers).astype(dtype)[codes]


def _within_limits(numbers: NDArray[Any]) -> NDArray[np.float64]:
    return np.where(np.abs(numbers.astype(float)) <= MAX_RATING, numbers, np.nan)


def _decimal_mark(cells: Cells, labels: Text, table: Table) -> str:
    """The column's own, if it shows one. `1,250` alone does not, and nor does `1.250` by `750`."""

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
    """How each level is first written. Empty if the ratings are too many to be levels."""
    if len(pd.unique(ratings[:100_000])) > MAX_LEVELS + 1:
        return ()
    levels = np.sort(pd.unique(ratings))
    levels = levels[~np.isnan(levels)]
    if len(levels) > MAX_LEVELS:
        return ()
    return tuple((float(x), _spelling(cells[int((ratings == x).argmax())], x)) for x in levels)


def _spelling(text: str, level: np.float32) -> str:
    """With a point and no marks for thousands, which a submission's separator might split."""
    text = text.replace(",", ".")
    is_plain = "e" not in text.lower() and np.float32(pd.to_numeric(text, errors="coerce")) == level
    return (
        text if is_plain or text.lower() in TRUTHS else np.format_float_positional(level, trim="-")
    )
