"""One whole column of a table, stored compactly, before it is known what the column means."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.arrays import Mask
from svdstack.data.repeats import pair_keys
from svdstack.data.runs import ranges_from
from svdstack.data.text import MISSING
from svdstack.io.formats import SAMPLE_ROWS, Text
from svdstack.io.formats.typed import BATCH_ROWS, as_text, is_list
from svdstack.memory import return_freed_memory

Positions = NDArray[np.intp]
_LONG_BATCH = 20_000
_JUDGED = slice(1_000_000)
_REPEATS_THAT_TELL = 10
_INTEGERS = (np.int8, np.int16, np.int32, np.int64)


@dataclass(frozen=True, eq=False)
class Cells:
    """A column. Numbers and times keep their type where that is lossless, and text is encoded."""

    values: pa.Array
    """For a column of lists, the members of all lists in order."""
    declared: pa.DataType | None = None
    """The type of `values` in the source, if that was not text."""
    lengths: Positions | None = None
    """The length of each row's list, if the cells are lists."""

    @staticmethod
    def of(*parts: pa.Array) -> Cells:
        builder = CellsBuilder()
        for part in parts:
            builder.add(part)
        return builder.finish()

    @staticmethod
    def across(columns: Sequence[Cells]) -> Cells:
        """Merge several columns into one column of lists, row by row."""
        rows = np.concatenate([column.rows for column in columns])
        members = Cells.of(*(column.members.text() for column in columns))
        lengths = np.bincount(rows, minlength=len(columns[0]))
        return replace(members.take(np.argsort(rows, kind="stable")), lengths=lengths)

    def __len__(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def __getitem__(self, row: int) -> str:
        return str(self.take(np.array([row % len(self)])).text()[0].as_py())

    @property
    def is_list(self) -> bool:
        return self.lengths is not None

    @property
    def members(self) -> Cells:
        """The members of all lists as a plain column. A plain column is returned as it is."""
        return Cells(self.values, self.declared) if self.is_list else self

    @property
    def rows(self) -> Positions:
        """For each member, the row that it belongs to."""
        return np.repeat(np.arange(len(self)), 1 if self.lengths is None else self.lengths)

    @property
    def holds_numbers(self) -> bool:
        kind = self.values.type
        return not self.is_list and (pa.types.is_integer(kind) or pa.types.is_floating(kind))

    @property
    def is_category(self) -> bool:
        return self.declared is not None and pa.types.is_dictionary(self.declared)

    def take(self, rows: NDArray[np.integer] | Mask | slice) -> Cells:
        if isinstance(rows, slice):
            if not self.is_list:
                return self if rows == slice(None) else Cells(self.values[rows], self.declared)
            rows = np.arange(*rows.indices(len(self)))
        elif rows.dtype == bool:
            rows = np.flatnonzero(rows)
        if self.lengths is None:
            return Cells(self.values.take(rows), self.declared)
        lengths, starts = self.lengths[rows], (self.lengths.cumsum() - self.lengths)[rows]
        return Cells(self.values.take(ranges_from(starts, lengths)), self.declared, lengths)

    def text(self, mark: str = "|") -> Text:
        """Each row's cell as text. A list's members are joined by `mark`."""
        text = as_text(self.values)
        if self.lengths is None:
            return text
        lists = pa.LargeListArray.from_arrays(np.append(0, self.lengths.cumsum()), text)
        return pc.binary_join(lists, pa.scalar(mark, text.type))

    def encoded(self) -> tuple[Text, NDArray[np.integer]]:
        """Labels, and each row's index into them. A label may be repeated or unused."""
        if not self.is_list and _is_text(self.values):
            return self.values.cast(pa.large_string()), np.arange(len(self), dtype=np.int32)
        values = self.text() if self.is_list else self.values
        if pa.types.is_dictionary(values.type):
            return as_text(values.dictionary), values.indices.to_numpy()
        labels = pc.unique(values)
        codes = np.empty(len(values), _narrowest(0, len(labels) + 1))
        # Encode in parts to save memory, but large ones, since each hashes the labels again.
        step = max(BATCH_ROWS, 4 * len(labels))
        for start in range(0, len(values), step):
            codes[start : start + step] = pc.index_in(values[start : start + step], labels)
        return as_text(labels), codes

    def categorical(self) -> pd.Categorical:
        return as_categorical(*self.encoded())

    @cached_property
    def distinct(self) -> Text:
        """The distinct non-empty texts."""
        labels = as_text(pc.unique(self.text() if self.is_list else self.values))
        return labels.filter(pc.not_equal(labels, ""))

    @cached_property
    def is_unique(self) -> bool:
        some = self.examples
        return len(set(some)) == len(some) and len(self.distinct) == len(self)

    @cached_property
    def is_blank(self) -> bool:
        return not self.examples

    @cached_property
    def examples(self) -> list[str]:
        """A sample of the non-empty cells, from which the column's contents are guessed."""
        some = self.take(_spread(len(self))).text().to_pylist()
        if all(some):
            return list(some)
        labels, codes = self.encoded()
        filled = np.flatnonzero(np.asarray(pc.not_equal(labels, ""))[codes])
        return list(labels.take(codes[filled[_spread(len(filled))]]).to_pylist())

    @cached_property
    def is_constant(self) -> bool:
        """Whether it has at most one distinct value, not counting `NA` and the like."""
        if len({text.lower() for text in self.examples} - {*MISSING}) > 1:
            return False
        return bool(pc.is_in(pc.utf8_lower(self.distinct), pa.array(MISSING)).false_count <= 1)

    def depends_only_on(self, other: Cells) -> bool:
        """Whether rows that agree in `other` agree here too, as an age does for a user."""
        groups, own = (cells.take(_JUDGED).categorical().codes for cells in (other, self))
        n_groups, n_pairs = len(pd.unique(groups)), len(pd.unique(pair_keys(groups, own)))
        return len(groups) - n_groups >= _REPEATS_THAT_TELL and n_pairs == n_groups

    def find(self, pattern: str) -> int | None:
        """The first row whose text matches."""
        labels, codes = self.encoded()
        found = np.asarray(pc.match_substring_regex(labels, pattern))
        rows = np.flatnonzero(found[codes] if found.any() else found)
        return int(rows[0]) if len(rows) else None

    def counts_rows(self) -> bool:
        """Whether it holds 0, 1, 2 and so on, or the same from 1."""
        if not self.holds_numbers or self.examples[:1] not in (["0"], ["1"]):
            return False
        return bool((np.diff(self.values.to_numpy(zero_copy_only=False)) == 1).all())


def as_categorical(labels: Text, codes: NDArray[np.integer]) -> pd.Categorical:
    """A Categorical of `labels[codes]`, in which equal labels are merged."""
    merged = labels.dictionary_encode()
    if len(merged.dictionary) < len(labels):
        labels, codes = merged.dictionary, merged.indices.to_numpy()[codes]
    categories = pd.Index(labels.to_pandas(), dtype="str")
    return pd.Categorical.from_codes(codes, categories, validate=False)


def _spread(count: int) -> Positions:
    """A fixed random sample of positions. Even steps could coincide with a pattern in the rows."""
    if count <= SAMPLE_ROWS:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, SAMPLE_ROWS, replace=False))


