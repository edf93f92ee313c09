"""A submission of a list for each user."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from svdstack.errors import InputError
from svdstack.features.ids import Codes
from svdstack.features.tags import stored
from svdstack.io.cells import Cells
from svdstack.io.formats.stream import Text, shown
from svdstack.io.list_answers import items_of
from svdstack.io.list_cells import BRACKETED, QUOTED, items_in
from svdstack.io.numbers import read_numbers
from svdstack.io.schema.roles import Schema
from svdstack.io.submission.sample import template_of, type_of
from svdstack.io.submission.template import Template
from svdstack.io.writing import joined, quoted, type_of_ids
from svdstack.plurals import counted

_SPARE_MARKS = (" ", "|", ";", "\t")
_ITEMS_AT_ONCE = 1_000_000


@stored("ListSpelling")
@dataclass(frozen=True)
class ListStyle:
    """How a list is written in one gap."""

    mark: str = " "
    opening: str = ""
    closing: str = ""
    quoting: Literal["", "python", "json", "csv", "csv if needed"] = ""
    """Of each item."""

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
    text: Template
    items: Text
    """The items that a list may hold, by code."""
    length: int
    fewest: Codes
    """For each user. It is below `length` only for one who may have seen nearly all items."""
    owners: Codes
    """For each gap, whose list it takes."""
    style: ListStyle = ListStyle()
    places: Codes | None = None
    """If each gap takes one item, its place in the list."""
    a_row_each: bool = False
    """Such gaps have a row each, which goes if the list is too short."""
    fixed: Text | None = None
    """What some gaps take in place of an item: its score or its rank."""
    digits: int = 0
    """The width of the sample's items, if they have zeros that the training file has lost."""

    def __len__(self) -> int:
        return len(self.fewest)

    def of_length(self, length: int) -> ListTemplate:
        """For another metric's lists, where the sample's layout allows."""
        if length != self.length and self.places is not None:
            raise InputError(
                f"The sample is for lists of {self.length}. Give a metric with @{self.length}."
            )
        return replace(self, length=length, fewest=self.fewest.clip(max=length))

    def write(self, lists: ArrayLike, path: Path) -> Path:
        """A row of item codes for each user, -1 for none. On any error `path` is left as it was."""
        codes = np.asarray(lists, np.int32)
        self._check_lists(codes)
        step = _ITEMS_AT_ONCE // self.length
        blocks = [slice(start, start + step) for start in range(0, len(self.text), step)]
        padded = pc.utf8_lpad(self.items, self.digits, "0")
        items = self.style.quoted(pc.if_else(pc.utf8_is_digit(self.items), padded, self.items))
        return self.text.write(
            pa.chunked_array([self._texts(codes, items, b) for b in blocks]), path
        )

    def _texts(self, lists: Codes, items: Text, gaps: slice) -> Text:
        if self.places is not None:
            codes = lists[self.owners[gaps], self.places[gaps]]
            texts = items.take(pa.array(codes, mask=codes < 0))
            if self.fixed is not None:
                texts = pc.if_else(pa.array(codes >= 0), pc.coalesce(self.fixed[gaps], texts), None)
            return self.text.escaped(texts if self.a_row_each else texts.fill_null(""), gaps)
        codes, style = lists[self.owners[gaps]], self.style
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
    users: Text, items: Text, length: int, fewest: Codes, notes: list[str]
) -> ListTemplate:
    """`user,items`, with spaces unless an id has one."""
    mark = _spare_mark(items)
    if mark != " ":
        example = shown(_holding(items, " "))
        notes.append(f"Items are separated by {mark!r}, since ids such as {example} have spaces")
    columns = ("user", type_of_ids(users)), ("items", mark + type_of_ids(items))
    text = Template.of_columns([users, None], len(users), columns)
    owners = np.arange(len(users), dtype=np.int32)
    return ListTemplate(text, items, length, fewest, owners, ListStyle(mark))


