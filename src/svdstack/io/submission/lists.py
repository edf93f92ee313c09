"""A submission with a list of items for each user, in the sample's layout."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from svdstack.arrays import Codes
from svdstack.data.stored import stored
from svdstack.errors import InputError, counted
from svdstack.io.formats import Text, shown
from svdstack.io.id_columns import BRACKETED, QUOTED, items_in
from svdstack.io.names import is_number
from svdstack.io.numeric_columns import read_numbers
from svdstack.io.schema.of_lists import explode_lists, items_of, places_in_keys
from svdstack.io.schema.roles import Schema
from svdstack.io.submission import template_of, type_of
from svdstack.io.writing import Template, joined, number_text, quoted, type_of_ids

CANDIDATES_ADVICE = "Give the file that has each user's or group's candidates as --candidates."
_SPARE_MARKS = (" ", "|", ";", "\t")
_ITEMS_AT_ONCE = 1_000_000
Quoting = Literal["", "python", "json", "csv", "csv if needed"]
_QUOTING: dict[str, Quoting] = {"'": "python", '"': "json", "": ""}


@stored("ListSpelling")
@dataclass(frozen=True)
class ListStyle:
    """How a list is written in one gap."""

    mark: str = " "
    opening: str = ""
    closing: str = ""
    quoting: Quoting = ""
    """How each item is quoted."""

    def quoted(self, items: Text) -> Text:
        if self.quoting == "csv":
            return joined(['"', pc.replace_substring(items, '"', '""'), '"'])
        if self.quoting in ("python", "json"):
            spell = repr if self.quoting == "python" else partial(json.dumps, ensure_ascii=False)
            return pa.array(map(spell, items.to_pylist()), pa.string())
        return quoted(items, self.mark.strip() or self.mark) if self.quoting else items


@stored("TopListTemplate")
@dataclass(frozen=True, eq=False)
class ListTemplate:
    """Writes lists into a sample's layout, in which each gap takes a list or one item."""

    text: Template
    items: Text
    """The items that a list may hold, by code."""
    length: int
    fewest: Codes
    """The least length of each user's list. It is below `length` if they saw nearly all items."""
    owners: Codes
    """For each gap, the number of the user whose list fills it."""
    style: ListStyle = ListStyle()
    places: Codes | None = None
    """If each gap takes one item, that item's position in the list."""
    a_row_each: bool = False
    """Whether each item has a row of its own, which is left out if the list is too short."""
    fixed: Text | None = None
    """For gaps that take a rank or a score and not an item, that number."""
    digits: int = 0
    """The width to pad numeric items to, if the training file has lost their leading zeros."""

    def __len__(self) -> int:
        return len(self.fewest)

    def of_length(self, length: int) -> ListTemplate:
        """A copy for lists of another length, if the sample's layout allows that."""
        if length != self.length and self.places is not None:
            raise InputError(
                f"The sample is for lists of {self.length}. Give a metric with @{self.length}."
            )
        return replace(self, length=length, fewest=self.fewest.clip(max=length))

    def write(self, lists: ArrayLike, path: Path) -> Path:
        """Write each user's item codes, padded with -1. An error leaves `path` as it was."""
        codes = np.asarray(lists, np.int32)
        self._check_lists(codes)
        return self.write_from(lambda owners: codes[owners], path)

    def write_from(self, lists_of: Callable[[Codes], Codes], path: Path) -> Path:
        """Write the lists that a function gives for a few of their owners' numbers at a time."""
        step = 1 + _ITEMS_AT_ONCE // self.length
        blocks = [slice(start, start + step) for start in range(0, len(self.text), step)]
        padded = pc.utf8_lpad(self.items, self.digits, "0")
        items = self.style.quoted(pc.if_else(pc.utf8_is_digit(self.items), padded, self.items))
        texts = pa.chunked_array(
            [self._texts(lists_of(self.owners[gaps]), items, gaps) for gaps in blocks]
        )
        return self.text.write(texts, path)

    def _texts(self, lists: Codes, items: Text, gaps: slice) -> Text:
        if self.places is not None:
            codes = lists[np.arange(len(lists)), self.places[gaps]]
            texts = items.take(pa.array(codes, mask=codes < 0))
            if self.fixed is not None:
                texts = pc.if_else(pa.array(codes >= 0), pc.coalesce(self.fixed[gaps], texts), None)
            return self.text.escaped(texts if self.a_row_each else texts.fill_null(""), gaps)
        codes, style = lists, self.style
        ends = np.append(0, np.count_nonzero(codes >= 0, axis=1).cumsum()).astype(np.int32)
        items = pa.ListArray.from_arrays(ends, items.take(codes[codes >= 0]))
        texts = joined([style.opening, pc.binary_join(items, style.mark), style.closing])
        return texts if self.text.syntax == "lines" else self.text.escaped(texts, gaps)

    def _check_lists(self, lists: Codes) -> None:
        if lists.shape != (len(self), self.length):
            raise InputError(
                f"The lists have the shape {lists.shape}, and {len(self):,} lists of "
                f"{self.length} items are needed."
            )
        ordered, filled = np.sort(lists, axis=1), lists >= 0
        faults = {
            "an item that does not exist": (lists < -1) | (lists >= len(self.items)),
            "an item twice": (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0),
            "a gap": filled[:, 1:] & ~filled[:, :-1],
            "too few items": filled.sum(axis=1, keepdims=True) < self.fewest[:, None],
        }
        for fault, found in faults.items():
            if found.any():
                raise InputError(f"List {found.any(axis=1).argmax() + 1:,} has {fault}.")