class CellsBuilder:
    """Gathers a column from its batches. If their types differ, the column becomes text."""

    def __init__(self) -> None:
        self._typed: list[pa.Array] = []
        self._declared: set[pa.DataType | None] = set()
        self._labels = pa.array([], pa.large_string())
        # A bytearray grows in place, where joining a list of arrays would double the peak.
        self._codes = bytearray()
        self._waiting: list[Text] = []
        self._lengths: list[Positions | int] = []
        self._is_text = False

    @property
    def nbytes(self) -> tuple[int, int]:
        """The bytes that grow with each row, and those of the distinct labels."""
        return sum(part.nbytes for part in self._typed) + len(self._codes), self._labels.nbytes

    def add(self, part: pa.Array) -> None:
        if is_list(part):
            self._lengths.append(pc.list_value_length(part).fill_null(0).to_numpy())
            part = part.flatten()
        else:
            self._lengths.append(len(part))
        if not len(part):
            return
        is_text = _is_text(part)
        self._declared.add(None if is_text else part.type)
        compact = None if self._is_text else self._compact(part) if is_text else _narrowed(part)
        if compact is not None and _are_alike(compact, *self._typed[:1]):
            self._typed.append(compact)
            return
        self._is_text = True
        for one in [*self._typed, part]:
            self._waiting.append(one.cast(pa.large_string()) if _is_text(one) else as_text(one))
            # Each merge hashes the known labels again, so wait until that is a small part of it.
            if sum(map(len, self._waiting)) >= 4 * len(self._labels):
                self._merge()
        self._typed = []

    def finish(self) -> Cells:
        if self._typed:
            values = _joined(self._typed)
        else:
            self._merge()
            codes = np.frombuffer(self._codes, np.int32)
            codes = codes.astype(_narrowest(0, len(self._labels) + 1), copy=False)
            values = pa.DictionaryArray.from_arrays(codes, self._labels, safe=False)
        lengths = None
        if not all(isinstance(part, int) for part in self._lengths):
            ones = (np.ones(n, np.intp) if isinstance(n, int) else n for n in self._lengths)
            lengths = np.concatenate(list(ones), dtype=np.intp)
        return Cells(values, self._declared.pop() if len(self._declared) == 1 else None, lengths)

    def _compact(self, text: Text) -> pa.Array | None:
        """Text as numbers, times or plain strings. None if a dictionary suits it better."""
        if not (self._typed and _is_text(self._typed[0])):
            if (compact := _typed(text)) is not None or self._typed:
                return compact
            if len(text) < _LONG_BATCH or len(pc.unique(text)) < len(text):
                return None
        return text.cast(pa.string())

    def _merge(self) -> None:
        encoded = pa.concat_arrays([self._labels, *self._waiting]).dictionary_encode()
        self._codes.extend(encoded.indices[len(self._labels) :].to_numpy().data)
        self._labels, self._waiting = encoded.dictionary, []


