"""Vectors, such as embeddings: telling them from other lists of numbers, and parsing them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from hashlib import blake2b
from itertools import groupby

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.arrays import Doubles, Floats
from svdstack.data.columns import Column
from svdstack.data.text import MISSING, as_floats, cleaned, find_format
from svdstack.errors import InputError

FEWEST_NUMBERED = 8
"""Fewer columns such as `x1`, `x2` are separate numbers."""
_NAMED = re.compile(r"(?i:(?<![a-z])(emb|vec)s?(?![a-z])|embed|vector)")
_NUMBERED = re.compile(r"(.*?)(\d{1,6})\]?", re.DOTALL)
_JUDGED, _AT_ONCE = 500, 5_000
_LONG = 8
_LARGEST = 1e15  # Its square still fits in 32 bits.
_OTHER_SCALE = 100
"""Numbered columns whose sizes differ by more than this factor measure different things."""


def is_vector_name(name: str) -> bool:
    return _NAMED.search(name) is not None


def holds_vectors(name: str, cells: pd.Series) -> bool:
    """Whether the cells are lists of real numbers, mostly of one length.

    Lists of whole numbers or halves are counts, ids or sizes, unless the name says otherwise.
    """
    some = cells[:: 1 + len(cells) // _JUDGED]
    some = cleaned(some[some.str.len() > 0] if some.any() else cells[cells != ""][:_JUDGED])
    lengths, members = _split(some)
    if not lengths.any() or np.median(lengths[lengths > 0]) < 2:
        return False
    numbers, counts = as_floats(members), np.bincount(lengths[lengths > 0])
    if np.isfinite(numbers).mean() < 0.95:
        return False
    length, share = counts.argmax(), counts.max() / counts.sum()
    if length < _LONG and find_format(some).kind in ("number", "date"):  # such as 1,200.5
        return False
    if is_vector_name(name):
        return True
    return _are_real(numbers) and bool(share >= (0.3 if length >= _LONG else 0.6))


def vector_column(name: str, cells: pd.Categorical) -> Column:
    """Parse each distinct cell. An empty list, or one of only NaN, is a missing value."""
    cells = cells.remove_unused_categories()
    texts, tables, filled = pd.Series(cells.categories, dtype="str"), [], []
    first: tuple[int, str] | None = None
    for start in range(0, len(texts), _AT_ONCE):
        some = texts[start : start + _AT_ONCE]
        lengths, members = _split(some)
        numbers, owners = as_floats(members), np.repeat(np.arange(len(some)), lengths)
        gaps = np.flatnonzero(~(np.abs(numbers) < _LARGEST))
        words = pc.utf8_lower(members.take(gaps)).to_pylist()
        if bad := [word for word in words if word not in (*MISSING, "none")]:
            raise InputError(
                f"The column {name!r} holds vectors, but one has {bad[0][:30]!r} among its numbers."
            )
        given = np.bincount(owners[gaps], minlength=len(some)) < lengths
        for length, at in zip(*np.unique(lengths[given], return_index=True), strict=True):
            this = int(length), some[given].iloc[at]
            if (first := first or this)[0] != length:
                raise InputError(
                    f"The vectors of the column {name!r} are of unequal length: "
                    f"{_start_of(first[1])} has {first[0]:,} numbers, and {_start_of(this[1])} has "
                    f"{length:,}. Give all the same length, and leave a missing one empty."
                )
        tables.append(np.nan_to_num(numbers[given[owners]]).astype(np.float32))
        filled.append(given)
    is_given = np.concatenate([np.empty(0, bool), *filled])
    table = np.concatenate([np.empty(0, np.float32), *tables])
    rows = np.append(np.where(is_given, is_given.cumsum() - 1, -1), -1)[cells.codes]
    return column_of(table.reshape(is_given.sum(), first[0] if first else 0), rows)


def column_of(table: Floats, rows: NDArray[np.integer]) -> Column:
    """The column whose cells are these rows of the table, with -1 for a missing one."""
    table = table + np.float32(0)  # -0.0 has other bytes than 0.0.
    hashes = [blake2b(vector.tobytes(), digest_size=8).hexdigest() for vector in table]
    labels, firsts, places = np.unique(np.array(hashes, str), True, True)
    codes = np.append(places, -1)[rows]
    values = pd.Categorical.from_codes(codes, pd.Index(labels, dtype="str"))
    return Column("vector", values, vectors=table[firsts])


def numbered_runs(names: Mapping[int, str]) -> list[list[int]]:
    """The keys of each long run of names such as `emb_0`, `emb_1`, in the order of the numbers."""
    by_stem = defaultdict(list)
    for at, name in names.items():
        if match := _NUMBERED.fullmatch(name):
            by_stem[match[1]].append((int(match[2]), at))
    runs = [
        [at for _, (_, at) in run]
        for found in by_stem.values()
        for _, run in groupby(enumerate(sorted(found)), lambda one: one[1][0] - one[0])
    ]
    return [run for run in runs if len(run) >= FEWEST_NUMBERED]


def are_one_vector(name: str, table: NDArray[np.floating]) -> bool:
    """Whether numbered columns hold real numbers of one scale, and not flags or answers."""
    table = table[np.isfinite(table).all(axis=1)]
    if not len(table) or np.abs(table).max() >= _LARGEST:
        return False
    sizes = np.abs(table).mean(axis=0)
    is_alike = sizes.max() <= _OTHER_SCALE * np.median(sizes)
    return is_vector_name(name) or bool(is_alike and _are_real(table.ravel()))


def numbered_vectors(context: Mapping[str, Column]) -> list[tuple[str, ...]]:
    """The names of each set of number columns that are one vector."""
    names = [name for name, column in context.items() if column.kind == "number"]
    runs = [tuple(names[at] for at in run) for run in numbered_runs(dict(enumerate(names)))]

    def sample(run: tuple[str, ...]) -> Doubles:
        step = 1 + len(context[run[0]].values) // _AT_ONCE
        return np.column_stack([context[name].numbers[::step] for name in run])

    return [run for run in runs if are_one_vector(run[0], sample(run))]


def _are_real(numbers: NDArray[np.floating]) -> bool:
    numbers = numbers[np.isfinite(numbers) & (numbers != 0)]
    return bool(np.count_nonzero(numbers % 0.5) > len(numbers) / 2)


def _split(cells: pd.Series) -> tuple[NDArray[np.intp], pa.Array]:
    """How many members each cell has, and all the members."""
    text = pa.chunked_array(pa.array(cells, pa.large_string())).combine_chunks()
    for mark in "[](){},;|\"'":
        text = pc.replace_substring(text, mark, " ")
    lists = pc.ascii_split_whitespace(text)
    is_member = pc.not_equal(members := lists.flatten(), "")
    owners = pc.list_parent_indices(lists).filter(is_member).to_numpy()
    return np.bincount(owners, minlength=len(cells)), members.filter(is_member)


def _start_of(cell: str) -> str:
    return repr(cell if len(cell) <= 30 else cell[:27] + "...")