def plain_lists(
    users: Text, items: Text, length: int, fewest: Codes, key: str = "user"
) -> tuple[ListTemplate, list[str]]:
    """The layout `user,items`, with the items separated by spaces unless an id has one."""
    mark, notes = _spare_mark(items), []
    if mark != " ":
        example = shown(_holding(items, " "))
        notes.append(f"Items are separated by {mark!r}, since ids such as {example} have spaces")
    columns = (key, type_of_ids(users)), ("items", mark + type_of_ids(items))
    text = Template.of_columns([users, None], len(users), columns)
    owners = np.arange(len(users), dtype=np.int32)
    return ListTemplate(text, items, length, fewest, owners, ListStyle(mark)), notes


def lists_like(
    sample: Schema, owners: Codes, items: Text, length: int, fewest: Codes
) -> tuple[ListTemplate, list[str]]:
    """The sample's layout, and notes on it. `owners` says whose list each of its rows is for."""
    table, places = sample.table, sample.all_of("item")
    if not places:
        raise InputError(
            f"{table.name} has no place for items, so it is no sample of lists. "
            "If it only names the users, give it as --test."
        )
    filler = items_of(sample)
    _check_is_split(sample, filler[: 2 * length], items)
    _check_first_row_is_no_header(sample, items)
    digits = _lost_zeros(sample, filler, items)
    blank = ListTemplate(Template("", items, items), items, length, fewest, owners, digits=digits)
    is_text = table.stream.syntax in ("delimited", "ragged") and table.stream.file
    has_one_row_each = np.bincount(owners).max() == 1
    is_last = places == [table.width - 1] and has_one_row_each
    if is_text and (
        table.stream.syntax == "ragged"
        or (is_last and table.stream.sep == " ")
        or (len(places) not in (1, length) and not table.header)
    ):
        return _to_the_lines_end(sample, blank)
    if len(places) > 1:
        return _a_column_each(sample, blank), []
    if sample.has_lists or (length > 1 and has_one_row_each):
        spare = [table.columns[at] for at in sample.free() if not sample.name_of(at)]
        if any(pc.is_in(cells.distinct, items).true_count for cells in spare):
            raise sample.unclear("which columns hold the items")
        return _in_one_cell(sample, blank)
    return _a_row_each(sample, blank), []


def _check_first_row_is_no_header(sample: Schema, items: Text) -> None:
    """Refuse a first row that looks like a header: its item is the only unknown one, and a word."""
    listed, table = explode_lists(sample).cells("item"), sample.table
    if table.header or table.stream.syntax == "json" or listed is None or len(table) < 3:
        return
    is_known = np.asarray(pc.is_in(listed.text(), items))
    if len(listed) > 2 and not is_known[0] and is_known[1:].all() and listed[0].isidentifier():
        raise table.error(
            0, f"{shown(listed[0])} is no item. If this line is a header, write it as user,items."
        )


