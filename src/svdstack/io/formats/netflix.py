"""The Netflix Prize's layout: a heading such as `31:`, then that item's rows."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.errors import InputError, counted
from svdstack.io.formats.stream import Batch, Stream, line_place, shown
from svdstack.io.formats.text import TextFile


def starts_with_heading(text: str) -> bool:
    return re.match(r"\d+:[ \t,]*[\r\n]", text.lstrip()) is not None


def open_blocks(name: Path, files: Sequence[TextFile]) -> Stream:
    """One file of blocks, or a folder's files in turn. The heading is the first column."""
    form = "blocks by item" + (f" in {len(files):,} files" if len(files) > 1 else "")
    verbatim = partial(files[0].whole, verbatim=True) if len(files) == 1 else None
    return Stream(str(name), form, partial(_batches, files), "blocks", ",", verbatim)


def _batches(files: Sequence[TextFile]) -> Iterator[Batch]:
    width = 0
    for number, file in enumerate(files):
        path, item = file.path, ""
        for block in file.blocks():
            if not item and not starts_with_heading(block.text):
                raise InputError(f"{path} does not start with an item's heading, such as '31:'.")
            lines = pc.utf8_trim(pc.split_pattern(pa.array([block.text]), "\n").flatten(), " \t,")
            is_heading = pc.ends_with(lines, ":").to_numpy(zero_copy_only=False)
            headings = pc.utf8_rtrim(lines.filter(is_heading), ":")
            headings = pa.concat_arrays([pa.array([item]), headings])
            item = headings[-1].as_py()
            rows = np.flatnonzero(~is_heading & (pc.binary_length(lines).to_numpy() > 0))
            if not len(rows):
                continue
            fields = pc.split_pattern(lines.take(rows), ",")
            widths = pc.list_value_length(fields).to_numpy()
            width = width or int(widths[0])
            numbers = block.first_line + rows
            place = partial(line_place, path, numbers)
            if (widths != width).any():
                row = int((widths != width).argmax())
                line, has = shown(lines[rows[row]].as_py()), counted(widths[row], "field")
                raise InputError(f"{place(row)}: {line} has {has}, not {width}.")
            columns = [headings.take(np.cumsum(is_heading)[rows])]
            columns += [pc.utf8_trim_whitespace(pc.list_element(fields, n)) for n in range(width)]
            yield Batch(None, columns, place, (number + block.progress) / len(files), numbers.copy)
