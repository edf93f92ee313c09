"""From the text in a column to ids and numbers."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features.cells import GROUPED, with_decimal_mark
from svdstack.io.formats.sheet import Batch, Text, shown

GROUPED_INTEGER = "^[1-9][0-9]{0,2}([,. \u00a0\u202f][0-9]{3})+$"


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
    return with_decimal_mark(text, decimal or _find_decimal_mark(batch, text))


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
    could_group = pc.match_substring_regex(text, GROUPED.format(",", "."))
    if first_row(pc.and_not(with_comma, could_group)) is None:
        row = first_row(with_comma)
    else:
        row = first_row(pc.match_substring_regex(text, GROUPED.format(".", ",")))
    if row is not None:
        raise _unclear_mark(batch, text, row)
    return ","