def _check_is_split(sample: Schema, filler: pd.Index, items: Text) -> None:
    """Refuse sample items such as `31:0.5`: a known item, joined to something else."""
    for text in filler:
        parts, marks = re.split(r"\W+", text), re.findall(r"\W", text)
        if not marks or is_number(text) or all(_holding(items, mark) for mark in marks):
            continue
        if pc.is_in(pa.array(parts), items).true_count:
            raise InputError(
                f"{sample.table.name}: {shown(text)} stands where an item is expected, so this "
                "layout cannot be followed. Give a sample whose lists hold only items, or --sep "
                "if its fields are split wrongly."
            )


def _in_one_cell(sample: Schema, blank: ListTemplate) -> tuple[ListTemplate, list[str]]:
    """The layout in which one cell holds a whole list."""
    at = sample.all_of("item")[0]
    cells, mark = sample.columns[at], sample.roles[at].mark
    if cells.is_list and sample.table.stream.syntax != "json":
        mark = _spare_mark(blank.items)
        text, order, _ = template_of(sample, {at: mark + type_of(cells.members)})
        return replace(blank, text=text, owners=blank.owners[order], style=ListStyle(mark)), []
    text, order, filler = template_of(sample, {at: type_of(cells) if cells.is_list else "string"})
    filler = filler if cells.is_list else cells.examples
    style, notes = _style_of(filler, "," if cells.is_list else mark or " ", sample, blank.length)
    if cells.is_list and (type_of_ids(blank.items) != "int64" or blank.digits):
        style = replace(style, quoting="json")
    if not style.quoting and (clash := _holding(blank.items, style.mark.strip() or style.mark[0])):
        raise InputError(
            f"The item {shown(clash)} has {style.mark!r} in it, which is what separates the items "
            f"in {sample.table.name}. Give a sample with another mark, or a column for each item."
        )
    return replace(blank, text=text, owners=blank.owners[order], style=style), notes


def _to_the_lines_end(sample: Schema, blank: ListTemplate) -> tuple[ListTemplate, list[str]]:
    """The layout in which the items are the remaining fields of a line, however many."""
    at, sep = sample.all_of("item")[0], sample.table.stream.sep
    text, _, filler = template_of(sample, {at: "string"}, to_end=True)
    mark = sample.roles[at].mark
    is_one_field = mark != sep or all(re.fullmatch(r'"[^"]*"', cell) for cell in filler)
    if mark and is_one_field and not any(re.match(BRACKETED, cell) for cell in filler):
        return _in_one_cell(sample, blank)
    style, notes = _style_of(filler, mark or sep, sample, blank.length)
    all_quoted = all(cell.startswith('"') for cell in filler)
    style = replace(style, quoting=style.quoting or ("csv" if all_quoted else "csv if needed"))
    return replace(blank, text=text, style=style), notes


def _a_column_each(sample: Schema, blank: ListTemplate) -> ListTemplate:
    """The layout with a column for each position of the list."""
    table, places = sample.table, sample.all_of("item")
    if len(places) != blank.length:
        raise InputError(
            f"{table.name} has columns for {len(places)} items, and the metric scores "
            f"{blank.length}. Give the metric the competition's length, as in map@{len(places)}."
        )
    text, order, _ = template_of(sample, {at: type_of(table.columns[at]) for at in places})
    rows, columns = np.divmod(order, len(places))
    # Names that were sorted as text put item_10 before item_2.
    numbers = [re.sub(r"\D", "", sample.name_of(at)).zfill(9) for at in places]
    ranks = np.argsort(np.argsort(numbers, kind="stable")).astype(np.int32)
    return replace(blank, text=text, owners=blank.owners[rows], places=ranks[columns])


