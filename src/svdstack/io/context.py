"""From the text of a row's further columns to context, leaving out what would mislead."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from svdstack.features.arrays import Layout
from svdstack.features.cells import Reading, as_numbers, cleaned, find_reading, members_of
from svdstack.features.columns import Column
from svdstack.features.ids import comparable
from svdstack.features.ratings import Floats, Seconds
from svdstack.features.scripts import unspaced_length
from svdstack.features.time_units import DAY
from svdstack.io.formats.sheet import shown
from svdstack.io.names import is_id_name, meant_by, plain
from svdstack.io.options import ReadOptions

_JUDGED_ROWS = 200_000
_FEW_ROWS = 20
"""That so few rows all differ, or all agree with the ratings, may be chance."""
_WORDS_OF_TEXT = 3
_SHORT_TEXT, _LONG_TEXT = 3, 8
"""In Chinese characters. Between the two, values that recur are categories."""
_ROWS_FOR_A_LEVEL = 10
_GIVEN_AWAY = 0.95
_BINS = 100


@dataclass(frozen=True, eq=False)
class Further:
    """A further column as it was typed."""

    text: pd.Categorical
    typed_as: str | None = None
    """`number` or `category`, if the source had types."""

    def take(self, rows: slice | np.ndarray) -> "Further":
        return Further(self.text[rows], self.typed_as)


@dataclass
class Understood:
    columns: dict[str, Column] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each of the other columns is not used."""
    warnings: list[str] = field(default_factory=list)

    def line(self) -> str:
        """How each column was understood."""
        used = ", ".join(f"{shown(name)} ({_said(c)})" for name, c in self.columns.items())
        unused = ", ".join(f"{shown(name)} ({why})" for name, why in self.left_out.items())
        return f"Context: {used or 'none'}" + (f"; not used: {unused}" if unused else "")


def understand(
    further: Mapping[str, Further], ratings: Floats, times: Seconds | None, options: ReadOptions
) -> Understood:
    """The training rows' context. Its kinds are settled here, for all rows that come later."""
    found = Understood()
    for name, raw in further.items():
        column = as_column(raw, _find_reading(name, raw, options))
        if why := _why_not(name, column, times):
            found.left_out[name] = why
            continue
        found.columns[name] = column
        if _gives_away(column, ratings):
            found.warnings.append(
                f"The column {shown(name)} all but gives the rating away. If it is not known "
                "before the rating is, the scores will be too good: leave it out of the context."
            )
    return found


def context_like(further: Mapping[str, Further], layout: Layout, n_rows: int) -> dict[str, Column]:
    """Later rows' context, read as the training rows' was. A column they lack is all missing."""
    given = {plain(name): raw for name, raw in further.items()}
    absent = Further(pd.Categorical.from_codes(np.full(n_rows, -1), pd.Index([], dtype="str")))
    marks = layout.marks or [""] * len(layout.context)
    return {
        name: as_column(given.get(plain(name), absent), Reading(kind, mark))
        for (name, kind), mark in zip(layout.context, marks, strict=True)
    }


def count_filled(raw: Further) -> int:
    """How many cells hold something, whether or not it can be read."""
    return int(np.isin(raw.text.codes, _labels(raw).index).sum())


def as_column(raw: Further, reading: Reading) -> Column:
    """Each distinct text is converted once."""
    labels = _labels(raw)
    if reading.kind in ("number", "date"):
        own = Reading("number", ".") if raw.typed_as == reading.kind == "number" else reading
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
    positions, distinct = pd.factorize(labels, sort=True)
    codes = np.full(len(raw.text.categories) + 1, -1, np.int32)
    codes[labels.index] = positions
    values = pd.Categorical.from_codes(codes[raw.text.codes], pd.Index(distinct, dtype="str"))
    return Column(reading.kind, values, reading.mark)


def _labels(raw: Further) -> pd.Series:
    """The texts that occur and are values, indexed by their codes."""
    counts = np.bincount(raw.text.codes.astype(np.intp) + 1, minlength=len(raw.text.categories) + 1)
    labels = cleaned(pd.Series(raw.text.categories)[counts[1:] > 0])
    return labels[labels != "None"]  # pandas reads it as missing, so files must too.


def _find_reading(name: str, raw: Further, options: ReadOptions) -> Reading:
    labels = _labels(raw)
    decimal = "." if raw.typed_as == "number" else options.decimal
    reading = find_reading(labels, decimal, options.date_order)
    if reading.kind == "number" and (raw.typed_as == "category" or is_id_name(name)):
        return Reading("category")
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
        return Reading("text")
    return reading


def _is_unspaced_text(raw: Further, labels: pd.Series, reading: Reading) -> bool:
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
    if len(given) < _FEW_ROWS or n_distinct < _GIVEN_AWAY * len(given):
        return None
    if column.kind == "category":
        return "different in each row"
    # Measurements may all differ too, but they are not whole, nor in the order of the rows.
    in_order = given.is_monotonic_increasing or given.is_monotonic_decreasing
    if column.kind == "number" and (
        in_order or (n_distinct == len(given) and (given % 1 == 0).all())
    ):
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