def lists_like(
    sample: Schema, owners: Codes, items: Text, length: int, fewest: Codes, notes: list[str]
) -> ListTemplate:
    """In the sample's layout. `owners` says whose list each of its rows is for."""
    table, places = sample.table, sample.all_of("item")
    if not places:
        raise InputError(
            f"{table.name} has no place for items, so it is no sample of lists. "
            "If it only names the users, give it as --test."
        )
    empty = ListTemplate(
        Template("", items, items), items, length, fewest, owners, digits=_lost_zeros(sample, items)
    )
    is_ragged = table.stream.syntax == "ragged" and table.columns[1].is_list
    is_text = table.stream.syntax in ("delimited", "ragged") and table.stream.verbatim
    is_last = places == [table.width - 1] and np.bincount(owners).max() == 1
    if (
        is_ragged
        or (is_text and is_last and table.stream.sep == " ")
        or (is_text and len(places) not in (1, length) and not table.header)
    ):
        return _to_the_lines_end(sample, empty, notes)
    if len(places) > 1:
        return _a_column_each(sample, empty)
    if sample.has_lists or (length > 1 and np.bincount(owners).max() == 1):
        return _in_one_cell(sample, empty, notes)
    return _a_row_each(sample, empty)


def _in_one_cell(sample: Schema, empty: ListTemplate, notes: list[str]) -> ListTemplate:
    at = sample.all_of("item")[0]
    cells, mark = sample.table.columns[at], sample.roles[at].mark
    if cells.is_list and sample.table.stream.syntax != "json":
        mark = _spare_mark(empty.items)
        text, order, _ = template_of(sample, {at: mark + type_of(cells.members)})
        return replace(empty, text=text, owners=empty.owners[order], style=ListStyle(mark))
    text, order, filler = template_of(sample, {at: type_of(cells) if cells.is_list else "string"})
    filler = filler if cells.is_list else cells.examples
    style = _style_of(filler, "," if cells.is_list else mark or " ", sample, empty, notes)
    if cells.is_list and (type_of_ids(empty.items) != "int64" or empty.digits):
        style = replace(style, quoting="json")
    if not style.quoting and (clash := _holding(empty.items, style.mark.strip() or style.mark[0])):
        raise InputError(
            f"The item {shown(clash)} has {style.mark!r} in it, which is what separates the items "
            f"in {sample.table.name}. Give a sample with another mark, or a column for each item."
        )
    return replace(empty, text=text, owners=empty.owners[order], style=style)


def _to_the_lines_end(sample: Schema, empty: ListTemplate, notes: list[str]) -> ListTemplate:
    """Each item is a field, and no header says how many there are."""
    sep = sample.table.stream.sep
    text, _, filler = template_of(sample, {sample.all_of("item")[0]: "string"}, to_end=True)
    style = _style_of(
        filler, sample.roles[sample.all_of("item")[0]].mark or sep, sample, empty, notes
    )
    all_quoted = all(cell.startswith('"') for cell in filler)
    style = replace(style, quoting=style.quoting or ("csv" if all_quoted else "csv if needed"))
    return replace(empty, text=text, style=style)


def _a_column_each(sample: Schema, empty: ListTemplate) -> ListTemplate:
    table, places = sample.table, sample.all_of("item")
    if len(places) != empty.length:
        raise InputError(
            f"{table.name} has columns for {len(places)} items, and the metric scores "
            f"{empty.length}. Give the metric the competition's length, as in map@{len(places)}."
        )
    text, order, _ = template_of(sample, {at: type_of(table.columns[at]) for at in places})
    rows, columns = np.divmod(order, len(places))
    # Names that were sorted as text put item_10 before item_2.
    numbers = [re.sub(r"\D", "", sample.name_of(at)).zfill(9) for at in places]
    ranks = np.argsort(np.argsort(numbers, kind="stable")).astype(np.int32)
    return replace(empty, text=text, owners=empty.owners[rows], places=ranks[columns])