def _a_row_each(sample: Schema, blank: ListTemplate) -> ListTemplate:
    """The layout with a row for each item. Its rank, score or order gives its position."""
    table, length, counts = sample.table, blank.length, np.bincount(blank.owners)
    if (
        is_wrong := counts < blank.fewest if sample.known.has_candidates else counts != length
    ).any():
        has = counted(counts[is_wrong][0], "row")
        raise InputError(
            f"{table.name} has {has} for a user, and the metric scores {length} items. "
            "Give the metric the competition's length, or for given pairs --implicit --metric auc."
        )
    item, numbers = sample.all_of("item")[0], {}
    for at in sample.all_of("rank", "rating"):
        values = read_numbers(table.columns[at], table, sample.options.decimal, np.float64)
        values = np.nan_to_num(values)
        numbers[at] = values if at == sample.at("rank") else -values
    with_owners = {at: pd.MultiIndex.from_arrays([blank.owners, numbers[at]]) for at in numbers}
    filler = [at for at in numbers if with_owners[at].has_duplicates]
    real = [values for at, values in numbers.items() if at not in filler]
    by = pd.Series(real[0] if real else places_in_keys(sample))
    places = np.asarray(by.groupby(blank.owners).rank(method="first") - 1, np.int32)
    gaps, fixed = {item: type_of(table.columns[item])}, {item: pa.nulls(len(table), pa.string())}
    for at in filler:
        is_rank = at == sample.at("rank")
        gaps[at] = "int64" if is_rank else "double"
        fixed[at] = number_text(places + 1 if is_rank else length - places)
    text, order, _ = template_of(sample, gaps)
    row, column = np.divmod(order, len(gaps))
    written = pa.concat_arrays([fixed[at] for at in sorted(fixed)])
    return replace(
        blank,
        text=text,
        owners=blank.owners[row],
        places=places[row],
        a_row_each=True,
        fixed=written.take(column * len(table) + row) if filler else None,
    )


def _style_of(
    filler: Sequence[str], mark: str, sample: Schema, length: int
) -> tuple[ListStyle, list[str]]:
    """The brackets, quotes and separator of the sample's longest list, and notes on the lists."""
    cell, lists = max(filler, key=len, default=""), items_in(filler, mark)
    are_ranks = all({*one} == {*map(str, range(1, len(one) + 1))} for one in lists)
    if (
        are_ranks
        and not sample.known.has_candidates
        and (len({*map(len, lists)} - {0}) > 1 or len({*map(tuple, lists)}) > 2)
    ):
        raise InputError(
            f"{sample.table.name} holds ranks, such as {shown(filler[0])}, and not items. "
            + CANDIDATES_ADVICE
        )
    notes = []
    if (n_items := len(items_in([cell], mark)[0])) not in (0, 1, length):
        notes.append(
            f"The lists in {sample.table.name} have {n_items} items, and those of the submission "
            f"have the metric's {length}"
        )
    opening = closing = quote = ""
    if re.match(BRACKETED, cell) and (found := re.fullmatch(r"(?s)(.\s*)(.*?)(\s*.)", cell)):
        opening, cell, closing = found.groups()
        quote = cell[0] if cell[:1] in ("'", '"') else ""
    elif cell.endswith(mark):
        closing = mark
    cell = re.sub(QUOTED, "x", cell) if quote else cell
    if between := re.search(rf"(?<=\S)\s*{re.escape(mark)}\s*(?=\S)", cell):
        mark = between[0]
    elif opening:
        mark = ", "
    return ListStyle(mark, opening, closing, _QUOTING[quote]), notes


def _lost_zeros(sample: Schema, filler: pd.Index, items: Text) -> int:
    """The width to which the items must be padded, to be the ids that the sample has."""
    padded = filler[filler.str.fullmatch(r"0\d+")]
    known = pc.is_in(pa.array(padded.str.lstrip("0").tolist(), pa.string()), items)
    if not known.true_count or pc.any(pc.match_substring_regex(items, r"^0\d+$")).as_py():
        return 0
    if len(widths := {*filler[filler.str.isdigit()].str.len()}) > 1:
        raise InputError(
            f"{sample.table.name} has items such as {shown(padded[0])}, whose leading zeros the "
            "training file has lost. Use the original file, or read it with dtype=str."
        )
    return int(widths.pop())


def _spare_mark(items: Text) -> str:
    """A separator that no item's id contains."""
    if mark := next((mark for mark in _SPARE_MARKS if not _holding(items, mark)), None):
        return mark
    raise InputError(
        "Every mark stands in some item's id. Give a sample with a column for each item."
    )


def _holding(items: Text, mark: str) -> str:
    """The first item whose id contains `mark`, or ""."""
    return str(next(iter(items.filter(pc.match_substring(items, mark))[:1].to_pylist()), ""))
