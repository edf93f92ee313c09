"""The shape of a submission of lists, and writing one that is checked before it is put in place."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from svdstack.errors import InputError
from svdstack.features.ids import Codes
from svdstack.features.tags import stored
from svdstack.io.formats.sheet import Text, shown
from svdstack.io.writing import joined, new_file, quoted, whole

_ITEMS_AT_ONCE = 1_000_000


@stored("ListStyle")
@dataclass(frozen=True)
class ListStyle:
    """How a list is spelt."""

    header: str | None = "user,items"
    sep: str = ","
    mark: str = " "
    """Between two items."""
    has_fields: bool = False
    """Each item is a field of its own, and `mark` plays no part."""
    opening: str = ""
    closing: str = ""
    padded: bool = False
    """A list that is short still has all its fields."""
    suffix: str = ".csv"
    encoding: str = "utf-8"


@stored("ListTemplate")
@dataclass(frozen=True, eq=False)
class ListTemplate:
    """Every line of the submission, with a gap where its items go."""

    style: ListStyle
    before: Text
    after: Text
    items: Text
    """The ids of the items that a list may hold, by code."""
    length: int
    fewest: Codes
    """For each user. It is below `length` only for one who may have seen nearly all items."""
    a_row_each: bool = False
    """There is a line for each item, and not for each user."""

    def __len__(self) -> int:
        return len(self.fewest)

    @property
    def suffix(self) -> str:
        return self.style.suffix

    def of_length(self, length: int) -> ListTemplate:
        """For another metric's lists, where the sample's layout allows."""
        if length != self.length and (self.a_row_each or self.style.padded):
            raise InputError(
                f"The sample is for lists of {self.length}. Give a metric with @{self.length}."
            )
        return replace(self, length=length, fewest=self.fewest.clip(max=length))

    def write(self, lists: ArrayLike, path: Path) -> Path:
        """A row of item codes for each user, -1 for none. On any error `path` is left as it was."""
        codes = np.asarray(lists, np.int32)
        self._check_lists(codes)
        with new_file(path) as partial:
            with partial.open("w", encoding=self.style.encoding, newline="") as file:
                file.write("" if self.style.header is None else self.style.header + "\n")
                for before, items, after in self._parts(codes):
                    file.write(whole(joined([before, self._spelt(items), after, "\n"])))
            self.check(partial, codes)
        return Path(path)

    def check(self, path: Path, lists: Codes) -> None:
        """Refuse a file that does not read back as these lists."""
        style = self.style
        with path.open(encoding=style.encoding, newline="\n") as file:
            right = style.header is None or file.readline() == style.header + "\n"
            for before, items, after in self._parts(lists):
                lines = islice(file, len(before))
                rows = zip(before.to_pylist(), items.to_pylist(), after.to_pylist(), strict=True)
                for start, wanted, end in rows:
                    line, end = next(lines, ""), end + "\n"
                    right = right and line.startswith(start) and line.endswith(end)
                    if not right or self._read(line[len(start) : -len(end)]) != wanted:
                        raise InputError(
                            f"The submission's line {shown(line)} does not read back as the "
                            f"items {shown(wanted)}. Give a sample with another layout."
                        )
            if file.readline():
                raise InputError("The submission has more lines than it has lists.")

    def _parts(self, lists: Codes) -> Iterator[tuple[Text, Text, Text]]:
        """Some lines at a time: the text before, the items' ids, and the text after."""
        rows = lists.reshape(-1, 1) if self.a_row_each else lists
        lines = np.flatnonzero(rows >= 0) if self.a_row_each else np.arange(len(rows))
        step = _ITEMS_AT_ONCE // self.length
        for some in (lines[start : start + step] for start in range(0, len(lines), step)):
            codes = rows[some]
            ends = np.append(0, np.count_nonzero(codes >= 0, axis=1).cumsum()).astype(np.int32)
            items = pa.ListArray.from_arrays(ends, self.items.take(codes[codes >= 0]))
            yield self.before.take(some), items, self.after.take(some)

    def _spelt(self, items: Text) -> Text:
        style = self.style
        if not style.has_fields:
            text = joined([style.opening, pc.binary_join(items, style.mark), style.closing])
            return quoted(text, style.sep)
        fields = pa.ListArray.from_arrays(items.offsets, quoted(items.values, style.sep))
        missing = self.length - np.maximum(1, np.asarray(pc.list_value_length(items)))
        padding = pc.binary_repeat(style.sep, pa.array(missing * style.padded))
        return joined([pc.binary_join(fields, style.sep), padding])

    def _read(self, text: str) -> list[str]:
        style = self.style
        if style.has_fields:
            return [field for field in _fields(text, style.sep) if field]
        text = "".join(_fields(text, style.sep)[:1])
        text = text.removeprefix(style.opening).removesuffix(style.closing)
        return text.split(style.mark) if text else []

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


def _fields(text: str, sep: str) -> list[str]:
    if '"' not in text:
        return text.split(sep)
    return next(csv.reader([text.replace(sep, sep[0])], delimiter=sep[0]))
