"""What a sample submission says about the layout of lists."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from svdstack.errors import InputError
from svdstack.features.ids import Codes, IdMap
from svdstack.io.formats.lists import items_in
from svdstack.io.formats.sheet import Sheet, Text, shown
from svdstack.io.list_file import ListFile
from svdstack.io.list_submission import ListStyle, ListTemplate
from svdstack.io.names import rank_column
from svdstack.io.submission import cells_of, header_of, suffix_of
from svdstack.io.writing import joined, quoted

_SPARE_MARKS = ("|", ";", "\t")


def list_template(
    sample: ListFile | None,
    users: Text,
    items: IdMap,
    fewest: Codes,
    length: int,
    encoding: str | None,
    notes: list[str],
) -> ListTemplate:
    """For `users`, as they are to be written, in the sample's layout if it has one for lists."""
    labels = pa.array(items.labels.to_numpy(object), pa.string())
    style = ListStyle()
    if sample and _is_long(sample, length):
        style = _style_of(sample.sheet, encoding)
        return _long(
            sample, style, users, ListTemplate(style, users, users, labels, length, fewest)
        )
    if sample and _has_a_list_a_row(sample):
        style = _spelling(sample.sheet, _style_of(sample.sheet, encoding), length, notes)
    elif sample:
        notes.append(f"{sample.name} is no sample of lists, so the submission is user,items")
    style = _apart_from_ids(style, items, sample if style != ListStyle() else None, notes)
    before = joined([quoted(users, style.sep), style.sep])
    return ListTemplate(style, before, pa.repeat("", len(users)), labels, length, fewest)


def _style_of(sheet: Sheet, encoding: str | None) -> ListStyle:
    style = ListStyle(header_of(sheet), sheet.sep, has_fields=True, suffix=suffix_of(sheet))
    return replace(style, encoding=encoding or "utf-8")


def _has_a_list_a_row(sample: ListFile) -> bool:
    is_compound = sample.pairs is not None and sample.pairs.columns.compound is not None
    once_each = len(sample.users.categories) == len(sample.users)
    return bool(sample.sheet.list_mark) or (
        sample.sheet.width == 2 and once_each and not is_compound and _starts_with_users(sample)
    )


def _starts_with_users(sample: ListFile) -> bool:
    return bool(sample.sheet.sample[0][0] == sample.users[0])


def _spelling(sheet: Sheet, style: ListStyle, length: int, notes: list[str]) -> ListStyle:
    cell = max(sheet.sample[1][:20], key=len)
    shown_items = items_in(cell, sheet.list_mark or " ")
    if sheet.list_width and sheet.list_width != length:
        raise InputError(
            f"{sheet.name} has columns for {sheet.list_width} items, and the metric scores "
            f"{length}. Give the metric the competition's length, as in map@{sheet.list_width}."
        )
    if len(shown_items) not in (0, 1, length):
        notes.append(
            f"Warning: the lists in {sheet.name} have {len(shown_items)} items, and those of the "
            f"submission will have the metric's {length}"
        )
    if sheet.list_width is not None or sheet.sep == " ":
        return replace(style, padded=bool(sheet.list_width))
    first, second, *_ = *map(re.escape, shown_items), "", ""
    found = re.match(f"(.*?){first}(.+?){second}", cell) if second else None
    # A DataFrame's lists arrive with bars, which nobody typed.
    if not found or (sheet.header_line is None and sheet.header and found[2] == "|"):
        return replace(style, has_fields=False)
    closing = cell[cell.rindex(shown_items[-1]) + len(shown_items[-1]) :]
    opening, mark = found.groups()
    return replace(style, opening=opening, mark=mark, closing=closing, has_fields=False)


def _apart_from_ids(
    style: ListStyle, items: IdMap, sample: ListFile | None, notes: list[str]
) -> ListStyle:
    """A mark that stands in an id would split it."""

    def holding(mark: str) -> pd.Index:
        return items.labels[items.labels.str.contains(mark, regex=False)]

    if style.has_fields or not len(clash := holding(style.mark)):
        return style
    mark = next((mark for mark in _SPARE_MARKS if not len(holding(mark))), None)
    if sample or mark is None:
        raise InputError(
            f"The item {shown(clash[0])} has {style.mark!r} in it, which is what separates the "
            "items of a list. Give a sample with another mark, or with a column for each item."
        )
    notes.append(
        f"Items are separated by {mark!r}, since ids such as {shown(clash[0])} have spaces"
    )
    return replace(style, mark=mark)


def _is_long(sample: ListFile, length: int) -> bool:
    """A row for each place in each list."""
    if sample.sheet.list_mark or sample.pairs is None or sample.pairs.columns.compound:
        return False
    return bool((np.bincount(sample.users.codes) == length).all())


def _long(sample: ListFile, style: ListStyle, users: Text, empty: ListTemplate) -> ListTemplate:
    """Each user gets the rows of the sample's first, with their ranks or scores."""
    assert sample.pairs is not None
    at, length = sample.pairs.columns.at, empty.length
    rows = np.flatnonzero(sample.users.codes == sample.users.codes[0])
    columns = cells_of(sample.sheet)
    if (rank := rank_column(sample.sheet.header or ())) is not None:
        ranks = pd.to_numeric(columns[rank].take(rows).to_pandas(), errors="coerce")
        rows = rows[np.argsort(ranks.to_numpy(), kind="stable")]
    columns = [column.take(np.tile(rows, len(users))) for column in columns]
    columns[at["user"]] = quoted(users, style.sep).take(np.arange(len(users)).repeat(length))
    nothing = pa.repeat("", len(users) * length)
    return replace(
        empty,
        before=joined([*columns[: at["item"]], nothing], style.sep),
        after=joined([nothing, *columns[at["item"] + 1 :]], style.sep),
        a_row_each=True,
    )
