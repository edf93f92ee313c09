"""Sparse matrices of users by items: in memory, in SciPy's .npz and in Matrix Market files."""

import io
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import scipy.io
import scipy.sparse

from svdstack.errors import InputError
from svdstack.io.formats.stream import Stream, library_errors
from svdstack.io.formats.text import TextFile
from svdstack.io.formats.typed import open_frame
from svdstack.memory import check_room

_BYTES_PER_ENTRY = 40


def entries_of(matrix: Any, first_id: int = 0) -> pd.DataFrame:
    """A row for each stored entry, in the order of the matrix's `data`."""
    if matrix.ndim != 2:
        raise InputError(f"A sparse matrix must be users by items, not of shape {matrix.shape}.")
    entries = matrix.tocoo()
    users, items = (ids.astype("int64") + first_id for ids in (entries.row, entries.col))
    return pd.DataFrame({"user": users, "item": items, "rating": entries.data})


def open_npz(path: Path) -> Stream:
    with library_errors(path, "a sparse matrix that scipy.sparse.save_npz wrote to .npz"):
        check_room(str(path), 4 * unpacked_size(path))
        matrix = scipy.sparse.load_npz(path)
        if hasattr(matrix, "check_format"):  # Converting trusts the indices.
            matrix.check_format(full_check=True)
        entries = entries_of(matrix)
    return replace(
        open_frame(entries, str(path), "a sparse matrix, with ids from 0"), syntax="matrix"
    )


def open_matrix_market(file: TextFile) -> Stream:
    content = file.whole().lstrip().encode() + b"\n"
    with library_errors(file.path, "Matrix Market"):
        # The reader reserves whatever the size line promises.
        n_entries = scipy.io.mminfo(io.BytesIO(content))[2]
        if n_entries > len(content):
            raise ValueError(f"its size line promises {n_entries:,} entries")
        check_room(str(file.path), _BYTES_PER_ENTRY * n_entries)
        entries = entries_of(scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(content))), 1)
    return replace(
        open_frame(entries, str(file.path), "Matrix Market, with ids from 1"), syntax="matrix"
    )


def unpacked_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
