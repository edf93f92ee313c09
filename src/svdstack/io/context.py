"""Turning a row's other columns into context features, leaving out those that would mislead."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from svdstack.arrays import Floats, Mask, Seconds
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
from svdstack.data.vectors import holds_vectors, numbered_vectors, vector_column
from svdstack.io.cells import Cells, Positions
from svdstack.io.formats import shown
from svdstack.io.names import is_id_name, meant_by, plain
from svdstack.io.options import ReadOptions

_JUDGED_ROWS = 200_000
_FEW_ROWS = 20
"""With fewer rows, a column may be unique or match the ratings by chance."""
_WORDS_OF_TEXT = 3
_SHORT_TEXT, _LONG_TEXT = 3, 8
"""In Chinese characters. Between the two lengths, values that recur are categories."""
_ROWS_FOR_A_LEVEL = 10
_SPARSEST_SERIAL = 3
"""Row numbers span at most this many times the number of rows."""
_GIVEN_AWAY = 0.95
"""The share of the ratings' variance that a leaking column explains."""
_NEARLY_UNIQUE = 0.95
_BINS = 100


@dataclass(frozen=True, eq=False)
class RawColumn:
    """A column other than the ids, the rating and the time, as text. It may become context."""

    text: pd.Categorical
    typed_as: str | None = None
    """`number` or `category`, if the source had types."""

    @staticmethod
    def of(cells: Cells) -> "RawColumn":
        is_number = cells.holds_numbers and cells.declared is not None
        typed_as = "number" if is_number else "category" if cells.is_category else None
        return RawColumn(cells.categorical(), typed_as)

    def take(self, rows: Mask | Positions | slice) -> "RawColumn":
        return RawColumn(self.text[rows], self.typed_as)

    def counts(self) -> Positions:
        """How many rows have each of the categories."""
        codes = self.text.codes.astype(np.intp) + 1
        return np.bincount(codes, minlength=len(self.text.categories) + 1)[1:]

    def labels(self) -> pd.Series:
        """The distinct texts that are not missing values, indexed by their codes."""
        labels = cleaned(pd.Series(self.text.categories)[self.counts() > 0])
        return labels[labels != "None"]  # pandas reads it as missing, so files must too.

    def count_filled(self) -> int:
        """How many cells hold something, whether or not it can be parsed."""
        return int(self.counts()[self.labels().index].sum())


def find_column(columns: Mapping[str, RawColumn], name: str, n_rows: int) -> RawColumn:
    """The column of this name, however the name is spelt, or else one of missing values."""
    if found := {plain(own): raw for own, raw in columns.items()}.get(plain(name)):
        return found
    return RawColumn(pd.Categorical.from_codes(np.full(n_rows, -1), pd.Index([], dtype="str")))


def choose_context(
    columns: Mapping[str, Sequence[RawColumn]],
    ratings: Floats,
    times: Seconds | None,
    options: ReadOptions,
) -> tuple[dict[str, Column], dict[str, str]]:
    """The training rows' context, and why each other column is left out.

    `columns` has each training file's part of each column. The kinds that are chosen here hold
    for all later rows.
    """
    context, left_out, named = {}, {}, {*map(plain, options.context_names or ())}
    for name, parts in columns.items():
        column = _joined(name, parts, options)
        why = _why_not(name, column, times)
        if not why and plain(name) not in named and _gives_away(column, ratings):
            why = "it gives the rating away; if it is known beforehand, name it in --context"
        if why:
            left_out[name] = why
        else:
            context[name] = column
    return context, left_out


def describe_context(context: Mapping[str, Column], left_out: Mapping[str, str]) -> str:
    def kind(column: Column) -> str:
        if column.kind == "vector" and column.vectors is not None:
            return f"vector of {column.vectors.shape[1]:,}"
        is_category = column.kind == "category"
        return f"category of {len(column.labels.categories):,}" if is_category else column.kind

    said = {name: f"{shown(name)} ({kind(column)})" for name, column in context.items()}
    for first, *rest in numbered_vectors(context):
        said[first] = f"{shown(first)} to {shown(rest[-1])} (vector of {len(rest) + 1:,})"
        said = {name: text for name, text in said.items() if name not in rest}
    used = ", ".join(said.values())
    unused = ", ".join(f"{shown(name)} ({why})" for name, why in left_out.items())
    return f"Context: {used or 'none'}" + (f"; not used: {unused}" if unused else "")


