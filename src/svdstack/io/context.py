"""From the text of a row's further columns to context, leaving out what would mislead."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from svdstack.arrays import Floats, Seconds
from svdstack.data.columns import Column
from svdstack.data.ids import comparable
from svdstack.data.text import (
    CellFormat,
    as_numbers,
    cleaned,
    find_format,
    members_of,
    one_spelling,
    unspaced_length,
)
from svdstack.data.times import DAY
from svdstack.io.cells import Cells
from svdstack.io.formats import shown
from svdstack.io.names import is_id_name, meant_by, plain
from svdstack.io.options import ReadOptions

_JUDGED_ROWS = 200_000
_FEW_ROWS = 20
"""With fewer rows, a column may be unique or match the ratings by chance."""
_WORDS_OF_TEXT = 3
_SHORT_TEXT, _LONG_TEXT = 3, 8
"""In Chinese characters. Between the two, values that recur are categories."""
_ROWS_FOR_A_LEVEL = 10
_SPARSEST_SERIAL = 3
"""Row numbers fill at least one part in so many of their range."""
_GIVEN_AWAY = 0.95
"""The share of the ratings' variance that a leaking column explains."""
_NEARLY_UNIQUE = 0.95
_BINS = 100


@dataclass(frozen=True, eq=False)
class RawColumn:
    """A column besides the ids, the rating and the time, as text. It may become context."""

    text: pd.Categorical
    typed_as: str | None = None
    """`number` or `category`, if the source had types."""

    @staticmethod
    def of(cells: Cells) -> "RawColumn":
        is_number = cells.holds_numbers and cells.declared is not None
        typed_as = "number" if is_number else "category" if cells.is_category else None
        return RawColumn(cells.categorical(), typed_as)

    @staticmethod
    def absent(n_rows: int) -> "RawColumn":
        return RawColumn(pd.Categorical.from_codes(np.full(n_rows, -1), pd.Index([], dtype="str")))

    def take(self, rows: slice | np.ndarray) -> "RawColumn":
        return RawColumn(self.text[rows], self.typed_as)