def _is_text(part: pa.Array) -> bool:
    return bool(pa.types.is_string(part.type) or pa.types.is_large_string(part.type))


def _are_alike(part: pa.Array, first: pa.Array | None = None) -> bool:
    if first is None or pa.types.is_dictionary(part.type):
        return not pa.types.is_dictionary(part.type)
    families = pa.types.is_signed_integer, pa.types.is_floating
    return first.type == part.type or any(of(first.type) and of(part.type) for of in families)


def _joined(parts: list[pa.Array]) -> pa.Array:
    """Concatenate `parts`. Numbers are popped from the list, so as not to be held twice."""
    if len(parts) == 1:
        return parts[0]
    if _is_text(parts[0]):
        is_long = sum(part.nbytes for part in parts) >= 2**31
        return pa.concat_arrays([p.cast(pa.large_string()) if is_long else p for p in parts])
    kind = max((part.type for part in parts), key=lambda kind: kind.bit_width)
    if any(part.null_count for part in parts):
        return pa.concat_arrays([part.cast(kind) for part in parts])
    data = bytearray()
    while parts:
        data.extend(parts.pop(0).cast(kind).to_numpy().view(np.uint8).data)
        if len(parts) % 8 == 0:
            return_freed_memory()
    return pa.Array.from_buffers(kind, len(data) // kind.byte_width, [None, pa.py_buffer(data)])


def _narrowed(part: pa.Array) -> pa.Array:
    """Numbers in the smallest type that holds them exactly. Long arrays are not copied."""
    if len(part) > BATCH_ROWS or part.null_count or part.type not in (pa.int64(), pa.float64()):
        return part
    numbers = part.to_numpy()
    if part.type == pa.int64():
        return pa.array(numbers.astype(_narrowest(numbers.min(), numbers.max())))
    is_exact = np.abs(numbers).max() < 2**20 and not (numbers % 0.5).any()
    return pa.array(numbers.astype(np.float32)) if is_exact else part


def _narrowest(low: int, high: int) -> type[np.signedinteger]:
    return next(t for t in _INTEGERS if np.iinfo(t).min <= low and high <= np.iinfo(t).max)


def _typed(text: Text) -> pa.Array | None:
    """Text as numbers or times, if that keeps its spelling. `007` and `4.50` stay text."""
    for kind in (pa.int64(), pa.float64(), pa.timestamp("s")):
        with suppress(pa.ArrowInvalid):
            text[:8].cast(kind)  # Try a few first: a cast that fails is as slow as any.
            if pa.types.is_integer(kind):
                return _integers(text)
            # For a few distinct values, a dictionary is smaller still.
            if len(text) < _LONG_BATCH or 2 * len(pc.unique(text[:_LONG_BATCH])) < _LONG_BATCH:
                return None
            values = text.cast(kind)
            if pa.types.is_timestamp(kind):
                return pa.array(values.to_numpy().copy())
            is_padded = pc.and_not(pc.ends_with(text, "0"), pc.ends_with(text, ".0"))
            are_fractions = pc.mean(pc.equal(pc.floor(values), values)).as_py() < 0.5
            return values if are_fractions and not pc.any(is_padded).as_py() else None
    return None


def _integers(text: Text) -> pa.Array | None:
    numbers = text.cast(pa.int64()).to_numpy()
    n_zeros = len(numbers) - np.count_nonzero(numbers)
    starts_with_zero = pc.starts_with(text, "0")
    if starts_with_zero.true_count != n_zeros or (
        n_zeros and pc.max(pc.binary_length(text.filter(starts_with_zero))).as_py() > 1
    ):
        return None
    low, high = numbers.min(), numbers.max()
    if low < 0 and pc.any(pc.starts_with(text, "-0")).as_py():
        return None
    return pa.array(numbers.astype(_narrowest(low, high)))