def _joined(name: str, parts: Sequence[RawColumn], options: ReadOptions) -> Column:
    """Parse and join the files' parts. Each file may write numbers and dates in its own way."""
    formats = [format_of_column(name, raw, options) for raw in parts]
    if len(parts) == 1 or {cell_format.kind for cell_format in formats} in ({"number"}, {"date"}):
        return Column.joined(list(map(partial(as_column, name=name), parts, formats)))
    whole = RawColumn(union_categoricals([raw.text for raw in parts]), parts[0].typed_as)
    return as_column(whole, format_of_column(name, whole, options), name)


def as_column(raw: RawColumn, cell_format: CellFormat, name: str = "") -> Column:
    """Parse a column in the given format. Each distinct text is converted once."""
    if cell_format.kind == "vector":
        return vector_column(name, raw.text)
    labels = raw.labels()
    if cell_format.kind in ("number", "date"):
        own = (
            CellFormat("number", ".")
            if raw.typed_as == cell_format.kind == "number"
            else cell_format
        )
        numbers = np.full(len(raw.text.categories) + 1, np.nan)
        numbers[labels.index] = as_numbers(labels, own)
        return Column(cell_format.kind, numbers[raw.text.codes], cell_format.mark)
    if cell_format.kind == "list":
        members = members_of(labels, cell_format.mark or "|")
        labels = members.groupby(level=0).agg("|".join).astype("str")
    elif cell_format.kind == "category":
        # Saving through pandas turns 7 into 7.0, and TRUE into true.
        labels = labels.mask(labels.str.lower().isin(["true", "false"]), labels.str.lower())
        labels = pd.Series(comparable(pd.Index(labels)), labels.index)
        labels = one_spelling(labels, raw.counts()[labels.index])
    positions, distinct = pd.factorize(labels, sort=True)
    codes = np.full(len(raw.text.categories) + 1, -1, np.int32)
    codes[labels.index] = positions
    values = pd.Categorical.from_codes(codes[raw.text.codes], pd.Index(distinct, dtype="str"))
    return Column(cell_format.kind, values, cell_format.mark)


def format_of_column(name: str, raw: RawColumn, options: ReadOptions) -> CellFormat:
    """What a column holds, judged by its name and its cells."""
    if holds_vectors(name, pd.Series(raw.text.categories)):
        return CellFormat("vector")
    labels = raw.labels()
    decimal = "." if raw.typed_as == "number" else options.decimal
    cell_format = find_format(labels, decimal, options.date_order)
    if cell_format.kind == "number" and (raw.typed_as == "category" or is_id_name(name)):
        return CellFormat("category")
    if cell_format.kind in ("number", "date"):
        return cell_format
    words = labels.str.count(r"\S+").mean()
    if cell_format.kind == "list" and cell_format.mark != " ":
        members = members_of(labels[:_JUDGED_ROWS], cell_format.mark)
        words = members.str.count(r"\S+").mean()
    elif cell_format.kind == "list" and labels.str.match(r"[\[({]|[\d ]+$").all():
        words = 1
    varies = len(labels) > min(100, len(raw.text) / 10)
    if varies and (words >= _WORDS_OF_TEXT or _is_unspaced_text(raw, labels, cell_format)):
        return CellFormat("text")
    return cell_format


def _is_unspaced_text(raw: RawColumn, labels: pd.Series, cell_format: CellFormat) -> bool:
    """Whether it is prose in a script such as Chinese, where words cannot be counted by spaces."""
    cells = labels[:_JUDGED_ROWS]
    if (length := unspaced_length(cells)) < 1:
        return False
    if cells.str.contains("[。!?]").mean() > 1 / 3:
        return True
    if cell_format.kind == "list":
        # Commas and spaces set off clauses as well as tags. Bars and brackets are for tags.
        are_tags = cells.str.contains(r"\||^[\[({]").mean() > 1 / 3
        shortest = _LONG_TEXT if are_tags else _SHORT_TEXT
        if unspaced_length(members_of(cells, cell_format.mark)) < shortest:
            return False
    length += cells.str.count("[A-Za-z]+").mean()
    recurs = raw.count_filled() >= _ROWS_FOR_A_LEVEL * len(labels)
    return bool(length >= (_LONG_TEXT if recurs else _SHORT_TEXT))


def _why_not(name: str, column: Column, times: Seconds | None) -> str | None:
    """Why a column is useless as context, if it is."""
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
    """Whether a column only repeats the time: each value covers a day or less, and follows it."""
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
    """Whether a column leaks the rating: its leave-one-out target encoding is nearly exact."""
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