@dataclass
class ChosenContext:
    columns: dict[str, Column] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each of the other columns is not used."""

    def line(self) -> str:
        """How each column was understood."""
        used = ", ".join(f"{shown(name)} ({_said(c)})" for name, c in self.columns.items())
        unused = ", ".join(f"{shown(name)} ({why})" for name, why in self.left_out.items())
        return f"Context: {used or 'none'}" + (f"; not used: {unused}" if unused else "")


def understand(
    further: Mapping[str, Sequence[RawColumn]],
    ratings: Floats,
    times: Seconds | None,
    options: ReadOptions,
) -> ChosenContext:
    """The training rows' context, from each file's part of each column.

    Its kinds are settled here, for all rows that come later.
    """
    found, named = ChosenContext(), {*map(plain, options.context_names or ())}
    for name, parts in further.items():
        column = _joined(name, parts, options)
        why = _why_not(name, column, times)
        if not why and plain(name) not in named and _gives_away(column, ratings):
            why = "it gives the rating away; if it is known beforehand, name it in --context"
        if why:
            found.left_out[name] = why
        else:
            found.columns[name] = column
    return found


def _joined(name: str, parts: Sequence[RawColumn], options: ReadOptions) -> Column:
    """Each file may write its numbers and its dates in its own way."""
    readings = [_find_format(name, raw, options) for raw in parts]
    if len(parts) == 1 or {reading.kind for reading in readings} in ({"number"}, {"date"}):
        return Column.joined(list(map(as_column, parts, readings)))
    whole = RawColumn(union_categoricals([raw.text for raw in parts]), parts[0].typed_as)
    return as_column(whole, _find_format(name, whole, options))


def count_filled(raw: RawColumn) -> int:
    """How many cells hold something, whether or not it can be read."""
    return int(np.isin(raw.text.codes, labels_of(raw).index).sum())


def as_column(raw: RawColumn, reading: CellFormat) -> Column:
    """Each distinct text is converted once."""
    labels = labels_of(raw)
    if reading.kind in ("number", "date"):
        own = CellFormat("number", ".") if raw.typed_as == reading.kind == "number" else reading
        numbers = np.full(len(raw.text.categories) + 1, np.nan)
        numbers[labels.index] = as_numbers(labels, own)
        return Column(reading.kind, numbers[raw.text.codes], reading.mark)
    if reading.kind == "list":
        members = members_of(labels, reading.mark or "|")
        labels = members.groupby(level=0).agg("|".join).astype("str")
    elif reading.kind == "category":
        # A trip through pandas turns 7 into 7.0, and TRUE into true.
        labels = labels.mask(labels.str.lower().isin(["true", "false"]), labels.str.lower())
        labels = pd.Series(comparable(pd.Index(labels)), labels.index)
        labels = one_spelling(labels, _counts(raw)[labels.index])
    positions, distinct = pd.factorize(labels, sort=True)
    codes = np.full(len(raw.text.categories) + 1, -1, np.int32)
    codes[labels.index] = positions
    values = pd.Categorical.from_codes(codes[raw.text.codes], pd.Index(distinct, dtype="str"))
    return Column(reading.kind, values, reading.mark)


def _counts(raw: RawColumn) -> np.ndarray:
    return np.bincount(raw.text.codes.astype(np.intp) + 1, minlength=len(raw.text.categories) + 1)[
        1:
    ]


def labels_of(raw: RawColumn) -> pd.Series:
    """The texts that occur and are values, indexed by their codes."""
    labels = cleaned(pd.Series(raw.text.categories)[_counts(raw) > 0])
    return labels[labels != "None"]  # pandas reads it as missing, so files must too.


def _find_format(name: str, raw: RawColumn, options: ReadOptions) -> CellFormat:
    labels = labels_of(raw)
    decimal = "." if raw.typed_as == "number" else options.decimal
    reading = find_format(labels, decimal, options.date_order)
    if reading.kind == "number" and (raw.typed_as == "category" or is_id_name(name)):
        return CellFormat("category")
    if reading.kind in ("number", "date"):
        return reading
    words = labels.str.count(r"\S+").mean()
    if reading.kind == "list" and reading.mark != " ":
        members = members_of(labels[:_JUDGED_ROWS], reading.mark)
        words = members.str.count(r"\S+").mean()
    elif reading.kind == "list" and labels.str.match(r"[\[({]|[\d ]+$").all():
        words = 1
    varies = len(labels) > min(100, len(raw.text) / 10)
    if varies and (words >= _WORDS_OF_TEXT or _is_unspaced_text(raw, labels, reading)):
        return CellFormat("text")
    return reading


def _is_unspaced_text(raw: RawColumn, labels: pd.Series, reading: CellFormat) -> bool:
    """For scripts such as Chinese, in which a short review is no longer than a name or a tag."""
    cells = labels[:_JUDGED_ROWS]
    if (length := unspaced_length(cells)) < 1:
        return False
    if cells.str.contains("[。!?]").mean() > 1 / 3:
        return True
    if reading.kind == "list":
        # Commas and spaces set off clauses as well as tags. Bars and brackets are for tags.
        are_tags = cells.str.contains(r"\||^[\[({]").mean() > 1 / 3
        shortest = _LONG_TEXT if are_tags else _SHORT_TEXT
        if unspaced_length(members_of(cells, reading.mark)) < shortest:
            return False
    length += cells.str.count("[A-Za-z]+").mean()
    recurs = count_filled(raw) >= _ROWS_FOR_A_LEVEL * len(labels)
    return bool(length >= (_LONG_TEXT if recurs else _SHORT_TEXT))


def _why_not(name: str, column: Column, times: Seconds | None) -> str | None:
    values = pd.Series(column.values)
    given = values.dropna()
    n_distinct = given.nunique()
    if not n_distinct or (n_distinct == 1 and len(given) == len(values)):
        return "always the same"
    named_time = meant_by(name) == "time"
    if times is not None and (named_time or column.kind == "date") and _tells_time(values, times):
        return "the time again"
    if len(given) < _FEW_ROWS or n_distinct < _NEARLY_UNIQUE * len(given):
        return None
    if column.kind == "category":
        return "different in each row"
    # Prices may all differ too, but they do not fill their range as the numbers of rows do.
    is_serial = column.kind == "number" and n_distinct == len(given) and (given % 1 == 0).all()
    if is_serial and np.ptp(given) < _SPARSEST_SERIAL * len(given):
        return "a row's own number"
    return None


def _tells_time(values: pd.Series, times: Seconds) -> bool:
    """Each value stands for a day or less, and values change only as the time does."""
    rows = pd.DataFrame({"value": values[:_JUDGED_ROWS], "time": times[:_JUDGED_ROWS]}).dropna()
    by_value = rows.groupby("value", observed=True)["time"]
    if (by_value.max() - by_value.min() > 1.1 * DAY).any():
        return False
    if values.dtype.kind == "f" and np.ptp(rows["value"] - rows["time"]) <= 2 * DAY:
        return True
    if values.dtype.kind == "f":
        return bool(rows.sort_values(["time", "value"])["value"].is_monotonic_increasing)
    return bool((rows.groupby("time")["value"].nunique() == 1).all())


def _gives_away(column: Column, ratings: Floats) -> bool:
    """Whether the mean of the other rows with the same value leaves next to no error."""
    step = len(ratings) // _JUDGED_ROWS + 1
    values, target = pd.Series(column.values[::step]), pd.Series(ratings[::step]).rank()
    if len(target) < _FEW_ROWS or column.kind == "text":
        return False
    if values.dtype.kind == "f" and values.nunique() > (n_bins := min(_BINS, len(values) // 4)):
        values = values.rank(pct=True).mul(n_bins).floordiv(1)
    groups = target.groupby(pd.factorize(values)[0])
    others = (groups.transform("sum") - target) / (groups.transform("size") - 1)
    error = (target - others.fillna(target.mean())).pow(2).mean()
    return bool(error < (1 - _GIVEN_AWAY) * target.var())


def _said(column: Column) -> str:
    if column.kind == "category":
        return f"category of {len(column.values.categories):,}"
    return column.kind