def _a_row_each(sample: Schema, empty: ListTemplate) -> ListTemplate:
    """A row's place is its rank or its score, or else its turn. Filler there is replaced."""
    table, length, counts = sample.table, empty.length, np.bincount(empty.owners)
    if (counts != length).any():
        has = counted(counts[counts != length][0], "row")
        raise InputError(
            f"{table.name} has {has} for a user, and the metric scores {length} items. "
            "Give the metric the competition's length, or for given pairs --implicit --metric auc."
        )
    item, number = sample.all_of("item")[0], next(iter(sample.all_of("rank", "rating")), None)
    rows = pd.DataFrame({"owner": empty.owners, "n": 0.0})
    is_rank = number == sample.at("rank")
    if number is not None:
        numbers = read_numbers(table.columns[number], table, sample.options.decimal)
        rows["n"] = np.nan_to_num(numbers if is_rank else -numbers)
    elif pattern := sample.roles.get(user := sample.at("user") or 0, ("", "", "", ""))[3]:
        others = table.columns[user].text().to_pandas().str.extract(_other_half(pattern))[0]
        rows["n"] = pd.to_numeric(others, errors="coerce").fillna(0)
    places = rows.groupby("owner")["n"].rank(method="first").to_numpy(np.int32) - 1
    gaps = {item: type_of(table.columns[item])}
    fixed = [pa.nulls(len(table), pa.string())]
    if number is not None and rows.duplicated().any():
        gaps[number] = "int64" if is_rank else "double"
        written = Cells(pa.array(places + 1 if is_rank else length - places)).text()
        fixed.insert(number > item, written.cast(pa.string()))
    text, order, _ = template_of(sample, gaps)
    row, column = np.divmod(order, len(gaps))
    return replace(
        empty,
        text=text,
        owners=empty.owners[row],
        places=places[row],
        a_row_each=True,
        fixed=pa.concat_arrays(fixed).take(column * len(table) + row) if len(gaps) > 1 else None,
    )


def _other_half(pattern: str) -> str:
    """Of a key such as `45_11`, the half that is not the user."""
    return pattern.replace("(?:", "(").replace("(?P<a>", "(?:")


def _style_of(
    filler: Sequence[str], mark: str, sample: Schema, empty: ListTemplate, notes: list[str]
) -> ListStyle:
    """How the sample's longest list is written."""
    cell = max(filler, key=len, default="")
    if (n_items := len(items_in([cell], mark)[0])) not in (0, 1, empty.length):
        notes.append(
            f"The lists in {sample.table.name} have {n_items} items, and those of the submission "
            f"have the metric's {empty.length}"
        )
    opening = closing = quote = ""
    if re.match(BRACKETED, cell) and (found := re.fullmatch(r"(?s)(.\s*)(.*?)(\s*.)", cell)):
        opening, cell, closing = found.groups()
        quote = cell[0] if cell[:1] in ("'", '"') else ""
    cell = re.sub(QUOTED, "x", cell) if quote else cell
    if between := re.search(rf"(?<=\S)\s*{re.escape(mark)}\s*(?=\S)", cell):
        mark = between[0]
    elif opening:
        mark = ", "
    return ListStyle(mark, opening, closing, "python" if quote == "'" else "json" if quote else "")


def _lost_zeros(sample: Schema, items: Text) -> int:
    """The width to which the items must be padded, to be the ids that the sample has."""
    filler = items_of(sample)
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
    if mark := next((mark for mark in _SPARE_MARKS if not _holding(items, mark)), None):
        return mark
    raise InputError(
        "Every mark stands in some item's id. Give a sample with a column for each item."
    )


def _holding(items: Text, mark: str) -> str:
    """The first item that has this mark in it, if any."""
    return str(next(iter(items.filter(pc.match_substring(items, mark))[:1].to_pylist()), ""))
